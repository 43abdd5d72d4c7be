/* --quantize: the checkpoint's matrices in every contraction, but those the model quantized itself.
 *
 * A weight that `rounds`, as those of fp8 and w8a8 and of some checkpoints do, has the rows that it
 * multiplies rounded to its own kind of codes. Their scale is the weight's input scale if it has
 * one, and else takes the greatest element of a row, or of a group, to the last code. Where tensor
 * cores multiply codes, the product gets those; elsewhere, the floats that they stand for. */
#include "passes/common.h"

#include "base/e4m3.h"
#include "target/cuda/limits.h"

enum { CODE_CHUNK = 16, LONGEST_SUM = INT32_MAX / (INT8_MAX * 128) };

typedef struct {
    const PassOptions *options;
    const NodeList *users; /* in the graph as it was */
    bool as_written;       /* see passes_round_inputs */
} Quantizer;

static bool may_quantize(const Node *n)
{
    return (n->op == OP_CONTRACT || n->op == OP_ROUTED) && n->entry != STATIC &&
           expr_type(n->dtype) == DT_F32 && n->precision < PRECISION_EXACT;
}

static Quantized weight_of(Graph *g, const Node *product)
{
    Node *stack = product->op == OP_ROUTED ? product->inputs[1] : matrices_of(g, product).stack;

    return stack && stack->entry == STATIC ? quantized_parts(g, stack) : (Quantized){0};
}

/* Which matrix each batch, or each routed row, multiplies; NULL if that is fixed. */
static Node *choice_of(Graph *g, const Node *product)
{
    if (product->op == OP_ROUTED)
        return product->inputs[2];

    const Node *gather = matrices_of(g, product).gather;
    return gather ? gather->inputs[1] : NULL;
}

static bool has_groups(const Quantized *w)
{
    return shape_last(w->parts[1]->shape) > 1;
}

static bool has_slab_groups(const Quantized *w)
{
    return has_groups(w) && w->group == SCALE_GROUP &&
           shape_last(w->parts[0]->shape) % SCALE_GROUP == 0;
}

/* Whether tensor cores could, given enough rows. Their sums of E4M3 are too coarse for f32. */
static bool multiplies_codes(const PassOptions *options, const Node *n, const Quantized *w)
{
    const int64_t depth = shape_last(n->inputs[0]->shape);

    return target_takes_codes(&options->target) && depth % CODE_CHUNK == 0 &&
           (w->e4m3 ? uses_tensor_cores(options, n) : depth <= LONGEST_SUM) &&
           (!has_groups(w) || has_slab_groups(w));
}

/* One for each matrix. */
static Node *greatest_input_scales(Graph *g, const Quantized *w)
{
    Node *scales = w->parts[PART_INPUT_SCALES];

    scales = build_reshape(g, scales, SHAPE(scales->shape.dims[0], shape_stride(scales->shape, 0)));
    return build_reduce(g, FN_MAX, scales, 1);
}

/* Products of one input take the greatest of their scales, so that they share its codes and a
 * kernel. Calibration gives them equal ones anyway. */
static Node *static_scales(Graph *g, const Quantizer *q, const Node *old, const Node *n,
                           const Quantized *w)
{
    const NodeList siblings = q->users[old->inputs[0]->id];
    Node *scales = NULL, *choice = choice_of(g, n);

    for (int i = 0; i < siblings.count; i++) {
        const Node *sibling = siblings.items[i];
        const Quantized other = may_quantize(sibling) ? weight_of(g, sibling) : (Quantized){0};

        if (!other.parts[PART_INPUT_SCALES] || other.e4m3 != w->e4m3 ||
            choice_of(g, sibling) != choice_of(g, old) ||
            other.parts[0]->shape.dims[0] != w->parts[0]->shape.dims[0])
            continue;

        Node *own = greatest_input_scales(g, &other);
        scales = scales ? build_binary(g, FN_MAX, scales, own) : own;
    }
    ASSERT(scales);
    if (choice)
        scales = build_take(g, scales, choice);
    return n->op == OP_ROUTED ? scales : build_reshape(g, scales, SHAPE(node_count(scales), 1, 1));
}

static Node *dynamic_scales(Graph *g, Node *x, bool e4m3)
{
    Node *greatest = build_reduce(g, FN_MAX, build_unary(g, FN_ABS, x), -1);

    return build_binary(g, FN_DIV, greatest,
                        build_number(g, DT_F32, e4m3 ? E4M3_GREATEST : INT8_MAX));
}

