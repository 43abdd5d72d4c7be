/* Multiplies 8-bit codes where the model multiplies the numbers that they stand for.
 *
 * With x = (a - za) * sa and w = (b - zb) * sb, of which only a and b vary along the sum,
 *
 *     sum x * w = (sum a * b - za * sum (b - zb) - zb * sum a) * sa * sb.
 *
 * The first sum is a product of bytes, the second is prepared with the weights, and a term whose
 * zero point is known to be 0 is left out. Fusion puts the rest in the product's epilogue.
 *
 * --old-layout leaves all of this out. */
#include "passes/common.h"

#include "graph/evaluate/evaluate.h"

#include <math.h>

enum {
    DEEPEST = 32,                         /* steps between a product and its codes */
    SCALE_FACTORS = 2,                    /* multiplications that make the scale of a sum */
    LONGEST_SUM = INT32_MAX / (255 * 255) /* of floats; integers wrap as the model's would */
};

/* ---- Cores: a value's core has size 1 along the axes that it only repeats along. ---- */

static Shape ones(int rank)
{
    Shape shape = {.rank = rank};

    for (int i = 0; i < rank; i++)
        shape.dims[i] = 1;
    return shape;
}

/* Whether an axis of the reshape lies within one run of the axes that `core` repeats along. */
static bool still_repeats(const Node *reshape, int axis, Shape core)
{
    const Shape from = reshape->inputs[0]->shape;
    const int64_t stride = shape_stride(reshape->shape, axis);

    for (int first = 0, end = 0; first < from.rank; first = ++end) {
        while (end < from.rank && core.dims[end] == 1)
            end++;
        if (stride % shape_span(from, end, from.rank) == 0 &&
            shape_span(from, first, from.rank) % (stride * reshape->shape.dims[axis]) == 0)
            return true;
    }
    return false;
}

static Node *reshaped_core(Graph *g, const Node *reshape, Node *core)
{
    Shape shape = reshape->shape;

    for (int i = 0; i < shape.rank; i++)
        if (still_repeats(reshape, i, core->shape))
            shape.dims[i] = 1;
    if (shape_count(shape) == node_count(core))
        return build_reshape(g, core, shape);
    core = build_reshape(g, build_broadcast(g, core, reshape->inputs[0]->shape), reshape->shape);
    for (int i = 0; i < shape.rank; i++)
        core = build_slice(g, core, i, 0, shape.dims[i], 1);
    return core;
}

/* The core of a view, from that of its operand. */
static Node *viewed_core(Graph *g, const Node *view, Node *core)
{
    if (view->op == OP_RESHAPE)
        return reshaped_core(g, view, core);
    if (view->op == OP_BROADCAST ||
        (view->op == OP_SLICE && core->shape.dims[view->attrs.slice.axis] == 1))
        return core;
    return build_like(g, view, &core);
}

static Node *core_of(Graph *g, Node *x, int depth)
{
    if (x->op == OP_FILL)
        return build_fill(g, x->dtype, ones(x->shape.rank), x->attrs.value);
    if (!ops[x->op].is_view || !depth)
        return x;
    return viewed_core(g, x, core_of(g, x->inputs[0], depth - 1));
}

/* ---- Finding the codes. ---- */

/* A value as (codes - zero) * scale. The last two are cores, and `zero` has the codes' type. */
typedef struct {
    Node *codes; /* NULL if the value has no such form */
    Node *zero, *scale;
} Coded;

static bool is_fill(const Node *x, double value)
{
    return x->op == OP_FILL && scalar_cast(x->dtype, DT_F64, x->attrs.value).f == value;
}

static Coded bare_codes(Graph *g, Node *codes)
{
    const Shape single = ones(codes->shape.rank);
    Node *zero = build_fill(g, codes->dtype, single, (Scalar){0});

    return (Coded){codes, zero, build_fill(g, DT_F32, single, (Scalar){.f = 1})};
}

