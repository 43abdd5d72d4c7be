/* Gives convolutions the forms that products run well.
 *
 *  - Strides are folded into the channels where windows do not overlap, or where channels are too
 *    few to fill a tensor core's chunks.
 *  - What then looks at one pixel at a time is a contraction. */
#include "passes/common.h"

enum { CHUNK = 8 };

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
    const bool planar = c->x->op == OP_TRANSPOSE; /* follow the order it has in memory */

    for (int i = 0; i < c->spatial; i++) {
        const WindowAxis *axis = &c->axes[i];
        const int64_t taps = folded_taps(axis), size = c->result.dims[1 + i] - 1 + taps;

        c->x = fit_axis(c->graph, c->x, 1 + i, axis->before, size * axis->stride);
        c->w = fit_axis(c->graph, c->w, 1 + i, 0, taps * axis->stride);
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

static Node *lower_convolution(Graph *g, void *context, const Node *old, Node *n)
{
    (void)old;
    if (n->op != OP_CONV || n->entry == STATIC || n->attrs.window.groups > 1)
        return n;

    const bool tensor_cores = uses_tensor_cores(context, n);
    Conv c = {g, n->inputs[0], n->inputs[1], n->shape.rank - 2, 1, .result = n->shape};

    for (int i = 0; i < c.spatial; i++)
        c.axes[i] = n->attrs.window.axes[i];
    if (should_fold_strides(&c, tensor_cores))
        fold_strides(&c);
    if (is_pointwise(&c))
        return build_reshape(g, build_contract(g, as_matrix(g, c.x), as_matrix(g, c.w)), c.result);
    return build_conv(g, c.x, c.w, c.axes, c.groups);
}

void lower_convolutions(Graph *g, const PassOptions *options)
{
    graph_rewrite(g, lower_convolution, (void *)options);
}
