/* 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3), with a quarter of the multiplications.
 *
 * A 4x4 *square* of outputs comes from 6x6 inputs. Inputs and filters are each evaluated at 6x6
 * points; at each point a plain product sums over the channels; and the 36 sums are interpolated.
 * Filters are transformed as they are used, so they keep their size and the layout that cpu_gemm
 * reads. A unit is TILE_ROWS squares by one panel, in cpu_gemm's order. */
#ifndef INGOT_KERNELS_CPU_WINOGRAD_H
#define INGOT_KERNELS_CPU_WINOGRAD_H

#include "cpu_tile.h"
#include "cpu_weights.h"

enum {
    SQUARE = 4,
    POINTS = 6, /* along one axis: 0, NEAR and FAR with both signs, and infinity */
    PLANE_GAP =
        16, /* floats after each point's plane, so that planes fall in different cache sets */
};

/* These lose a few times less precision than the usual 1 and 2. */
#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

typedef struct Winograd Winograd;

/* Where a square's first output is. */
typedef struct {
    int64_t image, y, x;
} Corner;

/* Writes the channels of each of a square's points, `stride` floats apart. */
typedef void TransformInput(const Winograd *w, const char *input, Corner c, float *to,
                            int64_t stride);

/* Writes to[POINTS][count][PANEL]: one row of points, for `count` channels from `filters`. */
typedef void TransformFilters(const Winograd *w, const char *filters, int row, int64_t count,
                              Vector *to);

struct Winograd {
    int64_t images, channels;      /* channels are whole vectors */
    int64_t height, width;         /* of the input */
    int64_t top, left;             /* its padding */
    int64_t out_height, out_width; /* of the output */
    int64_t block_rows;            /* squares; a multiple of TILE_ROWS */
    int64_t slice;                 /* of the channels */
    int input;                     /* the argument */
    const void *zeros;             /* one pixel of them */
    Weights weights;
    TransformInput *transform_input;
    TransformFilters *transform_filters;
    Multiply *multiply, *multiply_last;
    Finish *finish;
};

typedef struct {
    float *inputs;  /* [points][block_rows][channels] */
    float *filters; /* [POINTS][slice][PANEL] */
    float *sums;    /* [points][block_rows][PANEL] */
    int64_t input_stride, sum_stride;
} WinogradSpace;

CPU_INLINE void evaluate_inputs(Vector *to, int64_t stride, const Vector d[POINTS])
{
    const Vector near_even = d[4] - FAR2 * d[2];
    const Vector near_odd = d[3] - FAR2 * d[1];
    const Vector far_even = d[4] - NEAR2 * d[2];
    const Vector far_odd = d[3] - NEAR2 * d[1];

    to[0] = d[4] + NEAR2 * FAR2 * d[0] - (NEAR2 + FAR2) * d[2];
    to[stride] = near_even + NEAR * near_odd;
    to[2 * stride] = near_even - NEAR * near_odd;
    to[3 * stride] = far_even + FAR * far_odd;
    to[4 * stride] = far_even - FAR * far_odd;
    to[5 * stride] = d[5] + NEAR2 * FAR2 * d[1] - (NEAR2 + FAR2) * d[3];
}

/* A filter's three taps count as a polynomial. Its value at each point is divided by the product
 * of that point's distances from the other finite ones. */
#define AT_POINT(p, other2)                                                                        \
    {                                                                                              \
        1 / (2 * (p) * (p) * ((p) * (p) - (other2))), 1 / (2 * (p) * ((p) * (p) - (other2))),      \
            1 / (2 * ((p) * (p) - (other2)))                                                       \
    }

static const float filter_factors[POINTS][3] = {
    {1 / (NEAR2 * FAR2), 0, 0}, AT_POINT(NEAR, FAR2),  AT_POINT(-NEAR, FAR2),
    AT_POINT(FAR, NEAR2),       AT_POINT(-FAR, NEAR2), {0, 0, 1},
};

CPU_INLINE void evaluate_filters(Vector *to, int64_t stride, const Vector g[3])
{
    to[0] = filter_factors[0][0] * g[0];
    UNROLLED
    for (int point = 1; point < POINTS - 1; point += 2) {
        const float *factors = filter_factors[point];
        const Vector even = factors[0] * g[0] + factors[2] * g[2];

        to[point * stride] = even + factors[1] * g[1];
        to[(point + 1) * stride] = even - factors[1] * g[1];
    }
    to[5 * stride] = g[2];
}

