/* The passes, and the questions that several of them ask of a node. */
#ifndef INGOT_PASSES_COMMON_H
#define INGOT_PASSES_COMMON_H

#include "base/checked.h"
#include "passes/passes.h"

typedef void Pass(Graph *g, const PassOptions *options);

Pass unroll_loops, settle_precision, simplify, shorten_concats, find_idioms, expand_scatters,
    expand_attention, route_experts, lower_convolutions, sink_transposes, fold_scales,
    slice_weights, unshuffle_weights, quantize_weights, fold_norms, align_operands, split_windows,
    split_sequences, split_reductions, multiply_integers, shard_tensors, widen_channels;

Program *fuse(Graph *g, const PassOptions *options);

/* What keeps one kernel from running a loop, as "a loop with ..." ends; NULL if nothing does. */
const char *loop_obstacle(Arena *a, const Node *n);

/* That kernel, as far as its cost goes. */
const Kernel *outline_loop(Arena *a, Graph *g, const PassOptions *options, Node *n);

/* A place in the table that the results of one loop share. */
void **loop_slot(Arena *a, Table *table, const Node *n);

/* A view, or a widening of 16-bit floats: reading through it costs nothing. */
static inline bool is_transparent(const Node *n)
{
    return ops[n->op].is_view ||
           (node_is_map(n, FN_CAST) && n->dtype == DT_F32 && dtype_is_half(n->inputs[0]->dtype));
}

/* A convolution's groups are the batches of its product, and divide its columns. */
static inline int64_t group_count(const Node *n)
{
    return n->op == OP_CONV ? n->attrs.window.groups / max64(n->attrs.window.abreast, 1) : 1;
}

/* A depthwise convolution that is a product although its groups are not merged. Its filter is then
 * no matrix, and holds none of the zeros that the product's `b` has. */
static inline bool has_bare_filter(const Node *n)
{
    return n->op == OP_CONV && n->attrs.window.abreast && shape_last(n->inputs[1]->shape) == 1;
}

/* Runs as a product kernel. A convolution whose groups are neither bare nor whole chunks of
 * prepared weights is a loop in a row kernel instead. */
static inline bool is_product(const Node *n)
{
    if (n->entry == STATIC || (n->op != OP_CONTRACT && n->op != OP_CONV))
        return false;

    const Node *w = n->inputs[1];
    return group_count(n) == 1 || has_bare_filter(n) ||
           (w->entry == STATIC && shape_last(w->shape) % 8 == 0 &&
            w->shape.dims[0] / group_count(n) % 8 == 0);
}

/* Has a kernel family of its own. */
static inline bool is_heavy(const Node *n)
{
    return is_product(n) || (n->entry != STATIC && ops[n->op].has_family);
}

/* The type that the operands of a product or attention are rounded to. */
static inline DType operand_type(const PassOptions *options, const Node *n)
{
    return n->dtype == DT_F32 && n->precision < PRECISION_WIDE ? options->storage : n->dtype;
}

static inline bool uses_tensor_cores(const PassOptions *options, const Node *n)
{
    return options->target.kind == TARGET_CUDA && dtype_is_half(operand_type(options, n));
}

/* A product of bytes that gets a Format. Any other widens them as it reads. */
static inline bool has_byte_operands(const PassOptions *options, const Node *n)
{
    return node_multiplies_bytes(n) &&
           (options->target.kind == TARGET_CPU ||
            (target_takes_codes(&options->target) && group_count(n) == 1));
}

static inline Node *without_reshape(Node *n)
{
    return n->op == OP_RESHAPE ? n->inputs[0] : n;
}

static inline Node *without_views(Node *n)
{
    while (is_transparent(n))
        n = n->inputs[0];
    return n;
}

static inline bool node_listed(NodeList list, const Node *n)
{
    for (int i = 0; i < list.count; i++)
        if (list.items[i] == n)
            return true;
    return false;
}

/* The greatest power of two, up to `limit`, that divides `count`. */
static inline int lanes_for(int64_t count, int limit)
{
    return (int)gcd64(count, limit);
}

/* If `n` sums strips of rows, as a product's epilogue can: the [rows, strips, STRIP_WIDTH] that it
 * takes to [strips, rows, 1]. Else NULL. Only fold_norms makes this form, since sink_transposes has
 * left no other reduction of a transpose. */
