// Products of up to sixteen rows with a weight, whose time is that of reading the weight.
//
// A block takes `block_rows` rows of the weight and streams them through a ring of `stages`, each
// `stage_bytes` of `tile_rows` rows. The whole ring is requested before grid_wait(), and `ahead`
// more stages are sent for to L2, so memory stays busy while earlier kernels finish. The
// activations lie whole in shared memory. The warps split each stage along k.
#pragma once

#include "block.cuh"
#include "body.cuh"
#include "gemv_sums.cuh"
#include "ptx_sm90.cuh"

namespace gemv_detail
{

// A block's weights on their way through shared memory. Step s is part s % parts of tile s / parts.
// With `bulk` the copy engine fills it, which leaves the threads' own loads a clear path.
template <class K>
struct Ring {
    using G = Geometry<K>;
    static constexpr int parts = (G::row_bytes + K::stage_bytes - 1) / K::stage_bytes;
    static constexpr int most_steps = (K::block_rows + K::tile_rows - 1) / K::tile_rows * parts;
    static constexpr int pieces = parts > 1 ? K::stage_bytes / 16 : (G::row_pieces + 1) / 2 * 2;
    static constexpr int pitch = 16 * (pieces + 1); // an odd number of pieces, for the banks

    struct Shared {
        uint4 stages[K::stages][K::tile_rows][pitch / 16];
        uint64_t full[(K::stages + 1) / 2 * 2];
    };

    Shared &shared;
    const int rows, warp;
    const char *weights = nullptr;
    const int steps = (rows + K::tile_rows - 1) / K::tile_rows * parts;
    int slot = 0, phase = 0; // of the step being read

    INGOT_DEVICE void create() const
    {
        if constexpr (K::bulk) {
            if (warp == 0 && elect()) {
#pragma unroll
                for (int i = 0; i < K::stages; i++)
                    mbarrier_init(shared_address(&shared.full[i]), 1);
                mbarrier_init_fence();
            }
            __syncthreads();
        }
    }

    // The part of the weights that a step covers.
    struct Box {
        const char *first;
        int rows, bytes;
    };

    INGOT_DEVICE Box box(unsigned step) const
    {
        constexpr bool whole_rows = K::n % K::block_rows == 0 && K::block_rows % K::tile_rows == 0;
        constexpr bool whole_parts = G::row_bytes % K::stage_bytes == 0;
        const int row = step / parts * K::tile_rows, byte = step % parts * K::stage_bytes;

        return {weights + int64_t(row) * G::row_bytes + byte,
                whole_rows ? K::tile_rows : min(rows - row, int(K::tile_rows)),
                whole_parts ? K::stage_bytes : min(G::row_bytes - byte, int(K::stage_bytes))};
    }

    // Calls copy(row, address) for this warp's share of the box's rows.
    template <class Copy>
    INGOT_DEVICE void each_row(const Box &b, Copy copy) const
    {
#pragma unroll 4
        for (int first = 0; first < K::tile_rows; first += K::warps)
            if (first + warp < b.rows)
                copy(first + warp, b.first + int64_t(first + warp) * G::row_bytes);
    }

    INGOT_DEVICE void request(int step, int into) const
    {
        auto &stage = shared.stages[into];
        const Box b = box(step);

        if constexpr (K::bulk) {
            const uint32_t full = shared_address(&shared.full[into]);
            if (!elect())
                return;
            if (warp == 0)
                mbarrier_arrive_expect(full, b.rows * b.bytes);
            each_row(b, [&](int row, const char *from) {
                bulk_load(shared_address(stage[row]), from, b.bytes, full, EVICT_FIRST);
            });
        } else {
            each_item<K, K::tile_rows * pieces, 4>([&](unsigned item) {
                const int row = item / pieces, piece = item % pieces;
                if (row < b.rows && 16 * piece < b.bytes)
                    cp_async(shared_address(&stage[row][piece]),
                             b.first + int64_t(row) * G::row_bytes + 16 * piece);
            });
        }
    }

    INGOT_DEVICE void prefetch(int step) const
    {
        const Box b = box(step);
        if (elect())
            each_row(b, [&](int, const char *from) { bulk_prefetch(from, b.bytes); });
    }

    INGOT_DEVICE void fill() const
    {
#pragma unroll 1
        for (int step = 0; step < K::stages; step++) {
            if (step < steps)
                request(step, step);
            if constexpr (!K::bulk)
                cp_async_commit();
        }
        if constexpr (K::ahead > 0) {
#pragma unroll 1
            for (int step = K::stages; step < min(K::stages + K::ahead, steps); step++)
                prefetch(step);
        }
    }

