/* The plan as JSON, one buffer, kernel or command to a line so that two plans diff well.
 * docs/plans.md describes the format. */
#include "base/checked.h"
#include "codegen/report/facts.h"

#include <stdlib.h>

enum { FORMAT = 1 };

/* Starts element `index` of an array that has one to a line. */
static void next_line(Writer *w, int index)
{
    emit_bytes(w, index ? ",\n" : "\n", index ? 2 : 1);
}

static void open_array(Writer *w, const char *name)
{
    emit(w, "\"%s\": [", name);
    w->depth++;
}

static void close_array(Writer *w, const char *suffix)
{
    w->depth--;
    emit_blank(w);
    emit_line(w, "]%s", suffix);
}

static void print_ids(Writer *w, const char *name, BufferList buffers)
{
    emit(w, ", \"%s\": [", name);
    for (int i = 0; i < buffers.count; i++)
        emit(w, "%s%d", i ? ", " : "", buffers.items[i]->id);
    emit(w, "]");
}

static void print_buffer(Writer *w, Arena *a, const Plan *plan, const Buffer *b)
{
    emit(w, "{\"id\": %d, \"name\": %s, \"kind\": \"%s\"", b->id, report_quoted(a, b->name),
         buffer_kind_name(b->kind));
    emit(w, ", \"offset\": %" PRId64 ", \"bytes\": %" PRId64, b->offset, b->bytes);
    emit(w, ", \"dtype\": \"%s\", \"shape\": %s", dtype_name(b->dtype), shape_text(a, b->shape));
    emit(w, ", \"device\": %d, \"space\": \"%s\"", b->device,
         b->space == SPACE_DEVICE ? "device" : "pinned_host");
    if (buffer_in_arena(b))
        emit(w, ", \"first\": %d, \"last\": %d", plan->lifetimes[b->id].first,
             plan->lifetimes[b->id].last);
    emit(w, "}");
}

static void print_command(Writer *w, Arena *a, const Command *c)
{
    emit(w, "{\"id\": %d, \"kernel\": \"%s\"", c->id, c->kernel->name);
    emit(w, ", \"kind\": \"%s\", \"device\": %d", command_kind_name(c->kind), c->device);
    print_ids(w, "reads", command_reads(a, c));
    print_ids(w, "writes", command_writes(a, c));
    emit(w, ", \"after\": [");
    for (int i = 0; i < c->after.count; i++)
        emit(w, "%s%d", i ? ", " : "", c->after.items[i]);
    emit(w, "], \"workspace_bytes\": %" PRId64, c->workspace ? c->workspace->bytes : 0);
    emit(w, ", \"source\": %s, \"fused\": [", report_quoted(a, loc_text(a, c->loc)));
    for (int i = 0; i < c->fused.count; i++)
        emit(w, "%s\"%s\"", i ? ", " : "", node_operator(a, c->fused.items[i]));
    emit(w, "]}");
}

static int by_id(const void *left, const void *right)
{
    return (*(Buffer *const *)left)->id - (*(Buffer *const *)right)->id;
}

/* The entry's ports and whatever its commands use, in order of id and with repeats. */
static BufferList buffers_of(Arena *a, const Routine *r)
{
    const BufferList *own[] = {&r->inputs, &r->outputs, &r->temporaries};
    BufferList all = {0};

    for (int i = 0; i < COUNT(own); i++)
        for (int j = 0; j < own[i]->count; j++)
            list_push(a, &all, own[i]->items[j]);
    for (int i = 0; i < r->commands.count; i++)
        for (int j = 0; j < r->commands.items[i]->kernel->args.count; j++)
            list_push(a, &all, r->commands.items[i]->bindings[j].buffer);
    if (all.count)
        qsort((void *)all.items, (size_t)all.count, sizeof(Buffer *), by_id);
    return all;
}

static void print_ports(Writer *w, Arena *a, const Graph *g, const char *name, const Port *ports,
                        int count)
{
    open_array(w, name);
    for (int i = 0; i < count; i++) {
        const Port *p = &ports[i];

        next_line(w, i);
        emit(w, "{\"name\": %s, \"dtype\": \"%s\", \"shape\": %s", report_quoted(a, p->name),
             dtype_name(p->dtype), shape_text(a, p->shape));
        for (int axis = 0; p->sizes && axis < p->shape.rank; axis++)
            emit(w, "%s%s", axis ? ", " : ", \"sizes\": [",
                 report_quoted(a, port_size_text(a, g, p, axis)));
        emit(w, p->sizes ? "]}" : "}");
    }
    close_array(w, ",");
}

static void print_sizes(Writer *w, Arena *a, const Graph *g, const char *name,
                        const Size *const *sizes, int count)
{
    emit(w, "\"%s\": [", name);
    for (int i = 0; i < count; i++)
        emit(w, "%s%s", i ? ", " : "", report_quoted(a, size_text(a, sizes[i], g->dims.items)));
    emit_line(w, "],");
}

