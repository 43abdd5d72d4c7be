/* The plan for a terminal: each entry's commands, then the kernels, then the memory. */
#include "base/checked.h"
#include "codegen/report/facts.h"

#include <string.h>

enum { MAX_COLUMNS = 11, FUSED_SHOWN = 6, NAME_WIDTH = 24 };

/* Rows of text, aligned when printed. */
typedef struct {
    Arena *arena;
    const char *alignments; /* '<' or '>' for each column */
    TextList cells;
    int widths[MAX_COLUMNS];
} Grid;

static bool starts_character(char byte)
{
    return (byte & 0xC0) != 0x80;
}

static int width_of(const char *text)
{
    int width = 0;

    for (; *text; text++)
        width += starts_character(*text);
    return width;
}

/* Keeps the end of a long name, where paths differ. */
static const char *shortened(Arena *a, const char *text)
{
    int excess = width_of(text) - NAME_WIDTH;

    if (excess <= 0)
        return text;
    for (excess += 3; excess > 0;)
        excess -= starts_character(*++text);
    return arena_format(a, "...%s", text);
}

static void grid_add(Grid *g, const char *const *cells)
{
    for (int i = 0; g->alignments[i]; i++) {
        const char *cell = report_printable(g->arena, cells[i]);

        list_push(g->arena, &g->cells, cell);
        g->widths[i] = (int)max64(g->widths[i], width_of(cell));
    }
}

#define grid_row(g, ...) grid_add((g), (const char *const[MAX_COLUMNS]){__VA_ARGS__})

static void grid_print(Writer *w, const Grid *g)
{
    const int columns = (int)strlen(g->alignments);

    for (int row = 0; row < g->cells.count; row += columns) {
        int spaces = 0; /* held back, so that no line ends in them */

        for (int i = 0; i < columns; i++) {
            const char *cell = g->cells.items[row + i];
            const int padding = g->widths[i] - width_of(cell);

            spaces += 2 + (g->alignments[i] == '>' ? padding : 0);
            if (*cell) {
                emit(w, "%*s%s", spaces, "", cell);
                spaces = 0;
            }
            spaces += g->alignments[i] == '<' ? padding : 0;
        }
        emit_blank(w);
    }
}

/* "512", "1.50 M". */
static const char *count_text(Arena *a, double count)
{
    const char *prefix = "kMGTP";

    if (count < 1000)
        return arena_format(a, "%.0f", count);
    for (count /= 1000; count >= 1000 && prefix[1]; prefix++)
        count /= 1000;
    return arena_format(a, "%.2f %c", count, *prefix);
}

static const char *counted(Arena *a, int count, const char *noun)
{
    return arena_format(a, "%d %s%s", count, noun, plural(count));
}

/* "gemm_mma 128x64": the family, and the parameters that it calls tile_something. */
static const char *tile_text(Arena *a, const Solution *s)
{
    Writer w = {.arena = a};
    int sizes = 0;

    emit(&w, "%s", s->family->name);
    for (int i = 0; i < s->parameters.count; i++)
        if (text_starts_with(s->parameters.items[i].name, "tile_"))
            emit(&w, "%s%" PRId64, sizes++ ? "x" : " ", s->parameters.items[i].value);
    return w.text;
}

/* Empty when it is just the previous command. */
static const char *after_text(Arena *a, const Command *c)
{
    Writer w = {.arena = a};

    if (!c->after.count)
        return c->id ? "start" : "";
    if (c->after.count > 1 || c->after.items[0] != c->id - 1)
        for (int i = 0; i < c->after.count; i++)
            emit(&w, "%s%d", i ? "," : "", c->after.items[i]);
    return writer_text(&w);
}

static void print_arena(Writer *w, Arena *a, const Schedule *s)
{
    const int64_t excess = s->arena_bytes - s->lower_bound_bytes;

    emit(w, "  arena %s: ", bytes_text(a, s->arena_bytes));
    if (excess && s->lower_bound_bytes)
        emit(w, "%.2f%% above the lower bound of %s",
             100 * (double)excess / (double)s->lower_bound_bytes,
             bytes_text(a, s->lower_bound_bytes));
    else
        emit(w, "the lower bound");
    emit_line(w, "; %s with no reuse", bytes_text(a, s->unshared_bytes));
}

/* The kernel's name, with its device if there are several. */
static const char *kernel_text(Arena *a, const Command *c, bool spread)
{
    if (c->kind == COMMAND_COPY)
        return arena_format(a, "%s from %d to %d", c->kernel->name, c->bindings[0].buffer->device,
                            c->device);
    return spread ? arena_format(a, "%s on %d", c->kernel->name, c->device) : c->kernel->name;
}

static void print_ports(Writer *w, Arena *a, const Graph *g, const Entry *e)
{
    for (int i = 0; i < entry_given_inputs(e) + e->outputs.count; i++) {
        const bool given = i < entry_given_inputs(e);
        const Port *port =
            given ? &e->inputs.items[i] : &e->outputs.items[i - entry_given_inputs(e)];

        emit_line(w, "  %-6s %s: %s", given ? "input" : "output", report_printable(a, port->name),
                  report_printable(a, port_type_text(a, g, port)));
    }
    for (int i = 0; i < e->sizing.rules.count; i++)
        emit_line(w, "  %-6s %s", "rule",
                  report_printable(a, size_text(a, e->sizing.rules.items[i].holds, g->dims.items)));
}

