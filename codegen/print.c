#include "codegen/print.h"

#include "base/checked.h"
#include "codegen/print_dialect.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct Named {
    const Expr *x;
    const char *text;
    bool array; /* over the lanes */
    bool raw;   /* still in memory's type */
} Named;

typedef struct {
    const Expr *base, *offset;
    int width;
} Words;

static const char *compute(Printer *p, const Expr *x);
static void prepare(Printer *p, const Expr *x, uint32_t bound, Table *seen);

#define TEXT(p, ...) arena_format((p)->writer->arena, __VA_ARGS__)

const char *print_type(DType t)
{
    static const char *const names[DT_COUNT] = {
        [DT_BOOL] = "bool",    [DT_I8] = "int8_t",  [DT_I16] = "int16_t",  [DT_I32] = "int32_t",
        [DT_I64] = "int64_t",  [DT_U8] = "uint8_t", [DT_U16] = "uint16_t", [DT_U32] = "uint32_t",
        [DT_U64] = "uint64_t", [DT_F32] = "float",  [DT_F64] = "double",
    };

    return names[expr_type(t)];
}

const char *print_storage_type(DType t)
{
    return dtype_is_half(t) ? dtype_name(t) : print_type(t == DT_BOOL ? DT_U8 : t);
}

const char *print_constant(Arena *a, DType t, Scalar value)
{
    if (t == DT_BOOL)
        return value.i ? "true" : "false";
    if (t == DT_U32 || t == DT_U64)
        return arena_format(a, "%" PRIu64 "U", (uint64_t)value.i);
    if (!dtype_is_float(t) && value.i == INT64_MIN)
        return "(-9223372036854775807 - 1)";
    if (!dtype_is_float(t))
        return arena_format(a, value.i < 0 ? "(%" PRId64 ")" : "%" PRId64, value.i);
    if (!isfinite(value.f))
        return isnan(value.f) ? "NAN" : value.f < 0 ? "(-INFINITY)" : "INFINITY";

    const char *digits = arena_format(a, t == DT_F64 ? "%.17g" : "%.9g", value.f);
    return arena_format(a, signbit(value.f) ? "(%s%s%s)" : "%s%s%s", digits,
                        strpbrk(digits, ".e") ? "" : ".0", t == DT_F64 ? "" : "f");
}

const char *print_marked(Arena *a, int64_t value)
{
    if (value < -INT32_MAX || value > INT32_MAX)
        return arena_format(a, "%" PRId64, value);
    return arena_format(a, "%s%c%d", value < 0 ? "-" : "", NUMBER_MARK, abs((int)value));
}

static const char *integer_text(Printer *p, int64_t value)
{
    return p->marks ? print_marked(p->writer->arena, value) : TEXT(p, "%" PRId64, value);
}

/* scalar.h has each function for these types only; narrower integers widen to them. */
static const char *suffix(DType t)
{
    if (dtype_bytes(t) >= 4)
        return dtype_name(t);
    return dtype_is_signed(t) ? "i32" : "u32";
}

static const char *binary_text(Arena *a, Fn fn, DType t, const char *x, const char *y)
{
    static const char *const operators[FN_COUNT] = {
        [FN_ADD] = "+", [FN_SUB] = "-", [FN_MUL] = "*", [FN_AND] = "&", [FN_OR] = "|",
        [FN_XOR] = "^", [FN_EQ] = "==", [FN_NE] = "!=", [FN_LT] = "<",  [FN_LE] = "<=",
    };
    /* As a call, a comparison of integers draws no warning when a constant decides it, and
     * arithmetic on signed ones wraps. */
    const bool call = !dtype_is_float(t) && (fns[fn].compares || fns[fn].domain == TAKES_NUMBERS);

    if (operators[fn] && !call)
        return arena_format(a, "%s %s %s", x, operators[fn], y);
    return arena_format(a, "%s_%s(%s, %s)", fns[fn].name, suffix(t), x, y);
}

const char *print_combine(Arena *a, Fn combine, DType t, const char *left, const char *right)
{
    if (expr_type(t) == DT_F32 && (combine == FN_MAX || combine == FN_MIN))
        return arena_format(a, "fold_%s_f32(%s, %s)", fns[combine].name, left, right);
    return binary_text(a, combine, expr_type(t), left, right);
}

