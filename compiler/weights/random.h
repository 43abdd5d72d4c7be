/* Seeded random numbers that can be drawn in any order. */
#ifndef INGOT_WEIGHTS_RANDOM_H
#define INGOT_WEIGHTS_RANDOM_H

#include "graph/graph.h"

/* Names one endless sequence. */
uint64_t random_stream(uint64_t seed, const char *name);

/* Numbers [first, first + count) of a sequence, uniform in [least, most). */
void random_uniform(uint64_t stream, int64_t first, int64_t count, float least, float most,
                    float *numbers);

/* A range of a weight's elements, as `w->dtype`. They depend only on the seed and on `w`. */
void random_weight(uint64_t seed, const Weight *w, int64_t first, int64_t count, void *elements);

#endif
