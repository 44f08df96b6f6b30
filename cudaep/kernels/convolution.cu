// Convolution as a product that is never laid out: sums[tokens, filters] = windows[tokens, depth] * w[filters, depth]^T.
// A token is one position of one image, and the depth runs over a window's taps, then over a group's channels.
//
// A block has a tile of ROWS tokens by COLUMNS filters, and each warp 16 of its rows. The depth streams through a ring
// in shared memory, a line of 128 bytes for each row at a time. All sizes are parameters, so layers share kernels.

constexpr int THREADS = 2 * ROWS, TILES = COLUMNS / 8, LINE = 128 / sizeof(T), CHUNK = 16 / sizeof(T);
constexpr int PASS = THREADS / 8;  // the rows that the block copies at once
constexpr int SLOT = ROWS + COLUMNS, PITCH = COLUMNS + 8;
constexpr bool TENSOR_CORES = __CUDA_ARCH__ >= 800 || detail::same<T, f16>;
static_assert((STAGES * SLOT + 2 * SPLIT * COLUMNS) * 128 <= SHARED_BYTES && ROWS * PITCH * 4 <= SHARED_BYTES,
              "convolution.py counts shared memory differently");

using Line = T[LINE];

// Starts sums += left * (32 bytes of each line of `right`). Unless it `adds`, it overwrites the sums.
#if __CUDA_ARCH__ == 900 && !defined(CUDAEP_EMULATOR)

#define PRODUCT(TYPE, SHAPE, N, NAMES, SUMS, OTHERS, ADDS, FLAGS)                                          \
    if constexpr (detail::same<T, TYPE> && COLUMNS == N)                                                   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N SHAPE   \
                 " {" NAMES "}, " OTHERS ", p, 1, 1" FLAGS ";}"                                            \
                 : SUMS : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(tile), "r"(u32(adds)))
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PRODUCTS(TYPE, SHAPE, FLAGS)                                                                       \
    PRODUCT(TYPE, SHAPE, 32, NAMES_32, CUDAEP_16(0), "{%16, %17, %18, %19}, %20", "%21", FLAGS);           \
    PRODUCT(TYPE, SHAPE, 64, CUDAEP_NAMES_64, CUDAEP_SUMS_64, "{%32, %33, %34, %35}, %36", "%37", FLAGS);  \
    PRODUCT(TYPE, SHAPE, 128, CUDAEP_NAMES_128, CUDAEP_SUMS_128, "{%64, %65, %66, %67}, %68", "%69", FLAGS)

