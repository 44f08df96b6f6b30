// out = softmax(SCALE * q k^T + mask) v, without ever storing the scores (flash attention).
//
// A block takes a tile of one head's queries, and streams that head's keys and values through shared
// memory. Its warps form a grid of QUERY_WARPS by KEY_WARPS: each has ROW_TILES times 16 queries, and
// KEY_GROUPS times 16 keys of every tile. attention.py defines T and the constants not defined here.
//
// In every fragment of sums, element i of a lane lies in row lane / 4 + 8 * (i / 2) and in column
// 2 * (lane % 4) + i % 2. So a lane has two rows of each 16, which it shares with three others.

constexpr int THREADS = 32 * QUERY_WARPS * KEY_WARPS;
constexpr int WARP_QUERIES = 16 * ROW_TILES, TILE_QUERIES = WARP_QUERIES * QUERY_WARPS;
constexpr int WARP_KEYS = 16 * KEY_GROUPS, TILE_KEYS = WARP_KEYS * KEY_WARPS;
constexpr int VALUE_TILES = VALUE_SIZE / 8;
constexpr bool NARROW = sizeof(T) == 2;

// Rows are counted in chunks of 16 bytes, and padded with zeros to the two chunks that one mma takes.
// One more chunk makes the pitch odd, which spreads any eight rows over all the banks.
constexpr int CHUNK = 16 / sizeof(T);
constexpr int HEAD_CHUNKS = HEAD_SIZE / CHUNK, VALUE_CHUNKS = VALUE_SIZE / CHUNK;
template <int CHUNKS> constexpr int PADDED = CHUNKS + CHUNKS % 2;
constexpr int DEPTH_STEPS = PADDED<HEAD_CHUNKS> / 2;
constexpr int K_PITCH = (PADDED<HEAD_CHUNKS> + 1) * CHUNK, V_PITCH = (PADDED<VALUE_CHUNKS> + 1) * CHUNK;
constexpr int Q_PITCH = K_PITCH > V_PITCH ? K_PITCH : V_PITCH;

constexpr f32 LOG2E = 1.4426950408889634f, LOWEST = -3.4028234663852886e38f;

// Only differences from the maximum are multiplied by RATE: log2(e) times a mask of LOWEST overflows.
// A scale that neither reorders the scores nor makes one overflow can wait until then too.
constexpr bool SCALE_LATE = !KEY_MASK && !FULL_MASK && SCALE > 1e-9f && SCALE <= 1;
constexpr f32 RATE = SCALE_LATE ? SCALE * LOG2E : LOG2E;

using Left = LeftOperand<T, SPLIT>;
using Right = RightOperand<T, SPLIT>;
using Sum = ProductSum<T, SPLIT>;

// One warp's softmax over the keys that it has seen so far.
struct alignas(16) Partial {
    f32 values[ROW_TILES][VALUE_TILES][4];  // weighted, and not yet divided by the total
    f32 peak[ROW_TILES][2];                 // never under LOWEST, so that -inf less the peak is no NaN
    f32 total[ROW_TILES][2];                // of this lane's columns alone
};

struct Stage {
    T k[TILE_KEYS][K_PITCH];
    T v[TILE_KEYS][V_PITCH];
};

