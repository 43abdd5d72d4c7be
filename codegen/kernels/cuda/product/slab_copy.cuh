// Brings slabs of a product's operands into shared memory with cp.async. A slab is 64 of the
// depth: rows of 128 bytes, swizzled as ldmatrix and wgmma both want them.
#pragma once

#include "product_tile.cuh"
#include "quantized.cuh"
#include "scalar.h"
#include "tma.cuh"

constexpr int SLAB_DEPTH = 64;

INGOT_DEVICE int slab_offset(unsigned row, unsigned chunk)
{
    return row * SLAB_ROW_BYTES + (chunk ^ row % 8) * 16;
}

// A slab of the tile's rows of `a` or of `b`, by all the block's threads.
template <class K, bool is_a>
INGOT_DEVICE void copy_slab(const K &k, const ProductTile<K> &tile, uint32_t to,
                            typename K::Index slab)
{
    constexpr int rows = is_a ? K::tile_m : K::tile_n, step = K::threads / 8;
    const int thread = threadIdx.x;
    static_assert(step % 8 == 0);
    const typename K::Index chunk = slab * 8 + thread % 8;
    const bool inside = K::depth % SLAB_DEPTH == 0 || chunk < K::depth / 8;

    to += slab_offset(thread / 8, thread % 8);
#pragma unroll
    for (int row = 0; row < rows; row += step) {
        if (row + step > rows && row + thread / 8 >= rows)
            break;
        const void *from = tile.template address<is_a>(k, row + thread / 8, inside ? chunk : 0);
        cp_async(to + row * SLAB_ROW_BYTES, from,
                 inside && from && tile.template has_row<is_a>(row + thread / 8));
    }
}

// A slab of quantized weights, in pieces of half a row. The thread that copies a piece decodes it,
// so no barrier comes between.
template <class K, int rows, int threads>
struct PackedSlab {
    using Index = typename K::Index;
    static constexpr int bits = K::bits, pieces = 2 * rows, piece_bytes = 4 * bits;
    static constexpr int copy_bytes = piece_bytes < 16 ? piece_bytes : 16, per_word = 32 / bits;
    static constexpr int bytes = pieces * (piece_bytes + 8);
    static constexpr bool one_group = K::groups == 1 || K::group % 32 == 0; // in each piece

    template <class F>
    static INGOT_DEVICE void each_piece(int thread, Index slab, F f)
    {
#pragma unroll
        for (int first = 0; first < pieces; first += threads)
            if (first + threads <= pieces || first + thread < pieces)
                f(first + thread, slab * SLAB_DEPTH + thread % 2 * 32);
    }

    template <class Tile>
    static INGOT_DEVICE RowScales<K> scales_of(const K &k, const Tile &tile, int piece)
    {
        const Index row = tile.b_row(piece / 2);
        if constexpr (K::has_zeros)
            return {k.b_scales(tile.batch, row), k.b_zeros(tile.batch, row)};
        else
            return {k.b_scales(tile.batch, row), nullptr};
    }

    template <class Tile>
    static INGOT_DEVICE void copy(const K &k, const Tile &tile, uint32_t to, int thread, Index slab)
    {
        each_piece(thread, slab, [&](int piece, Index column) {
            const uint32_t *codes =
                k.b_codes(tile.batch, tile.b_row(piece / 2)) + column / per_word;
#pragma unroll
            for (int at = 0; at < piece_bytes; at += copy_bytes)
                cp_async<copy_bytes>(to + piece * piece_bytes + at, codes + at / 4,
                                     K::depth % SLAB_DEPTH == 0 ||
                                         column + at * 8 / bits < K::depth);
            if constexpr (one_group) {
                const RowScales<K> row = scales_of(k, tile, piece);
                const uint32_t factors = to + pieces * piece_bytes + 8 * piece;
                cp_async<4>(factors, row.scales + row.group_of(column));
                if constexpr (K::has_zeros)
                    cp_async<4>(factors + 4, row.zeros + row.group_of(column));
            }
        });
    }

    template <class Tile>
    static INGOT_DEVICE void decode(const K &k, const Tile &tile, char *to, const char *from,
                                    int thread, Index slab)
    {
        each_piece(thread, slab, [&](int piece, Index column) {
            const auto words =
                load_chunk<bits>(reinterpret_cast<const uint32_t *>(from) + piece * bits);
            const float2 factors =
                reinterpret_cast<const float2 *>(from + pieces * piece_bytes)[piece];
            const float shift = middle_code<bits> - factors.y;
            const RowScales<K> row = scales_of(k, tile, piece);
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++) {
                float weights[8];
                EACH_LANE(8)
                {
                    const int i = 8 * chunk + lane, within = i % per_word;
                    const uint32_t word = words[i / per_word];
                    const float2 pair = unpack2<f16>(code_pair<K, f16>(word, within / 2));
                    const float centered = (i % 2 ? pair.y : pair.x) * (1 / code_unit<K, f16>);
                    weights[lane] = one_group
                                        ? (K::has_zeros ? centered + shift : centered) * factors.x
                                        : row.weight(word, column + i - within, within);
                }
                char *place = to + slab_offset(piece / 2, piece % 2 * 4 + chunk);
                store_chunk(reinterpret_cast<typename K::Element *>(place), weights);
            }
        });
    }
};
