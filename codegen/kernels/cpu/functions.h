/* The 16-bit floats and the elementary functions of f32, for a CPU.
 *
 * Nothing here branches or calls, so a loop over these functions vectorises. Each is within two
 * units in the last place (erf within seven), and treats NaN, infinities and denormals as the C
 * library does. The polynomials are minimax fits over the ranges that stand beside them. */
#ifndef INGOT_KERNELS_CPU_MATH_H
#define INGOT_KERNELS_CPU_MATH_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) ||             \
    defined(__RECIPROCAL_MATH__)
#error "these kernels need IEEE arithmetic: compile them without -ffast-math and its parts"
#endif

#define CPU_INLINE static inline __attribute__((always_inline, unused))

typedef struct {
    uint16_t bits;
} f16;

typedef struct {
    uint16_t bits;
} bf16;

#define F32_SIGN UINT32_C(0x80000000)
#define F32_INFINITY UINT32_C(0x7f800000)
#define F32_LOG2_E 1.44269504F

/* Adding this rounds a small number to a whole one, and leaves it in the sum's low bits. */
#define F32_ROUNDER 0x1.8p23F

/* ln 2 in two parts; the first has few enough bits that its small multiples are exact. */
#define F32_LN2_HIGH 0.693359375F
#define F32_LN2_LOW (-2.12194440e-4F)

typedef union {
    float value;
    uint32_t bits;
} F32Bits;

CPU_INLINE uint32_t float_bits(float x)
{
    return (F32Bits){.value = x}.bits;
}

CPU_INLINE float bits_float(uint32_t bits)
{
    return (F32Bits){.bits = bits}.value;
}

/* Compilers turn `?:` into branches and copy code into them, which stops vectorisation. */
CPU_INLINE uint32_t pick_bits(bool condition, uint32_t a, uint32_t b)
{
    const uint32_t mask = -(uint32_t)condition;

    return (a & mask) | (b & ~mask);
}

CPU_INLINE float pick_f32(bool condition, float a, float b)
{
    return bits_float(pick_bits(condition, float_bits(a), float_bits(b)));
}

/* The maximum and the minimum with a bound that is no NaN. An `x` that is one stays. */
CPU_INLINE float at_least_f32(float x, float bound)
{
    return pick_f32(x <= bound, bound, x);
}

CPU_INLINE float at_most_f32(float x, float bound)
{
    return pick_f32(x >= bound, bound, x);
}

CPU_INLINE float bf16_to_f32(bf16 x)
{
    return bits_float((uint32_t)x.bits << 16);
}

CPU_INLINE bf16 f32_to_bf16(float x)
{
    const uint32_t bits = float_bits(x);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);

    return (bf16){(uint16_t)(pick_bits(__builtin_isnan(x), bits | 0x400000, rounded) >> 16)};
}

CPU_INLINE float f16_to_f32(f16 x)
{
    const int32_t magnitude = x.bits & 0x7fff;
    const uint32_t rebias = pick_bits(magnitude >= 0x7c00, 224 << 23, 112 << 23);
    const uint32_t normal = ((uint32_t)magnitude << 13) + rebias;
    const uint32_t denormal = float_bits((float)magnitude * 0x1p-24F);

    return bits_float(pick_bits(magnitude < 0x400, denormal, normal) |
                      ((uint32_t)x.bits << 16 & F32_SIGN));
}

CPU_INLINE f16 f32_to_f16(float x)
{
    const float magnitude = __builtin_fabsf(x);
    const uint32_t bits = float_bits(magnitude);
    const uint32_t normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Floats near a half are as far apart as denormal f16s, so the addition does the rounding. */
    const uint32_t denormal = float_bits(magnitude + 0.5F) - float_bits(0.5F);
    uint32_t result = pick_bits(magnitude < 0x1p-14F, denormal, normal);

    result = pick_bits(magnitude >= 0x1p16F, 0x7c00, result);
    result = pick_bits(__builtin_isnan(x), 0x7e00, result);
    return (f16){(uint16_t)(result | (float_bits(x) & F32_SIGN) >> 16)};
}

CPU_INLINE float div_f32(float a, float b)
{
    return a / b;
}

CPU_INLINE float div_by_scale_f32(float a, float b)
{
    return a / b;
}

CPU_INLINE float rsqrt_f32(float x)
{
    return 1.0F / __builtin_sqrtf(x);
}

