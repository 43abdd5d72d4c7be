// The operands of attention_split, as one warp holds them in registers, and their products.
//
// Lane l holds chunks l % 4, l % 4 + 4, ... of each query and key. A sum over the head may run in
// any order, so they serve as fragments just as they were loaded.
#pragma once

#include "attention.cuh"
#include "tf32_fragment.cuh"

namespace attention
{

// clang-format off
template <bool codes> struct Loaded { using Chunk = uint4; };
template <> struct Loaded<true> { using Chunk = uint2; };
// clang-format on

// Only a `padded` operand has chunks with no address.
template <class K, class Chunk>
INGOT_DEVICE Chunk chunk_at(const void *address)
{
    return !K::padded || address ? *static_cast<const Chunk *>(address) : Chunk{};
}

// Of 16 bits.
template <class K>
struct HeldQueries {
    using Element = typename K::Element;
    static constexpr int row_tiles = K::tile_rows / 16, slabs = (K::size + SLAB - 1) / SLAB;

    const int lane = threadIdx.x % 32;
    uint32_t queries[row_tiles][2 * slabs][4];

    INGOT_DEVICE void load_queries(const K &k, const Tile<K> &tile)
    {
#pragma unroll
        for (int i = 0; i < 2 * row_tiles * slabs; i++) {
            const int band = i / slabs, slab = i % slabs, half = band % 2;
            const int row = 8 * band + lane / 4, chunk = 4 * slab + lane % 4;
            auto &fragments = queries[band / 2];
            uint4 v = {};

            if (chunk < K::q_chunks && 8 * band < LIVE_ROWS<K>)
                v = chunk_at<K, uint4>(
                    k.q_address(tile.batch, tile.head(row), tile.query(row), chunk));
            fragments[2 * slab][half] = v.x;
            fragments[2 * slab][half + 2] = v.y;
            fragments[2 * slab + 1][half] = v.z;
            fragments[2 * slab + 1][half + 2] = v.w;
        }
    }

    // A fragment takes its words from two loads. Left as copies, they are made again for each
    // product; an operation, even one that changes nothing, puts them in place once.
    INGOT_DEVICE void settle_queries()
    {
#pragma unroll
        for (int i = 0; i < row_tiles * slabs * 8; i++) {
            uint32_t &word = queries[i / (slabs * 8)][i / 4 % (2 * slabs)][i % 4];
            word = mul2<Element>(word, pack2<Element>(1, 1));
        }
    }
};

// Of 16 bits. Codes stay as they are until they are used, so twice as many can be in flight.
template <class K, bool floats = is_same<typename K::Element, float>>
struct Operands : HeldQueries<K> {
    using Index = typename K::Index;
    using Element = typename K::Element;
    using KeyChunk = typename Loaded<keys_are_codes<K>()>::Chunk;
    using ValueChunk = typename Loaded<values_are_codes<K>()>::Chunk;
    using Base = HeldQueries<K>;
    using Base::lane, Base::queries, Base::row_tiles, Base::slabs;
    static constexpr int key_tiles = K::warp_keys / 8, value_slabs = K::tile_values / SLAB;

    KeyChunk keys[key_tiles][slabs];
    ValueChunk values[key_tiles][value_slabs];

    INGOT_DEVICE void load_keys(const K &k, const Tile<K> &tile, Index first, Index end)
    {
#pragma unroll
        for (int i = 0; i < key_tiles * slabs; i++) {
            const Index key = first + i / slabs * 8 + lane / 4;
            const int chunk = i % slabs * 4 + lane % 4;
            KeyChunk &to = keys[i / slabs][i % slabs];

            to = {};
            if (key < end && chunk < K::k_chunks)
                to = chunk_at<K, KeyChunk>(k.k_address(tile.batch, tile.kv_head, key, chunk));
        }
    }

