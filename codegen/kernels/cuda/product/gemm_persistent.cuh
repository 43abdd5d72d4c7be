// A product of many tiles. Blocks stay resident and take tiles in turn. One warpgroup feeds a ring
// of slabs, across the tiles' boundaries; the other `warpgroups` multiply and finish.
//
//   alternate     each has tiles of its own, and finishes one while the other multiplies;
//                 otherwise they divide each tile's rows
//   pair          this many blocks, one above the other, each load a share of `b` for both
//   resident      a block keeps to one column of tiles, and loads its `b` once
//   prefetch      the blocks first bring all of `b` into L2
//   permuted      the rows of `b` are so ordered that a thread's sums are neighbouring columns
//   backwards     tiles go from the last, whose rows of `a` the kernel before has left in L2
//   lookahead     the epilogue loads this many strips of 32 columns ahead
//   tabled        its weights wait in shared memory instead
//   staged        results leave by TMA, through a ring of this many strips; 0 stores them directly
//   cut_1, cut_2  columns where the epilogue changes, or n; each stretch gets its own code
#pragma once

#include "register_epilogue.cuh"

template <class K, class Feeder>
class PersistentProduct
{
    using Index = typename K::Index;
    using Ring = SlabRing<K>;
    using Tile = typename Ring::Tile;
    static constexpr int slabs = Ring::slabs, sharers = K::alternate ? 1 : K::warpgroups;
    static constexpr int bands = K::tile_m / sharers / 64;
    using Sums = Total<K>[bands][K::tile_n / 2];

    const K &k;
    Ring ring{k};

    INGOT_DEVICE void release(int stage) const
    {
        const int lane = threadIdx.x % 32;
        if (K::pair == 1 && lane == 0)
            mbarrier_arrive(ring.empty(stage));
        if (K::pair > 1 && lane < K::pair)
            mbarrier_arrive_remote(ring.empty(stage), lane);
    }

