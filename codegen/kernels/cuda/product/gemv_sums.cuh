// The arithmetic of the gemv family: one warp's sums for a tile of weight rows.
//
// Weights reach a warp through ldmatrix, two pieces at a time. Lane l
// gets word l % 4 of each piece of rows l / 4 and l / 4 + 8, whatever the word holds. A sum may run
// in any order, so the lane simply pairs that word with the same columns of the activations.
#pragma once

#include "gemv_ring.cuh"
#include "quantized.cuh"
#include "scalar.h"

namespace gemv_detail
{

// The activations in shared memory, as elements.
template <class K>
struct Elements {
    using G = Geometry<K>;
    using Element = typename K::Element;

    // Neighbouring rows are staggered by what four lanes read, so that they share no bank.
    static constexpr int line = 128 / sizeof(Element);
    static constexpr int pitch = (G::padded_depth + line - 1) / line * line +
                                 (G::piece_columns < line ? G::piece_columns : line / 8);

    Element at[K::m][pitch];

    template <int lanes>
    INGOT_DEVICE void store(int token, int chunk, const float (&values)[lanes])
    {
        store_chunk(&at[token][chunk * lanes], values);
    }

    // The second of two pieces may be past the end.
    INGOT_DEVICE void pad()
    {
        constexpr int padding = G::padded_depth - K::depth;
        if constexpr (padding > 0)
            each_item<Team<K>, K::m * padding, 1>(
                [&](unsigned item) { at[item / padding][K::depth + item % padding] = Element{}; });
    }
};

// The scales and zero points of a block's rows, in shared memory.
template <class K, bool quantized = K::bits != 0>
struct Scales {
};

template <class K>
struct Scales<K, true> {
    float at[K::has_zeros ? 2 : 1][K::block_rows][K::groups | 1]; // an odd pitch, for the banks

    template <class Index>
    INGOT_DEVICE void request(const K &k, Index batch, Index first, int rows)
    {
        const float *from[2] = {k.b_scales(batch, first)};

        if constexpr (K::has_zeros)
            from[1] = k.b_zeros(batch, first);
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < unsigned(rows * K::groups); i += Team<K>::threads) {
#pragma unroll
            for (int array = 0; array <= K::has_zeros; array++)
                cp_async<4>(shared_address(&at[array][i / K::groups][i % K::groups]),
                            from[array] + i);
        }
        cp_async_commit();
    }

    // Rows past the block's last repeat it.
    INGOT_DEVICE RowScales<K> of_row(int row) const
    {
        if constexpr (K::block_rows % K::tile_rows != 0)
            row = min(row, int(K::block_rows) - 1);
        return {at[0][row], at[K::has_zeros][row]};
    }
};

// The pieces in a *run*, which shares a scale that is applied once, to the run's sums of exact
// codes. It divides `limit`. It is 0 when a group can end inside a piece.
template <class K>
INGOT_DEVICE constexpr int run_pieces(int limit = Geometry<K>::warp_pieces)
{
    using G = Geometry<K>;
    const int64_t columns = K::groups > 1 ? K::group : limit * G::piece_columns;
    int run = columns % G::piece_columns ? 0 : limit;

    while (run && (columns / G::piece_columns % run || G::warp_pieces % run || limit % run))
        run--;
    return run;
}

// The two pieces that a warp is at.
template <class K>
struct Place {
    using G = Geometry<K>;

    int first_row; // of the tile, in the block
    int first;     // the first of the warp's pieces in this stage, counted along the row
    int own;       // counted from `first`: a constant, once loops are unrolled
    bool last;     // the row has no more

    // Which run of `pieces` holds the one on this side, with as much as possible left constant.
    template <int pieces>
    INGOT_DEVICE int among(int side) const
    {
        if constexpr (G::warp_pieces % pieces == 0 || pieces % G::warp_pieces == 0)
            return int(unsigned(first) / pieces) + (own + side) / pieces;
        return unsigned(first + own + side) / pieces;
    }

