// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T on tensor cores, with generated code at both ends.
//
// Weights are the mma's left operand and tokens its right, so that 1 to 8 tokens cost the same. A block takes
// every gridDim-th tile of the result, and streams its tiles' weights through a ring in shared memory without a
// pause between them. With PARTS = 2, w is two matrices, one above the other, and the epilogue gets a sum from each.
// product.py defines T, Epilogue, prologue and the constants not defined here.

constexpr int THREADS = 32 * FEATURE_WARPS * TOKEN_WARPS * DEPTH_WARPS;
constexpr int TILE_FEATURES = 16 * FEATURE_TILES * FEATURE_WARPS, TILE_TOKENS = 8 * TOKEN_TILES * TOKEN_WARPS;
constexpr int TOKEN_ROWS = ONE_TOKEN ? 1 : TILE_TOKENS;  // that shared memory has room for
constexpr int ROWS = PARTS * TILE_FEATURES, ROW_TILES = PARTS * FEATURE_TILES;
constexpr bool QUANTIZED = BITS < 8 * sizeof(T);

// A step is 32 bytes of each row of w: one ldmatrix, which gives a lane a word of each half.
constexpr int PER_WORD = 32 / BITS, STEP = 8 * PER_WORD;
constexpr int STAGE_DEPTH = STEP * STEPS * DEPTH_WARPS, TILE_STAGES = (DEPTH + STAGE_DEPTH - 1) / STAGE_DEPTH;
constexpr int X_WORDS = PER_WORD * sizeof(T) / 4;  // of x, for one word of w

using Left = LeftOperand<T, SPLIT>;
using Right = RightOperand<T, SPLIT>;
using Sum = ProductSum<T, SPLIT>;

// Rows of bytes, with ITEM_BITS for every SPAN of the depth. The padding spreads a warp's reads over the banks.
template <int ITEM_BITS, int SPAN, int PADDING = 16, int LENGTH = DEPTH>
struct Plane {
    static constexpr int ROW_BYTES = ((LENGTH + SPAN - 1) / SPAN * ITEM_BITS + 127) / 128 * 16;
    static constexpr int STAGE_BYTES = (STAGE_DEPTH * ITEM_BITS + 128 * SPAN - 1) / (128 * SPAN) * 16;
    static constexpr int PITCH = ITEM_BITS ? STAGE_BYTES + PADDING : 0;
    static_assert(STAGE_DEPTH * ITEM_BITS % (128 * SPAN) == 0 || 128 * SPAN % (STAGE_DEPTH * ITEM_BITS + !ITEM_BITS) == 0,
                  "a stage needs whole chunks of 16 bytes, or part of one");

    __device__ static int start(int stage) { return stage * STAGE_DEPTH / SPAN * ITEM_BITS / 128 * 16; }

    // Where an item lies in its stage, in bits.
    __device__ static int bit(int stage, int depth) {
        constexpr bool WHOLE = STAGE_DEPTH * ITEM_BITS % (128 * SPAN) == 0;
        return WHOLE ? u32(depth) / SPAN * ITEM_BITS : u32(stage * STAGE_DEPTH + depth) / SPAN * ITEM_BITS % 128;
    }

    // `row` gives a row's first byte, or null for one that nobody will use. Beyond the depth there are zeros.
    template <int COUNT, class Row>
    __device__ __forceinline__ static void fetch(u8* target, int stage, Row row) {
        constexpr int CHUNKS = STAGE_BYTES / 16, ALL = COUNT * CHUNKS;
        if constexpr (ALL > 0) {
#pragma unroll
            for (int base = 0; base < ALL; base += THREADS) {
                const u32 index = base + threadIdx.x;
                const int at = THREADS % CHUNKS ? index % CHUNKS * 16 : threadIdx.x % CHUNKS * 16;
                const int which = THREADS % CHUNKS ? index / CHUNKS : base / CHUNKS + threadIdx.x / CHUNKS;
                if (base + THREADS > ALL && index >= ALL) return;
                const bool inside = ROW_BYTES % STAGE_BYTES == 0 || start(stage) + at < ROW_BYTES;
                const u8* source;
                if (row(which, source)) copy_async(target + which * PITCH + at, source + start(stage) + at, inside);
            }
        }
    }
};

using Codes = Plane<BITS, 1, 16, (DEPTH + BLOCK - 1) / BLOCK * BLOCK>;
using Scales = Plane<QUANTIZED ? 8 * sizeof(T) : 0, BLOCK>;
using Zeros = Plane<ZERO_BITS, BLOCK>;
using Tokens = Plane<8 * sizeof(T), 1, 16 * (X_WORDS < 4 ? X_WORDS : 4)>;