    // Leaves the last slab's products running, and returns its stage.
    INGOT_DEVICE int multiply(Sums &sums, int top)
    {
        int last = 0;
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, ring.step()) {
            const uint64_t a = wgmma_descriptor(ring.a_slot(ring.stage) + top * SLAB_ROW_BYTES);
            const uint64_t b = wgmma_descriptor(ring.b_slot(K::resident ? slab : ring.stage));

            mbarrier_wait(ring.full(ring.stage), ring.parity);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 4; step++)
#pragma unroll
                for (int band = 0; band < bands; band++)
                    wgmma<typename K::Element, K::tile_n>(
                        sums[band], a + band * 64 * SLAB_ROW_BYTES / 16 + 2 * step, b + 2 * step,
                        step || slab);
            wgmma_commit();
            wgmma_wait<1>();
            if (slab)
                release(last);
            last = ring.stage;
        }
        return last;
    }

    // Takes its place where sums are promoted, and leaves nothing running.
    INGOT_DEVICE void promote(Sums &totals, int top)
    {
        const int row = top + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
        SlabSums<typename K::Element, K::tile_n> sums;
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, ring.step()) {
            const uint64_t a = wgmma_descriptor(ring.a_slot(ring.stage) + top * SLAB_ROW_BYTES);
            const uint64_t b = wgmma_descriptor(ring.b_slot(K::resident ? slab : ring.stage));
            const float *rows = ring.scales(ring.stage) + row;
            const float2 *columns =
                reinterpret_cast<const float2 *>(ring.scales(ring.stage) + K::tile_m) +
                threadIdx.x % 4;

            mbarrier_wait(ring.full(ring.stage), ring.parity);
#pragma unroll
            for (int band = 0; band < bands; band++) {
                sums.multiply(a + band * 64 * SLAB_ROW_BYTES / 16, b);
                if constexpr (has_slab_scales<K>)
                    sums.add_to(totals[band], {rows[64 * band], rows[64 * band + 8]},
                                [&](int j) { return columns[4 * j]; });
                else
                    sums.add_to(totals[band]);
            }
            __syncwarp();
            release(ring.stage);
        }
    }

    // The epilogue's loads start late, for want of registers.
    template <Index first, Index end>
    INGOT_DEVICE void compute_promoted(const Tile &tile, unsigned index, int group)
    {
        const int top = group * 64 * bands;
        Sums totals = {};

        promote(totals, top);

        RegisterEpilogue<K, bands, first, end> epilogue(k, tile.batch, tile.row + top, tile.column);
        const auto &table = EpilogueRing<K>::acquire(ring.turn_of(index));
        epilogue.find_row_values(table.rows + top);
        epilogue.finish(totals, table.columns);
        EpilogueRing<K>::release(ring.turn_of(index));
    }

    // Alternating groups pass the turn to multiply through barriers 1 and 2.
    template <Index first, Index end>
    INGOT_DEVICE void compute_plain(const Tile &tile, unsigned index, int group)
    {
        const int top = K::alternate ? 0 : group * 64 * bands;
        RegisterEpilogue<K, bands, first, end> epilogue(k, tile.batch, tile.row + top, tile.column);
#if INGOT_TOOLKIT < 1209 // whose ptxas serialises products into registers that were never set
        Sums sums = {};
#else
        Sums sums;
#endif

        if (K::alternate && index != ring.team)
            barrier_sync(1 + group, 256);

        const int last = multiply(sums, top);
        if (K::alternate && index + ring.teams() < ring.tiles())
            barrier_arrive(2 - group, 256);

        const auto &table = EpilogueRing<K>::acquire(ring.turn_of(index));
        epilogue.find_row_values(table.rows + top);
        wgmma_wait<0>();
        release(last);
#pragma unroll
        for (int band = 0; band < bands; band++)
            keep(sums[band]);
        epilogue.finish(sums, table.columns);
        EpilogueRing<K>::release(ring.turn_of(index));
    }

    template <Index first, Index end>
    INGOT_DEVICE void compute(const Tile &tile, unsigned index, int group)
    {
        if constexpr (is_promoted<K>)
            compute_promoted<first, end>(tile, index, group);
        else
            compute_plain<first, end>(tile, index, group);
    }

    INGOT_DEVICE void consume(int group)
    {
        const int turn = K::alternate ? group : 0;

        ring.skip(turn * slabs);
        grid_wait();
#pragma unroll 1
        for (unsigned index = ring.team + turn * ring.teams(); index < ring.tiles();
             index += ring.teams() << K::alternate) {
            const Tile tile = ring.tile_at(index);
            if (K::cut_1 == K::n || tile.column < K::cut_1)
                compute<0, K::cut_1>(tile, index, group);
            else if (K::cut_2 == K::n || tile.column < K::cut_2)
                compute<K::cut_1, K::cut_2>(tile, index, group);
            else
                compute<K::cut_2, K::n>(tile, index, group);
            ring.skip(K::alternate * slabs);
        }
        if constexpr (K::staged > 0)
            StripStore<K, bands>::drain();
    }

    INGOT_DEVICE void set_up() const
    {
        if (threadIdx.x < K::stages) {
            mbarrier_init(ring.full(threadIdx.x), Feeder::arrivals);
            mbarrier_init(ring.empty(threadIdx.x), 4 * sharers * K::pair);
            mbarrier_init_fence();
        }
        EpilogueRing<K>::set_up(128 * sharers);
        if (threadIdx.x == 128 * K::warpgroups)
            Feeder(k).prefetch_maps();
        __syncthreads();
        if constexpr (K::pair > 1) {
            cluster_arrive_relaxed();
            cluster_wait();
        }
    }

  public:
    INGOT_DEVICE explicit PersistentProduct(const K &k) : k(k) {}

    INGOT_DEVICE void run()
    {
        // A thread starts with 128 registers in two blocks of 256, or 168 in one of 384.
        constexpr int pool = K::warpgroups == 1 ? 2 * 128 : 3 * 168;
        constexpr int feeding = EpilogueRing<K>::used ? 40 : Feeder::registers;
        const int warp = shuffle(int(threadIdx.x / 32), 0);

        grid_trigger();
        if (has_extent<K> && ring.team >= ring.tiles())
            return;
        set_up();
        if (warp / 4 == K::warpgroups) {
            registers_shrink<feeding>();
            Feeder(k).run(warp % 4);
            if (EpilogueRing<K>::used && warp % 4)
                EpilogueRing<K>::write(k, threadIdx.x % 128 - 32);
        } else {
            registers_grow<(pool - feeding) / K::warpgroups>();
            consume(warp / 4);
        }
    }
};

template <class K>
INGOT_DEVICE void gemm_persistent(const K &k)
{
    if constexpr (K::bits != 0)
        PersistentProduct<K, DecodeFeeder<K>>(k).run();
    else
        PersistentProduct<K, CopyFeeder<K>>(k).run();
}