/* Whether `x` plus `offset` is sure to hold only numbers that the type of codes `t` has. */
static bool holds_codes(const Node *x, double offset, DType t)
{
    for (;; x = x->inputs[0]) {
        if (node_is_map(x, FN_ADD) && x->dtype == DT_F32 && x->inputs[1]->op == OP_FILL)
            offset += x->inputs[1]->attrs.value.f;
        else if (!ops[x->op].is_view && !(node_is_map(x, FN_CAST) && dtype_bytes(x->dtype) == 4 &&
                                          dtype_is_byte(x->inputs[0]->dtype)))
            break;
        if (offset != floor(offset))
            return false;
    }
    offset -= (double)dtype_lowest(t).i;
    if (x->op != OP_FILL)
        return dtype_is_byte(x->dtype) && offset + (double)dtype_lowest(x->dtype).i == 0;
    offset += scalar_cast(x->dtype, DT_F64, x->attrs.value).f;
    return offset >= 0 && offset <= UINT8_MAX && offset == floor(offset);
}

/* Zero points that are all the same number become a fill, so that a 0 is seen. */
static Node *folded(Graph *g, Node *core)
{
    if (core->op == OP_FILL || !is_small_constant(core))
        return core;

    const Tensor value = evaluate_constant(g->arena, core);
    if (!tensor_is_uniform(value))
        return core;
    return build_fill(g, core->dtype, ones(core->shape.rank),
                      scalar_load(core->dtype, value.data, 0));
}

static Coded with_zero(Graph *g, Coded c, Node *zero)
{
    if (!c.codes || !is_fill(c.zero, 0) || !is_fill(c.scale, 1))
        return (Coded){0};
    zero = folded(g, core_of(g, zero, DEEPEST));
    if (!holds_codes(zero, 0, c.codes->dtype))
        return (Coded){0};
    c.zero = build_cast(g, zero, c.codes->dtype);
    return c;
}

static Coded with_scale(Graph *g, Coded c, Node *scale)
{
    if (!c.codes || scale->dtype != DT_F32)
        return (Coded){0};
    scale = core_of(g, scale, DEEPEST);
    c.scale = is_fill(c.scale, 1) ? scale : build_binary(g, FN_MUL, c.scale, scale);
    return c;
}

/* Narrower codes are better left as they are, for a kernel that widens them as it reads. */
static Coded quantized_weight(Graph *g, const Node *n)
{
    if (n->attrs.quant.bits != 8 || n->attrs.quant.e4m3 || shape_last(n->inputs[1]->shape) > 1)
        return (Coded){0};

    Node *zero = n->inputs[2] ? n->inputs[2]
                              : build_fill(g, DT_F32, n->inputs[1]->shape, (Scalar){.f = 128});
    return with_scale(g, with_zero(g, bare_codes(g, n->inputs[0]), zero), n->inputs[1]);
}

/* Codes that stand for zero at both ends of an axis, along which the zero point is the same. */
static Node *padded_codes(Graph *g, Coded c, int axis, int64_t before, int64_t after)
{
    if (c.zero->op == OP_FILL)
        return build_pad(g, c.codes, axis, before, after, c.zero->attrs.value);

    Node *differences = build_binary(g, FN_XOR, c.codes, c.zero);
    return build_binary(g, FN_XOR, build_pad(g, differences, axis, before, after, (Scalar){0}),
                        c.zero);
}

static Coded padded(Graph *g, Coded c, const Node *pad)
{
    const int axis = pad->attrs.pad.axis;
    const int64_t before = pad->attrs.pad.before;

    if (!c.codes || c.zero->shape.dims[axis] > 1 || c.scale->shape.dims[axis] > 1)
        return (Coded){0};
    c.codes = padded_codes(g, c, axis, before,
                           pad->shape.dims[axis] - c.codes->shape.dims[axis] - before);
    return c;
}

/* A mask may be there to hide scales that are not finite, if each row computes its own. */
static Coded masked(Graph *g, Coded c, Node *mask)
{
    if (!c.codes || (c.scale->entry != STATIC && node_count(c.scale) > 1))
        return (Coded){0};
    c.codes = build_select(g, mask, c.codes, c.zero);
    return c;
}

