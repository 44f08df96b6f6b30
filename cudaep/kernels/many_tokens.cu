// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for tens of tokens, where cuBLASLt cannot read the
// weights: quantized and packed ones. Raw ones that could be packed run here too, so that both give the same bits.
//
// A block has TOKENS tokens, and each of its warps FEATURE_TILES times 16 features of each of w's PARTS matrices.
// Weights go straight to registers, and tokens through a ring in shared memory, both AHEAD steps before their use.
// With SPLITS, as many blocks share the depth. Their sums are given as those of SPLITS * tokens tokens.

#include "wgmma.cuh"

constexpr bool WARPGROUPS = __CUDA_ARCH__ == 900 && sizeof(T) == 2;
constexpr int THREADS = 32 * WARPS, ROW_TILES = PARTS * FEATURE_TILES, TOKEN_TILES = TOKENS / 8;
constexpr int SHARE = (ALL_STEPS + SPLITS - 1) / SPLITS;
constexpr int LANE_WORDS = PIECES * PIECE_WORDS, PRODUCTS = LANE_WORDS / 2;  // of a row in a step
static_assert(AHEAD % 2 == 0, "the operands of products that still run need registers of their own");

// Besides those on their way, the ring has the tokens of this step and of the last, whose products may still run.
constexpr int SLOTS = AHEAD + 1 + WARPGROUPS;
using Slot = T[TOKENS][STEP_DEPTH];
static_assert(SLOTS * sizeof(Slot) <= SHARED_BYTES, "product_tiles.py counts shared memory differently");

using Lefts = u32[ROW_TILES * PRODUCTS][4];
using Sums = f32[ROW_TILES][TOKEN_TILES][4];

// A lane reads neighbouring words of a row, and tensor cores give it every fourth. So the tokens' words change places
// on their way to shared memory: a lane's n-th word meets its own word of chunk n.
__device__ __forceinline__ void fetch_tokens(Slot& slot, const T* x, i64 x_stride, int tokens, int step) {
    constexpr int RUN = QUANTIZED ? LANE_WORDS : 4, PER = 4 / sizeof(T);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int line = 0; line < LANE_WORDS / 8; ++line) {
        const u32 n = 8 * line + lane / 4, depth = step * STEP_DEPTH + ((n / RUN * 4 + lane % 4) * RUN + n % RUN) * PER;
        const T* source = x + warp * x_stride + depth;
#pragma unroll
        for (int first = 0; first < TOKENS; first += WARPS, source += WARPS * x_stride)
            if (first < tokens - int(warp))
                copy_word_async(place_in(slot + first / 8 * 8, first % 8 + warp, (32 * line + lane) * PER), source,
                                DEPTH % STEP_DEPTH == 0 || depth < DEPTH);
    }
}

// The left operands of one row tile's products, with each word's elements as they lie in the row.
__device__ __forceinline__ void expand(u32 (*lefts)[4], const Step& step) {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) {
        const Piece piece = step.piece(i % 2, i / 2);
#pragma unroll
        for (int j = 0; j < PIECE_WORDS; ++j) {
            const int n = i / 2 * PIECE_WORDS + j, pair = 2 * j % PIECE_WORDS;
            lefts[n / 2][n % 2 * 2 + i % 2] =
                PAIRS_APART ? halves(piece.v[pair], piece.v[pair + 1], 2 * j >= PIECE_WORDS) : piece.v[j];
        }
    }
}

template <bool GROUPED = WARPGROUPS>
__device__ __forceinline__ void multiply(Sums& sums, Lefts& lefts, Slot& slot, int tokens) {
    if constexpr (GROUPED) {
        const Descriptor x(slot);
        open_products(lefts);
#pragma unroll
        for (int i = 0; i < PRODUCTS * ROW_TILES; ++i) {
            const int m = i % ROW_TILES, product = i / ROW_TILES;
            start_product<T, true>(sums[m], lefts[m * PRODUCTS + product], x.at(0, 16 * product));
        }
        commit_products();
        wait_for_earlier_products();
    } else {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n += 2) {
            if (n % 4 == 0 && 8 * n >= tokens) break;
            Sum pair[2 * ROW_TILES];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i) pair[i] = Sum(sums[i / 2][n + i % 2]);
#pragma unroll
            for (int product = 0; product < PRODUCTS; ++product) {
                u32 words[4];
                const u32 column = (2 * product + lane / 8 % 2) * (16 / sizeof(T));
                load_matrices(words, place_in(slot + 8 * n, lane / 16 * 8 + lane % 8, column));
#pragma unroll
                for (int i = 0; i < 2 * ROW_TILES; ++i)
                    pair[i].add(Left(lefts[i / 2 * PRODUCTS + product]), Right(words + i % 2 * 2));
            }
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i) pair[i].read(sums[i / 2][n + i % 2]);
        }
    }
}