struct Shared {
    T q[TILE_QUERIES][Q_PITCH];  // and in the end the output
    f32 key_mask[2][TILE_KEYS];
    union {
        Stage stages[STAGES];
        Partial partials[KEY_WARPS > 1 ? THREADS - 32 * QUERY_WARPS : 1];
    };
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attention.py counts shared memory differently");

// One head's part of a tensor.
struct Rows {
    T* first;
    i64 stride;
    __device__ T* operator[](i64 row) const { return first + row * stride; }
};

// Starts copying `count` rows, and fills the rest of the tile with zeros.
template <int CHUNKS, int ROWS, int PITCH>
__device__ __forceinline__ void fetch(T (&tile)[ROWS][PITCH], Rows rows, int first, int count) {
    constexpr int WIDTH = PADDED<CHUNKS>, AT_ONCE = THREADS / WIDTH;
    static_assert(AT_ONCE > 0, "a row needs a thread for each chunk");
    const int row = threadIdx.x / WIDTH, chunk = threadIdx.x % WIDTH;
    if (THREADS % WIDTH && row >= AT_ONCE) return;
    if (WIDTH != CHUNKS && chunk == CHUNKS) count = 0;
    const T* source = rows[first + row] + chunk * CHUNK;
#pragma unroll
    for (int base = 0; base < ROWS; base += AT_ONCE, source += AT_ONCE * rows.stride)
        if (base + AT_ONCE <= ROWS || base + row < ROWS)
            copy_async(&tile[base + row][chunk * CHUNK], source, base + row < count);
}

// What one warp reads, apart from the stages.
struct Inputs {
    const T (*q)[Q_PITCH];
    const T* mask_rows[ROW_TILES][2];
    i64 mask_key_stride;
    int keys;
};

// q k^T for the keys from `at` in the stage.
template <int GROUPS>
__device__ __forceinline__ void score(f32 (&scores)[ROW_TILES][2 * GROUPS][4], const Inputs& in, const Stage& stage,
                                      int at) {
    const int lane = threadIdx.x % 32;
    Sum sums[ROW_TILES][2 * GROUPS];
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) {
        u32 words[4];
        Left q[ROW_TILES];
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) {
            load_matrices(words, &in.q[16 * m + lane % 16][(2 * step + lane / 16) * CHUNK]);
            q[m] = Left(words);
        }
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const int key = at + 16 * group + lane / 16 * 8 + lane % 8;
            load_matrices(words, &stage.k[key][(2 * step + lane / 8 % 2) * CHUNK]);
            const Right k[2] = {Right(words), Right(words + 2)};
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i) sums[i / 2][2 * group + i % 2].add(q[i / 2], k[i % 2]);
        }
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
#pragma unroll
        for (int n = 0; n < 2 * GROUPS; ++n) sums[m][n].read(scores[m][n]);
}

// Turns the scores into weights, and brings what was summed before to the new peak.
template <int TILES>
__device__ __forceinline__ void weigh(f32 (&scores)[ROW_TILES][TILES][4], Partial& partial) {
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        const int m = row / 2, half = row % 2;
        f32 peak = partial.peak[m][half];
#pragma unroll
        for (int n = 0; n < TILES; ++n) peak = fmax(peak, fmax(scores[m][n][2 * half], scores[m][n][2 * half + 1]));
        peak = fmax(peak, shuffle_xor(peak, 1));
        peak = fmax(peak, shuffle_xor(peak, 2));
        const f32 fade = fast_exp2((partial.peak[m][half] - peak) * RATE);
        f32 total = 0;  // a score of NaN or +inf makes it NaN for good
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            f32& weight = scores[m][i / 2][2 * half + i % 2];
            weight = fast_exp2((weight - peak) * RATE);
            total = i ? total + weight : weight;
        }
        partial.peak[m][half] = peak;
        partial.total[m][half] = partial.total[m][half] * fade + total;
#pragma unroll
        for (int i = 0; i < 2 * VALUE_TILES; ++i) partial.values[m][i / 2][2 * half + i % 2] *= fade;
    }
}

// Adds weights times values. Sums of one product already lie as the left operand of the next needs
// them, except that TF32 takes a lane's two columns as depths t and t + 4: v's rows are read to match.
template <int GROUPS>
__device__ __forceinline__ void gather(const f32 (&weights)[ROW_TILES][2 * GROUPS][4], Partial& partial,
                                       const Stage& stage, int at) {
    constexpr int STEPS = NARROW ? GROUPS : 2 * GROUPS;
    const int lane = threadIdx.x % 32;
    u32 words[4];
    Left left[ROW_TILES][STEPS];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if constexpr (NARROW) {
                    const f32* pair = &weights[m][2 * step + i / 2][i % 2 * 2];
                    words[i] = bit_cast<u32>(narrow<T>({pair[0], pair[1]}));
                } else {
                    words[i] = bit_cast<u32>(weights[m][step][i % 2 * 2 + i / 2]);
                }
            }
            left[m][step] = Left(words);
        }