static Node *rounded_input(Graph *g, const Quantizer *q, const Node *old, const Node *n,
                           const Quantized *w)
{
    const Shape shape = n->inputs[0]->shape;
    const bool fixed = w->parts[PART_INPUT_SCALES] != NULL;
    Node *x = build_cast(g, n->inputs[0], DT_F32);

    if (!fixed && has_slab_groups(w))
        x = build_reshape(g, x, SHAPE(node_count(x) / SCALE_GROUP, SCALE_GROUP));

    Node *scales = fixed ? static_scales(g, q, old, n, w) : dynamic_scales(g, x, w->e4m3);
    if (q->as_written || n->op == OP_ROUTED || x->entry == STATIC ||
        shape.dims[1] <= GEMV_MAX_TOKENS || !multiplies_codes(q->options, n, w))
        return build_reshape(g, build_binary(g, w->e4m3 ? FN_SNAP_E4M3 : FN_SNAP_I8, x, scales),
                             shape);

    Node *codes = build_binary(g, w->e4m3 ? FN_ENCODE_E4M3 : FN_ENCODE_I8, x, scales);
    return build_binary(g, FN_MUL, build_unary(g, FN_DECODE, build_reshape(g, codes, shape)),
                        build_reshape(g, build_broadcast(g, scales, x->shape), shape));
}

Encoded encoded_input(const Node *product)
{
    const Node *a = product->inputs[0];

    if (node_is_map(a, FN_CAST) && dtype_is_half(a->dtype))
        a = a->inputs[0];
    if (product->op != OP_CONTRACT || !node_is_map(a, FN_MUL) ||
        !node_is_map(a->inputs[0], FN_DECODE))
        return (Encoded){0};
    return (Encoded){a->inputs[0]->inputs[0], a->inputs[1]};
}

static Node *quantize_weight(Graph *g, const PassOptions *options, Node *n)
{
    Node *stack = n->op == OP_CONTRACT ? matrices_of(g, n).stack : NULL;
    QuantFormat format = options->quantize;

    if (!format.bits || !stack || !stack->from_weight || quantized_parts(g, stack).bits)
        return n;
    format.rounds = options->quantizes_inputs;
    return with_matrices(g, n, n->inputs[0], build_quantized(g, stack, format));
}

static Node *quantize_product(Graph *g, void *context, const Node *old, Node *n)
{
    const Quantizer *q = context;

    if (!may_quantize(n))
        return n;
    if (!q->as_written)
        n = quantize_weight(g, q->options, n);

    /* A fixed scale is part of a model, since it clips. Any other rounding only adds noise, so a
     * checkpoint gets it where that can buy speed. The rows have no say: a size class has room for
     * more than its call has, and must give what a build for that call gives. */
    const Quantized w = weight_of(g, n);
    if (!w.rounds || !(w.parts[PART_INPUT_SCALES] || q->options->quantizes_inputs ||
                       multiplies_codes(q->options, n, &w)))
        return n;

    const Precision asked = g->precision;
    g->precision = PRECISION_FREE; /* this is an operand, not the result */
    Node *a = build_cast(g, rounded_input(g, q, old, n, &w), n->dtype);
    g->precision = asked;
    return build_like(g, n, (Node *[]){a, n->inputs[1], n->op == OP_ROUTED ? n->inputs[2] : NULL});
}

static bool is_rounding_weight(const Node *n)
{
    return n->op == OP_DEQUANTIZE && n->attrs.quant.rounds;
}

bool passes_may_round_inputs(const Graph *g)
{
    for (int i = 0; i < g->nodes.count; i++)
        if (is_rounding_weight(g->nodes.items[i]))
            return true;
    return false;
}

static void quantize(Graph *g, const PassOptions *options, bool as_written)
{
    Arena *scratch = arena_create();

    graph_rewrite(g, quantize_product, &(Quantizer){options, graph_users(scratch, g), as_written});
    arena_free(scratch);
}

void quantize_weights(Graph *g, const PassOptions *options)
{
    if (options->quantize.bits || passes_may_round_inputs(g))
        quantize(g, options, false);
}

static bool has_rounding_filter(const Graph *g)
{
    bool *rounds = arena_array(g->arena, bool, g->node_total);

    for (int i = 0; i < g->nodes.count; i++) {
        const Node *n = g->nodes.items[i];

        if (n->op == OP_CONV && rounds[n->inputs[1]->id])
            return true;
        rounds[n->id] = is_rounding_weight(n);
        for (int j = 0; n->entry == STATIC && j < n->input_count; j++)
            rounds[n->id] |= n->inputs[j] && rounds[n->inputs[j]->id];
    }
    return false;
}

/* A convolution rounds if it has become a product of its codes, which only the passes can tell. Any
 * other reference is spared them, so that it does not share their faults. */
void passes_round_inputs(Graph *g, const PassOptions *options)
{
    graph_collect(g);
    if (!passes_may_round_inputs(g))
        return;
    settle_precision(g, options);
    if (has_rounding_filter(g)) {
        simplify(g, options);
        sink_transposes(g, options);
        fold_scales(g, options);
        lower_convolutions(g, options);
    }
    quantize(g, options, true);
}
