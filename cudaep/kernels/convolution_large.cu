// Convolution as a product that is never laid out: sums[tokens, filters] = windows[tokens, depth] * w[filters, depth]^T.
// A token is one position of one image, and the depth runs over a window's taps, then over a group's channels.
//
// A task is a tile of ROWS tokens by COLUMNS filters, and a block takes every gridDim-th. Its last four warps stream the
// depth through a ring in shared memory, 128 bytes of each row a stage, with no pause between tasks. Each other warp
// multiplies 16 rows. All meet at one barrier a stage. Sizes are parameters, so that layers share their kernels.

constexpr int COPIERS = 128, THREADS = 2 * ROWS + COPIERS, PASS = COPIERS / 8;  // a pass copies that many rows
constexpr int TILES = COLUMNS / 8, LINE = 128 / sizeof(T), CHUNK = 16 / sizeof(T), SLOT = ROWS + COLUMNS;
constexpr int STRIP = 32, PITCH = STRIP + 8;  // the columns that a warp finishes at once
constexpr int LOWS_AT = STAGES * SLOT, STRIPS_AT = LOWS_AT + 2 * SPLIT * COLUMNS;
constexpr bool TENSOR_CORES = __CUDA_ARCH__ >= 800 || detail::same<T, f16>;
static_assert(STRIPS_AT * 128 + ROWS * PITCH * 4 <= SHARED_BYTES, "convolution_large.py counts shared memory differently");

using Line = T[LINE];

// Starts sums += left * (32 bytes of each line of `right`). Unless it `adds`, it overwrites the sums.
#if __CUDA_ARCH__ == 900

template <int COUNT>
__device__ __forceinline__ void multiply(f32 (&sums)[COUNT][4], const u32 (&left)[4], Line* right, int step, bool adds) {
    start_product<T, true>(sums, left, Descriptor<T, LINE>(right).at(0, 2 * step * CHUNK), adds);
}

#else

#define open_products(...)
#define commit_products()
#define wait_for_products(sums)
#define publish_tiles()

template <int COUNT, class Element>
__device__ __forceinline__ void multiply(f32 (&sums)[COUNT][4], const u32 (&left)[4], Element (*right)[LINE], int step,
                                         bool adds) {
    const int lane = threadIdx.x % 32;
    if (!adds) EACH(i, 4 * COUNT) sums[i / 4][i % 4] = 0;
    EACH(n, COUNT / 2) {
        u32 words[4];
        load_matrices(words, place_in(right, 16 * n + lane / 16 * 8 + lane % 8, (2 * step + lane / 8 % 2) * CHUNK));
        EACH(half, 2) mma<Element>(sums[2 * n + half], left, words + 2 * half);
    }
}

#endif

// Two sets of sums need more than an equal share of the registers, and copiers need less.
template <bool MULTIPLIES> __device__ __forceinline__ void move_registers() {
#if __CUDA_ARCH__ == 900 && !defined(CUDAEP_EMULATOR)
    constexpr int MORE = ROWS == 128 ? 200 : COLUMNS == 128 ? 184 : 160, FEWER = ROWS == 128 ? 104 : 256 - MORE;
    constexpr bool SHORT = SPLIT && RESIDENT_BLOCKS * ROWS == 128 && COLUMNS >= ROWS;
    if constexpr (SHORT && MULTIPLIES) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MORE));
    else if constexpr (SHORT) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEWER));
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

constexpr f32 LARGEST_TF32 = 0x1.ffcp127f;

// With SPLIT, a float32 is the sum of two TF32s, and three products give the accuracy of float32.
__device__ __forceinline__ u32 low_part(u32 word, u32 high) {
    return bit_cast<u32>(bit_cast<f32>(word) - bit_cast<f32>(high));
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
            // Each thread treats the weights that it copied itself, which needs no barrier. Tensor cores truncate a
            // float32 to TF32: with SPLIT they get the rest too, and otherwise it is rounded first.
            if constexpr (sizeof(T) == 4 && TENSOR_CORES) {
                Pack<u32, 4> words[COLUMNS / PASS];
                const u32 held = u32(next) % STAGES * SLOT + ROWS, lows = LOWS_AT + next % 2 * COLUMNS;
                f32 all_lows = 0;
                EACH(i, COLUMNS / PASS) words[i] = load<4>((u32*)own(held, i));
                EACH(i, COLUMNS / PASS) {
                    for (u32& word : words[i].v) {
                        word = round_to_tf32(SPLIT ? low_part(word, word & ~0x1fffu) : word);
                        all_lows += bit_cast<f32>(word);
                    }
                    store<4>((u32*)own(SPLIT ? lows : held, i), words[i]);
                }
                // An infinite weight becomes its own low part. Its high part keeps the sign, for an infinite input.
#pragma unroll 1
                for (int i = 0; SPLIT && all_lows != all_lows && i < 4 * COLUMNS / PASS; ++i) {
                    f32 &high = ((f32*)own(held, i / 4))[i % 4], &low = ((f32*)own(lows, i / 4))[i % 4];
                    if (low != low) low = high != high ? low : high, high = copysign(1.0f, high);
                }
            }
            publish_tiles();
        }
        fetch(fetched >= early);
        if (next >= 0) __syncthreads();
    }
}

