#include "codegen/cuda/body.h"

#include "base/checked.h"
#include "target/epilogue.h"

#include <string.h>

/* A value that is loaded ahead of its use, into a member of the body's Inputs structure. */
typedef struct {
    const Expr *x;
    int member;
    bool early; /* a weight at a fixed address */
} Fetch;

typedef struct {
    const char *type;
    bool early;
} Member;

/* A body, and what it fetches. The segments of an epilogue share the members. */
typedef struct {
    const Body *body;
    int64_t first_chunk;
    bool approximate;
    const Store *staged; /* or NULL */
    List(Fetch) fetches;
    Table seen;
} Part;

typedef struct {
    Writer *w;
    const Kernel *kernel;
    const char *name; /* what the structures' names start with */
    List(Member) members;
    List(Part) parts;
    ExprList row_values; /* of an epilogue */
} Inputs;

static const char *member_type(Arena *a, const Expr *x, int lanes)
{
    if (x->kind == EX_LOAD && expr_by_lane(x))
        return arena_format(a, "Chunk<%s, %d>", print_storage_type(x->via), lanes);
    if (x->kind == EX_LOAD)
        return print_storage_type(x->via);
    return expr_by_lane(x) ? arena_format(a, "Lanes<%s, %d>", print_type(x->dtype), lanes)
                           : print_type(x->dtype);
}

static bool part_uses(const Part *part, int member)
{
    for (int i = 0; i < part->fetches.count; i++)
        if (part->fetches.items[i].member == member)
            return true;
    return false;
}

static void add_fetch(Inputs *in, Part *part, const Expr *x)
{
    Arena *a = in->w->arena;
    const char *type = member_type(a, x, part->body->lanes);
    const bool early = is_early_load(in->kernel->args.items, x);
    int member = 0;

    while (member < in->members.count &&
           (strcmp(in->members.items[member].type, type) != 0 ||
            in->members.items[member].early != early || part_uses(part, member)))
        member++;
    if (member == in->members.count)
        list_push(a, &in->members, (Member){type, early});
    list_push(a, &part->fetches, (Fetch){x, member, early});
}

/* Fetches the loads and the folds that need no result of the kernel's own. */
static void find_fetches(Inputs *in, Part *part, const Expr *x)
{
    void **seen = x ? table_slot_id(in->w->arena, &part->seen, x->id) : NULL;

    if (!seen || *seen || !x->loads || x == in->kernel->extent.live)
        return;
    *seen = part;

    const bool whole = x->kind == EX_FOLD ||
                       (x->kind == EX_LOAD &&
                        (!expr_by_lane(x) || index_is_adjacent(x->operands[0], part->body->lanes)));
    if (whole && !x->late && x->vars < VAR_BIT(VAR_LOOP))
        add_fetch(in, part, x);
    else
        for (int i = 0; i < x->operand_count; i++)
            find_fetches(in, part, x->operands[i]);
}

static bool stores_only_halves(const Kernel *k, const Body *body)
{
    for (int i = 0; i < body->stores.count; i++) {
        const int arg = body->stores.items[i].arg;

        if (!dtype_is_half(arg == NO_ARG ? DT_NONE : k->args.items[arg].dtype))
            return false;
    }
    return true;
}

/* Whether a last bit of an operand can change the result wholly. A sign is never in doubt. */
static bool is_stepwise(const Expr *x)
{
    if (x->kind != EX_MAP)
        return false;
    for (int i = 0; fns[x->fn].compares && i < x->operand_count; i++)
        if (x->operands[i]->kind == EX_CONST && !x->operands[i]->value.i)
            return false;
    return !dtype_is_float(x->dtype) || x->fn == FN_FLOOR || x->fn == FN_CEIL ||
           x->fn == FN_ROUND || fn_snaps(x->fn) || x->fn == FN_REM;
}

