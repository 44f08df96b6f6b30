// Depthwise convolution of x[planes, height, width] that keeps its size. A thread has VECTOR columns of ROWS rows.

extern "C" __global__ void __launch_bounds__(THREADS)
convolve_planes(const T* x, const T* w, const T* bias, T* out, i64 planes, i64 channels, i64 height, i64 width) {
    start_next_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, across = width / VECTOR, bands = (height + ROWS - 1) / ROWS;
    const int first = thread % across * VECTOR, top = thread / across % bands * ROWS;
    const u32 plane = thread / across / bands, channel = plane % u32(channels);
    wait_for_inputs();
    if (plane >= planes) return;
    f32 weights[DOWN * ALONG], sums[ROWS][VECTOR];
    EACH(i, DOWN * ALONG) weights[i] = convert<f32>(w[channel * DOWN * ALONG + i]);
    EACH(i, ROWS * VECTOR) sums[i / VECTOR][i % VECTOR] = bias ? convert<f32>(bias[channel]) : 0;
    const i64 start = (plane * height + top) * width + first;
    EACH(line, ROWS + DOWN - 1) {
        const bool real = u32(top + line - ABOVE) < u32(height);
        const T* const at = x + start + (real ? line - ABOVE : 0) * int(width);
        const auto middle = load<VECTOR>(at);
        f32 values[VECTOR + ALONG - 1];
        EACH(j, VECTOR + ALONG - 1) {
            const int column = j - BEFORE;
            const bool own = column >= 0 && column < VECTOR, inside = own || u32(first + column) < u32(width);
            const f32 value = convert<f32>(own ? middle.v[own ? column : 0] : at[inside ? column : 0]);
            values[j] = real && inside ? value : 0;
        }
        EACH(i, DOWN) if (line >= i && line - i < ROWS)
            EACH(j, ALONG) EACH(l, VECTOR) sums[line - i][l] += weights[i * ALONG + j] * values[l + j];
    }
    EACH(row, ROWS) if (top + row < height) store<VECTOR>(out + start + row * int(width), narrow<T>(sums[row]));
}
