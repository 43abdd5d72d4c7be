/* A product's generated parts on the CPU: its operands, its epilogue and its description. */
#include "codegen/cpu/emitter.h"

enum { PREFETCHED_CHUNKS = 1024 }; /* a smaller result is likely to be in the cache */

/* How far ahead of `index` to prefetch. While a low block of rows is made column by column, the
 * next is asked for in the order of memory, which delivers it fastest. Else it is what the same row
 * will use in the next tile. */
static const char *prefetch_distance(const Emitter *e, const Body *body, int arg, const Expr *index)
{
    const Product *product = &e->kernel->product;
    const int bytes = dtype_bytes(e->kernel->args.items[arg].dtype);
    int64_t stride;

    if (e->solution->family == &cpu_gemm_family && solution_get(e->solution, "resident") &&
        index_stride(index, VAR_ROW, &stride) && stride == body->chunks * body->lanes)
        return arena_format(e->arena, "%d * gemm_ahead(row, chunk, %" PRId64 ", %" PRId64 ")",
                            body->lanes * bytes, solution_get(e->solution, "grid.block_rows"),
                            body->chunks);
    return arena_format(e->arena, "TILE_PANELS * %" PRId64,
                        (int64_t)product->layout.panel / product->chunk_width * body->lanes *
                            bytes);
}

static void emit_prefetch(Emitter *e, Printer *p, const Body *body, int arg, const Expr *index)
{
    if (index->vars & VAR_BIT(VAR_ROW))
        cpu_emit_prefetch(e, p, arg, index, prefetch_distance(e, body, arg, index));
}

/* Tiles go down the result's columns, which no hardware prefetcher follows. */
static void emit_prefetches(Emitter *e, Printer *p, const Body *body)
{
    ExprList used = {0};
    Table seen = {0};

    for (int i = 0; i < body->stores.count; i++) {
        const Store *store = &body->stores.items[i];

        if (store->arg != NO_ARG) {
            emit_prefetch(e, p, body, store->arg, store->index);
            expr_collect(e->arena, store->value, &seen, &used);
        }
    }
    for (int i = 0; i < used.count; i++)
        if (used.items[i]->kind == EX_LOAD && used.items[i]->vars < VAR_BIT(VAR_LOOP))
            emit_prefetch(e, p, body, used.items[i]->arg, used.items[i]->operands[0]);
}

/* Opens the loop over a row's chunks of the segment. */
static int open_chunks(Emitter *e, Printer *p, const Segment *segment)
{
    const int width = e->kernel->product.chunk_width;
    const char *type = print_type(expr_type(e->kernel->product.dtype));
    Writer *w = e->writer;

    ASSERT(segment->body.stages.count == 0); /* so no store is per row */
    p->lanes = segment->body.lanes;
    emit_open(w, "for (int64_t c = 0; c < PANEL; c += %d)", width);
    emit_line(w, "const int64_t chunk = (column + c) / %d - %" PRId64 ";", width,
              segment->first / width);
    emit_line(w, "const %s *const acc = (const %s *)sums + i * PANEL + c;", type, type);
    emit_line(w, "if (chunk < 0 || chunk >= %" PRId64 ")", segment->body.chunks);
    emit_line(w, "    continue;");
    return print_mark(p);
}

static int open_rows(Emitter *e, Printer *p)
{
    const int mark = cpu_loop(p, "i", "0", "rows->count");

    emit_line(e->writer, "const int64_t row = batch * %" PRId64 " + rows->first + i;",
              e->kernel->product.m);
    return mark;
}

static bool ends_chain(const Expr *x)
{
    return cpu_makes_bytes(x) ||
           (x->kind == EX_MAP && x->dtype == DT_F32 && fns[x->fn].cost >= fns[FN_DIV].cost);
}

/* Requantizing is a long chain of instructions, each waiting for the last, and a processor looks
 * ahead by about one such chain. So a product of bytes makes these values for the whole tile, each
 * before it goes on to the next. */
