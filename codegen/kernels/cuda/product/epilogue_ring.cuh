// What the epilogues of a persistent block's tiles share along rows and columns. The warps that
// feed no slabs prepare it up to two tiles ahead, so those that multiply need neither wait for its
// loads nor keep it in registers.
#pragma once

#include "epilogue.cuh"
#include "slab_ring.cuh"

// Shared memory holds four barriers and two tables from `tables_at`. A block's tiles are its turns.
template <class K>
class EpilogueRing
{
    using Ring = SlabRing<K>;
    using Table = EpilogueTable<K, K::tile_m>;

    static INGOT_DEVICE uint32_t full(unsigned turn)
    {
        return shared_address(shared_memory()) + K::tables_at + 8 * (turn % 2);
    }
    static INGOT_DEVICE uint32_t empty(unsigned turn) { return full(turn) + 16; }
    static INGOT_DEVICE Table &table(unsigned turn)
    {
        return reinterpret_cast<Table *>(shared_memory() + K::tables_at + 32)[turn % 2];
    }

  public:
    static constexpr bool used =
        K::tabled || (K::row_values > 0 && K::bits == 0 && !has_slab_scales<K>);
    static constexpr int writers = 96;
    static_assert(!used || K::tables_at + 32 + 2 * sizeof(Table) <= K::staging_at);

    static INGOT_DEVICE void set_up(int readers)
    {
        if (used && threadIdx.x < 2) {
            mbarrier_init(full(threadIdx.x), writers);
            mbarrier_init(empty(threadIdx.x), readers);
        }
    }

    static INGOT_DEVICE void write(const K &k, int thread)
    {
        const Ring ring{k};

        grid_wait();
#pragma unroll 1
        for (unsigned turn = 0; ring.team + turn * ring.teams() < ring.tiles(); turn++) {
            const auto tile = ring.tile_at(ring.team + turn * ring.teams());

            mbarrier_wait(empty(turn), turn / 2 % 2 ^ 1);
            // The first threads have the most rows.
            table(turn).load_columns(k, tile.column, writers - 1 - thread);
            table(turn).template compute_rows<writers>(k, tile.batch, tile.row, thread);
            mbarrier_arrive(full(turn));
        }
    }

    static INGOT_DEVICE const Table &acquire(unsigned turn)
    {
        if constexpr (used)
            mbarrier_wait(full(turn), turn / 2 % 2);
        return table(turn);
    }

    static INGOT_DEVICE void release(unsigned turn)
    {
        if constexpr (used)
            mbarrier_arrive(empty(turn));
    }
};