static inline Node *strip_operand(const Node *n)
{
    if (n->op != OP_REDUCE || n->entry == STATIC || n->dtype != DT_F32 || n->shape.rank != 3 ||
        n->attrs.fold.combine != FN_ADD || n->attrs.fold.axis != 2)
        return NULL;

    const Node *x = n->inputs[0];
    return x->op == OP_TRANSPOSE && x->attrs.order[2] == 2 && shape_last(x->shape) == STRIP_WIDTH
               ? x->inputs[0]
               : NULL;
}

/* Whether `n` adds up each row's sums of strips. */
static inline bool totals_strips(const Node *n)
{
    return n->op == OP_REDUCE && n->attrs.fold.axis == 0 && strip_operand(n->inputs[0]);
}

/* Whether products of f32 values with so many rows can sum strips in their epilogues. */
static inline bool takes_strips(const PassOptions *options, int64_t rows)
{
    const Product problem = {.m = rows, .dtype = options->storage};

    return !options->unfused && target_takes_strips(&options->target, &problem);
}

/* Whether planning can afford to evaluate it. If not, it is prepared with the weights. */
bool is_small_constant(Node *n);

/* indices.c */
Node *without_needless_check(Graph *g, const PassOptions *options, Node *gather);

/* The vector that `x` repeats along all but its last axis, if it is static; else NULL. */
Node *channel_vector(Graph *g, Node *x);

/* What decides an f32 value's type in memory. */
typedef struct {
    bool flows;   /* is a product's result or an embedding, or is made from one elementwise */
    bool huge;    /* may hold a constant beyond f16 */
    bool precise; /* decides an order or a whole number, is summed along, or is updated in place */
    bool kept;    /* the model asks for f32 */
    bool narrow;  /* the verdict: it has the type of --dtype */
} Traits;

const Traits *find_traits(Arena *a, const Graph *g); /* by id */

/* Whether it stays f32 even if a product reads it, which then gets a rounded copy. */
static inline bool is_never_rounded(const Traits *t)
{
    return t->kept || (t->precise && t->flows);
}

/* Whether it has so many scores that skipping some, or not storing a bias, is worth some trouble.
 */
static inline bool is_long_attention(const Node *n)
{
    return n->shape.dims[1] * n->inputs[ATTENTION_K]->shape.dims[1] >= 512 * 512;
}

/* Its sizes, type and scale. */
Attention attention_problem(const PassOptions *options, const Node *n);

/* The attention in a form that the target has a kernel for, or NULL. */
Node *fit_to_target(Graph *g, const PassOptions *options, Node *attention);

/* With zeros at the end of its last axis. */
Node *pad_to_multiple(Graph *g, Node *x, int64_t multiple);

/* A product's `b` when it is prepared while compiling: a stack of matrices, of which each batch
 * uses its own, the only one, or the one that a gather picks. */
typedef struct {
    Node *stack;  /* static [matrices, n, k]; NULL if `b` is no weight */
    Node *gather; /* or NULL */
} Matrices;

Matrices matrices_of(Graph *g, const Node *product);

/* `product` again, with another stack of the same number of matrices. */
Node *with_matrices(Graph *g, const Node *product, Node *a, Node *stack);

/* Whether it is a view that leaves the last axis alone. */
bool is_view_of_rows(const Node *n);

enum { PART_INPUT_SCALES = 3, QUANTIZED_PARTS };

/* The parts of a static value that is quantized along its last axis. */
typedef struct {
    int bits; /* 0 if it is not */
    int64_t group;
    Node *parts[QUANTIZED_PARTS]; /* as OP_DEQUANTIZE has them, with the value's leading axes */
    bool e4m3, rounds;
} Quantized;

Quantized quantized_parts(Graph *g, Node *n);

/* Those of a product's stack of matrices, which align_operands may have padded. */
Quantized quantized_operand(Graph *g, const Node *product);

/* A product's `a` that quantize_weights has left as codes, for tensor cores. */
typedef struct {
    Node *codes;  /* NULL if it is none */
    Node *scales; /* one for each code; they repeat along a row, or along each SCALE_GROUP */
} Encoded;

Encoded encoded_input(const Node *product);

#endif