static Coded viewed(Graph *g, Coded c, const Node *view)
{
    if (c.codes) {
        c.codes = build_like(g, view, &c.codes);
        c.zero = viewed_core(g, view, c.zero);
        c.scale = viewed_core(g, view, c.scale);
    }
    return c;
}

/* It builds nothing until it has found codes. */
static Coded find_codes(Graph *g, Node *x, int depth)
{
    Node *const *in = x->inputs;

    if (!depth-- || (x->dtype != DT_F32 && x->dtype != DT_I32))
        return (Coded){0};
    if (x->op == OP_DEQUANTIZE)
        return quantized_weight(g, x);
    if (ops[x->op].is_view)
        return viewed(g, find_codes(g, in[0], depth), x);
    if (x->op == OP_PAD && !x->attrs.pad.value.i)
        return padded(g, find_codes(g, in[0], depth), x);
    if (node_is_map(x, FN_CAST) && dtype_is_byte(in[0]->dtype))
        return bare_codes(g, in[0]);
    if (node_is_map(x, FN_CAST) && in[0]->dtype == DT_I32)
        return find_codes(g, in[0], depth);
    if (node_is_map(x, FN_SUB))
        return with_zero(g, find_codes(g, in[0], depth), in[1]);
    if (node_is_map(x, FN_SELECT) && is_fill(in[2], 0))
        return masked(g, find_codes(g, in[1], depth), in[0]);
    if (!node_is_map(x, FN_MUL))
        return (Coded){0};

    const int side = in[0]->op == OP_BROADCAST || in[0]->op == OP_FILL;
    return with_scale(g, find_codes(g, in[side], depth), in[!side]);
}

/* ---- The product. ---- */

/* The same order of numbers in the other type of byte: u8 is i8 + 128. */
static Node *flipped(Graph *g, Node *x)
{
    if (ops[x->op].is_view)
        return build_like(g, x, (Node *[]){flipped(g, x->inputs[0])});

    Node *top = build_cast(g, build_integer(g, DT_U8, 0x80), x->dtype);
    return build_cast(g, build_binary(g, FN_XOR, x, top), x->dtype == DT_U8 ? DT_I8 : DT_U8);
}

static Coded in_other_type(Graph *g, Coded c)
{
    c.codes = flipped(g, c.codes);
    c.zero = flipped(g, c.zero);
    return c;
}

/* Whether its zero points and scales are the same throughout each sum, given that the sums run
 * along the axes from `first` on. */
static bool is_steady(Coded c, int first)
{
    const int rank = c.codes->shape.rank;

    return shape_span(c.zero->shape, first, rank) == 1 &&
           shape_span(c.scale->shape, first, rank) == 1;
}

/* A value for each row of `b`, placed along the product's last axis. */
static Node *by_columns(Graph *g, const Node *product, Node *x)
{
    if (product->op == OP_CONV)
        return build_reshape(g, x, SHAPE(node_count(x)));
    return build_move_axis(g, x, 1, 2);
}

/* The sum of each row of `b`, less its zero point. */
static Node *column_sums(Graph *g, const Node *product, Coded b)
{
    const int rank = b.codes->shape.rank;
    Node *codes = build_cast(g, core_of(g, b.codes, DEEPEST), DT_I32);
    Node *terms = build_binary(g, FN_SUB, codes, build_cast(g, b.zero, DT_I32));
    Shape shape = terms->shape;
    int axes[MAX_RANK], count = 0;

    for (int i = product->op == OP_CONV ? 1 : 2; i < rank; i++) {
        shape.dims[i] = b.codes->shape.dims[i];
        axes[count++] = i;
    }
    terms = build_broadcast(g, terms, shape);
    return by_columns(g, product, build_reduce_axes(g, FN_ADD, terms, axes, count));
}

