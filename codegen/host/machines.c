/* Prints how each kernel runs on each machine: images, launch sizes and tensor maps. */
#include "codegen/host/parts.h"

#include "base/checked.h"
#include "target/cpu/cpu.h"

#define EMIT_MEMBER(w, structure, member, count)                                                   \
    do {                                                                                           \
        emit((w), " ." #member " = ");                                                             \
        EMIT_NUMBERS((w), (structure)->member, (count));                                           \
        emit((w), ",");                                                                            \
    } while (0)

static ingot_tensor_map runtime_map(const Kernel *k, const TensorMap *t)
{
    ingot_tensor_map map = {.argument = t->arg,
                            .dtype = (ingot_dtype)k->args.items[t->arg].dtype,
                            .offset_bytes = t->offset_bytes,
                            .rank = t->rank,
                            .swizzle_bytes = t->swizzle_bytes,
                            .im2col = t->im2col,
                            .tf32 = k->kind == KERNEL_PRODUCT && k->product.tf32 &&
                                    k->args.items[t->arg].dtype == DT_F32};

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

static ingot_number runtime_number(int value)
{
    uint32_t shift = 31;

    while (INT64_C(1) << (shift - 31) < value)
        shift++;
    return (ingot_number){value, (uint32_t)ceil_div(INT64_C(1) << shift, max64(value, 1)), shift};
}

ingot_code host_code(Arena *a, const Kernel *k, const Solution *s)
{
    ingot_tensor_map *maps = arena_array(a, ingot_tensor_map, s->maps.count);
    ingot_number *numbers = arena_array(a, ingot_number, s->shared.numbers.count);
    ingot_code code = {.workspace_bytes = s->workspace_bytes,
                       .symbol = s->shared.owner ? s->shared.owner->name : NULL,
                       .threads = max64(s->threads, 1),
                       .shared_bytes = s->shared_bytes,
                       .map_count = s->maps.count,
                       .maps = maps,
                       .number_count = s->shared.numbers.count,
                       .numbers = numbers,
                       .tasks = s->tasks,
                       .leads = s->divisions[PART_TRIP] != NULL};

    for (int d = 0; d < COUNT(s->grid); d++) {
        code.grid[d] = max64(s->grid[d], 1);
        code.cluster[d] = max64(s->cluster[d], 1);
    }
    for (int i = 0; i < s->maps.count; i++)
        maps[i] = runtime_map(k, &s->maps.items[i]);
    for (int i = 0; i < code.number_count; i++)
        numbers[i] = runtime_number(s->shared.numbers.items[i]);
    return code;
}

static void emit_map(Writer *w, const ingot_tensor_map *t)
{
    emit(w, "{.argument = %d, .dtype = %s, .offset_bytes = %" PRIu64 ", .rank = %d,", t->argument,
         host_dtype_tag(w->arena, (DType)t->dtype), t->offset_bytes, t->rank);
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
    emit_line(w, "%s},", t->tf32 ? " .tf32 = true," : "");
}

static const char *image_symbol(Arena *a, const Kernel *k, const Machine *m, const char *extension)
{
    return arena_format(a, "ingot_plan_%s_%s_%s", k->name, m->name, extension);
}

/* PTX lets later GPUs run a kernel, so a machine that has no successors needs none. */
static bool has_successors(const Machine *m)
{
    return !machine_has(m, FEATURE_EXACT);
}

static void emit_image(Writer *w, const Kernel *k, const Machine *m, const char *name,
                       const char *extension)
{
    Arena *a = w->arena;

    emit_line(w, "INGOT_EMBED(%s, \"%s/%s\");", image_symbol(a, k, m, extension),
              host_parts(a, name), host_image_path(a, k, m, extension));
}

static void emit_images(Writer *w, const Plan *plan, int machine, const char *name)
{
    const Machine *m = plan->program->target.machines[machine];

    for (int id = 0; id < plan->compiled.count; id++) {
        const Kernel *k = plan->compiled.items[id];

        if (kernel_code_owner(k, machine) != k)
            continue;
        emit_image(w, k, m, name, "cubin");
        if (has_successors(m))
            emit_image(w, k, m, name, "ptx");
    }
    emit_blank(w);
}

static void emit_numbers(Writer *w, const ingot_code *code)
{
    emit(w, ".number_count = %d, .numbers = (const ingot_number[]){", code->number_count);
    for (const ingot_number *n = code->numbers; n < code->numbers + code->number_count; n++)
        emit(w, "{%d, %uU, %u}, ", n->value, n->multiplier, n->shift);
    emit_line(w, "},");
}

/* `k` is the kernel whose code it is. */
static void emit_gpu_code(Writer *w, int id, const Kernel *k, const Machine *m,
                          const ingot_code *code)
{
    emit_open(w, "[%d] =", id);
    if (code->symbol)
        emit_line(w, ".symbol = \"%s\",", code->symbol);
    emit_line(w, ".cubin = %s,", image_symbol(w->arena, k, m, "cubin"));
    if (has_successors(m))
        emit_line(w, ".ptx = %s,", image_symbol(w->arena, k, m, "ptx"));
    emit(w, ".threads = %u,", code->threads);
    EMIT_MEMBER(w, code, grid, COUNT(code->grid));
    EMIT_MEMBER(w, code, cluster, COUNT(code->cluster));
    emit_blank(w);
    emit_line(w, ".shared_bytes = %u, .workspace_bytes = %" PRIu64 ",", code->shared_bytes,
              code->workspace_bytes);
    if (code->number_count)
        emit_numbers(w, code);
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
    const OpenTable t = host_table_open(
        w, "const ingot_code", host_table_name(w->arena, "code", machine), plan->compiled.count);

    for (int id = 0; id < plan->compiled.count; id++) {
        const Kernel *k = plan->compiled.items[id];
        const ingot_code code = host_code(w->arena, k, k->solutions[machine]);

        if (m->kind == TARGET_CUDA)
            emit_gpu_code(w, id, kernel_code_owner(k, machine), m, &code);
        else
            emit_line(w, "[%d] = {.tasks = %" PRId64 ", .workspace_bytes = %" PRIu64 "%s},", id,
                      code.tasks, code.workspace_bytes, code.leads ? ", .leads = true" : "");
    }
    return host_table_close(t);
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
static const char *emit_machine(Writer *w, const Plan *plan, int machine, const char *name)
{
    const Machine *m = plan->program->target.machines[machine];
    Arena *a = w->arena;

    if (m->kind == TARGET_CUDA) {
        emit_images(w, plan, machine, name);
        return arena_format(
            a,
            ".capability = %d, .exact = %s, .overlaps = %s, .bytes_per_us = %g, .flops_per_us = %g",
            m->capability, has_successors(m) ? "false" : "true",
            machine_has(m, FEATURE_OVERLAP) ? "true" : "false", m->bytes_per_us, m->flops_per_us);
    }
    emit_line(w, "extern ingot_cpu_function *const %s[];", host_cpu_table(a, name));
    emit_blank(w);
    emit_processor_check(w, m);
    return arena_format(
        a, ".functions = %s, .missing = ingot_plan_missing, .scratch_bytes = %" PRId64,
        plan->compiled.count ? host_cpu_table(a, name) : "NULL", plan->memory.thread_scratch);
}

const char *host_emit_machines(Writer *w, const Plan *plan, const char *name)
{
    const Target *target = &plan->program->target;
    const char *members[MAX_MACHINES];
    const char *code[MAX_MACHINES];

    for (int m = 0; m < target->machine_count; m++) {
        members[m] = emit_machine(w, plan, m, name);
        code[m] = emit_code(w, plan, m);
    }

    const OpenTable t =
        host_table_open(w, "const ingot_machine", "machines", target->machine_count);

    for (int m = 0; m < target->machine_count; m++) {
        emit_line(w, "{.name = \"%s\", .code = %s,", target->machines[m]->name, code[m]);
        emit_line(w, " %s},", members[m]);
    }
    return host_table_close(t);
}