#pragma unroll
    for (int pair = 0; pair < VALUE_TILES; pair += 2) {
        const int tiles = pair + 1 < VALUE_TILES ? 2 : 1;
        Sum sums[2][ROW_TILES];
#pragma unroll
        for (int i = 0; i < tiles * ROW_TILES; ++i)
            sums[i / ROW_TILES][i % ROW_TILES] = Sum(partial.values[i % ROW_TILES][pair + i / ROW_TILES]);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if constexpr (NARROW) {
                load_matrices_transposed(words, &stage.v[at + 16 * step + lane % 16][8 * (pair + lane / 16)]);
            } else {
                const int key = at + 8 * step + lane % 4 * 2;
#pragma unroll
                for (int i = 0; i < 2 * tiles; ++i)
                    words[i] = bit_cast<u32>(stage.v[key + i % 2][8 * (pair + i / 2) + lane / 4]);
            }
#pragma unroll
            for (int n = 0; n < tiles; ++n) {
                const Right v(words + 2 * n);
#pragma unroll
                for (int m = 0; m < ROW_TILES; ++m) sums[n][m].add(left[m][step], v);
            }
        }
#pragma unroll
        for (int i = 0; i < tiles * ROW_TILES; ++i)
            sums[i / ROW_TILES][i % ROW_TILES].read(partial.values[i % ROW_TILES][pair + i / ROW_TILES]);
    }
}

// Takes in GROUPS times 16 keys: those from `at` in the tile that begins with key `first`. Only a
// single group may reach past the last key.
template <int GROUPS>
__device__ __forceinline__ void attend(Partial& partial, const Inputs& in, const Stage& stage, const f32* key_mask,
                                       int first, int at) {
    f32 scores[ROW_TILES][2 * GROUPS][4];
    score<GROUPS>(scores, in, stage, at);
#pragma unroll
    for (int n = 0; n < 2 * GROUPS; ++n) {
        const int column = at + 8 * n + threadIdx.x % 4 * 2;
        Pack<f32, 2> biases = {};
        if (KEY_MASK) biases = load<2>(key_mask + column);
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; ++i) {
            const int key = first + column + i % 2;
            const bool live = GROUPS > 1 || key < in.keys;
            f32 bias = biases.v[i % 2];
            if (FULL_MASK && live) bias = convert<f32>(in.mask_rows[i / 4][i / 2 % 2][key * in.mask_key_stride]);
            f32& x = scores[i / 4][n][i % 4];
            if (!SCALE_LATE) x = fma(x, SCALE, bias);
            if (!live) x = bit_cast<f32>(0xff800000u);  // -inf
        }
    }
    weigh(scores, partial);
    gather<GROUPS>(scores, partial, stage, at);
}

// Adds another warp's share of the keys.
__device__ __forceinline__ void merge(Partial& partial, const Partial& other) {
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        const int m = row / 2, half = row % 2;
        const f32 peak = fmax(partial.peak[m][half], other.peak[m][half]);
        const f32 ours = fast_exp2((partial.peak[m][half] - peak) * RATE);
        const f32 theirs = fast_exp2((other.peak[m][half] - peak) * RATE);
        partial.peak[m][half] = peak;
        partial.total[m][half] = partial.total[m][half] * ours + other.total[m][half] * theirs;
#pragma unroll
        for (int i = 0; i < 2 * VALUE_TILES; ++i) {
            f32& value = partial.values[m][i / 2][2 * half + i % 2];
            value = value * ours + other.values[m][i / 2][2 * half + i % 2] * theirs;
        }
    }
}

