/* Prints a plan as the constant tables of runtime/program.h. Their names all start with
 * "ingot_plan", which no name of the model's can. */
#include "codegen/host_print.h"

#include "base/checked.h"
#include "target/cpu.h"

#include <ctype.h>

_Static_assert((int)INGOT_BOOL == DT_BOOL && (int)INGOT_U8 == DT_U8 && (int)INGOT_F64 == DT_F64,
               "the runtime numbers types as the compiler does");
_Static_assert((int)INGOT_MAX_DEVICES == MAX_DEVICES, "and has room for as many devices");

static ingot_tensor_map runtime_map(const Kernel *k, const TensorMap *t)
{
    ingot_tensor_map map = {.argument = t->arg,
                            .dtype = (ingot_dtype)k->args.items[t->arg].dtype,
                            .offset_bytes = t->offset_bytes,
                            .rank = t->rank,
                            .swizzle_bytes = t->swizzle_bytes,
                            .im2col = t->im2col};

    for (int d = 0; d < t->rank; d++) {
        map.dims[d] = t->dims[d];
        map.stride_bytes[d] = t->stride_bytes[d];
        map.box[d] = t->box[d];
        map.steps[d] = max64(t->steps[d], 1);
    }
    for (int d = 0; d < COUNT(t->lower); d++) {
        map.lower[d] = t->lower[d];
        map.upper[d] = t->upper[d];
    }
    return map;
}

ingot_code host_code(Arena *a, const Kernel *k, const Solution *s)
{
    ingot_tensor_map *maps = arena_array(a, ingot_tensor_map, s->maps.count);
    ingot_code code = {.workspace_bytes = s->workspace_bytes,
                       .threads = max64(s->threads, 1),
                       .shared_bytes = s->shared_bytes,
                       .map_count = s->maps.count,
                       .maps = maps,
                       .tasks = s->tasks};

    for (int d = 0; d < COUNT(s->grid); d++) {
        code.grid[d] = max64(s->grid[d], 1);
        code.cluster[d] = max64(s->cluster[d], 1);
    }
    for (int i = 0; i < s->maps.count; i++)
        maps[i] = runtime_map(k, &s->maps.items[i]);
    return code;
}

/* Pieces of text. */

/* Prints "{1, 2, 3}" for an array of any integer type. */
#define EMIT_NUMBERS(w, array, count)                                                              \
    do {                                                                                           \
        for (int at = 0; at < (count); at++)                                                       \
            emit((w), "%s%" PRId64, at ? ", " : "{", (int64_t)(array)[at]);                        \
        emit((w), "}");                                                                            \
    } while (0)

#define EMIT_MEMBER(w, structure, member, count)                                                   \
    do {                                                                                           \
        emit((w), " ." #member " = ");                                                             \
        EMIT_NUMBERS((w), (structure)->member, (count));                                           \
        emit((w), ",");                                                                            \
    } while (0)

static const char *dtype_tag(Arena *a, DType t)
{
    char *tag = arena_format(a, "INGOT_%s", dtype_name(t));

    for (char *c = tag; *c; c++)
        *c = (char)toupper((unsigned char)*c);
    return tag;
}

/* C has no empty arrays, so a table without rows is a null pointer. `close_table` gives its name.
 */
typedef struct {
    Writer *writer;
    const char *name;
} OpenTable;

static OpenTable open_table(Writer *w, const char *type, const char *name, int rows)
{
    if (!rows)
        return (OpenTable){NULL, "NULL"};
    name = arena_format(w->arena, "ingot_plan_%s", name);
    emit_open(w, "static %s %s[] =", type, name);
    return (OpenTable){w, name};
}

static const char *close_table(OpenTable t)
{
    if (t.writer) {
        emit_close(t.writer, ";");
        emit_blank(t.writer);
    }
    return t.name;
}

static const char *numbered(Arena *a, const char *name, int number)
{
    return arena_format(a, "%s_%d", name, number);
}

/* The signature. */

static void emit_tensors(Writer *w, const PortList *ports)
{
    for (int i = 0; i < ports->count; i++) {
        const Port *p = &ports->items[i];

        emit(w, "{%s, %s, %d, ", text_as_literal(w->arena, p->name), dtype_tag(w->arena, p->dtype),
             p->shape.rank);
        emit(w, p->shape.rank ? "(const int64_t[])" : "NULL");
        if (p->shape.rank)
            EMIT_NUMBERS(w, p->shape.dims, p->shape.rank);
        emit_line(w, ", %" PRId64 "},", shape_count(p->shape) * dtype_bytes(p->dtype));
    }
}

static void emit_place(Writer *w, const char *device, const Place *place)
{
    const Memory *m = &place->memory;

    emit_line(w, "{%s, %d, %d, %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "},", device,
              place->tensors, place->experts, m->weights, m->state, m->arena, m->staging);
}