bool cuda_is_smooth(Arena *a, const Kernel *k, const Body *body)
{
    const ExprList all = kernel_expressions(a, k);
    const bool loops = k->kind == KERNEL_LOOP; /* any of whose locals may be inexact */
    Table inexact = {0};
    bool inexact_stage = false;

    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];
        const bool is_local = loops && x->kind == EX_LOAD && x->arg >= FIRST_LOCAL;
        bool inherits = (x->kind == EX_STAGE && inexact_stage) ||
                        ((is_local || (loops && x->kind == EX_STAGE)) && dtype_is_float(x->dtype));

        for (int j = 0; j < x->operand_count; j++)
            inherits |= table_get_id(&inexact, x->operands[j]->id) != NULL;
        if (inherits && is_stepwise(x))
            return false;
        if (dtype_is_float(x->dtype) &&
            (inherits || print_has_approximation(x, loops || k->kind == KERNEL_ATTENTION))) {
            *table_slot_id(a, &inexact, x->id) = &inexact;
            for (int j = 0; j < body->stages.count; j++)
                inexact_stage |= body->stages.items[j].value == x;
        }
    }
    return true;
}

bool cuda_may_approximate(Arena *a, const Kernel *k, const Body *body)
{
    return stores_only_halves(k, body) && cuda_is_smooth(a, k, body);
}

static void add_part(Inputs *in, const Body *body, int64_t first_chunk)
{
    Part part = {.body = body,
                 .first_chunk = first_chunk,
                 .approximate = cuda_may_approximate(in->w->arena, in->kernel, body)};

    for (int i = 0; i < in->row_values.count; i++)
        *table_slot_id(in->w->arena, &part.seen, in->row_values.items[i]->id) = in;
    for (int i = 0; i < body->stages.count; i++)
        find_fetches(in, &part, body->stages.items[i].value);
    for (int i = 0; i < body->stores.count; i++) {
        const Store *s = &body->stores.items[i];
        const Expr *roots[] = {s->guard, s->index, s->value};

        for (int j = 0; j < COUNT(roots) && !s->per_row; j++)
            find_fetches(in, &part, roots[j]);
    }
    /* Loaded after a store, a size would be worked through again for each of a thread's items. */
    for (int i = 0; in->kernel->kind == KERNEL_ROWS && i < body->watches.count; i++)
        if (!body->watches.items[i].per_row && !body->stages.count)
            find_fetches(in, &part, body->watches.items[i].value);
    list_push(in->w->arena, &in->parts, part);
}

static Printer member_printer(Writer *w, const Kernel *k, int lanes)
{
    Printer p = {.writer = w, .kernel = k, .lanes = lanes, .vector_access = true, .marks = true};

    if (k->extent.live)
        print_assume(&p, k->extent.live, extent_name(&k->extent));
    return p;
}

static Printer printer_for(const Inputs *in, const Part *part)
{
    Printer p = member_printer(in->w, in->kernel, part->body->lanes);

    p.approximate = part->approximate;
    return p;
}

Printer cuda_open_member(Writer *w, const Kernel *k, int lanes, const char *signature)
{
    emit_blank(w);
    emit_open(w, "INGOT_DEVICE %s const", signature);
    return member_printer(w, k, lanes);
}

static const char *member_text(const Inputs *in, const Fetch *f)
{
    return arena_format(in->w->arena, "in.v%d", f->member);
}

static void assume_fetches(const Inputs *in, const Part *part, Printer *p)
{
    for (int i = 0; i < part->fetches.count; i++)
        print_assume(p, part->fetches.items[i].x, member_text(in, &part->fetches.items[i]));
}

typedef enum { LOAD_WEIGHTS, LOAD_INPUTS, FINISH, STORE_STRIPS } Phase;

