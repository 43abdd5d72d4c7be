#include "target/cuda/layouts/tiling.h"

#include "base/checked.h"

/* Builds expressions again in a pool of their own, with other indices for their variables. */
typedef struct {
    ExprPool pool;
    const Expr *values[VAR_LOOP];
    const Expr *stage_lane; /* what stages come to depend on, or NULL */
    Table done;
} Substitution;

static const Expr *rebuilt(Substitution *s, const Expr *x, const Expr *const *operands)
{
    ExprPool *p = &s->pool;
    const Expr *sum = NULL;
    Expr same = *x;

    switch (x->kind) {
    case EX_VAR:
        return x->var < VAR_LOOP ? s->values[x->var] : index_var(p, x->var, x->high + 1);
    case EX_SUM:
        sum = index_const(p, x->offset);
        for (int i = 0; i < x->operand_count; i++)
            sum = index_join(p, operands[i], x->factors[i], sum);
        return sum;
    case EX_DIV:
        return index_div(p, operands[0], x->divisor);
    case EX_MOD:
        return index_mod(p, operands[0], x->divisor);
    case EX_STAGE:
        same.operand_count = s->stage_lane != NULL;
        same.operands = &s->stage_lane;
        return expr_intern(p, &same);
    case EX_CONFINE:
    case EX_CHECK:
    case EX_CONST:
    case EX_INDEX:
    case EX_BELOW:
    case EX_MAP:
    case EX_LOAD:
    case EX_PRODUCT:
    case EX_FOLD:
        break;
    }
    same.operands = operands;
    return expr_intern(p, &same);
}

static const Expr *substitute(Substitution *s, const Expr *x)
{
    const Expr *operands[MAX_TERMS] = {0}, *known = x ? table_get_id(&s->done, x->id) : NULL;

    if (known || !x)
        return known;
    for (int i = 0; i < x->operand_count; i++)
        operands[i] = substitute(s, x->operands[i]);
    known = rebuilt(s, x, operands);
    *table_slot_id(s->pool.arena, &s->done, x->id) = (void *)known;
    return known;
}

/* Fills `to` with the work of `from` at this row and column. */
static void substitute_body(Substitution *s, const Body *from, const Expr *row, const Expr *column,
                            Body *to)
{
    Arena *a = s->pool.arena;

    s->values[VAR_ROW] = row;
    s->values[VAR_CHUNK] = index_div(&s->pool, column, from->lanes);
    s->values[VAR_LANE] = index_mod(&s->pool, column, from->lanes);
    for (int i = 0; i < from->stages.count; i++) {
        Stage stage = from->stages.items[i];

        stage.value = substitute(s, stage.value);
        list_push(a, &to->stages, stage);
    }
    for (int i = 0; i < from->stores.count; i++) {
        Store store = from->stores.items[i];

        store.index = substitute(s, store.index);
        store.value = substitute(s, store.value);
        store.guard = substitute(s, store.guard);
        list_push(a, &to->stores, store);
    }
    for (int i = 0; i < from->watches.count; i++) {
        Watch watch = from->watches.items[i];

        watch.value = substitute(s, watch.value);
        list_push(a, &to->watches, watch);
    }
}

ExprList body_expressions(Arena *a, const Body *b)
{
    return kernel_expressions(a, &(Kernel){.kind = KERNEL_ROWS, .body = *b});
}

int64_t body_chunk_bytes(Arena *a, const Body *b)
{
    const ExprList all = body_expressions(a, b);
    int64_t bytes = 0;

    for (int i = 0; i < all.count; i++)
        if (all.items[i]->kind == EX_LOAD && all.items[i]->vars & VAR_BIT(VAR_CHUNK))
            bytes += max64((int64_t)dtype_bytes(all.items[i]->via) *
                               (expr_by_lane(all.items[i]) ? b->lanes : 1),
                           4);
    return bytes;
}

