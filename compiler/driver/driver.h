/* The pipeline: from a source to a plan, and from a plan to a program. */
#ifndef INGOT_DRIVER_DRIVER_H
#define INGOT_DRIVER_DRIVER_H

#include "driver/options.h"
#include "formats/checkpoint.h"
#include "plan/plan.h"

typedef struct {
    Arena *arena;
    Options options;        /* with `storage` settled */
    Checkpoint *checkpoint; /* NULL without --weights */
    Graph *graph;
    Program *program;
    Plan *plan;
} Compilation;

/* Reads the checkpoint's index, the config and the source. `graph` is then the model as written. */
Compilation *driver_load(Arena *a, const Options *options);

/* Runs the passes, which rewrite `graph`, and the planner. Compiles nothing and reads no weight. */
void driver_plan(Compilation *c);

/* Prepares the weights that the plan asks for, into one file. */
void driver_write_weights(const Compilation *c, const char *path);

/* Writes the planned program into `folder`: its sources, weights, libraries and executable. Until
 * all of them are made, the folder keeps what it held. */
void driver_build(const Compilation *c, const char *folder);

/* Builds into a scratch folder of the cache, which is removed at exit, and returns the folder. */
const char *driver_build_scratch(const Compilation *c);

bool driver_has_gpu(void);

#endif
