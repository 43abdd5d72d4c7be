/* Rounds up the columns that pass from one product to the next, for tensor cores.
 *
 * Rows that are no whole chunks are stored a few elements at a time, and copied again to be padded
 * for their reader. So the first product gets more columns instead, from weights of zero, and the
 * maps after it keep them. */
#include "passes/common.h"

#include <math.h>

enum { CHUNK = 8, LARGEST_F16 = 65504 };

/* A value with more columns. */
typedef struct {
    Node *node;     /* NULL if there is none */
    Scalar padding; /* what they hold, if the product's operands are finite */
} Wide;

typedef struct {
    const PassOptions *options;
    NodeList *users;
    bool *may_widen; /* by id: it leads only to products' rows, by way of maps */
    Wide *wide;      /* by id */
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

static bool repeats_a_column(const Node *x)
{
    return x->op == OP_BROADCAST && x->inputs[0]->shape.dims[column_axis(x)] == 1;
}

/* What is repeated stays so. */
static Wide padded(Graph *g, Node *x)
{
    if (x->op == OP_FILL)
        return (Wide){build_fill(g, x->dtype, rounded(x), x->attrs.value), x->attrs.value};
    if (x->op != OP_BROADCAST)
        return (Wide){.node = pad_axis(g, x, column_axis(x))};

    Node *source = repeats_a_column(x) ? x->inputs[0] : padded(g, x->inputs[0]).node;
    return (Wide){.node = build_broadcast(g, source, rounded(x))};
}

/* With zeros in the columns from `count`. */
static Wide cleared(Graph *g, Node *x, int64_t count)
{
    Shape row = {x->shape.rank - column_axis(x), {columns(x)}};

    for (int i = 1; i < row.rank; i++)
        row.dims[i] = 1;

    Node *column = build_iota(g, DT_I32, row, 0);
    Node *real = build_binary(g, FN_LT, column, build_number(g, DT_I32, (double)count));
    return (Wide){.node = build_select(g, real, x, build_number(g, x->dtype, 0))};
}

/* None unless an operand is wide. Padding that may not fit f16 is cleared at once: if it were
 * stored, it would be reported as the model's overflow. */
static Wide on_wide_operands(Graph *g, const Widening *w, const Node *old, const Node *n)
{
    Node *inputs[MAX_ARITY] = {0}, like = *n;
    Scalar paddings[MAX_ARITY] = {0};
    bool any = false, known = true;

    for (int i = 0; i < old->input_count; i++)
        any |= w->wide[old->inputs[i]->id].node != NULL;
    if (!any)
        return (Wide){0};
    for (int i = 0; i < old->input_count; i++) {
        Wide x = w->wide[old->inputs[i]->id];

        if (!x.node)
            x = padded(g, n->inputs[i]);
        inputs[i] = x.node;
        paddings[i] = x.padding;
        known &= !repeats_a_column(x.node);
    }
    like.shape = rounded(n);

    Wide wide = {build_like(g, &like, inputs), paddings[0]};
    if (n->op == OP_MAP)
        wide.padding = fn_apply(n->attrs.fn, inputs[n->input_count - 1]->dtype, n->dtype, paddings);
    return known && fabs(scalar_number(n->dtype, wide.padding)) <= LARGEST_F16
               ? wide
               : cleared(g, wide.node, columns(old));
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
    Wide wide = {0};

    if (has_dense_weights(g, w->options, old)) {
        Node *a = w->wide[old->inputs[0]->id].node;

        if (a)
            n = build_like(g, n, (Node *[]){a, padded(g, n->inputs[1]).node});
        if (w->may_widen[old->id] && shape_last(n->shape) > 1)
            wide.node = with_matrices(g, n, n->inputs[0], pad_axis(g, matrices_of(g, n).stack, 1));
    } else if (w->may_widen[old->id] && keeps_columns(old)) {
        wide = on_wide_operands(g, w, old, n);
    }
    /* An infinite operand leaves NaN in the padding, which weights of zero would not remove. */
    if (wide.node && feeds_a_product(w, old))
        wide = cleared(g, wide.node, columns(old));
    if (wide.node && !wide.node->name)
        wide.node->name = old->name;
    w->wide[old->id] = wide;
    return n;
}

void widen_channels(Graph *g, const PassOptions *options)
{
    if (options->old_layout)
        return;

    Arena *scratch = arena_create();
    Widening w = {options, graph_users(scratch, g), arena_array(scratch, bool, g->node_total),
                  arena_array(scratch, Wide, g->node_total)};

    for (int i = g->nodes.count - 1; i >= 0; i--)
        w.may_widen[g->nodes.items[i]->id] = leads_to_products(g, &w, g->nodes.items[i]);
    graph_rewrite(g, widen, &w);
    arena_free(scratch);
}
