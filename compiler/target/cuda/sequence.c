/* The CUDA families that scan and sort rows. The workspace starts uninitialised, so the only blocks
 * that can share a row are those of a cluster. */
#include "target/cuda/families.h"

#include "base/checked.h"
#include "target/cuda/costs.h"

#include <math.h>

enum { MAX_THREADS = 1024, MAX_PARTS = 8, SHORT_ROW_BLOCK = 128, MAX_ITEMS = 8 };

static int most_parts(const Machine *m)
{
    return machine_has(m, FEATURE_CLUSTERS) ? MAX_PARTS : 1;
}

static int log2_ceil(int64_t x)
{
    int bits = 0;

    while (INT64_C(1) << bits < x)
        bits++;
    return bits;
}

/* Rows of up to a warp share a block. A wider one has `parts` blocks to itself. */
static Solution *add_rows(Arena *a, SolutionList *list, const Family *family, const Sequence *q,
                          int row_threads, int parts)
{
    Solution *s = solution_add(a, list, family);

    solution_set(a, s, "row_threads", row_threads);
    solution_set(a, s, "parts", parts);
    s->threads = row_threads > 32
                     ? row_threads
                     : (int)min64(round_up(q->rows * row_threads, 32), SHORT_ROW_BLOCK);
    s->grid[0] = ceil_div(q->rows, s->threads / row_threads) * parts;
    s->cluster[0] = parts;
    return s;
}

/* The time when each warp issues this many instructions and waits for `latency_us` besides. */
static double sequence_cost(const Machine *m, const Solution *s, double instructions,
                            double latency_us)
{
    const struct sequence_costs *fit = &m->costs->sequence;
    const int64_t warps = ceil_div(s->grid[0], m->processors) * s->threads / 32;
    const double waves = (double)ceil_div(warps, 48), issue_us = instructions / fit->work_per_us;

    return fit->launch_us + waves * (latency_us + fit->issue_latency * issue_us) +
           issue_us * (double)warps / 4;
}

static void add_scan(Arena *a, const Machine *m, const Sequence *q, SolutionList *list, int width,
                     int items, int parts)
{
    const struct sequence_costs *fit = &m->costs->sequence;
    Solution *s = add_rows(a, list, &scan_family, q, width, parts);
    const double steps = (double)ceil_div(q->length, (int64_t)width * items * parts);
    const double passes = parts > 1 ? fit->shared_scan : 1;
    const double step_work =
        fit->scan_item_work * items + fit->scan_level_work * log2_ceil(width) + fit->scan_step_work;

    solution_set(a, s, "items", items);
    s->shared_bytes = width > 32 ? 2 * width / 32 * 8 : 0;
    if (width >= 32 && q->length % items)
        s->shared_bytes = 2 * width / 32 * 8 + s->threads / 32 * 33 * 32;
    s->workspace_bytes = parts > 1 ? q->rows * parts * 8 : 0;
    s->cost_us = sequence_cost(m, s, passes * steps * step_work,
                               steps * fit->memory_us +
                                   (parts > 1 ? fit->cluster_barrier_us + 2 * fit->memory_us : 0));

    /* With so many elements, memory is the bound, and small blocks keep it busier. */
    if (q->rows * q->length > (int64_t)m->processors * MAX_THREADS * MAX_ITEMS)
        s->cost_us += (double)(q->rows * q->length) * dtype_bytes(q->x->dtype) / m->bytes_per_us *
                      (1 + fit->crowded_scan * s->threads / MAX_THREADS);
}

static void propose_scan(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Sequence *q = &k->sequence;
    const int items =
        (int)min64(32 / max64(dtype_bytes(q->x->dtype), 4), INT64_C(1) << log2_ceil(q->length));
    const int widest = 1 << min64(log2_ceil(ceil_div(q->length, items)), log2_ceil(MAX_THREADS));

    add_scan(a, m, q, list, widest, items, 1);
    for (int width = 32; width < widest; width *= 8)
        add_scan(a, m, q, list, width, items, 1);
    if (most_parts(m) > 1 && q->length > (int64_t)2 * MAX_THREADS * items)
        add_scan(a, m, q, list, MAX_THREADS, items, MAX_PARTS);
}

