/* The CUDA family for a body with stages whose rows are columns in memory: neighbouring threads,
 * and a thread's lanes, take neighbouring rows. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/layouts/traffic.h"

enum { MAX_RUN = 8, MAX_THREADS = 1024, CACHED_ROUNDS = 16, CACHED_BYTES = 256 };

/* Whether some load is closer to that of the next row than to that of the next element. */
static bool reads_columns(Arena *a, const Body *b)
{
    const ExprList all = body_expressions(a, b);
    int64_t next_element[VAR_COUNT] = {0};

    next_element[b->lanes > 1 ? VAR_LANE : VAR_CHUNK] = 1;
    for (int i = 0; i < all.count && b->rows > 1; i++) {
        const Expr *index = all.items[i]->kind == EX_LOAD ? all.items[i]->operands[0] : NULL;

        if (index && index_travel(a, index, (int64_t[VAR_COUNT]){[VAR_ROW] = 1}, 1) == 1 &&
            index_travel(a, index, next_element, 1) > 1)
            return true;
    }
    return false;
}

typedef struct {
    Tiling tiling;
    const Traffic *traffic;
    double bytes;
    int64_t chunk_bytes;
} Problem;

/* A block has `across` threads side by side, each with rows of its own, and `depth` along those. */
static Solution propose_block(Arena *a, const Machine *m, const Problem *p, int across, int depth)
{
    const struct traffic_costs *fit = &m->costs->traffic;
    const Body *b = &p->tiling.body;
    const int warps = across * depth / 32, stages = b->stages.count;
    const int64_t rounds = ceil_div(b->chunks, depth);
    const bool cached = rounds <= CACHED_ROUNDS && rounds * p->chunk_bytes <= CACHED_BYTES;
    const Arrangement threads = {32.0 / across, across, depth, across, false};
    Solution s = {.family = &columns_family, .threads = across * depth};

    solution_set(a, &s, "run", b->lanes);
    solution_set(a, &s, "depth", depth);
    solution_set(a, &s, "across", across);
    solution_set(a, &s, "cached", cached);
    s.grid[0] = ceil_div(b->rows, across);
    s.shared_bytes = warps > 1 ? (warps + 1) * across * b->lanes * 8 : 0;

    const double needed = traffic_instructions(p->traffic) * (double)(b->rows * b->chunks);
    const double each = traffic_instructions(p->traffic) * (double)rounds +
                        stages * (fit->merge_instructions * b->lanes + fit->stage_instructions);
    const double passes = cached ? 1 : stages + 1;
    const double bytes = p->bytes * (1 + fit->reread * (passes - 1));

    s.cost_us = body_cost(m, bytes, &s,
                          cached ? 1 + each / fit->round_instructions : passes * (double)rounds) +
                m->costs->rows.barrier_us * stages * warps / 4 +
                fit->crowded_block * s.threads / MAX_THREADS * bytes / m->bytes_per_us +
                traffic_excess_us(m, p->traffic, threads, bytes,
                                  each * (double)s.grid[0] * s.threads / needed);
    return s;
}

/* Keeps the best depth for each width of a block. */
static void propose_run(Arena *a, const Machine *m, const Problem *p, SolutionList *list)
{
    const Body *b = &p->tiling.body;

    for (int across = 2; across <= 32 && across < 2 * max64(b->rows, 2); across *= 2) {
        Solution *best = NULL;

        for (int depth = 32 / across; across * depth <= MAX_THREADS; depth *= 2) {
            const Solution s = propose_block(a, m, p, across, depth);

            if (!best || s.cost_us < best->cost_us)
                *(best = best ? best : solution_add(a, list, &columns_family)) = s;
        }
    }
}

static void propose_columns(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    if (!k->body.stages.count)
        return;

    Arena *scratch = arena_create();
    const bool suits = reads_columns(scratch, &k->body);

    for (int run = 1; suits && run <= gcd64(k->body.rows, MAX_RUN); run *= 2) {
        Problem p = {tile_rows(scratch, k, run), .bytes = kernel_bytes(scratch, k)};

        p.traffic = body_traffic(scratch, k, &p.tiling);
        p.chunk_bytes = body_chunk_bytes(scratch, &p.tiling.body);
        propose_run(a, m, &p, list);
    }
    arena_free(scratch);
}

const Family columns_family = {"columns", "columns.cuh", TARGET_CUDA, KERNEL_ROWS, propose_columns};
