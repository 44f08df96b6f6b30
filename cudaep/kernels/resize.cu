// Resizes the last two axes of x[planes, height, width]. Along the last, each result has taps of its own, so loads
// cannot be vectors. So a thread goes down ROWS rows of VECTOR columns, and keeps each input row that it has resized.
#include "mma.cuh"

struct Tap { f32 index, weight; };

extern "C" __global__ void __launch_bounds__(THREADS)
resize(const T* x, const Tap* rows, const Tap* columns, T* out, i64 planes, i64 height, i64 width, i64 new_height,
       i64 new_width) {
    start_next_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, across = (new_width + VECTOR - 1) / VECTOR;
    const u32 first = thread % across * VECTOR, bands = (new_height + ROWS - 1) / ROWS;
    const u32 top = thread / across % bands * ROWS, plane = thread / across / bands;
    wait_for_inputs();
    if (plane >= planes) return;
    u32 offsets[VECTOR][ALONG];
    f32 weights[VECTOR][ALONG];
    EACH(l, VECTOR) {
        const auto taps = load<ALONG>(columns + min(first + l, u32(new_width) - 1) * ALONG);
        EACH(j, ALONG) offsets[l][j] = taps.v[j].index, weights[l][j] = taps.v[j].weight;
    }
    x += plane * height * width, out += (plane * new_height + top) * new_width + first;
    // Or each row would wait for memory in its turn. Four neighbours share a line, and a band that skips rows is left alone.
    const u32 end = min(top + ROWS, u32(new_height)), lowest = rows[top * DOWN].index, highest = rows[end * DOWN - 1].index;
#pragma unroll 1
    for (u32 line = lowest + thread % 4; DOWN > 1 && highest - lowest < ROWS * DOWN && line <= highest; line += 4)
        prefetch_line(x + line * u32(width) + offsets[0][0]);
    f32 held[DOWN][VECTOR] = {}, held_rows[DOWN];
    EACH(i, DOWN) held_rows[i] = -1;
    Pack<T, VECTOR> results;
#pragma unroll 1
    for (u32 row = top; row < end; ++row, out += new_width) {
        const auto taps = load<DOWN>(rows + row * DOWN);
        f32 sums[VECTOR] = {};
        EACH(i, DOWN) {
            const T* const line = x + u32(taps.v[i].index) * u32(width);
            if (taps.v[i].index == held_rows[i]) {
            } else if (DOWN == 1) {
                EACH(l, VECTOR) results.v[l] = line[offsets[l][0]];
            } else if (i + 1 < DOWN && taps.v[i].index == held_rows[(i + 1) % DOWN]) {
                EACH(l, VECTOR) held[i][l] = held[(i + 1) % DOWN][l];
            } else {
                EACH(l, VECTOR) {
                    held[i][l] = 0;
                    EACH(j, ALONG) held[i][l] += weights[l][j] * convert<f32>(line[offsets[l][j]]);
                }
            }
            held_rows[i] = taps.v[i].index;
            EACH(l, VECTOR) sums[l] += taps.v[i].weight * held[i][l];
        }
        if (DOWN > 1) results = narrow<T>(sums);
        if (new_width % VECTOR == 0) store<VECTOR>(out, results);
        else EACH(l, VECTOR) if (first + l < new_width) out[l] = results.v[l];
    }
}
