// A warp's part of a convolution, by the products of mma.cuh.
#pragma once
#include "mma.cuh"
#include "rows.cuh"

// Adds STEPS products to each of the sums' tiles. `left(words, step, m)` reads the operand of 16 rows, and
// `right(words, step, n)` those of two tiles of 8 columns.
template <class T, bool SPLIT, int STEPS, int DOWN, int ACROSS, class Left, class Right>
__device__ __forceinline__ void add_steps(f32 (&sums)[DOWN][ACROSS][4], Left left, Right right) {
    u32 words[4];
    LeftOperand<T, SPLIT> rows[STEPS][DOWN];
    EACH(step, STEPS) EACH(m, DOWN) left(words, step, m), rows[step][m] = LeftOperand<T, SPLIT>(words);
    EACH(n, ACROSS / 2) {
        ProductSum<T, SPLIT> parts[DOWN][2];
        EACH(m, DOWN) EACH(half, 2) parts[m][half] = ProductSum<T, SPLIT>(sums[m][2 * n + half]);
        EACH(step, STEPS) {
            right(words, step, n);
            EACH(half, 2) {
                const RightOperand<T, SPLIT> columns(words + 2 * half);
                EACH(m, DOWN) parts[m][half].add(rows[step][m], columns);
            }
        }
        EACH(m, DOWN) EACH(half, 2) parts[m][half].read(sums[m][2 * n + half]);
    }
}
