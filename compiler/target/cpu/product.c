/* The CPU families for products: cpu_gemm, cpu_winograd, cpu_depthwise, cpu_gemv, cpu_bytes and
 * cpu_dot. */
#include "target/cpu/families.h"

enum {
    SLICE_BYTES = 24 << 10,        /* of a panel that is unpacked, into the first-level cache */
    WEIGHT_SLICE_BYTES = 64 << 10, /* of one that is read in place, mostly from the second */
    BLOCK_TILES = 24,              /* enough to pay for bringing a slice in */
    BLOCK_BYTES = 2 << 20, /* the most scratch for computed rows of `a`, unless one tile needs it */
    SHORTEST_RUN = 8,      /* below it, following addresses costs more than copying */
    ADDRESS_CYCLES = 4,    /* of finding one run */
    STREAM_BYTES_PER_CYCLE = 6,
    RESIDENT_BYTES = 256 << 10,
    MANY_ROWS = 1024,
    LOW_BLOCK_TILES = 4,
    LONGEST_SPAN = 128,
    FLOAT_STREAMS = 6,
    CODE_STREAMS = 2, /* codes take longer to multiply than to read */
    DOT_ROWS = 16,
    BYTE_TILE_ROWS = 5,
    BYTE_SLICE_BYTES = 16 << 10,
    BYTE_BLOCK_TILES = 32,
    BYTE_BLOCK_BYTES = 384 << 10, /* of rows of `a`, which stay in the second-level cache */
    WINOGRAD_POINTS = 6,          /* along one axis */
    /* Winograd's transforms of one filter, and of one channel of a square, in multiply-adds. */
    FILTER_TERMS = 300,
    INPUT_TERMS = 400,
};

/* Every thread repeats a prologue, so it pays only while it is less work than meeting once more. */
bool cpu_takes_prologue(const Machine *m, const Product *p)
{
    (void)m;
    return p->m <= CPU_GEMV_ROWS;
}

bool cpu_reads_panels(const Kernel *k)
{
    const Product *p = &k->product;

    if (!p->b_is_weight || !p->layout.panel || expr_type(p->dtype) != DT_F32)
        return false;
    return p->layout.bits || expr_type(k->args.items[p->layout.codes].dtype) == DT_F32;
}

static double weight_bits(const Kernel *k)
{
    const WeightLayout *layout = &k->product.layout;

    return layout->bits ? layout->bits : 8 * dtype_bytes(k->args.items[layout->codes].dtype);
}

static double reading_cycles(double bytes)
{
    return bytes / STREAM_BYTES_PER_CYCLE;
}

/* Of bringing one weight from memory to a tile. */
static double weight_cycles(const Kernel *k)
{
    return reading_cycles(weight_bits(k) / 8) + 0.25;
}

/* Whether a convolution's `a` is a view of a dense input of this type. */
static bool reads_pixels(const Kernel *k, DType type)
{
    const Product *p = &k->product;
    int64_t depth = p->im2col.channels;

    for (int i = 0; i < p->im2col.spatial; i++)
        depth *= p->im2col.axes[i].taps;
    return p->im2col.spatial && p->im2col.input != NO_ARG && depth == p->k &&
           k->args.items[p->im2col.input].dtype == type;
}

/* The elements of `a` that lie together: a row, or a convolution's channels at one tap. If those
 * are few, it is all the taps of the last axis, although padding cuts some such runs. */
static int64_t a_run(const Kernel *k, DType type, bool *cut)
{
    const Product *p = &k->product;
    const int64_t row = p->prologue.stores.count ? 0 : cpu_row_run(k, &p->a, type);

    *cut = false;
    if (row || !reads_pixels(k, type))
        return row;
    if (p->im2col.channels >= SHORTEST_RUN)
        return p->im2col.channels;
    if (p->batch > 1) /* other groups' channels lie between the taps */
        return 0;

    const WindowAxis *last = &p->im2col.axes[p->im2col.spatial - 1];
    const int64_t run = last->taps * p->im2col.channels;

    if (last->dilation != 1 || run < SHORTEST_RUN)
        return 0;
    *cut = p->a.valid != NULL;
    return run;
}

/* A group's run follows that of the one before it, if both are read where they lie. */
static int64_t groups_abreast(const Kernel *k, int64_t run)
{
    const Product *p = &k->product;

    return reads_pixels(k, DT_F32) && run == p->im2col.channels ? p->batch : 1;
}

