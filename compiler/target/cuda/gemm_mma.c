/* The CUDA family that runs products of 16-bit floats or of f32 with mma.sync. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/residency.h"
#include "target/epilogue.h"

#include <math.h>

enum { ROW_BYTES = 128, MAX_STAGES = 8, MAX_SPLIT = 8, FEW_ROWS = 64 };

typedef struct {
    int m, n, warps_m, warps_n, warps_k;
} MmaTile;

static const MmaTile tiles[] = {
    {128, 128, 2, 4, 1}, {128, 64, 2, 2, 1}, {64, 128, 2, 2, 1}, {64, 64, 2, 2, 1},
    {128, 32, 4, 1, 1},  {64, 32, 2, 1, 2},  {32, 64, 1, 2, 2},  {32, 32, 1, 1, 4},
    {128, 16, 4, 1, 1},  {16, 64, 1, 2, 2},  {16, 16, 1, 1, 4},
};

static bool is_addressable(const Kernel *k, const Operand *x)
{
    return x->arg != NO_ARG && x->lanes == 8 && k->args.items[x->arg].dtype == k->product.dtype;
}

bool gemm_mma_takes(const Kernel *k)
{
    const Product *p = &k->product;

    return dtype_is_half(p->dtype) && !p->prologue.stores.count && is_addressable(k, &p->a) &&
           (p->layout.bits || is_addressable(k, &p->b));
}

bool product_weights_are_early(const Kernel *k)
{
    const Product *p = &k->product;

    return p->layout.bits ? !p->b_matrix->loads : operand_is_early(k->args.items, &p->b);
}

static int64_t slab_count(const Product *p)
{
    return ceil_div(p->k, ROW_BYTES / dtype_bytes(p->dtype));
}

/* The ring, or the partial sums that take its place. */
static int shared_bytes(const Product *p, const MmaTile *t, int stages)
{
    const int bits = p->layout.bits;
    const int b_rows = bits ? 2 * ROW_BYTES + stages * 2 * (4 * bits + 8) : stages * ROW_BYTES;

    return (int)max64(stages * t->m * ROW_BYTES + t->n * b_rows,
                      (int64_t)t->warps_k * t->m * (t->n + 8) * 4);
}

/* What a slab of f32 takes beside its products: each warp rounds or cuts all that it reads. */
static double preparing_us(const Machine *m, const Kernel *k, const MmaTile *t)
{
    const struct gemm_mma_costs *fit = &m->costs->gemm_mma;
    const Product *p = &k->product;
    const int floats = (t->m * t->warps_n + t->n * t->warps_m) * ROW_BYTES / 4;
    const int pieced =
        (tf32_copies_whole(k, &p->a) ? 0 : t->m) + (tf32_copies_whole(k, &p->b) ? 0 : t->n);

    return floats * (p->tf32 ? fit->rounded_float_us : fit->cut_float_us) +
           pieced * fit->pieced_row_us;
}

static double mma_cost(const Machine *m, const Kernel *k, const MmaTile *t, const Solution *s,
                       int stages, double bytes, int instructions)
{
    const struct gemm_mma_costs *fit = &m->costs->gemm_mma;
    const Product *p = &k->product;
    const bool floats = p->dtype == DT_F32;
    const int64_t split = s->cluster[0];
    /* Large clusters leave some processors idle. */
    const int64_t blocks = ceil_div(s->grid[0], split > 2 ? m->processors * 9 / 10 : m->processors);
    const int64_t resident = min64(m->processor_shared_bytes / s->shared_bytes, 512 / s->threads);
    const double slabs = (double)ceil_div(slab_count(p), split);
    const double peak = m->flops_per_us / m->processors *
                        (machine_has(m, FEATURE_SLOW_MMA) ? fit->slow_peak : fit->peak);

    /* A slab takes a processor the longest of its arithmetic, its feeding, and decoding. */
    const double arithmetic =
        (double)t->m * t->n * ROW_BYTES * (floats ? tf32_passes(p) : 1) / peak;
    const double copies = (t->m + t->n * (p->layout.bits ? p->layout.bits / 16.0 : 1)) * ROW_BYTES /
                          fit->l2_bytes_per_us;
    /* Where taps end within a slab, each chunk finds its own pixel. */
    const bool ragged = p->im2col.spatial && p->im2col.channels % (ROW_BYTES / 2);
    const double feeding = floats ? fmax(copies, preparing_us(m, k, t))
                                  : copies + (ragged ? t->m * fit->gathered_row_us : 0);
    const double slab_us = fmax(arithmetic, feeding) + fit->slab_lag * fmin(arithmetic, feeding) +
                           (p->layout.bits ? t->n * fit->decoded_row_us : 0);
    const double epilogue_us = t->m * t->n * t->warps_k * fit->sum_us;
    /* The first block's share of these is in `wave_us`. */
    const double turn_us = t->m * t->n * instructions * fit->instruction_us;
    const double busy =
        (double)blocks * (slabs * slab_us + epilogue_us) + (double)(blocks - 1) * turn_us;
    const double waiting = (double)ceil_div(blocks, resident) *
                           (fit->wave_us + (split > 1 ? fit->split_us : 0) +
                            slabs * fmax(fit->slab_us, fit->ring_us / (stages - 1)));
    /* Threads' copies draw on memory more slowly than the copy engine, so uneven loads show. */
    const double drawn = (double)(blocks * t->n * ROW_BYTES) * slabs;
    const bool draws = product_weights_are_early(k) && !p->layout.bits && p->m <= FEW_ROWS;
    const double streaming =
        fmax(bytes / m->bytes_per_us, draws ? drawn / fit->drawn_bytes_per_us : 0);

    return fit->launch_us + fmax(fmax(busy, waiting), streaming) + fit->lag * fmin(busy, waiting);
}

