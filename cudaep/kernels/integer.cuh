// What products of 8-bit integers are written with. Operands lie over the lanes as in mma.cuh, four to a word.
#pragma once

#include "mma.cuh"
#include "rows.cuh"

#ifndef CUDAEP_EMULATOR

// sums[16, 8] += left[16, 32] * right[32, 8], wrapping around.
template <class L, class R>
__device__ void integer_mma(u32* sums, const u32* left, const u32* right);

#if __CUDA_ARCH__ >= 800
#define CUDAEP_INTEGER_MMA_STEPS(TYPES)                                        \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." TYPES ".s32 "        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])  \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
#else
#define CUDAEP_INTEGER_MMA_STEPS(TYPES)                                                                 \
    EACH(i, 4)                                                                                          \
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." TYPES ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
                 : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1]) : "r"(left[i]), "r"(right[i / 2]))
#endif
#define CUDAEP_INTEGER_MMA(L, R, TYPES)                                                               \
    template <>                                                                                       \
    __device__ __forceinline__ void integer_mma<L, R>(u32* sums, const u32* left, const u32* right) { \
        CUDAEP_INTEGER_MMA_STEPS(TYPES);                                                              \
    }
CUDAEP_INTEGER_MMA(u8, u8, "u8.u8")
CUDAEP_INTEGER_MMA(u8, i8, "u8.s8")
CUDAEP_INTEGER_MMA(i8, u8, "s8.u8")
CUDAEP_INTEGER_MMA(i8, i8, "s8.s8")

template <class T>
__device__ __forceinline__ u32 add_bytes(u32 sum, u32 word) {
    if constexpr (is_signed_integer<T>) asm("dp4a.s32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    else asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    return sum;
}

#else

template <class L, class R>
void integer_mma(u32* sums, const u32* left, const u32* right) {
    struct Lane { L left[4][4]; R right[2][4]; } mine;
    memcpy(mine.left, left, 16), memcpy(mine.right, right, 8);
    const Lane* lanes = warp_exchange(mine);
    for (int i = 0; i < 4; ++i) {
        const Lane *row = lanes + threadIdx.x % 32 / 4 * 4, *column = lanes + (threadIdx.x % 4 * 2 + i % 2) * 4;
        for (int word = 0; word < 8; ++word)
            for (int j = 0; j < 4; ++j)
                sums[i] += row[word % 4].left[word / 4 * 2 + i / 2][j] * column[word % 4].right[word / 4][j];
    }
}

template <class T>
u32 add_bytes(u32 sum, u32 word) { return sum + T(word) + T(word >> 8) + T(word >> 16) + T(word >> 24); }

#endif

// As `copy_async`, for 4, 8 or 16 bytes.
template <int BYTES>
__device__ __forceinline__ void copy_unit(void* target, const void* source) {
    if constexpr (BYTES == 16) {
        copy_async(target, source, true);
    } else {
#if __CUDA_ARCH__ >= 800 && !defined(CUDAEP_EMULATOR)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_offset(target)), "l"(source), "n"(BYTES)
                     : "memory");
#else
        store((u8*)target, load<BYTES>((const u8*)source));
#endif
    }
}

// A thread finishes this many neighbouring features at once. Unless they are WHOLE and aligned, `count` are real.
constexpr int LANES = 8;

template <bool WHOLE, class T>
__device__ __forceinline__ Pack<T, LANES> read_lanes(const T* first, i64 stride, int count) {
    if constexpr (WHOLE) return load<LANES>(first);
    Pack<T, LANES> lanes;
    EACH(l, LANES) lanes.v[l] = first[l < count ? l * stride : 0];
    return lanes;
}

template <bool WHOLE, class T>
__device__ __forceinline__ void write_lanes(T* first, i64 stride, int count, const Pack<T, LANES>& lanes) {
    if constexpr (WHOLE) store(first, lanes);
    else EACH(l, LANES) if (l < count) first[l * stride] = lanes.v[l];
}
