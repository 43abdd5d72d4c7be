/* Gives convolutions the forms that products run well.
 *
 *  - Strides are folded into the channels where windows do not overlap, or where channels are too
 *    few to fill a tensor core's chunks.
 *  - What then looks at one pixel at a time is a contraction.
 *  - For tensor cores, narrow groups are merged, with zeros between their weights.
 *  - Any other depthwise convolution is marked to run as a product too, where that is faster.
 *
 * Such zeros would spread an infinity as NaN, so the kernel is told: see Product.sparse. */
#include "passes/filters.h"

#include "passes/layout.h"
#include "target/cpu/cpu.h"
#include "target/cuda/limits.h"

enum { CHUNK = 8, SLAB = 64 }; /* channels in a load, and in a stage of a product's pipeline */
enum { FEW_TAPS = 9 };

/* A convolution's parts, while they change. */
typedef struct {
    Graph *graph;
    Node *x, *w;
    int spatial;
    int64_t groups;
    WindowAxis axes[MAX_SPATIAL];
    Shape result;
} Conv;

static int64_t folded_taps(const WindowAxis *axis)
{
    return ceil_div(axis->taps, axis->stride);
}

static bool should_fold_strides(const Conv *c, bool tensor_cores)
{
    const int64_t channels = shape_last(c->x->shape);
    int64_t block = 1, taps = 1, taps_after = 1;

    for (int i = 0; i < c->spatial; i++) {
        const WindowAxis *axis = &c->axes[i];

        if (axis->dilation > 1 || axis->taps < axis->stride || axis->before < 0)
            return false;
        block *= axis->stride;
        taps *= axis->taps;
        taps_after *= folded_taps(axis);
    }
    if (block == 1 || 2 * c->spatial + 2 > MAX_RANK)
        return false;
    return taps_after == 1 ||
           (tensor_cores && channels % CHUNK &&
            taps_after * round_up(block * channels, CHUNK) < taps * round_up(channels, CHUNK));
}

/* Pads or cuts an axis to `length`, with `before` zeros in front. */
static Node *fit_axis(Graph *g, Node *x, int axis, int64_t before, int64_t length)
{
    const int64_t after = max64(length - before - x->shape.dims[axis], 0);

    return build_slice(g, build_pad(g, x, axis, before, after, (Scalar){0}), axis, 0, length, 1);
}

/* [n, size * stride..., channels] -> [n, size..., block * channels]. With `planar`, each channel's
 * block stays together. */
static Node *space_to_depth(const Conv *c, Node *x, bool planar)
{
    Shape split = {1, {x->shape.dims[0]}}, joined = x->shape;
    const int last = 2 * c->spatial + 1;
    int order[MAX_RANK] = {0};

    for (int i = 0; i < c->spatial; i++) {
        const int64_t stride = c->axes[i].stride;

        joined.dims[1 + i] /= stride;
        joined.dims[1 + c->spatial] *= stride;
        split.dims[split.rank++] = joined.dims[1 + i];
        split.dims[split.rank++] = stride;
        order[1 + i] = 1 + 2 * i;
        order[1 + c->spatial + planar + i] = 2 + 2 * i;
    }
    split.dims[split.rank++] = shape_last(x->shape);
    order[planar ? 1 + c->spatial : last] = last;
    return build_reshape(
        c->graph, build_transpose(c->graph, build_reshape(c->graph, x, split), order), joined);
}

/* The padding becomes part of the input, which has to be copied anyway. */
static void fold_strides(Conv *c)
{
    const int64_t channels = shape_last(c->x->shape);
    const bool transposed = c->x->op == OP_TRANSPOSE;
    int64_t block = 1;
    bool overlap = false;

    for (int i = 0; i < c->spatial; i++) {
        const WindowAxis *axis = &c->axes[i];
        const int64_t taps = folded_taps(axis), size = c->result.dims[1 + i] - 1 + taps;

        c->x = fit_axis(c->graph, c->x, 1 + i, axis->before, size * axis->stride);
        c->w = fit_axis(c->graph, c->w, 1 + i, 0, taps * axis->stride);
        block *= axis->stride;
        overlap |= taps > 1;
    }

    /* The copy is cheapest when it follows a patch's order in memory, or when every chunk of it has
     * its padding in the same lanes. */
    const bool planar = !overlap && transposed;
    const int64_t depth = round_up(block * channels, CHUNK);
    if (overlap && depth % block == 0) {
        c->x = pad_to_multiple(c->graph, c->x, depth / block);
        c->w = pad_to_multiple(c->graph, c->w, depth / block);
    }
    c->x = space_to_depth(c, c->x, planar);
    c->w = space_to_depth(c, c->w, planar);
    for (int i = 0; i < c->spatial; i++)
        c->axes[i] = (WindowAxis){.taps = folded_taps(&c->axes[i]), .stride = 1, .dilation = 1};
}

static bool is_pointwise(const Conv *c)
{
    for (int i = 0; i < c->spatial; i++) {
        const WindowAxis *axis = &c->axes[i];

        if (axis->taps > 1 || axis->stride > 1 || axis->before || axis->after)
            return false;
    }
    return true;
}

static Node *as_matrix(Graph *g, Node *x)
{
    const int64_t channels = shape_last(x->shape);

    return build_reshape(g, x, SHAPE(1, node_count(x) / channels, channels));
}

