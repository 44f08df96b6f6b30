// Functions of single elements whose plain C++ spelling would be wrong or undefined somewhere.
#pragma once
#include "tiny.cuh"

template <class T> constexpr bool is_real = detail::is_float<T>;
template <class T> constexpr bool is_signed_integer = !is_real<T> && T(-1) < T(1);

// NaN wins, as in NumPy. fmax would drop it.
template <class T> __device__ __forceinline__ T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ __forceinline__ T smaller(T a, T b) { return a < b || a != a ? a : b; }
__device__ __forceinline__ f32 larger(f32 a, f32 b) { return max_or_nan(a, b); }

// Where `a` is a product, the compiler would turn a - b into one multiply-add, which sees `a` unrounded.
template <class T> __device__ __forceinline__ T unfused_difference(T a, T b) { return a - b; }
__device__ __forceinline__ f32 unfused_difference(f32 a, f32 b) { return __fsub_rn(a, b); }
__device__ __forceinline__ f64 unfused_difference(f64 a, f64 b) { return __dsub_rn(a, b); }

template <class T> __device__ __forceinline__ T magnitude(T x) {
    if constexpr (is_real<T>) return fabs(x);
    else return x < 0 ? T(0 - u64(x)) : x;
}

// An integer divided by 0 gives 0, as in NumPy, and the least integer divided by -1 wraps.
template <class T> __device__ __forceinline__ T divide(T a, T b) {
    if constexpr (is_real<T>) return a / b;
    else return b == 0 ? T(0) : is_signed_integer<T> && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}

template <class T> __device__ __forceinline__ T truncated_remainder(T a, T b) {
    if constexpr (is_real<T>) return fmod(a, b);
    else return b == 0 || (is_signed_integer<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> __device__ __forceinline__ T floored_remainder(T a, T b) {
    const T rest = truncated_remainder(a, b);
    if constexpr (is_real<T>)
        if (rest == 0) return copysign(T(0), b);
    return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <class T> __device__ __forceinline__ T floored_mean(T sum, T count) {
    if constexpr (is_real<T>) return sum / count;
    else return sum / count - (sum % count < 0);
}

template <class T> __device__ __forceinline__ T log_add_exp(T a, T b) {
    const T top = larger(a, b);
    return top - top != 0 ? top : top + log1p(exp(-fabs(a - b)));
}

// The bits of x, with both zeros alike and every NaN the largest. The GPU's float32 sums give that very NaN.
template <class Key, class T> __device__ __forceinline__ Key canonical_bits(T x) {
#ifndef CUDAEP_EMULATOR
    if constexpr (sizeof(T) == 4) {
        asm("add.f32 %0, %0, 0f00000000;" : "+f"(x));
        return bit_cast<Key>(x);
    } else
#endif
        return x != x ? ~Key(0) >> 1 : bit_cast<Key>(x + T(0));
}

// An unsigned key in the elements' order. NaN is the largest, and both zeros are one.
template <class Key, class T> __device__ __forceinline__ Key order_of(T x) {
    constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
    if constexpr (detail::is_narrow<T>) return order_of<Key>(convert<f32>(x));
    else if constexpr (!is_real<T>) return is_signed_integer<T> ? Key(x) ^ SIGN : Key(x);
    else {
        const Key bits = canonical_bits<Key>(x);
        return bits ^ (Key(0) - bits / SIGN | SIGN);
    }
}

// A shift by a negative amount, or by the width or more, leaves what the sign alone would.
template <class T> __device__ __forceinline__ T shifted_left(T a, T by) {
    return u64(by) < 8 * sizeof(T) ? T(u64(a) << by) : T(0);
}

template <class T> __device__ __forceinline__ T shifted_right(T a, T by) {
    return u64(by) < 8 * sizeof(T) ? T(a >> by) : T(a < 0 ? -1 : 0);
}

__device__ __forceinline__ i64 power(i64 base, i64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    u64 result = 1, square = base;
    for (u64 bits = magnitude(exponent); bits; bits >>= 1, square *= square)
        if (bits & 1) result *= square;
    return result;
}

// The standard normal distribution's share below x. The polynomial is a minimax fit to the binary logarithm of the
// tail, and falls without end. It is off by 5e-8 at most, and by under 1% of the tail out to 7.
__device__ __forceinline__ f32 normal_share(f32 x) {
    const f32 a = fabs(x);
    f32 p = fma(-8.77139257e-7f, a, 1.59489664e-5f);
    p = fma(fma(fma(p, a, -7.82275674e-5f), a, -3.82232363e-4f), a, 7.35481782e-3f);
    p = fma(fma(fma(p, a, -5.26720919e-2f), a, -0.459160447f), a, -1.15110934f);
    const f32 tail = fast_exp2(fma(p, a, -1.f));
    return x > 0 ? 1 - tail : tail;
}
__device__ __forceinline__ f64 normal_share(f64 x) { return 0.5 * erfc(x * -0.70710678118654752440); }

// exp(x), off by about as much as the rounding of x itself costs. The square reaches the subnormal results.
__device__ __forceinline__ f32 quick_exp(f32 x) {
    const f32 root = fast_exp2(x * 0.72134752f);
    return root * root;
}
__device__ __forceinline__ f64 quick_exp(f64 x) { return exp(x); }

__device__ __forceinline__ f32 logistic(f32 x) { return fast_reciprocal(1 + fast_exp2(x * -1.44269504f)); }
__device__ __forceinline__ f64 logistic(f64 x) { return 1 / (1 + exp(-x)); }

// Floats next to this are 1 apart, so a sum with it is rounded to the nearest even integer, which then stands in its
// low bits. Conversions by instruction are four to eight times slower.
constexpr f32 WHOLE_NUMBERS = 0x1.8p23f;

template <class Code> __device__ __forceinline__ f32 from_code(Code code, f32 zero) {
    if constexpr (sizeof(Code) > 2) return f32(code) - zero;
    else return bit_cast<f32>(bit_cast<i32>(+WHOLE_NUMBERS) + code) - (WHOLE_NUMBERS + zero);
}

// The low 16 bits are rint(x / scale) + zero, kept from LOW to HIGH. One correction makes the product with the
// reciprocal the correctly rounded quotient, where nothing overflows or underflows.
template <int LOW, int HIGH> __device__ __forceinline__ i32 to_code(f32 x, f32 zero, f32 scale, f32 reciprocal) {
    x = fmin(fmax(x, (LOW - zero) * scale), (HIGH - zero) * scale);
    const f32 estimate = x * reciprocal;
    return bit_cast<i32>(fma(fma(-estimate, scale, x), reciprocal, estimate) + WHOLE_NUMBERS) + i32(zero);
}

template <int LOW, int HIGH> __device__ __forceinline__ i32 to_code(f32 x, f32 zero) {
    return bit_cast<i32>(fmin(fmax(x, LOW - zero), HIGH - zero) + WHOLE_NUMBERS) + i32(zero);
}