static const char *cast_text(Printer *p, DType from, DType to, const char *x)
{
    const char *name = dtype_name(to);

    if (to == DT_BOOL)
        return TEXT(p, "%s != 0", x);
    if (dtype_is_half(to) && from != DT_F32 && dtype_bytes(from) >= 4)
        return TEXT(p, "%s_to_f32(f32_to_%s(f64_to_odd_f32((double)%s)))", name, name, x);
    if (dtype_is_half(to))
        return TEXT(p, "%s_to_f32(f32_to_%s((float)%s))", name, name, x);
    if (dtype_is_float(from) && !dtype_is_float(to))
        return TEXT(p, "%s_to_%s(%s)", dtype_name(from), name, x);
    return TEXT(p, "(%s)%s", print_type(to), x);
}

bool print_has_approximation(const Expr *x, bool exponent)
{
    return x->kind == EX_MAP && x->dtype == DT_F32 &&
           (x->fn == FN_DIV || x->fn == FN_EXP || x->fn == FN_ERF ||
            (exponent && x->fn == FN_TANH));
}

static const char *select_text(Printer *p, DType t, const char *const in[])
{
    if (t == DT_F32)
        return TEXT(p, "pick_f32(%s, %s, %s)", in[0], in[1], in[2]);
    return TEXT(p, "%s ? %s : %s", in[0], in[1], in[2]);
}

const char *print_map(Printer *p, const Expr *x)
{
    const DType from = x->operands[x->operand_count - 1]->dtype;
    const bool cheap = p->approximate && print_has_approximation(x, p->exponent);
    const char *own = p->dialect ? p->dialect->function(x) : NULL;
    const char *in[MAX_ARITY] = {"", "", ""};

    for (int i = 0; i < x->operand_count; i++)
        in[i] = compute(p, x->operands[i]);
    if (own && x->operand_count == 2)
        return TEXT(p, "%s(%s, %s)", own, in[0], in[1]);
    if (own)
        return TEXT(p, "%s(%s, %s, %s)", own, in[0], in[1], in[2]);
    if (cheap && x->fn == FN_DIV)
        return TEXT(p, "div_approximate(%s, %s)", in[0], in[1]);
    if (cheap)
        return TEXT(p, "%s_approximate(%s)", fns[x->fn].name, in[0]);
    switch (x->fn) {
    case FN_CAST:
        return cast_text(p, from, x->via, in[0]);
    case FN_BITCAST:
        return TEXT(p, dtype_is_float(from) ? "bits_of_%s(%s)" : "%s_of_bits(%s)",
                    dtype_name(x->via), in[0]);
    case FN_NOT:
        return TEXT(p, from == DT_BOOL ? "!%s" : "~%s", in[0]);
    case FN_SELECT:
        return select_text(p, from, in);
    default:
        if (x->operand_count == 2)
            return binary_text(p->writer->arena, x->fn, from, in[0], in[1]);
        return TEXT(p, "%s_%s(%s)", fns[x->fn].name, suffix(from), in[0]);
    }
}

static bool is_wide(const Expr *index)
{
    return index->high > INT32_MAX / 2 || index->low < INT32_MIN / 2;
}

/* With `first_lane`, the sum's value for lane 0. */
static const char *sum_text(Printer *p, const Expr *x, bool first_lane)
{
    Writer w = {.arena = p->writer->arena};
    const bool wide = is_wide(x) || x->offset > INT32_MAX / 2 || x->offset < INT32_MIN / 2;

    for (int i = 0; i < x->operand_count; i++) {
        const int64_t factor = x->factors[i];

        if (first_lane && expr_by_lane(x->operands[i]))
            continue;

        const char *atom = compute(p, x->operands[i]);
        emit(&w, "%s", factor < 0 ? (w.length ? " - " : "-") : (w.length ? " + " : ""));
        if (factor != 1 && factor != -1)
            emit(&w, "%s * ", integer_text(p, max64(factor, -factor)));
        emit(&w, "%s%s", wide ? "(int64_t)" : "", atom);
    }
    if (!w.length)
        emit(&w, "%s", integer_text(p, x->offset));
    else if (x->offset)
        emit(&w, " %c %s", x->offset < 0 ? '-' : '+',
             integer_text(p, max64(x->offset, -x->offset)));
    return w.text;
}

const char *print_address(Printer *p, int arg, const Expr *index)
{
    if (index->kind == EX_SUM)
        return TEXT(p, "&p%d[%s]", arg, sum_text(p, index, true));
    return TEXT(p, "&p%d[%s]", arg, expr_by_lane(index) ? "0" : compute(p, index));
}

