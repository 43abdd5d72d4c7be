/* Finds NVRTC: where the user says, beside nvcc, on the loader's path, or in the usual places. */
#include "driver/nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

/* The last match, which is the newest of several versions. */
static void *open_matching(const char *pattern)
{
    void *library = NULL;
    glob_t found;

    if (glob(pattern, 0, NULL, &found) != 0)
        return NULL;
    for (size_t i = found.gl_pathc; i > 0 && !library; i--)
        library = dlopen(found.gl_pathv[i - 1], RTLD_LAZY);
    globfree(&found);
    return library;
}

static void *open_in_toolkit(Arena *a, const char *root)
{
    static const char *const folders[] = {"lib64", "lib",
                                          "lib/python3*/site-packages/nvidia/*/lib"};
    void *library = NULL;

    for (int i = 0; root && *root && i < COUNT(folders) && !library; i++)
        library = open_matching(arena_format(a, "%s/%s/libnvrtc.so.[0-9][0-9]", root, folders[i]));
    return library;
}

static void *open_beside_nvcc(Arena *a)
{
    char *folders = arena_format(a, "%s", getenv("PATH") ? getenv("PATH") : "");

    for (const char *folder; (folder = strsep(&folders, ":"));)
        if (*folder == '/' && file_exists(path_join(a, folder, "nvcc")))
            return open_in_toolkit(a, path_join(a, folder, ".."));
    return NULL;
}

void *nvrtc_open_library(Arena *a)
{
    static const char *const names[] = {"libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"};
    const char *const roots[] = {"/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda",
                                 getenv("CONDA_PREFIX"), getenv("VIRTUAL_ENV")};
    const char *chosen = getenv("INGOT_NVRTC");
    void *library;

    if (chosen && *chosen) {
        if (!(library = dlopen(chosen, RTLD_LAZY)))
            fail("cannot load NVRTC from INGOT_NVRTC: %s", dlerror());
        return library;
    }
    if ((library = open_in_toolkit(a, getenv("CUDA_HOME"))) ||
        (library = open_in_toolkit(a, getenv("CUDA_PATH"))) || (library = open_beside_nvcc(a)))
        return library;
    for (int i = 0; i < COUNT(names); i++)
        if ((library = dlopen(names[i], RTLD_LAZY)))
            return library;
    for (int i = 0; i < COUNT(roots); i++)
        if ((library = open_in_toolkit(a, roots[i])))
            return library;
    fail("building for CUDA needs NVRTC (libnvrtc.so), and none was found; install the CUDA "
         "toolkit, set CUDA_HOME or INGOT_NVRTC, or build with --target cpu");
}
