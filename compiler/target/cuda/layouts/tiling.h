/* A row kernel's body with its elements dealt to threads in another way. The kernel stays what it
 * is, so each tiling is one more solution for the planner or the tuner to choose. */
#ifndef INGOT_TARGET_CUDA_LAYOUTS_TILING_H
#define INGOT_TARGET_CUDA_LAYOUTS_TILING_H

#include "target/target.h"

/* A load whose lanes lie at fixed distances from a place that is aligned to `width` elements, so
 * that `words` loads of that width bring them all. Lanes may differ in that place too, and then
 * each of the places takes so many. */
typedef struct {
    const Expr *load, *base, *offset;
    int width, words;
} Spread;

typedef struct {
    Body body;
    int run; /* lanes come in runs of so many neighbours */
    List(Spread) spreads;
} Tiling;

/* For a body without stages. A chunk is `runs` runs of `run` elements, each `stride` elements after
 * the one before; the chunks of a row fill that stride. */
Tiling tile_elements(Arena *a, const Kernel *k, int64_t stride, int run, int runs);

/* For a body with stages. A chunk is one element of each of `run` neighbouring rows, so that stages
 * and the stores made once a row depend on the lane. */
Tiling tile_rows(Arena *a, const Kernel *k, int run);

/* That of a solution of the `tiles` or the `columns` family. */
Tiling solution_tiling(Arena *a, const Kernel *k, const Solution *s);

/* Every expression in the body, operands first. */
ExprList body_expressions(Arena *a, const Body *b);

/* The bytes of registers in which a thread holds what it loads for one chunk. */
int64_t body_chunk_bytes(Arena *a, const Body *b);

#endif
