/* The steps of fusion, in order. */
#include "passes/fusion.h"

static BufferList port_buffers(Arena *a, BufferKind kind, PortList ports)
{
    BufferList buffers = {0};

    for (int i = 0; i < ports.count; i++) {
        const Port *port = &ports.items[i];
        Buffer *b = buffer_create(a, kind, port->name, port->dtype, port->shape);

        b->port = i;
        list_push(a, &buffers, b);
    }
    return buffers;
}

static Routine fuse_entry(Fusion *f, int index)
{
    const Entry *entry = &f->graph->entries.items[index];
    Routine routine = {.entry = entry,
                       .inputs = port_buffers(f->arena, BUFFER_INPUT, entry->inputs),
                       .outputs = port_buffers(f->arena, BUFFER_OUTPUT, entry->outputs)};
    NodeList nodes = {0};

    for (int i = 0; i < f->graph->nodes.count; i++)
        if (f->graph->nodes.items[i]->entry == index)
            list_push(f->arena, &nodes, f->graph->nodes.items[i]);
    resolve_hazards(f, nodes);
    add_commands(f, &routine, form_groups(f, nodes));
    return routine;
}

Program *fuse(Graph *g, const PassOptions *options)
{
    Arena *a = g->arena;
    Program *program = arena_new(a, Program);
    Fusion f = {.arena = a,
                .scratch = arena_create(),
                .graph = g,
                .options = options,
                .program = program,
                .exprs = {.arena = a},
                .values = arena_array(a, Value, g->node_total),
                .value_count = g->node_total};

    program->graph = g;
    program->target = options->target;
    program->states = port_buffers(a, BUFFER_STATE, g->states);
    find_lazy_values(&f);
    find_boundaries(&f);
    choose_storage(&f);
    for (int i = 0; i < g->entries.count; i++) {
        const Routine routine = fuse_entry(&f, i);

        list_push(a, &program->routines, routine);
    }
    arena_free(f.scratch);
    return program;
}
