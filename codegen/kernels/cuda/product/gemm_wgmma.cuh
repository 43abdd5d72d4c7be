// A product in about one wave of blocks, where latency is everything.
//
// The weights' first slabs are in shared memory, and the rest in L2, before the previous kernel
// ends. So are the epilogue's weights at hand; its other inputs load while the products run.
//
//   swapped    the weights are wgmma's 64-row operand, so that a tile can have few rows
//   multicast  this many blocks with the same rows each load a share of `a` for all
//   split      this many blocks divide k, and each finishes a share of the tile's rows
//   tabled     the epilogue's weights wait in shared memory, once for all of the tile's rows
//
// Each 64 rows of wgmma's take a warpgroup. Two run the epilogue, even if one did no products.
#pragma once

#include "epilogue.cuh"
#include "extent.cuh"
#include "promotion.cuh"
#include "tma.cuh"

template <class K>
class LatencyTile
{
    using Index = typename K::Index;
    using Sum = Total<K>;
    using Element =
        Either<K::swapped, typename TensorTypes<typename K::Element>::Swapped, typename K::Element>;
    static constexpr int WORKERS = 256;
    static constexpr int cluster = K::multicast * K::split;
    static constexpr int tall = K::swapped ? K::tile_n : K::tile_m;
    static constexpr int wide = K::swapped ? K::tile_m : K::tile_n;
    static constexpr int groups = tall / 64;
    static constexpr int a_bytes = K::tile_m * SLAB_ROW_BYTES;
    static constexpr int stage_bytes = a_bytes + K::tile_n * SLAB_ROW_BYTES;

    // Every block of a split takes as many slabs; those past the end of k are zeros.
    static constexpr int slabs = (Slabs<K>::count + K::split - 1) / K::split;

    // Sums wait for the epilogue in units of 8 rows x 16 columns, each as a warp's registers hold
    // it. A block keeps one copy of its rows for each partial sum.
    static constexpr int own_rows = K::tile_m / K::split, units_across = K::tile_n / 16;
    static constexpr int unit_bytes = 512 + 32, own_units = own_rows / 8 * units_across;
    static constexpr int chunks = own_rows * K::tile_n / 8,
                         items = (chunks + WORKERS - 1) / WORKERS;

    // Alone, a block can put the sums where the slabs were.
    static constexpr int ring_bytes = K::stages * stage_bytes;
    static constexpr int sums_at = K::split > 1 ? ring_bytes : 0;
    static constexpr int sums_end = sums_at + K::split * own_units * unit_bytes;
    static constexpr int barriers_at = sums_end > ring_bytes ? sums_end : ring_bytes;
    static constexpr int table_at = barriers_at + 16 * (K::stages + 1);

    // Weights that would flood L2 pass through it, and only their first slabs come early.
    static constexpr int64_t weight_bytes =
        int64_t(K::batches) * K::n * Slabs<K>::count * SLAB_ROW_BYTES;
    static constexpr bool streams = weight_bytes > 30 << 20;
    static constexpr int early_slabs = streams ? slabs * int64_t(16 << 20) / weight_bytes : slabs;

    static_assert(groups <= 2 && own_rows % 8 == 0 && K::tile_m / K::multicast % 8 == 0);

    const K &k;
    const uint32_t base = shared_address(shared_memory());
    const int peer = blockIdx.x % K::multicast, part = blockIdx.x / K::multicast % K::split;
    const Index batch = K::batches > 1 ? blockIdx.z : 0, row = Index(blockIdx.y) * K::tile_m;
    const Index column = Index(blockIdx.x / cluster * K::multicast + peer) * K::tile_n;

    INGOT_DEVICE uint32_t full(int stage) const { return base + barriers_at + 8 * stage; }
    INGOT_DEVICE uint32_t empty(int stage) const { return full(K::stages + stage); }
    INGOT_DEVICE uint32_t summed() const { return full(2 * K::stages); }
    INGOT_DEVICE uint32_t slot(int stage) const { return base + stage * stage_bytes; }
    INGOT_DEVICE auto &table() const
    {
        return *reinterpret_cast<EpilogueTable<K, own_rows> *>(shared_memory() + table_at);
    }

