/* The CUDA family for products that fit in a wave or two of blocks. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/residency.h"
#include "target/cuda/tma.h"

#include <math.h>

enum {
    WORKERS = 256,
    THREADS = WORKERS + 32,
    LIGHT_REGISTERS = 60,    /* for sums and loads, of the 96 that two blocks' threads can have */
    UNTABLED_REGISTERS = 24, /* the most that the epilogue's weights take of them */
    PROMOTED_WIDTH = 64,     /* of wgmma's, when a thread also holds totals */
    FEW_ROWS = 8,            /* are gemv's, unless they are codes */
    MAX_CLUSTER = 8,
    MAX_STAGES = 24,
    MAX_GRID = 65535,
    UNIT_BYTES = 544, /* of 8 x 16 sums */
};

/* See codegen/kernels/cuda/product/gemm_wgmma.cuh. */
typedef struct {
    int m, n;
    bool swapped;
    int split, multicast;
    int stages;
    bool tabled;
    /* Takes half the shared memory, so that two blocks cannot pile up beside a third. */
    bool padded;
} Choice;

static const Choice tiles[] = {
    {.m = 64, .n = 16},
    {.m = 64, .n = 32},
    {.m = 64, .n = 48},
    {.m = 64, .n = 64},
    {.m = 64, .n = 96},
    {.m = 64, .n = 128},
    {.m = 128, .n = 32},
    {.m = 128, .n = 48},
    {.m = 128, .n = 64},
    {.m = 128, .n = 96},
    {.m = 128, .n = 128},
    {.m = 16, .n = 64, .swapped = true},
    {.m = 32, .n = 64, .swapped = true},
    {.m = 48, .n = 64, .swapped = true},
    {.m = 16, .n = 128, .swapped = true},
    {.m = 32, .n = 128, .swapped = true},
};

/* The runs of eight columns that each thread finishes. */
static int items(const Choice *c)
{
    return (int)ceil_div(c->m / c->split * c->n / 8, WORKERS);
}

/* Whether a thread's sums and the epilogue's loads leave registers for a second block. */
static bool is_light(const TmaProblem *p, const Choice *c)
{
    const int each = p->epilogue.input_registers + (c->tabled ? 0 : p->epilogue.weight_registers);
    const int sets = 1 + product_promotes(p->product) + product_has_slab_scales(p->product);
    const int sums = (c->swapped ? c->m : c->n) / 2 * sets;

    return items(c) <= 2 && sums + items(c) * each <= LIGHT_REGISTERS && (c->swapped || c->n <= 96);
}

static int stage_bytes(const Choice *c)
{
    return (c->m + c->n) * TMA_ROW_BYTES;
}

static int shared_bytes(const TmaProblem *p, const Choice *c)
{
    const int ring = c->stages * stage_bytes(c);
    const int sums = c->m * c->n / 128 * UNIT_BYTES;
    const int table = c->m / c->split * p->epilogue.row_values * (int)sizeof(float) +
                      (c->tabled ? 16 + c->n / 8 * p->epilogue.weight_bytes : 0);

    return (int)(c->split > 1 ? ring + sums : max64(ring, sums)) + 16 * (c->stages + 1) + table;
}

static int64_t block_count(const Product *p, const Choice *c)
{
    return p->batch * ceil_div(p->m, c->m) * round_up(ceil_div(p->n, c->n), c->multicast) *
           c->split;
}

static double cost(const TmaProblem *problem, const void *choice)
{
    const Choice *c = choice;
    const Machine *m = problem->machine;
    const struct gemm_wgmma_costs *fit = &m->costs->gemm_wgmma;
    const Product *p = problem->product;
    const double slabs = (double)ceil_div(tma_slabs(p), c->split),
                 blocks = (double)block_count(p, c);
    const double waves = ceil(blocks / usable_processors(m, c->split * c->multicast));
    const bool shares = shared_bytes(problem, c) <= shared_budget(m, 2);
    const double late = product_weights_are_early(problem->kernel) ? slabs - c->stages : slabs;

    /* After the wait, a block takes in its rows of `a` and what did not fit of `b`. */
    const double a_bytes = slabs * c->m * TMA_ROW_BYTES, b_bytes = late * c->n * TMA_ROW_BYTES;
    const double intake = waves *
                          (a_bytes * (p->im2col.spatial ? fit->window_bytes : 1) + b_bytes) /
                          fit->block_bytes_per_us;
    const double from_l2 = blocks * (a_bytes / c->multicast + b_bytes) / fit->l2_bytes_per_us +
                           blocks * slabs * c->n * TMA_ROW_BYTES / fit->weight_bytes_per_us;
    const double refills = (slabs / c->stages - 1) * fit->refill_us;
    const double exchanges = (c->split > 1 ? fit->split_us + c->m * c->n * fit->split_sum_us : 0) +
                             (c->multicast > 1 ? fit->multicast_us : 0);
    const bool is_full = blocks > fit->full_wave * m->processors && blocks <= m->processors;
    const double crowding = shared_bytes(problem, c) * fit->shared_byte_us +
                            (shares ? 0 : fit->lone_wave_us * (waves - 1)) +
                            (is_full ? slabs * stage_bytes(c) * fit->full_wave_byte_us : 0);
    const double least = fmax(fit->streaming * problem->bytes / m->bytes_per_us,
                              fit->arithmetic * waves * slabs * TMA_ROW_BYTES * c->m * c->n /
                                  (m->flops_per_us / m->processors));
    const double latency = intake + from_l2 + refills + exchanges + crowding;

    const double finishing =
        waves * items(c) * (fit->item_us + fit->instruction_us * problem->epilogue.instructions);
    /* Fewer blocks leave room for the next kernel to start, and small ones pile up. */
    const double placing = blocks * (shares && waves == 1 ? fit->sharing_block_us : fit->block_us) +
                           fit->wave_us * (ceil(waves / (shares ? 2 : 1)) - 1) -
                           (c->padded ? fit->padding_gain_us : 0);

    return fit->launch_us + fmax(latency, least) + fit->lag * fmin(latency, least) + placing +
           finishing;
}

