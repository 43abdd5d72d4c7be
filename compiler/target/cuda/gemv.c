/* Products of few rows with a weight: see codegen/kernels/cuda/product/gemv.cuh. */
#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/limits.h"
#include "target/cuda/residency.h"

#include <math.h>

enum {
    MAX_STAGES = 16,
    PIECE_BYTES = 16,
    BAND_ROWS = 8,
    DIGIT_SPAN = 256,
    RESERVED_BYTES = 1024,   /* of shared memory, by the system for each block */
    SHARED_UNIT_BYTES = 128, /* in which it is allocated */
    NEIGHBOUR_BYTES = 14336, /* left for a small kernel, such as attention, between two products */
    ROUND_BYTES = 4096,      /* of the warps' sums, between two barriers */
    RESULT_BYTES = 16384,    /* the most that a block keeps for its rows besides the ring */
    WINDOW_BYTES = 24576,    /* in flight on each processor: about enough to keep memory busy */
};

typedef struct {
    int warps, tile_rows, stages;
    int64_t block_rows, stage_bytes;
    bool bulk, digits;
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
    return p->b_is_weight && p->m <= GEMV_MAX_TOKENS && p->k > 0 &&
           (dtype_is_half(p->dtype) || p->dtype == DT_F32) &&
           (p->layout.bits || p->k * dtype_bytes(p->dtype) % PIECE_BYTES == 0) &&
           p->batch * ceil_div(p->n, 8) <= INT32_MAX;
}

/* See gemv_digits.cuh. */
static bool has_digits(const Product *p)
{
    return p->layout.bits == 4 && dtype_is_half(p->dtype) && p->m <= 2 && p->k % DIGIT_SPAN == 0 &&
           (p->layout.groups == 1 || p->layout.group % (2 * PIECE_BYTES) == 0);
}

/* Whether the weights' address is known before earlier kernels finish. A routed expert's is not. */
static bool is_early(const Product *p)
{
    return !p->b_matrix->loads;
}

/* The sizes of the template's arrays. */

static int64_t activation_bytes(const Product *p, Choice c)
{
    const int64_t piece = PIECE_BYTES * 8 / weight_bits(p) * dtype_bytes(p->dtype);
    const int64_t bytes = round_up(row_bytes(p) / PIECE_BYTES, 2) * piece;

    if (c.digits)
        return round_up(p->m * (3 * (p->k + 32) + p->k / DIGIT_SPAN * 4), 16);
    return p->m * (round_up(bytes, 128) + (piece < 128 ? piece : 16));
}

static int64_t stage_pitch(const Product *p, Choice c)
{
    return min64(c.stage_bytes, round_up(row_bytes(p), 2 * PIECE_BYTES)) + PIECE_BYTES;
}

/* A row's results, scales and zero points. */
static int64_t row_floats(const Product *p)
{
    const int arrays = !p->layout.bits ? 0 : p->layout.zeros == NO_ARG ? 1 : 2;

    return p->m + arrays * (p->layout.groups | 1);
}

static int64_t round_tiles(const Product *p, Choice c)
{
    const int64_t fit = ROUND_BYTES / (4 * p->m * c.warps * c.tile_rows);

    return max64(min64(fit, ceil_div(c.block_rows, c.tile_rows)), 1);
}

static int64_t shared_bytes(const Product *p, Choice c)
{
    const int64_t stage = c.tile_rows * stage_pitch(p, c) + 8 * (c.tile_rows / BAND_ROWS + 1);
    const int64_t round_rows = round_tiles(p, c) * c.tile_rows;
    const int64_t of_warps = (c.block_rows > round_rows ? 2 : 1) * c.warps * round_rows * p->m;

    return round_up(c.stages * stage + 8, 16) + activation_bytes(p, c) +
           4 * (c.block_rows * row_floats(p) + of_warps) + 16 * (c.warps + 1);
}

static int64_t block_count(const Product *p, Choice c)
{
    return p->batch * ceil_div(p->n, c.block_rows);
}

