// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T on sm_90, for plain weights and many tokens.
//
// A block takes every gridDim-th tile of the result. Two threads stream the tiles' operands through a ring in shared
// memory, a line of each row to a stage. TEAMS teams of TEAM_GROUPS warpgroups take the tiles in turn, so that one
// team's epilogue runs beside another's products. A warpgroup has ROW_TILES times 64 of its tile's tokens.
//
// With SPLIT, a float32 is the sum of two TF32s, and three products give the accuracy of float32. Tokens are split in
// registers. Tensor cores read only a weight's high part, and two more warps write the low parts beside them.
//
// The blocks of a CLUSTER have the same tokens, and take turns to copy them for all. That spares the L2 cache, which
// cannot feed a whole card of these tiles.
//
// With SPLITS, as many tiles share the depth. Their sums are given as those of SPLITS * tokens tokens.

#include "copy_engine.cuh"
#include "wgmma.cuh"

constexpr int TOGETHER = SHARERS<CLUSTER>, GROUPS = TEAMS * TEAM_GROUPS, THREADS = 128 * (GROUPS + 1), SPLITTERS = 64;
constexpr int TILE_TOKENS = 64 * ROW_TILES * TEAM_GROUPS, TILE_FEATURES = COLUMNS / PARTS, COLUMN_TILES = COLUMNS / 8;
constexpr int FEATURE_TILES = (FEATURES + TOGETHER * TILE_FEATURES - 1) / (TOGETHER * TILE_FEATURES);  // of a cluster
constexpr int LINE = 128 / sizeof(T), STEPS = 4, TILE_STAGES = (DEPTH + SPLITS * LINE - 1) / (SPLITS * LINE);
constexpr int SHARE = TILE_STAGES * LINE;  // of the depth

// A lane has two of each 8 columns of the sums. The weights' map deals out their rows so that it gets runs of RUN
// neighbouring features, and four lanes' runs make a stretch.
constexpr int STRETCH = 4 * RUN, STRETCHES = TILE_FEATURES / STRETCH, LANE_ROWS = 2 * ROW_TILES;
static_assert(TILE_FEATURES % STRETCH == 0 && (RUN == 2 || FEATURES % STRETCH == 0) && (FEATURES % RUN == 0 || FEATURES >= TILE_FEATURES));
static_assert(!SPLIT || TEAMS * ROW_TILES == 1, "two sets of sums leave no registers for more");

using Grid = Clusters<TOGETHER>;
using Registers = RegisterShares<GROUPS, RESIDENT_BLOCKS>;
using Slot = RingPlace<STAGES>;
using Sums = f32[ROW_TILES][COLUMN_TILES][4];

struct Stage {
    T x[TILE_TOKENS][LINE];
    T w[(1 + SPLIT) * COLUMNS][LINE];
};

struct Shared {
    Stage stages[STAGES];
    Phases landed[STAGES], split[STAGES], used[STAGES], turns[TEAMS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "dense_tiles.py counts shared memory differently");

// Tiles go through one band of the features after another, whose weights stay in the L2 cache.
// The copy engine is slow for a box that overhangs its tensor. So the last tiles move back, and give some results again.
struct Tile {
    int token, feature, split;

    __device__ static u32 down(int tokens) { return u32(tokens + TILE_TOKENS - 1) / TILE_TOKENS; }
    __device__ static u32 count(int tokens) { return down(tokens) * FEATURE_TILES * SPLITS; }