/* Gives the signature's last members. */
static const char *emit_placement(Writer *w, const Plan *plan)
{
    const Program *p = plan->program;
    const int count = program_device_count(p) + (plan->host.tensors > 0);

    emit_line(w, "/* Device, tensors, experts; bytes of weights, state, arena and staging. */");

    const OpenTable places = open_table(w, "const ingot_place", "places", count);

    for (int i = 0; i < program_device_count(p); i++)
        emit_place(w,
                   arena_format(w->arena, "%d", p->devices.count ? p->devices.items[i].ordinal : 0),
                   &plan->devices[i]);
    if (plan->host.tensors)
        emit_place(w, "INGOT_HOST", &plan->host);
    close_table(places);

    const OpenTable layers =
        open_table(w, "const ingot_expert_layer", "expert_layers", p->expert_layers.count);

    for (int i = 0; i < p->expert_layers.count; i++) {
        const ExpertLayer *l = &p->expert_layers.items[i];

        emit(w, "{%d, (const uint8_t[])", l->count);
        EMIT_NUMBERS(w, l->resident, l->count);
        emit_line(w, "},");
    }
    return arena_format(w->arena, "%d, %d, %s, %s", count, p->expert_layers.count, places.name,
                        close_table(layers));
}

static const char *emit_signature(Writer *w, const Plan *plan, const char *name)
{
    const Program *p = plan->program;
    const char *placement = emit_placement(w, plan);
    const PortList own_states = {p->graph->states.items, program_own_states(p), 0};
    Arena *a = w->arena;
    const char **ports = arena_array(a, const char *, p->routines.count);

    for (int e = 0; e < p->routines.count; e++) {
        const Entry *entry = p->routines.items[e].entry;
        const OpenTable t = open_table(w, "const ingot_tensor", numbered(a, "ports", e),
                                       entry->inputs.count + entry->outputs.count);

        emit_tensors(w, &entry->inputs);
        emit_tensors(w, &entry->outputs);
        ports[e] = close_table(t);
    }

    const OpenTable entries = open_table(w, "const ingot_entry", "entries", p->routines.count);

    for (int e = 0; e < p->routines.count; e++) {
        const Entry *entry = p->routines.items[e].entry;

        emit_line(w, "{%s, %d, %d, %s},", text_as_literal(a, entry->name), entry->inputs.count,
                  entry->outputs.count, ports[e]);
    }
    close_table(entries);

    const OpenTable states = open_table(w, "const ingot_tensor", "states", own_states.count);

    emit_tensors(w, &own_states);
    return arena_format(a, "{\"%s\", \"%s\", %d, %d, %s, %s,\n                  %s}", name,
                        p->target.kind == TARGET_CUDA ? "cuda" : "cpu", p->routines.count,
                        own_states.count, entries.name, close_table(states), placement);
}

/* Buffers and kernels. */

static const char *region_tag(const Buffer *b)
{
    return buffer_in_arena(b)         ? "INGOT_ARENA"
           : b->kind == BUFFER_WEIGHT ? "INGOT_WEIGHTS"
           : b->kind == BUFFER_STATE  ? "INGOT_STATE"
                                      : "INGOT_STAGING";
}

static const char *emit_buffers(Writer *w, const Plan *plan)
{
    int *places = arena_array(w->arena, int, plan->buffers.count);

    for (int e = 0; e < plan->program->routines.count; e++) {
        const Routine *r = &plan->program->routines.items[e];

        for (int i = 0; i < r->inputs.count; i++)
            places[r->inputs.items[i]->id] = i;
        for (int i = 0; i < r->outputs.count; i++)
            places[r->outputs.items[i]->id] = r->inputs.count + i;
    }
    emit_line(w, "/* Name, region, offset, bytes, port, last command. */");

    const OpenTable t = open_table(w, "const ingot_buffer", "buffers", plan->buffers.count);

    for (int id = 0; id < plan->buffers.count; id++) {
        const Buffer *b = plan->buffers.items[id];

        emit_line(w, "[%d] = {%s, %s, %" PRId64 ", %" PRId64 ", %d, %d},", id,
                  text_as_literal(w->arena, b->name), region_tag(b), b->offset, b->bytes,
                  places[id], buffer_in_arena(b) ? plan->lifetimes[id].last : 0);
    }
    return close_table(t);
}

