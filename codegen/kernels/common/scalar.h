/* The scalar functions that fused expressions call, for C and for CUDA. Each is total, and means
 * what compiler/graph/fn.h says. Integers narrower than 32 bits use the 32-bit functions. */
#ifndef INGOT_KERNELS_SCALAR_H
#define INGOT_KERNELS_SCALAR_H

#if defined(__CUDACC__) || defined(__CUDA_ARCH__)
#include "functions.cuh"
#define SCALAR INGOT_DEVICE
#define EACH_LANE(lanes) _Pragma("unroll") for (int lane = 0; lane < (lanes); lane++)
#define SHORT_LOOP
#else
#include "functions.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#define SCALAR static inline __attribute__((always_inline, unused))
#define EACH_LANE(lanes) for (int lane = 0; lane < (lanes); lane++)
#define SHORT_LOOP _Pragma("GCC unroll 25")

/* For the lanes of a SHORT_LOOP. GCC guesses that its later copies are cold, and would leave them
 * scalar. Clang needs no such help, and warns where it cannot obey. */
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("omp simd")
#endif

#define EACH_LANE_OF(team, size)                                                                   \
    INDEPENDENT for (int lane = (team) * (size); lane < (team) * (size) + (size); lane++)

/* The first fault of a run is the one reported. */
SCALAR void raise_fault(uint32_t *fault, uint32_t code)
{
    uint32_t none = 0;

    __atomic_compare_exchange_n(fault, &none, code, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
#endif

/* clang-format off */
#define INTEGER_FUNCTIONS(name, T, Unsigned, bits, is_signed)                                      \
    SCALAR T add_##name(T a, T b) { return (T)((Unsigned)a + (Unsigned)b); }                       \
    SCALAR T sub_##name(T a, T b) { return (T)((Unsigned)a - (Unsigned)b); }                       \
    SCALAR T mul_##name(T a, T b) { return (T)((Unsigned)a * (Unsigned)b); }                       \
    SCALAR bool eq_##name(T a, T b) { return a == b; }                                             \
    SCALAR bool ne_##name(T a, T b) { return a != b; }                                             \
    SCALAR bool lt_##name(T a, T b) { return a < b; }                                              \
    SCALAR bool le_##name(T a, T b) { return a <= b; }                                             \
    SCALAR T max_##name(T a, T b) { return a > b ? a : b; }                                        \
    SCALAR T min_##name(T a, T b) { return a < b ? a : b; }                                        \
    SCALAR T clamp_##name(T x, T low, T high) { return min_##name(max_##name(x, low), high); }     \
    SCALAR T neg_##name(T a) { return sub_##name(0, a); }                                          \
    SCALAR T abs_##name(T a) { return lt_##name(a, 0) ? neg_##name(a) : a; }                       \
    SCALAR T div_##name(T a, T b)                                                                  \
    {                                                                                              \
        return b == 0 ? 0 : (is_signed) && b == (T)-1 ? neg_##name(a) : a / b;                     \
    }                                                                                              \
    SCALAR T rem_##name(T a, T b) { return b == 0 || ((is_signed) && b == (T)-1) ? 0 : a % b; }    \
    SCALAR T shl_##name(T a, T b) { return (Unsigned)b < (bits) ? (T)((Unsigned)a << b) : 0; }     \
    SCALAR T shr_##name(T a, T b) { return (Unsigned)b < (bits) ? a >> b : a >> ((bits) - 1) >> 1; } \
    SCALAR T pow_##name(T base, T exponent)                                                        \
    {                                                                                              \
        T power = 1;                                                                               \
        if (lt_##name(exponent, 0))                                                                \
            return abs_##name(base) != 1 ? 0 : exponent & 1 ? base : 1;                            \
        for (; exponent; exponent >>= 1, base = mul_##name(base, base))                            \
            power = exponent & 1 ? mul_##name(power, base) : power;                                \
        return power;                                                                              \
    }

INTEGER_FUNCTIONS(i32, int32_t, uint32_t, 32, true)
INTEGER_FUNCTIONS(i64, int64_t, uint64_t, 64, true)
INTEGER_FUNCTIONS(u32, uint32_t, uint32_t, 32, false)
INTEGER_FUNCTIONS(u64, uint64_t, uint64_t, 64, false)

/* Truncates and saturates; NaN gives 0. */
#define TO_INTEGER(from, F, to, T, low, high)                                                      \
    SCALAR T from##_to_##to(F x)                                                                   \
    {                                                                                              \
        return x >= (F)(high) ? (T)(high) : x <= (F)(low) ? (T)(low) : x == x ? (T)x : (T)0;       \
    }

#define FLOAT_FUNCTIONS(name, F, Bits, f)                                                          \
    SCALAR F neg_##name(F a) { return -a; }                                                        \
    SCALAR F abs_##name(F a) { return fabs##f(a); }                                                \
    SCALAR F floor_##name(F a) { return floor##f(a); }                                             \
    SCALAR F ceil_##name(F a) { return ceil##f(a); }                                               \
    SCALAR F round_##name(F a) { return rint##f(a); }                                              \
    SCALAR F sqrt_##name(F a) { return sqrt##f(a); }                                               \
    SCALAR F expm1_##name(F a) { return expm1##f(a); }                                             \
    SCALAR F log1p_##name(F a) { return log1p##f(a); }                                             \
    SCALAR F sin_##name(F a) { return sin##f(a); }                                                 \
    SCALAR F cos_##name(F a) { return cos##f(a); }                                                 \
    SCALAR F rem_##name(F a, F b) { return fmod##f(a, b); }                                        \
    SCALAR F pow_##name(F a, F b) { return pow##f(a, b); }                                         \
    SCALAR F atan2_##name(F a, F b) { return atan2##f(a, b); }                                     \
    SCALAR F max_##name(F a, F b) { return ((a > b) | (a != a)) ? a : b; }                         \
    SCALAR F min_##name(F a, F b) { return ((a < b) | (a != a)) ? a : b; }                         \
    SCALAR Bits bits_of_##name(F a) { Bits bits; memcpy(&bits, &a, sizeof a); return bits; }       \
    SCALAR F name##_of_bits(Bits bits) { F a; memcpy(&a, &bits, sizeof a); return a; }             \
    TO_INTEGER(name, F, i32, int32_t, -2147483647 - 1, 2147483647)                                 \
    TO_INTEGER(name, F, i64, int64_t, -9223372036854775807 - 1, 9223372036854775807)               \
    TO_INTEGER(name, F, u32, uint32_t, 0, 4294967295U)                                             \
    TO_INTEGER(name, F, u64, uint64_t, 0, 18446744073709551615U)

FLOAT_FUNCTIONS(f32, float, uint32_t, f)
FLOAT_FUNCTIONS(f64, double, uint64_t, )

/* In a reduction, either of two zeros will do. A GPU has one instruction for that. */
#if !defined(__CUDACC__) && !defined(__CUDA_ARCH__)
#define fold_max_f32 max_f32
#define fold_min_f32 min_f32
#endif

/* Floats of one sign have the order of their bits, and C compilers vectorise the least of two
 * integers better than that of two floats. `low` is negative, or -0. The result stays in 32 bits. */
#define TO_NARROW(to, T, low, high)                                                                \
    TO_INTEGER(f64, double, to, T, low, high)                                                      \
    SCALAR int32_t f32_to_##to(float x)                                                            \
    {                                                                                              \
        const int32_t number = (int32_t)bits_of_f32(x) & -(int32_t)(x == x);                       \
        const int32_t below = min_i32(number, (int32_t)bits_of_f32(high));                         \
        return (int32_t)f32_of_bits(min_u32((uint32_t)below, bits_of_f32(low)));                   \
    }

TO_NARROW(i8, int8_t, -128.0F, 127.0F)
TO_NARROW(i16, int16_t, -32768.0F, 32767.0F)
TO_NARROW(u8, uint8_t, -0.0F, 255.0F)
TO_NARROW(u16, uint16_t, -0.0F, 65535.0F)

SCALAR double div_by_scale_f64(double a, double b) { return a / b; }

/* The greatest power of two within an E4M3 number, or within the least normal one, is 8 steps. */
#define SNAP_FUNCTIONS(name, F)                                                                    \
    SCALAR F in_steps_##name(F a, F scale, F top)                                                   \
    {                                                                                              \
        return max_##name(min_##name(div_by_scale_##name(a, scale + (F)(scale == 0)), top), -top); \
    }                                                                                              \
    SCALAR F snap_i8_##name(F a, F b) { return round_##name(in_steps_##name(a, b, 127)) * b; }      \
    SCALAR F snap_e4m3_##name(F a, F b)                                                            \
    {                                                                                              \
        const F x = in_steps_##name(a, b, 448);                                                     \
        const uint32_t power = bits_of_f32((float)x) & 0x7f800000;                                 \
        const uint32_t step = max_u32(power, (127 - 6) << 23) - (3 << 23);                         \
        return round_##name(x * f32_of_bits((254 << 23) - step)) * f32_of_bits(step) * b;          \
    }

SNAP_FUNCTIONS(f32, float)
SNAP_FUNCTIONS(f64, double)

#if defined(__CUDACC__) || defined(__CUDA_ARCH__) /* only a GPU's products take such codes */
SCALAR int8_t encode_i8_f32(float a, float b) { return f32_to_i8(round_f32(in_steps_f32(a, b, 127))); }
SCALAR uint8_t encode_e4m3_f32(float a, float b) { return f32_to_e4m3(div_by_scale_f32(a, b + (float)(b == 0))); }
SCALAR float decode_i32(int32_t code) { return (float)code; }
#endif

/* An E4M3 code's fields, set into those of an f32, need only another bias, unless it is subnormal. */
SCALAR float decode_u32(uint32_t code)
{
    const uint32_t size = code & 0x7f, small = bits_of_f32((float)(int32_t)size * 0x1p-9F);
    const uint32_t finite = size < 8 ? small : (size << 20) + ((127 - 7) << 23);
    return f32_of_bits(finite | (size == 0x7f ? 0x7fc00000 : 0) | (code & 0x80) << 24);
}

/* Each target has its own f32 forms of these. */
SCALAR double div_f64(double a, double b) { return a / b; }
SCALAR double rsqrt_f64(double a) { return 1 / sqrt(a); }
SCALAR double exp_f64(double a) { return exp(a); }
SCALAR double log_f64(double a) { return log(a); }
SCALAR double tanh_f64(double a) { return tanh(a); }
SCALAR double erf_f64(double a) { return erf(a); }

SCALAR uint16_t bits_of_f16(float a) { return f32_to_f16(a).bits; }
SCALAR uint16_t bits_of_bf16(float a) { return f32_to_bf16(a).bits; }
SCALAR float f16_of_bits(uint16_t bits) { const f16 a = {bits}; return f16_to_f32(a); }
SCALAR float bf16_of_bits(uint16_t bits) { const bf16 a = {bits}; return bf16_to_f32(a); }
/* clang-format on */

/* An inexact result gets an odd last bit, so that rounding it to 16 bits is like rounding `a`. */
SCALAR float f64_to_odd_f32(double a)
{
    const float nearest = (float)a;

    if ((double)nearest == a)
        return nearest;
    return f32_of_bits((bits_of_f32(nearest) - (fabs((double)nearest) > fabs(a))) | 1);
}

SCALAR int64_t checked_index(int64_t index, int64_t high, uint32_t *fault, uint32_t code)
{
    if (index < 0 || index > high)
        raise_fault(fault, code);
    return clamp_i64(index, 0, high);
}

#include "watch.h"

#endif
