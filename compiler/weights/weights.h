/* Prepared weights: the plan's recipes, run over a checkpoint. */
#ifndef INGOT_WEIGHTS_WEIGHTS_H
#define INGOT_WEIGHTS_WEIGHTS_H

#include "formats/checkpoint.h"
#include "plan/plan.h"

typedef struct {
    const Checkpoint *checkpoint; /* NULL for random weights */
    uint64_t seed;                /* of random weights */
} WeightSource;

/* Writes the weights file that the plan's program loads, on every core and a block at a time.
 * It writes `path` directly, so the caller gives a temporary name and publishes it. */
void weights_write(const Plan *plan, const WeightSource *source, const char *path);

/* Elements [first, first + count) of a weight, as `w->dtype`. Safe on any thread. */
void weight_read(const WeightSource *source, const Weight *w, int64_t first, int64_t count,
                 void *elements);

#endif
