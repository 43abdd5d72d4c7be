#include "base/shape.h"

#include "base/writer.h"

#include <inttypes.h>
#include <string.h>

void shape_check(const Loc *loc, Shape s)
{
    int64_t count = 1; /* of the sizes other than zero, which still multiply into strides */

    for (int i = 0; i < s.rank; i++) {
        if (s.dims[i] < 0)
            fail_at(loc, "a size cannot be negative, but axis %d has %" PRId64, i, s.dims[i]);
        if (s.dims[i] > MAX_ELEMENTS / count)
            fail_at(loc, "a tensor cannot have more than 2^40 elements");
        count *= s.dims[i] ? s.dims[i] : 1;
    }
}

void shape_append(const Loc *loc, Shape *s, int64_t size)
{
    if (s->rank == MAX_RANK)
        fail_at(loc, "a tensor cannot have more than %d axes", MAX_RANK);
    s->dims[s->rank++] = size;
}

int64_t shape_span(Shape s, int first, int end)
{
    int64_t count = 1;

    for (int i = first; i < end; i++)
        count *= s.dims[i];
    return count;
}

int64_t shape_count(Shape s)
{
    return shape_span(s, 0, s.rank);
}

int64_t type_bytes(DType t, Shape s)
{
    return shape_count(s) * dtype_bytes(t);
}

bool shape_equal(Shape a, Shape b)
{
    if (a.rank != b.rank)
        return false;
    for (int i = 0; i < a.rank; i++)
        if (a.dims[i] != b.dims[i])
            return false;
    return true;
}

const char *shape_text(Arena *a, Shape s)
{
    Writer w = {.arena = a};

    for (int i = 0; i < s.rank; i++)
        emit(&w, "%s%" PRId64, i ? ", " : "", s.dims[i]);
    return arena_format(a, "[%s]", writer_text(&w));
}

const char *type_text(Arena *a, DType t, Shape s)
{
    return arena_format(a, "%s%s", dtype_name(t), shape_text(a, s));
}

Tensor tensor_create(Arena *a, DType t, Shape s)
{
    return (Tensor){t, s, arena_alloc(a, (size_t)shape_count(s), (size_t)dtype_bytes(t))};
}

bool tensor_is_uniform(Tensor t)
{
    const size_t size = (size_t)dtype_bytes(t.dtype), bytes = (size_t)type_bytes(t.dtype, t.shape);

    return bytes && memcmp(t.data, (const char *)t.data + size, bytes - size) == 0;
}