static const char *from_memory(Printer *p, DType stored, const char *element)
{
    if (dtype_is_half(stored))
        return TEXT(p, "%s_to_f32(%s)", dtype_name(stored), element);
    return stored == DT_BOOL ? TEXT(p, "(%s != 0)", element) : element;
}

static const char *var_name(Printer *p, Var var)
{
    static const char *const names[] = {"batch", "head", "row", "chunk", "lane"};

    return var < VAR_LOOP ? names[var] : TEXT(p, "step%d", var - VAR_LOOP);
}

static const char *index_type(const Expr *index)
{
    return is_wide(index) ? "int64_t" : "int";
}

/* A lane's element of a load that print_in_words has named, in memory's type; else NULL. */
static const char *word_text(Printer *p, const Expr *load)
{
    const Words *words = table_get_id(&p->words, load->id);

    if (!words)
        return NULL;

    const char *base = compute(p, words->base);
    return TEXT(p, "load_from_word<%d>(&p%d[%s], %s)", words->width, load->arg, base,
                compute(p, words->offset));
}

/* The right-hand side for an expression that gets a name. */
static const char *definition(Printer *p, const Expr *x)
{
    if (x->kind == EX_MAP)
        return print_map(p, x);

    const char *from_word = x->kind == EX_LOAD ? word_text(p, x) : NULL;
    if (from_word)
        return from_memory(p, x->via, from_word);

    const Expr *operand = x->operands[0];
    const char *in = compute(p, operand),
               *unsigned_type = is_wide(operand) ? "uint64_t" : "uint32_t";
    switch (x->kind) {
    case EX_DIV:
    case EX_MOD:
        return TEXT(p, "(%s)(%s) %c %s", unsigned_type, in, x->kind == EX_DIV ? '/' : '%',
                    integer_text(p, x->divisor));
    case EX_CONFINE:
        return TEXT(p, "clamp_%s(%s, %s, %s)", is_wide(operand) ? "i64" : "i32", in,
                    integer_text(p, x->low), integer_text(p, x->high));
    case EX_CHECK:
        if (x->fault)
            return TEXT(p, "checked_index(%s, %s, fault, %d)", in, integer_text(p, x->high),
                        x->fault);
        return TEXT(p, "clamp_i64(%s, 0, %s)", in, integer_text(p, x->high));
    case EX_BELOW:
        return TEXT(p, "%s < 0", in);
    case EX_LOAD:
        return from_memory(p, x->via, TEXT(p, "p%d[%s]", x->arg, in));
    default:
        return in;
    }
}

static const Named *find(const Printer *p, const Expr *x)
{
    for (int i = p->known.count - 1; i >= 0; i--)
        if (p->known.items[i].x == x)
            return &p->known.items[i];
    return NULL;
}

const char *print_new_name(Printer *p, const Expr *x)
{
    return TEXT(p, "%c%d", x->dtype == DT_NONE ? 'i' : 't', p->names++);
}

static void remember(Printer *p, Named named)
{
    list_push(p->writer->arena, &p->known, named);
}

/* Opens a loop over the lanes, if there are several, and returns the text of the lane. */
static const char *open_lanes(Printer *p, int *mark)
{
    *mark = print_mark(p);
    if (p->lanes == 1)
        return "0";
    emit_open(p->writer, "EACH_LANE(%d)", p->lanes);
    return "lane";
}

static void close_lanes(Printer *p, int mark)
{
    if (p->lanes == 1)
        return;
    emit_close(p->writer, "");
    print_release(p, mark);
}

void print_hoist(Printer *p, const Expr *x)
{
    prepare(p, x, 0, &(Table){0});
}

/* Few steps and no fold within: worth unrolling, which lets its indices leave the outer loops. */
static bool is_short_fold(Arena *a, const Expr *x)
{
    ExprList within = {0};
    bool divides = false;

    expr_collect(a, x->operands[0], &(Table){0}, &within);
    for (int i = 0; i < within.count; i++) {
        if (within.items[i]->kind == EX_FOLD)
            return false;
        divides |= within.items[i]->kind == EX_DIV && within.items[i]->vars & x->operands[1]->vars;
    }
    /* GCC vectorises few unrolled chains of maxima, so only a small square window takes the risk.
     */
    if (x->fn != FN_ADD && (!divides || x->operands[1]->high >= 9))
        return false;
    return x->operands[1]->high < UNROLLED_FOLD && within.count <= 100;
}

