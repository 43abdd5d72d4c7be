/* 3x3 and 2x2 convolutions of stride 1 by Winograd's F(4x4, 3x3) and F(5x5, 2x2), with 25% and 36%
 * of the multiplications. The second is what a transposed 4x4 convolution of stride 2 becomes.
 *
 * A *square* of outputs comes from 6x6 inputs. Inputs and filters are each evaluated at 6x6
 * points; at each point a plain product sums over the channels; and the 36 sums are interpolated.
 * Filters are transformed as they are used, so they keep their size and the layout that cpu_gemm
 * reads. The grid's rows are squares, which a thread takes in cpu_gemm's order. */
#ifndef INGOT_KERNELS_CPU_WINOGRAD_H
#define INGOT_KERNELS_CPU_WINOGRAD_H

#include "share.h"
#include "weights.h"

enum {
    MOST_TAPS = 3, /* along one axis */
    WIDEST_SQUARE = 5,
    POINTS = 6,     /* along one axis: 0, NEAR and FAR with both signs, and infinity */
    PLANE_GAP = 16, /* floats after each plane, so that planes fall in different cache sets */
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

/* Writes one row of points, `stride` floats apart: [count][PANEL] for the channels from `filters`.
 */
typedef void TransformFilters(const Winograd *w, const char *filters, int row, int64_t count,
                              float *to, int64_t stride);

/* Finishes a square's outputs in a panel, from the sums of its points, `stride` floats apart. */
typedef void TransformOutput(const Winograd *w, const Call *call, const float *sums, int64_t stride,
                             Corner c, int64_t panel);

struct Winograd {
    Grid grid;
    int taps;                      /* along each axis */
    int64_t channels;              /* whole vectors */
    int64_t height, width;         /* of the input */
    int64_t top, left;             /* its padding */
    int64_t out_height, out_width; /* of the output */
    int64_t slice;                 /* of the channels */
    int input;                     /* the argument */
    Format input_format;
    const void *zeros; /* one pixel of them */
    Weights weights;
    TransformInput *transform_input;
    TransformFilters *transform_filters;
    TransformOutput *transform_output;
    Finish *finish;
};

typedef struct {
    float *inputs;                                   /* [points][block_rows][channels] */
    float *filters;                                  /* [TILE_PANELS][POINTS][slice][PANEL] */
    float *sums;                                     /* [TILE_PANELS][points][block_rows][PANEL] */
    int64_t input_stride, filter_stride, sum_stride; /* between points */
} WinogradSpace;

CPU_INLINE int square_side(int taps)
{
    return POINTS + 1 - taps;
}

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

/* A filter's taps count as a polynomial. */
CPU_INLINE void evaluate_filters(Vector *to, int64_t stride, const Vector g[MOST_TAPS], int taps)
{
    Vector near_even = g[0], far_even = g[0];

    if (taps == 3) {
        near_even += NEAR2 * g[2];
        far_even += FAR2 * g[2];
    }
    to[0] = g[0];
    to[stride] = near_even + NEAR * g[1];
    to[2 * stride] = near_even - NEAR * g[1];
    to[3 * stride] = far_even + FAR * g[1];
    to[4 * stride] = far_even - FAR * g[1];
    to[5 * stride] = g[taps - 1];
}

/* The same at one point, that of `row`, for the taps from vector `i`, `stride` vectors apart. */
CPU_INLINE Vector evaluate_taps(const char *filters, int64_t i, int64_t stride, int row, int taps,
                                Format format)
{
    const float point = (row <= 2 ? NEAR : FAR) * (row % 2 ? 1.0F : -1.0F);

    if (row == 0)
        return load_vector(filters, i, format);

    Vector value = load_vector(filters, i + (taps - 1) * stride, format);

    if (row == POINTS - 1)
        return value;
    UNROLLED
    for (int tap = taps - 2; tap >= 0; tap--)
        value = value * point + load_vector(filters, i + tap * stride, format);
    return value;
}

/* Each point's sum is divided by the product of its distances from the other finite points. */
CPU_INLINE void interpolate(Vector *to, int64_t to_stride, const Vector *m, int64_t stride,
                            int side)
{
    const float zero = 1 / (NEAR2 * FAR2);
    const float near = 1 / (2 * NEAR2 * (NEAR2 - FAR2));
    const float far = 1 / (2 * FAR2 * (FAR2 - NEAR2));
    const Vector near_sum = m[stride] + m[2 * stride];
    const Vector near_difference = m[stride] - m[2 * stride];
    const Vector far_sum = m[3 * stride] + m[4 * stride];
    const Vector far_difference = m[3 * stride] - m[4 * stride];

    to[0] = zero * m[0] + near * near_sum + far * far_sum;
    to[to_stride] = near * NEAR * near_difference + far * FAR * far_difference;
    to[2 * to_stride] = near * NEAR2 * near_sum + far * FAR2 * far_sum;
    if (side == 4) {
        to[3 * to_stride] = m[5 * stride] + near * NEAR2 * NEAR * near_difference +
                            far * FAR2 * FAR * far_difference;
    } else {
        to[3 * to_stride] =
            near * NEAR2 * NEAR * near_difference + far * FAR2 * FAR * far_difference;
        to[4 * to_stride] =
            m[5 * stride] + near * NEAR2 * NEAR2 * near_sum + far * FAR2 * FAR2 * far_sum;
    }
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
                                 float *to, int64_t stride, int taps, Format format)
{
    const int64_t tap = w->channels * PANEL_VECTORS;

    for (int64_t v = 0; v < count * PANEL_VECTORS; v++) {
        Vector g[MOST_TAPS];

        UNROLLED
        for (int j = 0; j < taps; j++)
            g[j] = evaluate_taps(filters, j * tap + v, taps * tap, row, taps, format);
        evaluate_filters((Vector *)to + v, stride / VECTOR_FLOATS, g, taps);
    }
}

CPU_INLINE Corner winograd_corner(const Winograd *w, int64_t square)
{
    const int side = square_side(w->taps);
    const int64_t across = parts(w->out_width, side);
    const int64_t down = parts(w->out_height, side);

    return (Corner){square / across / down, square / across % down * side, square % across * side};
}

/* One point's product over a slice, for `count` squares. `rows` is the tile's table. */
CPU_INLINE void winograd_multiply(const Winograd *w, Tile *t, const void **rows,
                                  const float *inputs, int64_t count)
{
    for (int64_t first = 0; first < count; first += t->rows) {
        t->rows = tile_height(count - first);
        for (int r = 0; r < t->rows; r++)
            rows[r] = inputs + (first + r) * w->channels;
        tile_multiply(t);
        tile_advance(t);
    }
}

/* One pixel's outputs in a panel, as the plain sum that they stand for. */
CPU_FUNCTION void winograd_directly(const Winograd *w, const Call *call, Corner c, int64_t panel,
                                    Vector *sums)
{
    const char *filters = weights_panel(&w->weights, call, 0, panel).codes;
    const int64_t vectors = w->channels / VECTOR_FLOATS;

    memset(sums, 0, PANEL * sizeof(float));
    for (int tap = 0; tap < w->taps * w->taps; tap++) {
        const int64_t y = c.y + tap / w->taps - w->top, x = c.x + tap % w->taps - w->left;
        const int64_t pixel = (c.image * w->height + y) * w->width + x;

        if (y < 0 || y >= w->height || x < 0 || x >= w->width)
            continue;
        for (int64_t k = 0; k < w->channels; k++) {
            const Vector inputs = load_vector(call->args[w->input],
                                              pixel * vectors + k / VECTOR_FLOATS, w->input_format);

            for (int v = 0; v < PANEL_VECTORS; v++)
                sums[v] += inputs[k % VECTOR_FLOATS] *
                           load_vector(filters, (tap * w->channels + k) * PANEL_VECTORS + v,
                                       w->weights.format);
        }
    }
}

/* The transforms spread an infinity or a NaN over the whole square, in every channel. */
CPU_INLINE bool is_spoilt(Vector outputs[][WIDEST_SQUARE * PANEL_VECTORS], int side)
{
    Vector total = {0};

    for (int i = 0; i < side; i++) {
        UNROLLED
        for (int j = 0; j < side; j++)
            total += outputs[i][j * PANEL_VECTORS];
    }
    return !(__builtin_fabsf(total[0]) < __builtin_inff());
}

CPU_INLINE void winograd_output(const Winograd *w, const Call *call, const float *sums,
                                int64_t stride, Corner c, int64_t panel, int side)
{
    const int64_t step = stride / VECTOR_FLOATS;
    ALIGNED Vector outputs[WIDEST_SQUARE][WIDEST_SQUARE * PANEL_VECTORS];

    for (int v = 0; v < PANEL_VECTORS; v++) {
        ALIGNED Vector half_done[WIDEST_SQUARE * POINTS];

        for (int j = 0; j < POINTS; j++)
            interpolate(half_done + j, POINTS, (const Vector *)sums + j * step + v, POINTS * step,
                        side);
        for (int i = 0; i < side; i++)
            interpolate(outputs[i] + v, PANEL_VECTORS, half_done + i * POINTS, 1, side);
    }

    const bool spoilt = is_spoilt(outputs, side);
    for (int64_t i = 0; i < lesser(side, w->out_height - c.y); i++) {
        const int64_t row = (c.image * w->out_height + c.y + i) * w->out_width + c.x;

        for (int j = 0; spoilt && j < side; j++)
            winograd_directly(w, call, (Corner){c.image, c.y + i, c.x + j}, panel,
                              outputs[i] + j * PANEL_VECTORS);
        w->finish(call, &(Rows){0, 0, row, lesser(side, w->out_width - c.x)}, panel * PANEL,
                  outputs[i]);
    }
}

#define DEFINE_TRANSFORMS(name, taps, input_format, filter_format)                                 \
    static void name##_input(const Winograd *w, const char *input, Corner c, float *to,            \
                             int64_t stride)                                                       \
    {                                                                                              \
        winograd_input(w, input, c, to, stride, input_format);                                     \
    }                                                                                              \
                                                                                                   \
    static void name##_filters(const Winograd *w, const char *filters, int row, int64_t count,     \
                               float *to, int64_t stride)                                          \
    {                                                                                              \
        winograd_filters(w, filters, row, count, to, stride, taps, filter_format);                 \
    }                                                                                              \
                                                                                                   \
    static void name##_output(const Winograd *w, const Call *call, const float *sums,              \
                              int64_t stride, Corner c, int64_t panel)                             \
    {                                                                                              \
        winograd_output(w, call, sums, stride, c, panel, square_side(taps));                       \
    }