static void add(Arena *a, const TmaProblem *problem, const Choice *c, SolutionList *list)
{
    const Product *p = problem->product;
    Solution *s = solution_add(a, list, &gemm_wgmma_family);

    solution_set(a, s, "tile_m", c->m);
    solution_set(a, s, "tile_n", c->n);
    solution_set(a, s, "swapped", c->swapped);
    solution_set(a, s, "split", c->split);
    solution_set(a, s, "multicast", c->multicast);
    solution_set(a, s, "stages", c->stages);
    solution_set(a, s, "padded", c->padded);
    solution_set(a, s, "tabled", c->tabled);
    s->threads = THREADS;
    s->blocks_per_processor = is_light(problem, c) ? 2 : 1;
    s->grid[0] = round_up(ceil_div(p->n, c->n), c->multicast) * c->split;
    s->grid[1] = ceil_div(p->m, c->m);
    s->grid[2] = p->batch;
    s->cluster[0] = c->split * c->multicast;
    s->shared_bytes = c->padded ? shared_budget(problem->machine, 2) : shared_bytes(problem, c);
    s->cost_us = cost(problem, c);
    s->usual_us = tma_usual_us(problem, cost, c);
    tma_add_maps(a, s, problem->kernel, c->m / c->multicast, c->n);
}

/* The deepest ring that leaves room for a neighbour, and the deepest of all. */
static void add_rings(Arena *a, const TmaProblem *problem, Choice c, SolutionList *list)
{
    const Machine *m = problem->machine;
    const int64_t slabs = ceil_div(tma_slabs(problem->product), c.split);
    const int budgets[] = {shared_budget(m, 2), m->shared_bytes};
    int previous = 0;

    c.tabled = !problem->epilogue.weights_by_row &&
               items(&c) * problem->epilogue.weight_registers > UNTABLED_REGISTERS;
    for (int i = 0; i < COUNT(budgets); i++) {
        c.stages = (int)min64(slabs, MAX_STAGES);
        while (c.stages && shared_bytes(problem, &c) > budgets[i])
            c.stages--;
        if (c.stages > previous && (c.stages == slabs || c.stages >= 3)) {
            add(a, problem, &c, list);
            c.padded = block_count(problem->product, &c) <= m->processors &&
                       3 * shared_bytes(problem, &c) < m->shared_bytes;
            if (c.padded)
                add(a, problem, &c, list);
            c.padded = false;
        }
        previous = c.stages;
    }
}

static bool suits(const Machine *m, const Product *p, const Choice *c)
{
    const int64_t blocks = block_count(p, c), slabs = ceil_div(tma_slabs(p), c->split);

    if (c->split * c->multicast > MAX_CLUSTER || c->m / c->split % 8 || c->m / c->multicast % 8 ||
        c->m % c->split || c->m % c->multicast)
        return false;
    /* A convolution's windows cannot be multicast, and past its last tap they are not zeros. */
    if (p->im2col.spatial && (c->multicast > 1 || tma_slabs(p) % c->split))
        return false;
    if (epilogue_strip_sums(p) && c->n % STRIP_WIDTH)
        return false;
    if ((c->split > 1 && slabs < 2) || ceil_div(p->n, c->n) < c->multicast)
        return false;
    if ((c->m > 16 && c->m >= 2 * p->m) || (c->n > (c->swapped ? 64 : 16) && c->n >= 2 * p->n))
        return false;
    if (product_promotes(p) && ((c->swapped ? c->m : c->n) > PROMOTED_WIDTH || items(c) > 2))
        return false;

    /* Codes have no other family for tiles of few rows, however many those are. */
    const int64_t waves = c->split * c->multicast > 1 ? 1 : product_has_codes(p) ? INT16_MAX : 3;
    return p->batch <= MAX_GRID && ceil_div(p->m, c->m) <= MAX_GRID &&
           blocks <= waves * m->processors + 12;
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    if ((k->product.m <= FEW_ROWS && !product_has_codes(&k->product)) || !tma_takes(m, k))
        return;

    const TmaProblem problem = tma_problem(a, m, k);
    for (int i = 0; i < COUNT(tiles); i++) {
        Choice c = tiles[i];

        for (c.split = 1; c.split <= MAX_CLUSTER; c.split *= 2)
            for (c.multicast = 1; c.multicast <= 4; c.multicast *= 2)
                if (suits(m, &k->product, &c))
                    add_rings(a, &problem, c, list);
    }
}

const Family gemm_wgmma_family = {"gemm_wgmma", "gemm_wgmma.cuh", TARGET_CUDA, KERNEL_PRODUCT,
                                  propose};
