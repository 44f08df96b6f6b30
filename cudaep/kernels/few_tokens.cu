// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for a few tokens, at the rate of memory.
//
// A block has 8 tokens and 16 features of each of w's PARTS matrices, and its warps split the depth. Weights go
// straight to registers, AHEAD steps before their use, and the first of them while the previous kernel still runs.

constexpr int THREADS = 32 * WARPS, ROWS = 2 * PARTS;  // of w, for each lane

// In a step, a lane takes one chunk of 16 bytes from each of its rows. Four lanes share a row.
constexpr int CHUNK = 4 * PER_WORD, CHUNKS = (DEPTH + CHUNK - 1) / CHUNK;
constexpr int STEPS = (CHUNKS + 4 * WARPS - 1) / (4 * WARPS);
constexpr bool RAGGED = DEPTH != STEPS * 4 * WARPS * CHUNK;
constexpr int SCALINGS = QUANTIZED && CHUNK > BLOCK ? CHUNK / BLOCK : 1;

struct Step {
    Pack<u32, 4> codes[ROWS];
    Scaling scalings[ROWS][SCALINGS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
few_tokens(i64 all_tokens, const T* x, i64 x_stride, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    // Blocks of the same features are neighbours, so that all but the first find their weights in the L2 cache.
    const u32 token_tiles = PROLOGUE || MOST_TOKENS <= 8 ? 1 : u32(all_tokens + 7) / 8;
    const int first_token = blockIdx.x % token_tiles * 8, tokens = min(int(all_tokens) - first_token, 8);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, feature = blockIdx.x / token_tiles * 16;
    const u32 first_chunk = warp * STEPS * 4 + lane % 4;

    const auto fetch = [&](int step) {
        Step fetched = {};
        const u32 chunk = first_chunk + 4 * step;
        if (RAGGED && chunk >= CHUNKS) return fetched;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int own = feature + r % 2 * 8 + lane / 4;
            const i64 row = r / 2 * FEATURES + (FEATURES % 16 ? min(own, FEATURES - 1) : own);
            fetched.codes[r] = load_once(codes + row * CODE_ROW + first_chunk * 16 + step * 64);
#pragma unroll
            for (int i = 0; i < (QUANTIZED ? SCALINGS : 0); ++i) {
                const u32 block = CHUNK >= BLOCK ? chunk * SCALINGS + i : chunk / (BLOCK / CHUNK + (BLOCK < CHUNK));
                fetched.scalings[r][i] = Scaling(scales + row * SCALE_ROW, block, zeros + row * ZERO_ROW, block);
            }
        }
        return fetched;
    };
    constexpr int RING = AHEAD < STEPS ? AHEAD : STEPS;
    Step ring[RING];
#pragma unroll
    for (int i = 0; i < RING; ++i) ring[i] = fetch(i);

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
            const Step now = ring[i];
            if (step + RING < STEPS) ring[i] = fetch(step + RING);

            // Raw weights meet x a chunk at a time, and codes a word at a time.
            constexpr int WORDS = QUANTIZED ? X_WORDS : 4, PIECE = WORDS * 4 / sizeof(T);
#pragma unroll
            for (int piece = 0; piece < CHUNK / PIECE; ++piece) {
                const u32 depth = (first_chunk + 4 * step) * CHUNK + piece * PIECE;
                Pack<u32, WORDS> words = {}, rows[ROWS];
                if (has_token && (!RAGGED || depth < DEPTH)) words = load<WORDS>((const u32*)(token + depth));
#pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    const auto plain = now.scalings[r][piece * SCALINGS / 4](now.codes[r].v[piece]);
                    memcpy(rows + r, QUANTIZED ? plain.v : now.codes[r].v, sizeof(*rows));
                }
#pragma unroll
                for (int j = 0; j < WORDS; j += 2)
#pragma unroll
                    for (int part = 0; part < PARTS; ++part)
                        sums[part].add(left_of(rows[2 * part], rows[2 * part + 1], j), right_of(words, j));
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
