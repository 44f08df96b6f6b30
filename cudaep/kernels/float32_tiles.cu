// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T in float32, at which cuBLASLt is slow.
//
// A block takes every gridDim-th tile of the result, and streams its tiles' operands through a ring in shared
// memory without a pause between them. A tile has the same features of each of w's PARTS matrices.

constexpr int THREADS = 32 * FEATURE_WARPS * TOKEN_WARPS * DEPTH_WARPS;
constexpr int TILE_FEATURES = 16 * FEATURE_TILES * FEATURE_WARPS, TILE_TOKENS = 8 * TOKEN_TILES * TOKEN_WARPS;
constexpr int ROWS = PARTS * TILE_FEATURES, ROW_TILES = PARTS * FEATURE_TILES;

// A step is 32 bytes of each row of w: one ldmatrix, which gives a lane a word of each half.
constexpr int STEP = 8 * PER_WORD;
constexpr int STAGE_DEPTH = STEP * STEPS * DEPTH_WARPS, TILE_STAGES = (DEPTH + STAGE_DEPTH - 1) / STAGE_DEPTH;

// A stage holds rows of w and then tokens. To spread a warp's reads over the banks, a row's chunks of 16 bytes change
// places within each 128. Padding would do too, but copies are faster into whole lines.
constexpr int PITCH = STAGE_DEPTH * sizeof(T), TOKENS_AT = ROWS * PITCH, SLOT_BYTES = TOKENS_AT + TILE_TOKENS * PITCH;
static_assert(PITCH % 128 == 0, "a row is whole lines");

__device__ __forceinline__ int place(int row, int byte) { return row * PITCH + (byte ^ u32(row) % 8 * 16); }

// `row_of` numbers the rows of `source`, with -1 for one that nobody will use. Beyond the depth there are zeros.
template <int COUNT, class Row>
__device__ __forceinline__ void fetch_rows(u8* target, const void* source, i64 stride, int stage, Row row_of) {
    constexpr int PER_ROW = PITCH / 16, ALL = COUNT * PER_ROW;
    static_assert(THREADS % PER_ROW == 0, "a thread keeps its column");
    const int start = stage * PITCH, at = threadIdx.x % PER_ROW * 16;
#pragma unroll
    for (int base = 0; base < ALL; base += THREADS) {
        if (base + THREADS > ALL && base + threadIdx.x >= ALL) return;
        const int which = base / PER_ROW + threadIdx.x / PER_ROW;
        const i64 row = row_of(which);
        if (row >= 0)
            copy_async(target + place(which, at), (const u8*)source + row * stride + start + at,
                       CODE_ROW % PITCH == 0 || start + at < CODE_ROW);
    }
}

constexpr int PARTIAL_PITCH = ROWS + 4, PARTIALS_AT = STAGES * SLOT_BYTES;
static_assert(PARTIALS_AT + (DEPTH_WARPS > 1) * DEPTH_WARPS * TILE_TOKENS * PARTIAL_PITCH * 4 <= SHARED_BYTES,
              "float32_tiles.py counts shared memory differently");

// A place in a block's sequence of stages. Tiles of the same features are neighbours, to share them in the L2 cache.
struct Cursor {
    u32 tile, token_tiles;
    int stage = 0, slot = 0;

    __device__ int feature() const { return tile / token_tiles * TILE_FEATURES; }
    __device__ i64 token() const { return i64(tile % token_tiles) * TILE_TOKENS; }
    __device__ bool more() const { return tile < (FEATURES + TILE_FEATURES - 1) / TILE_FEATURES * token_tiles; }
    __device__ u8* bytes() const { return dynamic_shared() + slot * SLOT_BYTES; }
    __device__ void advance() {
        slot = slot + 1 == STAGES ? 0 : slot + 1;
        if (++stage == TILE_STAGES) stage = 0, tile += gridDim.x;
    }
};

