/* A product that is only ever cut into columns, as a joint query, key and value projection is,
 * becomes one product for each cut. They share a kernel again as siblings, but each with an
 * epilogue of its own. */
#include "passes/common.h"

enum { MAX_DEPTH = 6 };

static bool cuts_columns(const Node *n)
{
    return n->op == OP_SLICE && n->attrs.slice.axis == n->shape.rank - 1 &&
           n->attrs.slice.step == 1 && n->shape.dims[n->shape.rank - 1] % 8 == 0;
}

static int dynamic_operand(const Node *n)
{
    int found = -1;

    for (int i = 0; i < n->input_count; i++) {
        if (n->inputs[i]->entry != STATIC && found >= 0)
            return -1;
        found = n->inputs[i]->entry != STATIC ? i : found;
    }
    return found;
}

/* Whether `n` is a product with weights, followed by steps that keep to its columns and that
 * nothing else uses. */
static bool ends_a_product(Graph *g, const NodeList *users, const Node *n)
{
    for (int depth = 0; depth < MAX_DEPTH && (n->op == OP_MAP || n->op == OP_RESHAPE); depth++) {
        const Node *x = dynamic_operand(n) < 0 ? NULL : n->inputs[dynamic_operand(n)];

        if (!x || users[x->id].count != 1 || shape_last(x->shape) != shape_last(n->shape))
            return false;
        n = x;
    }
    return n->op == OP_CONTRACT && n->entry != STATIC && matrices_of(g, n).stack;
}

static Node *cut(Graph *g, Node *n, int64_t start, int64_t count)
{
    Node *inputs[MAX_ARITY] = {0}, like = *n;

    if (n->op == OP_CONTRACT && n->entry != STATIC)
        return with_matrices(g, n, n->inputs[0],
                             build_slice(g, matrices_of(g, n).stack, 1, start, count, 1));
    like.shape.dims[n->shape.rank - 1] = count;
    if (n->op == OP_BROADCAST && shape_last(n->inputs[0]->shape) == 1)
        return build_broadcast(g, n->inputs[0], like.shape);
    if (n->entry == STATIC && n->op != OP_BROADCAST)
        return build_slice(g, n, -1, start, count, 1);
    for (int i = 0; i < n->input_count; i++)
        inputs[i] = cut(g, n->inputs[i], start, count);
    return build_like(g, &like, inputs);
}

static Node *slice_product(Graph *g, void *context, const Node *old, Node *n)
{
    const NodeList *users = context;

    if (!cuts_columns(old) || !ends_a_product(g, users, old->inputs[0]))
        return n;

    const NodeList cuts = users[old->inputs[0]->id];
    int64_t columns = 0;
    for (int i = 0; i < cuts.count; i++) {
        if (!cuts_columns(cuts.items[i]))
            return n;
        columns += shape_last(cuts.items[i]->shape);
    }
    if (columns > shape_last(old->inputs[0]->shape))
        return n;
    return cut(g, n->inputs[0], n->attrs.slice.start, shape_last(n->shape));
}

void slice_weights(Graph *g, const PassOptions *options)
{
    (void)options;
    graph_rewrite(g, slice_product, graph_users(g->arena, g));
}
