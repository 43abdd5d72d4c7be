/* The CUDA family for products with enough tiles to keep every processor busy. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/residency.h"
#include "target/cuda/tma.h"

#include <math.h>

enum {
    MAX_STAGES = 12,

    SPARE_REGISTERS = 204, /* of a multiplying thread, for its sums and the epilogue's loads */
    TABLE_REGISTERS = 8,   /* that it gives up for the warps that fill the tables of its epilogue */
    DECODER_REGISTERS = 24, /* that each multiplying thread gives up for quantized weights */
    PROMOTED_SUMS = 192,    /* the most registers for a thread's totals and one band's sums */
    PACKED_STAGES = 4,
    PREFETCH_BYTES = 12 << 20,
};

typedef enum {
    DIVIDED,   /* two warpgroups divide each tile */
    ALTERNATE, /* two take tiles in turn */
    SINGLE,    /* one, and two blocks share a processor */
} Crew;

/* See codegen/kernels/cuda/product/gemm_persistent.cuh. */
typedef struct {
    int m, n;
    Crew crew;
    int pair, stages;
    int staged; /* strips */
    bool resident, tabled;
} Choice;

static const Choice tiles[] = {
    {.m = 128, .n = 256, .crew = DIVIDED},   {.m = 256, .n = 128, .crew = DIVIDED},
    {.m = 128, .n = 192, .crew = DIVIDED},   {.m = 128, .n = 128, .crew = DIVIDED},
    {.m = 256, .n = 96, .crew = DIVIDED},    {.m = 128, .n = 96, .crew = DIVIDED},
    {.m = 256, .n = 64, .crew = DIVIDED},    {.m = 128, .n = 64, .crew = DIVIDED},
    {.m = 128, .n = 192, .crew = ALTERNATE}, {.m = 128, .n = 128, .crew = ALTERNATE},
    {.m = 64, .n = 256, .crew = ALTERNATE},  {.m = 64, .n = 128, .crew = ALTERNATE},
    {.m = 128, .n = 96, .crew = ALTERNATE},  {.m = 128, .n = 64, .crew = ALTERNATE},
    {.m = 128, .n = 32, .crew = ALTERNATE},  {.m = 128, .n = 128, .crew = SINGLE},
    {.m = 64, .n = 128, .crew = SINGLE},     {.m = 128, .n = 64, .crew = SINGLE},
    {.m = 128, .n = 160, .crew = DIVIDED},   {.m = 128, .n = 160, .crew = ALTERNATE},
};

static int group_rows(const Choice *c)
{
    return c->crew == DIVIDED ? c->m / 2 : c->m;
}

/* Whether the warps that could fill the epilogue's tables decode weights or fetch scales instead.
 */
static bool feeders_are_busy(const Product *p)
{
    return p->layout.bits || product_has_slab_scales(p);
}

static bool has_tables(const TmaProblem *p, const Choice *c)
{
    return c->tabled || (p->epilogue.row_values && !feeders_are_busy(p->product));
}

/* The strips of the epilogue's loads that fit beside the sums. */
static int lookahead(const TmaProblem *p, const Choice *c)
{
    const int rows = group_rows(c) / 32;
    const int weights = (p->epilogue.weights_by_row ? rows : 1) * p->epilogue.weight_registers;
    const int given = p->product->layout.bits               ? DECODER_REGISTERS
                      : product_has_slab_scales(p->product) ? TABLE_REGISTERS
                      : has_tables(p, c) ? TABLE_REGISTERS * (c->crew == SINGLE ? 2 : 1)
                                         : 0;
    const int spare = SPARE_REGISTERS - (c->crew == SINGLE ? 8 : 0) - given -
                      rows * p->epilogue.row_values - group_rows(c) * c->n / 128 -
                      (c->tabled ? weights : 0);
    const int each = rows * p->epilogue.input_registers + (c->tabled ? 0 : weights);

    return (int)min64(spare / max64(each, 1), c->n / STRIP_WIDTH);
}