static int64_t block_steps(const Product *p, Choice c)
{
    return ceil_div(c.block_rows, c.tile_rows) * ceil_div(row_bytes(p), c.stage_bytes);
}

/* A block that starts early goes wherever there is room, so several may crowd onto one processor
 * while others idle. To prevent that, every product has at least one block for each processor, and
 * takes the same *slot* of shared memory, of which two fit. Each block then takes over from one of
 * the product before last. */
static int64_t slot_bytes(const Machine *m)
{
    const int half = (m->processor_shared_bytes - NEIGHBOUR_BYTES) / 2;

    return min64(half / RESERVED_BYTES * RESERVED_BYTES - RESERVED_BYTES, m->shared_bytes);
}

static bool takes_slot(const Machine *m, const Product *p, Choice c)
{
    return c.bulk && shared_bytes(p, c) <= slot_bytes(m);
}

/* A block whose weights almost fit has too little to do to wait for the rest. */
static int64_t steps_ahead(const Machine *m, const Product *p, Choice c)
{
    const int64_t rest = block_steps(p, c) - c.stages;

    return c.bulk && is_early(p) && block_count(p, c) <= m->processors && rest <= c.stages ? rest
                                                                                           : 0;
}

/* Registers must not be what keeps a block from its slot, beside another product and a neighbour.
 */
static int resident_blocks(const Product *p, Choice c)
{
    const bool light = p->m <= 2 && p->dtype != DT_F32;

    return c.warps == 4 || light ? 4 : 2;
}

static double cost_us(const Machine *m, const Product *p, Choice c)
{
    const struct gemv_costs *fit = &m->costs->gemv;
    const double blocks = (double)block_count(p, c), load = ceil(blocks / m->processors);
    const double steps = (double)block_steps(p, c);
    const double bytes = (double)c.block_rows * (double)row_bytes(p);
    const double ring = bytes * fmin(1, c.stages / steps);
    const bool overlaps = takes_slot(m, p, c) && is_early(p);
    /* In a microsecond a block draws at most about one ring, so many bytes, or so many copies. */
    const double rate =
        fmin(ring, fmin(fit->block_bytes_per_us,
                        fit->copies_per_us * (double)min64(c.stage_bytes, row_bytes(p))));
    const double stream = fmax(blocks * bytes / m->bytes_per_us, load * bytes / rate) +
                          fit->drawing_lag * load * bytes / rate;
    const double early = overlaps ? ring / bytes / load * stream : 0;
    const double weights = (double)(ceil_div(c.block_rows, c.tile_rows) * c.tile_rows * p->k);
    const double per_weight = p->dtype == DT_F32 ? fit->f32_weight_us * (double)(p->m + 1)
                              : p->layout.bits && !c.digits ? fit->coded_weight_us
                                                            : fit->weight_us;
    const double arithmetic = load * (weights * per_weight + steps * fit->step_us);
    /* A block that starts late takes its activations while the ring fills. */
    const double activations =
        load * (double)(p->m * p->k) /
        (overlaps ? fit->warp_activations_per_us * c.warps : fit->late_activations_per_us);

    /* One block on each processor does not always keep memory busy for long. */
    const double lone = load > 1 ? 0 : fit->lone_block_lag * fmax(stream - fit->long_stream_us, 0);
    /* Two tiles of tokens that crowd the ring out of its slot. */
    const double crowded = c.bulk && p->m > 8 && !takes_slot(m, p, c) ? fit->crowded_us : 0;

    return lone + crowded + fit->launch_us + fit->block_us * load + activations +
           fmax(stream - early, arithmetic) + fit->arithmetic_lag * arithmetic +
           (c.warps == 8 ? 0 : fit->few_warps_us);
}

