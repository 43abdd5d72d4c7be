/* Makes every scatter unique, so that its updates can be applied in parallel with one result.
 *
 * The updates are sorted by the place they go to. Those that meet are then neighbours: a segmented
 * scan combines them, and only the last of each run is applied. */
#include "passes/common.h"

/* Row i becomes row i - distance; the rows that this uncovers are `filler`. */
static Node *shifted(Graph *g, Node *x, int64_t distance, Scalar filler)
{
    const int64_t kept = x->shape.dims[0] - max64(distance, -distance);

    return build_pad(g, build_slice(g, x, 0, max64(-distance, 0), kept, 1), 0, max64(distance, 0),
                     max64(-distance, 0), filler);
}

/* The place of each update, or a negative number of its own if it is masked or out of range. */
static Node *sort_keys(Graph *g, const Node *n, Node *const *indices, int axes, Node *mask)
{
    Node *key = build_integer(g, DT_I64, 0), *valid = mask;

    for (int i = 0; i < axes; i++) {
        Node *index = build_cast(g, indices[i], DT_I64),
             *size = build_integer(g, DT_I64, n->shape.dims[i]);

        key = build_binary(g, FN_ADD, build_binary(g, FN_MUL, key, size), index);
        valid = build_binary(g, FN_AND, valid,
                             build_binary(g, FN_LE, build_integer(g, DT_I64, 0), index));
        valid = build_binary(g, FN_AND, valid, build_binary(g, FN_LT, index, size));
    }

    Node *place = build_iota(g, DT_I64, key->shape, 0);
    return build_select(g, valid, key,
                        build_binary(g, FN_SUB, build_integer(g, DT_I64, -1), place));
}

static Node *combine_runs(Graph *g, Fn combine, Node *updates, Node *keys)
{
    const int64_t count = keys->shape.dims[0];

    for (int64_t distance = 1; distance < count; distance *= 2) {
        Node *same = build_binary(g, FN_EQ, keys, shifted(g, keys, distance, dtype_lowest(DT_I64)));
        Node *both = build_binary(g, combine, shifted(g, updates, distance, (Scalar){0}), updates);

        updates = build_select(g, build_reshape(g, same, SHAPE(count, 1)), both, updates);
    }
    return updates;
}

static Node *make_unique(Graph *g, void *context, const Node *old, Node *n)
{
    (void)context, (void)old;
    if (n->op != OP_SCATTER || n->entry == STATIC || n->attrs.scatter.unique ||
        node_count(n->inputs[SCATTER_INDICES]) == 1)
        return n;

    const int axes = n->input_count - SCATTER_INDICES;
    const int64_t count = node_count(n->inputs[SCATTER_INDICES]);
    const ScatterMode mode = {n->attrs.scatter.replaces, true, n->attrs.scatter.combine};
    Node *mask = n->inputs[SCATTER_MASK], *indices[MAX_RANK] = {0};
    Shape sorted = SHAPE(count);

    mask = mask ? build_reshape(g, mask, sorted) : build_fill(g, DT_BOOL, sorted, (Scalar){.i = 1});
    for (int i = 0; i < axes; i++)
        indices[i] = build_reshape(g, n->inputs[SCATTER_INDICES + i], sorted);

    Node *keys = sort_keys(g, n, indices, axes, mask),
         *order = build_sort(g, keys, 0, count, false);
    Node *updates = n->inputs[SCATTER_UPDATES];
    keys = build_take(g, keys, order);
    updates =
        build_take(g, build_reshape(g, updates, SHAPE(count, node_count(updates) / count)), order);
    if (!mode.replaces)
        updates = combine_runs(g, mode.combine, updates, keys);

    Node *ends_run = build_binary(g, FN_NE, keys, shifted(g, keys, -1, dtype_lowest(DT_I64)));
    mask = build_binary(g, FN_AND, build_take(g, mask, order), ends_run);
    for (int i = 0; i < axes; i++)
        indices[i] = build_take(g, indices[i], order);
    for (int i = axes; i < n->shape.rank; i++)
        shape_append(g->loc, &sorted, n->shape.dims[i]);
    return build_scatter(g, n->inputs[SCATTER_X], build_reshape(g, updates, sorted), mask, indices,
                         axes, mode);
}

void expand_scatters(Graph *g, const PassOptions *options)
{
    (void)options;
    graph_rewrite(g, make_unique, NULL);
}
