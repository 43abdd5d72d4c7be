// What the attention families share: one warp's softmax over sixteen rows, a tile of keys at a
// time, and the partial results that warps and blocks exchange.
//
// The *rows* of a kv head are its queries and the heads that read it, heads innermost, so grouped
// heads share every load of a key. In a warp, lane l works on rows l / 4 and l / 4 + 8.
#pragma once

#include "attention_codes.cuh"
#include "block.cuh"
#include "extent.cuh"
#include "scalar.h"

namespace attention
{

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float HIDDEN = -INFINITY;
constexpr int SLAB = 32; // the elements that the four lanes of a row move with 16 bytes each

template <class T>
INGOT_DEVICE constexpr T lesser(T a, T b)
{
    return a < b ? a : b;
}

template <class T>
INGOT_DEVICE constexpr T greater(T a, T b)
{
    return a > b ? a : b;
}

// The keys, or the elements of a head, that one instruction of the tensor cores sums over.
template <class K>
constexpr int STEP = 32 / sizeof(typename K::Element);

// The keys from `first` up to `end`, which may be less, or negative.
template <class Index>
struct Range {
    Index first, end;
};

// The rows that a block works on.
template <class K>
struct Tile {
    using Index = typename K::Index;
    static constexpr int group = K::heads / K::kv_heads;
    static constexpr Index rows = Index(K::queries) * group;
    static constexpr Index count = (rows + K::tile_rows - 1) / K::tile_rows;
    static constexpr bool ranged = K::has_first || K::has_end;

    Index batch, kv_head, first;
    Index length, offset;

    // The last rows come first, for under a causal mask they have the most to do.
    INGOT_DEVICE explicit Tile(unsigned id)
        : batch(K::batches == 1 ? 0 : id / unsigned(count * K::kv_heads)),
          kv_head(id / unsigned(count) % K::kv_heads),
          first((count - 1 - id % unsigned(count)) * K::tile_rows)
    {
    }

    INGOT_DEVICE bool is_needed(const K &k) const { return !is_dead(k, batch, first / group); }

    INGOT_DEVICE void load_bounds(const K &k)
    {
        length = k.length(batch);
        offset = k.offset(batch);
    }

    // Rows are counted from `first`. Those past the end repeat the last, and are not stored.
    INGOT_DEVICE bool has(int row) const { return rows % K::tile_rows == 0 || first + row < rows; }
    INGOT_DEVICE Index clamped(int row) const { return has(row) ? first + row : rows - 1; }
    INGOT_DEVICE Index query(int row) const { return clamped(row) / group; }
    INGOT_DEVICE Index head(int row) const { return kv_head * group + clamped(row) % group; }

    // What the length and a causal mask leave of a row's keys.
    INGOT_DEVICE Index end(int row) const
    {
        return K::causal ? lesser<Index>(offset + query(row) + 1, length) : length;
    }

    // And of any row's, in this tile or another.
    INGOT_DEVICE Index batch_end() const
    {
        return K::causal ? lesser<Index>(offset + K::queries, length) : length;
    }

    INGOT_DEVICE Range<Index> range(const K &k, int row) const
    {
        return {k.first(batch, query(row)),
                K::has_end ? lesser<Index>(k.end(batch, query(row)), end(row)) : end(row)};
    }

    // The least range that holds those of `height` rows. All 32 lanes take part.
    template <int height>
    INGOT_DEVICE Range<Index> hull(const K &k, int top) const
    {
        if constexpr (!ranged)
            return {0, end(top + height - 1)};

        Range<Index> all = {K::keys, 0};
#pragma unroll
        for (int row = 0; row < height; row += 32) {
            const Range<Index> r = range(k, top + (row + threadIdx.x % 32) % height);
            if (r.first < r.end)
                all = {lesser(all.first, r.first), greater(all.end, r.end)};
        }
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            all = {lesser(all.first, shuffle_xor(all.first, distance)),
                   greater(all.end, shuffle_xor(all.end, distance))};
        // The last shuffle shows the compiler that the lanes agree.
        return {K::has_first ? shuffle(all.first, 0) : 0, shuffle(all.end, 0)};
    }

    // Among all the rows of the result.
    INGOT_DEVICE Index result_row(int row) const
    {
        return (batch * K::queries + query(row)) * K::heads + head(row);
    }

