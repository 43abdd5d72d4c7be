/* Products of some dozens of rows with a quantized weight: see
 * codegen/kernels/cuda/product/gemv_tiled.cuh. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/residency.h"
#include "target/cuda/tma.h"

#include <math.h>

enum {
    LEAST_ROWS = 8, /* fewer are gemv's */
    MOST_ROWS = 128,
    MOST_TILE_ROWS = 64,
    STAGE_PIECES = 8,
    STEP_DEPTH = 16, /* of one product */
    STRIP_ROWS = 16,
    MAX_STRIPS = 16, /* in a box of the copy engine */
    MAX_SPLIT = 8,
    MAX_STAGES = 12,
    UNIT_BYTES = 576, /* of 8 x 16 sums */
    PROCESSOR_REGISTERS = 65536,
    SPAN_REGISTERS = 32, /* for activations */
    SPARE_WARPS = 4,
    SPARE_REGISTERS = 32,  /* of their threads */
    VOLLEY_REGISTERS = 48, /* for wgmma's codes, and addresses */
    OTHER_REGISTERS = 40,  /* for mma's codes, and addresses */
};

typedef struct {
    int m, warps_n, warps_k, strips, split, stages;
    int resident; /* the blocks for which a processor's shared memory and registers are divided */
    bool wgmma;
} Choice;

static const Choice teams[] = {
    {.warps_n = 2, .warps_k = 4},
    {.warps_n = 4, .warps_k = 2},
    {.warps_n = 3, .warps_k = 4},
    {.warps_n = 4, .warps_k = 4},
    {.warps_n = 8, .warps_k = 2},
    {.warps_n = 16, .warps_k = 1, .wgmma = true},
    {.warps_n = 12, .warps_k = 1, .wgmma = true},
    {.warps_n = 8, .warps_k = 2, .wgmma = true},
    {.warps_n = 8, .warps_k = 1, .wgmma = true},
    {.warps_n = 4, .warps_k = 4, .wgmma = true},
    {.warps_n = 4, .warps_k = 2, .wgmma = true},
};

static int tile_n(const Choice *c)
{
    return c->warps_n * c->strips * STRIP_ROWS;
}

static int warps(const Choice *c)
{
    return c->warps_n * c->warps_k;
}

static int stage_depth(const Product *p)
{
    return TMA_ROW_BYTES * 8 / p->layout.bits;
}

/* The most columns that divide both a stage and a group. */
static int run_depth(const Product *p)
{
    int run = stage_depth(p);

    while (p->layout.groups > 1 && p->layout.group % run)
        run /= 2;
    return run;
}

static int span_registers(const Choice *c, int span)
{
    return span * c->m / 64;
}

static int span_depth(const Product *p, const Choice *c)
{
    int span = (int)min64(run_depth(p), stage_depth(p) / c->warps_k);

    while (!c->wgmma && span > stage_depth(p) / STAGE_PIECES &&
           span_registers(c, span) > SPAN_REGISTERS)
        span /= 2;
    return span;
}

/* Of each thread that computes, once the spare warps have given up theirs. */
static int registers(const Choice *c)
{
    const int each = PROCESSOR_REGISTERS / (32 * c->resident * (warps(c) + SPARE_WARPS)) / 8 * 8;

    return (each + (each - SPARE_REGISTERS) * SPARE_WARPS / warps(c)) / 8 * 8;
}

static bool has_registers(const Product *p, const Choice *c)
{
    const int sums = (c->strips + (p->layout.groups > 1)) * c->m / 2;

    if (c->wgmma)
        return c->strips == 1 && c->m + VOLLEY_REGISTERS <= registers(c);
    return sums + span_registers(c, span_depth(p, c)) + OTHER_REGISTERS <= registers(c);
}

static int64_t block_steps(const Product *p, const Choice *c)
{
    return ceil_div(ceil_div(p->k, stage_depth(p)), c->split);
}

static int64_t row_tiles(const Product *p, const Choice *c)
{
    return p->batch * ceil_div(p->m, c->m);
}

static int64_t block_count(const Product *p, const Choice *c)
{
    return row_tiles(p, c) * ceil_div(p->n, tile_n(c)) * c->split;
}