    __device__ __forceinline__ Tile(u32 number, int tokens) {
        const u32 token_tiles = down(tokens);
        split = number % SPLITS, number /= SPLITS;
        constexpr u32 BANDS = (FEATURE_TILES + 31) / 32, BAND = (FEATURE_TILES + BANDS - 1) / BANDS;
        const u32 band = BANDS > 1 ? number / (BAND * token_tiles) : 0, rest = number - band * BAND * token_tiles;
        const u32 width = min(BAND, FEATURE_TILES - band * BAND);
        token = rest / width * TILE_TOKENS, feature = ((band * BAND + rest % width) * TOGETHER + blockIdx.x % TOGETHER) * TILE_FEATURES;
        token = max(min(token, tokens - TILE_TOKENS), 0), feature = max(min(feature, FEATURES - TILE_FEATURES), 0);
    }
};

// By one thread, for one of the operands. `copy` starts a line of so many rows into a stage of so many BLOCKS.
template <int BLOCKS, class Copy>
__device__ __forceinline__ void stream(Shared& shared, int tokens, int rows, Copy copy) {
    Slot slot;
#pragma unroll 1
    for (u32 number = Grid::own(); number < Tile::count(tokens); number += Grid::count()) {
        const Tile tile(number, tokens);
#pragma unroll 1
        for (int stage = 0; stage < TILE_STAGES; ++stage, slot.advance()) {
            shared.used[slot.index].wait(slot.round - 1);
            shared.landed[slot.index].arrive_expecting(rows * 128);
            if (stage % BLOCKS == blockIdx.x % BLOCKS)
                copy(shared.stages[slot.index], shared.landed[slot.index], tile, tile.split * SHARE + stage * LINE);
        }
    }
    // The block stays for its cluster's last arrivals.
#pragma unroll 1
    for (int i = 0; BLOCKS > 1 && i < STAGES; ++i, slot.advance()) shared.used[slot.index].wait(slot.round - 1);
}

__device__ __forceinline__ void stream_weights(Shared& shared, const TensorMap& map, int tokens) {
    stream<1>(shared, tokens, COLUMNS, [&](Stage& stage, Phases& landed, Tile tile, int depth) {
        EACH(part, PARTS) {
            const u32 first = part * FEATURES + tile.feature;
            if constexpr (RUN == 2) copy_box(stage.w[part * TILE_FEATURES], landed, map, first, depth);
            else copy_box(stage.w[part * TILE_FEATURES], landed, map, first / STRETCH, 0, 0, 0, depth);
        }
    });
}

// With fewer tokens than a tile has, its further rows hold anything, and reach only sums that are dropped.
__device__ __forceinline__ void stream_tokens(Shared& shared, const TensorMap& map, int tokens) {
    prefetch_map(map);
    wait_for_inputs();
    stream<TOGETHER>(shared, tokens, min(tokens, TILE_TOKENS), [&](Stage& stage, Phases& landed, Tile tile, int depth) {
        copy_box<TOGETHER>(stage.x, landed, map, tile.token, depth);
    });
}

__device__ __forceinline__ void split_weights(Shared& shared, u32 thread, u32 tiles) {
    constexpr int CHUNKS = COLUMNS * 8 / SPLITTERS, BATCH = CHUNKS % 6 == 0 ? 6 : CHUNKS % 4 == 0 ? 4 : 2;
    Slot slot;
#pragma unroll 1
    for (u32 left = (tiles - Grid::own() + Grid::count() - 1) / Grid::count() * TILE_STAGES; left; --left, slot.advance()) {
        shared.landed[slot.index].wait(slot.round);
        u32* const words = (u32*)shared.stages[slot.index].w + 4 * thread;
#pragma unroll
        for (int first = 0; first < CHUNKS; first += BATCH) {
            Pack<u32, 4> chunks[BATCH];
            EACH(i, BATCH) chunks[i] = load<4>(words + 4 * SPLITTERS * (first + i));
            EACH(i, BATCH) {
                for (u32& word : chunks[i].v)
                    word = round_to_tf32(bit_cast<u32>(bit_cast<f32>(word) - bit_cast<f32>(word & ~0x1fffu)));
                store(words + 4 * SPLITTERS * (CHUNKS + first + i), chunks[i]);
            }
        }
        publish_tiles();
        arrive_as_warp(shared.split[slot.index]);
    }
}

// `row` is the warpgroup's first. The next team's turn begins when the last products are on their way.
template <class Element>
__device__ __forceinline__ void multiply(Sums& sums, Shared& shared, Slot slot, u32 row, Phases& next_turn) {
    u32 before = 0;
#pragma unroll 1
    for (int stage = 0; stage < TILE_STAGES; ++stage, before = slot.index, slot.advance()) {
        shared.landed[slot.index].wait(slot.round);
        const Descriptor x(shared.stages[slot.index].x + row), w(shared.stages[slot.index].w);
        open_products();
        EACH(step, STEPS) EACH(m, ROW_TILES) {
            const int depth = step * LINE / STEPS;
            start_product<Element>(sums[m], x.at(64 * m, depth), w.at(0, depth), true);
        }
        commit_products();
        wait_for_earlier_products();
        if (stage) arrive_as_warp<TOGETHER>(shared.used[before]);
    }
    if (TEAMS > 1) arrive_as_warp(next_turn);
    EACH(m, ROW_TILES) wait_for_products(sums[m]);
    arrive_as_warp<TOGETHER>(shared.used[before]);
}

// Tensor cores truncate as they add, which would bias a long sum. So they add only a stage, the small products first.
template <class Element>
__device__ __forceinline__ void multiply_split(Sums& sums, Shared& shared, Slot slot, u32 row) {
    const int lane = threadIdx.x % 32, own_row = row + threadIdx.x / 32 % 4 * 16 + lane % 16;
    u32 words[STEPS][4];
    const auto read_tokens = [&](Slot from) {
        shared.split[from.index].wait(from.round);
        EACH(step, STEPS) load_matrices(words[step], place_in(shared.stages[from.index].x, own_row, 8 * step + lane / 16 * 4));
    };
    f32 part[COLUMN_TILES][4] = {};
    read_tokens(slot);
#pragma unroll 1
    for (int stage = 0; stage < TILE_STAGES; ++stage) {
        u32 high[STEPS][4], low[STEPS][4];
        EACH(step, STEPS) {
            const LeftOperand<Element, true> both(words[step]);
            EACH(i, 4) high[step][i] = both.high[i], low[step][i] = both.low[i];
        }
        const u32 index = slot.index;
        const Descriptor w(shared.stages[index].w);
        open_products(high, low);
        EACH(step, STEPS) start_product<Element, true>(part, low[step], w.at(0, 8 * step), step > 0);
        EACH(step, STEPS) start_product<Element, true>(part, high[step], w.at(COLUMNS, 8 * step));
        EACH(step, STEPS) start_product<Element, true>(part, high[step], w.at(0, 8 * step));
        commit_products();
        slot.advance();
        if (stage + 1 < TILE_STAGES) read_tokens(slot);
        wait_for_products(part);
        arrive_as_warp<TOGETHER>(shared.used[index]);
        EACH(i, 4 * COLUMN_TILES) sums[0][i / 4][i % 4] += part[i / 4][i % 4];
    }
}

// The low part of an infinity is NaN. So a sum that is not finite is made again from plain products.
__device__ __forceinline__ void mend(f32 (&sums)[COLUMN_TILES][4], const f32* x, i64 x_stride, i64 tokens, const f32* w,
                                     int token, int feature, int depth) {
    f32 zeros[4] = {};
    EACH(i, 4 * COLUMN_TILES) zeros[i % 4] += 0 * sums[i / 4][i % 4];
    if ((token >= tokens || zeros[0] + zeros[1] == 0) && (token + 8 >= tokens || zeros[2] + zeros[3] == 0)) return;
#pragma unroll 1
    for (int i = 0; i < 4 * COLUMN_TILES; ++i) {  // registers have no index, so the sums go round
        const int column = i / 4 % (COLUMN_TILES / PARTS) * 2 + i % 2, own_token = token + i / 2 % 2 * 8;
        const int own_feature = feature + column / RUN * STRETCH + column % RUN;
        f32 sum = sums[0][0];
        if (0 * sum != 0 && own_token < tokens && own_feature < FEATURES) {
            const f32* const weights = w + (i64(i / 4 / (COLUMN_TILES / PARTS)) * FEATURES + own_feature) * DEPTH;
            sum = 0;
#pragma unroll 1
            for (int at = depth; at < min(depth + SHARE, DEPTH) && sum == sum; at += 4) {
                const Pack<f32, 4> a = load<4>(x + own_token * x_stride + at), b = load<4>(weights + at);
                EACH(j, 4) sum = fma(a.v[j], b.v[j], sum);
            }
        }
        EACH(j, 4 * COLUMN_TILES - 1) sums[j / 4][j % 4] = sums[(j + 1) / 4][(j + 1) % 4];
        sums[COLUMN_TILES - 1][3] = sum;
    }
}

// A lane's share of a tile's epilogue. Operands are asked for as soon as there are registers for them: the first ones
// ahead of the products, and the others as sums are finished.
struct Finisher {
    using Operands = Epilogue::Several<RUN>;
    static constexpr int RUNS = STRETCHES * LANE_ROWS, COMMON = RUN * Epilogue::COMMON_BYTES;
    static constexpr int RUN_BYTES = sizeof(Operands) - COMMON + (COMMON + LANE_ROWS - 1) / LANE_ROWS;
    static constexpr int SPARE = Registers::COMPUTING - 36 - COLUMNS / 2 * ROW_TILES, BUSY = SPLIT ? COLUMNS / 2 + 56 : 0;

