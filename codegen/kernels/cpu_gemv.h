/* Products of a few rows with weights, which are read once and widened in registers.
 * A unit is one panel.
 *
 * Converting each quantized code to a float would take longer than reading it, so codes are
 * multiplied as integers, in pairs. For that a row is cut into *spans*, and each span becomes
 * 16-bit multiples of a step that its greatest element sets. One such *plane* is finer than a
 * 16-bit float; for f32, a second plane holds what the first left over. */
#ifndef INGOT_KERNELS_CPU_GEMV_H
#define INGOT_KERNELS_CPU_GEMV_H

#include "cpu_weights.h"

enum {
    GEMV_ROWS = 4,
    GEMV_PLANES = 2,
    GEMV_CHAINS = 4,   /* the most sums that one column's terms are dealt among, to hide latency */
    GEMV_AHEAD = 2048, /* bytes between the weights in use and those asked for */
};

typedef struct {
    float step;
    float total; /* of the multiples, for the zero points' sake */
} Span;

/* The rows of `a`. */
typedef struct {
    float *values;      /* [m][depth] */
    int16_t *multiples; /* [m][planes][depth] */
    Span *spans;        /* [spans][m][planes] */
} GemvRows;

typedef struct Gemv Gemv;

/* sums[m][PANEL] = the rows times the panel. */
typedef void Stream(const Gemv *g, const Panel *p, const GemvRows *x, Vector *sums);

struct Gemv {
    int64_t m;
    int64_t planes; /* 0 unless quantized */
    int64_t span;   /* whole words of one group, and at most 128 codes, so that no sum overflows */
    Fetch *a;       /* always computes its rows */
    Weights weights;
    void (*make_planes)(const Gemv *g, const GemvRows *x);
    Stream *stream;
    Finish *finish;
};

CPU_INLINE void stream_ahead(const void *weights, int bytes)
{
    UNROLLED
    for (int line = 0; line < bytes; line += CACHE_LINE)
        prefetch_near(weights, GEMV_AHEAD + line);
}

/* sums[r] += x[r * stride] * the weights of one step of the depth. */
CPU_INLINE void stream_step(Vector *sums, int m, const float *x, int64_t stride, const char *codes,
                            Format format)
{
    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++) {
        const Vector weights = load_vector(codes, v, format);

        UNROLLED
        for (int r = 0; r < m; r++)
            sums[r * PANEL_VECTORS + v] += x[r * stride] * weights;
    }
}

CPU_INLINE void stream_floats(const Gemv *g, const Panel *p, const float *x, Vector *sums, int m,
                              Format format)
{
    const int chain_count = m * PANEL_VECTORS <= 2 ? 4 : m * PANEL_VECTORS <= 4 ? 2 : 1;
    const int step = (int)format_step(format);
    const int64_t depth = g->weights.depth;
    Vector chains[GEMV_CHAINS][GEMV_ROWS * PANEL_VECTORS] = {{{0}}};
    int64_t k = 0;

    for (; k + GEMV_CHAINS <= depth; k += GEMV_CHAINS) {
        stream_ahead(p->codes + k * step, GEMV_CHAINS * step);
        UNROLLED
        for (int i = 0; i < GEMV_CHAINS; i++)
            stream_step(chains[i % chain_count], m, x + k + i, depth, p->codes + (k + i) * step,
                        format);
    }
    for (; k < depth; k++)
        stream_step(chains[0], m, x + k, depth, p->codes + k * step, format);
    UNROLLED
    for (int i = 0; i < m * PANEL_VECTORS; i++)
        sums[i] = (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);
}

/* Takes the nearest multiples of a step out of `count` values, which keep the remainders.
 * An infinity or a NaN passes into the step, and so into every sum. */
CPU_INLINE Span span_extract(float *restrict values, int16_t *restrict multiples, int64_t count)
{
    int32_t peak = (int32_t)float_bits(0x1p-100F);
    int32_t total = 0;

    for (int64_t i = 0; i < count; i++) {
        const int32_t magnitude = (int32_t)(float_bits(values[i]) & ~F32_SIGN);

        peak = magnitude > peak ? magnitude : peak;
    }

    const float step = bits_float((uint32_t)peak) * (1.0F / INT16_MAX);
    const float inverse = 1.0F / step;

    for (int64_t i = 0; i < count; i++) {
        const float rounded = values[i] * inverse + F32_ROUNDER;

        multiples[i] = (int16_t)float_bits(rounded);
        total += multiples[i];
        values[i] -= (rounded - F32_ROUNDER) * step;
    }
    return (Span){step, (float)total};
}

