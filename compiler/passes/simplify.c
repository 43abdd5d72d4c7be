/* Local clean-up: folds single constants, checks indices that are known, does a map before a
 * broadcast rather than after, and bounds the operands of a concatenation. */
#include "passes/common.h"

#include "graph/evaluate/evaluate.h"

enum { MAX_PARTS = 32, MAX_FOLDED = 1 << 20 };

/* The least shape that `x` is a broadcast of. */
static Shape core_shape(const Node *x)
{
    Shape shape = x->op == OP_BROADCAST ? x->inputs[0]->shape : x->shape;

    for (int i = 0; i < shape.rank && x->op == OP_FILL; i++)
        shape.dims[i] = 1;
    return shape;
}

static Node *map_before_broadcast(Graph *g, Node *n)
{
    Node *cores[MAX_ARITY] = {0};

    for (int i = 0; i < n->input_count; i++) {
        Node *x = n->inputs[i];

        if (x->op != OP_FILL && x->op != OP_BROADCAST)
            return n;
        cores[i] = x->op == OP_FILL ? build_fill(g, x->dtype, core_shape(x), x->attrs.value)
                                    : x->inputs[0];
    }
    return build_broadcast(g, build_like(g, n, cores), n->shape);
}

static Node *nested_concat(Graph *g, Node *const *parts, int count, int axis)
{
    const int each = (int)ceil_div(count, MAX_PARTS);
    Node *runs[MAX_PARTS];
    int run_count = 0;

    if (count <= MAX_PARTS)
        return build_concat(g, parts, count, axis);
    for (int first = 0; first < count; first += each)
        runs[run_count++] = nested_concat(g, parts + first, (int)min64(each, count - first), axis);
    return build_concat(g, runs, run_count, axis);
}

bool is_small_constant(Node *n)
{
    if (n->entry != STATIC || n->from_weight)
        return false;

    Arena *scratch = arena_create();
    const NodeList parts = graph_closure(scratch, &n, 1, NULL, NULL);
    bool small = true;

    for (int i = 0; i < parts.count; i++)
        small &= node_count(parts.items[i]) <= MAX_FOLDED;
    arena_free(scratch);
    return small;
}

static Node *simplify_node(Graph *g, void *context, const Node *old, Node *n)
{
    (void)old;
    if (node_count(n) == 1 && n->op != OP_FILL && is_small_constant(n))
        return build_fill(g, n->dtype, n->shape,
                          scalar_load(n->dtype, evaluate_constant(g->arena, n).data, 0));
    if (n->op == OP_MAP)
        return map_before_broadcast(g, n);
    if (n->op == OP_GATHER)
        return without_needless_check(g, context, n);
    if (n->op == OP_BROADCAST && n->inputs[0]->op == OP_BROADCAST)
        return build_broadcast(g, n->inputs[0]->inputs[0], n->shape);
    if (n->op == OP_CONCAT && n->entry != STATIC)
        return nested_concat(g, n->inputs, n->input_count, n->attrs.axis);
    return n;
}

void simplify(Graph *g, const PassOptions *options)
{
    graph_rewrite(g, simplify_node, (void *)options);
}
