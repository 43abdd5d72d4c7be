/* Products in f32, blocked for the caches and tiled for the registers.
 *
 * A unit is one tile of the result, over the whole depth, in the order of a Sweep. So a block of
 * `a` stays in the second-level cache, and the next slice of weights arrives while one is used. */
#ifndef INGOT_KERNELS_CPU_GEMM_H
#define INGOT_KERNELS_CPU_GEMM_H

#include "cpu_tile.h"
#include "cpu_weights.h"

typedef struct {
    int64_t m, n, depth;
    int64_t block_rows; /* a multiple of TILE_ROWS */
    int64_t slice;      /* of the depth */
    int64_t a_run, b_run;
    bool a_cut; /* padding cuts some runs, which are computed */
    Fetch *a;
    Fetch *b; /* NULL for weights */
    Weights weights;
    Unpack *unpack; /* NULL for weights in f32, which are read where they lie */
    Multiply *multiply, *multiply_last;
    Finish *finish;
} Gemm;

/* A thread's scratch. */
typedef struct {
    int64_t run, runs; /* of each row of `a` */
    const void **a_table, **b_table;
    float *a_rows, *b_rows, *slice, *sums;
} GemmSpace;

CPU_INLINE GemmSpace gemm_space(const Gemm *g, Scratch scratch)
{
    GemmSpace s = {.run = g->a_run ? g->a_run : g->depth};

    s.runs = g->depth / s.run;
    s.a_table = take(&scratch, g->block_rows * s.runs, sizeof(void *));
    s.a_rows = take(&scratch, g->a_run && !g->a_cut ? 0 : lesser(g->block_rows, g->m) * g->depth,
                    sizeof(float));
    s.b_table = take(&scratch, PANEL, sizeof(void *));
    s.b_rows =
        take(&scratch, g->b && !g->b_run ? lesser(PANEL, g->n) * g->depth : 0, sizeof(float));
    s.slice = take(&scratch, g->b || g->unpack ? g->slice * PANEL : 0, sizeof(float));
    s.sums = take(&scratch, g->block_rows * PANEL, sizeof(float));
    return s;
}

/* Points the tile at the slice of the weights that starts at `k`, and its prefetches at the next.
 */
CPU_INLINE void gemm_weights(const Gemm *g, const GemmSpace *s, const Panel *p, int64_t k, Tile *t)
{
    if (g->unpack)
        g->unpack(&g->weights, p, k, t->depth, (Vector *)s->slice);
    else
        t->b = (const float *)p->codes + k * PANEL;
    t->ahead = p->codes + (k + t->depth) * format_step(g->weights.format);
}

/* Computes some rows of one panel. `table` is that of the first of them. */
CPU_INLINE void gemm_panel(const Gemm *g, const Call *call, const GemmSpace *s, Rows rows,
                           const void *const *table, int64_t panel)
{
    const int64_t columns = lesser(PANEL, g->n - panel * PANEL);
    Tile t = {.runs = s->runs, .run = s->run, .b = s->slice, .ahead = s->slice};
    Panel weights = {0};

    if (g->b) {
        g->b(call, (Rows){rows.batch, 0, panel * PANEL, columns}, s->b_rows, s->b_table);
    } else {
        weights = weights_panel(&g->weights, call, rows.batch, panel);
        tile_pace(&t, format_step(g->weights.format), parts(rows.count, TILE_ROWS));
    }
    for (int64_t k = 0; k < g->depth; k += g->slice) {
        t.a = table + k / t.run;
        t.skip = k % t.run;
        t.depth = lesser(g->slice, g->depth - k);
        t.sums = s->sums;
        t.resumes = k > 0;
        if (g->b)
            pack_panel(s->slice, s->b_table, columns, k, t.depth);
        else
            gemm_weights(g, s, &weights, k, &t);
        for (int64_t r = 0; r < rows.count; r += TILE_ROWS, t.a += TILE_ROWS * t.runs) {
            const Rows tile = {rows.batch, 0, rows.first + r, lesser(TILE_ROWS, rows.count - r)};

            (tile.count == TILE_ROWS ? g->multiply : g->multiply_last)(&t);
            if (k + t.depth == g->depth)
                g->finish(call, tile, panel * PANEL, t.sums);
            tile_advance(&t);
        }
    }
}

CPU_FUNCTION void cpu_gemm(const Gemm *g, const Call *call)
{
    const GemmSpace s = gemm_space(g, call->scratch);
    Sweep sweep = {g->m, g->block_rows, parts(g->n, PANEL), .unit = call->first, .end = call->end};

    while (sweep_next(&sweep)) {
        if (sweep.fresh)
            g->a(call, sweep.block, s.a_rows, s.a_table);
        gemm_panel(g, call, &s, sweep.rows,
                   s.a_table + (sweep.rows.first - sweep.block.first) * s.runs, sweep.panel);
    }
}

#endif
