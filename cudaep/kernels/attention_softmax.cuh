// The running softmax of a warp of attention.cu, for its ROW_TILES times 16 queries.
//
// In every fragment of sums, element i of a lane lies in row lane / 4 + 8 * (i / 2) and in column
// 2 * (lane % 4) + i % 2. So a lane has two rows of each 16, which it shares with three others.
#pragma once

#include "attention.cuh"

constexpr int VALUE_TILES = VALUE_SIZE / 8;

// One warp's softmax over the keys that it has seen so far.
struct alignas(16) Partial {
    f32 values[ROW_TILES][VALUE_TILES][4];  // weighted, and not yet divided by the total
    f32 peak[ROW_TILES][2];                 // never under LOWEST, so that -inf less the peak is no NaN
    f32 total[ROW_TILES][2];                // of this lane's columns alone
};

// Turns the scores into weights, and brings what was summed before to the new peak.
template <int TILES>
__device__ __forceinline__ void weigh(f32 (&scores)[ROW_TILES][TILES][4], Partial& partial) {
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        const int m = row / 2, half = row % 2;
        f32 peak = partial.peak[m][half];
#pragma unroll
        for (int n = 0; n < TILES; ++n) peak = fmax(peak, fmax(scores[m][n][2 * half], scores[m][n][2 * half + 1]));
        peak = fmax(peak, shuffle_xor(peak, 1));
        peak = fmax(peak, shuffle_xor(peak, 2));
        const f32 fade = fast_exp2((partial.peak[m][half] - peak) * RATE);
        f32 total = 0;  // a score of NaN or +inf makes it NaN for good
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            f32& weight = scores[m][i / 2][2 * half + i % 2];
            weight = fast_exp2((weight - peak) * RATE);
            total = i ? total + weight : weight;
        }
        partial.peak[m][half] = peak;
        partial.total[m][half] = partial.total[m][half] * fade + total;
#pragma unroll
        for (int i = 0; i < 2 * VALUE_TILES; ++i) partial.values[m][i / 2][2 * half + i % 2] *= fade;
    }
}

// The weights as one step's left operand. Sums of one product already lie as the next needs them, except
// that TF32 takes a lane's two columns as depths t and t + 4: v's rows are read to match.
template <int TILES>
__device__ __forceinline__ void pack(u32 (&words)[4], const f32 (&weights)[TILES][4], int step) {
    EACH(i, 4) {
        if constexpr (NARROW) {
            const f32* pair = &weights[2 * step + i / 2][i % 2 * 2];
            words[i] = bit_cast<u32>(narrow<T>({pair[0], pair[1]}));
        } else {
            words[i] = bit_cast<u32>(weights[step][i % 2 * 2 + i / 2]);
        }
    }
}

// Adds another warp's share of the keys.
__device__ __forceinline__ void merge(Partial& partial, const Partial& other) {
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        const int m = row / 2, half = row % 2;
        const f32 peak = fmax(partial.peak[m][half], other.peak[m][half]);
        const f32 ours = fast_exp2((partial.peak[m][half] - peak) * RATE);
        const f32 theirs = fast_exp2((other.peak[m][half] - peak) * RATE);
        partial.peak[m][half] = peak;
        partial.total[m][half] = partial.total[m][half] * ours + other.total[m][half] * theirs;
#pragma unroll
        for (int i = 0; i < 2 * VALUE_TILES; ++i) {
            f32& value = partial.values[m][i / 2][2 * half + i % 2];
            value = value * ours + other.values[m][i / 2][2 * half + i % 2] * theirs;
        }
    }
}