    // Waits for the next step, and gives the shared address of its stage.
    INGOT_DEVICE uint32_t acquire() const
    {
        if constexpr (K::bulk) {
            mbarrier_wait(shared_address(&shared.full[slot]), phase);
        } else {
            cp_async_wait<K::stages - 1>();
            __syncthreads();
        }
        return shared_address(shared.stages[slot]);
    }

    // Hands that stage to a later step. The block has met since reading it if `synchronised`.
    INGOT_DEVICE void release(int step, bool synchronised)
    {
        if (most_steps > K::stages && step + K::stages < steps) {
            if (!synchronised)
                __syncthreads();
            request(step + K::stages, slot);
        }
        if constexpr (!K::bulk)
            cp_async_commit();
        if (++slot == K::stages && most_steps > K::stages)
            slot = 0, phase ^= 1;
    }
};

template <class K>
struct Gemv {
    using Index = typename K::Index;
    using Element = typename K::Element;
    using G = Geometry<K>;
    static constexpr int parts = Ring<K>::parts;
    static constexpr int row_pieces = G::row_pieces;
    static constexpr int row_blocks = (K::n + K::block_rows - 1) / K::block_rows;
    static constexpr int tiles = (K::block_rows + K::tile_rows - 1) / K::tile_rows;

    struct Shared {
        typename Ring<K>::Shared ring;
        Operands<K> operands;
        float of_warps[tiles > 1 ? 2 : 1][K::warps][K::m][K::tile_rows];
        alignas(16) float results[K::m][K::block_rows];
        uint64_t prologue[K::warps][2];
    };

    const K &k;
    Shared &shared = *reinterpret_cast<Shared *>(shared_memory());
    const int lane = threadIdx.x % 32, warp = warp_index<K>();
    const Index batch = K::batches == 1 ? 0 : blockIdx.x / row_blocks;
    const Index first =
        Index(K::batches == 1 ? blockIdx.x : blockIdx.x % row_blocks) * K::block_rows;
    const int rows =
        K::n % K::block_rows == 0 || first + K::block_rows <= K::n ? K::block_rows : K::n - first;
    Ring<K> ring{shared.ring, rows, warp};

    INGOT_DEVICE explicit Gemv(const K &kernel) : k(kernel) {}

    // The odd pitch spreads the rows over the banks.
    INGOT_DEVICE void request_scales(float *to, const float *from) const
    {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < unsigned(rows * K::groups); i += K::threads)
            cp_async<4>(shared_address(to + i / K::groups * (K::groups | 1) + i % K::groups),
                        from + i);
    }

    INGOT_DEVICE void request_weights()
    {
        if constexpr (K::bits == 0) {
            ring.weights = reinterpret_cast<const char *>(k.b_address(batch, first, 0));
        } else {
            ring.weights = reinterpret_cast<const char *>(k.b_codes(batch, first));
            request_scales(shared.operands.scales, k.b_scales(batch, first));
            if constexpr (K::has_zeros)
                request_scales(shared.operands.scales + K::block_rows * (K::groups | 1),
                               k.b_zeros(batch, first));
            cp_async_commit();
        }
        ring.fill();
    }

    // Weights are read two pieces at a time, which may be past the activations' end.
    INGOT_DEVICE void pad_activations() const
    {
        constexpr int padding = G::padded_depth - K::depth;
        if constexpr (padding > 0)
            each_item<K, K::m * padding, 1>([&](unsigned item) {
                shared.operands.x[item / padding][K::depth + item % padding] = Element{};
            });
    }

    INGOT_DEVICE void load_activations() const
    {
        each_item<K, K::m * K::a_chunks>([&](unsigned item) {
            const int token = item / K::a_chunks, chunk = item % K::a_chunks;
            Element *to = &shared.operands.x[token][chunk * K::a_lanes];
            if constexpr (sizeof(Element) == 2) {
                const Element *from = k.a_address(batch, token, chunk);
                cp_async(shared_address(to), from, from);
            } else {
                float values[K::a_lanes];
                k.a_values(batch, token, chunk, values);
                store_chunk(to, values);
            }
        });
        cp_async_commit();
    }

    template <class Sums>
    INGOT_DEVICE void add_stage(Sums &sums, uint32_t stage, int first_row, int part) const
    {
        constexpr bool ragged = G::row_bytes % K::stage_bytes != 0;
#pragma unroll
        for (int own = 0; own < G::warp_pieces; own += 2) {
            const int in_stage = warp * G::warp_pieces + own;
            const int piece = part * (K::stage_bytes / 16) + in_stage;
            uint32_t words[G::row_tiles][4];

            if (ragged && piece >= row_pieces)
                break;
#pragma unroll
            for (int r = 0; r < G::row_tiles; r++) {
                const int row = min(16 * r + lane % 16, int(K::tile_rows) - 1);
                ldmatrix(words[r], stage + row * Ring<K>::pitch + (in_stage + lane / 16) * 16);
                if (row_pieces % 2 && piece + 1 == row_pieces)
                    words[r][2] = words[r][3] = 0;
            }
            sums.add(shared.operands, words, first_row, piece, own,
                     ragged && piece + 2 >= row_pieces);
        }
    }