template <int COUNT>
__device__ __forceinline__ void multiply(f32 (&sums)[COUNT][4], const u32 (&left)[4], Line* right, int step, bool adds) {
    const u64 tile = Descriptor<T, LINE>(right).at(0, 0) + 2 * step;
    PRODUCTS(f16, "k16.f32.f16.f16", ", 0");
    PRODUCTS(bf16, "k16.f32.bf16.bf16", ", 0");
    PRODUCTS(f32, "k8.f32.tf32.tf32", "");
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

// With SPLIT, a float32 is the sum of two TF32s, and three products give the accuracy of float32.
__device__ __forceinline__ u32 low_part(u32 word, u32 high) {
    return bit_cast<u32>(bit_cast<f32>(word) - bit_cast<f32>(high));
}

// `splits` blocks may share a tile's depth. They then leave their sums in `partials`, for add_partials.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
convolve(const T* x, const T* w, f32* partials, i64 splits, i64 w_is_resident, i64 all_tokens, i64 groups,
         i64 group_channels, i64 group_filters AXES_PARAMETERS PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const Axis axes[SPATIAL] = AXES;
    const int channels = group_channels, filters = group_filters, pixel = groups * channels;
    int depth = channels;
    EACH(a, SPATIAL) depth *= axes[a].taps;

    // Neighbouring blocks have the same tokens, and share them in the L2 cache.
    const u32 column_tiles = (filters + COLUMNS - 1) / COLUMNS;
    u32 rest = blockIdx.x;
    const int first_filter = rest % column_tiles * COLUMNS, group = (rest /= column_tiles) % u32(groups);
    const int split = (rest /= u32(groups)) % u32(splits);
    const Count tokens = all_tokens, first_token = Count(rest / u32(splits)) * ROWS;
    const u32 all_stages = (depth + LINE - 1) / LINE;
    const int first_stage = all_stages * split / u32(splits), stages = all_stages * (split + 1) / u32(splits) - first_stage;

    Line* const ring = (Line*)swizzled_shared();
    Line* const lows = ring + STAGES * SLOT;
    const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * CHUNK;
    const int own_depth = first_stage * LINE + own_column;
    const T* const own_w = w + i64(group * filters + first_filter + own_row) * depth + own_depth;
    const auto fetch_weights = [&](int stage) {
        EACH(i, COLUMNS / PASS) {
            const bool real = first_filter + own_row + i * PASS < filters && own_depth + stage * LINE < depth;
            copy_async(place_in(ring + stage % STAGES * SLOT + ROWS, own_row + i * PASS, own_column),
                       real ? own_w + i64(i * PASS) * depth + stage * LINE : w, real);
        }
    };
    if (!w_is_resident) wait_for_inputs();
    EACH(stage, STAGES - 1) if (stage < stages) fetch_weights(stage);

    // Where the windows of this thread's rows begin, and the tap and channel that it copies next.
    int corners[ROWS / PASS][SPATIAL], tap[SPATIAL], channel = u32(own_depth) % channels;
    const T* windows[ROWS / PASS];
    EACH(i, ROWS / PASS) {
        const Count token = min(first_token + own_row + i * PASS, tokens - 1);
        windows[i] = x + locate(axes, token, corners[i]) * pixel + group * channels;
    }
    rest = u32(own_depth) / channels;
    EACH(i, SPATIAL - 1) tap[SPATIAL - 1 - i] = rest % axes[SPATIAL - 1 - i].taps, rest /= axes[SPATIAL - 1 - i].taps;
    tap[0] = rest;
    const auto fetch_windows = [&](int stage) {
        i64 offset = 0;
        EACH(a, SPATIAL) offset = offset * axes[a].size + tap[a] * axes[a].dilation;
        offset = offset * pixel + channel;
        EACH(i, ROWS / PASS) {
            bool real = tap[0] < axes[0].taps;
            EACH(a, SPATIAL) real &= u32(corners[i][a] + tap[a] * axes[a].dilation) < u32(axes[a].size);
            copy_async(place_in(ring + stage % STAGES * SLOT, own_row + i * PASS, own_column),
                       real ? windows[i] + offset : x, real);
        }
#pragma unroll 1
        for (channel += LINE; channel >= channels; channel -= channels) {
            ++tap[SPATIAL - 1];
#pragma unroll
            for (int a = SPATIAL - 1; a > 0; --a)
                if (tap[a] == axes[a].taps) tap[a] = 0, ++tap[a - 1];
        }
    };
    // Each thread rounds the weights that it copied itself, which needs no barrier.
    const auto receive = [&](int stage) {
        wait_for_copies<STAGES - 2>();
        if constexpr (sizeof(T) == 4 && TENSOR_CORES) EACH(i, COLUMNS / PASS) {
            u32* const at = (u32*)place_in(ring + stage % STAGES * SLOT + ROWS, own_row + i * PASS, own_column);
            Pack<u32, 4> words = load<4>(at), high;
            EACH(j, 4) high.v[j] = round_to_tf32(words.v[j]), words.v[j] = low_part(words.v[j], high.v[j]);
            store<4>(at, high);
            if (SPLIT) store<4>((u32*)place_in(lows + stage % 2 * COLUMNS, own_row + i * PASS, own_column), words);
        }
        publish_tiles();
    };

    wait_for_inputs();
    EACH(stage, STAGES - 1) {
        if (stage < stages) fetch_windows(stage);
        commit_copies();
    }
    receive(0);

    // Tensor cores truncate as they add, which would bias a long sum. With SPLIT, each stage's is added outside them.
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    f32 sums[TILES][4] = {}, totals[TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
        __syncthreads();  // this stage has arrived, and no warp still reads the one before
        Line *const rows = ring + stage % STAGES * SLOT, *const columns = rows + ROWS;
        if constexpr (TENSOR_CORES) {
            u32 high[4][4], finite[4][4], low[4][4];
            EACH(step, 4) {
                load_matrices(high[step], place_in(rows, 16 * warp + lane % 16, (2 * step + lane / 16) * CHUNK));
                if constexpr (sizeof(T) == 4) EACH(i, 4) {
                    // An infinity stays out of the small products, where it would meet both signs and give NaN.
                    const u32 word = high[step][i], rounded = high[step][i] = round_to_tf32(word);
                    const bool counts = fabs(bit_cast<f32>(rounded)) < 3.4e38f;
                    finite[step][i] = counts ? rounded : 0, low[step][i] = counts ? low_part(word, rounded) : 0;
                }
            }
            if constexpr (SPLIT) {
                open_products(sums, high, finite, low);
                EACH(step, 4) {
                    multiply(sums, low[step], columns, step, step > 0);
                    multiply(sums, finite[step], lows + stage % 2 * COLUMNS, step, true);
                }
            } else {
                open_products(sums, high);
            }
            EACH(step, 4) multiply(sums, high[step], columns, step, true);
            commit_products();
        } else {
            multiply_plainly(sums, rows, columns);
        }
        if (stage + STAGES - 1 < stages) fetch_weights(stage + STAGES - 1), fetch_windows(stage + STAGES - 1);
        commit_copies();
        if (stage + 1 < stages) receive(stage + 1);
        wait_for_products(sums);
        if constexpr (SPLIT) EACH(i, 4 * TILES) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    }

    // Through shared memory, so that a thread finishes a whole vector of one token.
    __syncthreads();
    f32* const tile = (f32*)ring;
    EACH(i, 2 * TILES) {
        const f32* pair = &(SPLIT ? totals : sums)[i / 2][i % 2 * 2];
        store<2>(tile + (16 * warp + i % 2 * 8 + lane / 4) * PITCH + i / 2 * 8 + lane % 4 * 2, {pair[0], pair[1]});
    }
    __syncthreads();
    constexpr int ACROSS = COLUMNS / VECTOR, DOWN = THREADS / ACROSS, TURNS = ROWS / DOWN, AT_ONCE = TURNS < 4 ? TURNS : 4;
    const int column = threadIdx.x % ACROSS * VECTOR, feature = group * filters + first_filter + column;
    const int real_rows = min(tokens - first_token, Count(ROWS));
    if (first_filter + column >= filters) return;
#pragma unroll 1
    for (int first = threadIdx.x / ACROSS; first < real_rows; first += AT_ONCE * DOWN) {
        Epilogue::Operands operands[AT_ONCE];
        EACH(i, AT_ONCE)
            if (splits == 1 && first + i * DOWN < real_rows) operands[i] = epilogue.fetch(first_token + first + i * DOWN, feature);
        EACH(i, AT_ONCE) {
            const int row = first + i * DOWN;
            if (row >= real_rows) break;
            const auto values = load<VECTOR>(tile + row * PITCH + column);
            if (splits == 1) epilogue.finish(operands[i], values.v, first_token + row, feature);
            else store<VECTOR>(partials + ((i64(split) * tokens + first_token + row) * groups * filters + feature), values);
        }
    }
}
