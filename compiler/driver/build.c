/* From a plan to a folder of products. Weights, kernels and host code are made side by side in a
 * scratch folder, and move into place only when all of them are whole. */
#include "driver/driver.h"

#include "base/embedded.h"
#include "base/system/parallel.h"
#include "codegen/cpu/cpu.h"
#include "codegen/cuda/cuda.h"
#include "codegen/host/host.h"
#include "codegen/report/report.h"
#include "driver/cache.h"
#include "driver/companions.h"
#include "driver/nvrtc.h"
#include "driver/publish.h"

#include <stdlib.h>
#include <string.h>

enum { PRODUCT_LIMIT_BYTES = 1 << 30 };

typedef struct {
    const Compilation *compilation;
    Arena *arena;
    const char *folder, *name;
    Jobs jobs;
    Progress *progress;
    CacheKey key; /* of the C toolchain and every file written so far */
} Build;

/* Files that make produces, and the key of what they depend on. */
typedef struct {
    const char *folder; /* from the build's; no part of the key */
    TextList paths;
    CacheKey key;
} Products;

static const char *place(const Build *b, const char *path)
{
    path = path_join(b->arena, b->folder, path);
    folder_create(b->arena, path_folder(b->arena, path));
    return path;
}

static const char *part(const Build *b, const char *path)
{
    return path_join(b->arena, host_parts(b->arena, b->name), path);
}

static void add_file(Build *b, const char *path, const void *data, size_t bytes)
{
    file_write(b->arena, place(b, path), data, bytes);
    b->key = cache_key_bytes(cache_key_text(b->key, path), data, bytes);
}

static void add_text(Build *b, const char *path, const char *text)
{
    add_file(b, path, text, strlen(text));
}

/* The C toolchain. */

static void ignore_failure(void *context, const Job *job)
{
    (void)context, (void)job;
}

static CacheKey toolchain_key(Build *b)
{
    static const char *const command[] = {"sh", "-c", "${CC:-cc} -v", NULL};
    static const char *const variables[] = {"CC", "AR", "CFLAGS", "CPPFLAGS", "LDFLAGS", "LDLIBS"};
    const Job *job = jobs_add(&b->jobs, (Job){.command = command, .done = ignore_failure});

    jobs_wait(&b->jobs, job);
    if (!job->succeeded)
        fail("building needs a C compiler, and '%s' does not run; install gcc or clang, or set CC",
             getenv("CC") ? getenv("CC") : "cc");

    CacheKey key = cache_key_text(cache_key_text((CacheKey){0}, INGOT_VERSION), job->errors.data);
    for (int i = 0; i < COUNT(variables); i++)
        key = cache_key_text(key, getenv(variables[i]));
    return key;
}

/* `goal` is NULL for everything. The images are NVRTC's, so make is left without nvcc. */
static const Job *start_make(Build *b, const char *goal)
{
    const char *const command[] = {
        "make",  "-s", "-C", b->folder, arena_format(b->arena, "-j%d", parallel_threads()),
        "NVCC=", goal, NULL,
    };

    unsetenv("MAKEFLAGS"); /* those of a make that runs the compiler */
    unsetenv("MAKELEVEL");
    return jobs_add(&b->jobs, (Job){.command = arena_copy(b->arena, command, sizeof command)});
}

static const char *product_path(const Build *b, const Products *p, int i)
{
    return place(b, path_join(b->arena, p->folder, p->paths.items[i]));
}

/* Puts all the products in the folder, or none. */
static bool restore(const Build *b, const Products *p)
{
    Bytes *entries = arena_array(b->arena, Bytes, p->paths.count);

    for (int i = 0; i < p->paths.count; i++)
        if (!(entries[i] = cache_get(b->arena, cache_key_text(p->key, p->paths.items[i]))).data)
            return false;
    for (int i = 0; i < p->paths.count; i++)
        file_write(b->arena, product_path(b, p, i), entries[i].data, entries[i].count);
    return true;
}

static void keep(const Build *b, const Products *p)
{
    for (int i = 0; i < p->paths.count; i++)
        cache_put(b->arena, cache_key_text(p->key, p->paths.items[i]),
                  file_read(b->arena, NULL, product_path(b, p, i), PRODUCT_LIMIT_BYTES));
}

static Products runtime_objects(const Build *b, CacheKey toolchain)
{
    const EmbeddedList sources = host_runtime(b->arena, b->compilation->options.target.kind);
    Products p = {.folder = host_parts(b->arena, b->name),
                  .paths = host_objects(b->arena, sources),
                  .key = cache_key_text(toolchain, embedded_find("codegen/host/host.mk")->text)};

    for (int i = 0; i < sources.count; i++)
        p.key = cache_key_text(p.key, sources.items[i]->text);
    return p;
}

