/* Products of few rows with a weight: see codegen/kernels/gemv.cuh. */
#include "base/checked.h"
#include "target/cuda_families.h"
#include "target/cuda_limits.h"

#include <math.h>

enum {
    MAX_TOKENS = 16,
    MAX_STAGES = 16,
    PIECE_BYTES = 16,
    RESERVED_BYTES = 1024, /* of shared memory, by the system for each block */
    RESULT_BYTES = 16384,  /* the most that a block keeps for its rows besides the ring */
};

typedef struct {
    int warps, tile_rows, stages, ahead;
    int64_t block_rows, stage_bytes;
    bool bulk;
} Choice;

static int weight_bits(const Product *p)
{
    return p->layout.bits ? p->layout.bits : 8 * dtype_bytes(p->dtype);
}

static int64_t row_bytes(const Product *p)
{
    return round_up(ceil_div(p->k * weight_bits(p), 8), PIECE_BYTES);
}

static bool runs(const Product *p)
{
    return p->b_is_weight && p->m <= MAX_TOKENS && p->k > 0 &&
           (dtype_is_half(p->dtype) || p->dtype == DT_F32) &&
           (p->layout.bits || p->k * dtype_bytes(p->dtype) % PIECE_BYTES == 0) &&
           p->batch * ceil_div(p->n, 8) <= INT32_MAX;
}

/* The sizes of gemv.cuh's arrays. Pitches are chosen so that neighbouring rows share no bank. */

static int64_t x_pitch(const Product *p)
{
    const int64_t piece = PIECE_BYTES * 8 / weight_bits(p) * dtype_bytes(p->dtype);
    const int64_t bytes = round_up(row_bytes(p) / PIECE_BYTES, 2) * piece;

    return (round_up(bytes, 128) + (piece < 128 ? piece : 16)) / dtype_bytes(p->dtype);
}

static int64_t stage_pitch(const Product *p, Choice c)
{
    return min64(c.stage_bytes, round_up(row_bytes(p), 2 * PIECE_BYTES)) + PIECE_BYTES;
}

static int64_t scale_floats(const Product *p, Choice c)
{
    const int arrays = !p->layout.bits ? 0 : p->layout.zeros == NO_ARG ? 1 : 2;

    return arrays * c.block_rows * (p->layout.groups | 1);
}

static int64_t shared_bytes(const Product *p, Choice c)
{
    const int64_t ring = c.stages * (c.tile_rows * stage_pitch(p, c)) + 8 * round_up(c.stages, 2);
    const int64_t of_warps = (c.block_rows > c.tile_rows ? 2 : 1) * c.warps * c.tile_rows;
    const int64_t floats =
        max64(scale_floats(p, c), 4) + p->m * (of_warps + c.block_rows) + 4 * c.warps;

    return ring + p->m * x_pitch(p) * dtype_bytes(p->dtype) + 4 * floats;
}

static int64_t block_count(const Product *p, Choice c)
{
    return p->batch * ceil_div(p->n, c.block_rows);
}

static int64_t block_steps(const Product *p, Choice c)
{
    return ceil_div(c.block_rows, c.tile_rows) * ceil_div(row_bytes(p), c.stage_bytes);
}

/* The most that leaves room for a block of the next kernel. */
static int64_t half_of_shared(const Machine *m)
{
    return (m->shared_bytes - RESERVED_BYTES) / 2;
}

/* Whether the weights' address is known before earlier kernels finish. A routed expert's is not. */
static bool is_early(const Product *p)
{
    return !p->b_matrix->loads;
}

static double cost_us(const Machine *m, const Product *p, Choice c)
{
    const double blocks = (double)block_count(p, c), load = ceil(blocks / m->processors);
    const double steps = (double)block_steps(p, c);
    const double bytes = (double)c.block_rows * (double)row_bytes(p);
    const double ring = bytes * fmin(1, c.stages / steps);
    const bool overlaps = m->capability >= 90 && shared_bytes(p, c) <= half_of_shared(m);
    /* A block draws about one ring a microsecond, and a processor no more than 60 kB. */
    const double stream = fmax(blocks * bytes / m->bytes_per_us, load * bytes / fmin(ring, 60e3));
    const double early = overlaps && is_early(p) ? fmin(ring / bytes / load * stream, 2.5) : 0;
    const double weights = (double)(ceil_div(c.block_rows, c.tile_rows) * c.tile_rows * p->k);
    const double per_weight = p->dtype == DT_F32 ? 2e-5 * (double)(p->m + 1) : 1e-5;
    const double arithmetic = load * (weights * per_weight + steps * 0.08);
    const double activations = load * (double)(p->m * p->k) * 2 / 60e3;

    return 1.0 + 0.3 * load + activations + fmax(stream - early, arithmetic) + 0.2 * arithmetic +
           (m->capability >= 90 && !c.bulk ? 0.2 : 0) + (c.warps == 8 ? 0 : 0.05) + 0.01 * c.ahead;
}

