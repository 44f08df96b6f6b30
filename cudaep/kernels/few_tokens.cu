// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for a few tokens, at the rate of memory.
//
// A block has 8 tokens and 16 features of each of w's PARTS matrices, and its warps split the depth. Weights go
// straight to registers, AHEAD steps before their use. The first of them are read while the previous kernel still runs,
// and if they are all of a packed weight, also decoded.

constexpr int THREADS = 32 * WARPS, STEPS = (ALL_STEPS + WARPS - 1) / WARPS, RING = AHEAD < STEPS ? AHEAD : STEPS;
constexpr bool RAGGED = DEPTH != STEPS * WARPS * STEP_DEPTH;

// Loads return in order, so one of a token or a scale would wait for all the weights that were asked for before it.
// Where they fit, a single token and the block's scales lie in shared memory instead.
constexpr int TOKEN_BYTES = DEPTH * sizeof(T), TOKEN_PIECES = TOKEN_BYTES / sizeof(Piece);
constexpr bool KEEPS_TOKEN = PROLOGUE || (QUANTIZED && TOKEN_BYTES <= 32 << 10);

// A lane's chunk of codes has one scale. For a single token, each of a row's four lanes then gets a column of the
// product to itself, and scales its sum in place of 32 weights.
constexpr bool SCALES_SUMS = PAIRS_APART && SCALINGS == 1 && ZERO_BITS <= BITS;

template <int TOKENS> using Partials = f32[WARPS][PARTS][TOKENS][20];

union Room {
    struct {
        Piece token[KEEPS_TOKEN ? TOKEN_PIECES : 1];
        Partials<1> partials;
    } one;
    Partials<PROLOGUE ? 1 : 8> several;
};

// An odd number of chunks spreads the rows over the banks.
constexpr int SCALE_PITCH = SCALE_ROW | 16, ZERO_PITCH = ZERO_ROW | 16;
constexpr bool KEEPS_SCALES = QUANTIZED && sizeof(Room) + 16 * PARTS * (SCALE_PITCH + ZERO_PITCH) <= 46 << 10;

template <int ROW> struct alignas(16) KeptRows {
    u8 rows[PARTS][16][KEEPS_SCALES && ROW ? ROW | 16 : 1];

    __device__ __forceinline__ void fetch(const u8* plane, int feature) {
        if constexpr (KEEPS_SCALES && ROW > 0) {
            EACH(part, PARTS) EACH(i, (ROW + THREADS - 1) / THREADS) {
                const u32 chunk = threadIdx.x + i * THREADS, row = chunk / (ROW / 16);
                if (ROW % THREADS && chunk >= ROW) break;
                copy_async(rows[part][row] + chunk % (ROW / 16) * 16, plane + i64(part * FEATURES + feature) * ROW + chunk * 16,
                           FEATURES % 16 == 0 || feature + row < FEATURES);
            }
        }
    }
};

struct Shared {
    KeptRows<SCALE_ROW> scales;
    KeptRows<ZERO_ROW> zeros;
    Room room;
};

// A token's words, paired as a piece of weights has them.
__device__ __forceinline__ Piece paired(const Piece& x) {
    Piece words = x;
    if (PAIRS_APART)
        EACH(j, PIECE_WORDS) words.v[j] = __byte_perm(x.v[j / 2], x.v[(j + PIECE_WORDS) / 2], j % 2 ? 0x7632 : 0x5410);
    return words;
}

// Each warp brings its own share of the token into shared memory, perhaps from there.
__device__ __forceinline__ void keep_token(Piece* kept, const Piece* token) {
    constexpr int SHARE = STEPS * PIECES * 4, TIMES = (SHARE + 31) / 32;
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * SHARE + lane;
    const auto exists = [&](int i) { return (SHARE % 32 == 0 || 32 * i + lane < SHARE) && (!RAGGED || first + 32 * i < TOKEN_PIECES); };
    Piece words[TIMES];
    EACH(i, TIMES) if (exists(i)) words[i] = load<PIECE_WORDS>(token[first + 32 * i].v);
    EACH(i, TIMES) if (exists(i)) store(kept[first + 32 * i].v, paired(words[i]));
    __syncwarp();
}

// Keeps the compiler from putting the work for a word off until its use.
__device__ __forceinline__ void compute_now(u32& word) {
#ifndef CUDAEP_EMULATOR
    asm volatile("" : "+r"(word));
#endif
}

// A lane's weights of one step, as the tensor cores take them.
struct Decoded {
    Piece pieces[PIECES][2];
    T scales[2];
};