    INGOT_DEVICE int piece(int side) const { return first + own + side; }

    INGOT_DEVICE bool ends(int run, int side) const
    {
        return (own + side + 1) % run == 0 || (last && side == 1);
    }

    // For groups of whole pieces. Padding counts as the last group.
    INGOT_DEVICE int group(int side) const
    {
        if constexpr (K::groups == 1)
            return 0;
        else if constexpr (K::groups * K::group >= G::padded_depth)
            return among<K::group / G::piece_columns>(side);
        else
            return min(among<K::group / G::piece_columns>(side), K::groups - 1);
    }
};

// With tensor cores. The weights are the instruction's 16 rows and the activations its 8 columns.
// Codes that cannot be summed in runs are scaled one by one.
template <class K>
struct TensorSums {
    using G = Geometry<K>;
    using Activations = Elements<K>;
    using Element = typename K::Element;
    using Pairs = Words<G::word_columns / 2>;
    static constexpr int token_tiles = (K::m + 7) / 8;

    const int lane = threadIdx.x % 32;
    float sums[G::row_tiles][token_tiles][4] = {};
    float unscaled[G::row_tiles][token_tiles][4] =
        {}; // of the current run; without codes, a second chain of sums
    float x_totals[token_tiles][4] = {}; // of the current run

    INGOT_DEVICE Pairs activations(const Activations &in, int tile, int piece) const
    {
        const int token = min(8 * tile + lane / 4, int(K::m) - 1);
        return *reinterpret_cast<const Pairs *>(
            &in.at[token][piece * G::piece_columns + lane % 4 * G::word_columns]);
    }

    INGOT_DEVICE void add_codes(const Activations &in, const Scales<K> &scales,
                                const uint32_t (&words)[G::row_tiles][4], int first_row, int piece,
                                int side)
    {
        constexpr uint32_t ones = is_same<Element, f16> ? 0x3c003c00u : 0x3f803f80u;
        const int column = piece * G::piece_columns + lane % 4 * G::word_columns;
        Pairs x[token_tiles];

#pragma unroll
        for (int t = 0; t < token_tiles; t++)
            x[t] = activations(in, t, piece);
#pragma unroll
        for (int pair = 0; pair < G::word_columns / 2; pair += 2) {
#pragma unroll
            for (int r = 0; r < G::row_tiles; r++) {
                uint32_t a[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const uint32_t word = words[r][2 * side + i % 2];
                    const int row = first_row + 16 * r + i % 2 * 8 + lane / 4;
                    if (16 * r + i % 2 * 8 >= K::tile_rows)
                        a[i] = 0;
                    else if constexpr (run_pieces<K>() > 0)
                        a[i] = code_pair<K, Element>(word, pair + i / 2);
                    else
                        a[i] = scales.of_row(row).pair(word, column, pair + i / 2);
                }
#pragma unroll
                for (int t = 0; t < token_tiles; t++)
                    mma<Element>(run_pieces<K>() ? unscaled[r][t] : sums[r][t], a, x[t].at[pair],
                                 x[t].at[pair + 1]);
            }
            if constexpr (K::has_zeros && run_pieces<K>() > 0) {
#pragma unroll
                for (int t = 0; t < token_tiles; t++)
                    mma<Element>(x_totals[t], {ones, ones, ones, ones}, x[t].at[pair],
                                 x[t].at[pair + 1]);
            }
        }
    }

