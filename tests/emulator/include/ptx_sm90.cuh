// Stands in for codegen/kernels/cuda/ptx/ptx_sm90.cuh, which says what each function does.
#pragma once

#include "ptx.cuh"

struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

inline bool elect()
{
    __syncwarp();
    return threadIdx.x % 32 == 0;
}

template <int count>
void registers_grow()
{
    static_assert(count % 8 == 0 && count >= 24 && count <= 256);
}
template <int count>
void registers_shrink()
{
    registers_grow<count>();
}

using machine::cluster_address;
using machine::cluster_arrive;
using machine::cluster_wait;
inline void cluster_arrive_relaxed()
{
    cluster_arrive();
}
inline float4 cluster_load4(uint32_t remote)
{
    return *(float4 *)machine::cluster_pointer(remote, 16);
}

inline void cluster_store_async(uint32_t remote, float4 x, uint32_t remote_barrier)
{
    machine::store_async(remote, &x, sizeof x, remote_barrier);
}

using machine::mbarrier_init;
using machine::mbarrier_wait;
inline void mbarrier_init_fence() {}
inline void mbarrier_arrive(uint32_t barrier)
{
    machine::mbarrier_arrive(barrier, 0);
}
inline void mbarrier_arrive_expect(uint32_t barrier, int bytes)
{
    machine::mbarrier_arrive(barrier, bytes);
}
using machine::cp_async_arrive;
inline void mbarrier_arrive_remote(uint32_t barrier, int rank)
{
    mbarrier_arrive(cluster_address(barrier, rank));
}

using machine::proxy_fence;
inline void tma_prefetch_map(const TensorMap *) {}

template <class... Int>
machine::Box tiled_box(const TensorMap *map, Int... coordinates)
{
    return {map, sizeof...(coordinates), {int(coordinates)...}};
}

template <CachePolicy = EVICT_NORMAL, class... Int>
void tma_load(uint32_t to, const TensorMap *map, uint32_t barrier, Int... coordinates)
{
    machine::tma_load(to, tiled_box(map, coordinates...), barrier, 0);
}

template <class... Int>
void tma_load_multicast(uint32_t to, const TensorMap *map, uint32_t barrier, uint16_t blocks,
                        Int... coordinates)
{
    machine::tma_load(to, tiled_box(map, coordinates...), barrier, blocks);
}

template <class... Int>
void tma_prefetch(const TensorMap *map, Int... coordinates)
{
    machine::tma_prefetch(tiled_box(map, coordinates...));
}

template <class... Int>
void tma_store(const TensorMap *map, uint32_t from, Int... coordinates)
{
    machine::tma_store(tiled_box(map, coordinates...), from);
}

inline void tma_load_im2col(uint32_t to, const TensorMap *map, uint32_t barrier, int channel, int x,
                            int y, int image, uint16_t dx, uint16_t dy)
{
    machine::tma_load(to, {map, 4, {channel, x, y, image}, true, {dx, dy}}, barrier, 0);
}

inline void tma_load_im2col(uint32_t to, const TensorMap *map, uint32_t barrier, int channel, int x,
                            int y, int z, int image, uint16_t dx, uint16_t dy, uint16_t dz)
{
    machine::tma_load(to, {map, 5, {channel, x, y, z, image}, true, {dx, dy, dz}}, barrier, 0);
}

inline void bulk_load(uint32_t to, const void *from, int bytes, uint32_t barrier,
                      CachePolicy = EVICT_NORMAL)
{
    machine::bulk_load(to, from, bytes, barrier);
}

using machine::bulk_commit;
using machine::bulk_prefetch;
using machine::bulk_store;
template <int pending>
void bulk_wait_read()
{
    machine::bulk_wait(pending);
}
template <int pending>
void bulk_wait()
{
    machine::bulk_wait(pending);
}

template <int swizzle_bytes = 128>
uint64_t wgmma_descriptor(uint32_t address, uint32_t stride_bytes = 8 * swizzle_bytes,
                          uint32_t leading_bytes = 16)
{
    constexpr uint64_t mode = swizzle_bytes == 128  ? 1
                              : swizzle_bytes == 64 ? 2
                              : swizzle_bytes == 32 ? 3
                                                    : 0;
    return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | uint64_t(stride_bytes >> 4) << 32 |
           mode << 62;
}

using machine::wgmma_commit;
using machine::wgmma_fence;
template <int pending>
void wgmma_wait()
{
    machine::wgmma_wait(pending);
}
template <class T, int count>
void keep(T (&)[count])
{
}

template <class T>
constexpr machine::Code code_type = is_same<T, int8_t>    ? machine::Code::s8
                                    : is_same<T, uint8_t> ? machine::Code::u8
                                                          : machine::Code::e4m3;

template <class T>
constexpr machine::Wgmma wgmma_types = {half_type<T>};

template <class A, class B>
constexpr machine::Wgmma wgmma_types<Codes<A, B>> = {{}, code_type<A>, code_type<B>};

template <class T, int n, bool transposed_b = false, class A>
void wgmma(typename TensorTypes<T>::Sum (&d)[n / 2], const A &a, uint64_t b, bool accumulate = true)
{
    static_assert(!transposed_b || sizeof(T) == 2);
    machine::Wgmma w = wgmma_types<T>;
    w.n = n, w.transposed_b = transposed_b, w.accumulate = accumulate, w.b = b, w.d = d;
    if constexpr (sizeof a == sizeof w.a_registers) {
        w.a_in_registers = true;
        for (int i = 0; i < 4; i++)
            w.a_registers[i] = a[i];
    } else {
        w.a = a;
    }
    machine::wgmma(w);
}