/* A stage's codes, scales and zero points. */
static int weight_bytes(const Product *p, const Choice *c)
{
    return tile_n(c) *
           (TMA_ROW_BYTES + (p->layout.zeros == NO_ARG ? 4 : 8) * stage_depth(p) / run_depth(p));
}

static int activation_bytes(const Product *p, const Choice *c)
{
    return c->m * stage_depth(p) * dtype_bytes(p->dtype);
}

static int64_t shared_bytes(const Product *p, const Choice *c)
{
    const int64_t units = c->m / 8 * c->warps_n * c->strips;
    const int64_t sums = c->warps_k * units + (c->split > 1 ? round_up(units, c->split) : 1);
    const int64_t ring = c->stages * (int64_t)(weight_bytes(p, c) + activation_bytes(p, c));

    return max64(ring, sums * UNIT_BYTES) + 16 * (c->stages + 1);
}

/* What a stage costs its processor: the longest of issuing, multiplying and reading. */
static double stage_cycles(const Machine *m, const Product *p, const Choice *c)
{
    const struct gemv_tiled_costs *fit = &m->costs->gemv_tiled;
    const bool zeros = p->layout.zeros != NO_ARG;
    const double depth = stage_depth(p), spans = depth / span_depth(p, c);
    const double strips = c->warps_n * c->strips / 4.0; /* for each scheduler */
    const double pair = (c->wgmma ? fit->wgmma_pair_cycles : fit->pair_cycles) + zeros +
                        (p->layout.bits == 8 ? fit->byte_cycles : 0);
    const double span = (p->layout.groups > 1 ? c->m / 2.0 : 0) + (zeros ? fit->zero_cycles : 0);
    const double issue = strips * (depth / 4 * pair + spans * (span + fit->span_cycles));
    const double tensor =
        strips * depth / STEP_DEPTH * c->m / 8 * (c->wgmma ? fit->wgmma_cycles : fit->mma_cycles);
    const double reads = (2.0 * weight_bytes(p, c) +
                          (c->warps_n / (c->wgmma ? 4.0 : 1) + 1) * activation_bytes(p, c)) /
                         fit->shared_bytes_per_cycle;
    const double longest = fmax(fmax(issue, tensor), reads);

    return longest + fit->pipe_lag * (issue + tensor + reads - longest) + fit->stage_cycles;
}

static double cost(const TmaProblem *problem, const Choice *c)
{
    const Machine *m = problem->machine;
    const struct gemv_tiled_costs *fit = &m->costs->gemv_tiled;
    const Product *p = problem->product;
    const double blocks = (double)block_count(p, c), steps = (double)block_steps(p, c);
    const double load = ceil(blocks / usable_processors(m, c->split));
    const double together = fmin(load, c->resident), waves = ceil(load / c->resident);

    const double intake = weight_bytes(p, c) + activation_bytes(p, c);
    const double memory = fmax(problem->bytes / m->bytes_per_us * fit->streaming,
                               fmax(blocks * steps * intake / fit->l2_bytes_per_us,
                                    load * steps * intake / fit->block_bytes_per_us));
    const double refills = waves * steps * fit->refill_us / fmax(c->stages - 1, 1);
    const double ready =
        product_weights_are_early(problem->kernel) ? fit->early_share * c->stages : 0;
    const double stream = fmax(memory, refills) * (1 - ready / steps / waves);
    /* Few warps do not hide each other's waits. */
    const double arithmetic = load * steps * stage_cycles(m, p, c) *
                              (1 + fit->lone_warp / (together * warps(c))) / fit->cycles_per_us;
    const double ending = together * c->m * tile_n(c) *
                              (c->warps_k * fit->sum_us + (c->split > 1 ? fit->split_sum_us : 0)) +
                          log2(c->split) * fit->split_us;

    return fit->launch_us + fmax(stream, arithmetic) + fit->lag * fmin(stream, arithmetic) +
           waves * (fit->wave_us + ending) + (c->resident > together ? 0 : fit->crowding_us);
}

