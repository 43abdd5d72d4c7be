/* Prints the members of a kernel's structure that loop.cuh calls. */
#include "base/checked.h"
#include "codegen/cuda/body.h"
#include "codegen/cuda/members.h"
#include "codegen/print_loop.h"

#define TEXT(w, ...) arena_format((w)->arena, __VA_ARGS__)

enum { MAX_EARLY_ROUNDS = 4, MAX_EARLY_LOADS = 24 }; /* of a thread; `each` unrolls so many */

typedef struct {
    Writer *writer;
    const Kernel *kernel;
    const Recurrence *recurrence;
    const Solution *solution;
    int64_t group, parts;
    LocalLayout layout;
    bool approximate; /* its products round to 16 bits, so cheaper functions will do */
    int products;     /* printed so far */
} LoopEmitter;

/* Opens a member that has the locals of a trip in scope. */
static Printer open_part(const LoopEmitter *e, const char *result, const char *name,
                         const char *more)
{
    Writer *w = e->writer;

    emit_blank(w);
    emit_line(w, "template <class Crew>");
    emit_open(w, "INGOT_DEVICE %s %s(const Crew &crew, int trip%s) const", result, name, more);
    for (int i = 0; i < e->recurrence->locals.count; i++) {
        const Local *local = &e->recurrence->locals.items[i];

        emit_line(w, "[[maybe_unused]] const auto p%d = crew.template %s<%s>(%s);", FIRST_LOCAL + i,
                  recurrence_is_factor(e->recurrence, i) ? "whole" : "local",
                  print_storage_type(local->dtype),
                  print_local_offset(w->arena, local, e->layout.places[i]));
    }
    return (Printer){.writer = w,
                     .kernel = e->kernel,
                     .lanes = 1,
                     .approximate = e->approximate,
                     .exponent = true};
}

static int open_each(Printer *p, const LoopPhase *phase)
{
    const int mark = print_mark(p);

    emit_open(p->writer, "crew.template %s<%" PRId64 ">([&](int slice, int member, int chunk%s)",
              phase->counter ? "each_by_warps" : "each", phase->body.chunks,
              phase->counter ? "" : ", int round");
    print_name_coordinates(p, phase);
    return mark;
}

static void close_each(Printer *p, int mark)
{
    emit_close(p->writer, ");");
    print_release(p, mark);
}

static void emit_stage(Printer *p, const LoopPhase *phase)
{
    Writer *w = p->writer;
    const Stage *stage = &phase->body.stages.items[0];
    const DType t = stage->value->dtype;
    const int mark = print_mark(p);

    emit_open(w, "const auto term = [&](int step) -> %s", print_type(t));
    print_assume(p, phase->counter, "step");
    emit_line(w, "return %s;", print_uniform(p, stage->value));
    emit_close(w, ";");
    print_release(p, mark);
    emit_line(w, "const auto combine = [](%s a, %s b) -> %s { return %s; };", print_type(t),
              print_type(t), print_type(t), print_combine(w->arena, stage->combine, t, "a", "b"));
    emit_line(w, "const %s stage0 = crew.template fold<%" PRId64 ">(%s(%s), term, combine);",
              print_type(t), phase->counter->high + 1, print_type(t),
              print_constant(w->arena, t, fn_identity(stage->combine, t)));
}

static const char *early_name(Writer *w, int product, int load)
{
    return TEXT(w, "early%d_%d", product, load);
}

/* The loads of a phase that need nothing of the loop but the trip's number are made before the
 * product that it follows, which hides their latency. */
static ExprList emit_early_loads(const LoopEmitter *e, Printer *p, const LoopPhase *phase)
{
    Writer *w = e->writer;
    const ExprList all = phase_expressions(w->arena, phase);
    const int64_t rounds = ceil_div(e->group * phase->body.chunks / e->parts, e->solution->threads);
    ExprList loads = {0};

    for (int i = 0; i < all.count && !phase->counter && rounds <= MAX_EARLY_ROUNDS; i++) {
        const Expr *x = all.items[i];

        if (x->kind != EX_LOAD || x->arg >= FIRST_LOCAL || x->vars >= VAR_BIT(VAR_LOOP) ||
            expr_reads_locals(w->arena, x) || (loads.count + 1) * rounds > MAX_EARLY_LOADS)
            continue;
        emit_line(w, "%s %s[%" PRId64 "];", print_storage_type(x->via),
                  early_name(w, e->products, loads.count), rounds);
        list_push(w->arena, &loads, x);
    }
    if (!loads.count)
        return loads;

    const int mark = open_each(p, phase);
    for (int i = 0; i < loads.count; i++) {
        const char *name = TEXT(w, "%s[round]", early_name(w, e->products, i));

        print_fetch(p, loads.items[i], name);
        print_assume(p, loads.items[i], name);
    }
    close_each(p, mark);
    return loads;
}

