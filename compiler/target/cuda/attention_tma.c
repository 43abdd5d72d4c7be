/* Attention for long sequences, fed by the copy engine: see
 * codegen/kernels/cuda/attention/attention_tma.cuh. */
#include "base/checked.h"
#include "target/cuda/attention.h"
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/limits.h"
#include "target/cuda/residency.h"

#include <math.h>

enum {
    PANEL = 64,               /* elements of a row of 128 bytes */
    BARRIER_BYTES = 256,      /* after the rings */
    SECTION_BYTES = 20 << 20, /* of keys and values, that stay in L2 */
    SPARE_REGISTERS = 28,     /* beside the scores, weights and sums */
};

typedef struct {
    int warpgroups, tile_keys, stages, query_stages;
    bool paired, resident, preloads;
} Choice;

static int64_t key_codes(const Attention *at)
{
    return attention_key_codes(at, at->value_size);
}

static int64_t box_keys(const Attention *at, Choice c)
{
    const int64_t run = gcd64(attention_runs(at, &at->k).length, attention_runs(at, &at->v).length);

    return attention_is_paged(at) ? gcd64(run, c.tile_keys) : c.tile_keys;
}

static int64_t job_count(const Attention *at, Choice c)
{
    return attention_tiles(at, 64 * c.warpgroups) * attention_parts(at);
}

static int blocks_per_processor(Choice c)
{
    return c.paired ? 2 : 1;
}

static int shared_bytes(const Attention *at, Choice c)
{
    const int64_t size = round_up(at->size, PANEL), width = round_up(attention_width(at), PANEL);

    return (int)(2 * (size * 64 * c.warpgroups * c.query_stages +
                      (size + width) * c.tile_keys * c.stages) +
                 key_codes(at) * c.tile_keys * c.stages) +
           BARRIER_BYTES;
}

/* The assembler holds one instruction to the registers that a thread starts with. */
static bool fits(const Machine *m, const Attention *at, Choice c)
{
    const int registers = c.warpgroups == 3 ? 160 : c.paired ? 216 : 232;
    const int64_t sums = round_up(attention_width(at), ATTENTION_SLAB) / 2;
    const int64_t held = sums + c.tile_keys * 3 / 4 +
                         (c.preloads ? attention_adjustment_registers(at, c.tile_keys) : 0);
    const int room = shared_budget(m, blocks_per_processor(c));

    return held + SPARE_REGISTERS <= registers && shared_bytes(at, c) <= room &&
           (registers == 232 || max64(sums, c.tile_keys / 2) <= 88) && box_keys(at, c) % 8 == 0;
}

/* Of one block, among `sharing` on its processor. The slowest of four sets the pace: the processor
 * for all the warpgroups, one warpgroup's own chain of waits, the copy engine, which is slow to
 * fill out a short row, and the warps that widen codes. */
static double step_us(const Machine *m, const Attention *at, Choice c, int sharing)
{
    const struct attention_tma_costs *fit = &m->costs->attention_tma;
    const int64_t width = attention_width(at), work = attention_score_work(at);
    const bool loads = attention_score_loads(at);
    const bool clamps = work && loads && (at->first || at->keys % c.tile_keys);
    const double scores = 64.0 * c.tile_keys;
    const double sizes = (double)(round_up(at->size, 16) + round_up(width, ATTENTION_SLAB));
    const double products = 2 * scores * sizes * m->processors / (m->flops_per_us * fit->peak);
    const double softmax =
        scores * fit->score_us * (1 + fit->rescoring * (double)work + clamps * fit->clamped_load);
    const double busy = (sharing > 1 ? 2 * fit->pairing : c.warpgroups) * (products + softmax);
    const double alone = fit->step_us + (loads && !c.preloads ? fit->load_us : 0) +
                         fit->lone_products * products + fit->lone_softmax * softmax;
    const int short_rows = key_codes(at) ? 0 : (at->size % PANEL != 0) + (width % PANEL != 0);
    const double copy = sharing * c.tile_keys * short_rows * fit->short_row_us;
    const double widening = (double)(c.tile_keys * key_codes(at)) * fit->code_us;

    return pow(pow(busy, 6) + pow(alone, 6) + pow(copy, 6) + pow(widening, 6), 1.0 / 6);
}

static double cost_us(const Machine *m, const Attention *at, Choice c)
{
    const struct attention_tma_costs *fit = &m->costs->attention_tma;
    const double load = (double)job_count(at, c) / (m->processors * blocks_per_processor(c));
    const double step = step_us(m, at, c, c.paired && load > 0.5 ? 2 : 1);
    const bool looks_up = (at->first && at->first->loads) || (at->end && at->end->loads);
    const double restart = load <= 1 || c.query_stages > 1 ? 0
                           : c.resident                    ? fit->query_us
                                                           : fit->block_us;
    const double job = fit->job_us + restart + (looks_up ? fit->range_us : 0) +
                       fit->column_us * (double)(attention_width(at) * c.warpgroups);
    /* Where ranges move with the query, a taller tile sees more keys. */
    const double spread =
        at->first ? 64.0 * (c.warpgroups - 1) * (double)at->kv_heads / (double)at->heads : 0;
    const double seen = attention_seen_keys(at) + spread, most = attention_most_keys(at) + spread;
    const double longest = job + step * ceil(most / c.tile_keys);
    const double usual = job + step * fmax(seen / c.tile_keys + 0.25, 1);
    const double time = seen < most ? fmax(longest, load * usual) : ceil(load) * longest;
    /* Resident blocks take their tiles in a fixed order, whatever the sequences' lengths are. */
    const double waste = c.resident && at->length && at->batch > 1 ? fit->imbalance : 1;
    const double reading =
        attention_reading_us(m, at) * (attention_is_paged(at) ? fit->paged_reading : 1);

    return fit->launch_us + (at->length ? fit->length_us : 0) + waste * fmax(time, reading);
}

