// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T in tiles, where cuBLASLt has no such product or
// is slow at it: with quantized or packed weights, and in float32. Raw ones that could be packed run here for equal bits.
//
// A block takes every gridDim-th tile of the result, and streams its tiles' operands through a ring in shared
// memory without a pause between them. A tile has the same features of each of w's PARTS matrices.
//
// With SPLITS, as many blocks share a tile's depth. Their sums are given as those of SPLITS * tokens tokens.

constexpr int THREADS = 32 * FEATURE_WARPS * TOKEN_WARPS * DEPTH_WARPS;
constexpr int TILE_FEATURES = 16 * FEATURE_TILES * FEATURE_WARPS, TILE_TOKENS = 8 * TOKEN_TILES * TOKEN_WARPS;
constexpr int ROWS = PARTS * TILE_FEATURES, ROW_TILES = PARTS * FEATURE_TILES;

// A step of narrow floats is a tile as packed.cuh has it. Any other is 32 bytes of each row of w: one ldmatrix, which
// gives a lane a word of each half.
constexpr bool NARROW = !QUANTIZED && sizeof(T) == 2;
constexpr int STEP = NARROW ? TILE_COLUMNS : 8 * PER_WORD;
constexpr int STAGE_DEPTH = STEP * STEPS * DEPTH_WARPS, TILE_STAGES = (DEPTH + STAGE_DEPTH - 1) / STAGE_DEPTH;
constexpr int SHARE = (TILE_STAGES + SPLITS - 1) / SPLITS;
static_assert((SPLITS - 1) * SHARE < TILE_STAGES, "each split has work");

// Rows of LENGTH bytes, with ITEM_BITS for every SPAN of the depth. To spread a warp's reads over the banks, rows are
// padded, or, with a TWIST, their 16-byte chunks change places within each 128: copies are faster into whole lines.
template <int LENGTH, int ITEM_BITS, int SPAN, int TWIST = 0>
struct Plane {
    static constexpr int STAGE_BYTES = (STAGE_DEPTH * ITEM_BITS + 128 * SPAN - 1) / (128 * SPAN) * 16;
    static constexpr int PITCH = ITEM_BITS ? STAGE_BYTES + (TWIST ? 0 : 16) : 0;
    static_assert(!TWIST || PITCH % 128 == 0, "a twisted row is whole lines");

    __device__ static int place(int row, int byte) { return row * PITCH + (byte ^ u32(row) * TWIST % 8 * 16); }

    // The item, in the stage's copy of a row, for a depth within the stage. A copy may hold those of other stages too.
    __device__ static u32 item(int stage, int depth) {
        constexpr u32 HELD = ITEM_BITS ? STAGE_BYTES * 8 / (ITEM_BITS + !ITEM_BITS) * SPAN : STAGE_DEPTH;
        return (HELD == STAGE_DEPTH ? u32(depth) : u32(stage * STAGE_DEPTH + depth) % HELD) / SPAN;
    }

    // `row_of` numbers the rows of `source`, with -1 for one that nobody will use. Beyond the depth there are zeros.
    template <int COUNT, class Row>
    __device__ __forceinline__ static void fetch(u8* target, const void* source, i64 stride, int stage, Row row_of) {
        constexpr int CHUNKS = STAGE_BYTES / 16, ALL = COUNT * CHUNKS;
        if constexpr (ALL > 0) {
            const int start = stage * STAGE_DEPTH / SPAN * ITEM_BITS / 128 * 16;
#pragma unroll
            for (int base = 0; base < ALL; base += THREADS) {
                const u32 index = base + threadIdx.x;
                const int at = THREADS % CHUNKS ? index % CHUNKS * 16 : threadIdx.x % CHUNKS * 16;
                const int which = THREADS % CHUNKS ? index / CHUNKS : base / CHUNKS + threadIdx.x / CHUNKS;
                if (base + THREADS > ALL && index >= ALL) return;
                const i64 row = row_of(which);
                if (row >= 0)
                    copy_async(target + place(which, at), (const u8*)source + row * stride + start + at,
                               LENGTH % STAGE_BYTES == 0 || start + at < LENGTH);
            }
        }
    }
};

