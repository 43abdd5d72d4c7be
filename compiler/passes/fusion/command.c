/* Turns groups into commands: lowers their members to a kernel. */
#include "passes/fusion/fusion.h"

#include "base/hash.h"

#include <stdlib.h>

/* The accumulator that holds this element of one of the segment's products. */
static const Expr *accumulator(Lowering *l, const Node *product, const Expr *index)
{
    Sketch *sketch = l->context;
    ExprPool *p = &sketch->fusion->exprs;
    const Bundle *b = sketch->bundle;
    const int64_t column = index_evaluate(index, (int64_t[VAR_COUNT]){0});
    const int lanes = sketch->kernel->product.chunk_width / b->source_count;
    int source = 0;

    while (b->sources[source].product != product || first_column(&b->sources[source]) != column) {
        source++;
        ASSERT(source < b->source_count);
    }

    const Expr *sum = expr_product(
        p, product->dtype, index_affine(p, index_var(p, VAR_LANE, lanes), b->source_count, source));
    const Expr *unit = sketch->kernel->product.unit;
    if (encoded_input(product).codes)
        return scaled_sum(sketch, l, &b->sources[source], sum);
    return unit ? expr_binary(p, FN_MUL, sum, unit) : sum;
}

static const Expr *sketch_leaf(Lowering *l, Node *n, const Expr *index)
{
    Sketch *sketch = l->context;
    Fusion *f = sketch->fusion;

    if (n->op == OP_ATTENTION && sketch->group && n == sketch->group->head)
        return expr_product(&f->exprs, n->dtype, index_var(&f->exprs, VAR_LANE, l->body->lanes));
    if (n->entry != STATIC && sketch->group && facts_of(f, n)->group == sketch->group) {
        const Expr *x = is_product(n) ? accumulator(l, n, index) : lower_definition(l, n, index);

        watch_result(sketch, l->body, n, index, x);
        return x;
    }
    if (l->table && n->op == OP_DEQUANTIZE && n->attrs.quant.table)
        return sketch_table(sketch, n, index);
    if (l->table && facts_of(f, n)->matrix) {
        ExprPool *p = &f->exprs;
        const int64_t *dims = n->shape.dims;

        return sketch_matrix(sketch, build_reshape(f->graph, n, SHAPE(1, dims[0], dims[1])),
                             weight_storage(f, n, true), index_const(p, 0),
                             index_div(p, index, dims[1]), index_mod(p, index, dims[1]));
    }

    const int arg = n->entry == STATIC
                        ? sketch_weight(sketch, n, weight_storage(f, n, l->table))
                        : sketch_access(sketch, buffer_of(sketch, n), &index, n, NULL);
    return expr_load(&f->exprs, arg, sketch->kernel->args.items[arg].dtype, index);
}

Lowering sketch_lowering(Sketch *sketch, Body *body)
{
    return (Lowering){
        .fusion = sketch->fusion, .leaf = sketch_leaf, .context = sketch, .body = body};
}

void sketch_finish(Sketch *sketch, const Lowering *l)
{
    for (int i = 0; i < l->visited.count; i++) {
        Node *n = l->visited.items[i];

        if (n->entry != STATIC && !is_transparent(n) && !ops[n->op].is_root)
            list_push(sketch->fusion->scratch, &sketch->fused, n);
    }
}

static void add_store(Sketch *sketch, Body *body, Store store)
{
    if (sketch->guard)
        store.guard = store.guard
                          ? expr_binary(&sketch->fusion->exprs, FN_AND, sketch->guard, store.guard)
                          : sketch->guard;
    if (store.guard && store.guard->kind == EX_CONST) {
        if (!store.guard->value.i)
            return;
        store.guard = NULL;
    }
    sketch->kernel->faults |= store.fault != 0;
    list_push(sketch->fusion->arena, &body->stores, store);
}

static void store_update(Sketch *sketch, Lowering *l, Node *n, const Expr *index, bool per_row)
{
    Fusion *f = sketch->fusion;
    Update u = lower_update(l, n, index);
    const int arg = sketch_access(sketch, buffer_of(sketch, n), &u.index,
                                  without_reshape(n->inputs[SCATTER_X]), n);

    if (!n->attrs.scatter.replaces)
        u.value = expr_binary(&f->exprs, n->attrs.scatter.combine,
                              expr_load(&f->exprs, arg, n->dtype, u.index), u.value);
    watch_result(sketch, l->body, n, index, u.value);
    watch_rounding(sketch, l->body, n, index, u.value, per_row);
    add_store(sketch, l->body, (Store){arg, 0, u.index, u.value, u.applies, per_row});
    add_store(sketch, l->body, (Store){NO_ARG, fault_code(f, n), NULL, NULL, u.faults, per_row});
    list_push(f->scratch, &sketch->fused, n);
}

