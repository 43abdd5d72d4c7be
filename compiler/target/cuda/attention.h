/* What the CUDA attention families share. codegen/kernels/cuda/attention/attention.cuh explains
 * rows and slabs. */
#ifndef INGOT_TARGET_CUDA_ATTENTION_H
#define INGOT_TARGET_CUDA_ATTENTION_H

#include "target/target.h"

enum { ATTENTION_SLAB = 32, ATTENTION_WIDTH = 256 /* the most columns that a warp holds */ };

int64_t attention_rows(const Attention *at);  /* of one kv head */
int64_t attention_slabs(const Attention *at); /* of one query or key */

static inline int attention_element_bytes(const Attention *at, const Operand *x)
{
    return x->format.code ? 1 : dtype_bytes(at->dtype);
}

/* Of one key in memory, with so many columns of its value. */
int64_t attention_key_bytes(const Attention *at, int64_t columns);

/* The codes among those. */
int64_t attention_key_codes(const Attention *at, int64_t columns);

/* See codegen/kernels/cuda/tf32_fragment.cuh; 0 unless it is in f32. */
static inline int attention_passes(const Attention *at)
{
    return at->dtype != DT_F32 ? 0 : at->tf32 ? 1 : 3;
}

/* The tiles of this many rows in the whole problem. */
int64_t attention_tiles(const Attention *at, int tile_rows);

/* Columns in attention_panels.cuh: the blocks that share a row's values, and the columns of each.
 */
int64_t attention_parts(const Attention *at);
int64_t attention_width(const Attention *at);

/* How keys or values lie for the copy engine: in runs of `length` rows that are `stride` elements
 * apart, such as a sequence or a page, each starting at a multiple of `unit`. */
typedef struct {
    int64_t length, stride, unit; /* the length is 0 if they do not */
} KeyRuns;

KeyRuns attention_runs(const Attention *at, const Operand *x);

/* Whether keys or values lie in anything but one run. */
bool attention_is_paged(const Attention *at);

/* Whether they lie in runs, and each row is whole, aligned units of 16 bytes. */
bool attention_lies_in_units(const Attention *at, const Operand *x);

/* The keys that a row is expected to see, when only the device knows. */
double attention_seen_keys(const Attention *at);

/* The most that a tile is expected to see. */
double attention_most_keys(const Attention *at);

/* The time to read those keys and values once. */
double attention_reading_us(const Machine *m, const Attention *at);

/* The instructions that the mask, the bias and the score function spend on each score, and whether
 * they load anything. */
int attention_score_work(const Attention *at);
bool attention_score_loads(const Attention *at);

/* The registers that a thread needs for the mask and bias of 16 rows and this many keys. */
int attention_adjustment_registers(const Attention *at, int keys);

/* Adds a solution with the parameters that attention.cuh reads. */
Solution *attention_solution(Arena *a, SolutionList *list, const Family *family,
                             const Attention *at, int tile_rows, int warps);

#endif
