// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for tens of tokens, where cuBLASLt cannot read the
// weights: quantized and packed ones. Raw ones that could be packed run here too, so that both give the same bits.
// It serves the cards and formats that warpgroup_product.cu does not.
//
// A block has TOKENS tokens, and each of its warps 16 features of each of w's PARTS matrices. Both are asked for AHEAD
// steps before their use. Tokens come to shared memory, as arrange_tokens.cu left them, and weights to registers.
// With SPLITS, as many blocks share the depth. Their sums are given as those of SPLITS * tokens tokens.

#include "wgmma.cuh"

constexpr int THREADS = 32 * WARPS, TOKEN_TILES = TOKENS / 8, SLOTS = AHEAD + 1;
constexpr int SHARE = (ALL_STEPS + SPLITS - 1) / SPLITS;
constexpr int PRODUCTS = LANE_WORDS / 2;  // of a part in a step

using Lefts = u32[PARTS * PRODUCTS][4];
using Sums = f32[PARTS][TOKEN_TILES][4];
using Slot = T[TOKENS][STEP_DEPTH];
static_assert(SLOTS * sizeof(Slot) == SHARED_BYTES, "many_tokens.py counts shared memory differently");

// The left operands of one part's products.
__device__ __forceinline__ void expand(u32 (*lefts)[4], const Step& step) {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) {
        const Piece piece = step.piece(i % 2, i / 2);
#pragma unroll
        for (int j = 0; j < PIECE_WORDS; ++j) lefts[(i / 2 * PIECE_WORDS + j) / 2][j % 2 * 2 + i % 2] = piece.v[j];
    }
}

__device__ __forceinline__ void multiply(Sums& sums, const Lefts& lefts, Slot& slot, int tokens) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n += 2) {
        if (n % 4 == 0 && 8 * n >= tokens) break;
        Sum pair[2 * PARTS];
        EACH(i, 2 * PARTS) pair[i] = Sum(sums[i / 2][n + i % 2]);
        EACH(product, PRODUCTS) {
            u32 words[4];
            const u32 column = (2 * product + lane / 8 % 2) * (16 / sizeof(T));
            load_matrices(words, place_in(slot + 8 * n, lane / 16 * 8 + lane % 8, column));
            EACH(i, 2 * PARTS) pair[i].add(Left(lefts[i / 2 * PRODUCTS + product]), Right(words + i % 2 * 2));
        }
        EACH(i, 2 * PARTS) pair[i].read(sums[i / 2][n + i % 2]);
    }
}

// Element i of a lane's sums is feature lane / 4 + 8 * (i / 2) and token 2 * (lane % 4) + i % 2. The operands of
// BATCH results are asked for together, since a store keeps the compiler from reading ahead.
__device__ __forceinline__ void finish(const Epilogue& epilogue, const Sums& sums, i64 token_of_sums, int tokens, int first) {
    constexpr int BATCH = 16;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int start = 0; start < TOKEN_TILES * 4; start += BATCH) {
        Epilogue::Operands operands[BATCH];
#pragma unroll
        for (int turn = 0; turn < 2 * BATCH; ++turn) {
            const int result = start + turn % BATCH, i = result % 4, n = result / 4;
            const int token = 8 * n + lane % 4 * 2 + i % 2, feature = first + i / 2 * 8 + lane / 4;
            if (token >= tokens || (FEATURES % (16 * WARPS) && feature >= FEATURES)) continue;
            f32 own[PARTS];
            EACH(part, PARTS) own[part] = sums[part][n][i];
            if (turn < BATCH) operands[turn] = epilogue.fetch(token_of_sums + token, feature);
            else epilogue.finish(operands[turn - BATCH], own, token_of_sums + token, feature);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
many_tokens(i64 tokens, const T* x, i64, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    const int split = blockIdx.x % SPLITS, first = split * SHARE, steps = ALL_STEPS % SPLITS ? min(SHARE, ALL_STEPS - first) : SHARE;
    const int feature = (blockIdx.x / SPLITS * WARPS + threadIdx.x / 32) * 16;
    Slot* slots = (Slot*)swizzled_shared();

    const Planes w = {codes, scales, zeros};
    Step ring[AHEAD][PARTS];
    const auto fetch = [&](Step& target, int step, int part) {
        const int own = min(feature, (FEATURES - 1) / 16 * 16);  // spare warps repeat the last rows
        if (step < steps) target = Step::fetch({w, part, own, u32(first), step}, DEPTH % STEP_DEPTH);
    };
    const auto fetch_tokens = [&](int step) {
        const u32 bytes = (tokens + 7) / 8 * 8 * sizeof(slots[0][0]);
        for (u32 at = 16 * threadIdx.x; step < steps && at < bytes; at += 16 * THREADS)
            copy_async((u8*)(slots + u32(step) % SLOTS) + at, (const u8*)x + (first + step) * bytes + at, true);
        commit_copies();
    };
    EACH(i, AHEAD * PARTS) fetch(ring[i / PARTS][i % PARTS], i / PARTS, i % PARTS);
    wait_for_inputs();
#pragma unroll 1
    for (int step = 0; step < AHEAD; ++step) fetch_tokens(step);

    Sums sums = {};
#pragma unroll 1
    for (int round = 0; round < steps; round += AHEAD) {
        EACH(i, AHEAD) {
            const int step = round + i;
            if ((ALL_STEPS % SPLITS || SHARE % AHEAD) && step >= steps) break;
            wait_for_copies<AHEAD - 1>();
            Lefts lefts;
            EACH(part, PARTS) {
                expand(lefts + part * PRODUCTS, ring[i][part].unpacked(w));
                fetch(ring[i][part], step + AHEAD, part);
            }
            __syncthreads();
            fetch_tokens(step + AHEAD);
            multiply(sums, lefts, slots[u32(step) % SLOTS], tokens);
        }
    }
    finish(EPILOGUE, sums, split * tokens, tokens, feature);
}