static void emit_finish(const Inputs *in, const Part *part, Printer *p)
{
    const Body *body = part->body;
    Writer *w = in->w;

    assume_fetches(in, part, p);
    for (int i = 0; i < in->row_values.count; i++)
        print_assume(p, in->row_values.items[i],
                     arena_format(w->arena, "context.row.values[%d]", i));
    /* Before the stores, which may replace what these read. */
    for (int i = 0; i < body->stages.count; i++) {
        emit_line(w, "float terms%d[%d];", i, body->lanes);
        print_into(p, arena_format(w->arena, "terms%d", i), body->stages.items[i].value);
        emit_line(w, "context.sums[%d] = sum_lanes(terms%d);", i, i);
    }
    p->staged = part->staged;
    print_stores(p, body, false);
}

static void emit_phase(const Inputs *in, const Part *part, Phase phase)
{
    Printer p = printer_for(in, part);

    if (phase == FINISH)
        emit_finish(in, part, &p);
    if (phase == STORE_STRIPS) {
        for (int i = 0; i < part->body->stages.count; i++)
            emit_line(in->w, "const float stage%d = sums[%d];", i, i);
        print_stores(&p, part->body, true);
    }
    for (int i = 0; phase < FINISH && i < part->fetches.count; i++) {
        const Fetch *f = &part->fetches.items[i];

        if (f->early == (phase == LOAD_WEIGHTS))
            print_fetch(&p, f->x, member_text(in, f));
    }
}

/* A function that runs one phase of whichever part the chunk lies in. */
static void emit_function(const Inputs *in, Phase phase)
{
    static const char *const signatures[] = {
        "void load_weights(%sWeights &in, Index row, Index chunk)",
        "void load_inputs(%sInputs &in, Index row, Index chunk)",
        ("void finish(const %sInputs &in, Index row, Index chunk, const Accumulator *acc, "
         "Context &context)"),
        "void store_strips(Index row, Index chunk, const float *sums)",
    };
    Writer *w = in->w;

    emit_blank(w);
    if (phase == FINISH)
        emit_line(w, "template <class Context>");
    emit_open(w, "INGOT_DEVICE %s const", arena_format(w->arena, signatures[phase], in->name));
    for (int i = in->parts.count - 1; i > 0; i--) {
        const Part *part = &in->parts.items[i];

        emit_open(w, "if (chunk >= %" PRId64 ")", part->first_chunk);
        emit_line(w, "chunk -= %" PRId64 ";", part->first_chunk);
        emit_phase(in, part, phase);
        emit_line(w, "return;");
        emit_close(w, "");
    }
    emit_phase(in, &in->parts.items[0], phase);
    emit_close(w, "");
}

static void emit_members(const Inputs *in, bool early)
{
    for (int i = 0; i < in->members.count; i++)
        if (in->members.items[i].early == early)
            emit_line(in->w, "%s v%d;", in->members.items[i].type, i);
    emit_close(in->w, ";");
}

static void emit_inputs(const Inputs *in)
{
    emit_blank(in->w);
    emit_open(in->w, "struct %sWeights", in->name);
    emit_members(in, true);
    emit_open(in->w, "struct %sInputs : %sWeights", in->name, in->name);
    emit_members(in, false);
    emit_function(in, LOAD_WEIGHTS);
    emit_function(in, LOAD_INPUTS);
}

static void emit_row_values(const Inputs *in)
{
    Printer p =
        cuda_open_member(in->w, in->kernel, 1, "void compute_row(Index row, float *values)");

    for (int i = 0; i < in->row_values.count; i++) {
        const char *value = print_uniform(&p, in->row_values.items[i]);

        emit_line(in->w, "values[%d] = %s;", i, value);
    }
    emit_close(in->w, "");
}

void cuda_emit_epilogue(Writer *w, const Kernel *k, bool staged)
{
    const Product *product = &k->product;
    Inputs in = {.w = w,
                 .kernel = k,
                 .name = "Epilogue",
                 .row_values = epilogue_row_values(w->arena, product)};

    for (int i = 0; i < product->segments.count; i++) {
        const Segment *s = &product->segments.items[i];

        add_part(&in, &s->body, s->first / product->chunk_width);
        in.parts.items[i].staged = staged ? epilogue_plain_store(k, s) : NULL;
    }
    ASSERT(in.parts.count > 0);
    emit_blank(w);
    emit_line(w, "static constexpr int row_values = %d, strip_sums = %d;", in.row_values.count,
              epilogue_strip_sums(product));
    if (in.row_values.count)
        emit_row_values(&in);
    emit_inputs(&in);
    emit_function(&in, FINISH);
    if (epilogue_strip_sums(product))
        emit_function(&in, STORE_STRIPS);
}