/* Sums `count` squares at every point, in `width` panels from that of `filters`. */
CPU_INLINE void winograd_strip(const Winograd *w, const WinogradSpace *s, int64_t count,
                               const char *filters, int width)
{
    const int64_t step = format_step(w->weights.format);
    const int tap_points = POINTS * POINTS / (w->taps * w->taps);
    const void *rows[TILE_ROWS];
    Tile t = {.panels = width,
              .a = rows,
              .runs = 1,
              .run = w->channels,
              .b_stride = POINTS * s->filter_stride,
              .sum_stride = POINTS * POINTS * s->sum_stride,
              .ahead_stride = w->weights.depth * step};

    /* The next slice's taps arrive during this one's 36 points. */
    tile_pace(&t, parts(step, tap_points), count);
    for (t.skip = 0; t.skip < w->channels; t.skip += w->slice) {
        const int64_t next =
            t.skip + w->slice < w->channels ? t.skip + w->slice : width * w->weights.depth;

        t.depth = lesser(w->slice, w->channels - t.skip);
        t.resumes = t.skip > 0;
        for (int point = 0, tap = 0, part = 0; point < POINTS * POINTS; point++) {
            for (int p = 0; p < width && point % POINTS == 0; p++)
                w->transform_filters(w, filters + p * t.ahead_stride + t.skip * step,
                                     point / POINTS, t.depth, s->filters + p * t.b_stride,
                                     s->filter_stride);
            t.b = s->filters + point % POINTS * s->filter_stride;
            t.ahead =
                beyond(filters, (next + tap * w->channels + part * (t.depth / tap_points)) * step);
            t.sums = s->sums + point * s->sum_stride;
            winograd_multiply(w, &t, rows, s->inputs + point * s->input_stride, count);
            if (++part == tap_points) {
                part = 0;
                tap++;
            }
        }
    }
}