static void add(Arena *a, const TmaProblem *problem, const Choice *c, SolutionList *list)
{
    const Product *p = problem->product;
    Solution *s = solution_add(a, list, &gemv_tiled_family);

    /* All of its share, so that blocks that start early cannot pile up on a processor. */
    s->shared_bytes = shared_budget(problem->machine, c->resident);
    s->threads = 32 * (warps(c) + SPARE_WARPS);
    s->blocks_per_processor = c->resident;
    s->grid[0] = block_count(p, c);
    s->cluster[0] = c->split;
    s->cost_us = cost(problem, c);
    solution_set(a, s, "wgmma", c->wgmma);
    solution_set(a, s, "tile_m", c->m);
    solution_set(a, s, "tile_n", tile_n(c));
    solution_set(a, s, "strips", c->strips);
    solution_set(a, s, "warps_k", c->warps_k);
    solution_set(a, s, "split", c->split);
    solution_set(a, s, "stages", c->stages);
    solution_set(a, s, "run", run_depth(p));
    solution_set(a, s, "span", span_depth(p, c));
    solution_set(a, s, "early", product_weights_are_early(problem->kernel));
    solution_set(a, s, "registers", registers(c));
    solution_set(a, s, "shared_bytes", s->shared_bytes);
    tma_add_maps(a, s, problem->kernel, c->m, tile_n(c));
    tma_add_codes_map(a, s, problem->kernel, tile_n(c));
}

/* The deepest ring that fits. */
static void add_ring(Arena *a, const TmaProblem *problem, Choice c, SolutionList *list)
{
    const Product *p = problem->product;
    const int64_t steps = block_steps(p, &c);

    c.stages = (int)min64(steps, MAX_STAGES);
    while (c.stages && shared_bytes(p, &c) > shared_budget(problem->machine, c.resident))
        c.stages--;
    if (c.stages < min64(steps, 2))
        return;
    add(a, problem, &c, list);
}

/* The narrowest tiles that give each processor so many blocks; else the widest that there are. */
static void add_tiles(Arena *a, const TmaProblem *problem, Choice c, SolutionList *list)
{
    const Product *p = problem->product;
    const int64_t clusters = (int64_t)usable_processors(problem->machine, c.split) / c.split;
    int previous = 0;

    for (int load = 1; load <= 2; load++) {
        const int64_t across = max64(load * clusters / row_tiles(p, &c), 1);

        c.strips =
            (int)min64(ceil_div(p->n, across * c.warps_n * STRIP_ROWS), MAX_STRIPS / c.warps_n);
        while (c.strips && !has_registers(p, &c))
            c.strips--;
        if (c.strips && c.strips != previous &&
            (c.split == 1 || block_count(p, &c) <= 2 * clusters * c.split))
            add_ring(a, problem, c, list);
        previous = c.strips;
    }
}

static bool runs(const Machine *m, const Kernel *k)
{
    const Product *p = &k->product;

    return p->layout.bits && dtype_is_half(p->dtype) && p->m >= LEAST_ROWS && p->m <= MOST_ROWS &&
           p->k > 0 && tma_takes_a(m, k) && !p->im2col.spatial && !epilogue_strip_sums(p) &&
           run_depth(p) >= STEP_DEPTH && p->batch * p->n <= INT32_MAX;
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;

    if (!runs(m, k))
        return;

    const TmaProblem problem = tma_problem(a, m, k);
    for (int i = 0; i < COUNT(teams); i++) {
        Choice c = teams[i];

        if (!c.wgmma && run_depth(p) < stage_depth(p) / STAGE_PIECES)
            continue;
        c.m = (int)round_up(ceil_div(p->m, ceil_div(p->m, MOST_TILE_ROWS)), 8);
        if (c.wgmma && c.m > 8)
            c.m = (int)round_up(c.m, 16);
        for (c.split = 1; c.split <= min64(MAX_SPLIT, ceil_div(p->k, stage_depth(p))); c.split *= 2)
            for (c.resident = 1; c.resident <= 2; c.resident++)
                add_tiles(a, &problem, c, list);
    }
}

const Family gemv_tiled_family = {"gemv_tiled", "gemv_tiled.cuh", TARGET_CUDA, KERNEL_PRODUCT,
                                  propose};
