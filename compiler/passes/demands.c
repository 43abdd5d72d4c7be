/* Finds the elements of each value that anything needs, in one sweep from the roots.
 *
 * Demands start at live outputs and at OP_LIVE. An operator passes one on if it can name the axis
 * of its operand that the limited axis of its result comes from. Kernels may then leave the other
 * elements unwritten, and may compute on what they find there: so what can fault is needed whole.
 */
#include "passes/demands.h"

/* The first n coordinates of the result's axis need the first scale * n + offset of the operand's
 * `axis`. */
typedef struct {
    int axis; /* negative if they need all of the operand */
    int64_t scale, offset;
    bool looks_back; /* a coordinate needs earlier ones than its own */
} Route;

static const Route WHOLE = {.axis = -1};

static Route along(int axis)
{
    return (Route){axis, 1, 0, false};
}

static Route along_if(bool holds, int axis)
{
    return holds ? along(axis) : WHOLE;
}

static Route shifted(int axis, int changed, int64_t scale, int64_t offset)
{
    return axis != changed ? along(axis) : scale > 0 ? (Route){axis, scale, offset, false} : WHOLE;
}

static Route concat_route(const Node *n, int operand, int axis)
{
    int64_t start = 0;

    for (int i = 0; i < operand; i++)
        start += n->inputs[i]->shape.dims[n->attrs.axis];
    return shifted(axis, n->attrs.axis, 1, -start);
}

static Route gather_route(const Node *n, int operand, int axis)
{
    const int index_rank = n->inputs[1]->shape.rank;

    if (axis < index_rank)
        return along_if(operand > 0 && !n->attrs.gather.checked, axis);
    return along_if(operand == 0, axis - index_rank + n->input_count - 1);
}

/* The CPU may convolve by Winograd's method, which mixes neighbouring results. */
static Route window_route(const PassOptions *options, const Node *n, int operand, int axis)
{
    enum { MIXED = 4 };

    if (operand > 0 || axis == 0 || axis == n->shape.rank - 1)
        return along_if(operand == 0 && (axis == 0 || n->op == OP_WINDOW), axis);

    const WindowAxis *w = &n->attrs.window.axes[axis - 1];
    const int64_t more = n->op == OP_CONV && options->target.kind == TARGET_CPU ? MIXED : 0;
    return (Route){axis, w->stride,
                   (more - 1) * w->stride + (w->taps - 1) * w->dilation + 1 - w->before,
                   w->taps > 1 || w->before};
}

static Route attention_route(int operand, int axis)
{
    const bool by_score =
        operand == ATTENTION_MASK || operand == ATTENTION_BIAS || operand >= ATTENTION_TERMS;

    /* Ranges are needed whole: those of all queries together say which keys may be read. */
    if (axis == 1)
        return by_score ? along(2) : along_if(operand == ATTENTION_Q, 1);
    return along_if(axis == 0, 0);
}

static Route route(const PassOptions *options, const Node *n, int operand, int axis)
{
    const Attrs *at = &n->attrs;

    switch (n->op) {
    case OP_REDUCE:
    case OP_BROADCAST:
        return along(axis);
    case OP_SCAN:
        return (Route){axis, 1, 0, axis == at->fold.axis};
    case OP_SORT:
        return along_if(axis < n->shape.rank - 1, axis);
    case OP_TRANSPOSE:
        return along(at->order[axis]);
    case OP_SLICE:
        return shifted(axis, at->slice.axis, at->slice.step, at->slice.start + 1 - at->slice.step);
    case OP_PAD:
        return shifted(axis, at->pad.axis, 1, -at->pad.before);
    case OP_CONCAT:
        return concat_route(n, operand, axis);
    case OP_GATHER:
        return gather_route(n, operand, axis);
    case OP_CONTRACT:
        return along_if(axis == 0 || axis == 1 + operand, axis > 0);
    case OP_ROUTED:
        return along_if(axis == 0 && operand == 0, 0);
    case OP_CONV:
    case OP_WINDOW:
        return window_route(options, n, operand, axis);
    case OP_ATTENTION:
        return attention_route(operand, axis);
    case OP_SCATTER:
        return along_if(operand == 0, axis);
    case OP_ALL_REDUCE:
        return along(axis);
    case OP_ALL_GATHER:
        return along_if(axis > 0, axis - 1);
    case OP_INPUT:
    case OP_STATE:
    case OP_WEIGHT:
    case OP_CONSTANT:
    case OP_FILL:
    case OP_IOTA:
    case OP_MAP:
    case OP_RESHAPE:
    case OP_SCALES:
    case OP_ZEROS:
    case OP_CODES:
    case OP_DEQUANTIZE:
    case OP_PACK:
    case OP_OUTPUT:
    case OP_WRITE:
    case OP_REQUIRE:
    case OP_LIVE:
    case OP_LOOP:
    case OP_VARIABLE:
        break;
    }
    return WHOLE;
}

/* The axis within which the demand's period ends, or -1. */
static int limited_axis(Shape shape, const Demand *d)
{
    for (int axis = 0; axis < shape.rank; axis++) {
        const int64_t stride = shape_stride(shape, axis);

        if (stride < d->period)
            return d->period % stride || shape.dims[axis] % (d->period / stride) ? -1 : axis;
    }
    return -1;
}

