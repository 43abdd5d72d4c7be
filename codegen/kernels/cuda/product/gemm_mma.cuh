// A product with mma.sync, for sm_80 and later: of 16-bit floats, or of f32 in `passes` of TF32.
// Operands come by address through a ring of `stages` slabs, so they may be gathered, padded or a
// convolution's windows. Quantized weights stay packed in the ring, and each block decodes a slab
// once.
//
// A block's warps form a grid of warps_m x warps_n x warps_k; the `split` blocks of a cluster
// divide the depth further. Partial sums meet in shared memory, in a fixed order.
#pragma once

#include "tf32.cuh"
#include "tile_sums.cuh"

// Sixteen rows of an operand, a quarter of a slab deep.
template <class K, class Element = typename K::Element>
struct Fragment {
    uint32_t words[4];

    INGOT_DEVICE void load(uint32_t row) { ldmatrix(words, row); }

    // By the eight rows of `b` in its words from `first`.
    INGOT_DEVICE void multiply(float (&d)[4], const Fragment &b, int first) const
    {
        mma<Element>(d, words, b.words[first], b.words[first + 1]);
    }
};

template <class K>
struct Fragment<K, float> : Tf32Fragment<K::passes> {
};

template <class K>
class MmaProduct
{
    using Index = typename K::Index;
    using Blocks = Team<K::split>;
    static constexpr int warp_m = K::tile_m / K::warps_m, warp_n = K::tile_n / K::warps_n;
    static constexpr int a_bytes = K::tile_m * SLAB_ROW_BYTES, b_bytes = K::tile_n * SLAB_ROW_BYTES;
    static constexpr bool floats = is_same<typename K::Element, float>;
    static constexpr int slab_depth = SLAB_ROW_BYTES / sizeof(typename K::Element);
    static constexpr Index slabs = (K::depth + slab_depth - 1) / slab_depth;
    static constexpr int steps = slabs > 1 ? 4 : (4 * K::depth + slab_depth - 1) / slab_depth;
    static constexpr int ahead = K::stages - 1;
    static_assert(warp_m % 16 == 0 && warp_n % 16 == 0 && K::stages >= 2 && K::split <= slabs);

    const K &k;
    const ProductTile<K> tile{Blocks::index()};
    const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
    const int row = warp % K::warps_m * warp_m, column = warp / K::warps_m % K::warps_n * warp_n;
    const int layer = warp / (K::warps_m * K::warps_n);
    const Index first_slab = slabs * Blocks::rank() / K::split;
    const Index count = slabs * (Blocks::rank() + 1) / K::split - first_slab;
    char *const shared = shared_memory();
    float sums[warp_m / 16][warp_n / 8][4] = {};
    TileSums<K, K::warps_k, K::threads> results{k, tile};

    // Shared memory holds the ring of `a`, then that of `b`, or two decoded slabs and a packed
    // ring.
    static INGOT_DEVICE int a_at(int stage) { return stage * a_bytes; }
    static INGOT_DEVICE int b_at(int stage) { return a_at(K::stages) + stage * b_bytes; }

    INGOT_DEVICE void copy_a(Index i, int stage) const
    {
        if constexpr (floats)
            FloatSlabs<K, true, K::threads>{k, tile, threadIdx.x}.copy(a_at(stage), first_slab + i);
        else
            copy_slab<K, true>(k, tile, shared_address(shared) + a_at(stage), first_slab + i);
    }

    INGOT_DEVICE void copy_b(Index i, int stage) const
    {
        if constexpr (K::bits) {
            using Packed = PackedSlab<K, K::tile_n, K::threads>;
            Packed::copy(k, tile, shared_address(shared) + b_at(2) + stage * Packed::bytes, thread,
                         first_slab + i);
        } else if constexpr (floats) {
            FloatSlabs<K, false, K::threads>{k, tile, threadIdx.x}.copy(b_at(stage),
                                                                        first_slab + i);
        } else {
            copy_slab<K, false>(k, tile, shared_address(shared) + b_at(stage), first_slab + i);
        }
    }