// With PACKED, a row of the codes is a row of tiles, and one of the scales has their headers. The zeros are the pool.
constexpr int GROUP = PACKED ? TILE_ROWS : 1, COPIED_ROWS = ROWS / GROUP;
constexpr int CODE_STRIDE = PACKED ? DEPTH / TILE_COLUMNS * TILE_BYTES : CODE_ROW;
constexpr int SCALE_STRIDE = PACKED ? DEPTH / TILE_COLUMNS * sizeof(TileHeader) : SCALE_ROW;
constexpr int CODE_TWIST = PACKED || STAGE_DEPTH * BITS % 1024 ? 0 : NARROW ? 4 : 1;
using Codes = Plane<CODE_STRIDE, PACKED ? 8 * TILE_BYTES / TILE_COLUMNS : BITS, 1, CODE_TWIST>;
using Scales = Plane<SCALE_STRIDE, PACKED ? 8 * sizeof(TileHeader) : SCALE_BITS, PACKED ? TILE_COLUMNS : BLOCK>;
using Zeros = Plane<ZERO_ROW, ZERO_BITS, BLOCK>;
using Tokens = Plane<DEPTH * sizeof(T), 8 * sizeof(T), 1, (X_WORDS < 4 && !NARROW ? X_WORDS : 4)>;

constexpr int TOKENS_AT = (COPIED_ROWS * Codes::PITCH + 127) / 128 * 128, SCALES_AT = TOKENS_AT + TILE_TOKENS * Tokens::PITCH;
constexpr int ZEROS_AT = SCALES_AT + COPIED_ROWS * Scales::PITCH;
constexpr int SLOT_BYTES = (ZEROS_AT + ROWS * Zeros::PITCH + 127) / 128 * 128;
constexpr int PARTIAL_PITCH = ROWS + 4, PARTIALS_AT = STAGES * SLOT_BYTES;
static_assert(PARTIALS_AT + (DEPTH_WARPS > 1) * DEPTH_WARPS * TILE_TOKENS * PARTIAL_PITCH * 4 <= SHARED_BYTES,
              "product.py counts shared memory differently");

// A place in a block's sequence of stages. Tiles of the same features are neighbours, to share them in the L2 cache.
struct Cursor {
    u32 tile, token_tiles;
    int stage = split() * SHARE, slot = 0;

    __device__ int split() const { return tile % SPLITS; }
    __device__ int end() const { return min((split() + 1) * SHARE, TILE_STAGES); }
    __device__ int feature() const { return tile / SPLITS / token_tiles * TILE_FEATURES; }
    __device__ i64 token() const { return i64(tile / SPLITS % token_tiles) * TILE_TOKENS; }
    __device__ bool more() const { return tile < (FEATURES + TILE_FEATURES - 1) / TILE_FEATURES * SPLITS * token_tiles; }
    __device__ u8* bytes() const { return dynamic_shared() + slot * SLOT_BYTES; }
    __device__ void advance() {
        slot = slot + 1 == STAGES ? 0 : slot + 1;
        if (++stage == end()) tile += gridDim.x, stage = split() * SHARE;
    }
};

// Adds one step. `x` is the first of the warp's tokens, of which `tokens` are real.
__device__ __forceinline__ void multiply(Sum (&sums)[ROW_TILES][TOKEN_TILES], const u8* slot, const u8* x, int first_row,
                                         int tokens, int stage, int depth, const u32* pool) {
    const int lane = threadIdx.x % 32, x_byte = depth * sizeof(T);
    const auto row_of = [&](int m) { return m / FEATURE_TILES * TILE_FEATURES + first_row + m % FEATURE_TILES * 16; };
    const auto idle = [&](int n) {  // more such tests would stall the loads
        return TOKEN_TILES > 4 && n == TOKEN_TILES / 2 && 8 * n >= tokens;
    };
    if constexpr (NARROW) {
        TileWords w[ROW_TILES];
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) {
            const u8* row = slot + row_of(m) / GROUP * Codes::PITCH;
            if constexpr (PACKED) {
                LaneCodes codes;
#pragma unroll
                for (int i = 0; i < 3; ++i)
                    codes.runs[i] = load<4>((const u32*)(row + depth / TILE_COLUMNS * TILE_BYTES + 512 * i + 16 * lane));
                const auto* headers = (const TileHeader*)(slot + SCALES_AT + row_of(m) / GROUP * Scales::PITCH);
                w[m] = bit_cast<TileWords>(decode_lane<T>(codes, headers[Scales::item(stage, depth)], pool));
            } else {
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    w[m].chunks[i / 2][i % 2] =
                        load<4>((const u32*)(row + Codes::place(i / 2 * 8 + lane / 4, x_byte + i % 2 * 64 + lane % 4 * 16)));
            }
        }
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; ++n) {
            if (idle(n)) break;
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const auto words = load<4>((const u32*)(x + Tokens::place(8 * n + lane / 4, x_byte + i * 64 + lane % 4 * 16)));
#pragma unroll
                for (int j = 0; j < 4; j += 2)
#pragma unroll
                    for (int m = 0; m < ROW_TILES; ++m)
                        sums[m][n].add(left_of(w[m].chunks[0][i], w[m].chunks[1][i], j), right_of(words, j));
            }
        }
        return;
    }

    u32 w[ROW_TILES][4];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
        load_matrices(w[m], slot + row_of(m) * Codes::PITCH + Codes::place(lane % 16, depth * BITS / 8 + lane / 16 * 16));

    if constexpr (!QUANTIZED) {
        Right right[TOKEN_TILES];
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n += 2) {
            u32 words[4];
            load_matrices(words, x + Tokens::place(8 * n + lane / 16 * 8 + lane % 8, x_byte + lane / 8 % 2 * 16));
            right[n] = Right(words), right[n + 1] = Right(words + 2);
        }
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) {
            const Left left(w[m]);
#pragma unroll
            for (int n = 0; n < TOKEN_TILES; ++n) sums[m][n].add(left, right[n]);
        }
    } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int word = 4 * half + lane % 4, at = depth + word * PER_WORD;
            Pack<u32, X_WORDS> rows[ROW_TILES][2];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i) {
                const int row = row_of(i / 2) + i % 2 * 8 + lane / 4;
                const Scaling scaling(slot + SCALES_AT + row * Scales::PITCH, Scales::item(stage, at),
                                      slot + ZEROS_AT + row * Zeros::PITCH, Zeros::item(stage, at));
                rows[i / 2][i % 2] = scaling(w[i / 2][2 * half + i % 2]);
            }
