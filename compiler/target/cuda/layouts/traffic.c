#include "target/cuda/layouts/traffic.h"

#include "base/checked.h"
#include "target/cuda/costs.h"

#include <math.h>

enum { SECTOR_BYTES = 32, LINE_BYTES = 128, PROBE_STEPS = 4, MOST_TERMS = 512 };

/* Without its clamps, which hide its slope at the edges. */
static int64_t unconfined(const Expr *x, const int64_t vars[VAR_COUNT])
{
    if (x->kind == EX_VAR)
        return vars[x->var];

    int64_t value = x->kind == EX_SUM ? x->offset : unconfined(x->operands[0], vars);
    for (int i = 0; x->kind == EX_SUM && i < x->operand_count; i++)
        value += x->factors[i] * unconfined(x->operands[i], vars);
    if (x->kind == EX_DIV)
        return floor_div(value, x->divisor);
    return x->kind == EX_MOD ? value - floor_div(value, x->divisor) * x->divisor : value;
}

static bool is_arithmetic(const Expr *x, int *terms_left)
{
    bool plain = x->dtype == DT_NONE && x->kind != EX_CHECK && (*terms_left)-- > 0;

    for (int i = 0; plain && i < x->operand_count; i++)
        plain = is_arithmetic(x->operands[i], terms_left);
    return plain;
}

/* Whether it is arithmetic on the variables alone, and small enough to be walked as a tree. */
static bool is_plain_index(const Expr *x)
{
    return is_arithmetic(x, &(int){MOST_TERMS});
}

static int64_t plain_travel(const Expr *x, const int64_t to[VAR_COUNT])
{
    return unconfined(x, to) - unconfined(x, (int64_t[VAR_COUNT]){0});
}

static bool moves(Arena *a, const Expr *x, const int64_t to[VAR_COUNT], Table *seen)
{
    if (table_get_id(seen, x->id))
        return false;
    *table_slot_id(a, seen, x->id) = seen;
    if (is_plain_index(x))
        return plain_travel(x, to) != 0;
    for (int i = 0; i < x->operand_count; i++)
        if (moves(a, x->operands[i], to, seen))
            return true;
    return false;
}

int64_t index_travel(Arena *a, const Expr *index, const int64_t to[VAR_COUNT], int64_t steps)
{
    int64_t travel = 0, least = 0;

    if (is_plain_index(index))
        return plain_travel(index, to);
    if (index->kind != EX_SUM)
        return moves(a, index, to, &(Table){0}) ? steps : 0;
    for (int i = 0; i < index->operand_count; i++) {
        const int64_t term = index->factors[i] * index_travel(a, index->operands[i], to, steps);

        if (is_plain_index(index->operands[i]))
            travel += term;
        else if (term)
            least = term; /* the factors descend */
    }
    return travel + least;
}

/* The directions in which an access moves. */
typedef enum { ALONG_RUN, ACROSS_RUNS, ALONG_CHUNKS, ALONG_ROWS, ALONG_FOLD, DIRECTIONS } Direction;

typedef struct {
    double stride_bytes[DIRECTIONS];
    double trips;        /* of the folds around it */
    double instructions; /* for each trip */
    int element_bytes, word_bytes;
    bool stores;
    const Expr *index;
} Touch;

struct Traffic {
    Arena *arena;
    const Tiling *tiling;
    int64_t extents[VAR_COUNT];
    Table copies; /* from an expression to the directions of the lanes that move it */
    List(Touch) touches;
    double instructions;
};

static double slope(Traffic *t, const Expr *index, Var var, int64_t step, int64_t extent)
{
    int64_t to[VAR_COUNT] = {0};

    for (int64_t steps = 1; steps < extent && steps <= PROBE_STEPS; steps *= 2) {
        to[var] = steps * step;

        const int64_t travel = index_travel(t->arena, index, to, steps);
        if (travel)
            return fabs((double)travel / (double)steps);
    }
    return 0;
}

