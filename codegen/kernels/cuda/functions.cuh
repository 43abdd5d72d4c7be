// What scalar.h needs from a GPU, and whole-chunk access to memory.
#pragma once

#include "ptx.cuh"

// NVRTC has no <math.h>, and most of its versions have no bit cast in constant expressions.
#ifndef INFINITY
#define INFINITY (1.0f / 0.0f)
#define NAN (-(0.0f / 0.0f)) // the quotient has its sign bit set
#endif

// The first fault of a run is the one reported. The word is in the host's memory.
INGOT_DEVICE void raise_fault(uint32_t *fault, uint32_t code)
{
    volatile uint32_t *word = fault;
    if (!*word)
        *word = code;
}

// clang-format off
INGOT_DEVICE float pick_f32(bool c, float a, float b) { return c ? a : b; }
INGOT_DEVICE float div_f32(float a, float b) { return a / b; }
INGOT_DEVICE float rsqrt_f32(float a) { return rsqrtf(a); }
INGOT_DEVICE float exp_f32(float a) { return expf(a); }
INGOT_DEVICE float log_f32(float a) { return logf(a); }
INGOT_DEVICE float tanh_f32(float a) { return tanhf(a); }
INGOT_DEVICE float erf_f32(float a) { return erff(a); }

// For results that are rounded to 16 bits: good to about 20.
INGOT_DEVICE float div_approximate(float a, float b) { return __fdividef(a, b); }
INGOT_DEVICE float exp_approximate(float a) { return approx_ex2(a * 1.44269504f); }
// clang-format on

// a / b where many share one b: the steps of the GPU's own division, of which all but five depend
// on b alone, and none branches. Only quotients below 2^-30 may be rounded differently.
INGOT_DEVICE float div_by_scale_f32(float a, float b)
{
    const float size = fabsf(b);
    const float shift = copysignf(size < 0x1p-64f ? 0x1p64f : size > 0x1p64f ? 0x1p-64f : 1, b);
    const float x = a * shift, y = b * shift, inverse = 1 / y;
    const float rough = x * inverse;

    // An infinity would make the correction NaN.
    return fabsf(rough) < INFINITY - size ? fmaf(-fmaf(rough, y, -x), inverse, rough) : rough;
}

// 1 - 2^p(|a|), with p fitted to log2(erfc). The absolute error is below 1e-6.
INGOT_DEVICE float erf_approximate(float a)
{
    const float x = fabsf(a);
    float p = -0.00294415777f;
    p = fmaf(p, x, 0.0295900422f);
    p = fmaf(p, x, -0.148665629f);
    p = fmaf(p, x, -0.918509365f);
    p = fmaf(p, x, -1.62788901f);
    return copysignf(1 - approx_ex2(p * x), a);
}

// The absolute error is below 4e-7.
INGOT_DEVICE float tanh_approximate(float a)
{
    return fmaf(approx_rcp(approx_ex2(a * 2.88539008f) + 1), -2, 1);
}

template <class T, int lanes>
using Lanes = T[lanes];

// The widest load or store that moves `bytes` aligned bytes.
// clang-format off
template <int bytes> struct Access { using Word = uint4; };
template <> struct Access<8> { using Word = uint2; };
template <> struct Access<4> { using Word = uint32_t; };
template <> struct Access<2> { using Word = uint16_t; };
template <> struct Access<1> { using Word = uint8_t; };
// clang-format on

// Adjacent elements as they were loaded. They stay packed until one is used, so that the load can
// be left in flight.
template <class T, int lanes>
struct Chunk {
    using Word = typename Access<lanes * sizeof(T)>::Word;
    static constexpr int count = lanes * sizeof(T) / sizeof(Word);

    Word words[count];

    INGOT_DEVICE T operator[](int lane) const
    {
        T elements[lanes];
        memcpy(elements, words, sizeof words);
        return elements[lane];
    }
};

template <int lanes, class T>
INGOT_DEVICE Chunk<T, lanes> load_chunk(const T *from)
{
    Chunk<T, lanes> chunk;
#pragma unroll
    for (int i = 0; i < chunk.count; i++)
        chunk.words[i] = reinterpret_cast<const typename Chunk<T, lanes>::Word *>(from)[i];
    return chunk;
}

// clang-format off
INGOT_DEVICE float as_float(float x) { return x; }
INGOT_DEVICE float as_float(f16 x) { return f16_to_f32(x); }
INGOT_DEVICE float as_float(bf16 x) { return bf16_to_f32(x); }
// clang-format on

template <class T, class Element>
INGOT_DEVICE T stored_as(Element x)
{
    if constexpr (is_same<T, f16>)
        return f32_to_f16(x);
    else if constexpr (is_same<T, bf16>)
        return f32_to_bf16(x);
    else
        return T(x);
}

// Converts the values to T.
template <class T, class Element, int lanes>
INGOT_DEVICE void store_chunk(T *to, const Element (&values)[lanes])
{
    Chunk<T, lanes> chunk;
    if constexpr (lanes > 1 && (is_same<T, f16> || is_same<T, bf16>)) {
        uint32_t pairs[lanes / 2];
#pragma unroll
        for (int i = 0; i < lanes / 2; i++)
            pairs[i] = pack2<T>(values[2 * i], values[2 * i + 1]);
        memcpy(chunk.words, pairs, sizeof pairs);
    } else {
        T elements[lanes];
#pragma unroll
        for (int i = 0; i < lanes; i++)
            elements[i] = stored_as<T>(values[i]);
        memcpy(chunk.words, elements, sizeof elements);
    }
#pragma unroll
    for (int i = 0; i < chunk.count; i++)
        reinterpret_cast<typename Chunk<T, lanes>::Word *>(to)[i] = chunk.words[i];
}
