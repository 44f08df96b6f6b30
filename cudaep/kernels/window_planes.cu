// Slides a window over each plane of x[planes, height, width]: a depthwise convolution, or with GREATEST a max pool.
// A thread has VECTOR columns of ROWS rows of the result, which is STRIDE times narrower.

extern "C" __global__ void __launch_bounds__(THREADS)
window_planes(const T* x, const T* w, const T* bias, T* out, i64 planes, i64 channels, i64 height, i64 width, i64 new_height) {
    start_next_kernel();
    constexpr int OWN = VECTOR * STRIDE, SPAN = (VECTOR - 1) * STRIDE + ALONG;
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, across = width / OWN, bands = (new_height + ROWS - 1) / ROWS;
    const int first = thread % across * OWN, top = thread / across % bands * ROWS;
    const u32 plane = thread / across / bands, channel = plane % u32(channels);
    wait_for_inputs();
    if (plane >= planes) return;
    const f32 padding = bit_cast<f32>(GREATEST ? 0xff800000u : 0u);
    f32 weights[DOWN * ALONG], results[ROWS][VECTOR];
    if (!GREATEST) EACH(i, DOWN * ALONG) weights[i] = convert<f32>(w[channel * DOWN * ALONG + i]);
    EACH(i, ROWS * VECTOR) results[i / VECTOR][i % VECTOR] = !GREATEST && bias ? convert<f32>(bias[channel]) : padding;
    x += plane * height * width + first;
    EACH(line, (ROWS - 1) * STRIDE + DOWN) {
        const u32 row = top * STRIDE + line - ABOVE;
        const bool real = row < u32(height);
        const T* const at = x + (real ? row : 0) * u32(width);
        const auto middle = load<OWN>(at);
        f32 values[SPAN];
        EACH(j, SPAN) {
            const int column = j - BEFORE;
            const bool own = column >= 0 && column < OWN, inside = own || u32(first + column) < u32(width);
            const f32 value = convert<f32>(own ? middle.v[own ? column : 0] : at[inside ? column : 0]);
            values[j] = real && inside ? value : padding;
        }
        EACH(r, ROWS) if (const int i = line - r * STRIDE; i >= 0 && i < DOWN) EACH(j, ALONG) EACH(l, VECTOR) {
            f32& result = results[r][l];
            result = GREATEST ? larger(result, values[l * STRIDE + j]) : result + weights[i * ALONG + j] * values[l * STRIDE + j];
        }
    }
    out += ((plane * new_height + top) * width + first) / STRIDE;
    EACH(r, ROWS) if (top + r < new_height) store<VECTOR>(out + r * (int(width) / STRIDE), narrow<T>(results[r]));
}