// Adds one step. `x` is the first of the warp's tokens.
__device__ __forceinline__ void multiply(Sum (&sums)[ROW_TILES][TOKEN_TILES], const u8* slot, const u8* x, int first_row,
                                         int byte) {
    const int lane = threadIdx.x % 32;
    u32 w[ROW_TILES][4];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
        const int row = m / FEATURE_TILES * TILE_FEATURES + first_row + m % FEATURE_TILES * 16;
        load_matrices(w[m], slot + row * PITCH + place(lane % 16, byte + lane / 16 * 16));
    }
    Right right[TOKEN_TILES];
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n += 2) {
        u32 words[4];
        load_matrices(words, x + place(8 * n + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
        right[n] = Right(words), right[n + 1] = Right(words + 2);
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
        const Left left(w[m]);
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; ++n) sums[m][n].add(left, right[n]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
float32_tiles(i64 tokens, const T* x, i64 x_stride, const u8* codes, const u8*, const u8* PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const auto fetch_weights = [&](const Cursor& at) {
        const auto row_of = [feature = at.feature()](int row) -> i64 {
            const u32 own = feature + row % TILE_FEATURES;
            return FEATURES % TILE_FEATURES == 0 || own < FEATURES ? u32(row / TILE_FEATURES * FEATURES + own) : -1ll;
        };
        fetch_rows<ROWS>(at.bytes(), codes, CODE_ROW, at.stage, row_of);
    };
    const auto fetch_tokens = [&](const Cursor& at) {
        const int real = min(tokens - at.token(), i64(TILE_TOKENS));
        fetch_rows<TILE_TOKENS>(at.bytes() + TOKENS_AT, x + at.token() * x_stride, x_stride * sizeof(T), at.stage,
                                [&](int row) { return row < real ? row : -1; });
    };

    const Cursor first = {blockIdx.x, u32((tokens + TILE_TOKENS - 1) / TILE_TOKENS)};
    Cursor fetched = first;
#pragma unroll 1
    for (int i = 0; i < STAGES && fetched.more(); ++i, fetched.advance()) fetch_weights(fetched);
    wait_for_inputs();
    fetched = first;
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, fetched.advance()) {
        if (fetched.more()) fetch_tokens(fetched);
        commit_copies();
    }

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, depth_warp = warp % DEPTH_WARPS;
    const int first_row = warp / DEPTH_WARPS % FEATURE_WARPS * 16 * FEATURE_TILES;
    const int first_token = warp / (DEPTH_WARPS * FEATURE_WARPS) * 8 * TOKEN_TILES;
    bool begun = false;
#pragma unroll 1
    for (Cursor at = first; at.more();) {
        const int feature = at.feature();
        const i64 token = at.token();
        const int real_tokens = int(min(tokens - token, i64(TILE_TOKENS)));
        const auto real = [&](int t, int f) { return t < real_tokens && (FEATURES % TILE_FEATURES == 0 || feature + f < FEATURES); };

        // Where warps split the depth, each thread finishes a few results, whose operands it asks for now.
        constexpr int RESULTS = DEPTH_WARPS > 1 ? (TILE_TOKENS * TILE_FEATURES + THREADS - 1) / THREADS : 0;
        Epilogue::Operands operands[RESULTS + !RESULTS];
#pragma unroll
        for (int i = 0; i < RESULTS; ++i) {
            const int t = (i * THREADS + threadIdx.x) / TILE_FEATURES, f = (i * THREADS + threadIdx.x) % TILE_FEATURES;
            if (real(t, f)) operands[i] = epilogue.fetch(token + t, feature + f);
        }

        constexpr int FRAGMENTS = ROW_TILES * TOKEN_TILES;
        f32 totals[FRAGMENTS][4] = {};
#pragma unroll 1
        for (int stage = 0; stage < TILE_STAGES; ++stage, at.advance()) {
            if (begun) wait_for_copies<STAGES - 2>();
            else wait_for_copies<STAGES - 1>();
            __syncthreads();  // this stage has arrived, and no warp still reads the one before
            if (begun) {
                if (fetched.more()) fetch_weights(fetched), fetch_tokens(fetched);
                commit_copies();
                fetched.advance();
            }
            begun = true;
            const u8* x_tile = at.bytes() + TOKENS_AT + first_token * PITCH;
            Sum sums[ROW_TILES][TOKEN_TILES];
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) sums[i / TOKEN_TILES][i % TOKEN_TILES] = Sum(totals[i]);
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                const int depth = (step * DEPTH_WARPS + depth_warp) * STEP;
                if (DEPTH % STAGE_DEPTH == 0 || stage * STAGE_DEPTH + depth < DEPTH)
                    multiply(sums, at.bytes(), x_tile, first_row, depth * sizeof(T));
            }
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) sums[i / TOKEN_TILES][i % TOKEN_TILES].read(totals[i]);
        }

        // Element i of a lane's sums is feature lane / 4 + 8 * (i / 2) and token 2 * (lane % 4) + i % 2.
        f32* const partials = (f32*)(dynamic_shared() + PARTIALS_AT);
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; ++n) {
            Epilogue::Operands own[4 * FEATURE_TILES];
#pragma unroll
            for (int pass = DEPTH_WARPS > 1; pass < 2; ++pass)
#pragma unroll
                for (int i = 0; i < 4 * FEATURE_TILES; ++i) {
                    const int t = first_token + 8 * n + lane % 4 * 2 + i % 2, f = first_row + i / 2 * 8 + lane / 4;
                    f32 sums[PARTS];
#pragma unroll
                    for (int part = 0; part < PARTS; ++part) sums[part] = totals[(part * FEATURE_TILES + i / 4) * TOKEN_TILES + n][i % 4];
                    if (!real(t, f)) continue;
                    if (DEPTH_WARPS > 1) {
#pragma unroll
                        for (int part = 0; part < PARTS; ++part)
                            partials[(depth_warp * TILE_TOKENS + t) * PARTIAL_PITCH + part * TILE_FEATURES + f] = sums[part];
                    } else if (pass == 0) {
                        own[i] = epilogue.fetch(token + t, feature + f);
                    } else {
                        epilogue.finish(own[i], sums, token + t, feature + f);
                    }
                }
        }
        if (DEPTH_WARPS > 1) __syncthreads();
#pragma unroll
        for (int i = 0; i < RESULTS; ++i) {
            const int t = (i * THREADS + threadIdx.x) / TILE_FEATURES, f = (i * THREADS + threadIdx.x) % TILE_FEATURES;
            if (!real(t, f)) continue;
            f32 sums[PARTS] = {};
#pragma unroll
            for (int j = 0; j < PARTS * DEPTH_WARPS; ++j)
                sums[j % PARTS] += partials[(j / PARTS * TILE_TOKENS + t) * PARTIAL_PITCH + j % PARTS * TILE_FEATURES + f];
            epilogue.finish(operands[i], sums, token + t, feature + f);
        }
    }
}