    const Epilogue& epilogue;
    int tokens, token, feature;
    Operands operands[RUNS];

    __device__ Finisher(const Epilogue& epilogue, int tokens, int token, int feature)
        : epilogue(epilogue), tokens(tokens), token(token), feature(feature) {}

    // How many runs' operands have been asked for, when so many runs are finished.
    static constexpr int asked(int finished) {
        const int fit = 4 * (finished < 0 ? SPARE - BUSY : SPARE + finished * PARTS * RUN * 3 / 4) / RUN_BYTES;
        const int count = finished < 0 ? fit : finished + (fit > 1 ? fit : 1);
        return count < 0 ? 0 : count < RUNS ? count : RUNS;
    }

    __device__ int token_of(int run) const { return token + run % LANE_ROWS / 2 * 64 + run % 2 * 8; }
    __device__ bool has(int later) const { return FEATURES >= TILE_FEATURES || feature + later < FEATURES; }

    // What lies outside the result reads the operands of something inside.
    template <int FROM, int UNTIL> __device__ __forceinline__ void fetch() {
        if constexpr (FROM < UNTIL) {
            constexpr int LATER = FROM / LANE_ROWS * STRETCH;
            const Operands* const another = FROM % LANE_ROWS ? operands + FROM - 1 : nullptr;
            operands[FROM] = epilogue.fetch<RUN, LATER>(min(token_of(FROM), tokens - 1), has(LATER) ? feature : -LATER, another);
            fetch<FROM + 1, UNTIL>();
        }
    }

