// Products of some dozens of rows with a quantized weight, whose time is that of reading its codes.
//
// The activations are too many to lie whole in shared memory, as they do in gemv, so they pass
// through the ring with the codes. Four spare warps give up their registers, and one fills it.
//
//   wgmma     does the products, else mma, which is quicker for the fewest rows
//   strips    with mma, each warp multiplies this many by the activations that it has loaded once
//   warps_k   this many warps divide each stage's columns
//   run       so many columns share a scale
//   span      so many of a run are summed before it is applied
//   split     this many blocks divide k, and each finishes a share of the tile
//   early     the weights fill the ring before grid_wait()
#pragma once

#include "block.cuh"
#include "gemv_tiled_sums.cuh"
#include "product_tile.cuh"
#include "storage.cuh"

namespace gemv_tiled_detail
{

// The warps that compute.
template <class K>
struct Team {
    static constexpr int threads = K::threads - 128;

    INGOT_DEVICE static void meet() { barrier_sync(1, threads); }
};

template <class K>
class Block
{
    using G = Geometry<K>;
    using Index = typename K::Index;
    using Sums = Either<K::wgmma, GroupSums<K>, StripSums<K>>;
    static_assert(sizeof(typename G::Shared) <= K::shared_bytes);

    const K &k;
    typename G::Shared &shared = *reinterpret_cast<typename G::Shared *>(shared_memory());
    const int lane = threadIdx.x % 32, warp = warp_index<K>(), part = blockIdx.x % K::split;
    const ProductTile<K> tile{blockIdx.x / K::split};
    const int first_step = part * G::steps / K::split;
    const int steps =
        G::steps % K::split ? (part + 1) * G::steps / K::split - first_step : G::steps / K::split;

    INGOT_DEVICE uint32_t full(int stage) const { return shared_address(&shared.full[stage]); }
    INGOT_DEVICE uint32_t empty(int stage) const { return shared_address(&shared.empty[stage]); }

    INGOT_DEVICE void set_up() const
    {
        if (threadIdx.x < K::stages) {
            mbarrier_init(full(threadIdx.x), 1 + 32);
            mbarrier_init(empty(threadIdx.x), G::warps);
        }
        if (threadIdx.x == 0)
            mbarrier_init(shared_address(&shared.summed), 1);
        if (threadIdx.x == Team<K>::threads) {
            tma_prefetch_map(k.map_b);
            tma_prefetch_map(k.map_a);
        }
        mbarrier_init_fence();
        __syncthreads();
    }

    // Where a block's weights are.
    struct Source {
        const TensorMap *map;
        int layer;
        const float *factors[2];
    };
    static constexpr int step_elements = SLAB_ROW_BYTES / (has_plain_bytes<K> ? 1 : 4);

    // Rows of factors are not aligned as the copy engine needs.
    INGOT_DEVICE void request_factors(const Source &from, int stage, int step) const
    {
        constexpr int runs = G::runs, rows = 32 / runs;
        const int run = lane % runs, own_rows = min(K::n - tile.column, Index(K::tile_n));
        const int at = lane / runs * K::groups +
                       RowScales<K>::group_of((first_step + step) * G::stage_depth + run * K::run);
#pragma unroll
        for (int first = 0; first < K::tile_n; first += rows) {
            const int row = first + lane / runs;
#pragma unroll
            for (int array = 0; array <= K::has_zeros; array++)
                if (K::tile_n % rows == 0 || row < K::tile_n)
                    cp_async<4>(shared_address(&shared.ring.factors[stage][row][array][run]),
                                from.factors[array] + at + first * K::groups,
                                K::n % K::tile_n == 0 || row < own_rows);
        }
        cp_async_arrive(full(stage));
    }

    INGOT_DEVICE void request_weights(const Source &from, int stage, int step) const
    {
        if (elect()) {
            mbarrier_arrive_expect(full(stage),
                                   sizeof shared.ring.codes[0] + sizeof shared.ring.activations[0]);
            tma_load<EVICT_FIRST>(shared_address(shared.ring.codes[stage]), from.map, full(stage),
                                  (first_step + step) * step_elements, tile.column, from.layer);
        }
        request_factors(from, stage, step);
    }

    template <class Box>
    INGOT_DEVICE void request_activations(const Box &box, int stage, int step) const
    {
        if (!elect())
            return;
#pragma unroll
        for (int slab = 0; slab < G::slabs; slab++)
            box.load(shared_address(shared.ring.activations[stage][slab]), full(stage),
                     (first_step + step) * G::slabs + slab);
    }

    // All that the first spare warp does.
    INGOT_DEVICE void produce() const
    {
        if constexpr (!K::early)
            grid_wait();

        const int filled = min(steps, int(K::stages));
        Source from = {k.b_map(tile.batch), k.b_layer(tile.batch)};

        from.factors[0] = k.b_scales(tile.batch, tile.column);
        if constexpr (K::has_zeros)
            from.factors[1] = k.b_zeros(tile.batch, tile.column);
#pragma unroll 1
        for (int step = 0; step < filled; step++)
            request_weights(from, step, step);
        if constexpr (K::early)
            grid_wait();

        const auto box = a_box(k, tile.batch, tile.row);
#pragma unroll 1
        for (int step = 0; step < filled; step++)
            request_activations(box, step, step);
#pragma unroll 1
        for (unsigned step = K::stages; step < steps; step++) {
            mbarrier_wait(empty(step % K::stages), (step / K::stages - 1) % 2);
            request_weights(from, step % K::stages, step);
            request_activations(box, step % K::stages, step);
        }
        cp_async_commit();
        cp_async_wait<0>();
    }

