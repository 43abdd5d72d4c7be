// A product of many tiles. Blocks stay resident and take tiles in turn. One thread feeds a ring of
// slabs by TMA, across the tiles' boundaries; the `warpgroups` multiply and finish.
//
//   alternate  each group has tiles of its own, and finishes one while the other multiplies;
//              otherwise they divide each tile's rows
//   pair       this many blocks, one above the other, each load a share of `b` for both
//   resident   a block keeps to one column of tiles, and loads its `b` once
//   permuted   the map of `b` orders its rows so that a thread's sums are neighbouring columns
//   backwards  tiles go from the last, whose rows of `a` the kernel before has left in L2
//   cut_1, cut_2  columns between tiles where the epilogue changes, or n; each stretch gets its own
//   code lookahead  the epilogue loads this many strips of 32 columns ahead
#pragma once

#include "product_tile.cuh"
#include "tma.cuh"

// The epilogue of one warpgroup's `bands` x 64 rows, straight from its registers. The tile lies
// within the columns [first, end), unless it runs past the last.
template <class K, int bands, typename K::Index first, typename K::Index end>
class RegisterEpilogue
{
    using Index = typename K::Index;
    static constexpr int strips = K::tile_n / 32, rows = 2 * bands;
    static constexpr bool whole_rows = K::m % (K::tile_m * K::pair) == 0;
    static constexpr bool whole_columns = end % K::tile_n == 0;

    const K &k;
    const Index batch, row, column;
    Epilogue<K> units[strips][rows];

    INGOT_DEVICE Index row_of(int r) const { return row + r / 2 * 64 + r % 2 * 8; }

    // These promises fold away the tests for edges and for other segments.
    static INGOT_DEVICE Index inside_row(Index y)
    {
        __builtin_assume(y < K::m);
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
            return whole_rows ? row_of(r) : min(row_of(r), Index(K::m - 1));
        };
#pragma unroll
        for (int r = 0; r < rows; r++) {
            if (r == 0 || K::weights_by_row)
                units[strip][r].load_weights(k, batch, inside_row(y(r)), inside_column(x));
            else
                units[strip][r] = units[strip][0];
        }
#pragma unroll
        for (int r = 0; r < rows; r++)
            units[strip][r].load_inputs(k, batch, inside_row(y(r)), inside_column(x));
    }

    // Four lanes each hold a pair from each of four chunks. This gives each a whole chunk.
    static INGOT_DEVICE void transpose(float (&x)[8])
    {
#pragma unroll
        for (int bit = 1; bit <= 2; bit *= 2) {
            const bool upper = threadIdx.x & bit;
            EACH_LANE(8)
            {
                if (lane & 2 * bit)
                    continue;
                float &low = x[lane], &high = x[lane + 2 * bit];
                const float taken = shuffle_xor(upper ? low : high, bit);
                low = upper ? taken : low;
                high = upper ? high : taken;
            }
        }
    }

  public:
    INGOT_DEVICE RegisterEpilogue(const K &k, Index batch, Index top, Index left)
        : k(k), batch(batch), row(top + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4),
          column(left + threadIdx.x % 4 * 8)
    {
#pragma unroll
        for (int strip = 0; strip < K::lookahead; strip++)
            load(strip);
    }

    INGOT_DEVICE void finish(const float (&sums)[bands][K::tile_n / 2])
    {
#pragma unroll
        for (int strip = 0; strip < strips; strip++) {
#pragma unroll
            for (int r = 0; r < rows; r++) {
                float x[8];
                EACH_LANE(8)
                x[lane] = sums[r / 2][16 * strip + lane / 2 * 4 + r % 2 * 2 + lane % 2];
                if constexpr (!K::permuted)
                    transpose(x);

                if ((whole_rows || row_of(r) < K::m) &&
                    (whole_columns || column + 32 * strip < K::n))
                    units[strip][r].finish(k, batch, inside_row(row_of(r)),
                                           inside_column(column + 32 * strip), x);
            }
            if (strip + K::lookahead < strips)
                load(strip + K::lookahead);
        }
    }
};

