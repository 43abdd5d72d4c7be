/* Sizes under a bound: numbers that are known only when an entry is called.
 *
 * Nodes never have such sizes. The language gives each axis room for the most that it can hold, and
 * leaves behind the selects and gathers that keep the unused room from mattering. What remains of
 * the sizes is what the host needs: the shapes of ports, and the values that kernels are given. */
#ifndef INGOT_GRAPH_SIZE_SIZE_H
#define INGOT_GRAPH_SIZE_SIZE_H

#include "base/diag.h"
#include "base/table.h"
#include "graph/fn.h"

enum { MAX_DIMS = 16 };

/* A dim that varies: each call gives it a value from 1 to `bound`. */
typedef struct {
    const char *name;
    int64_t bound;
} Dim;

typedef List(Dim) DimList;

typedef enum {
    SIZE_CONST, /* `value` */
    SIZE_DIM,   /* the call's value for dim `dim` */
    SIZE_DATA,  /* the scalar `node`, which only the device knows */
    SIZE_MAP,   /* `fn` of the operands, as fn_apply computes it */
} SizeKind;

typedef struct {
    double low, high; /* inclusive; either may be infinite */
} SizeRange;

/* Immutable and interned. Its type is bool, i64 or f64; or f32, as a cast between two f64s. */
typedef struct Size {
    SizeKind kind;
    DType dtype;
    Fn fn;
    int dim;
    const struct Size *operands[MAX_ARITY];
    Scalar value;
    struct Node *node;

    int id;         /* unique in its pool, and greater than every operand's */
    int depth;      /* of nesting */
    uint32_t dims;  /* a bit for each dim that it depends on */
    bool from_data; /* depends on a SIZE_DATA */
    struct SizeFacts *facts;
} Size;

typedef List(const Size *) SizeList;

/* What must hold of a call's sizes. The host checks it before anything runs. */
typedef struct {
    const Size *holds; /* a bool that is not `from_data` */
    const char *message;
    const Loc *loc;
} SizeRule;

typedef List(SizeRule) SizeRuleList;

/* One heavy operation, for estimating what a call of some size costs. */
typedef struct {
    const Size *count;
    double flops, bytes; /* for each of `count` */
    uint32_t outer_dims; /* those that its outermost axis depends on */
} Work;

/* A class that a source asks for: in it, these dims are at most `bound`. */
typedef struct {
    uint32_t dims;
    int64_t bound;
} AskedClass;

enum { MAX_SIZE_WORDS = 256, USUAL_CALLS = 8 };

/* The dims of some calls that stand for all that a class runs. */
typedef struct {
    int64_t sizes[USUAL_CALLS][MAX_DIMS];
} UsualCalls;

/* How an entry depends on the dims that vary.
 *
 * An entry is built for the dims' bounds, and may be built again for smaller ones. Each such
 * *class* is an entry of the graph, with the same ports. The entries as written come first; the
 * further classes follow, the cheapest first. A call runs the first further class of its entry that
 * has room for its sizes, or else the entry itself. */
typedef struct {
    int entry;                /* the one as written: for that one, its own index */
    uint32_t dims;            /* a bit for each dim that a call's value matters for */
    bool from_data;           /* some size depends on data */
    int64_t bounds[MAX_DIMS]; /* of this class */
    SizeRuleList rules;       /* in order. Only those of the entry as written need checking */

    /* What the host computes for the kernels, none of it `from_data`. If there are any, the last
     * input is an i64[MAX_SIZE_WORDS] that callers never see, and starts with them: integers, 0 or
     * 1 for bools, and the bits of f64s. */
    SizeList words;

    const UsualCalls *usual; /* NULL unless the compiler chose classes for the entry */

    List(Work) work; /* of the entry as written */
    List(AskedClass) asked;
} Sizing;

/* Building sizes. A pool knows the bounds and the rules so far, and simplifies by them. */
typedef struct SizePool SizePool;

SizePool *size_pool_create(Arena *a);

const Size *size_const(SizePool *p, DType t, Scalar value);
const Size *size_int(SizePool *p, int64_t value);
const Size *size_dim(SizePool *p, int dim, int64_t bound);
const Size *size_data(SizePool *p, struct Node *node, DType t, SizeRange range);
const Size *size_cast(SizePool *p, const Size *x, DType to);
const Size *size_map(SizePool *p, Fn fn, const Size *const *operands); /* of one type */
const Size *size_binary(SizePool *p, Fn fn, const Size *a, const Size *b);
const Size *size_select(SizePool *p, const Size *condition, const Size *a, const Size *b);
const Size *size_floor_divide(SizePool *p, const Size *a, const Size *b);

/* a / b, if its form shows that b divides a; else NULL. */
const Size *size_quotient(SizePool *p, const Size *a, const Size *b);

/* The values that it can take in calls that keep the rules. Exact for a size of one small dim. */
SizeRange size_range(SizePool *p, const Size *x);
bool size_same(SizePool *p, const Size *a, const Size *b); /* false if that cannot be proved */

/* From now on only calls in which `holds` is true are considered, until the pool forgets. */
void size_assume(SizePool *p, const Size *holds);
void size_forget(SizePool *p);

static inline bool size_is(const Size *x, int64_t value)
{
    return x->kind == SIZE_CONST && !dtype_is_float(x->dtype) && x->value.i == value;
}

/* Reading sizes (use.c). */

/* Its value, given each dim's. One that is `from_data` gives the most that it can be. */
Scalar size_evaluate(const Size *x, const int64_t dims[MAX_DIMS]);

/* The sizes that `roots` need, operands first. NULL roots are passed over. */
SizeList size_closure(Arena *a, const Size *const *roots, int count);

/* "(H + 1) / 2" for people; "?" stands for what depends on data. */
const char *size_text(Arena *a, const Size *x, const Dim *dims);

#endif
