// A body without stages, in tiles: a thread has `runs` runs of `run` neighbouring results, `stride`
// apart. It loads whole words along whichever of the two axes an operand is contiguous in, so a
// transpose costs only moves between registers.
//
// If `turned`, neighbouring threads compute tiles that are neighbours in the operand, and store
// those that are neighbours in the result.
#pragma once

#include "extent.cuh"
#include "scalar.h"

// from[offset], through an aligned word of `width` elements. Each lane's offset is a constant, so
// that lanes which lie in one word come to share its load.
template <int width, class T>
INGOT_DEVICE T load_from_word(const T *from, int offset)
{
    Chunk<T, width> chunk = load_chunk<width>(from + (offset & -width));
    if constexpr (sizeof chunk > 4)
        keep_whole(chunk.words[0]);
    return chunk[offset & (width - 1)];
}

template <class K>
struct Tile {
    using Index = typename K::Index;
    // With whole rows across, the tiles are in the order of memory.
    static constexpr Index depth =
        K::across == K::row_chunks ? 1 : K::threads / K::across * K::items;
    static constexpr Index strips = (K::row_chunks + K::across - 1) / K::across;
    static constexpr int down = K::threads / K::across;

    typename K::Results results;
    Index row, chunk; // of the one that it stores

    INGOT_DEVICE void locate(int item, int thread)
    {
        const Index at = (Index(blockIdx.x) * K::items + item) * K::threads + thread;
        const Index panel = at / (K::across * depth);
        row = panel / strips * depth + at / K::across % depth;
        chunk = panel % strips * K::across + at % K::across;
    }

    // The block has none before the first result of this row of tiles.
    INGOT_DEVICE bool is_needed(const K &k)
    {
        locate(0, 0);
        return !is_dead(k, 0, row * K::runs * K::stride / K::result_width);
    }

    // One past the edge is computed as the last, so that no load waits for a branch.
    INGOT_DEVICE void compute(const K &k, int item)
    {
        if constexpr (K::turned)
            locate(item, threadIdx.x % down * K::across + threadIdx.x / down);
        else
            locate(item, threadIdx.x);
        k.compute(results, min(row, K::rows - 1), min(chunk, K::row_chunks - 1));
        locate(item, threadIdx.x);
    }

    INGOT_DEVICE bool is_real() const { return row < K::rows && chunk < K::row_chunks; }

    // Through shared memory, a run of each thread at a time. An odd pitch between columns of
    // threads keeps both ways free of conflicts.
    template <class T, class Element, int lanes>
    INGOT_DEVICE void exchange(T *to, const Element (&values)[lanes]) const
    {
        constexpr int pitch = down | 1, slots = K::across * pitch;
        using Run = Chunk<T, K::run>;
        Run *stage = reinterpret_cast<Run *>(shared_memory());
        Run *given = stage + threadIdx.x / down * pitch + threadIdx.x % down;
        const Run *taken = stage + threadIdx.x % K::across * pitch + threadIdx.x / K::across;
#pragma unroll
        for (int i = 0; i < K::runs; i++) {
            Element run[K::run];
            EACH_LANE(K::run) run[lane] = values[i * K::run + lane];
            store_chunk(reinterpret_cast<T *>(given + i * slots), run);
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < K::runs; i++)
            if (is_real())
                *reinterpret_cast<Run *>(to + i * Index(K::stride)) = taken[i * slots];
        __syncthreads();
    }

    template <class T, class Element, int lanes>
    INGOT_DEVICE void store(T *all, const Element (&values)[lanes]) const
    {
        constexpr int run = K::row_chunks == 1 ? lanes : K::run;
        constexpr int width = (run & -run) < 8 ? run & -run : 8;
        T *to = all + (row * K::runs * K::stride + chunk * K::run);

        if constexpr (K::turned) {
            exchange(to, values);
        } else if (is_real()) {
#pragma unroll
            for (int first = 0; first < lanes; first += width) {
                Element word[width];
                EACH_LANE(width) word[lane] = values[first + lane];
                store_chunk(to + first / run * Index(K::stride) + first % run, word);
            }
        }
    }
};

template <class K>
INGOT_DEVICE void tiles(const K &k)
{
    Tile<K> items[K::items];

    grid_trigger();
    if (!items[0].is_needed(k))
        return;
    grid_wait();
    EACH_LANE(K::items) items[lane].compute(k, lane);
    EACH_LANE(K::items) k.store(items[lane]);
}
