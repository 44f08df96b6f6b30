// A block eliminates one matrix in place, with partial pivoting. Macros: ELEMENT and THREADS.
extern "C" __global__ void __launch_bounds__(THREADS) determinant(ELEMENT* matrices, ELEMENT* results, i64 side) {
    start_next_kernel();
    ELEMENT* a = matrices + blockIdx.x * side * side;
    wait_for_inputs();
    f64 result = 1;  // a product of many pivots can leave the range of f32 and come back
    for (i64 step = 0; step < side; ++step) {
        ELEMENT top[1] = {0};
        for (i64 row = step + threadIdx.x; row < side; row += THREADS) top[0] = larger(top[0], fabs(a[row * side + step]));
        combine_team<THREADS, 1>(top, [](ELEMENT x, ELEMENT y) { return larger(x, y); });
        if (!(top[0] > 0)) {  // singular, unless it holds NaN
            result *= top[0];
            continue;
        }
        i64 best[1] = {side};
        for (i64 row = step + threadIdx.x; row < side; row += THREADS)
            if (fabs(a[row * side + step]) == top[0]) best[0] = smaller(best[0], row);
        combine_team<THREADS, 1>(best, [](i64 x, i64 y) { return smaller(x, y); });
        __syncthreads();
        for (i64 column = step + threadIdx.x; column < side; column += THREADS) {
            const ELEMENT moved = a[step * side + column];
            a[step * side + column] = a[best[0] * side + column];
            a[best[0] * side + column] = moved;
        }
        __syncthreads();
        const ELEMENT pivot = a[step * side + step];
        result *= best[0] == step ? pivot : -pivot;
        const i64 rest = side - step - 1;
        for (i64 cell = threadIdx.x; cell < rest * rest; cell += THREADS) {
            const i64 row = step + 1 + cell / rest, column = step + 1 + cell % rest;
            a[row * side + column] -= a[row * side + step] / pivot * a[step * side + column];
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) results[blockIdx.x] = result;
}
