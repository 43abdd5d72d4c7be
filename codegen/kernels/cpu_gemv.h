/* Products of a few rows with weights, which are read once and widened in registers.
 * A unit is one panel. */
#ifndef INGOT_KERNELS_CPU_GEMV_H
#define INGOT_KERNELS_CPU_GEMV_H

#include "cpu_weights.h"

enum {
    GEMV_ROWS = 4,
    GEMV_CHAINS = 4,   /* the most sums that one column's terms are dealt among, to hide latency */
    GEMV_AHEAD = 2048, /* bytes between the weights in use and those asked for */
};

typedef struct Gemv Gemv;

/* sums[m][PANEL] = the rows times the panel. `totals` is [m][groups], for quantized weights. */
typedef void Stream(const Gemv *g, const Panel *p, const float *rows, const float *totals,
                    Vector *sums);

struct Gemv {
    int64_t m;
    Fetch *a; /* always computes its rows */
    Weights weights;
    Stream *stream;
    Finish *finish;
};

typedef Vector Chains[GEMV_CHAINS][GEMV_ROWS][PANEL_VECTORS];

CPU_INLINE int chain_count(int m)
{
    return m * PANEL_VECTORS <= 2 ? 4 : m * PANEL_VECTORS <= 4 ? 2 : 1;
}

CPU_INLINE void chains_clear(Chains chains, int m)
{
    UNROLLED
    for (int c = 0; c < chain_count(m); c++) {
        UNROLLED
        for (int i = 0; i < m * PANEL_VECTORS; i++)
            chains[c][i / PANEL_VECTORS][i % PANEL_VECTORS] = (Vector){0};
    }
}

/* Adds x[r * stride] * weights to vector `v` of each row r. */
CPU_INLINE void chains_add(Chains chains, int m, int term, int v, const float *x, int64_t stride,
                           Vector weights)
{
    UNROLLED
    for (int r = 0; r < m; r++)
        chains[term % chain_count(m)][r][v] += x[r * stride] * weights;
}

CPU_INLINE Vector chains_sum(Chains chains, int m, int r, int v)
{
    Vector sum = chains[0][r][v];

    UNROLLED
    for (int c = 1; c < chain_count(m); c++)
        sum += chains[c][r][v];
    return sum;
}

CPU_INLINE void stream_ahead(const char *codes, int bytes)
{
    UNROLLED
    for (int line = 0; line < bytes; line += CACHE_LINE)
        prefetch_near(codes, GEMV_AHEAD + line);
}

CPU_INLINE void stream_floats(const Gemv *g, const Panel *p, const float *x, Vector *sums, int m,
                              Format format)
{
    const int64_t depth = g->weights.depth;
    const char *codes = p->codes;
    int64_t k = 0;
    Chains chains;

    chains_clear(chains, m);
    for (; k + GEMV_CHAINS <= depth; k += GEMV_CHAINS, codes += GEMV_CHAINS * format_step(format)) {
        stream_ahead(codes, GEMV_CHAINS * (int)format_step(format));
        UNROLLED
        for (int i = 0; i < GEMV_CHAINS * PANEL_VECTORS; i++)
            chains_add(chains, m, i / PANEL_VECTORS, i % PANEL_VECTORS, x + k + i / PANEL_VECTORS,
                       depth, panel_vector(codes, i, format));
    }
    for (; k < depth; k++, codes += format_step(format)) {
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++)
            chains_add(chains, m, 0, v, x + k, depth, panel_vector(codes, v, format));
    }
    UNROLLED
    for (int i = 0; i < m * PANEL_VECTORS; i++)
        sums[i] = chains_sum(chains, m, i / PANEL_VECTORS, i % PANEL_VECTORS);
}

/* A code is masked out of its half of the word but not shifted down, which saves an instruction in
 * four. This divides each element of the rows by the power of two that is thus left in its code,
 * after summing each group for the zero points' sake. */
