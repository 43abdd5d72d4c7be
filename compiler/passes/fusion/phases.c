/* Lowers a loop to phases. A value joins the last phase if it has as many elements, and reads that
 * phase's values only at its own. */
#include "passes/fusion/loop.h"

#include "target/recurrence.h"

enum {
    MAX_MEMBERS = 12,
    WARP_FOLD = 32, /* steps, from which a warp shares a fold */
};

/* Where a stored value lies. A product's rows are `pitch` apart. */
typedef struct {
    int local;
    int64_t pitch;
} Home;

typedef struct {
    const Looping *looping;
    Fusion *fusion;
    ExprPool *exprs;
    Recurrence *recurrence;
    const Expr *slice, *member, *trip;
    Table homes;  /* by id */
    bool crosses; /* some slice touches another's locals */

    /* The open phase. */
    PhaseList *part;
    int64_t count; /* of its values' elements, in all slices; 0 if nothing may join it */
    const Expr *element;
    NodeList members;
    bool waits; /* what is being lowered needs that phase finished */
} Phasing;

static bool on_gpu(const Phasing *s)
{
    return s->fusion->options->target.kind == TARGET_CUDA;
}

static int64_t per_slice(Phasing *s, int64_t count)
{
    s->crosses |= count > 1 && count % s->recurrence->slices;
    return ceil_div(count, s->recurrence->slices);
}

static int add_local(Phasing *s, DType dtype, int64_t count, Turn turn)
{
    list_push(s->fusion->arena, &s->recurrence->locals, (Local){dtype, count, turn});
    return FIRST_LOCAL + s->recurrence->locals.count - 1;
}

static void set_home(Phasing *s, const Node *n, Home home)
{
    Arena *a = s->fusion->scratch;

    *table_slot_id(a, &s->homes, n->id) = arena_copy(a, &home, sizeof home);
}

/* The place in its local of element `index` of `n`. */
static const Expr *local_index(Phasing *s, const Node *n, int64_t pitch, const Expr *index)
{
    ExprPool *p = s->exprs;
    int64_t count = per_slice(s, node_count(n));

    if (node_count(n) > 1)
        index = index_join(p, s->slice, -count, index);
    if (index->low < 0 || index->high >= count) {
        s->crosses = true;
        return index_const(p, 0);
    }
    if (pitch) {
        const int64_t length = shape_last(n->shape);

        index = index_join(p, index_div(p, index, length), pitch, index_mod(p, index, length));
        count = count / length * pitch;
    }
    return index_join(p, s->member, count, index);
}

static const Expr *operand_at(Phasing *s, int operand, const Expr *index)
{
    const Looping *o = s->looping;
    Node *x = o->head->inputs[operand];

    return o->outer ? lower(o->outer, x, index) : expr_load(s->exprs, operand, x->dtype, index);
}

static const Expr *trip_leaf(Lowering *l, Node *n, const Expr *index)
{
    Phasing *s = l->context;
    const Home *home = table_get_id(&s->homes, n->id);

    if (!home && n->attrs.variable.index == LOOP_TRIPS)
        return expr_index(s->exprs, s->trip, DT_I64);
    if (!home)
        return operand_at(s, n->attrs.variable.index, index);
    if (node_listed(s->members, n)) {
        if (index == s->element)
            return lower_definition(l, n, index);
        s->waits = true;
    }
    return expr_load(s->exprs, home->local, n->dtype, local_index(s, n, home->pitch, index));
}

static const Expr *element_of(Phasing *s, Node *n, const Expr *index, bool defines)
{
    Lowering l = {.fusion = s->fusion, .leaf = trip_leaf, .context = s, .in_loop = true};

    return (defines ? lower_definition : lower)(&l, n, index);
}

static LoopPhase *last_phase(const Phasing *s)
{
    return &s->part->items[s->part->count - 1];
}

