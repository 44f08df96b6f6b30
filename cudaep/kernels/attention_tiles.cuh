// What a block of attention.cu keeps in shared memory, and how masks and windows turn its products into scores.
#pragma once

#include "attention_softmax.cuh"

constexpr int THREADS = 32 * QUERY_WARPS * KEY_WARPS;
constexpr int WARP_QUERIES = 16 * ROW_TILES, TILE_QUERIES = WARP_QUERIES * QUERY_WARPS;
constexpr int WARP_KEYS = 16 * KEY_GROUPS, TILE_KEYS = WARP_KEYS * KEY_WARPS;
constexpr int TEAM_QUERIES = WARPGROUPS ? 64 : WARP_QUERIES;  // of the warps that multiply together
template <int CHUNKS> constexpr int PITCH_OF = WARPGROUPS ? (CHUNKS + 7) / 8 * 8 * CHUNK : ODD_PITCH<CHUNKS>;
constexpr int K_PITCH = PITCH_OF<HEAD_CHUNKS>, V_PITCH = PITCH_OF<VALUE_CHUNKS>;
constexpr int Q_PITCH = K_PITCH > V_PITCH ? K_PITCH : V_PITCH;
constexpr int MASK_CHUNK = 16 / sizeof(Bias), MASK_PITCH = TILE_KEYS + (TILE_KEYS * sizeof(Bias) % 128 ? 8 : 0);

// With MASK_BYTES, the queries' masks travel with the keys, since a load in the layout of the scores touches eight lines.
template <int BYTES> struct MaskTile { Bias mask[TILE_QUERIES][MASK_PITCH]; };
template <> struct MaskTile<0> {};

struct Stage : MaskTile<MASK_BYTES> {
    T k[TILE_KEYS][K_PITCH];
    T v[TILE_KEYS][V_PITCH];
};

// Hopper's TF32 products want a row of keys for each feature of v, and with SPLIT the low parts of k and v too.
template <bool NEEDED> struct Prepared {
    f32 values[1 + SPLIT][VALUE_SIZE][TILE_KEYS];
    f32 low_keys[SPLIT ? TILE_KEYS : 8][K_PITCH];
};
template <> struct Prepared<false> {};

struct Shared : Prepared<WARPGROUPS && !NARROW> {
    T q[TILE_QUERIES][Q_PITCH];  // and in the end the output
    union {
        Stage stages[STAGES];
        Partial partials[KEY_WARPS > 1 ? THREADS - 32 * QUERY_WARPS : 1];
    };
    f32 key_mask[2][TILE_KEYS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attention.py counts shared memory differently");

// What one warp reads, apart from the stages.
struct Inputs {
    const T (*q)[Q_PITCH];
    const Bias* mask_rows[ROW_TILES][2];
    i64 mask_key_stride;
    Sequence sequence;
    Choices choices;
    int first_query, queries;  // the first is this lane's
};

// Starts copying the biases of `count` queries and `keys` keys. The last chunk of a row may reach into its padding.
template <int BYTES>
__device__ __forceinline__ void fetch_biases(MaskTile<BYTES>& tile, const Bias* first, i64 stride, int count, int keys) {
    if constexpr (BYTES != 0) {
        constexpr int WIDTH = TILE_KEYS / MASK_CHUNK, AT_ONCE = THREADS / WIDTH;
        const int row = threadIdx.x / WIDTH, column = threadIdx.x % WIDTH * MASK_CHUNK, wanted = column < keys ? count - row : 0;
        const Bias* source = first + row * stride + column;
#pragma unroll
        for (int base = 0; base < TILE_QUERIES; base += AT_ONCE, source += AT_ONCE * stride)
            copy_async(place_in(tile.mask, base + row, column), source, base < wanted);
    }
}

// Those of two neighbouring keys, for the query that is `down` rows below this lane's first.
template <int BYTES>
__device__ __forceinline__ Pack<f32, 2> staged_biases(const MaskTile<BYTES>& tile, int down, int column) {
    if constexpr (BYTES != 0) {
        const auto pair = load<2>(place_in(tile.mask + threadIdx.x / 32 % QUERY_WARPS * WARP_QUERIES + down, threadIdx.x % 32 / 4, column));
        return {convert<f32>(pair.v[0]), convert<f32>(pair.v[1])};
    } else {
        return {};
    }
}

// Turns products into scores, for the keys from `at` in the tile that begins with key `first`. Only at an EDGE
// may there be keys that some of the warp's queries do not see.
template <bool EDGE, int TILES>
__device__ __forceinline__ void apply_rules(f32 (&scores)[ROW_TILES][TILES][4], const Inputs& in, const Stage& stage,
                                            const f32* key_mask, int first, int at) {
#pragma unroll
    for (int n = 0; n < TILES; ++n) {
        const int column = at + 8 * n + threadIdx.x % 4 * 2;
        Pack<f32, 2> biases = {};
        if (KEY_MASK) biases = load<2>(key_mask + column);
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; ++i) {
            if (MASK_BYTES && i % 2 == 0) biases = staged_biases(stage, i / 2 * 8, column);
            const int key = first + column + i % 2;
            const int query = in.first_query + i / 2 * 8;
            const bool live = !EDGE || (key < in.sequence.until(query) && (LEFT < 0 || key >= in.sequence.from(query)));
            f32 bias = biases.v[i % 2];
            if (FULL_MASK && !MASK_BYTES && live) bias = convert<f32>(in.mask_rows[i / 4][i / 2 % 2][key * in.mask_key_stride]);
            const bool filled = live && query < in.queries && in.choices.fills(query, key);
            scores[i / 4][n][i % 4] = score_of(scores[i / 4][n][i % 4], bias, live, filled);
        }
    }
}