static unsigned lane_directions(const Traffic *t, const Expr *x)
{
    const int run = t->tiling->run;
    unsigned directions = 0;

    if (x->vars != VAR_BIT(VAR_LANE) || !is_plain_index(x)) {
        for (int i = 0; i < x->operand_count; i++)
            directions |= *(const unsigned *)table_get_id(&t->copies, x->operands[i]->id);
        return directions;
    }
    for (int lane = 1; lane < t->tiling->body.lanes; lane++)
        if ((lane < run || lane % run == 0) &&
            plain_travel(x, (int64_t[VAR_COUNT]){[VAR_LANE] = lane}))
            directions |= 1U << (lane < run ? ALONG_RUN : ACROSS_RUNS);
    return directions;
}

static int lanes_along(const Traffic *t, unsigned directions)
{
    const int run = t->tiling->run, runs = t->tiling->body.lanes / run;

    return (directions >> ALONG_RUN & 1 ? run : 1) * (directions >> ACROSS_RUNS & 1 ? runs : 1);
}

/* The different values that the lanes of a chunk give it. */
static int lane_values(const Traffic *t, const Expr *x)
{
    return lanes_along(t, *(const unsigned *)table_get_id(&t->copies, x->id));
}

static double trips_of(const Traffic *t, const Expr *x)
{
    double trips = 1;

    for (int var = VAR_LOOP; var < VAR_COUNT; var++)
        trips *= x->vars & VAR_BIT(var) ? (double)t->extents[var] : 1;
    return trips;
}

/* `width` elements move at once, in `words` instructions. */
static void add_touch(Traffic *t, const Expr *index, DType type, int width, int words, bool stores)
{
    const Body *b = &t->tiling->body;
    const int run = t->tiling->run, bytes = dtype_bytes(type);
    Touch touch = {
        .stride_bytes = {[ALONG_RUN] = bytes * slope(t, index, VAR_LANE, 1, run),
                         [ACROSS_RUNS] = bytes * slope(t, index, VAR_LANE, run, b->lanes / run),
                         [ALONG_CHUNKS] = bytes * slope(t, index, VAR_CHUNK, 1, b->chunks),
                         [ALONG_ROWS] = bytes * slope(t, index, VAR_ROW, 1, b->rows),
                         [ALONG_FOLD] = bytes * slope(t, index, VAR_LOOP, 1, t->extents[VAR_LOOP])},
        .trips = trips_of(t, index),
        .instructions = words,
        .element_bytes = bytes,
        .word_bytes = width * bytes,
        .stores = stores,
        .index = index,
    };

    t->instructions += touch.trips * (words + lane_values(t, index) * (bytes < 4 ? 0.75 : 0));
    list_push(t->arena, &t->touches, touch);
}

static void add_access(Traffic *t, const Expr *index, DType type, int lanes, bool stores)
{
    const int width = (int)gcd64(lanes, ARG_ALIGNMENT / dtype_bytes(type));

    add_touch(t, index, type, width, (int)ceil_div(lane_values(t, index), width), stores);
}

static void add_load(Traffic *t, const Expr *x)
{
    const Tiling *tiling = t->tiling;
    const Expr *index = x->operands[0];
    const int lanes = tiling->body.lanes;

    for (int i = 0; i < tiling->spreads.count; i++) {
        const Spread *s = &tiling->spreads.items[i];

        if (s->load == x) {
            const int words = s->words * lanes_along(t, lane_directions(t, s->base));

            add_touch(t, index, x->via, s->width, (int)min64(words, lane_values(t, index)), false);
            return;
        }
    }
    add_access(t, index, x->via,
               lanes == tiling->run && index_is_adjacent(index, lanes) ? lanes : 1, false);
}

