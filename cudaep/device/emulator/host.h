// CUDA C++ for the host's compiler: the built-ins that kernels use, and the twins of primitives.cuh.
// It is included ahead of each kernel, with __CUDA_ARCH__ defined. Like kernels, it includes no standard header.
#pragma once

#include "runtime.h"

#define CUDAEP_EMULATOR
#define CUDAEP_HIDDEN __attribute__((visibility("hidden")))

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time. Every static without an initializer is poisoned before each, so a twin that keeps
// state of its own must spell out `= {}`.
#define __shared__ static

#define threadIdx (cudaep_thread.thread_index)
#define blockIdx (cudaep_thread.block_index)
#define blockDim (cudaep_thread.block_size)
#define gridDim (cudaep_thread.grid_size)
#define memcpy __builtin_memcpy

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

__forceinline__ void __syncthreads() { cudaep_sync_block(); }
__forceinline__ void __syncwarp() { cudaep_sync_warp(); }
__forceinline__ void wait_for_inputs() { cudaep_thread.waited_for_inputs = true; }
__forceinline__ void start_next_kernel() {}
__forceinline__ long long nanoseconds() { return cudaep_nanoseconds(); }
__forceinline__ unsigned char* dynamic_shared() { return cudaep_thread.dynamic_shared; }

// Every lane of the warp hands in a value, and gets all 32. They last until this lane's next exchange.
template <class T> __forceinline__ const T* warp_exchange(const T& mine) {
    static_assert(sizeof(T) <= cudaep_exchange_bytes, "too large for warp_exchange");
    T* all = static_cast<T*>(cudaep_exchange_array());
    memcpy(all + threadIdx.x % 32, &mine, sizeof(T));
    cudaep_exchange(sizeof(T));
    return all;
}

template <class T> inline T shuffle_xor(T value, int lane_mask) {
    static_assert(sizeof(T) <= 8, "shuffle_xor moves at most 8 bytes");
    return warp_exchange(value)[(threadIdx.x ^ lane_mask) % 32];
}

// A fiber runs until it meets a barrier or a shuffle, so nothing can come between the read and the write.
inline unsigned atomicAdd(unsigned* target, unsigned amount) { return (*target += amount) - amount; }

template <class T> inline T atomicMax(T* target, T value) {
    const T old = *target;
    *target = value > old ? value : old;
    return old;
}

inline int atomicExch(int* target, int value) {
    const int old = *target;
    *target = value;
    return old;
}

inline bool arrives_last(unsigned* counter, unsigned count) { return !(*counter = (*counter + 1) % count); }
inline unsigned add_in_order(unsigned* word, unsigned amount) { return atomicAdd(word, amount); }
inline unsigned compare_and_swap(unsigned* word, unsigned expected, unsigned wanted) {
    return atomicAdd(word, *word == expected ? wanted - expected : 0);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = 1ull * high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}

