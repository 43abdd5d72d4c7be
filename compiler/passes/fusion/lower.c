/* Lowers a node's element to a scalar expression, through everything that is not stored. */
#include "passes/fusion/fusion.h"

#include "graph/evaluate/evaluate.h"

/* An index taken apart at one axis. */
typedef struct {
    const Expr *outer, *along, *inner;
    int64_t stride;
} Place;

static const Expr *coordinate(ExprPool *p, Shape shape, int axis, const Expr *index)
{
    return index_mod(p, index_div(p, index, shape_stride(shape, axis)), shape.dims[axis]);
}

static Place place_of(ExprPool *p, Shape shape, int axis, const Expr *index)
{
    const int64_t stride = shape_stride(shape, axis);

    return (Place){index_div(p, index, stride * shape.dims[axis]),
                   coordinate(p, shape, axis, index), index_mod(p, index, stride), stride};
}

/* The index of coordinate `along` in an operand whose axis has `size`. */
static const Expr *moved_to(ExprPool *p, Place at, const Expr *along, int64_t size)
{
    return index_join(p, index_join(p, at.outer, size, along), at.stride, at.inner);
}

const Expr *view_index(ExprPool *p, const Node *n, const Expr *index)
{
    const Shape from = n->inputs[0]->shape;
    const Expr *sum = index_const(p, 0);

    if (n->op == OP_SLICE) {
        const int axis = n->attrs.slice.axis;
        const Place at = place_of(p, n->shape, axis, index);

        return moved_to(p, at, index_affine(p, at.along, n->attrs.slice.step, n->attrs.slice.start),
                        from.dims[axis]);
    }
    if (n->op != OP_TRANSPOSE && n->op != OP_BROADCAST)
        return index;
    for (int i = n->shape.rank - 1; i >= 0; i--) {
        const int axis = n->op == OP_TRANSPOSE ? n->attrs.order[i] : i;

        if (from.dims[axis] > 1)
            sum = index_join(p, coordinate(p, n->shape, i, index), shape_stride(from, axis), sum);
    }
    return sum;
}

int fault_code(Fusion *f, const Node *n)
{
    const Fault fault = {node_fault_message(f->arena, n), n->loc};
    const char *key = arena_format(f->arena, "%s %s", loc_text(f->arena, n->loc), fault.message);
    void **code = table_slot_name(f->arena, &f->faults, key);

    if (!*code) {
        list_push(f->arena, &f->program->faults, fault);
        *code = arena_copy(f->arena, &f->program->faults.count, sizeof(int));
    }
    return *(int *)*code;
}

static bool is_false(const Expr *x)
{
    return x->kind == EX_CONST && !x->value.i;
}

/* `part`'s element if the place lies in the span that it fills from `start`, else `otherwise`. */
static const Expr *lower_part(Lowering *l, Place at, Node *part, int axis, int64_t start,
                              const Expr *otherwise)
{
    ExprPool *p = &l->fusion->exprs;
    const int64_t size = part->shape.dims[axis];
    const Expr *along = index_affine(p, at.along, 1, -start);
    const Expr *inside = size ? expr_within(p, along, size) : NULL;

    if (!inside || is_false(inside))
        return otherwise;

    const Expr *x = lower(l, part, moved_to(p, at, index_confine(p, along, size), size));
    return otherwise ? expr_select(p, inside, x, otherwise) : x;
}

static const Expr *lower_concat(Lowering *l, Node *n, const Expr *index)
{
    const int axis = n->attrs.axis;
    const Place at = place_of(&l->fusion->exprs, n->shape, axis, index);
    const Expr *x = NULL;
    int64_t start = 0;

    for (int i = 0; i < n->input_count; i++) {
        x = lower_part(l, at, n->inputs[i], axis, start, x);
        start += n->inputs[i]->shape.dims[axis];
    }
    return x;
}

/* A counter that no enclosing fold around `index` uses. */
static const Expr *new_counter(Lowering *l, const Node *n, const Expr *index, int64_t extent)
{
    Var var = VAR_LOOP;

    while (var < VAR_COUNT && index->vars >> var)
        var++;
    if (var == VAR_COUNT)
        fail_at(n->loc, "reductions are nested too deeply");
    return index_var(&l->fusion->exprs, var, extent);
}

