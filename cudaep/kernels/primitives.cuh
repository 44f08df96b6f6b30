// What every kernel is written with. It includes no standard header, as those cost NVRTC half a second.
// Whatever needs the hardware has a twin in device/emulator/host.h.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

namespace detail {
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f32> || same<T, f64>;
template <class T> constexpr bool is_narrow = same<T, f16> || same<T, bf16>;

// The widest access, of 16 bytes at most, that divides `bytes`.
template <int bytes> constexpr int access_width = bytes % 16 ? bytes & -bytes : 16;

template <int bytes> struct WordOf;
template <> struct WordOf<1> { using type = u8; };
template <> struct WordOf<2> { using type = u16; };
template <> struct WordOf<4> { using type = u32; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<16> { using type = uint4; };
}  // namespace detail

template <class To, class From> __device__ __forceinline__ To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// What this thread has written to host memory arrives before anything that a later kernel writes there.
__device__ __forceinline__ void flush_to_host() {
#ifndef CUDAEP_EMULATOR
    asm volatile("fence.acq_rel.sys;");
#endif
}

#ifndef CUDAEP_EMULATOR

// Until this returns, the previous kernel may still be running. Do not mark a pointer to what it writes
// `const __restrict__`: that promises constant memory, and lets the compiler load from it ahead of the wait.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ i64 nanoseconds() {
    i64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

__device__ __forceinline__ u8* dynamic_shared() {
    extern __shared__ __align__(128) u8 dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

__device__ __forceinline__ f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ f32 fast_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Whether this is the last of `count` arrivals, which puts the counter back to 0 and sees what the others wrote
// before theirs. With a barrier on either side, one thread arrives for its whole block.
__device__ __forceinline__ bool arrives_last(u32* counter, u32 count) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
    return before == count - 1;
}

// Both return the word as it was. They see what was written before earlier additions to it, and the first publishes.
__device__ __forceinline__ u32 add_in_order(u32* word, u32 amount) {
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(amount) : "l"(word) : "memory");
    return amount;
}

__device__ __forceinline__ u32 compare_and_swap(u32* word, u32 expected, u32 wanted) {
    asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], %2, %0;" : "+r"(wanted) : "l"(word), "r"(expected) : "memory");
    return wanted;
}

// The value of lane `this lane ^ lane_mask`. All 32 lanes must take part.
template <class T> __device__ __forceinline__ T shuffle_xor(T value, int lane_mask) {
    static_assert(sizeof(T) <= 8, "shuffle_xor moves at most 8 bytes");
    u32 words[2] = {};
    memcpy(words, &value, sizeof(T));
    words[0] = __shfl_xor_sync(~0u, words[0], lane_mask);
    if constexpr (sizeof(T) > 4) words[1] = __shfl_xor_sync(~0u, words[1], lane_mask);
    memcpy(&value, words, sizeof(T));
    return value;
}

