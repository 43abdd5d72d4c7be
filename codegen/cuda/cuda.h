/* Prints a plan's kernels as CUDA. The text includes the files of codegen/kernels/ by their bare
 * names; docs/kernels.md describes it. */
#ifndef INGOT_CODEGEN_CUDA_CUDA_H
#define INGOT_CODEGEN_CUDA_CUDA_H

#include "plan/plan.h"

/* A translation unit that defines the one kernel, as `s` runs it, under `k->name`; or the code
 * that it shares, under its owner's. */
void cuda_emit_kernel(Writer *w, const Kernel *k, const Solution *s);

/* Gives the solutions of size classes' kernels their SharedCode, where they can have one. */
void cuda_share_code(Arena *a, const Plan *plan);

/* NAME.cu: every kernel. INGOT_MACHINE picks among the target's machines (the first by default);
 * INGOT_KERNEL, if defined, leaves only the kernel with that id. */
void cuda_emit(Writer *w, const Plan *plan);

#endif