// `begin` waits for the inputs, and with a PROLOGUE leaves the token where it is told.
template <bool ONE, class Begin>
__device__ __forceinline__ void multiply(Shared& shared, int all_tokens, const T* x, i64 x_stride, Planes w,
                                         const Epilogue& epilogue, Begin begin) {
    constexpr bool LATE = ONE && SCALES_SUMS;
    // Blocks of the same features are neighbours, so that all but the first find their weights in the L2 cache.
    const u32 token_tiles = ONE || MOST_TOKENS <= 8 ? 1 : u32(all_tokens + 7) / 8;
    const int first_token = blockIdx.x % token_tiles * 8, tokens = ONE ? 1 : min(all_tokens - first_token, 8);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, feature = blockIdx.x / token_tiles * 16;
    const u32 first_chunk = warp * STEPS * TURNS * 4 + lane % 4;

    shared.scales.fetch(w.scales, feature), shared.zeros.fetch(w.zeros, feature);
    if (KEEPS_SCALES) commit_copies();
    const auto source = [&](int step, int part) { return Source{w, part, feature, u32(warp * STEPS), step}; };
    Step ring[RING][PARTS];
    EACH(part, PARTS) EACH(i, RING) ring[i][part] = Step::fetch(source(i, part), RAGGED);

    const auto decode = [&](Step step, const Source& from) {
        step = step.unpacked(w);
        Decoded decoded;
        EACH(r, 2) {
            const int row = 8 * r + lane / 4;
            // No `if constexpr`: in a template's lambda, NVRTC discards the statement after an unbraced loop along with it.
            if (KEEPS_SCALES) EACH(j, SCALINGS) {
                step.scalings[r][j] = {};
                if (!RAGGED || from.has(0))
                    step.scalings[r][j] = {shared.scales.rows[from.part][row], from.block(j), shared.zeros.rows[from.part][row], from.block(j)};
            }
            decoded.scales[r] = step.scalings[r][0].scale;
            EACH(piece, PIECES) decoded.pieces[piece][r] = step.template piece<QUANTIZED, !LATE>(r, piece);
        }
        return decoded;
    };
    constexpr bool EARLY = PACKED && STEPS == RING;
    Decoded ready[RING][PARTS];
    if (EARLY) EACH(i, RING) EACH(part, PARTS) {
        ready[i][part] = decode(ring[i][part], source(i, part));
        EACH(j, 2 * PIECES * PIECE_WORDS) compute_now(ready[i][part].pieces[j / 2 % PIECES][j % 2].v[j / 2 / PIECES]);
    }

    begin((T*)shared.room.one.token);
    // Each of the first threads finishes one result, whose operands it asks for now.
    const int own_token = threadIdx.x / 16, own_feature = feature + threadIdx.x % 16;
    const bool finishes = own_token < tokens && own_feature < FEATURES;
    Epilogue::Operands operands;
    if (finishes) operands = epilogue.fetch(first_token + own_token, own_feature);
    if (ONE && !PROLOGUE) keep_token(shared.room.one.token, (const Piece*)x);
    if (KEEPS_SCALES) wait_for_copies<0>();
    if (KEEPS_SCALES || PROLOGUE) __syncthreads();
    if (PROLOGUE && PAIRS_APART) keep_token(shared.room.one.token, shared.room.one.token);
    const T* token = ONE ? (const T*)shared.room.one.token : x + (first_token + lane / 4) * x_stride;
    // Lanes without a token read nothing, which would quadruple the L1 cache's work.
    const bool has_token = LATE ? lane / 4 == lane % 4 * 2 : lane / 4 < tokens;

    f32 totals[PARTS][4] = {};
    Piece words[PIECES] = {};
    constexpr int ROUNDS = (STEPS + RING - 1) / RING;
#pragma unroll(ROUNDS <= 8 ? ROUNDS : 1)
    for (int round = 0; round < ROUNDS; ++round) {
        EACH(i, RING) {
            const int step = round * RING + i;
            if (STEPS % RING && step >= STEPS) break;
            EACH(piece, PIECES) {
                const u32 depth = (first_chunk + 4 * TURNS * step) * CHUNK + piece * (QUANTIZED ? PER_WORD : 4 * CHUNK);
                if (RAGGED) words[piece] = {};
                if (has_token && (!RAGGED || depth < DEPTH)) words[piece] = load<PIECE_WORDS>((const u32*)(token + depth));
            }
            EACH(part, PARTS) {
                const Decoded now = EARLY ? ready[i][part] : decode(ring[i][part], source(step, part));
                if (step + RING < STEPS) ring[i][part] = Step::fetch(source(step + RING, part), RAGGED);
                f32 unscaled[4] = {};
                Sum sum(LATE ? unscaled : totals[part]);
                EACH(piece, PIECES) {
                    const Piece right = ONE ? words[piece] : paired(words[piece]);
                    const auto& [upper, lower] = now.pieces[piece];
                    EACH(j, PIECE_WORDS / 2) {
                        const u32 left[4] = {upper.v[2 * j], lower.v[2 * j], upper.v[2 * j + 1], lower.v[2 * j + 1]};
                        sum.add(Left(left), Right(right.v + 2 * j));
                    }
                }
                sum.read(LATE ? unscaled : totals[part]);
                if (LATE) EACH(r, 2) totals[part][2 * r] = fma(unscaled[2 * r], convert<f32>(now.scales[r]), totals[part][2 * r]);
            }
        }
    }
    if (LATE) EACH(i, 2 * PARTS) {
        f32& total = totals[i / 2][i % 2 * 2];
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
    }

    // Element i of a lane's sums is feature lane / 4 + 8 * (i / 2) and token 2 * (lane % 4) + i % 2.
    auto& partials = *(Partials<ONE ? 1 : 8>*)(ONE ? (void*)shared.room.one.partials : shared.room.several);
    EACH(i, 4 * PARTS)
        if (lane % 4 * 2 + i % 2 < tokens)
            partials[warp][i / 4][lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = totals[i / 4][i % 4];
    __syncthreads();
    if (!finishes) return;
    f32 sums[PARTS] = {};
    EACH(i, PARTS * WARPS) sums[i % PARTS] += partials[i / PARTS][i % PARTS][own_token][threadIdx.x % 16];
    epilogue.finish(operands, sums, first_token + own_token, own_feature);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
few_tokens(i64 tokens, const T* x, i64 x_stride, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    __shared__ Shared shared;
    const auto begin = [&](T* token) { WAIT_AND_RUN_PROLOGUE(token); };
    if constexpr (KEEPS_TOKEN)
        if (PROLOGUE || tokens == 1) return multiply<true>(shared, 1, x, x_stride, {codes, scales, zeros}, EPILOGUE, begin);
    if constexpr (!PROLOGUE) multiply<false>(shared, tokens, x, x_stride, {codes, scales, zeros}, EPILOGUE, begin);
}