/* The sum of the codes of `a` that each element of the product is made from. */
static Node *row_sums(Graph *g, const Node *product)
{
    Node *x = build_cast(g, product->inputs[0], DT_I32);

    if (product->op == OP_CONTRACT)
        return build_reduce(g, FN_ADD, x, -1);

    const int64_t groups = product->attrs.window.groups, channels = shape_last(x->shape) / groups;
    Shape grouped = x->shape;

    grouped.dims[grouped.rank - 1] = groups;
    x = build_reshape(g, x, SHAPE(node_count(x) / channels, channels));
    x = build_reshape(g, build_reduce(g, FN_ADD, x, -1), grouped);
    x = build_window(g, FN_ADD, x, product->attrs.window.axes);
    x = build_broadcast(g, build_reshape(g, x, SHAPE(node_count(x), 1)),
                        SHAPE(node_count(x), shape_last(product->shape) / groups));
    return build_reshape(g, x, product->shape);
}

/* A convolution pads with the code 0, so any other zero point has to be written out. */
static Node *multiply_codes(Graph *g, const Node *n, Coded a, Coded b)
{
    WindowAxis axes[MAX_SPATIAL];

    if (n->op == OP_CONTRACT)
        return build_byte_contract(g, a.codes, b.codes);
    for (int i = 0; i < n->shape.rank - 2; i++) {
        axes[i] = n->attrs.window.axes[i];
        if (!is_fill(a.zero, 0) && (axes[i].before || axes[i].after)) {
            a.codes = padded_codes(g, a, 1 + i, axes[i].before, axes[i].after);
            axes[i].before = axes[i].after = 0;
        }
    }
    return build_byte_conv(g, a.codes, b.codes, axes, n->attrs.window.groups);
}

static Node *less_product(Graph *g, Node *sums, Node *zero, Node *terms)
{
    return build_binary(g, FN_SUB, sums,
                        build_binary(g, FN_MUL, build_cast(g, zero, DT_I32), terms));
}

static Node *integer_product(Graph *g, const Node *n, Coded a, Coded b)
{
    if (is_fill(a.zero, a.codes->dtype == DT_U8 ? 128 : -128))
        a = in_other_type(g, a);
    if (b.codes->dtype == DT_U8)
        b = in_other_type(g, b);

    Node *product = multiply_codes(g, n, a, b), *sums = product;
    if (!is_fill(a.zero, 0))
        sums = less_product(g, sums, a.zero, column_sums(g, product, b));
    if (!is_fill(b.zero, 0)) {
        Node *zero = by_columns(g, product, b.zero);

        sums = less_product(g, sums, zero, row_sums(g, product));
    }
    if (n->dtype == DT_I32)
        return sums;

    Node *scale = build_binary(g, FN_MUL, a.scale, by_columns(g, product, b.scale));
    return build_binary(g, FN_MUL, build_cast(g, sums, DT_F32), scale);
}

/* Products of i32 gain wherever they run, by reading a quarter of the bytes. Floats gain only in a
 * family that multiplies bytes, and none of those runs narrow groups. */
static bool is_candidate(const PassOptions *options, const Node *n)
{
    if (n->op != OP_CONTRACT && (n->op != OP_CONV || n->attrs.window.abreast))
        return false;

    const int64_t terms = shape_stride(n->inputs[1]->shape, n->op == OP_CONTRACT);
    return n->dtype == DT_I32 ||
           (n->dtype == DT_F32 && terms <= LONGEST_SUM &&
            (options->target.kind == TARGET_CPU ? is_product(n) : group_count(n) == 1) &&
            target_multiplies_bytes(&options->target));
}

static Node *rewrite_product(Graph *g, Node *n)
{
    const int first = n->op == OP_CONV ? 1 : 2;
    const Coded a = find_codes(g, n->inputs[0], DEEPEST);
    if (!a.codes || !is_steady(a, first))
        return n;

    const Coded b = find_codes(g, n->inputs[1], DEEPEST);
    return b.codes && is_steady(b, first) ? integer_product(g, n, a, b) : n;
}

/* ---- Making and keeping the codes. ---- */

/* Whether `x` is a maximum or a minimum whose bound lies outside the range of `t`, or at its end.
 */