    INGOT_DEVICE auto *output(const K &k, int row) const
    {
        return k.output() + int64_t(result_row(row)) * K::value_size;
    }
};

template <class K>
constexpr int LIVE_ROWS = Tile<K>::rows < K::tile_rows ? Tile<K>::rows : K::tile_rows;

// What becomes of the scores of `keys` keys for sixteen rows. Loading the mask and the bias is a
// step of its own so that it can be in flight together with the keys.
template <class K, int keys>
struct Adjustment {
    using Index = typename K::Index;
    using Scores = float[keys / 8][4];
    static constexpr bool by_key = K::has_mask && K::shared_mask;
    static constexpr bool by_element = K::has_bias || (K::has_mask && !K::shared_mask);
    static constexpr int words = (keys + 31) / 32;
    static constexpr bool overhangs = K::has_first || K::keys % keys;

    // A positive scale keeps the scores' order, so it can wait for the exponential's own factor.
    static constexpr bool scales_late = !by_element && !K::has_score && K::scale > 0;

    Range<Index> ranges[2]; // of this lane's rows, if the tile is ranged
    bool shown[words];
    Scores addend;

    INGOT_DEVICE static int row_of(int i) { return threadIdx.x % 32 / 4 + i % 4 / 2 * 8; }
    INGOT_DEVICE static int key_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    // Key `i` from `first`, or any that exists. Where it can, it keeps neighbours' keys adjacent.
    INGOT_DEVICE static Index existing(Index first, int i)
    {
        return overhangs ? lesser<Index>(first + i, K::keys - 1)
                         : lesser<Index>(first, K::keys - keys) + i;
    }

    INGOT_DEVICE void load_ranges(const K &k, const Tile<K> &tile, int first_row)
    {
        if constexpr (Tile<K>::ranged) {
            ranges[0] = tile.range(k, first_row + row_of(0));
            ranges[1] = tile.range(k, first_row + row_of(2));
        }
    }

    INGOT_DEVICE void load(const K &k, const Tile<K> &tile, int first_row, Index first_key)
    {
        if constexpr (by_key) {
#pragma unroll
            for (int w = 0; w < words; w++)
                shown[w] = k.mask(tile.batch, tile.head(0), 0,
                                  existing(first_key, (32 * w + threadIdx.x % 32) % keys));
        }
        if constexpr (by_element) {
#pragma unroll
            for (int i = 0; i < keys / 2; i++) {
                const int row = first_row + row_of(i);
                const Index head = tile.head(row), query = tile.query(row);
                const Index key = existing(first_key, key_of(i));
                const float bias = k.bias(tile.batch, head, query, key);
                const bool seen = by_key || k.mask(tile.batch, head, query, key);
                addend[i / 4][i % 4] = seen ? bias : HIDDEN;
            }
        }
    }

    // Scales the scores, puts them through the score function, and biases them.
    INGOT_DEVICE void rescore(const K &k, Scores &scores, const Tile<K> &tile, int first_row,
                              Index first_key) const
    {
#pragma unroll
        for (int i = 0; i < keys / 2; i++) {
            const int row = first_row + row_of(i);
            float score = scores[i / 4][i % 4] * float(K::scale);

            if constexpr (K::has_score)
                score = k.score(tile.batch, tile.head(row), tile.query(row),
                                existing(first_key, key_of(i)), &score);
            if constexpr (by_element)
                score = addend[i / 4][i % 4] == HIDDEN ? HIDDEN : score + addend[i / 4][i % 4];
            scores[i / 4][i % 4] = score;
        }
    }

    // Whether all the rows' ranges hold all the keys.
    INGOT_DEVICE bool is_whole(const Tile<K> &tile, int first_row, Index first_key) const
    {
        if constexpr (!Tile<K>::ranged)
            return first_key + keys <= tile.end(first_row);
        return !__ballot_sync(~0u, first_key < greater(ranges[0].first, ranges[1].first) ||
                                       first_key + keys > lesser(ranges[0].end, ranges[1].end));
    }

