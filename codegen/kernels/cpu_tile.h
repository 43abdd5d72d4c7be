/* The register tile: TILE_ROWS rows of PANEL sums, which products and attention add to.
 * One operand is a panel, [depth][PANEL]. The other is read an element at a time, through a table
 * of addresses, so it needs no packing and a convolution needs no copy of its input. */
#ifndef INGOT_KERNELS_CPU_TILE_H
#define INGOT_KERNELS_CPU_TILE_H

#include "cpu_vector.h"

enum {
    TILE_UNROLL = 4,
    /* The cache lines that a tile asks for in that many steps. */
    TILE_PREFETCHES = (PANEL * sizeof(float) + CACHE_LINE - 1) / CACHE_LINE,
};

typedef Vector Registers[TILE_ROWS][PANEL_VECTORS];

typedef struct {
    const void *const *a; /* row r's runs, from the current one, are a[r * runs] and those after */
    int64_t runs, run;
    int64_t skip; /* elements of the current run that earlier tiles took */
    const float *b;
    int64_t depth;
    float *sums;  /* [rows][PANEL] */
    bool resumes; /* add to the sums, rather than set them */

    /* Memory to bring into the cache meanwhile, and the bytes between requests. */
    const void *ahead;
    int64_t ahead_step;
} Tile;

typedef void Multiply(const Tile *tile);

CPU_INLINE void tile_clear(Registers sums, int rows)
{
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = (Vector){0};
    }
}

/* sums[r] += a[r][k] * b. */
CPU_INLINE void tile_step(Registers sums, int rows, const float *const *a, int64_t k,
                          const float *b)
{
    Vector row[PANEL_VECTORS];

    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++)
        row[v] = ((const Vector *)b)[v];
    UNROLLED
    for (int r = 0; r < rows; r++) {
        const float element = a[r][k];

        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = multiply_add(sums[r][v], element, row[v]);
    }
}

CPU_INLINE void tile_store(float *to, Registers sums, int rows, bool adds)
{
    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++) {
            Vector *place = (Vector *)to + (ptrdiff_t)r * PANEL_VECTORS + v;

            if (adds)
                sums[r][v] += *place;
            *place = sums[r][v];
        }
    }
}

CPU_INLINE void tile_multiply(const Tile *t, int rows)
{
    const void *const *table = t->a;
    const float *b = t->b;
    int64_t ahead = 0;
    int64_t k = t->skip;
    Registers sums;

    tile_clear(sums, rows);
    for (int64_t left = t->depth; left > 0; table++, k = 0) {
        const int64_t end = lesser(t->run, k + left);
        const float *a[TILE_ROWS];

        left -= end - k;
        UNROLLED
        for (int r = 0; r < rows; r++)
            a[r] = table[r * t->runs];
        for (; k + TILE_UNROLL <= end; k += TILE_UNROLL) {
            UNROLLED
            for (int i = 0; i < TILE_PREFETCHES; i++, ahead += t->ahead_step)
                prefetch_far(t->ahead, ahead);
            UNROLLED
            for (int i = 0; i < TILE_UNROLL; i++, b += PANEL)
                tile_step(sums, rows, a, k + i, b);
        }
        for (; k < end; k++, b += PANEL)
            tile_step(sums, rows, a, k, b);
    }
    tile_store(t->sums, sums, rows, t->resumes);
}

#define DEFINE_MULTIPLY(rows)                                                                      \
    CPU_FUNCTION void multiply_##rows(const Tile *tile)                                            \
    {                                                                                              \
        tile_multiply(tile, rows);                                                                 \
    }

_Static_assert(TILE_ROWS == 6, "there is a function for each height of tile");

DEFINE_MULTIPLY(1)
DEFINE_MULTIPLY(2)
DEFINE_MULTIPLY(3)
DEFINE_MULTIPLY(4)
DEFINE_MULTIPLY(5)
DEFINE_MULTIPLY(6)

/* Sets the prefetches to cover `bytes` for each step of the depth, in the time of `tiles` tiles. */
CPU_INLINE void tile_pace(Tile *t, int64_t bytes, int64_t tiles)
{
    t->ahead_step = lesser(parts(bytes * TILE_UNROLL, tiles * TILE_PREFETCHES), CACHE_LINE);
}

/* Moves the sums and the prefetches on to the tile below. */
CPU_INLINE void tile_advance(Tile *t)
{
    const int64_t covered = t->ahead_step * TILE_PREFETCHES * (t->depth / TILE_UNROLL);

    t->sums += TILE_ROWS * PANEL;
    t->ahead = beyond(t->ahead, covered);
}

/* A thread's way through a product whose units are tiles. They run down a block of rows, then
 * across the panels, then on to the next block. Start one with the first five members. */
typedef struct {
    int64_t m, block_rows, panels;
    int64_t unit, end;

    Rows rows; /* what to compute next, in `panel` */
    int64_t panel;
    Rows block; /* the rows that this thread needs of their block */
    bool fresh; /* it is the first time in that block */
} Sweep;

CPU_INLINE bool sweep_next(Sweep *s)
{
    if (s->unit == s->end)
        return false;
    s->panel++;
    s->fresh = s->rows.count == 0 || s->panel == s->panels;
    s->rows = s->block;
    if (s->fresh) {
        const int64_t batch_units = parts(s->m, TILE_ROWS) * s->panels;
        const int64_t block_units = s->block_rows / TILE_ROWS * s->panels;
        const int64_t first = s->unit % batch_units / block_units * s->block_rows;
        const int64_t count = lesser(s->block_rows, s->m - first);
        const int64_t within = s->unit % batch_units % block_units;
        const int64_t skipped = within % parts(count, TILE_ROWS) * TILE_ROWS;

        s->panel = within / parts(count, TILE_ROWS);
        s->block = (Rows){s->unit / batch_units, 0, first, count};
        s->rows = (Rows){s->block.batch, 0, first + skipped, count - skipped};
    }
    s->rows.count = lesser(s->rows.count, (s->end - s->unit) * TILE_ROWS);
    s->unit += parts(s->rows.count, TILE_ROWS);
    if (s->fresh && (s->unit == s->end || s->panel + 1 == s->panels))
        s->block = s->rows;
    return true;
}

#endif