/* 2^x for x in [-127, 127], where the least gives 0. */
CPU_INLINE float exp2_normal(float x)
{
    const float rounded = x + F32_ROUNDER;
    const float r = x - (rounded - F32_ROUNDER);
    float p = 0.000153533605F; /* |r| <= 1/2 */

    p = p * r + 0.0013398875F;
    p = p * r + 0.00961843692F;
    p = p * r + 0.0555033237F;
    p = p * r + 0.240226477F;
    p = p * r + 0.693147182F;
    return (p * r + 1.0F) * bits_float((float_bits(rounded) + 127) << 23);
}

CPU_INLINE float exp_f32(float x)
{
    /* Computing an underflow is slow on some processors, and masked scores are common. */
    const bool vanishes = x < -104.0F;
    const float bounded = pick_f32(vanishes, 0.0F, pick_f32(x > 89.0F, 89.0F, x));
    const float rounded = bounded * F32_LOG2_E + F32_ROUNDER;
    const float n = rounded - F32_ROUNDER;
    const float r = (bounded - n * F32_LN2_HIGH) - n * F32_LN2_LOW;
    /* 2^n comes in two factors, since it may not be a normal number itself. */
    const uint32_t exponents = float_bits(rounded) - float_bits(F32_ROUNDER) + 254;
    const uint32_t half = exponents >> 1;
    float p = 0.00138146F; /* |r| <= ln 2 / 2 */

    p = p * r + 0.00836871564F;
    p = p * r + 0.041668389F;
    p = p * r + 0.166665211F;
    p = p * r + 0.49999994F;
    p = (p * r + 1.0F) * r + 1.0F;
    return pick_f32(vanishes, 0.0F,
                    p * bits_float(half << 23) * bits_float((exponents - half) << 23));
}

CPU_INLINE float log_f32(float x)
{
    const uint32_t root_half = 0x3f3504f3;
    const bool denormal = x < 0x1p-126F;
    const uint32_t bits = float_bits(x * pick_f32(denormal, 0x1p24F, 1.0F)) - root_half;
    const float n = (float)((int32_t)bits >> 23) - pick_f32(denormal, 24.0F, 0.0F);
    const float r = bits_float((bits & 0x7fffff) + root_half) - 1.0F;
    float p = -0.0782112107F; /* 1 + r is between the roots of 1/2 and 2 */

    p = p * r + 0.130042225F;
    p = p * r - 0.132093444F;
    p = p * r + 0.141635835F;
    p = p * r - 0.166111037F;
    p = p * r + 0.200030088F;
    p = p * r - 0.250015229F;
    p = p * r + 0.333333075F;
    p = p * r - 0.499999881F;
    p = ((p * r * r + n * F32_LN2_LOW) + r) + n * F32_LN2_HIGH;
    p = pick_f32(x < __builtin_inff(), p, x);
    p = pick_f32(x == 0.0F, -__builtin_inff(), p);
    return pick_f32(x < 0.0F, __builtin_nanf(""), p);
}

CPU_INLINE float erf_f32(float x)
{
    const float s = x * x;
    float above = 2.05008928e-06F; /* their ratio is erf(x) / x until that rounds to 1 / |x| */
    float below = 3.80917627e-05F;

    above = above * s + 0.000284883194F;
    above = above * s + 0.00376562658F;
    above = above * s + 0.0527487546F;
    above = above * s + 0.19040665F;
    above = above * s + 1.12837911F;
    below = below * s + 0.0011625383F;
    below = below * s + 0.0149692362F;
    below = below * s + 0.114109196F;
    below = below * s + 0.502076268F;
    below = below * s + 1.0F;

    const float y = x * above / below;

    return pick_f32((s > 15.36F) | (__builtin_fabsf(y) > 1.0F), __builtin_copysignf(1.0F, x), y);
}

CPU_INLINE float tanh_f32(float x)
{
    const float magnitude = __builtin_fabsf(x);
    const float a = pick_f32(magnitude > 10.0F, 10.0F, magnitude);
    const float s = a * a;
    const float far = 1.0F - 2.0F / (exp2_normal(a * (2.0F * F32_LOG2_E)) + 1.0F);
    float near = -0.00571703678F; /* a <= 5/8 */

    near = near * s + 0.0206505787F;
    near = near * s - 0.0537434965F;
    near = near * s + 0.133314908F;
    near = near * s - 0.333332837F;
    return __builtin_copysignf(pick_f32(a < 0.625F, near * s * a + a, far), x);
}

#endif
