/* The CUDA family for convolutions in groups of eight channels. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"
#include "target/cuda/limits.h"
#include "target/cuda/residency.h"
#include "target/cuda/tma.h"

#include <math.h>

enum {
    GROUP = 8,
    THREADS = 256,
    MAX_TAPS = 64, /* each takes a register */
    MAX_BOX = 256,
    SUM_ROW_BYTES = 288,
};

/* One spatial axis, in tiles. */
typedef struct {
    int64_t tile, halo, count;
} Tiling;

/* Tiles of equal size, at most `most`, along the axis that is `from_last` before the last. */
static Tiling tiling(const Im2col *c, int from_last, int64_t most)
{
    const int at = c->spatial - 1 - from_last;

    if (at < 0)
        return (Tiling){1, 1, 1};

    const WindowAxis *axis = &c->axes[at];
    const int64_t count = ceil_div(c->output_size[at], most),
                  tile = ceil_div(c->output_size[at], count);
    return (Tiling){tile, (tile - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1, count};
}

static void add(Arena *a, const Machine *m, const Kernel *k, int pixels, SolutionList *list)
{
    const Product *p = &k->product;
    const Im2col *c = &p->im2col;
    const Tiling x = tiling(c, 0, c->spatial == 1 || c->output_size[0] == 1 ? pixels : 16);
    const Tiling y = tiling(c, 1, pixels / x.tile);
    const int64_t taps = p->k / GROUP, fragments = ceil_div(x.tile * y.tile, 16);
    const int64_t shared = x.halo * y.halo * TMA_ROW_BYTES + fragments * 16 * SUM_ROW_BYTES + 8;
    int resident = taps > 25 ? 2 : 3; /* as the registers allow */

    while (resident && shared > shared_budget(m, resident))
        resident--;
    if (x.halo > MAX_BOX || y.halo > MAX_BOX || !resident)
        return;

    const int64_t slices = ceil_div(p->batch, 8), tiles = c->images * y.count * x.count;
    const int64_t teams = min64(tiles, max64((int64_t)m->processors * resident / slices, 1));
    Solution *s = solution_add(a, list, &conv_narrow_family);
    solution_set(a, s, "tile_x", x.tile);
    solution_set(a, s, "tile_y", y.tile);
    solution_set(a, s, "halo_x", x.halo);
    solution_set(a, s, "halo_y", y.halo);
    solution_set(a, s, "blocks", teams * slices);
    s->threads = THREADS;
    s->blocks_per_processor = resident;
    s->grid[0] = teams * slices;
    s->shared_bytes = (int)shared;
    list_push(a, &s->maps, tma_image_map(p, (int)x.halo, (int)y.halo));

    /* Shared memory is the limit: each tap of a warp's 16 pixels takes its cycles. */
    const struct conv_narrow_costs *fit = &m->costs->conv_narrow;
    const double cycles = fit->tap_cycles * (double)taps + fit->fragment_cycles;
    const double tile_us =
        (8 * (double)fragments * cycles + (double)(x.halo * y.halo)) / fit->cycles_per_us;
    const double busy = (double)ceil_div(tiles * slices, m->processors) * tile_us;
    const double waiting = (double)ceil_div(tiles, teams) *
                           (fit->tile_us + fit->round_us * (double)ceil_div(fragments, 2));
    s->cost_us = fit->launch_us + fmax(fmax(busy, waiting), kernel_bytes(a, k) / m->bytes_per_us) +
                 fit->lag * fmin(busy, waiting);
    spread_blocks(m, s);
}

bool cuda_takes_narrow_groups(const Machine *m, int spatial, int64_t taps, int64_t pixels)
{
    return machine_has(m, FEATURE_BULK_COPY | FEATURE_WGMMA) && spatial >= 1 && spatial <= 2 &&
           taps <= MAX_TAPS && pixels >= 16;
}

static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Product *p = &k->product;
    const Im2col *c = &p->im2col;

    if (c->channels != GROUP || p->n != GROUP || c->input == NO_ARG ||
        p->batch * p->m > INT32_MAX / 4 ||
        !cuda_takes_narrow_groups(m, c->spatial, p->k / GROUP, p->m / c->images) ||
        !gemm_mma_takes(k) || !product_weights_are_early(k))
        return;
    for (int pixels = 128; pixels >= 32; pixels /= 2)
        if (pixels == 32 || p->m / c->images > pixels / 2)
            add(a, m, k, pixels, list);
}

const Family conv_narrow_family = {"conv_narrow", "conv_narrow.cuh", TARGET_CUDA, KERNEL_PRODUCT,
                                   propose};
