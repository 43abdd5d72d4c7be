/* Tensor shapes, and tensors held in memory. Elements lie in row-major order. */
#ifndef INGOT_BASE_SHAPE_H
#define INGOT_BASE_SHAPE_H

#include "base/diag.h"
#include "base/dtype.h"

enum { MAX_RANK = 10 };

/* Small enough that products of an index and a stride, or a count and a size, never overflow. */
#define MAX_ELEMENTS (INT64_C(1) << 40)

typedef struct {
    int rank;
    int64_t dims[MAX_RANK];
} Shape;

#define SHAPE(...) ((Shape){COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

typedef struct {
    DType dtype;
    Shape shape;
    void *data;
} Tensor;

/* Refuses negative sizes and more than MAX_ELEMENTS. The functions below expect checked shapes. */
void shape_check(const Loc *loc, Shape s);

void shape_append(const Loc *loc, Shape *s, int64_t size); /* refuses to pass MAX_RANK */
int64_t shape_count(Shape s);
int64_t shape_span(Shape s, int first, int end); /* the product of dims [first, end) */
int64_t type_bytes(DType t, Shape s);
bool shape_equal(Shape a, Shape b);
const char *shape_text(Arena *a, Shape s);         /* "[2, 3]" */
const char *type_text(Arena *a, DType t, Shape s); /* "f32[2, 3]" */

Tensor tensor_create(Arena *a, DType t, Shape s); /* of zeros */
bool tensor_is_uniform(Tensor t); /* it has elements, and they all have the same bits */

static inline int64_t shape_stride(Shape s, int axis)
{
    return shape_span(s, axis + 1, s.rank);
}

static inline int64_t shape_last(Shape s)
{
    return s.rank ? s.dims[s.rank - 1] : 1;
}

#endif
