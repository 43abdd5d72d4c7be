/* A product that is only ever cut into columns, as a joint query, key and value projection is,
 * becomes one product for each cut. They share a kernel again as siblings, but each with an
 * epilogue of its own. */
#include "passes/common.h"

enum { MAX_DEPTH = 6 };

/* What `n` cuts a run of columns from, as a slice of its last axis or of that axis unflattened;
 * else NULL. */
static Node *cut_from(const Node *n)
{
    if (n->op != OP_SLICE || n->attrs.slice.step != 1 ||
        shape_span(n->shape, n->attrs.slice.axis, n->shape.rank) % 8)
        return NULL;

    Node *x = n->inputs[0];
    const int64_t columns = shape_span(x->shape, n->attrs.slice.axis, x->shape.rank);
    x = shape_last(x->shape) == columns ? x : without_reshape(x);
    return shape_last(x->shape) == columns ? x : NULL;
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
    const Node *whole = cut_from(old);

    if (!whole || !cut_from(n) || !ends_a_product(g, users, whole) ||
        (whole != old->inputs[0] && users[whole->id].count != 1))
        return n;

    const NodeList cuts = users[old->inputs[0]->id];
    int64_t elements = 0;
    for (int i = 0; i < cuts.count; i++) {
        if (cut_from(cuts.items[i]) != whole)
            return n;
        elements += node_count(cuts.items[i]);
    }
    if (elements > node_count(whole))
        return n;

    const int64_t stride = shape_stride(n->shape, n->attrs.slice.axis);
    return build_reshape(g,
                         cut(g, cut_from(n), n->attrs.slice.start * stride,
                             n->shape.dims[n->attrs.slice.axis] * stride),
                         n->shape);
}

void slice_weights(Graph *g, const PassOptions *options)
{
    (void)options;
    graph_rewrite(g, slice_product, graph_users(g->arena, g));
}
