// Floats of a byte or less. A kernel holds one as its code, in the low bits of a u8.
#pragma once
#include "primitives.cuh"

// What a format keeps of infinity and NaN: both; NaN as the largest code; NaN in place of -0; neither.
enum class Special { BOTH, TOP_NAN, ZERO_NAN, NONE };

template <int BITS, int MANTISSA, int BIAS, Special SPECIAL> struct TinyFloat {
    static constexpr u32 SIGN = 1 << (BITS - 1), DROPPED = 23 - MANTISSA;
    static constexpr u32 LARGEST =
        SIGN - 1 - (SPECIAL == Special::BOTH ? 1 << MANTISSA : SPECIAL == Special::TOP_NAN ? 1 : 0);

    static __device__ __forceinline__ f32 power_of_two(int exponent) { return bit_cast<f32>((127 + exponent) << 23); }

    static __device__ __forceinline__ f32 decode(u8 code) {
        const u32 rest = code & (SIGN - 1), sign = u32(code & SIGN) << (32 - BITS);
        if (SPECIAL == Special::ZERO_NAN && code == SIGN) return bit_cast<f32>(0x7fc00000);
        if (rest > LARGEST)
            return bit_cast<f32>(sign | (SPECIAL == Special::BOTH && rest == LARGEST + 1 ? 0x7f800000 : 0x7fc00000));
        // As the top bits of an f32, subnormal or not, it is off by a power of two alone.
        return bit_cast<f32>(sign | rest << DROPPED) * power_of_two(127 - BIAS);
    }

    template <bool SATURATE, class From> static __device__ __forceinline__ u8 encode(From from) {
        const f32 x = detail::round_to_odd(from), size = fabs(x);
        const u32 sign = bit_cast<u32>(x) >> 31 ? SIGN : 0, bits = bit_cast<u32>(size) - ((127 - BIAS) << 23);
        if (x != x) return SPECIAL == Special::NONE ? 0 : SPECIAL == Special::ZERO_NAN ? SIGN : sign | (SIGN - 1);
        u32 code = size < power_of_two(1 - BIAS) ? u32(rint(size * power_of_two(BIAS - 1 + MANTISSA)))
                                                 : (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
        if (code > LARGEST) code = LARGEST + !(SATURATE || SPECIAL == Special::NONE);
        return SPECIAL == Special::ZERO_NAN && code == 0 ? 0 : sign | code;
    }
};

// float8e8m0 is an exponent alone.
__device__ __forceinline__ f32 decode_exponent(u8 code) {
    return bit_cast<f32>(code == 0 ? 0x400000 : code == 255 ? 0x7fc00000 : code << 23);
}

// It rounds up from the mantissa CARRY on. What is out of range becomes the nearest bound, or NaN.
template <u32 CARRY, bool SATURATE, class From> __device__ __forceinline__ u8 encode_exponent(From from) {
    const f32 x = fabs(detail::round_to_odd(from));
    if (x != x) return 255;
    const bool subnormal = x < 0x1p-126f;
    const u32 bits = bit_cast<u32>(subnormal ? x * 2 : x);
    if (bits < 1 << 23) return SATURATE ? 0 : 255;
    const u32 code = (bits >> 23) - subnormal + ((bits & 0x7fffff) >= CARRY);
    return code > 254 || (!SATURATE && x > 0x1p127f) ? 255 - SATURATE : code;
}