constexpr int SCALES_AT = ROWS * Codes::PITCH, ZEROS_AT = SCALES_AT + ROWS * Scales::PITCH;
constexpr int TOKENS_AT = ZEROS_AT + ROWS * Zeros::PITCH;
constexpr int SLOT_BYTES = TOKENS_AT + (PROLOGUE ? 0 : TOKEN_ROWS * Tokens::PITCH);
constexpr int PADDED_DEPTH = (DEPTH + STEP - 1) / STEP * STEP;
constexpr int PARTIAL_PITCH = ROWS + 4;
constexpr int PARTIALS_AT = STAGES * SLOT_BYTES + (PROLOGUE ? PADDED_DEPTH * sizeof(T) : 0);
static_assert(PARTIALS_AT + (DEPTH_WARPS > 1) * DEPTH_WARPS * TOKEN_ROWS * PARTIAL_PITCH * 4 <= SHARED_BYTES,
              "product.py counts shared memory differently");

// A place in a block's sequence of stages. Tiles of the same features are neighbours, to share them in the L2 cache.
struct Cursor {
    u32 tile, token_tiles;
    int stage = 0, slot = 0;

    __device__ int feature() const { return (MANY_TOKEN_TILES ? tile / token_tiles : tile) * TILE_FEATURES; }
    __device__ i64 token() const { return MANY_TOKEN_TILES ? i64(tile % token_tiles) * TILE_TOKENS : 0; }
    __device__ bool more() const { return tile < (FEATURES + TILE_FEATURES - 1) / TILE_FEATURES * token_tiles; }
    __device__ u8* bytes() const { return dynamic_shared() + slot * SLOT_BYTES; }
    __device__ void advance() {
        slot = slot + 1 == STAGES ? 0 : slot + 1;
        if (++stage == TILE_STAGES) stage = 0, tile += gridDim.x;
    }
};

template <class P>
struct WeightRows {
    const u8* first;

    __device__ bool operator()(int row, const u8*& source, int feature) const {
        source = first + i64(feature) * P::ROW_BYTES + (i64(row / TILE_FEATURES) * FEATURES + row % TILE_FEATURES) * P::ROW_BYTES;
        return FEATURES % TILE_FEATURES == 0 || feature + row % TILE_FEATURES < FEATURES;
    }

    __device__ __forceinline__ void fetch(u8* target, const Cursor& at) const {
        P::template fetch<ROWS>(target, at.stage, [&](int row, const u8*& source) { return (*this)(row, source, at.feature()); });
    }

    __device__ __forceinline__ void prefetch(int row, const Cursor& at) const {
        const u8* source;
        if (P::PITCH && (*this)(row, source, at.feature()))
            prefetch_to_l2(source + P::start(at.stage), min(+P::STAGE_BYTES, P::ROW_BYTES - P::start(at.stage)));
    }
};

// One word of codes as X_WORDS words of T. A narrow pair holds codes i and i + PER_WORD / 2, which lie 16 bits apart.
__device__ __forceinline__ void dequantize(u32* words, u32 codes, const u8* slot, int row, int stage, int depth) {
    constexpr u32 MASK = (1ull << BITS) - 1;
    const T scale = *(const T*)(slot + SCALES_AT + row * Scales::PITCH + Scales::bit(stage, depth) / 8);
    const u8* zero_at = slot + ZEROS_AT + row * Zeros::PITCH + Zeros::bit(stage, depth) / 8;
    const u32 zero = ZERO_BITS == BITS ? *zero_at >> Zeros::bit(stage, depth) % 8 & MASK : MASK / 2 + 1;
    if constexpr (sizeof(T) == 2 && ZERO_BITS <= BITS && (BITS == 4 || detail::same<T, f16>)) {
        // Under an exponent at which the last bit counts 1, a code is its own value plus a constant.
        constexpr u32 BASE = detail::same<T, f16> ? 0x64006400 : 0x43004300;
        constexpr u32 ONES = detail::same<T, f16> ? 0x3c003c00 : 0x3f803f80, SIGNS = 0x80008000;
        const u32 scales = bit_cast<u32>(Pack<T, 2>{{scale, scale}}), offsets = zero * 0x10001 + (BASE | SIGNS);
#pragma unroll
        for (int i = 0; i < X_WORDS; ++i) {
            const u32 biased = mask_and_set(codes >> BITS * i, MASK * 0x10001, BASE);
            words[i] = fma_pairs<T>(fma_pairs<T>(biased, ONES, offsets), scales, SIGNS);
        }
    } else {
        const f32 offset = ZERO_BITS > BITS ? convert<f32>(*(const T*)zero_at) : f32(zero);
        const auto value = [&](int i) {
            return (bit_cast<f32>(mask_and_set(codes >> BITS * i, MASK, 0x4b000000)) - 0x1p23f - offset) * convert<f32>(scale);
        };
#pragma unroll
        for (int i = 0; i < X_WORDS; ++i) {
            if constexpr (sizeof(T) == 4) words[i] = bit_cast<u32>(value(i));
            else words[i] = bit_cast<u32>(narrow<T>({value(i), value(i + X_WORDS)}));
        }
    }
}