int64_t cpu_groups_abreast(const Kernel *k, const Solution *s)
{
    if (s->family != &cpu_gemm_family && s->family != &cpu_depthwise_family)
        return 1;
    return groups_abreast(k, solution_get(s, "a_run"));
}

/* Whether so many bytes of weights need no prefetching: they stay in the second-level cache, or in
 * the third while there are rows enough to make their first arrival count for nothing. */
static bool stays_in_cache(const Product *p, int64_t bytes)
{
    return bytes <= (p->m >= MANY_ROWS ? 4 : 1) * RESIDENT_BYTES;
}

/* A tall block pays for bringing in `b`. If that stays in the cache anyway, a low one does better,
 * since it completes each row of the result sooner. `resident_bytes` is 0 if it does not. */
static int64_t block_tiles(const Product *p, bool computed, int64_t resident_bytes)
{
    const int64_t tile_bytes = CPU_TILE_ROWS * p->k * CPU_FLOAT_BYTES;

    if (resident_bytes)
        return resident_bytes <= RESIDENT_BYTES ? LOW_BLOCK_TILES : 2 * LOW_BLOCK_TILES;
    return computed ? max64(min64(BLOCK_TILES, BLOCK_BYTES / tile_bytes), 1) : BLOCK_TILES;
}

/* What threads arrange themselves by; see Grid in share.h. */
typedef struct {
    int64_t rows, block_rows;
    double unit_cycles, row_cycles, panel_cycles;
} Grid;

static void divide_grid(Arena *a, const Machine *m, const Product *p, Solution *s, Grid g,
                        double cycles)
{
    solution_set(a, s, "grid.block_rows", g.block_rows);
    solution_set(a, s, "grid.unit_cycles", (int64_t)g.unit_cycles + 1);
    solution_set(a, s, "grid.row_cycles", (int64_t)g.row_cycles);
    solution_set(a, s, "grid.panel_cycles", (int64_t)g.panel_cycles);
    cpu_divide(a, s,
               p->batch * ceil_div(g.rows, CPU_TILE_LEAST_ROWS) * ceil_div(p->n, cpu_panel(m)),
               cycles);
}

static void propose_gemm(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (expr_type(p->dtype) != DT_F32 || p->im2col.depthwise)
        return;

    const int panel = cpu_panel(m);
    const int columns = cpu_tile_columns(m);
    const bool panels = cpu_reads_panels(k);
    bool cut;
    const int64_t run = a_run(k, DT_F32, &cut);
    const bool computed = !run || cut;
    const int64_t b_run = panels ? 0 : cpu_row_run(k, &p->b, DT_F32);
    const bool in_place = panels && weight_bits(k) == 32;
    const int64_t bytes = groups_abreast(k, run) * p->n * p->k * CPU_FLOAT_BYTES;
    const bool resident = in_place && stays_in_cache(p, bytes);
    const int64_t rows =
        min64(p->m, block_tiles(p, computed, resident ? bytes : 0) * CPU_TILE_ROWS);
    const int64_t deepest =
        (in_place ? WEIGHT_SLICE_BYTES : SLICE_BYTES) / (columns * CPU_FLOAT_BYTES);
    const int64_t slice = round_up(ceil_div(p->k, ceil_div(p->k, deepest)), 16);
    const double b_elements = (double)p->batch * (double)round_up(p->n, panel) * (double)p->k;
    const double b_cycles = panels ? weight_cycles(k) : 1;
    const double panel_elements = (double)panel * (double)p->k;
    const Grid grid = {
        .rows = p->m,
        .block_rows = rows,
        .unit_cycles = cpu_product_cycles(m, panel_elements),
        .row_cycles = reading_cycles((double)p->k * CPU_FLOAT_BYTES),
        .panel_cycles = panel_elements * b_cycles,
    };
    Solution *s = solution_add(a, list, &cpu_gemm_family);

    solution_set(a, s, "slice", slice);
    solution_set(a, s, "a_run", run);
    solution_set(a, s, "a_cut", cut);
    solution_set(a, s, "b_run", b_run);
    solution_set(a, s, "resident", resident && p->m > rows);
    cpu_reserve(s, rows * (run ? p->k / run : 1), CPU_POINTER_BYTES);
    cpu_reserve(s, computed ? rows * p->k : 0, CPU_FLOAT_BYTES);
    cpu_reserve(s, columns, CPU_POINTER_BYTES);
    cpu_reserve(s, panels || b_run ? 0 : min64(columns, p->n) * p->k, CPU_FLOAT_BYTES);
    cpu_reserve(s, in_place ? 0 : slice * columns, CPU_FLOAT_BYTES);
    cpu_reserve(s, (rows + CPU_TILE_LEAST_ROWS) * columns, CPU_FLOAT_BYTES);
    divide_grid(a, m, p, s, grid, b_elements * (cpu_product_cycles(m, (double)p->m) + b_cycles));
}

