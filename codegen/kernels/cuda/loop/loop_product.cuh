// A product within a loop, whose weights stay on the chip as far as they fit.
//
// Tiles of 16 columns are dealt to the blocks of a cluster, and there to the warps. Of each tile,
// the first P::held steps of the depth stay in registers and the next P::resident in shared memory;
// the rest are read in every trip. TripProduct, in the compiler, gives their layout.
//
// A block sends its columns, of the factor or of the result, to the others, where an mbarrier
// counts them. Trips use two of each, and two barriers, in turn. No block can be two trips ahead of
// another, since each sends something in every trip, and only after it has finished the trip
// before.
#pragma once

#include "ptx_sm90.cuh"

// A block's share of a local, by the indices of the whole.
template <class T, unsigned parts>
struct Dealt {
    T *own;

    INGOT_DEVICE T &operator[](unsigned i) const
    {
        return own[parts > 1 ? i / (16 * parts) * 16 + i % 16 : i];
    }
};

// A lane's part of one step of a tile.
struct Fragment {
    uint4 halves[2];
};

// A tile's sums for eight rows, on tensor cores. They add in any order of k that both sides share.
template <class Element, int rows>
struct TileSums {
    static constexpr int height = 8;

    float sums[2][4] = {};

    // `a` is the lane's place in the first of the `left` rows that remain. The last is repeated.
    INGOT_DEVICE void add(const Fragment &w, const Element *a, int pitch, int left, int lane)
    {
        const uint4 x = *reinterpret_cast<const uint4 *>(a + min(lane / 4, left - 1) * pitch);
        const uint4 &p = w.halves[0], &q = w.halves[1];

        mma<Element>(sums[0], {p.x, p.y, p.z, p.w}, x.x, x.y);
        mma<Element>(sums[1], {q.x, q.y, q.z, q.w}, x.z, x.w);
    }

    INGOT_DEVICE void store(float *to, int pitch, int left, int lane) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int row = lane % 4 * 2 + i % 2;

            if (row < left)
                to[row * pitch + i / 2 * 8 + lane / 4] = sums[0][i] + sums[1][i];
        }
    }
};

// In f32, for up to four rows. Four lanes share two columns, and each has a quarter of the depth.
template <int rows>
struct TileSums<float, rows> {
    static constexpr int height = rows < 4 ? rows : 4;

    float sums[height][2] = {};

    INGOT_DEVICE void add(const Fragment &w, const float *a, int pitch, int left, int)
    {
        const uint4 &p = w.halves[0], &q = w.halves[1];
        const uint32_t words[8] = {p.x, p.y, p.z, p.w, q.x, q.y, q.z, q.w};

#pragma unroll
        for (int row = 0; row < height; row++) {
            const float4 x = *reinterpret_cast<const float4 *>(a + (row < left ? row : 0) * pitch);
            const float terms[4] = {x.x, x.y, x.z, x.w};

#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[row][i % 2] = fmaf(terms[i / 2], __uint_as_float(words[i]), sums[row][i % 2]);
        }
    }

    INGOT_DEVICE void store(float *to, int pitch, int left, int lane) const
    {
#pragma unroll
        for (int i = 0; i < 2 * height; i++) {
            float sum = sums[i / 2][i % 2];

            sum += shuffle_xor(sum, 1);
            sum += shuffle_xor(sum, 2);
            if (i / 2 == lane % 4 && i / 2 < left)
                to[i / 2 * pitch + i % 2 * 8 + lane / 4] = sum;
        }
    }
};

template <class Crew, class P>
struct LoopProduct {
    using K = typename Crew::Kernel;
    using Element = typename K::Element;
    using Result = Dealt<float, K::parts>;

    static constexpr int rows = K::group * P::m; // of each matrix
    static constexpr int step_length = 64 / sizeof(Element), steps = P::k / step_length;
    static constexpr int matrix_tiles = P::n / 16, tiles = P::matrices * matrix_tiles;
    static constexpr int slots = (tiles + K::cluster - 1) / K::cluster; // tiles of a block
    static constexpr int turns = (slots + Crew::warps - 1) / Crew::warps;
    static constexpr int abreast = turns < 4 ? turns : 4;
    static_assert(P::held + P::resident <= steps && (!P::held || turns == abreast));

    using Sums = TileSums<Element, rows>;

    Fragment held[abreast][P::held ? P::held : 1];
    const uint4 *weights; // this lane's, in the team's first tile

    // Past the last, the tile is repeated and its sums are dropped.
    static INGOT_DEVICE int tile_number(const Crew &crew, int turn)
    {
        return (turn * Crew::warps + crew.warp) * K::cluster + crew.rank;
    }

    static INGOT_DEVICE int tile_of(const Crew &crew, int turn)
    {
        return tile_number(crew, turn) < tiles ? tile_number(crew, turn) : tiles - 1;
    }

    static INGOT_DEVICE uint32_t barrier(int trip)
    {
        return shared_address(shared_memory() + P::offset + 8 * (trip & 1));
    }

    static INGOT_DEVICE uint4 *resident(const Crew &crew, int turn, int step)
    {
        const int slot = turn * Crew::warps + crew.warp;

        return reinterpret_cast<uint4 *>(shared_memory() + P::offset + 128) +
               ((slot < slots ? slot : slots - 1) * P::resident + step) * 64 + crew.lane;
    }

    INGOT_DEVICE const uint4 *place(const Crew &crew, int turn, int step) const
    {
        return weights + (int64_t(tile_of(crew, turn)) * steps + step) * 64;
    }

    INGOT_DEVICE Fragment fetch(const Crew &crew, int turn, int step) const
    {
        return {load_weights(place(crew, turn, step), EVICT_NORMAL),
                load_weights(place(crew, turn, step) + 32, EVICT_NORMAL)};
    }

