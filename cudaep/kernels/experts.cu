// Multiplies each of `count` rows by the matrix of the expert that it chose. One kernel gathers the rows of each
// expert into tiles of up to ROWS, and the other multiplies tiles, so an expert that nobody chose is never read.
#include "mma.cuh"

#ifndef BITS
// Each tile gets its expert, or -1 if it is not needed, and then its rows, with -1 behind the last. Which of its expert's
// places a row gets depends on the order of threads, and changes no bit of its product.
extern "C" __global__ void __launch_bounds__(THREADS) group_rows(const i64* choices, int* table, i64 count, i64 tiles) {
    __shared__ u32 places[EXPERTS];
    start_next_kernel();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) places[expert] = 0;
    wait_for_inputs();
    for (i64 i = threadIdx.x; i < tiles * (ROWS + 1); i += THREADS) table[i] = -1;
    __syncthreads();
    for (i64 row = threadIdx.x; row < count; row += THREADS) atomicAdd(places + choices[row], 1u);
    __syncthreads();
    for (u32 expert = threadIdx.x, before = 0; expert - threadIdx.x < EXPERTS; expert += THREADS) {
        u32 total = expert < EXPERTS ? (places[expert] + ROWS - 1) / ROWS : 0;
        const u32 first = before + scan_team<THREADS>(total, 0u, [](u32 a, u32 b) { return a + b; });
        if (expert < EXPERTS) places[expert] = first * ROWS;
        before += total;
    }
    __syncthreads();
    for (i64 row = threadIdx.x; row < count; row += THREADS) {
        const u32 place = atomicAdd(places + choices[row], 1u);
        int* tile = table + i64(place / ROWS) * (ROWS + 1);
        if (place % ROWS == 0) tile[0] = choices[row];
        tile[1 + place % ROWS] = row;
    }
}

#else
// A lane reads UNIT neighbouring weights at once, and the same stretch of the rows: the tensor cores may take the
// depth in any order, if it is the same for both. The warps of a block share the depth.
constexpr int WARPS = THREADS / 32, WORDS = UNIT * sizeof(ELEMENT) / 4, STORED_WORDS = UNIT * BITS / 32;
constexpr bool SPLIT = sizeof(ELEMENT) == 4;
using Unit = Pack<u32, WORDS>;

// Scales come for each BLOCK of a feature's weights. Zero points are packed like the weights: along the blocks where
// ZEROS is 1, and along the features where it is 2.
__device__ __forceinline__ Unit weights_at(const u32* weights, const SCALE* scales, const u8* zeros, i64 expert,
                                           int feature, int depth) {
    const i64 line = expert * FEATURES + feature;
    const auto stored = load<STORED_WORDS>(weights + line * (i64(DEPTH) * BITS / 32) + depth / UNIT * STORED_WORDS);
#if BITS > 8
    return stored;
#else
    constexpr u32 MASK = (1 << BITS) - 1, PER_BYTE = 8 / BITS, PER_WORD = 32 / BITS, BLOCKS = DEPTH / BLOCK;
    constexpr u32 LOW_BITS_COUNT = 0x4b000000;  // 2^23, where floats are 1 apart
    const u32 index = ZEROS == 2 ? feature : depth / BLOCK, length = ZEROS == 2 ? FEATURES : BLOCKS;
    const u8* row = zeros + (ZEROS == 2 ? expert : line) * ((length + PER_BYTE - 1) / PER_BYTE);
    const u32 zero = ZEROS ? row[index / PER_BYTE] >> index % PER_BYTE * BITS & MASK : 1 << (BITS - 1);
    const f32 scale = convert<f32>(scales[line * BLOCKS + depth / BLOCK]), bias = bit_cast<f32>(LOW_BITS_COUNT | zero);
    f32 values[UNIT];
    EACH(i, UNIT) {
        const u32 code = stored.v[i / PER_WORD] >> i % PER_WORD * BITS & MASK;
        values[i] = (bit_cast<f32>(LOW_BITS_COUNT | code) - bias) * scale;
    }
    return bit_cast<Unit>(narrow<ELEMENT>(values));
#endif
}

// `share` neighbouring rows have the same input. A block takes 16 * SLABS features of one tile.
extern "C" __global__ void __launch_bounds__(THREADS)
expert_products(ELEMENT* y, const ELEMENT* x, const int* table, const u32* weights, const SCALE* scales, const u8* zeros,
                i64 share) {
    constexpr int OCTETS = ROWS / 8, ACROSS = (FEATURES + 16 * SLABS - 1) / (16 * SLABS), STEP = 4 * UNIT * WARPS;
    __shared__ f32 partial[WARPS][ROWS][16 * SLABS + 4];
    start_next_kernel();
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const int first = blockIdx.x % ACROSS * 16 * SLABS;
    const int* tile = table + i64(blockIdx.x / ACROSS) * (ROWS + 1);
    wait_for_inputs();
    const int expert = tile[0];
    if (expert < 0) return;
    const u32* inputs[OCTETS];
    EACH(o, OCTETS) inputs[o] = reinterpret_cast<const u32*>(x + i64(max(tile[1 + 8 * o + group], 0) / int(share)) * DEPTH);
    f32 sums[SLABS][OCTETS][4] = {};
#pragma unroll(ROWS == 8 ? 4 : 1)
    for (int start = 0; start < DEPTH; start += STEP) {
        const bool inside = start + (4 * warp + member) * UNIT < DEPTH;
        const int depth = inside ? start + (4 * warp + member) * UNIT : 0;
        Unit left[SLABS][2], right[OCTETS];
        EACH(s, SLABS) EACH(half, 2) {
            left[s][half] = weights_at(weights, scales, zeros, expert, min(first + 16 * s + 8 * half + group, FEATURES - 1), depth);
            if (DEPTH % STEP && !inside) left[s][half] = {};
        }
        EACH(o, OCTETS) right[o] = DEPTH % STEP == 0 || inside ? load<WORDS>(inputs[o] + depth / UNIT * WORDS) : Unit{};
        EACH(s, SLABS) EACH(o, OCTETS) {
            ProductSum<ELEMENT, SPLIT> sum(sums[s][o]);
            EACH(i, WORDS / 2) {
                const u32 words[4] = {left[s][0].v[2 * i], left[s][1].v[2 * i], left[s][0].v[2 * i + 1], left[s][1].v[2 * i + 1]};
                sum.add(LeftOperand<ELEMENT, SPLIT>(words), RightOperand<ELEMENT, SPLIT>(right[o].v + 2 * i));
            }
            sum.read(sums[s][o]);
        }
    }
    EACH(s, SLABS) EACH(o, OCTETS) EACH(i, 4) partial[warp][8 * o + 2 * member + i % 2][16 * s + 8 * (i / 2) + group] = sums[s][o][i];
    __syncthreads();
    for (int place = threadIdx.x; place < ROWS * 16 * SLABS; place += THREADS) {
        const int slot = place / (16 * SLABS), column = place % (16 * SLABS), row = tile[1 + slot];
        f32 sum = 0;
        EACH(w, WARPS) sum += partial[w][slot][column];
        if (row >= 0 && first + column < FEATURES) y[i64(row) * FEATURES + first + column] = convert<ELEMENT>(sum);
    }
}
#endif