/* Leaves make to do whatever the cache lacks. */
static void link_program(Build *b)
{
    const char *shared_library = arena_format(b->arena, "lib%s.so", b->name);
    Products p = {.folder = "", .key = b->key};

    list_push(b->arena, &p.paths, b->name);
    list_push(b->arena, &p.paths, arena_format(b->arena, "lib%s.a", b->name));
    list_push(b->arena, &p.paths, shared_library);
    if (restore(b, &p)) {
        file_make_executable(place(b, b->name));
        file_make_executable(place(b, shared_library));
        return;
    }
    jobs_wait(&b->jobs, start_make(b, NULL));
    keep(b, &p);
}

/* Sources, kernels and weights. */

static void write_sources(Build *b)
{
    Arena *a = b->arena;
    const Plan *plan = b->compilation->plan;
    const HostFileList files = host_files(a, plan, b->name);
    const bool for_gpu = plan->program->target.kind == TARGET_CUDA;
    Writer kernels = {.arena = a}, json = {.arena = a};

    for (int i = 0; i < files.count; i++)
        add_text(b, files.items[i].path, files.items[i].text);
    if (for_gpu)
        cuda_emit(&kernels, plan);
    else
        cpu_emit(&kernels, plan, host_cpu_table(a, b->name));
    add_text(b, arena_format(a, "%s.%s", b->name, for_gpu ? "cu" : "cpu.c"), writer_text(&kernels));
    report_json(&json, plan);
    add_text(b, arena_format(a, "%s.plan.json", b->name), writer_text(&json));
}

typedef List(const Image *) ImageList;

static ImageList start_images(Build *b)
{
    const Plan *plan = b->compilation->plan;
    const Target *t = &plan->program->target;
    ImageList images = {0};

    for (int i = 0; t->kind == TARGET_CUDA && i < plan->compiled.count; i++) {
        const Kernel *k = plan->compiled.items[i];

        for (int m = 0; m < t->machine_count; m++)
            if (kernel_code_owner(k, m) == k)
                list_push(b->arena, &images,
                          nvrtc_compile(&b->jobs, k, t->machines[m], k->solutions[m]));
    }
    return images;
}

static void add_image(Build *b, const Image *image)
{
    Arena *a = b->arena;
    const Kernel *k = image->kernel;
    const Machine *m = image->machine;

    jobs_wait(&b->jobs, image->job);
    driver_dump(b->compilation, arena_format(a, "%s.%s.cu", k->name, m->name), image->source);
    driver_dump(b->compilation, arena_format(a, "%s.%s.log", k->name, m->name), image->log);
    if (!image->cubin.data) {
        jobs_cancel(&b->jobs);
        fail("NVRTC cannot compile %s (%s; %s) for %s; --dump DIR keeps its source\n%s", k->name,
             kernel_summary(a, k), solution_text(a, image->solution), m->name, image->log);
    }
    add_file(b, part(b, host_image_path(a, k, m, "cubin")), image->cubin.data, image->cubin.count);
    add_text(b, part(b, host_image_path(a, k, m, "ptx")), image->ptx);
    progress_advance(b->progress, 1);
}

static void write_weights(void *context)
{
    const Build *b = context;

    driver_write_weights(b->compilation, place(b, arena_format(b->arena, "%s.weights", b->name)));
}

static void build_in(const Compilation *c, const char *folder)
{
    Build b = {c, c->arena, folder, c->options.name, .jobs.arena = c->arena};

    b.key = toolchain_key(&b);
    b.progress = progress_start("compiling", plan_code_count(c->plan) + 1);

    const Products runtime = runtime_objects(&b, b.key);
    write_sources(&b);

    const bool runtime_cached = restore(&b, &runtime);
    const Job *runtime_job = runtime_cached ? NULL : start_make(&b, "runtime-objects");
    jobs_add(&b.jobs, (Job){.work = write_weights, .context = &b});

    const ImageList images = start_images(&b);
    for (int i = 0; i < images.count; i++)
        add_image(&b, images.items[i]);
    jobs_wait(&b.jobs, runtime_job);
    if (!runtime_cached)
        keep(&b, &runtime);
    link_program(&b);
    progress_finish(b.progress);
    jobs_wait_all(&b.jobs);
}

/* Finds what would stop a build before anything is written. */
static void check_needs(const Compilation *c)
{
    driver_require_weights(c);
    if (c->options.target.kind == TARGET_CUDA)
        nvrtc_require(c->arena);
}

void driver_build(const Compilation *c, const char *folder)
{
    check_needs(c);
    publish_check(c->arena, folder, c->options.name);

    const char *record = path_join(c->arena, host_parts(c->arena, c->options.name), "companions");
    const Companions companions = companions_find(c->arena, c->options.model, folder, record);
    folder_create(c->arena, folder);

    const char *scratch = folder_scratch(c->arena, folder);
    build_in(c, scratch);
    companions_copy(c->arena, &companions, scratch);
    publish(c->arena, scratch, folder, c->options.name);
    companions_remove_stale(&companions);
}

const char *driver_build_scratch(const Compilation *c)
{
    check_needs(c);

    const char *cache = cache_folder(c->arena), *temporary = getenv("TMPDIR");
    const char *scratch = folder_scratch(c->arena, cache ? cache : temporary ? temporary : "/tmp");

    build_in(c, scratch);
    return scratch;
}