// Element i of a lane's sums is feature lane / 4 + 8 * (i / 2) and token 2 * (lane % 4) + i % 2. The operands of
// BATCH results are asked for together, since a store keeps the compiler from reading ahead.
__device__ __forceinline__ void finish(const Epilogue& epilogue, const Sums& sums, i64 first_token, int tokens, int first) {
    constexpr int BATCH = 16;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int start = 0; start < FEATURE_TILES * TOKEN_TILES * 4; start += BATCH) {
        Epilogue::Operands operands[BATCH];
#pragma unroll
        for (int turn = 0; turn < 2 * BATCH; ++turn) {
            const int result = start + turn % BATCH, i = result % 4, n = result / 4 % TOKEN_TILES, m = result / 4 / TOKEN_TILES;
            const int token = 8 * n + lane % 4 * 2 + i % 2, feature = first + 16 * m + i / 2 * 8 + lane / 4;
            if (token >= tokens || (FEATURES % (16 * FEATURE_TILES * WARPS) && feature >= FEATURES)) continue;
            f32 own[PARTS];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) own[part] = sums[m * PARTS + part][n][i];
            if (turn < BATCH) operands[turn] = epilogue.fetch(first_token + token, feature);
            else epilogue.finish(operands[turn - BATCH], own, first_token + token, feature);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
many_tokens(i64 all_tokens, const T* x, i64 x_stride, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    // Blocks of the same weights are neighbours, so that all but the first find them in the L2 cache.
    const u32 token_tiles = MOST_TOKENS <= TOKENS ? 1 : u32(all_tokens + TOKENS - 1) / TOKENS, tile = blockIdx.x / token_tiles;
    const int first_token = blockIdx.x % token_tiles * TOKENS, tokens = min(int(all_tokens) - first_token, TOKENS);
    const int split = tile % SPLITS, first = split * SHARE, steps = ALL_STEPS % SPLITS ? min(SHARE, ALL_STEPS - first) : SHARE;
    const int feature = (tile / SPLITS * WARPS + threadIdx.x / 32) * 16 * FEATURE_TILES;

    const Planes w = {codes, scales, zeros};
    const auto fetch = [&](int step, int m) {
        const int own = min(feature + m / PARTS * 16, (FEATURES - 1) / 16 * 16);  // spare warps repeat the last rows
        return Step::fetch(w, m % PARTS, own, first, step, DEPTH % STEP_DEPTH);
    };
    Step ring[AHEAD][ROW_TILES];
#pragma unroll
    for (int i = 0; i < AHEAD * ROW_TILES; ++i)
        if (i / ROW_TILES < steps) ring[i / ROW_TILES][i % ROW_TILES] = fetch(i / ROW_TILES, i % ROW_TILES);

    wait_for_inputs();
    Slot* const slots = (Slot*)swizzled_shared();
    const auto queue = [&](int step) {
        if (step < steps) fetch_tokens(slots[u32(step) % SLOTS], x + first_token * x_stride, x_stride, tokens, first + step);
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < AHEAD; ++step) queue(step);

    Sums sums = {};
#pragma unroll 1
    for (int round = 0; round < steps; round += AHEAD) {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const int step = round + i;
            if ((ALL_STEPS % SPLITS || SHARE % AHEAD) && step >= steps) break;
            Lefts lefts;
#pragma unroll
            for (int m = 0; m < ROW_TILES; ++m) {
                expand(lefts + m * PRODUCTS, ring[i][m].unpacked(w));
                if (step + AHEAD < steps) ring[i][m] = fetch(step + AHEAD, m);
            }
            wait_for_copies<AHEAD - 1>();
            if constexpr (WARPGROUPS) publish_tiles();
            __syncthreads();
            multiply(sums, lefts, slots[u32(step) % SLOTS], tokens);
            queue(step + AHEAD);
        }
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
        if constexpr (WARPGROUPS) wait_for_products(sums[m]);
    finish(EPILOGUE, sums, split * all_tokens + first_token, tokens, feature);
}
