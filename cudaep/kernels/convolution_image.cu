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
// Filters are the products' rows, in such an order that a lane ends up with four neighbours. They are kept as operands.
using Filters = Pack<u32, 4>[ROUNDS * STEPS][2][32];
constexpr int OPERANDS = COLUMNS / 32 * sizeof(Filters) / 16;
static_assert(OPERANDS * 16 + HEIGHT * WIDTH * sizeof(Pixel) <= SHARED_BYTES, "shared memory is counted differently");

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
convolve_image(const T* x, const T* w, i64 w_is_resident, i64 tiles, i64 filters, i64 image_stride, i64 channel_stride,
               i64 row_stride, i64 pixel_stride AXES_PARAMETERS PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const Axis axes[2] = AXES;
    Pack<u32, 4>* const weights = (Pack<u32, 4>*)dynamic_shared();
    Unit* const pixels = (Unit*)(weights + OPERANDS);
    const u32 banks = (u32(filters) + COLUMNS - 1) / COLUMNS, first_filter = blockIdx.x % banks * COLUMNS;
    const u32 spacing = gridDim.x / banks;
    const u32 across = (axes[1].count + 15) / 16, down = (axes[0].count + LINES - 1) / LINES;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_line = warp / WARP_LINES * WARP_LINES;

    if (!w_is_resident) wait_for_inputs();
    EACH(i, (OPERANDS + THREADS - 1) / THREADS) {
        const u32 at = min(warp + i * THREADS / 32, OPERANDS / 32 - 1), unit = at / 2 % (ROUNDS * STEPS) * 4 + lane % 4;
        const u32 filter = first_filter + at / (2 * ROUNDS * STEPS) * 32 + lane / 4 * 4 + at % 2 * 2;
        const u32* const source = (const u32*)w + 2 * (u64(filter) * DEPTH + unit);
        Unit pair[2];
        EACH(half, 2) pair[half] = filter + half < u32(filters) && unit < DEPTH ? load<2>(source + 2 * half * DEPTH) : Unit{};
        store<4>(weights[32 * at + lane].v, {pair[0].v[0], pair[1].v[0], pair[0].v[1], pair[1].v[1]});
    }

    struct Place { Count image; int top, left; };
    const auto place_of = [&](Count tile) {
        return Place{tile / across / down, int(tile / across % down * LINES), int(tile % across * 16)};
    };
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
        const Filters& own = ((const Filters*)weights)[warp % WARP_LINES];
        f32 sums[2][2 * WARP_LINES][4] = {};
#pragma unroll ROUNDS_AT_ONCE
        for (int round = 0; round < ROUNDS; ++round) {
            const auto of_filters = [&](u32* words, int step, int m) {
                const auto found = load<4>(own[round * STEPS + step][m][lane].v);
                EACH(i, 4) words[i] = found.v[i];
            };
            const auto of_pixels = [&](u32* words, int step, int line) {
                const u32 unit = 4 * (round * STEPS + step) + lane % 4, tap = unit / UNITS;
                const u32 row = line * STRIDE_DOWN + tap / TAPS_ALONG * DILATION_DOWN;
                const u32 at = (row * WIDTH + tap % TAPS_ALONG * DILATION_ALONG) * UNITS + unit % UNITS;
                EACH(half, 2) {
                    const Unit found = unit < DEPTH ? load<2>(window[at + 8 * half * STRIDE_ALONG * UNITS].v) : Unit{};
                    words[2 * half] = found.v[0], words[2 * half + 1] = found.v[1];
                }
            };
            add_steps<T, SPLIT, STEPS>(sums, of_filters, of_pixels);
        }

        const int top = place.top + warp_line, left = place.left + lane % 4 * 2;
        const Count first_token = (place.image * axes[0].count + top) * axes[1].count + left;
        EACH(part, 4 / VECTOR) {
            const u32 feature = first_filter + warp % WARP_LINES * 32 + lane / 4 * 4 + part * VECTOR;
            const auto column_of = [](int i) { return i / 2 % 2 * 8 + i % 2; };
            const auto token_of = [&](int i) { return first_token + i / 4 * axes[1].count + column_of(i); };
            const auto is_real = [&](int i) {
                return feature < u32(filters) && top + i / 4 < axes[0].count && left + column_of(i) < axes[1].count;
            };
            Epilogue::Operands operands[4 * WARP_LINES];
            EACH(i, 4 * WARP_LINES)
                operands[i] = epilogue.fetch(is_real(i) ? token_of(i) : 0, min(feature, u32(filters) - VECTOR));
            EACH(i, 4 * WARP_LINES) {
                f32 values[VECTOR];
                EACH(l, VECTOR) values[l] = sums[(part * VECTOR + l) / 2][i / 2][(part * VECTOR + l) % 2 * 2 + i % 2];
                if (is_real(i)) epilogue.finish(operands[i], values, token_of(i), feature);
            }
        }
    }
}