#define CUDAEP_MATH(name, parameters, ...)                                            \
    inline float name parameters(float) { return __builtin_##name##f(__VA_ARGS__); }  \
    inline double name parameters(double) { return __builtin_##name(__VA_ARGS__); }
#define CUDAEP_X(T) (T x)
#define CUDAEP_XY(T) (T x, T y)
#define CUDAEP_XYZ(T) (T x, T y, T z)
#define CUDAEP_UNARY(name) CUDAEP_MATH(name, CUDAEP_X, x)
#define CUDAEP_BINARY(name) CUDAEP_MATH(name, CUDAEP_XY, x, y)

CUDAEP_UNARY(exp) CUDAEP_UNARY(expm1) CUDAEP_UNARY(log) CUDAEP_UNARY(log1p) CUDAEP_UNARY(sqrt)
CUDAEP_UNARY(erf) CUDAEP_UNARY(erfc)
CUDAEP_UNARY(sin) CUDAEP_UNARY(cos) CUDAEP_UNARY(tan) CUDAEP_UNARY(asin) CUDAEP_UNARY(acos) CUDAEP_UNARY(atan)
CUDAEP_UNARY(sinh) CUDAEP_UNARY(cosh) CUDAEP_UNARY(tanh) CUDAEP_UNARY(asinh) CUDAEP_UNARY(acosh) CUDAEP_UNARY(atanh)
CUDAEP_UNARY(floor) CUDAEP_UNARY(ceil) CUDAEP_UNARY(rint) CUDAEP_UNARY(trunc) CUDAEP_UNARY(fabs)
CUDAEP_BINARY(pow) CUDAEP_BINARY(fmod) CUDAEP_BINARY(fmax) CUDAEP_BINARY(fmin) CUDAEP_BINARY(copysign)
CUDAEP_MATH(fma, CUDAEP_XYZ, x, y, z)

inline float __fsub_rn(float a, float b) { return a - b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

// CUDA's min and max of floats are fmin and fmax: a NaN loses.
template <class A, class B> inline auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> inline auto max(A a, B b) { return b > a || a != a ? b : a; }

namespace detail {
inline float flush_subnormal(float x) { return fabs(x) < 0x1p-126f ? copysign(0.f, x) : x; }

inline float f16_value(unsigned short bits) {
    const unsigned magnitude = bits & 0x7fff;
    const unsigned wide = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    const float x = magnitude < 0x400 ? magnitude * 0x1p-24f : __builtin_bit_cast(float, wide);
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, x) | (bits & 0x8000u) << 16);
}

inline unsigned short f16_bits(float x) {
    const unsigned sign = __builtin_bit_cast(unsigned, x) >> 16 & 0x8000;
    const unsigned wide = __builtin_bit_cast(unsigned, fabs(x));
    if (x != x) return 0x7fff;
    if (fabs(x) >= 65520.f) return sign | 0x7c00;
    if (fabs(x) < 0x1p-14f) return sign | unsigned(rint(fabs(x) * 0x1p24f));
    return sign | (wide - 0x38000000 + 0xfff + (wide >> 13 & 1)) >> 13;
}
}  // namespace detail

inline float fast_exp2(float x) { return detail::flush_subnormal(__builtin_exp2f(x)); }
inline float fast_reciprocal(float x) { return detail::flush_subnormal(1 / detail::flush_subnormal(x)); }

// The sanitizers' handlers. The first argument of each begins with a place in the source.
struct CudaepPlace { const char* file; unsigned line; };
#define CUDAEP_HANDLER(check, what, ...)                                                             \
    extern "C" CUDAEP_HIDDEN void __ubsan_handle_##check##_abort(void* at, __VA_ARGS__) {            \
        cudaep_fail(what, static_cast<CudaepPlace*>(at)->file, static_cast<CudaepPlace*>(at)->line); \
    }
CUDAEP_HANDLER(type_mismatch_v1, "misaligned access", void*)
CUDAEP_HANDLER(out_of_bounds, "array index out of bounds", void*)
CUDAEP_HANDLER(divrem_overflow, "integer division by zero", void*, void*)

template <auto kernel> struct CudaepEntry;
template <class... Parameters, void (*kernel)(Parameters...)> struct CudaepEntry<kernel> {
    static_assert(((sizeof(Parameters) == 8 || sizeof(Parameters) == 128) && ...),
                  "every parameter of a kernel must have 64 bits, or be a tensor map");
    static constexpr unsigned parameters = (0 + ... + sizeof(Parameters)) / 8;

    // Braces evaluate from left to right, which a function call does not promise.
    struct Call { __forceinline__ Call(Parameters... arguments) { kernel(arguments...); } };
    static void run(const long long* arguments) { Call{((const Parameters*)(arguments += sizeof(Parameters) / 8))[-1]...}; }
};

// The linker's bounds of the statics that have no initializer.
extern "C" CUDAEP_HIDDEN char __bss_start[], _end[];

#define CUDAEP_ENTRY(name)                   \
    CUDAEP_EXPORT CudaepKernel cudaep_kernel; \
    CudaepKernel cudaep_kernel = {CudaepEntry<name>::run, CudaepEntry<name>::parameters, __bss_start, _end};
