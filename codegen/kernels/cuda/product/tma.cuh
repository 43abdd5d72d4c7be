// Loads slabs of a product's operands with the copy engine: 128 bytes of k for a box of rows, in
// the 128-byte swizzle. What lies past an edge, or in a convolution's padding, arrives as zeros.
// Floats arrive rounded to TF32.
#pragma once

#include "number.cuh"
#include "ptx_sm90.cuh"

constexpr int SLAB_ROW_BYTES = 128;

// Each tap of a convolution starts a new slab. Where that leaves a slab short, `a` is zero and `b`
// runs on into the next tap. Each `joined_taps` along x count as one.
template <class K>
struct Slabs {
    static constexpr int width = SLAB_ROW_BYTES / sizeof(typename K::Element);
    static constexpr int run = K::spatial ? K::channels * K::joined_taps : K::depth,
                         per_run = (run + width - 1) / width;
    static constexpr int count = K::depth / run * per_run;

    static INGOT_DEVICE int tap(int slab) { return slab / per_run; }
    static INGOT_DEVICE int within(int slab) { return slab % per_run * width; }
    static INGOT_DEVICE int depth(int slab)
    {
        return run % width ? tap(slab) * run + within(slab) : slab * width;
    }
};

// A box of a strided operand. `layer` is the matrix's place along the map's third axis, if it has
// one.
template <class K, bool layered>
struct StridedBox {
    const TensorMap *map;
    int row, layer;

    template <class F>
    INGOT_DEVICE void at(int slab, F f) const
    {
        if constexpr (layered)
            f(Slabs<K>::depth(slab), row, layer);
        else
            f(Slabs<K>::depth(slab), row);
    }

    template <CachePolicy policy = EVICT_NORMAL>
    INGOT_DEVICE void load(uint32_t to, uint32_t barrier, int slab) const
    {
        at(slab, [&](auto... where) { tma_load<policy>(to, map, barrier, where...); });
    }

    INGOT_DEVICE void multicast(uint32_t to, uint32_t barrier, int slab, uint16_t blocks) const
    {
        at(slab, [&](auto... where) { tma_load_multicast(to, map, barrier, blocks, where...); });
    }

    INGOT_DEVICE void prefetch(int slab) const
    {
        at(slab, [&](auto... where) { tma_prefetch(map, where...); });
    }
};

// A box of a strided operand in which, of each 32 rows, 8c + 2j + e lands at 8j + 2c + e. The sums
// that wgmma gives a thread for these rows of `b` are then eight neighbouring columns.
template <class K>
struct PermutedBox {
    const TensorMap *map;
    int row;

    template <class F>
    INGOT_DEVICE void at(int slab, F f) const
    {
        f(Slabs<K>::depth(slab), 0, 0, 0, row / 32);
    }
};

// The windows of a run of output pixels.
template <class K>
struct WindowBox {
    const TensorMap *map;
    int channel, x, y, z, image;

    INGOT_DEVICE void load(uint32_t to, uint32_t barrier, int slab) const
    {
        const int tap = Slabs<K>::tap(slab) * K::joined_taps;
        const int first = channel + Slabs<K>::within(slab), line = tap / K::taps_x;
        const int dx = tap % K::taps_x * K::dilation_x;
        if constexpr (K::spatial == 3)
            tma_load_im2col(to, map, barrier, first, x, y, z, image, dx,
                            line % K::taps_y * K::dilation_y, line / K::taps_y * K::dilation_z);
        else
            tma_load_im2col(to, map, barrier, first, x, y, image, dx, line * K::dilation_y);
    }
};

template <class K>
INGOT_DEVICE WindowBox<K> window_box(const K &k, int group, int pixel)
{
    const int line = pixel / k.size_x, plane = line / k.size_y;
    WindowBox<K> box{k.map_a,
                     group * K::channels,
                     pixel % k.size_x * K::stride_x - K::before_x,
                     line % k.size_y * K::stride_y - K::before_y,
                     0,
                     plane};
    if constexpr (K::spatial == 3) {
        box.z = plane % k.size_z * K::stride_z - K::before_z;
        box.image = plane / k.size_z;
    }
    return box;
}

// These read memory if the operand's address depends on it; see `b_early`.
template <class K>
INGOT_DEVICE auto a_box(const K &k, typename K::Index batch, int row)
{
    if constexpr (K::spatial != 0)
        return window_box(k, int(batch), row);
    else
        return StridedBox<K, K::a_layered>{k.map_a, row, k.a_layer(batch)};
}

template <class K>
INGOT_DEVICE auto b_box(const K &k, typename K::Index batch, int row)
{
    return StridedBox<K, K::b_layered>{k.b_map(batch), row, k.b_layer(batch)};
}
