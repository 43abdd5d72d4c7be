/* Splits a long reduction that has few results into two, so that the first can fill the machine. */
#include "passes/common.h"

enum {
    FEW_ROWS = 64, /* along the last axis, a block of threads takes each row */
    LONG_ROW = 16384,
    ROW_PIECE = 2048,
    FEW_COLUMNS = 16384, /* along any other, one thread takes each result */
    LONG_COLUMN = 256,
    COLUMN_PIECE = 32,
};

static Node *reduce_in_pieces(Graph *g, Fn combine, Node *x, int axis)
{
    const int64_t outer = shape_span(x->shape, 0, axis), size = x->shape.dims[axis];
    const int64_t inner = shape_stride(x->shape, axis),
                  piece = inner == 1 ? ROW_PIECE : COLUMN_PIECE;
    const int64_t pieces = ceil_div(size, piece);

    if (inner == 1 ? outer >= FEW_ROWS || size < LONG_ROW
                   : outer * inner >= FEW_COLUMNS || size < LONG_COLUMN)
        return build_reduce(g, combine, x, axis);
    x = build_pad(g, x, axis, 0, pieces * piece - size, fn_identity(combine, x->dtype));
    x = build_reduce(g, combine, build_reshape(g, x, SHAPE(outer, pieces, piece, inner)), 2);
    return reduce_in_pieces(g, combine, x, 1);
}

static Node *split(Graph *g, void *context, const Node *old, Node *n)
{
    (void)context, (void)old;
    if (n->op != OP_REDUCE || n->entry == STATIC || totals_strips(n))
        return n;

    /* Partial results stay in the arithmetic's type. */
    Node *wide = build_cast(g, n->inputs[0], expr_type(n->dtype));
    Node *x = reduce_in_pieces(g, n->attrs.fold.combine, wide, n->attrs.fold.axis);
    return x->inputs[0] == wide ? n : build_cast(g, build_reshape(g, x, n->shape), n->dtype);
}

void split_reductions(Graph *g, const PassOptions *options)
{
    (void)options;
    graph_rewrite(g, split, NULL);
}