/* In the order that a call tries them. */
static void print_classes(Writer *w, Arena *a, const Plan *plan, int entry, int shown)
{
    const Program *p = plan->program;
    const int written = graph_written_entries(p->graph);
    Grid g = {.arena = a, .alignments = "<<>>>>"};
    int count = 0;

    grid_row(&g, "", "class", "commands", "words", "arena", "est. us");
    for (int next = written; next <= p->routines.count; next++) {
        const int i = next < p->routines.count ? next : entry;
        const Routine *r = &p->routines.items[i];

        if (r->entry->sizing.entry != entry)
            continue;
        count++;
        grid_row(&g, i == shown ? "*" : "",
                 entry_sizes_text(a, p->graph, i, "<=", r->entry->sizing.bounds),
                 arena_format(a, "%d", r->commands.count),
                 arena_format(a, "%d", r->entry->sizing.words.count),
                 bytes_text(a, plan->schedules[i].arena_bytes),
                 arena_format(a, "%.1f", plan->schedules[i].cost_us));
    }
    if (count == 1)
        return;
    emit_line(
        w,
        "\n  a call runs the first of these %d classes that has room; --size picks the one above",
        count);
    grid_print(w, &g);
}

static void print_entry(Writer *w, const Plan *plan, int index, const KernelFacts *facts)
{
    const Graph *graph = plan->program->graph;
    const Routine *r = &plan->program->routines.items[index];
    const Entry *written = &graph->entries.items[r->entry->sizing.entry];
    const Schedule *s = &plan->schedules[index];
    const bool spread = plan->program->devices.count > 1;
    Arena *a = arena_create();
    Grid g = {.arena = a, .alignments = s->branches ? "><<<<>>>><<" : "><<<<>>>><"};
    const char *last_heads[] = {s->branches ? "after" : "fused", "fused"};
    double flops = 0, bytes = 0;

    emit_line(w, "entry %s: %s", report_printable(a, entry_title(a, graph, index)),
              counted(a, r->commands.count, "command"));
    if (entry_varies(written))
        print_ports(w, a, graph, written);
    grid_row(&g, "#", "source", "result", "kernel", "tile", "bytes", "FLOPs", "workspace",
             "est. us", last_heads[0], last_heads[1]);
    for (int i = 0; i < r->commands.count; i++) {
        const Command *c = r->commands.items[i];
        const KernelFacts *k = &facts[c->kernel->id];
        const char *fused = report_fused(a, c, FUSED_SHOWN);

        grid_row(&g, arena_format(a, "%d", c->id), loc_text(a, c->loc),
                 shortened(a, report_printable(a, report_results(a, c))), kernel_text(a, c, spread),
                 tile_text(a, c->kernel->solutions[0]), bytes_text(a, (int64_t)k->bytes),
                 count_text(a, k->flops), c->workspace ? bytes_text(a, c->workspace->bytes) : "-",
                 arena_format(a, "%.1f", k->cost_us), s->branches ? after_text(a, c) : fused,
                 fused);
        flops += k->flops;
        bytes += k->bytes;
    }
    grid_row(&g, "", "total", "", "", "", bytes_text(a, (int64_t)bytes), count_text(a, flops), "",
             arena_format(a, "%.1f", s->cost_us), "", "");
    grid_print(w, &g);
    if (!spread)
        print_arena(w, a, s);
    print_classes(w, a, plan, written->sizing.entry, index);
    emit_blank(w);
    arena_free(a);
}

static void print_kernels(Writer *w, const Plan *plan, const KernelFacts *facts, const bool *shown)
{
    const Program *p = plan->program;
    Arena *a = w->arena;
    int others = 0;
    Grid g = {.arena = a, .alignments = "<><<<"};

    emit(w, "%s", counted(a, plan->kernels.count, "kernel"));
    if (plan_code_count(plan) < plan->compiled.count * p->target.machine_count)
        emit(w, ", which share %d pieces of code", plan_code_count(plan));
    emit_blank(w);
    grid_row(&g, "kernel", "uses", "problem", "machine", "solution");
    for (int i = 0; i < plan->kernels.count; i++) {
        const Kernel *k = plan->kernels.items[i];

        if (!shown[i]) {
            others++;
            continue;
        }
        grid_row(&g, k->name, arena_format(a, "%d", facts[i].uses), facts[i].problem,
                 p->target.machines[0]->name, facts[i].solution);
        for (int m = 1; m < p->target.machine_count; m++)
            grid_row(&g, "", "", "", p->target.machines[m]->name,
                     solution_text(a, k->solutions[m]));
    }
    grid_print(w, &g);
    if (others)
        emit_line(w, "  and %d that only other classes use", others);
    emit_blank(w);
}