static void add(Arena *a, const Machine *m, const Product *p, Choice c, SolutionList *list)
{
    const int bands = c.stages * c.tile_rows / BAND_ROWS;
    const int64_t window = max64(WINDOW_BYTES / BAND_ROWS / min64(c.stage_bytes, row_bytes(p)), 1);
    const bool slot = takes_slot(m, p, c);
    Solution *s = solution_add(a, list, &gemv_family);

    solution_set(a, s, "warps", c.warps);
    solution_set(a, s, "block_rows", c.block_rows);
    solution_set(a, s, "tile_rows", c.tile_rows);
    solution_set(a, s, "stage_bytes", c.stage_bytes);
    solution_set(a, s, "stages", c.stages);
    solution_set(a, s, "round_tiles", round_tiles(p, c));
    solution_set(a, s, "digits", c.digits);
    solution_set(a, s, "bulk", c.bulk);
    solution_set(a, s, "early", is_early(p));
    solution_set(a, s, "window", is_early(p) ? min64(window, bands) : bands);
    solution_set(a, s, "ahead", steps_ahead(m, p, c));
    s->grid[0] = max64(block_count(p, c), slot ? m->processors : 1);
    s->threads = 32 * (c.warps + c.bulk);
    s->blocks_per_processor = resident_blocks(p, c);
    s->shared_bytes = (int)(slot ? slot_bytes(m) : shared_bytes(p, c));
    if (slot && s->grid[0] == m->processors && shared_budget(m, 2) < m->shared_bytes)
        s->lone_shared_bytes = shared_budget(m, 2) + SHARED_UNIT_BYTES;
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

/* Equal parts of a row that make stages of about `bytes` and give each warp pairs of pieces. */
static int64_t stage_bytes_near(const Product *p, Choice c, int64_t bytes)
{
    const int64_t unit = 2 * PIECE_BYTES * c.warps;
    const int64_t parts = ceil_div(row_bytes(p), max64(bytes / c.tile_rows, unit));

    return round_up(ceil_div(row_bytes(p), parts), unit);
}

/* The smallest solution. If it does not fit, none does. */
static Choice least_choice(const Machine *m, const Product *p)
{
    Choice c = {
        .warps = 8, .tile_rows = 8, .block_rows = 8, .bulk = machine_has(m, FEATURE_BULK_COPY)};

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

static void propose_tiles(Arena *a, const Machine *m, const Product *p, Choice c,
                          SolutionList *list)
{
    for (int rows = 16; rows <= 32 && rows / 2 < max64(c.block_rows, 9); rows *= 2) {
        int64_t previous = 0;

        c.tile_rows = (int)min64(rows, c.block_rows);
        if (p->dtype == DT_F32 && rows * p->m > 256) /* too many sums for the registers */
            break;
        for (int bytes = 16384; bytes <= 32768; bytes *= 2) {
            c.stage_bytes = stage_bytes_near(p, c, bytes);
            if (!(c.stages = stages_within(p, c, slot_bytes(m))))
                c.stages = stages_within(p, c, m->shared_bytes);
            if (c.stages && c.stage_bytes != previous && c.stage_bytes >= min64(row_bytes(p), 512))
                add(a, m, p, c, list);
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
    const int64_t most_rows = BAND_ROWS * max64(RESULT_BYTES / 4 / BAND_ROWS / row_floats(p), 1);
    const int64_t load = ceil_div(rows_for(m, p, 1), most_rows);
    const int64_t rows[] = {min64(rows_for(m, p, load), most_rows),
                            min64(rows_for(m, p, 2 * load), most_rows)};

    for (int i = 0; i < (rows[1] < rows[0] ? 2 : 1); i++) {
        c.block_rows = rows[i];
        for (c.warps = 4; c.warps <= 8; c.warps *= 2) {
            for (int digits = 0; digits <= has_digits(p); digits++) {
                c.digits = digits;
                propose_tiles(a, m, p, c, list);
            }
        }
    }
    if (list->count == before)
        add(a, m, p, least_choice(m, p), list);
}

const Family gemv_family = {"gemv", "gemv.cuh", TARGET_CUDA, KERNEL_PRODUCT, propose};
