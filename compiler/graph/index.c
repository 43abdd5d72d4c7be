/* Index arithmetic in a canonical form: sums of multiples of atoms. Views become divisions and
 * remainders by constants, and the ranges of the variables let nearly all of those cancel. */
#include "graph/expr.h"

#include "base/checked.h"

typedef struct {
    int count;
    const Expr *atoms[MAX_TERMS];
    int64_t factors[MAX_TERMS];
    int64_t offset;
} Sum;

static int64_t magnitude(int64_t x)
{
    return x < 0 ? -x : x;
}

static int find_term(const Sum *s, const Expr *atom)
{
    for (int i = 0; i < s->count; i++)
        if (s->atoms[i] == atom)
            return i;
    return -1;
}

static void add_term(Sum *s, const Expr *atom, int64_t factor)
{
    int i = find_term(s, atom);

    ASSERT(i < s->count);
    if (i < 0) {
        if (s->count == MAX_TERMS)
            fail("an index has more than %d terms", MAX_TERMS);
        i = s->count++;
        s->atoms[i] = atom;
        s->factors[i] = 0;
    }
    s->factors[i] += factor;
    if (!s->factors[i]) {
        s->count--;
        s->atoms[i] = s->atoms[s->count];
        s->factors[i] = s->factors[s->count];
    }
}

static void add_index(Sum *s, const Expr *x, int64_t factor)
{
    if (x->kind != EX_SUM) {
        add_term(s, x, factor);
        return;
    }
    s->offset += factor * x->offset;
    for (int i = 0; i < x->operand_count; i++)
        add_term(s, x->operands[i], factor * x->factors[i]);
}

static Sum sum_of(const Expr *x)
{
    Sum s = {0};

    add_index(&s, x, 1);
    return s;
}

static void sum_range(const Sum *s, int64_t *low, int64_t *high)
{
    *low = *high = s->offset;
    for (int i = 0; i < s->count; i++) {
        const int64_t a = s->factors[i] * s->atoms[i]->low, b = s->factors[i] * s->atoms[i]->high;

        *low += min64(a, b);
        *high += max64(a, b);
    }
}

static bool contains(const Sum *s, const Expr *x, int64_t factor)
{
    const Sum part = sum_of(x);

    for (int i = 0; i < part.count; i++) {
        const int at = find_term(s, part.atoms[i]);

        if (at < 0 || s->factors[at] != factor * part.factors[i])
            return false;
    }
    return part.count > 0;
}

/* Puts one remainder back together with its quotient, undoing a split of an index:
 *   x % c + c * (x / c) = x        x % c + c * (x / c % m) = x % (c * m) */
static bool rejoin(ExprPool *p, Sum *s)
{
    for (int i = 0; s->count > 1 && i < s->count; i++) {
        const Expr *remainder = s->atoms[i];

        if (remainder->kind != EX_MOD)
            continue;

        const Expr *x = remainder->operands[0], *upper = index_div(p, x, remainder->divisor);
        const int64_t factor = s->factors[i], upper_factor = factor * remainder->divisor;
        const Expr *whole = contains(s, upper, upper_factor) ? x : NULL;

        for (int j = 0; !whole && j < s->count; j++) {
            const Expr *atom = s->atoms[j];

            if (atom->kind == EX_MOD && s->factors[j] == upper_factor &&
                index_mod(p, upper, atom->divisor) == atom) {
                whole = index_mod(p, x, remainder->divisor * atom->divisor);
                upper = atom;
            }
        }
        if (whole) {
            add_term(s, remainder, -factor);
            add_index(s, upper, -upper_factor);
            add_index(s, whole, factor);
            return true;
        }
    }
    return false;
}

static bool term_precedes(const Sum *s, int i, int j)
{
    const int64_t a = magnitude(s->factors[i]), b = magnitude(s->factors[j]);

    return a != b ? a > b : s->atoms[i]->id < s->atoms[j]->id;
}