static void memory_row(Grid *g, const char *name, int64_t bytes, const char *note)
{
    grid_row(g, name, bytes_text(g->arena, bytes), arena_format(g->arena, "%" PRId64, bytes), note);
}

static void print_memory(Writer *w, const Plan *plan)
{
    const Program *p = plan->program;
    const Memory *m = &plan->memory;
    Arena *a = w->arena;
    Grid g = {.arena = a, .alignments = "<>><"};

    if (p->graph->ranks)
        emit_line(w, "memory of each of %s", counted(a, p->graph->ranks, "rank"));
    else
        emit_line(w, "memory");
    memory_row(&g, "weights", m->weights,
               counted(a, p->weights.count - plan->host.tensors, "prepared tensor"));
    memory_row(&g, "state", m->state, counted(a, p->states.count, "tensor"));
    memory_row(&g, "arena", m->arena, "activations and workspaces");
    memory_row(&g, "staging", m->staging, "inputs and outputs of calls with host pointers");
    memory_row(&g, "total", m->total, plan->fence_bytes ? "with the fences of --guard" : "");
    grid_print(w, &g);
    if (p->target.kind == TARGET_CUDA)
        emit_line(w,
                  "  apart from these: the driver's context, code and graphs; no tuning scratch");
    else
        emit_line(w, "  apart from these: a stack and %s of scratch for each thread",
                  bytes_text(a, m->thread_scratch));
}

static void place_row(Grid *g, const char *name, const Place *place, int64_t budget)
{
    Arena *a = g->arena;
    const Memory *m = &place->memory;

    grid_row(g, name, arena_format(a, "%d", place->tensors), arena_format(a, "%d", place->experts),
             bytes_text(a, m->weights), bytes_text(a, m->state), bytes_text(a, m->arena),
             bytes_text(a, m->staging), arena_format(a, "%" PRId64, m->total),
             budget ? bytes_text(a, budget) : "");
}

static void print_places(Writer *w, const Plan *plan)
{
    const Program *p = plan->program;
    Grid g = {.arena = w->arena, .alignments = "<>>>>>>>>"};

    emit_line(w, "\nplaces");
    grid_row(&g, "place", "tensors", "experts", "weights", "state", "arena", "staging",
             "bytes in all", "budget");
    for (int i = 0; i < p->devices.count; i++)
        place_row(&g, arena_format(w->arena, "device %d (GPU %d)", i, p->devices.items[i].ordinal),
                  &plan->devices[i], p->devices.items[i].budget_bytes);
    if (!p->devices.count)
        place_row(&g, "device", &plan->devices[0], 0);
    if (plan->host.tensors)
        place_row(&g, "pinned host", &plan->host, 0);
    grid_print(w, &g);
}

/* "0-3,7". */
static const char *resident_text(Arena *a, const ExpertLayer *l)
{
    Writer w = {.arena = a};

    for (int first = 0, end = 1; first < l->count; first = end++) {
        while (end < l->count && l->resident[end] == l->resident[first])
            end++;
        if (l->resident[first])
            emit(&w, "%s%d", w.length ? "," : "", first);
        if (l->resident[first] && end - first > 1)
            emit(&w, "-%d", end - 1);
    }
    return w.length ? w.text : "none";
}

static void print_experts(Writer *w, ExpertLayerList layers)
{
    Arena *a = w->arena;
    Grid g = {.arena = a, .alignments = "><>><"};
    double uses = 0, hits = 0;

    emit_line(w, "\nexperts");
    grid_row(&g, "layer", "weight", "count", "each", "resident");
    for (int i = 0; i < layers.count; i++) {
        const ExpertLayer *l = &layers.items[i];

        grid_row(&g, arena_format(a, "%d", i), l->name, arena_format(a, "%d", l->count),
                 bytes_text(a, l->expert_bytes), resident_text(a, l));
        for (int j = 0; j < l->count; j++) {
            uses += (double)l->uses[j];
            hits += l->resident[j] ? (double)l->uses[j] : 0;
        }
    }
    grid_print(w, &g);
    if (uses > 0)
        emit_line(w, "  the resident ones had %.1f%% of the profile's uses", 100 * hits / uses);
}

void report_table(Writer *w, const Plan *plan, const int64_t sizes[MAX_DIMS])
{
    const Program *p = plan->program;
    const KernelFacts *facts = report_kernel_facts(w->arena, plan);
    bool *shown = arena_array(w->arena, bool, plan->kernels.count);

    for (int entry = 0; entry < graph_written_entries(p->graph); entry++) {
        const int index = entry_class(p->graph, entry, sizes);
        const CommandList commands = p->routines.items[index].commands;

        print_entry(w, plan, index, facts);
        for (int i = 0; i < commands.count; i++)
            shown[commands.items[i]->kernel->id] = true;
    }
    print_kernels(w, plan, facts, shown);
    print_memory(w, plan);
    if (p->devices.count || plan->host.tensors)
        print_places(w, plan);
    if (p->expert_layers.count)
        print_experts(w, p->expert_layers);
}
