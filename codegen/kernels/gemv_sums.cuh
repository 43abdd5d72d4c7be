// The arithmetic of the gemv family: one warp's sums for a tile of weight rows.
//
// Weights reach a warp through ldmatrix in *pieces* of 16 bytes a row, two pieces at a time. Lane l
// gets word l % 4 of each piece of rows l / 4 and l / 4 + 8, whatever the word holds. A sum may run
// in any order, so the lane simply pairs that word with the same columns of the activations.
#pragma once

#include "quantized.cuh"

namespace gemv_detail
{

template <class K>
struct Geometry {
    using Element = typename K::Element;
    static constexpr int word_columns = 32 / (K::bits ? K::bits : 8 * sizeof(Element));
    static constexpr int piece_columns = 4 * word_columns;
    static constexpr int row_pieces = K::depth / piece_columns, row_bytes = 16 * row_pieces;
    static constexpr int padded_depth = (row_pieces + 1) / 2 * 2 * piece_columns;
    static constexpr int row_tiles = (K::tile_rows + 15) / 16;
    static constexpr int warp_pieces = K::stage_bytes / K::warps / 16;
};

// The activations, and the block's scales and zero points, in shared memory.
template <class K>
struct Operands {
    using Element = typename K::Element;

    // Neighbouring rows are staggered by what four lanes read, so that they share no bank.
    static constexpr int line = 128 / sizeof(Element), piece = Geometry<K>::piece_columns;
    static constexpr int pitch =
        (Geometry<K>::padded_depth + line - 1) / line * line + (piece < line ? piece : line / 8);

    INGOT_DEVICE static constexpr int scale_count()
    {
        if constexpr (K::bits != 0)
            return (K::has_zeros ? 2 : 1) * K::block_rows * (K::groups | 1);
        return 4;
    }

    alignas(16) Element x[K::m][pitch];
    float scales[scale_count()];

    // Zero points follow the scales. Rows past the block's last repeat it.
    INGOT_DEVICE RowScales<K> row_scales(int row) const
    {
        const float *first = scales + min(row, int(K::block_rows) - 1) * (K::groups | 1);
        return {first, first + K::block_rows * (K::groups | 1)};
    }
};

template <int count>
struct alignas(count >= 4 ? 16 : 4 * count) Words {
    uint32_t at[count];
};

// With tensor cores. The weights are the instruction's 16 rows and the activations its 8 columns.
template <class K>
struct TensorSums {
    using G = Geometry<K>;
    using Element = typename K::Element;
    using Pairs = Words<G::word_columns / 2>;
    static constexpr int token_tiles = (K::m + 7) / 8;

    const int lane = threadIdx.x % 32;
    float sums[G::row_tiles][token_tiles][4] = {};
    float unscaled[G::row_tiles][token_tiles][4] = {}; // of the current run
    float x_totals[token_tiles][4] = {};               // likewise

    // The pieces in a run that shares a scale, which is then applied once, to the run's sums of
    // exact codes. It is 0 when a group can end inside a piece, and each weight must be scaled.
    INGOT_DEVICE static constexpr int run_pieces()
    {
        if (K::groups > 1 && K::group % G::piece_columns)
            return 0;

        int run = G::warp_pieces;
        while (K::groups > 1 && (K::group / G::piece_columns % run || G::warp_pieces % run))
            run--;
        return run;
    }

    INGOT_DEVICE Pairs activations(const Operands<K> &in, int tile, int piece) const
    {
        const int token = min(8 * tile + lane / 4, int(K::m) - 1);
        return *reinterpret_cast<const Pairs *>(
            &in.x[token][piece * G::piece_columns + lane % 4 * G::word_columns]);
    }

    INGOT_DEVICE void add_codes(const Operands<K> &in, const uint32_t (&words)[G::row_tiles][4],
                                int first_row, int piece, int side)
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
                    else if constexpr (run_pieces() > 0)
                        a[i] = centered_pair<Element, K::bits>(word, pair + i / 2);
                    else
                        a[i] = in.row_scales(row).pair(word, column, pair + i / 2);
                }
#pragma unroll
                for (int t = 0; t < token_tiles; t++)
                    mma<Element>(run_pieces() ? unscaled[r][t] : sums[r][t], a, x[t].at[pair],
                                 x[t].at[pair + 1]);
            }
            if constexpr (K::has_zeros && run_pieces() > 0) {
#pragma unroll
                for (int t = 0; t < token_tiles; t++)
                    mma<Element>(x_totals[t], {ones, ones, ones, ones}, x[t].at[pair],
                                 x[t].at[pair + 1]);
            }
        }
    }

    // The codes were taken less the middle one, so another zero point leaves a multiple of the sum
    // of the activations to take away.
    INGOT_DEVICE void end_run(const Operands<K> &in, int first_row, int piece)
    {
        const int group = RowScales<K>::group_of(piece * G::piece_columns);
#pragma unroll
        for (int i = 0; i < K::tile_rows / 8; i++) {
            const RowScales<K> row = in.row_scales(first_row + 8 * i + lane / 4);
            const float scale = row.scales[group], shift = row.zero(group) - middle_code<K::bits>;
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

    // Adds the row's pieces `piece` and `piece + 1`, the first of which is this warp's `own`th in
    // the stage. They are the `last` that the row has.
    INGOT_DEVICE void add(const Operands<K> &in, const uint32_t (&words)[G::row_tiles][4],
                          int first_row, int piece, int own, bool last)
    {
        if constexpr (K::bits == 0) {
#pragma unroll
            for (int t = 0; t < token_tiles; t++) {
                const Pairs low = activations(in, t, piece), high = activations(in, t, piece + 1);
#pragma unroll
                for (int r = 0; r < G::row_tiles; r++)
                    mma<Element>(sums[r][t], words[r], low.at[0], high.at[0]);
            }
        } else {
#pragma unroll
            for (int side = 0; side < 2; side++) {
                add_codes(in, words, first_row, piece + side, side);
                if constexpr (run_pieces() > 0)
                    if ((own + side + 1) % run_pieces() == 0 || (last && side == 1))
                        end_run(in, first_row, piece + side);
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
                if (token < K::m)
                    out[token][8 * i + lane / 4] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            }
        }
    }
};

// In true f32, with the same interface.
template <class K>
struct FloatSums {
    using G = Geometry<K>;

    const int lane = threadIdx.x % 32;
    float sums[K::tile_rows / 8][K::m] = {};

    INGOT_DEVICE void add(const Operands<K> &in, const uint32_t (&words)[G::row_tiles][4],
                          int first_row, int piece, int, bool)
    {
#pragma unroll
        for (int j = 0; j < 2 * G::word_columns; j++) {
            const int side = j / G::word_columns, code = j % G::word_columns;
            const int column = (piece + side) * G::piece_columns + lane % 4 * G::word_columns;
#pragma unroll
            for (int i = 0; i < K::tile_rows / 8; i++) {
                const uint32_t word = words[i / 2][2 * side + i % 2];
                float weight = __uint_as_float(word);
                if constexpr (K::bits != 0)
                    weight = in.row_scales(first_row + 8 * i + lane / 4).weight(word, column, code);
#pragma unroll
                for (int token = 0; token < K::m; token++)
                    sums[i][token] = fmaf(weight, in.x[token][column + code], sums[i][token]);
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