bool is_read_elsewhere(const Fusion *f, const Node *n)
{
    const Facts *v = facts_of(f, n);

    for (int i = 0; i < v->readers.count; i++)
        if (facts_of(f, v->readers.items[i])->group != v->group)
            return true;
    return v->replaced;
}

/* Makes the segment's sums of strips a stage, stored once a strip. */
static void store_strips(Sketch *sketch, Lowering *l, Node *n, const Expr *element)
{
    Fusion *f = sketch->fusion;
    ExprPool *p = &f->exprs;
    Body *body = l->body;
    const Stage stage = {FN_ADD, lower(l, strip_operand(n), element)};
    const Expr *strip =
        index_div(p, index_var(p, VAR_CHUNK, body->chunks), STRIP_WIDTH / body->lanes);
    const Expr *index = index_join(p, strip, body->rows, index_var(p, VAR_ROW, body->rows));
    const Expr *sum = expr_stage(p, n->dtype, body->stages.count);

    list_push(f->arena, &body->stages, stage);
    add_store(sketch, body, (Store){sketch_write(sketch, n), 0, index, sum, NULL, true});
    list_push(f->scratch, &sketch->fused, n);
}

void sketch_stores(Sketch *sketch, Lowering *l, const Bundle *b, const Expr *element,
                   const Expr *row)
{
    Fusion *f = sketch->fusion;

    l->element = element;
    for (int i = 0; i < b->members.count; i++) {
        Node *n = b->members.items[i];
        const bool per_row = shape_count(domain_of(n)) != b->count;
        const Expr *index = per_row ? row : element;

        if (n->op == OP_SCATTER) {
            store_update(sketch, l, n, index, per_row);
        } else if (per_row && b->source_count) {
            store_strips(sketch, l, n, element);
        } else if (n->op == OP_REQUIRE) {
            const Expr *holds = lower(l, n, index);

            add_store(sketch, l->body,
                      (Store){NO_ARG, fault_code(f, n), NULL, NULL,
                              expr_map(&f->exprs, FN_NOT, &holds), per_row});
        } else if (ops[n->op].is_root || is_read_elsewhere(f, n)) {
            const Expr *value = lower(l, n, index);
            const Expr *guard = output_guard(l, n, index);

            watch_rounding(sketch, l->body, n, index, value, per_row);
            add_store(sketch, l->body,
                      (Store){sketch_write(sketch, n), 0, index, value, guard, per_row});
        }
    }
}

const Expr *chunked_index(ExprPool *p, int64_t count, int lanes)
{
    return index_join(p, index_var(p, VAR_CHUNK, count / lanes), lanes,
                      index_var(p, VAR_LANE, lanes));
}

/* On a CPU, several vectors share the index arithmetic of each step of a long fold, and hide one
 * another's latency. `all` is the body's count of them, which threads have to share. */
static int vectors_in_chunk(int64_t in_row, int64_t all)
{
    enum { MOST_VECTORS = 9, LEAST_VECTORS = 4, LEAST_CHUNKS = 128 };

    for (int vectors = MOST_VECTORS; vectors >= LEAST_VECTORS; vectors--)
        if (in_row % vectors == 0 && all / vectors >= LEAST_CHUNKS)
            return vectors;
    return 1;
}

/* Divides a domain into rows of `width`, or without one, of its last axes. Returns the index of an
 * element. `run` is as from output_run. */
static const Expr *shape_body(Fusion *f, Body *body, Shape shape, int64_t width, int64_t fold,
                              int64_t run)
{
    ExprPool *p = &f->exprs;
    const Target *target = &f->options->target;
    const int64_t count = shape_count(shape);

    if (!width) {
        width = 1;
        while (shape.rank && width < target_lanes(target))
            width *= shape.dims[--shape.rank];
    }
    body->lanes = lanes_for(width, target_lanes(target));
    /* A chunk that the count can end in is stored by the element, far from the next thread's. */
    if (target->kind == TARGET_CUDA)
        body->lanes = (int)gcd64(body->lanes, run);
    while (target->kind == TARGET_CUDA && fold && body->lanes > 1 &&
           count / body->lanes < BUSY_THREADS)
        body->lanes /= 2;
    if (target->kind == TARGET_CPU && fold > UNROLLED_FOLD && leaves_lax_form(f))
        body->lanes *= vectors_in_chunk(width / body->lanes, count / body->lanes);
    body->rows = count / width;
    body->chunks = width / body->lanes;
    return index_join(p, index_var(p, VAR_ROW, body->rows), width,
                      chunked_index(p, width, body->lanes));
}