#pragma unroll
            for (int n = 0; n < TOKEN_TILES; ++n) {
                if (idle(n)) break;
                const u8* token = x + Tokens::place(8 * n + lane / 4, x_byte + word * 4 * X_WORDS);
                const auto words = load<X_WORDS>((const u32*)token);
#pragma unroll
                for (int j = 0; j < X_WORDS; j += 2)
#pragma unroll
                    for (int m = 0; m < ROW_TILES; ++m) sums[m][n].add(left_of(rows[m][0], rows[m][1], j), right_of(words, j));
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
many_tokens(i64 tokens, const T* x, i64 x_stride, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const auto fetch_weights = [&](const Cursor& at) {
        const auto row_of = [feature = at.feature()](int row) -> i64 {
            u32 own = feature + row * GROUP % TILE_FEATURES;
            if (PACKED && FEATURES % TILE_FEATURES) own = min(own, u32(FEATURES - 1));  // a stale header could lead anywhere
            const u32 in_matrix = row * GROUP / TILE_FEATURES * FEATURES + own;
            return FEATURES % TILE_FEATURES == 0 || own < FEATURES ? in_matrix / GROUP : -1ll;
        };
        Codes::fetch<COPIED_ROWS>(at.bytes(), codes, CODE_STRIDE, at.stage, row_of);
        Scales::fetch<COPIED_ROWS>(at.bytes() + SCALES_AT, scales, SCALE_STRIDE, at.stage, row_of);
        Zeros::fetch<ROWS>(at.bytes() + ZEROS_AT, zeros, ZERO_ROW, at.stage, row_of);
    };
    const auto fetch_tokens = [&](const Cursor& at) {
        const int real = min(tokens - at.token(), i64(TILE_TOKENS));
        Tokens::fetch<TILE_TOKENS>(at.bytes() + TOKENS_AT, x + at.token() * x_stride, x_stride * sizeof(T), at.stage,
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
        const i64 token = at.split() * tokens + at.token();
        const int real_tokens = int(min(tokens - at.token(), i64(TILE_TOKENS)));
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
        for (int stage = at.stage, end = at.end(); stage < end; ++stage, at.advance()) {
            if (begun) wait_for_copies<STAGES - 2>();
            else wait_for_copies<STAGES - 1>();
            __syncthreads();  // this stage has arrived, and no warp still reads the one before
            if (begun) {
                if (fetched.more()) fetch_weights(fetched), fetch_tokens(fetched);
                commit_copies();
                fetched.advance();
            }
            begun = true;
            const u8* x_tile = at.bytes() + TOKENS_AT + first_token * Tokens::PITCH;
            Sum sums[ROW_TILES][TOKEN_TILES];
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) sums[i / TOKEN_TILES][i % TOKEN_TILES] = Sum(totals[i]);
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                const int depth = (step * DEPTH_WARPS + depth_warp) * STEP;
                if (DEPTH % STAGE_DEPTH == 0 || stage * STAGE_DEPTH + depth < DEPTH)
                    multiply(sums, at.bytes(), x_tile, first_row, real_tokens - first_token, stage, depth, (const u32*)zeros);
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