/* Weights go to a table if that lets the epilogue load further ahead. */
static bool needs_table(const TmaProblem *p, Choice c)
{
    const int without = lookahead(p, &c);

    c.tabled = true;
    return !feeders_are_busy(p->product) && !p->epilogue.weights_by_row &&
           lookahead(p, &c) > without;
}

/* The start of the `which`th segment after the first among those that start a tile, or else n. */
static int64_t cut(const Product *p, const Choice *c, int which)
{
    for (int i = 1; i < p->segments.count; i++)
        if (p->segments.items[i].first % c->n == 0 && --which == 0)
            return p->segments.items[i].first;
    return p->n;
}

static bool mixes_segments(const Product *p, const Choice *c)
{
    return p->segments.count > 3 ||
           (p->segments.count > 1 && cut(p, c, p->segments.count - 1) == p->n);
}

/* What lies beside the slabs: packed weights, or each stage's scales. */
static int packed_bytes(const Product *p, const Choice *c)
{
    if (product_has_slab_scales(p))
        return c->stages * (c->m + c->n) * (int)sizeof(float);
    return p->layout.bits ? PACKED_STAGES * c->n * 2 * (4 * p->layout.bits + 8) : 0;
}

static bool prefetches(const TmaProblem *p, const Choice *c)
{
    const Product *product = p->product;

    return !product->layout.bits && product_weights_are_early(p->kernel) && product->batch == 1 &&
           product->n * product->k * tma_element_bytes(product) <= PREFETCH_BYTES &&
           (!c->resident || tma_slabs(product) > c->stages);
}

/* Shared memory holds the ring of slabs with its barriers, the epilogue's tables, and the staged
 * strips. */
static int64_t tables_at(const TmaProblem *p, const Choice *c)
{
    const int64_t b_slabs = c->resident ? tma_slabs(p->product) : c->stages;

    return ((int64_t)c->stages * c->m + b_slabs * c->n) * TMA_ROW_BYTES +
           packed_bytes(p->product, c) + (int64_t)16 * c->stages;
}

static int64_t staging_at(const TmaProblem *p, const Choice *c)
{
    const int64_t rows =
        round_up((int64_t)sizeof(float) * max64(c->m * p->epilogue.row_values, 1), 16);
    const int64_t columns = (int64_t)(c->tabled ? c->n / 8 : 1) * p->epilogue.weight_bytes;

    return round_up(tables_at(p, c) + (has_tables(p, c) ? 32 + 2 * (rows + columns) : 0),
                    c->staged ? 128 : 1);
}

static int64_t shared_bytes(const TmaProblem *p, const Choice *c)
{
    const int64_t rows = c->crew == ALTERNATE ? 2 * c->m : c->m;

    return staging_at(p, c) + rows * c->staged * STRIP_WIDTH * 2;
}

static int64_t tile_count(const Product *p, const Choice *c)
{
    return p->batch * round_up(ceil_div(p->m, c->m), c->pair) * ceil_div(p->n, c->n);
}

static int64_t block_count(const TmaProblem *p, const Choice *c)
{
    const int64_t most = (int64_t)p->machine->processors * (c->crew == SINGLE ? 2 : 1);
    const int64_t multiple = c->resident ? ceil_div(p->product->n, c->n) : c->pair;

    return min64(most / multiple * multiple, tile_count(p->product, c));
}

/* The copy engine gathers windows by the row, however short it is. It then has no time to spare for
 * the rows of `b` that the last tile lacks, which it fills slowly. */
static double gathering_cycles(const TmaProblem *p, const Choice *c)
{
    const struct gemm_persistent_costs *fit = &p->machine->costs->gemm_persistent;
    const double missing = (double)(round_up(p->product->n, c->n) - p->product->n);

    if (tma_windows_are_narrow(p->product))
        return fit->narrow_row_cycles * c->m;
    if (!p->product->im2col.spatial || c->resident || !missing)
        return 0;
    return fit->window_row_cycles * c->m + c->n + fit->missing_row_cycles * missing;
}

/* A slab takes the longest of the tensor cores, shared memory, the path from L2, decoding, and
 * gathering. */
