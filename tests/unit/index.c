/* Index arithmetic against plain integers: random expressions, at every point of their domain. */
#include "base/checked.h"
#include "graph/expr.h"

enum { VARS = 3, MAX_POINTS = 6 * 6 * 8, STEPS = 14, ROUNDS = 4000 };

/* An index, and its value at each point, worked out apart from it. */
typedef struct {
    const Expr *index;
    int64_t values[MAX_POINTS];
} Sample;

static const Var vars[VARS] = {VAR_ROW, VAR_CHUNK, VAR_LANE};
static int64_t extents[VARS], points[MAX_POINTS][VAR_COUNT];
static int point_count;

static int64_t draw(int64_t low, int64_t high)
{
    static uint64_t state = 1;

    state = state * 6364136223846793005U + 1442695040888963407U;
    return low + (int64_t)(state >> 33) % (high - low + 1);
}

/* Mostly a product of extents, as a view's stride is, so that terms cancel. */
static int64_t draw_size(void)
{
    const int64_t size = draw(0, 1) ? extents[draw(0, VARS - 1)] : draw(1, 8);

    return draw(0, 2) ? size : size * extents[draw(0, VARS - 1)];
}

static void draw_domain(void)
{
    point_count = 1;
    for (int i = 0; i < VARS; i++)
        point_count *= (int)(extents[i] = i == VARS - 1 ? 1 << draw(0, 3) : draw(1, 6));
    for (int at = 0; at < point_count; at++)
        for (int i = VARS - 1, rest = at; i >= 0; rest /= (int)extents[i--])
            points[at][vars[i]] = rest % extents[i];
}

typedef enum { JOIN, SHIFT, QUOTIENT, REMAINDER, TRANSPOSE, CONFINE } Step;

static Sample derive(ExprPool *p, const Sample *x, const Sample *y)
{
    const Step step = x->index->low < 0 ? (draw(0, 1) ? CONFINE : JOIN) : draw(JOIN, CONFINE);
    const int64_t n = draw_size(), m = draw(0, 3) ? draw_size() : -draw_size();
    Sample s;

    if (step == JOIN || step == SHIFT)
        s.index = index_join(p, x->index, step == JOIN ? m : 1,
                             step == JOIN ? y->index : index_const(p, m));
    else if (step == TRANSPOSE)
        s.index = index_join(p, index_mod(p, x->index, n), m, index_div(p, x->index, n));
    else
        s.index = (step == QUOTIENT    ? index_div
                   : step == REMAINDER ? index_mod
                                       : index_confine)(p, x->index, n);
    for (int at = 0; at < point_count; at++) {
        const int64_t v = x->values[at];
        const int64_t free_choice = min64(max64(index_evaluate(s.index, points[at]), 0), n - 1);
        const int64_t results[] = {
            [JOIN] = v * m + y->values[at],
            [SHIFT] = v + m,
            [QUOTIENT] = v / n,
            [REMAINDER] = v % n,
            [TRANSPOSE] = v % n * m + v / n,
            [CONFINE] = v >= 0 && v < n ? v : free_choice,
        };

        s.values[at] = results[step];
    }
    return s;
}

static bool truth(const Expr *x, const int64_t *point)
{
    return x->kind == EX_CONST ? x->value.i : index_evaluate(x->operands[0], point) < 0;
}

static void verify(ExprPool *p, const Sample *s)
{
    const Expr *below = expr_below(p, s->index);
    const int lanes = (int)extents[VARS - 1];
    const bool adjacent = index_is_adjacent(s->index, lanes);

    for (int at = 0; at < point_count; at++) {
        const int64_t v = s->values[at], first = s->values[at - at % lanes];

        ASSERT(index_evaluate(s->index, points[at]) == v);
        ASSERT(s->index->low <= v && v <= s->index->high);
        ASSERT(truth(below, points[at]) == (v < 0));
        ASSERT(!adjacent || (first % lanes == 0 && v == first + at % lanes));
    }
}

static void test_one_domain(void)
{
    static Sample samples[VARS + 1 + STEPS];
    ExprPool p = {.arena = arena_create()};
    Sample *whole = &samples[VARS];

    draw_domain();
    whole->index = index_const(&p, 0);
    for (int i = 0; i < VARS; i++) {
        samples[i].index = index_var(&p, vars[i], extents[i]);
        whole->index = index_join(&p, whole->index, extents[i], samples[i].index);
        for (int at = 0; at < point_count; at++) {
            samples[i].values[at] = points[at][vars[i]];
            whole->values[at] = at;
        }
    }
    for (int i = VARS + 1; i < COUNT(samples); i++) {
        samples[i] =
            derive(&p, &samples[draw(max64(i - 4, VARS), i - 1)], &samples[draw(0, i - 1)]);
        verify(&p, &samples[i]);
    }
    arena_free(p.arena);
}

int main(void)
{
    for (int round = 0; round < ROUNDS; round++)
        test_one_domain();
    return 0;
}
