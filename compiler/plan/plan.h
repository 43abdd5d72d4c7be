/* The plan: a program with every kernel, order, dependency and byte offset decided.
 * Emitters print it, reports show it and the verifier checks it.
 *
 * Planning fills in the fields of program.h and kernel.h that are marked as the planner's:
 *
 *  - Equal kernels become one, with an id, a name and a solution for each machine.
 *  - A routine's commands stand in an order in which they can run, and Command.id is the index.
 *    `after` is ascending and covers every hazard, reused arena bytes included. Unless the
 *    routine's schedule has `branches`, it is just the previous command.
 *  - A command has a workspace if its kernel's solution for any machine needs one.
 *  - Buffer.offset is a multiple of BUFFER_ALIGNMENT within the buffer's region: the arena for
 *    activations and workspaces, the weights, the state, or the staging area for ports. Weights
 *    and states lie in the order of their lists. Entries share the arena and the staging area;
 *    there an entry's inputs come first and its outputs follow, each in order. Before them
 *    is one place for every entry's words, if any has them, so that they outlast other calls.
 *  - With several places, a region is each place's part of it in turn, and the weights' list is
 *    sorted so. State and ports are on the first device. */
#ifndef INGOT_PLAN_PLAN_H
#define INGOT_PLAN_PLAN_H

#include "target/program.h"

enum { BUFFER_ALIGNMENT = 256 };

/* Picks a kernel's solution for a machine from `candidates`, which are cheapest first, or returns
 * NULL to accept the first. It is asked once for each machine and distinct kernel, whose id and
 * name are set. `key` is a hash of kernel_signature in 16 hex digits, for files to store. */
typedef const Solution *SolutionChooser(void *context, const Machine *m, const Kernel *k,
                                        const char *key, SolutionList candidates);

typedef struct Plan Plan;

typedef struct {
    int64_t memory_limit;    /* --memory-limit, on Memory.total; 0 for none */
    bool guard;              /* --guard */
    bool serial;             /* keep every entry one chain */
    DeviceList devices;      /* --devices; a program is spread over them once only */
    SolutionChooser *choose; /* --tuning; may be NULL */
    void *choose_context;

    /* NULL, or the plan of the same model if its indices held back no state, bare filters were left
     * to row kernels, the integers pass did not run, gathers kept their checks, and fusion made
     * none of the choices that ask leaves_lax_form. Where that changes no weights, weights files
     * know a plan by its lax form, as tuning files do. */
    const Plan *lax;
} PlanOptions;

/* The bytes that `create` allocates on the devices. Each is a multiple of BUFFER_ALIGNMENT. */
typedef struct {
    int64_t weights; /* prepared; entries and clones share them */
    int64_t state;
    int64_t arena;   /* activations and workspaces: the most that an entry needs */
    int64_t staging; /* the inputs and outputs of calls with host pointers: likewise */
    int64_t total;   /* the sum of these four */

    /* Apart from the total, since the number of threads is chosen at run time. */
    int64_t thread_scratch; /* for each thread of a CPU program */
} Memory;

/* What one device holds, or the host's pinned memory. */
typedef struct {
    int ordinal; /* of a device's GPU */
    Memory memory;
    int tensors; /* prepared weights */
    int experts;
} Place;

/* The commands, by id, from the first that uses an arena buffer to the last. */
typedef struct {
    int first, last;
} Lifetime;

/* What is known of a routine once it is ordered and placed. */
typedef struct {
    int64_t arena_bytes;
    int64_t lower_bound_bytes; /* the peak of live bytes, commands in order, sizes rounded up */
    int64_t unshared_bytes;    /* what its arena buffers would take with no reuse */
    int64_t staging_bytes;
    int64_t device_arena_bytes[MAX_DEVICES];
    bool branches;        /* some commands may run side by side */
    double cost_us;       /* estimated, on the first machine */
    Command **as_written; /* the commands in the order that defines their meaning */
} Schedule;

typedef List(Kernel *) KernelList;

struct Plan {
    Program *program;
    KernelList kernels;  /* the distinct ones; Kernel.id is the index */
    KernelList compiled; /* the first of them: those that are launched, and so have code */
    uint64_t *keys;     /* the hash of each one's signature, which a SolutionChooser gets as text */
    BufferList buffers; /* all of them; Buffer.id is the index */
    Lifetime *lifetimes; /* by Buffer.id; meaningful in the arena */
    Schedule *schedules; /* one for each routine */
    Memory memory;
    Place devices[MAX_DEVICES]; /* their sum is `memory` */
    Place host;                 /* experts that are not resident */

    /* Identifies the weights' layout, their recipes and the kernels that read them: a weights file
     * suits every plan with its fingerprint. Tuning, guards and weights' values leave it alone. */
    uint64_t fingerprint;

    /* 0 unless guarded. Then every buffer but a weight has this many bytes that are no other live
     * buffer's just before its first byte and just after its last, and entries are chains. */
    int64_t fence_bytes;
};

/* Plans and verifies `program`, in place; exceeding the memory limit is an error. A program may be
 * planned again with other options, which invalidates its earlier plan. */
Plan *plan_create(Arena *a, Program *program, const PlanOptions *options);

/* How many pieces of code its kernels have, for all machines. */
int plan_code_count(const Plan *plan);

/* NULL if the plan is sound, else what is wrong with it. Shares no logic with the planner. */
const char *plan_verify(Arena *a, const Plan *plan);

/* The buffers of the ports that a caller sees: the inputs, then the outputs. */
BufferList routine_ports(Arena *a, const Routine *r);

/* The input that the host computes from a call's sizes, or NULL. */
static inline Buffer *routine_words(const Routine *r)
{
    return r->entry->sizing.words.count ? r->inputs.items[r->inputs.count - 1] : NULL;
}

/* The distinct buffers that a command reads, that it writes (its workspace too), and that it uses
 * in the arena. */
BufferList command_reads(Arena *a, const Command *command);
BufferList command_writes(Arena *a, const Command *command);
BufferList command_temporaries(Arena *a, const Command *command);

const char *buffer_kind_name(BufferKind kind);   /* "activation", "weight" */
const char *command_kind_name(CommandKind kind); /* "launch", "copy" */

/* Whether a call gives it sizes, or data decides an output's. */
static inline bool entry_varies(const Entry *e)
{
    return e->sizing.dims || (e->outputs.count && e->outputs.items[e->outputs.count - 1].is_shape);
}

/* The entry of the graph, and so the routine, that a call of `entry` runs. 0 stands for a bound. */
int entry_class(const Graph *g, int entry, const int64_t sizes[MAX_DIMS]);

/* "B = 2, T = 5", of the dims that a call gives; and "encode for B <= 2, T <= 8". */
const char *entry_sizes_text(Arena *a, const Graph *g, int entry, const char *relation,
                             const int64_t sizes[MAX_DIMS]);
const char *entry_title(Arena *a, const Graph *g, int entry);

/* "T + 1", or "?" if data decides it; and "f32[B, T + 1]". */
const char *port_size_text(Arena *a, const Graph *g, const Port *port, int axis);
const char *port_type_text(Arena *a, const Graph *g, const Port *port);

/* A kernel's key as files and reports spell it. */
const char *kernel_key_text(Arena *a, uint64_t key);

/* The size of the weights' region, and of their file but for its header. */
static inline int64_t plan_weights_bytes(const Plan *plan)
{
    return plan->memory.weights + plan->host.memory.weights;
}

static inline bool buffer_in_arena(const Buffer *b)
{
    return b->kind == BUFFER_ACTIVATION || b->kind == BUFFER_WORKSPACE;
}

#endif
