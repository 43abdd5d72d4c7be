/* Kernels: what fusion produces, targets choose code for, and emitters print.
 * A kernel names no buffer, only its arguments, so repeated layers share one. */
#ifndef INGOT_TARGET_KERNEL_H
#define INGOT_TARGET_KERNEL_H

#include "graph/expr.h"
#include "graph/graph.h"

enum { MAX_MACHINES = 4, ARG_ALIGNMENT = 16 };

/* A pointer that a kernel is given. It is aligned to ARG_ALIGNMENT bytes at least. */
typedef struct {
    DType dtype;
    int64_t count; /* of elements */
    bool read, written;
    bool constant; /* a prepared weight: safe to read before earlier kernels finish */
    bool aside;    /* only says what is needed, for the extent or a watch */
} Arg;

/* Whether `x` loads a weight at a fixed address, as it may before earlier kernels finish. */
static inline bool is_early_load(const Arg *args, const Expr *x)
{
    return x->kind == EX_LOAD && args[x->arg].constant && !x->operands[0]->loads;
}

/* A reduction along a body's row, which all the threads of that row make together. */
typedef struct {
    Fn combine;
    const Expr *value; /* may use earlier stages */
} Stage;

enum { NO_ARG = -1 };

/* arg[index] = value, converted to the argument's type. A store to NO_ARG raises `fault` instead.
 */
typedef struct {
    int arg, fault;
    const Expr *index, *value;
    const Expr *guard; /* NULL, or the bool that it is made under */
    bool per_row;      /* made once a row, rather than once an element */
} Store;

/* Each has a fault word, in this order, after that of the code. */
typedef enum {
    WATCH_ROUNDING, /* notes a finite value that is too large for f16 */
    WATCH_RESULT,   /* the others note one that is not finite: in a result, */
    WATCH_SUSPECT,  /* in a product, which an overflow would explain, */
    WATCH_EXCUSE,   /* or before any rounding, which would explain that too */
} WatchKind;

enum { WATCH_KINDS = WATCH_EXCUSE + 1 };

/* An f32 value of a body that is looked at where the stores are made. */
typedef struct {
    WatchKind kind;
    const Expr *value;
    bool per_row;
} Watch;

enum { UNROLLED_FOLD = 25 }; /* the most steps of a fold that a CPU unrolls */

/* Work over rows x chunks x lanes, in VAR_ROW, VAR_CHUNK and VAR_LANE: the stages in order, then
 * the stores. An argument that is both read and written is read only where it is then stored. */
typedef struct {
    int64_t rows, chunks;
    int lanes;
    List(Stage) stages;
    List(Store) stores;
    List(Watch) watches;
} Body;

typedef enum { CODE_NONE, CODE_I8, CODE_U8, CODE_E4M3 } Code;

enum {
    SCALE_GROUP = 128,
    LONGEST_FAST_SUM = 16384, /* past which 14 bits would hold little of a sum of one sign */
};

/* How an operand lies in memory when a product multiplies its bytes as they are, or attention
 * widens them. Scales that hold for a whole row are no part of it: the epilogue applies those. */
typedef struct {
    Code code;
    const Expr *scale; /* NULL, or that of SCALE_GROUP elements, whose number is VAR_CHUNK */
} Format;

/* A tensor that a kernel family reads in its own way; each family says in which variables.
 * `value` always gives the element. When the element is also just `valid ? arg[index] : 0`, with a
 * chunk's lanes adjacent and aligned, and `valid` the same for all of them, it is *addressable*.
 * With a format, that holds of the element's code instead. */
typedef struct {
    const Expr *value;
    int64_t chunks;
    int lanes;
    int arg;           /* NO_ARG unless addressable */
    const Expr *index; /* of lane 0 */
    const Expr *valid; /* NULL when always */
    Format format;
} Operand;

/* Whether it is a weight at a fixed address, which may be read before earlier kernels finish. */
bool operand_is_early(const Arg *args, const Operand *x);

/* The greatest number of elements that divides every distance by which the batch moves an
 * addressable operand; 0 if the batch does not move it. */
int64_t operand_batch_unit(const Operand *x);

enum { STRIP_WIDTH = 32 }; /* columns */

/* A run of a product's columns that has its own epilogue. The body's chunk c consumes the
 * accumulators of columns first + c * width and up, where width is Product.chunk_width; its lanes
 * may be fewer, when each combines several columns. Its row is batch * m + row.
 * Its stages are f32 sums over each strip of a row, and its stores `per_row` are made once a strip;
 * with any, all segments are whole strips. */
