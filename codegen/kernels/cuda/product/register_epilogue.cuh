// A product's epilogue on wgmma's sums where they are, with no trip through shared memory.
#pragma once

#include "epilogue_ring.cuh"
#include "strip_store.cuh"

// For one warpgroup's `bands` x 64 rows. The tile lies within the columns [first, end), unless it
// runs past the last.
template <class K, int bands, typename K::Index first, typename K::Index end>
class RegisterEpilogue
{
    using Index = typename K::Index;
    using Sums = Total<K>[bands][K::tile_n / 2];
    static constexpr int strips = K::tile_n / 32, rows = 2 * bands;
    static constexpr bool whole_rows = unit_of(&K::m) % (K::tile_m * K::pair) == 0;
    static constexpr bool whole_columns = end % K::tile_n == 0;

    const K &k;
    const Index batch, row, column;
    const StripStore<K, bands> store;
    Epilogue<K> units[strips][rows];
    RowValues<K> row_values[rows];

    static INGOT_DEVICE int own_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
    INGOT_DEVICE Index row_of(int r) const { return row + r / 2 * 64 + r % 2 * 8; }

    // These promises fold away the tests for edges and for other segments.
    INGOT_DEVICE Index inside_row(Index y) const
    {
        const Index m = k.m;
        __builtin_assume(y < m);
        return y;
    }

    static INGOT_DEVICE Index inside_column(Index x)
    {
        __builtin_assume(x >= 0);
        __builtin_assume(x / K::chunk_width >= first / K::chunk_width);
        __builtin_assume(x / K::chunk_width < end / K::chunk_width);
        return x;
    }

    // Coordinates are confined rather than tested, so that the loads need no branches.
    INGOT_DEVICE void load(int strip)
    {
        const Index x = whole_columns ? column + 32 * strip
                                      : min(column + 32 * strip, Index((K::n - 1) / 8 * 8));
        const auto y = [&](int r) {
            return whole_rows ? row_of(r) : min(row_of(r), Index(k.m - 1));
        };
#pragma unroll
        for (int r = 0; r < rows && !K::tabled; r++) {
            if (r == 0 || K::weights_by_row)
                units[strip][r].load_weights(k, batch, inside_row(y(r)), inside_column(x));
            else
                units[strip][r] = units[strip][0];
        }
#pragma unroll
        for (int r = 0; r < rows; r++)
            units[strip][r].load_inputs(k, batch, inside_row(y(r)), inside_column(x));
    }

    INGOT_DEVICE const TensorMap *store_map() const
    {
        if constexpr (first == 0 || first == K::n)
            return k.map_c0;
        else if constexpr (first == K::cut_1)
            return k.map_c1;
        else
            return k.map_c2;
    }

    INGOT_DEVICE void finish_unit(const Sums &sums, int strip, int r)
    {
        const Index y = row_of(r), x = column + 32 * strip;
        EpilogueContext<K> context{row_values[r]};
        typename K::Accumulator acc[8];

        EACH_LANE(8) acc[lane] = sums[r / 2][16 * strip + lane / 2 * 4 + r % 2 * 2 + lane % 2];
        if constexpr (!K::permuted)
            transpose_pairs(acc);
        if constexpr (K::staged > 0)
            context.staging = store.place(strip, r / 2, r % 2);
        if ((whole_rows || y < k.m) && (whole_columns || x < K::n))
            units[strip][r].finish(k, batch, inside_row(y), inside_column(x), acc, context);
        context.store_strips(k, batch, whole_rows ? inside_row(y) : y,
                             whole_columns ? inside_column(x) : x);
    }

  public:
    INGOT_DEVICE RegisterEpilogue(const K &k, Index batch, Index top, Index left)
        : k(k), batch(batch), row(top + own_row()), column(left + threadIdx.x % 4 * 8)
    {
#pragma unroll
        for (int strip = 0; strip < K::lookahead; strip++)
            load(strip);
    }

    // `table` starts at the warpgroup's first row.
    INGOT_DEVICE void find_row_values(const RowValues<K> *table)
    {
#pragma unroll
        for (int r = 0; r < rows && K::row_values; r++) {
            if constexpr (EpilogueRing<K>::used)
                row_values[r] = table[own_row() + row_of(r) - row];
            else
                row_values[r].compute(k, batch, row_of(r));
        }
    }

    INGOT_DEVICE void finish(const Sums &sums, const EpilogueWeights<K> *table)
    {
#pragma unroll
        for (int strip = 0; strip < strips; strip++) {
            if constexpr (K::tabled) {
                const EpilogueWeights<K> weights = table[4 * strip + threadIdx.x % 4];
#pragma unroll
                for (int r = 0; r < rows; r++)
                    units[strip][r].take_weights(weights);
            }
            if constexpr (K::staged > 0)
                store.open();
#pragma unroll
            for (int r = 0; r < rows; r++)
                finish_unit(sums, strip, r);
            if constexpr (K::staged > 0)
                store.close(strip, store_map(), batch, row, column + 32 * strip - first);
            if (strip + K::lookahead < strips)
                load(strip + K::lookahead);
        }
    }
};
