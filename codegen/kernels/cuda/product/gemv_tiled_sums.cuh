// The arithmetic of the gemv_tiled family: what its ring holds, and one warp's sums of it.
//
// The weights are the tensor cores' tall operand, which they take from registers, 16 rows to a
// warp: a *strip*. So a code is decoded as it leaves shared memory, and no wide copy is stored.
#pragma once

#include "quantized.cuh"
#include "tma.cuh"

namespace gemv_tiled_detail
{

// A *stage* is 128 bytes of each row's codes, in 8 *pieces*, with all that belongs to their
// columns.
template <class K>
struct Geometry {
    static constexpr int warps = K::threads / 32 - 4, token_tiles = K::tile_m / 8;
    static constexpr int word_columns = 32 / K::bits, piece_columns = 4 * word_columns;
    static constexpr int stage_depth = 8 * piece_columns;
    static constexpr int steps = (K::depth + stage_depth - 1) / stage_depth;
    static constexpr int runs = stage_depth / K::run, slabs = stage_depth / Slabs<K>::width;

    // Of a column of the first row's activations, in bytes.
    INGOT_DEVICE static constexpr int slab_offset(unsigned column)
    {
        constexpr int width = Slabs<K>::width;
        return column / width * K::tile_m * SLAB_ROW_BYTES + column % width * 2;
    }

    // A *unit* of sums is a strip for 8 rows, as a warp holds it. The padding staggers the banks.
    using Unit = float4[32 + 4];
    static constexpr int tile_strips = K::tile_n / 16, units = tile_strips * token_tiles;
    static constexpr int own_units = (units + K::split - 1) / K::split;

    struct Ring {
        char codes[K::stages][K::tile_n][SLAB_ROW_BYTES];
        char activations[K::stages][slabs][K::tile_m][SLAB_ROW_BYTES];
        float factors[K::stages][K::tile_n][1 + K::has_zeros][runs]; // scales, then zero points
    };

    struct Sums {
        Unit of_warps[K::warps_k][units];
        Unit of_blocks[K::split][K::split > 1 ? own_units : 1];
    };

    struct Shared {
        union {
            Ring ring;
            Sums sums;
        };
        uint64_t full[K::stages], empty[K::stages], summed;
    };
};

// The row of activations in a column of mma's. With the bits reversed, the lanes that read together
// meet different banks.
template <class K>
INGOT_DEVICE int token_in(int column)
{
    return K::wgmma ? column : column % 2 * 4 + (column & 2) + column / 4;
}

// One warp's strips and columns in each stage. Places are counted from its first.
template <class K>
class Share
{
    using G = Geometry<K>;

    const typename G::Ring &ring;
    uint32_t codes, factors; // the lane's first, in bytes

  public:
    static constexpr int depth = G::stage_depth / K::warps_k;
    const int first_strip, part;

    INGOT_DEVICE Share(const typename G::Ring &ring, int warp)
        : ring(ring), first_strip(warp % (G::warps / K::warps_k) * K::strips),
          part(warp / (G::warps / K::warps_k))
    {
        const unsigned lane = threadIdx.x % 32;
        const unsigned row = 16 * first_strip + (K::wgmma ? lane / 4 : lane % 16);
        const bool second = !K::wgmma && K::span > G::piece_columns && lane >= 16;

        codes = row * SLAB_ROW_BYTES + 16 * ((part * (8 / K::warps_k) + second) ^ row % 8);
        factors = (16 * first_strip + lane / 4) * sizeof ring.factors[0][0] +
                  unsigned(part * depth) / K::run * sizeof(float);
        keep(codes), keep(factors); // so that each address is a constant away
    }

    INGOT_DEVICE const char *activations(int stage) const { return ring.activations[stage][0][0]; }

    // For mma: the lane's words of `count` pieces: for each, of its upper row and of its lower.
    template <int count>
    INGOT_DEVICE void load(uint32_t (&words)[count][2], int stage, int strip, int column) const
    {
        constexpr int together = count > 1 ? 2 : 1;
#pragma unroll
        for (int i = 0; i < count; i += together)
            ldmatrix(reinterpret_cast<uint32_t(&)[2 * together]>(words[i]),
                     shared_address(ring.codes[stage][16 * strip]) +
                         (codes ^ 16 * (column / G::piece_columns + i)));
    }

