// An integer that comes with the launch, so that the kernels of several size classes can be one
// piece of code. It stands where a constant would, and divides about as fast as one.
#pragma once

#include "ptx.cuh"

struct Number {
    int value;
    uint32_t multiplier, shift; // x / value is x * multiplier >> shift, for x from 0 below 2^31

    INGOT_DEVICE operator int() const { return value; }
};

template <class T>
INGOT_DEVICE T operator/(T x, const Number &by)
{
    if constexpr (sizeof x > 4)
        return x / T(by.value);
    else
        return T(uint64_t(uint32_t(x)) * by.multiplier >> by.shift);
}

template <class T>
INGOT_DEVICE T operator%(T x, const Number &by)
{
    return x - x / by * T(by.value);
}

// A size that is a multiple of `unit` in every launch.
template <int unit>
struct Multiple : Number {
};

// What a size is known to be a multiple of while compiling, as in unit_of(&K::m).
template <class T>
__host__ __device__ constexpr T unit_of(const T *constant)
{
    return *constant;
}

template <int unit, class K>
__host__ __device__ constexpr int unit_of(const Multiple<unit> K::*)
{
    return unit;
}