static ExprList tile_values(const Emitter *e, const Body *body)
{
    ExprList used = {0}, found = {0};
    Table seen = {0};

    for (int i = 0; e->solution->family == &cpu_bytes_family && i < body->stores.count; i++)
        if (body->stores.items[i].arg != NO_ARG)
            expr_collect(e->arena, body->stores.items[i].value, &seen, &used);
    for (int i = 0; i < used.count; i++) {
        const Expr *x = used.items[i];

        if (ends_chain(x) && expr_by_lane(x) && x->vars < VAR_BIT(VAR_LOOP))
            list_push(e->arena, &found, x);
    }
    return found;
}

static const char *tile_value(const Emitter *e, int number)
{
    return arena_format(e->arena, "(tile%d[i] + c)", number);
}

static void assume_tile_values(Emitter *e, Printer *p, ExprList values, int count)
{
    for (int i = 0; i < count; i++)
        print_assume(p, values.items[i], tile_value(e, i));
}

static void emit_tile_values(Emitter *e, Printer *p, const Segment *segment, ExprList values)
{
    for (int i = 0; i < values.count; i++) {
        emit_line(e->writer, "%s tile%d[BYTE_ROWS][PANEL];",
                  cpu_makes_bytes(values.items[i]) ? "int32_t" : "float", i);

        const int rows = open_rows(e, p), chunks = open_chunks(e, p, segment);
        assume_tile_values(e, p, values, i);
        print_into(p, tile_value(e, i), values.items[i]);
        cpu_loop_end(p, chunks);
        cpu_loop_end(p, rows);
    }
}

static void emit_segment(Emitter *e, Printer *p, const Segment *segment)
{
    const Body *body = &segment->body;
    const ExprList values = tile_values(e, body);

    emit_open(e->writer, "if (column + PANEL > %" PRId64 " && column < %" PRId64 ")",
              segment->first, segment->first + body->chunks * e->kernel->product.chunk_width);
    emit_tile_values(e, p, segment, values);

    const int rows = open_rows(e, p), chunks = open_chunks(e, p, segment);
    if (body->lanes >= 8 && body->rows * body->chunks >= PREFETCHED_CHUNKS &&
        e->solution->family != &cpu_dot_family)
        emit_prefetches(e, p, body);
    assume_tile_values(e, p, values, values.count);
    print_stores(p, body, false);
    cpu_loop_end(p, chunks);
    cpu_loop_end(p, rows);
    emit_close(e->writer, "");
}

static void emit_finish(Emitter *e)
{
    static const Signature signature = {
        "void", ", const Rows *restrict rows, int64_t column, const void *restrict sums",
        ", rows, column, sums"};
    const Product *product = &e->kernel->product;
    Printer p = cpu_open(e, "finish", signature, 1);

    emit_line(e->writer, "const int64_t batch = rows->batch;");
    for (int i = 0; i < product->segments.count; i++)
        emit_segment(e, &p, &product->segments.items[i]);
    cpu_close(e, "finish", signature);
}

static bool has_matrices(const Product *product)
{
    const Expr *matrix = product->b_matrix;

    return matrix && !(index_is_const(matrix) && matrix->low == 0);
}

/* Formats are named without their prefix. */
static const char *float_format(DType t)
{
    return t == DT_F32 ? "F32" : t == DT_F16 ? "F16" : "BF16";
}

static const char *weight_format(const Emitter *e)
{
    const WeightLayout *layout = &e->kernel->product.layout;

    if (layout->e4m3)
        return "E4M3";
    if (layout->bits)
        return arena_format(e->arena, "INT%d", layout->bits);
    return float_format(e->kernel->args.items[layout->codes].dtype);
}

static void describe_weights(Emitter *e)
{
    const Product *product = &e->kernel->product;
    const WeightLayout *layout = &product->layout;

    emit_open(e->writer, ".weights =");
    emit_line(e->writer, ".format = FORMAT_%s,", weight_format(e));
    cpu_member(e, "panels", ceil_div(product->n, layout->panel));
    cpu_member(e, "depth", product->k);
    cpu_member(e, "codes", layout->codes);
    cpu_member(e, "scales", layout->bits ? layout->scales : NO_ARG);
    cpu_member(e, "zeros", layout->bits ? layout->zeros : NO_ARG);
    if (layout->bits) {
        cpu_member(e, "group", layout->group);
        cpu_member(e, "groups", layout->groups);
    }
    if (has_matrices(product))
        cpu_member_function(e, "matrix");
    emit_close(e->writer, ",");
}

