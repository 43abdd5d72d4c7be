/* Scalar expressions: what a kernel computes for one element, in terms of its coordinates.
 *
 * Expressions are immutable, interned and simplified as they are built. They are pure and safe to
 * evaluate anywhere in a kernel's domain: every load's index is in range, also on the side of a
 * select that is not taken. An *index* is an integer with a known range and no type of its own. */
#ifndef INGOT_GRAPH_EXPR_H
#define INGOT_GRAPH_EXPR_H

#include "base/table.h"
#include "graph/fn.h"

/* The coordinates. Along a kernel's innermost axis, element = chunk * lanes + lane. */
typedef enum {
    VAR_BATCH,
    VAR_HEAD,
    VAR_ROW,
    VAR_CHUNK,
    VAR_LANE,
    VAR_LOOP, /* a fold's counter; nested folds use those that follow */
    VAR_COUNT = 32
} Var;

#define VAR_BIT(var) (UINT32_C(1) << (var))

enum { MAX_TERMS = 64 }; /* of a sum, which has the most operands */

typedef enum {
    /* Indices. */
    EX_VAR,     /* `var`, from 0 to `high` */
    EX_SUM,     /* `offset` + the sum of factors[i] * operands[i]; without operands, a constant */
    EX_DIV,     /* operand 0, never negative, by `divisor` */
    EX_MOD,     /* likewise */
    EX_CONFINE, /* operand 0 if it lies in [low, high], else any value that does */
    EX_CHECK,   /* the integer *value* operand 0 clamped to [0, high]; if that changes it and
                   `fault` is not 0, the kernel raises that fault */
    /* Values. */
    EX_CONST,   /* `value` */
    EX_INDEX,   /* index operand 0, as an i32 or i64 */
    EX_BELOW,   /* whether index operand 0 is negative */
    EX_MAP,     /* `fn` of the operands */
    EX_LOAD,    /* the element of argument `arg` at index operand 0 */
    EX_PRODUCT, /* the product kernel's accumulator at index operand 0 of the current chunk */
    EX_STAGE,   /* the result of the body's stage `stage`, for the current row */
    EX_FOLD,    /* operand 0 combined by `fn`, in order, over the variable that is operand 1 */
} ExprKind;

typedef struct Expr {
    ExprKind kind;
    DType dtype; /* DT_NONE for an index. Never a 16-bit float: those load as f32, and are made
                    by a cast or bitcast whose `via` names them */
    DType via;   /* of a cast: the type rounded to. Of a bitcast: the floating type on one
                    side. Of a load: the type in memory */
    int operand_count;
    const struct Expr *const *operands;
    const int64_t *factors;
    union {
        Var var;
        int64_t offset, divisor;
        int fault, arg, stage;
        Fn fn;
        Scalar value;
    };
    int64_t low, high; /* an index's range, inclusive */

    uint32_t vars; /* VAR_BIT of every variable it depends on; a stage depends on the row */
    bool loads;    /* depends on memory */
    bool late;     /* depends on an accumulator or a stage */
    bool faults;   /* can raise a fault */
    int depth;     /* of nesting */
    int id;        /* unique, and greater than every operand's */
} Expr;

static inline bool expr_by_lane(const Expr *x)
{
    return x->vars & VAR_BIT(VAR_LANE);
}

typedef List(const Expr *) ExprList;

typedef struct {
    Arena *arena;
    Table interned;
    int count;
} ExprPool;

/* Indices (index.c). A variable of extent 1 is the constant 0, and depends on nothing. */
const Expr *index_const(ExprPool *p, int64_t value);
const Expr *index_var(ExprPool *p, Var var, int64_t extent);
const Expr *index_add(ExprPool *p, const Expr *a, const Expr *b);
const Expr *index_affine(ExprPool *p, const Expr *x, int64_t factor, int64_t offset);
const Expr *index_join(ExprPool *p, const Expr *outer, int64_t factor, const Expr *inner);
const Expr *index_div(ExprPool *p, const Expr *x, int64_t divisor);
const Expr *index_mod(ExprPool *p, const Expr *x, int64_t divisor);
const Expr *index_confine(ExprPool *p, const Expr *x, int64_t extent);
const Expr *index_check(ExprPool *p, const Expr *value, int64_t extent, int fault);

bool index_is_const(const Expr *x); /* its value is then `low` */

/* Whether x is stride * var plus terms in which `var` does not occur. */
bool index_stride(const Expr *x, Var var, int64_t *stride);
int64_t index_alignment(const Expr *x,
                        uint32_t ignored_vars); /* divides the other terms; 0 if none */

/* Whether a chunk's lanes address neighbouring elements, from a multiple of `lanes`. */
bool index_is_adjacent(const Expr *x, int lanes);

/* The value of an index that depends on no memory, given each variable's. */
int64_t index_evaluate(const Expr *x, const int64_t vars[VAR_COUNT]);

/* Values (expr.c). */
DType expr_type(DType t); /* the type in which a kernel holds a `t` */
const Expr *expr_const(ExprPool *p, DType t, Scalar value);
const Expr *expr_index(ExprPool *p, const Expr *index, DType t);
const Expr *expr_below(ExprPool *p, const Expr *index);
const Expr *expr_within(ExprPool *p, const Expr *index, int64_t extent); /* 0 <= index < extent */
const Expr *expr_map(ExprPool *p, Fn fn, const Expr *const *operands);
const Expr *expr_binary(ExprPool *p, Fn fn, const Expr *a, const Expr *b);
const Expr *expr_select(ExprPool *p, const Expr *condition, const Expr *a, const Expr *b);
const Expr *expr_cast(ExprPool *p, const Expr *x, DType to);
const Expr *expr_bitcast(ExprPool *p, const Expr *x, DType from, DType to);
const Expr *expr_load(ExprPool *p, int arg, DType stored, const Expr *index);
const Expr *expr_product(ExprPool *p, DType t, const Expr *index);
const Expr *expr_stage(ExprPool *p, DType t, int stage);
const Expr *expr_fold(ExprPool *p, Fn combine, const Expr *x, const Expr *counter);

/* The one expression equal to `parts`, unsimplified; it fills in `vars` and what follows.
 */
const Expr *expr_intern(ExprPool *p, const Expr *parts);

/* The field of the union that `x` uses, as an integer; 0 if it uses none. */
int64_t expr_attribute(const Expr *x);

/* Appends the subexpressions of `x` that are not yet in `seen`, operands first. */
void expr_collect(Arena *a, const Expr *x, Table *seen, ExprList *list);

#endif