/* An odd number of rows parts the planes of sums as the gap does the others. */
CPU_INLINE WinogradSpace winograd_space(const Winograd *w, Scratch scratch)
{
    WinogradSpace s = {.input_stride = w->grid.block_rows * w->channels + PLANE_GAP,
                       .filter_stride = w->slice * PANEL + PLANE_GAP,
                       .sum_stride = ((w->grid.block_rows + TILE_LEAST_ROWS) | 1) * PANEL};

    s.inputs = take(&scratch, POINTS * POINTS * s.input_stride, sizeof(float));
    s.filters = take(&scratch, TILE_PANELS * POINTS * s.filter_stride, sizeof(float));
    s.sums = take(&scratch, TILE_PANELS * POINTS * POINTS * s.sum_stride, sizeof(float));
    return s;
}

/* The squares that cover the first `pixels` of the output. */
CPU_INLINE int64_t winograd_squares(const Winograd *w, int64_t pixels)
{
    const int side = square_side(w->taps);
    const int64_t lines = parts(lesser(pixels, INT32_MAX), w->out_width);
    const int64_t down =
        lines / w->out_height * parts(w->out_height, side) + parts(lines % w->out_height, side);

    return pixels == INT64_MAX ? pixels : down * parts(w->out_width, side);
}

CPU_FUNCTION void cpu_winograd(const Winograd *w, const Call *call)
{
    const WinogradSpace s = winograd_space(w, call->scratch);
    const Grid grid = grid_needed(w->grid, 1, winograd_squares(w, call->live_rows));
    Share share = grid_share(&grid, call->share, call->shares);

    for (Rows block; share_take(&share, &grid, &block);) {
        for (int64_t i = 0; i < block.count; i++)
            w->transform_input(w, call->args[w->input], winograd_corner(w, block.first + i),
                               s.inputs + i * w->channels, s.input_stride);
        for (int64_t panel = share.first_panel; panel < share.end_panel;) {
            const int width = share_width(&share, panel);

            winograd_strip(w, &s, block.count, weights_panel(&w->weights, call, 0, panel).codes,
                           width);
            for (int64_t i = 0; i < block.count; i++)
                for (int p = 0; p < width; p++)
                    w->transform_output(
                        w, call, s.sums + p * POINTS * POINTS * s.sum_stride + i * PANEL,
                        s.sum_stride, winograd_corner(w, block.first + i), panel + p);
            panel += width;
        }
    }
}

#endif