static void add(Arena *a, const Machine *m, const Product *p, Choice c, SolutionList *list)
{
    Solution *s = solution_add(a, list, &gemv_family);

    solution_set(a, s, "warps", c.warps);
    solution_set(a, s, "block_rows", c.block_rows);
    solution_set(a, s, "tile_rows", c.tile_rows);
    solution_set(a, s, "stage_bytes", c.stage_bytes);
    solution_set(a, s, "stages", c.stages);
    solution_set(a, s, "ahead", c.ahead);
    solution_set(a, s, "bulk", c.bulk);
    solution_set(a, s, "early", is_early(p));
    s->grid[0] = block_count(p, c);
    s->threads = 32 * c.warps;
    s->blocks_per_processor = 2;
    s->shared_bytes = (int)shared_bytes(p, c);
    s->cost_us = cost_us(m, p, c);
}

/* Gives the ring as many stages as the block can use and `budget` holds; 0 if that is too few. */
static int stages_within(const Product *p, Choice c, int64_t budget)
{
    const int64_t steps = block_steps(p, c);

    c.stages = (int)min64(steps, MAX_STAGES);
    while (c.stages > 0 && shared_bytes(p, c) > budget)
        c.stages--;
    return c.stages >= min64(steps, 2) ? c.stages : 0;
}

/* Equal parts of a row that make stages of about `bytes`, with whole pairs of pieces for each warp.
 */
static int64_t stage_bytes_near(const Product *p, Choice c, int64_t bytes)
{
    const int64_t unit = 2 * PIECE_BYTES * c.warps;
    const int64_t parts = ceil_div(row_bytes(p), max64(bytes / c.tile_rows, unit));

    return round_up(ceil_div(row_bytes(p), parts), unit);
}

/* The smallest solution. If it does not fit, none does. */
static Choice least_choice(const Machine *m, const Product *p)
{
    Choice c = {.warps = 8, .tile_rows = 8, .block_rows = 8, .bulk = m->capability >= 90};

    c.stage_bytes = stage_bytes_near(p, c, 8192);
    c.stages = stages_within(p, c, m->shared_bytes);
    return c;
}

bool cuda_takes_prologue(const Machine *m, const Product *p)
{
    /* Each block repeats the prologue, which pays only while the activations are small. */
    return runs(p) && p->m <= 8 && p->m * p->k * dtype_bytes(p->dtype) <= 65536 &&
           least_choice(m, p).stages > 0;
}

static void propose_rings(Arena *a, const Machine *m, const Product *p, Choice c,
                          SolutionList *list)
{
    const int roomy = stages_within(p, c, half_of_shared(m));
    const int small = stages_within(p, c, half_of_shared(m) * 2 / 3 - RESERVED_BYTES);

    c.stages = roomy ? roomy : stages_within(p, c, m->shared_bytes);
    if (!c.stages)
        return;
    add(a, m, p, c, list);
    if (!c.bulk)
        return;

    Choice other = c;
    if ((other.ahead = (int)min64(block_steps(p, c) - c.stages, c.stages)) && is_early(p))
        add(a, m, p, other, list);
    other = c;
    if ((other.stages = small) && small < c.stages)
        add(a, m, p, other, list);
    c.bulk = false;
    add(a, m, p, c, list);
}

static void propose_tiles(Arena *a, const Machine *m, const Product *p, Choice c,
                          SolutionList *list)
{
    for (int rows = 16; rows <= 64 && rows / 2 < max64(c.block_rows, 9); rows *= 2) {
        int64_t previous = 0;

        c.tile_rows = (int)min64(rows, c.block_rows);
        if (rows > 16 && p->dtype == DT_F32 && rows * p->m > 256)
            break;
        for (int bytes = 16384; bytes <= 32768; bytes *= 2) {
            c.stage_bytes = stage_bytes_near(p, c, bytes);
            if (c.stage_bytes != previous && c.stage_bytes >= min64(row_bytes(p), 512))
                propose_rings(a, m, p, c, list);
            previous = c.stage_bytes;
        }
    }
}

/* The rows that give each processor `load` blocks. */
static int64_t rows_for(const Machine *m, const Product *p, int64_t load)
{
    return round_up(ceil_div(p->n, max64(m->processors * load / p->batch, 1)), 8);
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;
    const int before = list->count;

    if (!runs(p) || !least_choice(m, p).stages)
        return;

    Choice c = least_choice(m, p);
    const int64_t most_rows = 8 * max64(RESULT_BYTES / 4 / (scale_floats(p, c) + 8 * p->m), 1);
    const int64_t load = ceil_div(rows_for(m, p, 1), most_rows);
    const int64_t rows[] = {min64(rows_for(m, p, load), most_rows),
                            min64(rows_for(m, p, 2 * load), most_rows)};

    for (int i = 0; i < (rows[1] < rows[0] ? 2 : 1); i++) {
        c.block_rows = rows[i];
        for (c.warps = 4; c.warps <= (p->layout.bits ? 16 : 8); c.warps *= 2)
            propose_tiles(a, m, p, c, list);
    }
    if (list->count == before)
        add(a, m, p, least_choice(m, p), list);
}

const Family gemv_family = {"gemv", TARGET_CUDA, KERNEL_PRODUCT, propose};