    // The codes were taken less the middle one, so another zero point leaves a multiple of the sum
    // of the activations to take away.
    INGOT_DEVICE void end_run(const Scales<K> &scales, int first_row, int group)
    {
        constexpr float unit = code_unit<K, Element>;
#pragma unroll
        for (int i = 0; i < K::tile_rows / 8; i++) {
            const RowScales<K> row = scales.of_row(first_row + 8 * i + lane / 4);
            const float scale = row.scales[group] * (1 / unit);
            const float shift = (row.zero(group) - middle_code<K::bits>)*unit;
#pragma unroll
            for (int j = 0; j < 2 * token_tiles; j++) {
                const int t = j / 2, e = i % 2 * 2 + j % 2;
                float &run = unscaled[i / 2][t][e];
                sums[i / 2][t][e] +=
                    scale * (K::has_zeros ? run - shift * x_totals[t][j % 2] : run);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * token_tiles; i++) {
            x_totals[i / 4][i % 4] = 0;
#pragma unroll
            for (int r = 0; r < G::row_tiles; r++)
                unscaled[r][i / 4][i % 4] = 0;
        }
    }

    INGOT_DEVICE void add(const Activations &in, const Scales<K> &scales,
                          const uint32_t (&words)[G::row_tiles][4], Place<K> at)
    {
        if constexpr (K::bits == 0) {
#pragma unroll
            for (int t = 0; t < token_tiles; t++) {
                const Pairs low = activations(in, t, at.piece(0)),
                            high = activations(in, t, at.piece(1));
#pragma unroll
                for (int r = 0; r < G::row_tiles; r++)
                    mma<Element>(at.own % 4 ? unscaled[r][t] : sums[r][t], words[r], low.at[0],
                                 high.at[0]);
            }
        } else {
#pragma unroll
            for (int side = 0; side < 2; side++) {
                add_codes(in, scales, words, at.first_row, at.piece(side), side);
                if constexpr (run_pieces<K>() > 0)
                    if (at.ends(run_pieces<K>(), side))
                        end_run(scales, at.first_row, at.group(side));
            }
        }
    }

    INGOT_DEVICE void publish(float (&out)[K::m][K::tile_rows]) const
    {
#pragma unroll
        for (int i = 0; i < K::tile_rows / 8; i++) {
#pragma unroll
            for (int j = 0; j < 2 * token_tiles; j++) {
                const int token = j / 2 * 8 + lane % 4 * 2 + j % 2;
                const int e = i % 2 * 2 + j % 2;
                if (token < K::m)
                    out[token][8 * i + lane / 4] =
                        sums[i / 2][j / 2][e] + (K::bits ? 0 : unscaled[i / 2][j / 2][e]);
            }
        }
    }
};

// In true f32, with the same interface.
template <class K>
struct FloatSums {
    using G = Geometry<K>;
    using Activations = Elements<K>;

    const int lane = threadIdx.x % 32;
    float sums[K::tile_rows / 8][K::m] = {};

    INGOT_DEVICE void add(const Activations &in, const Scales<K> &scales,
                          const uint32_t (&words)[G::row_tiles][4], Place<K> at)
    {
#pragma unroll
        for (int j = 0; j < 2 * G::word_columns; j++) {
            const int side = j / G::word_columns, code = j % G::word_columns;
            const int column = at.piece(side) * G::piece_columns + lane % 4 * G::word_columns;
#pragma unroll
            for (int i = 0; i < K::tile_rows / 8; i++) {
                const uint32_t word = words[i / 2][2 * side + i % 2];
                float weight = __uint_as_float(word);
                if constexpr (K::bits != 0)
                    weight =
                        scales.of_row(at.first_row + 8 * i + lane / 4).weight(word, column, code);
#pragma unroll
                for (int token = 0; token < K::m; token++)
                    sums[i][token] = fmaf(weight, in.at[token][column + code], sums[i][token]);
            }
        }
    }

    INGOT_DEVICE void publish(float (&out)[K::m][K::tile_rows]) const
    {
#pragma unroll
        for (int i = 0; i < K::tile_rows / 8; i++) {
#pragma unroll
            for (int token = 0; token < K::m; token++) {
                const float pair = sums[i][token] + shuffle_xor(sums[i][token], 1);
                const float all = pair + shuffle_xor(pair, 2);
                if (lane % 4 == 0)
                    out[token][8 * i + lane / 4] = all;
            }
        }
    }
};

} // namespace gemv_detail
