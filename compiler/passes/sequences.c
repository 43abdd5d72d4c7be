/* A GPU gives a row of a scan or a sort to one cluster at most. Where rows are few and long, this
 * makes them many: the pieces of each are scanned or sorted, and then brought together. */
#include "base/checked.h"
#include "passes/common.h"

#include <math.h>

enum {
    FEW_SCANS = 128,
    LONG_SCAN = 1 << 16,
    SCAN_PIECE = 8192,
    CLUSTERS = 16, /* that fill a machine */
    LONG_SORT = 1 << 19,
    SORT_BLOCK = 256,
    SHORT_LIST = 512, /* the `top_k` family keeps so many */
    SMALL_SHARE = 64,
};

/* To keep so many, `top_k` reads most of each row twice. That is slow unless the rows that run
 * together fit in L2. */
enum { REREADING_LIST = 32, RUNNING_ROWS = 256, CACHED_BYTES = 40 << 20 };

static Node *fill_up(Graph *g, Node *x, int64_t length, Scalar value)
{
    return build_pad(g, x, -1, 0, length - shape_last(x->shape), value);
}

static Node *index_number(Graph *g, int64_t value)
{
    return build_integer(g, DT_I32, value);
}

/* ---- Scans. ---- */

/* One that divides the row if there is any, since padding has to be cut off again by a copy. */
static int64_t scan_piece(int64_t length)
{
    for (int64_t piece = SCAN_PIECE; piece >= SCAN_PIECE / 8; piece -= 8)
        if (length % piece == 0)
            return piece;
    return SCAN_PIECE;
}

/* The total of all before a piece goes into its first element. */
static Node *scan_in_pieces(Graph *g, Fn combine, Node *x)
{
    const int64_t rows = x->shape.dims[0], length = x->shape.dims[1];
    const int64_t piece = scan_piece(length), pieces = ceil_div(length, piece);
    const Scalar identity = fn_identity(combine, x->dtype);

    x = build_reshape(g, fill_up(g, x, pieces * piece, identity), SHAPE(rows, pieces, piece));

    Node *totals = build_reduce(g, combine, build_cast(g, x, expr_type(x->dtype)), 2);
    Node *before = build_slice(g, build_scan(g, combine, totals, 1), 1, 0, pieces - 1, 1);
    Node *carried = build_pad(g, before, 1, 1, 0, fn_identity(combine, before->dtype));
    Node *place = build_iota(g, DT_I32, x->shape, 2);
    Node *leads = build_binary(g, FN_LT, place, index_number(g, 1));

    x = build_cast(g, x, carried->dtype);
    x = build_scan(g, combine, build_select(g, leads, build_binary(g, combine, carried, x), x), 2);
    return build_slice(g, build_reshape(g, x, SHAPE(rows, pieces * piece)), 1, 0, length, 1);
}

/* ---- Sorts. Whatever is sorted again is first put in the order of the row, which keeps the
 * whole stable; padding comes after all of it. ---- */

static Scalar last_in_order(DType t, bool descending)
{
    if (dtype_is_float(t))
        return (Scalar){.f = descending ? -INFINITY : NAN};
    return fn_identity(descending ? FN_MAX : FN_MIN, t);
}

/* x[row, index[row, ...]] */
static Node *pick(Graph *g, Node *x, Node *index)
{
    return build_gather(g, x, (Node *[]){build_iota(g, DT_I32, index->shape, 0), index}, 2, false);
}

/* Turns positions among the `chosen` blocks of each row into positions in the row. */
static Node *within_blocks(Graph *g, Node *chosen, Node *positions, int64_t block)
{
    Node *size = index_number(g, block), *within = build_binary(g, FN_REM, positions, size);

    chosen = pick(g, chosen, build_binary(g, FN_DIV, positions, size));
    return build_binary(g, FN_ADD, build_binary(g, FN_MUL, chosen, size), within);
}

