/* Attention for many rows, through shared memory: see
 * codegen/kernels/cuda/attention/attention_tiled.cuh. */
#include "base/checked.h"
#include "target/cuda/attention.h"
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/limits.h"

#include <math.h>

enum { MAX_REGISTERS = 240, PANEL_BYTES = 128 };

/* Tensor cores sum no more terms than this in f32. Other types take wider tiles. */
enum { FLOAT_KEYS = 32 };

typedef struct {
    int tile_rows, warps, tile_keys, stages;
    bool warpgroups;
    bool spread; /* takes so much shared memory that blocks cannot crowd onto a few processors */
} Choice;

static int64_t registers(const Attention *at, Choice c)
{
    const int64_t per_tile = round_up(attention_width(at), c.warpgroups ? 64 : ATTENTION_SLAB) / 2 +
                             c.tile_keys / 2 + attention_adjustment_registers(at, c.tile_keys);

    return (attention_passes(at) ? 68 : 44) + c.tile_rows / c.warps / 16 * per_tile;
}

static int shared_bytes(const Attention *at, Choice c)
{
    const int64_t key = round_up(at->size * dtype_bytes(at->dtype), PANEL_BYTES);
    const int64_t value = round_up(attention_width(at) * dtype_bytes(at->dtype), PANEL_BYTES);
    const int64_t queries = c.tile_rows * key, stage = c.tile_keys * (key + value);

    return (int)(queries + min64(c.stages, ceil_div(at->keys, c.tile_keys)) * stage);
}

static int64_t block_count(const Attention *at, Choice c)
{
    return attention_tiles(at, c.tile_rows) * attention_parts(at);
}

static int64_t processor_load(const Machine *m, const Attention *at, Choice c)
{
    return ceil_div(block_count(at, c), m->processors);
}

static int spread_bytes(const Machine *m, const Attention *at, Choice c)
{
    return (int)min64(m->processor_shared_bytes / (processor_load(m, at, c) + 1), m->shared_bytes);
}

static int resident_blocks(const Machine *m, const Attention *at, Choice c)
{
    return (int)max64(1, min64(m->processor_shared_bytes / (shared_bytes(at, c) + 1024),
                               2048 / c.warps / round_up(registers(at, c), 8)));
}

static double cost_us(const Machine *m, const Kernel *k, Choice c)
{
    const struct attention_tiled_costs *fit = &m->costs->attention_tiled;
    const Attention *at = &k->attention;
    const double load = (double)processor_load(m, at, c);
    const double steps =
        ceil(fmax(attention_seen_keys(at), attention_most_keys(at) / load) / c.tile_keys);
    const double resident = fmin(load, resident_blocks(m, at, c));
    const double sizes = (double)(at->size + attention_width(at));
    /* The softmax costs as much as some more elements of each head. Warps of 32 rows read
     * shared memory half as often, and a processor needs a dozen warps to hide their latency. */
    const double flops = 2.0 * c.tile_rows * c.tile_keys *
                         (sizes * fmax(fit->float_pass * attention_passes(at), 1) +
                          fit->softmax_elements + fit->rescoring * attention_score_work(at));
    const double rate =
        m->flops_per_us / m->processors *
        (c.warpgroups                 ? fit->warpgroup_peak
         : c.tile_rows > 16 * c.warps ? fit->tall_warp_peak
                                      : fit->warp_peak) *
        fmin(1, fit->least_occupancy + resident * c.tile_rows / fit->occupancy_rows);
    const double step =
        flops / rate +
        (double)(c.tile_keys * attention_key_codes(at, attention_width(at))) * fit->code_us +
        (double)(c.tile_keys * attention_key_bytes(at, attention_width(at))) /
            (c.stages > 2 && load == 1 && steps > 1 ? fit->deep_bytes_per_us : fit->bytes_per_us);

    /* Blocks that start early go wherever there is room, and the fullest processor sets the time.
     */
    const bool crowds =
        machine_has(m, FEATURE_OVERLAP) && !c.spread && resident_blocks(m, at, c) > load;
    const double share = (double)block_count(at, c) / m->processors / load;
    const double crowding = crowds ? 1 + fit->crowding * share : 1;

    const double time = (load > 1 ? load : fit->lone_block) * steps * step * crowding;
    const double reading =
        attention_reading_us(m, at) * (attention_is_paged(at) ? fit->paged_reading : 1);

    return (crowds ? fit->crowded_launch_us : fit->launch_us) +
           ceil(load / resident) * fit->wave_us + fit->step_us * steps + fmax(time, reading);
}

