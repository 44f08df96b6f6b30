// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for a few tokens, at the rate of memory.
//
// A block has 8 tokens and 16 features of each of w's PARTS matrices, and its warps split the depth. Weights go
// straight to registers, AHEAD steps before their use, and the first of them while the previous kernel still runs.

constexpr int THREADS = 32 * WARPS, STEPS = (ALL_STEPS + WARPS - 1) / WARPS;
constexpr bool RAGGED = DEPTH != STEPS * WARPS * STEP_DEPTH;

// The token's operand for words j and j + 1 of a piece of weights.
__device__ __forceinline__ Right right_of(const Piece& x, int j) {
    if (!PAIRS_APART) return Right(x.v + j);
    const u32 low = x.v[j / 2], high = x.v[(j + PIECE_WORDS) / 2];
    const u32 words[2] = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
    return Right(words);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
few_tokens(i64 all_tokens, const T* x, i64 x_stride, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    // Blocks of the same features are neighbours, so that all but the first find their weights in the L2 cache.
    const u32 token_tiles = PROLOGUE || MOST_TOKENS <= 8 ? 1 : u32(all_tokens + 7) / 8;
    const int first_token = blockIdx.x % token_tiles * 8, tokens = min(int(all_tokens) - first_token, 8);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, feature = blockIdx.x / token_tiles * 16;
    const u32 first_chunk = warp * STEPS * TURNS * 4 + lane % 4;

    const Planes w = {codes, scales, zeros};
    const auto fetch = [&](int step, int part) { return Step::fetch({w, part, feature, u32(warp * STEPS), step}, RAGGED); };
    constexpr int RING = AHEAD < STEPS ? AHEAD : STEPS;
    Step ring[RING][PARTS];
#pragma unroll
    for (int i = 0; i < RING * PARTS; ++i) ring[i / PARTS][i % PARTS] = fetch(i / PARTS, i % PARTS);

    __shared__ Pack<T, 16 / sizeof(T)> computed[PROLOGUE ? DEPTH * sizeof(T) / 16 : 1];
    WAIT_AND_RUN_PROLOGUE(computed->v);
    if (PROLOGUE) __syncthreads();
    const T* token = PROLOGUE ? computed->v : x + (first_token + lane / 4) * x_stride;
    const bool has_token = lane / 4 < tokens;  // the others' reads would quadruple the L1 cache's work

    // Each of the first threads finishes one result, whose operands it asks for now.
    const int own_token = threadIdx.x / 16, own_feature = feature + threadIdx.x % 16;
    const bool finishes = own_token < tokens && own_feature < FEATURES;
    Epilogue::Operands operands;
    if (finishes) operands = epilogue.fetch(first_token + own_token, own_feature);

    f32 totals[PARTS][4] = {};
    constexpr int ROUNDS = (STEPS + RING - 1) / RING;
#pragma unroll(ROUNDS <= 8 ? ROUNDS : 1)
    for (int round = 0; round < ROUNDS; ++round) {
        Sum sums[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) sums[part] = Sum(totals[part]);
#pragma unroll
        for (int i = 0; i < RING; ++i) {
            const int step = round * RING + i;
            if (STEPS % RING && step >= STEPS) break;
            Step now[PARTS];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                now[part] = ring[i][part].unpacked(w);
                if (step + RING < STEPS) ring[i][part] = fetch(step + RING, part);
            }

#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece) {
                const u32 depth = (first_chunk + 4 * TURNS * step) * CHUNK + piece * (QUANTIZED ? PER_WORD : 4 * CHUNK);
                Piece words = {}, rows[PARTS][2];
                if (has_token && (!RAGGED || depth < DEPTH)) words = load<PIECE_WORDS>((const u32*)(token + depth));
#pragma unroll
                for (int r = 0; r < 2 * PARTS; ++r) rows[r / 2][r % 2] = now[r / 2].piece(r % 2, piece);
#pragma unroll
                for (int j = 0; j < PIECE_WORDS; j += 2)
#pragma unroll
                    for (int part = 0; part < PARTS; ++part) {
                        const Piece &upper = rows[part][0], &lower = rows[part][1];
                        const u32 left[4] = {upper.v[j], lower.v[j], upper.v[j + 1], lower.v[j + 1]};
                        sums[part].add(Left(left), right_of(words, j));
                    }
            }
        }
#pragma unroll
        for (int part = 0; part < PARTS; ++part) sums[part].read(totals[part]);
    }

    // Element i of a lane's sums is feature lane / 4 + 8 * (i / 2) and token 2 * (lane % 4) + i % 2.
    __shared__ f32 partials[WARPS][PARTS][PROLOGUE ? 1 : 8][20];
#pragma unroll
    for (int i = 0; i < 4 * PARTS; ++i)
        if (lane % 4 * 2 + i % 2 < tokens)
            partials[warp][i / 4][lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = totals[i / 4][i % 4];
    __syncthreads();
    if (!finishes) return;
    f32 sums[PARTS] = {};
#pragma unroll
    for (int i = 0; i < PARTS * WARPS; ++i) sums[i % PARTS] += partials[i / PARTS][i % PARTS][own_token][threadIdx.x % 16];
    epilogue.finish(operands, sums, first_token + own_token, own_feature);
}
