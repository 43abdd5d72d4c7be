/* The register tile: the sums of a few rows by a few panels, which products and attention add to.
 * One operand is those panels, each [depth][PANEL]. The other is read an element at a time, through
 * a table of addresses, so it needs no packing and a convolution needs no copy of its input.
 *
 * A sum's terms are added in the same order in every shape of tile. */
#ifndef INGOT_KERNELS_CPU_TILE_H
#define INGOT_KERNELS_CPU_TILE_H

#include "vector.h"

enum {
    TILE_UNROLL = 4, /* steps of the depth for each prefetch */
    /* A lower tile would only wait for its sums, so it repeats a row to reach this height. An array
     * of sums needs room for those rows too. */
    TILE_LEAST_ROWS = 4,
    HALF_PANEL = (PANEL_VECTORS + 1) / 2 * VECTOR_FLOATS, /* in whole vectors */
};

_Static_assert(TILE_ROWS == 6 && TILE_PANELS <= 4, "tile_multiply names each shape");

typedef Vector Registers[TILE_ROWS][TILE_PANELS * PANEL_VECTORS];

typedef struct {
    int rows, panels;
    const void *const *a; /* row r's runs, from the current one, are a[r * runs] and those after */
    int64_t runs, run;
    int64_t origin; /* elements from each of those addresses to its run */
    int64_t skip;   /* elements of the current run that earlier tiles took */
    const float *b;
    int64_t depth;
    float *sums;                  /* [rows][PANEL] for each panel */
    int64_t b_stride, sum_stride; /* floats between panels */
    bool resumes;                 /* add to the sums, rather than set them */

    /* Memory to bring into the cache meanwhile; the bytes between requests, and between panels. */
    const void *ahead;
    int64_t ahead_step, ahead_stride;
} Tile;

/* sums[r] += a[r][k] * one step of the panels. */
CPU_INLINE void tile_step(Registers sums, int rows, int vectors, const float *const *a, int64_t k,
                          const float *b, int64_t b_stride)
{
    Vector row[TILE_PANELS * PANEL_VECTORS];

    UNROLLED
    for (int v = 0; v < vectors; v++)
        row[v] = ((const Vector *)(b + v / PANEL_VECTORS * b_stride))[v % PANEL_VECTORS];
    UNROLLED
    for (int r = 0; r < rows; r++) {
        const float element = a[r][k];

        UNROLLED
        for (int v = 0; v < vectors; v++)
            sums[r][v] = multiply_add(sums[r][v], element, row[v]);
    }
}

CPU_INLINE void tile_add_rows(const Tile *t, Registers sums, int rows, int vectors)
{
    const int last = rows == TILE_LEAST_ROWS ? t->rows - 1 : rows - 1;
    const void *const *table = t->a;
    const float *b = t->b;
    const void *ahead = t->ahead;
    int64_t k = t->origin + t->skip;

    for (int64_t left = t->depth; left > 0; table++, k = t->origin) {
        const int64_t end = lesser(t->origin + t->run, k + left);
        const float *a[TILE_ROWS];

        left -= end - k;
        UNROLLED
        for (int r = 0; r < rows; r++)
            a[r] = table[lesser(r, last) * t->runs];
        for (; k + TILE_UNROLL <= end; k += TILE_UNROLL, ahead = beyond(ahead, t->ahead_step)) {
            UNROLLED
            for (int p = 0; p * PANEL_VECTORS < vectors; p++)
                prefetch_far(ahead, p * t->ahead_stride);
            UNROLLED
            for (int i = 0; i < TILE_UNROLL; i++, b += PANEL)
                tile_step(sums, rows, vectors, a, k + i, b, t->b_stride);
        }
        for (; k < end; k++, b += PANEL)
            tile_step(sums, rows, vectors, a, k, b, t->b_stride);
    }
}

CPU_INLINE void tile_add_columns(const Tile *t, Registers sums, int rows, int vectors)
{
    for (int64_t k = 0; k < t->depth; k++) {
        const float *a[TILE_ROWS];

        UNROLLED
        for (int r = 0; r < rows; r++)
            a[r] = (const float *)t->a[k] + t->skip + r;
        tile_step(sums, rows, vectors, a, 0, t->b + k * PANEL, t->b_stride);
    }
}

