// Runs a product's epilogue. It has three phases, so that a family can hide their latency:
// load_weights() may come before grid_wait(), load_inputs() any time after it, and finish() then
// waits for no memory.
#pragma once

#include "number.cuh"
#include "scalar.h"

constexpr int STRIP_WIDTH = 32;

template <int lanes>
INGOT_DEVICE float sum_lanes(float (&terms)[lanes])
{
    float sum = terms[0];
    EACH_LANE(lanes - 1) sum += terms[lane + 1];
    return sum;
}

// Four lanes each hold a pair from each of four chunks. This gives each a whole chunk.
template <class T>
INGOT_DEVICE void transpose_pairs(T (&x)[8])
{
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = threadIdx.x & bit;
        EACH_LANE(8)
        {
            if (lane & 2 * bit)
                continue;
            T &low = x[lane], &high = x[lane + 2 * bit];
            const T taken = shuffle_xor(upper ? low : high, bit);
            low = upper ? taken : low;
            high = upper ? high : taken;
        }
    }
}

// What an epilogue needs once for each row, such as a norm's scale.
template <class K>
struct RowValues {
    using Index = typename K::Index;

    float values[K::row_values ? K::row_values : 1];

    // After grid_wait(). A row past the end gets the last one's.
    INGOT_DEVICE void compute(const K &k, Index batch, Index row)
    {
        if constexpr (K::row_values > 0)
            k.compute_row(batch * k.m + min(row, Index(k.m - 1)), values);
    }
};

// What the generated finish() is given beside a chunk's accumulators, and gives back.
template <class K>
struct EpilogueContext {
    using Index = typename K::Index;

    RowValues<K> row;
    void *staging; // where its plain store goes instead, if the solution has `staged`
    float sums[K::strip_sums ? K::strip_sums : 1] = {};

    // A whole warp calls this. Each four neighbouring lanes have the chunks of one strip.
    INGOT_DEVICE void store_strips(const K &k, Index batch, Index y, Index x)
    {
        if constexpr (K::strip_sums > 0) {
            for (float &sum : sums) {
                sum += shuffle_xor(sum, 1);
                sum += shuffle_xor(sum, 2);
            }
            if (threadIdx.x % 4 == 0 && y < k.m && x < K::n)
                k.store_strips(batch * k.m + y, x / K::chunk_width, sums);
        }
    }
};

// Calls f(part, row, chunk) for the chunks in eight columns of one row, from a multiple of 8. Rows
// and columns past the ends have none.
template <class K, class Index, class F>
INGOT_DEVICE void each_part(const K &k, Index batch, Index row, Index column, F f)
{
#pragma unroll
    for (int part = 0; part < 8 / K::chunk_width; part++) {
        const Index chunk = column / K::chunk_width + part;
        if (row < k.m && chunk < K::n / K::chunk_width)
            f(part, batch * k.m + row, chunk);
    }
}

// The weights for eight columns of one row.
template <class K>
struct EpilogueWeights {
    using Index = typename K::Index;

    typename K::EpilogueWeights parts[8 / K::chunk_width];

    INGOT_DEVICE void load(const K &k, Index batch, Index row, Index column)
    {
        each_part(k, batch, row, column,
                  [&](int part, Index r, Index chunk) { k.load_weights(parts[part], r, chunk); });
    }
};

// What a tile's threads share along its rows, and if the solution is `tabled`, along its columns.
template <class K, int height>
struct EpilogueTable {
    using Index = typename K::Index;

    RowValues<K> rows[K::row_values ? height : 1];
    EpilogueWeights<K> columns[K::tabled ? K::tile_n / 8 : 1];

    template <int threads>
    INGOT_DEVICE void compute_rows(const K &k, Index batch, Index top, int thread)
    {
#pragma unroll 1
        for (int row = thread; K::row_values && row < height; row += threads)
            rows[row].compute(k, batch, top + row);
    }

