// The product of convolution_large.cu, for work of a few microseconds, where latency counts and not the rate.
//
// A block has one tile of ROWS tokens by COLUMNS filters, and its first weights arrive while the kernel before it
// runs. All warps copy and multiply. Each has a part of the tile, and one of SLICES shares of every stage's depth.
#include "convolution_warp.cuh"
#include "wgmma.cuh"

constexpr int DOWN = ROWS / WARP_ROWS, ACROSS = COLUMNS / 32, THREADS = 32 * DOWN * ACROSS * SLICES;
constexpr int CHUNK = 16 / sizeof(T), DEPTH = STAGE_BYTES / sizeof(T), STEPS = DEPTH / SLICES / (2 * CHUNK);
constexpr int COPIES = DEPTH / CHUNK, PASS = THREADS / COPIES;  // a row takes that many copies, and a pass has that many rows
constexpr int SLOT = ROWS + COLUMNS, PITCH = COLUMNS + 8;
constexpr int VECTORS = ROWS * COLUMNS / VECTOR, FINISHES = (VECTORS + THREADS - 1) / THREADS;
static_assert(STEPS > 0 && ROWS % PASS == 0 && COLUMNS % PASS == 0, "the threads do not divide a stage");

using Row = T[DEPTH];

// The compiler may not put off computing this.
template <class Word> __device__ __forceinline__ void settle(Word& word) {
    if constexpr (sizeof(Word) == 4) asm volatile("" : "+r"(word));
}

// Exact while the product of dividend and divisor is under 2^31.
struct Divisor {
    u32 value, inverse;

    __device__ __forceinline__ void operator=(u32 divisor) { value = divisor, inverse = 0x7fffffffu / divisor + 1; }
    // Leaves the quotient in `n`.
    __device__ __forceinline__ u32 take_remainder(u32& n) const {
        const u32 whole = n;
        n = u64(2 * n) * inverse >> 32;
        return whole - n * value;
    }
};

// The sizes are those of one group. `splits` blocks may share a tile's depth, and then leave their sums to add_partials.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
convolve_small(const T* x, const T* w, f32* partials, i64 splits, i64 w_is_resident, i64 tokens, i64 groups, i64 channels,
               i64 pitch, i64 filters, i64 depth AXES_PARAMETERS PARAMETERS) {
    const Epilogue epilogue = EPILOGUE;
    const Axis axes[SPATIAL] = AXES;
    Row* const ring = (Row*)dynamic_shared();

    const u32 column_tiles = (u32(filters) + COLUMNS - 1) / COLUMNS, all_stages = (u32(depth) + DEPTH - 1) / DEPTH;
    u32 index = blockIdx.x, group = 0, split = 0, first = 0, stages = all_stages;
    if (splits > 1) {
        split = index % u32(splits), index /= u32(splits);
        first = all_stages * split / u32(splits), stages = all_stages * (split + 1) / u32(splits) - first;
    }
    const u32 first_filter = index % column_tiles * COLUMNS;
    index /= column_tiles;
    if (groups > 1) group = index % u32(groups), index /= u32(groups);
    const Count first_token = Count(index) * ROWS;
    const u32 real_filters = u32(filters) - first_filter, first_feature = group * u32(filters) + first_filter;

    const u32 row = threadIdx.x / COPIES, column = threadIdx.x % COPIES * CHUNK, start = first * DEPTH + column;
    const auto own = [&](u32 slot, int at) { return place_in(ring, row + at, column) + slot * SLOT * DEPTH; };
    const T* const weights = w + u64(first_feature + row) * u32(depth) + start;
    const auto fetch_weights = [&](u32 stage, u32 slot) {
        const u32 real = start + stage * DEPTH < u32(depth) ? real_filters : 0;
        EACH(i, COLUMNS / PASS)
            copy_async(own(slot, ROWS + i * PASS), weights + (i * PASS * u32(depth) + stage * DEPTH), row + i * PASS < real);
    };
    const u32 early = min(stages, u32(STAGES - 1));

    const u32 pixel = pitch;
    int corners[ROWS / PASS][SPATIAL];
    Count windows[ROWS / PASS];  // which wrap around where they begin in the padding
    EACH(i, ROWS / PASS) {
        const Count token = min(first_token + row + i * PASS, Count(tokens - 1));
        windows[i] = Count(locate(axes, token, corners[i])) * pixel + group * u32(channels);
    }
    Divisor divisors[SPATIAL];
    EACH(a, SPATIAL) divisors[a] = a ? axes[a].taps : channels;
    const auto fetch_windows = [&](u32 stage, u32 slot) {
        u32 rest = start + stage * DEPTH, moves[SPATIAL];
        const bool within = rest < u32(depth);
        const u32 channel = divisors[0].take_remainder(rest);
#pragma unroll
        for (int a = SPATIAL - 1; a >= 0; --a) moves[a] = (a ? divisors[a].take_remainder(rest) : rest) * axes[a].dilation;
        Count offset = 0;
        EACH(a, SPATIAL) offset = offset * axes[a].size + moves[a];
        offset = offset * pixel + channel;
        EACH(i, ROWS / PASS) {
            bool real = within;
            EACH(a, SPATIAL) real &= corners[i][a] + moves[a] < u32(axes[a].size);
            copy_async(own(slot, i * PASS), x + Count(windows[i] + offset), real);
        }
    };

    // All that divides is done before the wait.
    EACH(a, SPATIAL) settle(divisors[a].inverse);
    EACH(i, ROWS / PASS) {
        settle(windows[i]);
        EACH(a, SPATIAL) settle(corners[i][a]);
    }
    if (w_is_resident) {
#pragma unroll 1
        for (u32 stage = 0; stage < early; ++stage) fetch_weights(stage, stage);
        // The blocks with the first tokens bring the rest into the L2 cache.
        if (index == 0 && threadIdx.x % COLUMNS < real_filters) {
            const T* const filter = w + u64(first_feature + threadIdx.x % COLUMNS) * u32(depth);
            constexpr int LINE = 128 / sizeof(T), LINES = THREADS / COLUMNS;
            const u32 end = (first + stages) * DEPTH;
#pragma unroll 1
            for (u32 at = (first + early) * DEPTH + threadIdx.x / COLUMNS * LINE; at < end; at += LINES * LINE)
                prefetch_line(filter + at);
        }
    }
    wait_for_inputs();
    start_next_kernel();  // any earlier, and the blocks of several kernels would crowd onto few multiprocessors
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES - 1; ++stage) {
        if (stage < early && !w_is_resident) fetch_weights(stage, stage);
        if (stage < early) fetch_windows(stage, stage);
        commit_copies();
    }
    // A thread finishes vectors of one column of the tile.
    const u32 top = threadIdx.x / (COLUMNS / VECTOR), left = threadIdx.x % (COLUMNS / VECTOR) * VECTOR;
    constexpr int NEXT = THREADS / (COLUMNS / VECTOR);
    const auto is_real = [&](int i) {
        return threadIdx.x + i * THREADS < VECTORS && first_token + top + i * NEXT < Count(tokens) && left < real_filters;
    };
    const bool finishes = splits == 1;
    Epilogue::Operands operands[FINISHES];
    EACH(i, FINISHES) {
        if (finishes && is_real(i)) operands[i] = epilogue.fetch(first_token + top + i * NEXT, first_feature + left);
    }

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = warp / (DOWN * ACROSS);
    const int warp_row = warp % DOWN * WARP_ROWS, warp_column = warp / DOWN % ACROSS * 32;
    f32 sums[WARP_ROWS / 16][4][4] = {};
