/* The CUDA family for a map whose operands are not all contiguous along its result's last axis.
 * A thread takes a tile that also spans a second axis: one along which an operand is contiguous, so
 * that the tile is turned in registers, or along which it repeats, so that the tile shares it. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/layouts/traffic.h"

#include <math.h>

enum {
    WORTH_TILING = 1 << 15,  /* elements */
    WORTH_SHARING = 1 << 22, /* likewise */
    MAX_STRIDES = 4,
    MAX_SIDE = 8,
    MAX_INSTRUCTIONS = 2000,  /* of a thread, which are all unrolled */
    MAX_RESULTS = 64,         /* likewise, in registers */
    MAX_EXCHANGED = 24 << 10, /* bytes of shared memory, so that enough blocks fit */
    THREADS = 128,
    KEPT_SOLUTIONS = 8, /* of each kind */
};

typedef List(int64_t) Sizes;

/* What an operand does along a second axis, from the most worth trying to the least. */
typedef enum { CONTIGUOUS, WINDOWED, REPEATED } Axis;

static int64_t element_count(const Body *b)
{
    return b->rows * b->chunks * b->lanes;
}

/* How far the index moves from the first element to this one. */
static int64_t travel_to(Arena *a, const Body *b, const Expr *index, int64_t element)
{
    const int64_t chunk = element / b->lanes;
    const int64_t to[VAR_COUNT] = {[VAR_ROW] = chunk / b->chunks,
                                   [VAR_CHUNK] = chunk % b->chunks,
                                   [VAR_LANE] = element % b->lanes};

    return index_travel(a, index, to, 1);
}

/* A thread stores its tile in runs, so every store has to be of the element itself. */
static bool stores_in_order(const Body *b)
{
    for (int i = 0; i < b->stores.count; i++) {
        const Store *s = &b->stores.items[i];
        int64_t row, chunk, lane;

        if (s->arg == NO_ARG || s->guard || s->index->loads || s->index->low ||
            s->index->high != element_count(b) - 1 || !index_stride(s->index, VAR_ROW, &row) ||
            !index_stride(s->index, VAR_CHUNK, &chunk) ||
            !index_stride(s->index, VAR_LANE, &lane) ||
            row != (b->rows > 1) * b->chunks * b->lanes || chunk != (b->chunks > 1) * b->lanes ||
            lane != (b->lanes > 1))
            return false;
    }
    return true;
}

/* In ascending order, without 1 and the number itself. */
static Sizes proper_divisors(Arena *a, int64_t number)
{
    Sizes all = {0};

    for (int64_t d = 2; d * d <= number; d++)
        if (number % d == 0)
            list_push(a, &all, d);
    for (int i = all.count - 1; i >= 0; i--)
        if (number / all.items[i] != all.items[i])
            list_push(a, &all, number / all.items[i]);
    return all;
}

static void add_stride(Arena *a, Sizes *strides, int64_t stride)
{
    for (int i = 0; i < strides->count; i++)
        if (strides->items[i] == stride)
            return;
    if (strides->count < MAX_STRIDES)
        list_push(a, strides, stride);
}

/* The least of the divisors over which the index moves by `wanted`, unless a step of 1 does. */
static void add_stride_that_moves(Arena *a, const Body *b, const Expr *index, int64_t wanted,
                                  Sizes divisors, Sizes *strides)
{
    for (int i = 0; travel_to(a, b, index, 1) != wanted && i < divisors.count; i++) {
        if (travel_to(a, b, index, divisors.items[i]) == wanted) {
            add_stride(a, strides, divisors.items[i]);
            return;
        }
    }
}

/* The axes along which the index moves within a word: one in a transpose, more in a shuffle. */
static void add_near_strides(Arena *a, const Body *b, const Expr *index, Sizes divisors,
                             Sizes *strides)
{
    int64_t stride = 1, step = travel_to(a, b, index, 1);

    for (int i = 0; i < divisors.count; i++) {
        const int64_t divisor = divisors.items[i], travel = travel_to(a, b, index, divisor);
        const bool further = stride > 1 ? travel > step : travel == 1 || step == 1;

        if (travel > 0 && travel <= MAX_SIDE / 2 && further && travel * stride != step * divisor) {
            add_stride(a, strides, divisor);
            stride = divisor;
            step = travel;
        }
    }
}

/* How often it reads, in effect, what many of a large body's results have in common: once for a
 * vector of gains, and more for the taps of a window. */
static int shared_loads(const Body *b, const Expr *index)
{
    if (element_count(b) < WORTH_SHARING)
        return 0;
    return index->vars & VAR_BIT(VAR_LOOP) ? 2 : index->high < element_count(b) / MAX_SIDE;
}