template <class K>
class PersistentProduct
{
    using Index = typename K::Index;
    using Tile = ProductTile<K, K::tile_m * K::pair, K::resident ? 1 : 8 / K::pair>;
    static constexpr int slabs = Slabs<K>::count, sharers = K::alternate ? 1 : K::warpgroups;
    static constexpr int bands = K::tile_m / sharers / 64;
    static constexpr int a_bytes = K::tile_m * SLAB_ROW_BYTES, b_bytes = K::tile_n * SLAB_ROW_BYTES;
    static constexpr unsigned tiles = K::batches * Tile::down * Tile::across,
                              teams = K::blocks / K::pair;
    static constexpr int early_slabs = !K::b_early ? 0 : slabs < K::stages ? slabs : K::stages;
    static_assert(!K::resident || (K::pair == 1 && K::batches == 1 && teams % Tile::across == 0));

    // A place in the ring, and the parity of the lap.
    struct Cursor {
        unsigned stage = 0, parity = 0;

        INGOT_DEVICE void step()
        {
            parity ^= ++stage == K::stages;
            stage = stage == K::stages ? 0 : stage;
        }

        INGOT_DEVICE void skip(unsigned count)
        {
            parity ^= (stage + count) / K::stages % 2;
            stage = (stage + count) % K::stages;
        }
    };

    const K &k;
    const uint32_t base = shared_address(shared_memory());
    const unsigned team = blockIdx.x / K::pair, peer = blockIdx.x % K::pair;
    Cursor ring;

    INGOT_DEVICE uint32_t a_slot(int stage) const { return base + stage * a_bytes; }
    INGOT_DEVICE uint32_t b_slot(int i) const { return a_slot(K::stages) + i * b_bytes; }
    INGOT_DEVICE uint32_t full(int stage) const
    {
        return b_slot(K::resident ? slabs : K::stages) + 8 * stage;
    }
    INGOT_DEVICE uint32_t empty(int stage) const { return full(K::stages + stage); }

    INGOT_DEVICE Tile tile_at(unsigned index) const
    {
        Tile tile(K::backwards ? tiles - 1 - index : index);
        tile.row += peer * K::tile_m;
        return tile;
    }

    INGOT_DEVICE auto b_source(const Tile &tile) const
    {
        const int first = tile.column + peer * (K::tile_n / K::pair);
        if constexpr (K::permuted)
            return PermutedBox<K>{k.map_b, first};
        else
            return b_box(k, tile.batch, first);
    }

    // Announces a stage's bytes, and requests those of `b`.
    template <class Box>
    INGOT_DEVICE void load_b(const Box &box, int slab, int stage) const
    {
        const uint32_t to = b_slot(K::resident ? slab : stage) + peer * (b_bytes / K::pair);
        mbarrier_arrive_expect(full(stage), a_bytes + b_bytes);
        box.at(slab, [&](auto... where) {
            if constexpr (K::pair > 1)
                tma_load_multicast(to, box.map, full(stage), (1 << K::pair) - 1, where...);
            else
                tma_load(to, box.map, full(stage), where...);
        });
    }

    INGOT_DEVICE void produce()
    {
        for (int slab = 0; slab < early_slabs; slab++)
            load_b(b_source(tile_at(team)), slab, slab);
        grid_wait();
        for (unsigned index = team; index < tiles; index += teams) {
            const Tile tile = tile_at(index);
            const auto a = a_box(k, tile.batch, tile.row);
            const auto b = b_source(tile);
#pragma unroll 1
            for (int slab = 0; slab < slabs; slab++, ring.step()) {
                if (index != team || slab >= early_slabs) {
                    mbarrier_wait(empty(ring.stage), ring.parity ^ 1);
                    if (K::resident && index != team)
                        mbarrier_arrive_expect(full(ring.stage), a_bytes);
                    else
                        load_b(b, slab, ring.stage);
                }
                a.load(a_slot(ring.stage), full(ring.stage), slab);
            }
        }
        // The block must outlive its peer's arrivals.
        for (int i = 0; K::pair > 1 && i < K::stages; i++, ring.step())
            mbarrier_wait(empty(ring.stage), ring.parity ^ 1);
    }

