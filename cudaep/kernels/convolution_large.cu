// Convolution as a product that is never laid out: sums[tokens, filters] = windows[tokens, depth] * w[filters, depth]^T.
// A token is one position of one image, and the depth runs over a window's taps, then over a group's channels.
//
// A task is a tile of ROWS tokens by COLUMNS filters, and a block takes every gridDim-th. Its last four warps stream the
// depth through a ring in shared memory, 128 bytes of each row a stage, with no pause between tasks. Each other warp
// multiplies 16 rows. All meet at one barrier a stage. Sizes are parameters, so that layers share their kernels.
#include "convolution_stage.cuh"
#include "copy_engine.cuh"

constexpr int COPIERS = 128, THREADS = 2 * ROWS + COPIERS, PASS = COPIERS / 8;  // a pass copies that many rows
constexpr int SLOT = ROWS + COLUMNS, LOWS_AT = STAGES * SLOT, STRIPS_AT = LOWS_AT + 2 * SPLIT * COLUMNS;
constexpr bool TENSOR_CORES = __CUDA_ARCH__ >= 800 || detail::same<T, f16>;
static_assert(STRIPS_AT * 128 + ROWS / 16 * sizeof(Strip) <= SHARED_BYTES, "convolution_large.py counts shared memory differently");

// Two sets of sums need more than an equal share of the registers, and copiers need less.
template <bool MULTIPLIES> __device__ __forceinline__ void move_registers() {
#if __CUDA_ARCH__ == 900
    constexpr bool SHORT = SPLIT && RESIDENT_BLOCKS * ROWS == 128 && COLUMNS >= ROWS;
    if constexpr (SHORT && MULTIPLIES) take_registers<ROWS == 128 ? 200 : 160>();
    else if constexpr (SHORT) give_registers<ROWS == 128 ? 104 : 96>();
#endif
}

// The value of one of the eight lanes that this one is among.
template <class Value> __device__ __forceinline__ Value from_neighbour(Value value, int which) {
#ifdef CUDAEP_EMULATOR
    return warp_exchange(value)[threadIdx.x % 32 / 8 * 8 + which];
#else
    return __shfl_sync(~0u, value, which, 8);
#endif
}

// For cards whose tensor cores do not take T.
__device__ __forceinline__ void multiply_plainly(f32 (&sums)[TILES][4], Line* x, Line* w) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
#pragma unroll 1
    for (int at = 0; at < LINE; at += CHUNK) {
        const Pack<T, CHUNK> rows[2] = {load<CHUNK>(place_in(x, row, at)), load<CHUNK>(place_in(x, row + 8, at))};
        EACH(n, 2 * TILES) {
            const auto filter = load<CHUNK>(place_in(w, n / 2 * 8 + lane % 4 * 2 + n % 2, at));
            EACH(half, 2) EACH(i, CHUNK)
                sums[n / 2][2 * half + n % 2] += convert<f32>(rows[half].v[i]) * convert<f32>(filter.v[i]);
        }
    }
}

// The sizes of one group. `splits` tasks may share a tile's depth, and then leave their sums to add_partials.
struct Problem {
    Count tokens;
    u32 splits, groups, channels, pixel, filters, depth;

    __device__ u32 column_tiles() const { return (filters + COLUMNS - 1) / COLUMNS; }
    __device__ u32 tasks() const { return column_tiles() * groups * splits * u32((tokens + ROWS - 1) / ROWS); }
};

// Neighbouring tasks have the same tokens, and share them in the L2 cache.
struct Task {
    Count token;
    u32 filter, group, split, stage, end;

    __device__ __forceinline__ Task(const Problem& p, u32 index) {
        const u32 stages = (p.depth + LINE - 1) / LINE;
        filter = index % p.column_tiles() * COLUMNS, index /= p.column_tiles();
        group = split = stage = 0, end = stages;
        if (p.groups > 1) group = index % p.groups, index /= p.groups;
        if (p.splits > 1) {
            split = index % p.splits, index /= p.splits;
            stage = stages * split / p.splits, end = stages * (split + 1) / p.splits;
        }
        token = Count(index) * ROWS;
    }
};