/* The second axes worth trying, by their strides in the result. None if whole chunks move already,
 * and the cache can serve the one that results may share. */
static Sizes find_strides(Arena *a, const Body *b)
{
    const ExprList all = body_expressions(a, b);
    const Sizes divisors = proper_divisors(a, element_count(b));
    Sizes strides = {0};
    bool scattered = b->lanes < MAX_SIDE / 2;
    int shared = 0;

    for (Axis axis = CONTIGUOUS; axis <= REPEATED; axis++) {
        for (int i = 0; i < all.count; i++) {
            const Expr *index = all.items[i]->kind == EX_LOAD ? all.items[i]->operands[0] : NULL;

            if (!index || (b->lanes > 1 && !expr_by_lane(index)))
                continue;
            scattered |= !index_is_adjacent(index, b->lanes);
            shared += axis == REPEATED ? shared_loads(b, index) : 0;

            const int64_t tap = index_travel(a, index, (int64_t[VAR_COUNT]){[VAR_LOOP] = 1}, 1);
            if (axis == CONTIGUOUS)
                add_near_strides(a, b, index, divisors, &strides);
            else if (axis == REPEATED || tap > 1)
                add_stride_that_moves(a, b, index, axis == WINDOWED ? tap : 0, divisors, &strides);
        }
    }
    list_push(a, &strides, element_count(b));
    return scattered || shared > 1 ? strides : (Sizes){0};
}

/* A tile's shape, and how a block's threads lie: `across` along a row, and the others below. */
typedef struct {
    int64_t stride, across;
    int run, runs, items, threads;
    bool turned; /* threads load down the rows, and exchange their results before they store */
    double cost_us;
} Choice;

typedef List(Choice) Choices;

static int64_t block_count(const Body *b, Choice c)
{
    const int64_t chunks = c.stride / c.run, rows = element_count(b) / c.stride / c.runs;

    if (c.across == chunks)
        return ceil_div(rows * chunks, (int64_t)c.threads * c.items);
    return ceil_div(chunks, c.across) * ceil_div(rows, c.threads / c.across * c.items);
}

/* Whether the blocks' rows divide such a run of an operand, or hold whole ones. */
static bool is_in_step(Choice c, int turned_rows)
{
    const int64_t down = c.threads / c.across;

    return down % turned_rows == 0 || turned_rows % down == 0;
}

/* Memory is slower with lines that are moved in parts. A warp cannot both load and store whole
 * lines of a transpose unless it is turned, and blocks out of step still share some. So do tiles
 * that cut an even side into half words. */
static double split_share(Choice c, int turned_rows)
{
    if (!c.turned)
        return turned_rows > 0;
    return !is_in_step(c, turned_rows) ? 0.5 : c.runs % 4 == 2 && c.runs > 2 ? 0.25 : 0;
}

static double estimate(const Machine *m, const Body *tiled, const Traffic *traffic, Choice c,
                       double bytes)
{
    const struct traffic_costs *fit = &m->costs->traffic;
    const Solution launch = {.threads = c.threads, .grid = {block_count(tiled, c)}};
    const double slots = (double)launch.grid[0] * c.threads * c.items;
    const double in_flight = bytes / (double)(tiled->rows * tiled->chunks) * c.items;
    const double rounds = c.items * traffic_instructions(traffic) / fit->round_instructions;
    Arrangement threads = arrange_along_rows(c.across, c.threads);
    const double splits = split_share(c, traffic_turned_rows(traffic));

    threads.turned = c.turned;
    return fit->tile_us + c.turned * fit->turn_us +
           splits * fit->split_lines * bytes / m->bytes_per_us +
           body_cost(m, bytes, &launch, 1 + rounds) * (1 + fit->long_thread * rounds) +
           fit->crowded_bytes * fmax(log2(in_flight / 64), 0) * bytes / m->bytes_per_us +
           traffic_excess_us(m, traffic, threads, bytes,
                             slots / (double)(tiled->rows * tiled->chunks));
}

/* What the threads of a turned block exchange at a time: see Tile::exchange. */
static int exchanged_bytes(const Kernel *k, Choice c)
{
    int64_t widest = 0;

    for (int i = 0; i < k->body.stores.count; i++)
        widest = max64(widest, dtype_bytes(k->args.items[k->body.stores.items[i].arg].dtype));
    return (int)((c.threads + c.across) * c.run * c.runs * widest);
}

