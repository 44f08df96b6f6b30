// Convolution of an image of up to four channels, which may lie in any way. w is [filters, taps, 4].
//
// A block keeps COLUMNS filters in shared memory, and takes every `spacing`-th tile of the result, 16 positions wide.
// It reads a tile's pixels once, while it works on the tile before, and each lane picks its operands from them.
#include "convolution_warp.cuh"

constexpr int THREADS = 256, LINES = 8, WARP_LINES = COLUMNS / 32;  // a warp has 32 filters, and these lines of the result
constexpr int HEIGHT = (LINES - 1) * STRIDE_DOWN + (TAPS_DOWN - 1) * DILATION_DOWN + 1;
constexpr int WIDTH = 15 * STRIDE_ALONG + (TAPS_ALONG - 1) * DILATION_ALONG + 1;
constexpr int LOADS = (HEIGHT * WIDTH + THREADS - 1) / THREADS;

// The depth counts in units of 8 bytes. A product takes four, one from each lane of a row: both operands are permuted alike.
using Unit = Pack<u32, 2>;
using Pixel = Pack<T, 4>;
constexpr int UNITS = sizeof(Pixel) / 8, DEPTH = TAPS_DOWN * TAPS_ALONG * UNITS;
constexpr int PITCH = 4 * (ROUNDS * STEPS | 1);  // an odd number of steps spreads the filters over the banks
constexpr int RUN = 16 / sizeof(T);              // of neighbouring filters, whose sums a lane ends up with
static_assert(COLUMNS * PITCH * 8 + HEIGHT * WIDTH * sizeof(Pixel) <= SHARED_BYTES, "shared memory is counted differently");

// The filter of a column of the sums.
__device__ __forceinline__ int filter_at(int column) {
    return column / (4 * RUN) * 4 * RUN + column % 8 / 2 * RUN + column % (4 * RUN) / 8 * 2 + column % 2;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
convolve_image(const T* x, const T* w, i64 w_is_resident, i64 tiles, i64 filters, i64 image_stride, i64 channel_stride,
               i64 row_stride, i64 pixel_stride AXES_PARAMETERS PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const Axis axes[2] = AXES;
    Unit* const weights = (Unit*)dynamic_shared();
    Unit* const pixels = weights + COLUMNS * PITCH;
    const u32 banks = (u32(filters) + COLUMNS - 1) / COLUMNS, first_filter = blockIdx.x % banks * COLUMNS, spacing = gridDim.x / banks;
    const u32 across = (axes[1].count + 15) / 16, down = (axes[0].count + LINES - 1) / LINES;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_line = warp / WARP_LINES * WARP_LINES, warp_column = warp % WARP_LINES * 32;

    if (!w_is_resident) wait_for_inputs();
#pragma unroll 16
    for (int i = 0; i < (COLUMNS * PITCH + THREADS - 1) / THREADS; ++i) {
        const u32 at = min(threadIdx.x + i * THREADS, u32(COLUMNS * PITCH - 1)), filter = first_filter + filter_at(at / PITCH), unit = at % PITCH;
        const bool real = filter < u32(filters) && unit < DEPTH;
        store<2>(weights[at].v, real ? load<2>((const u32*)w + 2 * (u64(filter) * DEPTH + unit)) : Unit{});
    }

    struct Place { Count image; int top, left; };
    const auto place_of = [&](Count tile) { return Place{tile / across / down, int(tile / across % down * LINES), int(tile % across * 16)}; };
    T next[LOADS][CHANNELS];
    const auto fetch = [&](Place place) {
        EACH(i, LOADS) {
            const int at = threadIdx.x + i * THREADS;
            const u32 row = place.top * STRIDE_DOWN - axes[0].before + at / WIDTH;
            const u32 column = place.left * STRIDE_ALONG - axes[1].before + at % WIDTH;
            const bool real = at < HEIGHT * WIDTH && row < u32(axes[0].size) && column < u32(axes[1].size);
            const T* const pixel = x + (i64(place.image) * image_stride + row * row_stride + column * pixel_stride);
            EACH(c, CHANNELS) next[i][c] = real ? pixel[c * channel_stride] : T{};
        }
    };
    Place coming = place_of(blockIdx.x / banks);
    wait_for_inputs();
    fetch(coming);

#pragma unroll 1
    for (Count tile = blockIdx.x / banks; tile < Count(tiles); tile += spacing) {
        __syncthreads();  // no warp still reads the tile before
        EACH(i, LOADS) {
            Pixel pixel = {};
            EACH(c, CHANNELS) pixel.v[c] = next[i][c];
            if (threadIdx.x + i * THREADS < HEIGHT * WIDTH) store<4>((T*)pixels + 4 * (threadIdx.x + i * THREADS), pixel);
        }
        __syncthreads();
        const Place place = coming;
        if (tile + spacing < Count(tiles)) fetch(coming = place_of(tile + spacing));

        const Unit* const window = pixels + (warp_line * STRIDE_DOWN * WIDTH + lane / 4 * STRIDE_ALONG) * UNITS;
        f32 sums[WARP_LINES][4][4] = {};
#pragma unroll ROUNDS_AT_ONCE
        for (int round = 0; round < ROUNDS; ++round) {
            const auto left = [&](u32* words, int step, int m) {
                const u32 unit = 4 * (round * STEPS + step) + lane % 4, tap = unit / UNITS;
                const u32 at = (m * STRIDE_DOWN + tap / TAPS_ALONG * DILATION_DOWN) * WIDTH + tap % TAPS_ALONG * DILATION_ALONG;
                EACH(half, 2) {
                    const Unit found = unit < DEPTH ? load<2>(window[(at + 8 * half * STRIDE_ALONG) * UNITS + unit % UNITS].v) : Unit{};
                    words[half] = found.v[0], words[2 + half] = found.v[1];
                }
            };
            const auto right = [&](u32* words, int step, int n) {
                EACH(half, 2) {
                    const Unit found = load<2>(weights[(warp_column + 16 * n + 8 * half + lane / 4) * PITCH + 4 * (round * STEPS + step) + lane % 4].v);
                    words[2 * half] = found.v[0], words[2 * half + 1] = found.v[1];
                }
            };
            add_steps<T, SPLIT, STEPS>(sums, left, right);
        }

        EACH(part, 8 / VECTOR) {
            const u32 feature = first_filter + warp_column + part * VECTOR / RUN * 4 * RUN + lane % 4 * RUN + part * VECTOR % RUN;
            if (feature >= u32(filters)) continue;
            const auto token_at = [&](int i) {
                const int row = min(place.top + warp_line + i / 2, axes[0].count - 1);
                return (place.image * axes[0].count + row) * axes[1].count + min(place.left + i % 2 * 8 + lane / 4, axes[1].count - 1);
            };
            Epilogue::Operands operands[2 * WARP_LINES];
            EACH(i, 2 * WARP_LINES) operands[i] = epilogue.fetch(token_at(i), feature);
            EACH(i, 2 * WARP_LINES) {
                f32 own[VECTOR];
                EACH(l, VECTOR) own[l] = sums[i / 2][(part * VECTOR + l) / 2][i % 2 * 2 + (part * VECTOR + l) % 2];
                if (place.top + warp_line + i / 2 < axes[0].count && place.left + i % 2 * 8 + lane / 4 < axes[1].count)
                    epilogue.finish(operands[i], own, token_at(i), feature);
            }
        }
    }
}
