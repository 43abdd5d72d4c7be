/* Folds a convolution's per-channel scales and shifts, such as a batch norm, into its weights and
 * one bias. */
#include "passes/filters.h"

#include <math.h>

Node *channel_vector(Graph *g, Node *x)
{
    Node *core = x->op == OP_BROADCAST ? x->inputs[0] : x;
    const int64_t channels = shape_last(x->shape);

    if (x->op == OP_FILL)
        return build_fill(g, x->dtype, SHAPE(channels), x->attrs.value);
    if (x->entry != STATIC || node_count(core) != channels || shape_last(core->shape) != channels)
        return NULL;
    return build_reshape(g, core, SHAPE(channels));
}

static bool is_foldable(const Node *x)
{
    return x->op == OP_CONV && x->entry != STATIC && x->inputs[1]->entry == STATIC &&
           x->dtype == DT_F32;
}

static Node *scaled(Graph *g, const Node *conv, Fn fn, Node *vector)
{
    Node *w = conv->inputs[1];
    Shape column = w->shape;

    for (int i = 1; i < column.rank; i++)
        column.dims[i] = 1;
    g->loc = conv->loc;
    w = build_binary(g, fn, w, build_reshape(g, vector, column));
    return build_like(g, conv, (Node *[]){conv->inputs[0], w});
}

/* Whether one operation alone uses the result of `old`'s dynamic operand. */
static bool is_sole_user(const NodeList *users, const Node *old)
{
    for (int i = 0; i < old->input_count; i++)
        if (old->inputs[i]->entry != STATIC && users[old->inputs[i]->id].count > 1)
            return false;
    return true;
}

static bool rounds_to_whole(const Node *n)
{
    const bool truncates = node_is_map(n, FN_CAST) && dtype_is_integer(n->dtype);

    return truncates || node_is_map(n, FN_FLOOR) || node_is_map(n, FN_CEIL) ||
           node_is_map(n, FN_ROUND) || node_is_map(n, FN_REM);
}

/* Whether it asks on which side of a threshold a value lies. A sign does not move with a scale. */
static bool tests_threshold(const Node *n)
{
    if (n->op != OP_MAP || !fns[n->attrs.fn].compares)
        return false;

    const Node *threshold = n->inputs[n->inputs[0]->entry != STATIC];
    return threshold->entry == STATIC &&
           (threshold->op != OP_FILL || threshold->attrs.value.f != 0);
}

/* By id: whether the value's last bit may decide a step, so that it must be computed as written:
 * 41 * (1 / 41) is below 1. Whole numbers stay whole through later products too. With
 * `ties_move`, what is rounded to the nearest is not counted. */
static const bool *find_exact_values(Arena *a, const Graph *g, bool ties_move)
{
    bool *exact = arena_array(a, bool, g->node_total);

    for (int i = g->nodes.count - 1; i >= 0; i--) {
        const Node *n = g->nodes.items[i];
        const bool passes = exact[n->id] || rounds_to_whole(n) || tests_threshold(n);

        if (ties_move && node_is_map(n, FN_ROUND))
            continue;
        for (int j = 0; passes && j < n->input_count; j++)
            if (n->inputs[j] && dtype_is_float(n->inputs[j]->dtype))
                exact[n->inputs[j]->id] = true;
    }
    return exact;
}

typedef struct {
    const NodeList *users;
    const bool *exact;
} Uses;

/* Keeps each chain in the form conv, or conv + bias. A convolution with other users gets its bias
 * in the other order, which ends the chain. */
static Node *fold(Graph *g, void *context, const Node *old, Node *n)
{
    const Uses *uses = context;
    const Fn fn = n->op == OP_MAP ? n->attrs.fn : FN_COUNT;
    const bool scales = fn == FN_MUL || fn == FN_DIV;

    if ((!scales && fn != FN_ADD && fn != FN_SUB) || uses->exact[old->id])
        return n;

    const int side = (fn == FN_ADD || fn == FN_MUL) && n->inputs[0]->entry == STATIC;
    Node *x = n->inputs[side], *vector = channel_vector(g, n->inputs[!side]);
    const bool biased = node_is_map(x, FN_ADD) && is_foldable(x->inputs[0]);
    Node *conv = biased ? x->inputs[0] : x, *bias = biased ? channel_vector(g, x->inputs[1]) : NULL;
    if (!vector || !is_foldable(conv) || conv->precision != old->precision || (biased && !bias))
        return n;
    if (!is_sole_user(uses->users, old))
        return fn == FN_ADD ? build_binary(g, FN_ADD, vector, x) : n;
    if (scales)
        conv = scaled(g, conv, fn, vector);
    if (bias)
        bias = build_binary(g, fn, bias, vector);
    else if (!scales)
        bias = fn == FN_SUB ? build_unary(g, FN_NEG, vector) : vector;
    return bias ? build_binary(g, FN_ADD, conv, bias) : conv;
}

/* A scale that came after the last product would not have been rounded to 16 bits. */
static void keep_last_results(Arena *a, const Graph *g)
{
    bool *feeds_product = arena_array(a, bool, g->node_total);
    bool *scaled = arena_array(a, bool, g->node_total);

    for (int i = g->nodes.count - 1; i >= 0; i--) {
        const Node *n = g->nodes.items[i];

        for (int j = 0; j < n->input_count; j++)
            if (n->inputs[j])
                feeds_product[n->inputs[j]->id] |= feeds_product[n->id] || ops[n->op].multiplies;
    }
    for (int i = 0; i < g->nodes.count; i++) {
        Node *n = g->nodes.items[i];

        scaled[n->id] = is_foldable(n) && !feeds_product[n->id] && is_scaled_filter(n->inputs[1]);
        for (int j = 0; j < n->input_count; j++)
            scaled[n->id] |= n->inputs[j] && scaled[n->inputs[j]->id];
        if (scaled[n->id])
            node_demand(n, PRECISION_KEPT);
    }
}

void fold_scales(Graph *g, const PassOptions *options)
{
    Arena *scratch = arena_create();
    const bool *exact = find_exact_values(scratch, g, options->old_layout);

    graph_rewrite(g, fold, &(Uses){graph_users(scratch, g), exact});
    keep_last_results(scratch, g);
    arena_free(scratch);
}

bool is_scaled_filter(Node *w)
{
    while (ops[w->op].is_view || w->op == OP_PAD || node_is_map(w, FN_SELECT))
        w = w->inputs[w->op == OP_MAP];
    return (node_is_map(w, FN_MUL) || node_is_map(w, FN_DIV)) && w->dtype == DT_F32 &&
           w->shape.rank > 2 && w->from_weight;
}

Node *half_range_unit(Graph *g, Node *x)
{
    enum { EXPONENT_BITS = 0x7f800000 };
    Node *sizes = build_unary(g, FN_ABS, build_reshape(g, x, SHAPE(node_count(x))));
    Node *finite = build_binary(g, FN_LT, sizes, build_number(g, DT_F32, INFINITY));
    Node *least = build_number(g, DT_F32, 0x1p-100);
    Node *greatest = build_reduce(g, FN_MAX, build_select(g, finite, sizes, least), 0);
    Node *bits = build_bitcast(g, build_binary(g, FN_MAX, greatest, least), DT_U32);

    bits = build_binary(g, FN_AND, bits, build_integer(g, DT_U32, EXPONENT_BITS));

    Node *power = build_bitcast(g, bits, DT_F32);
    return build_binary(g, FN_MUL, power, build_number(g, DT_F32, 0x1p-14));
}
