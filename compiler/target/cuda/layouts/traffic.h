/* What a body costs by the way its threads meet memory: a strided access takes a line of the cache
 * for each thread and a sector for each element, where a contiguous one shares them. */
#ifndef INGOT_TARGET_CUDA_LAYOUTS_TRAFFIC_H
#define INGOT_TARGET_CUDA_LAYOUTS_TRAFFIC_H

#include "target/cuda/layouts/tiling.h"

enum { RESIDENT_THREADS = 1024, MANY_TURNED_ROWS = 32 };

/* How far an index moves, in elements, from where every variable is 0 to where they are `to`. Of
 * the coordinates that come from memory, the last that moves at all is taken to move by `steps`. */
int64_t index_travel(Arena *a, const Expr *index, const int64_t to[VAR_COUNT], int64_t steps);

/* The loads and stores of a body, and its arithmetic. */
typedef struct Traffic Traffic;

Traffic *body_traffic(Arena *a, const Kernel *k, const Tiling *t);

/* The instructions that a thread runs for a chunk. */
double traffic_instructions(const Traffic *t);

/* If some load would have neighbouring threads take neighbouring rows: how many of those lie side
 * by side in its operand, up to MANY_TURNED_ROWS. Else 0. */
int traffic_turned_rows(const Traffic *t);

/* The chunks and rows that the threads of a warp and of a block work on at one time. */
typedef struct {
    double warp_chunks, warp_rows, block_chunks, block_rows;
    bool turned; /* for its loads, a warp lies down the block's rows instead */
} Arrangement;

/* Threads in the order of the chunks, with `across` of them in a row. */
Arrangement arrange_along_rows(int64_t across, int threads);

/* The time that instructions and caches add to that of moving `bytes` through memory. `work` is the
 * instructions run for each one that the body needs, with those of threads that idle. */
double traffic_excess_us(const Machine *m, const Traffic *t, Arrangement threads, double bytes,
                         double work);

/* The time for a solution whose threads each handle `rounds` chunks in turn, without that excess.
 */
double body_cost(const Machine *m, double bytes, const Solution *s, double rounds);

#endif
