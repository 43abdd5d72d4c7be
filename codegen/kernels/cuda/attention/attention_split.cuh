// Attention for few rows, where latency is what counts: short sequences at a small batch, and
// decoding. The keys are dealt out as attention_merge.cuh says. Operands go from global memory
// straight to registers, all requested at once; shared memory only carries the partial results.
#pragma once

#include "attention_merge.cuh"
#include "attention_registers.cuh"

namespace attention
{

template <class K>
struct Split : Dealt<K> {
    using Index = typename K::Index;
    using Base = Dealt<K>;
    using Base::first_column, Base::k, Base::pass_keys, Base::tile;
    static constexpr int row_tiles = K::tile_rows / 16, key_tiles = K::warp_keys / 8;

    Softmax<K, K::tile_values> softmax[row_tiles];
    Adjustment<K, K::warp_keys> adjustment[row_tiles];
    Operands<K> operands;

    INGOT_DEVICE explicit Split(const K &kernel) : Base(kernel) {}

    INGOT_DEVICE void load_keys(Index first, Index end)
    {
        operands.load_keys(k, tile, first, end);
#pragma unroll
        for (int r = 0; r < row_tiles; r++)
            adjustment[r].load(k, tile, 16 * r, first);
    }

    // The next pass's operands are requested as soon as their registers are free.
    INGOT_DEVICE void pass(Index first, Index end)
    {
        constexpr bool single = K::keys <= pass_keys;
        const bool more = !single && first + pass_keys < end;
        float scores[row_tiles][key_tiles][4] = {};
        uint32_t weights[row_tiles][K::warp_keys / STEP<K>][4];

#pragma unroll
        for (int r = 0; r < row_tiles; r++) {
            operands.score(r, scores[r]);
            adjustment[r].apply(k, scores[r], tile, 16 * r, first);
        }
        if (more)
            load_keys(first + pass_keys, end);
#pragma unroll
        for (int r = 0; r < row_tiles; r++)
            softmax[r].weigh(scores[r], weights[r], single);
        operands.add_values(weights, softmax);
        if (more)
            operands.load_values(k, tile, first_column, first + pass_keys, end);
    }

    INGOT_DEVICE void run()
    {
        if (!this->begin())
            return;
        operands.load_queries(k, tile);
#pragma unroll
        for (int r = 0; r < row_tiles; r++)
            adjustment[r].load_ranges(k, tile, 16 * r);

        const Range<Index> seen = tile.template hull<K::tile_rows>(k, 0);
        const Index end = seen.end;
        Index first = seen.first + this->own_key();
        load_keys(first, end);
        operands.load_values(k, tile, first_column, first, end);

        // To save registers the assembler would mix the loads with the products, and so wait for
        // memory several times. Loads cannot pass the barrier, nor products a branch it must keep.
        uint32_t limit = end > 0 ? end : 0;
        __syncwarp();
        keep(limit);
        if (uint32_t(first) < limit) {
            operands.settle_queries();
#pragma unroll 1
            do {
                pass(first, end);
                first += pass_keys;
            } while (K::keys > pass_keys && first < end);
        }
        this->merge(softmax, operands);
    }
};

} // namespace attention

template <class K>
INGOT_DEVICE void attention_split(const K &k)
{
    attention::Split<K>(k).run();
}