/* A fold that depends on the lane keeps the lanes as its inner loop. */
static void compute_fold(Printer *p, const Expr *x)
{
    Arena *a = p->writer->arena;
    const Expr *body = x->operands[0], *counter = x->operands[1];
    const char *identity = print_constant(a, x->dtype, fn_identity(x->fn, x->dtype));
    const char *step = var_name(p, counter->var);

    prepare(p, body, counter->vars, &(Table){0});

    const char *name = print_new_name(p, x);
    const bool unrolled = expr_by_lane(x) && is_short_fold(a, x);

    if (expr_by_lane(x)) {
        emit_line(p->writer, "%s %s[%d];", print_type(x->dtype), name, p->lanes);
        if (p->dialect)
            p->dialect->start_fold(p, x, unrolled);
        emit_line(p->writer, "EACH_LANE(%d) %s[lane] = %s;", p->lanes, name, identity);
    } else {
        emit_line(p->writer, "%s %s = %s;", print_type(x->dtype), name, identity);
    }

    const int mark = print_mark(p);

    if (unrolled)
        emit_line(p->writer, "SHORT_LOOP");
    emit_open(p->writer, "for (%s %s = 0; %s < %" PRId64 "; %s++)", index_type(counter), step, step,
              counter->high + 1, step);
    if (expr_by_lane(x) && p->dialect && p->lanes > 1)
        p->dialect->step_fold(p, name, x, unrolled);
    else if (expr_by_lane(x))
        print_accumulate(p, name, x->fn, body);
    else
        emit_line(p->writer, "%s = %s;", name,
                  print_combine(a, x->fn, x->dtype, name, compute(p, body)));
    emit_close(p->writer, "");
    print_release(p, mark);
    remember(p, (Named){x, name, expr_by_lane(x), false});
}

/* The text of `x`, after any statements it needs. Inside a lane loop, it has been hoisted. */
static const char *compute(Printer *p, const Expr *x)
{
    const Named *named = find(p, x);

    if (named) {
        const char *text = named->array ? TEXT(p, "%s[lane]", named->text) : named->text;
        return named->raw ? from_memory(p, x->via, text) : text;
    }
    switch (x->kind) {
    case EX_VAR:
        return var_name(p, x->var);
    case EX_SUM:
        return sum_text(p, x, false);
    case EX_CONST:
        if ((x->dtype == DT_I32 || x->dtype == DT_I64) && x->value.i != INT64_MIN)
            return TEXT(p, x->value.i < 0 ? "(%s)" : "%s", integer_text(p, x->value.i));
        return print_constant(p->writer->arena, x->dtype, x->value);
    case EX_PRODUCT:
        return TEXT(p, "acc[%s]", compute(p, x->operands[0]));
    case EX_STAGE:
        return TEXT(p, expr_by_lane(x) ? "stage%d[lane]" : "stage%d", x->stage);
    case EX_FOLD:
        compute_fold(p, x);
        return compute(p, x);
    default:
        break;
    }

    const char *text = definition(p, x), *name = print_new_name(p, x);
    emit_line(p->writer, "const %s %s = %s;", x->dtype ? print_type(x->dtype) : index_type(x), name,
              text);
    remember(p, (Named){x, name, false, false});
    return name;
}

/* Computes, ahead of the loops over the lanes and over the variables in `bound`, the parts of `x`
 * that belong outside them: whatever depends on neither, whole-chunk loads, and folds. */
static void prepare(Printer *p, const Expr *x, uint32_t bound, Table *seen)
{
    void **visited = table_slot(p->writer->arena, seen, (uint32_t[]){(uint32_t)x->id, bound},
                                2 * sizeof(uint32_t));
    const bool free = !(x->vars & bound);

    if (*visited || find(p, x))
        return;
    *visited = seen;
    if (free && (!expr_by_lane(x) || x->kind == EX_FOLD)) {
        compute(p, x);
        return;
    }
    for (int i = 0; i < x->operand_count; i++)
        prepare(p, x->operands[i], x->kind == EX_FOLD ? bound | x->operands[1]->vars : bound, seen);
    if (free && p->dialect)
        p->dialect->hoist(p, x);
    if (free && x->kind == EX_LOAD && p->vector_access && !table_get_id(&p->words, x->id) &&
        index_is_adjacent(x->operands[0], p->lanes)) {
        const char *name = print_new_name(p, x);

        print_fetch(p, x, TEXT(p, "const auto %s", name));
        print_assume(p, x, name);
    }
}

const char *print_uniform(Printer *p, const Expr *x)
{
    ASSERT(!expr_by_lane(x));
    return compute(p, x);
}

