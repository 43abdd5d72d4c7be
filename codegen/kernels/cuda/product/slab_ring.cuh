// The ring of slabs that runs through all of a persistent block's tiles, and the two ways to fill
// it.
#pragma once

#include "product_tile.cuh"
#include "promotion.cuh"
#include "slab_copy.cuh"

// Shared memory holds the slabs of `a`, those of `b`, any packed weights or scales, and the
// barriers.
template <class K>
struct SlabRing {
    using Tile = ProductTile<K, K::tile_m * K::pair, K::resident ? 1 : 8 / K::pair>;
    static constexpr int slabs = Slabs<K>::count;
    static constexpr int a_bytes = K::tile_m * SLAB_ROW_BYTES, b_bytes = K::tile_n * SLAB_ROW_BYTES;
    static_assert(!K::resident ||
                  (K::pair == 1 && K::batches == 1 && unit_of(&K::blocks) % Tile::across == 0));

    const K &k;
    const uint32_t base = shared_address(shared_memory());
    const unsigned team = blockIdx.x / K::pair, peer = blockIdx.x % K::pair;
    unsigned stage = 0, parity = 0; // where this thread is, and of which lap

    INGOT_DEVICE unsigned teams() const { return unsigned(k.blocks) / K::pair; }
    INGOT_DEVICE unsigned turn_of(unsigned index) const { return index * K::pair / k.blocks; }
    INGOT_DEVICE unsigned tiles() const { return Tile::count(k); }
    INGOT_DEVICE uint32_t a_slot(int i) const { return base + i * a_bytes; }
    INGOT_DEVICE uint32_t b_slot(int i) const { return a_slot(K::stages) + i * b_bytes; }
    INGOT_DEVICE uint32_t packed() const { return b_slot(K::resident ? slabs : K::stages); }
    INGOT_DEVICE uint32_t full(int i) const { return packed() + K::packed_bytes + 8 * i; }
    INGOT_DEVICE uint32_t empty(int i) const { return full(K::stages + i); }
    INGOT_DEVICE void wait_empty() const { mbarrier_wait(empty(stage), parity ^ 1); }

    // Those of a stage's rows of `a`, then of `b`.
    INGOT_DEVICE float *scales(int i) const
    {
        return reinterpret_cast<float *>(shared_memory() + (packed() - base)) +
               i * (K::tile_m + K::tile_n);
    }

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

    // A block's tiles are team, team + teams, and so on.
    INGOT_DEVICE Tile tile_at(unsigned index) const
    {
        Tile tile(k, K::backwards ? tiles() - 1 - index : index);
        tile.row += peer * K::tile_m;
        return tile;
    }
};

// The row that a PermutedBox has at place `i`.
INGOT_DEVICE int permuted_row(int i)
{
    return (i & ~30) | (i & 6) << 2 | (i & 24) >> 2;
}

// One thread copies both operands by TMA. If slabs have scales, the other warps take turns to bring
// them.
template <class K>
class CopyFeeder
{
    using Ring = SlabRing<K>;
    static constexpr int slabs = Ring::slabs;
    static constexpr int early_slabs = !K::b_early ? 0 : slabs < K::stages ? slabs : K::stages;

    const K &k;
    Ring ring{k};

    INGOT_DEVICE auto b_source(const typename Ring::Tile &tile) const
    {
        const int first = tile.column + ring.peer * (K::tile_n / K::pair);
        if constexpr (K::permuted)
            return PermutedBox<K>{b_box(k, tile.batch, first).map, first};
        else
            return b_box(k, tile.batch, first);
    }

    // Announces a stage's bytes, and requests those of `b`.
    template <class Box>
    INGOT_DEVICE void load_b(const Box &box, int slab, int stage) const
    {
        const uint32_t to =
            ring.b_slot(K::resident ? slab : stage) + ring.peer * (Ring::b_bytes / K::pair);
        mbarrier_arrive_expect(ring.full(stage), Ring::a_bytes + Ring::b_bytes);
        box.at(slab, [&](auto... where) {
            if constexpr (K::pair > 1)
                tma_load_multicast(to, box.map, ring.full(stage), (1 << K::pair) - 1, where...);
            else
                tma_load(to, box.map, ring.full(stage), where...);
        });
    }

    INGOT_DEVICE void feed()
    {
        for (int slab = 0; slab < early_slabs; slab++)
            load_b(b_source(ring.tile_at(ring.team)), slab, slab);
        grid_wait();
        for (unsigned index = ring.team; index < ring.tiles(); index += ring.teams()) {
            const auto tile = ring.tile_at(index);
            const auto a = a_box(k, tile.batch, tile.row);
            const auto b = b_source(tile);
#pragma unroll 1
            for (int slab = 0; slab < slabs; slab++, ring.step()) {
                if (index != ring.team || slab >= early_slabs) {
                    ring.wait_empty();
                    if (K::resident && index != ring.team)
                        mbarrier_arrive_expect(ring.full(ring.stage), Ring::a_bytes);
                    else
                        load_b(b, slab, ring.stage);
                }
                a.load(ring.a_slot(ring.stage), ring.full(ring.stage), slab);
            }
        }
        // The block must outlive its peer's arrivals.
        for (int i = 0; K::pair > 1 && i < K::stages; i++, ring.step())
            ring.wait_empty();
    }

