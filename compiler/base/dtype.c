#include "base/dtype.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static const struct {
    const char *name;
    int bytes;
    int fraction_bits; /* of the 16-bit floats */
} dtypes[DT_COUNT] = {
    [DT_NONE] = {"none", 0, 0}, [DT_BOOL] = {"bool", 1, 0}, [DT_I8] = {"i8", 1, 0},
    [DT_I16] = {"i16", 2, 0},   [DT_I32] = {"i32", 4, 0},   [DT_I64] = {"i64", 8, 0},
    [DT_U8] = {"u8", 1, 0},     [DT_U16] = {"u16", 2, 0},   [DT_U32] = {"u32", 4, 0},
    [DT_U64] = {"u64", 8, 0},   [DT_F16] = {"f16", 2, 10},  [DT_BF16] = {"bf16", 2, 7},
    [DT_F32] = {"f32", 4, 0},   [DT_F64] = {"f64", 8, 0},
};

const char *dtype_name(DType t)
{
    return dtypes[t].name;
}

DType dtype_named(const char *name)
{
    for (DType t = DT_BOOL; t < DT_COUNT; t++)
        if (strcmp(name, dtypes[t].name) == 0)
            return t;
    return DT_NONE;
}

int dtype_bytes(DType t)
{
    return dtypes[t].bytes;
}

Scalar dtype_highest(DType t)
{
    if (dtype_is_float(t))
        return (Scalar){.f = INFINITY};
    if (t == DT_BOOL)
        return (Scalar){.i = 1};
    return (Scalar){.i = (int64_t)(UINT64_MAX >> (64 - 8 * dtype_bytes(t) + dtype_is_signed(t)))};
}

Scalar dtype_lowest(DType t)
{
    if (dtype_is_float(t))
        return (Scalar){.f = -INFINITY};
    return (Scalar){.i = dtype_is_signed(t) ? -dtype_highest(t).i - 1 : 0};
}

static double half_decode(DType t, unsigned bits)
{
    const int fraction_bits = dtypes[t].fraction_bits, bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = (int)(bits & 0x7fff) >> fraction_bits;
    const int fraction = (int)bits & ((1 << fraction_bits) - 1);
    double magnitude;

    if (exponent == 2 * bias + 1)
        magnitude = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        magnitude = ldexp(fraction, 1 - bias - fraction_bits);
    else
        magnitude = ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static unsigned half_encode(DType t, double value)
{
    const int fraction_bits = dtypes[t].fraction_bits, bias = (1 << (14 - fraction_bits)) - 1;
    const unsigned infinity = (unsigned)(2 * bias + 1) << fraction_bits;
    const unsigned sign = signbit(value) ? 0x8000 : 0;

    value = fabs(value);
    if (isnan(value))
        return sign | infinity | 1U << (fraction_bits - 1);
    if (value >= ldexp(1, bias + 1))
        return sign | infinity;

    /* A significand that rounds up carries into the exponent, which is the right answer. */
    const int exponent = value < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    const unsigned significand = (unsigned)nearbyint(ldexp(value, fraction_bits - exponent));
    return sign | (((unsigned)(exponent + bias - 1) << fraction_bits) + significand);
}

static int64_t wrap(DType t, uint64_t bits)
{
    const int unused = 64 - 8 * dtype_bytes(t);

    bits <<= unused;
    return dtype_is_signed(t) ? (int64_t)bits >> unused : (int64_t)(bits >> unused);
}

Scalar scalar_load(DType t, const void *data, int64_t index)
{
    union {
        uint64_t bits;
        float f32;
        double f64;
    } raw = {0};

    memcpy(&raw, (const char *)data + index * dtype_bytes(t), (size_t)dtype_bytes(t));
    if (dtype_is_half(t))
        return (Scalar){.f = half_decode(t, (unsigned)raw.bits)};
    if (dtype_is_float(t))
        return (Scalar){.f = t == DT_F32 ? raw.f32 : raw.f64};
    return (Scalar){.i = t == DT_BOOL ? raw.bits != 0 : wrap(t, raw.bits)};
}

void scalar_store(DType t, void *data, int64_t index, Scalar value)
{
    union {
        Scalar scalar;
        float f32;
    } raw = {value};

    if (dtype_is_half(t))
        raw.scalar.i = half_encode(t, value.f);
    else if (t == DT_F32)
        raw.f32 = (float)value.f;
    memcpy((char *)data + index * dtype_bytes(t), &raw, (size_t)dtype_bytes(t));
}

static Scalar truncate_to(DType t, double value)
{
    const double limit = ldexp(1, 8 * dtype_bytes(t) - dtype_is_signed(t));

    if (isnan(value))
        return (Scalar){.i = 0};
    if (value >= limit)
        return dtype_highest(t);
    if (value <= (double)dtype_lowest(t).i)
        return dtype_lowest(t);
    return (Scalar){.i = t == DT_U64 ? (int64_t)(uint64_t)value : (int64_t)value};
}

Scalar scalar_cast(DType from, DType to, Scalar value)
{
    if (to == DT_BOOL)
        return (Scalar){.i = dtype_is_float(from) ? value.f != 0 : value.i != 0};
    if (!dtype_is_float(to))
        return dtype_is_float(from) ? truncate_to(to, value.f)
                                    : (Scalar){.i = wrap(to, (uint64_t)value.i)};
    if (!dtype_is_float(from) && to == DT_F32) /* by way of f64 it would round twice */
        return (Scalar){.f = from == DT_U64 ? (float)(uint64_t)value.i : (float)value.i};
    if (!dtype_is_float(from))
        value = (Scalar){.f = from == DT_U64 ? (double)(uint64_t)value.i : (double)value.i};
    if (dtype_is_half(to))
        return (Scalar){.f = half_decode(to, half_encode(to, value.f))};
    return to == DT_F32 ? (Scalar){.f = (float)value.f} : value;
}

Scalar scalar_of(DType t, double value)
{
    return scalar_cast(DT_F64, t, (Scalar){.f = value});
}

double scalar_number(DType t, Scalar value)
{
    return dtype_is_float(t) ? value.f : scalar_cast(t, DT_F64, value).f;
}

const char *scalar_text(Arena *a, DType t, Scalar value)
{
    if (dtype_is_float(t))
        return arena_format(a, "%.*g", t == DT_F64 ? DBL_DECIMAL_DIG : FLT_DECIMAL_DIG, value.f);
    return t == DT_U64 ? arena_format(a, "%" PRIu64, (uint64_t)value.i)
                       : arena_format(a, "%" PRId64, value.i);
}
