/* What the families of loops, their emitters and the choice to unroll share. */
#ifndef INGOT_TARGET_RECURRENCE_H
#define INGOT_TARGET_RECURRENCE_H

#include "target/target.h"

/* Where a local lies in the memory of a team of slices. */
typedef struct {
    int64_t offset_bytes;
    int64_t twin_bytes; /* to its second copy; 0 if it has only one */
} LocalPlace;

typedef struct {
    LocalPlace *places; /* one for each local */
    int64_t bytes;
} LocalLayout;

/* Of a block that has one of `parts` equal shares of every local but the factors. */
LocalLayout recurrence_layout(Arena *a, const Recurrence *r, int64_t slices, int64_t parts);

/* Whether local `i` holds some product's `a`. */
bool recurrence_is_factor(const Recurrence *r, int i);

/* The greatest p such that element i of a phase meets only the elements i + j * p of locals. Only
 * products then mix the others. */
int64_t recurrence_period(Arena *a, const Recurrence *r);

/* Every expression of a phase, operands first. */
ExprList phase_expressions(Arena *a, const LoopPhase *phase);

bool expr_reads_locals(Arena *a, const Expr *x);

/* The instructions that one element of a phase takes, with all steps of its folds. */
double phase_instructions(Arena *a, const LoopPhase *phase);

static inline bool phase_multiplies(const LoopPhase *phase)
{
    return phase->product.n > 0;
}

/* Of one slice. */
static inline int64_t phase_elements(const LoopPhase *phase)
{
    return phase->body.chunks * phase->body.lanes;
}

static inline double phase_terms(const LoopPhase *phase)
{
    const TripProduct *p = &phase->product;

    return (double)(p->matrices * p->m) * (double)p->n * (double)p->k;
}

/* Whether the target should run this kernel, rather than its trips one by one. */
bool target_keeps_loop(Arena *a, const Target *t, const Kernel *k);

#endif