static const Demand *routed_demand(Graph *g, const PassOptions *options, const Node *n, int operand,
                                   const Demand *own)
{
    const Shape from = n->inputs[operand]->shape;
    const int axis = own ? limited_axis(n->shape, own) : -1;
    const Route r = axis < 0 ? WHOLE : route(options, n, operand, axis);

    if (r.axis < 0)
        return NULL;

    const Demand *d = demand_runs(g->arena, own, shape_stride(n->shape, axis));
    const bool same =
        r.scale == 1 && !r.offset && !r.looks_back && from.dims[r.axis] == n->shape.dims[axis];

    /* A demand that repeats within the axis passes only from each coordinate to the same one. */
    if (!same && d)
        d = d->period == n->shape.dims[axis]
                ? demand_affine(g->arena, d, r.scale, r.offset, from.dims[r.axis])
                : NULL;
    return demand_times(g->arena, d, shape_stride(from, r.axis));
}

/* Keys from a lone batch's length on are never read. */
static const Demand *keys_demand(Graph *g, const Node *n, int operand)
{
    const Shape keys = n->inputs[operand]->shape;
    Node *length = n->inputs[ATTENTION_LENGTH];

    if (!length || keys.dims[0] > 1)
        return NULL;
    /* The language takes the least of the keys' size and the model's length, in that order. */
    while (node_is_map(without_reshape(length), FN_MIN))
        length = without_reshape(length)->inputs[0];
    return demand_times(g->arena, demand_first(g, length, keys.dims[1]), shape_stride(keys, 1));
}

static const Demand *operand_demand(Graph *g, const PassOptions *options, const Node *n,
                                    int operand, const Demand *own)
{
    if (own && own->period == 1)
        own = NULL;
    if (n->op == OP_LIVE || ops[n->op].keeps_index)
        return n->op == OP_MAP || operand == 0 ? own : NULL;

    const Demand *d = routed_demand(g, options, n, operand, own);
    if (!d && n->op == OP_ATTENTION && (operand == ATTENTION_K || operand == ATTENTION_V))
        return keys_demand(g, n, operand);
    return d;
}

/* The count beyond which `n` is unspecified, or not stored; NULL if it has none. */
static Node *live_count(const Node *n)
{
    if (n->op == OP_OUTPUT)
        return node_output_count(n);
    while (n->op == OP_RESHAPE || node_is_map(n, FN_CAST))
        n = n->inputs[0];
    return n->op == OP_LIVE ? n->inputs[1] : NULL;
}

/* Demands as they are gathered: a value that nothing has asked for yet needs nothing. */
typedef struct {
    Demands all;
    bool *asked;
} Asking;

static Asking begin_asking(Arena *a, int count)
{
    return (Asking){{arena_array(a, const Demand *, count), count}, arena_array(a, bool, count)};
}

static void ask(Arena *a, Asking *asking, const Node *n, const Demand *d)
{
    const Demand **known = &asking->all.by_id[n->id];

    *known = asking->asked[n->id] ? demand_meet(a, *known, d) : d;
    asking->asked[n->id] = true;
}

Demands find_demands(Graph *g, const PassOptions *options)
{
    Asking asking = begin_asking(g->arena, g->node_total);

    for (int i = g->nodes.count - 1; i >= 0; i--) {
        const Node *n = g->nodes.items[i];
        const Demand **own = &asking.all.by_id[n->id];
        Node *count = live_count(n);

        if (count && node_count(n) > (n->op != OP_OUTPUT)) /* an output of one may store none */
            *own = demand_first(g, count, node_count(n));
        for (int j = 0; j < n->input_count; j++)
            if (n->inputs[j] && n->inputs[j]->entry != STATIC)
                ask(g->arena, &asking, n->inputs[j], operand_demand(g, options, n, j, *own));
    }
    return asking.all;
}

static Node *drop_live(Graph *g, void *context, const Node *old, Node *n)
{
    Node **replacements = context;

    (void)g;
    return replacements[old->id] = n->op == OP_LIVE ? n->inputs[0] : n;
}

static const Demand *with_new_counts(Arena *a, const Demand *d, Node *const *replacements)
{
    Demand *copy = d ? arena_copy(a, d, sizeof *d) : NULL;

    for (int i = 0; d && i < d->reach_count; i++)
        if (replacements[d->reaches[i].count->id])
            copy->reaches[i].count = replacements[d->reaches[i].count->id];
    return copy;
}

Demands settle_demands(Graph *g, const PassOptions *options)
{
    const Demands found = find_demands(g, options);
    const NodeList old = g->nodes;
    Node **replacements = arena_array(g->arena, Node *, g->node_total);

    graph_rewrite(g, drop_live, replacements);

    Asking asking = begin_asking(g->arena, g->node_total);
    for (int i = 0; i < old.count; i++) {
        const Node *n = old.items[i];

        if (n->op != OP_RESHAPE && n->op != OP_LIVE)
            ask(g->arena, &asking, without_reshape(replacements[n->id]),
                with_new_counts(g->arena, found.by_id[n->id], replacements));
    }
    return asking.all;
}
