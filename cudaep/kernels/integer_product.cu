// sums[token, feature] = the sum over the depth of (x - x_zero) * (w - w_zero), exactly, on integer tensor cores.
//
// The depth is TAPS runs of channels. In a convolution a token is a window of the image, whose runs are gathered as
// they are copied, with x_zero for the padding. A matrix product has one tap. The tensor cores multiply the codes
// as they are, and the zero points come off afterwards, by way of the sums of each row of both operands.

constexpr int THREADS = 32 * TOKEN_WARPS * FEATURE_WARPS;
constexpr int TILE_TOKENS = 16 * TOKEN_TILES * TOKEN_WARPS, TILE_FEATURES = 32 * FEATURE_TILES * FEATURE_WARPS;
constexpr int FRAGMENTS = 4 * TOKEN_TILES * FEATURE_TILES;  // of 16 tokens by 8 features, that a warp holds
constexpr bool WARPGROUPS = FEATURE_TILES > 1;
constexpr int LINE = 128, SLOT_BYTES = (TILE_TOKENS + TILE_FEATURES) * LINE;  // a stage has a line of each row
constexpr int PASS = THREADS / 8;  // rows that the block copies at once, 16 bytes a thread
constexpr int X_ROWS = TILE_TOKENS / PASS, W_ROWS = TILE_FEATURES / PASS;

// A line's chunks change places by its row, which spreads a warp's reads over the banks.
__device__ __forceinline__ int place(u32 row, u32 chunk) { return row * LINE + (chunk ^ row % 8) * 16; }

// Rows of w are shuffled within each 32, so that the sums which a thread holds are runs of neighbouring features.
__device__ __forceinline__ int feature_of(u32 row) {
    return row / 32 * 32 + row % 8 / 2 * RUN + lane_feature(row % 32 / 8 * 2 + row % 2);
}

__device__ __forceinline__ void fill_unit(u8* target, u32 word) {
    Pack<u32, UNIT / 4> words;
    EACH(i, UNIT / 4) words.v[i] = word;
    store((u32*)target, words);
}

// Adds up the chunks that this thread has copied.
template <class T, int ROWS>
__device__ __forceinline__ void add_rows(u32 (&sums)[ROWS], const u8* chunk) {
    EACH(i, ROWS) {
        const auto words = load<4>((const u32*)(chunk + i * PASS * LINE));
        EACH(j, 4) sums[i] = add_bytes<T>(sums[i], words.v[j]);
    }
}

__device__ __forceinline__ u32 whole_row(u32 sum) {
    EACH(i, 3) sum += shuffle_xor(sum, 1 << i);
    return sum;
}