// A lane's columns of zero weights times v: zero, or NaN where a value is not finite.
__device__ __forceinline__ void multiply_by_zeros(T* row, Rows v, int keys) {
#pragma unroll 1
    for (int i = 0; i < 2 * VALUE_TILES; ++i) {
        const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        f32 sum = 0;
#pragma unroll 1
        for (int key = 0; key < keys; ++key) sum += 0 * convert<f32>(v[key][column]);
        row[column] = convert<T>(sum);
    }
}

// Divides by the totals, and writes `count` rows by way of the warp's `tile`, 16 bytes a lane.
__device__ __forceinline__ void finish(const Partial& partial, T (*tile)[Q_PITCH], Rows out, int count, Rows v,
                                       int keys) {
    const int lane = threadIdx.x % 32;
    u32 spoilt = 0;
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        f32 total = partial.total[row / 2][row % 2];
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
        spoilt |= u32(total != total) << row;
        const f32 factor = ZERO_NAN_ROWS && total == 0 ? 0 : fast_reciprocal(total);
#pragma unroll
        for (int n = 0; n < VALUE_TILES; ++n) {
            const f32* pair = &partial.values[row / 2][n][row % 2 * 2];
            store(&tile[8 * row + lane / 4][8 * n + lane % 4 * 2], narrow<T>({pair[0] * factor, pair[1] * factor}));
        }
    }
    __syncwarp();
    if (ZERO_NAN_ROWS) {
#pragma unroll 1
        for (int row = lane / 4; spoilt && row < count; row += 8, spoilt >>= 1)
            if (spoilt & 1) multiply_by_zeros(tile[row], v, keys);
        __syncwarp();
    }
    constexpr int WIDTH = VALUE_CHUNKS < 32 ? VALUE_CHUNKS : 32, AT_ONCE = 32 / WIDTH;
    const int row = lane / WIDTH, chunk = lane % WIDTH;
    if (row >= AT_ONCE) return;
    T* target = out[row] + chunk * CHUNK;
#pragma unroll
    for (int base = 0; base < WARP_QUERIES; base += AT_ONCE, target += AT_ONCE * out.stride)
#pragma unroll
        for (int skip = 0; skip < VALUE_CHUNKS; skip += WIDTH)
            if (base + row < count && chunk + skip < VALUE_CHUNKS)
                ((uint4*)target)[skip] = ((const uint4*)tile[base + row])[chunk + skip];
}

