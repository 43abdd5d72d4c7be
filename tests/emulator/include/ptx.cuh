// Stands in for codegen/kernels/cuda/ptx/ptx.cuh, which says what each function does.
#pragma once

#include "builtins.h"

#define INGOT_DEVICE inline

template <class T>
constexpr machine::Half half_type = is_same<T, float> ? machine::Half::tf32
                                    : is_same<T, f16> ? machine::Half::f16
                                                      : machine::Half::bf16;

inline float f16_to_f32(f16 x)
{
    return machine::widen(half_type<f16>, x.bits);
}
inline float bf16_to_f32(bf16 x)
{
    return machine::widen(half_type<bf16>, x.bits);
}
inline f16 f32_to_f16(float x)
{
    return {machine::narrow(half_type<f16>, x)};
}
inline bf16 f32_to_bf16(float x)
{
    return {machine::narrow(half_type<bf16>, x)};
}

template <class T>
uint32_t pack2(float low, float high)
{
    return machine::narrow(half_type<T>, low) | uint32_t(machine::narrow(half_type<T>, high)) << 16;
}

template <class T>
float2 unpack2(uint32_t pair)
{
    return {machine::widen(half_type<T>, pair), machine::widen(half_type<T>, pair >> 16)};
}

template <class T>
uint32_t fma2(uint32_t a, uint32_t b, uint32_t c)
{
    const float2 x = unpack2<T>(a), y = unpack2<T>(b), z = unpack2<T>(c);
    return machine::narrow(half_type<T>, double(x.x) * y.x + z.x) |
           uint32_t(machine::narrow(half_type<T>, double(x.y) * y.y + z.y)) << 16;
}

template <class T>
uint32_t mul2(uint32_t a, uint32_t b)
{
    return fma2<T>(a, b, 0x80008000u);
}

inline uint8_t f32_to_e4m3(float x)
{
    const float size = fminf(fabsf(x), 448);
    int exponent = 0;
    while (size >= (16 << exponent) * 0x1p-9f)
        exponent++;

    const int code = 8 * exponent + int(rintf(size * 0x1p9f / (1 << exponent)));
    return x != x ? 0x7f : code | __float_as_uint(x) >> 31 << 7;
}

inline uint32_t e4m3x2_to_f16x2(uint16_t codes)
{
    const auto value = [](int code) {
        const int exponent = code >> 3 & 15, steps = code % 8 + (exponent ? 8 : 0);
        const float size =
            code % 128 == 127 ? NAN : (steps << (exponent ? exponent : 1)) * 0x1p-10f;
        return code & 128 ? -size : size;
    };
    return pack2<f16>(value(codes & 255), value(codes >> 8));
}

inline uint32_t f32_to_tf32(float x)
{
    return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & ~0x1fffu;
}

template <int table>
uint32_t lop3(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1)
            result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

inline uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector)
{
    uint32_t result = __byte_perm(a, b, selector);
    for (int i = 0; i < 4; i++) // a nibble's top bit asks for the byte's sign
        if (selector >> 4 * i & 8)
            result = result >> 8 * i & 0x80 ? result | 0xffu << 8 * i : result & ~(0xffu << 8 * i);
    return result;
}

inline float flushed(float x)
{
    return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x;
}
inline void keep_whole(uint4 &) {}
inline void keep_whole(uint2 &) {}
inline float fold_max_f32(float a, float b)
{
    return a != a || b != b ? NAN : a > b || (a == b && signbit(b)) ? a : b;
}
inline float fold_min_f32(float a, float b)
{
    return a != a || b != b ? NAN : a < b || (a == b && signbit(a)) ? a : b;
}
inline float approx_ex2(float x)
{
    return flushed(exp2f(x));
}
inline float approx_lg2(float x)
{
    return log2f(flushed(x));
}
inline float approx_rcp(float x)
{
    return flushed(1 / flushed(x));
}
inline float approx_rsqrt(float x)
{
    return 1 / sqrtf(flushed(x));
}
inline float approx_tanh(float x)
{
    return f16_to_f32(f32_to_f16(tanhf(x)));
}

inline void keep(uint32_t &) {}
inline void keep(int32_t &) {}
inline void keep(float &) {}

inline void grid_trigger() {}
using machine::grid_wait;
inline void barrier_sync(int id, int threads)
{
    machine::barrier(id, threads, true, false);
}
inline void barrier_arrive(int id, int threads)
{
    machine::barrier(id, threads, false, false);
}

template <class T>
T shuffle(T x, int lane)
{
    return __shfl_sync(~0u, x, lane);
}
template <class T>
T shuffle_xor(T x, int mask)
{
    return __shfl_xor_sync(~0u, x, mask);
}
template <class T>
T shuffle_up(T x, int distance)
{
    return __shfl_up_sync(~0u, x, distance);
}

enum CachePolicy : uint64_t { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST };

inline uint4 load_weights(const void *from, CachePolicy = EVICT_FIRST)
{
    return __ldg((const uint4 *)from);
}
inline void prefetch_l2(const void *) {}

using machine::shared_address;
using machine::shared_memory;

template <int bytes = 16>
void cp_async(uint32_t to, const void *from, bool valid = true)
{
    machine::cp_async(to, from, bytes, valid);
}

using machine::cp_async_commit;
template <int pending>
void cp_async_wait()
{
    machine::cp_async_wait(pending);
}

template <bool transposed = false, int count>
void ldmatrix(uint32_t (&r)[count], uint32_t row)
{
    machine::ldmatrix(r, count, transposed, row);
}

using machine::movmatrix;

template <class T>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    machine::mma(half_type<T>, d, a, b0, b1);
}
