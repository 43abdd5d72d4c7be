/* Keeps the blocks of products that start early apart.
 *
 * Two slots fit on a processor, and each block should take over from one of the product before
 * last. Where a small kernel is in the way, a block goes to a processor that has one of its own
 * already. That frees two slots at once, so every later product is as uneven, and waits for those
 * processors. A slot of more than half cannot be doubled, which ends this. Neighbours cannot both
 * have one, so it goes to the products that outweigh theirs. */
#include "plan/steps.h"

typedef struct {
    double bytes;
    bool has_neighbours, outweighed;
} Standing;

static void compare(Standing *x, Standing *y)
{
    x->has_neighbours = y->has_neighbours = true;
    x->outweighed |= x->bytes <= y->bytes;
    y->outweighed |= y->bytes <= x->bytes;
}

static void compare_neighbours(const Routine *r, int machine, Standing *standings)
{
    Standing *previous = NULL;

    for (int i = 0; i < r->commands.count; i++) {
        const Kernel *k = r->commands.items[i]->kernel;

        if (k->kind != KERNEL_PRODUCT)
            continue;

        Standing *own = k->solutions[machine]->lone_shared_bytes ? &standings[k->id] : NULL;

        if (own && previous)
            compare(own, previous);
        previous = own;
    }
}

static void widen_for(Arena *a, Arena *scratch, const Plan *plan, int machine)
{
    Standing *standings = arena_array(scratch, Standing, plan->compiled.count);

    for (int id = 0; id < plan->compiled.count; id++)
        if (plan->compiled.items[id]->solutions[machine]->lone_shared_bytes)
            standings[id].bytes = kernel_bytes(scratch, plan->compiled.items[id]);
    for (int i = 0; i < plan->program->routines.count; i++)
        compare_neighbours(&plan->program->routines.items[i], machine, standings);
    for (int id = 0; id < plan->compiled.count; id++) {
        Kernel *k = plan->compiled.items[id];

        if (standings[id].has_neighbours && !standings[id].outweighed) {
            Solution *widened = arena_copy(a, k->solutions[machine], sizeof *widened);

            widened->shared_bytes = widened->lone_shared_bytes;
            k->solutions[machine] = widened;
        }
    }
}

void plan_widen_slots(Arena *a, const Plan *plan)
{
    Arena *scratch = arena_create();

    for (int machine = 0; machine < plan->program->target.machine_count; machine++)
        widen_for(a, scratch, plan, machine);
    arena_free(scratch);
}