static const Expr *lower_reduce(Lowering *l, Node *n, const Expr *index)
{
    Fusion *f = l->fusion;
    ExprPool *p = &f->exprs;
    Node *x = n->inputs[0];
    const Fn combine = n->attrs.fold.combine;
    const int64_t size = x->shape.dims[n->attrs.fold.axis];

    if (facts_of(f, n)->stage) {
        const Stage stage = {combine, lower(l, x, l->element)};

        list_push(f->arena, &l->body->stages, stage);
        return expr_stage(p, n->dtype, l->body->stages.count - 1);
    }

    const Expr *counter = new_counter(l, n, index, size);
    const Place at = place_of(p, n->shape, n->attrs.fold.axis, index);
    return expr_fold(p, combine, lower(l, x, moved_to(p, at, counter, size)), counter);
}

static Shape tap_shape(const Node *n)
{
    Shape taps = {.rank = n->shape.rank - 2};

    for (int i = 0; i < taps.rank; i++)
        taps.dims[i] = n->attrs.window.axes[i].taps;
    return taps;
}

/* Whether a tap in the padding may as well read the nearest pixel: that is then in its window too,
 * and a maximum does not mind meeting it twice. */
static bool repeats_edges(const Fusion *f, const Node *n)
{
    bool repeats = n->op == OP_WINDOW && f->options->target.kind == TARGET_CUDA &&
                   (n->attrs.window.combine == FN_MAX || n->attrs.window.combine == FN_MIN);

    for (int i = 0; repeats && i < n->shape.rank - 2; i++) {
        const WindowAxis *axis = &n->attrs.window.axes[i];
        const int64_t last = (n->shape.dims[1 + i] - 1) * axis->stride - axis->before;

        repeats = axis->dilation == 1 && axis->before < axis->taps &&
                  last < n->inputs[0]->shape.dims[1 + i];
    }
    return repeats && leaves_lax_form(f);
}

const Expr *lower_tap(Lowering *l, Node *n, const Expr *pixel, const Expr *tap, const Expr *channel)
{
    ExprPool *p = &l->fusion->exprs;
    Node *x = n->inputs[0];
    const Shape taps = tap_shape(n);
    const Expr *inside = expr_const(p, DT_BOOL, (Scalar){.i = 1});
    Shape pixels = n->shape;

    pixels.rank--;

    const Expr *index = coordinate(p, pixels, 0, pixel);
    for (int i = 0; i < taps.rank; i++) {
        const WindowAxis *axis = &n->attrs.window.axes[i];
        const int64_t size = x->shape.dims[1 + i];
        const Expr *reach =
            index_affine(p, coordinate(p, taps, i, tap), axis->dilation, -axis->before);
        const Expr *along = index_join(p, coordinate(p, pixels, 1 + i, pixel), axis->stride, reach);

        inside = expr_binary(p, FN_AND, inside, expr_within(p, along, size));
        index = index_join(p, index, size, index_confine(p, along, size));
    }

    const Fn combine = n->op == OP_WINDOW ? n->attrs.window.combine : FN_ADD;
    const Expr *element = lower(l, x, index_join(p, index, shape_last(x->shape), channel));
    if (repeats_edges(l->fusion, n))
        return element;
    return expr_select(p, inside, element, expr_const(p, x->dtype, fn_identity(combine, x->dtype)));
}

static const Expr *lower_window(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;
    const Place at = place_of(p, n->shape, n->shape.rank - 1, index);
    const Expr *tap = new_counter(l, n, index, shape_count(tap_shape(n)));

    return expr_fold(p, n->attrs.window.combine, lower_tap(l, n, at.outer, tap, at.along), tap);
}

/* Prepared weights have the outputs innermost, as the lanes are. */
const Expr *lower_filter(Lowering *l, const Node *n, const Expr *output, const Expr *step)
{
    ExprPool *p = &l->fusion->exprs;
    Node *w = n->inputs[1];

    if (w->entry != STATIC || l->in_loop)
        return lower(l, w, index_join(p, output, shape_stride(w->shape, 0), step));
    return l->leaf(l, build_move_axis(l->fusion->graph, w, 0, -1),
                   index_join(p, step, w->shape.dims[0], output));
}