    INGOT_DEVICE void load_values(const K &k, const Tile<K> &tile, int column, Index first,
                                  Index end)
    {
#pragma unroll
        for (int i = 0; i < key_tiles * value_slabs; i++) {
            const Index key = first + i / value_slabs * 8 + lane / 4;
            const int chunk = column / 8 + i % value_slabs * 4 + lane % 4;
            ValueChunk &to = values[i / value_slabs][i % value_slabs];

            to = {};
            if (key < end && chunk < K::v_chunks)
                to = chunk_at<K, ValueChunk>(k.v_address(tile.batch, tile.kv_head, key, chunk));
        }
    }

    INGOT_DEVICE void score(int row_tile, float (&scores)[key_tiles][4]) const
    {
#pragma unroll
        for (int i = 0; i < 2 * slabs * key_tiles; i++) {
            const int step = i / key_tiles;
            const uint4 &key = widened<Element>(keys[i % key_tiles][step / 2]);
            mma<Element>(scores[i % key_tiles], queries[row_tile][step], step % 2 ? key.z : key.x,
                         step % 2 ? key.w : key.y);
        }
    }

    // Transposing word j of each lane's chunk makes a fragment whose product leaves that lane with
    // columns 2j and 2j + 1 of the same chunk.
    INGOT_DEVICE void add_values(const uint32_t (&weights)[row_tiles][key_tiles / 2][4],
                                 Softmax<K, K::tile_values> (&softmax)[row_tiles]) const
    {
#pragma unroll
        for (int step = 0; step < key_tiles / 2; step++) {
#pragma unroll
            for (int j = 0; j < 4 * value_slabs; j++) {
                uint32_t b[2];
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const uint4 &v = widened<Element>(values[2 * step + half][j / 4]);
                    const uint32_t word = j % 4 == 0   ? v.x
                                          : j % 4 == 1 ? v.y
                                          : j % 4 == 2 ? v.z
                                                       : v.w;
                    b[half] = movmatrix(word);
                }
#pragma unroll
                for (int r = 0; r < row_tiles; r++)
                    mma<Element>(softmax[r].sums[j], weights[r][step], b[0], b[1]);
            }
        }
    }

    // Puts this lane's sums for one of its two rows in the order of the columns.
    INGOT_DEVICE void store_row(float4 *row, const float (*sums)[4], int half) const
    {
#pragma unroll
        for (int j = 0; j < K::tile_values / 8; j += 2)
            row[j / 4 * 8 + lane % 4 * 2 + j % 4 / 2] = {sums[j][2 * half], sums[j][2 * half + 1],
                                                         sums[j + 1][2 * half],
                                                         sums[j + 1][2 * half + 1]};
    }
};

// Of f32, for one tile of rows. No instruction transposes floats, so the values are loaded as their
// fragments want them: lane l has chunks l / 4, l / 4 + 8, ... of keys 2 * (l % 4) and the next.
template <class K>
struct Operands<K, true> {
    using Index = typename K::Index;
    using Fragment = Tf32Fragment<K::passes>;
    using Chunk = float[8];
    static constexpr int key_tiles = K::warp_keys / 8, bands = (LIVE_ROWS<K> + 7) / 8;
    static constexpr int slabs = (K::size + SLAB - 1) / SLAB, value_slabs = K::tile_values / 64;
    static_assert(K::tile_rows == 16 && K::tile_values % 64 == 0);

    const int lane = threadIdx.x % 32;
    Chunk queries[2][slabs] = {}, keys[key_tiles][slabs], values[key_tiles][2][value_slabs];

    INGOT_DEVICE static void clear(Chunk &chunk) { EACH_LANE(8) chunk[lane] = 0; }

    INGOT_DEVICE void load_queries(const K &k, const Tile<K> &tile)
    {
#pragma unroll
        for (int i = 0; i < bands * slabs; i++) {
            const int row = i / slabs * 8 + lane / 4, chunk = i % slabs * 4 + lane % 4;
            if (chunk < K::q_chunks)
                k.q_values(tile.batch, tile.head(row), tile.query(row), chunk,
                           queries[i / slabs][i % slabs]);
        }
    }