/* What only the lane decides is a constant, and a sum leaves it to the instruction's offset. */
static double operation_cost(const Traffic *t, const Expr *x)
{
    enum { DIVISION = 3, CLAMP = 2, CHECK = 6 };
    double cost = 0;

    if (!(x->vars & ~VAR_BIT(VAR_LANE)) && !x->loads)
        return 0;
    for (int i = 0; x->kind == EX_SUM && i < x->operand_count; i++)
        if (x->operands[i]->vars != VAR_BIT(VAR_LANE))
            cost += lane_values(t, x->operands[i]) > 1 ? lane_values(t, x) : 1;
    if (x->kind == EX_SUM)
        return cost;
    if (x->kind == EX_MAP || x->kind == EX_FOLD)
        cost = fns[x->fn].cost * (dtype_bytes(x->operands[0]->dtype) == 8 ? 2 : 1);
    else if (x->kind == EX_DIV || x->kind == EX_MOD)
        cost = DIVISION;
    else if (x->kind == EX_CONFINE || x->kind == EX_CHECK)
        cost = x->faults ? CHECK : CLAMP;
    return cost * lane_values(t, x);
}

Traffic *body_traffic(Arena *a, const Kernel *k, const Tiling *tiling)
{
    const Body *b = &tiling->body;
    const ExprList all = body_expressions(a, b);
    Traffic *t = arena_copy(a, &(Traffic){.arena = a, .tiling = tiling}, sizeof *t);

    for (int i = 0; i < all.count; i++)
        if (all.items[i]->kind == EX_VAR)
            t->extents[all.items[i]->var] = all.items[i]->high + 1;
    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];
        const unsigned directions = lane_directions(t, x);

        *table_slot_id(a, &t->copies, x->id) = arena_copy(a, &directions, sizeof directions);
        if (b->stages.count && !(x->vars & VAR_BIT(VAR_CHUNK)))
            continue;
        if (x->kind == EX_LOAD)
            add_load(t, x);
        t->instructions +=
            operation_cost(t, x) * trips_of(t, x->kind == EX_FOLD ? x->operands[0] : x);
    }
    t->instructions += b->stages.count * b->lanes;
    for (int i = 0; i < b->stores.count; i++) {
        const Store *s = &b->stores.items[i];

        if (s->arg == NO_ARG || s->per_row)
            continue;

        const bool in_runs = slope(t, s->index, VAR_LANE, 1, tiling->run) == 1;
        add_access(t, s->index, k->args.items[s->arg].dtype,
                   !in_runs         ? 1
                   : b->chunks == 1 ? b->lanes
                                    : tiling->run,
                   true);
    }
    return t;
}

double traffic_instructions(const Traffic *t)
{
    return t->instructions;
}

int traffic_turned_rows(const Traffic *t)
{
    for (int i = 0; i < t->touches.count; i++) {
        const Touch *touch = &t->touches.items[i];
        const double step = touch->stride_bytes[ALONG_ROWS];
        int64_t to[VAR_COUNT] = {[VAR_ROW] = 2};

        if (step == 0 || step > 2 * SECTOR_BYTES || touch->stride_bytes[ALONG_CHUNKS] <= step)
            continue;
        while (to[VAR_ROW] < MANY_TURNED_ROWS &&
               fabs((double)index_travel(t->arena, touch->index, to, to[VAR_ROW])) *
                       touch->element_bytes <=
                   step * (double)to[VAR_ROW])
            to[VAR_ROW]++;
        return (int)to[VAR_ROW];
    }
    return 0;
}

Arrangement arrange_along_rows(int64_t across, int threads)
{
    const double warp = (double)min64(across, 32), block = (double)min64(across, threads);

    return (Arrangement){warp, 32 / warp, block, threads / block, false};
}