static const Expr *finish(ExprPool *p, Sum s)
{
    for (int round = 0; round < MAX_TERMS && rejoin(p, &s); round++)
        continue;
    if (s.count == 1 && s.factors[0] == 1 && s.offset == 0)
        return s.atoms[0];

    Sum sorted = s;
    for (int i = 0; i < s.count; i++) {
        int place = 0;

        for (int j = 0; j < s.count; j++)
            place += term_precedes(&s, j, i);
        sorted.atoms[place] = s.atoms[i];
        sorted.factors[place] = s.factors[i];
    }

    Expr x = {.kind = EX_SUM,
              .operand_count = s.count,
              .operands = sorted.atoms,
              .factors = sorted.factors,
              .offset = s.offset};
    sum_range(&s, &x.low, &x.high);
    return expr_intern(p, &x);
}

static const Expr *make_atom(ExprPool *p, Expr parts, const Expr *operand)
{
    parts.operand_count = 1;
    parts.operands = &operand;
    if (parts.low == parts.high && !(parts.kind == EX_CHECK && parts.fault))
        return index_const(p, parts.low);
    return expr_intern(p, &parts);
}

/* x = unit * outer + inner, where inner has the terms that `unit` does not divide, and its least
 * value lies in [0, unit). Returns whether its greatest does too. */
static bool split(const Expr *x, int64_t unit, Sum *outer, Sum *inner)
{
    const Sum s = sum_of(x);
    int64_t low, high;

    *outer = (Sum){0};
    *inner = (Sum){.offset = s.offset};
    for (int i = 0; i < s.count; i++) {
        if (s.factors[i] % unit == 0)
            add_term(outer, s.atoms[i], s.factors[i] / unit);
        else
            add_term(inner, s.atoms[i], s.factors[i]);
    }
    sum_range(inner, &low, &high);
    outer->offset = floor_div(low, unit);
    inner->offset -= outer->offset * unit;
    return high - outer->offset * unit < unit;
}

/* The greatest divisor of `multiple`, above 1, by which x splits cleanly; else 0. */
static int64_t clean_unit(const Expr *x, int64_t multiple, Sum *outer, Sum *inner)
{
    for (int i = 0; x->kind == EX_SUM && i < x->operand_count; i++) {
        multiple = gcd64(multiple, x->factors[i]);
        if (multiple > 1 && split(x, multiple, outer, inner))
            return multiple;
    }
    return 0;
}

const Expr *index_const(ExprPool *p, int64_t value)
{
    return expr_intern(p, &(Expr){.kind = EX_SUM, .offset = value, .low = value, .high = value});
}

const Expr *index_var(ExprPool *p, Var var, int64_t extent)
{
    if (extent <= 1)
        return index_const(p, 0);
    return expr_intern(p, &(Expr){.kind = EX_VAR, .var = var, .high = extent - 1});
}

const Expr *index_join(ExprPool *p, const Expr *outer, int64_t factor, const Expr *inner)
{
    Sum s = sum_of(inner);

    add_index(&s, outer, factor);
    return finish(p, s);
}

const Expr *index_add(ExprPool *p, const Expr *a, const Expr *b)
{
    return index_join(p, a, 1, b);
}

const Expr *index_affine(ExprPool *p, const Expr *x, int64_t factor, int64_t offset)
{
    return index_join(p, x, factor, index_const(p, offset));
}

const Expr *index_div(ExprPool *p, const Expr *x, int64_t divisor)
{
    Sum outer, inner;

    if (split(x, divisor, &outer, &inner))
        return finish(p, outer);
    if (outer.count || outer.offset)
        return index_add(p, finish(p, outer), index_div(p, finish(p, inner), divisor));

    const int64_t unit = clean_unit(x, divisor, &outer, &inner);
    if (unit)
        return index_div(p, finish(p, outer), divisor / unit);
    if (x->kind == EX_DIV)
        return index_div(p, x->operands[0], x->divisor * divisor);
    if (x->kind == EX_MOD && x->divisor % divisor == 0)
        return index_mod(p, index_div(p, x->operands[0], divisor), x->divisor / divisor);
    return make_atom(p, (Expr){.kind = EX_DIV, .divisor = divisor, .high = x->high / divisor}, x);
}

