/* Machines, and the kernel families that run on them. */
#ifndef INGOT_TARGET_TARGET_H
#define INGOT_TARGET_TARGET_H

#include "target/kernel.h"

typedef enum { TARGET_CUDA, TARGET_CPU } TargetKind;

/* What a GPU can do beyond sm_80. Families ask for these, and never for a capability. */
typedef enum {
    FEATURE_CLUSTERS = 1 << 0,  /* blocks that run together and read each other's shared memory */
    FEATURE_OVERLAP = 1 << 1,   /* a kernel starts while the one before it still runs */
    FEATURE_BULK_COPY = 1 << 2, /* the copy engine (TMA), with or without a tensor map */
    FEATURE_WGMMA = 1 << 3,     /* products by warpgroups, from shared memory */
    FEATURE_SLOW_MMA = 1 << 4,  /* mma.sync reaches only a part of the tensor cores' rate */
    FEATURE_EXACT = 1 << 5,     /* its code runs on no later GPU */
} Feature;

typedef struct {
    const char *name; /* as --arch spells it */
    TargetKind kind;

    /* GPUs. The figures are those of the architecture's usual part. */
    int capability; /* 80 for sm_80 */
    unsigned features;
    int least_toolkit; /* 1208 for CUDA 12.8; 0 if any will do */
    int processors;    /* streaming multiprocessors */
    int shared_bytes;  /* the most that a block can have, on every GPU that runs this code */
    int processor_shared_bytes; /* likewise, but on the usual part; blocks divide this */
    double bytes_per_us;        /* of device memory */
    double flops_per_us;        /* of dense 16-bit tensor-core products */
    const struct Costs *costs;

    /* CPUs. */
    int vector_floats, vector_registers;
} Machine;

static inline bool machine_has(const Machine *m, unsigned features)
{
    return (m->features & features) == features;
}

typedef struct {
    TargetKind kind;
    int machine_count;
    const Machine *machines[MAX_MACHINES]; /* best first; a program runs the first that suits */
    bool tf32;      /* --dtype tf32 on a GPU: products of f32 may round their operands */
    bool fast_sums; /* --fast-sums: products of E4M3 may leave whole sums to tensor cores */
} Target;

/* `archs` is --arch: names with commas between, or NULL for the default. */
Target target_create(Arena *a, TargetKind kind, const char *archs);

/* The best machine that a GPU of this compute capability can run; NULL if it is too old. */
const Machine *cuda_machine_for(int capability);

/* A TMA descriptor that a kernel takes by value. Dimensions go from the innermost. */
typedef struct {
    const char *name; /* its member in the kernel's structure */
    int arg;
    int64_t offset_bytes;
    int rank;
    int64_t dims[5], stride_bytes[5]; /* stride_bytes[0] is unused */
    int box[5], steps[5];             /* steps are the element strides, at least 1 */
    int swizzle_bytes;                /* 0, 32, 64 or 128 */
    bool im2col;                      /* then box[0] is channels and box[1] pixels */
    int lower[3], upper[3];           /* the corners, for im2col */
} TensorMap;

typedef struct {
    const char *name;
    int64_t value;
} Parameter;

/* The number of resident blocks follows from the rows, so shared code takes it with its launch. */
bool parameter_is_launched(const Parameter *p);

/* Work on a CPU, in parts that threads can take, and the most threads that are worth using. */
typedef struct {
    int64_t units, tasks;
} Division;

/* Code that runs several kernels, which differ only in some integers. */
typedef struct {
    const Kernel *owner; /* the first of them, whose name it has; NULL if the code is not shared */
    const char *text;
    List(int) numbers; /* what this kernel's launch gives it */
} SharedCode;

/* One way to run a kernel on one machine.
 *
 * A CUDA kernel takes, in order: its arguments; the workspace, if `workspace_bytes` is not 0; the
 * fault word, if it can fault; its tensor maps; and the numbers of shared code. */
typedef struct Solution {
    const struct Family *family;
    List(Parameter) parameters; /* become constants for the template, and identify the solution */
    double cost_us;             /* estimated, among its neighbours in a graph */
    double usual_us;            /* likewise for Extent.usual; 0 if the family does not say */
    int64_t workspace_bytes;    /* uninitialised at each launch */

    /* CUDA. */
    int64_t grid[3];
    int threads, cluster[3];  /* unset sizes count as 1 */
    int blocks_per_processor; /* for __launch_bounds__; 0 leaves it open */
    int shared_bytes;         /* all dynamic */
    int lone_shared_bytes;    /* 0, or more, with which no two blocks share a processor */
    List(TensorMap) maps;
    SharedCode shared; /* set once the plan is made */
    bool staged; /* each segment's plain store goes to shared memory, for the family to pass on */

    /* CPU: the kernel is up to `tasks` independent calls, each with this much scratch. */
    int64_t tasks, scratch_bytes;
    const Division *divisions[LOOP_PARTS]; /* a loop is one call, which divides each phase so */
} Solution;

typedef List(Solution *) SolutionList;

static inline const Kernel *kernel_code_owner(const Kernel *k, int machine)
{
    return k->solutions[machine]->shared.owner ? k->solutions[machine]->shared.owner : k;
}

/* A template in codegen/kernels/, and the knowledge of when and how to use it. */
typedef struct Family {
    const char *name; /* of the template's function */
    const char *file; /* the template's, without its folder; NULL if the emitter needs none */
    TargetKind target;
    KernelKind kind;
    /* Appends every solution worth measuring; none if the family cannot run this kernel. */
    void (*propose)(Arena *a, const Machine *m, const Kernel *k, SolutionList *list);
} Family;

extern const Family nccl_family, mpi_family;

/* For `propose`: appends an empty solution, and adds a parameter to one. */
Solution *solution_add(Arena *a, SolutionList *list, const Family *family);
void solution_set(Arena *a, Solution *s, const char *name, int64_t value);

int64_t solution_get(const Solution *s, const char *name);
const char *solution_text(Arena *a, const Solution *s); /* "family name=value ..." */

/* Every solution for a kernel, cheapest first. Fusion makes only kernels that have one. */
SolutionList target_solutions(Arena *a, const Machine *m, const Kernel *k);

/* Roughly what a GPU's planned kernel would take with f16 in place of f32. */
double target_halves_us(const Machine *m, const Kernel *k);

/* What the passes ask. Each answer holds for all of the target's machines. */

/* The most lanes that a chunk has. */
int target_lanes(const Target *t);

/* WeightLayout.panel for every weight that a product reads. */
int target_panel(const Target *t);

/* Whether a product of bytes is faster than one of the floats that they stand for. */
bool target_multiplies_bytes(const Target *t);

/* Whether a family runs products of this size with a prologue. */
bool target_takes_prologue(const Target *t, const Product *p);

/* Whether the families that run this product take stages in its segments, and compute its row
 * values once a tile. Only `m` and `dtype` are set. */
bool target_takes_strips(const Target *t, const Product *p);

/* Whether products whose operands have a Format run on tensor cores. */
bool target_takes_codes(const Target *t);

/* Whether folding a norm of this shape into its products is faster than a kernel of its own.
 * `input_is_kept` says that its input has to be stored as well. */
bool target_gains_by_folding(const Target *t, Shape shape, bool input_is_kept);

/* Whether a family runs this attention; only its sizes and type are set. If not, it is spelt out.
 */
bool target_takes_attention(const Target *t, const Attention *attention);

#endif
