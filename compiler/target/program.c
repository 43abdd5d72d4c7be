/* Upkeep of a program that is changed after fusion. */
#include "target/program.h"

void program_drop_unused_weights(Arena *a, Program *p)
{
    Arena *scratch = arena_create();
    BufferList kept = {0};
    Table used = {0};

    for (int e = 0; e < p->routines.count; e++) {
        for (int i = 0; i < p->routines.items[e].commands.count; i++) {
            const Command *c = p->routines.items[e].commands.items[i];

            for (int arg = 0; arg < c->kernel->args.count; arg++)
                *table_slot_address(scratch, &used, c->bindings[arg].buffer) = p;
        }
    }
    for (int i = 0; i < p->weights.count; i++)
        if (table_get_address(&used, p->weights.items[i]))
            list_push(a, &kept, p->weights.items[i]);
    p->weights = kept;
    arena_free(scratch);
}