static void offer(Arena *a, const Machine *m, const Kernel *k, Choice c, SolutionList *list)
{
    const Attention *at = &k->attention;
    Solution *s = attention_solution(a, list, &attention_tiled_family, at, c.tile_rows, c.warps);

    solution_set(a, s, "tile_keys", c.tile_keys);
    solution_set(a, s, "stages", c.stages);
    solution_set(a, s, "warpgroups", c.warpgroups);
    solution_set(a, s, "spread", c.spread);
    s->grid[0] = block_count(at, c);
    s->shared_bytes = c.spread ? spread_bytes(m, at, c) : shared_bytes(at, c);
    s->blocks_per_processor = resident_blocks(m, at, c);
    s->cost_us = cost_us(m, k, c);
    if (!c.spread && machine_has(m, FEATURE_OVERLAP) &&
        resident_blocks(m, at, c) > processor_load(m, at, c)) {
        c.spread = true;
        offer(a, m, k, c, list);
    }
}

/* Fits any heads on any machine. */
static Choice general_choice(const Machine *m, const Attention *at)
{
    Choice c = {.tile_rows = 64, .warps = 4, .tile_keys = 32, .stages = 2};

    if (shared_bytes(at, c) > m->shared_bytes)
        c.tile_keys = 16;
    while (shared_bytes(at, c) > m->shared_bytes) {
        c.tile_rows /= 2;
        c.warps /= 2;
    }
    return c;
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    static const struct {
        int tile_rows, warps, tile_keys, stages;
        bool warpgroups;
    } shapes[] = {
        {64, 4, 64, 2, false},          {64, 4, 64, 3, false},
        {128, 4, 64, 3, false},         {128, 8, 64, 2, false},
        {128, 8, 64, 3, false},         {32, 2, 64, 3, false},
        {64, 4, 64, 2, true},           {64, 4, 64, 3, true},
        {64, 4, 128, 2, true},          {64, 4, 128, 3, true},
        {128, 8, 64, 2, true},          {128, 8, 64, 3, true},
        {128, 8, 128, 2, true},         {128, 8, FLOAT_KEYS, 2, false},
        {128, 8, FLOAT_KEYS, 3, false}, {64, 4, FLOAT_KEYS, 3, false},
        {32, 2, FLOAT_KEYS, 2, false},
    };
    const Attention *at = &k->attention;

    if (!cuda_takes_attention(m, at))
        return;
    offer(a, m, k, general_choice(m, at), list);
    for (int i = 0; i < COUNT(shapes); i++) {
        const Choice c = {shapes[i].tile_rows, shapes[i].warps,      shapes[i].tile_keys,
                          shapes[i].stages,    shapes[i].warpgroups, false};
        const bool suits = (c.tile_keys == FLOAT_KEYS) == (attention_passes(at) > 0);

        if (suits && attention_rows(at) > c.tile_rows / 2 && registers(at, c) <= MAX_REGISTERS &&
            shared_bytes(at, c) <= m->shared_bytes &&
            (!c.warpgroups || machine_has(m, FEATURE_WGMMA)))
            offer(a, m, k, c, list);
    }
}

const Family attention_tiled_family = {"attention_tiled", "attention_tiled.cuh", TARGET_CUDA,
                                       KERNEL_ATTENTION, propose};