    template <class Box>
    INGOT_DEVICE void load_b(const Box &box, int i) const
    {
        const int stage = i % K::stages;
        mbarrier_arrive_expect(full(stage), stage_bytes);
        if (streams && k.m <= K::tile_m)
            box.template load<EVICT_FIRST>(slot(stage) + a_bytes, full(stage), part * slabs + i);
        else
            box.load(slot(stage) + a_bytes, full(stage), part * slabs + i);
    }

    template <class Box>
    INGOT_DEVICE void load_a(const Box &box, int i) const
    {
        const int stage = i % K::stages;
        if constexpr (K::multicast > 1)
            box.multicast(slot(stage) + peer * (a_bytes / K::multicast), full(stage),
                          part * slabs + i, ((1 << K::multicast) - 1) << (part * K::multicast));
        else
            box.load(slot(stage), full(stage), part * slabs + i);
    }

    template <class Box>
    INGOT_DEVICE void request_weights(const Box &box) const
    {
#pragma unroll 1
        for (int i = 0; i < K::stages; i++)
            load_b(box, i);
#pragma unroll 1
        for (int i = K::stages; K::b_early && i < early_slabs; i++)
            box.prefetch(part * slabs + i);
    }

    INGOT_DEVICE void release(int stage) const
    {
        const int lane = threadIdx.x % 32;
        if (K::multicast == 1 && lane == 0)
            mbarrier_arrive(empty(stage));
        if (K::multicast > 1 && lane < K::multicast)
            mbarrier_arrive_remote(empty(stage), part * K::multicast + lane);
    }

    INGOT_DEVICE uint64_t tall_slab(int stage, int group) const
    {
        return wgmma_descriptor(slot(stage) + (K::swapped ? a_bytes : 0) +
                                group * 64 * SLAB_ROW_BYTES);
    }

    INGOT_DEVICE uint64_t wide_slab(int stage) const
    {
        return wgmma_descriptor(slot(stage) + (K::swapped ? 0 : a_bytes));
    }