/* What a class has beside its commands. */
static void print_class(Writer *w, Arena *a, const Graph *g, int index)
{
    const Sizing *s = &g->entries.items[index].sizing;

    emit(w, "\"class\": %d, \"bounds\": {", index);
    for (int d = 0, shown = 0; d < g->dims.count; d++)
        if (g->entries.items[s->entry].sizing.dims >> d & 1)
            emit(w, "%s%s: %" PRId64, shown++ ? ", " : "", report_quoted(a, g->dims.items[d].name),
                 s->bounds[d]);
    emit_line(w, "},");
    print_sizes(w, a, g, "words", s->words.items, s->words.count);
}

static void print_entry(Writer *w, const Plan *plan, int index);

/* What only an entry as written has. */
static void print_sizing(Writer *w, Arena *a, const Plan *plan, int entry)
{
    const Graph *g = plan->program->graph;
    const Entry *e = &g->entries.items[entry];
    SizeList rules = {0};

    for (int i = 0; i < e->sizing.rules.count; i++)
        list_push(a, &rules, e->sizing.rules.items[i].holds);
    print_sizes(w, a, g, "rules", rules.items, rules.count);
    print_ports(w, a, g, "inputs", e->inputs.items, entry_given_inputs(e));
    print_ports(w, a, g, "outputs", e->outputs.items, e->outputs.count);
    open_array(w, "classes");
    for (int c = graph_written_entries(g), shown = 0; c < g->entries.count; c++)
        if (g->entries.items[c].sizing.entry == entry) {
            next_line(w, shown++);
            print_entry(w, plan, c);
        }
    close_array(w, ",");
}

static void print_entry(Writer *w, const Plan *plan, int index)
{
    const Graph *g = plan->program->graph;
    const Routine *r = &plan->program->routines.items[index];
    const Schedule *s = &plan->schedules[index];
    const bool varies = entry_varies(&g->entries.items[r->entry->sizing.entry]);
    Arena *a = arena_create();
    const BufferList buffers = buffers_of(a, r);

    emit_line(w, "{");
    w->depth++;
    emit_line(w, "\"name\": %s,", report_quoted(a, r->entry->name));
    if (varies)
        print_class(w, a, g, index);
    if (varies && index == r->entry->sizing.entry)
        print_sizing(w, a, plan, index);
    emit_line(w, "\"arena_bytes\": %" PRId64 ",", s->arena_bytes);
    emit_line(w, "\"lower_bound_bytes\": %" PRId64 ",", s->lower_bound_bytes);
    emit_line(w, "\"unshared_bytes\": %" PRId64 ",", s->unshared_bytes);
    emit_line(w, "\"staging_bytes\": %" PRId64 ",", s->staging_bytes);
    emit_line(w, "\"estimated_us\": %.2f,", s->cost_us);
    open_array(w, "buffers");
    for (int i = 0; i < buffers.count; i++)
        if (!i || buffers.items[i] != buffers.items[i - 1]) {
            next_line(w, i);
            print_buffer(w, a, plan, buffers.items[i]);
        }
    close_array(w, ",");
    open_array(w, "commands");
    for (int i = 0; i < r->commands.count; i++) {
        next_line(w, i);
        print_command(w, a, r->commands.items[i]);
    }
    close_array(w, "");
    w->depth--;
    emit(w, "}");
    arena_free(a);
}

static void print_kernel(Writer *w, const Target *target, const Kernel *k, const KernelFacts *facts)
{
    emit(w, "{\"name\": \"%s\", \"problem\": %s", k->name, report_quoted(w->arena, facts->problem));
    if (k->extent.live)
        emit(w, ", \"extent\": {\"axis\": \"%s\", \"bound\": %" PRId64 "}",
             k->extent.var == VAR_BATCH ? "batches" : "rows", k->extent.bound);
    if (k->solutions[0]->shared.owner)
        emit(w, ", \"code\": \"%s\"", kernel_code_owner(k, 0)->name);
    emit(w, ", \"flops\": %.0f, \"bytes\": %.0f, \"estimated_us\": %.2f, \"solutions\": [",
         facts->flops, facts->bytes, facts->cost_us);
    for (int i = 0; i < target->machine_count; i++)
        emit(w, "%s\"%s\"", i ? ", " : "", solution_text(w->arena, k->solutions[i]));
    emit(w, "]}");
}

static void print_place(Writer *w, const char *where, const Place *place)
{
    const Memory *m = &place->memory;

    emit(w,
         "{%s, \"tensors\": %d, \"experts\": %d, \"weights\": %" PRId64 ", \"state\": %" PRId64
         ", \"arena\": %" PRId64 ", \"staging\": %" PRId64 ", \"total\": %" PRId64 "}",
         where, place->tensors, place->experts, m->weights, m->state, m->arena, m->staging,
         m->total);
}

