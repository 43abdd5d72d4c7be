/* Vectors for the compiler's own inner loops. Their width is fixed, and no operation is contracted
 * or reordered, so results are the same on every machine. */
#ifndef INGOT_BASE_VECTOR_H
#define INGOT_BASE_VECTOR_H

#include <stdint.h>

enum { LANES = 8, DOUBLE_LANES = 4 };

/* These may lie at any address, over data of any type. */
#define VECTOR_OF(Type, lanes)                                                                     \
    Type __attribute__((vector_size((lanes) * sizeof(Type)), aligned(1), may_alias))

typedef VECTOR_OF(float, LANES) Floats;
typedef VECTOR_OF(uint32_t, LANES) Words;
typedef VECTOR_OF(int32_t, LANES) Masks; /* what a comparison gives */
typedef VECTOR_OF(uint16_t, LANES) Halves;
typedef VECTOR_OF(double, LANES) WideFloats;
typedef VECTOR_OF(double, DOUBLE_LANES) Doubles;

/* `mask ? a : b` in each lane, as a `Type` of 32-bit lanes. */
#define BLEND(Type, mask, a, b) ((Type)(((mask) & (Masks)(a)) | (~(mask) & (Masks)(b))))

/* Marks a static function to be compiled for wider registers as well. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

#endif