CPU_INLINE void interpolate(Vector *to, int64_t to_stride, const Vector *m, int64_t stride)
{
    const Vector near_sum = m[stride] + m[2 * stride];
    const Vector near_difference = m[stride] - m[2 * stride];
    const Vector far_sum = m[3 * stride] + m[4 * stride];
    const Vector far_difference = m[3 * stride] - m[4 * stride];

    to[0] = m[0] + near_sum + far_sum;
    to[to_stride] = NEAR * near_difference + FAR * far_difference;
    to[2 * to_stride] = NEAR2 * near_sum + FAR2 * far_sum;
    to[3 * to_stride] =
        m[5 * stride] + NEAR2 * NEAR * near_difference + FAR2 * FAR * far_difference;
}

CPU_INLINE void winograd_input(const Winograd *w, const char *input, Corner c, float *to,
                               int64_t stride, Format format)
{
    const int64_t pixel_bytes = w->channels * format_bits(format) / 8;
    const int64_t step = stride / VECTOR_FLOATS;
    const char *pixels[POINTS][POINTS];

    for (int i = 0; i < POINTS; i++) {
        for (int j = 0; j < POINTS; j++) {
            const int64_t y = c.y + i - w->top;
            const int64_t x = c.x + j - w->left;
            const bool inside = y >= 0 && y < w->height && x >= 0 && x < w->width;

            pixels[i][j] = inside ? input + ((c.image * w->height + y) * w->width + x) * pixel_bytes
                                  : w->zeros;
        }
    }
    for (int64_t v = 0; v < w->channels / VECTOR_FLOATS; v++) {
        ALIGNED Vector half_done[POINTS][POINTS];

        for (int i = 0; i < POINTS; i++) {
            Vector row[POINTS];

            UNROLLED
            for (int j = 0; j < POINTS; j++)
                row[j] = load_vector(pixels[i][j], v, format);
            evaluate_inputs(&half_done[0][0] + i, POINTS, row);
        }
        for (int j = 0; j < POINTS; j++)
            evaluate_inputs((Vector *)to + j * step + v, POINTS * step, half_done[j]);
    }
}

CPU_INLINE void winograd_filters(const Winograd *w, const char *filters, int row, int64_t count,
                                 Vector *to, Format format)
{
    const int64_t tap = w->channels * PANEL_VECTORS;
    const float factors[3] = {filter_factors[row][0], filter_factors[row][1],
                              filter_factors[row][2]};

    for (int64_t v = 0; v < count * PANEL_VECTORS; v++) {
        Vector g[3];

        UNROLLED
        for (int j = 0; j < 3; j++)
            g[j] = factors[0] * load_vector(filters, j * tap + v, format) +
                   factors[1] * load_vector(filters, (3 + j) * tap + v, format) +
                   factors[2] * load_vector(filters, (6 + j) * tap + v, format);
        evaluate_filters(to + v, count * PANEL_VECTORS + PLANE_GAP / VECTOR_FLOATS, g);
    }
}

#define DEFINE_TRANSFORMS(name, input_format, filter_format)                                       \
    static void name##_input(const Winograd *w, const char *input, Corner c, float *to,            \
                             int64_t stride)                                                       \
    {                                                                                              \
        winograd_input(w, input, c, to, stride, input_format);                                     \
    }                                                                                              \
                                                                                                   \
    static void name##_filters(const Winograd *w, const char *filters, int row, int64_t count,     \
                               Vector *to)                                                         \
    {                                                                                              \
        winograd_filters(w, filters, row, count, to, filter_format);                               \
    }

CPU_INLINE Corner winograd_corner(const Winograd *w, int64_t square)
{
    const int64_t across = parts(w->out_width, SQUARE);
    const int64_t down = parts(w->out_height, SQUARE);

    return (Corner){square / across / down, square / across % down * SQUARE,
                    square % across * SQUARE};
}

/* One point's product over a slice, for `count` squares. `rows` is the tile's table. */
CPU_INLINE void winograd_multiply(const Winograd *w, Tile *t, const void **rows,
                                  const float *inputs, int64_t count)
{
    for (int64_t first = 0; first < count; first += TILE_ROWS) {
        for (int r = 0; r < TILE_ROWS; r++)
            rows[r] = inputs + lesser(first + r, count - 1) * w->channels;
        (count - first >= TILE_ROWS ? w->multiply : w->multiply_last)(t);
        tile_advance(t);
    }
}