static void print_places(Writer *w, const Plan *plan)
{
    const Program *p = plan->program;

    open_array(w, "places");
    for (int i = 0; i < program_device_count(p); i++) {
        next_line(w, i);
        print_place(w,
                    arena_format(w->arena, "\"space\": \"device\", \"ordinal\": %d",
                                 plan->devices[i].ordinal),
                    &plan->devices[i]);
    }
    if (plan->host.tensors) {
        next_line(w, 1);
        print_place(w, "\"space\": \"pinned_host\"", &plan->host);
    }
    close_array(w, ",");
}

static void print_experts(Writer *w, ExpertLayerList layers)
{
    open_array(w, "expert_layers");
    for (int i = 0; i < layers.count; i++) {
        const ExpertLayer *l = &layers.items[i];

        next_line(w, i);
        emit(w, "{\"weight\": %s, \"experts\": %d, \"expert_bytes\": %" PRId64 ", \"resident\": [",
             report_quoted(w->arena, l->name), l->count, l->expert_bytes);
        for (int j = 0, shown = 0; j < l->count; j++)
            if (l->resident[j])
                emit(w, "%s%d", shown++ ? ", " : "", j);
        emit(w, "]}");
    }
    close_array(w, ",");
}

static void print_dims(Writer *w, DimList dims)
{
    open_array(w, "dims");
    for (int i = 0; i < dims.count; i++) {
        next_line(w, i);
        emit(w, "{\"name\": %s, \"bound\": %" PRId64 "}",
             report_quoted(w->arena, dims.items[i].name), dims.items[i].bound);
    }
    close_array(w, ",");
}

void report_json(Writer *w, const Plan *plan)
{
    const Program *p = plan->program;
    const Memory *m = &plan->memory;
    const KernelFacts *facts = report_kernel_facts(w->arena, plan);

    emit_line(w, "{");
    w->depth++;
    emit_line(w, "\"format\": %d,", FORMAT);
    emit_line(w, "\"target\": \"%s\",", p->target.kind == TARGET_CUDA ? "cuda" : "cpu");
    emit(w, "\"machines\": [");
    for (int i = 0; i < p->target.machine_count; i++)
        emit(w, "%s\"%s\"", i ? ", " : "", p->target.machines[i]->name);
    emit_line(w, "],");
    emit_line(w, "\"fingerprint\": \"%016" PRIx64 "\",", plan->fingerprint);
    if (p->graph->ranks)
        emit_line(w, "\"ranks\": %d,", p->graph->ranks);
    emit_line(w, "\"fence_bytes\": %" PRId64 ",", plan->fence_bytes);
    emit_line(w, "\"thread_scratch_bytes\": %" PRId64 ",", m->thread_scratch);
    emit_line(w,
              "\"memory\": {\"weights\": %" PRId64 ", \"state\": %" PRId64 ", \"arena\": %" PRId64
              ", \"staging\": %" PRId64 ", \"total\": %" PRId64 "},",
              m->weights, m->state, m->arena, m->staging, m->total);
    if (p->graph->dims.count)
        print_dims(w, p->graph->dims);
    print_places(w, plan);
    if (p->expert_layers.count)
        print_experts(w, p->expert_layers);
    open_array(w, "kernels");
    for (int i = 0; i < plan->kernels.count; i++) {
        next_line(w, i);
        print_kernel(w, &p->target, plan->kernels.items[i], &facts[i]);
    }
    close_array(w, ",");
    open_array(w, "entries");
    for (int i = 0; i < graph_written_entries(p->graph); i++) {
        next_line(w, i);
        print_entry(w, plan, i);
    }
    close_array(w, "");
    emit_close(w, "");
}

static void print_candidates(Writer *w, const Plan *plan, const Kernel *k, const Machine *m)
{
    const SolutionList list = target_solutions(w->arena, m, k);

    emit(w, "{\"name\": \"%s\", \"problem\": %s", k->name,
         report_quoted(w->arena, kernel_summary(w->arena, k)));
    emit(w, ", \"key\": \"%s\", \"machine\": \"%s\", ",
         kernel_key_text(w->arena, plan->keys[k->id]), m->name);
    open_array(w, "candidates");
    for (int i = 0; i < list.count; i++) {
        next_line(w, i);
        emit(w, "{\"solution\": \"%s\", \"estimated_us\": %.9g, \"workspace_bytes\": %" PRId64 "}",
             solution_text(w->arena, list.items[i]), list.items[i]->cost_us,
             list.items[i]->workspace_bytes);
    }
    w->depth--;
    emit(w, "]}");
}

void report_candidates(Writer *w, const Plan *plan)
{
    const Target *t = &plan->program->target;

    emit(w, "{\"format\": %d, ", FORMAT);
    open_array(w, "kernels");
    for (int i = 0; i < plan->kernels.count; i++)
        for (int j = 0; j < t->machine_count; j++) {
            next_line(w, i + j);
            print_candidates(w, plan, plan->kernels.items[i], t->machines[j]);
        }
    close_array(w, "}");
}
