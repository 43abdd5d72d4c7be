/* The CPU families for products: cpu_gemm, cpu_gemv and cpu_dot. */
#include "target/cpu_families.h"

enum {
    SLICE_BYTES = 24 << 10,        /* of a panel that is unpacked, into the first-level cache */
    WEIGHT_SLICE_BYTES = 64 << 10, /* of one that is read in place, mostly from the second */
    BLOCK_TILES = 24,              /* enough to pay for bringing a slice in */
    BLOCK_BYTES = 2 << 20, /* the most scratch for computed rows of `a`, unless one tile needs it */
    SHORTEST_RUN = 8,      /* below it, following addresses costs more than copying */
    STREAM_BYTES_PER_CYCLE = 6,
    LONGEST_SPAN = 128,
    DOT_ROWS = 16,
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

/* The elements of `a` that lie together: a row, or a convolution's channels at one tap. */
static int64_t a_run(const Kernel *k)
{
    const Product *p = &k->product;

    if (p->prologue.stores.count)
        return 0;

    const int64_t row = cpu_row_run(k, &p->a, expr_type(p->dtype));
    const int64_t channels = p->im2col.channels;

    if (row || expr_type(p->dtype) != DT_F32)
        return row;
    if (!p->im2col.spatial || p->im2col.input == NO_ARG || p->a.arg != p->im2col.input ||
        k->args.items[p->a.arg].dtype != DT_F32)
        return 0;

    int64_t taps = 1;

    for (int i = 0; i < p->im2col.spatial; i++)
        taps *= p->im2col.axes[i].taps;
    return channels >= SHORTEST_RUN && channels % p->a.lanes == 0 && taps * channels == p->k
               ? channels
               : 0;
}

/* Blocks of equal height, none taller than the caches or the scratch allow. */
static int64_t block_rows(const Product *p, int64_t run)
{
    const int64_t tiles = ceil_div(p->m, CPU_TILE_ROWS);
    const int64_t tile_bytes = CPU_TILE_ROWS * max64(p->k, 1) * CPU_FLOAT_BYTES;
    const int64_t most = run ? BLOCK_TILES : min64(BLOCK_TILES, max64(BLOCK_BYTES / tile_bytes, 1));

    return ceil_div(tiles, ceil_div(tiles, most)) * CPU_TILE_ROWS;
}

static void propose_gemm(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (expr_type(p->dtype) != DT_F32)
        return;

    const int panel = cpu_panel(m);
    const bool panels = cpu_reads_panels(k);
    const int64_t run = a_run(k);
    const int64_t b_run = panels ? 0 : cpu_row_run(k, &p->b, DT_F32);
    const int64_t rows = block_rows(p, run);
    const bool in_place = panels && weight_bits(k) == 32;
    const int64_t deepest =
        (in_place ? WEIGHT_SLICE_BYTES : SLICE_BYTES) / (panel * CPU_FLOAT_BYTES);
    const int64_t slice = round_up(ceil_div(p->k, ceil_div(p->k, deepest)), 16);
    const double b_elements = (double)p->batch * (double)round_up(p->n, panel) * (double)p->k;
    const double b_cycles = panels ? weight_bits(k) / 8 / STREAM_BYTES_PER_CYCLE + 0.25 : 1;
    Solution *s = solution_add(a, list, &cpu_gemm_family);

    solution_set(a, s, "block_rows", rows);
    solution_set(a, s, "slice", slice);
    solution_set(a, s, "a_run", run);
    solution_set(a, s, "b_run", b_run);
    cpu_reserve(s, rows * (run ? p->k / run : 1), CPU_POINTER_BYTES);
    cpu_reserve(s, run ? 0 : min64(rows, p->m) * p->k, CPU_FLOAT_BYTES);
    cpu_reserve(s, panel, CPU_POINTER_BYTES);
    cpu_reserve(s, panels || b_run ? 0 : min64(panel, p->n) * p->k, CPU_FLOAT_BYTES);
    cpu_reserve(s, slice * panel, CPU_FLOAT_BYTES);
    cpu_reserve(s, rows * panel, CPU_FLOAT_BYTES);
    cpu_divide(a, s, p->batch * ceil_div(p->m, CPU_TILE_ROWS) * ceil_div(p->n, panel),
               b_elements * (cpu_product_cycles(m, (double)p->m) + b_cycles));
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
    const double reading = weight_bits(k) / 8 / STREAM_BYTES_PER_CYCLE;
    const int planes = !p->layout.bits ? 0 : dtype_is_half(p->dtype) ? 1 : 2;
    const int64_t span = planes ? code_span(&p->layout) : p->k;
    Solution *s = solution_add(a, list, &cpu_gemv_family);

    solution_set(a, s, "planes", planes);
    solution_set(a, s, "span", span);
    cpu_reserve(s, p->m * p->k, CPU_FLOAT_BYTES);
    cpu_reserve(s, p->m * planes * p->k, sizeof(int16_t));
    cpu_reserve(s, 2 * p->m * planes * ceil_div(p->k, span), CPU_FLOAT_BYTES);
    cpu_divide(a, s, p->batch * ceil_div(p->n, panel),
               weights * (cpu_product_cycles(m, (double)p->m) + reading));
}

/* The general form; in f32 it serves a `b` with too few uses or columns to be worth a panel. */
static void propose_dot(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (cpu_reads_panels(k))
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

const Family cpu_gemm_family = {"cpu_gemm", TARGET_CPU, KERNEL_PRODUCT, propose_gemm};
const Family cpu_gemv_family = {"cpu_gemv", TARGET_CPU, KERNEL_PRODUCT, propose_gemv};
const Family cpu_dot_family = {"cpu_dot", TARGET_CPU, KERNEL_PRODUCT, propose_dot};
