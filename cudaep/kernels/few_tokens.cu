// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T for a few tokens, at the rate of memory.
//
// A block has 8 tokens and 16 features of each of w's PARTS matrices, and its warps split the depth. Weights go
// straight to registers, AHEAD steps before their use, and the first of them while the previous kernel still runs.

constexpr int THREADS = 32 * WARPS;

// In a step, a lane takes TURNS chunks of 16 bytes from each of its rows. Four lanes share a row.
constexpr int TURNS = QUANTIZED ? 1 : TILE_CHUNKS;
constexpr int CHUNK = 4 * PER_WORD, CHUNKS = (DEPTH + CHUNK - 1) / CHUNK;
constexpr int STEPS = (CHUNKS + 4 * TURNS * WARPS - 1) / (4 * TURNS * WARPS);
constexpr bool RAGGED = DEPTH != STEPS * 4 * TURNS * WARPS * CHUNK;
constexpr int SCALINGS = QUANTIZED && CHUNK > BLOCK ? CHUNK / BLOCK : 1;

// Of one part. A kernel uses the members for its kind of weight, and the others take no registers.
struct Step {
    TileWords words;
    Scaling scalings[2][SCALINGS];
    LaneCodes codes;
    TileHeader header;
};

// With PACKED, `codes`, `scales` and `zeros` are the tiles, their headers and the pool of escapes.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
few_tokens(i64 all_tokens, const T* x, i64 x_stride, const u8* codes, const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    // Blocks of the same features are neighbours, so that all but the first find their weights in the L2 cache.
    const u32 token_tiles = PROLOGUE || MOST_TOKENS <= 8 ? 1 : u32(all_tokens + 7) / 8;
    const int first_token = blockIdx.x % token_tiles * 8, tokens = min(int(all_tokens) - first_token, 8);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, feature = blockIdx.x / token_tiles * 16;
    const u32 first_chunk = warp * STEPS * TURNS * 4 + lane % 4;

    const auto fetch = [&](int step, int part) {
        Step fetched = {};
        const u32 chunk = first_chunk + 4 * TURNS * step;
        if (RAGGED && chunk >= CHUNKS) return fetched;
        if constexpr (PACKED) {
            const i64 tile = i64((part * FEATURES + feature) / TILE_ROWS) * (DEPTH / TILE_COLUMNS) + warp * STEPS + step;
#pragma unroll
            for (int i = 0; i < 3; ++i) fetched.codes.runs[i] = load_once(codes + tile * TILE_BYTES + 512 * i + 16 * lane);
            fetched.header = bit_cast<TileHeader>(load_early<2>((const u32*)scales + 2 * tile));
            return fetched;
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const int own = feature + r * 8 + lane / 4;
            const i64 row = part * FEATURES + (FEATURES % 16 ? min(own, FEATURES - 1) : own);
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn)
                if (CHUNKS % (4 * TURNS) == 0 || chunk + 4 * turn < CHUNKS)
                    fetched.words.chunks[r][turn] =
                        load_once(codes + row * CODE_ROW + first_chunk * 16 + (step * TURNS + turn) * 64);
#pragma unroll
            for (int i = 0; i < (QUANTIZED ? SCALINGS : 0); ++i) {
                const u32 block = CHUNK >= BLOCK ? chunk * SCALINGS + i : chunk / (BLOCK / CHUNK + (BLOCK < CHUNK));
                fetched.scalings[r][i] = Scaling(scales + row * SCALE_ROW, block, zeros + row * ZERO_ROW, block);
            }
        }
        return fetched;
    };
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
                now[part] = ring[i][part];
                if (PACKED)
                    now[part].words = bit_cast<TileWords>(decode_lane<T>(now[part].codes, now[part].header, (const u32*)zeros));
                if (step + RING < STEPS) ring[i][part] = fetch(step + RING, part);
            }

            // Raw weights meet x a chunk at a time, and codes a word at a time.
            constexpr int WORDS = QUANTIZED ? X_WORDS : 4, PIECE = WORDS * 4 / sizeof(T);
#pragma unroll
            for (int piece = 0; piece < (QUANTIZED ? 4 : TURNS); ++piece) {
                const u32 depth = (first_chunk + 4 * TURNS * step) * CHUNK + piece * (QUANTIZED ? PIECE : 4 * CHUNK);
                Pack<u32, WORDS> words = {}, rows[2 * PARTS];
                if (has_token && (!RAGGED || depth < DEPTH)) words = load<WORDS>((const u32*)(token + depth));
#pragma unroll
                for (int r = 0; r < 2 * PARTS; ++r) {
                    const auto& chunks = now[r / 2].words.chunks[r % 2];
                    if constexpr (QUANTIZED) {
                        const auto plain = now[r / 2].scalings[r % 2][piece * SCALINGS / 4](chunks[0].v[piece]);
                        memcpy(rows + r, plain.v, sizeof(*rows));
                    } else {
                        memcpy(rows + r, chunks[piece].v, sizeof(*rows));
                    }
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
