/* The file of a plan's CPU kernels, and the frame that each of them has. */
#include "codegen/cpu/cpu.h"

#include "codegen/cpu/emitter.h"
#include "codegen/report/report.h"

#include <string.h>

/* A function is made of two: compilers trust `restrict` only on parameters, and without it they do
 * not vectorise. The inner one takes the arguments that way, and the outer one unpacks them. */
static Printer open_function(Emitter *e, const char *role, Signature signature, int lanes)
{
    const Kernel *k = e->kernel;
    Writer *w = e->writer;

    emit_line(w, "static inline %s %s_%s_with(", signature.result, k->name, role);
    w->depth += 2;
    for (int i = 0; i < k->args.count; i++) {
        const Arg *arg = &k->args.items[i];

        emit_line(w, "%s%s *restrict p%d,", arg->written ? "" : "const ",
                  print_storage_type(arg->dtype), i);
    }
    emit_line(w, "uint32_t *fault, const Call *call%s)", signature.parameters);
    w->depth -= 2;
    emit_line(w, "{");
    w->depth++;
    return (Printer){.writer = w, .kernel = k, .dialect = &cpu_dialect, .lanes = lanes};
}

Printer cpu_open(Emitter *e, const char *role, Signature signature, int lanes)
{
    const Extent *extent = &e->kernel->extent;
    Printer p = open_function(e, role, signature, lanes);

    if (extent->live)
        print_assume(&p, extent->live,
                     arena_format(e->arena, "(int32_t)call->%s", extent_name(extent)));
    return p;
}

void cpu_close(Emitter *e, const char *role, Signature signature)
{
    const Kernel *k = e->kernel;
    Writer *w = e->writer;

    emit_close(w, "");
    emit_blank(w);
    emit_open(w, "static %s %s_%s(const Call *call%s)", signature.result, k->name, role,
              signature.parameters);
    emit(w, "%s%s_%s_with(", strcmp(signature.result, "void") != 0 ? "return " : "", k->name, role);
    for (int i = 0; i < k->args.count; i++)
        emit(w, "call->args[%d], ", i);
    emit_line(w, "call->fault, call%s);", signature.arguments);
    emit_close(w, "");
    emit_blank(w);
}

int cpu_loop(Printer *p, const char *variable, const char *first, const char *end)
{
    emit_open(p->writer, "for (int64_t %s = %s; %s < %s; %s++)", variable, first, variable, end,
              variable);
    return print_mark(p);
}

void cpu_loop_end(Printer *p, int mark)
{
    print_release(p, mark);
    emit_close(p->writer, "");
}

const char *cpu_number(const Emitter *e, int64_t value)
{
    return arena_format(e->arena, "%" PRId64, value);
}

const char *cpu_define(Emitter *e, const char *name, const char *definition)
{
    void **slot = table_slot_name(e->arena, &e->defined, name);

    if (!*slot)
        emit_line(e->shared, "%s", definition);
    *slot = e;
    return name;
}

const char *cpu_zeros(Emitter *e, DType t, int64_t count)
{
    const char *name = arena_format(e->arena, "zeros_%s_%" PRId64, dtype_name(t), count);

    return cpu_define(e, name,
                      arena_format(e->arena, "static const %s %s[%" PRId64 "] = {0};",
                                   print_storage_type(t), name, count));
}

void cpu_describe(Emitter *e, const char *type)
{
    emit_open(e->writer, "static const %s %s_description =", type, e->kernel->name);
}

void cpu_member(Emitter *e, const char *name, int64_t value)
{
    emit_line(e->writer, ".%s = %" PRId64 ",", name, value);
}

void cpu_member_function(Emitter *e, const char *role)
{
    emit_line(e->writer, ".%s = %s_%s,", role, e->kernel->name, role);
}

void cpu_describe_end(Emitter *e)
{
    const char *name = e->kernel->name;
    Writer *w = e->writer;

    for (int i = 0; i < e->solution->parameters.count; i++) {
        const Parameter *p = &e->solution->parameters.items[i];

        if (strcmp(p->name, "units") != 0)
            cpu_member(e, p->name, p->value);
    }
    emit_close(w, ";");
    emit_blank(w);
    emit_open(w, "static void %s_run(const Call *call)", name);
    emit_line(w, "%s(&%s_description, call);", e->solution->family->name, name);
    emit_close(w, "");
    emit_blank(w);
}

const char *cpu_stored(const Emitter *e, DType t, const char *value)
{
    if (dtype_is_half(t))
        return arena_format(e->arena, "f32_to_%s((float)%s)", dtype_name(t), value);
    return arena_format(e->arena, "(%s)%s", print_storage_type(t), value);
}