    // Tiles alternate between two sets of warps' sums, so one barrier a tile is enough.
    template <class Sums>
    INGOT_DEVICE void multiply()
    {
#pragma unroll 1
        for (int tile = 0; tile * K::tile_rows < rows; tile++) {
            auto &of_warps = shared.of_warps[tile % 2];
            Sums sums;

#pragma unroll 1
            for (int part = 0; part < parts; part++) {
                add_stage(sums, ring.acquire(), tile * K::tile_rows, part);
                if (part < parts - 1)
                    ring.release(tile * parts + part, false);
            }
            sums.publish(of_warps[warp]);
            __syncthreads();
            ring.release(tile * parts + parts - 1, true);

            each_item<K, K::m * K::tile_rows>([&](unsigned item) {
                const int token = item / K::tile_rows, row = item % K::tile_rows;
                float sum = 0;
#pragma unroll
                for (int w = 0; w < K::warps; w++)
                    sum += of_warps[w][token][row];
                if (K::block_rows % K::tile_rows == 0 || tile * K::tile_rows + row < K::block_rows)
                    shared.results[token][tile * K::tile_rows + row] = sum;
            });
        }
    }

    // Each token has an equal share of the warps. What else the block needs from memory is
    // requested by `meanwhile`, when the first activations are on their way.
    template <class Meanwhile>
    INGOT_DEVICE void run_prologue(Meanwhile meanwhile) const
    {
        constexpr int shares = K::m > 4 ? 8 : K::m > 2 ? 4 : K::m;
        constexpr int share = K::m > 8 || shares > K::warps ? 1 : K::warps / shares;
        const int first_token = warp / share;
        const Index first_row = batch * K::m;
        RowGroup<K, 32 * share> group(k, threadIdx.x % (32 * share),
                                      shared.prologue[first_token * share], 1 + first_token);

        group.load_weights(first_row + first_token);
        grid_wait();
        group.load_inputs(first_row + first_token);
        meanwhile();
#pragma unroll 1
        for (int token = first_token; token < K::m; token += K::warps / share) {
            if (K::m > K::warps && token > first_token) {
                group.load_weights(first_row + token);
                group.load_inputs(first_row + token);
            }
            group.run(first_row + token, [&](Index chunk, const float(&values)[K::row_lanes]) {
                store_chunk(&shared.operands.x[token][chunk * K::row_lanes], values);
            });
        }
    }

    // The epilogue's items are eight columns of one token.
    static constexpr int row_items = K::block_rows / 8, items = K::m * row_items;

    INGOT_DEVICE static int token_of(unsigned item)
    {
        return item / row_items;
    }
    INGOT_DEVICE Index column_of(unsigned item) const
    {
        return first + int(item % row_items * 8);
    }

    INGOT_DEVICE void finish(Epilogue<K> &epilogue) const
    {
        each_item<K, items, 1>([&](unsigned item) {
            const auto chunk = load_chunk<8>(&shared.results[0][0] + 8 * item);
            float sums[8];

            if (items > K::threads && item >= K::threads) {
                epilogue.load_weights(k, batch, token_of(item), column_of(item));
                epilogue.load_inputs(k, batch, token_of(item), column_of(item));
            }
            EACH_LANE(8) sums[lane] = chunk[lane];
            epilogue.finish(k, batch, token_of(item), column_of(item), sums);
        });
    }

    INGOT_DEVICE void run()
    {
        Epilogue<K> epilogue;
        const auto meanwhile = [&] {
            if constexpr (!K::early)
                request_weights();
            epilogue.load_inputs(k, batch, token_of(threadIdx.x), column_of(threadIdx.x));
        };

        grid_trigger();
        ring.create();
        if constexpr (K::early)
            request_weights();
        epilogue.load_weights(k, batch, token_of(threadIdx.x), column_of(threadIdx.x));
        pad_activations();
        if constexpr (K::has_prologue) {
            run_prologue(meanwhile);
        } else {
            grid_wait();
            load_activations();
            meanwhile();
        }
        if constexpr (K::bulk || !K::has_prologue)
            cp_async_wait<0>();
        __syncthreads();

        if constexpr (is_same<Element, float>)
            multiply<FloatSums<K>>();
        else
            multiply<TensorSums<K>>();
        __syncthreads();
        finish(epilogue);
    }
};

} // namespace gemv_detail

template <class K>
INGOT_DEVICE void gemv(const K &k)
{
    gemv_detail::Gemv<K>(k).run();
}