typedef struct {
    int64_t first; /* a multiple of chunk_width */
    Body body;
} Segment;

/* How a product's `b` lies in memory when it is a prepared weight. With `panel` 0, rows of k
 * elements; else [n / panel, k, panel], the last panel filled with zeros. Quantized weights hold
 * OP_PACK words in place of elements, and their scales and zeros take the same arrangement. If
 * the operands have a format, a panel is [k / BYTE_STEP, panel, BYTE_STEP], and zeros fill k too.
 */
typedef struct {
    int panel;
    int bits;   /* 0 unless quantized */
    bool e4m3;  /* the codes are floats, and none is NaN */
    bool bytes; /* they are packed as bytes, which products with a Format share */
    int64_t group, groups;
    int codes, scales, zeros; /* arguments, or NO_ARG; an unquantized weight is `codes` */
} WeightLayout;

enum { WEIGHT_PARTS = 3, BYTE_STEP = 4 };

static inline int weight_part(const WeightLayout *l, int part)
{
    return part == 0 ? l->codes : part == 1 ? l->scales : l->zeros;
}

/* A routed weight that lies in two stacks, each with only some of its matrices, though arguments
 * and indices are those of the whole. Matrix i is at place slots[i] / 2 of the layout's arguments
 * if slots[i] is even, and of the cold ones if it is odd. These arguments are the kernel's last. */
typedef struct {
    int matrices; /* 0 unless the weight is split */
    int slots, cold[WEIGHT_PARTS];
} Split;

/* The convolution whose im2col matrix a product's `a` is: k runs over taps, then channels. Its
 * groups are the product's batches, and `channels` those of one group. */
typedef struct {
    int spatial;    /* 0 for a plain product */
    bool depthwise; /* n is `channels`, and `b` is zero unless its row is the channel */
    int input;      /* the argument holding dense [images, size..., all channels], else NO_ARG */
    int64_t images, channels;
    int64_t size[MAX_SPATIAL], output_size[MAX_SPATIAL];
    const WindowAxis *axes;
} Im2col;

/* accumulator[batch, m, n] = the sum over k of a[batch, m, k] * b[batch, n, k].
 * Both operands are in VAR_BATCH, VAR_ROW (m or n) and chunks of k. Their addresses may depend on
 * memory (Expr.loads), as a routed expert's does. On a GPU, when `dtype` is a 16-bit float, k is a
 * multiple of 8, operands have 8 lanes, and `a` and an unquantized `b` are addressable in that
 * type. Quantized weights have k padded so that their rows are whole multiples of 16 bytes.
 * Either both operands have a format or neither has. If so, `layout.bits` is 0, nothing is
 * rounded to `dtype`, sums of integer codes are exact, and on a GPU k is a multiple of 16. */
typedef struct {
    int64_t batch, m, n, k;
    DType dtype;    /* that the operands are rounded to; accumulators have expr_type(dtype) */
    bool tf32;      /* operands of f32 may be rounded to 11 bits */
    bool fast_sums; /* of E4M3 stay in the tensor cores, which keep 14 bits of them */
    Operand a, b;
    bool b_is_weight; /* then b is dense, and laid out as `layout` says */
    WeightLayout layout;
    const Expr *b_matrix; /* if so, which of its [n, k] matrices VAR_BATCH uses */
    Split split;
    Im2col im2col;
    bool sparse; /* zeros in `b` are no terms, whatever they meet in `a` */

    /* NULL, or the load of the power of two that `b` was divided by. The epilogue multiplies each
     * accumulator by it. */
    const Expr *unit;

    /* When it has stores, this computes `a` within the kernel, and `a` itself is unset: its rows
     * are batch * m + row, its chunks those of k, and its first store is the element, to no
     * argument. On a GPU it may have more, which one block makes. */
    Body prologue;

    int chunk_width; /* a power of two, at most the target's lanes */
    List(Segment) segments;
} Product;

static inline bool product_has_codes(const Product *p)
{
    return p->a.format.code != CODE_NONE;
}

static inline bool product_has_slab_scales(const Product *p)
{
    return p->a.format.scale || p->b.format.scale;
}

/* Whether it sums each SCALE_GROUP of k apart, and adds those sums up in f32. */
static inline bool product_promotes(const Product *p)
{
    return product_has_slab_scales(p) || (p->a.format.code == CODE_E4M3 && !p->fast_sums);
}