static int entry_bytes(const Sequence *q)
{
    return dtype_bytes(q->x->dtype) == 8 ? 16 : 8;
}

/* Instructions for a thread in a sorting network. Steps between threads cost the most. */
static double network_cost(const Machine *m, const Sequence *q, int width, int items)
{
    const struct sequence_costs *fit = &m->costs->sequence;
    const int across = log2_ceil(width), all = across + log2_ceil(items);

    return items *
           (all * (all + 1) * fit->compare_work + across * (across + 1) * fit->exchange_work) *
           entry_bytes(q) / 8;
}

static void add_sort(Arena *a, const Machine *m, const Sequence *q, SolutionList *list, int width,
                     int items, int parts)
{
    const struct sequence_costs *fit = &m->costs->sequence;
    Solution *s = add_rows(a, list, &sort_family, q, width, parts);
    const int64_t run = (int64_t)width * items, runs = ceil_div(q->length, run);
    const double turns = (double)ceil_div(runs, parts), merges = log2_ceil(runs);

    solution_set(a, s, "items", items);
    s->shared_bytes = width > 32 ? (int)run * entry_bytes(q) : 0;
    s->workspace_bytes = runs > 1 ? 2 * q->rows * runs * run * entry_bytes(q) : 0;
    s->cost_us =
        sequence_cost(m, s, turns * (network_cost(m, q, width, items) + merges * fit->merge_work),
                      fit->memory_us + merges * (fit->cluster_barrier_us +
                                                 turns * fit->merge_loads * fit->memory_us));
}

static void propose_sort(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Sequence *q = &k->sequence;
    const int64_t padded = INT64_C(1) << log2_ceil(q->length);
    const int most_items = MAX_ITEMS * 8 / entry_bytes(q);

    for (int items = 1; items <= most_items && items <= padded; items *= 2)
        if (padded / items <= MAX_THREADS)
            add_sort(a, m, q, list, (int)(padded / items), items, 1);
    for (int width = MAX_THREADS / 4; width <= MAX_THREADS; width *= 4) {
        const int64_t runs = ceil_div(q->length, (int64_t)width * most_items);

        if (runs > 1)
            add_sort(a, m, q, list, width, most_items, 1);
        if (runs > 2 && most_parts(m) > 1)
            add_sort(a, m, q, list, width, most_items, runs > 4 ? MAX_PARTS : 4);
    }
}

/* Whether every value of `x` is one of this 16-bit type. */
static bool fits_type(const Expr *x, DType half)
{
    if (x->kind == EX_CONST)
        return !isfinite(x->value.f) || scalar_cast(x->dtype, half, x->value).f == x->value.f;
    if (x->kind == EX_MAP && x->fn == FN_SELECT)
        return fits_type(x->operands[1], half) && fits_type(x->operands[2], half);
    return x->via == half && (x->kind == EX_LOAD || (x->kind == EX_MAP && x->fn == FN_CAST));
}

static void add_radix(Arena *a, const Machine *m, const Sequence *q, SolutionList *list,
                      int threads, int parts)
{
    enum { DIGITS = 256 };
    const struct sequence_costs *fit = &m->costs->sequence;
    const DType t = q->x->dtype;
    const bool f16 = t == DT_F32 && fits_type(q->x, DT_F16);
    const bool half = f16 || (t == DT_F32 && fits_type(q->x, DT_BF16));
    const int passes = half ? 2 : (int)max64(dtype_bytes(t), dtype_is_signed(t) ? 4 : 1);
    const int items = MAX_ITEMS * 8 / entry_bytes(q);
    const int shared_bytes = threads * items * entry_bytes(q) + (threads / 32 + 2) * DIGITS * 4;
    const double tiles = (double)ceil_div(ceil_div(q->length, parts), (int64_t)threads * items);

    if (shared_bytes > m->shared_bytes)
        return;

    Solution *s = add_rows(a, list, &radix_family, q, threads, parts);
    solution_set(a, s, "items", items);
    solution_set(a, s, "half_keys", f16);
    solution_set(a, s, "first_byte", half ? 2 : 0);
    solution_set(a, s, "passes", passes);
    s->shared_bytes = shared_bytes;
    s->blocks_per_processor = MAX_THREADS / threads;
    s->workspace_bytes = q->rows * (2 * q->length * entry_bytes(q) + (int64_t)parts * DIGITS * 4);
    s->cost_us =
        sequence_cost(m, s, passes * tiles * items * fit->digit_work,
                      passes * (fit->cluster_barrier_us + (tiles + 2) * 2 * fit->memory_us));

    /* Large clusters leave some processors over, so the last of them may come in a second wave. */
    if (parts > 2 && s->grid[0] * threads > (int64_t)m->processors * 7 / 8 * MAX_THREADS)
        s->cost_us *= fit->late_clusters;
    s->cost_us += passes * (double)(q->rows * q->length) * 2 * entry_bytes(q) / m->bytes_per_us;
}