static void add(Arena *a, const Machine *m, const Kernel *k, SolutionList *list, const MmaTile *t,
                int split, double bytes, const EpilogueNeeds *epilogue)
{
    const Product *p = &k->product;
    const int64_t blocks = p->batch * ceil_div(p->m, t->m) * ceil_div(p->n, t->n) * split;
    const int64_t slabs = ceil_div(slab_count(p), split);
    const int budget =
        shared_budget(m, blocks > 2 * (int64_t)m->processors && t->m + t->n <= 128 ? 4 : 2);
    int stages = (int)min64(slabs + 1, MAX_STAGES);

    while (stages > 3 && shared_bytes(p, t, stages) > budget)
        stages--;

    const int rows_at = shared_bytes(p, t, stages),
              all = rows_at + t->m * epilogue->row_values * (int)sizeof(float);
    /* Whole warps sum strips. */
    if (epilogue_strip_sums(p) && (t->n % STRIP_WIDTH || t->m * t->n / 8 / split % 32))
        return;
    if (all > m->shared_bytes || (split > 1 && (slabs < 3 || blocks > 2 * (int64_t)m->processors)))
        return;

    Solution *s = solution_add(a, list, &gemm_mma_family);
    solution_set(a, s, "tile_m", t->m);
    solution_set(a, s, "tile_n", t->n);
    solution_set(a, s, "warps_m", t->warps_m);
    solution_set(a, s, "warps_n", t->warps_n);
    solution_set(a, s, "warps_k", t->warps_k);
    solution_set(a, s, "stages", stages);
    solution_set(a, s, "split", split);
    solution_set(a, s, "early_weights", product_weights_are_early(k));
    solution_set(a, s, "rows_at", rows_at);
    if (p->dtype == DT_F32)
        solution_set(a, s, "passes", tf32_passes(p));
    s->threads = 32 * t->warps_m * t->warps_n * t->warps_k;
    s->blocks_per_processor = 2;
    s->grid[0] = blocks;
    s->cluster[0] = split;
    s->shared_bytes = all;
    s->cost_us = mma_cost(m, k, t, s, stages, bytes, epilogue->instructions);
    spread_blocks(m, s);
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (!gemm_mma_takes(k) && (!tf32_takes(k) || p->layout.bits))
        return;

    const double bytes = kernel_bytes(a, k);
    const EpilogueNeeds epilogue = epilogue_needs(a, k);
    for (const MmaTile *t = tiles; t < tiles + COUNT(tiles); t++) {
        if ((t->m > 16 && t->m >= 2 * p->m) || (t->n > 16 && t->n >= 2 * p->n))
            continue;
        if (p->dtype == DT_F32 && t->m * t->n > 128 * 64) /* too few registers */
            continue;
        for (int split = 1; split <= (machine_has(m, FEATURE_CLUSTERS) ? MAX_SPLIT : 1); split *= 2)
            add(a, m, k, list, t, split, bytes, &epilogue);
    }
}

const Family gemm_mma_family = {"gemm_mma", "gemm_mma.cuh", TARGET_CUDA, KERNEL_PRODUCT, propose};
