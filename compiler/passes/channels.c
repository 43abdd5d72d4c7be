/* Rounds up the columns that pass from one product to the next, for tensor cores.
 *
 * Rows that are no whole chunks are stored a few elements at a time, and copied again to be padded
 * for their reader. So the first product gets more columns instead, from weights of zero, and the
 * maps after it keep them. */
#include "passes/common.h"

enum { CHUNK = 8 };

typedef struct {
    const PassOptions *options;
    NodeList *users;
    bool *may_widen; /* by id: it leads only to products' rows, by way of maps */
    Node **wide;     /* by id: with more columns, or NULL */
} Widening;

/* The last axis that is longer than 1, since images of one pixel keep their channels first. */
static int column_axis(const Node *n)
{
    int axis = n->shape.rank - 1;

    while (axis > 0 && n->shape.dims[axis] == 1)
        axis--;
    return axis;
}

static int64_t columns(const Node *n)
{
    return n->shape.rank ? n->shape.dims[column_axis(n)] : 1;
}

static bool has_dense_weights(Graph *g, const PassOptions *options, const Node *n)
{
    return is_product(n) && uses_tensor_cores(options, n) && n->inputs[1]->entry == STATIC &&
           (n->op == OP_CONTRACT || n->attrs.window.groups == 1) && !quantized_operand(g, n).bits;
}

/* Integers are left alone, since a division of padding could fault. */
static bool keeps_columns(const Node *n)
{
    return (n->op == OP_MAP || n->op == OP_RESHAPE) && columns(n) == columns(n->inputs[0]) &&
           (dtype_is_float(n->dtype) || n->dtype == DT_BOOL);
}

static bool leads_to_products(Graph *g, const Widening *w, const Node *n)
{
    const NodeList users = w->users[n->id];

    if (n->entry == STATIC || columns(n) <= 1 || columns(n) % CHUNK == 0)
        return false;
    for (int i = 0; i < users.count; i++) {
        const Node *user = users.items[i];

        if (keeps_columns(user)
                ? !w->may_widen[user->id]
                : shape_last(n->shape) == 1 || !has_dense_weights(g, w->options, user))
            return false;
    }
    return users.count;
}

static Shape rounded(const Node *n)
{
    Shape shape = n->shape;

    shape.dims[column_axis(n)] = round_up(columns(n), CHUNK);
    return shape;
}

static Node *pad_axis(Graph *g, Node *x, int axis)
{
    return build_pad(g, x, axis, 0, -x->shape.dims[axis] & (CHUNK - 1), (Scalar){0});
}

/* What is repeated stays so. */
static Node *padded(Graph *g, Node *x)
{
    if (x->op == OP_FILL)
        return build_fill(g, x->dtype, rounded(x), x->attrs.value);
    if (x->op != OP_BROADCAST)
        return pad_axis(g, x, column_axis(x));

    Node *source = x->inputs[0];
    return build_broadcast(g, source->shape.dims[column_axis(x)] > 1 ? padded(g, source) : source,
                           rounded(x));
}

/* NULL unless an operand is wide. */
static Node *on_wide_operands(Graph *g, const Widening *w, const Node *old, const Node *n)
{
    Node *inputs[MAX_ARITY] = {0}, like = *n;
    bool any = false;

    for (int i = 0; i < old->input_count; i++)
        any |= w->wide[old->inputs[i]->id] != NULL;
    if (!any)
        return NULL;
    for (int i = 0; i < old->input_count; i++) {
        Node *wide = w->wide[old->inputs[i]->id];

        inputs[i] = wide ? wide : padded(g, n->inputs[i]);
    }
    like.shape = rounded(n);
    return build_like(g, &like, inputs);
}

/* The maps may have made anything of the new columns, and zero times infinity is NaN. */
static Node *cleared(Graph *g, Node *x, int64_t count)
{
    Node *column = build_iota(g, DT_I32, SHAPE(shape_last(x->shape)), 0);
    Node *real = build_binary(g, FN_LT, column, build_number(g, DT_I32, (double)count));

    return build_select(g, real, x, build_number(g, x->dtype, 0));
}

static bool feeds_a_product(const Widening *w, const Node *n)
{
    for (int i = 0; i < w->users[n->id].count; i++)
        if (!keeps_columns(w->users[n->id].items[i]))
            return true;
    return false;
}

static Node *widen(Graph *g, void *context, const Node *old, Node *n)
{
    const Widening *w = context;
    Node *wide = NULL;

    if (has_dense_weights(g, w->options, old)) {
        Node *a = w->wide[old->inputs[0]->id];

        if (a)
            n = build_like(g, n, (Node *[]){a, padded(g, n->inputs[1])});
        if (w->may_widen[old->id] && shape_last(n->shape) > 1)
            wide = with_matrices(g, n, n->inputs[0], pad_axis(g, matrices_of(g, n).stack, 1));
    } else if (w->may_widen[old->id] && keeps_columns(old)) {
        wide = on_wide_operands(g, w, old, n);
    }
    w->wide[old->id] =
        wide && feeds_a_product(w, old) ? cleared(g, wide, shape_last(old->shape)) : wide;
    return n;
}

void widen_channels(Graph *g, const PassOptions *options)
{
    if (options->old_layout)
        return;

    Arena *scratch = arena_create();
    Widening w = {options, graph_users(scratch, g), arena_array(scratch, bool, g->node_total),
                  arena_array(scratch, Node *, g->node_total)};

    for (int i = g->nodes.count - 1; i >= 0; i--)
        w.may_widen[g->nodes.items[i]->id] = leads_to_products(g, &w, g->nodes.items[i]);
    graph_rewrite(g, widen, &w);
    arena_free(scratch);
}
