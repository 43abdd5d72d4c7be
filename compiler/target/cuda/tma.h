/* A product's operands as the copy engine (TMA) reads them, for
 * codegen/kernels/cuda/product/tma.cuh. A *slab* is 128 bytes of k for some rows, in the 128-byte
 * swizzle that wgmma reads. */
#ifndef INGOT_TARGET_CUDA_TMA_H
#define INGOT_TARGET_CUDA_TMA_H

#include "target/epilogue.h"
#include "target/target.h"

enum { TMA_ROW_BYTES = 128 };

int tma_element_bytes(const Product *p);

/* Whether `a`, or both operands, are codes, 16-bit or TF32, and strided or a convolution's windows.
 */
bool tma_takes_a(const Machine *m, const Kernel *k);
bool tma_takes(const Machine *m, const Kernel *k);

/* The slabs along k. Each tap of a convolution, or each row of joined taps, starts a new one. */
int64_t tma_slabs(const Product *p);

/* Whether it is a convolution that leaves part of its slabs empty, or of a tile 64 wide. */
bool tma_windows_are_narrow(const Product *p);

/* Adds `map_a`, and `map_b` unless it is quantized, for boxes of so many rows. */
void tma_add_maps(Arena *a, Solution *s, const Kernel *k, int a_rows, int b_rows);

/* Adds `map_b` for a quantized weight: [bytes of codes, rows, matrices]. */
void tma_add_codes_map(Arena *a, Solution *s, const Kernel *k, int rows);

/* A convolution's input as [channels, x, y, images], or with z after y, in boxes of a slab of
 * a patch. One spatial axis is an image of height 1. */
TensorMap tma_image_map(const Product *p, int width, int height);

/* Makes `map_b` a PermutedBox's, if it can be one. */
bool tma_permute_b(Solution *s);

/* Whether each segment has a plain store that the copy engine can make. */
bool tma_takes_stores(const Kernel *k);

/* Adds map_c0 and so on, one for each segment's plain store, in boxes of 16 rows of a strip. */
void tma_add_store_maps(Arena *a, Solution *s, const Kernel *k);

/* What all of a family's choices for one kernel have in common. */
typedef struct TmaProblem {
    const Machine *machine;
    const Kernel *kernel;
    const Product *product;
    double bytes;
    EpilogueNeeds epilogue;
    const struct TmaProblem *usual; /* NULL, or the live part of it in each of Extent.usual */
} TmaProblem;

TmaProblem tma_problem(Arena *a, const Machine *m, const Kernel *k);

/* Solution.usual_us, by a family's estimate for one of its choices. */
typedef double TmaCost(const TmaProblem *p, const void *choice);
double tma_usual_us(const TmaProblem *p, TmaCost *cost, const void *choice);

#endif