/* The same for a bundle whose rows are columns. Their elements lie apart, so a chunk has one. */
static const Expr *shape_columns(ExprPool *p, Body *body, const Bundle *b)
{
    *body = (Body){.rows = b->count / b->width, .chunks = b->width, .lanes = 1};

    const Expr *row = index_var(p, VAR_ROW, body->rows);
    return row_element(p, row, index_var(p, VAR_CHUNK, b->width), b->width, b->inner);
}

/* The body may have more rows than this bundle. Those repeat its rows, and store nothing. */
static void add_fewer_rows(Sketch *sketch, Lowering *l, const Bundle *b)
{
    ExprPool *p = &sketch->fusion->exprs;
    const int64_t rows = b->count / b->width;
    const Expr *row = index_var(p, VAR_ROW, l->body->rows);
    const Expr *own = index_mod(p, row, rows), *place = chunked_index(p, b->width, l->body->lanes);

    sketch->guard = expr_within(p, row, rows);
    sketch_stores(sketch, l, b, index_join(p, own, b->width, place), own);
    sketch->guard = NULL;
}

static void sketch_rows(Sketch *sketch)
{
    Fusion *f = sketch->fusion;
    const Bundle *b = sketch->group->bundles.items[0];
    Body *body = &sketch->kernel->body;
    Lowering l = sketch_lowering(sketch, body);
    const Shape shape = b->width ? SHAPE(b->count) : domain_of(b->members.items[0]);
    int64_t fold = 0, run = 0;

    for (int i = 0; i < b->members.count; i++) {
        fold = max64(fold, facts_of(f, b->members.items[i])->fold);
        run = b->width ? 0 : gcd64(run, output_run(f, b->members.items[i]));
    }

    const Expr *element = b->width && b->inner > 1
                              ? shape_columns(&f->exprs, body, b)
                              : shape_body(f, body, shape, b->width, fold, run);
    sketch_extent(sketch, 1, body->rows);
    sketch_stores(sketch, &l, b, element, index_var(&f->exprs, VAR_ROW, body->rows));
    if (sketch->group->bundles.count > 1)
        add_fewer_rows(sketch, &l, sketch->group->bundles.items[1]);
    sketch_finish(sketch, &l);
}

static int compare_ids(const void *left, const void *right)
{
    return (*(Node *const *)left)->id - (*(Node *const *)right)->id;
}

static Sketch begin(Fusion *f, Routine *routine, Group *group)
{
    return (Sketch){
        .fusion = f, .routine = routine, .group = group, .kernel = arena_new(f->arena, Kernel)};
}

/* NULL for a requirement that always holds. */
static Command *finish(Sketch *sketch, const Node *origin)
{
    Arena *a = sketch->fusion->arena;
    const ExprList all = kernel_expressions(sketch->fusion->scratch, sketch->kernel);
    Command *c = arena_new(a, Command);

    if (sketch->kernel->kind == KERNEL_ROWS && !sketch->kernel->body.stores.count)
        return NULL;
    for (int i = 0; i < all.count; i++)
        sketch->kernel->faults |= all.items[i]->faults;
    *c =
        (Command){.kernel = sketch->kernel, .bindings = sketch->bindings.items, .loc = origin->loc};
    for (int i = 0; i < sketch->bindings.count; i++)
        if (c->bindings[i].after)
            c->bindings[i].needed = demand_of(sketch->fusion->demands, c->bindings[i].after);
    if (sketch->fused.count)
        qsort(sketch->fused.items, (size_t)sketch->fused.count, sizeof(Node *), compare_ids);
    for (int i = 0; i < sketch->fused.count; i++)
        if (i == 0 || sketch->fused.items[i] != sketch->fused.items[i - 1])
            list_push(a, &c->fused, sketch->fused.items[i]);
    return c;
}

/* Copies the stored or static value `x` to `to`. */
static void add_copy(Fusion *f, Routine *routine, Node *x, Buffer *to, const Node *origin)
{
    Sketch sketch = begin(f, routine, NULL);
    Body *body = &sketch.kernel->body;
    Lowering l = sketch_lowering(&sketch, body);
    const Expr *index = shape_body(f, body, to->shape, 0, 0, 0), *value = lower(&l, x, index);

    add_store(&sketch, body,
              (Store){.arg = sketch_bind(&sketch, to, NULL, x), .index = index, .value = value});
    list_push(f->arena, &routine->commands, finish(&sketch, origin));
}

