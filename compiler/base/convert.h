/* Arrays from one element type to another, quickly. */
#ifndef INGOT_BASE_CONVERT_H
#define INGOT_BASE_CONVERT_H

#include "base/dtype.h"

/* scalar_cast of each element. The arrays need not be aligned, and must not overlap. */
void convert_elements(DType from, const void *source, DType to, void *target, int64_t count);

void fill_elements(DType t, void *target, int64_t count, Scalar value);

/* The element type of an array of Scalar that holds values of `t`. */
static inline DType scalar_type(DType t)
{
    return dtype_is_float(t) ? DT_F64 : t == DT_U64 ? DT_U64 : DT_I64;
}

#endif
