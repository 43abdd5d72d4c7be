/* How far a right kernel may stray from the reference.
 *
 * Each value has a second plane, of f64: for each element, a bound on the error that rounding
 * could have put into it since the kernel's inputs. A bound above zero on an integer or a bool
 * marks a near tie, which rounding may decide either way. docs/checking.md states the rules. */
#ifndef INGOT_DRIVER_CHECK_BOUNDS_H
#define INGOT_DRIVER_CHECK_BOUNDS_H

#include "graph/evaluate/evaluate.h"

#include <math.h>

/* How a kernel's products and attention may be inexact. */
typedef struct {
    DType operand_type; /* that they may round their operands to */
    int reach;          /* a convolution's cpu_error_reach */
    int64_t e4m3_terms; /* that tensor cores sum in 14 bits, or 0 */
    bool f16_range;     /* attention's probabilities may be f16, whatever that type is */
} Method;

/* evaluate_node, for values with that plane. */
bool bounds_step(const Node *n, const Scalar *const *operands, Method method, Scalar *result);

/* The greatest relative error of rounding to a floating type, and the absolute error near zero. */
double bounds_unit(DType t);
double bounds_underflow(DType t);

/* The error of rounding to `t` a number that is within `error` of `value`. */
double bounds_rounding(DType t, double value, double error);

/* |a - b|, but 0 between equal infinities and between NaNs, and never NaN. */
static inline double bounds_distance(double a, double b)
{
    if (a == b || (isnan(a) && isnan(b)))
        return 0;
    return isnan(a - b) ? INFINITY : fabs(a - b);
}

/* The rest is shared by the files that hold the rules. */

typedef struct {
    const Node *node;
    const Scalar *const *in; /* the operands' values */
    const Scalar **errors;   /* and their bounds */
    Method method;
    Scalar *out, *bound;
    Arena *arena;
} Bounding;

/* The type in which a kernel computes with `t`. */
static inline DType bounds_arithmetic(DType t)
{
    return t == DT_F64 ? DT_F64 : DT_F32;
}

/* The error of a sum of `terms`, relative to their size. */
double bounds_accumulation(DType t, int64_t terms);

/* A term's bound is over two of its standard deviations, so this is six of their sum's. */
#define ROOT_FACTOR 2.5

/* The error of an operand's element as a product or attention sees it. */
double bounds_operand(const Bounding *b, int operand, int64_t at);

/* That of one map of a formula, before it is rounded, given the earlier steps' errors. */
double bound_formula_map(const Formula *f, int step, const Scalar *values, const double *errors);

void bound_map(Bounding *b);
void bound_product(Bounding *b);
void bound_attention(Bounding *b);

#endif