/* See OP_ATTENTION. q, k and v are in VAR_BATCH, VAR_HEAD (for k and v, the kv head), VAR_ROW
 * (the query or key) and chunks of the head's size. On a GPU they have 8 lanes. If `dtype` has 16
 * bits, they are addressable there too: in that type, or for k and v, with the format of E4M3. */
typedef struct {
    int64_t batch, heads, kv_heads, queries, keys, size, value_size;
    DType dtype;
    bool tf32; /* as in a product */
    double scale;
    bool plain; /* a query that sees no key gives NaN, not zeros */
    Operand q, k, v;
    /* Each may be NULL. The first two are in VAR_BATCH, VAR_HEAD, VAR_ROW (the query) and VAR_CHUNK
     * (the key); the others are i32 values in VAR_BATCH, with `length` clamped to [0, keys] and
     * `offset` to [-queries, keys]. */
    const Expr *mask, *bias, *length, *offset;
    /* Each may be NULL too. The first two are i32 values in VAR_BATCH and VAR_ROW, clamped to
     * [0, keys]; `sink` is in VAR_BATCH and VAR_HEAD. `score` is in the bias's variables, and its
     * accumulator 0 is the scaled score. */
    const Expr *first, *end, *sink, *score;

    /* Its rows are (batch * queries + query) * heads + head, and its accumulators a chunk of the
     * result. It has no stages. If it only stores them densely, `output` is where; else NO_ARG. */
    Body epilogue;
    int output;

    /* The kernel without its epilogue: its first arguments, and the type it would store. */
    int bare_args;
    DType bare_type;
} Attention;

/* A key whose bias is so far below another's has no weight in f32, whatever their scores. */
#define NEGLIGIBLE_BIAS (-2.5e7)

/* The keys from a query's first to its end in batch 0, were every integer in memory `loaded`. */
int64_t attention_range_size(const Attention *t, int64_t query, int64_t loaded);

/* A scan or a sort of each row of `x`, which is in VAR_ROW and VAR_CHUNK, with one lane.
 * The result goes to argument `output`, dense [rows, keep]. */
typedef struct {
    int64_t rows, length, keep;
    const Expr *x;
    Fn combine;      /* of a scan */
    bool descending; /* of a sort */
    int output;
} Sequence;

/* A value that a loop's kernel keeps to itself. Expressions know local i as argument
 * FIRST_LOCAL + i. Some have two copies, which change places after each trip. */
enum { FIRST_LOCAL = 1000 };

typedef enum {
    TURN_ANY,  /* it has one copy */
    TURN_NOW,  /* this trip's */
    TURN_NEXT, /* the other copy of the local before it */
} Turn;

typedef struct {
    DType dtype;
    int64_t count; /* of elements, for each slice */
    Turn turn;
} Local;

enum { TRIP_TILE = 16, TRIP_STEP_BYTES = 64, TRIP_PANELS = 4 };

/* result[matrices, m, n] = a[matrices, m, k] times weights, in each slice. Both are locals, and the
 * rows of `a` are `pitch` apart. Zeros fill n and k.
 *
 * On a CPU the weights lie in panels, and n is a multiple of TRIP_PANELS of them. On a GPU they lie
 * in tiles of TRIP_TILE columns, each in steps of TRIP_STEP_BYTES of k. A step is two halves, with
 * four words for each lane of a warp: lane l has columns l / 4 and 8 + l / 4 in turn, and quarter
 * l % 4 of the step. */
typedef struct {
    int64_t matrices, m, n, k, pitch;
    int64_t span; /* so many neighbouring slices use the same matrices */
    int a, weights, result;
} TripProduct;

/* Work that ends before the next phase begins: a product, if its `n` is set, or else a body of one
 * row. That is in VAR_BATCH (the slice), VAR_ROW (its place in its team), VAR_HEAD (the trip) and
 * chunks of the slice. On a GPU its stores to arguments are `per_row`: one block makes them. */
typedef struct {
    TripProduct product;
    Body body;
    const Expr *counter; /* NULL, or the variable that its one stage runs over, for each chunk */
} LoopPhase;

typedef List(LoopPhase) PhaseList;

typedef enum {
    PART_START, /* before trip 0, and as that */
    PART_TRIP,
    PART_SKIP, /* for each trip up to the bound that is not made */
    PART_END,  /* as the first trip that is not made */
} LoopPart;

enum { LOOP_PARTS = PART_END + 1 };

