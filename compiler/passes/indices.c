/* Drops the check of a large gather whose indices are known to be in range. A check is a branch
 * that no later load may pass, and its source line makes each layer's kernel another. */
#include "passes/common.h"

#include "graph/evaluate/evaluate.h"

enum {
    MANY_INDICES = 1 << 14,
    WORTH_EVALUATING = 1 << 20, /* elements of the result */
    MAX_FOLLOWED = 64,          /* nodes */
};

/* Holds all of a value's elements. Doubles cannot overflow, and are exact where it matters. */
typedef struct {
    double low, high;
} Interval;

static Interval of_type(DType t)
{
    return (Interval){scalar_number(t, dtype_lowest(t)), scalar_number(t, dtype_highest(t))};
}

static Interval hull(Interval a, Interval b)
{
    return (Interval){a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
}

static Interval of_map(const Node *n, const Interval *in)
{
    const Interval a = in[0], b = in[1], both = hull(a, b);

    switch (n->attrs.fn) {
    case FN_CAST:
        return a;
    case FN_ADD:
        return (Interval){a.low + b.low, a.high + b.high};
    case FN_SUB:
        return (Interval){a.low - b.high, a.high - b.low};
    case FN_MUL:
        return both.low >= 0 ? (Interval){a.low * b.low, a.high * b.high} : of_type(n->dtype);
    case FN_MAX:
        return (Interval){a.low > b.low ? a.low : b.low, both.high};
    case FN_MIN:
        return (Interval){both.low, a.high < b.high ? a.high : b.high};
    case FN_LT:
        return (Interval){a.high < b.low, a.low < b.high};
    case FN_SELECT:
        return a.low ? b : a.high ? hull(b, in[2]) : in[2];
    default:
        return of_type(n->dtype);
    }
}

/* Of integers and bools, whatever the inputs and the weights are. */
static Interval interval_of(const Node *n, int *budget)
{
    const Interval any = of_type(n->dtype);
    Interval in[MAX_ARITY] = {0};

    if (--*budget < 0 || n->dtype == DT_U64)
        return any;
    if (n->op == OP_FILL && is_whole((double)n->attrs.value.i))
        return (Interval){(double)n->attrs.value.i, (double)n->attrs.value.i};
    if (n->op == OP_IOTA && (double)n->shape.dims[n->attrs.axis] <= any.high)
        return (Interval){0, (double)n->shape.dims[n->attrs.axis] - 1};
    if (ops[n->op].is_view || n->op == OP_GATHER)
        return interval_of(n->inputs[0], budget);
    if (n->op != OP_MAP)
        return any;
    for (int i = 0; i < n->input_count; i++) {
        if (dtype_is_float(n->inputs[i]->dtype))
            return any;
        in[i] = interval_of(n->inputs[i], budget);
    }

    /* What may have wrapped is anything. */
    const Interval own = of_map(n, in);
    const bool picks = node_is_map(n, FN_MAX) || node_is_map(n, FN_MIN);
    const bool exact = is_whole(own.low) && is_whole(own.high);
    return picks || (exact && own.low >= any.low && own.high <= any.high) ? own : any;
}

static bool evaluates_inside(Node *index, int64_t size)
{
    Arena *scratch = arena_create();
    const Tensor values = evaluate_constant(scratch, index);
    bool inside = true;

    for (int64_t i = 0; i < node_count(index); i++)
        inside &= (uint64_t)scalar_load(values.dtype, values.data, i).i < (uint64_t)size;
    arena_free(scratch);
    return inside;
}

static Node *core_of(Node *index)
{
    return index->op == OP_BROADCAST ? index->inputs[0] : index;
}

static bool is_worth_evaluating(const Node *gather, Node *index)
{
    return node_count(gather) >= WORTH_EVALUATING && is_small_constant(core_of(index));
}

static bool is_inside(const Node *gather, int axis)
{
    const int64_t size = min64(gather->inputs[0]->shape.dims[axis], INT32_MAX);
    Node *index = gather->inputs[1 + axis];
    const Interval known = interval_of(index, &(int){MAX_FOLLOWED});

    return (known.low >= 0 && known.high < (double)size) ||
           (is_worth_evaluating(gather, index) && evaluates_inside(core_of(index), size));
}

Node *without_needless_check(Graph *g, const PassOptions *options, Node *gather)
{
    const int axes = gather->input_count - 1;
    Node *indices[MAX_RANK], *first = gather->inputs[1];

    if (!gather->attrs.gather.checked || gather->entry == STATIC)
        return gather;

    /* A list of rows is also narrowed. That changes a weight, so the lax form has it too. */
    const bool narrows = axes == 1 && is_worth_evaluating(gather, first);
    if (!narrows && (node_count(first) < MANY_INDICES || options->lax))
        return gather;
    for (int i = 0; i < axes; i++) {
        if (!is_inside(gather, i))
            return gather;
        indices[i] = gather->inputs[1 + i];
    }
    if (narrows)
        return build_take(g, gather->inputs[0], build_cast(g, first, DT_I32));
    g->unchecked = true;
    return build_gather(g, gather->inputs[0], indices, axes, false);
}