    // Blocks that share a slab would all wait for memory together, so each fetches some rows whole.
    INGOT_DEVICE void prefetch_weights() const
    {
        for (int row = blockIdx.x + threadIdx.x % 32 * k.blocks; row < K::n; row += 32 * k.blocks)
            bulk_prefetch(k.b_address(0, row, 0), K::depth * sizeof(typename K::Element));
    }

    // The loads are under way before their stage is free.
    INGOT_DEVICE void bring_scales(const typename Ring::Tile &tile, int slab) const
    {
        constexpr int a_rounds = K::tile_m / 32, rounds = a_rounds + K::tile_n / 32;
        const int lane = threadIdx.x % 32, b_lane = K::permuted ? permuted_row(lane) : lane;
        float scales[rounds];
#pragma unroll
        for (int i = 0; i < rounds; i++)
            scales[i] =
                i < a_rounds
                    ? k.a_scale(tile.batch,
                                min(tile.row + 32 * i + lane, typename K::Index(k.m - 1)), slab)
                    : k.b_scale(tile.batch, tile.b_row(32 * (i - a_rounds) + b_lane), slab);
        ring.wait_empty();
#pragma unroll
        for (int i = 0; i < rounds; i++)
            ring.scales(ring.stage)[32 * i + lane] = scales[i];
        mbarrier_arrive(ring.full(ring.stage));
    }

    // The block's slabs are numbered through all its tiles.
    INGOT_DEVICE void feed_scales(unsigned first)
    {
        constexpr int warps = 3;
        static_assert(K::stages >= warps); // or a warp could get a whole lap ahead

        ring.skip(first);
        grid_wait();
#pragma unroll 1
        for (unsigned i = first; ring.team + i / slabs * ring.teams() < ring.tiles(); i += warps) {
            bring_scales(ring.tile_at(ring.team + i / slabs * ring.teams()), i % slabs);
            ring.skip(warps);
        }
    }

  public:
    static constexpr int registers = has_slab_scales<K> ? 40 : 24;
    static constexpr int arrivals = 1 + 32 * has_slab_scales<K>;

    INGOT_DEVICE explicit CopyFeeder(const K &k) : k(k) {}

    INGOT_DEVICE void prefetch_maps() const
    {
        tma_prefetch_map(k.map_b);
        tma_prefetch_map(k.map_a);
    }

    INGOT_DEVICE void run(int warp)
    {
        if (warp == 0 && elect())
            feed();
        if (warp == 1 && K::prefetch)
            prefetch_weights();
        if constexpr (has_slab_scales<K>) {
            if (warp > 0)
                feed_scales(warp - 1);
        }
    }
};

// A warpgroup decodes quantized weights, whose codes run `lead` slabs ahead in a ring of their own.
template <class K>
class DecodeFeeder
{
    using Index = typename K::Index;
    using Ring = SlabRing<K>;
    using Packed = PackedSlab<K, K::tile_n, 128>;
    static constexpr unsigned slabs = Ring::slabs, lead = K::packed_bytes / Packed::bytes;

    // Rows in the order of a PermutedBox's.
    struct Tile : Ring::Tile {
        INGOT_DEVICE Index b_row(int i) const { return Ring::Tile::b_row(permuted_row(i)); }
    };

    const K &k;
    Ring ring{k};
    const int thread = threadIdx.x % 128;

    // The block's slabs are numbered through all its tiles.
    INGOT_DEVICE unsigned tile_of(unsigned i) const { return ring.team + i / slabs * ring.teams(); }
    INGOT_DEVICE uint32_t codes(unsigned i) const
    {
        return ring.packed() + i % lead * Packed::bytes;
    }
    INGOT_DEVICE char *pointer(uint32_t at) const { return shared_memory() + (at - ring.base); }

    INGOT_DEVICE void request(unsigned i) const
    {
        if (tile_of(i) < ring.tiles())
            Packed::copy(k, Tile{ring.tile_at(tile_of(i))}, codes(i), thread, i % slabs);
        cp_async_commit();
    }

  public:
    static constexpr int registers = 72, arrivals = 1 + 4;

    INGOT_DEVICE explicit DecodeFeeder(const K &k) : k(k) {}
    INGOT_DEVICE void prefetch_maps() const { tma_prefetch_map(k.map_a); }

    INGOT_DEVICE void run(int warp)
    {
        if (!K::early_weights)
            grid_wait();
#pragma unroll 1
        for (unsigned i = 0; i < lead; i++)
            request(i);
        if (K::early_weights)
            grid_wait();
#pragma unroll 1
        for (unsigned i = 0; tile_of(i) < ring.tiles(); i++, ring.step()) {
            const Tile tile{ring.tile_at(tile_of(i))};
            const uint32_t full = ring.full(ring.stage);

            ring.wait_empty();
            if (warp == 0 && elect()) {
                mbarrier_arrive_expect(full, Ring::a_bytes);
                a_box(k, tile.batch, tile.row).load(ring.a_slot(ring.stage), full, i % slabs);
            }
            cp_async_wait<lead - 1>();
            Packed::decode(k, tile, pointer(ring.b_slot(ring.stage)), pointer(codes(i)), thread,
                           i % slabs);
            proxy_fence();
            __syncwarp();
            if (thread % 32 == 0)
                mbarrier_arrive(full);
            request(i + lead);
        }
    }
};