static const char *emit_kernels(Writer *w, const Plan *plan)
{
    Arena *a = w->arena;

    emit_line(w, "/* Name, problem, arguments, their use, faults, is a copy, FLOPs, bytes. */");

    const OpenTable t = open_table(w, "const ingot_kernel", "kernels", plan->kernels.count);

    for (int id = 0; id < plan->kernels.count; id++) {
        const Kernel *k = plan->kernels.items[id];

        emit(w, "[%d] = {\"%s\", %s, %d, \"", id, k->name, text_as_literal(a, kernel_summary(a, k)),
             k->args.count);
        for (int i = 0; i < k->args.count; i++)
            emit(w, !k->args.items[i].written ? "r" : k->args.items[i].read ? "u" : "w");
        emit_line(w, "\", %s, %s, %.0f., %.0f.},", k->faults ? "true" : "false",
                  k->kind == KERNEL_COPY ? "true" : "false", kernel_flops(k), kernel_bytes(a, k));
    }
    return close_table(t);
}

/* Machines. */

static void emit_map(Writer *w, const ingot_tensor_map *t)
{
    emit(w, "{.argument = %d, .dtype = %s, .offset_bytes = %" PRIu64 ", .rank = %d,", t->argument,
         dtype_tag(w->arena, (DType)t->dtype), t->offset_bytes, t->rank);
    emit_line(w, " .swizzle_bytes = %d,", t->swizzle_bytes);
    EMIT_MEMBER(w, t, dims, t->rank);
    EMIT_MEMBER(w, t, stride_bytes, t->rank);
    EMIT_MEMBER(w, t, box, t->rank);
    EMIT_MEMBER(w, t, steps, t->rank);
    if (t->im2col) {
        emit(w, " .im2col = true,");
        EMIT_MEMBER(w, t, lower, t->rank - 2);
        EMIT_MEMBER(w, t, upper, t->rank - 2);
    }
    emit_line(w, "},");
}

static const char *image_symbol(Arena *a, const Kernel *k, const Machine *m, const char *extension)
{
    return arena_format(a, "ingot_plan_%s_%s_%s", k->name, m->name, extension);
}

static void emit_images(Writer *w, const Plan *plan, const Machine *m, const char *name)
{
    static const char *const extensions[] = {"cubin", "ptx"};
    Arena *a = w->arena;

    for (int id = 0; id < plan->kernels.count; id++)
        for (int i = 0; plan->kernels.items[id]->kind != KERNEL_COPY && i < COUNT(extensions); i++)
            emit_line(w, "INGOT_EMBED(%s, \"%s/%s\");",
                      image_symbol(a, plan->kernels.items[id], m, extensions[i]),
                      host_parts(a, name),
                      host_image_path(a, plan->kernels.items[id], m, extensions[i]));
    emit_blank(w);
}

static void emit_gpu_code(Writer *w, const Kernel *k, const Machine *m, const ingot_code *code)
{
    emit_open(w, "[%d] =", k->id);
    emit_line(w, ".cubin = %s,", image_symbol(w->arena, k, m, "cubin"));
    emit_line(w, ".ptx = %s,", image_symbol(w->arena, k, m, "ptx"));
    emit(w, ".threads = %u,", code->threads);
    EMIT_MEMBER(w, code, grid, COUNT(code->grid));
    EMIT_MEMBER(w, code, cluster, COUNT(code->cluster));
    emit_blank(w);
    emit_line(w, ".shared_bytes = %u, .workspace_bytes = %" PRIu64 ",", code->shared_bytes,
              code->workspace_bytes);
    if (code->map_count) {
        emit_open(w, ".map_count = %d, .maps = (const ingot_tensor_map[])", code->map_count);
        for (int i = 0; i < code->map_count; i++)
            emit_map(w, &code->maps[i]);
        emit_close(w, ",");
    }
    emit_close(w, ",");
}