/* Units go through the batches, or a body's or a sequence's rows, in order: only those of the live
 * ones are divided. Products and attention look after their own rows. */
static void define_live_kernel(Emitter *e, int64_t units)
{
    static const Signature signature = {"int64_t", "", ""};
    const Kernel *k = e->kernel;
    const char *live = extent_name(&k->extent);
    const bool in_order =
        k->extent.var == VAR_BATCH || (k->kind != KERNEL_PRODUCT && k->kind != KERNEL_ATTENTION);
    Printer p = open_function(e, "extent", signature, 1);

    emit_line(e->writer, "return %s;", print_uniform(&p, k->extent.live));
    cpu_close(e, "extent", signature);
    emit(e->writer, "DEFINE_LIVE_KERNEL(%s, call.%s = %s_extent(&call), ", k->name, live, k->name);
    if (in_order && units % k->extent.bound == 0)
        emit(e->writer, "call.%s * %" PRId64, live, units / k->extent.bound);
    else
        emit(e->writer, "%" PRId64, units);
    emit_line(e->writer, ", %" PRId64 ")", e->solution->scratch_bytes);
}

static void emit_kernel(Emitter *e, const Kernel *k)
{
    static void (*const emitters[])(Emitter *) = {
        [KERNEL_ROWS] = cpu_emit_rows,           [KERNEL_PRODUCT] = cpu_emit_product,
        [KERNEL_ATTENTION] = cpu_emit_attention, [KERNEL_SCAN] = cpu_emit_scan,
        [KERNEL_SORT] = cpu_emit_sort,           [KERNEL_LOOP] = cpu_emit_loop,
    };

    e->kernel = k;
    e->solution = k->solutions[0];
    emit_line(e->writer, "/* %s: %s */", k->name, kernel_summary(e->arena, k));
    emit_blank(e->writer);
    emitters[k->kind](e);
    if (k->extent.live)
        define_live_kernel(e, solution_get(e->solution, "units"));
    else
        emit_line(e->writer, "DEFINE_KERNEL(%s, %" PRId64 ", %" PRId64 ")", k->name,
                  solution_get(e->solution, "units"), e->solution->scratch_bytes);
    emit_blank(e->writer);
}

void cpu_emit_kernel(Writer *w, const Kernel *k)
{
    Writer shared = {.arena = w->arena};

    emit_kernel(&(Emitter){.arena = w->arena, .writer = w, .shared = &shared}, k);
}

static void emit_preamble(Writer *w, const Plan *plan, const Machine *m)
{
    emit_line(w, "/* Generated by Ingot: the kernels, for %s. */", m->name);
    emit_line(w, "#define VECTOR_FLOATS %d", m->vector_floats);
    emit_line(w, "#define PANEL %d", cpu_panel(m));
    emit_line(w, "#define TILE_ROWS %d", CPU_TILE_ROWS);
    emit_line(w, "#define TILE_PANELS %d", cpu_tile_columns(m) / cpu_panel(m));
    emit_blank(w);
    /* With their folder, since the program's own header may have the name of one. */
    emit_line(w, "#include \"kernels/scalar.h\"");
    emit_line(w, "#include \"kernels/vector.h\"");
    for (const Family *const *family = cpu_families; *family; family++) {
        bool used = false;

        for (int i = 0; i < plan->compiled.count; i++)
            used |= plan->compiled.items[i]->solutions[0]->family == *family;
        if (used && (*family)->file)
            emit_line(w, "#include \"kernels/%s\"", (*family)->file);
    }
    emit_blank(w);
    emit_line(w, "/* Every function is given all of its kernel's arguments and coordinates. */");
    emit_line(w, "#pragma GCC diagnostic ignored \"-Wunused-parameter\"");
    emit_line(w, "#pragma GCC diagnostic ignored \"-Wunused-variable\"");
    emit_blank(w);
}

void cpu_emit(Writer *w, const Plan *plan, const char *table)
{
    const char *const *origins = report_origins(w->arena, plan);
    Writer kernels = {.arena = w->arena};
    Emitter e = {.arena = w->arena, .writer = &kernels, .shared = w};

    emit_preamble(w, plan, plan->program->target.machines[0]);
    for (int i = 0; i < plan->compiled.count; i++) {
        emit(&kernels, "%s", origins[i]);
        emit_kernel(&e, plan->compiled.items[i]);
    }
    emit_blank(w);
    emit_bytes(w, writer_text(&kernels), kernels.length);

    emit_open(w, "KernelFunction *const %s[] =", table);
    for (int i = 0; i < plan->compiled.count; i++)
        emit_line(w, "%s_share,", plan->compiled.items[i]->name);
    if (!plan->compiled.count)
        emit_line(w, "NULL,");
    emit_close(w, ";");
}
