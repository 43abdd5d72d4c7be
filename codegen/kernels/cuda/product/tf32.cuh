// Brings slabs of a product's f32 operands into shared memory.
#pragma once

#include "product_tile.cuh"
#include "slab_copy.cuh"
#include "tf32_fragment.cuh"

// A tile's rows of `a` or of `b`, which `threads` threads bring to shared memory in slabs of 32
// floats. Any operand will do: one without addresses goes through registers.
template <class K, bool is_a, int threads>
struct FloatSlabs {
    using Index = typename K::Index;
    static constexpr int depth = SLAB_ROW_BYTES / 4, rows = is_a ? K::tile_m : K::tile_n;
    static constexpr int lanes = is_a ? K::a_lanes : K::b_lanes;
    static constexpr int width = lanes < 4 ? lanes : 4; // of one copy or store
    static constexpr bool addressable = is_a ? K::a_addressable : K::b_addressable;

    // Whether thread t copies just the 16 bytes at slab_offset(t / 8, t % 8), and those below them.
    static constexpr bool by_units = addressable && width == 4;

    const K &k;
    const ProductTile<K> tile;
    const unsigned thread;

    static INGOT_DEVICE int offset(unsigned row, unsigned column)
    {
        return slab_offset(row, column / 4) + column % 4 * 4;
    }

    static INGOT_DEVICE bool is_inside(Index column)
    {
        return K::depth % depth == 0 || column < K::depth;
    }

    INGOT_DEVICE void start_copies(uint32_t to, Index first) const
    {
        constexpr int across = depth / width, step = threads / across;
        const unsigned column = thread % across * width;
        const bool inside = is_inside(first + column);
#pragma unroll
        for (int top = 0; top < rows; top += step) {
            const unsigned row = top + thread / across;
            if (top + step > rows && row >= rows)
                break;
            const float *from = tile.template address<is_a>(
                k, row, inside ? first / lanes + Index(column / lanes) : 0);
            cp_async<4 * width>(to + offset(row, column), from + column % lanes,
                                inside && from && tile.template has_row<is_a>(row));
        }
    }

    // Neighbouring threads take neighbouring rows, since most such operands are transposed.
    template <class F>
    INGOT_DEVICE void each_chunk(F f) const
    {
        constexpr int count = rows * depth / lanes;
#pragma unroll
        for (int round = 0; round * threads < count; round++) {
            const unsigned i = round * threads + thread;
            if (count % threads == 0 || i < count)
                f(round, i % rows, i / rows * lanes);
        }
    }

    INGOT_DEVICE void move_values(char *to, Index first) const
    {
        float held[(rows * depth / lanes + threads - 1) / threads][lanes] = {};
        each_chunk([&](int round, int row, int column) {
            if (is_inside(first + column) && is_a)
                k.a_values(tile.batch, tile.a_row(row), (first + column) / lanes, held[round]);
            else if (is_inside(first + column))
                k.b_values(tile.batch, tile.b_row(row), (first + column) / lanes, held[round]);
        });
        each_chunk([&](int round, int row, int column) {
#pragma unroll
            for (int at = 0; at < lanes; at += width) {
                float piece[width];
                EACH_LANE(width) piece[lane] = held[round][at + lane];
                store_chunk(reinterpret_cast<float *>(to + offset(row, column + at)), piece);
            }
        });
    }

    // `at` counts from the start of shared memory.
    INGOT_DEVICE void copy(int at, Index slab) const
    {
        if constexpr (addressable)
            start_copies(shared_address(shared_memory()) + at, slab * depth);
        else
            move_values(shared_memory() + at, slab * depth);
    }
};