static void describe_grid(Emitter *e, int64_t rows)
{
    const Product *product = &e->kernel->product;
    const int64_t groups = cpu_groups_abreast(e->kernel, e->solution);

    cpu_member(e, "grid.batches", product->batch / groups);
    cpu_member(e, "grid.rows", rows);
    emit_line(e->writer, ".grid.panels = %" PRId64 " * ((%" PRId64 " + PANEL - 1) / PANEL),",
              groups, product->n);
}

static void emit_winograd(Emitter *e)
{
    const Im2col *conv = &e->kernel->product.im2col;
    const char *input = float_format(e->kernel->args.items[conv->input].dtype);
    const int taps = (int)solution_get(e->solution, "taps");
    const char *name = arena_format(e->arena, "transform%d_%s_%s", taps, input, weight_format(e));

    cpu_define(e, name,
               arena_format(e->arena, "DEFINE_TRANSFORMS(%s, %d, FORMAT_%s, FORMAT_%s)", name, taps,
                            input, weight_format(e)));
    emit_finish(e);
    cpu_describe(e, "Winograd");
    cpu_member(e, "channels", conv->channels);
    cpu_member(e, "height", conv->size[0]);
    cpu_member(e, "width", conv->size[1]);
    cpu_member(e, "top", conv->axes[0].before);
    cpu_member(e, "left", conv->axes[1].before);
    cpu_member(e, "out_height", conv->output_size[0]);
    cpu_member(e, "out_width", conv->output_size[1]);
    cpu_member(e, "input", conv->input);
    emit_line(e->writer, ".input_format = FORMAT_%s,", input);
    emit_line(e->writer, ".zeros = %s,", cpu_zeros(e, DT_F32, conv->channels));
    describe_weights(e);
    emit_line(e->writer, ".transform_input = %s_input,", name);
    emit_line(e->writer, ".transform_filters = %s_filters,", name);
    emit_line(e->writer, ".transform_output = %s_output,", name);
    describe_grid(e, cpu_winograd_squares(conv));
    cpu_member_function(e, "finish");
    cpu_describe_end(e);
}

/* The weights are the diagonals of `b`. */
static void emit_filter(Emitter *e)
{
    static const Signature signature = {"void", ", int64_t batch, float *restrict weights",
                                        ", batch, weights"};
    const Operand *b = &e->kernel->product.b;
    Printer p = cpu_open(e, "filter", signature, 1);
    const int taps = cpu_loop(&p, "chunk", "0", cpu_number(e, b->chunks));
    const int channels = cpu_loop(&p, "lane", "0", cpu_number(e, b->lanes));

    emit_line(e->writer, "const int64_t row = lane;");
    emit_line(e->writer, "weights[chunk * PANEL + lane] = %s;", print_in_lane(&p, b->value));
    cpu_loop_end(&p, channels);
    cpu_loop_end(&p, taps);
    cpu_close(e, "filter", signature);
}

static void emit_depthwise(Emitter *e)
{
    const Product *product = &e->kernel->product;
    const int64_t groups = cpu_groups_abreast(e->kernel, e->solution);

    cpu_emit_fetch(e, "a", &product->a, solution_get(e->solution, "a_run"));
    emit_filter(e);
    emit_finish(e);
    cpu_describe(e, "Depthwise");
    cpu_member(e, "group", product->n);
    cpu_member(e, "channels", groups * product->n);
    cpu_member(e, "grid.batches", product->batch / groups);
    cpu_member(e, "grid.rows", product->m);
    emit_line(e->writer, ".grid.panels = (%" PRId64 " + PANEL - 1) / PANEL,", groups * product->n);
    cpu_member_function(e, "a");
    cpu_member_function(e, "filter");
    cpu_member_function(e, "finish");
    cpu_describe_end(e);
}