// Adds one step. `x` is the first of the warp's tokens, of which `tokens` are real.
__device__ __forceinline__ void multiply(Sum (&sums)[ROW_TILES][TOKEN_TILES], const u8* slot, const u8* x, int first_row,
                                         int tokens, int stage, int depth) {
    const int lane = threadIdx.x % 32;
    const auto row_of = [&](int m) { return m / FEATURE_TILES * TILE_FEATURES + first_row + m % FEATURE_TILES * 16; };
    u32 w[ROW_TILES][4];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
        load_matrices(w[m], slot + (row_of(m) + lane % 16) * Codes::PITCH + depth * BITS / 8 + lane / 16 * 16);

    // A lane's words of x for each half of the step. The order of the depth is free, as long as both sides agree.
    Pack<u32, X_WORDS> halves[TOKEN_TILES][2] = {};
    x += depth * sizeof(T);
    if constexpr (!QUANTIZED && TOKEN_TILES % 2 == 0) {
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n += 2) {
            u32 words[4];
            load_matrices(words, x + (8 * n + lane / 16 * 8 + lane % 8) * Tokens::PITCH + lane / 8 % 2 * 16);
#pragma unroll
            for (int i = 0; i < 4; ++i) halves[n + i / 2][i % 2].v[0] = words[i];
        }
    } else {
#pragma unroll
        for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
            const int token = i / 2 * 8 + lane / 4;
            const u32* words = (const u32*)(x + token * Tokens::PITCH) + (i % 2 * 4 + lane % 4) * X_WORDS;
            if (token < tokens) halves[i / 2][i % 2] = load<X_WORDS>(words);
        }
    }

    const auto add = [&](auto left_words, auto right_words) {
        Right right[TOKEN_TILES];
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; ++n) right[n] = Right(right_words(n).v);
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) {
            const Left left(left_words(m).v);
#pragma unroll
            for (int n = 0; n < TOKEN_TILES; ++n) sums[m][n].add(left, right[n]);
        }
    };
    if constexpr (!QUANTIZED) {
        add([&](int m) { return bit_cast<Pack<u32, 4>>(w[m]); },
            [&](int n) { return Pack<u32, 2>{{halves[n][0].v[0], halves[n][1].v[0]}}; });
    } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 plain[ROW_TILES][2][X_WORDS];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i)
                dequantize(plain[i / 2][i % 2], w[i / 2][2 * half + i % 2], slot, row_of(i / 2) + i % 2 * 8 + lane / 4, stage,
                           depth + (4 * half + lane % 4) * PER_WORD);