/* The pieces of `unit` bytes that hold `bytes` at each of `counts` steps in each direction. */
static double footprint(const Touch *touch, const double counts[DIRECTIONS], double bytes, int unit)
{
    const double *strides = touch->stride_bytes;
    double apart = 1, step = 0, steps = 1; /* the last that lie apart: so many, at this distance */

    for (unsigned done = 0; done != (1U << DIRECTIONS) - 1;) {
        int least = -1;

        for (int i = 0; i < DIRECTIONS; i++)
            if (!(done >> i & 1) && (least < 0 || strides[i] < strides[least]))
                least = i;
        done |= 1U << least;
        if (strides[least] <= fmax(bytes, unit)) {
            bytes += strides[least] * (counts[least] - 1);
        } else if (strides[least] <= step * steps && fmod(strides[least], step) == 0) {
            steps += strides[least] / step * (counts[least] - 1); /* as windows overlap */
        } else {
            apart *= steps;
            step = strides[least];
            steps = counts[least];
        }
    }
    return apart * steps * ceil(bytes / unit);
}

double traffic_excess_us(const Machine *m, const Traffic *t, Arrangement threads, double bytes,
                         double work)
{
    const struct traffic_costs *fit = &m->costs->traffic;
    const Body *b = &t->tiling->body;
    const int run = t->tiling->run, runs = b->lanes / run;
    const double storing[] = {1, 1, threads.warp_chunks, threads.warp_rows, 1};
    const double down = fmin(threads.block_rows, 32), turned[] = {1, 1, 32 / down, down, 1};
    const double block_warps = threads.block_chunks * threads.block_rows / 32;
    double first_level = 0, second_level = 0;

    for (int i = 0; i < t->touches.count; i++) {
        const Touch *touch = &t->touches.items[i];
        const double block[] = {run, runs, threads.block_chunks, threads.block_rows, touch->trips};
        const double *warp = threads.turned && !touch->stores ? turned : storing;
        const double count = touch->instructions * touch->trips;
        const double lines = count * footprint(touch, warp, touch->word_bytes, LINE_BYTES);
        /* The first level keeps what a block has loaded, but passes each store on. */
        const double sectors =
            touch->stores
                ? count * footprint(touch, warp, touch->word_bytes, SECTOR_BYTES)
                : footprint(touch, block, touch->element_bytes, SECTOR_BYTES) / block_warps;

        first_level += fit->line_cycles * lines + fit->access_cycles * count;
        second_level += fit->sector_cycles * sectors + fit->request_cycles * fmin(lines, sectors);
        /* Memory is slower with lines that several blocks share. */
        second_level += fit->block_line_cycles *
                        footprint(touch, block, touch->element_bytes, LINE_BYTES) / block_warps;
    }

    const double us = (double)(b->rows * b->chunks) / 32 / m->processors / fit->cycles_per_us;
    const double memory_us = bytes / m->bytes_per_us;
    const double issue = work * t->instructions * fit->issue_cycles;

    /* The four overlap, so the longest all but hides the others. */
    return cbrt(pow(memory_us, 3) +
                pow(us, 3) * (pow(issue, 3) + pow(first_level, 3) + pow(second_level, 3))) -
           memory_us;
}

/* Small problems want many short threads; large ones are bound by memory, given enough loads in
 * flight, or by the rate at which a processor is given new blocks. */
double body_cost(const Machine *m, double bytes, const Solution *s, double rounds)
{
    const struct rows_costs *fit = &m->costs->rows;
    const int64_t blocks = s->grid[0], per_processor = ceil_div(blocks, m->processors);
    const double waves = (double)ceil_div(per_processor * s->threads, RESIDENT_THREADS);
    const double latency =
        waves * (fit->wave_us + fit->round_us * rounds) + fit->block_us * (double)per_processor;
    const double share = (double)per_processor * m->processors / (double)blocks;
    const double streaming = fmax(bytes / m->bytes_per_us * (share < 4 ? 1 : share / 4),
                                  fit->dispatch_us * (double)per_processor);

    return fit->launch_us + (latency > streaming ? latency + fit->streaming_lag * streaming
                                                 : streaming + fit->latency_lag * latency);
}