    INGOT_DEVICE void settle_queries() {}

    INGOT_DEVICE void load_keys(const K &k, const Tile<K> &tile, Index first, Index end)
    {
#pragma unroll
        for (int i = 0; i < key_tiles * slabs; i++) {
            const Index key = first + i / slabs * 8 + lane / 4;
            const int chunk = i % slabs * 4 + lane % 4;
            Chunk &to = keys[i / slabs][i % slabs];

            clear(to);
            if (key < end && chunk < K::k_chunks)
                k.k_values(tile.batch, tile.kv_head, key, chunk, to);
        }
    }

    INGOT_DEVICE void load_values(const K &k, const Tile<K> &tile, int column, Index first,
                                  Index end)
    {
#pragma unroll
        for (int i = 0; i < 2 * key_tiles * value_slabs; i++) {
            const int slab = i % value_slabs, odd = i / value_slabs % 2, step = i / value_slabs / 2;
            const Index key = first + 8 * step + lane % 4 * 2 + odd;
            const int chunk = column / 8 + 8 * slab + lane / 4;
            Chunk &to = values[step][odd][slab];

            clear(to);
            if (key < end && chunk < K::v_chunks)
                k.v_values(tile.batch, tile.kv_head, key, chunk, to);
        }
    }

    // Of two elements of each lane's chunk.
    INGOT_DEVICE Fragment query_fragment(int slab, int at)
    {
#pragma unroll
        for (int i = 0; i < 2 * bands; i++) // or their cut parts would be kept for the next pass
            keep(queries[i / 2][slab][at + i % 2]);

        const float *upper = queries[0][slab] + at, *lower = queries[1][slab] + at;
        return Fragment::of(upper[0], lower[0], upper[1], lower[1]);
    }

    INGOT_DEVICE void score(int, float (&scores)[key_tiles][4])
    {
        using Flat = float[4 * key_tiles];
#pragma unroll
        for (int slab = 0; slab < slabs; slab++) {
            Fragment::add_short_sum(reinterpret_cast<Flat &>(scores), [&](Flat &flat) {
                auto &sums = reinterpret_cast<float(&)[key_tiles][4]>(flat);
#pragma unroll
                for (int at = 0; at < 8; at += 2) {
                    const Fragment a = query_fragment(slab, at);
#pragma unroll
                    for (int i = 0; i < key_tiles; i++)
                        a.chain(sums[i], Fragment::of(keys[i][slab][at], keys[i][slab][at + 1]));
                }
            });
        }
    }

    // Product j takes element j of each lane's chunk.
    INGOT_DEVICE void add_values(const uint32_t (&weights)[1][key_tiles][4],
                                 Softmax<K, K::tile_values> (&softmax)[1]) const
    {
        static_assert(K::warp_keys <= 32);
        Fragment a[key_tiles];

#pragma unroll
        for (int step = 0; step < key_tiles; step++)
            a[step].cut(weights[0][step]);
#pragma unroll
        for (int j = 0; j < 8 * value_slabs; j++) {
            Fragment::add_short_sum(softmax[0].sums[j], [&](float(&sums)[4]) {
#pragma unroll
                for (int step = 0; step < key_tiles; step++)
                    a[step].chain(sums, Fragment::of(values[step][0][j / 8][j % 8],
                                                     values[step][1][j / 8][j % 8]));
            });
        }
    }

    // So a lane has the sums of chunks 2 * (l % 4) and the next.
    INGOT_DEVICE void store_row(float4 *row, const float (*sums)[4], int half) const
    {
#pragma unroll
        for (int i = 0; i < 4 * value_slabs; i++) {
            const int j = i / 4 * 8 + i % 2 * 4, at = 2 * half + i / 2 % 2;
            row[i / 4 * 16 + lane % 4 * 4 + i % 4] = {sums[j][at], sums[j + 1][at], sums[j + 2][at],
                                                      sums[j + 3][at]};
        }
    }
};

} // namespace attention