/* See OP_LOOP. Its work falls into *slices* that share no local, such as a batch's rows. A *team*
 * is some slices that run together, within one `span`, and whose locals lie side by side. */
typedef struct {
    int64_t bound, slices, span;
    DType dtype;       /* of its products' weights; DT_NONE without any */
    const Expr *trips; /* an index, without variables */
    const Expr *going; /* NULL, or the bool that each trip needs */
    List(Local) locals;
    PhaseList parts[LOOP_PARTS];
} Recurrence;

/* What a library does for all the ranks at once, from each one's first argument to its second. */
typedef struct {
    int ranks;
    bool sums; /* else it puts them side by side */
} Collective;

typedef enum {
    KERNEL_ROWS, /* a body alone: maps, gathers, reductions, and the general form of the others */
    KERNEL_PRODUCT,
    KERNEL_ATTENTION,
    KERNEL_SCAN,
    KERNEL_SORT,
    KERNEL_EXTERNAL, /* only arguments: it stands for the work of a command that is no launch */
    KERNEL_LOOP,
    KERNEL_COLLECTIVE,
} KernelKind;

/* The part of a kernel's work that a call needs: that with `var` below `live`. The rest may be done
 * or not, on whatever memory holds. */
typedef struct {
    const Expr *live; /* an i32 from 0 to `bound`, without variables; NULL if all is needed */
    Var var;          /* VAR_BATCH, or VAR_ROW: the rows of each batch, or attention's queries */
    int64_t bound;
    bool early;           /* it reads nothing that a kernel writes */
    const int64_t *usual; /* NULL, or its value in each of Sizing.usual */
} Extent;

/* What generated code calls it. */
static inline const char *extent_name(const Extent *extent)
{
    return extent->var == VAR_BATCH ? "live_batches" : "live_rows";
}

typedef struct Kernel {
    KernelKind kind;
    List(Arg) args;
    bool faults;   /* it can raise a fault */
    bool watches;  /* a body has some */
    bool in_class; /* its entry has `usual` calls, and so has other classes with kernels like it */
    Extent extent;
    union {
        Body body;
        Product product;
        Attention attention;
        Sequence sequence;
        Recurrence recurrence;
        Collective collective;
    };

    /* Set by the planner. */
    int id;
    const char *name;                               /* an identifier, unique in the program */
    const struct Solution *solutions[MAX_MACHINES]; /* for each of the target's machines */
} Kernel;

static inline const Split *kernel_split(const Kernel *k)
{
    return k->kind == KERNEL_PRODUCT && k->product.split.matrices ? &k->product.split : NULL;
}

/* What it may round the operands of its products to; DT_NONE if it has none. */
static inline DType kernel_operand_type(const Kernel *k)
{
    if (k->kind == KERNEL_PRODUCT && product_has_codes(&k->product))
        return DT_NONE;
    return k->kind == KERNEL_PRODUCT     ? k->product.dtype
           : k->kind == KERNEL_ATTENTION ? k->attention.dtype
           : k->kind == KERNEL_LOOP      ? k->recurrence.dtype
                                         : DT_NONE;
}

static inline bool kernel_takes_tf32(const Kernel *k)
{
    return k->kind == KERNEL_PRODUCT ? k->product.tf32
                                     : k->kind == KERNEL_ATTENTION && k->attention.tf32;
}

static inline bool kernel_takes_fault_words(const Kernel *k)
{
    return k->faults || k->watches;
}

const char *code_name(Code code); /* "i8", "u8", "e4m3" */

/* Every expression in the kernel, operands first. */
ExprList kernel_expressions(Arena *a, const Kernel *k);

/* Text that is equal for two kernels exactly when they are, in any run of the compiler. */
const char *kernel_identity(Arena *a, const Kernel *k);

/* The same without what changes neither the problem nor its solutions: a Split, the extent,
 * watches, and what it does about infinities and the range of f16. Tuning files know a kernel by
 * this. */
const char *kernel_signature(Arena *a, const Kernel *k);

/* What tuning files know it by: a hash of its signature, but for attention's epilogue, which hardly
 * bears on the choice of a solution. */
uint64_t kernel_key(Arena *a, const Kernel *k);

/* The problem in a few words: "128x2304x768 f16", "rows 128x768, 2 stages". */
const char *kernel_summary(Arena *a, const Kernel *k);

/* The least work it can do: arithmetic, and bytes read and written. */
double kernel_flops(const Kernel *k);
double kernel_bytes(Arena *a, const Kernel *k);

#endif