// Adds one stage to `totals`. Tensor cores truncate as they add, which would bias a long sum, so with SPLIT each
// stage's is added outside them, and its small products come first.
template <int COUNT>
__device__ __forceinline__ void add_stage(f32 (&totals)[COUNT][4], Line* rows, Line* lows) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Line* const columns = rows + ROWS;
    u32 high[4][4];
    EACH(step, 4) load_matrices(high[step], place_in(rows, 16 * warp + lane % 16, (2 * step + lane / 16) * CHUNK));
    if constexpr (SPLIT) {
        f32 sums[COUNT][4];
        u32 small[4][2][4];
        EACH(step, 4) {
            EACH(i, 4) {
                // The high part stays finite, so an infinity or NaN is its own low part, and meets no other low part.
                const u32 word = high[step][i];
                const f32 finite = fmin(fmax(bit_cast<f32>(word), -LARGEST_TF32), LARGEST_TF32);
                small[step][1][i] = high[step][i] = round_to_tf32(bit_cast<u32>(finite));
                small[step][0][i] = low_part(word, high[step][i]);
            }
            open_products(small[step], (u32(&)[1][4])high[step]);
            multiply(sums, small[step][0], columns, step, step > 0);
            multiply(sums, small[step][1], lows, step, true);
            if (step == 3) EACH(each, 4) multiply(sums, high[each], columns, each, true);
            commit_products();
        }
        wait_for_products(sums);
        EACH(i, 4 * TILES) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    } else {
        if constexpr (sizeof(T) == 4) EACH(i, 16) high[i / 4][i % 4] = round_to_tf32(high[i / 4][i % 4]);
        open_products(totals, high);
        EACH(step, 4) multiply(totals, high[step], columns, step, true);
        commit_products();
        wait_for_products(totals);
    }
}

__device__ __forceinline__ void consume(const Problem& p, const Epilogue& epilogue, f32* partials) {
    constexpr int ACROSS = STRIP / VECTOR, DOWN = 32 / ACROSS, AT_ONCE = 16 / DOWN < 4 ? 16 / DOWN : 4;
    Line* const ring = (Line*)swizzled_shared();
    const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), column = lane % ACROSS * VECTOR;
    f32* const strip = (f32*)(ring + STRIPS_AT) + 16 * warp * PITCH;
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
            if constexpr (TENSOR_CORES) add_stage(totals, rows, ring + LOWS_AT + used % 2 * COLUMNS);
            else multiply_plainly(totals, rows, rows + ROWS);
        }

        // Through shared memory, so that a lane finishes a whole vector of one token.
        const Count token = task.token + 16 * warp;
        const int real_rows = token < p.tokens ? min(p.tokens - token, Count(16)) : 0;
#pragma unroll 1
        for (u32 first = 0; first < min(u32(COLUMNS), p.filters - task.filter); first += STRIP) {
            __syncwarp();
            EACH(which, COLUMNS / STRIP) if (which * STRIP == first) EACH(i, STRIP / 4) {
                const f32* pair = &totals[which * STRIP / 8 + i / 2][i % 2 * 2];
                store<2>(strip + (i % 2 * 8 + lane / 4) * PITCH + i / 2 * 8 + lane % 4 * 2, {pair[0], pair[1]});
            }
            __syncwarp();
            const u32 filter = task.filter + first + column, feature = task.group * p.filters + filter;
#pragma unroll 1
            for (int top = lane / ACROSS; top < real_rows && filter < p.filters; top += AT_ONCE * DOWN) {
                Epilogue::Operands operands[AT_ONCE];
                if (p.splits == 1) EACH(i, AT_ONCE) operands[i] = epilogue.fetch(token + min(top + i * DOWN, real_rows - 1), feature);
                EACH(i, AT_ONCE) {
                    const int row = top + i * DOWN;
                    if (row >= real_rows) break;
                    const auto sums = load<VECTOR>(strip + row * PITCH + column);
                    if (p.splits == 1) epilogue.finish(operands[i], sums.v, token + row, feature);
                    else store<VECTOR>(partials + ((task.split * p.tokens + token + row) * p.groups * p.filters + feature), sums);
                }
            }
        }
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
