/* Attention for few rows, split over keys: see codegen/kernels/cuda/attention/attention_split.cuh.
 */
#include "base/checked.h"
#include "target/cuda/attention.h"
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/limits.h"
#include "target/cuda/residency.h"

#include <math.h>

/* With more blocks than this for each processor, latency no longer matters. */
enum { MAX_WAVES = 8, MAX_REGISTERS = 240 };

/* For operands on their way to the tensor cores. */
enum { CUTTING_REGISTERS = 32, WIDENING_REGISTERS = 12 };

/* With more, a decoder's step leaves the two products after it no room to start early. */
enum { NEIGHBOURLY_REGISTERS = 192 };

typedef struct {
    int tile_rows, tile_values, warps, warp_keys, splits;
} Choice;

static int64_t block_count(const Attention *at, Choice c)
{
    return attention_tiles(at, c.tile_rows) * ceil_div(at->value_size, c.tile_values) * c.splits;
}

static int pass_keys(Choice c)
{
    return c.splits * c.warps * c.warp_keys;
}

static int live_rows(const Attention *at, Choice c)
{
    return (int)min64(attention_rows(at), c.tile_rows);
}

static int64_t registers(const Attention *at, Choice c)
{
    const int64_t size = attention_slabs(at) * ATTENTION_SLAB;
    const int64_t queries = round_up(live_rows(at, c), 8) * size * dtype_bytes(at->dtype) / 128;
    const int64_t key = size * attention_element_bytes(at, &at->k) +
                        (int64_t)c.tile_values * attention_element_bytes(at, &at->v);
    const int64_t operands =
        c.warp_keys * key / 128 + (attention_passes(at)         ? CUTTING_REGISTERS
                                   : attention_key_codes(at, 1) ? WIDENING_REGISTERS
                                                                : 0);
    const int64_t per_tile =
        (c.tile_values + c.warp_keys) / 2 + attention_adjustment_registers(at, c.warp_keys);

    return 24 + queries + operands + c.tile_rows / 16 * per_tile;
}

static int resident_blocks(const Attention *at, Choice c)
{
    return (int)max64(1, 2048 / c.warps / (registers(at, c) + 16));
}

static int shared_bytes(const Attention *at, Choice c)
{
    const int rows = live_rows(at, c);
    const int of_blocks = c.splits > 1 ? (int)round_up(rows, c.splits) : 1;

    return (c.warps * rows + of_blocks) * (4 * c.tile_values + 16) + 16;
}

static double cost_us(const Machine *m, const Attention *at, Choice c)
{
    const struct attention_split_costs *fit = &m->costs->attention_split;
    const double seen = attention_seen_keys(at), blocks = (double)block_count(at, c);
    const double passes = ceil(seen / pass_keys(c)), load = ceil(blocks / m->processors);
    const double resident = resident_blocks(at, c);
    const double key_bytes = (double)attention_key_bytes(at, c.tile_values);
    const double multiplied = (double)((at->size + c.tile_values) * dtype_bytes(at->dtype)) *
                              fmax(attention_passes(at), 1);
    const double arithmetic =
        c.tile_rows * c.warp_keys * multiplied * fit->row_byte_us +
        (double)(c.warp_keys * attention_key_codes(at, c.tile_values)) * fit->code_us;
    /* Eight warps take the registers that the products on either side need to start early. So do
     * several blocks of one sequence's step, which is over too soon to make up for it. */
    const double most = ceil(blocks / usable_processors(m, c.splits));
    const bool steps = at->length && at->batch == 1 && at->queries == 1 && most > 1;
    const int hindrances =
        (c.warps > 4) + (steps && most * (double)registers(at, c) > NEIGHBOURLY_REGISTERS);
    /* Each few keys wait for the look-up of their own page. */
    const bool looks_up = at->k.arg != NO_ARG && at->k.index->loads && attention_is_paged(at);
    const double lookups = looks_up ? c.warp_keys * fit->paged_key_us : 0;
    const double latency = passes * (fit->pass_us + lookups + arithmetic) +
                           (c.splits > 1 ? fit->split_us : 0) + (at->length ? fit->length_us : 0) +
                           hindrances * fit->many_warps_us;
    /* Blocks that start early crowd onto whichever processors are free. */
    const double crowd = at->length ? 1 : fmin(4, 1 + fit->crowding * blocks / m->processors);
    const double traffic =
        fmax(load, crowd) * (seen / c.splits * key_bytes / fit->key_bytes_per_us +
                             shared_bytes(at, c) / fit->shared_bytes_per_us +
                             passes * arithmetic * (c.warps / 4.0 - 0.5));

    return fit->launch_us + ceil(load / resident) * latency +
           fmax(traffic, attention_reading_us(m, at));
}