    INGOT_DEVICE void load_columns(const K &k, Index left, int thread)
    {
        if (K::tabled && thread < K::tile_n / 8)
            columns[thread].load(k, 0, 0, left + 8 * thread);
    }
};

// Where `b` is sparse, an infinity in `a` times one of its zeros has left a NaN that does not
// belong. This sums such elements again without those terms. It is slow, and next to never runs.
template <class K, class Index>
INGOT_DEVICE void mend_sums(const K &k, Index batch, Index row, Index column, float (&sums)[8])
{
    float probe = sums[0];
    EACH_LANE(7) probe += sums[lane + 1];
    if (__builtin_expect(probe == probe || row >= k.m, true))
        return;
#pragma unroll 1
    for (int x = 0; x < 8 && column + x < K::n; x++) {
        float sum = 0;
#pragma unroll 1
        for (Index chunk = 0; chunk < K::a_chunks; chunk++) {
            float a[K::a_lanes], b[K::a_lanes];
            k.a_values(batch, row, chunk, a);
            k.b_values(batch, column + x, chunk, b);
            EACH_LANE(K::a_lanes) sum += b[lane] == 0 ? 0 : a[lane] * b[lane];
        }
        EACH_LANE(8) sums[lane] = lane == x && sums[lane] != sums[lane] ? sum : sums[lane];
    }
}

// Eight columns of one row.
template <class K, bool multiplies_zeros = K::sparse>
class Epilogue
{
    using Index = typename K::Index;
    using Sums = typename K::Accumulator[8];
    static constexpr int width = K::chunk_width, parts = 8 / width;

    typename K::EpilogueInputs inputs[parts];

  public:
    INGOT_DEVICE void load_weights(const K &k, Index batch, Index row, Index column)
    {
        each_part(k, batch, row, column,
                  [&](int part, Index r, Index chunk) { k.load_weights(inputs[part], r, chunk); });
    }

    INGOT_DEVICE void take_weights(const EpilogueWeights<K> &weights)
    {
#pragma unroll
        for (int part = 0; part < parts; part++)
            static_cast<typename K::EpilogueWeights &>(inputs[part]) = weights.parts[part];
    }

    INGOT_DEVICE void load_inputs(const K &k, Index batch, Index row, Index column)
    {
        each_part(k, batch, row, column,
                  [&](int part, Index r, Index chunk) { k.load_inputs(inputs[part], r, chunk); });
    }

    // The caller then stores the context's strips.
    INGOT_DEVICE void finish(const K &k, Index batch, Index row, Index column, const Sums &acc,
                             EpilogueContext<K> &context) const
    {
        Sums sums;
        EACH_LANE(8) sums[lane] = acc[lane];
        if constexpr (multiplies_zeros)
            mend_sums(k, batch, row, column, sums);
        each_part(k, batch, row, column, [&](int part, Index r, Index chunk) {
            k.finish(inputs[part], r, chunk, sums + part * width, context);
        });
    }

    // For a family that keeps a table of its rows' values.
    INGOT_DEVICE void finish(const K &k, Index batch, Index row, Index column, const Sums &acc,
                             const RowValues<K> *values) const
    {
        EpilogueContext<K> context;
        if constexpr (K::row_values > 0)
            context.row = *values;
        finish(k, batch, row, column, acc, context);
        context.store_strips(k, batch, row, column);
    }

    // For one that does not.
    INGOT_DEVICE void finish(const K &k, Index batch, Index row, Index column,
                             const Sums &acc) const
    {
        static_assert(K::strip_sums == 0);
        EpilogueContext<K> context;
        context.row.compute(k, batch, row);
        finish(k, batch, row, column, acc, context);
    }

    // All three phases.
    static INGOT_DEVICE void run(const K &k, Index batch, Index row, Index column, const Sums &acc)
    {
        Epilogue e;
        e.load_weights(k, batch, row, column);
        e.load_inputs(k, batch, row, column);
        e.finish(k, batch, row, column, acc);
    }
};
