/* A CPU's loop: a function for each phase, and the lists of them that loop.h runs. */
#include "codegen/cpu/emitter.h"
#include "codegen/print_loop.h"

#define TRIP_PARAMETERS ", char *locals, int64_t trip"

/* A function's inner form takes each local as a pointer, which its outer form finds. */
typedef struct {
    Signature inner, outer;
} Forms;

static Forms forms_of(Emitter *e, const char *result)
{
    const Recurrence *r = &e->kernel->recurrence;
    const LocalLayout layout = recurrence_layout(e->arena, r, 1, 1);
    Writer parameters = {.arena = e->arena}, arguments = {.arena = e->arena};

    emit(&parameters, ", int64_t trip");
    emit(&arguments, ", trip");
    for (int i = 0; i < r->locals.count; i++) {
        const char *type = print_storage_type(r->locals.items[i].dtype);

        emit(&parameters, ", %s *restrict p%d", type, FIRST_LOCAL + i);
        emit(&arguments, ", (%s *)(locals + %s)", type,
             print_local_offset(e->arena, &r->locals.items[i], layout.places[i]));
    }
    return (Forms){{result, parameters.text, ""}, {result, TRIP_PARAMETERS, arguments.text}};
}

static void emit_phase(Emitter *e, const LoopPhase *phase, const char *role)
{
    const Forms forms = forms_of(e, "void");
    const TripProduct *t = &phase->product;
    const DType dtype = e->kernel->recurrence.dtype;
    Printer p = cpu_open(e, role, forms.inner, phase->body.lanes);

    if (phase_multiplies(phase)) {
        emit_line(e->writer,
                  "const TripProduct product = {%" PRId64 ", %" PRId64 ", %" PRId64 ", FORMAT_%s};",
                  t->m, t->n, t->k,
                  dtype == DT_F32   ? "F32"
                  : dtype == DT_F16 ? "F16"
                                    : "BF16");
        emit_line(e->writer, "trip_multiply(product, call, p%d, p%d, p%d);", t->a, t->weights,
                  t->result);
    } else {
        emit_line(e->writer, "const int64_t first = call->first, end = call->end;");
        p.kernel = print_with_locals(e->arena, e->kernel);
        print_name_coordinates(&p, phase);

        const int mark = cpu_loop(&p, "chunk", "first", "end");
        print_stores(&p, &phase->body, false);
        cpu_loop_end(&p, mark);
    }
    cpu_close(e, role, forms.outer);
}

static void emit_part(Emitter *e, LoopPart part, const char *name)
{
    const Recurrence *r = &e->kernel->recurrence;
    const PhaseList phases = r->parts[part];
    const Division *divisions = e->solution->divisions[part];

    for (int i = 0; i < phases.count; i++)
        emit_phase(e, &phases.items[i], arena_format(e->arena, "%s%d", name, i));
    emit_open(e->writer, "static const Phase %s_%s[] =", e->kernel->name, name);
    for (int i = 0; i < phases.count; i++) {
        emit_line(e->writer, "{%s_%s%d, %" PRId64 ", %" PRId64 "},", e->kernel->name, name, i,
                  divisions[i].units, divisions[i].tasks);
    }
    emit_line(e->writer, "{NULL, 0, 0},");
    emit_close(e->writer, ";");
    emit_blank(e->writer);
}

void cpu_emit_loop(Emitter *e)
{
    static const char *const parts[LOOP_PARTS] = {
        [PART_START] = "start", [PART_TRIP] = "trip", [PART_SKIP] = "skip", [PART_END] = "end"};
    static const Signature count = {"int64_t", "", ""};
    const Recurrence *r = &e->kernel->recurrence;
    const Forms condition = forms_of(e, "bool");
    Printer p = cpu_open(e, "trips", count, 1);

    emit_line(e->writer, "return %s;", print_uniform(&p, r->trips));
    cpu_close(e, "trips", count);
    p = cpu_open(e, "going", condition.inner, 1);
    emit_line(e->writer, "return %s;", r->going ? print_uniform(&p, r->going) : "true");
    cpu_close(e, "going", condition.outer);
    for (LoopPart part = 0; part <= PART_END; part++)
        emit_part(e, part, parts[part]);
    cpu_describe(e, "Loop");
    cpu_member(e, "bound", r->bound);
    cpu_member(e, "workspace", e->kernel->args.count);
    cpu_member_function(e, "trips");
    cpu_member_function(e, "going");
    for (int part = 0; part < LOOP_PARTS; part++)
        cpu_member_function(e, parts[part]);
    cpu_describe_end(e);
}