    INGOT_DEVICE void multiply(Sums &sums) const
    {
        int stage = 0, phase = 0;
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            mbarrier_wait(full(stage), phase);
            sums.add_stage(stage);
            __syncwarp();
            if (lane == 0)
                mbarrier_arrive(empty(stage));
            if (++stage == K::stages)
                stage = 0, phase ^= 1;
        }
    }

    // Block `part` finishes units part, part + split and so on.
    INGOT_DEVICE int own_units() const
    {
        return (G::units - part + K::split - 1) / K::split;
    }

    // Adds up the warps' sums of each unit, and hands them to the block that finishes it.
    INGOT_DEVICE void exchange() const
    {
        const uint32_t summed = shared_address(&shared.summed);

        if (threadIdx.x == 0)
            mbarrier_arrive_expect(summed, K::split * own_units() * 32 * sizeof(float4));
        cluster_wait();
#pragma unroll
        for (int first = 0; first < G::units; first += G::warps) {
            const unsigned unit = first + warp;
            if (G::units % G::warps != 0 && unit >= G::units)
                break;

            float4 total = shared.sums.of_warps[0][unit][lane];
#pragma unroll
            for (int i = 1; i < K::warps_k; i++) {
                const float4 more = shared.sums.of_warps[i][unit][lane];
                total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
            }

            const float4 &place = shared.sums.of_blocks[part][unit / K::split][lane];
            cluster_store_async(cluster_address(shared_address(&place), unit % K::split), total,
                                cluster_address(summed, unit % K::split));
        }
        mbarrier_wait(summed, 0);
    }

    // The epilogue's items are eight columns of one row. A unit has 16.
    static constexpr int items = 16 * G::own_units;

    INGOT_DEVICE unsigned unit_of(unsigned item) const
    {
        return item / 16 * K::split + part;
    }
    INGOT_DEVICE Index row_of(unsigned item) const
    {
        return tile.row + int(unit_of(item) / G::tile_strips * 8) + token_in<K>(item % 16 / 2);
    }
    INGOT_DEVICE Index column_of(unsigned item) const
    {
        return tile.column + int(unit_of(item) % G::tile_strips * 16 + item % 2 * 8);
    }

    INGOT_DEVICE void load(Epilogue<K> &epilogue, unsigned item) const
    {
        if (unit_of(item) < G::units) {
            epilogue.load_weights(k, tile.batch, row_of(item), column_of(item));
            epilogue.load_inputs(k, tile.batch, row_of(item), column_of(item));
        }
    }

    // The parts' sums are added in order.
    INGOT_DEVICE void finish(const Epilogue<K> &epilogue, unsigned item) const
    {
        const int token = item % 16 / 2, within = token / 2 * 4 + item % 2 * 2 + token % 2;
        float total[8];
#pragma unroll
        for (int i = 0; i < (K::split > 1 ? K::split : K::warps_k); i++) {
            const float *from =
                reinterpret_cast<const float *>(K::split > 1 ? shared.sums.of_blocks[i][item / 16]
                                                             : shared.sums.of_warps[i][item / 16]);
            EACH_LANE(8) total[lane] = from[within + 16 * lane] + (i ? total[lane] : -0.f);
        }
        epilogue.finish(k, tile.batch, row_of(item), column_of(item), total);
    }

    INGOT_DEVICE void compute() const
    {
        const Share<K> share(shared.ring, warp);
        Sums sums(share);
        Epilogue<K> epilogue;

        grid_wait();
        multiply(sums);
        Team<K>::meet(); // the sums take the ring's place
        if constexpr (K::split > 1)
            cluster_arrive_relaxed();
        sums.publish(shared.sums.of_warps[share.part]);
        load(epilogue, threadIdx.x);
        Team<K>::meet();
        if constexpr (K::split > 1)
            exchange();
        each_item<Team<K>, items, 1>([&](unsigned item) {
            if (items > Team<K>::threads && item >= Team<K>::threads)
                load(epilogue, item);
            if (G::units % K::split == 0 || unit_of(item) < G::units)
                finish(epilogue, item);
        });
    }

  public:
    INGOT_DEVICE explicit Block(const K &k) : k(k) {}

    INGOT_DEVICE void run() const
    {
        grid_trigger();
        if (is_dead(k, tile.batch, tile.row))
            return;
        set_up();
        if (warp < G::warps) {
            registers_grow<K::registers>();
            compute();
        } else {
            registers_shrink<32>();
            if (warp == G::warps)
                produce();
        }
    }
};

} // namespace gemv_tiled_detail

template <class K>
INGOT_DEVICE void gemv_tiled(const K &k)
{
    gemv_tiled_detail::Block<K>(k).run();
}
