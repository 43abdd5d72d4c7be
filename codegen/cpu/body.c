/* Loops around a CPU kernel's expressions: stages, operands, bodies, scans and sort keys. */
#include "codegen/cpu/emitter.h"

enum {
    STAGE_ELEMENTS = 1024, /* reduced at a time, which also keeps long sums accurate */
    UNROLLED_RUNS = 9,
};

static const Signature run_signature = {"void", "", ""};
static const Signature fetch_signature = {
    "void", ", Rows rows, void *restrict buffer, const void **restrict table",
    ", rows, buffer, table"};

static const char *define_reduction(Emitter *e, Fn combine, DType t)
{
    Arena *a = e->arena;
    const char *name = arena_format(a, "reduce_%s_%s", fns[combine].name, dtype_name(t));

    return cpu_define(e, name,
                      arena_format(a, "DEFINE_REDUCTION(%s, %s, %s, %s)", name, print_type(t),
                                   print_constant(a, t, fn_identity(combine, t)),
                                   print_combine(a, combine, t, "left", "right")));
}

/* Computes chunks [first, end) of `x` into the array `to`. */
static void emit_chunks(Emitter *e, Printer *p, const Expr *x, const char *to, const char *first,
                        const char *end)
{
    const int mark = cpu_loop(p, "chunk", first, end);

    emit_line(e->writer, "%s *const lanes = %s + (chunk - %s) * %d;", print_type(x->dtype), to,
              first, p->lanes);
    print_into(p, "lanes", x);
    cpu_loop_end(p, mark);
}

void cpu_emit_stages(Emitter *e, Printer *p, const Body *body)
{
    const int64_t step = max64(min64(body->chunks, STAGE_ELEMENTS / body->lanes), 1);
    Writer *w = e->writer;

    for (int i = 0; i < body->stages.count; i++) {
        const Stage *stage = &body->stages.items[i];
        const DType t = stage->value->dtype;
        const char *reduce = define_reduction(e, stage->combine, t);

        emit_line(w, "%s stage%d = %s;", print_type(t), i,
                  print_constant(e->arena, t, fn_identity(stage->combine, t)));
        emit_open(w, "for (int64_t start = 0; start < %" PRId64 "; start += %" PRId64 ")",
                  body->chunks, step);
        emit_line(w, "const int64_t stop = lesser(start + %" PRId64 ", %" PRId64 ");", step,
                  body->chunks);
        emit_line(w, "%s terms[%" PRId64 "];", print_type(t), step * body->lanes);
        emit_chunks(e, p, stage->value, "terms", "start", "stop");
        emit_line(w, "stage%d = %s_pair(stage%d, %s(terms, (stop - start) * %d));", i, reduce, i,
                  reduce, body->lanes);
        emit_close(w, "");
    }
}

/* Opens a Fetch and its loop over `i`, for which `row` is `first_row` + i. */
static Printer open_fetch(Emitter *e, const char *role, int lanes, const char *first_row)
{
    const Printer p = cpu_open(e, role, fetch_signature, lanes);

    emit_line(e->writer, "const int64_t batch = rows.batch, head = rows.head;");
    emit_open(e->writer, "for (int64_t i = 0; i < rows.count; i++)");
    emit_line(e->writer, "const int64_t row = %s + i;", first_row);
    return p;
}

static void close_fetch(Emitter *e, const char *role)
{
    emit_close(e->writer, "");
    cpu_close(e, role, fetch_signature);
}

static void emit_computed_row(Emitter *e, Printer *p, const Expr *x, int64_t chunks)
{
    const char *type = print_type(x->dtype);

    emit_line(e->writer, "%s *const values = (%s *)buffer + i * %" PRId64 ";", type, type,
              chunks * p->lanes);
    emit_chunks(e, p, x, "values", "0", cpu_number(e, chunks));
    emit_line(e->writer, "table[i] = values;");
}

static void emit_widened_row(Emitter *e, Printer *p, const Operand *x)
{
    const int64_t length = x->chunks * x->lanes;

    emit_line(e->writer, "const int64_t chunk = 0;");
    emit_line(e->writer, "float *const values = (float *)buffer + i * %" PRId64 ";", length);
    emit_line(e->writer, "widen_%s_row(values, &p%d[%s], %" PRId64 ");",
              dtype_name(e->kernel->args.items[x->arg].dtype), x->arg, print_uniform(p, x->index),
              length);
    emit_line(e->writer, "table[i] = values;");
}

/* Unrolled, a short loop over a row's runs has no divisions left. */
static int open_runs(Emitter *e, Printer *p, int64_t runs)
{
    if (runs > 1 && runs <= UNROLLED_RUNS)
        emit_line(e->writer, "UNROLLED");
    return cpu_loop(p, "run", "0", cpu_number(e, runs));
}

