// Fourier transforms of rows of N complex numbers, ROWS to a block, by Stockham's passes through shared memory.

using Complex = Pack<T, 2>;

// `done` is the length of the transforms so far. `roots[k]` is exp(-2 pi i k / N).
template <int DONE, int RADIX, int... REST>
__device__ __forceinline__ Complex* passes(Complex* from, Complex* to, const Complex* roots) {
    constexpr u32 LENGTH = DONE * RADIX;
    __syncthreads();
    for (u32 at = threadIdx.x; at < ROWS * N; at += THREADS) {
        const u32 k = at % LENGTH;
        const Complex* terms = from + at / N * N + at % N / LENGTH * DONE + k % DONE;
        Complex sum = terms[0];
#pragma unroll 8
        for (u32 t = 1; t < RADIX; ++t) {
            const Complex a = terms[t * (N / RADIX)], b = roots[t * k % LENGTH * (N / LENGTH)];
            sum.v[0] += a.v[0] * b.v[0] - a.v[1] * b.v[1], sum.v[1] += a.v[0] * b.v[1] + a.v[1] * b.v[0];
        }
        to[at] = sum;
    }
    if constexpr (sizeof...(REST) > 0) return passes<LENGTH, REST...>(to, from, roots);
    else return to;
}

// x has PARTS numbers for each element, and `out` keeps the first KEPT of each row.
extern "C" __global__ void __launch_bounds__(THREADS) fourier(const T* x, const Complex* roots, Complex* out, i64 rows) {
    __shared__ Complex buffers[2][ROWS * N], near_roots[N];
    start_next_kernel();
    const i64 first = i64(blockIdx.x) * ROWS;
    const int real = min(rows - first, i64(ROWS));
    wait_for_inputs();
    for (int at = threadIdx.x; at < N; at += THREADS) near_roots[at] = roots[at];
    for (int at = threadIdx.x; at < ROWS * N; at += THREADS) {
        Complex value = {};
        if (at < real * N) EACH(part, PARTS) value.v[part] = x[(first * N + at) * PARTS + part];
        buffers[0][at] = value;
    }
    const Complex* result = passes<1, RADICES>(buffers[0], buffers[1], near_roots);
    __syncthreads();
    for (int at = threadIdx.x; at < real * KEPT; at += THREADS) out[first * KEPT + at] = result[at / KEPT * N + at % KEPT];
}
