// The instructions that sm_90 adds: barriers in memory, the copy engine (TMA), clusters, and with
// sm_90a, wgmma. Older targets may include this file, but not call it.
#pragma once

#include "ptx.cuh"

struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

// ---- Warps. ----

// True in one lane. All 32 take part.
INGOT_DEVICE bool elect()
{
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

// Set the registers of each thread of a warpgroup. The kernel needs blocks_per_processor.
template <int count>
INGOT_DEVICE void registers_grow()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count>
INGOT_DEVICE void registers_shrink()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

// ---- Clusters. A block must not end while others may still touch its shared memory. ----

// Every thread of the cluster that has not ended arrives, then waits. Arriving publishes writes.
INGOT_DEVICE void cluster_arrive()
{
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}

// Publishes nothing but what mbarrier_init_fence() covers, and is much quicker.
INGOT_DEVICE void cluster_arrive_relaxed()
{
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

INGOT_DEVICE void cluster_wait()
{
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// The same place in the shared memory of block `rank`: a remote address.
INGOT_DEVICE uint32_t cluster_address(uint32_t address, int rank)
{
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

INGOT_DEVICE float4 cluster_load4(uint32_t remote)
{
    float4 v;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(remote)
                 : "memory");
    return v;
}

// A store that counts its bytes at an mbarrier of the block it goes to.
INGOT_DEVICE void cluster_store_async(uint32_t remote, float4 v, uint32_t remote_barrier)
{
#if INGOT_TOOLKIT >= 1201
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(remote),
                 "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(remote_barrier)
                 : "memory");
#else
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4}; fence.acq_rel.cluster; "
                 "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%5], 16;" ::"r"(remote),
                 "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(remote_barrier)
                 : "memory");
#endif
}

// ---- Barriers in shared memory, of 8 bytes. A phase ends when all have arrived and all the
// expected bytes have landed. ----

