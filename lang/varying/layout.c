/* Where a padded tensor's live elements lie: hiding the dead ones, and moving the live ones. */
#include "lang/varying/padded.h"

#include <math.h>

DType index_type(int64_t room)
{
    return room < INT32_MAX / 2 ? DT_I32 : DT_I64;
}

static Shape parts_shape(const Part *parts, int count)
{
    Shape shape = {.rank = count};

    for (int i = 0; i < count; i++)
        shape.dims[i] = parts[i].room;
    return shape;
}

/* A bool for each place. */
static Node *axis_live(Interp *in, const Axis *a)
{
    Graph *g = in->graph;
    Part parts[MAX_RANK];
    const int count = axis_parts(a, parts);
    const DType t = index_type(a->room);
    Node *live = NULL;

    for (int i = 0; i < count; i++) {
        if (size_is(parts[i].size, parts[i].room))
            continue;

        Node *place = build_iota(g, t, parts_shape(parts, count), i);
        Node *inside = build_binary(g, FN_LT, place, size_node(in, parts[i].size, t));
        live = live ? build_binary(g, FN_AND, live, inside) : inside;
    }
    return build_reshape(g, live, SHAPE(a->room));
}

/* A vector that broadcasts along one of `rank` axes. */
static Node *along(Graph *g, Node *vector, int axis, int rank)
{
    Shape shape = {.rank = rank};

    for (int i = 0; i < rank; i++)
        shape.dims[i] = i == axis ? node_count(vector) : 1;
    return build_reshape(g, vector, shape);
}

Node *axes_live(Interp *in, const Axis *axes, int rank)
{
    Node *live = NULL;

    for (int i = 0; i < rank; i++) {
        if (!axis_varies(&axes[i]))
            continue;

        Node *own = along(in->graph, axis_live(in, &axes[i]), i, rank);
        live = live ? build_binary(in->graph, FN_AND, live, own) : own;
    }
    return live;
}

/* The first axis with room for more than one. */
static int outermost(const Padded *x)
{
    int axis = 0;

    while (axis + 1 < padded_rank(x) && x->axes[axis].room == 1)
        axis++;
    return axis;
}

Node *padded_needed(Interp *in, const Padded *x)
{
    Part parts[MAX_RANK];

    if (!padded_rank(x) || x->node->entry == STATIC || !x->node->input_count || x->state)
        return x->node;
    axis_parts(&x->axes[outermost(x)], parts);
    if (size_is(parts[0].size, parts[0].room))
        return x->node;

    const Size *count = MUL(parts[0].size, NUMBER(node_count(x->node) / parts[0].room));
    return build_live(in->graph, x->node, size_node(in, count, DT_I64));
}

void padded_mask(Interp *in, Padded *x, int axis, Scalar fill)
{
    Graph *g = in->graph;
    Axis *a = &x->axes[axis];

    if (!axis_varies(a) || (a->zeroed && !fill.i))
        return;

    Node *live = along(g, axis_live(in, a), axis, padded_rank(x));
    Node *kept = axis == outermost(x) ? padded_needed(in, x) : x->node;

    x->node = build_select(g, live, kept, build_fill(g, kept->dtype, (Shape){0}, fill));
    x->state = NULL;
    for (int i = 0; i < padded_rank(x); i++)
        x->axes[i].zeroed = !fill.i && (i == axis || x->axes[i].zeroed);
}

Node *axis_ranks(Interp *in, const Axis *a, DType t)
{
    Graph *g = in->graph;
    Part parts[MAX_RANK];
    const int count = axis_parts(a, parts);
    const Shape shape = parts_shape(parts, count);
    Node *ranks = build_iota(g, t, shape, 0);

    for (int i = 1; i < count; i++) {
        ranks = build_binary(g, FN_MUL, ranks, size_node(in, parts[i].size, t));
        ranks = build_binary(g, FN_ADD, ranks, build_iota(g, t, shape, i));
    }
    return build_reshape(g, ranks, SHAPE(a->room));
}

/* ranks / the part's size. A division takes dozens of instructions, so for many ranks the host
 * finds a reciprocal. It is exact for those of live places, which are below their count. */