static void emit_addresses(Emitter *e, Printer *p, const Operand *x, int64_t run)
{
    const int64_t runs = x->chunks * x->lanes / run;
    const int mark = open_runs(e, p, runs);
    const char *address;

    emit_line(e->writer, "const int64_t chunk = run * %" PRId64 ";", run / x->lanes);
    address = arena_format(e->arena, "&p%d[%s]", x->arg, print_uniform(p, x->index));
    if (x->valid)
        address = arena_format(
            e->arena, "%s ? %s : %s", print_uniform(p, x->valid), address,
            cpu_zeros(e, x->value->dtype, run * cpu_groups_abreast(e->kernel, e->solution)));
    emit_line(e->writer, "table[i * %" PRId64 " + run] = %s;", runs, address);
    cpu_loop_end(p, mark);
}

/* A run is whole if both of its ends are valid. The others get no address. */
static void emit_whole_runs(Emitter *e, Printer *p, const Operand *x, int64_t runs)
{
    const int64_t chunks = x->chunks / runs;
    Writer *w = e->writer;
    const int outer = open_runs(e, p, runs);

    emit_line(w, "bool whole = true;");
    emit_line(w, "UNROLLED");

    const int ends = cpu_loop(p, "end", "0", "2");

    emit_line(w, "const int64_t chunk = run * %" PRId64 " + (1 - end) * %" PRId64 ";", chunks,
              chunks - 1);
    emit_line(w, "whole &= %s;", print_uniform(p, x->valid));
    emit_line(w, "table[i * %" PRId64 " + run] = whole ? &p%d[%s] : NULL;", runs, x->arg,
              print_uniform(p, x->index));
    cpu_loop_end(p, ends);
    cpu_loop_end(p, outer);
}

void cpu_emit_cut_fetch(Emitter *e, const char *role, const Operand *x, int64_t run)
{
    const int64_t runs = x->chunks * x->lanes / run, chunks = run / x->lanes;
    const char *type = print_type(x->value->dtype);
    Writer *w = e->writer;
    Printer p = open_fetch(e, role, x->lanes, "rows.first");

    emit_whole_runs(e, &p, x, runs);

    const int mark = cpu_loop(&p, "run", "0", cpu_number(e, runs));

    emit_line(w, "const int64_t place = i * %" PRId64 " + run;", runs);
    emit_line(w, "if (table[place])");
    emit_line(w, "    continue;");
    emit_line(w, "const int64_t first = run * %" PRId64 ", end = first + %" PRId64 ";", chunks,
              chunks);
    emit_line(w, "%s *const values = (%s *)buffer + place * %" PRId64 ";", type, type, run);
    emit_chunks(e, &p, x->value, "values", "first", "end");
    emit_line(w, "table[place] = values;");
    cpu_loop_end(&p, mark);
    close_fetch(e, role);
}

void cpu_emit_fetch(Emitter *e, const char *role, const Operand *x, int64_t run)
{
    Printer p = open_fetch(e, role, x->lanes, "rows.first");

    if (run)
        emit_addresses(e, &p, x, run);
    else if (!x->valid && (cpu_row_run(e->kernel, x, DT_F16) || cpu_row_run(e->kernel, x, DT_BF16)))
        emit_widened_row(e, &p, x);
    else
        emit_computed_row(e, &p, x->value, x->chunks);
    close_fetch(e, role);
}

void cpu_emit_prologue(Emitter *e, const char *role)
{
    const Product *product = &e->kernel->product;
    const Body *body = &product->prologue;
    Printer p = open_fetch(e, role, body->lanes,
                           arena_format(e->arena, "batch * %" PRId64 " + rows.first", product->m));

    cpu_emit_stages(e, &p, body);
    emit_computed_row(e, &p, body->stores.items[0].value, body->chunks);
    close_fetch(e, role);
}

void cpu_emit_batch_value(Emitter *e, const char *role, const Expr *x)
{
    static const Signature signature = {"int64_t", ", int64_t batch", ", batch"};
    Printer p = cpu_open(e, role, signature, 1);

    emit_line(e->writer, "return %s;", print_uniform(&p, x));
    cpu_close(e, role, signature);
}

static bool has_stores(const Body *body, bool per_row)
{
    for (int i = 0; i < body->stores.count; i++)
        if (body->stores.items[i].per_row == per_row)
            return true;
    return false;
}

void cpu_emit_prefetch(Emitter *e, Printer *p, int arg, const Expr *index, const char *bytes)
{
    const int lanes = p->lanes, mark = print_mark(p);

    if (index->loads || !index_is_adjacent(index, lanes))
        return;
    emit_open(e->writer, "for (int64_t lane = 0, at[1]; lane < %d; lane += CACHE_LINE / %d)", lanes,
              dtype_bytes(e->kernel->args.items[arg].dtype));
    p->lanes = 1;
    print_into(p, "at", index);
    p->lanes = lanes;
    emit_line(e->writer, "prefetch_far(p%d + at[0], %s);", arg, bytes);
    cpu_loop_end(p, mark);
}