static const char *emit_code(Writer *w, const Plan *plan, int machine)
{
    const Machine *m = plan->program->target.machines[machine];
    const OpenTable t =
        open_table(w, "const ingot_code", numbered(w->arena, "code", machine), plan->kernels.count);

    for (int id = 0; id < plan->kernels.count; id++) {
        const Kernel *k = plan->kernels.items[id];
        const ingot_code code = host_code(w->arena, k, k->solutions[machine]);

        if (k->kind == KERNEL_COPY)
            emit_line(w, "[%d] = {0},", id);
        else if (m->kind == TARGET_CUDA)
            emit_gpu_code(w, k, m, &code);
        else
            emit_line(w, "[%d] = {.tasks = %" PRId64 ", .workspace_bytes = %" PRIu64 "},", id,
                      code.tasks, code.workspace_bytes);
    }
    return close_table(t);
}

static void emit_processor_check(Writer *w, const Machine *m)
{
    emit(w, "static const char *ingot_plan_missing(void)\n{\n");
    if (*cpu_features(m))
        emit_line(w, "    __builtin_cpu_init();");
    for (const char *const *feature = cpu_features(m); *feature; feature++)
        emit(w, "    if (!__builtin_cpu_supports(\"%s\"))\n        return \"%s\";\n", *feature,
             *feature);
    emit(w, "    return NULL;\n}\n\n");
}

/* Defines what a machine's row refers to, and gives the members that its target adds. */
static const char *emit_machine(Writer *w, const Plan *plan, const Machine *m, const char *name)
{
    Arena *a = w->arena;

    if (m->kind == TARGET_CUDA) {
        emit_images(w, plan, m, name);
        return arena_format(
            a, ".capability = %d, .exact = %s, .bytes_per_us = %g, .flops_per_us = %g",
            m->capability, m->wgmma ? "true" : "false", m->bytes_per_us, m->flops_per_us);
    }
    emit_line(w, "extern ingot_cpu_function *const %s[];", host_cpu_table(a, name));
    emit_blank(w);
    emit_processor_check(w, m);
    return arena_format(
        a, ".functions = %s, .missing = ingot_plan_missing, .scratch_bytes = %" PRId64,
        plan->kernels.count ? host_cpu_table(a, name) : "NULL", plan->memory.thread_scratch);
}

static const char *emit_machines(Writer *w, const Plan *plan, const char *name)
{
    const Target *target = &plan->program->target;
    const char *members[MAX_MACHINES];
    const char *code[MAX_MACHINES];

    for (int m = 0; m < target->machine_count; m++) {
        members[m] = emit_machine(w, plan, target->machines[m], name);
        code[m] = emit_code(w, plan, m);
    }

    const OpenTable t = open_table(w, "const ingot_machine", "machines", target->machine_count);

    for (int m = 0; m < target->machine_count; m++) {
        emit_line(w, "{.name = \"%s\", .code = %s,", target->machines[m]->name, code[m]);
        emit_line(w, " %s},", members[m]);
    }
    return close_table(t);
}

/* Schedules. */

static const char *emit_arguments(Writer *w, const Routine *r, int entry)
{
    emit_line(w, "/* For each command of %s: its buffers, and offsets into them. */",
              text_as_comment(w->arena, r->entry->name));

    const OpenTable t = open_table(w, "const ingot_argument",
                                   numbered(w->arena, "arguments", entry), r->commands.count);

    for (int id = 0; id < r->commands.count; id++) {
        const Command *c = r->commands.items[id];

        emit(w, "/* %d */", id);
        for (int i = 0; i < c->kernel->args.count; i++)
            emit(w, " {%d, %" PRId64 "},", c->bindings[i].buffer->id, c->bindings[i].offset_bytes);
        emit(w, c->kernel->args.count ? "\n" : " {0, 0},\n");
    }
    return close_table(t);
}

static const char *emit_predecessors(Writer *w, const Routine *r, int entry)
{
    int edges = 0;

    for (int id = 0; id < r->commands.count; id++)
        edges += r->commands.items[id]->after.count;

    const OpenTable t =
        open_table(w, "const int", numbered(w->arena, "predecessors", entry), edges);

    for (int id = 0; id < r->commands.count; id++)
        for (int i = 0; i < r->commands.items[id]->after.count; i++)
            emit_line(w, "%d, /* before %d */", r->commands.items[id]->after.items[i], id);
    return close_table(t);
}

