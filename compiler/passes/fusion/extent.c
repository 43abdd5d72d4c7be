/* Turns demands into kernels' extents, and into conditions on single elements. */
#include "passes/fusion/fusion.h"

enum {
    MAX_COUNT_DEPTH = 6, /* of the operations that a kernel repeats to have a count */
    LEAST_LIMITED = 256, /* elements, of a row kernel that is worth an extent */
};

/* Whether the kernel can compute `n` from what is in memory when it runs. */
static bool is_at_hand(const Sketch *sketch, const Node *n, int depth)
{
    const Fusion *f = sketch->fusion;
    const Facts *v = facts_of(f, n);

    if (n->entry == STATIC || n->op == OP_INPUT)
        return v->lazy || v->stored;
    if (v->stored)
        return v->group && v->group->position < sketch->group->position && !v->replaced &&
               !v->home && !is_product(n) && is_read_elsewhere(f, n);

    bool all = depth > 0 && !v->prologue && (n->op == OP_MAP || ops[n->op].is_view);
    for (int i = 0; all && i < n->input_count; i++)
        all = is_at_hand(sketch, n->inputs[i], depth - 1);
    return all;
}

static const Expr *combined(ExprPool *p, Fn fn, const Expr *x, int64_t value)
{
    const bool idle = fn == FN_ADD ? value == 0 : (fn == FN_MUL || fn == FN_DIV) && value == 1;

    return idle ? x : expr_binary(p, fn, x, expr_const(p, x->dtype, (Scalar){.i = value}));
}

/* As reach_evaluate computes it. */
static const Expr *lower_reach(Lowering *l, const Reach *r, int64_t bound)
{
    ExprPool *p = &l->fusion->exprs;
    const Expr *x = expr_cast(p, lower(l, r->count, index_const(p, 0)), DT_I64);

    x = combined(p, FN_DIV, combined(p, FN_MAX, x, 0), r->per);
    x = combined(p, FN_MIN, x, reach_limit(r, bound));
    x = combined(p, FN_ADD, combined(p, FN_MUL, x, r->scale), r->offset + r->divisor - 1);
    x = combined(p, FN_DIV, r->offset < 0 ? combined(p, FN_MAX, x, 0) : x, r->divisor);
    return combined(p, FN_MIN, combined(p, FN_MUL, x, r->unit), bound);
}

/* How many elements of each period are needed; NULL if the kernel cannot know. */
static const Expr *lower_demand(Sketch *sketch, const Demand *d)
{
    ExprPool *p = &sketch->fusion->exprs;
    Lowering l = sketch_lowering(sketch, NULL);
    const Expr *most = NULL;

    for (int i = 0; i < d->reach_count; i++)
        if (!is_at_hand(sketch, d->reaches[i].count, MAX_COUNT_DEPTH))
            return NULL;
    sketch->aside = true;
    for (int i = 0; i < d->reach_count; i++) {
        const Expr *reach = lower_reach(&l, &d->reaches[i], d->period);

        most = most ? expr_binary(p, FN_MAX, most, reach) : reach;
    }
    sketch->aside = false;
    return d->period > INT32_MAX ? most : expr_cast(p, most, DT_I32);
}

/* Updates that are unspecified may as well be dropped. */
static const Demand *work_demand(const Fusion *f, const Node *n)
{
    return demand_of(f->demands, n->op == OP_SCATTER ? n->inputs[SCATTER_UPDATES] : n);
}

/* The demand on one coordinate of a kernel, which has `bound` values and repeats `outer` times. */
static const Demand *member_demand(const Fusion *f, const Group *group, const Node *n,
                                   int64_t outer, int64_t bound)
{
    const Demand *d = work_demand(f, n);
    const bool strips = group->head && is_product(group->head) && strip_operand(n);
    const int64_t count = strips ? n->shape.dims[1] : shape_count(domain_of(n));

    if (!d || d->period * outer != count || d->period % bound)
        return NULL;

    /* Rows that are columns in memory share their stretch of it with their neighbours. */
    const Bundle *b = facts_of(f, n)->bundle;
    const int64_t inner = !group->head && b->inner > 1 && count == b->count ? b->inner : 1;
    return demand_times(f->arena, demand_runs(f->arena, d, d->period / bound * inner), inner);
}

