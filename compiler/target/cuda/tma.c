#include "target/cuda/tma.h"

#include "base/checked.h"
#include "target/cuda/families.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_STEP = 8, RESULT_BYTES = 2 };

int tma_element_bytes(const Product *p)
{
    return product_has_codes(p) ? 1 : dtype_bytes(p->dtype);
}

static int slab_depth(const Product *p)
{
    return TMA_ROW_BYTES / tma_element_bytes(p);
}

static bool has_tensor_operands(const Kernel *k)
{
    const Product *p = &k->product;

    if (product_has_codes(p))
        return p->a.arg != NO_ARG && p->b.arg != NO_ARG;
    return gemm_mma_takes(k) ||
           (p->tf32 && tf32_takes(k) && tf32_copies_whole(k, &p->a) && tf32_copies_whole(k, &p->b));
}

static bool is_strided(const Operand *x)
{
    int64_t row_stride, chunk_stride;

    return !x->valid && index_stride(x->index, VAR_ROW, &row_stride) &&
           index_stride(x->index, VAR_CHUNK, &chunk_stride) && row_stride >= 0 &&
           (chunk_stride == x->lanes || x->chunks == 1);
}

/* One spatial axis is an image of height 1. */
static int map_axes(const Im2col *c)
{
    return (int)max64(c->spatial, 2);
}

/* The axes share 16 bits for each corner, which has a sign, and for a tap's displacement. */
static bool has_windows(const Im2col *c)
{
    const int64_t corners = 1 << (16 / map_axes(c) - 1);

    for (int i = 0; i < c->spatial; i++) {
        const WindowAxis *axis = &c->axes[i];
        const int64_t reach = (axis->taps - 1) * axis->dilation;

        if (llabs(axis->before) >= corners || llabs(axis->after - reach) >= corners ||
            reach >= 2 * corners || axis->stride > MAX_STEP)
            return false;
    }
    return c->spatial <= 3 && c->input != NO_ARG;
}

static bool has_rows(const Operand *x, int64_t rows)
{
    return is_strided(x) && rows < INT32_MAX / 2 &&
           (rows == 1 || x->index->vars & VAR_BIT(VAR_ROW));
}

bool tma_takes_a(const Machine *m, const Kernel *k)
{
    const Product *p = &k->product;

    if (!machine_has(m, FEATURE_BULK_COPY | FEATURE_WGMMA) || !has_tensor_operands(k) ||
        p->k >= INT32_MAX / 2)
        return false;
    if (!p->im2col.spatial)
        return has_rows(&p->a, p->m);
    return has_windows(&p->im2col) && p->m < INT32_MAX / 2 &&
           (p->batch == 1 || p->im2col.channels % slab_depth(p) == 0);
}

bool tma_takes(const Machine *m, const Kernel *k)
{
    return tma_takes_a(m, k) && !k->product.layout.bits && has_rows(&k->product.b, k->product.n);
}

/* With no padding between them, the taps along x can be read as one long pixel. */
static int64_t joined_taps(const Product *p)
{
    const Im2col *c = &p->im2col;
    const WindowAxis *x = c->spatial ? &c->axes[c->spatial - 1] : NULL;

    return x && !x->before && !x->after && x->dilation == 1 && c->channels % slab_depth(p) ? x->taps
                                                                                           : 1;
}

int64_t tma_slabs(const Product *p)
{
    const int64_t run = p->im2col.spatial ? p->im2col.channels * joined_taps(p) : p->k;

    return p->k / run * ceil_div(run, slab_depth(p));
}

bool tma_windows_are_narrow(const Product *p)
{
    const Im2col *c = &p->im2col;

    return c->spatial && p->k > c->channels &&
           (p->n < 64 || c->axes[c->spatial - 1].taps * c->channels % slab_depth(p));
}

/* [k, rows], and if the batch moves the matrix, a third axis that counts in the units it moves by.
 */
static TensorMap strided_map(const char *name, const Product *p, const Operand *x, int64_t rows,
                             int box_rows)
{
    const int64_t k = p->k, bytes = tma_element_bytes(p);
    const int64_t unit = operand_batch_unit(x);
    int64_t row_stride;

    index_stride(x->index, VAR_ROW, &row_stride);

    const int64_t last_start = x->index->high - (rows - 1) * row_stride - (k - x->lanes);
    return (TensorMap){.name = name,
                       .arg = x->arg,
                       .offset_bytes = x->index->low * bytes,
                       .rank = unit ? 3 : 2,
                       .dims = {k, rows, unit ? (last_start - x->index->low) / unit + 1 : 0},
                       .stride_bytes = {0, (rows > 1 ? row_stride : k) * bytes, unit * bytes},
                       .box = {slab_depth(p), box_rows, 1},
                       .steps = {1, 1, 1},
                       .swizzle_bytes = TMA_ROW_BYTES};
}

TensorMap tma_image_map(const Product *p, int width, int height)
{
    const Im2col *c = &p->im2col;
    TensorMap map = {.name = "map_a",
                     .arg = c->input,
                     .rank = 2 + map_axes(c),
                     .dims = {p->batch * c->channels, 1, 1},
                     .stride_bytes = {tma_element_bytes(p)},
                     .box = {slab_depth(p), width, height, 1, 1},
                     .steps = {1, 1, 1, 1, 1},
                     .swizzle_bytes = TMA_ROW_BYTES};

    for (int i = 0; i < c->spatial; i++)
        map.dims[1 + i] = c->size[c->spatial - 1 - i];
    map.dims[map.rank - 1] = c->images;
    for (int i = 1; i < map.rank; i++)
        map.stride_bytes[i] = map.stride_bytes[i - 1] * map.dims[i - 1];
    return map;
}

