// Arithmetic on two narrow floats in a word, and a hint to the L2 cache. Each has a twin for the emulator.
#pragma once
#include "primitives.cuh"

// a * b + c, rounded once.
template <class T> __device__ __forceinline__ u32 fma_pairs(u32 a, u32 b, u32 c) {
#ifdef CUDAEP_EMULATOR
    const auto x = bit_cast<Pack<T, 2>>(a), y = bit_cast<Pack<T, 2>>(b), z = bit_cast<Pack<T, 2>>(c);
    Pack<T, 2> result;
    for (int i = 0; i < 2; ++i)
        result.v[i] = convert<T>(convert<f64>(x.v[i]) * convert<f64>(y.v[i]) + convert<f64>(z.v[i]));
    return bit_cast<u32>(result);
#else
    if constexpr (detail::same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
#endif
}

// (word & mask) | bits as one instruction. Left to itself, the compiler spends one on each constant.
__device__ __forceinline__ u32 mask_and_set(u32 word, u32 mask, u32 bits) {
#ifdef CUDAEP_EMULATOR
    return (word & mask) | bits;
#else
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
#endif
}

// Both the address and the count are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2(const void* source, u32 nbytes) {
#if __CUDA_ARCH__ >= 900 && !defined(CUDAEP_EMULATOR)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(nbytes) : "memory");
#endif
}
