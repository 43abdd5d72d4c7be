/* A plan as the runtime reads it. Each NAME.c fills these tables, and decides nothing else. */
#ifndef INGOT_RUNTIME_PROGRAM_H
#define INGOT_RUNTIME_PROGRAM_H

#include "ingot.h"

#include <stdbool.h>

/* Changes with these tables: programs linked together share one copy of the runtime. */
enum { INGOT_PROGRAM_VERSION = 7 };

static inline int ingot_dtype_bytes(ingot_dtype dtype)
{
    static const unsigned char bytes[] = {
        [INGOT_BOOL] = 1, [INGOT_I8] = 1,  [INGOT_I16] = 2, [INGOT_I32] = 4, [INGOT_I64] = 8,
        [INGOT_U8] = 1,   [INGOT_U16] = 2, [INGOT_U32] = 4, [INGOT_U64] = 8, [INGOT_F16] = 2,
        [INGOT_BF16] = 2, [INGOT_F32] = 4, [INGOT_F64] = 8};

    return bytes[dtype];
}

enum { INGOT_MAX_DEVICES = 16, INGOT_MAX_PLACES = INGOT_MAX_DEVICES + 1 };

/* A region's offsets run through each place's part of it in turn, and each part is one allocation.
 */
typedef enum { INGOT_WEIGHTS, INGOT_STATE, INGOT_ARENA, INGOT_STAGING, INGOT_REGIONS } ingot_region;

/* A buffer in INGOT_STAGING is a port, which a caller's own memory may stand in for, or holds a
 * schedule's words. */
typedef struct {
    const char *name;
    ingot_region region;
    uint64_t offset, bytes;
    int port; /* its place among its entry's, or INGOT_NO_PORT */
    int last; /* in the arena: the last command that uses it */
} ingot_buffer;

/* Does one of `shares` independent parts of a CPU kernel. `arguments` ends with the workspace, if
 * there is one; `scratch` is the calling thread's, aligned to 64 bytes. */
typedef void ingot_cpu_function(void *const *arguments, void *scratch, uint32_t *fault, int share,
                                int shares);

/* What a kernel that `leads` gets in place of scratch. It is called once, and shares its work out
 * itself: `run` returns when up to `tasks` shares of the function are done. */
typedef struct {
    void (*run)(void *pool, ingot_cpu_function *function, void *const *arguments, int64_t tasks,
                uint32_t *fault);
    void *pool;
} ingot_crew;

/* A TMA descriptor over one of a kernel's arguments. Dimensions go from the innermost. */
typedef struct {
    int argument;
    ingot_dtype dtype;
    uint64_t offset_bytes;
    int rank;
    uint64_t dims[5], stride_bytes[5]; /* stride_bytes[0] is unused */
    uint32_t box[5], steps[5];
    int swizzle_bytes;
    bool im2col; /* then box[0] is channels and box[1] pixels */
    int lower[3], upper[3];
    bool tf32; /* floats are rounded as they are loaded */
} ingot_tensor_map;

enum { INGOT_MAX_NUMBERS = 48 };

/* An integer for code that several kernels share, laid out as in number.cuh. */
typedef struct {
    int32_t value;
    uint32_t multiplier, shift;
} ingot_number;

/* How one kernel runs on one machine. */
typedef struct {
    uint64_t workspace_bytes;

    /* CUDA. It takes its arguments, the workspace if any, the fault word if any, its maps, then its
     * numbers. */
    const char *symbol; /* NULL for the kernel's own name */
    const void *cubin;
    const char *ptx; /* for a GPU that cannot load the cubin; may be NULL */
    unsigned grid[3], cluster[3], threads, shared_bytes;
    int map_count;
    const ingot_tensor_map *maps;
    int number_count;
    const ingot_number *numbers;

    /* CPU. */
    int64_t tasks; /* the most shares that are worth making */
    bool leads;
} ingot_code;

typedef struct {
    const char *name;
    const char *summary;
    int argument_count;
    const char *access; /* a letter for each argument: r(ead), w(ritten) or u(pdated) */
    bool faults;
    double flops, bytes; /* the least work it can do */
    ingot_dtype dtype;   /* of a collective's arguments */
} ingot_kernel;