// Strides are in elements: between batch entries, heads and rows, and for the mask between keys.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention(
    i64 heads, i64 query_count, i64 key_count,
    T* q_base, i64 q_batch, i64 q_head, i64 q_row,
    T* k_base, i64 k_batch, i64 k_head, i64 k_row,
    T* v_base, i64 v_batch, i64 v_head, i64 v_row,
    T* out_base, i64 out_batch, i64 out_head, i64 out_row,
    T* mask_base, i64 mask_batch, i64 mask_head, i64 mask_row, i64 mask_key) {
    start_next_kernel();
    Shared& shared = *(Shared*)dynamic_shared();
    const int queries = query_count, keys = key_count;

    // Blocks of one head are neighbours, so that they find its keys and values in the L2 cache.
    const u32 query_tiles = u32(queries + TILE_QUERIES - 1) / TILE_QUERIES, pair = blockIdx.x / query_tiles;
    const i64 batch = pair / u32(heads), head = pair % u32(heads);
    const Rows q = {q_base + batch * q_batch + head * q_head, q_row};
    const Rows k = {k_base + batch * k_batch + head * k_head, k_row};
    const Rows v = {v_base + batch * v_batch + head * v_head, v_row};
    const Rows out = {out_base + batch * out_batch + head * out_head, out_row};
    const Rows mask = {mask_base + batch * mask_batch + head * mask_head, mask_row};

    const int query_warp = threadIdx.x / 32 % QUERY_WARPS;
    const int key_warp = KEY_WARPS > 1 ? threadIdx.x / 32 / QUERY_WARPS : 0;
    const int tile_query = blockIdx.x % query_tiles * TILE_QUERIES, warp_query = tile_query + query_warp * WARP_QUERIES;
    const bool has_queries = warp_query < queries;
    T(*const warp_tile)[Q_PITCH] = shared.q + query_warp * WARP_QUERIES;

    Inputs in = {warp_tile, {}, DENSE_MASK ? 1 : mask_key, keys};
    Partial partial = {};
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        const int query = warp_query + 8 * row + threadIdx.x % 32 / 4;
        in.mask_rows[row / 2][row % 2] = mask[query < queries ? query : 0];
        partial.peak[row / 2][row % 2] = LOWEST;
    }

    const auto fetch_keys = [&](Stage& stage, int first) {
        if (first < keys) {
            fetch<HEAD_CHUNKS>(stage.k, k, first, keys - first);
            fetch<VALUE_CHUNKS>(stage.v, v, first, keys - first);
        }
        commit_copies();
    };
    // A key mask is not aligned for copy_async, so it waits in a register, one tile ahead.
    static_assert(TILE_KEYS <= THREADS, "each key's mask needs a thread");
    const bool holds_mask = KEY_MASK && threadIdx.x < TILE_KEYS;
    T next_mask = {};
    const auto fetch_mask = [&](int first) {
        const int key = first + threadIdx.x;
        if (holds_mask && key < keys) next_mask = mask.first[key * in.mask_key_stride];
    };

    // Never true. It keeps the assembler from putting the arithmetic above after the wait.
    if ((u64(q.first) | u64(k.first) | u64(v.first)) == 0) return;
    wait_for_inputs();
    fetch_mask(0);
    fetch<HEAD_CHUNKS>(shared.q, q, tile_query, queries - tile_query);
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) fetch_keys(shared.stages[stage], stage * TILE_KEYS);
    wait_for_copies<STAGES - 1>();

#pragma unroll 1
    for (u32 tile = 0; tile * TILE_KEYS < u32(keys); ++tile) {
        const int first = tile * TILE_KEYS;
        f32* key_mask = shared.key_mask[tile % 2];
        if (holds_mask) key_mask[threadIdx.x] = convert<f32>(next_mask);
        if (tile) wait_for_copies<STAGES - 2>();
        __syncthreads();  // this tile has arrived, and no warp still reads the one before
        fetch_mask(first + TILE_KEYS);
        if (tile) fetch_keys(shared.stages[(tile - 1) % STAGES], first + (STAGES - 1) * TILE_KEYS);
        if (!has_queries) continue;

        const Stage& stage = shared.stages[tile % STAGES];
        const int start = key_warp * WARP_KEYS;
        if (KEY_GROUPS > 1 && first + start + WARP_KEYS <= keys) {
            attend<KEY_GROUPS>(partial, in, stage, key_mask, first, start);
        } else {
#pragma unroll 1
            for (int at = start; at < start + WARP_KEYS && first + at < keys; at += 16)
                attend<1>(partial, in, stage, key_mask, first, at);
        }
    }

    if (KEY_WARPS > 1) {
        __syncthreads();  // the partials overwrite the stages
        if (key_warp) shared.partials[threadIdx.x - 32 * QUERY_WARPS] = partial;
        __syncthreads();
        if (key_warp) return;
#pragma unroll
        for (int other = 0; other < KEY_WARPS - 1; ++other)
            merge(partial, shared.partials[threadIdx.x + other * 32 * QUERY_WARPS]);
    }
    if (!has_queries) return;
    finish(partial, warp_tile, {out[warp_query], out_row}, min(queries - warp_query, WARP_QUERIES), v, keys);
}
