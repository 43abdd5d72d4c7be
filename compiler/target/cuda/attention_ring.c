/* Attention for few rows of many sequences: see codegen/kernels/cuda/attention/attention_ring.cuh.
 */
#include "base/checked.h"
#include "target/cuda/attention.h"
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/limits.h"

#include <math.h>

enum { TILE_ROWS = 16, STAGES = 2, SPARE_REGISTERS = 44, MAX_REGISTERS = 255 };

typedef struct {
    int warps, warp_keys, splits;
} Choice;

static int64_t block_count(const Attention *at, Choice c)
{
    return attention_tiles(at, TILE_ROWS) * c.splits;
}

static int64_t slot_bytes(const Attention *at, Choice c)
{
    return c.warp_keys * round_up(attention_key_bytes(at, at->value_size), 128);
}

static int64_t shared_bytes(const Attention *at, Choice c)
{
    const int64_t rows = attention_rows(at), part = 4 * at->value_size + 16;

    return c.warps * max64(STAGES * slot_bytes(at, c), rows * part) +
           (c.splits > 1 ? round_up(rows, c.splits) : 1) * part + 16;
}

static int64_t registers(const Attention *at, Choice c)
{
    return SPARE_REGISTERS + at->size / 4 + at->value_size / 2 + c.warp_keys +
           attention_adjustment_registers(at, c.warp_keys);
}

static int resident_blocks(const Machine *m, const Attention *at, Choice c)
{
    return (int)min64(2048 / c.warps / registers(at, c),
                      (m->processor_shared_bytes + 1024) / (shared_bytes(at, c) + 1024));
}

/* The slower of two sets the pace: the waves of blocks, and the memory. The first blocks start and
 * the last ones end with the memory partly idle, and the longer each takes, the more so. */
static double cost_us(const Machine *m, const Attention *at, Choice c)
{
    const struct attention_ring_costs *fit = &m->costs->attention_ring;
    const double load = (double)block_count(at, c) / m->processors;
    const double passes = ceil(attention_seen_keys(at) / (c.splits * c.warps * c.warp_keys));
    const double pass =
        fit->pass_us + (double)(c.warp_keys * (at->size + at->value_size)) * fit->element_us;
    const double block = fit->start_us + (c.splits > 1 ? fit->split_us : 0) + passes * pass;
    const double latency = fmax(load / resident_blocks(m, at, c), 1) * block;
    const double reading = attention_reading_us(m, at) + load * c.warps * fit->warp_us;

    return fit->launch_us + pow(pow(latency, 4) + pow(reading, 4), 0.25) + fit->tail * block;
}

static int64_t stride_bytes(const Attention *at, const Operand *x)
{
    return attention_runs(at, x).stride * attention_element_bytes(at, x);
}

static void offer(Arena *a, const Machine *m, const Attention *at, Choice c, SolutionList *list)
{
    if (registers(at, c) > MAX_REGISTERS || shared_bytes(at, c) > m->shared_bytes ||
        c.splits * c.warps * c.warp_keys > at->keys ||
        (c.splits > 1 && (!machine_has(m, FEATURE_CLUSTERS) || c.warps < 4 ||
                          block_count(at, c) > 16 * m->processors)))
        return;

    Solution *s = attention_solution(a, list, &attention_ring_family, at, TILE_ROWS, c.warps);

    solution_set(a, s, "tile_values", at->value_size);
    solution_set(a, s, "warp_keys", c.warp_keys);
    solution_set(a, s, "splits", c.splits);
    solution_set(a, s, "key_stride", stride_bytes(at, &at->k));
    solution_set(a, s, "value_stride", stride_bytes(at, &at->v));
    s->grid[0] = block_count(at, c);
    s->cluster[0] = c.splits;
    s->shared_bytes = (int)shared_bytes(at, c);
    s->blocks_per_processor = resident_blocks(m, at, c);
    s->cost_us = cost_us(m, at, c);
}

static bool can_copy(const Attention *at, const Operand *x)
{
    const int64_t run = attention_runs(at, x).length;

    return attention_lies_in_units(at, x) && (run == at->keys || run % 16 == 0);
}

static bool suits(const Machine *m, const Attention *at)
{
    return cuda_takes_attention(m, at) && dtype_is_half(at->dtype) &&
           attention_rows(at) <= TILE_ROWS && (at->size | at->value_size) % ATTENTION_SLAB == 0 &&
           at->k.format.code == at->v.format.code && can_copy(at, &at->k) && can_copy(at, &at->v);
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    if (!suits(m, &k->attention))
        return;
    for (int warp_keys = 16; warp_keys <= 32; warp_keys *= 2)
        for (int warps = 2; warps <= 8; warps *= 2)
            for (int splits = 1; splits <= 8; splits *= 2)
                offer(a, m, &k->attention, (Choice){warps, warp_keys, splits}, list);
}

const Family attention_ring_family = {"attention_ring", "attention_ring.cuh", TARGET_CUDA,
                                      KERNEL_ATTENTION, propose};
