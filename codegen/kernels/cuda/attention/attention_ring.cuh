// Attention for few rows of many sequences, where bandwidth is what counts: a server's decoding.
// The keys are dealt out as attention_merge.cuh says. Each warp streams its share through a ring
// of its own, two passes long, and waits for no other. So a processor holds many small blocks,
// and those that stream hide the ones that are finding their pages or merging.
//
// Keys lie evenly, `key_stride` bytes apart, for sixteen at a time; values likewise.
#pragma once

#include "attention_merge.cuh"
#include "attention_registers.cuh"

namespace attention
{

constexpr int STAGES = 2; // more are no faster

// One pass of a warp in shared memory. A row is a key and then its value, in units of 16 bytes.
template <class K>
struct Slot {
    using Index = typename K::Index;
    static constexpr bool coded = keys_are_codes<K>();
    static constexpr int unit_chunks = coded ? 2 : 1;
    static constexpr int key_units = K::k_chunks / unit_chunks;
    static constexpr int value_units = K::v_chunks / unit_chunks;
    static constexpr int row_bytes = (key_units + value_units + 7) / 8 * 128;
    static constexpr int bytes = K::warp_keys * row_bytes;

    uint32_t start; // within shared memory

    // Reversing the row's bits spreads over the banks one unit of eight rows, two of four, and four
    // of two, which are the ways that a slot is read.
    INGOT_DEVICE uint32_t at(unsigned row, unsigned unit) const
    {
        const unsigned reversed = (row & 1) << 2 | (row & 2) | (row & 4) >> 2;

        return start + row * row_bytes + 16 * (unit ^ reversed);
    }

    // Sixteen rows of keys or of values, whose first is key `first`. Those that are not `seen`
    // become zeros, for no weight is small enough to hide a NaN.
    template <unsigned units, int64_t stride_bytes>
    INGOT_DEVICE void copy(int row, int unit, const void *from, Index first,
                           Range<Index> seen) const
    {
#pragma unroll
        for (int i = 0; i < units / 2; i++) {
            const unsigned item = 32 * i + threadIdx.x % 32;
            const Index key = first + item / units;

            cp_async(shared_address(shared_memory()) + at(row + item / units, unit + item % units),
                     static_cast<const char *>(from) + item / units * stride_bytes +
                         item % units * 16,
                     key < seen.end && (!K::has_first || key >= seen.first));
        }
    }
};

// Where a pass lies in global memory. It is found a pass ahead, since that may look up pages.
template <class K>
struct Source {
    using Index = typename K::Index;
    using S = Slot<K>;
    static constexpr int runs = K::warp_keys / 16;

    Index first;
    const void *keys[runs], *values[runs];

    INGOT_DEVICE void find(const K &k, const Tile<K> &tile, Index first_key)
    {
        first = first_key;
#pragma unroll
        for (int i = 0; i < runs; i++) {
            const Index key = lesser<Index>(first + 16 * i, (K::keys - 1) / 16 * 16);

            keys[i] = k.k_address(tile.batch, tile.kv_head, key, 0);
            values[i] = k.v_address(tile.batch, tile.kv_head, key, 0);
        }
    }

    INGOT_DEVICE void request(S slot, Range<Index> seen) const
    {
        if (first < seen.end) {
#pragma unroll
            for (int i = 0; i < runs; i++) {
                slot.template copy<S::key_units, K::key_stride>(16 * i, 0, keys[i], first + 16 * i,
                                                                seen);
                slot.template copy<S::value_units, K::value_stride>(16 * i, S::key_units, values[i],
                                                                    first + 16 * i, seen);
            }
        }
        cp_async_commit();
    }
};

// clang-format off
template <class T, bool codes> struct Multiplied { using Type = T; };
template <class T> struct Multiplied<T, true> { using Type = f16; };
// clang-format on

// The products of a slot. Codes are multiplied as f16, which one instruction makes of a pair.
template <class K>
struct SlotProducts : HeldQueries<K> {
    using Base = HeldQueries<K>;
    using Base::lane, Base::queries, Base::slabs;
    using S = Slot<K>;
    using Element = typename Multiplied<typename K::Element, S::coded>::Type;
    static constexpr int key_tiles = K::warp_keys / 8, halves = (LIVE_ROWS<K> + 7) / 8;
    static constexpr bool converts = !is_same<Element, typename K::Element>;
    using Sums = Softmax<K, K::value_size, Element, halves>;

    float scales[halves];

    // From bf16 to f16, by the power of two that takes the row's largest element to 2^14 or a
    // little more. That is exact for all that are at least 2^-31 of it.
    INGOT_DEVICE void convert_queries(int half)
    {
        float most = 0x1p-112f;
#pragma unroll
        for (int i = 0; i < 4 * slabs; i++) {
            const float2 pair = unpack2<bf16>(queries[0][i / 2][i % 2 * 2 + half]);
            most = fmaxf(most, fmaxf(fabsf(pair.x), fabsf(pair.y)));
        }
        most = fmaxf(most, shuffle_xor(most, 1));
        most = fmaxf(most, shuffle_xor(most, 2));

        const uint32_t exponent = (__float_as_uint(most) >> 23) - 14;
        const float inverse = __uint_as_float((254 - exponent) << 23);
        scales[half] = __uint_as_float(exponent << 23);
#pragma unroll
        for (int i = 0; i < 4 * slabs; i++) {
            uint32_t &word = queries[0][i / 2][i % 2 * 2 + half];
            const float2 pair = unpack2<bf16>(word);
            word = pack2<f16>(pair.x * inverse, pair.y * inverse);
        }
    }

