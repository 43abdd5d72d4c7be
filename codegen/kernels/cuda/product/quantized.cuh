// Decodes packed weights in registers. A word holds 32 / bits unsigned codes; codes 2i and 2i + 1
// start at bits i * bits and 16 + i * bits. A weight is (code - zero) * scale; an E4M3 code is
// a float, and has no zero point.
#pragma once

#include "ptx.cuh"

// The pairs of activations that meet one word of codes.
template <int count>
struct alignas(count >= 4 ? 16 : 4 * count) Words {
    uint32_t at[count];
};

// The zero point of weights that state none.
template <int bits>
constexpr int middle_code = 1 << (bits - 1);

// Code `i` of a word. Set into the mantissa of 2^23, it needs no conversion instruction.
template <int bits>
INGOT_DEVICE float code_value(uint32_t word, int i)
{
    const uint32_t code = word >> (i / 2 * bits + i % 2 * 16) & ((1u << bits) - 1);
    return __uint_as_float(code | 0x4b000000u) - 8388608.f;
}

// Only a kernel whose codes are E4M3 has the member.
template <class K, class = const bool>
constexpr bool has_e4m3 = false;

template <class K>
constexpr bool has_e4m3<K, decltype(K::e4m3)> = true;

// Likewise one whose codes lie as tensor cores take them: in order, and signed if they are
// integers.
template <class K, class = const bool>
constexpr bool has_plain_bytes = false;

template <class K>
constexpr bool has_plain_bytes<K, decltype(K::plain_bytes)> = true;

// A word of the kernel's integer codes, in the form that all others have.
template <class K>
INGOT_DEVICE uint32_t packed_word(uint32_t word)
{
    return has_plain_bytes<K> ? prmt(word, 0, 0x3120) ^ 0x80808080 : word;
}

// Codes become 16-bit floats without a conversion. Alone in the low bits of one, a whole number is
// that multiple of the least subnormal, and E4M3's fields are as much too small as the exponents'
// biases differ. A power of two makes up for it, but for integers none is quite large enough: they
// come out in units of `code_unit`.
template <class T>
constexpr int mantissa_bits = is_same<T, f16> ? 10 : 7;
template <class T>
constexpr int exponent_bias = is_same<T, f16> ? 15 : 127;
template <class K, class T>
constexpr float code_unit = has_e4m3<K> ? 1 : 2.f / (1 << mantissa_bits<T>);

template <class T>
INGOT_DEVICE constexpr uint32_t pair_of_powers(int exponent)
{
    return ((exponent_bias<T> + exponent) << mantissa_bits<T>)*0x10001;
}

// For prmt(): 8-bit codes 2i and 2i + 1, each widened with zeros or with its sign.
template <class K>
INGOT_DEVICE constexpr uint32_t byte_pair(int i, bool signs)
{
    const uint32_t bytes = has_plain_bytes<K> ? 0x100 + 0x202 * i : 0x200 + 0x101 * i;
    return bytes | (signs ? 0x8080 | bytes << 4 : 0x4040);
}

// Integer codes 2i and 2i + 1 plus `offsets`, in units. Unless they are bytes, `i` should be a
// constant.
template <class K, class T>
INGOT_DEVICE uint32_t integer_pair(uint32_t word, int i, uint32_t offsets)
{
    const int place = i % ((mantissa_bits<T> + 1) / K::bits) * K::bits;
    const uint32_t codes =
        K::bits == 8
            ? prmt(has_plain_bytes<K> ? word ^ 0x80808080 : word, 0, byte_pair<K>(i, false))
            : word >> (i * K::bits - place) & (((1 << K::bits) - 1) << place) * 0x10001;
    return fma2<T>(codes, pair_of_powers<T>(exponent_bias<T> - place), offsets);
}

// What codes 2i and 2i + 1 stand for when there is no zero point, exactly, in units.
template <class K, class T>
INGOT_DEVICE uint32_t code_pair(uint32_t word, int i)
{
    if constexpr (has_e4m3<K>) {
        constexpr int shift = mantissa_bits<T> - 3;
        const uint32_t fields = prmt(word, 0, byte_pair<K>(i, true)) << shift;
        return mul2<T>(fields & (0x8000u | 0x7f << shift) * 0x10001,
                       pair_of_powers<T>(exponent_bias<T> - 7));
    } else {
        constexpr uint32_t less_middle = pair_of_powers<T>(K::bits - mantissa_bits<T>) | 0x80008000;
        return integer_pair<K, T>(word, i, less_middle);
    }
}

// The scales and zero points of one row of a quantized product's weights, wherever they are kept.
template <class K>
struct RowScales {
    const float *scales, *zeros;

    // Columns past the last group are padding, and may take any finite value.
    INGOT_DEVICE static int group_of(int column)
    {
        const unsigned group = K::groups == 1 ? 0 : unsigned(column) / unsigned(K::group);
        return group < K::groups ? group : K::groups - 1;
    }

    INGOT_DEVICE float zero(int group) const
    {
        return K::has_zeros ? zeros[group] : float(middle_code<K::bits>);
    }

    // Weight `i` of the word whose first column is `column`.
    INGOT_DEVICE float weight(uint32_t word, int column, int i) const
    {
        const int group = group_of(K::group % (32 / K::bits) == 0 ? column : column + i);
        if constexpr (has_e4m3<K>) {
            const float2 pair = unpack2<f16>(code_pair<K, f16>(word, i / 2));
            return (i % 2 ? pair.y : pair.x) * scales[group];
        } else {
            return (code_value<K::bits>(packed_word<K>(word), i) - zero(group)) * scales[group];
        }
    }

    // Weights 2i and 2i + 1, rounded to the product's element type.
    INGOT_DEVICE uint32_t pair(uint32_t word, int column, int i) const
    {
        return pack2<typename K::Element>(weight(word, column, 2 * i),
                                          weight(word, column, 2 * i + 1));
    }
};

// Makes pairs of 16-bit floats of one group's codes, which are its weights over `scale`.
//
// A zero point is taken away in two parts. The nearest code goes first, and exactly; what is left
// is no greater than any difference, so rounding it costs no more than rounding a weight would.
template <class K>
struct GroupDecoder {
    using T = typename K::Element;
    static constexpr float unit = code_unit<K, T>;

    float scale;
    uint32_t whole, rest, factor;

    GroupDecoder() = default;

    INGOT_DEVICE GroupDecoder(RowScales<K> row, int group) : scale(row.scales[group])
    {
        if constexpr (K::has_zeros) {
            constexpr float rounder = 1 << 23, top = (1 << K::bits) - 1;
            const float zero = row.zeros[group];
            const float nearest = fminf(fmaxf(zero, 0), top) + rounder - rounder;
            float left = nearest - zero, shrink = 1;

            if constexpr (is_same<T, f16>) { // a distant zero point would overflow
                const uint32_t power = __float_as_uint(fmaxf(fabsf(left), 1)) & 0x7f800000;
                shrink = __uint_as_float(0x7f000000 - power);
                scale *= __uint_as_float(power);
            }
            whole = pack2<T>(-unit * nearest, -unit * nearest);
            rest = pack2<T>(left * shrink, left * shrink);
            factor = pack2<T>(shrink / unit, shrink / unit);
        } else {
            scale *= 1 / unit;
        }
    }

    // Codes 2i and 2i + 1.
    INGOT_DEVICE uint32_t pair(uint32_t word, int i) const
    {
        if constexpr (K::has_zeros)
            return fma2<T>(integer_pair<K, T>(word, i, whole), factor, rest);
        else
            return code_pair<K, T>(word, i);
    }
};