static void describe_gemm(Emitter *e)
{
    const Product *product = &e->kernel->product;
    const WeightLayout *layout = &product->layout;

    cpu_describe(e, "Gemm");
    cpu_member(e, "n", product->n);
    cpu_member(e, "depth", product->k);
    describe_grid(e, product->m);
    if (cpu_reads_panels(e->kernel) && e->kernel->args.items[layout->codes].dtype != DT_F32)
        emit_line(e->writer, ".unpack = unpack_%s,",
                  layout->e4m3   ? "e4m3"
                  : layout->bits ? "quantized"
                                 : "halves");
}

static void describe_gemv(Emitter *e)
{
    const int rows = (int)e->kernel->product.m;
    const int bits = e->kernel->product.layout.bits;
    const int planes = (int)solution_get(e->solution, "planes");
    const char *format = weight_format(e);
    Arena *a = e->arena;
    const char *name = arena_format(a, "stream_%dx%d_%s", rows, planes, format);

    cpu_define(e, name,
               planes
                   ? arena_format(a, "DEFINE_CODE_STREAM(%s, %d, %d, %d)", name, rows, planes, bits)
                   : arena_format(a, "DEFINE_FLOAT_STREAM(%s, %d, FORMAT_%s)", name, rows, format));
    cpu_describe(e, "Gemv");
    cpu_member(e, "m", rows);
    emit_line(e->writer, ".stream = %s,", name);
    if (planes)
        emit_line(e->writer, ".make_planes = gemv_make_planes,");
}

static void describe_bytes(Emitter *e)
{
    const Product *product = &e->kernel->product;

    cpu_describe(e, "Bytes");
    cpu_member(e, "n", product->n);
    cpu_member(e, "depth", product->k);
    describe_grid(e, product->m);
    cpu_member(e, "a_signed", product->a.format.code == CODE_I8);
    if (product->b_is_weight)
        cpu_member(e, "weights", product->layout.codes);
    if (has_matrices(product))
        cpu_member_function(e, "matrix");
}

static void describe_dot(Emitter *e)
{
    const Product *product = &e->kernel->product;
    const DType t = expr_type(product->dtype);
    const char *name = arena_format(e->arena, "dot_%s", dtype_name(t));
    const char *sign = dtype_is_signed(t) ? "u" : "";

    cpu_define(e, name, arena_format(e->arena, "DEFINE_DOT(%s, %s%s)", name, sign, print_type(t)));
    cpu_describe(e, "Dot");
    cpu_member(e, "m", product->m);
    cpu_member(e, "n", product->n);
    cpu_member(e, "depth", product->k);
    cpu_member(e, "element_bytes", dtype_bytes(t));
    emit_line(e->writer, ".dot = %s,", name);
}

void cpu_emit_product(Emitter *e)
{
    const Product *product = &e->kernel->product;
    const Family *family = e->solution->family;
    const bool bytes = family == &cpu_bytes_family;
    const bool panels = cpu_reads_panels(e->kernel) || (bytes && product->b_is_weight);

    if (family == &cpu_winograd_family) {
        emit_winograd(e);
        return;
    }
    if (family == &cpu_depthwise_family) {
        emit_depthwise(e);
        return;
    }
    if (product->prologue.stores.count)
        cpu_emit_prologue(e, "a");
    else if ((family == &cpu_gemm_family || bytes) && solution_get(e->solution, "a_cut"))
        cpu_emit_cut_fetch(e, "a", &product->a, solution_get(e->solution, "a_run"));
    else
        cpu_emit_fetch(e, "a", &product->a,
                       family == &cpu_gemv_family ? 0 : solution_get(e->solution, "a_run"));
    if (!panels)
        cpu_emit_fetch(e, "b", &product->b, solution_get(e->solution, "b_run"));
    else if (has_matrices(product))
        cpu_emit_batch_value(e, "matrix", product->b_matrix);
    emit_finish(e);

    if (family == &cpu_gemm_family)
        describe_gemm(e);
    else if (family == &cpu_gemv_family)
        describe_gemv(e);
    else if (bytes)
        describe_bytes(e);
    else
        describe_dot(e);
    cpu_member_function(e, "a");
    if (!panels)
        cpu_member_function(e, "b");
    else if (!bytes)
        describe_weights(e);
    cpu_member_function(e, "finish");
    cpu_describe_end(e);
}