CPU_FUNCTION void gemv_make_planes(const Gemv *g, const GemvRows *x)
{
    const int64_t depth = g->weights.depth;
    Span *span = x->spans;

    for (int64_t k = 0; k < depth; k += g->span)
        for (int64_t r = 0; r < g->m; r++)
            for (int64_t plane = r * g->planes; plane < (r + 1) * g->planes; plane++)
                *span++ = span_extract(x->values + r * depth + k, x->multiples + plane * depth + k,
                                       lesser(g->span, depth - k));
}

/* Adds one word of each column, times each of `planes` rows of multiples. */
CPU_INLINE void stream_word(Integers *sums, int planes, const int16_t *x, int64_t stride,
                            const Words *words, int bits)
{
    UNROLLED
    for (int pair = 0; pair < 16 / bits; pair++) {
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const Shorts codes = (Shorts)words[v] >> pair * bits & (int16_t)((1 << bits) - 1);

            UNROLLED
            for (int i = 0; i < planes; i++)
                sums[i * PANEL_VECTORS + v] = multiply_add_pairs(sums[i * PANEL_VECTORS + v], codes,
                                                                 x + i * stride + 2 * pair);
        }
    }
}

CPU_INLINE void stream_codes(const Gemv *g, const Panel *p, const GemvRows *x, Vector *sums, int m,
                             int planes, int bits)
{
    const Weights *w = &g->weights;
    const Words *words = (const Words *)p->codes;
    const Span *spans = x->spans;

    memset(sums, 0, (size_t)m * PANEL * sizeof(float));
    for (int64_t k = 0, group = 0; k < w->depth; spans += m * planes) {
        const int64_t end = lesser(k + g->span, w->depth);
        const Vector *scales = (const Vector *)p->scales + group * PANEL_VECTORS;
        Integers exact[GEMV_ROWS * GEMV_PLANES * PANEL_VECTORS] = {{0}};

        stream_ahead(scales, PANEL * sizeof(float));
        for (; k < end; k += 32 / bits, words += PANEL_VECTORS) {
            stream_ahead(words, PANEL * sizeof(uint32_t));
            stream_word(exact, m * planes, x->multiples + k, w->depth, words, bits);
        }
        UNROLLED
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const Vector zeros = panel_zeros(p, group * PANEL_VECTORS + v, bits);

            UNROLLED
            for (int i = 0; i < m * planes; i++) {
                const Vector sum = __builtin_convertvector(exact[i * PANEL_VECTORS + v], Vector);

                sums[i / planes * PANEL_VECTORS + v] +=
                    (sum - zeros * spans[i].total) * spans[i].step * scales[v];
            }
        }
        group += k == (group + 1) * w->group && group + 1 < w->groups;
    }
}

#define DEFINE_FLOAT_STREAM(name, m, format)                                                       \
    static void name(const Gemv *g, const Panel *p, const GemvRows *x, Vector *sums)               \
    {                                                                                              \
        stream_floats(g, p, x->values, sums, m, format);                                           \
    }

#define DEFINE_CODE_STREAM(name, m, planes, bits)                                                  \
    static void name(const Gemv *g, const Panel *p, const GemvRows *x, Vector *sums)               \
    {                                                                                              \
        stream_codes(g, p, x, sums, m, planes, bits);                                              \
    }

CPU_FUNCTION void cpu_gemv(const Gemv *g, const Call *call)
{
    const Weights *w = &g->weights;
    const int64_t planes = g->m * g->planes;
    Scratch scratch = call->scratch;
    ALIGNED Vector sums[GEMV_ROWS * PANEL_VECTORS];
    const void *table[GEMV_ROWS];
    GemvRows x;

    x.values = take(&scratch, g->m * w->depth, sizeof(float));
    x.multiples = take(&scratch, planes * w->depth, sizeof(int16_t));
    x.spans = take(&scratch, planes ? planes * parts(w->depth, g->span) : 0, sizeof(Span));

    for (int64_t unit = call->first; unit < call->end; unit++) {
        const Rows rows = {unit / w->panels, 0, 0, g->m};
        const int64_t panel = unit % w->panels;
        const Panel weights = weights_panel(w, call, rows.batch, panel);

        if (unit == call->first || panel == 0) {
            g->a(call, rows, x.values, table);
            if (planes)
                g->make_planes(g, &x);
        }
        g->stream(g, &weights, &x, sums);
        g->finish(call, rows, panel * PANEL, sums);
    }
}

#endif