static void emit_phase(const LoopEmitter *e, Printer *p, const LoopPhase *phase, ExprList early)
{
    Writer *w = e->writer;
    const int mark = open_each(p, phase);
    bool shows = false;

    for (int i = 0; i < early.count; i++)
        print_assume(p, early.items[i], TEXT(w, "%s[round]", early_name(w, e->products - 1, i)));
    if (phase->counter)
        emit_stage(p, phase);
    print_stores(p, &phase->body, false);
    for (int i = 0; i < phase->body.stores.count; i++)
        shows |= phase->body.stores.items[i].per_row;
    if (shows) {
        emit_open(w, "if (crew.leads())");
        print_stores(p, &phase->body, true);
        emit_close(w, "");
    }
    close_each(p, mark);
}

static void emit_part(LoopEmitter *e, LoopPart part, const char *name)
{
    const PhaseList phases = e->recurrence->parts[part];
    Printer p =
        open_part(e, "void", name, part == PART_TRIP ? ", const Products<Crew> &products" : "");
    ExprList early = {0};

    for (int i = 0; i < phases.count; i++) {
        const LoopPhase *phase = &phases.items[i];

        if (phase_multiplies(phase)) {
            early = i + 1 < phases.count ? emit_early_loads(e, &p, phase + 1) : (ExprList){0};
            emit_line(e->writer, "products.product%d.multiply(crew, trip, p%d, p%d);",
                      e->products++, phase->product.a, phase->product.result);
        } else {
            emit_phase(e, &p, phase, early);
            early.count = 0;
        }
        if (part == PART_START || part == PART_TRIP)
            emit_line(e->writer, "__syncthreads();");
    }
    emit_close(e->writer, "");
}

static void emit_product_shape(const LoopEmitter *e, const TripProduct *t, int number)
{
    Writer *w = e->writer;

    emit_blank(w);
    emit_open(w, "struct Product%d", number);
    emit_size(w, "matrices", t->matrices);
    emit_size(w, "span", t->span);
    emit_size(w, "m", t->m);
    emit_size(w, "n", t->n);
    emit_size(w, "k", t->k);
    emit_size(w, "pitch", t->pitch);
    emit_line(w, "static constexpr int held = held%d, resident = resident%d, offset = offset%d;",
              number, number, number);
    emit_close(w, ";");
}

static void emit_products(const LoopEmitter *e)
{
    Writer *w = e->writer;
    const PhaseList phases = e->recurrence->parts[PART_TRIP];
    List(int) weights = {0};

    for (int i = 0; i < phases.count; i++) {
        if (phase_multiplies(&phases.items[i])) {
            emit_product_shape(e, &phases.items[i].product, weights.count);
            list_push(w->arena, &weights, phases.items[i].product.weights);
        }
    }
    emit_blank(w);
    emit_line(w, "template <class Crew>");
    emit_open(w, "struct Products");
    for (int i = 0; i < weights.count; i++)
        emit_line(w, "LoopProduct<Crew, Product%d> product%d;", i, i);
    emit_close(w, ";");
    emit_blank(w);
    emit_line(w, "template <class Crew>");
    emit_open(w, "INGOT_DEVICE void load(const Crew &crew, Products<Crew> &products) const");
    for (int i = 0; i < weights.count; i++)
        emit_line(w, "products.product%d.load(crew, p%d);", i, weights.items[i]);
    emit_close(w, "");
}

void cuda_emit_loop(Writer *w, const Kernel *k, const Solution *s)
{
    const Recurrence *r = &k->recurrence;
    const int64_t group = solution_get(s, "group"), parts = solution_get(s, "parts");
    const bool approximate = dtype_is_half(r->dtype) && cuda_is_smooth(w->arena, k, &(Body){0});
    LoopEmitter e = {.writer = w,
                     .kernel = print_with_locals(w->arena, k),
                     .recurrence = r,
                     .solution = s,
                     .group = group,
                     .parts = parts,
                     .layout = recurrence_layout(w->arena, r, group, parts),
                     .approximate = approximate};

    if (r->dtype)
        emit_types(w, r->dtype);
    emit_size(w, "bound", r->bound);
    emit_size(w, "span", r->span);
    emit_size(w, "local_bytes", e.layout.bytes);
    emit_flag(w, "skips", r->parts[PART_SKIP].count);
    emit_products(&e);
    emit_scalar(w, k, "int trips()", r->trips, NULL);

    Printer p = open_part(&e, "bool", "going", "");
    emit_line(w, "return %s;", r->going ? print_uniform(&p, r->going) : "true");
    emit_close(w, "");
    emit_part(&e, PART_START, "start");
    emit_part(&e, PART_TRIP, "make_trip");
    emit_part(&e, PART_SKIP, "skip");
    emit_part(&e, PART_END, "end");
}
