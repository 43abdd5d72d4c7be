/* See spy.h. */
#include "spy.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

Spy spy;

static bool must_fail(const char *name, bool matters)
{
    if (spy.doomed && strcmp(name, spy.doomed) == 0)
        return true;
    if (spy.countdown <= 0 || --spy.countdown > 0)
        return false;
    spy.failed = name;
    spy.failure_matters = matters;
    return true;
}

/* The C library. */

#define WRAP(Result, name, ...)                                                                    \
    Result __real_##name(__VA_ARGS__);                                                             \
    Result __wrap_##name(__VA_ARGS__);                                                             \
    Result __wrap_##name(__VA_ARGS__)

static bool may_allocate(const char *name)
{
    spy.host_allocations++;
    if (must_fail(name, true)) {
        errno = ENOMEM;
        return false;
    }
    spy.live++;
    return true;
}

WRAP(void *, malloc, size_t bytes)
{
    return may_allocate("malloc") ? __real_malloc(bytes) : NULL;
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return may_allocate("calloc") ? __real_calloc(count, size) : NULL;
}

WRAP(void *, aligned_alloc, size_t alignment, size_t bytes)
{
    return may_allocate("aligned_alloc") ? __real_aligned_alloc(alignment, bytes) : NULL;
}

WRAP(int, posix_memalign, void **memory, size_t alignment, size_t bytes)
{
    return may_allocate("posix_memalign") ? __real_posix_memalign(memory, alignment, bytes)
                                          : ENOMEM;
}

WRAP(void, free, void *memory)
{
    spy.live -= memory != NULL;
    __real_free(memory);
}

WRAP(void *, mmap, void *at, size_t bytes, int access, int flags, int file, off_t offset)
{
    return may_allocate("mmap") ? __real_mmap(at, bytes, access, flags, file, offset) : MAP_FAILED;
}

WRAP(int, munmap, void *at, size_t bytes)
{
    spy.live--;
    return __real_munmap(at, bytes);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *context)
{
    return may_allocate("pthread_create") ? __real_pthread_create(thread, attributes, run, context)
                                          : EAGAIN;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    spy.live--;
    return __real_pthread_join(thread, result);
}

/* The driver. All its parameters are integers or pointers, so one form passes any of them on. */

typedef uintptr_t W;

#define PARAMETERS W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k, W l, W m, W n, W o
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o

typedef CUresult Function(PARAMETERS);

static Function *real[CALL_COUNT];

static const char *const names[] = {
#define X(name, ...) "cu" #name,
    CUDA_FUNCTIONS(X)
#undef X
};

static bool mentions(Call call, const char *const *words)
{
    while (*words && !strstr(names[call], *words))
        words++;
    return *words;
}

/* A release that fails still releases: there is nothing else that a caller could do. */
static CUresult pass_on(Call call, PARAMETERS)
{
    static const char *const acquiring[] = {"Create", "Alloc",       "Retain", "Push",
                                            "Load",   "Instantiate", NULL};
    static const char *const releasing[] = {"Destroy", "Free", "Release", "Pop", "Unload", NULL};
    const bool releases = mentions(call, releasing);
    const bool optional = releases || call == CALL_MemGetInfo_v2 || call == CALL_ModuleLoadData ||
                          call == CALL_CtxEnablePeerAccess;
    const bool fails = must_fail(names[call], !optional);

    spy.calls[call]++;
    spy.driver_calls++;
    if (fails && !releases)
        return spy.failure;

    const CUresult result = real[call](ARGUMENTS);

    if (result != CUDA_SUCCESS)
        return result;
    spy.live += mentions(call, acquiring) - releases;
    spy.live_graphs += (call == CALL_GraphInstantiateWithFlags) - (call == CALL_GraphExecDestroy);
    spy.device_bytes += call == CALL_MemAlloc_v2 ? (long)b : 0;
    return fails ? spy.failure : CUDA_SUCCESS;
}

#define X(name, ...)                                                                               \
    static CUresult spy_##name(PARAMETERS)                                                         \
    {                                                                                              \
        return pass_on(CALL_##name, ARGUMENTS);                                                    \
    }
CUDA_FUNCTIONS(X)
#undef X

WRAP(void *, dlsym, void *library, const char *name)
{
    static Function *const spies[] = {
#define X(name, ...) spy_##name,
        CUDA_FUNCTIONS(X)
#undef X
    };
    void *found = __real_dlsym(library, name);

    for (int call = 0; found && call < CALL_COUNT; call++) {
        if (strcmp(name, names[call]) == 0) {
            real[call] = (Function *)found;
            return (void *)spies[call];
        }
    }
    return found;
}
