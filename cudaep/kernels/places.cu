// The positions at which a running count goes up, in order.

extern "C" __global__ void places(const i64* ranks, i64* found, i64 length) {
    start_next_kernel();
    const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    wait_for_inputs();
    if (at >= length) return;
    const i64 before = at ? ranks[at - 1] : 0;
    if (ranks[at] != before) found[before] = at;
}
