// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for tens of tokens, where cuBLASLt cannot read the
// weights: quantized and packed ones. Raw ones that could be packed run here too, so that both give the same bits.
//
// A block has TOKENS tokens, and each of its warps FEATURE_TILES times 16 features of each of w's PARTS matrices.
// Both are asked for AHEAD steps before their use. Tokens come to shared memory, as arrange_tokens.cu left them. Weights
// come to registers, which is the least work, or are STAGED in shared memory, which keeps more of them on their way:
// in a loop, the assembler makes the use of one load wait for them all.
// With SPLITS, as many blocks share the depth. Their sums are given as those of SPLITS * tokens tokens.

#include "wgmma.cuh"

constexpr bool HOPPER = __CUDA_ARCH__ == 900, WARPGROUPS = HOPPER && sizeof(T) == 2;
constexpr int THREADS = 32 * WARPS, ROW_TILES = PARTS * FEATURE_TILES, TOKEN_TILES = TOKENS / 8;
constexpr int SHARE = (ALL_STEPS + SPLITS - 1) / SPLITS;
constexpr int PRODUCTS = LANE_WORDS / 2;  // of a row tile in a step

using Lefts = u32[ROW_TILES * PRODUCTS][4];
using Sums = f32[ROW_TILES][TOKEN_TILES][4];
using Slot = T[TOKENS][STEP_DEPTH];

// A step of a row tile that is not quantized. Each lane copies and reads its own chunks. Copies are
// faster into whole lines.
struct alignas(128) Staged {
    Pack<u32, 4> chunks[LANE_CHUNKS][32];
    Pack<u32, 2> header;

    __device__ __forceinline__ void fetch(const Source& from) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; ++i) copy_async(&chunks[i][lane], from.bytes(i), true);
        if (PACKED && lane < 2) copy_word_async(header.v + lane, from.header() + lane, true);
    }

    __device__ __forceinline__ Step read() const {
        Step step = {};
        if (PACKED) __syncwarp();
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; ++i) step.fetched(i) = load<4>(chunks[i][threadIdx.x % 32].v);
        if (PACKED) step.header = header;
        return step;
    }
};
static_assert(!STAGED || (!QUANTIZED && DEPTH % STEP_DEPTH == 0), "only whole tiles are staged");

// Besides those on their way, there are the tokens of this step, and of the last, whose products may still run.
constexpr int SLOTS = AHEAD + 1 + WARPGROUPS;
struct Shared {
    Slot slots[SLOTS];
    Arrival arrivals[SLOTS];
};
constexpr int STAGED_AT = (sizeof(Shared) + 127) / 128 * 128;
static_assert(STAGED_AT + STAGED * AHEAD * WARPS * ROW_TILES * sizeof(Staged) <= SHARED_BYTES,
              "product_tiles.py counts shared memory differently");

// The left operands of one row tile's products.
__device__ __forceinline__ void expand(u32 (*lefts)[4], const Step& step) {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) {
        const Piece piece = step.piece(i % 2, i / 2);
#pragma unroll
        for (int j = 0; j < PIECE_WORDS; ++j) lefts[(i / 2 * PIECE_WORDS + j) / 2][j % 2 * 2 + i % 2] = piece.v[j];
    }
}

