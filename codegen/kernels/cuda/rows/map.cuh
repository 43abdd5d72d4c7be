// A body without stages: each thread takes `items` chunks, and has all their loads in flight at
// once.
#pragma once

#include "body.cuh"
#include "extent.cuh"

template <class K>
struct OneChunk {
    typename K::RowInputs inputs;
    typename K::Index row, chunk;

    template <class F>
    INGOT_DEVICE void each(F f) const
    {
        f(inputs, chunk);
    }
};

template <class K, class F>
INGOT_DEVICE void each_item(const K &k, OneChunk<K> (&items)[K::items], F f)
{
    using Index = typename K::Index;
    constexpr Index unit = Index(unit_of(&K::rows)) * unit_of(&K::row_chunks);
#pragma unroll
    for (int i = 0; i < K::items; i++) {
        const Index at = (Index(blockIdx.x) * K::items + i) * K::threads + threadIdx.x;
        items[i].row = at / k.row_chunks;
        items[i].chunk = at % k.row_chunks;
        if (unit % (K::items * K::threads) == 0 || at < Index(k.rows) * k.row_chunks)
            f(items[i]);
    }
}

template <class K>
INGOT_DEVICE void map(const K &k)
{
    OneChunk<K> items[K::items];

    grid_trigger();
    if (is_dead(k, 0, typename K::Index(blockIdx.x) * K::items * K::threads / k.row_chunks))
        return;
    each_item(k, items,
              [&](OneChunk<K> &item) { k.load_weights(item.inputs, item.row, item.chunk); });
    grid_wait();
    each_item(k, items,
              [&](OneChunk<K> &item) { k.load_inputs(item.inputs, item.row, item.chunk); });
    each_item(k, items, [&](OneChunk<K> &item) { k.run_row(item, item.row); });
}