static TensorMap window_map(const Product *p, int pixels)
{
    const Im2col *c = &p->im2col;
    TensorMap map = tma_image_map(p, pixels, 1);

    map.im2col = true;
    for (int i = 0; i < c->spatial; i++) {
        const WindowAxis *axis = &c->axes[c->spatial - 1 - i];

        map.steps[1 + i] = (int)axis->stride;
        map.lower[i] = (int)-axis->before;
        map.upper[i] = (int)(axis->after - (axis->taps - 1) * axis->dilation);
    }
    map.dims[0] *= joined_taps(p);
    map.dims[1] -= joined_taps(p) - 1;
    map.upper[0] += (int)joined_taps(p) - 1;
    return map;
}

void tma_add_maps(Arena *a, Solution *s, const Kernel *k, int a_rows, int b_rows)
{
    const Product *p = &k->product;

    list_push(a, &s->maps,
              p->im2col.spatial ? window_map(p, a_rows)
                                : strided_map("map_a", p, &p->a, p->m, a_rows));
    if (!p->layout.bits)
        list_push(a, &s->maps, strided_map("map_b", p, &p->b, p->n, b_rows));
    solution_set(a, s, "joined_taps", joined_taps(p));
}

void tma_add_codes_map(Arena *a, Solution *s, const Kernel *k, int rows)
{
    const Product *p = &k->product;
    const Arg *codes = &k->args.items[p->layout.codes];
    const int bytes = dtype_bytes(codes->dtype);
    const int64_t row = p->k * p->layout.bits / 8;
    const TensorMap map = {.name = "map_b",
                           .arg = p->layout.codes,
                           .rank = 3,
                           .dims = {row / bytes, p->n, codes->count * bytes / (p->n * row)},
                           .stride_bytes = {0, row, p->n * row},
                           .box = {TMA_ROW_BYTES / bytes, rows, 1},
                           .steps = {1, 1, 1},
                           .swizzle_bytes = TMA_ROW_BYTES};

    list_push(a, &s->maps, map);
}

bool tma_permute_b(Solution *s)
{
    TensorMap *map = &s->maps.items[1];
    const int64_t row = map->stride_bytes[1], rows = map->dims[1];

    if (map->rank != 2 || rows % 32 || map->box[1] % 32)
        return false;
    *map = (TensorMap){.name = map->name,
                       .arg = map->arg,
                       .offset_bytes = map->offset_bytes,
                       .rank = 5,
                       .dims = {map->dims[0], 2, 4, 4, rows / 32},
                       .stride_bytes = {0, row, 8 * row, 2 * row, 32 * row},
                       .box = {map->box[0], 2, 4, 4, map->box[1] / 32},
                       .steps = {1, 1, 1, 1, 1},
                       .swizzle_bytes = TMA_ROW_BYTES};
    return true;
}

bool tma_takes_stores(const Kernel *k)
{
    for (int i = 0; i < k->product.segments.count; i++) {
        const Segment *s = &k->product.segments.items[i];

        if (s->body.lanes != 8 || !epilogue_plain_store(k, s))
            return false;
    }
    return k->product.n < INT32_MAX / 2;
}

void tma_add_store_maps(Arena *a, Solution *s, const Kernel *k)
{
    const Product *p = &k->product;

    for (int i = 0; i < p->segments.count; i++) {
        const Segment *segment = &p->segments.items[i];
        const Store *store = epilogue_plain_store(k, segment);
        int64_t pitch;

        index_stride(store->index, VAR_ROW, &pitch);

        const TensorMap map = {
            .name = arena_format(a, "map_c%d", i),
            .arg = store->arg,
            .offset_bytes = store->index->low * RESULT_BYTES,
            .rank = 3,
            .dims = {segment->body.chunks * segment->body.lanes, p->m, p->batch},
            .stride_bytes = {0, pitch * RESULT_BYTES, p->m * pitch * RESULT_BYTES},
            .box = {STRIP_WIDTH, 16, 1},
            .steps = {1, 1, 1}};
        list_push(a, &s->maps, map);
    }
    s->staged = true;
}

static TmaProblem with_rows(Arena *a, TmaProblem p, int64_t rows)
{
    Product *live = arena_copy(a, p.product, sizeof *live);
    const int bits = live->layout.bits ? live->layout.bits : 8 * tma_element_bytes(live);
    const double b_bytes = fmin(p.bytes, (double)(live->batch * live->n * live->k) * bits / 8);

    live->m = max64(rows, 1);
    p.bytes = b_bytes + (p.bytes - b_bytes) * (double)live->m / (double)p.product->m;
    p.product = live;
    return p;
}

TmaProblem tma_problem(Arena *a, const Machine *m, const Kernel *k)
{
    TmaProblem p = {m, k, &k->product, kernel_bytes(a, k), epilogue_needs(a, k), NULL};

    if (k->extent.usual && k->extent.var == VAR_ROW) {
        TmaProblem *usual = arena_array(a, TmaProblem, USUAL_CALLS);

        for (int i = 0; i < USUAL_CALLS; i++)
            usual[i] = with_rows(a, p, k->extent.usual[i]);
        p.usual = usual;
    }
    return p;
}

/* The geometric mean, since a small call's microseconds count for more. */
double tma_usual_us(const TmaProblem *p, TmaCost *cost, const void *choice)
{
    double product = 1;

    if (!p->usual)
        return 0;
    for (int i = 0; i < USUAL_CALLS; i++)
        product *= cost(&p->usual[i], choice);
    return pow(product, 1.0 / USUAL_CALLS);
}