static void emit_stage(const Inputs *in, Printer *p, int number)
{
    const Part *part = &in->parts.items[0];
    const Stage *stage = &part->body->stages.items[number];
    const DType t = stage->value->dtype;
    const char *type = print_type(t);
    const int mark = print_mark(p);
    Writer *w = in->w;

    emit_line(w, "const auto stage%d = group.reduce(%s(%s), [](%s a, %s b) -> %s { return %s; },",
              number, type, print_constant(w->arena, t, fn_identity(stage->combine, t)), type, type,
              type, print_combine(w->arena, stage->combine, t, "a", "b"));
    emit_open(w, "  [&](const RowInputs &in, Index chunk, %s *partial)", type);
    assume_fetches(in, part, p);
    print_accumulate(p, "partial", stage->combine, stage->value);
    emit_close(w, ");");
    print_release(p, mark);
}

/* Every block computes a prologue, and the first makes its other stores. */
static void emit_prologue_results(Printer *p, const Body *body)
{
    Body others = *body;

    others.stores.items++;
    others.stores.count--;
    emit_line(p->writer, "Accumulator values[%d];", body->lanes);
    print_into(p, "values", body->stores.items[0].value);
    if (!others.stores.count)
        print_array_watches(p, body, "values");
    emit_line(p->writer, "sink(chunk, values);");
    if (others.stores.count) {
        emit_open(p->writer, "if (blockIdx.x == 0)");
        print_stores(p, &others, false);
        emit_close(p->writer, "");
    }
}

static void emit_row_results(const Inputs *in, Printer *p, bool prologue)
{
    const Part *part = &in->parts.items[0];
    const int mark = print_mark(p);

    emit_open(in->w, "group.each([&](const RowInputs &in, Index chunk)");
    assume_fetches(in, part, p);
    if (prologue)
        emit_prologue_results(p, part->body);
    else
        print_stores(p, part->body, false);
    emit_close(in->w, ");");
    print_release(p, mark);
}

void cuda_emit_rows(Writer *w, const Kernel *k, const Body *body)
{
    const bool prologue = k->kind == KERNEL_PRODUCT;
    Inputs in = {.w = w, .kernel = k, .name = "Row"};
    int per_row = 0;

    emit_blank(w);
    emit_line(w, "static constexpr Index rows = %s;", print_marked(w->arena, body->rows));
    if (body->stages.count) /* which keep a row in registers */
        emit_line(w, "static constexpr Index row_chunks = %" PRId64 ";", body->chunks);
    else
        emit_line(w, "static constexpr Index row_chunks = %s;",
                  print_marked(w->arena, body->chunks));
    emit_line(w, "static constexpr int row_lanes = %d;", body->lanes);
    add_part(&in, body, 0);
    emit_inputs(&in);

    Printer p = printer_for(&in, &in.parts.items[0]);
    p.lanes_are_rows = !prologue && body != &k->body;
    emit_blank(w);
    emit_line(w, "template <class Group%s>", prologue ? ", class Sink" : "");
    emit_open(w, "INGOT_DEVICE void run_row(Group &group, Index row%s) const",
              prologue ? ", Sink sink" : "");
    for (int i = 0; i < body->stages.count; i++)
        emit_stage(&in, &p, i);
    for (int i = 0; i < body->stores.count; i++)
        per_row += body->stores.items[i].per_row;
    if (per_row < body->stores.count)
        emit_row_results(&in, &p, prologue);
    if (per_row) {
        emit_open(w, "if (group.leads())");
        print_stores(&p, body, true);
        emit_close(w, "");
    }
    emit_close(w, "");
}