CPU_INLINE void winograd_output(const Winograd *w, const Call *call, const WinogradSpace *s,
                                const float *sums, Corner c, int64_t panel)
{
    const int64_t step = s->sum_stride / VECTOR_FLOATS;
    ALIGNED Vector outputs[SQUARE][SQUARE * PANEL_VECTORS];

    for (int v = 0; v < PANEL_VECTORS; v++) {
        ALIGNED Vector half_done[SQUARE * POINTS];

        for (int j = 0; j < POINTS; j++)
            interpolate(half_done + j, POINTS, (const Vector *)sums + j * step + v, POINTS * step);
        for (int i = 0; i < SQUARE; i++)
            interpolate(outputs[i] + v, PANEL_VECTORS, half_done + i * POINTS, 1);
    }
    for (int64_t i = 0; i < lesser(SQUARE, w->out_height - c.y); i++) {
        const int64_t row = (c.image * w->out_height + c.y + i) * w->out_width + c.x;

        w->finish(call, (Rows){0, 0, row, lesser(SQUARE, w->out_width - c.x)}, panel * PANEL,
                  outputs[i]);
    }
}

/* `inputs` are those of the first of the squares. */
CPU_INLINE void winograd_panel(const Winograd *w, const Call *call, const WinogradSpace *s,
                               Rows squares, const float *inputs, int64_t panel)
{
    const int64_t step = format_step(w->weights.format);
    const char *filters = weights_panel(&w->weights, call, 0, panel).codes;
    const void *rows[TILE_ROWS];
    Tile t = {.a = rows, .runs = 1, .run = w->channels};

    /* The next slice's 9 taps arrive during this one's 36 points. */
    tile_pace(&t, parts(step, 4), parts(squares.count, TILE_ROWS));
    for (t.skip = 0; t.skip < w->channels; t.skip += w->slice) {
        const int64_t next = t.skip + w->slice < w->channels ? t.skip + w->slice : w->weights.depth;

        t.depth = lesser(w->slice, w->channels - t.skip);
        t.resumes = t.skip > 0;
        for (int point = 0; point < POINTS * POINTS; point++) {
            if (point % POINTS == 0)
                w->transform_filters(w, filters + t.skip * step, point / POINTS, t.depth,
                                     (Vector *)s->filters);
            t.b = s->filters + point % POINTS * (t.depth * PANEL + PLANE_GAP);
            t.ahead =
                beyond(filters, (next + point / 4 * w->channels + point % 4 * t.depth / 4) * step);
            t.sums = s->sums + point * s->sum_stride;
            winograd_multiply(w, &t, rows, inputs + point * s->input_stride, squares.count);
        }
    }
    for (int64_t i = 0; i < squares.count; i++)
        winograd_output(w, call, s, s->sums + i * PANEL, winograd_corner(w, squares.first + i),
                        panel);
}

CPU_FUNCTION void cpu_winograd(const Winograd *w, const Call *call)
{
    const int64_t squares = w->images * parts(w->out_height, SQUARE) * parts(w->out_width, SQUARE);
    Sweep sweep = {squares, w->block_rows, w->weights.panels, .unit = call->first,
                   .end = call->end};
    Scratch scratch = call->scratch;
    WinogradSpace s = {.input_stride = w->block_rows * w->channels + PLANE_GAP,
                       .sum_stride = w->block_rows * PANEL + PLANE_GAP};

    s.inputs = take(&scratch, POINTS * POINTS * s.input_stride, sizeof(float));
    s.filters = take(&scratch, POINTS * (w->slice * PANEL + PLANE_GAP), sizeof(float));
    s.sums = take(&scratch, POINTS * POINTS * s.sum_stride, sizeof(float));
    while (sweep_next(&sweep)) {
        for (int64_t i = 0; sweep.fresh && i < sweep.block.count; i++)
            w->transform_input(w, call->args[w->input], winograd_corner(w, sweep.block.first + i),
                               s.inputs + i * w->channels, s.input_stride);
        winograd_panel(w, call, &s, sweep.rows,
                       s.inputs + (sweep.rows.first - sweep.block.first) * w->channels,
                       sweep.panel);
    }
}

#endif
