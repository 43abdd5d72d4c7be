/* Turns a convolution whose windows tile its input into a plain contraction. */
#include "passes/common.h"

static bool windows_tile_input(const Node *n)
{
    const Shape from = n->inputs[0]->shape;

    for (int i = 0; i < from.rank - 2; i++) {
        const WindowAxis *axis = &n->attrs.window.axes[i];

        if (axis->before || axis->after || axis->stride != axis->taps ||
            (axis->dilation != 1 && axis->taps != 1) || from.dims[1 + i] % axis->taps)
            return false;
    }
    return n->attrs.window.groups == 1 && 2 * (from.rank - 1) <= MAX_RANK;
}

/* [batch, spatial..., channels] as [1, pixels, taps * channels]. */
static Node *patches(Graph *g, const Node *n)
{
    Node *x = n->inputs[0];
    const int spatial = x->shape.rank - 2;
    const int64_t depth = shape_stride(n->inputs[1]->shape, 0);
    Shape split = SHAPE(x->shape.dims[0]);
    int order[MAX_RANK] = {0};

    for (int i = 0; i < spatial; i++) {
        order[1 + i] = split.rank;
        shape_append(g->loc, &split, n->shape.dims[1 + i]);
        order[1 + spatial + i] = split.rank;
        shape_append(g->loc, &split, n->attrs.window.axes[i].taps);
    }
    order[split.rank] = split.rank;
    shape_append(g->loc, &split, shape_last(x->shape));
    x = build_transpose(g, build_reshape(g, x, split), order);
    return build_reshape(g, x, SHAPE(1, node_count(x) / depth, depth));
}

static Node *lower_convolution(Graph *g, void *context, const Node *old, Node *n)
{
    (void)context, (void)old;
    if (n->op != OP_CONV || n->entry == STATIC || !windows_tile_input(n))
        return n;

    Node *w = n->inputs[1];
    w = build_reshape(g, w, SHAPE(1, w->shape.dims[0], shape_stride(w->shape, 0)));
    return build_reshape(g, build_contract(g, patches(g, n), w), n->shape);
}

void lower_convolutions(Graph *g, const PassOptions *options)
{
    (void)options;
    graph_rewrite(g, lower_convolution, NULL);
}
