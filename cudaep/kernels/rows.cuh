// What generated kernels share.
#pragma once
#include "scalar.cuh"

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

// A bad index is clamped so that nothing stray is read. The host finds one of them in `fault` at its next wait: the
// code in the low 20 bits, and the index above them. Checking has no branch, so loads stay in flight together.
struct IndexCheck {
    i64 bad_index = 0;
    i32 bad_code = 0;

    __device__ __forceinline__ i64 operator()(i64 index, i64 size, i32 code) {
        const i64 counted = index + (index >> 63 & size);
        const bool good = u64(counted) < u64(size);
        bad_index = good ? bad_index : index;
        bad_code = good ? bad_code : code;
        return good ? counted : 0;
    }

    __device__ __forceinline__ void report(volatile i64* fault) const {
        constexpr i64 most = (1ll << 43) - 1;
        if (!bad_code || *fault) return;
        *fault = smaller(larger(bad_index, -most), most) * (1 << 20) + bad_code;
        flush_to_host();
    }
};

__device__ __forceinline__ i64 checked_index(i64 index, i64 size, volatile i64* fault, i64 code) {
    IndexCheck check;
    index = check(index, size, code);
    check.report(fault);
    return index;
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
        // Past a few warps, the members within a warp each take a share of them, and shuffle again.
        constexpr int SHARES = WARPS <= 4 || WARPS & (WARPS - 1) ? 1 : WARPS < 32 / SPACING ? WARPS : 32 / SPACING;
        area += threadIdx.x / SPACING % SHARES * N * SPACING;
        EACH(i, N) {
            values[i] = area[i * SPACING];
            EACH(k, WARPS / SHARES - 1) values[i] = combine(values[i], area[((k + 1) * SHARES * N + i) * SPACING]);
        }
#pragma unroll
        for (int mask = SPACING; mask < SHARES * SPACING; mask *= 2)
            EACH(i, N) values[i] = combine(values[i], shuffle_xor(values[i], mask));
        __syncthreads();
    }
}

// Gives what the members before this one hold, and turns `total` from its own into that of them all. A team that
// spans warps spans the whole block.
template <int TEAM, class T, class Combine> __device__ __forceinline__ T scan_team(T& total, T neutral, Combine combine) {
    T before = neutral;
#pragma unroll
    for (int mask = 1; mask < (TEAM < 32 ? TEAM : 32); mask *= 2) {
        const T other = shuffle_xor(total, mask);
        if (threadIdx.x & mask) before = combine(other, before);
        total = threadIdx.x & mask ? combine(other, total) : combine(total, other);
    }
    if constexpr (TEAM > 32) {
        T* warps = exchange_area<T, TEAM / 32>();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
        __syncthreads();
        total = neutral;
        EACH(warp, TEAM / 32) {
            if (warp == threadIdx.x / 32) before = combine(total, before);
            total = combine(total, warps[warp]);
        }
        __syncthreads();
    }
    return before;
}