static Node *whole_runs(Interp *in, Node *ranks, const Part *part)
{
    enum {
        MANY = 1 << 16,
        LEAST_SHIFT = 36, /* serves most rooms, whose kernels can then share their code */
        LAST_SHIFT = 52,  /* that the range of a size holds exactly */
    };
    Graph *g = in->graph;
    const int bits = ilogb((double)max64(node_count(ranks), 1)) + 1;
    const int shift = (int)max64(bits + ilogb((double)max64(part->room, 1)) + 1, LEAST_SHIFT);

    if (node_count(ranks) < MANY || part->size->from_data || part->size->kind == SIZE_CONST ||
        shift > LAST_SHIFT || bits + shift > 63)
        return build_binary(g, FN_DIV, ranks, size_node(in, part->size, ranks->dtype));

    const Size *reciprocal =
        ADD(DIV(NUMBER(INT64_C(1) << shift), MOST(part->size, NUMBER(1))), NUMBER(1));
    Node *scaled =
        build_binary(g, FN_MUL, build_cast(g, ranks, DT_U64), size_node(in, reciprocal, DT_U64));
    return build_cast(
        g, build_binary(g, FN_DIV, scaled, build_integer(g, DT_U64, INT64_C(1) << shift)),
        ranks->dtype);
}

/* The inverse of axis_ranks. Each whole run of the inner parts that comes before a place adds that
 * run's dead places. */
static Node *axis_places(Interp *in, const Axis *a, Node *ranks)
{
    Graph *g = in->graph;
    const DType t = ranks->dtype;
    Node *places = ranks;
    int64_t stride = 1;

    for (int i = a->part_count - 1; i > 0; i--) {
        const Part *part = &a->parts[i];
        const Size *dead = MUL(SUB(NUMBER(part->room), part->size), NUMBER(stride));

        ranks = whole_runs(in, ranks, part);
        places =
            build_binary(g, FN_ADD, places, build_binary(g, FN_MUL, ranks, size_node(in, dead, t)));
        stride *= part->room;
    }
    return places;
}

void padded_take(Interp *in, Padded *x, int axis, Node *places, const Axis *to)
{
    Graph *g = in->graph;
    Node *source = axis == outermost(x) ? padded_needed(in, x) : x->node;

    x->node =
        build_move_axis(g, build_take(g, build_move_axis(g, source, axis, 0), places), 0, axis);
    x->state = NULL;
    x->axes[axis] = *to;
    x->axes[axis].zeroed = false;
}

static bool lie_alike(Interp *in, const Axis *a, const Axis *b)
{
    bool alike = a->part_count == b->part_count && a->room == b->room;

    for (int i = 0; alike && i < a->part_count; i++)
        alike = a->parts[i].room == b->parts[i].room &&
                size_same(in->sizes, a->parts[i].size, b->parts[i].size);
    return alike;
}

void padded_arrange(Interp *in, Padded *x, int axis, const Axis *to)
{
    Graph *g = in->graph;
    const Axis from = x->axes[axis];

    if (!lie_alike(in, &from, to) && (from.part_count || to->part_count)) {
        Node *ranks = axis_ranks(in, to, index_type(max64(from.room, to->room)));

        padded_take(in, x, axis, axis_places(in, &from, ranks), to);
        return;
    }
    if (to->room < from.room)
        x->node = build_slice(g, x->node, axis, 0, to->room, 1);
    else
        x->node = build_pad(g, x->node, axis, 0, to->room - from.room, (Scalar){0});
    x->state = to->room == from.room ? x->state : NULL;
    x->axes[axis] = *to;
    x->axes[axis].zeroed = from.zeroed;
}

void padded_compact(Interp *in, Padded *x, int axis)
{
    if (x->axes[axis].part_count) {
        const Axis dense = axis_of(in, x->axes[axis].size);

        padded_arrange(in, x, axis, &dense);
    }
}

/* The dead places become the padding that follows. What precedes, if it varies, is the end of the
 * most that there can be. */
void padded_pad(Interp *in, Padded *x, int axis, const Size *before, const Size *after, Scalar fill)
{
    Graph *g = in->graph;
    const Axis front = axis_of(in, before), back = axis_of(in, after);
    const Axis whole = axis_of(in, ADD(x->axes[axis].size, ADD(front.size, back.size)));

    padded_compact(in, x, axis);
    if (back.room)
        padded_mask(in, x, axis, fill);
    x->node = build_pad(g, x->node, axis, front.room, back.room, fill);
    x->state = NULL;
    for (int i = 0; i < padded_rank(x); i++)
        x->axes[i].zeroed = false;
    x->axes[axis] = axis_fixed(in, x->node->shape.dims[axis]);
    if (axis_varies(&front)) {
        const DType t = index_type(x->axes[axis].room);
        Node *skipped = size_node(in, SUB(NUMBER(front.room), front.size), t);

        padded_take(in, x, axis, build_binary(g, FN_ADD, axis_ranks(in, &whole, t), skipped),
                    &whole);
    } else {
        padded_arrange(in, x, axis, &whole);
    }
}