static const Demand *group_demand(const Fusion *f, const Group *group, int64_t outer, int64_t bound)
{
    const Demand *all = NULL;
    bool first = true;

    if (group->head && !group->bundles.count)
        return member_demand(f, group, group->head, outer, bound);
    for (int i = group->prologue ? -1 : 0; i < group->bundles.count; i++) {
        const NodeList members = (i < 0 ? group->prologue : group->bundles.items[i])->members;

        for (int j = 0; j < members.count; j++) {
            const Node *n = members.items[j];

            if (n->op != OP_SCATTER && !ops[n->op].is_root && !is_read_elsewhere(f, n))
                continue;

            const Demand *d = member_demand(f, group, n, outer, bound);
            all = first ? d : demand_meet(f->arena, all, d);
            first = false;
        }
    }
    return all;
}

/* For a demand whose counts are words. */
static const int64_t *usual_extents(const Fusion *f, const Demand *d)
{
    const Sizing *s = &f->graph->entries.items[d->reaches[0].count->entry].sizing;
    int64_t *extents = s->usual ? arena_array(f->arena, int64_t, USUAL_CALLS) : NULL;

    for (int call = 0; extents && call < USUAL_CALLS; call++) {
        for (const Reach *r = d->reaches; r < d->reaches + d->reach_count; r++) {
            const Size *word = s->words.items[r->count->attrs.slice.start];
            const int64_t count = size_evaluate(word, s->usual->sizes[call]).i;

            extents[call] = max64(extents[call], reach_evaluate(r, count, d->period));
        }
    }
    return extents;
}

static bool limit(Sketch *sketch, Var var, int64_t outer, int64_t bound)
{
    const Fusion *f = sketch->fusion;
    const Demand *d = bound <= INT32_MAX ? group_demand(f, sketch->group, outer, bound) : NULL;
    const Expr *live = d ? lower_demand(sketch, d) : NULL;
    bool early = true;

    if (!live)
        return false;
    for (int i = 0; i < d->reach_count; i++)
        early &= node_is_word(f->graph, d->reaches[i].count);
    sketch->kernel->extent = (Extent){live, var, bound, early, early ? usual_extents(f, d) : NULL};
    return true;
}

void sketch_extent(Sketch *sketch, int64_t batches, int64_t rows)
{
    const Node *head = sketch->group->head;

    if (!head && sketch->group->bundles.items[0]->count < LEAST_LIMITED)
        return;
    if (head && head->op == OP_CONV) /* its batches are groups of columns */
        limit(sketch, VAR_ROW, 1, rows);
    else if (!limit(sketch, VAR_BATCH, 1, batches))
        limit(sketch, VAR_ROW, batches, rows);
}

const Expr *sketch_needed(Sketch *sketch, const Node *n, const Expr *index)
{
    Fusion *f = sketch->fusion;
    ExprPool *p = &f->exprs;
    const Demand *d = work_demand(f, n);
    const Extent *extent = &sketch->kernel->extent;

    if (!d)
        return NULL;

    /* Counted as the extent is, it is often the extent itself, which the kernel has at hand. */
    int64_t run =
        extent->live && d->period % extent->bound == 0 ? d->period / extent->bound : d->period;
    for (int i = 0; i < d->reach_count; i++)
        run = gcd64(run, reach_unit(&d->reaches[i]));

    const Demand *runs = demand_runs(f->arena, d, run);
    const Expr *live = runs ? lower_demand(sketch, runs) : NULL;
    if (!live)
        return expr_const(p, DT_BOOL, (Scalar){0});
    index = index_div(p, index_mod(p, index, d->period), run);
    return expr_binary(p, FN_LT, expr_index(p, index, live->dtype), live);
}

int64_t output_run(const Fusion *f, const Node *output)
{
    const Demand *d = demand_of(f->demands, output);

    if (!node_output_count(output))
        return 0;
    return d ? gcd64(reach_unit(d->reaches), d->period) : 1;
}

const Expr *output_guard(Lowering *l, const Node *output, const Expr *index)
{
    Fusion *f = l->fusion;
    ExprPool *p = &f->exprs;
    const int64_t run = output_run(f, output);

    if (!run)
        return NULL;

    /* One condition serves all the elements of a run. */
    const Expr *first = index_affine(p, index_div(p, index, run), run, 0);
    return expr_binary(p, FN_LT, expr_index(p, first, DT_I64), lower(l, output->inputs[1], index));
}