static int count_words(const Expr *offset, int lanes, int width)
{
    int64_t vars[VAR_COUNT] = {0}, words[64];
    int count = 0;

    ASSERT(lanes <= COUNT(words));
    for (; vars[VAR_LANE] < lanes; vars[VAR_LANE]++) {
        int i = 0;

        words[count] = floor_div(index_evaluate(offset, vars), width);
        while (words[i] != words[count])
            i++;
        count += i == count;
    }
    return count;
}

/* Parts an index into the terms that only the lane moves, with its constant, and the others. */
static bool part_index(ExprPool *p, const Expr *index, Spread *spread)
{
    const bool sum = index->kind == EX_SUM;

    spread->base = index_const(p, 0);
    spread->offset = index_const(p, sum ? index->offset : 0);
    for (int i = 0; i < (sum ? index->operand_count : 1); i++) {
        const Expr *term = sum ? index->operands[i] : index;
        const bool fixed = !term->loads && term->vars == VAR_BIT(VAR_LANE);
        const Expr **part = fixed ? &spread->offset : &spread->base;

        *part = index_join(p, term, sum ? index->factors[i] : 1, *part);
    }
    return max64(spread->offset->high, -spread->offset->low) < INT32_MAX / 2;
}

/* A word never passes the end of its argument, which is a whole number of them. */
static void find_spreads(ExprPool *p, const Kernel *k, Tiling *t)
{
    const ExprList all = body_expressions(p->arena, &t->body);

    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];
        Spread spread = {.load = x, .width = 1};

        if (x->kind != EX_LOAD || !expr_by_lane(x) || !part_index(p, x->operands[0], &spread))
            continue;

        const int64_t aligned = gcd64(index_alignment(spread.base, 0), k->args.items[x->arg].count);
        spread.words = count_words(spread.offset, t->body.lanes, 1);
        for (int width = 2; width <= gcd64(aligned, ARG_ALIGNMENT / dtype_bytes(x->via));
             width *= 2) {
            const int words = count_words(spread.offset, t->body.lanes, width);

            if (words < spread.words)
                spread.width = width, spread.words = words;
        }
        if (spread.width > 1 || !expr_by_lane(spread.base))
            list_push(p->arena, &t->spreads, spread);
    }
}

Tiling tile_elements(Arena *a, const Kernel *k, int64_t stride, int run, int runs)
{
    const int64_t width = k->body.chunks * k->body.lanes, count = k->body.rows * width;
    Tiling t = {{.rows = count / stride / runs, .chunks = stride / run, .lanes = run * runs},
                .run = run};
    Substitution s = {.pool = {.arena = a}};
    ExprPool *p = &s.pool;
    const Expr *row = index_var(p, VAR_ROW, t.body.rows);
    const Expr *chunk = index_var(p, VAR_CHUNK, t.body.chunks);
    const Expr *lane = index_var(p, VAR_LANE, t.body.lanes);
    const Expr *outer = index_join(p, row, runs, index_div(p, lane, run));
    const Expr *inner = index_join(p, chunk, run, index_mod(p, lane, run));
    const Expr *element = index_join(p, outer, stride, inner);

    row = index_div(p, element, width);
    substitute_body(&s, &k->body, row, index_mod(p, element, width), &t.body);
    find_spreads(p, k, &t);
    return t;
}

Tiling tile_rows(Arena *a, const Kernel *k, int run)
{
    Tiling t = {
        {.rows = k->body.rows / run, .chunks = k->body.chunks * k->body.lanes, .lanes = run},
        .run = run};
    Substitution s = {.pool = {.arena = a}};
    ExprPool *p = &s.pool;
    const Expr *lane = index_var(p, VAR_LANE, run);
    const Expr *row = index_join(p, index_var(p, VAR_ROW, t.body.rows), run, lane);

    s.stage_lane = lane;
    substitute_body(&s, &k->body, row, index_var(p, VAR_CHUNK, t.body.chunks), &t.body);
    return t;
}

Tiling solution_tiling(Arena *a, const Kernel *k, const Solution *s)
{
    const int run = (int)solution_get(s, "run");

    if (k->body.stages.count)
        return tile_rows(a, k, run);
    return tile_elements(a, k, solution_get(s, "stride"), run, (int)solution_get(s, "runs"));
}
