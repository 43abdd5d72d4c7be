// The first few of each short row. Up to a warp holds the row in registers, and finds them one
// after another.
#pragma once

#include "bitonic.cuh"
#include "extent.cuh"

// The earliest of what `width` neighbouring threads have.
template <int width, class Entry>
INGOT_DEVICE Entry earliest_across(Entry own)
{
#pragma unroll
    for (int distance = width / 2; distance; distance /= 2)
        own = earlier(own, own.from_lane_xor(distance));
    return own;
}

template <class K>
INGOT_DEVICE void select_few(const K &k)
{
    using Index = typename K::Index;
    using Entry = SortEntry<K>;
    constexpr int width = K::row_threads, items = (K::length + width - 1) / width;
    const Index first_row = Index(blockIdx.x) * (K::threads / width);
    const Index row = first_row + threadIdx.x / width;
    const int thread = threadIdx.x % width;

    grid_trigger();
    grid_wait();
    if (is_dead(k, 0, first_row))
        return;

    // No load waits for a branch, so a row past the end is taken as the last.
    Entry x[items], best = last_entry<Entry>();
    EACH_LANE(items) x[lane] = load_entry(k, min(row, Index(K::rows - 1)), lane * width + thread);
    EACH_LANE(items) best = earlier(best, x[lane]);
#pragma unroll 1
    for (int place = 0;;) {
        const Entry found = earliest_across<width>(best);
        if (thread == 0 && row < K::rows)
            k.output()[row * K::keep + place] = found.position();
        if (++place == K::keep)
            return;
        best = last_entry<Entry>();
        EACH_LANE(items) best = (found < x[lane]) & (x[lane] < best) ? x[lane] : best;
    }
}
