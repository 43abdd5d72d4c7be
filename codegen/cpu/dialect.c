/* Spells the loops over the lanes so that C compilers, and GCC above all, make vectors of them. */
#include "codegen/cpu/emitter.h"

#include <math.h>

/* As a call, a choice keeps the compiler from sinking a load into a branch it cannot vectorise. A
 * bound that is a number needs no test for NaN. */
static const char *own_function(const Expr *x)
{
    const Expr *last = x->operands[x->operand_count - 1];

    if (x->fn == FN_SELECT)
        return last->dtype == DT_I32 ? "(int32_t)pick_bits" : NULL;
    if (last->dtype != DT_F32 || last->kind != EX_CONST || isnan(last->value.f))
        return NULL;
    return x->fn == FN_MAX ? "at_least_f32" : x->fn == FN_MIN ? "at_most_f32" : NULL;
}

bool cpu_makes_bytes(const Expr *x)
{
    return x->kind == EX_MAP && x->fn == FN_CAST && dtype_is_byte(x->dtype) &&
           x->operands[0]->dtype == DT_F32;
}

static bool reads_bytes(const Printer *p, const Expr *cast)
{
    const Expr *from = cast->operands[0];

    return dtype_is_byte(from->dtype) && dtype_bytes(cast->dtype) == 4 && from->kind == EX_LOAD &&
           index_is_adjacent(from->operands[0], p->lanes);
}

static const char *declare_words(Printer *p, const Expr *x)
{
    const char *name = print_new_name(p, x);

    emit_line(p->writer, "int32_t %s[%d];", name, p->lanes);
    return name;
}

/* GCC gives all of a loop's vectors one size, so a chunk of bytes in it would narrow those of its
 * floats to 128 bits. Where a cast reads or makes bytes, they go to an array of words. */
static void part_bytes(Printer *p, const Expr *x)
{
    if (p->lanes < 8 || x->kind != EX_MAP || x->fn != FN_CAST)
        return;

    const Expr *from = x->operands[0];
    if (cpu_makes_bytes(x)) {
        const char *words = declare_words(p, x);
        const int mark = print_mark(p);

        emit_open(p->writer, "EACH_LANE(%d)", p->lanes);
        emit_line(p->writer, "%s[lane] = %s;", words, print_map(p, x));
        cpu_loop_end(p, mark);
        print_assume(p, x, words);
    } else if (reads_bytes(p, x) && !print_knows(p, from)) {
        const char *words = declare_words(p, x);

        emit_line(p->writer, "widen_%s(%s, %s, %d);", dtype_name(from->dtype), words,
                  print_address(p, from->arg, from->operands[0]), p->lanes);
        print_assume(p, from, words);
    }
}

/* GCC makes a loop of integer zeros a memset, whose narrow stores stall the first step. */
static void start_fold(Printer *p, const Expr *fold, bool unrolled)
{
    if (unrolled && fold->dtype == DT_I32)
        emit_line(p->writer, "UNROLLED");
}

/* A quotient of the lane that `x` uses, by which its lanes fall into equal teams; or NULL. */
static const Expr *team_of_lane(const Printer *p, const Expr *x)
{
    enum { LEAST_TEAM = 4 }; /* the narrowest vector */
    ExprList within = {0};

    expr_collect(p->writer->arena, x, &(Table){0}, &within);
    for (int i = 0; i < within.count; i++) {
        const Expr *part = within.items[i];

        if (part->kind == EX_FOLD)
            return NULL;
        if (part->kind == EX_DIV && part->operands[0]->kind == EX_VAR &&
            part->operands[0]->var == VAR_LANE && part->divisor >= LEAST_TEAM &&
            p->lanes % part->divisor == 0)
            return part;
    }
    return NULL;
}

/* Lanes that share a load, as those of one group of a convolution do, get a loop of their own.
 * There the load is a broadcast, where across teams it would be a gather. */
static void accumulate_by_team(Printer *p, const char *array, const Expr *fold, const Expr *team)
{
    Writer *w = p->writer;

    print_hoist(p, fold->operands[0]);

    const int mark = print_mark(p);
    emit_line(w, "UNROLLED");
    emit_open(w, "for (int team = 0; team < %" PRId64 "; team++)", p->lanes / team->divisor);
    emit_open(w, "EACH_LANE_OF(team, %" PRId64 ")", team->divisor);
    print_assume_scalar(p, team, "team");

    const char *place = arena_format(w->arena, "%s[lane]", array);
    const char *value = print_in_lane(p, fold->operands[0]);
    emit_line(w, "%s = %s;", place, print_combine(w->arena, fold->fn, fold->dtype, place, value));
    emit_close(w, "");
    emit_close(w, "");
    print_release(p, mark);
}

/* The condition of a choice within `x` that all lanes share, as padding is; or NULL. */
static const Expr *shared_condition(const Printer *p, const Expr *x)
{
    ExprList within = {0};

    expr_collect(p->writer->arena, x, &(Table){0}, &within);
    for (int i = 0; i < within.count; i++) {
        const Expr *part = within.items[i];

        if (part->kind == EX_MAP && part->fn == FN_SELECT && expr_by_lane(part) &&
            !expr_by_lane(part->operands[0]))
            return part->operands[0];
    }
    return NULL;
}

/* A broadcast can come straight from memory only if it is not masked, so padding is a branch. */
static void step_by_team(Printer *p, const char *array, const Expr *fold, const Expr *team)
{
    const Expr *condition = shared_condition(p, fold->operands[0]);

    if (!condition) {
        accumulate_by_team(p, array, fold, team);
        return;
    }
    print_hoist(p, fold->operands[0]);

    const char *test = arena_format(p->writer->arena, "if (%s)", print_uniform(p, condition));
    for (int holds = 1; holds >= 0; holds--) {
        const int mark = print_mark(p);

        emit_open(p->writer, "%s", holds ? test : "else");
        print_assume_scalar(p, condition, holds ? "true" : "false");
        accumulate_by_team(p, array, fold, team);
        cpu_loop_end(p, mark);
    }
}

static void step_fold(Printer *p, const char *array, const Expr *fold, bool unrolled)
{
    const Expr *body = fold->operands[0], *team = team_of_lane(p, body);

    if (team) {
        step_by_team(p, array, fold, team);
        return;
    }
    if (unrolled) {
        print_hoist(p, body);
        emit_line(p->writer, "INDEPENDENT");
    }
    print_accumulate(p, array, fold->fn, body);
}

const Dialect cpu_dialect = {
    .function = own_function,
    .hoist = part_bytes,
    .start_fold = start_fold,
    .step_fold = step_fold,
    /* GCC 12 would make the guard the mask of the loop's gathers, with the wrong bit set, and they
     * would load nothing. */
    .guards_whole_chunks = true,
};