typedef struct {
    const char *name;       /* as --arch spells it */
    const ingot_code *code; /* one for each compiled kernel */

    /* GPUs. */
    int capability;
    bool exact;    /* later GPUs cannot run its code */
    bool overlaps; /* a kernel may start while the one before it still runs */
    double bytes_per_us, flops_per_us;

    /* CPUs. */
    ingot_cpu_function *const *functions; /* one for each kernel */
    const char *(*missing)(void);         /* a feature that this processor lacks, or NULL */
    uint64_t scratch_bytes;               /* of each thread */
} ingot_machine;

enum { INGOT_NO_BUFFER = -1 };

typedef struct {
    int buffer;
    uint64_t offset; /* into it */
} ingot_argument;

/* A copy is of its first argument to its second, on another device. A collective sets its second
 * to the sum of every rank's first, or to all of them in turn. */
typedef enum { INGOT_LAUNCH, INGOT_COPY, INGOT_ALL_REDUCE, INGOT_ALL_GATHER } ingot_command_kind;

typedef struct {
    ingot_command_kind kind;
    int kernel, device;
    int arguments;          /* where its own start among the schedule's */
    int workspace;          /* a buffer, or INGOT_NO_BUFFER */
    int after, after_count; /* likewise, its direct predecessors */
    const char *place;      /* in the model's source */
} ingot_command;

enum { INGOT_MAX_WORDS = 256 };

/* The commands of one entry for one class of sizes, in an order in which they can run. */
typedef struct {
    int entry;
    const int *ports; /* their buffers */
    int command_count;
    const ingot_command *commands;
    const ingot_argument *arguments;
    const int *predecessors;
    const int64_t *bounds; /* the most of each dim that it has room for */

    /* What the host computes from a call's sizes for the kernels. Every schedule's buffer for these
     * has the same place, where no port lies. */
    int words, word_count;
    void (*compute_words)(const int64_t *dims, int64_t *words);
} ingot_schedule;

/* What follows from an entry's sizes. Either may be NULL. */
typedef struct {
    void (*shapes)(const int64_t *dims, ingot_shape *shapes); /* sets the axes that follow dims */

    /* The first rule that is broken and depends on no `unknown` dim, as a fault reads; or NULL. */
    const char *(*broken_rule)(const int64_t *dims, uint32_t unknown);
} ingot_formulas;

struct ingot_program {
    int version;
    ingot_signature signature;
    ingot_sizing sizing;
    const ingot_formulas *formulas; /* one for each entry */
    const struct ingot_backend *backend;
    uint64_t fingerprint; /* of the weights' recipes and offsets */
    uint64_t region_bytes[INGOT_REGIONS];
    uint64_t fence_bytes; /* unused around every buffer but a weight; 0 unless built with --guard */

    int buffer_count, kernel_count, machine_count, fault_count;
    int compiled_count; /* the first kernels; the rest describe commands that are no launches */
    const ingot_buffer *buffers;
    const ingot_kernel *kernels;
    const ingot_machine *machines; /* best first */
    const char *const *faults;     /* fault c is faults[c - 1], as "place: error: message" */
    const int *states;             /* their buffers; with expert layers, one more counts uses */

    /* One for each entry, at the bounds; then those of smaller classes, the cheapest first. */
    int schedule_count;
    const ingot_schedule *schedules;

    int ranks; /* of --tensor-parallel; 0 without it */
};

static inline int program_ranks(const ingot_program *p)
{
    return p->ranks ? p->ranks : 1;
}

extern const struct ingot_backend ingot_cpu_backend, ingot_cuda_backend;

/* How the runner, and whoever opens a libNAME.so, finds its program. */
extern const ingot_program *const ingot_default_program;

/* Defines `symbol` as a file's bytes and a terminator. The path is from the build's folder. */
#define INGOT_EMBED(symbol, path)                                                                  \
    extern const char symbol[] __attribute__((visibility("hidden")));                              \
    __asm__(".pushsection .rodata\n.balign 16\n" #symbol ":\n.incbin \"" path "\"\n.byte 0\n"      \
            ".popsection")

#endif
