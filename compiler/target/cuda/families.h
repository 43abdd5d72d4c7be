/* The kernel families for CUDA. Each is defined in the file of its name. */
#ifndef INGOT_TARGET_CUDA_FAMILIES_H
#define INGOT_TARGET_CUDA_FAMILIES_H

#include "target/target.h"

extern const Family map_family, rows_family, tiles_family, columns_family, gemm_wgmma_family;
extern const Family attention_split_family, attention_ring_family, attention_tiled_family,
    attention_tma_family, gemv_family, gemv_tiled_family;
extern const Family gemm_persistent_family, gemm_tf32_family, conv_narrow_family,
    conv_depthwise_family, conv_halo_family;
extern const Family gemm_mma_family, gemm_simt_family, scan_family, sort_family, radix_family,
    top_k_family, select_few_family;

extern const Family loop_family;

/* An estimate for a loop's trips as kernels of their own. */
double cuda_unrolled_us(Arena *a, const Machine *m, const Recurrence *r);

/* Whether tensor cores can run this product in 16 bits, or in TF32. It has no prologue then. */
bool gemm_mma_takes(const Kernel *k);
bool tf32_takes(const Kernel *k);

/* See codegen/kernels/cuda/tf32_fragment.cuh. */
static inline int tf32_passes(const Product *p)
{
    return p->tf32 ? 1 : 3;
}

/* Whether such a product's operand is copied 16 bytes at a time, which is the fast way. */
bool tf32_copies_whole(const Kernel *k, const Operand *x);

bool conv_depthwise_takes(const Kernel *k);

/* Whether its `b`, quantized or not, may be read before the previous kernel ends. */
bool product_weights_are_early(const Kernel *k);

/* For an array's initialiser. Among solutions of equal cost, the earlier family's wins. */
#define CUDA_FAMILIES                                                                              \
    &map_family, &rows_family, &tiles_family, &columns_family, &attention_split_family,            \
        &attention_tiled_family, &attention_tma_family, &attention_ring_family, &gemv_family,      \
        &gemv_tiled_family, &gemm_wgmma_family, &gemm_persistent_family, &conv_narrow_family,      \
        &conv_depthwise_family, &conv_halo_family, &gemm_mma_family, &gemm_simt_family,            \
        &gemm_tf32_family, &scan_family, &sort_family, &radix_family, &top_k_family,               \
        &select_few_family, &loop_family

#endif
