#include "target/recurrence.h"

#include "base/checked.h"
#include "target/cpu/families.h"
#include "target/cuda/families.h"

enum {
    LOCAL_ALIGNMENT = 64,
    DEAR_COMMANDS = 3000, /* so many more in a plan are as bad as taking twice the time */
};

bool recurrence_is_factor(const Recurrence *r, int i)
{
    const PhaseList phases = r->parts[PART_TRIP];

    for (int j = 0; j < phases.count; j++)
        if (phase_multiplies(&phases.items[j]) && phases.items[j].product.a == FIRST_LOCAL + i)
            return true;
    return false;
}

/* The greatest number that always divides the difference between `index` and the phase's chunk;
 * 0 if there is no difference. */
static int64_t index_period(const Expr *index)
{
    if (index->kind == EX_VAR)
        return index->var != VAR_CHUNK;
    if (index->kind == EX_MOD)
        return gcd64(index->divisor, index_period(index->operands[0]));
    if (index->kind != EX_SUM)
        return 1;

    int64_t period = index->offset;
    int ones = 0;

    for (int i = 0; i < index->operand_count; i++) {
        if (index->factors[i] == 1 && !ones++)
            period = gcd64(period, index_period(index->operands[i]));
        else
            period = gcd64(period, index->factors[i]);
    }
    return ones ? period : 1;
}

static int64_t phase_period(Arena *a, const Recurrence *r, const LoopPhase *phase)
{
    if (phase_multiplies(phase))
        return gcd64(phase->product.n, phase->product.k);

    const ExprList all = phase_expressions(a, phase);
    int64_t period = phase->counter ? 1 : phase->body.chunks;

    for (int i = 0; i < all.count; i++)
        if (all.items[i]->kind == EX_LOAD && all.items[i]->arg >= FIRST_LOCAL)
            period = gcd64(period, index_period(all.items[i]->operands[0]));
    for (int i = 0; i < phase->body.stores.count; i++) {
        const Store *store = &phase->body.stores.items[i];

        if (store->arg >= FIRST_LOCAL && !recurrence_is_factor(r, store->arg - FIRST_LOCAL))
            period = gcd64(period, index_period(store->index));
    }
    return period;
}

int64_t recurrence_period(Arena *a, const Recurrence *r)
{
    int64_t period = r->going ? 1 : 0;

    for (int i = 0; i < r->locals.count; i++)
        if (!recurrence_is_factor(r, i))
            period = gcd64(period, r->locals.items[i].count);
    for (int part = 0; part < LOOP_PARTS; part++)
        for (int i = 0; i < r->parts[part].count; i++)
            period = gcd64(period, phase_period(a, r, &r->parts[part].items[i]));
    return period;
}

LocalLayout recurrence_layout(Arena *a, const Recurrence *r, int64_t slices, int64_t parts)
{
    LocalLayout layout = {arena_array(a, LocalPlace, r->locals.count), 0};

    for (int i = 0; i < r->locals.count; i++) {
        const Local *local = &r->locals.items[i];
        const int64_t count = recurrence_is_factor(r, i) ? local->count : local->count / parts;
        const int64_t bytes = round_up(slices * count * dtype_bytes(local->dtype), LOCAL_ALIGNMENT);

        if (local->turn == TURN_NEXT) {
            layout.places[i] = layout.places[i - 1];
            continue;
        }
        layout.places[i] = (LocalPlace){layout.bytes, local->turn == TURN_NOW ? bytes : 0};
        layout.bytes += bytes + layout.places[i].twin_bytes;
    }
    return layout;
}

ExprList phase_expressions(Arena *a, const LoopPhase *phase)
{
    return kernel_expressions(a, &(Kernel){.kind = KERNEL_ROWS, .body = phase->body});
}

bool expr_reads_locals(Arena *a, const Expr *x)
{
    ExprList all = {0};

    expr_collect(a, x, &(Table){0}, &all);
    for (int i = 0; i < all.count; i++)
        if (all.items[i]->kind == EX_LOAD && all.items[i]->arg >= FIRST_LOCAL)
            return true;
    return false;
}

double phase_instructions(Arena *a, const LoopPhase *phase)
{
    const ExprList all = phase_expressions(a, phase);
    double once = 2 * phase->body.stores.count, each_step = 1, steps = 0;

    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];
        const double cost = x->kind == EX_MAP ? fns[x->fn].cost : x->operand_count > 0;

        if (x->kind == EX_VAR && x->var >= VAR_LOOP)
            steps = (double)max64((int64_t)steps, x->high + 1);
        *(x->vars >= VAR_BIT(VAR_LOOP) ? &each_step : &once) += cost;
    }
    return once + steps * each_step;
}

bool target_keeps_loop(Arena *a, const Target *t, const Kernel *k)
{
    const Recurrence *r = &k->recurrence;
    const double commands = (double)r->bound * r->parts[PART_TRIP].count;
    const double allowance = 1.1 + commands / DEAR_COMMANDS;

    for (int i = 0; i < t->machine_count; i++) {
        const Machine *m = t->machines[i];
        const double unrolled_us =
            (t->kind == TARGET_CUDA ? cuda_unrolled_us : cpu_unrolled_us)(a, m, r);

        if (target_solutions(a, m, k).items[0]->cost_us > allowance * unrolled_us)
            return false;
    }
    return true;
}