/* An operand that is a port, or has another type than the result, goes through a copy. */
static void add_collective(Sketch *sketch, Node *n)
{
    Fusion *f = sketch->fusion;
    Node *x = without_reshape(n->inputs[0]);
    Buffer *from = buffer_of(sketch, x), *to = buffer_of(sketch, n);

    if (from->kind == BUFFER_INPUT || from->dtype != to->dtype) {
        from = buffer_create(f->arena, BUFFER_ACTIVATION, from->name, to->dtype, x->shape);
        list_push(f->arena, &sketch->routine->temporaries, from);
        add_copy(f, sketch->routine, x, from, n);
    }
    sketch->kernel->kind = KERNEL_COLLECTIVE;
    sketch->kernel->collective = (Collective){f->graph->ranks, n->op == OP_ALL_REDUCE};
    sketch_bind(sketch, from, x, NULL);
    sketch_write(sketch, n);
    list_push(f->scratch, &sketch->fused, n);

    Command *c = finish(sketch, n);
    c->kind = n->op == OP_ALL_REDUCE ? COMMAND_ALL_REDUCE : COMMAND_ALL_GATHER;
    list_push(f->arena, &sketch->routine->commands, c);
}

static Node *first_of(const Group *group)
{
    return group->head ? group->head : group->bundles.items[0]->members.items[0];
}

static Command *lower_group(Sketch *sketch)
{
    if (sketch->group->head)
        sketch_family(sketch);
    else
        sketch_rows(sketch);

    Command *c = finish(sketch, first_of(sketch->group));
    clear_scratch(sketch->fusion);
    return c;
}

/* A command, and the same with each argument cut down to the elements that it touches. */
typedef struct {
    Command *wide, *narrow;
    struct Likeness *likeness;
} Forms;

/* What the commands with one narrow kernel have in common. */
typedef struct Likeness {
    uint64_t wide; /* the hash of the first one's wide kernel */
    bool shares;   /* another's differs from it */
} Likeness;

static Forms find_forms(const Sketch *wide, Command *c, Table *likenesses)
{
    Fusion *f = wide->fusion;
    Sketch narrow = begin(f, wide->routine, wide->group);
    Forms forms = {.wide = c};
    bool cuts = false;

    for (int i = 0; i < wide->touched.count; i++)
        cuts |= wide->touched.items[i].end - wide->touched.items[i].first <
                c->kernel->args.items[i].count;
    if (!cuts)
        return forms;
    narrow.windows = wide->touched;
    forms.narrow = lower_group(&narrow);

    const uint64_t hash = hash_text(0, kernel_signature(f->scratch, c->kernel));
    void **slot =
        table_slot_name(f->arena, likenesses, kernel_signature(f->scratch, forms.narrow->kernel));

    if (!*slot)
        *slot = arena_copy(f->arena, &(Likeness){.wide = hash}, sizeof(Likeness));
    forms.likeness = *slot;
    forms.likeness->shares |= forms.likeness->wide != hash;
    return forms;
}

/* The steps of an unrolled loop differ only in where they read and write. With arguments that start
 * there, they are one kernel. A command that would share nothing by it keeps its buffers whole. */
void add_commands(Fusion *f, Routine *routine, NodeList nodes, GroupList groups)
{
    Forms *forms = arena_array(f->arena, Forms, groups.count);
    Table likenesses = {0};

    for (int i = 0; i < groups.count; i++) {
        Sketch sketch = begin(f, routine, groups.items[i]);
        Node *first = first_of(sketch.group);

        if (node_is_collective(first)) {
            add_collective(&sketch, first);
            continue;
        }
        if (first->op == OP_SCATTER && !facts_of(f, first)->replaces)
            add_copy(f, routine, without_reshape(first->inputs[SCATTER_X]),
                     buffer_of(&sketch, first), first);

        Command *c = lower_group(&sketch);
        if (c) {
            list_push(f->arena, &routine->commands, c);
            forms[i] = find_forms(&sketch, c, &likenesses);
        }
    }
    for (int i = 0; i < groups.count; i++)
        if (forms[i].likeness && forms[i].likeness->shares)
            *forms[i].wide = *forms[i].narrow;
    for (int i = 0; i < nodes.count; i++) {
        Node *n = nodes.items[i];

        if (facts_of(f, n)->deferred && facts_of(f, n)->group)
            add_copy(f, routine, n, f->program->states.items[n->attrs.port.index], n);
    }
}