INGOT_DEVICE void mbarrier_init(uint32_t barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

// Follows initialisation, before the block or cluster synchronises.
INGOT_DEVICE void mbarrier_init_fence()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INGOT_DEVICE void mbarrier_arrive(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and adds to the bytes that the phase waits for.
INGOT_DEVICE void mbarrier_arrive_expect(uint32_t barrier, int bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Arrives once this thread's earlier cp_async() copies have landed.
INGOT_DEVICE void cp_async_arrive(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives at this barrier's counterpart in block `rank`. It publishes no writes to that block.
INGOT_DEVICE void mbarrier_arrive_remote(uint32_t barrier, int rank)
{
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(barrier, rank))
        : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, 1 passes at once.
INGOT_DEVICE void mbarrier_wait(uint32_t barrier, int parity)
{
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
                 "@!p bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// ---- The copy engine. One thread starts a copy. Coordinates go from the innermost. ----

// Where loads land. On sm_120, one that might be meant for another block is a call into the driver,
// so code that can run there names its own block wherever the toolkit allows it.
#if INGOT_TOOLKIT >= 1208 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define INGOT_OWN_SHARED ".shared::cta"
#else
#define INGOT_OWN_SHARED ".shared::cluster"
#endif

// Between a thread's writes to shared memory and the barrier after which TMA or wgmma reads them.
INGOT_DEVICE void proxy_fence()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INGOT_DEVICE void tma_prefetch_map(const TensorMap *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Issues a tensor instruction of any rank. The coordinates in `c` are operands 0 to 4, and the
// text that surrounds them numbers its own from 5.
#define INGOT_TENSOR_RANK(rank, names, name, before, after, ...)                                   \
    if constexpr (sizeof...(coordinates) == rank)                                                  \
    asm volatile(name "." #rank "d" before "{" names "}" after ::"r"(c[0]), "r"(c[1]), "r"(c[2]),  \
                 "r"(c[3]), "r"(c[4]), __VA_ARGS__                                                 \
                 : "memory")
#define INGOT_TENSOR(...)                                                                          \
    static_assert(sizeof...(coordinates) >= 2 && sizeof...(coordinates) <= 5);                     \
    const int c[5] = {int(coordinates)...};                                                        \
    INGOT_TENSOR_RANK(2, "%0, %1", __VA_ARGS__);                                                   \
    INGOT_TENSOR_RANK(3, "%0, %1, %2", __VA_ARGS__);                                               \
    INGOT_TENSOR_RANK(4, "%0, %1, %2, %3", __VA_ARGS__);                                           \
    INGOT_TENSOR_RANK(5, "%0, %1, %2, %3, %4", __VA_ARGS__)

// Loads a box. All its bytes count at the barrier, those filled with zeros too.
template <CachePolicy policy = EVICT_NORMAL, class... Int>
INGOT_DEVICE void tma_load(uint32_t to, const TensorMap *map, uint32_t barrier, Int... coordinates)
{
    INGOT_TENSOR("cp.async.bulk.tensor",
                 INGOT_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%5], [%6, ",
                 "], [%7], %8;", "r"(to), "l"(map), "r"(barrier), "l"(uint64_t(policy)));
}

// The same, to the same address and barrier in each block whose rank is a bit of `blocks`.
template <class... Int>
INGOT_DEVICE void tma_load_multicast(uint32_t to, const TensorMap *map, uint32_t barrier,
                                     uint16_t blocks, Int... coordinates)
{
    INGOT_TENSOR(
        "cp.async.bulk.tensor",
        ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%5], [%6, ",
        "], [%7], %8;", "r"(to), "l"(map), "r"(barrier), "h"(blocks));
}

// Brings a box into L2.
template <class... Int>
INGOT_DEVICE void tma_prefetch(const TensorMap *map, Int... coordinates)
{
    INGOT_TENSOR("cp.async.bulk.prefetch.tensor", ".L2.global [%5, ", "];", "l"(map));
}

// Stores the part of a box that is inside the tensor, as a member of the next bulk group.
template <class... Int>
INGOT_DEVICE void tma_store(const TensorMap *map, uint32_t from, Int... coordinates)
{
    INGOT_TENSOR("cp.async.bulk.tensor", ".global.shared::cta.bulk_group [%5, ", "], [%6];",
                 "l"(map), "r"(from));
}

// Loads a run of pixels of [image, y, x, channel], each displaced by (dx, dy). The run starts at
// the given one and walks the map's corners by its steps.
INGOT_DEVICE void tma_load_im2col(uint32_t to, const TensorMap *map, uint32_t barrier, int channel,
                                  int x, int y, int image, uint16_t dx, uint16_t dy)
{
    asm volatile("cp.async.bulk.tensor.4d" INGOT_OWN_SHARED
                 ".global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
                 "l"(map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
                 : "memory");
}

// The same for [image, z, y, x, channel].
INGOT_DEVICE void tma_load_im2col(uint32_t to, const TensorMap *map, uint32_t barrier, int channel,
                                  int x, int y, int z, int image, uint16_t dx, uint16_t dy,
                                  uint16_t dz)
{
    asm volatile("cp.async.bulk.tensor.5d" INGOT_OWN_SHARED
                 ".global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
                 "l"(map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(z), "r"(image), "h"(dx),
                 "h"(dy), "h"(dz)
                 : "memory");
}

// Plain copies: addresses and sizes are multiples of 16.
INGOT_DEVICE void bulk_load(uint32_t to, const void *from, int bytes, uint32_t barrier,
                            CachePolicy policy = EVICT_NORMAL)
{
    asm volatile("cp.async.bulk" INGOT_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "l"(uint64_t(policy))
                 : "memory");
}

INGOT_DEVICE void bulk_store(void *to, uint32_t from, int bytes)
{
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
}

INGOT_DEVICE void bulk_prefetch(const void *from, int bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

INGOT_DEVICE void bulk_commit()
{
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most `pending` of this thread's groups of stores have yet to read their source.
template <int pending>
INGOT_DEVICE void bulk_wait_read()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

// The same, until they have written too.
template <int pending>
INGOT_DEVICE void bulk_wait()
{
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(pending) : "memory");
}

// ---- wgmma. Four warps take part: fence, products, commit, wait, then keep() the results. ----

// Describes a tile in shared memory; adding n moves it 16 * n bytes. `stride_bytes` separates
// groups of eight rows. `leading_bytes` separates a transposed tile's blocks of `swizzle_bytes`,
// and unswizzled 8 x 8 matrices along k.
template <int swizzle_bytes = 128>
INGOT_DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t stride_bytes = 8 * swizzle_bytes,
                                       uint32_t leading_bytes = 16)
{
    constexpr uint64_t mode = swizzle_bytes == 128  ? 1
                              : swizzle_bytes == 64 ? 2
                              : swizzle_bytes == 32 ? 3
                                                    : 0;
    return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | uint64_t(stride_bytes >> 4) << 32 |
           mode << 62;
}

INGOT_DEVICE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INGOT_DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int pending>
INGOT_DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

template <class T, int count>
INGOT_DEVICE void keep(T (&registers)[count])
{
#pragma unroll
    for (int i = 0; i < count; i++)
        keep(registers[i]);
}

// An instruction must name each accumulator, so there is one overload for each width.
// clang-format off
#define INGOT_SUMS_8(c, d) c((d)[0]), c((d)[1]), c((d)[2]), c((d)[3])
#define INGOT_SUMS_16(c, d) INGOT_SUMS_8(c, d), INGOT_SUMS_8(c, d + 4)
#define INGOT_SUMS_32(c, d) INGOT_SUMS_16(c, d), INGOT_SUMS_16(c, d + 8)
#define INGOT_SUMS_48(c, d) INGOT_SUMS_32(c, d), INGOT_SUMS_16(c, d + 16)
#define INGOT_SUMS_64(c, d) INGOT_SUMS_32(c, d), INGOT_SUMS_32(c, d + 16)
#define INGOT_SUMS_80(c, d) INGOT_SUMS_64(c, d), INGOT_SUMS_16(c, d + 32)
#define INGOT_SUMS_96(c, d) INGOT_SUMS_64(c, d), INGOT_SUMS_32(c, d + 32)
#define INGOT_SUMS_112(c, d) INGOT_SUMS_96(c, d), INGOT_SUMS_16(c, d + 48)
#define INGOT_SUMS_128(c, d) INGOT_SUMS_64(c, d), INGOT_SUMS_64(c, d + 32)
#define INGOT_SUMS_144(c, d) INGOT_SUMS_128(c, d), INGOT_SUMS_16(c, d + 64)
#define INGOT_SUMS_160(c, d) INGOT_SUMS_128(c, d), INGOT_SUMS_32(c, d + 64)
#define INGOT_SUMS_176(c, d) INGOT_SUMS_128(c, d), INGOT_SUMS_48(c, d + 64)
#define INGOT_SUMS_192(c, d) INGOT_SUMS_128(c, d), INGOT_SUMS_64(c, d + 64)
#define INGOT_SUMS_256(c, d) INGOT_SUMS_128(c, d), INGOT_SUMS_128(c, d + 64)
// clang-format on
#define INGOT_NAMES_8 "%0, %1, %2, %3"
#define INGOT_NAMES_16 INGOT_NAMES_8 ", %4, %5, %6, %7"
#define INGOT_NAMES_32 INGOT_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define INGOT_NAMES_48 INGOT_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define INGOT_NAMES_64 INGOT_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define INGOT_NAMES_80 INGOT_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define INGOT_NAMES_96 INGOT_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define INGOT_NAMES_112 INGOT_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define INGOT_NAMES_128 INGOT_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define INGOT_NAMES_144 INGOT_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define INGOT_NAMES_160 INGOT_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define INGOT_NAMES_176 INGOT_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define INGOT_NAMES_192 INGOT_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define INGOT_NAMES_256                                                                            \
    INGOT_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107"         \
                    ", %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119"     \
                    ", %120, %121, %122, %123, %124, %125, %126, %127"

#define INGOT_WGMMA_ISSUE(n, constraint, form, flag, operands, ...)                                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; "                                  \
                 "wgmma.mma_async.sync.aligned.m64n" #n form " {" INGOT_NAMES_##n "}, " operands   \
                                                                                  "; }"            \
                 : INGOT_SUMS_##n(constraint, d)                                                   \
                 : "r"(int(accumulate)), "l"(b), "n"(int(transposed_b)), __VA_ARGS__)
#define INGOT_WGMMA_INTEGERS(n, A, B, form, flag, tiles, ...)                                      \
    if constexpr (is_same<T, Codes<A, B>>)                                                         \
    INGOT_WGMMA_ISSUE(n, "+r", "k32.s32" form, flag, tiles ", p", __VA_ARGS__)
#define INGOT_WGMMA_EITHER(n, flag, tiles, orders, ...)                                            \
    INGOT_WGMMA_INTEGERS(n, int8_t, int8_t, ".s8.s8", flag, tiles, __VA_ARGS__);                   \
    INGOT_WGMMA_INTEGERS(n, int8_t, uint8_t, ".s8.u8", flag, tiles, __VA_ARGS__);                  \
    INGOT_WGMMA_INTEGERS(n, uint8_t, int8_t, ".u8.s8", flag, tiles, __VA_ARGS__);                  \
    INGOT_WGMMA_INTEGERS(n, uint8_t, uint8_t, ".u8.u8", flag, tiles, __VA_ARGS__);                 \
    if constexpr (is_same<T, Codes<e4m3, e4m3>>)                                                   \
        INGOT_WGMMA_ISSUE(n, "+f", "k32.f32.e4m3.e4m3", flag, tiles ", p, 1, 1", __VA_ARGS__);     \
    if constexpr (is_same<T, float>)                                                               \
        INGOT_WGMMA_ISSUE(n, "+f", "k8.f32.tf32.tf32", flag, tiles ", p, 1, 1", __VA_ARGS__);      \
    if constexpr (is_same<T, f16>)                                                                 \
        INGOT_WGMMA_ISSUE(n, "+f", "k16.f32.f16.f16", flag, tiles ", p, 1, 1, " orders,            \
                          __VA_ARGS__);                                                            \
    if constexpr (is_same<T, bf16>)                                                                \
    INGOT_WGMMA_ISSUE(n, "+f", "k16.f32.bf16.bf16", flag, tiles ", p, 1, 1, " orders, __VA_ARGS__)

// The arguments after `n` number the operands that follow the accumulators.
#define INGOT_WGMMA(n, flag, b_tile, order, a0, a1, a2, a3)                                        \
    template <class T, bool transposed_b, class Sum>                                               \
    INGOT_DEVICE void wgmma_issue(Sum(&d)[n / 2], uint64_t a, uint64_t b, bool accumulate)         \
    {                                                                                              \
        INGOT_WGMMA_EITHER(n, flag, "%" #a0 ", %" #b_tile, "0, %" #order, "l"(a));                 \
    }                                                                                              \
    template <class T, bool transposed_b, class Sum>                                               \
    INGOT_DEVICE void wgmma_issue(Sum(&d)[n / 2], const uint32_t(&a)[4], uint64_t b,               \
                                  bool accumulate)                                                 \
    {                                                                                              \
        INGOT_WGMMA_EITHER(n, flag, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_tile,         \
                           "%" #order, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                \
    }

INGOT_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
INGOT_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
INGOT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
INGOT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
INGOT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
INGOT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
INGOT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
INGOT_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
INGOT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
INGOT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
INGOT_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
INGOT_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
INGOT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
INGOT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// d[64 x n] = a[64 x 16] * b[n x 16], plus d if `accumulate`. `a` is a descriptor, or four
// registers as for mma(). Warp w has rows 16 * w and up, and d[4 * j] and up are as mma() has them
// for columns 8 * j and up. A transposed `b` lies with n innermost. Floats go 8 deep, are never
// transposed, and lose their low 13 bits. Codes go 32 deep and are never transposed either. Sums of
// integers wrap; those of E4M3 keep only 14 bits below the greatest of `d` and the products.
template <class T, int n, bool transposed_b = false, class A>
INGOT_DEVICE void wgmma(typename TensorTypes<T>::Sum (&d)[n / 2], const A &a, uint64_t b,
                        bool accumulate = true)
{
    static_assert(!transposed_b || sizeof(T) == 2);
    wgmma_issue<T, transposed_b>(d, a, b, accumulate);
}