const Expr *index_mod(ExprPool *p, const Expr *x, int64_t divisor)
{
    Sum outer, inner;

    if (split(x, divisor, &outer, &inner))
        return finish(p, inner);
    if (outer.count || outer.offset)
        return index_mod(p, finish(p, inner), divisor);

    const int64_t unit = clean_unit(x, divisor, &outer, &inner);
    if (unit)
        return index_join(p, index_mod(p, finish(p, outer), divisor / unit), unit,
                          finish(p, inner));
    if (x->kind == EX_MOD && x->divisor % divisor == 0)
        return index_mod(p, x->operands[0], divisor);
    return make_atom(p, (Expr){.kind = EX_MOD, .divisor = divisor, .high = divisor - 1}, x);
}

const Expr *index_confine(ExprPool *p, const Expr *x, int64_t extent)
{
    Sum outer, inner;

    if (x->low >= 0 && x->high < extent)
        return x;
    if (x->high < 0 || x->low >= extent)
        return index_const(p, 0);

    /* Confining only the outer part keeps a chunk's lanes adjacent. */
    const int64_t unit = clean_unit(x, extent, &outer, &inner);
    if (unit)
        return index_join(p, index_confine(p, finish(p, outer), extent / unit), unit,
                          finish(p, inner));

    const Expr parts = {
        .kind = EX_CONFINE, .low = max64(x->low, 0), .high = min64(x->high, extent - 1)};
    return make_atom(p, parts, x);
}

const Expr *index_check(ExprPool *p, const Expr *value, int64_t extent, int fault)
{
    if (value->kind == EX_CONST && value->value.i >= 0 && value->value.i < extent)
        return index_const(p, value->value.i);
    if (value->kind == EX_INDEX && value->operands[0]->low >= 0 &&
        value->operands[0]->high < extent)
        return value->operands[0];
    return make_atom(p, (Expr){.kind = EX_CHECK, .fault = fault, .high = extent - 1}, value);
}

const Expr *expr_below(ExprPool *p, const Expr *index)
{
    Sum outer, inner;

    if (index->high < 0 || index->low >= 0)
        return expr_const(p, DT_BOOL, (Scalar){.i = index->high < 0});
    if (clean_unit(index, 0, &outer, &inner))
        return expr_below(p, finish(p, outer));
    return expr_intern(
        p, &(Expr){.kind = EX_BELOW, .dtype = DT_BOOL, .operand_count = 1, .operands = &index});
}

bool index_is_const(const Expr *x)
{
    return x->kind == EX_SUM && x->operand_count == 0;
}

bool index_stride(const Expr *x, Var var, int64_t *stride)
{
    const Sum s = sum_of(x);

    *stride = 0;
    for (int i = 0; i < s.count; i++) {
        if (!(s.atoms[i]->vars & VAR_BIT(var)))
            continue;
        if (s.atoms[i]->kind != EX_VAR)
            return false;
        *stride = s.factors[i];
    }
    return true;
}

int64_t index_alignment(const Expr *x, uint32_t ignored_vars)
{
    const Sum s = sum_of(x);
    int64_t alignment = magnitude(s.offset);

    for (int i = 0; i < s.count; i++)
        if (!(s.atoms[i]->vars & ignored_vars))
            alignment = gcd64(alignment, s.factors[i]);
    return alignment;
}

bool index_is_adjacent(const Expr *x, int lanes)
{
    int64_t stride;

    return lanes == 1 || (index_stride(x, VAR_LANE, &stride) && stride == 1 &&
                          index_alignment(x, VAR_BIT(VAR_LANE)) % lanes == 0);
}

int64_t index_evaluate(const Expr *x, const int64_t vars[VAR_COUNT])
{
    int64_t value;

    if (x->kind == EX_VAR)
        return vars[x->var];
    if (x->kind == EX_SUM) {
        value = x->offset;
        for (int i = 0; i < x->operand_count; i++)
            value += x->factors[i] * index_evaluate(x->operands[i], vars);
        return value;
    }
    ASSERT(x->kind != EX_CHECK);
    value = index_evaluate(x->operands[0], vars);
    if (x->kind == EX_CONFINE)
        return min64(max64(value, x->low), x->high);
    return x->kind == EX_DIV ? value / x->divisor : value % x->divisor;
}
