/* The CPU families that work a row at a time: bodies, scans and sorts. */
#include "target/cpu/families.h"

enum {
    PIECE_ELEMENTS = 2048,
    CACHED_ELEMENTS = 1 << 16, /* of a result that is not worth prefetching */
    AHEAD_BYTES = 2048,
    STRETCHED_ROWS = 16,       /* the fewest that pay for a table of places */
    STRETCHED_WIDTH = 1 << 16, /* the most for which that stays in the cache */
};

/* A unit is a row, or a piece of a long row that has no reduction. */
static void divide_body(Arena *a, const Machine *m, const Kernel *k, Solution *s)
{
    const Body *body = &k->body;
    const int64_t chunks = max64(body->chunks, 1);
    const double elements = (double)body->rows * (double)chunks * body->lanes;
    const double cycles = cpu_element_cycles(a, m, k, body->lanes);
    const int64_t affordable = (int64_t)(PIECE_ELEMENTS / (1 + cycles / 4)) / body->lanes;
    const int64_t piece = body->stages.count ? chunks : min64(chunks, max64(affordable, 1));

    solution_set(a, s, "piece", piece);
    solution_set(a, s, "ahead", elements > CACHED_ELEMENTS && body->lanes >= 8 ? AHEAD_BYTES : 0);
    cpu_divide(a, s, body->rows * ceil_div(chunks, piece), elements * cycles);
}

static void propose_rows(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    divide_body(a, m, k, solution_add(a, list, &cpu_rows_family));
}

/* The term of an index that depends on more than the row, if there is just one; else NULL. */
static const Expr *term_within_row(const Expr *index)
{
    const bool sum = index->kind == EX_SUM;
    const Expr *found = NULL;

    for (int i = 0; i < (sum ? index->operand_count : 1); i++) {
        const Expr *term = sum ? index->operands[i] : index;

        if (!(term->vars & ~VAR_BIT(VAR_ROW)))
            continue;
        if (found)
            return NULL;
        found = term;
    }
    return found;
}

StretchList cpu_stretches(Arena *a, const Kernel *k)
{
    const ExprList all = kernel_expressions(a, k);
    const int64_t width = k->body.chunks * k->body.lanes;
    StretchList found = {0};

    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];

        if (x->kind != EX_LOAD || x->dtype != DT_F32 || k->args.items[x->arg].written)
            continue;

        const Expr *place = term_within_row(x->operands[0]);
        if (place && place->kind == EX_CHECK && expr_by_lane(place) &&
            !(place->vars & ~(VAR_BIT(VAR_CHUNK) | VAR_BIT(VAR_LANE))) && place->high < width / 2)
            list_push(a, &found, ((Stretch){x, place}));
    }
    return found;
}

static void propose_stretch(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Body *body = &k->body;
    const int64_t width = body->chunks * body->lanes;

    if (body->stages.count || body->lanes % m->vector_floats || body->rows < STRETCHED_ROWS ||
        width > STRETCHED_WIDTH)
        return;

    const StretchList all = cpu_stretches(a, k);
    if (!all.count)
        return;

    Solution *s = solution_add(a, list, &cpu_stretch_family);
    for (int i = 0; i < all.count; i++) {
        cpu_reserve(s, all.items[i].place->high + 1 + m->vector_floats, CPU_FLOAT_BYTES);
        cpu_reserve(s, width, sizeof(int32_t));
        cpu_reserve(s, width / m->vector_floats, sizeof(int32_t));
    }
    divide_body(a, m, k, s);
    s->cost_us /= 2; /* gathers take at least half of the time of cpu_rows */
}

static void divide_sequence(Arena *a, const Machine *m, const Kernel *k, Solution *s, int cycles)
{
    const Sequence *q = &k->sequence;

    cpu_divide(a, s, q->rows,
               (double)q->rows * (double)q->length * (cycles + cpu_element_cycles(a, m, k, 1)));
}

static void propose_scan(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    divide_sequence(a, m, k, solution_add(a, list, &cpu_scan_family), 4);
}

static void propose_sort(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    Solution *s = solution_add(a, list, &cpu_sort_family);

    cpu_reserve(s, k->sequence.length, sizeof(uint64_t));
    cpu_reserve(s, 2 * k->sequence.length, sizeof(int32_t));
    divide_sequence(a, m, k, s, 20);
}

const Family cpu_rows_family = {"cpu_rows", NULL, TARGET_CPU, KERNEL_ROWS, propose_rows};
const Family cpu_stretch_family = {"cpu_stretch", "stretch.h", TARGET_CPU, KERNEL_ROWS,
                                   propose_stretch};
const Family cpu_scan_family = {"cpu_scan", NULL, TARGET_CPU, KERNEL_SCAN, propose_scan};
const Family cpu_sort_family = {"cpu_sort", "sort.h", TARGET_CPU, KERNEL_SORT, propose_sort};