/* Positions in `x`, [rows, pieces * keep]: those of the first `keep` of each piece, in order. */
static Node *sort_pieces(Graph *g, Node *x, int64_t pieces, int64_t keep, bool descending)
{
    const int64_t rows = x->shape.dims[0], piece = x->shape.dims[1] / pieces;
    Node *order =
        build_sort(g, build_reshape(g, x, SHAPE(rows, pieces, piece)), 2, keep, descending);
    Node *which = build_iota(g, DT_I32, order->shape, 1);
    Node *first = build_binary(g, FN_MUL, which, index_number(g, piece));

    return build_reshape(g, build_binary(g, FN_ADD, order, first), SHAPE(rows, pieces * keep));
}

/* Sorted pieces lie end to end in blocks, which `ranked` orders by their last elements. Share s of
 * the result is `each` blocks long. Blocks ranked more than `pieces` before its start lie wholly
 * before it. Of those ranked after its end, only each piece's first can reach into it.
 *
 * Gives [rows, shares, blocks]: the blocks that remain, in the order of the row. A piece that has
 * none left names the block after the last. */
static Node *blocks_of_shares(Graph *g, Node *ranked, int64_t pieces, int64_t each)
{
    const int64_t rows = ranked->shape.dims[0], blocks = ranked->shape.dims[1];
    const Shape all = SHAPE(rows, pieces, pieces, blocks); /* by share, then piece */
    Node *none = index_number(g, blocks), *size = index_number(g, each);

    Node *own = build_reshape(g, ranked, SHAPE(rows, pieces, each));
    Node *ends =
        build_slice(g, build_slice(g, own, 2, each - pieces, pieces, 1), 1, 0, pieces - 1, 1);
    Node *before = build_pad(g, ends, 1, 1, 0, (Scalar){.i = blocks});

    Node *block = build_broadcast(g, build_reshape(g, ranked, SHAPE(rows, 1, 1, blocks)), all);
    Node *share = build_binary(g, FN_DIV, build_iota(g, DT_I32, all, 3), size);
    Node *later = build_binary(g, FN_LT, build_iota(g, DT_I32, all, 1), share);
    Node *piece = build_binary(g, FN_DIV, block, size);
    Node *mine = build_binary(g, FN_EQ, piece, build_iota(g, DT_I32, all, 2));
    Node *next = build_select(g, build_binary(g, FN_AND, later, mine), block, none);
    next = build_reshape(g, build_reduce(g, FN_MIN, next, 3), before->shape);

    Node *chosen = build_concat(g, (Node *[]){before, own, next}, 3, 2);
    chosen = build_reshape(g, chosen, SHAPE(rows * pieces, each + 2 * pieces));
    chosen = pick(g, chosen, build_sort(g, chosen, 1, each + 2 * pieces, false));
    return build_reshape(g, chosen, SHAPE(rows, pieces, each + 2 * pieces));
}

/* Merges sorted pieces by cutting the result into as many shares, and sorting for each the few more
 * elements than its own that may belong to it. Gives positions in `keys`. */
static Node *merge_pieces(Graph *g, Node *keys, int64_t pieces, bool descending)
{
    const int64_t rows = keys->shape.dims[0], length = keys->shape.dims[1];
    const int64_t blocks = length / SORT_BLOCK, piece = length / pieces;
    const int64_t margin = pieces * SORT_BLOCK;
    Node *lasts = build_slice(g, keys, 1, SORT_BLOCK - 1, blocks, SORT_BLOCK);
    Node *chosen =
        blocks_of_shares(g, build_sort(g, lasts, 1, blocks, descending), pieces, blocks / pieces);

    keys = fill_up(g, keys, length + SORT_BLOCK, last_in_order(keys->dtype, descending));
    keys = pick(g, build_reshape(g, keys, SHAPE(rows, blocks + 1, SORT_BLOCK)), chosen);
    keys = build_reshape(g, keys, SHAPE(rows, pieces, piece + 2 * margin));

    /* Every share but the first has a margin before it. */
    Node *order = build_sort(g, keys, 2, piece + margin, descending);
    Node *parts[] = {build_slice(g, build_slice(g, order, 1, 0, 1, 1), 2, 0, piece, 1), NULL};
    parts[1] = build_slice(g, build_slice(g, order, 1, 1, pieces - 1, 1), 2, margin, piece, 1);
    order = build_reshape(g, build_concat(g, parts, 2, 1), SHAPE(rows * pieces, piece));

    chosen = build_reshape(g, chosen, SHAPE(rows * pieces, shape_last(chosen->shape)));
    return build_reshape(g, within_blocks(g, chosen, order, SORT_BLOCK), SHAPE(rows, length));
}

