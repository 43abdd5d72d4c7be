/* Rows that repeat the elements of a shorter *line*, as when the last axis is enlarged.
 *
 * Every row takes the same places in its line, so a thread works those out once. Where the places
 * of each vector lie within a vector's length, it is then one load and one permutation, not a
 * gather. */
#ifndef INGOT_KERNELS_CPU_STRETCH_H
#define INGOT_KERNELS_CPU_STRETCH_H

#include "vector.h"

typedef struct {
    float *line;
    int32_t *places;    /* in the line, of each element of a row */
    int32_t *starts;    /* the least place of each vector */
    int64_t first, end; /* the part of the line that is used, and so may be read */
    bool near;          /* every vector's places are less than a vector's length from its start */
} Stretch;

/* `width` is whole vectors. A load from the line's last element needs room after it. */
CPU_INLINE Stretch stretch_space(Scratch *scratch, int64_t length, int64_t width)
{
    Stretch s = {0};

    s.line = take(scratch, length + VECTOR_FLOATS, sizeof(float));
    s.places = take(scratch, width, sizeof(int32_t));
    s.starts = take(scratch, width / VECTOR_FLOATS, sizeof(int32_t));
    return s;
}

/* Completes a stretch whose places have been set. */
CPU_FUNCTION Stretch stretch_surveyed(Stretch s, int64_t width)
{
    s.first = INT32_MAX;
    s.near = true;
    for (int64_t v = 0; v < width / VECTOR_FLOATS; v++) {
        int64_t least = INT32_MAX, most = 0;

        for (int i = 0; i < VECTOR_FLOATS; i++) {
            least = lesser(least, s.places[v * VECTOR_FLOATS + i]);
            most = greater(most, s.places[v * VECTOR_FLOATS + i]);
        }
        s.starts[v] = (int32_t)least;
        s.first = lesser(s.first, least);
        s.end = greater(s.end, most + 1);
        s.near &= most - least < VECTOR_FLOATS;
    }
    return s;
}

/* The row whose turn it is, if those of [...][channels][lines] are taken with the channels
 * innermost. */
CPU_INLINE int64_t stretch_row(int64_t turn, int64_t channels, int64_t lines)
{
    const int64_t image = turn / (channels * lines);

    return (image * channels + turn % channels) * lines + turn / channels % lines;
}

/* Writes one chunk of the row. */
CPU_INLINE void stretch_chunk(float *to, Stretch s, int64_t chunk, int lanes)
{
    const int32_t *places = s.places + chunk * lanes;

#ifdef AVX_VECTORS
    if (s.near) {
        UNROLLED
        for (int v = 0; v < lanes / VECTOR_FLOATS; v++) {
            const int32_t start = s.starts[chunk * (lanes / VECTOR_FLOATS) + v];

            __asm__("vpermps %2, %1, %0"
                    : "=v"(((Vector *)to)[v])
                    : "v"(((const Integers *)places)[v] - start),
                      "v"(*(const Vector *)(s.line + start)));
        }
        return;
    }
#endif
    for (int lane = 0; lane < lanes; lane++)
        to[lane] = s.line[places[lane]];
}

#endif
