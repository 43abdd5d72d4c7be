// The instructions of sm_80 and later that CUDA C++ cannot spell without its headers.
// Shared memory is named by 32-bit addresses; global memory by pointers.
#pragma once

#include "storage.cuh"

#define INGOT_DEVICE __device__ __forceinline__
#define INGOT_TOOLKIT (100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__)

// ---- 16-bit floats. Conversions round to nearest, ties to even. ----

INGOT_DEVICE float f16_to_f32(f16 x)
{
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

INGOT_DEVICE float bf16_to_f32(bf16 x)
{
    return __uint_as_float(uint32_t(x.bits) << 16);
}

INGOT_DEVICE f16 f32_to_f16(float x)
{
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

INGOT_DEVICE bf16 f32_to_bf16(float x)
{
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

// A pair of T in one word; `low` has the lower address.
template <class T>
INGOT_DEVICE uint32_t pack2(float low, float high)
{
    uint32_t pair;
    if constexpr (is_same<T, f16>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class T>
INGOT_DEVICE float2 unpack2(uint32_t pair)
{
    if constexpr (is_same<T, f16>)
        return {f16_to_f32({uint16_t(pair)}), f16_to_f32({uint16_t(pair >> 16)})};
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// a * b + c on pairs of T, rounded once.
template <class T>
INGOT_DEVICE uint32_t fma2(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t d;
    if constexpr (is_same<T, f16>)
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    else
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

// sm_80 has no other packed bf16 arithmetic than fma, which costs the same.
template <class T>
INGOT_DEVICE uint32_t mul2(uint32_t a, uint32_t b)
{
    return fma2<T>(a, b, 0x80008000u);
}

// Two E4M3 codes as a pair of f16. It needs sm_90, or sm_89 and CUDA 12.1.
INGOT_DEVICE uint32_t e4m3x2_to_f16x2(uint16_t codes)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}

// To the 11 bits of TF32, with ties away from zero.
INGOT_DEVICE uint32_t f32_to_tf32(float x)
{
    uint32_t y;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
    return y;
}

// ---- Bits and approximations. ----

// Any function of three words. `table` is that function of 0xf0, 0xcc and 0xaa.
template <int table>
INGOT_DEVICE uint32_t lop3(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t d;
    asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(d) : "r"(a), "r"(b), "r"(c), "n"(table));
    return d;
}

// Each of the selector's four low nibbles picks a byte: 0-3 from a, 4-7 from b.
INGOT_DEVICE uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector)
{
    uint32_t d;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
    return d;
}

// No instruction. It makes one value of a word that was loaded, which the compiler would otherwise
// load in parts, each where it is first used, if those uses lie far apart.
INGOT_DEVICE void keep_whole(uint4 &word)
{
    asm("" : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w));
}

INGOT_DEVICE void keep_whole(uint2 &word)
{
    asm("" : "+r"(word.x), "+r"(word.y));
}

// NaN if either is, unlike fmaxf and fminf. -0 is less than +0.
INGOT_DEVICE float fold_max_f32(float a, float b)
{
    float d;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
    return d;
}

INGOT_DEVICE float fold_min_f32(float a, float b)
{
    float d;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
    return d;
}

#define INGOT_APPROXIMATION(name, instruction)                                                     \
    INGOT_DEVICE float name(float x)                                                               \
    {                                                                                              \
        float y;                                                                                   \
        asm(instruction " %0, %1;" : "=f"(y) : "f"(x));                                            \
        return y;                                                                                  \
    }

// Good to about 22 bits, and subnormals count as zero; tanh is good to 11 bits.
INGOT_APPROXIMATION(approx_ex2, "ex2.approx.ftz.f32")
INGOT_APPROXIMATION(approx_lg2, "lg2.approx.ftz.f32")
INGOT_APPROXIMATION(approx_rcp, "rcp.approx.ftz.f32")
INGOT_APPROXIMATION(approx_rsqrt, "rsqrt.approx.ftz.f32")
INGOT_APPROXIMATION(approx_tanh, "tanh.approx.f32")

// The nearest code, or the greatest of its sign. It needs sm_90, or sm_89 and CUDA 12.1.
INGOT_DEVICE uint8_t f32_to_e4m3(float x)
{
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return pair;
}

// Stops the compiler from moving the computation or use of a register across this point.
INGOT_DEVICE void keep(uint32_t &x)
{
    asm volatile("" : "+r"(x)::"memory");
}

INGOT_DEVICE void keep(int32_t &x)
{
    asm volatile("" : "+r"(x)::"memory");
}

INGOT_DEVICE void keep(float &x)
{
    asm volatile("" : "+f"(x)::"memory");
}

// ---- Ordering. ----

// Lets the next kernel start. It publishes nothing.
INGOT_DEVICE void grid_trigger()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Blocks this thread until the kernels before have finished and their writes can be seen.
INGOT_DEVICE void grid_wait()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Barriers 1 to 15, among whole warps that add up to `threads`. Barrier 0 is __syncthreads().
INGOT_DEVICE void barrier_sync(int id, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INGOT_DEVICE void barrier_arrive(int id, int threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- Shuffles, of any scalar, by all 32 lanes. ----

template <class T>
INGOT_DEVICE T shuffle(T x, int lane)
{
    return T(__shfl_sync(~0u, x, lane));
}

template <class T>
INGOT_DEVICE T shuffle_xor(T x, int mask)
{
    return T(__shfl_xor_sync(~0u, x, mask));
}

// The first `distance` lanes keep their own.
template <class T>
INGOT_DEVICE T shuffle_up(T x, int distance)
{
    return T(__shfl_up_sync(~0u, x, distance));
}

// ---- Global memory. ----

// Cache policies, as createpolicy encodes them for a fraction of 1.
enum CachePolicy : uint64_t {
    EVICT_NORMAL = 0x1000000000000000,
    EVICT_FIRST = 0x12f0000000000000,
    EVICT_LAST = 0x14f0000000000000,
};

// Sixteen bytes of a weight that is read once. It keeps its place before or after grid_wait().
INGOT_DEVICE uint4 load_weights(const void *from, CachePolicy policy = EVICT_FIRST)
{
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(uint64_t(policy)));
    return v;
}

// Asks for the line that holds this address.
INGOT_DEVICE void prefetch_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Shared memory. ----

// The block's dynamic shared memory, aligned to 1,024 bytes.
INGOT_DEVICE char *shared_memory()
{
    extern __shared__ __align__(1024) char dynamic_shared[];
    return dynamic_shared;
}

INGOT_DEVICE uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// Starts copying 4, 8 or 16 aligned bytes. Unless `valid`, writes zeros and reads nothing.
template <int bytes = 16>
INGOT_DEVICE void cp_async(uint32_t to, const void *from, bool valid = true)
{
    const int size = valid ? bytes : 0;
    if constexpr (bytes == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                     "n"(bytes), "r"(size)
                     : "memory");
}

INGOT_DEVICE void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `pending` of this thread's committed groups are unfinished.
template <int pending>
INGOT_DEVICE void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// ---- Tensor cores. All 32 lanes take part. ----

// Loads 1, 2 or 4 matrices of 8 x 8 halves. Lane l gives the address of row l % 8 of matrix l / 8,
// and receives in r[i] the columns 2 * (l % 4) and the next of row l / 4 of matrix i.
template <bool transposed = false, int count>
INGOT_DEVICE void ldmatrix(uint32_t (&r)[count], uint32_t row)
{
#define INGOT_LDMATRIX(shape, operands, ...)                                                       \
    if constexpr (transposed)                                                                      \
        asm volatile("ldmatrix.sync.aligned.m8n8." shape ".trans.shared.b16 " operands:__VA_ARGS__ \
                     : "r"(row)                                                                    \
                     : "memory");                                                                  \
    else                                                                                           \
        asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " operands:__VA_ARGS__       \
                     : "r"(row)                                                                    \
                     : "memory")

    if constexpr (count == 1) {
        INGOT_LDMATRIX("x1", "{%0}, [%1];", "=r"(r[0]));
    } else if constexpr (count == 2) {
        INGOT_LDMATRIX("x2", "{%0, %1}, [%2];", "=r"(r[0]), "=r"(r[1]));
    } else {
        static_assert(count == 4);
        INGOT_LDMATRIX("x4", "{%0, %1, %2, %3}, [%4];", "=r"(r[0]), "=r"(r[1]), "=r"(r[2]),
                       "=r"(r[3]));
    }
}

// Transposes an 8 x 8 matrix that is held as ldmatrix leaves it.
INGOT_DEVICE uint32_t movmatrix(uint32_t x)
{
    uint32_t y;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y) : "r"(x));
    return y;
}

// d[16 x 8] += a[16 x 16] * b[8 x 16]. With g = lane / 4 and c = 2 * (lane % 4), a lane holds the
// pairs that start at a(g, c), a(g + 8, c), a(g, c + 8), a(g + 8, c + 8); b(g, c), b(g, c + 8);
// and d(g, c), d(g + 8, c). Floats are TF32, and one takes the place of each pair of `a` and `b`.
template <class T>
INGOT_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
#define INGOT_MMA(depth, type)                                                                     \
    asm volatile("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type ".f32 "              \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

    if constexpr (is_same<T, float>)
        INGOT_MMA("k8", "tf32");
    else if constexpr (is_same<T, f16>)
        INGOT_MMA("k16", "f16");
    else
        INGOT_MMA("k16", "bf16");
}