/* A byte as a term of an i32 sum. The padding is chosen last, so that loads widen as they read. */
static const Expr *widened(ExprPool *p, const Expr *x)
{
    if (x->kind != EX_MAP || x->fn != FN_SELECT)
        return expr_cast(p, x, DT_I32);

    const Expr *inside = expr_cast(p, x->operands[1], DT_I32);
    return expr_select(p, x->operands[0], inside, expr_cast(p, x->operands[2], DT_I32));
}

/* A convolution in groups. */
static const Expr *lower_conv(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;
    const Node *w = n->inputs[1];
    const int64_t outputs = w->shape.dims[0], depth = shape_stride(w->shape, 0);
    const int64_t channels = shape_last(w->shape);
    const Place at = place_of(p, n->shape, n->shape.rank - 1, index);
    const Expr *step = new_counter(l, n, index, depth);
    const Expr *group = index_div(p, at.along, outputs / n->attrs.window.groups);
    const Expr *x = lower_tap(l, n, at.outer, index_div(p, step, channels),
                              index_join(p, group, channels, index_mod(p, step, channels)));
    const Expr *weight = lower_filter(l, n, at.along, step);

    if (node_multiplies_bytes(n)) {
        x = widened(p, x);
        weight = widened(p, weight);
    }
    return expr_fold(p, FN_ADD, expr_binary(p, FN_MUL, x, weight), step);
}

/* In a loop's body, where it has no kernel of its own. */
static const Expr *lower_contract(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;
    const int64_t columns = n->shape.dims[2], depth = shape_last(n->inputs[0]->shape);
    const Expr *step = new_counter(l, n, index, depth), *row = index_div(p, index, columns);
    const Expr *column =
        index_join(p, index_div(p, row, n->shape.dims[1]), columns, index_mod(p, index, columns));
    const Expr *a = lower(l, n->inputs[0], index_join(p, row, depth, step));
    const Expr *b = lower(l, n->inputs[1], index_join(p, column, depth, step));

    return expr_fold(p, FN_ADD, expr_binary(p, FN_MUL, a, b), step);
}

static const Expr *lower_gather(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;
    Node *x = n->inputs[0];
    const int axes = n->input_count - 1;
    const int fault = n->attrs.gather.checked ? fault_code(l->fusion, n) : 0;
    const int64_t length = shape_span(x->shape, axes, x->shape.rank);
    const Expr *source = index_mod(p, index, length);

    for (int i = 0; i < axes; i++) {
        const Expr *chosen = lower(l, n->inputs[1 + i], index_div(p, index, length));

        source = index_join(p, index_check(p, chosen, x->shape.dims[i], fault),
                            shape_stride(x->shape, i), source);
    }

    const bool table = l->table;
    l->table = x->entry == STATIC;
    const Expr *element = lower(l, x, source);
    l->table = table;
    return element;
}

Update lower_update(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;
    const int axes = n->input_count - SCATTER_INDICES;
    const int64_t length = shape_span(n->shape, axes, n->shape.rank);
    const Expr *which = index_div(p, index, length),
               *yes = expr_const(p, DT_BOOL, (Scalar){.i = 1});
    const Expr *wanted = n->inputs[SCATTER_MASK] ? lower(l, n->inputs[SCATTER_MASK], which) : yes;
    const Expr *inside = yes;
    Update u = {.index = index_mod(p, index, length),
                .value = lower(l, n->inputs[SCATTER_UPDATES], index)};

    for (int i = 0; i < axes; i++) {
        const Expr *chosen = expr_cast(p, lower(l, n->inputs[SCATTER_INDICES + i], which), DT_I64);
        const Expr *size = expr_const(p, DT_I64, (Scalar){.i = n->shape.dims[i]});
        const Expr *from_zero = expr_binary(p, FN_LE, expr_const(p, DT_I64, (Scalar){0}), chosen);

        inside =
            expr_binary(p, FN_AND, inside,
                        expr_binary(p, FN_AND, from_zero, expr_binary(p, FN_LT, chosen, size)));
        u.index = index_join(p, index_check(p, chosen, n->shape.dims[i], 0),
                             shape_stride(n->shape, i), u.index);
    }
    u.applies = expr_binary(p, FN_AND, wanted, inside);
    u.faults = expr_binary(p, FN_AND, wanted, expr_map(p, FN_NOT, &inside));
    return u;
}

