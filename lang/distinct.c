/* Proves that the updates of a scatter never meet, so that they may be applied in parallel.
 *
 * An index of the form "coordinate + anything that depends only on coordinates already recovered"
 * recovers that coordinate. If every coordinate can be recovered, the tuples differ. This covers
 * `cache[arange(B)[:, none], position[:, none] + arange(T)]`. */
#include "lang/interp.h"

enum { LOOK_BACK = 8 }; /* operators; an index that is built from more is not understood */

/* Sets of axes. */
typedef struct {
    unsigned counts; /* one axis, if the index is its coordinate plus a rest */
    unsigned varies; /* along which the rest may vary */
} Dependence;

static Dependence unknown(const Node *n)
{
    Dependence d = {0};

    for (int axis = 0; axis < n->shape.rank; axis++)
        d.varies |= n->shape.dims[axis] > 1 ? 1u << axis : 0;
    return d;
}

/* Follows a reshape that only adds and drops axes of size 1. */
static Dependence through_reshape(const Node *n, Dependence before)
{
    const Shape from = n->inputs[0]->shape;
    Dependence after = {0};

    for (int axis = 0, old = 0; axis < n->shape.rank; axis++) {
        if (n->shape.dims[axis] == 1)
            continue;
        while (old < from.rank && from.dims[old] == 1)
            old++;
        if (old == from.rank || from.dims[old] != n->shape.dims[axis])
            return unknown(n);
        after.counts |= (before.counts >> old & 1) << axis;
        after.varies |= (before.varies >> old & 1) << axis;
        old++;
    }
    return after;
}

static Dependence dependence(const Node *n, int depth)
{
    if (n->op == OP_FILL || node_count(n) <= 1)
        return (Dependence){0};
    if (depth == LOOK_BACK || dtype_bytes(n->dtype) < 4 || !dtype_is_integer(n->dtype))
        return unknown(n); /* narrow coordinates may wrap */
    if (n->op == OP_IOTA)
        return (Dependence){.counts = unknown(n).varies & 1u << n->attrs.axis};
    if (n->op == OP_BROADCAST || node_is_map(n, FN_CAST))
        return dependence(n->inputs[0], depth + 1);
    if (n->op == OP_RESHAPE)
        return through_reshape(n, dependence(n->inputs[0], depth + 1));
    if (!node_is_map(n, FN_ADD))
        return unknown(n);

    const Dependence a = dependence(n->inputs[0], depth + 1);
    const Dependence b = dependence(n->inputs[1], depth + 1);
    return (Dependence){a.counts ? a.counts : b.counts,
                        a.varies | b.varies | (a.counts ? b.counts : 0)};
}

bool indices_are_distinct(Node *const *indices, int count)
{
    unsigned hidden = unknown(indices[0]).varies;

    for (int round = 0; round < count; round++) {
        for (int i = 0; i < count; i++) {
            const Dependence d = dependence(indices[i], 0);

            if (!(d.varies & hidden))
                hidden &= ~d.counts;
        }
    }
    return !hidden;
}