#pragma unroll 1
    for (u32 stage = 0, slot = 0, vacant = STAGES - 1; stage < stages; ++stage) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // this stage has arrived, and no warp still reads the one before
        if (stage + STAGES - 1 < stages) fetch_weights(stage + STAGES - 1, vacant), fetch_windows(stage + STAGES - 1, vacant);
        commit_copies();
        Row *const rows = ring + slot * SLOT + warp_row, *const columns = ring + slot * SLOT + ROWS + warp_column;
        const int chunk = 2 * slice * STEPS;
        const auto of_rows = [&](u32* words, int step, int m) {
            load_matrices(words, place_in(rows, 16 * m + lane % 16, (chunk + 2 * step + lane / 16) * CHUNK));
        };
        const auto of_columns = [&](u32* words, int step, int n) {
            load_matrices(words, place_in(columns, 16 * n + lane / 16 * 8 + lane % 8, (chunk + 2 * step + lane / 8 % 2) * CHUNK));
        };
        add_steps<T, SPLIT, STEPS>(sums, of_rows, of_columns);
        vacant = slot, slot = slot + 1 < STAGES ? slot + 1 : 0;
    }

    __syncthreads();
    const auto shares = (f32(*)[ROWS][PITCH])ring;
    EACH(m, WARP_ROWS / 16) EACH(n, 4) EACH(half, 2) {
        f32* const pair = &shares[slice][warp_row + 16 * m + 8 * half + lane / 4][warp_column + 8 * n + lane % 4 * 2];
        store<2>(pair, {sums[m][n][2 * half], sums[m][n][2 * half + 1]});
    }
    __syncthreads();
    EACH(i, FINISHES) if (is_real(i)) {
        const Count token = first_token + top + i * NEXT;
        Pack<f32, VECTOR> total = {};
        EACH(each, SLICES) {
            const auto share = load<VECTOR>(&shares[each][top + i * NEXT][left]);
            EACH(l, VECTOR) total.v[l] = each ? total.v[l] + share.v[l] : share.v[l];
        }
        if (finishes) epilogue.finish(operands[i], total.v, token, first_feature + left);
        else store<VECTOR>(partials + ((split * u32(tokens) + token) * u32(groups * filters) + first_feature + left), total);
    }
}