namespace detail {
__device__ __forceinline__ f32 f16_value(u16 bits) {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

__device__ __forceinline__ u16 f16_bits(f32 x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
}  // namespace detail

#endif

__device__ __forceinline__ f32 max_or_nan(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800 && !defined(CUDAEP_EMULATOR)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

namespace detail {
__device__ __forceinline__ u16 bf16_bits(f32 x) {
#if __CUDA_ARCH__ >= 800 && !defined(CUDAEP_EMULATOR)
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const u32 wide = bit_cast<u32>(x);
    return x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
}

// Truncates, and sets the last bit if anything was lost: a second rounding then gives what a single one would.
template <class From> __device__ __forceinline__ f32 round_to_odd(From x) {
    if constexpr (same<From, f64>) {
        const f32 near = f32(x);
        if (near == x || x != x) return near;
        return bit_cast<f32>((bit_cast<u32>(near) - (fabs(f64(near)) > fabs(x))) | 1);
    } else if constexpr (sizeof(From) == 8) {
        const bool fits_f64 = fabs(f64(x)) < 0x1p53;
        return round_to_odd(f64(fits_f64 || !(x & 0x7ff) ? x : (x & ~From(0x7ff)) | 0x800));
    } else if constexpr (same<From, i32> || same<From, u32>) {
        return round_to_odd(f64(x));
    } else {
        return f32(x);
    }
}

// A plain cast is undefined out of range, and what the hardware makes of NaN depends on the widths.
template <class To, class From> __device__ __forceinline__ To saturate(From x) {
    constexpr bool is_signed = To(-1) < To(1);
    constexpr To high = To(~0ull >> (64 - 8 * sizeof(To) + is_signed)), low = ~high;
    return x != x ? To(0) : x <= From(low) ? low : x >= From(high) ? high : To(x);
}
}  // namespace detail

// ONNX's Cast. Floats round to nearest even. Into integers they truncate and saturate, with 0 for NaN; 8-bit
// and 16-bit integers wrap from i32.
template <class To, class From> __device__ __forceinline__ To convert(From from) {
    using namespace detail;
    if constexpr (same<To, From>) return from;
    else if constexpr (same<From, f16>) return convert<To>(f16_value(from.bits));
    else if constexpr (same<From, bf16>) return convert<To>(bit_cast<f32>(u32(from.bits) << 16));
    else if constexpr (same<To, bool>) return from != From(0);
    // An integer that f32 has to round is beyond the range of f16 anyway.
    else if constexpr (same<To, f16>) return {f16_bits(same<From, f64> ? round_to_odd(from) : f32(from))};
    else if constexpr (same<To, bf16>) return {bf16_bits(round_to_odd(from))};
    else if constexpr (is_float<To> || !is_float<From>) return To(from);
    else if constexpr (sizeof(To) < 4) return To(saturate<i32>(from));
    else return saturate<To>(from);
}

template <class T, int N> struct alignas(detail::access_width<sizeof(T) * N>) Pack { T v[N]; };

namespace detail {
// Memory is accessed as whole words, since the compiler may split the copy of a struct into its members.
template <class T, int N> using Word = typename WordOf<alignof(Pack<T, N>)>::type;
template <class T, int N> constexpr int word_count = sizeof(Pack<T, N>) / alignof(Pack<T, N>);
template <class T, int N> using Words = Pack<Word<T, N>, word_count<T, N>>;
}  // namespace detail

// `source` must be aligned as the pack is.
template <int N, class T> __device__ __forceinline__ Pack<T, N> load(const T* source) {
    detail::Words<T, N> words;
#pragma unroll
    for (int i = 0; i < detail::word_count<T, N>; ++i) {
        words.v[i] = reinterpret_cast<const detail::Word<T, N>*>(source)[i];
    }
    return bit_cast<Pack<T, N>>(words);
}

// `target` must be aligned as the pack is.
template <int N, class T> __device__ __forceinline__ void store(T* target, Pack<T, N> pack) {
    const auto words = bit_cast<detail::Words<T, N>>(pack);
#pragma unroll
    for (int i = 0; i < detail::word_count<T, N>; ++i) reinterpret_cast<detail::Word<T, N>*>(target)[i] = words.v[i];
}

// `convert<T>` of each value, two to an instruction where the hardware can.
template <class T, int N> __device__ __forceinline__ Pack<T, N> narrow(const f32 (&values)[N]) {
#if __CUDA_ARCH__ >= 800 && !defined(CUDAEP_EMULATOR)
    if constexpr (detail::is_narrow<T> && N % 2 == 0) {
        Pack<u32, N / 2> pairs;
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
            const f32 low = values[2 * i], high = values[2 * i + 1];
            if constexpr (detail::same<T, f16>) {
                asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs.v[i]) : "f"(high), "f"(low));
            } else {
                asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs.v[i]) : "f"(high), "f"(low));
            }
        }
        return bit_cast<Pack<T, N>>(pairs);
    } else
#endif
    {
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; ++i) pack.v[i] = convert<T>(values[i]);
        return pack;
    }
}