CPU_INLINE void gemv_prepare(const Gemv *g, float *x, float *totals)
{
    const Weights *w = &g->weights;
    const int bits = format_bits(w->format);
    float factors[16];

    for (int i = 0; i < 16; i++)
        factors[i] = 1.0F / (float)(1 << code_shift(i % (32 / bits), bits) % 16);
    for (int64_t r = 0; r < g->m; r++, x += w->depth) {
        for (int64_t group = 0; group < w->groups; group++) {
            const int64_t end = lesser((group + 1) * w->group, w->depth);
            int64_t k = group * w->group;
            Vector lanes = {0};
            float rest = 0;

            for (; k + VECTOR_FLOATS <= end; k += VECTOR_FLOATS)
                lanes += *(const Vector *)(x + k);
            for (; k < end; k++)
                rest += x[k];
            *totals++ = vector_sum(lanes) + rest;
        }
        for (int64_t k = 0; k < w->depth; k += 16)
            for (int i = 0; i < 16; i++)
                x[k + i] *= factors[i];
    }
}

/* Adds one word of each column. */
CPU_INLINE void stream_word(Chains chains, int m, const float *x, int64_t stride, const char *codes,
                            int bits)
{
    stream_ahead(codes, PANEL * sizeof(uint32_t));
    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++) {
        const Words word = ((const Words *)codes)[v];
        const Words halves[2] = {word, word >> 16};

        UNROLLED
        for (int i = 0; i < 32 / bits; i++) {
            const uint32_t mask = ((UINT32_C(1) << bits) - 1) << code_shift(i, bits) % 16;

            chains_add(chains, m, i, v, x + i, stride, words_to_floats(halves[i % 2] & mask));
        }
    }
}

/* Groups start on words, and the rows are zero where the weights are padded. */
CPU_INLINE void stream_codes(const Gemv *g, const Panel *p, const float *x, const float *totals,
                             Vector *sums, int m, int bits)
{
    const Weights *w = &g->weights;
    const char *codes = p->codes;

    memset(sums, 0, (size_t)m * PANEL * sizeof(float));
    for (int64_t group = 0, k = 0; group < w->groups; group++) {
        const int64_t end = lesser(k + w->group, w->depth);
        const Vector *scales = (const Vector *)p->scales + group * PANEL_VECTORS;
        Chains chains;

        stream_ahead((const char *)scales, PANEL * sizeof(float));
        chains_clear(chains, m);
        for (; k < end; k += 32 / bits, codes += PANEL * sizeof(uint32_t))
            stream_word(chains, m, x + k, w->depth, codes, bits);
        UNROLLED
        for (int i = 0; i < m * PANEL_VECTORS; i++) {
            const int r = i / PANEL_VECTORS;
            const int v = i % PANEL_VECTORS;
            const Vector zeros = panel_zeros(p, group * PANEL_VECTORS + v, bits);

            sums[i] +=
                (chains_sum(chains, m, r, v) - zeros * totals[r * w->groups + group]) * scales[v];
        }
    }
}

#define DEFINE_STREAM(name, m, format)                                                             \
    static void name(const Gemv *g, const Panel *p, const float *rows, const float *totals,        \
                     Vector *sums)                                                                 \
    {                                                                                              \
        if (format_bits(format) >= 16)                                                             \
            stream_floats(g, p, rows, sums, m, format);                                            \
        else                                                                                       \
            stream_codes(g, p, rows, totals, sums, m, format_bits(format));                        \
    }

CPU_FUNCTION void cpu_gemv(const Gemv *g, const Call *call)
{
    const Weights *w = &g->weights;
    char *scratch = call->scratch;
    float *x = take(&scratch, g->m * w->depth, sizeof(float));
    float *totals = take(&scratch, g->m * w->groups, sizeof(float));
    Vector sums[GEMV_ROWS * PANEL_VECTORS];
    const void *table[GEMV_ROWS];

    for (int64_t unit = call->first; unit < call->end; unit++) {
        const Rows rows = {unit / w->panels, 0, 0, g->m};
        const int64_t panel = unit % w->panels;
        const Panel weights = weights_panel(w, call, rows.batch, panel);

        if (unit == call->first || panel == 0) {
            g->a(call, rows, x, table);
            if (weights.scales)
                gemv_prepare(g, x, totals);
        }
        g->stream(g, &weights, x, totals, sums);
        g->finish(call, rows, panel * PANEL, sums);
    }
}

#endif
