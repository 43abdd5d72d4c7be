// Attention for many rows, where throughput is what counts. A block takes `tile_rows` rows, an
// equal share for each warp, and passes the keys and values through shared memory `tile_keys` at a
// time, in a ring of `stages`. It stops at the last key that any of its rows can see.
#pragma once

#include "attention.cuh"

namespace attention
{

template <class K>
struct Tiled {
    using Index = typename K::Index;
    using Element = typename K::Element;
    static constexpr int warps = K::warps, warp_rows = K::tile_rows / warps;
    static constexpr int row_tiles = warp_rows / 16, key_tiles = K::tile_keys / 8;
    static constexpr int slabs = Tile<K>::slabs, columns = (K::value_size + 15) / 16 * 16;

    // In chunks. Keys are read two rows of four chunks at a time, and values eight rows of one.
    static constexpr int key_pitch = (slabs | 1) * 4, value_pitch = columns / 8 + 1;

    struct Stage {
        uint4 keys[K::tile_keys][key_pitch];
        uint4 values[K::tile_keys][value_pitch];
    };

    // Once the keys are done, each warp turns its results around here to store whole rows.
    struct Results {
        float rows[16][columns + 8];
    };

    const K &k;
    Stage *const ring = reinterpret_cast<Stage *>(shared_memory());
    const int lane = threadIdx.x % 32, warp = warp_index<K>(), first_row = warp * warp_rows;
    Tile<K> tile{blockIdx.x};
    Softmax<K, columns> softmax[row_tiles];

    INGOT_DEVICE explicit Tiled(const K &kernel) : k(kernel) {}

    // Fills `chunks` of each row of a tile: the operand's `real` ones for keys below `end`, and
    // zeros for the rest.
    template <int chunks, int real, int pitch, class Address>
    INGOT_DEVICE static void copy(uint4 (&to)[K::tile_keys][pitch], Index first, Index end,
                                  Address address)
    {
        each_item<K, K::tile_keys * chunks, 16>([&](unsigned item) {
            const int row = item / chunks, chunk = item % chunks;
            const bool wanted = first + row < end && chunk < real;
            const void *from = wanted ? address(first + row, chunk) : nullptr;

            cp_async(shared_address(&to[row][chunk]), from, K::padded ? from != nullptr : wanted);
        });
    }

    INGOT_DEVICE void request(Index step, Index end) const
    {
        Stage &stage = ring[unsigned(step) % K::stages];
        const Index first = step * K::tile_keys;

        if (first < end) {
            copy<4 * slabs, K::k_chunks>(stage.keys, first, end, [&](Index key, int chunk) {
                return k.k_address(tile.batch, tile.kv_head, key, chunk);
            });
            copy<columns / 8, K::v_chunks>(stage.values, first, end, [&](Index key, int chunk) {
                return k.v_address(tile.batch, tile.kv_head, key, chunk);
            });
        }
        cp_async_commit();
    }

    INGOT_DEVICE void add_values(const Stage &stage,
                                 const uint32_t (&weights)[row_tiles][key_tiles / 2][4])
    {
#pragma unroll
        for (int step = 0; step < key_tiles / 2; step++) {
#pragma unroll
            for (int j = 0; j < columns / 8; j += 2) {
                uint32_t b[4];
                ldmatrix<true>(b,
                               shared_address(&stage.values[16 * step + lane % 16][j + lane / 16]));
#pragma unroll
                for (int r = 0; r < row_tiles; r++) {
                    mma<Element>(softmax[r].sums[j], weights[r][step], b[0], b[1]);
                    mma<Element>(softmax[r].sums[j + 1], weights[r][step], b[2], b[3]);
                }
            }
        }
    }

    INGOT_DEVICE void pass(const Stage &stage, Index first)
    {
        Adjustment<K, K::tile_keys> adjustment[row_tiles];
        float scores[row_tiles][key_tiles][4] = {};
        uint32_t weights[row_tiles][key_tiles / 2][4];

#pragma unroll
        for (int r = 0; r < row_tiles; r++)
            adjustment[r].load(k, tile, first_row + 16 * r, first);
#pragma unroll
        for (int i = 0; i < slabs * key_tiles; i++) {
            const int slab = i / key_tiles, part = i % key_tiles;
            const uint4 key = stage.keys[8 * part + lane / 4][4 * slab + lane % 4];
#pragma unroll
            for (int r = 0; r < row_tiles; r++)
                softmax[r].score(scores[r][part], slab, key);
        }
#pragma unroll
        for (int r = 0; r < row_tiles; r++) {
            const int row = first_row + 16 * r;
            adjustment[r].apply(scores[r], tile, row, first, first + K::tile_keys <= tile.end(row));
            softmax[r].weigh(scores[r], weights[r], K::keys <= K::tile_keys);
        }
        add_values(stage, weights);
    }

    INGOT_DEVICE void store(int r) const
    {
        Results &results = reinterpret_cast<Results *>(ring)[warp];
        const auto &s = softmax[r];

#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float factor = normalizer(s.row_total(half));
#pragma unroll
            for (int j = 0; j < columns / 8; j++)
                *reinterpret_cast<float2 *>(
                    &results.rows[lane / 4 + 8 * half][8 * j + lane % 4 * 2]) = {
                    s.sums[j][2 * half] * factor, s.sums[j][2 * half + 1] * factor};
        }
        __syncwarp();
#pragma unroll
        for (int base = 0; base < 16 * K::value_size / 4; base += 32) {
            const int row = (base + lane) / (K::value_size / 4);
            const int column = (base + lane) % (K::value_size / 4) * 4;
            const float4 v = *reinterpret_cast<const float4 *>(&results.rows[row][column]);
            const float values[4] = {v.x, v.y, v.z, v.w};

            if (tile.has(first_row + 16 * r + row))
                tile.store(k, first_row + 16 * r + row, column, values);
        }
        __syncwarp();
    }

    INGOT_DEVICE void run()
    {
        grid_trigger();
        grid_wait();
        tile.load_bounds(k);
#pragma unroll
        for (int r = 0; r < row_tiles; r++)
            softmax[r].load_queries(k, tile, first_row + 16 * r);

        const Index end = tile.end(K::tile_rows - 1);
        const Index own_end = tile.has(first_row) ? tile.end(first_row + warp_rows - 1) : 0;
#pragma unroll
        for (int step = 0; step < K::stages - 1; step++)
            request(step, end);
#pragma unroll 1
        for (Index step = 0; step * K::tile_keys < end; step++) {
            cp_async_wait<K::stages - 2>();
            __syncthreads();
            request(step + K::stages - 1, end);
            if (step * K::tile_keys < own_end)
                pass(ring[unsigned(step) % K::stages], step * K::tile_keys);
        }
        __syncthreads();
#pragma unroll
        for (int r = 0; r < row_tiles; r++)
            store(r);
    }
};

} // namespace attention

template <class K>
INGOT_DEVICE void attention_tiled(const K &k)
{
    attention::Tiled<K>(k).run();
}