    // Where slab i of `b` is, once the block has synchronised.
    INGOT_DEVICE int ready_b(Index i, int stage) const
    {
        if constexpr (K::bits) {
            using Packed = PackedSlab<K, K::tile_n, K::threads>;
            Packed::decode(k, tile, shared + b_at(i % 2), shared + b_at(2) + stage * Packed::bytes,
                           thread, first_slab + i);
        }
        return b_at(K::bits ? i % 2 : stage);
    }

    // The top row of tiles asks L2 for the weights that do not fit the ring.
    INGOT_DEVICE void prefetch_b() const
    {
        if constexpr (K::b_addressable && !K::bits && slabs / K::split > ahead &&
                      slabs / K::split <= 64) {
            for (int i = ahead * K::tile_n + thread; tile.row == 0 && i < count * K::tile_n;
                 i += K::threads)
                if (const void *line =
                        k.b_address(tile.batch, tile.b_row(i % K::tile_n),
                                    (first_slab + i / K::tile_n) * (slab_depth / K::b_lanes)))
                    prefetch_l2(line);
        }
    }

    INGOT_DEVICE void multiply(uint32_t a, uint32_t b)
    {
#pragma unroll
        for (int first = 0; first < steps; first += K::warps_k) {
            const int step = first + (K::warps_k > 1 ? layer : 0);
            Fragment<K> x[warp_m / 16];
#pragma unroll
            for (int i = 0; i < warp_m / 16; i++)
                x[i].load(a + slab_offset(lane % 16, 2 * step + lane / 16) +
                          (row + 16 * i) * SLAB_ROW_BYTES);
#pragma unroll
            for (int j = 0; j < warp_n / 16; j++) {
                Fragment<K> y;
                y.load(b + slab_offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) +
                       (column + 16 * j) * SLAB_ROW_BYTES);
#pragma unroll
                for (int i = 0; i < warp_m / 16; i++) {
                    x[i].multiply(sums[i][2 * j], y, 0);
                    x[i].multiply(sums[i][2 * j + 1], y, 2);
                }
            }
        }
    }

  public:
    INGOT_DEVICE explicit MmaProduct(const K &k) : k(k) {}

    INGOT_DEVICE bool is_needed() const
    {
        return !is_dead(k, tile.batch, tile.row);
    }

    INGOT_DEVICE void start()
    {
        constexpr bool early = K::early_weights;
        if (early) {
            for (int i = 0; i < ahead && i < count; i++)
                copy_b(i, i);
            prefetch_b();
        }
        results.before_wait();
        grid_wait();
        for (int i = 0; i < ahead; i++) {
            if (i < count)
                copy_a(i, i);
            if (i < count && !early)
                copy_b(i, i);
            cp_async_commit();
        }
        results.after_wait();
    }

    INGOT_DEVICE void accumulate()
    {
        int stage = 0, vacant = ahead;
        for (Index i = 0; i < count; i++) {
            cp_async_wait<ahead - 1>();
            const int b = ready_b(i, stage);
            __syncthreads();
            if (i + ahead < count) {
                copy_a(i + ahead, vacant);
                copy_b(i + ahead, vacant);
            }
            cp_async_commit();
            multiply(shared_address(shared) + a_at(stage), shared_address(shared) + b);
            vacant = stage;
            stage = stage == ahead ? 0 : stage + 1;
        }
    }

    INGOT_DEVICE void finish()
    {
        __syncthreads();
        results.template post<warp_m, warp_n>(layer, row, column,
                                              [&](int i, int j) { return sums[i][j]; });
        results.finish();
    }
};

template <class K>
INGOT_DEVICE void gemm_mma(const K &k)
{
    grid_trigger();
    MmaProduct<K> product(k);
    if (!product.is_needed())
        return;
    product.start();
    product.accumulate();
    product.finish();
}
