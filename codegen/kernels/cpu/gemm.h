/* Products in f32, blocked for the caches and tiled for the registers.
 *
 * A thread's tiles run down a block of rows, then across its panels, then on to the next block. So
 * a block of `a` stays in the second-level cache, and the next slice of weights arrives while one
 * is used. Where all the weights stay in that cache, the next block of `a` arrives instead.
 *
 * A convolution's groups lie side by side in each pixel, and so they do in the grid: as the panels
 * of one batch. A block's addresses then serve every group, and each pixel is brought in once. */
#ifndef INGOT_KERNELS_CPU_GEMM_H
#define INGOT_KERNELS_CPU_GEMM_H

#include "share.h"
#include "weights.h"

typedef struct {
    Grid grid;
    int64_t n, depth;
    int64_t slice; /* of the depth */
    bool resident; /* the weights stay in the cache */
    int64_t a_run, b_run;
    bool a_cut; /* padding cuts some runs, which are computed */
    Fetch *a;
    Fetch *b; /* NULL for weights */
    Weights weights;
    Unpack *unpack; /* NULL for weights in f32, which are read where they lie */
    Finish *finish;
} Gemm;

/* A thread's scratch. */
typedef struct {
    int64_t run, runs; /* of each row of `a` */
    const void **a_table, **b_table;
    float *a_rows, *b_rows;
    float *slices, *sums; /* of each of a tile's panels */
    int64_t sum_stride;
} GemmSpace;

CPU_INLINE GemmSpace gemm_space(const Gemm *g, Scratch scratch)
{
    const int64_t rows = g->grid.block_rows;
    const int64_t columns = TILE_PANELS * PANEL;
    GemmSpace s = {.run = g->a_run ? g->a_run : g->depth,
                   .sum_stride = (rows + TILE_LEAST_ROWS) * PANEL};

    s.runs = g->depth / s.run;
    s.a_table = take(&scratch, rows * s.runs, sizeof(void *));
    s.a_rows = take(&scratch, g->a_run && !g->a_cut ? 0 : rows * g->depth, sizeof(float));
    s.b_table = take(&scratch, columns, sizeof(void *));
    s.b_rows =
        take(&scratch, g->b && !g->b_run ? lesser(columns, g->n) * g->depth : 0, sizeof(float));
    s.slices = take(&scratch, g->b || g->unpack ? g->slice * columns : 0, sizeof(float));
    s.sums = take(&scratch, TILE_PANELS * s.sum_stride, sizeof(float));
    return s;
}

/* Gives the tile the slice that starts at `k`, of `columns` rows of `b`. */
CPU_INLINE void gemm_pack(const GemmSpace *s, int64_t columns, int64_t k, Tile *t)
{
    for (int p = 0; p < t->panels; p++)
        pack_panel(s->slices + p * t->b_stride, s->b_table + p * PANEL,
                   lesser(PANEL, columns - p * PANEL), k, t->depth);
}

/* Gives the tile the slice of the weights that starts at `k`, and its prefetches the next. */
CPU_INLINE void gemm_weights(const Gemm *g, const GemmSpace *s, const Panel *panels, int64_t k,
                             Tile *t)
{
    const int64_t next = k + t->depth < g->depth ? k + t->depth : t->panels * g->depth;

    if (g->unpack) {
        for (int p = 0; p < t->panels; p++)
            g->unpack(&g->weights, &panels[p], k, t->depth,
                      (Vector *)(s->slices + p * t->b_stride));
    } else {
        t->b = (const float *)panels->codes + k * PANEL;
        t->b_stride = g->depth * PANEL;
    }
    if (!g->resident)
        t->ahead = panels->codes + next * format_step(g->weights.format);
}

/* For an epilogue's prefetch: the chunks from one in a block to the one in the next block whose
 * turn it is, when the first is gone through by columns and the second by rows. */
CPU_INLINE int64_t gemm_ahead(int64_t row, int64_t chunk, int64_t block_rows, int64_t chunks)
{
    const int64_t i = (uint32_t)row % (uint32_t)block_rows;

    return (block_rows - i) * chunks - chunk + chunk * block_rows + i;
}