/* How many groups to make one: a chunk's worth where a family runs those, else enough to fill whole
 * slabs, or whole chunks. Without that family, a depthwise convolution stays as it is. */
static int64_t merge_factor(const Conv *c, const Machine *m)
{
    const int64_t inputs = shape_last(c->w->shape), outputs = c->w->shape.dims[0] / c->groups;
    const int64_t taps = shape_stride(c->w->shape, 0) / inputs;
    int64_t best = 1;

    if (inputs == outputs && CHUNK % inputs == 0 && c->groups * inputs % CHUNK == 0 &&
        cuda_takes_narrow_groups(m, c->spatial, taps, shape_span(c->result, 1, 1 + c->spatial)))
        return CHUNK / inputs;
    for (int64_t f = 1; inputs > 1 && f * inputs <= SLAB; f++)
        if (c->groups % f == 0 &&
            (f == c->groups || (f * inputs % CHUNK == 0 && f * outputs % CHUNK == 0)))
            best = f;
    return best;
}

static void merge_groups(Conv *c, int64_t factor)
{
    Graph *g = c->graph;
    Shape shape = c->w->shape;
    const int64_t inputs = shape_last(shape);
    const Shape diagonal = SHAPE(factor, 1, 1, factor, 1);
    Node *input_group = build_iota(g, DT_I32, diagonal, 3);
    Node *own = build_binary(g, FN_EQ, build_iota(g, DT_I32, diagonal, 0), input_group);
    Node *w = build_reshape(g, c->w,
                            SHAPE(c->groups / factor, factor, shape.dims[0] / c->groups,
                                  shape_stride(shape, 0) / inputs, 1, inputs));

    shape.dims[shape.rank - 1] *= factor;
    c->w = build_reshape(g, build_select(g, own, w, build_number(g, w->dtype, 0)), shape);
    c->groups /= factor;
}

static bool is_depthwise(const Conv *c)
{
    return c->groups > 1 && c->groups == c->w->shape.dims[0] && shape_last(c->w->shape) == 1 &&
           c->w->entry == STATIC && c->x->entry != STATIC;
}

/* How many of a depthwise convolution's channels a thread takes; or 0 to leave it to a row kernel,
 * which needs no copy of an input with its channels first, and so wins where taps are few. */
static int channels_abreast(const Conv *c, const PassOptions *options)
{
    const int64_t taps = shape_stride(c->w->shape, 0), pixels = shape_count(c->result) / c->groups;
    int count = lanes_for(c->groups, CHUNK);

    if (options->lax || c->x->dtype == DT_F64 || !dtype_is_float(c->x->dtype))
        return 0;
    if (options->target.kind == TARGET_CPU)
        return options->storage == DT_F32 && c->x->dtype == DT_F32 && taps > FEW_TAPS
                   ? cpu_channels_abreast(options->target.machines[0], c->x->shape, c->result, taps,
                                          turns_axes(c->x))
                   : 0;
    if (taps <= (turns_axes(c->x) ? FEW_TAPS : 1))
        return 0;
    while (count && !cuda_takes_depthwise(c->spatial, taps * count, pixels))
        count /= 2;
    return count;
}

bool has_filler_zeros(Node *w)
{
    for (; ops[w->op].is_view || w->op == OP_PAD || node_is_map(w, FN_CAST); w = w->inputs[0])
        if (w->op == OP_PAD && w->attrs.pad.axis > 0 && w->attrs.pad.axis < w->shape.rank - 1)
            return true;

    const Node *own = node_is_map(w, FN_SELECT) ? without_views(w->inputs[0]) : w;
    return node_is_map(own, FN_EQ) && own->inputs[0]->op == OP_IOTA &&
           own->inputs[1]->op == OP_IOTA;
}

static Node *lower_convolution(Graph *g, void *context, const Node *old, Node *n)
{
    (void)old;
    if (n->op != OP_CONV || n->entry == STATIC)
        return n;

    const PassOptions *options = context;
    const bool tensor_cores = uses_tensor_cores(options, n);
    Conv c = {g,
              n->inputs[0],
              n->inputs[1],
              n->shape.rank - 2,
              n->attrs.window.groups,
              .result = n->shape};

    for (int i = 0; i < c.spatial; i++)
        c.axes[i] = n->attrs.window.axes[i];
    const int64_t factor =
        tensor_cores && c.w->entry == STATIC ? merge_factor(&c, options->target.machines[0]) : 1;
    const bool depthwise = is_depthwise(&c);
    if (factor > 1)
        merge_groups(&c, factor);
    if (c.groups == 1 && should_fold_strides(&c, tensor_cores))
        fold_strides(&c);
    if (c.groups == 1 && is_pointwise(&c)) {
        Node *w = as_matrix(g, c.w);

        return build_reshape(g, build_contract(g, as_matrix(g, c.x), w), c.result);
    }
    if (!depthwise || c.groups == 1)
        return build_conv(g, c.x, c.w, c.axes, c.groups);
    return build_conv_abreast(g, c.x, c.w, c.axes, c.groups,
                              factor > 1 ? 1 : channels_abreast(&c, options));
}

void lower_convolutions(Graph *g, const PassOptions *options)
{
    graph_rewrite(g, lower_convolution, (void *)options);
}
