// What generated kernels share.
#pragma once
#include "scalar.cuh"

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

// A bad index is clamped so that nothing stray is read. The host finds the first one in `fault` at its next
// wait: the code in the low 20 bits, and the index above them.
__device__ __forceinline__ i64 checked_index(i64 index, i64 size, volatile i64* fault, i64 code) {
    if (index >= -size && index < size) return index < 0 ? index + size : index;
    constexpr i64 most = (1ll << 43) - 1;
    if (!*fault) *fault = smaller(larger(index, -most), most) * (1 << 20) + code;
    return 0;
}

template <class T, int COUNT> __device__ __forceinline__ T* exchange_area() {
    __shared__ T area[COUNT];
    return area;
}

// Combines the values of TEAM threads that lie SPACING apart, in a fixed order, and gives the result to them all.
// A team that spans warps spans the whole block.
template <int TEAM, int SPACING, class T, int N, class Combine>
__device__ __forceinline__ void combine_team(T (&values)[N], Combine combine) {
    constexpr int SPAN = TEAM * SPACING;
#pragma unroll
    for (int mask = SPACING; mask < (SPAN < 32 ? SPAN : 32); mask *= 2)
        EACH(i, N) values[i] = combine(values[i], shuffle_xor(values[i], mask));
    if constexpr (TEAM > 1 && SPAN > 32) {
        constexpr int WARPS = SPAN / 32;
        T* area = exchange_area<T, WARPS * N * SPACING>() + threadIdx.x % SPACING;
        if (threadIdx.x % 32 < SPACING) EACH(i, N) area[(threadIdx.x / 32 * N + i) * SPACING] = values[i];
        __syncthreads();
        EACH(i, N) {
            values[i] = area[i * SPACING];
            EACH(warp, WARPS - 1) values[i] = combine(values[i], area[((warp + 1) * N + i) * SPACING]);
        }
        __syncthreads();
    }
}