static bool suits(const Machine *m, const Attention *at, Choice c)
{
    const bool least = c.splits == 1 && c.warps == 4 && c.warp_keys <= 16;

    if (attention_passes(at) ? c.tile_rows > 16 || c.warp_keys > 32 : c.warp_keys < 16)
        return false;
    if (c.splits > 1 &&
        (!machine_has(m, FEATURE_CLUSTERS) || block_count(at, c) > 2 * m->processors))
        return false;
    if (attention_rows(at) > 16 && block_count(at, c) > MAX_WAVES * m->processors)
        return false;
    return (least || pass_keys(c) < 2 * at->keys) && attention_rows(at) > c.tile_rows - 16 &&
           registers(at, c) <= min64(MAX_REGISTERS, 2048 / c.warps) &&
           shared_bytes(at, c) <= min64(m->processor_shared_bytes / 2, m->shared_bytes);
}

/* What a warp's columns are a multiple of. */
static int column_unit(const Attention *at)
{
    return attention_passes(at) ? 2 * ATTENTION_SLAB : ATTENTION_SLAB;
}

/* Halves the columns until the registers suffice; each block then repeats the scores. */
static Choice within_registers(const Attention *at, Choice c, int most)
{
    while (c.tile_values > 2 * ATTENTION_SLAB && registers(at, c) > most)
        c.tile_values = (int)round_up(c.tile_values / 2, column_unit(at));
    return c;
}

static void offer(Arena *a, const Machine *m, const Attention *at, Choice c, SolutionList *list)
{
    if (!suits(m, at, c))
        return;

    Solution *s = attention_solution(a, list, &attention_split_family, at, c.tile_rows, c.warps);

    solution_set(a, s, "tile_values", c.tile_values);
    solution_set(a, s, "warp_keys", c.warp_keys);
    solution_set(a, s, "splits", c.splits);
    s->grid[0] = block_count(at, c);
    s->cluster[0] = c.splits;
    s->shared_bytes = shared_bytes(at, c);
    s->blocks_per_processor = resident_blocks(at, c);
    s->cost_us = cost_us(m, at, c);
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    static const struct {
        int tile_rows, warps, warp_keys;
    } shapes[] = {{16, 4, 16}, {16, 4, 32}, {16, 4, 64}, {16, 8, 16}, {16, 8, 32},
                  {32, 4, 32}, {32, 8, 16}, {32, 8, 32}, {16, 4, 8},  {16, 8, 8}};
    const Attention *at = &k->attention;

    if (!cuda_takes_attention(m, at))
        return;
    for (int i = 0; i < COUNT(shapes); i++) {
        for (int splits = 1; splits <= 8; splits *= 2) {
            const Choice c = {.tile_rows = shapes[i].tile_rows,
                              .tile_values = (int)round_up(at->value_size, column_unit(at)),
                              .warps = shapes[i].warps,
                              .warp_keys = shapes[i].warp_keys,
                              .splits = splits};
            const Choice wide = within_registers(at, c, MAX_REGISTERS);
            const Choice narrow = within_registers(at, c, NEIGHBOURLY_REGISTERS);

            offer(a, m, at, wide, list);
            if (at->queries == 1 && narrow.tile_values < wide.tile_values)
                offer(a, m, at, narrow, list);
        }
    }
}

const Family attention_split_family = {"attention_split", "attention_split.cuh", TARGET_CUDA,
                                       KERNEL_ATTENTION, propose};