static void propose_radix(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Sequence *q = &k->sequence;

    for (int threads = MAX_THREADS / 4; threads <= MAX_THREADS; threads *= 2)
        for (int parts = 1; parts <= most_parts(m); parts *= 2)
            if (q->length >= (int64_t)threads * parts * MAX_ITEMS / 2)
                add_radix(a, m, q, list, threads, parts);
}

static void propose_top_k(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const struct sequence_costs *fit = &m->costs->sequence;
    const Sequence *q = &k->sequence;
    const int64_t capacity = INT64_C(1) << log2_ceil(max64(2 * q->keep, 32));

    for (int threads = MAX_THREADS / 4; threads <= MAX_THREADS; threads *= 4) {
        for (int parts = 1; parts <= most_parts(m); parts *= MAX_PARTS) {
            const int64_t team = (int64_t)threads * parts;

            if (capacity > threads || q->length < 2 * team)
                continue;

            Solution *s = add_rows(a, list, &top_k_family, q, threads, parts);
            const int64_t loads = ceil_div(q->length, team);
            const double sorting =
                2 * network_cost(m, q, (int)capacity, 1) * (double)capacity / threads;
            const double waiting_us = (double)(2 * ceil_div(loads, 16) + 4) * fit->memory_us +
                                      (parts > 1 ? 2 * fit->cluster_barrier_us : 0);

            solution_set(a, s, "capacity", capacity);
            s->shared_bytes = (threads + 1) * entry_bytes(q);
            s->workspace_bytes = q->rows * ((parts + 1) * capacity * entry_bytes(q) + 16);
            s->cost_us =
                sequence_cost(m, s, fit->filter_work * (double)loads + sorting, waiting_us);
        }
    }
}

/* Its rounds follow one another, so it is for rows that are many enough to hide them. */
static void propose_select_few(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    enum { MANY_ROWS = 1024, HELD_BYTES = 512 };
    const struct sequence_costs *fit = &m->costs->sequence;
    const Sequence *q = &k->sequence;

    for (int width = 4; width <= 32 && q->rows >= MANY_ROWS && 4 * q->keep <= q->length;
         width *= 2) {
        const int64_t items = ceil_div(q->length, width);
        const double round =
            (fit->select_work * (double)(items + log2_ceil(width))) * entry_bytes(q) / 8;

        if (items * entry_bytes(q) > HELD_BYTES || (items < 2 && width > 4))
            continue;

        Solution *s = add_rows(a, list, &select_few_family, q, width, 1);
        s->cost_us = sequence_cost(
            m, s, fit->key_work * (double)items * (1 + 8.0 / width) + round * (double)q->keep,
            fit->memory_us);
    }
}

const Family scan_family = {"scan", "scan.cuh", TARGET_CUDA, KERNEL_SCAN, propose_scan};
const Family sort_family = {"sort", "sort.cuh", TARGET_CUDA, KERNEL_SORT, propose_sort};
const Family radix_family = {"radix", "radix.cuh", TARGET_CUDA, KERNEL_SORT, propose_radix};
const Family top_k_family = {"top_k", "top_k.cuh", TARGET_CUDA, KERNEL_SORT, propose_top_k};
const Family select_few_family = {"select_few", "select_few.cuh", TARGET_CUDA, KERNEL_SORT,
                                  propose_select_few};