/* Opens a phase over the elements of `shape`. A CPU's lanes lie along its last axes. */
static void open_phase(Phasing *s, Shape shape)
{
    const int64_t count = shape_count(shape), own = per_slice(s, count);
    const int most = on_gpu(s) ? 1 : target_lanes(&s->fusion->options->target);
    int64_t width = 1;

    while (shape.rank && width < most)
        width *= shape.dims[--shape.rank];

    const int lanes = lanes_for(width, most);
    list_push(s->fusion->arena, s->part,
              (LoopPhase){.body = {.rows = 1, .chunks = own / lanes, .lanes = lanes}});
    s->count = count;
    s->members.count = 0;
    s->element =
        index_join(s->exprs, s->slice, count > 1 ? own : 0, chunked_index(s->exprs, own, lanes));
}

static void close_phase(Phasing *s)
{
    s->count = s->members.count = 0;
}

static void add_store(Phasing *s, int arg, const Expr *index, const Expr *value, const Expr *guard)
{
    const Store store = {arg, 0, index, value, guard, arg < FIRST_LOCAL && on_gpu(s)};

    list_push(s->fusion->arena, &last_phase(s)->body.stores, store);
}

/* The value of `n` at the open phase's element, after opening another if need be. */
static const Expr *join(Phasing *s, Node *n, bool defines)
{
    if (s->count == node_count(n) && last_phase(s)->body.stores.count < MAX_MEMBERS) {
        s->waits = false;

        const Expr *x = element_of(s, n, s->element, defines);
        if (!s->waits)
            return x;
    }
    open_phase(s, n->shape);
    return element_of(s, n, s->element, defines);
}

static void store_local(Phasing *s, int local, const Node *n, const Expr *value)
{
    add_store(s, local, local_index(s, n, 0, s->element), value, NULL);
}

static int new_home(Phasing *s, const Node *n)
{
    const int local = add_local(s, n->dtype, per_slice(s, node_count(n)), TURN_ANY);

    set_home(s, n, (Home){local, 0});
    return local;
}

static void add_value(Phasing *s, Node *n)
{
    const bool folds = n->op == OP_REDUCE || n->op == OP_WINDOW || ops[n->op].multiplies;

    if (folds)
        close_phase(s);

    const Expr *x = join(s, n, true);
    if (folds && on_gpu(s) && x->kind == EX_FOLD && x->operands[1]->high + 1 >= WARP_FOLD) {
        last_phase(s)->counter = x->operands[1];
        list_push(s->fusion->arena, &last_phase(s)->body.stages, (Stage){x->fn, x->operands[0]});
        x = expr_stage(s->exprs, x->dtype, 0);
    }
    store_local(s, new_home(s, n), n, x);
    list_push(s->fusion->scratch, &s->members, n);
    if (folds)
        close_phase(s);
}

static void add_scatter(Phasing *s, Node *n)
{
    Lowering l = {.fusion = s->fusion, .leaf = trip_leaf, .context = s, .in_loop = true};
    const Expr *old = join(s, n->inputs[SCATTER_X], false);
    const int local = new_home(s, n);

    store_local(s, local, n, old);
    open_phase(s, domain_of(n));

    Update u = lower_update(&l, n, s->element);
    u.index = local_index(s, n, 0, u.index);
    if (!n->attrs.scatter.replaces)
        u.value = expr_binary(s->exprs, n->attrs.scatter.combine,
                              expr_load(s->exprs, local, n->dtype, u.index), u.value);
    add_store(s, local, u.index, u.value, u.applies);
    close_phase(s);
}

/* ---- Products. ---- */

/* As TripProduct has them. */
static Node *arranged_weights(Graph *g, Node *stack, const TripProduct *t, DType dtype, int panel)
{
    const int64_t matrices = stack->shape.dims[0];

    stack = build_pad(g, stack, 1, 0, t->n - stack->shape.dims[1], (Scalar){0});
    stack = build_pad(g, stack, 2, 0, t->k - stack->shape.dims[2], (Scalar){0});
    if (panel)
        return build_move_axis(
            g, build_reshape(g, stack, SHAPE(matrices * t->n / panel, panel, t->k)), 1, 2);

    const int64_t word = 4 / dtype_bytes(dtype), tiles = matrices * t->n / TRIP_TILE;
    stack = build_reshape(g, stack, SHAPE(tiles, 2, 8, t->k / (16 * word), 4, 2, 2, word));
    return build_transpose(g, stack, (int[]){0, 3, 5, 2, 4, 6, 1, 7});
}

