/* How many blocks share a GPU's processor. */
#ifndef INGOT_TARGET_CUDA_RESIDENCY_H
#define INGOT_TARGET_CUDA_RESIDENCY_H

#include "base/checked.h"
#include "target/target.h"

/* The most shared memory with which `count` blocks fit. The driver takes 1 KiB for each. */
static inline int shared_budget(const Machine *m, int64_t count)
{
    return (int)min64((m->processor_shared_bytes + 1024) / count - 1024, m->shared_bytes);
}

/* Clusters of more than two blocks leave some processors over. */
static inline double usable_processors(const Machine *m, int cluster)
{
    return m->processors * (cluster > 2 ? 0.91 : 1);
}

/* Blocks that start while the previous kernel is ending crowd onto the processors that are free
 * first, and stay there. So a long kernel of few blocks asks for enough shared memory that no
 * processor can take more than its share. */
static inline void spread_blocks(const Machine *m, Solution *s)
{
    const int64_t share = ceil_div(s->grid[0], m->processors);
    const int64_t wanted = min64(shared_budget(m, share + 1) + 256, m->shared_bytes);

    if (s->cost_us > 6 && share <= 4 && s->cluster[0] <= 2)
        s->shared_bytes = (int)max64(s->shared_bytes, wanted);
}

#endif