static Node *sort_in_pieces(Graph *g, Node *x, int64_t keep, bool descending)
{
    const int64_t pieces = CLUSTERS / x->shape.dims[0];
    const int64_t piece = round_up(ceil_div(x->shape.dims[1], pieces), SORT_BLOCK);
    const bool few = keep <= piece / 4;

    x = fill_up(g, x, pieces * piece, last_in_order(x->dtype, descending));

    Node *positions = sort_pieces(g, x, pieces, few ? keep : piece, descending);
    Node *keys = pick(g, x, positions);
    Node *order = few ? build_sort(g, keys, 1, keep, descending)
                      : build_slice(g, merge_pieces(g, keys, pieces, descending), 1, 0, keep, 1);
    return pick(g, positions, order);
}

/* The first `keep` elements lie in the `keep` blocks whose own first ones come first. */
static Node *best_of_blocks(Graph *g, Node *x, int64_t keep, bool descending)
{
    const int64_t rows = x->shape.dims[0], length = x->shape.dims[1];
    int64_t block = 8;

    while (2 * block * block * keep <= length)
        block *= 2;
    x = fill_up(g, x, round_up(length, block), last_in_order(x->dtype, descending));
    x = build_reshape(g, x, SHAPE(rows, ceil_div(length, block), block));

    Node *firsts = build_reduce(g, descending ? FN_MAX : FN_MIN, x, 2);
    Node *chosen =
        build_sort(g, build_reshape(g, firsts, SHAPE(rows, x->shape.dims[1])), 1, keep, descending);
    chosen = pick(g, chosen, build_sort(g, chosen, 1, keep, false));
    x = build_reshape(g, pick(g, x, chosen), SHAPE(rows, keep * block));
    return within_blocks(g, chosen, build_sort(g, x, 1, keep, descending), block);
}

static Node *split_sort(Graph *g, Node *x, int64_t keep, bool descending)
{
    const int64_t rows = x->shape.dims[0], length = x->shape.dims[1];
    const bool starves = rows <= CLUSTERS / 4 && length >= LONG_SORT;
    const bool uncached = keep >= REREADING_LIST &&
                          min64(rows, RUNNING_ROWS) * length * dtype_bytes(x->dtype) > CACHED_BYTES;

    if (length > INT32_MAX / 2)
        return NULL;
    /* A NaN would be a block's least element, though it sorts last. */
    if ((starves || uncached || keep > SHORT_LIST) && keep <= length / SMALL_SHARE &&
        (descending || !dtype_is_float(x->dtype)))
        return best_of_blocks(g, x, keep, descending);
    return starves ? sort_in_pieces(g, x, keep, descending) : NULL;
}

static Node *split(Graph *g, void *context, const Node *old, Node *n)
{
    (void)context, (void)old;
    if ((n->op != OP_SCAN && n->op != OP_SORT) || n->entry == STATIC)
        return n;

    Node *x = n->inputs[0];
    const int64_t length = shape_last(x->shape), rows = node_count(x) / length;

    if (n->op == OP_SCAN && rows < FEW_SCANS && length >= LONG_SCAN) {
        x = scan_in_pieces(g, n->attrs.fold.combine, build_reshape(g, x, SHAPE(rows, length)));
        return build_reshape(g, build_cast(g, x, n->dtype), n->shape);
    }
    if (n->op != OP_SORT)
        return n;
    if (node_is_map(x, FN_CAST) && is_transparent(x))
        x = x->inputs[0]; /* narrower keys take fewer passes */
    x = build_reshape(g, x, SHAPE(rows, length));
    x = split_sort(g, x, shape_last(n->shape), n->attrs.descending);
    return x ? build_reshape(g, x, n->shape) : n;
}

void split_sequences(Graph *g, const PassOptions *options)
{
    if (options->target.kind == TARGET_CUDA)
        graph_rewrite(g, split, NULL);
}