    // A hidden score replaces whatever was there, NaN included.
    INGOT_DEVICE void apply(const K &k, Scores &scores, const Tile<K> &tile, int first_row,
                            Index first_key) const
    {
        uint32_t bits[words];
        bool plain = is_whole(tile, first_row, first_key);

#pragma unroll
        for (int w = 0; w < words; w++) {
            bits[w] = by_key ? __ballot_sync(~0u, shown[w]) : ~0u;
            plain &= bits[w] == ~0u;
        }
        if constexpr (!scales_late)
            rescore(k, scores, tile, first_row, first_key);
        if (plain)
            return;

        const int column = key_of(0);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Range<Index> r = Tile<K>::ranged
                                       ? ranges[half]
                                       : Range<Index>{0, tile.end(first_row + row_of(2 * half))};
            const Index first = r.first - first_key - column, end = r.end - first_key - column;
#pragma unroll
            for (int i = 0; i < keys / 4; i++) {
                const int key = i / 2 * 8 + i % 2;
                if ((K::has_first && key < first) || key >= end ||
                    (by_key && !(bits[key / 32] >> column >> key % 32 & 1)))
                    scores[i / 2][2 * half + i % 2] = HIDDEN;
            }
        }
    }
};

// What takes a score, as Adjustment leaves it, to a power of two.
template <class K>
constexpr float GAIN = Adjustment<K, 16>::scales_late ? float(K::scale) * LOG2_E : LOG2_E;

// The weight of a score, given a peak that is not below it. Subtracting first keeps a bias near
// the least float, which is how exported models spell a mask, from overflowing.
template <class K>
INGOT_DEVICE float weight(float score, float peak)
{
    return approx_ex2((score - peak) * GAIN<K>);
}

// Where every score so far is hidden, any finite peak gives them all no weight.
INGOT_DEVICE float finite_peak(float peak)
{
    return peak == HIDDEN ? 0.f : peak;
}

// One warp's attention for sixteen rows and `columns` of the values, or with one of the two
// `halves`, for the first eight. The weights multiply the values as Element.
template <class K, int columns, class Element = typename K::Element, int halves = 2>
struct Softmax {
    float peak[2] = {HIDDEN, HIDDEN};
    float total[2] = {};             // of this lane's weights
    float sums[columns / 8][4] = {}; // of values, times their weights

    // Turns scores into weights, laid out as the first operand of a product with the values, and
    // brings what has been summed so far to their peak. When `first`, nothing has. Floats stay
    // in their lanes, so that product takes a step's even keys first, and then its odd ones.
    template <int tiles>
    INGOT_DEVICE void weigh(float (&scores)[tiles][4], uint32_t (&weights)[8 * tiles / STEP<K>][4],
                            bool first)
    {
#pragma unroll
        for (int half = 0; half < halves; half++) {
            float top = peak[half], sum = 0;
#pragma unroll
            for (int i = 0; i < tiles; i++)
                top = fmaxf(top, fmaxf(scores[i][2 * half], scores[i][2 * half + 1]));
            top = fmaxf(top, shuffle_xor(top, 1));
            top = fmaxf(top, shuffle_xor(top, 2));

            const float base = finite_peak(top);
#pragma unroll
            for (int i = 0; i < tiles; i++) {
                const float low = weight<K>(scores[i][2 * half], base);
                const float high = weight<K>(scores[i][2 * half + 1], base);
                if constexpr (is_same<Element, float>) {
                    weights[i][half] = __float_as_uint(low);
                    weights[i][half + 2] = __float_as_uint(high);
                } else {
                    weights[i / 2][i % 2 * 2 + half] = pack2<Element>(low, high);
                }
                sum += low + high;
            }
            if (!first)
                rescale(half, weight<K>(peak[half], base));
            peak[half] = top;
            total[half] += sum;
        }
    }

    INGOT_DEVICE void rescale(int half, float factor)
    {
        total[half] *= factor;
#pragma unroll
        for (int i = 0; i < columns / 8; i++) {
            sums[i][2 * half] *= factor;
            sums[i][2 * half + 1] *= factor;
        }
    }

    INGOT_DEVICE float row_total(int half) const
    {
        const float pair = total[half] + shuffle_xor(total[half], 1);
        return pair + shuffle_xor(pair, 2);
    }
};

// What makes a row's sums into its result. A row that saw no key gives zeros, or in a plain
// softmax, zero times infinity.
template <class K>
INGOT_DEVICE float normalizer(const K &k, const Tile<K> &tile, int row, float peak, float total)
{
    float sink = 0;

    if constexpr (K::has_sinks)
        sink = approx_ex2(k.sink(tile.batch, tile.head(row)) * LOG2_E - peak * GAIN<K>);
    return total == 0 && !K::plain ? 0.f : approx_rcp(K::has_sinks ? total + sink : total);
}

} // namespace attention
