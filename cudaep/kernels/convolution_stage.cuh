// What convolution_large.cu and convolution_patches.cu share. A warp has the sums of 16 tokens by COLUMNS filters, and a
// stage adds a line of the depth to them.
#pragma once
#include "wgmma.cuh"

constexpr int TILES = COLUMNS / 8, LINE = 128 / sizeof(T), CHUNK = 16 / sizeof(T);
constexpr int STRIP = COLUMNS < 32 ? COLUMNS : 32;  // the columns that a warp finishes at once

using Strip = f32[16][STRIP + 8];
using Line = T[LINE];

// Starts sums += left * (32 bytes of each line of `right`). Unless it `adds`, it overwrites the sums.
#if __CUDA_ARCH__ == 900

template <int COUNT>
__device__ __forceinline__ void multiply(f32 (&sums)[COUNT][4], const u32 (&left)[4], Line* right, int step, bool adds) {
    start_product<T, true>(sums, left, Descriptor<T, LINE>(right).at(0, 2 * step * CHUNK), adds);
}

#else

#define open_products(...)
#define commit_products()
#define wait_for_products(sums)
#define publish_tiles()

template <int COUNT, class Element>
__device__ __forceinline__ void multiply(f32 (&sums)[COUNT][4], const u32 (&left)[4], Element (*right)[LINE], int step,
                                         bool adds) {
    const int lane = threadIdx.x % 32;
    if (!adds) EACH(i, 4 * COUNT) sums[i / 4][i % 4] = 0;
    EACH(n, COUNT / 2) {
        u32 words[4];
        load_matrices(words, place_in(right, 16 * n + lane / 16 * 8 + lane % 8, (2 * step + lane / 8 % 2) * CHUNK));
        EACH(half, 2) mma<Element>(sums[2 * n + half], left, words + 2 * half);
    }
}

#endif

constexpr f32 LARGEST_TF32 = 0x1.ffcp127f;

// With SPLIT, a float32 is the sum of two TF32s, and three products give the accuracy of float32.
__device__ __forceinline__ u32 low_part(u32 word, u32 high) {
    return bit_cast<u32>(bit_cast<f32>(word) - bit_cast<f32>(high));
}

// Tensor cores truncate a float32 to TF32: with SPLIT they get the rest too, and otherwise it is rounded first. A thread
// treats COUNT chunks that lie APART.
template <int COUNT, int APART>
__device__ __forceinline__ void split_weights(f32* highs, f32* lows) {
    Pack<u32, 4> words[COUNT];
    f32 all_lows = 0;
    EACH(i, COUNT) words[i] = load<4>((u32*)highs + i * APART);
    EACH(i, COUNT) {
        for (u32& word : words[i].v) {
            word = round_to_tf32(SPLIT ? low_part(word, word & ~0x1fffu) : word);
            all_lows += bit_cast<f32>(word);
        }
        store<4>((u32*)(SPLIT ? lows : highs) + i * APART, words[i]);
    }
    // An infinite weight becomes its own low part. Its high part keeps the sign, for an infinite input.
#pragma unroll 1
    for (int i = 0; SPLIT && all_lows != all_lows && i < 4 * COUNT; ++i) {
        f32 &high = highs[i / 4 * APART + i % 4], &low = lows[i / 4 * APART + i % 4];
        if (low != low) low = high != high ? low : high, high = copysign(1.0f, high);
    }
}

// Adds one stage to `totals`. Lane i names the `row` that is its warp's (i % 16)-th. Tensor cores truncate as they add,
// which would bias a long sum, so with SPLIT each stage's is added outside them, and its small products come first.
template <int COUNT>
__device__ __forceinline__ void add_stage(f32 (&totals)[COUNT][4], Line* rows, u32 row, Line* columns, Line* lows) {
    u32 high[4][4];
    EACH(step, 4) load_matrices(high[step], place_in(rows, row, (2 * step + threadIdx.x % 32 / 16) * CHUNK));
    if constexpr (SPLIT) {
        f32 sums[COUNT][4];
        u32 small[4][2][4];
        EACH(step, 4) {
            EACH(i, 4) {
                // The high part stays finite, so an infinity or NaN is its own low part, and meets no other low part.
                const u32 word = high[step][i];
                const f32 finite = fmin(fmax(bit_cast<f32>(word), -LARGEST_TF32), LARGEST_TF32);
                small[step][1][i] = high[step][i] = round_to_tf32(bit_cast<u32>(finite));
                small[step][0][i] = low_part(word, high[step][i]);
            }
            open_products(small[step], (u32(&)[1][4])high[step]);
            multiply(sums, small[step][0], columns, step, step > 0);
            multiply(sums, small[step][1], lows, step, true);
            if (step == 3) EACH(each, 4) multiply(sums, high[each], columns, each, true);
            commit_products();
        }
        wait_for_products(sums);
        EACH(i, 4 * TILES) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    } else {
        if constexpr (sizeof(T) == 4) EACH(i, 16) high[i / 4][i % 4] = round_to_tf32(high[i / 4][i % 4]);
        open_products(totals, high);
        EACH(step, 4) multiply(totals, high[step], columns, step, true);
        commit_products();
        wait_for_products(totals);
    }
}

// Finishes the first `rows` by `columns` of a warp's sums, or else leaves them at `unfinished`, in rows of `features`.
// They go through shared memory, so that a lane has a whole vector of one token.
__device__ __forceinline__ void finish_rows(const f32 (&totals)[TILES][4], Strip& strip, const Epilogue& epilogue, Count token,
                                            int rows, u32 feature, u32 columns, f32* unfinished = nullptr, u32 features = 0) {
    constexpr int ACROSS = STRIP / VECTOR, DOWN = 32 / ACROSS, AT_ONCE = 16 / DOWN < 4 ? 16 / DOWN : 4;
    const int lane = threadIdx.x % 32, column = lane % ACROSS * VECTOR;
#pragma unroll 1
    for (u32 first = 0; first < min(u32(COLUMNS), columns); first += STRIP) {
        __syncwarp();
        EACH(which, COLUMNS / STRIP) if (which * STRIP == first) EACH(i, STRIP / 4) {
            const f32* pair = &totals[which * STRIP / 8 + i / 2][i % 2 * 2];
            store<2>(&strip[i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2], {pair[0], pair[1]});
        }
        __syncwarp();
        const u32 own = first + column;
#pragma unroll 1
        for (int top = lane / ACROSS; top < rows && own < columns; top += AT_ONCE * DOWN) {
            Epilogue::Operands operands[AT_ONCE];
            if (!unfinished) EACH(i, AT_ONCE) operands[i] = epilogue.fetch(token + min(top + i * DOWN, rows - 1), feature + own);
            EACH(i, AT_ONCE) {
                const int row = top + i * DOWN;
                if (row >= rows) break;
                const auto sums = load<VECTOR>(&strip[row][column]);
                if (unfinished) store<VECTOR>(unfinished + (row * features + own), sums);
                else epilogue.finish(operands[i], sums.v, token + row, feature + own);
            }
        }
    }
}