__device__ __forceinline__ void supply(const Problem& p, const Axis (&axes)[SPATIAL], const T* x, const T* w, bool w_is_resident) {
    Line* const ring = (Line*)swizzled_shared();
    const u32 row = threadIdx.x % COPIERS / 8, column = threadIdx.x % 8 * CHUNK, pixel = p.pixel;
    const auto own = [&](int first_row, int pass) { return place_in(ring, row, column) + (first_row + pass * PASS) * LINE; };

    // Where the windows of this thread's rows begin, and the tap and channel that it copies next.
    int corners[ROWS / PASS][SPATIAL], tap[SPATIAL];
    const T *windows[ROWS / PASS], *filters;
    u32 index = blockIdx.x, stage, end, channel, real_passes;
    const auto begin_task = [&] {
        const Task task(p, index);
        stage = task.stage, end = task.end;
        filters = w + i64(task.group * p.filters + task.filter + row) * p.depth + column;
        real_passes = (p.filters - task.filter + PASS - 1 - row) / PASS;
        // The eight threads that have the same rows each divide for one of them.
        int corner[SPATIAL];
        const Count token = min(task.token + row + threadIdx.x % 8 * PASS, p.tokens - 1);
        const i64 start = locate(axes, token, corner) * pixel + task.group * p.channels;
        EACH(i, ROWS / PASS) {
            windows[i] = x + from_neighbour(start, i);
            EACH(a, SPATIAL) corners[i][a] = from_neighbour(corner[a], i);
        }
        u32 rest = (stage * LINE + column) / p.channels;
        channel = stage * LINE + column - rest * p.channels;
#pragma unroll
        for (int a = SPATIAL - 1; a > 0; --a) tap[a] = rest % axes[a].taps, rest /= axes[a].taps;
        tap[0] = rest;
    };
    const auto fetch_weights = [&](u32 at, u32 slot) {
        const u32 passes = at * LINE + column < p.depth ? real_passes : 0;
        EACH(i, COLUMNS / PASS) copy_async(own(slot * SLOT + ROWS, i), filters + at * LINE + u64(i * PASS) * p.depth, i < passes);
    };
    u32 fetched = 0;
    const auto fetch = [&](bool with_weights) {
        if (stage < end) {
            const u32 slot = fetched++ % STAGES;
            if (with_weights) fetch_weights(stage, slot);
            i64 offset = 0;
            EACH(a, SPATIAL) offset = offset * axes[a].size + tap[a] * axes[a].dilation;
            offset = offset * pixel + channel;
            EACH(i, ROWS / PASS) {
                bool real = tap[0] < axes[0].taps;
                EACH(a, SPATIAL) real &= u32(corners[i][a] + tap[a] * axes[a].dilation) < u32(axes[a].size);
                copy_async(own(slot * SLOT, i), windows[i] + offset, real);
            }
#pragma unroll 1
            for (channel += LINE; channel >= p.channels; channel -= p.channels) {
                ++tap[SPATIAL - 1];
#pragma unroll
                for (int a = SPATIAL - 1; a > 0; --a)
                    if (tap[a] == axes[a].taps) tap[a] = 0, ++tap[a - 1];
            }
            if (++stage == end && (index += gridDim.x) < p.tasks()) begin_task();
        }
        commit_copies();
    };

    begin_task();
    const u32 early = w_is_resident ? min(end - stage, u32(STAGES - 2)) : 0;
#pragma unroll 1
    for (u32 i = 0; i < early; ++i) fetch_weights(stage + i, i);
    wait_for_inputs();
#pragma unroll 1
    for (int next = 2 - STAGES; next < int(fetched); ++next) {
        if (next >= 0) {
            wait_for_copies<STAGES - 3>();
            // Each thread treats the weights that it copied itself, which needs no barrier.
            if constexpr (sizeof(T) == 4 && TENSOR_CORES)
                split_weights<COLUMNS / PASS, PASS * LINE>((f32*)own(u32(next) % STAGES * SLOT + ROWS, 0), (f32*)own(LOWS_AT + next % 2 * COLUMNS, 0));
            publish_tiles();
        }
        fetch(fetched >= early);
        if (next >= 0) __syncthreads();
    }
}

__device__ __forceinline__ void consume(const Problem& p, const Epilogue& epilogue, f32* partials) {
    Line* const ring = (Line*)swizzled_shared();
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
    Strip& strip = ((Strip*)(ring + STRIPS_AT))[warp];
    wait_for_inputs();
    u32 used = 0;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < p.tasks(); index += gridDim.x) {
        const Task task(p, index);
        f32 totals[TILES][4] = {};
#pragma unroll 1
        for (u32 stage = task.stage; stage < task.end; ++stage, ++used) {
            __syncthreads();  // this stage has arrived, and no warp still reads the one before
            Line* const rows = ring + used % STAGES * SLOT;
            if constexpr (TENSOR_CORES) add_stage(totals, rows, 16 * warp + lane % 16, rows + ROWS, ring + LOWS_AT + used % 2 * COLUMNS);
            else multiply_plainly(totals, rows, rows + ROWS);
        }

        const Count token = task.token + 16 * warp;
        const int real_rows = token < p.tokens ? min(p.tokens - token, Count(16)) : 0;
        const u32 feature = task.group * p.filters + task.filter, features = p.groups * p.filters;
        f32* const unfinished = p.splits == 1 ? nullptr : partials + ((task.split * p.tokens + token) * features + feature);
        finish_rows(totals, strip, epilogue, token, real_rows, feature, p.filters - task.filter, unfinished, features);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
convolve(const T* x, const T* w, f32* partials, i64 splits, i64 w_is_resident, i64 tokens, i64 groups, i64 channels,
         i64 pixel, i64 filters, i64 depth AXES_PARAMETERS PARAMETERS) {
    start_next_kernel();
    const Problem p = {Count(tokens), u32(splits), u32(groups), u32(channels), u32(pixel), u32(filters), u32(depth)};
    if (uniform(threadIdx.x / COPIERS) == 2 * ROWS / COPIERS) {
        move_registers<false>();
        supply(p, AXES, x, w, w_is_resident);
    } else {
        move_registers<true>();
        consume(p, EPILOGUE, partials);
    }
}