    INGOT_DEVICE void multiply(Sum (&sums)[wide / 2], int group) const
    {
#pragma unroll(slabs <= 16 ? 16 : 2)
        for (int i = 0; i < slabs; i++) {
            const int stage = i % K::stages;
            const uint64_t left = tall_slab(stage, group), right = wide_slab(stage);

            mbarrier_wait(full(stage), i / K::stages % 2);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 4; step++)
                wgmma<Element, wide>(sums, left + 2 * step, right + 2 * step);
            wgmma_commit();
            if constexpr (slabs > K::stages) {
                wgmma_wait<1>();
                if (i > 0 && i - 1 + K::stages < slabs)
                    release((i - 1) % K::stages);
            }
        }
        wgmma_wait<0>();
        keep(sums);
    }

    // The scales that a thread's sums of one slab need.
    struct Scales {
        float2 rows, columns[wide / 8];
    };

    // Places past an end take the last scale, and meet only zeros.
    INGOT_DEVICE Scales scales_of(int i, int group) const
    {
        const int slab = min(part * slabs + i, Slabs<K>::count - 1);
        const int own_row = 64 * group + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
        const auto scale = [&](bool of_a, int at) {
            return of_a ? k.a_scale(batch, min(row + at, Index(k.m - 1)), slab)
                        : k.b_scale(batch, min(column + at, Index(K::n - 1)), slab);
        };
        Scales s = {{scale(!K::swapped, own_row), scale(!K::swapped, own_row + 8)}};
#pragma unroll
        for (int j = 0; j < wide / 8; j++) {
            const int at = 8 * j + threadIdx.x % 4 * 2;
            s.columns[j] = {scale(K::swapped, at), scale(K::swapped, at + 1)};
        }
        return s;
    }

    // Takes the place of multiply() where sums are promoted. Any scales load one slab ahead.
    INGOT_DEVICE void promote(Sum (&totals)[wide / 2], int group) const
    {
        SlabSums<Element, wide> sums;
        Scales next = {};

        if constexpr (has_slab_scales<K>)
            next = scales_of(0, group);
#pragma unroll 2
        for (int i = 0; i < slabs; i++) {
            const int stage = i % K::stages;
            const Scales now = next;

            if constexpr (has_slab_scales<K>)
                next = scales_of(i + 1, group);
            mbarrier_wait(full(stage), i / K::stages % 2);
            sums.multiply(tall_slab(stage, group), wide_slab(stage));
            if (i + K::stages < slabs)
                release(stage);
            if constexpr (has_slab_scales<K>)
                sums.add_to(totals, now.rows, [&](int j) { return now.columns[j]; });
            else
                sums.add_to(totals);
        }
    }

    // Sums travel as the bits of floats.
    static INGOT_DEVICE float4 unit_of(Sum x, Sum y, Sum z, Sum w)
    {
        if constexpr (is_same<Sum, float>)
            return make_float4(x, y, z, w);
        else
            return make_float4(__int_as_float(x), __int_as_float(y), __int_as_float(z),
                               __int_as_float(w));
    }

    static INGOT_DEVICE Sum plus(bool first, Sum sum, float bits)
    {
        if constexpr (is_same<Sum, float>)
            return first ? bits : sum + bits;
        else
            return add_i32(first ? 0 : sum, __float_as_int(bits));
    }

    // Hands one unit to the block that owns its rows.
    INGOT_DEVICE void deposit(int unit_row, int unit_column, float4 values) const
    {
        const int unit = unit_row % (own_rows / 8) * units_across + unit_column;
        const int at = sums_at + (part * own_units + unit) * unit_bytes + threadIdx.x % 32 * 16;
        if constexpr (K::split > 1) {
            const int owner = unit_row / (own_rows / 8) * K::multicast + peer;
            cluster_store_async(cluster_address(base + at, owner), values,
                                cluster_address(summed(), owner));
        } else {
            *reinterpret_cast<float4 *>(shared_memory() + at) = values;
        }
    }

    INGOT_DEVICE void deposit_all(const Sum (&s)[wide / 2], int group) const
    {
        const int strip = 4 * group + threadIdx.x / 32 % 4; // of 16 along the tall side
#pragma unroll
        for (int j = 0; j < wide / 8; j++) {
            const int i = j / 2 * 8 + j % 2 * 2;
            if constexpr (K::swapped)
                deposit(j, strip, unit_of(s[4 * j], s[4 * j + 1], s[4 * j + 2], s[4 * j + 3]));
            else
                deposit(2 * strip + j % 2, j / 2, unit_of(s[i], s[i + 1], s[i + 4], s[i + 5]));
        }
    }

    // Eight columns of one of this block's rows, with the partial sums added in order.
    INGOT_DEVICE void collect(int own_row, int chunk, Sum (&acc)[8]) const
    {
        const int r = own_row % 8, unit = own_row / 8 * units_across + chunk / 2;
        const float *at =
            reinterpret_cast<const float *>(shared_memory() + sums_at + unit * unit_bytes) +
            chunk % 2 * 2 + (K::swapped ? r / 2 * 4 + r % 2 : r * 16);
#pragma unroll
        for (int partial = 0; partial < K::split; partial++, at += own_units * unit_bytes / 4) {
#pragma unroll
            for (int c = 0; c < 8; c += 2) {
                const float2 pair = K::swapped ? make_float2(at[16 * c], at[16 * c + 16])
                                               : *reinterpret_cast<const float2 *>(at + 2 * c);
                acc[c] = plus(!partial, acc[c], pair.x);
                acc[c + 1] = plus(!partial, acc[c + 1], pair.y);
            }
        }
    }

    template <class F>
    INGOT_DEVICE void each_item(F f) const
    {
#pragma unroll
        for (int item = 0; item < items; item++) {
            const unsigned at = item * WORKERS + threadIdx.x;
            const int own_row = at / (K::tile_n / 8), chunk = at % (K::tile_n / 8);
            if (chunks % WORKERS == 0 || at < chunks)
                f(item, own_row, chunk, row + part * own_rows + own_row, column + 8 * chunk);
        }
    }

  public:
    INGOT_DEVICE explicit LatencyTile(const K &k) : k(k) {}

    INGOT_DEVICE void set_up() const
    {
        if (threadIdx.x < K::stages) {
            mbarrier_init(full(threadIdx.x), 1);
            mbarrier_init(empty(threadIdx.x), tall / 16 * K::multicast);
        }
        if (K::split > 1 && threadIdx.x == 0)
            mbarrier_init(summed(), 1);
        if (threadIdx.x == WORKERS) {
            tma_prefetch_map(k.map_b);
            tma_prefetch_map(k.map_a);
        }
        mbarrier_init_fence();
        if constexpr (cluster > 1) {
            cluster_arrive_relaxed();
            cluster_wait();
        } else {
            __syncthreads();
        }
        if (K::split > 1 && threadIdx.x == 0)
            mbarrier_arrive_expect(summed(), K::split * own_units * 512);
    }

    INGOT_DEVICE void produce() const
    {
        if constexpr (!K::b_early)
            grid_wait();

        const auto b = b_box(k, batch, column);
        request_weights(b);
        if constexpr (K::b_early)
            grid_wait();

        const auto a = a_box(k, batch, row + peer * (K::tile_m / K::multicast));
#pragma unroll
        for (int i = 0; i < K::stages; i++)
            load_a(a, i);
#pragma unroll 1
        for (int i = K::stages; i < slabs; i++) {
            mbarrier_wait(empty(i % K::stages), (i / K::stages - 1) % 2);
            load_b(b, i);
            load_a(a, i);
        }
    }

    INGOT_DEVICE void work() const
    {
        const int group = shuffle(int(threadIdx.x / 128), 0);
        // Counted from the last thread, since the second warpgroup may have no products to do.
        const int helper = WORKERS - 1 - threadIdx.x;
        Epilogue<K> epilogues[items];
        Sum sums[wide / 2] = {};

        if constexpr (K::tabled)
            table().load_columns(k, column, helper);
        else
            each_item([&](int i, int, int, Index r, Index c) {
                epilogues[i].load_weights(k, batch, r, c);
            });
        grid_wait();
        each_item(
            [&](int i, int, int, Index r, Index c) { epilogues[i].load_inputs(k, batch, r, c); });
        table().template compute_rows<WORKERS>(k, batch, row + part * own_rows, helper);
        if (group < groups) {
            if constexpr (is_promoted<K>)
                promote(sums, groups > 1 ? group : 0);
            else
                multiply(sums, groups > 1 ? group : 0);
            if constexpr (K::split == 1)
                barrier_sync(1, 128 * groups);
            deposit_all(sums, groups > 1 ? group : 0);
        }
        if constexpr (K::split == 1 || K::row_values > 0 || K::tabled)
            barrier_sync(2, WORKERS);
        if constexpr (K::split > 1)
            mbarrier_wait(summed(), 0);
        each_item([&](int i, int own_row, int chunk, Index r, Index c) {
            Sum totals[8] = {};
            typename K::Accumulator acc[8];
            collect(own_row, chunk, totals);
            EACH_LANE(8) acc[lane] = totals[lane];
            if constexpr (K::tabled)
                epilogues[i].take_weights(table().columns[chunk]);
            epilogues[i].finish(k, batch, r, c, acc, table().rows + own_row);
        });
    }

    INGOT_DEVICE void run() const
    {
        grid_trigger();
        if (is_dead(k, batch, row))
            return;
        set_up();
        if (threadIdx.x < WORKERS)
            work();
        else if (elect())
            produce();
    }
};

template <class K>
INGOT_DEVICE void gemm_wgmma(const K &k)
{
    LatencyTile<K>(k).run();
}