/* The kv heads whose keys and values fit in L2 together: a number that divides them all. */
static int64_t section(const Attention *at)
{
    const int64_t pairs = at->batch * at->kv_heads;
    int64_t most = SECTION_BYTES / (at->keys * attention_key_bytes(at, at->value_size));

    if (!at->offset)
        return 1;
    for (most = max64(min64(most, pairs), 1); pairs % most;)
        most--;
    return most;
}

static TensorMap key_map(const char *name, const Attention *at, const Operand *x, int64_t box)
{
    const KeyRuns runs = attention_runs(at, x);
    const int64_t size = x->chunks * x->lanes;
    const int64_t last = x->index->high - (runs.length - 1) * runs.stride - (size - x->lanes);
    const int bytes = attention_element_bytes(at, x);

    return (TensorMap){.name = name,
                       .arg = x->arg,
                       .offset_bytes = bytes * x->index->low,
                       .rank = 3,
                       .dims = {size, runs.length, (last - x->index->low) / runs.unit + 1},
                       .stride_bytes = {0, bytes * runs.stride, bytes * runs.unit},
                       .box = {x->format.code ? (int)size : PANEL, (int)box, 1},
                       .steps = {1, 1, 1},
                       .swizzle_bytes = x->format.code ? 0 : 2 * PANEL};
}

static Choice with_more(Choice c, int stages, int query_stages)
{
    c.stages += stages;
    c.query_stages += query_stages;
    return c;
}

static void offer(Arena *a, const Machine *m, const Attention *at, Choice c, SolutionList *list)
{
    const int64_t places = (int64_t)m->processors * blocks_per_processor(c);

    if (!fits(m, at, c) || (c.resident && job_count(at, c) <= places))
        return;
    if (c.resident && fits(m, at, with_more(c, 0, 1)))
        c = with_more(c, 0, 1);
    if (c.warpgroups == 1 && at->keys > 2 * c.tile_keys && fits(m, at, with_more(c, 1, 0)))
        c = with_more(c, 1, 0);

    Solution *s = attention_solution(a, list, &attention_tma_family, at, 64 * c.warpgroups,
                                     4 * c.warpgroups + 4);

    s->grid[0] = c.resident ? places : job_count(at, c);
    solution_set(a, s, "warpgroups", c.warpgroups);
    solution_set(a, s, "tile_keys", c.tile_keys);
    solution_set(a, s, "stages", c.stages);
    solution_set(a, s, "query_stages", c.query_stages);
    solution_set(a, s, "paired", c.paired);
    solution_set(a, s, "preloads", c.preloads);
    solution_set(a, s, "blocks", s->grid[0]);
    solution_set(a, s, "section", section(at));
    solution_set(a, s, "paged", attention_is_paged(at));
    solution_set(a, s, "box_keys", box_keys(at, c));
    list_push(a, &s->maps, key_map("map_k", at, &at->k, box_keys(at, c)));
    list_push(a, &s->maps, key_map("map_v", at, &at->v, box_keys(at, c)));
    s->shared_bytes = shared_bytes(at, c);
    s->blocks_per_processor = blocks_per_processor(c);
    s->cost_us = cost_us(m, at, c);
}

static bool has_map(const Attention *at, const Operand *x)
{
    const KeyRuns runs = attention_runs(at, x);
    const int64_t size = x->chunks * x->lanes;

    /* A row of codes is one box. */
    if (x->format.code && (size > ATTENTION_WIDTH || !attention_lies_in_units(at, x)))
        return false;
    return runs.length && (x->index->high - x->index->low) / runs.unit < INT32_MAX;
}

/* The few widest tiles of keys that fit, and are not mostly empty. */
static void offer_widths(Arena *a, const Machine *m, const Attention *at, Choice c,
                         SolutionList *list)
{
    static const int widths[] = {192, 176, 160, 128, 112, 96, 80, 64, 32};

    for (int i = 0, offered = 0; i < COUNT(widths) && offered < 4; i++) {
        c.tile_keys = widths[i];
        if (!fits(m, at, c) || (offered && c.tile_keys < 64) ||
            (c.tile_keys > 64 && widths[i + 1] >= at->keys))
            continue;
        offered++;
        for (int resident = 0; resident < 2; resident++) {
            c.resident = resident;
            offer(a, m, at, c, list);
        }
    }
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    static const Choice teams[] = {
        {.warpgroups = 1}, {.warpgroups = 1, .paired = true}, {.warpgroups = 2}, {.warpgroups = 3}};
    const Attention *at = &k->attention;

    if (!machine_has(m, FEATURE_BULK_COPY | FEATURE_WGMMA) || !cuda_takes_attention(m, at) ||
        !dtype_is_half(at->dtype) || at->k.format.code != at->v.format.code ||
        !has_map(at, &at->k) || !has_map(at, &at->v))
        return;
    for (int i = 0; i < COUNT(teams); i++) {
        Choice c = teams[i];

        if (attention_rows(at) <= 64 * (c.warpgroups - 1))
            continue;
        c.stages = 2;
        c.query_stages = 1;
        c.preloads = at->mask && !attention_adjustment_registers(at, 64);
        offer_widths(a, m, at, c, list);
        c.preloads = true;
        if (attention_adjustment_registers(at, 64))
            offer_widths(a, m, at, c, list);
    }
}

const Family attention_tma_family = {"attention_tma", "attention_tma.cuh", TARGET_CUDA,
                                     KERNEL_ATTENTION, propose};