/* Its sizes. A slice takes some rows of one matrix, or all those of several. */
static TripProduct product_problem_of(Phasing *s, const Node *n, const Node *stack)
{
    const int panel = target_panel(&s->fusion->options->target);
    const int64_t slices = s->recurrence->slices, matrices = stack->shape.dims[0];
    const int64_t rows = shape_span(n->shape, 0, 2), k = shape_last(stack->shape);
    const int64_t step = TRIP_STEP_BYTES / dtype_bytes(s->looping->dtype);
    TripProduct t = {.matrices = ceil_div(matrices, slices),
                     .span = ceil_div(slices, matrices),
                     .n = round_up(shape_last(n->shape), panel ? TRIP_PANELS * panel : TRIP_TILE),
                     .k = panel ? k : round_up(k, step)};

    s->crosses |= rows % slices || (slices % matrices && matrices % slices);
    t.m = max64(rows / slices / t.matrices, 1);
    t.pitch = panel || t.k / step % 2 ? t.k : t.k + step; /* neighbouring rows in other banks */
    return t;
}

/* A phase that lays out the rows of `a`, with zeros after each. */
static int add_factor(Phasing *s, Node *a, const TripProduct *t)
{
    ExprPool *p = s->exprs;
    const int64_t rows = t->matrices * t->m, k = shape_last(a->shape);
    const DType dtype = on_gpu(s) ? s->looping->dtype : DT_F32;
    const int local = add_local(s, dtype, rows * t->pitch, on_gpu(s) ? TURN_NOW : TURN_ANY);

    open_phase(s, SHAPE(s->recurrence->slices * rows, t->k));

    const Expr *row = index_div(p, s->element, t->k), *column = index_mod(p, s->element, t->k);
    const Expr *x = element_of(s, a, index_join(p, row, k, index_confine(p, column, k)), false);
    const Expr *place = index_join(p, s->member, rows, index_join(p, s->slice, -rows, row));

    x = expr_select(p, expr_within(p, column, k), x, expr_const(p, DT_F32, (Scalar){0}));
    add_store(s, local, index_join(p, place, t->pitch, column), x, NULL);
    if (dtype == DT_F16) {
        list_push(s->fusion->arena, &last_phase(s)->body.watches,
                  (Watch){WATCH_ROUNDING, x, false});
        s->looping->kernel->watches = true;
    }
    close_phase(s);
    return local;
}

static void add_product(Phasing *s, Node *n, Node *stack)
{
    const Looping *o = s->looping;
    const int panel = target_panel(&s->fusion->options->target);
    TripProduct t = product_problem_of(s, n, stack);

    if (s->crosses)
        return;
    t.a = add_factor(s, n->inputs[0], &t);
    t.result = add_local(s, DT_F32, t.matrices * t.m * t.n, on_gpu(s) ? TURN_NOW : TURN_ANY);
    t.weights = n->inputs[1]->attrs.variable.index;
    if (o->outer)
        t.weights =
            sketch_weight(o->outer->context,
                          arranged_weights(s->fusion->graph, stack, &t, o->dtype, panel), o->dtype);
    set_home(s, n, (Home){t.result, t.n});
    s->recurrence->span = gcd64(s->recurrence->span, t.span);
    s->recurrence->dtype = o->dtype;
    list_push(s->fusion->arena, s->part, (LoopPhase){.product = t});
}

/* ---- The parts. ---- */

static void begin_part(Phasing *s, LoopPart part)
{
    s->part = &s->recurrence->parts[part];
    close_phase(s);
}

static Node *carried_variable(const Phasing *s, int carried)
{
    return s->looping->loop->variables.items[LOOP_CARRIED + carried];
}

