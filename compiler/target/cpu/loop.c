/* The CPU's family of loops. One thread makes the trips, and shares out each phase that is worth
 * it.
 */
#include "target/cpu/families.h"
#include "target/recurrence.h"

enum {
    PHASE_CYCLES = 100,
    COMMAND_CYCLES = 600, /* of an unrolled trip's kernel, whose code and data are seldom at hand */
    CACHED_BYTES_PER_CYCLE = 16,
};

static double product_cycles(const Machine *m, const Recurrence *r, const LoopPhase *phase)
{
    const double bytes = phase_terms(phase) / (double)phase->product.m * dtype_bytes(r->dtype);

    return cpu_product_cycles(m, phase_terms(phase)) + bytes / CACHED_BYTES_PER_CYCLE;
}

static double phase_cycles(Arena *a, const Machine *m, const Recurrence *r, const LoopPhase *phase)
{
    if (phase_multiplies(phase))
        return product_cycles(m, r, phase);
    return (double)phase_elements(phase) * phase_instructions(a, phase) /
           (double)min64(phase->body.lanes, m->vector_floats);
}

static int64_t phase_units(const Machine *m, const LoopPhase *phase)
{
    const TripProduct *t = &phase->product;

    return phase_multiplies(phase) ? t->matrices * t->n / TRIP_PANELS / cpu_panel(m)
                                   : phase->body.chunks;
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Recurrence *r = &k->recurrence;
    Solution *s = solution_add(a, list, &cpu_loop_family);
    double trip_cycles = 0;
    int64_t tasks = 1;

    for (int part = 0; part < LOOP_PARTS; part++) {
        const PhaseList phases = r->parts[part];
        Division *divisions = arena_array(a, Division, phases.count);

        for (int i = 0; i < phases.count; i++) {
            const double cycles = phase_cycles(a, m, r, &phases.items[i]);

            divisions[i] = cpu_division(phase_units(m, &phases.items[i]), cycles);
            tasks = max64(tasks, divisions[i].tasks);
            trip_cycles += part == PART_TRIP ? PHASE_CYCLES + cycles : 0;
        }
        s->divisions[part] = divisions;
    }
    cpu_divide(a, s, 1, trip_cycles * (double)r->bound);
    s->tasks = tasks;
    s->workspace_bytes = max64(recurrence_layout(a, r, 1, 1).bytes, 1);
}

/* There all work is vectorised, and a long fold runs as a product does. */
double cpu_unrolled_us(Arena *a, const Machine *m, const Recurrence *r)
{
    const PhaseList phases = r->parts[PART_TRIP];
    double cycles = 0;

    for (int i = 0; i < phases.count; i++) {
        const LoopPhase *phase = &phases.items[i];
        const ExprList all = phase_expressions(a, phase);
        const double work = (double)phase_elements(phase) * phase_instructions(a, phase);
        bool folds = false;

        for (int j = 0; j < all.count; j++)
            folds |= all.items[j]->kind == EX_FOLD;
        cycles +=
            COMMAND_CYCLES + (folds ? cpu_product_cycles(m, work) : phase_cycles(a, m, r, phase));
    }
    return cpu_time_us(cycles * (double)r->bound);
}

const Family cpu_loop_family = {"cpu_loop", "loop.h", TARGET_CPU, KERNEL_LOOP, propose};
