// What products of 8-bit integers are written with. Operands lie over the lanes as in mma.cuh, four to a word.
#pragma once

#include "rows.cuh"
#include "wgmma.cuh"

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

// Hopper's sums[64, 128] += left[64, 32] * right[32, 128], as in wgmma.cuh. Both tiles have the depth along their rows.
#define CUDAEP_WORDS_4(n) "+r"(sums[n][0]), "+r"(sums[n][1]), "+r"(sums[n][2]), "+r"(sums[n][3])
#define CUDAEP_WORDS_16(n) CUDAEP_WORDS_4(n), CUDAEP_WORDS_4(n + 1), CUDAEP_WORDS_4(n + 2), CUDAEP_WORDS_4(n + 3)
#define CUDAEP_INTEGER_WGMMA(LEFT, RIGHT, TYPES)                                                          \
    if constexpr (detail::same<L, LEFT> && detail::same<R, RIGHT>)                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32." TYPES " {" CUDAEP_NAMES_128 "}, %64, %65, 1;" \
                 : CUDAEP_WORDS_16(0), CUDAEP_WORDS_16(4), CUDAEP_WORDS_16(8), CUDAEP_WORDS_16(12)        \
                 : "l"(left), "l"(right))

template <class L, class R>
__device__ __forceinline__ void start_integer_product(u32 (&sums)[16][4], u64 left, u64 right) {
    CUDAEP_INTEGER_WGMMA(u8, u8, "u8.u8");
    CUDAEP_INTEGER_WGMMA(u8, i8, "u8.s8");
    CUDAEP_INTEGER_WGMMA(i8, u8, "s8.u8");
    CUDAEP_INTEGER_WGMMA(i8, i8, "s8.s8");
}

template <int TILES>
__device__ __forceinline__ void wait_for_integer_products(u32 (&sums)[TILES][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    detail::pin(sums);
}

#else

template <class L, class R>
void start_integer_product(u32 (&sums)[16][4], u64 left, u64 right) {
    const u32 row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int i = 0; i < 64; ++i) {
        f32 lefts[32], rights[32];
        detail::read_described<L>(lefts, left, true, row + i % 4 / 2 * 8);
        detail::read_described<R>(rights, right, true, column + i / 4 * 8 + i % 2);
        for (int depth = 0; depth < 32; ++depth) sums[i / 4][i % 4] += i32(lefts[depth] * rights[depth]);
    }
}

template <int TILES> void wait_for_integer_products(u32 (&)[TILES][4]) {}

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

// A thread finishes LANES features at once, in runs of RUN neighbours. Four threads' runs lie side by side, so that
// they fill whole sectors. Features from `count` on do not exist. WHOLE runs are aligned, and exist or not as one.
constexpr int LANES = 8;

__device__ __forceinline__ int lane_feature(int lane) { return lane / RUN * 4 * RUN + lane % RUN; }

template <bool WHOLE, class T>
__device__ __forceinline__ Pack<T, LANES> read_lanes(const T* first, i64 stride, int count) {
    constexpr int N = WHOLE ? RUN : 1;
    Pack<Pack<T, N>, LANES / N> runs;
    EACH(i, LANES / N) runs.v[i] = load<N>(first + (lane_feature(i * N) < count ? lane_feature(i * N) * stride : 0));
    return bit_cast<Pack<T, LANES>>(runs);
}

template <bool WHOLE, class T>
__device__ __forceinline__ void write_lanes(T* first, i64 stride, int count, const Pack<T, LANES>& lanes) {
    constexpr int N = WHOLE ? RUN : 1;
    const auto runs = bit_cast<Pack<Pack<T, N>, LANES / N>>(lanes);
    EACH(i, LANES / N) if (lane_feature(i * N) < count) store(first + lane_feature(i * N) * stride, runs.v[i]);
}