/* With fewer channels, the transforms cost more than they save. */
static bool suits_winograd(const Machine *m, const Kernel *k)
{
    const Product *p = &k->product;
    const Im2col *conv = &p->im2col;

    if (conv->spatial != 2 || conv->input == NO_ARG || p->batch > 1)
        return false;

    const int64_t taps = conv->axes[0].taps;

    if (!cpu_reads_panels(k) || p->layout.bits || taps < 2 || taps > 3)
        return false;
    for (int i = 0; i < 2; i++)
        if (conv->axes[i].taps != taps || conv->axes[i].stride != 1 || conv->axes[i].dilation != 1)
            return false;
    return conv->channels >= 32 && conv->channels % m->vector_floats == 0 && p->n >= 32 &&
           p->k == taps * taps * conv->channels && dtype_is_float(k->args.items[conv->input].dtype);
}

int64_t cpu_winograd_squares(const Im2col *conv)
{
    const int64_t side = WINOGRAD_POINTS + 1 - conv->axes[0].taps;

    return conv->images * ceil_div(conv->output_size[0], side) *
           ceil_div(conv->output_size[1], side);
}

int cpu_error_reach(const Solution *s)
{
    return s->family == &cpu_winograd_family ? WINOGRAD_POINTS - (int)solution_get(s, "taps") : 0;
}

static void propose_winograd(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    enum {
        POINTS = WINOGRAD_POINTS * WINOGRAD_POINTS,
        PLANE_GAP = 16,
        INPUT_BYTES = 768 << 10,
        MOST_TILES = 5
    };
    const Product *p = &k->product;

    if (!suits_winograd(m, k))
        return;

    const int panel = cpu_panel(m);
    const int columns = cpu_tile_columns(m);
    const int64_t channels = p->im2col.channels, taps = p->im2col.axes[0].taps;
    const double filter_cycles = (double)(taps * taps) * weight_cycles(k);
    const int64_t squares = cpu_winograd_squares(&p->im2col);
    const int64_t tile_bytes = POINTS * CPU_TILE_ROWS * channels * CPU_FLOAT_BYTES;
    const int64_t rows =
        min64(squares, min64(max64(INPUT_BYTES / tile_bytes, 3), MOST_TILES) * CPU_TILE_ROWS);
    const int64_t slice = ceil_div(channels, ceil_div(channels, 128));
    const double panel_filters = (double)panel * (double)channels;
    const double terms =
        1.3 * POINTS * (double)squares + FILTER_TERMS * (double)ceil_div(squares, rows);
    const Grid grid = {
        .rows = squares,
        .block_rows = rows,
        .unit_cycles = panel_filters * cpu_product_cycles(m, POINTS),
        .row_cycles = (double)channels *
                      (cpu_product_cycles(m, INPUT_TERMS) + reading_cycles(16 * CPU_FLOAT_BYTES)),
        .panel_cycles = panel_filters * (cpu_product_cycles(m, FILTER_TERMS) + filter_cycles),
    };
    Solution *s = solution_add(a, list, &cpu_winograd_family);

    solution_set(a, s, "taps", taps);
    solution_set(a, s, "slice", slice);
    cpu_reserve(s, POINTS * (rows * channels + PLANE_GAP), CPU_FLOAT_BYTES);
    cpu_reserve(s, columns / panel * WINOGRAD_POINTS * (slice * panel + PLANE_GAP),
                CPU_FLOAT_BYTES);
    cpu_reserve(s, POINTS * ((rows + CPU_TILE_LEAST_ROWS) | 1) * columns, CPU_FLOAT_BYTES);
    divide_grid(a, m, p, s, grid,
                (double)ceil_div(p->n, panel) * panel_filters *
                    (cpu_product_cycles(m, terms) + filter_cycles));
}