    // For wgmma: a whole piece of the lane's upper or lower row.
    INGOT_DEVICE const Words<4> &piece(int stage, int lower, int column) const
    {
        return *reinterpret_cast<const Words<4> *>(ring.codes[stage][8 * lower] +
                                                   (codes ^ 16 * (column / G::piece_columns)));
    }

    INGOT_DEVICE GroupDecoder<K> decoder(int stage, int strip, int lower, int column) const
    {
        const float *row = ring.factors[stage][16 * strip + 8 * lower][0] + factors / 4;
        return GroupDecoder<K>({row, row + G::runs}, column / K::run);
    }
};

// One warp's sums, by mma. As in gemv, a lane pairs a whole word with the same columns'
// activations.
template <class K>
class StripSums
{
    using G = Geometry<K>;
    using Element = typename K::Element;
    static constexpr int pieces = K::span / G::piece_columns;
    using Pairs = Words<G::word_columns / 2>;
    using Activations = Pairs[pieces][G::token_tiles];
    using Sums = float[G::token_tiles][4];

    const Share<K> &share;
    uint32_t first_pairs;       // the lane's, in bytes
    Sums sums[K::strips] = {};  // unscaled, if a row has one scale
    float scales[K::strips][2]; // those that are yet to be applied

    // Those that meet the lane's word of each piece. The swizzle moves 16 bytes at a time.
    INGOT_DEVICE void load(Activations &x, int stage, int column) const
    {
        constexpr int words = G::word_columns / 2, part = words < 4 ? words : 4;
#pragma unroll
        for (int i = 0; i < pieces * words; i += part) {
            const int at = G::slab_offset(column + i / words * G::piece_columns + i % words * 2);
            const char *from = share.activations(stage) + (first_pairs ^ at % SLAB_ROW_BYTES) +
                               at / SLAB_ROW_BYTES * SLAB_ROW_BYTES;
#pragma unroll
            for (int t = 0; t < G::token_tiles; t++)
                reinterpret_cast<Words<part> &>(x[i / words][t].at[i % words]) =
                    *reinterpret_cast<const Words<part> *>(from + 8 * t * SLAB_ROW_BYTES);
        }
    }

    INGOT_DEVICE static void add_piece(Sums &to, const uint32_t *words,
                                       const GroupDecoder<K> (&decoders)[2],
                                       const Pairs (&x)[G::token_tiles])
    {
#pragma unroll
        for (int pair = 0; pair < G::word_columns / 2; pair += 2) {
            uint32_t weights[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                weights[i] = decoders[i % 2].pair(words[i % 2], pair + i / 2);
#pragma unroll
            for (int t = 0; t < G::token_tiles; t++)
                mma<Element>(to[t], weights, x[t].at[pair], x[t].at[pair + 1]);
        }
    }

    INGOT_DEVICE void add_span(Sums &to, const Activations &x, int stage, int strip, int column)
    {
        const GroupDecoder<K> decoders[] = {share.decoder(stage, strip, 0, column),
                                            share.decoder(stage, strip, 1, column)};
        uint32_t words[pieces][2];

        share.load(words, stage, strip, column);
#pragma unroll
        for (int piece = 0; piece < pieces; piece++)
            add_piece(to, words[piece], decoders, x[piece]);
        scales[strip][0] = decoders[0].scale, scales[strip][1] = decoders[1].scale;
    }

  public:
    INGOT_DEVICE explicit StripSums(const Share<K> &share) : share(share)
    {
        const int lane = threadIdx.x % 32, token = token_in<K>(lane / 4);

        first_pairs = G::slab_offset(share.part * share.depth + lane % 4 * G::word_columns) +
                          token * SLAB_ROW_BYTES ^
                      16 * token;
        keep(first_pairs);
    }

    INGOT_DEVICE void add_stage(int stage)
    {
#pragma unroll
        for (int column = 0; column < share.depth; column += K::span) {
            Activations x;

            load(x, stage, column);
#pragma unroll
            for (int strip = 0; strip < K::strips; strip++) {
                Sums span = {};

                add_span(K::groups > 1 ? span : sums[strip], x, stage, strip, column);
#pragma unroll
                for (int i = 0; i < 4 * G::token_tiles * (K::groups > 1); i++)
                    sums[strip][i / 4][i % 4] += scales[strip][i / 2 % 2] * span[i / 4][i % 4];
                __syncwarp(); // keeps each scale's load near, or every span waits in registers
            }
        }
    }

    INGOT_DEVICE void publish(typename G::Unit (&units)[G::units]) const
    {
#pragma unroll
        for (int i = 0; i < K::strips * G::token_tiles; i++) {
            const int strip = i % K::strips, t = i / K::strips;
            const float(&s)[4] = sums[strip][t];
            const float upper = K::groups > 1 ? 1 : scales[strip][0];
            const float lower = K::groups > 1 ? 1 : scales[strip][1];

            units[t * G::tile_strips + share.first_strip + strip][threadIdx.x % 32] =
                make_float4(upper * s[0], upper * s[1], lower * s[2], lower * s[3]);
        }
    }
};

// One warp's sums, by wgmma. A *volley* of products runs while the codes of the next are decoded.
template <class K>
class GroupSums
{
    using G = Geometry<K>;
    using Element = typename K::Element;
    static constexpr int volley = K::span < 64 ? K::span : 64;
    static constexpr int pairs = G::word_columns / 2;
    using Operands = uint32_t[volley / 16][4];