static bool clamps_in_vain(const Node *x, DType t)
{
    if ((!node_is_map(x, FN_MAX) && !node_is_map(x, FN_MIN)) || x->inputs[1]->op != OP_FILL)
        return false;

    const double bound = x->inputs[1]->attrs.value.f;
    return x->attrs.fn == FN_MAX ? bound <= (double)dtype_lowest(t).i
                                 : bound >= (double)dtype_highest(t).i;
}

/* A cast from floats saturates by itself, and in fewer instructions. */
static Node *drop_clamp(Graph *g, Node *cast)
{
    Node *x = cast->inputs[0];

    if (x->dtype != DT_F32 || !dtype_is_integer(cast->dtype) || dtype_bytes(cast->dtype) > 2 ||
        !clamps_in_vain(x, cast->dtype))
        return cast;
    while (clamps_in_vain(x, cast->dtype))
        x = x->inputs[0];
    return build_cast(g, x, cast->dtype);
}

static Node *rewrite_node(Graph *g, void *context, const Node *old, Node *n)
{
    (void)old;
    if (n->entry == STATIC)
        return n;
    if (node_is_map(n, FN_CAST))
        return drop_clamp(g, n);
    return is_candidate(context, n) ? rewrite_product(g, n) : n;
}

/* Whether flipped() has made the other form of `x`, which is computed. */
static bool has_twin(const NodeList *users, const Node *x)
{
    for (int i = 0; x->input_count && i < users[x->id].count; i++) {
        const Node *turn = users[x->id].items[i];

        if (node_is_map(turn, FN_XOR) && is_fill(turn->inputs[1], x->dtype == DT_U8 ? 128 : -128))
            return true;
    }
    return false;
}

/* What else uses a product's codes, as a residual does, takes the product's form of them, so that
 * only one is stored. */
static Node *read_twin(Graph *g, void *context, const Node *old, Node *n)
{
    if (!node_is_map(n, FN_CAST) || n->dtype != DT_F32 || n->entry == STATIC ||
        !dtype_is_byte(n->inputs[0]->dtype) || !has_twin(context, without_views(old->inputs[0])))
        return n;

    Node *twin = build_cast(g, flipped(g, n->inputs[0]), DT_F32);
    return build_binary(g, FN_ADD, twin,
                        build_number(g, DT_F32, n->inputs[0]->dtype == DT_U8 ? 128 : -128));
}

static void keep_scale(Node *scale, int depth)
{
    scale = without_views(scale);
    if (scale->entry == STATIC)
        node_demand(scale, PRECISION_WIDE);
    else if (node_is_map(scale, FN_MUL) && depth)
        for (int i = 0; i < 2; i++)
            keep_scale(scale->inputs[i], depth - 1);
}

/* Sums of codes lie above the range of f16, and their scales below it, so --dtype spares both. */
static void keep_sums(Arena *a, const Graph *g)
{
    bool *is_sum = arena_array(a, bool, g->node_total); /* and not yet scaled */

    for (int i = 0; i < g->nodes.count; i++) {
        Node *n = g->nodes.items[i];
        const bool passes = n->dtype == DT_I32 || ops[n->op].moves || node_is_map(n, FN_CAST);

        is_sum[n->id] = node_multiplies_bytes(n);
        for (int j = 0; j < n->input_count; j++) {
            if (!n->inputs[j] || !is_sum[n->inputs[j]->id])
                continue;
            is_sum[n->id] |= passes;
            if (n->dtype == DT_F32 && node_is_map(n, FN_MUL))
                keep_scale(n->inputs[!j], SCALE_FACTORS);
        }
        if (is_sum[n->id] && n->dtype == DT_F32)
            node_demand(n, PRECISION_KEPT);
    }
}

void multiply_integers(Graph *g, const PassOptions *options)
{
    if (options->lax || options->old_layout)
        return;

    Node *const *before = g->nodes.items;
    Arena *scratch = arena_create();

    graph_rewrite(g, rewrite_node, (void *)options);
    g->narrowed = g->nodes.items != before;
    if (g->narrowed) {
        graph_rewrite(g, read_twin, graph_users(scratch, g));
        keep_sums(scratch, g);
    }
    arena_free(scratch);
}