    // The team synchronises after it.
    INGOT_DEVICE void load(const Crew &crew, const Element *all)
    {
        weights = reinterpret_cast<const uint4 *>(all) + crew.lane +
                  int64_t(crew.first_slice / P::span) * tiles * steps * 64;
        for (int turn = 0; turn * Crew::warps + crew.warp < slots; turn++)
            for (int i = 0; i < 2 * P::resident; i++)
                cp_async(shared_address(resident(crew, turn, 0) + 32 * i),
                         place(crew, turn, P::held) + 32 * i);
        cp_async_commit();
#pragma unroll
        for (int turn = 0; turn < abreast; turn++) {
#pragma unroll
            for (int step = 0; step < P::held; step++)
                held[turn][step] = fetch(crew, turn, step);
        }
        if constexpr (K::cluster > 1) {
            if (threadIdx.x < 2)
                mbarrier_init(barrier(threadIdx.x), 1);
            mbarrier_init_fence();
        }
        cp_async_wait<0>();
    }

    // Where a tile's matrix has its first row, among the team's.
    static INGOT_DEVICE int first_row(int tile)
    {
        return P::matrices > 1 ? tile / matrix_tiles * rows : 0;
    }

    static INGOT_DEVICE float *tile_result(Result result, int tile, int row)
    {
        return &result[(first_row(tile) + row) * P::n + tile % matrix_tiles * 16];
    }

    // The tiles of `abreast` turns, times the rows from `row`.
    INGOT_DEVICE void multiply_tiles(const Crew &crew, int first_turn, int row, const Element *a,
                                     Result result) const
    {
        Sums sums[abreast];
        const auto add = [&](int step, auto fragment) {
#pragma unroll
            for (int i = 0; i < abreast; i++) {
                const int from = first_row(tile_of(crew, first_turn + i)) + row;

                sums[i].add(fragment(i),
                            a + from * P::pitch + step * step_length +
                                crew.lane % 4 * (step_length / 4),
                            P::pitch, rows - row, crew.lane);
            }
        };

#pragma unroll
        for (int step = 0; step < P::held; step++)
            add(step, [&](int i) { return held[i][step]; });
#pragma unroll 4 / abreast
        for (int step = 0; step < P::resident; step++)
            add(P::held + step, [&](int i) {
                const uint4 *from = resident(crew, first_turn + i, step);

                return Fragment{from[0], from[32]};
            });
#pragma unroll 8 / abreast
        for (int step = P::held + P::resident; step < steps; step++)
            add(step, [&](int i) { return fetch(crew, first_turn + i, step); });
#pragma unroll
        for (int i = 0; i < abreast; i++)
            if (const int tile = tile_number(crew, first_turn + i); tile < tiles)
                sums[i].store(tile_result(result, tile, row), P::n / K::parts, rows - row,
                              crew.lane);
    }

    // Copies 16 bytes to the same place in another block: the one that is 1 + `ahead` further on.
    static INGOT_DEVICE void send(const Crew &crew, int trip, const void *from, int ahead)
    {
        const int peer = (crew.rank + 1 + ahead) % K::cluster;

        cluster_store_async(cluster_address(shared_address(from), peer),
                            *static_cast<const float4 *>(from),
                            cluster_address(barrier(trip), peer));
    }

    // Sends the block's runs of `a` to the other blocks, and waits for all of theirs.
    static INGOT_DEVICE void exchange_factor(const Crew &crew, int trip, const Element *a)
    {
        constexpr unsigned width = 16 / sizeof(Element), row_pieces = P::k / K::parts / width;
        constexpr unsigned pieces = P::matrices * rows * row_pieces, sent = pieces * (K::parts - 1);

        if (threadIdx.x == 0)
            mbarrier_arrive_expect(barrier(trip), 16 * sent);
#pragma unroll 4
        for (unsigned i = threadIdx.x; i < sent; i += K::threads) {
            const int row = i % pieces / row_pieces, column = crew.index_of(i % row_pieces * width);

            send(crew, trip, a + row * P::pitch + column, i / pieces);
        }
        mbarrier_wait(barrier(trip), trip / 2 & 1);
    }

    // Likewise the warp's tiles.
    static INGOT_DEVICE void exchange_result(const Crew &crew, int trip, Result result)
    {
        const int own = (tiles - crew.rank + K::cluster - 1) / K::cluster;

        if (threadIdx.x == 0)
            mbarrier_arrive_expect(barrier(trip), (tiles - own) * rows * 64);
        __syncwarp();
        for (int turn = 0; tile_number(crew, turn) < tiles; turn++) {
#pragma unroll 4
            for (int i = crew.lane; i < 4 * rows * (K::cluster - 1); i += 32)
                send(crew, trip,
                     tile_result(result, tile_number(crew, turn), i / 4 % rows) + i % 4 * 4,
                     i / (4 * rows));
        }
        mbarrier_wait(barrier(trip), trip / 2 & 1);
    }

    // The block synchronises after it.
    INGOT_DEVICE void multiply(const Crew &crew, int trip, const Element *a, Result result) const
    {
        if constexpr (K::parts > 1)
            exchange_factor(crew, trip, a);
#pragma unroll 1
        for (int turn = 0; turn < turns && tile_number(crew, turn) < tiles; turn += abreast) {
#pragma unroll 1
            for (int row = 0; row < rows; row += Sums::height)
                multiply_tiles(crew, turns > abreast ? turn : 0, row, a, result);
        }
        if constexpr (K::cluster > K::parts)
            exchange_result(crew, trip, result);
    }
};
