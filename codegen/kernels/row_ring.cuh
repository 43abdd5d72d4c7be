// The row values of a persistent block's tiles. The warps that feed no slabs compute them up to two
// tiles ahead, so those that multiply never wait for their loads.
#pragma once

#include "epilogue.cuh"
#include "slab_ring.cuh"

// Shared memory holds four barriers and two tables from `rows_at`. A block's tiles are its turns.
template <class K>
class RowRing
{
    using Ring = SlabRing<K>;

    static INGOT_DEVICE uint32_t full(unsigned turn)
    {
        return shared_address(shared_memory()) + K::rows_at + 8 * (turn % 2);
    }
    static INGOT_DEVICE uint32_t empty(unsigned turn) { return full(turn) + 16; }
    static INGOT_DEVICE RowValues<K> *table(unsigned turn)
    {
        return reinterpret_cast<RowValues<K> *>(shared_memory() + K::rows_at + 32) +
               turn % 2 * K::tile_m;
    }

  public:
    static constexpr bool used = K::row_values > 0 && K::bits == 0;
    static constexpr int writers = 96;

    static INGOT_DEVICE void set_up(int readers)
    {
        if (used && threadIdx.x < 2) {
            mbarrier_init(full(threadIdx.x), writers);
            mbarrier_init(empty(threadIdx.x), readers);
        }
    }

    static INGOT_DEVICE void write(const K &k, int thread)
    {
        const Ring ring;

        grid_wait();
#pragma unroll 1
        for (unsigned turn = 0; ring.team + turn * Ring::teams < Ring::tiles; turn++) {
            const auto tile = ring.tile_at(ring.team + turn * Ring::teams);

            mbarrier_wait(empty(turn), turn / 2 % 2 ^ 1);
            RowValues<K>::template fill<K::tile_m, writers>(table(turn), k, tile.batch, tile.row,
                                                            thread);
            mbarrier_arrive(full(turn));
        }
    }

    // Calls take(table), with the table of the tile's rows.
    template <class Take>
    static INGOT_DEVICE void read(unsigned turn, Take take)
    {
        mbarrier_wait(full(turn), turn / 2 % 2);
        take(table(turn));
        mbarrier_arrive(empty(turn));
    }
};