CPU_INLINE void tile_store(const Tile *t, Registers sums, int rows, int vectors, bool adds)
{
    float *const to = t->sums;
    const int64_t stride = t->sum_stride;

    UNROLLED
    for (int r = 0; r < rows; r++) {
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            Vector *place =
                (Vector *)(to + v / PANEL_VECTORS * stride + r * PANEL) + v % PANEL_VECTORS;

            if (adds)
                sums[r][v] += *place;
            *place = sums[r][v];
        }
    }
}

CPU_INLINE void tile_of_shape(const Tile *t, int rows, int vectors, bool transposed)
{
    Registers sums = {{{0}}};

    if (transposed)
        tile_add_columns(t, sums, rows, vectors);
    else
        tile_add_rows(t, sums, rows, vectors);
    if (t->resumes)
        tile_store(t, sums, rows, vectors, true);
    else
        tile_store(t, sums, rows, vectors, false);
}

CPU_INLINE void tile_of_width(const Tile *t, int vectors, bool transposed)
{
    if (t->rows == 6)
        tile_of_shape(t, 6, vectors, transposed);
    else if (t->rows == 5)
        tile_of_shape(t, 5, vectors, transposed);
    else
        tile_of_shape(t, TILE_LEAST_ROWS, vectors, transposed);
}

CPU_INLINE void tile_of_any_shape(const Tile *t, bool transposed)
{
    if (TILE_PANELS >= 4 && t->panels == 4)
        tile_of_width(t, 4 * PANEL_VECTORS, transposed);
    else if (TILE_PANELS >= 3 && t->panels == 3)
        tile_of_width(t, 3 * PANEL_VECTORS, transposed);
    else if (TILE_PANELS >= 2 && t->panels == 2)
        tile_of_width(t, 2 * PANEL_VECTORS, transposed);
    else
        tile_of_width(t, PANEL_VECTORS, transposed);
}

CPU_FUNCTION void tile_multiply(const Tile *t)
{
    tile_of_any_shape(t, false);
}

/* Makes only the first HALF_PANEL columns, of one panel. */
CPU_FUNCTION void tile_multiply_half(const Tile *t)
{
    tile_of_width(t, HALF_PANEL / VECTOR_FLOATS, false);
}

/* Here `a` has an address for each step of the depth, and row r is the element `skip` + r there.
 * The tile has at least TILE_LEAST_ROWS rows. */
CPU_FUNCTION void tile_multiply_transposed(const Tile *t)
{
    tile_of_any_shape(t, true);
}

/* The height of the next tile when `left` rows remain. It leaves enough for those after it. */
CPU_INLINE int tile_height(int64_t left)
{
    const int64_t later = (left - 1) / TILE_ROWS * TILE_LEAST_ROWS;

    return (int)lesser(lesser(left, TILE_ROWS), greater(left - later, TILE_LEAST_ROWS));
}

/* Sets the prefetches to cover `bytes` of each panel for each step of the depth, in the time that
 * `rows` rows take. */
CPU_INLINE void tile_pace(Tile *t, int64_t bytes, int64_t rows)
{
    t->ahead_step = lesser(parts(bytes * TILE_UNROLL, parts(rows, TILE_ROWS)), CACHE_LINE);
}

/* Sets so many prefetches to cover the block of `a` after the one in `table`. That is taken to
 * follow it in memory, and to be as long; a wrong guess does no harm. */
CPU_INLINE void tile_follow(Tile *t, const void *const *table, int64_t rows, int64_t prefetches)
{
    const void *last = table[rows * t->runs - 1];
    const int64_t run_bytes = t->run * (int64_t)sizeof(float);
    const uintptr_t bytes = ((uintptr_t)last - (uintptr_t)table[t->runs - 1]) & INT32_MAX;

    t->ahead = beyond(last, run_bytes);
    t->ahead_step = lesser(parts((int64_t)bytes + run_bytes, prefetches), CACHE_LINE);
}

/* Moves the sums and the prefetches on to the tile below. */
CPU_INLINE void tile_advance(Tile *t)
{
    t->sums += t->rows * PANEL;
    t->ahead = beyond(t->ahead, t->ahead_step * (t->depth / TILE_UNROLL));
}

#endif
