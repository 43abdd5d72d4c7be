/* What the CUDA attention families share. */
#include "target/cuda/attention.h"

#include "base/checked.h"
#include "target/cuda/limits.h"

#include <math.h>

enum {
    MAX_HEAD_SIZE = 768, /* a few queries and keys fit in any GPU's shared memory */
    MAX_FLOATS = 128,    /* in f32. Beyond it, registers run out, and two products are faster. */
    LOAD_WORK = 8,
    USUAL_SEGMENT = 192, /* keys that a tile is taken to see when data decides their range */
};

static bool takes_size(const Attention *at, int64_t size)
{
    const int most = dtype_is_half(at->dtype) ? MAX_HEAD_SIZE
                     : at->dtype == DT_F32    ? MAX_FLOATS
                                              : 0;

    return size > 0 && size <= most && size % 8 == 0;
}

bool cuda_takes_attention(const Machine *m, const Attention *attention)
{
    (void)m;
    return takes_size(attention, attention->size) && takes_size(attention, attention->value_size) &&
           attention->keys > 0 && attention->keys < INT32_MAX / 2 &&
           attention_tiles(attention, 16) < INT32_MAX / 64;
}

int64_t attention_rows(const Attention *at)
{
    return at->queries * (at->heads / at->kv_heads);
}

int64_t attention_slabs(const Attention *at)
{
    return ceil_div(at->size, ATTENTION_SLAB);
}

int64_t attention_key_bytes(const Attention *at, int64_t columns)
{
    return at->size * attention_element_bytes(at, &at->k) +
           columns * attention_element_bytes(at, &at->v);
}

int64_t attention_key_codes(const Attention *at, int64_t columns)
{
    return (at->k.format.code ? at->size : 0) + (at->v.format.code ? columns : 0);
}

int64_t attention_tiles(const Attention *at, int tile_rows)
{
    return at->batch * at->kv_heads * ceil_div(attention_rows(at), tile_rows);
}

int64_t attention_parts(const Attention *at)
{
    return ceil_div(at->value_size, ATTENTION_WIDTH);
}

int64_t attention_width(const Attention *at)
{
    const int64_t parts = attention_parts(at);

    return parts == 1 ? at->value_size : round_up(ceil_div(at->value_size, parts), 64);
}

static bool is_row(const Expr *x)
{
    return x->kind == EX_VAR && x->var == VAR_ROW;
}

/* Whether `x` is the same all along each run of `length` rows. */
static bool holds_over(const Expr *x, int64_t length)
{
    if (!(x->vars & VAR_BIT(VAR_ROW)))
        return true;
    if (x->kind == EX_DIV && is_row(x->operands[0]))
        return x->divisor % length == 0;
    for (int i = 0; i < x->operand_count; i++)
        if (!holds_over(x->operands[i], length))
            return false;
    return !is_row(x);
}

KeyRuns attention_runs(const Attention *at, const Operand *x)
{
    const Expr *sum = x->index, *along = NULL;
    KeyRuns runs = {0};

    if (x->arg == NO_ARG || x->valid || sum->kind != EX_SUM)
        return runs;
    for (int i = 0; i < sum->operand_count; i++) {
        const Expr *term = sum->operands[i];

        if (is_row(term) || (term->kind == EX_MOD && is_row(term->operands[0]))) {
            along = term;
            runs = (KeyRuns){term->high + 1, sum->factors[i], 0};
        }
    }
    for (int i = 0; along && i < sum->operand_count; i++) {
        const Expr *term = sum->operands[i];

        if (term->vars & VAR_BIT(VAR_CHUNK)) {
            if (term->kind != EX_VAR || sum->factors[i] != x->lanes)
                return (KeyRuns){0};
        } else if (term != along) {
            if (!holds_over(term, runs.length))
                return (KeyRuns){0};
            runs.unit = gcd64(runs.unit, sum->factors[i]);
        }
    }
    if (runs.stride <= 0 || runs.length > at->keys ||
        (x->chunks > 1 && !(sum->vars & VAR_BIT(VAR_CHUNK))))
        return (KeyRuns){0};
    runs.unit = runs.unit ? runs.unit : runs.stride;
    return runs;
}

bool attention_is_paged(const Attention *at)
{
    return attention_runs(at, &at->k).length < at->keys ||
           attention_runs(at, &at->v).length < at->keys;
}

bool attention_lies_in_units(const Attention *at, const Operand *x)
{
    const KeyRuns runs = attention_runs(at, x);
    const int64_t steps = x->chunks * x->lanes | runs.stride | runs.unit;

    return runs.length && (steps | x->index->low) % (16 / attention_element_bytes(at, x)) == 0;
}

double attention_seen_keys(const Attention *at)
{
    /* Just over half, since a pass that is barely begun costs as much as a full one. */
    const double share = at->length || at->offset || at->end ? 0.55 : 1;
    const int64_t position = max64(at->keys - at->queries, at->keys / 2);
    const int64_t range =
        at->first ? attention_range_size(at, at->queries / 2, position) : at->keys;
    const int64_t spread = min64(at->queries - 1, 64); /* of a tile's ranges */

    return fmin(share * (double)at->keys, (double)(range > 0 ? range + spread : USUAL_SEGMENT));
}

double attention_most_keys(const Attention *at)
{
    const double seen = attention_seen_keys(at);

    return at->first ? seen
                     : fmax(seen, (double)(at->length ? min64(at->queries, at->keys) : at->keys));
}

double attention_reading_us(const Machine *m, const Attention *at)
{
    const double bytes =
        (double)(at->batch * at->kv_heads * attention_key_bytes(at, at->value_size));

    return bytes * attention_seen_keys(at) / m->bytes_per_us;
}

int attention_score_work(const Attention *at)
{
    const Expr *parts[] = {at->mask, at->bias, at->score};
    const uint32_t pair = VAR_BIT(VAR_ROW) | VAR_BIT(VAR_CHUNK);
    Arena *scratch = arena_create();
    ExprList all = {0};
    Table seen = {0};
    int work = 0;

    for (int i = 0; i < COUNT(parts); i++)
        if (parts[i])
            expr_collect(scratch, parts[i], &seen, &all);
    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];

        if ((x->vars & pair) == pair)
            work += x->kind == EX_MAP ? fns[x->fn].cost : x->kind == EX_LOAD ? LOAD_WORK : 0;
    }
    arena_free(scratch);
    return work;
}

bool attention_score_loads(const Attention *at)
{
    return (at->mask && at->mask->loads) || (at->bias && at->bias->loads) ||
           (at->score && at->score->loads);
}

/* Whether all the rows of a kv head have the same mask. */
static bool shares_mask(const Attention *at)
{
    const uint32_t varying = VAR_BIT(VAR_ROW) | (at->heads > at->kv_heads ? VAR_BIT(VAR_HEAD) : 0);

    return !at->mask || !(at->mask->vars & varying);
}

int attention_adjustment_registers(const Attention *at, int keys)
{
    return at->bias || !shares_mask(at) ? keys / 2 : 0;
}

Solution *attention_solution(Arena *a, SolutionList *list, const Family *family,
                             const Attention *at, int tile_rows, int warps)
{
    Solution *s = solution_add(a, list, family);

    solution_set(a, s, "tile_rows", tile_rows);
    solution_set(a, s, "warps", warps);
    solution_set(a, s, "shared_mask", shares_mask(at));
    solution_set(a, s, "padded", at->q.valid || at->k.valid || at->v.valid);
    s->threads = 32 * warps;
    return s;
}
