/* From the graph as it was written to kernels over buffers. */
#ifndef INGOT_PASSES_PASSES_H
#define INGOT_PASSES_PASSES_H

#include "graph/build/build.h"
#include "target/program.h"

typedef struct {
    Target target;
    DType storage;         /* --dtype: f32, f16 or bf16 */
    QuantFormat quantize;  /* --quantize; 0 bits for none */
    bool quantizes_inputs; /* of the products whose weights it quantizes */
    int ranks;             /* --tensor-parallel; 0 without it */
    bool unfused;          /* --no-fusion: a kernel for each operation */
    bool old_layout;       /* --old-layout */
    bool lax;              /* see PlanOptions.lax */

    /* If set, called with the text of the graph after each pass. */
    void (*dump)(void *context, int number, const char *pass, const char *text);
    void *dump_context;
} PassOptions;

/* Rewrites `g` in place, verifying it after each pass, and fuses the result. */
Program *passes_run(Graph *g, const PassOptions *options);

/* Some quantized checkpoints have products round their inputs, which the graph as written does not
 * show. For a reference, the second does that to `g`, as passes_run would, and as little else as it
 * can. */
bool passes_may_round_inputs(const Graph *g);
void passes_round_inputs(Graph *g, const PassOptions *options);

#endif