const char *print_in_lane(Printer *p, const Expr *x)
{
    return compute(p, x);
}

void print_into(Printer *p, const char *array, const Expr *x)
{
    int mark;

    print_hoist(p, x);

    const char *lane = open_lanes(p, &mark), *value = compute(p, x);
    emit_line(p->writer, "%s[%s] = %s;", array, lane, value);
    close_lanes(p, mark);
}

void print_accumulate(Printer *p, const char *array, Fn combine, const Expr *x)
{
    int mark;

    print_hoist(p, x);

    const char *place = TEXT(p, "%s[%s]", array, open_lanes(p, &mark)), *value = compute(p, x);
    emit_line(p->writer, "%s = %s;", place,
              print_combine(p->writer->arena, combine, x->dtype, place, value));
    close_lanes(p, mark);
}

/* A store's parts as text. `chunk` names the array that gathers a whole-chunk store. */
typedef struct {
    const Store *store;
    const Expr *value;
    const char *chunk, *index_text, *value_text, *condition;
} Pending;

const Expr *print_stored_value(const Kernel *k, const Store *s)
{
    const Expr *x = s->value;
    const bool rounds = x->kind == EX_MAP && x->fn == FN_CAST &&
                        x->operands[0]->dtype == x->dtype && x->via == k->args.items[s->arg].dtype;

    return rounds ? x->operands[0] : x;
}

static bool stores_whole_chunk(const Printer *p, const Store *s)
{
    if (p->lanes == 1 || !index_is_adjacent(s->index, p->lanes))
        return false;
    if (!s->guard)
        return p->vector_access;
    return !expr_by_lane(s->guard) &&
           (p->vector_access || (p->dialect && p->dialect->guards_whole_chunks));
}

static Pending begin_store(Printer *p, const Store *s)
{
    Pending pending = {.store = s, .value = s->value};
    const Expr *x = s->value;

    if (s->guard)
        print_hoist(p, s->guard);
    if (s->arg == NO_ARG)
        return pending;
    pending.value = print_stored_value(p->kernel, s);
    print_hoist(p, s->index);
    print_hoist(p, pending.value);
    if (stores_whole_chunk(p, s)) {
        pending.chunk = print_new_name(p, x);
        emit_line(p->writer, "%s %s[%d];", print_type(x->dtype), pending.chunk, p->lanes);
    }
    return pending;
}

static void compute_store(Printer *p, Pending *pending)
{
    const Store *s = pending->store;

    pending->condition = s->guard ? TEXT(p, "if (%s) ", compute(p, s->guard)) : "";
    if (s->arg == NO_ARG)
        return;
    pending->value_text = compute(p, pending->value);
    if (!pending->chunk)
        pending->index_text = compute(p, s->index);
}

static const char *to_memory(Printer *p, const Store *s, const char *value)
{
    const DType stored = p->kernel->args.items[s->arg].dtype;

    return dtype_is_half(stored) ? TEXT(p, "f32_to_%s(%s)", dtype_name(stored), value) : value;
}

static void make_store(Printer *p, const Pending *pending)
{
    const Store *s = pending->store;
    const char *value = pending->value_text;

    if (s->arg == NO_ARG) {
        emit_line(p->writer, "%sraise_fault(fault, %d);", pending->condition, s->fault);
    } else if (pending->chunk) {
        emit_line(p->writer, "%s[lane] = %s;", pending->chunk, value);
    } else {
        emit_line(p->writer, "%sp%d[%s] = %s;", pending->condition, s->arg, pending->index_text,
                  to_memory(p, s, value));
    }
}

static void end_store(Printer *p, const Pending *s)
{
    if (s->store == p->staged)
        emit_line(p->writer, "store_chunk(static_cast<%s *>(context.staging), %s);",
                  print_storage_type(p->kernel->args.items[s->store->arg].dtype), s->chunk);
    else if (s->chunk && !p->vector_access)
        emit_line(p->writer, "%sEACH_LANE(%d) (%s)[lane] = %s;", s->condition, p->lanes,
                  print_address(p, s->store->arg, s->store->index),
                  to_memory(p, s->store, TEXT(p, "%s[lane]", s->chunk)));
    else if (s->chunk)
        emit_line(p->writer, "%sstore_chunk(%s, %s);", s->condition,
                  print_address(p, s->store->arg, s->store->index), s->chunk);
}

static const char *watch_name(const Watch *watch)
{
    return watch->kind == WATCH_ROUNDING ? "rounding" : "result";
}

