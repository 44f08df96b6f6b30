// Resizes the last two axes of x[planes, height, width]. Along the last, each result has taps of its own, so loads
// cannot be vectors. A thread makes up for it by reading the taps of its VECTOR results once for PLANES planes.

struct Tap { f32 index, weight; };

extern "C" __global__ void __launch_bounds__(THREADS)
resize(const T* x, const Tap* rows, const Tap* columns, T* out, i64 planes, i64 height, i64 width, i64 new_height,
       i64 new_width) {
    start_next_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, across = (new_width + VECTOR - 1) / VECTOR;
    const u32 first = thread % across * VECTOR, row = thread / across % u32(new_height);
    const i64 plane = i64(thread / across / u32(new_height)) * PLANES;
    wait_for_inputs();
    if (plane >= planes) return;
    u32 starts[DOWN], offsets[VECTOR][ALONG];
    f32 row_weights[DOWN], weights[VECTOR][ALONG];
    EACH(i, DOWN) starts[i] = u32(rows[row * DOWN + i].index) * u32(width), row_weights[i] = rows[row * DOWN + i].weight;
    EACH(l, VECTOR) {
        const auto taps = load<ALONG>(columns + min(first + l, u32(new_width) - 1) * ALONG);
        EACH(j, ALONG) offsets[l][j] = taps.v[j].index, weights[l][j] = taps.v[j].weight;
    }
    x += plane * height * width, out += (plane * new_height + row) * new_width + first;
#pragma unroll 2
    for (int left = min(planes - plane, i64(PLANES)); left > 0; --left, x += height * width, out += new_height * new_width) {
        Pack<T, VECTOR> results;
        if constexpr (DOWN * ALONG == 1) {
            EACH(l, VECTOR) results.v[l] = (x + starts[0])[offsets[l][0]];
        } else {
            f32 sums[VECTOR] = {};
            EACH(i, DOWN) EACH(l, VECTOR) {
                f32 sum = 0;
                EACH(j, ALONG) sum += weights[l][j] * convert<f32>((x + starts[i])[offsets[l][j]]);
                sums[l] += row_weights[i] * sum;
            }
            results = narrow<T>(sums);
        }
        if (new_width % VECTOR == 0) store<VECTOR>(out, results);
        else EACH(l, VECTOR) if (first + l < new_width) out[l] = results.v[l];
    }
}