// Starts adding a stage's products. Without warpgroups, they are then done too.
template <int N>
__device__ __forceinline__ void multiply(u32 (&sums)[N][4], const u8* slot, int token, int feature, int left_over) {
    const u8* const weights = slot + (TILE_TOKENS + feature) * LINE;
    if constexpr (N == 16 && WARPGROUPS) {
        using Rows = const u16 (*)[LINE / 2];
        const Descriptor<u16, LINE / 2> left(Rows(slot + uniform(token / 64) * 64 * LINE)), right{Rows(weights)};
        open_products(sums);
        EACH(step, LINE / 32) start_integer_product<X, W>(sums, left.at(0, 16 * step), right.at(0, 16 * step));
        commit_products();
    } else {
        const int lane = threadIdx.x % 32;
        EACH(step, LINE / 32) {
            if (step * 32 >= left_over) continue;
            u32 right[2][4];
            EACH(n, 2) load_matrices(right[n], weights + 16 * n * LINE + place(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
            EACH(m, TOKEN_TILES) {
                u32 left[4];
                load_matrices(left, slot + (token + 16 * m) * LINE + place(lane % 16, 2 * step + lane / 16));
                EACH(n, 4) integer_mma<X, W>(sums[4 * m + n], left, right[n / 2] + n % 2 * 2);
            }
        }
    }
}

// A place along the spatial axes, or a distance.
struct Point {
    int at[AXES + !AXES];
    i64 bytes;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
integer_product(const X* x, const W* w, const XZero* x_zeros, const WZero* w_zeros PARAMETERS) {
    start_next_kernel();
    const Problem problem = PROBLEM;
    const int channels = problem.channels(), depth = TAPS * channels, stages = (depth + LINE - 1) / LINE;
    const i64 pixel_bytes = i64(channels) * GROUPS;

    // A tile stays within one group of features, and one matrix of the batch.
    const u32 feature_tiles = (problem.features() + TILE_FEATURES - 1) / TILE_FEATURES;
    const u32 token_tiles = (problem.tokens() + TILE_TOKENS - 1) / TILE_TOKENS;
    const u32 group = blockIdx.x / feature_tiles % GROUPS, strip = blockIdx.x / feature_tiles / GROUPS;
    const u32 matrix = BATCHED ? strip / token_tiles : 0;
    const int skipped_features = blockIdx.x % feature_tiles * TILE_FEATURES;
    const i64 skipped_tokens = i64(strip - matrix * token_tiles) * TILE_TOKENS;
    const int real_features = min(problem.features() - skipped_features, TILE_FEATURES);
    const int real_tokens = int(min(problem.tokens() - skipped_tokens, i64(TILE_TOKENS)));
    const int first_feature = group * problem.features() + skipped_features;
    const i64 first_token = matrix * problem.tokens() + skipped_tokens;
    const i64 first_row = i64(matrix) * problem.features() + first_feature;

    const int copied_row = threadIdx.x / 8, copied_byte = threadIdx.x % 8 * 16;
    const auto own_chunk = [&](int stage) {
        return swizzled_shared() + stage % STAGES * SLOT_BYTES + place(copied_row, threadIdx.x % 8);
    };
    // Beyond the depth there are zeros. Rows that do not exist repeat the last one, and their sums are dropped.
    const auto fetch_weights = [&](int stage) {
        EACH(unit, 16 / UNIT) EACH(i, W_ROWS) {
            const int along = stage * LINE + copied_byte + unit * UNIT;
            const i64 row = first_row + min(feature_of(copied_row + i * PASS), real_features - 1);
            u8* const target = own_chunk(stage) + (TILE_TOKENS + i * PASS) * LINE + unit * UNIT;
            if (depth % LINE == 0 || along < depth) copy_unit<UNIT>(target, w + row * depth + along);
            else fill_unit(target, 0);
        }
    };
    if (CONSTANT_WEIGHTS) EACH(stage, AHEAD) if (stage < stages) fetch_weights(stage);

    Point corners[X_ROWS];
    EACH(i, X_ROWS) {
        Count rest = first_token + min(copied_row + i * PASS, real_tokens - 1);
        i64 pixels = 0, stride = 1;
        EACH(inner, AXES) {
            const int axis = AXES - 1 - inner;
            corners[i].at[axis] = int(rest % problem.windows(axis)) * problem.stride(axis) - problem.before(axis);
            rest /= problem.windows(axis);
            pixels += corners[i].at[axis] * stride, stride *= problem.size(axis);
        }
        corners[i].bytes = (pixels + rest * stride) * pixel_bytes + group * channels;
    }
    wait_for_inputs();
    const u32 padding = PADDED && X_ZEROS ? u8(i32(*x_zeros)) * 0x01010101u : 0;

    const auto fetch_tokens = [&](int stage) {
        EACH(unit, 16 / UNIT) {
            const u32 along = stage * LINE + copied_byte + unit * UNIT;
            const bool wanted = depth % LINE == 0 || along < depth;
            u32 rest = TAPS > 1 ? along / channels : 0;
            Point tap = {{}, along - rest * channels};
            i64 stride = pixel_bytes;
            EACH(inner, AXES) {
                const int axis = AXES - 1 - inner;
                tap.at[axis] = rest % problem.taps(axis) * problem.dilation(axis);
                rest /= problem.taps(axis);
                tap.bytes += tap.at[axis] * stride, stride *= problem.size(axis);
            }
            EACH(i, X_ROWS) {
                bool inside = wanted;
                if (PADDED) EACH(axis, AXES) inside &= u32(corners[i].at[axis] + tap.at[axis]) < u32(problem.size(axis));
                u8* const target = own_chunk(stage) + i * PASS * LINE + unit * UNIT;
                if (inside) copy_unit<UNIT>(target, x + (corners[i].bytes + tap.bytes));
                else fill_unit(target, wanted ? padding : 0);
            }
        }
    };
    EACH(stage, AHEAD) {
        if (!CONSTANT_WEIGHTS && stage < stages) fetch_weights(stage);
        if (stage < stages) fetch_tokens(stage);
        commit_copies();
    }

    const int lane = threadIdx.x % 32, warp = threadIdx.x % THREADS / 32;
    const int warp_token = warp / FEATURE_WARPS * 16 * TOKEN_TILES, warp_feature = warp % FEATURE_WARPS * 32;
    const int own_feature = warp_feature + lane % 4 * RUN;
    const bool finishes = own_feature < real_features;

    // The epilogue goes in rounds, each of some tokens by 32 features. Where registers allow, a round's operands are on
    // their way during the round before, or during the sums.
    constexpr bool EARLY = TOKEN_TILES == 1;
    constexpr int TOGETHER = EARLY ? 2 : 4, ROUNDS = FRAGMENTS / 2 / TOGETHER;
    const u32 common_zero = X_ZEROS == 1 ? i32(*x_zeros) : 0;
    Problem::Columns columns[ROUNDS];
    Problem::Operands operands[ROUNDS][TOGETHER];
    const auto feature_in = [&](int round) { return own_feature + WARPGROUPS * 32 * round; };
    const auto token_in = [&](int round, int i) { return warp_token + 8 * (!WARPGROUPS * round * TOGETHER + i) + lane / 4; };
    const auto fetch_operands = [&](int round) {
        const int feature = first_feature + feature_in(round), count = real_features - feature_in(round);
        if (count <= 0) return;
        columns[round] = WARPGROUPS || round == 0 ? problem.columns(feature, count) : columns[0];
        EACH(i, TOGETHER)
        operands[round][i] = problem.fetch(first_token + min(token_in(round, i), real_tokens - 1), feature, count);
    };
    if (EARLY && !WARPGROUPS && finishes) fetch_operands(0);

    u32 sums[FRAGMENTS][4] = {}, x_sums[X_ROWS] = {}, w_sums[W_ROWS] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
        const auto add_stage = [&] {
            multiply(sums, swizzled_shared() + stage % STAGES * SLOT_BYTES, warp_token, warp_feature,
                     depth % LINE ? depth - stage * LINE : LINE);
        };
        wait_for_copies<AHEAD - 1>();
        if constexpr (WARPGROUPS) publish_tiles();
        __syncthreads();  // this stage has arrived, and no warp still reads the one before
        if (WARPGROUPS) add_stage();
        if (AHEAD < STAGES && stage + AHEAD < stages) fetch_weights(stage + AHEAD), fetch_tokens(stage + AHEAD);
        commit_copies();
        if (W_ZEROS) add_rows<X>(x_sums, own_chunk(stage));
        if (X_ZEROS) add_rows<W>(w_sums, own_chunk(stage) + TILE_TOKENS * LINE);
        if constexpr (WARPGROUPS) wait_for_integer_products(sums);
        else add_stage();
    }
    if (WARPGROUPS) fetch_operands(0);

    u32 *const x_totals = (u32*)(swizzled_shared() + STAGES * SLOT_BYTES), *const w_totals = x_totals + TILE_TOKENS;
    if (W_ZEROS) EACH(i, X_ROWS) {
        const u32 total = whole_row(x_sums[i]);
        if (copied_byte == 0) x_totals[copied_row + i * PASS] = total;
    }
    if (X_ZEROS) EACH(i, W_ROWS) {
        const u32 total = whole_row(w_sums[i]);
        if (copied_byte == 0) w_totals[feature_of(copied_row + i * PASS)] = total;
    }
    if (X_ZEROS || W_ZEROS) __syncthreads();
    if (!finishes) return;

    EACH(round, ROUNDS) {
        if (round + EARLY < ROUNDS) fetch_operands(round + EARLY);
        const int feature = feature_in(round), count = real_features - feature;
        if (count <= 0) continue;
        const auto w_total = X_ZEROS ? read_lanes<true>(w_totals + feature, 1, 32) : Pack<u32, LANES>{};
        Pack<WZero, LANES> w_zero = {};
        if (W_ZEROS) w_zero = read_lanes<false>(w_zeros + (W_ZEROS > 1) * (first_row + feature), W_ZEROS > 1, count);
        EACH(i, TOGETHER) {
            const int half = round * TOGETHER + i, token = token_in(round, i);
            if (token >= real_tokens) continue;
            const u32 x_zero = X_ZEROS > 1 ? i32(x_zeros[first_token + token]) : common_zero;
            const u32 x_total = W_ZEROS ? x_totals[token] - depth * x_zero : 0;
            i32 exact[LANES];
            EACH(l, LANES)
            exact[l] = sums[half / 2 * 4 + l / 2][half % 2 * 2 + l % 2] - x_zero * w_total.v[l] - i32(w_zero.v[l]) * x_total;
            problem.finish(columns[round], operands[round][i], exact, first_token + token, first_feature + feature, count);
        }
    }
}