static double slab_cycles(const TmaProblem *p, const Choice *c)
{
    const struct gemm_persistent_costs *fit = &p->machine->costs->gemm_persistent;
    const double b_rows = c->resident ? 0 : c->n;
    const double products = c->m * c->n / 32.0;
    const double shared = c->m / 64.0 * (64 + c->n) + fit->written_row_cycles * (c->m + b_rows);
    const double intake = (c->m + b_rows / sqrt(c->pair)) * TMA_ROW_BYTES / fit->l2_bytes_per_cycle;
    const double decoding =
        p->product->layout.bits ? fit->decoding_cycles + fit->decoded_row_cycles * c->n : 0;
    const double latency = c->crew == SINGLE ? 0 : fit->ring_cycles / (c->stages - 1);

    return fmax(fmax(fmax(products, shared), gathering_cycles(p, c)),
                fmax(fmax(intake, decoding), latency)) +
           fit->intake_lag * intake;
}

static double cost(const TmaProblem *p, const void *choice)
{
    const Choice *c = choice;
    const struct gemm_persistent_costs *fit = &p->machine->costs->gemm_persistent;
    const int64_t count = tile_count(p->product, c), processors = p->machine->processors;
    const double turns = (double)ceil_div(count, min64(block_count(p, c), processors));
    /* A single crew of few blocks makes up for its speed by letting the next kernel start. */
    const double single = count > processors           ? fit->single_many
                          : 8 * count > 7 * processors ? fit->single_full
                                                       : fit->single_few;
    const double crowding = c->crew == SINGLE ? single : 1;
    const double multiplying = (double)tma_slabs(p->product) * slab_cycles(p, c) * crowding;

    /* The share of the epilogue's inputs that are not loaded while the products run. */
    const double late =
        p->epilogue.input_registers ? 1 - lookahead(p, c) * STRIP_WIDTH / (double)c->n : 0;
    const double finishing =
        c->m * c->n * (fit->sum_cycles + fit->instruction_cycles * p->epilogue.instructions) +
        fit->late_load_cycles * late * c->n / lookahead(p, c) + fit->finishing_cycles;
    /* Finishing beside the products is not free: they share the processor's power. */
    const double each = c->crew == DIVIDED
                            ? multiplying + finishing
                            : fmax(multiplying + fit->finishing_lag * finishing, finishing);
    const double last = multiplying + finishing * (c->crew == DIVIDED ? 1 : fit->last_finishing);
    const double busy = ((turns - 1) * each + last) / fit->cycles_per_us;
    const bool narrow = c->n == STRIP_WIDTH && p->product->n > c->n; /* half a line of each row */
    const double streaming = p->bytes / p->machine->bytes_per_us *
                             (fit->streaming + fit->late_streaming * late) *
                             (narrow ? fit->narrow_stores : 1);

    /* The copy engine helps where stores would hold up the warps that have more to do. */
    const bool relieves =
        c->crew != ALTERNATE && (streaming > busy || (turns == 1 && !p->epilogue.input_registers));
    const double staging = !c->staged ? 1 : relieves ? fit->relieved_stores : fit->staged_stores;

    return fit->launch_us + (c->pair > 1 ? fit->pair_us : 0) +
           fit->overall * staging * (fmax(busy, streaming) + fit->lag * fmin(busy, streaming));
}