/* A group is a panel, or half of one. Tiles pay where many windows use each pixel, and several
 * panels use each address. */
int cpu_channels_abreast(const Machine *m, Shape x, Shape result, int64_t taps, bool turned)
{
    enum { LEAST_USES = 10, LEAST_CHANNELS = 32 };
    const int64_t channels = shape_last(x), group = gcd64(channels, cpu_panel(m));
    const double uses = (double)taps * (double)shape_count(result) / (double)shape_count(x);

    if (group < max64(SHORTEST_RUN, m->vector_floats) ||
        shape_count(result) < CPU_TILE_ROWS * channels)
        return 0;
    return turned || (uses >= LEAST_USES && channels >= LEAST_CHANNELS) ? (int)group : 0;
}

static void propose_depthwise(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (!p->im2col.depthwise)
        return;

    const int64_t taps = p->k / p->n, run = reads_pixels(k, DT_F32) ? p->n : 0;
    const int64_t rows = min64(p->m, LOW_BLOCK_TILES * CPU_TILE_ROWS);
    const Grid grid = {
        .rows = p->m,
        .block_rows = rows,
        .unit_cycles = 2 * cpu_product_cycles(m, (double)p->k), /* each term is a load too */
        .row_cycles = (double)(taps * ADDRESS_CYCLES),
    };
    Solution *s = solution_add(a, list, &cpu_depthwise_family);

    solution_set(a, s, "taps", taps);
    solution_set(a, s, "a_run", run);
    cpu_reserve(s, rows * taps, CPU_POINTER_BYTES);
    cpu_reserve(s, run ? 0 : rows * p->k, CPU_FLOAT_BYTES);
    cpu_reserve(s, taps * round_up(groups_abreast(k, run) * p->n, cpu_panel(m)), CPU_FLOAT_BYTES);
    divide_grid(a, m, p, s, grid,
                (double)p->m * ((double)p->batch * grid.unit_cycles + grid.row_cycles));
}

/* The codes that cpu_gemv sums as integers; 0 if the groups do not start on words. */
static int64_t code_span(const WeightLayout *layout)
{
    if (layout->groups == 1)
        return LONGEST_SPAN;
    if (layout->group % (32 / layout->bits))
        return 0;
    return layout->group <= LONGEST_SPAN ? layout->group : gcd64(layout->group, LONGEST_SPAN);
}

static void propose_gemv(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (p->m > CPU_GEMV_ROWS || !cpu_reads_panels(k) || (p->layout.bits && !code_span(&p->layout)))
        return;

    const int panel = cpu_panel(m);
    const double weights = (double)p->batch * (double)round_up(p->n, panel) * (double)p->k;
    const double reading = reading_cycles(weight_bits(k) / 8);
    const int planes = !p->layout.bits || p->layout.e4m3 ? 0 : dtype_is_half(p->dtype) ? 1 : 2;
    const int64_t span = p->layout.bits ? code_span(&p->layout) : p->k;
    Solution *s = solution_add(a, list, &cpu_gemv_family);

    solution_set(a, s, "streams", planes ? CODE_STREAMS : FLOAT_STREAMS);
    solution_set(a, s, "planes", planes);
    solution_set(a, s, "span", span);
    cpu_reserve(s, p->m * p->k, CPU_FLOAT_BYTES);
    cpu_reserve(s, p->m * planes * p->k, sizeof(int16_t));
    cpu_reserve(s, 2 * p->m * planes * ceil_div(p->k, span), CPU_FLOAT_BYTES);
    cpu_divide(a, s, p->batch * ceil_div(p->n, panel),
               weights * (cpu_product_cycles(m, (double)p->m) + reading));
}

