/* The CUDA families that run a body alone: `map` when it has no stages, else `rows`. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/layouts/traffic.h"

enum { CACHED_ROUNDS = 8, NARROW_BYTES = 128, CACHED_BYTES = 320 };

/* What strides and arithmetic add, which is much the same for every solution of these two. */
static double plain_excess_us(const Machine *m, const Kernel *k, double bytes)
{
    Arena *scratch = arena_create();
    const Tiling plain = {k->body, .run = k->body.lanes};
    const double us = traffic_excess_us(m, body_traffic(scratch, k, &plain),
                                        arrange_along_rows(k->body.chunks, 128), bytes, 1);

    arena_free(scratch);
    return us;
}

static void propose_map(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    if (k->body.stages.count)
        return;

    const struct rows_costs *fit = &m->costs->rows;
    const int64_t chunks = k->body.rows * k->body.chunks;
    const int64_t chunk_bytes = body_chunk_bytes(a, &k->body);
    const double bytes = kernel_bytes(a, k);
    const double excess_us = plain_excess_us(m, k, bytes);

    for (int items = 1; items <= 4; items *= 2) {
        for (int threads = 128; threads <= 256; threads *= 2) {
            if (items > 1 && chunks < (int64_t)m->processors * RESIDENT_THREADS)
                continue;

            Solution *s = solution_add(a, list, &map_family);
            solution_set(a, s, "items", items);
            solution_set(a, s, "warps", threads / 32);
            s->threads = threads;
            s->grid[0] = ceil_div(chunks, (int64_t)threads * items);
            s->cost_us = body_cost(m, bytes, s, items) + excess_us;
            if (items > 1 && items * chunk_bytes > CACHED_BYTES)
                s->cost_us *= fit->crowded_items;
        }
    }
}

/* Narrow chunks, as rows of an odd length have, take more rounds to keep as many bytes in flight.
 */
static int cached_rounds(Arena *a, const Body *b)
{
    return (int)max64(NARROW_BYTES / max64(body_chunk_bytes(a, b), 4), CACHED_ROUNDS);
}

/* Whether body.cuh keeps so many rounds in registers, each with a copy of the row's own loads. */
static bool stays_cached(Arena *a, const Body *b, int64_t rounds)
{
    const ExprList all = body_expressions(a, b);
    int64_t bytes = body_chunk_bytes(a, b);

    for (int i = 0; i < all.count; i++)
        if (all.items[i]->kind == EX_LOAD && !(all.items[i]->vars & VAR_BIT(VAR_CHUNK)))
            bytes += 4;
    return rounds <= cached_rounds(a, b) && (rounds == 1 || rounds * bytes <= CACHED_BYTES);
}

static void propose_row_threads(Arena *a, const Machine *m, const Kernel *k, SolutionList *list,
                                int row_threads)
{
    const struct rows_costs *fit = &m->costs->rows;
    const Body *b = &k->body;
    const int64_t rounds = ceil_div(b->chunks, row_threads);
    const int64_t passes = stays_cached(a, b, rounds) ? 1 : b->stages.count + 1;
    const double bytes = kernel_bytes(a, k);

    for (int wanted = 32; wanted <= 256; wanted *= 2) {
        const int rows = wanted / row_threads;

        if (wanted > 32 && (rows < 2 || rows >= 2 * b->rows || wanted % row_threads))
            continue;

        Solution *s = solution_add(a, list, &rows_family);
        solution_set(a, s, "row_threads", row_threads);
        solution_set(a, s, "block_rows", max64(rows, 1));
        s->threads = row_threads * (int)max64(rows, 1);
        s->grid[0] = ceil_div(b->rows, max64(rows, 1));
        s->shared_bytes = row_threads > 32 ? s->threads / 32 * 16 : 0;
        s->cost_us = body_cost(m, bytes, s,
                               (double)(rounds * passes) * (passes > 1 ? fit->uncached_round : 1)) +
                     (row_threads > 32 ? fit->barrier_us * b->stages.count : 0) +
                     (row_threads < 32
                          ? fit->narrow_row_traffic * (double)(rounds - 1) * bytes / m->bytes_per_us
                          : 0);
    }
}

static void propose_rows(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const int first = list->count;
    int previous = 0;

    if (!k->body.stages.count)
        return;
    for (int rounds = cached_rounds(a, &k->body); rounds >= 1; rounds--) {
        const int64_t needed = ceil_div(k->body.chunks, rounds);
        int threads = needed > 32 ? (int)min64(round_up(needed, 32), 1024) : 1;

        while (threads < needed && threads < 32)
            threads *= 2;
        if (threads != previous && (rounds <= 4 || rounds % CACHED_ROUNDS == 0))
            propose_row_threads(a, m, k, list, previous = threads);
    }

    const double excess_us = plain_excess_us(m, k, kernel_bytes(a, k));
    for (int i = first; i < list->count; i++)
        list->items[i]->cost_us += excess_us;
}

const Family map_family = {"map", "map.cuh", TARGET_CUDA, KERNEL_ROWS, propose_map};
const Family rows_family = {"rows", "rows.cuh", TARGET_CUDA, KERNEL_ROWS, propose_rows};
