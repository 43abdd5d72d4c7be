/* Products in f32, blocked for the caches and tiled for the registers.
 *
 * A unit is one tile of the result, over the whole depth. Units run down a block of rows, then
 * across the panels, then on to the next block. So the block of `a` stays in the second-level
 * cache, a slice of the panel stays in the first, and the next slice arrives while it is used. */
#ifndef INGOT_KERNELS_CPU_GEMM_H
#define INGOT_KERNELS_CPU_GEMM_H

#include "cpu_tile.h"
#include "cpu_weights.h"

typedef struct {
    int64_t m, n, depth;
    int64_t block_rows; /* a multiple of TILE_ROWS */
    int64_t slice;      /* of the depth */
    int64_t a_run, b_run;
    Fetch *a;
    Fetch *b; /* NULL for weights */
    Weights weights;
    Unpack *unpack; /* NULL for weights in f32, which are read where they lie */
    Multiply *multiply, *multiply_last;
    Finish *finish;
} Gemm;

/* A thread's scratch. */
typedef struct {
    const void **a_table, **b_table;
    float *a_rows, *b_rows, *slice, *sums;
} GemmSpace;

CPU_INLINE int64_t gemm_runs(const Gemm *g)
{
    return g->a_run ? g->depth / g->a_run : 1;
}

CPU_INLINE GemmSpace gemm_space(const Gemm *g, Scratch scratch)
{
    GemmSpace s;

    s.a_table = take(&scratch, g->block_rows * gemm_runs(g), sizeof(void *));
    s.a_rows = take(&scratch, g->a_run ? 0 : lesser(g->block_rows, g->m) * g->depth, sizeof(float));
    s.b_table = take(&scratch, PANEL, sizeof(void *));
    s.b_rows =
        take(&scratch, g->b && !g->b_run ? lesser(PANEL, g->n) * g->depth : 0, sizeof(float));
    s.slice = take(&scratch, g->slice * PANEL, sizeof(float));
    s.sums = take(&scratch, g->block_rows * PANEL, sizeof(float));
    return s;
}

/* Points the tile at the slice of the weights that starts at `k`, and has its prefetches cover the
 * next slice in the time that `tiles` tiles take. Returns the bytes that each one covers. */
CPU_INLINE int64_t gemm_weights(const Gemm *g, const GemmSpace *s, const Panel *p, int64_t k,
                                int64_t tiles, Tile *t)
{
    const int64_t step = format_step(g->weights.format);

    t->b = s->slice;
    if (g->unpack)
        g->unpack(&g->weights, p, k, t->depth, (Vector *)s->slice);
    else
        t->b = (const float *)p->codes + k * PANEL;
    t->ahead = p->codes + (k + t->depth) * step;
    t->ahead_step = lesser(parts(step * TILE_UNROLL, tiles * TILE_PREFETCHES), CACHE_LINE);
    return t->ahead_step * TILE_PREFETCHES * (t->depth / TILE_UNROLL);
}

/* Computes some rows of one panel. `table` is that of the first of them. */
CPU_INLINE void gemm_panel(const Gemm *g, const Call *call, const GemmSpace *s, Rows rows,
                           const void *const *table, int64_t panel)
{
    const int64_t columns = lesser(PANEL, g->n - panel * PANEL);
    Tile t = {.runs = gemm_runs(g), .run = g->a_run ? g->a_run : g->depth};
    Panel weights = {0};

    if (g->b)
        g->b(call, (Rows){rows.batch, 0, panel * PANEL, columns}, s->b_rows, s->b_table);
    else
        weights = weights_panel(&g->weights, call, rows.batch, panel);

    for (int64_t k = 0; k < g->depth; k += g->slice) {
        const void *const *runs = table + k / t.run;
        int64_t share = 0;

        t.skip = k % t.run;
        t.depth = lesser(g->slice, g->depth - k);
        t.resumes = k > 0;
        if (g->b) {
            pack_panel(s->slice, s->b_table, columns, k, t.depth);
            t.ahead = t.b = s->slice;
        } else {
            share = gemm_weights(g, s, &weights, k, parts(rows.count, TILE_ROWS), &t);
        }
        for (int64_t r = 0; r < rows.count; r += TILE_ROWS) {
            const Rows tile = {rows.batch, 0, rows.first + r, lesser(TILE_ROWS, rows.count - r)};

            t.a = runs + r * t.runs;
            t.sums = s->sums + r * PANEL;
            (tile.count == TILE_ROWS ? g->multiply : g->multiply_last)(&t);
            if (k + t.depth == g->depth)
                g->finish(call, tile, panel * PANEL, t.sums);
            t.ahead = (const void *)((uintptr_t)t.ahead + (uintptr_t)share);
        }
    }
}

CPU_FUNCTION void cpu_gemm(const Gemm *g, const Call *call)
{
    const GemmSpace s = gemm_space(g, call->scratch);
    const int64_t panels = parts(g->n, PANEL);
    const int64_t batch_units = parts(g->m, TILE_ROWS) * panels;
    const int64_t block_units = g->block_rows / TILE_ROWS * panels;

    for (int64_t unit = call->first; unit < call->end;) {
        const int64_t first = unit % batch_units / block_units * g->block_rows;
        const Rows block = {unit / batch_units, 0, first, lesser(g->block_rows, g->m - first)};
        const int64_t tiles = parts(block.count, TILE_ROWS);
        const int64_t start = unit - unit % batch_units % block_units;
        const int64_t end = lesser(start + tiles * panels, call->end);

        g->a(call, block, s.a_rows, s.a_table);
        while (unit < end) {
            const int64_t row = (unit - start) % tiles * TILE_ROWS;
            const int64_t count = lesser((end - unit) * TILE_ROWS, block.count - row);

            gemm_panel(g, call, &s, (Rows){block.batch, 0, first + row, count},
                       s.a_table + row * gemm_runs(g), (unit - start) / tiles);
            unit += parts(count, TILE_ROWS);
        }
    }
}

#endif
