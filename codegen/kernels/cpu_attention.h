/* Attention for many queries. A unit is PANEL queries of one head.
 *
 * Everything is held transposed, with a query in each column. Keys and values are then the operand
 * that a tile reads in place, and the softmax runs down columns, never across a vector. */
#ifndef INGOT_KERNELS_CPU_ATTENTION_H
#define INGOT_KERNELS_CPU_ATTENTION_H

#include "cpu_softmax.h"
#include "cpu_tile.h"

typedef struct {
    const void **table;
    float *rows;    /* computed operands, and at last the result */
    float *queries; /* [size][PANEL], scaled */
    float *scores;  /* [block_keys][PANEL]; block_keys is a multiple of TILE_ROWS */
    float *values;  /* [value_size][PANEL] */
    ALIGNED float peaks[PANEL], totals[PANEL];
    float fades[PANEL]; /* the factors by which the last block shrank earlier weights */
} AttentionSpace;

CPU_INLINE void attention_scores(const Attention *a, AttentionSpace *s, int64_t keys)
{
    Tile t = {.runs = 1, .run = a->size, .b = s->queries, .depth = a->size, .ahead = s->queries};

    for (int64_t key = keys; key % TILE_ROWS; key++)
        s->table[key] = s->table[0];
    for (int64_t key = 0; key < keys; key += TILE_ROWS) {
        for (int64_t next = key + TILE_ROWS; next < lesser(key + 2 * TILE_ROWS, keys); next++)
            for (int64_t i = 0; i < a->size; i += CACHE_LINE / sizeof(float))
                prefetch_near((const float *)s->table[next] + i, 0);
        t.a = s->table + key;
        t.sums = s->scores + key * PANEL;
        multiply_6(&t);
    }
}

/* Hides from the query in column c the keys after `diagonal` + c. */
CPU_INLINE void attention_hide(float *scores, int64_t keys, int64_t diagonal)
{
    for (int64_t key = greater(diagonal + 1, 0); key < keys; key++) {
        const int hidden = (int)lesser(key - diagonal, PANEL);

        for (int c = 0; c < PANEL; c++)
            scores[key * PANEL + c] = pick_f32(c < hidden, HIDDEN, scores[key * PANEL + c]);
    }
}

/* Turns the scores into weights. */
CPU_INLINE void attention_softmax(AttentionSpace *s, int64_t keys)
{
    float *scores = s->scores;
    float peaks[PANEL];
    float origins[PANEL];
    float totals[PANEL] = {0};

    memcpy(peaks, s->peaks, sizeof(peaks));
    for (int64_t key = 0; key < keys; key++)
        for (int c = 0; c < PANEL; c++)
            peaks[c] = softmax_peak(peaks[c], scores[key * PANEL + c]);
    for (int c = 0; c < PANEL; c++)
        origins[c] = softmax_origin(peaks[c]);
    for (int64_t key = 0; key < keys; key++, scores += PANEL) {
        for (int c = 0; c < PANEL; c++) {
            scores[c] = softmax_weight(scores[c], origins[c]);
            totals[c] += scores[c];
        }
    }
    for (int c = 0; c < PANEL; c++) {
        s->fades[c] = softmax_weight(s->peaks[c], origins[c]);
        s->totals[c] = s->totals[c] * s->fades[c] + totals[c];
        s->peaks[c] = peaks[c];
    }
}

/* Adds the weighted values. The last tile steps back to stay within a value's row. */
CPU_FUNCTION void attention_values(const Attention *a, AttentionSpace *s, int64_t keys)
{
    for (int64_t done = 0; done < a->value_size; done += TILE_ROWS) {
        const int64_t first = lesser(done, a->value_size - TILE_ROWS);
        ALIGNED float tile[TILE_ROWS * PANEL];
        Registers sums;

        tile_clear(sums, TILE_ROWS);
        for (int64_t key = 0; key < keys; key++) {
            const float *rows[TILE_ROWS];

            UNROLLED
            for (int r = 0; r < TILE_ROWS; r++)
                rows[r] = (const float *)s->table[key] + first + r;
            tile_step(sums, TILE_ROWS, rows, 0, s->scores + key * PANEL);
        }
        tile_store(tile, sums, TILE_ROWS, false);
        for (int64_t i = done * PANEL_VECTORS; i < (first + TILE_ROWS) * PANEL_VECTORS; i++) {
            Vector *value = (Vector *)s->values + i;

            *value = *value * ((const Vector *)s->fades)[i % PANEL_VECTORS] +
                     ((const Vector *)tile)[i - first * PANEL_VECTORS];
        }
    }
}

CPU_INLINE void attention_start(const Attention *a, const Call *call, AttentionSpace *s,
                                Rows queries)
{
    a->q(call, queries, s->rows, s->table);
    pack_panel(s->queries, s->table, queries.count, 0, a->size);
    for (int64_t i = 0; i < a->size * PANEL_VECTORS; i++)
        ((Vector *)s->queries)[i] *= a->scale;
    memset(s->values, 0, (size_t)a->value_size * PANEL * sizeof(float));
    for (int c = 0; c < PANEL; c++) {
        s->peaks[c] = HIDDEN;
        s->totals[c] = 0;
    }
}

CPU_INLINE void attention_finish(const Attention *a, const Call *call, AttentionSpace *s,
                                 Rows queries)
{
    for (int c = 0; c < PANEL; c++)
        s->totals[c] = softmax_inverse(s->totals[c]);
    for (int64_t i = 0; i < a->value_size; i++) {
        Vector *row = (Vector *)(s->values + i * PANEL);

        for (int v = 0; v < PANEL_VECTORS; v++)
            row[v] *= ((const Vector *)s->totals)[v];
        s->table[i] = row;
    }
    transpose(s->rows, a->value_size, s->table, a->value_size, 0, queries.count);
    a->store(call, queries, s->rows);
}

CPU_FUNCTION void cpu_attention(const Attention *a, const Call *call)
{
    const int64_t blocks = parts(a->queries, PANEL);
    const int64_t most_rows = greater(a->block_keys, PANEL);
    Scratch scratch = call->scratch;
    AttentionSpace s;

    s.table = take(&scratch, greater(most_rows, a->value_size), sizeof(void *));
    s.rows = take(&scratch, most_rows * greater(a->size, a->value_size), sizeof(float));
    s.queries = take(&scratch, a->size * PANEL, sizeof(float));
    s.scores = take(&scratch, a->block_keys * PANEL, sizeof(float));
    s.values = take(&scratch, a->value_size * PANEL, sizeof(float));

    for (int64_t unit = call->first; unit < call->end; unit++) {
        const int64_t first = unit % blocks * PANEL;
        const Rows queries = {unit / blocks / a->heads, unit / blocks % a->heads, first,
                              lesser(PANEL, a->queries - first)};
        const int64_t diagonal = attention_offset(a, call, queries.batch) + first;
        const Rows seen = attention_keys(a, call, queries);

        attention_start(a, call, &s, queries);
        for (Rows keys = seen; keys.first < seen.count; keys.first += keys.count) {
            keys.count = lesser(a->block_keys, seen.count - keys.first);
            a->k(call, keys, s.rows, s.table);
            attention_scores(a, &s, keys.count);
            if (a->adjust)
                a->adjust(call, queries, keys, s.scores);
            attention_hide(s.scores, keys.count, diagonal - keys.first);
            attention_softmax(&s, keys.count);
            a->v(call, keys, s.rows, s.table);
            attention_values(a, &s, keys.count);
        }
        attention_finish(a, call, &s, queries);
    }
}

#endif
