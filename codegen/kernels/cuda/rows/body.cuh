// Runs a row kernel's body, or a product's prologue. It has three phases, so that a family can hide
// their latency: load_weights() may come before grid_wait(), load_inputs() any time after it, and
// run() then waits for no memory.
#pragma once

#include "number.cuh"
#include "scalar.h"

// `width` neighbouring threads that run a row kernel's body, or a product's prologue, one row at a
// time. The width is a power of two up to 32, or a whole number of warps. A warp's threads all make
// the same calls; a row past the end is computed as the last one and not stored.
//
// A short row stays in registers across its stages. A long one is read again for each.
template <class K, int width>
class RowGroup
{
    using Index = typename K::Index;
    using Inputs = typename K::RowInputs;
    static constexpr int warps = width / 32;
    static constexpr Index rounds = (K::row_chunks + width - 1) / width;
    static constexpr bool cached =
        rounds <= 32 && rounds * sizeof(Inputs) <= (rounds <= 8 ? 320 : 128);

    const K &k;
    const int thread, barrier;
    uint64_t *scratch;
    Inputs inputs[cached ? rounds : 1];
    Index row;
    bool stored;
    int turn = 0;

    template <class F>
    INGOT_DEVICE void each_round(F f)
    {
#pragma unroll
        for (int round = 0; round < (cached ? rounds : 0); round++) {
            const Index chunk = round * width + thread;
            if (K::row_chunks % width == 0 || chunk < K::row_chunks)
                f(inputs[round], chunk);
        }
    }

    template <class F>
    INGOT_DEVICE void each_chunk(F f)
    {
        each_round(f);
        if constexpr (!cached) {
#pragma unroll 2
            for (Index chunk = thread; chunk < K::row_chunks; chunk += width) {
                Inputs in;
                k.load_weights(in, row, chunk);
                k.load_inputs(in, row, chunk);
                f(in, chunk);
            }
        }
    }

    INGOT_DEVICE Index confined(Index of) const
    {
        return of < k.rows ? of : k.rows - 1;
    }

  public:
    // A group of several warps needs this much shared memory, and a named barrier, of its own.
    static constexpr int scratch_bytes = warps > 1 ? 2 * warps * 8 : 0;

    INGOT_DEVICE RowGroup(const K &k, int thread, void *scratch, int barrier)
        : k(k), thread(thread), barrier(barrier), scratch(static_cast<uint64_t *>(scratch))
    {
    }

    INGOT_DEVICE void load_weights(Index of)
    {
        each_round([&](Inputs &in, Index chunk) { k.load_weights(in, confined(of), chunk); });
    }

    INGOT_DEVICE void load_inputs(Index of)
    {
        each_round([&](Inputs &in, Index chunk) { k.load_inputs(in, confined(of), chunk); });
    }

    // A prologue hands each chunk to sink(chunk, const Accumulator (&values)[K::row_lanes]).
    template <class... Sink>
    INGOT_DEVICE void run(Index of, Sink... sink)
    {
        row = confined(of);
        stored = of < k.rows;
        k.run_row(*this, row, sink...);
    }

    // ---- For the generated run_row(). ----

    // accumulate(inputs, chunk, partial) combines a chunk into one partial result a lane.
    template <class T, class Combine, class Accumulate>
    INGOT_DEVICE T reduce(T identity, Combine combine, Accumulate accumulate)
    {
        T partial[K::row_lanes];
        EACH_LANE(K::row_lanes) partial[lane] = identity;
        each_chunk([&](const Inputs &in, Index chunk) { accumulate(in, chunk, partial); });
#pragma unroll
        for (int half = K::row_lanes / 2; half; half /= 2)
            EACH_LANE(half) partial[lane] = combine(partial[lane], partial[lane + half]);

        T total = partial[0];
#pragma unroll
        for (int distance = width < 32 ? width / 2 : 16; distance; distance /= 2)
            total = combine(total, shuffle_xor(total, distance));
        if constexpr (warps > 1) {
            // The halves of the scratch alternate, so one barrier a stage is enough.
            T *totals = reinterpret_cast<T *>(scratch + warps * (turn ^= 1));
            if (thread % 32 == 0)
                totals[thread / 32] = total;
            barrier_sync(barrier, width);
            total = totals[0];
#pragma unroll
            for (int warp = 1; warp < warps; warp++)
                total = combine(total, totals[warp]);
        }
        return total;
    }

    template <class F>
    INGOT_DEVICE void each(F f)
    {
        if (stored)
            each_chunk(f);
    }

    INGOT_DEVICE bool leads() const
    {
        return stored && thread == 0;
    }
};