static void add(Arena *a, const TmaProblem *p, const Choice *c, SolutionList *list)
{
    const Product *product = p->product;
    const int groups = c->crew == SINGLE ? 1 : 2;
    const int64_t depth = product->im2col.spatial ? product->im2col.channels : product->k;
    Solution *s = solution_add(a, list, &gemm_persistent_family);

    solution_set(a, s, "tile_m", c->m);
    solution_set(a, s, "tile_n", c->n);
    solution_set(a, s, "warpgroups", groups);
    solution_set(a, s, "alternate", c->crew == ALTERNATE);
    solution_set(a, s, "pair", c->pair);
    solution_set(a, s, "resident", c->resident);
    solution_set(a, s, "stages", c->stages);
    solution_set(a, s, "staged", c->staged);
    solution_set(a, s, "blocks", block_count(p, c));

    solution_set(a, s, "prefetch", prefetches(p, c));
    solution_set(a, s, "packed_bytes", packed_bytes(product, c));
    solution_set(a, s, "early_weights", product_weights_are_early(p->kernel));
    solution_set(a, s, "backwards", depth > product->n);
    solution_set(a, s, "lookahead", lookahead(p, c));
    solution_set(a, s, "tabled", c->tabled);
    solution_set(a, s, "cut_1", cut(product, c, 1));
    solution_set(a, s, "cut_2", cut(product, c, 2));
    solution_set(a, s, "weights_by_row", p->epilogue.weights_by_row);
    solution_set(a, s, "tables_at", tables_at(p, c));
    solution_set(a, s, "staging_at", staging_at(p, c));
    tma_add_maps(a, s, p->kernel, c->m, c->n / c->pair);
    solution_set(a, s, "permuted", product->layout.bits || tma_permute_b(s));
    if (c->staged)
        tma_add_store_maps(a, s, p->kernel);
    s->threads = 128 * (groups + 1);
    s->blocks_per_processor = c->crew == SINGLE ? 2 : 1;
    s->grid[0] = block_count(p, c);
    s->cluster[0] = c->pair;
    s->shared_bytes = (int)shared_bytes(p, c);
    s->cost_us = cost(p, c);
    s->usual_us = tma_usual_us(p, cost, c);
    spread_blocks(p->machine, s);
}

static bool suits(const TmaProblem *p, const Choice *c)
{
    const Product *product = p->product;
    const int64_t count = tile_count(product, c), processors = p->machine->processors;

    if (c->stages < 3 || lookahead(p, c) < 1 || count >= INT32_MAX / 2 ||
        count < (c->crew == ALTERNATE ? processors + 1 : processors / 2))
        return false;
    if (mixes_segments(product, c) &&
        group_rows(c) * c->n > (product_promotes(product) ? 64 : 128) * 128)
        return false;
    if (c->staged && (mixes_segments(product, c) || !tma_takes_stores(p->kernel)))
        return false;
    if (c->m >= 2 * product->m || (c->n > STRIP_WIDTH && c->n >= 2 * product->n))
        return false;
    /* While one warpgroup adds up a slab, the other must be multiplying. */
    if (product_promotes(product) &&
        (c->crew != DIVIDED || (group_rows(c) + 64) * c->n / 128 > PROMOTED_SUMS))
        return false;
    if (product->layout.bits)
        return c->crew != SINGLE && c->pair == 1 && !c->resident && c->m >= c->n;
    if (c->resident)
        return product->batch == 1 && c->pair == 1 && count > block_count(p, c) &&
               ceil_div(product->n, c->n) <= processors / 8;
    return c->pair == 1 || (c->crew != SINGLE && c->n % (STRIP_WIDTH * c->pair) == 0 &&
                            product->m > c->m && tma_slabs(product) >= 4);
}

/* With the deepest ring that fits. */
static void offer(Arena *a, const TmaProblem *p, Choice c, SolutionList *list)
{
    const int budget = shared_budget(p->machine, c.crew == SINGLE ? 2 : 1);

    for (c.stages = MAX_STAGES; c.stages && shared_bytes(p, &c) > budget;)
        c.stages--;
    if (suits(p, &c))
        add(a, p, &c, list);
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    if (!(k->product.layout.bits ? tma_takes_a(m, k) && !k->product.im2col.spatial
                                 : tma_takes(m, k)))
        return;

    const TmaProblem p = tma_problem(a, m, k);
    for (int i = 0; i < COUNT(tiles); i++) {
        for (int sharing = 0; sharing < 3; sharing++) {
            Choice c = tiles[i];
            const int strips = c.n / STRIP_WIDTH;

            c.pair = sharing == 1 ? 2 : 1;
            c.resident = sharing == 2;
            c.tabled = needs_table(&p, c);
            offer(a, &p, c, list);
            c.staged = strips % 2 ? strips : 2;
            offer(a, &p, c, list);
        }
    }
}

const Family gemm_persistent_family = {"gemm_persistent", "gemm_persistent.cuh", TARGET_CUDA,
                                       KERNEL_PRODUCT, propose};
