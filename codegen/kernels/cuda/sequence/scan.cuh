// An inclusive scan of each row. `row_threads` threads take `items` neighbouring elements each,
// and move along the row with a carry. A long row is cut into `parts`, one for each block of a
// cluster; these first exchange their totals through the workspace.
#pragma once

#include "extent.cuh"
#include "scalar.h"
#include "team.cuh"

template <class K>
class RowScan
{
    using Index = typename K::Index;
    using Element = typename K::Element;
    using Output = typename K::Output;
    static constexpr int width = K::row_threads, lanes = width < 32 ? width : 32;
    static constexpr int warps = width / lanes, items = K::items;
    static_assert(warps == 1 || width == K::threads);

    const K &k;
    const Index row;
    const int thread = threadIdx.x % width;
    int turn = 0;

    INGOT_DEVICE Element load(Index column) const
    {
        return row < K::rows && column < K::length ? k.value(row, column) : k.identity();
    }

    // Where rows are not whole chunks, a warp deals its results out again, so that each of its
    // stores fills sectors. A gap after every 32 keeps both ways free of conflicts.
    INGOT_DEVICE void store_staged(Index first, const Element (&x)[items]) const
    {
        Element *stage = reinterpret_cast<Element *>(shared_memory() + 2 * warps * 8) +
                         threadIdx.x / 32 * 33 * items;
        Output *to = k.output() + row * K::length + first;
        const int place = thread % 32;

        EACH_LANE(items) stage[place * items + lane + place * items / 32] = x[lane];
        __syncwarp();
        EACH_LANE(items)
        if (first + 32 * lane + place < K::length)
            to[32 * lane + place] = stored_as<Output>(stage[33 * lane + place]);
        __syncwarp();
    }

    INGOT_DEVICE void store(Index column, const Element (&x)[items]) const
    {
        Output *to = k.output() + row * K::length + column;
        if constexpr (items > 1 && K::length % items == 0) {
            if (column < K::length)
                store_chunk(to, x);
        } else if constexpr (width >= 32 && K::length % items != 0) {
            store_staged(column - thread % 32 * items, x);
        } else {
            EACH_LANE(items) if (column + lane < K::length) to[lane] = stored_as<Output>(x[lane]);
        }
    }

    // The inclusive scan over each `count` neighbouring lanes.
    template <int count>
    INGOT_DEVICE Element scan_lanes(Element x) const
    {
#pragma unroll
        for (int distance = 1; distance < count; distance *= 2) {
            const Element before = shuffle_up(x, distance);
            x = thread % count >= distance ? k.combine(before, x) : x;
        }
        return x;
    }

    // Combines the `x` of the threads before this one, and sets `total` to that of them all.
    INGOT_DEVICE Element scan_threads(Element x, Element &total)
    {
        x = scan_lanes<lanes>(x);
        total = shuffle(x, threadIdx.x % 32 | (lanes - 1));
        x = shuffle_up(x, 1);
        x = thread % lanes ? x : k.identity();
        if constexpr (warps > 1) {
            // Two sets of totals alternate, so one barrier a call is enough.
            Element *totals = reinterpret_cast<Element *>(shared_memory()) + warps * (turn ^= 1);
            if (thread % 32 == 0)
                totals[thread / 32] = total;
            __syncthreads();
            const Element running = scan_lanes<warps>(totals[thread % warps]);
            total = shuffle(running, warps - 1);
            if (thread >= 32)
                x = k.combine(shuffle(running, thread / 32 - 1), x);
        }
        return x;
    }

  public:
    static constexpr int step = width * items;

    INGOT_DEVICE RowScan(const K &k, Index row) : k(k), row(row) {}

    INGOT_DEVICE Element total(Index first, Index count)
    {
        Element x = k.identity(), all;
#pragma unroll 8
        for (Index i = thread; i < count; i += width)
            x = k.combine(x, load(first + i));
        scan_threads(x, all);
        return all;
    }

    INGOT_DEVICE void run(Index first, Index count, Element carry)
    {
        Element next[items];
        Index column = first + thread * items;
        EACH_LANE(items) next[lane] = load(column + lane);
        for (Index done = 0; done < count; done += step, column += step) {
            Element x[items], all;
            EACH_LANE(items) x[lane] = lane ? k.combine(x[lane - 1], next[lane]) : next[0];
            if (done + step < count)
                EACH_LANE(items) next[lane] = load(column + step + lane);

            const Element before = k.combine(carry, scan_threads(x[items - 1], all));
            carry = k.combine(carry, all);
            EACH_LANE(items) x[lane] = k.combine(before, x[lane]);
            if (row < K::rows)
                store(column, x);
        }
    }
};

template <class K>
INGOT_DEVICE void scan(const K &k)
{
    using Index = typename K::Index;
    using Element = typename K::Element;
    using Blocks = Team<K::parts>;
    constexpr Index step = RowScan<K>::step;
    constexpr Index share = ((K::length - 1) / (step * K::parts) + 1) * step;
    const Index row =
        Index(Blocks::index()) * (K::threads / K::row_threads) + threadIdx.x / K::row_threads;
    const Index first = Blocks::rank() * share;
    RowScan<K> threads(k, row);
    Element carry = k.identity();

    grid_trigger();
    if (is_dead(k, 0, row - threadIdx.x / K::row_threads))
        return;
    grid_wait();
    if constexpr (K::parts > 1) {
        Element *totals = static_cast<Element *>(k.workspace) + row * K::parts;
        const Element total = threads.total(first, share);
        if (threadIdx.x == 0)
            totals[Blocks::rank()] = total;
        Blocks::sync();
        for (int part = 0; part < Blocks::rank(); part++)
            carry = k.combine(carry, totals[part]);
    }
    threads.run(first, share, carry);
}