static void start_carried(Phasing *s)
{
    begin_part(s, PART_START);
    for (int i = 0; i < s->looping->loop->carried_count; i++) {
        const Node *v = carried_variable(s, i);

        if (!node_count(v))
            continue;

        const int local = add_local(s, v->dtype, per_slice(s, node_count(v)), TURN_NOW);
        add_local(s, v->dtype, per_slice(s, node_count(v)), TURN_NEXT);
        set_home(s, v, (Home){local, 0});
        if (s->count != node_count(v))
            open_phase(s, v->shape);
        store_local(s, local, v, operand_at(s, LOOP_CARRIED + i, s->element));
    }
}

static void compute_trip(Phasing *s)
{
    const Loop *loop = s->looping->loop;

    begin_part(s, PART_TRIP);
    for (int i = 0; i < loop->body.count && !s->crosses; i++) {
        Node *n = loop->body.items[i], *stack = trip_weights(s->looping, n);

        if (n->entry == STATIC || !n->input_count || !facts_of(s->fusion, n)->stored)
            continue;
        if (stack)
            add_product(s, n, stack);
        else if (n->op == OP_SCATTER)
            add_scatter(s, n);
        else
            add_value(s, n);
    }
    for (int i = 0; i < loop->carried_count && !s->crosses; i++) {
        const Node *v = carried_variable(s, i);
        const Home *home = table_get_id(&s->homes, v->id);

        if (home)
            store_local(s, home->local + 1, v, join(s, loop->results.items[i], false));
    }
}

/* Stores what the open part gives of wanted result `i`. */
static void store_result(Phasing *s, LoopPart part, int i)
{
    const Looping *o = s->looping;
    ExprPool *p = s->exprs;
    Node *n = o->results.items[i], *row = o->loop->results.items[n->attrs.loop.result];
    const bool carried = n->attrs.loop.result < o->loop->carried_count;

    if (carried != (part == PART_END))
        return;
    if (part == PART_SKIP)
        open_phase(s, row->shape);

    const Expr *value =
        part == PART_SKIP
            ? expr_const(p, n->dtype, (Scalar){0})
            : join(s, carried ? carried_variable(s, n->attrs.loop.result) : row, false);
    const bool repeats = node_count(row) == 1 && s->recurrence->slices > 1;

    add_store(s, o->outer ? sketch_write(o->outer->context, n) : o->head->input_count + i,
              carried ? s->element : index_join(p, s->trip, node_count(row), s->element), value,
              repeats ? expr_within(p, s->slice, 1) : NULL);
}

/* The trips that it makes at most. */
static const Expr *trip_count(Phasing *s)
{
    ExprPool *p = s->exprs;
    const Expr *x = operand_at(s, LOOP_TRIPS, index_const(p, 0));

    return index_check(p, x, s->recurrence->bound + 1, 0);
}

bool make_phases(const Looping *o, int64_t slices)
{
    ExprPool *p = &o->fusion->exprs;
    Recurrence *r = &o->kernel->recurrence;
    Phasing s = {.looping = o,
                 .fusion = o->fusion,
                 .exprs = p,
                 .recurrence = r,
                 .slice = index_var(p, VAR_BATCH, slices),
                 .member = index_var(p, VAR_ROW, slices),
                 .trip = index_var(p, VAR_HEAD, o->loop->bound)};

    o->kernel->kind = KERNEL_LOOP;
    *r = (Recurrence){.bound = o->loop->bound, .slices = slices, .span = slices};
    r->trips = trip_count(&s);
    start_carried(&s);
    if (o->loop->conditional)
        r->going = expr_load(p, FIRST_LOCAL, DT_BOOL, index_const(p, 0));
    compute_trip(&s);
    for (LoopPart part = PART_TRIP; part <= PART_END && !s.crosses; part++) {
        if (part != PART_TRIP)
            begin_part(&s, part);
        if (part == PART_SKIP && !r->going && r->trips->low == r->bound)
            continue;
        for (int i = 0; i < o->results.count; i++)
            store_result(&s, part, i);
    }
    return !s.crosses;
}