    INGOT_DEVICE void release(int stage) const
    {
        const int lane = threadIdx.x % 32;
        if (K::pair == 1 && lane == 0)
            mbarrier_arrive(empty(stage));
        if (K::pair > 1 && lane < K::pair)
            mbarrier_arrive_remote(empty(stage), lane);
    }

    // Leaves the last slab's products running, and returns its stage.
    INGOT_DEVICE int multiply(float (&sums)[bands][K::tile_n / 2], int top)
    {
        int last = 0;
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, ring.step()) {
            const uint64_t a = wgmma_descriptor(a_slot(ring.stage) + top * SLAB_ROW_BYTES);
            const uint64_t b = wgmma_descriptor(b_slot(K::resident ? slab : ring.stage));

            mbarrier_wait(full(ring.stage), ring.parity);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 4; step++)
#pragma unroll
                for (int band = 0; band < bands; band++)
                    wgmma<typename K::Element, K::tile_n>(
                        sums[band], a + band * 64 * SLAB_ROW_BYTES / 16 + 2 * step, b + 2 * step,
                        step || slab);
            wgmma_commit();
            wgmma_wait<1>();
            if (slab)
                release(last);
            last = ring.stage;
        }
        return last;
    }

    // Alternating groups pass the turn to multiply through barriers 1 and 2.
    template <Index first, Index end>
    INGOT_DEVICE void compute(const Tile &tile, unsigned index, int group)
    {

        const int top = K::alternate ? 0 : group * 64 * bands;

        RegisterEpilogue<K, bands, first, end> epilogue(k, tile.batch, tile.row + top, tile.column);
        float sums[bands][K::tile_n / 2];

        if (K::alternate && index != team)
            barrier_sync(1 + group, 256);

        const int last = multiply(sums, top);
        if (K::alternate && index + teams < tiles)
            barrier_arrive(2 - group, 256);
        wgmma_wait<0>();
        release(last);
#pragma unroll
        for (int band = 0; band < bands; band++)
            keep(sums[band]);
        epilogue.finish(sums);
    }

    INGOT_DEVICE void consume(int group)
    {
        const int turn = K::alternate ? group : 0;

        ring.skip(turn * slabs);
        grid_wait();
#pragma unroll 1
        for (unsigned index = team + turn * teams; index < tiles; index += teams << K::alternate) {
            const Tile tile = tile_at(index);
            if (K::cut_1 == K::n || tile.column < K::cut_1)
                compute<0, K::cut_1>(tile, index, group);
            else if (K::cut_2 == K::n || tile.column < K::cut_2)
                compute<K::cut_1, K::cut_2>(tile, index, group);
            else
                compute<K::cut_2, K::n>(tile, index, group);
            ring.skip(K::alternate * slabs);
        }
    }

    INGOT_DEVICE void set_up() const
    {
        if (threadIdx.x < K::stages) {
            mbarrier_init(full(threadIdx.x), 1);
            mbarrier_init(empty(threadIdx.x), 4 * sharers * K::pair);
            mbarrier_init_fence();
        }
        if (threadIdx.x == 128 * K::warpgroups) {
            tma_prefetch_map(k.map_b);
            tma_prefetch_map(k.map_a);
        }
        __syncthreads();
        if constexpr (K::pair > 1) {
            cluster_arrive_relaxed();
            cluster_wait();
        }
    }

  public:
    INGOT_DEVICE explicit PersistentProduct(const K &k) : k(k) {}

    INGOT_DEVICE void run()
    {
        const int warp = shuffle(int(threadIdx.x / 32), 0);

        grid_trigger();
        set_up();
        if (warp / 4 == K::warpgroups) {
            registers_shrink<24>();
            if (warp % 4 == 0 && elect())
                produce();
        } else {
            registers_grow<K::warpgroups == 1 ? 232 : 240>();
            consume(warp / 4);
        }
    }
};

template <class K>
INGOT_DEVICE void gemm_persistent(const K &k)
{
    PersistentProduct<K>(k).run();
}