template <bool GROUPED = WARPGROUPS, class Work>
__device__ __forceinline__ void multiply(Sums& sums, Lefts& lefts, Slot& slot, int tokens, Work meanwhile) {
    if constexpr (GROUPED) {
        const Descriptor x(slot);
        open_products(lefts);
#pragma unroll
        for (int i = 0; i < PRODUCTS * ROW_TILES; ++i) {
            const int m = i % ROW_TILES, product = i / ROW_TILES;
            start_product<T, true>(sums[m], lefts[m * PRODUCTS + product], x.at(0, 16 * product));
        }
        commit_products();
        meanwhile();
        wait_for_earlier_products();
    } else {
        meanwhile();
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
many_tokens(i64 all_tokens, const T* x, i64, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    // Blocks of the same weights are neighbours, so that all but the first find them in the L2 cache.
    const u32 token_tiles = MOST_TOKENS <= TOKENS ? 1 : u32(all_tokens + TOKENS - 1) / TOKENS, tile = blockIdx.x / token_tiles;
    const int first_token = blockIdx.x % token_tiles * TOKENS, tokens = min(int(all_tokens) - first_token, TOKENS);
    const int split = tile % SPLITS, first = split * SHARE, steps = ALL_STEPS % SPLITS ? min(SHARE, ALL_STEPS - first) : SHARE;
    const int feature = (tile / SPLITS * WARPS + threadIdx.x / 32) * 16 * FEATURE_TILES;

    Shared& shared = *(Shared*)swizzled_shared();
    if constexpr (HOPPER)
        if (threadIdx.x == 0) begin_arrivals(shared.arrivals);

    const Planes w = {codes, scales, zeros};
    const auto source = [&](int step, int m) {
        const int own = min(feature + m / PARTS * 16, (FEATURES - 1) / 16 * 16);  // spare warps repeat the last rows
        return Source{w, m % PARTS, own, u32(first), step};
    };
    const auto staged = [&](u32 step) {
        return (Staged*)(swizzled_shared() + STAGED_AT) + (step % AHEAD * WARPS + threadIdx.x / 32) * ROW_TILES;
    };
    const auto stage = [&](int step) {
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m)
            if (STAGED && step < steps) staged(step)[m].fetch(source(step, m));
    };
    // Two steps at least make a round, since one's left operands are read by its products while the next one's are made.
    constexpr int ROUND = STAGED ? 2 : AHEAD;
    static_assert(ROUND % 2 == 0);
    Step ring[ROUND][ROW_TILES];
    const auto fetch = [&](Step& target, int step, int m) {
        if (!STAGED && step < steps) target = Step::fetch(source(step, m), DEPTH % STEP_DEPTH);
    };
#pragma unroll
    for (int i = 0; i < ROUND * ROW_TILES; ++i) fetch(ring[i / ROW_TILES][i % ROW_TILES], i / ROW_TILES, i % ROW_TILES);

    const auto fetch_tokens = [&](int step) {
        const T* from = x + ((first + step) * ((all_tokens + 7) / 8 * 8) + first_token) * STEP_DEPTH;
        const u32 slot = u32(step) % SLOTS, bytes = step < steps ? (tokens + 7) / 8 * 8 * sizeof(shared.slots[0][0]) : 0;
        if (HOPPER && threadIdx.x == 0 && bytes) shared.arrivals[slot].copy(shared.slots + slot, from, bytes);
        for (u32 at = 16 * threadIdx.x; !HOPPER && at < bytes; at += 16 * THREADS)
            copy_async((u8*)(shared.slots + slot) + at, (const u8*)from + at, true);
    };
    // A thread's copies form a group for each step. Only on Hopper are the tokens not in it.
#pragma unroll 1
    for (int step = 0; step < STAGED * AHEAD; ++step) {
        stage(step);
        if (HOPPER) commit_copies();
    }
    wait_for_inputs();
#pragma unroll 1
    for (int step = 0; step < AHEAD; ++step) {
        fetch_tokens(step);
        if (!HOPPER) commit_copies();
    }

    Sums sums = {};
#pragma unroll 1
    for (int round = 0; round < steps; round += ROUND) {
#pragma unroll
        for (int i = 0; i < ROUND; ++i) {
            const int step = round + i;
            if ((ALL_STEPS % SPLITS || SHARE % ROUND) && step >= steps) break;
            if (STAGED || !HOPPER) wait_for_copies<AHEAD - 1>();
            Lefts lefts;
#pragma unroll
            for (int m = 0; m < ROW_TILES; ++m) {
                expand(lefts + m * PRODUCTS, (STAGED ? staged(step)[m].read() : ring[i][m]).unpacked(w));
                fetch(ring[i][m], step + AHEAD, m);
            }
            __syncthreads();
            if (HOPPER) shared.arrivals[u32(step) % SLOTS].wait(u32(step) / SLOTS);
            multiply(sums, lefts, shared.slots[u32(step) % SLOTS], tokens, [&] {
                stage(step + AHEAD), fetch_tokens(step + AHEAD);
                if (STAGED || !HOPPER) commit_copies();
            });
        }
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
        if constexpr (WARPGROUPS) wait_for_products(sums[m]);
    finish(EPILOGUE, sums, split * all_tokens + first_token, tokens, feature);
}