    __device__ __forceinline__ void begin() { fetch<0, asked(-1)>(); }

    template <int AT = 0> __device__ __forceinline__ void finish(const Sums& sums) {
        fetch<asked(AT - 1), asked(AT)>();
        f32 own[PARTS * RUN];
        EACH(i, PARTS * RUN) {
            const int n = i / RUN * (COLUMN_TILES / PARTS) + (AT / LANE_ROWS * RUN + i % RUN) / 2;
            own[i] = sums[AT % LANE_ROWS / 2][n][AT % 2 * 2 + i % 2];
        }
        constexpr int LATER = AT / LANE_ROWS * STRETCH;
        epilogue.finish<RUN, LATER>(operands[AT], own, token_of(AT), feature, token_of(AT) < tokens && has(LATER));
        if constexpr (AT + 1 < RUNS) finish<AT + 1>(sums);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
dense_tiles(MAP_PARAMETER x_map, MAP_PARAMETER w_map, i64 tokens, const T* x, i64 x_stride, const u8* codes,
            const u8*, const u8* PARAMETERS) {
    start_next_kernel();
    Shared& shared = *(Shared*)swizzled_shared();
    if (threadIdx.x == 0) {
        prefetch_map(w_map);
        EACH(i, STAGES) shared.landed[i].begin(2), shared.split[i].begin(SPLITTERS / 32), shared.used[i].begin(4 * TEAM_GROUPS * TOGETHER);
        EACH(i, TEAMS) shared.turns[i].begin(4 * TEAM_GROUPS);
    }
    publish_phases<TOGETHER>();
    const u32 tiles = Tile::count(tokens), group = uniform(threadIdx.x / 128);
    if (group == GROUPS) {
        Registers::begin_copying();
        const u32 thread = threadIdx.x % 128;
        if (thread == SPLITTERS) stream_weights(shared, w_map, tokens);
        else if (thread == SPLITTERS + 32) stream_tokens(shared, x_map, tokens);
        else if (SPLIT && thread < SPLITTERS) split_weights(shared, thread, tiles);
    } else {
        Registers::begin_computing();
        const Epilogue epilogue = EPILOGUE;
        const u32 team = group / TEAM_GROUPS, row = group % TEAM_GROUPS * 64 * ROW_TILES;
        wait_for_inputs();
#pragma unroll 1
        for (u32 turn = team; Grid::own() + turn * Grid::count() < tiles; turn += TEAMS) {
            const Tile tile(Grid::own() + turn * Grid::count(), tokens);
            const int token = tile.token + row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
            const int shift = tile.split * tokens;
            Finisher finisher(epilogue, shift + tokens, shift + token, tile.feature + threadIdx.x % 4 * RUN);
            finisher.begin();
            Sums sums = {};  // products that only overwrote them would keep their registers through the epilogue
            if constexpr (SPLIT) {
                multiply_split<T>(sums, shared, Slot::after(turn * TILE_STAGES), row);
                mend(sums[0], (const f32*)x, x_stride, tokens, (const f32*)codes, token, finisher.feature, tile.split * SHARE);
            } else {
                if (TEAMS > 1 && turn) shared.turns[team].wait((turn - 1) / TEAMS);
                multiply<T>(sums, shared, Slot::after(turn * TILE_STAGES), row, shared.turns[(team + 1) % TEAMS]);
            }
            finisher.finish(sums);
        }
    }
}