static const char *emit_commands(Writer *w, const Routine *r, int entry)
{
    Arena *a = w->arena;
    int arguments = 0, after = 0;

    emit_line(w, "/* Kernel, device, first argument, workspace, first predecessor, predecessors, "
                 "source. */");

    const OpenTable t =
        open_table(w, "const ingot_command", numbered(a, "commands", entry), r->commands.count);

    for (int id = 0; id < r->commands.count; id++) {
        const Command *c = r->commands.items[id];

        emit_line(w, "[%d] = {%d, %d, %d, %d, %d, %d, %s}, /* %s */", id, c->kernel->id, c->device,
                  arguments, c->workspace ? c->workspace->id : INGOT_NO_BUFFER, after,
                  c->after.count, text_as_literal(a, loc_text(a, c->loc)), c->kernel->name);
        arguments += c->kernel->args.count ? c->kernel->args.count : 1; /* no table is empty */
        after += c->after.count;
    }
    return close_table(t);
}

static void emit_ids(Writer *w, const BufferList *buffers)
{
    for (int i = 0; i < buffers->count; i++)
        emit_line(w, "%d,", buffers->items[i]->id);
}

static const char *emit_schedules(Writer *w, const Program *p)
{
    Arena *a = w->arena;
    const char **rows = arena_array(a, const char *, p->routines.count);

    for (int e = 0; e < p->routines.count; e++) {
        const Routine *r = &p->routines.items[e];
        const char *arguments = emit_arguments(w, r, e);
        const char *predecessors = emit_predecessors(w, r, e);
        const char *commands = emit_commands(w, r, e);
        const OpenTable ports = open_table(w, "const int", numbered(a, "port_buffers", e),
                                           r->inputs.count + r->outputs.count);

        emit_ids(w, &r->inputs);
        emit_ids(w, &r->outputs);
        rows[e] = arena_format(a, "{%s, %d, %s, %s, %s},", close_table(ports), r->commands.count,
                               commands, arguments, predecessors);
    }

    const OpenTable t = open_table(w, "const ingot_schedule", "schedules", p->routines.count);

    for (int e = 0; e < p->routines.count; e++)
        emit_line(w, "%s", rows[e]);
    return close_table(t);
}

static const char *emit_faults(Writer *w, const Program *p)
{
    Arena *a = w->arena;
    const OpenTable t = open_table(w, "const char *const", "faults", p->faults.count);

    for (int i = 0; i < p->faults.count; i++) {
        const Fault *f = &p->faults.items[i];
        const char *place = loc_text(a, f->loc);

        emit_line(w, "%s,",
                  text_as_literal(
                      a, arena_format(a, "%s%serror: %s", place, *place ? ": " : "", f->message)));
    }
    return close_table(t);
}

static const char *emit_state_buffers(Writer *w, const Program *p)
{
    const OpenTable t = open_table(w, "const int", "state_buffers", p->states.count);

    emit_ids(w, &p->states);
    return close_table(t);
}

void host_emit_tables(Writer *w, const Plan *plan, const char *name)
{
    const Program *p = plan->program;
    const Memory *bytes = &plan->memory;
    const char *signature = emit_signature(w, plan, name);
    const char *buffers = emit_buffers(w, plan);
    const char *states = emit_state_buffers(w, p);
    const char *kernels = emit_kernels(w, plan);
    const char *machines = emit_machines(w, plan, name);
    const char *schedules = emit_schedules(w, p);
    const char *faults = emit_faults(w, p);

    emit_open(w, "static const ingot_program ingot_plan =");
    emit_line(w, ".version = INGOT_PROGRAM_VERSION,");
    emit_line(w, ".signature = %s,", signature);
    emit_line(w, ".backend = &ingot_%s_backend,", p->target.kind == TARGET_CUDA ? "cuda" : "cpu");
    emit_line(w, ".fingerprint = UINT64_C(0x%016" PRIx64 "),", plan->fingerprint);
    emit_line(w, ".region_bytes = {%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "},",
              plan_weights_bytes(plan), bytes->state, bytes->arena, bytes->staging);
    emit_line(w, ".fence_bytes = %" PRId64 ",", plan->fence_bytes);
    emit_line(w, ".buffer_count = %d, .buffers = %s,", plan->buffers.count, buffers);
    emit_line(w, ".kernel_count = %d, .kernels = %s,", plan->kernels.count, kernels);
    emit_line(w, ".machine_count = %d, .machines = %s,", p->target.machine_count, machines);
    emit_line(w, ".fault_count = %d, .faults = %s,", p->faults.count, faults);
    emit_line(w, ".states = %s,", states);
    emit_line(w, ".schedules = %s,", schedules);
    emit_close(w, ";");
}
