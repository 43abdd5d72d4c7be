/* Depthwise convolutions, in register tiles of a few pixels by one panel's channels. A tile loads
 * each weight once, and has enough sums that none waits for its last term.
 *
 * The product's batches are *groups* of channels, each a panel or half of one. As in gemm.h they
 * lie side by side in the grid, and share a block's addresses. */
#ifndef INGOT_KERNELS_CPU_DEPTHWISE_H
#define INGOT_KERNELS_CPU_DEPTHWISE_H

#include "share.h"

/* Writes a group's weights, with a row of PANEL for each tap. */
typedef void Filter(const Call *call, int64_t batch, float *weights);

typedef struct {
    Grid grid;
    int64_t taps;
    int64_t group;    /* PANEL or HALF_PANEL */
    int64_t channels; /* of each of the grid's batches */
    int64_t a_run;    /* a group, or 0 if windows are computed; each group is then such a batch */
    Fetch *a;
    Filter *filter;
    Finish *finish;
} Depthwise;

/* The tile's runs are the taps. A low one repeats its last row. Neighbouring windows overlap, so a
 * few of them ask for all of the next panel's pixels. */
CPU_INLINE void depthwise_tile(const Tile *t, int vectors)
{
    const void *const *windows[TILE_ROWS];
    Registers sums = {{{0}}};

    UNROLLED
    for (int r = 0; r < TILE_ROWS; r++)
        windows[r] = t->a + lesser(r, t->rows - 1) * t->runs;
    for (int64_t tap = 0; tap < t->runs; tap++) {
        const Vector *weights = (const Vector *)(t->b + tap * PANEL);

        prefetch_far(t->ahead, tap * t->ahead_step);
        UNROLLED
        for (int r = 0; r < TILE_ROWS; r++) {
            const Vector *pixel = (const Vector *)((const float *)windows[r][tap] + t->origin);

            if (r % 3 == 2)
                prefetch_near(pixel, CACHE_LINE);
            UNROLLED
            for (int v = 0; v < vectors; v++)
                sums[r][v] += pixel[v] * weights[v];
        }
    }
    tile_store(t, sums, TILE_ROWS, vectors, false);
}

CPU_FUNCTION void depthwise_multiply(const Tile *t, int64_t channels)
{
    if (channels == PANEL)
        depthwise_tile(t, PANEL_VECTORS);
    else
        depthwise_tile(t, HALF_PANEL / VECTOR_FLOATS);
}

/* Writes the share's weights, as [panels][taps][PANEL]. */
CPU_INLINE void depthwise_weights(const Depthwise *d, const Call *call, int64_t batch, Share share,
                                  float *weights)
{
    const int64_t end = lesser(share.end_panel * PANEL, d->channels);

    for (int64_t c = share.first_panel * PANEL; c < end; c += d->group)
        d->filter(call, batch + c / d->group, weights + c / PANEL * d->taps * PANEL + c % PANEL);
}

/* Computes a block of rows in the panel at the tile's origin. */
CPU_INLINE void depthwise_strip(const Depthwise *d, const Call *call, Rows block,
                                const void *const *table, Tile *t)
{
    const int64_t channels = lesser(d->channels - t->origin, PANEL);
    const int64_t first_group = block.batch + t->origin / d->group;

    for (int64_t r = 0; r < block.count; r += TILE_ROWS) {
        t->a = table + r * d->taps;
        t->rows = (int)lesser(block.count - r, TILE_ROWS);
        depthwise_multiply(t, channels);
        for (int64_t i = 0; i * d->group < channels; i++)
            d->finish(call, &(Rows){first_group + i, 0, block.first + r, t->rows}, 0,
                      t->sums + i * d->group);
        t->ahead = beyond(t->ahead, d->taps * t->ahead_step);
    }
}

CPU_FUNCTION void cpu_depthwise(const Depthwise *d, const Call *call)
{
    Scratch scratch = call->scratch;
    const int64_t runs = d->grid.block_rows * d->taps;
    const void **table = take(&scratch, runs, sizeof(void *));
    float *windows = take(&scratch, d->a_run ? 0 : runs * d->group, sizeof(float));
    float *weights = take(&scratch, d->grid.panels * d->taps * PANEL, sizeof(float));
    ALIGNED float sums[TILE_ROWS * PANEL];
    const Grid grid = grid_needed(d->grid, call->live_batches, call->live_rows);
    Share share = grid_share(&grid, call->share, call->shares);
    Tile t = {.runs = d->taps, .run = d->channels, .sums = sums};
    int64_t weighed = -1; /* the batch that `weights` are of */

    for (Rows block; share_take(&share, &grid, &block); weighed = block.batch) {
        const int64_t tiles = (share.end_panel - share.first_panel) * parts(block.count, TILE_ROWS);

        if (block.batch != weighed)
            depthwise_weights(d, call, block.batch, share, weights);
        d->a(call, block, windows, table);
        for (int64_t i = 0; !d->a_run && i < block.count * d->taps; i++)
            table[i] = windows + i * d->group;
        tile_follow(&t, table, block.count, tiles * d->taps);
        for (int64_t panel = share.first_panel; panel < share.end_panel; panel++) {
            t.origin = panel * PANEL;
            t.b = weights + panel * d->taps * PANEL;
            depthwise_strip(d, call, block, table, &t);
        }
    }
}

#endif