static const Expr *lower_map(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;
    const Expr *operands[MAX_ARITY] = {0};

    for (int i = 0; i < n->input_count; i++)
        operands[i] = lower(l, n->inputs[i], index);
    if (n->attrs.fn == FN_CAST)
        return expr_cast(p, operands[0], n->dtype);
    if (n->attrs.fn == FN_BITCAST)
        return expr_bitcast(p, operands[0], n->inputs[0]->dtype, n->dtype);
    return expr_map(p, n->attrs.fn, operands);
}

static const Expr *lower_iota(ExprPool *p, const Node *n, const Expr *index)
{
    const Expr *along = coordinate(p, n->shape, n->attrs.axis, index);

    return expr_cast(p, expr_index(p, along, along->high < INT32_MAX ? DT_I32 : DT_I64), n->dtype);
}

static const Expr *compute(Lowering *l, Node *n, const Expr *index)
{
    ExprPool *p = &l->fusion->exprs;

    switch (n->op) {
    case OP_CONSTANT:
        return expr_const(p, n->dtype, scalar_load(n->dtype, n->attrs.data, 0));
    case OP_FILL:
        return expr_const(p, n->dtype, n->attrs.value);
    case OP_IOTA:
        return lower_iota(p, n, index);
    case OP_MAP:
        return lower_map(l, n, index);
    case OP_REDUCE:
        return lower_reduce(l, n, index);
    case OP_PAD:
        return lower_part(l, place_of(p, n->shape, n->attrs.pad.axis, index), n->inputs[0],
                          n->attrs.pad.axis, n->attrs.pad.before,
                          expr_const(p, n->dtype, n->attrs.pad.value));
    case OP_CONCAT:
        return lower_concat(l, n, index);
    case OP_GATHER:
        return lower_gather(l, n, index);
    case OP_WINDOW:
        return lower_window(l, n, index);
    case OP_CONV:
        return lower_conv(l, n, index);
    case OP_CONTRACT:
        return lower_contract(l, n, index);
    case OP_RESHAPE:
    case OP_TRANSPOSE:
    case OP_SLICE:
    case OP_BROADCAST:
    case OP_OUTPUT:
    case OP_WRITE:
    case OP_REQUIRE:
        return lower(l, n->inputs[0], view_index(p, n, index));
    case OP_INPUT:
    case OP_STATE:
    case OP_WEIGHT:
    case OP_SCATTER:
    case OP_SCAN:
    case OP_SORT:
    case OP_ROUTED:
    case OP_ATTENTION:
    case OP_SCALES:
    case OP_ZEROS:
    case OP_CODES:
    case OP_DEQUANTIZE:
    case OP_PACK:
    case OP_LIVE:
    case OP_LOOP:
    case OP_VARIABLE:
    case OP_ALL_REDUCE:
    case OP_ALL_GATHER:
        break;
    }
    BUG("%s is no expression", ops[n->op].name);
}

const Expr *lower_definition(Lowering *l, Node *n, const Expr *index)
{
    Arena *a = l->fusion->scratch;
    const int key[] = {n->id, index->id};
    void **known = table_slot(a, &l->memo, key, sizeof key);

    if (!*known) {
        *known = (void *)compute(l, n, index);
        list_push(a, &l->visited, n);
    }
    return *known;
}

const Expr *lower(Lowering *l, Node *n, const Expr *index)
{
    const Facts *v = facts_of(l->fusion, n);
    const bool in_memory = n->entry == STATIC ? !v->lazy : v->stored;

    if (v->prologue)
        l->element = index;
    return in_memory ? l->leaf(l, n, index) : lower_definition(l, n, index);
}

static const Expr *record_access(Lowering *l, Node *n, const Expr *index)
{
    AccessList *list = l->context;
    bool listed = n->entry == STATIC;

    for (int i = 0; i < list->count && !listed; i++)
        listed = list->items[i].node == n && list->items[i].index == index;
    if (!listed)
        list_push(l->fusion->scratch, list, (Access){n, index});
    return expr_load(&l->fusion->exprs, n->id, n->dtype, index);
}

void find_accesses(Fusion *f, Node *n, const Expr *index, const Expr *element, AccessList *list)
{
    Body body = {0};
    Lowering l = {
        .fusion = f, .leaf = record_access, .context = list, .body = &body, .element = element};

    if (n->op == OP_SCATTER)
        lower_update(&l, n, index);
    else
        lower_definition(&l, n, index);
}