/* Among many streams of loads, the hardware loses that of the stores, which then wait. */
static void emit_store_prefetches(Emitter *e, Printer *p, const Body *body)
{
    for (int i = 0; i < body->stores.count && solution_get(e->solution, "ahead"); i++) {
        const Store *s = &body->stores.items[i];

        if (s->arg != NO_ARG && !s->per_row)
            cpu_emit_prefetch(e, p, s->arg, s->index,
                              cpu_number(e, solution_get(e->solution, "ahead")));
    }
}

void cpu_emit_rows(Emitter *e)
{
    const Body *body = &e->kernel->body;
    const int64_t piece = solution_get(e->solution, "piece");
    const int64_t pieces = max64(ceil_div(body->chunks, piece), 1);
    Writer *w = e->writer;
    const StretchList stretches = e->solution->family == &cpu_stretch_family
                                      ? cpu_stretches(e->arena, e->kernel)
                                      : (StretchList){0};
    Printer p = cpu_open(e, "run", run_signature, body->lanes);

    cpu_declare_stretches(e, stretches);

    const int unit = cpu_loop(&p, "unit", "call->first", "call->end");

    emit_line(w, "const int64_t row = %s;",
              cpu_row_in_turn(e, stretches, arena_format(e->arena, "unit / %" PRId64, pieces)));
    emit_line(w, "const int64_t first = unit %% %" PRId64 " * %" PRId64 ";", pieces, piece);
    emit_line(w, "const int64_t end = lesser(first + %" PRId64 ", %" PRId64 ");", piece,
              body->chunks);
    cpu_start_stretches(e, &p, stretches);
    cpu_emit_stages(e, &p, body);
    if (has_stores(body, false)) {
        const int mark = cpu_loop(&p, "chunk", "first", "end");

        emit_store_prefetches(e, &p, body);
        cpu_load_stretches(e, &p, stretches);
        print_stores(&p, body, false);
        cpu_loop_end(&p, mark);
    }
    if (has_stores(body, true)) {
        emit_open(w, "if (first == 0)");
        print_stores(&p, body, true);
        emit_close(w, "");
    }
    cpu_loop_end(&p, unit);
    cpu_close(e, "run", run_signature);
}

/* A running sum of floats is kept in f64, or a long one would stop growing. */
void cpu_emit_scan(Emitter *e)
{
    const Sequence *q = &e->kernel->sequence;
    const DType t = q->combine == FN_ADD && dtype_is_float(q->x->dtype) ? DT_F64 : q->x->dtype;
    Writer *w = e->writer;
    Printer p = cpu_open(e, "run", run_signature, 1);
    const int row = cpu_loop(&p, "row", "call->first", "call->end");

    emit_line(w, "%s running = %s;", print_type(t),
              print_constant(e->arena, t, fn_identity(q->combine, t)));

    const int chunk = cpu_loop(&p, "chunk", "0", cpu_number(e, q->keep));

    emit_line(w, "running = %s;",
              print_combine(e->arena, q->combine, t, "running", print_uniform(&p, q->x)));
    emit_line(w, "p%d[row * %" PRId64 " + chunk] = %s;", q->output, q->keep,
              cpu_stored(e, e->kernel->args.items[q->output].dtype, "running"));
    cpu_loop_end(&p, chunk);
    cpu_loop_end(&p, row);
    cpu_close(e, "run", run_signature);
}

static const char *sort_key(const Emitter *e, DType t, const char *value)
{
    if (dtype_is_float(t))
        return arena_format(e->arena, "sort_key_%s(%s)", dtype_name(t), value);
    if (dtype_is_signed(t))
        return arena_format(e->arena, "sort_key_signed(%s, %d)", value, dtype_bytes(t));
    return value;
}

void cpu_emit_sort(Emitter *e)
{
    static const Signature signature = {"void", ", int64_t row, uint64_t *restrict keys",
                                        ", row, keys"};
    const Sequence *q = &e->kernel->sequence;
    Printer p = cpu_open(e, "keys", signature, 1);
    const int mark = cpu_loop(&p, "chunk", "0", cpu_number(e, q->length));

    emit_line(e->writer, "keys[chunk] = %s;", sort_key(e, q->x->dtype, print_uniform(&p, q->x)));
    cpu_loop_end(&p, mark);
    cpu_close(e, "keys", signature);

    cpu_describe(e, "Sort");
    cpu_member(e, "length", q->length);
    cpu_member(e, "keep", q->keep);
    cpu_member(e, "key_bytes", dtype_bytes(q->x->dtype));
    cpu_member(e, "descending", q->descending);
    cpu_member(e, "output", q->output);
    cpu_member_function(e, "keys");
    cpu_describe_end(e);
}