    const Share<K> &share;
    float sums[K::tile_m / 2] = {}, unscaled[K::tile_m / 2] = {};
    float scales[2] = {}; // of `unscaled`

    // Of each 8 columns, a lane multiplies pair lane % 4. So four lanes read the same word, or two.
    INGOT_DEVICE void decode(Operands &out, const GroupDecoder<K> (&decoders)[2], int stage,
                             int column) const
    {
        const int own = threadIdx.x % 4 % pairs;
#pragma unroll
        for (int i = 0; i < volley / 4; i++) {
            const int at = column + i / 2 * 8;
            const uint32_t word =
                share.piece(stage, i % 2, at)
                    .at[at % G::piece_columns / G::word_columns + threadIdx.x % 4 / pairs];

            out[i / 4][i % 4] = K::bits == 8
                                    ? decoders[i % 2].pair(word, own)
                                    : decoders[i % 2].pair(word >> own * K::bits, at / 2 % pairs);
        }
    }

    INGOT_DEVICE void multiply(Operands &weights, uint64_t activations, int own)
    {
        for (auto &step : weights)
            keep(step);
        wgmma_fence();
#pragma unroll
        for (int at = 0; at < volley; at += 16)
            wgmma<Element, K::tile_m>(unscaled, weights[at / 16],
                                      activations + G::slab_offset(own + at) / 16,
                                      (own + at) % K::span != 0);
        wgmma_commit();
    }

    INGOT_DEVICE void end_span()
    {
        wgmma_wait<0>();
        keep(unscaled);
#pragma unroll
        for (int i = 0; i < K::tile_m / 2; i++)
            sums[i] = fmaf(scales[i / 2 % 2], unscaled[i], sums[i]);
    }

  public:
    INGOT_DEVICE explicit GroupSums(const Share<K> &share) : share(share) {}

    INGOT_DEVICE void add_stage(int stage)
    {
        const uint64_t activations = wgmma_descriptor(shared_address(share.activations(stage)) +
                                                      G::slab_offset(share.part * share.depth));
        GroupDecoder<K> decoders[2];
#pragma unroll
        for (int own = 0; own < share.depth; own += volley) {
            const bool starts = own % K::span == 0;
            Operands weights;
#pragma unroll
            for (int i = 0; i < 2 * starts; i++)
                decoders[i] = share.decoder(stage, 0, i, own);
            decode(weights, decoders, stage, own);
            if (own > 0 && starts)
                end_span();
            else if (own > 0)
                wgmma_wait<0>(); // frees the last volley's registers
            scales[0] = decoders[0].scale, scales[1] = decoders[1].scale;
            multiply(weights, activations, own);
        }
        end_span();
    }

    INGOT_DEVICE void publish(typename G::Unit (&units)[G::units]) const
    {
#pragma unroll
        for (int t = 0; t < G::token_tiles; t++)
            units[t * G::tile_strips + share.first_strip][threadIdx.x % 32] =
                make_float4(sums[4 * t], sums[4 * t + 1], sums[4 * t + 2], sums[4 * t + 3]);
    }
};

} // namespace gemv_tiled_detail