static Choice best_arrangement(const Machine *m, const Kernel *k, const Body *tiled,
                               const Traffic *traffic, Choice c, double bytes)
{
    const int rows = traffic_turned_rows(traffic);
    Choice best = {.cost_us = INFINITY};

    for (int64_t across = 2; across <= (c.turned ? THREADS / 4 : THREADS * 2); across *= 2) {
        c.across =
            !c.turned && (across > THREADS || across >= tiled->chunks) ? tiled->chunks : across;
        c.threads = THREADS;
        if (c.turned && !is_in_step(c, rows) && across * rows % 32 == 0 &&
            across * rows <= 2 * THREADS)
            c.threads = (int)across * rows;
        c.cost_us = estimate(m, tiled, traffic, c, bytes);
        if (c.cost_us < best.cost_us && (!c.turned || exchanged_bytes(k, c) <= MAX_EXCHANGED))
            best = c;
    }
    return best;
}

/* Appends the best arrangement of threads for a tile of this shape, and the best turned one. */
static void consider(Arena *a, const Machine *m, const Kernel *k, Choice c, double bytes,
                     Choices choices[2])
{
    Arena *scratch = arena_create();
    const Tiling tiling = tile_elements(scratch, k, c.stride, c.run, c.runs);
    const Traffic *traffic = body_traffic(scratch, k, &tiling);

    c.items = (int)max64(MAX_SIDE / tiling.body.lanes, 1);
    if (c.runs == 1 || traffic_instructions(traffic) <= MAX_INSTRUCTIONS) {
        list_push(a, &choices[false], best_arrangement(m, k, &tiling.body, traffic, c, bytes));
        c.turned = tiling.body.chunks > 1 && tiling.body.lanes > 1 && !(c.run & (c.run - 1)) &&
                   traffic_turned_rows(traffic);
    }
    if (c.turned) {
        c = best_arrangement(m, k, &tiling.body, traffic, c, bytes);
        if (isfinite(c.cost_us))
            list_push(a, &choices[true], c);
    }
    arena_free(scratch);
}

/* A run is a power of two, or a whole short axis. Only such an axis gives other counts of runs a
 * use, and they have to fill words between them. */
static bool is_tile(const Body *b, int64_t stride, int run, int runs)
{
    const bool even_run = !(run & (run - 1)), even_runs = !(runs & (runs - 1));

    if (stride == element_count(b) && run == 1)
        return false; /* that is `map` */
    return stride % run == 0 && element_count(b) / stride % runs == 0 &&
           (even_run || run == stride) && (even_runs || (even_run && run > 1)) &&
           run * runs * b->stores.count <= max64(MAX_RESULTS, run * b->stores.count);
}

static void add_cheapest(Arena *a, const Kernel *k, Choices *choices, SolutionList *list)
{
    Choice *best = choices->items;

    for (int i = 1; i < choices->count; i++)
        best = choices->items[i].cost_us < best->cost_us ? &choices->items[i] : best;

    Solution *s = solution_add(a, list, &tiles_family);
    solution_set(a, s, "stride", best->stride);
    solution_set(a, s, "run", best->run);
    solution_set(a, s, "runs", best->runs);
    solution_set(a, s, "across", best->across);
    solution_set(a, s, "items", best->items);
    solution_set(a, s, "turned", best->turned);
    s->shared_bytes = best->turned ? exchanged_bytes(k, *best) : 0;
    s->threads = best->threads;
    s->grid[0] = block_count(&k->body, *best);
    s->cost_us = best->cost_us;
    *best = choices->items[--choices->count];
}

static void propose_tiles(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Body *b = &k->body;

    if (b->stages.count || element_count(b) < WORTH_TILING || !stores_in_order(b))
        return;

    Arena *scratch = arena_create();
    const Sizes strides = find_strides(scratch, b);
    const double bytes = kernel_bytes(scratch, k);
    Choices choices[2] = {0}; /* by `turned` */

    for (int i = 0; i < strides.count; i++)
        for (int run = 1; run <= MAX_SIDE; run++)
            for (int runs = 1; runs <= MAX_SIDE; runs++)
                if (is_tile(b, strides.items[i], run, runs))
                    consider(scratch, m, k, (Choice){strides.items[i], .run = run, .runs = runs},
                             bytes, choices);
    for (int turned = 0; turned < 2; turned++)
        for (int i = 0; i < KEPT_SOLUTIONS && choices[turned].count; i++)
            add_cheapest(a, k, &choices[turned], list);
    arena_free(scratch);
}

const Family tiles_family = {"tiles", "tiles.cuh", TARGET_CUDA, KERNEL_ROWS, propose_tiles};