/* A processor without a dot product of bytes makes two terms in the time of one in f32. */
static void propose_bytes(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (!product_has_codes(p))
        return;

    bool cut;
    const int64_t run = a_run(k, p->a.format.code == CODE_U8 ? DT_U8 : DT_I8, &cut);
    const int64_t b_run = p->b_is_weight ? 0 : cpu_row_run(k, &p->b, DT_I8);
    const int64_t columns = cpu_tile_columns(m), steps = ceil_div(p->k, BYTE_STEP);
    const int64_t tiles =
        min64(BYTE_BLOCK_TILES, ceil_div(BYTE_BLOCK_BYTES, BYTE_TILE_ROWS * p->k));
    const int64_t rows = min64(p->m, tiles * BYTE_TILE_ROWS);
    const int64_t slice = ceil_div(steps, ceil_div(steps * columns * BYTE_STEP, BYTE_SLICE_BYTES));
    const double panel_bytes = (double)cpu_panel(m) * (double)p->k;
    const Grid grid = {
        .rows = p->m,
        .block_rows = rows,
        .unit_cycles = cpu_product_cycles(m, panel_bytes / 2),
        .row_cycles = reading_cycles((double)p->k),
        .panel_cycles = p->b_is_weight ? reading_cycles(panel_bytes) : panel_bytes,
    };
    Solution *s = solution_add(a, list, &cpu_bytes_family);

    solution_set(a, s, "slice", slice);
    solution_set(a, s, "a_run", run);
    solution_set(a, s, "a_cut", cut);
    solution_set(a, s, "b_run", b_run);
    cpu_reserve(s, rows * (run ? p->k / run : 1), CPU_POINTER_BYTES);
    cpu_reserve(s, !run || cut ? rows * p->k : 0, 1);
    cpu_reserve(s, (rows + 1) * steps, BYTE_STEP);
    cpu_reserve(s, columns, CPU_POINTER_BYTES);
    cpu_reserve(s, p->b_is_weight || b_run ? 0 : columns * p->k, 1);
    cpu_reserve(s, p->b_is_weight ? 0 : columns * steps, BYTE_STEP);
    cpu_reserve(s, slice * columns, BYTE_STEP);
    cpu_reserve(s, slice / 2, sizeof(int32_t));
    cpu_reserve(s, 2 * slice * columns, BYTE_STEP);
    cpu_reserve(s, 2 * slice, sizeof(int32_t));
    cpu_reserve(s, (rows + 1) * columns, sizeof(int32_t));
    divide_grid(a, m, p, s, grid,
                (double)(p->batch * ceil_div(p->n, cpu_panel(m))) *
                    ((double)p->m * grid.unit_cycles + grid.panel_cycles));
}

/* The general form; in f32 it serves a `b` with too few uses or columns to be worth a panel. */
static void propose_dot(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (cpu_reads_panels(k) || product_has_codes(p) || p->im2col.depthwise)
        return;

    const DType type = expr_type(p->dtype);
    const int bytes = dtype_bytes(type);
    const int panel = cpu_panel(m);
    const int64_t run = p->prologue.stores.count ? 0 : cpu_row_run(k, &p->a, type);
    const int64_t b_run = cpu_row_run(k, &p->b, type);
    const int64_t rows = min64(p->m, DOT_ROWS);
    const double dots = (double)p->batch * (double)p->m * (double)p->n;
    Solution *s = solution_add(a, list, &cpu_dot_family);

    solution_set(a, s, "block_rows", rows);
    solution_set(a, s, "a_run", run);
    solution_set(a, s, "b_run", b_run);
    cpu_reserve(s, rows, CPU_POINTER_BYTES);
    cpu_reserve(s, run ? 0 : rows * p->k, bytes);
    cpu_reserve(s, b_run ? 0 : p->k, bytes);
    cpu_reserve(s, rows * panel, bytes);
    cpu_divide(a, s, p->batch * ceil_div(p->m, rows) * ceil_div(p->n, panel),
               dots * (4 * cpu_product_cycles(m, (double)p->k) + 40));
}

const Family cpu_gemm_family = {"cpu_gemm", "gemm.h", TARGET_CPU, KERNEL_PRODUCT, propose_gemm};
const Family cpu_winograd_family = {"cpu_winograd", "winograd.h", TARGET_CPU, KERNEL_PRODUCT,
                                    propose_winograd};
const Family cpu_depthwise_family = {"cpu_depthwise", "depthwise.h", TARGET_CPU, KERNEL_PRODUCT,
                                     propose_depthwise};
const Family cpu_gemv_family = {"cpu_gemv", "gemv.h", TARGET_CPU, KERNEL_PRODUCT, propose_gemv};
const Family cpu_bytes_family = {"cpu_bytes", "bytes.h", TARGET_CPU, KERNEL_PRODUCT, propose_bytes};
const Family cpu_dot_family = {"cpu_dot", "dot.h", TARGET_CPU, KERNEL_PRODUCT, propose_dot};
