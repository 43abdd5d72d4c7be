// For families that deal a tile's keys, `warp_keys` at a time, to a block's warps and to the
// `splits` blocks of its cluster: each warp's share, and how their partial results become one.
#pragma once

#include "attention.cuh"
#include "ptx_sm90.cuh"

namespace attention
{

// One row's result over some of the keys, in shared memory. The odd size in 16-byte units spreads
// neighbouring rows over the banks.
template <int columns>
struct Partial {
    float4 sums[columns / 4];
    float4 header; // x is the peak and y the total
};

// `width` columns of a row, merged from `count` partial results that lie `stride` apart.
template <int width>
struct Merged {
    float peak, total = 0, sums[width] = {};

    template <class K, int count, int stride, int columns>
    INGOT_DEVICE void gather(const Partial<columns> *parts, int column)
    {
        peak = HIDDEN;
#pragma unroll
        for (int p = 0; p < count; p++)
            peak = fmaxf(peak, parts[p * stride].header.x);
#pragma unroll
        for (int p = 0; p < count; p++) {
            const Partial<columns> &part = parts[p * stride];
            const float factor = weight<K>(part.header.x, finite_peak(peak));

            total += factor * part.header.y;
#pragma unroll
            for (int i = 0; i < width; i += 4) {
                const float4 v = part.sums[(column + i) / 4];
                sums[i] += factor * v.x;
                sums[i + 1] += factor * v.y;
                sums[i + 2] += factor * v.z;
                sums[i + 3] += factor * v.w;
            }
        }
    }
};

// A block takes `tile_rows` rows and `tile_values` columns of the result. Until its warps publish
// their parts, the first `borrowed` bytes of shared memory are the family's.
template <class K, int borrowed = 0>
struct Dealt {
    using Index = typename K::Index;
    using Part = Partial<K::tile_values>;
    static constexpr int warps = K::warps;
    static constexpr int value_tiles = (K::value_size + K::tile_values - 1) / K::tile_values;
    static constexpr int pass_keys = K::splits * warps * K::warp_keys;
    static constexpr int live_rows = LIVE_ROWS<K>;
    static constexpr int owned_rows = (live_rows + K::splits - 1) / K::splits;
    static constexpr int width =
        !K::has_epilogue && live_rows * K::tile_values / 4 <= K::threads ? 4 : 8;
    static constexpr int row_items = K::tile_values / width;

    struct Shared {
        union {
            Part of_warps[warps][live_rows];
            char family[borrowed ? borrowed : 1];
        };
        Part of_blocks[K::splits > 1 ? K::splits : 1][K::splits > 1 ? owned_rows : 1];
        uint64_t arrived;
    };

    const K &k;
    Shared &shared = *reinterpret_cast<Shared *>(shared_memory());
    const int lane = threadIdx.x % 32, warp = warp_index<K>();
    const int rank = blockIdx.x % K::splits;
    const int first_column = blockIdx.x / K::splits % value_tiles * K::tile_values;
    Tile<K> tile{blockIdx.x / K::splits / value_tiles};

    INGOT_DEVICE explicit Dealt(const K &kernel) : k(kernel) {}

    // Of this warp's keys, within a pass.
    INGOT_DEVICE int own_key() const { return (warp * K::splits + rank) * K::warp_keys; }

    template <class Sums, class Operands>
    INGOT_DEVICE void publish(const Sums *softmax, const Operands &operands) const
    {
#pragma unroll
        for (int i = 0; i < (live_rows + 7) / 8; i++) {
            const auto &s = softmax[i / 2];
            const int half = i % 2, row = 8 * i + lane / 4;
            const float total = s.row_total(half);

            if (row >= live_rows)
                continue;
            Part &part = shared.of_warps[warp][row];
            if (lane % 4 == 0)
                part.header = {s.peak[half], total, 0, 0};
            operands.store_row(part.sums, s.sums, half);
        }
    }

    INGOT_DEVICE void finish(int row, int column, Merged<width> &merged) const
    {
        const float factor = normalizer(k, tile, row, merged.peak, merged.total);
#pragma unroll
        for (int i = 0; i < width; i++)
            merged.sums[i] *= factor;
        if (!tile.has(row) || first_column + column >= K::value_size)
            return;
        if constexpr (K::has_epilogue)
            k.finish(tile.result_row(row), (first_column + column) / 8, merged.sums);
        else
            store_chunk(tile.output(k, row) + first_column + column, merged.sums);
    }

    // In a cluster, row r is finished by block r % splits, to which the others send their parts.
    INGOT_DEVICE int own_rows() const
    {
        return (live_rows - rank + K::splits - 1) / K::splits;
    }

    INGOT_DEVICE void expect_parts() const
    {
        const uint32_t barrier = shared_address(&shared.arrived);
        if (threadIdx.x == 0) {
            mbarrier_init(barrier, 1);
            mbarrier_arrive_expect(barrier, own_rows() * K::splits * int(sizeof(Part)));
            mbarrier_init_fence();
        }
        __syncwarp();
        cluster_arrive_relaxed();
        cluster_wait();
    }

    INGOT_DEVICE void send(int row, int column, const Merged<width> &merged) const
    {
        const Part &part = shared.of_blocks[rank][row / K::splits];
        const auto remote = [&](const void *p) {
            return cluster_address(shared_address(p), row % K::splits);
        };
        const float *sums = merged.sums;

#pragma unroll
        for (int i = 0; i < width; i += 4)
            cluster_store_async(remote(&part.sums[(column + i) / 4]),
                                float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]},
                                remote(&shared.arrived));
        if (column == 0)
            cluster_store_async(remote(&part.header), float4{merged.peak, merged.total, 0, 0},
                                remote(&shared.arrived));
    }

    INGOT_DEVICE void merge_warps() const
    {
        each_item<K, live_rows * row_items, 1>([&](unsigned item) {
            const int row = item / row_items, column = item % row_items * width;
            Merged<width> merged;

            merged.template gather<K, warps, live_rows>(&shared.of_warps[0][row], column);
            if constexpr (K::splits > 1)
                send(row, column, merged);
            else
                finish(row, column, merged);
        });
    }

    INGOT_DEVICE void merge_blocks() const
    {
        each_item<K, owned_rows * row_items, 1>([&](unsigned item) {
            const int slot = item / row_items, column = item % row_items * width;
            Merged<width> merged;

            if (slot >= own_rows())
                return;
            mbarrier_wait(shared_address(&shared.arrived), 0);
            merged.template gather<K, K::splits, owned_rows>(&shared.of_blocks[0][slot], column);
            finish(slot * K::splits + rank, column, merged);
        });
    }

    // Waits for the kernels before, unless the tile is not needed.
    INGOT_DEVICE bool begin()
    {
        grid_trigger();
        if (!tile.is_needed(k))
            return false;
        if constexpr (K::splits > 1)
            expect_parts();
        grid_wait();
        tile.load_bounds(k);
        return true;
    }

    template <class Sums, class Operands>
    INGOT_DEVICE void merge(const Sums *softmax, const Operands &operands) const
    {
        if constexpr (borrowed > 0)
            __syncthreads();
        publish(softmax, operands);
        __syncthreads();
        merge_warps();
        if constexpr (K::splits > 1)
            merge_blocks();
    }
};

} // namespace attention