#pragma unroll
            for (int j = 0; j < X_WORDS; j += 2)
                add([&](int m) { return Pack<u32, 4>{{plain[m][0][j], plain[m][1][j], plain[m][0][j + 1], plain[m][1][j + 1]}}; },
                    [&](int n) {
                        const u32* words = halves[n][half].v;
                        if (sizeof(T) == 4) return Pack<u32, 2>{{words[j], words[j + 1]}};
                        const u32 low = words[j / 2], high = words[(j + X_WORDS) / 2];
                        return Pack<u32, 2>{{__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)}};
                    });
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
product(i64 tokens, const T* x, i64 x_stride, const u8* code_bytes, const u8* scale_bytes, const u8* zero_bytes PARAMETERS) {
    const Epilogue epilogue = EPILOGUE;
    const WeightRows<Codes> codes = {code_bytes};
    const WeightRows<Scales> scales = {scale_bytes};
    const WeightRows<Zeros> zeros = {zero_bytes};
    const auto fetch_weights = [&](const Cursor& at) {
        codes.fetch(at.bytes(), at), scales.fetch(at.bytes() + SCALES_AT, at), zeros.fetch(at.bytes() + ZEROS_AT, at);
    };
    const auto fetch_tokens = [&](const Cursor& at) {
        if (!PROLOGUE) Tokens::fetch<TOKEN_ROWS>(at.bytes() + TOKENS_AT, at.stage, [&](int row, const u8*& source) {
            source = (const u8*)(x + (at.token() + row) * x_stride);
            return at.token() + row < tokens;
        });
    };

    const Cursor first = {blockIdx.x, MANY_TOKEN_TILES ? u32((tokens + TILE_TOKENS - 1) / TILE_TOKENS) : 1};
    Cursor ahead = first, fetched = first;

    // Only idle time on the memory bus is lost. So the next kernel starts, and asks for its weights, just when this
    // one has asked for all of its own; and the L2 cache extends the ring, to bridge the kernels in between.
    bool asking = true;
    const auto look_ahead = [&](bool prefetch) {
        if (!asking) return;
        if (prefetch && threadIdx.x % 32 < (ROWS + THREADS / 32 - 1) / (THREADS / 32)) {
            const int row = threadIdx.x % 32 * (THREADS / 32) + threadIdx.x / 32;
            if (row < ROWS) codes.prefetch(row, ahead), scales.prefetch(row, ahead), zeros.prefetch(row, ahead);
        }
        ahead.advance();
        if (!(asking = ahead.more())) start_next_kernel();
    };
#pragma unroll 1
    for (int i = 0; i < STAGES + LOOKAHEAD && asking; ++i) {
        if (i < STAGES) fetch_weights(ahead);
        look_ahead(i >= STAGES);
    }

    T* const resident = (T*)(dynamic_shared() + STAGES * SLOT_BYTES);
    if (PROLOGUE && DEPTH + threadIdx.x < PADDED_DEPTH) resident[DEPTH + threadIdx.x] = T{};
    WAIT_AND_RUN_PROLOGUE(resident);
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
        constexpr int RESULTS = DEPTH_WARPS > 1 ? (TOKEN_ROWS * TILE_FEATURES + THREADS - 1) / THREADS : 0;
        Epilogue::Operands operands[RESULTS + !RESULTS];
#pragma unroll
        for (int i = 0; i < RESULTS; ++i) {
            const int t = (i * THREADS + threadIdx.x) / TILE_FEATURES, f = (i * THREADS + threadIdx.x) % TILE_FEATURES;
            if (real(t, f)) operands[i] = epilogue.fetch(token + t, feature + f);
        }

        f32 totals[ROW_TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
        for (int stage = 0; stage < TILE_STAGES; ++stage, at.advance()) {
            if (begun) wait_for_copies<STAGES - 2>();
            else wait_for_copies<STAGES - 1>();
            __syncthreads();  // this stage has arrived, and no warp still reads the one before
            if (begun) {
                if (fetched.more()) fetch_weights(fetched), fetch_tokens(fetched);
                commit_copies();
                fetched.advance();
                look_ahead(LOOKAHEAD > 0);
            }
            begun = true;
            const u8* x_tile = PROLOGUE ? (const u8*)(resident + stage * STAGE_DEPTH)
                                        : at.bytes() + TOKENS_AT + first_token * Tokens::PITCH;
            Sum sums[ROW_TILES][TOKEN_TILES];
#pragma unroll
            for (int i = 0; i < ROW_TILES * TOKEN_TILES; ++i) sums[i / TOKEN_TILES][i % TOKEN_TILES] = Sum(totals[i / TOKEN_TILES][i % TOKEN_TILES]);
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                const int depth = (step * DEPTH_WARPS + depth_warp) * STEP;
                if (DEPTH % STAGE_DEPTH == 0 || stage * STAGE_DEPTH + depth < DEPTH)
                    multiply(sums, at.bytes(), x_tile, first_row, real_tokens - first_token, stage, depth);
            }
#pragma unroll
            for (int i = 0; i < ROW_TILES * TOKEN_TILES; ++i) sums[i / TOKEN_TILES][i % TOKEN_TILES].read(totals[i / TOKEN_TILES][i % TOKEN_TILES]);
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
                    for (int part = 0; part < PARTS; ++part) sums[part] = totals[part * FEATURE_TILES + i / 4][n][i % 4];
                    if (!real(t, f)) continue;
                    if (DEPTH_WARPS > 1) {
#pragma unroll
                        for (int part = 0; part < PARTS; ++part)
                            partials[(depth_warp * TOKEN_ROWS + t) * PARTIAL_PITCH + part * TILE_FEATURES + f] = sums[part];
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
                sums[j % PARTS] += partials[(j / PARTS * TOKEN_ROWS + t) * PARTIAL_PITCH + j % PARTS * TILE_FEATURES + f];
            epilogue.finish(operands[i], sums, token + t, feature + f);
        }
    }
}