/* Sets the prefetches of a block's tiles. */
CPU_INLINE void gemm_pace(const Gemm *g, const GemmSpace *s, int64_t rows, int64_t panels, Tile *t)
{
    if (g->resident) {
        const int64_t tiles = parts(panels, TILE_PANELS) * parts(rows, TILE_ROWS);

        tile_follow(t, s->a_table, rows, tiles * parts(g->depth, TILE_UNROLL));
    } else if (!g->b) {
        tile_pace(t, format_step(g->weights.format), rows);
        t->ahead_stride = g->depth * format_step(g->weights.format);
    }
}

/* Computes a block of rows in the tile's panels, from `panel`. */
CPU_INLINE void gemm_strip(const Gemm *g, const Call *call, const GemmSpace *s, Rows block,
                           int64_t panel, Tile *t)
{
    const int64_t columns = lesser(t->panels * PANEL, g->n - panel * PANEL);
    const bool half = HALF_PANEL < PANEL && columns <= HALF_PANEL;
    Panel weights[TILE_PANELS];

    if (g->b)
        g->b(call, (Rows){block.batch, 0, panel * PANEL, columns}, s->b_rows, s->b_table);
    for (int p = 0; p < t->panels && !g->b; p++)
        weights[p] = weights_panel(&g->weights, call, block.batch, panel + p);
    for (int64_t k = 0; k < g->depth; k += g->slice) {
        t->a = s->a_table + (k ? k / t->run : 0);
        t->skip = k ? k % t->run : 0;
        t->depth = lesser(g->slice, g->depth - k);
        t->sums = s->sums;
        t->resumes = k > 0;
        if (g->b)
            gemm_pack(s, columns, k, t);
        else
            gemm_weights(g, s, weights, k, t);
        for (int64_t r = 0; r < block.count; r += t->rows, t->a += t->rows * t->runs) {
            t->rows = tile_height(block.count - r);
            (half ? tile_multiply_half : tile_multiply)(t);
            for (int p = 0; p < t->panels && k + t->depth == g->depth; p++)
                g->finish(call, &(Rows){block.batch, 0, block.first + r, t->rows},
                          (panel + p) * PANEL, t->sums + p * t->sum_stride);
            tile_advance(t);
        }
    }
}

/* Computes a block of rows in the share's panels. No strip crosses from one group to the next. */
CPU_INLINE void gemm_block(const Gemm *g, const Call *call, const GemmSpace *s, Rows block,
                           Share share)
{
    const int64_t panels = parts(g->n, PANEL);
    Tile t = {.runs = s->runs,
              .run = s->run,
              .b = s->slices,
              .b_stride = g->slice * PANEL,
              .sum_stride = s->sum_stride,
              .ahead = s->slices};

    g->a(call, block, s->a_rows, s->a_table);
    gemm_pace(g, s, block.count, share.end_panel - share.first_panel, &t);
    for (int64_t group = share.first_panel / panels; group * panels < share.end_panel; group++) {
        const Rows own = {block.batch + group, 0, block.first, block.count};
        const Share part = {.first_panel = greater(share.first_panel - group * panels, 0),
                            .end_panel = lesser(share.end_panel - group * panels, panels)};

        t.origin = group * s->run;
        for (int64_t panel = part.first_panel; panel < part.end_panel; panel += t.panels) {
            t.panels = share_width(&part, panel);
            gemm_strip(g, call, s, own, panel, &t);
        }
    }
}

CPU_FUNCTION void cpu_gemm(const Gemm *g, const Call *call)
{
    const GemmSpace s = gemm_space(g, call->scratch);
    const Grid grid = grid_needed(g->grid, call->live_batches, call->live_rows);
    Share share = grid_share(&grid, call->share, call->shares);

    for (Rows block; share_take(&share, &grid, &block);)
        gemm_block(g, call, &s, block, share);
}

#endif
