/* Integer arithmetic on sizes. The checked forms report overflow as bad input at `loc`. */
#ifndef INGOT_BASE_CHECKED_H
#define INGOT_BASE_CHECKED_H

#include "base/diag.h"

#include <inttypes.h>

static inline int64_t checked_add(const Loc *loc, int64_t a, int64_t b)
{
    int64_t sum;

    if (__builtin_add_overflow(a, b, &sum))
        fail_at(loc, "%" PRId64 " + %" PRId64 " does not fit in 64 bits", a, b);
    return sum;
}

static inline int64_t checked_mul(const Loc *loc, int64_t a, int64_t b)
{
    int64_t product;

    if (__builtin_mul_overflow(a, b, &product))
        fail_at(loc, "%" PRId64 " * %" PRId64 " does not fit in 64 bits", a, b);
    return product;
}

/* Whether `x` is an integer, and small enough not to be another one rounded. */
static inline bool is_whole(double x)
{
    return x > -0x1p53 && x < 0x1p53 && x == (double)(int64_t)x;
}

static inline int64_t min64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* The divisor is positive in these three. */
static inline int64_t floor_div(int64_t a, int64_t b)
{
    return a / b - (a % b < 0);
}

static inline int64_t ceil_div(int64_t a, int64_t b)
{
    return a / b + (a % b > 0);
}

static inline int64_t round_up(int64_t a, int64_t b)
{
    return ceil_div(a, b) * b;
}

/* Never negative; gcd64(0, b) is |b|. */
static inline int64_t gcd64(int64_t a, int64_t b)
{
    while (b) {
        const int64_t rest = a % b;

        a = b;
        b = rest;
    }
    return a < 0 ? -a : a;
}

#endif