/* A watch, and the variable that gathers what it sees in a chunk. */
typedef struct {
    const Watch *watch;
    const char *seen;
} Watching;

static Watching begin_watch(Printer *p, const Watch *watch)
{
    const Watching w = {watch, TEXT(p, "seen%d", p->names++)};

    emit_line(p->writer, "Seen %s = 0;", w.seen);
    return w;
}

static void watch_lane(Printer *p, Watching w, const char *value)
{
    emit_line(p->writer, "%s = see_%s(%s, %s);", w.seen, watch_name(w.watch), w.seen, value);
}

static void end_watch(Printer *p, Watching w)
{
    emit_line(p->writer, "note_%s(&fault[%d], %s);", watch_name(w.watch), 1 + w.watch->kind,
              w.seen);
}

void print_array_watches(Printer *p, const Body *body, const char *array)
{
    for (int i = 0, mark; i < body->watches.count; i++) {
        const Watching w = begin_watch(p, &body->watches.items[i]);

        watch_lane(p, w, TEXT(p, "%s[%s]", array, open_lanes(p, &mark)));
        close_lanes(p, mark);
        end_watch(p, w);
    }
}

/* Every value is computed before any is stored, since an update in place reads what it replaces. */
void print_stores(Printer *p, const Body *body, bool per_row)
{
    List(Pending) all = {0};
    List(Watching) watching = {0};
    const int lanes = p->lanes;
    int mark;

    p->lanes = per_row && !p->lanes_are_rows ? 1 : lanes;
    for (int i = 0; i < body->stores.count; i++)
        if (body->stores.items[i].per_row == per_row)
            list_push(p->writer->arena, &all, begin_store(p, &body->stores.items[i]));
    for (int i = 0; all.count && i < body->watches.count; i++) {
        if (body->watches.items[i].per_row == per_row) {
            print_hoist(p, body->watches.items[i].value);
            list_push(p->writer->arena, &watching, begin_watch(p, &body->watches.items[i]));
        }
    }
    if (all.count) {
        open_lanes(p, &mark);
        for (int i = 0; i < all.count; i++)
            compute_store(p, &all.items[i]);
        for (int i = 0; i < watching.count; i++)
            watch_lane(p, watching.items[i], compute(p, watching.items[i].watch->value));
        for (int i = 0; i < all.count; i++)
            make_store(p, &all.items[i]);
        close_lanes(p, mark);
    }
    for (int i = 0; i < all.count; i++)
        end_store(p, &all.items[i]);
    for (int i = 0; i < watching.count; i++)
        end_watch(p, watching.items[i]);
    p->lanes = lanes;
}

void print_assume(Printer *p, const Expr *x, const char *text)
{
    remember(p, (Named){x, text, expr_by_lane(x), x->kind == EX_LOAD});
}

void print_assume_scalar(Printer *p, const Expr *x, const char *text)
{
    remember(p, (Named){x, text, false, false});
}

bool print_knows(const Printer *p, const Expr *x)
{
    return find(p, x) != NULL;
}

void print_in_words(Printer *p, const Expr *load, const Expr *base, const Expr *offset, int width)
{
    Arena *a = p->writer->arena;

    *table_slot_id(a, &p->words, load->id) =
        arena_copy(a, &(Words){base, offset, width}, sizeof(Words));
}

static void fetch_words(Printer *p, const Expr *load, const char *array)
{
    int mark;

    print_hoist(p, load->operands[0]);

    const char *lane = open_lanes(p, &mark), *element = word_text(p, load);
    emit_line(p->writer, "%s[%s] = %s;", array, lane, element);
    close_lanes(p, mark);
}

void print_fetch(Printer *p, const Expr *x, const char *text)
{
    if (table_get_id(&p->words, x->id))
        fetch_words(p, x, text);
    else if (x->kind != EX_LOAD && expr_by_lane(x))
        print_into(p, text, x);
    else if (x->kind != EX_LOAD)
        emit_line(p->writer, "%s = %s;", text, compute(p, x));
    else if (expr_by_lane(x))
        emit_line(p->writer, "%s = load_chunk<%d>(%s);", text, p->lanes,
                  print_address(p, x->arg, x->operands[0]));
    else
        emit_line(p->writer, "%s = p%d[%s];", text, x->arg, compute(p, x->operands[0]));
}

int print_mark(const Printer *p)
{
    return p->known.count;
}

void print_release(Printer *p, int mark)
{
    p->known.count = mark;
}