    INGOT_DEVICE void prepare_queries()
    {
        if constexpr (converts) {
#pragma unroll
            for (int half = 0; half < halves; half++)
                convert_queries(half);
        } else {
            this->settle_queries();
        }
    }

    INGOT_DEVICE void score(S slot, float (&scores)[key_tiles][4]) const
    {
        using Chunk = typename Loaded<S::coded>::Chunk;
#pragma unroll
        for (int i = 0; i < slabs * key_tiles; i++) {
            const unsigned slab = i / key_tiles, chunk = 4 * slab + lane % 4;
            const uint32_t at = slot.at(i % key_tiles * 8 + lane / 4, chunk / S::unit_chunks) +
                                chunk % S::unit_chunks * 8;
            const uint4 key = widened<Element>(*reinterpret_cast<Chunk *>(shared_memory() + at));

            mma<Element>(scores[i % key_tiles], queries[0][2 * slab], key.x, key.y);
            mma<Element>(scores[i % key_tiles], queries[0][2 * slab + 1], key.z, key.w);
        }
        if constexpr (converts) {
#pragma unroll
            for (int i = 0; i < 2 * halves * key_tiles; i++)
                scores[i % key_tiles][i / key_tiles] *= scales[i / key_tiles / 2];
        }
    }

    // Transposed, a word of codes holds two columns of two keys. So a unit of codes makes two
    // products: of its even columns, and of its odd ones.
    INGOT_DEVICE void add_values(S slot, const uint32_t (&weights)[key_tiles / 2][4],
                                 Sums &softmax) const
    {
#pragma unroll
        for (int i = 0; i < key_tiles / 2 * S::value_units; i += 2) {
            const int step = i / S::value_units, unit = i % S::value_units;
            uint32_t words[4];

            ldmatrix<true>(words,
                           shared_address(shared_memory()) +
                               slot.at(16 * step + lane % 16, S::key_units + unit + lane / 16));
#pragma unroll
            for (int j = 0; j < 2; j++) {
                auto *const sums = &softmax.sums[(unit + j) * S::unit_chunks];

                if constexpr (S::coded) {
                    const uint4 v = widened<f16>(
                        uint2{prmt(words[2 * j], 0, 0x3120), prmt(words[2 * j + 1], 0, 0x3120)});
                    mma<f16>(sums[0], weights[step], v.x, v.z);
                    mma<f16>(sums[1], weights[step], v.y, v.w);
                } else {
                    mma<Element>(sums[0], weights[step], words[2 * j], words[2 * j + 1]);
                }
            }
        }
    }

    // Puts this lane's sums for one of its two rows in the order of the columns.
    INGOT_DEVICE void store_row(float4 *row, const float (*sums)[4], int half) const
    {
#pragma unroll
        for (int unit = 0; unit < S::value_units; unit++) {
            const float *even = sums[unit * S::unit_chunks] + 2 * half;

            if constexpr (S::coded) {
                const float *odd = sums[2 * unit + 1] + 2 * half;
                row[4 * unit + lane % 4] = {even[0], odd[0], even[1], odd[1]};
            } else {
                reinterpret_cast<float2 *>(row)[4 * unit + lane % 4] = {even[0], even[1]};
            }
        }
    }
};

template <class K>
struct Streaming : Dealt<K, K::warps * STAGES * Slot<K>::bytes> {
    using Index = typename K::Index;
    using Base = Dealt<K, K::warps * STAGES * Slot<K>::bytes>;
    using Base::k, Base::pass_keys, Base::tile, Base::warp;
    static_assert(K::tile_rows == 16 && K::tile_values == K::value_size);

    SlotProducts<K> products;
    typename SlotProducts<K>::Sums softmax;
    Adjustment<K, K::warp_keys> adjustment;
    Range<Index> seen;

    INGOT_DEVICE explicit Streaming(const K &kernel) : Base(kernel) {}

    INGOT_DEVICE Slot<K> slot(unsigned stage) const
    {
        return {(warp * STAGES + stage) * Slot<K>::bytes};
    }

    INGOT_DEVICE void fill_ring(Index first) const
    {
        Source<K> sources[STAGES];
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++)
            sources[stage].find(k, tile, first + stage * pass_keys);
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++)
            sources[stage].request(slot(stage), seen);
    }

    INGOT_DEVICE void pass(Slot<K> keys, Index first)
    {
        float scores[K::warp_keys / 8][4] = {};
        uint32_t weights[K::warp_keys / 16][4] = {};

        adjustment.load(k, tile, 0, first);
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        products.score(keys, scores);
        adjustment.apply(k, scores, tile, 0, first);
        softmax.weigh(scores, weights, false);
        products.add_values(keys, weights, softmax);
        __syncwarp();
    }

    INGOT_DEVICE void run()
    {
        if (!this->begin())
            return;
        products.load_queries(k, tile);
        adjustment.load_ranges(k, tile, 0);
        seen = tile.template hull<16>(k, 0);

        Index first = greater<Index>(seen.first, 0) / 16 * 16 + this->own_key();
        fill_ring(first);
        products.prepare_queries();
#pragma unroll 1
        for (unsigned stage = 0; first < seen.end; first += pass_keys) {
            Source<K> next;

            next.find(k, tile, first + STAGES * pass_keys);
            pass(slot(stage), first);
            next.request(slot(stage), seen);
            stage = stage + 1 < STAGES ? stage + 1 : 0;
        }
        this->merge(&softmax, products);
    }
};

} // namespace attention

template <class K>
INGOT_DEVICE void attention_ring(const K &k)
{
    attention::Streaming<K>(k).run();
}
