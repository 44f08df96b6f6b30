// Moves a call's small inputs or its outputs, several in one launch. Either side may be pinned host memory.
// As a kernel it chains with its neighbours in a graph, where copy nodes would each cost a hand-over between engines.
// With nothing to move, it can tell the host by `signal` that the steps before it have finished.
#include "primitives.cuh"

constexpr int THREADS = 256, BLOCK_BYTES = THREADS * 16;

#define PORT(i) u8 *target##i, const u8 *source##i, i64 nbytes##i
#define CLAIM(i)                                                                      \
    if (start >= 0 && start < nbytes##i) target = target##i + start, source = source##i + start, left = nbytes##i - start; \
    start -= (nbytes##i + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS)
transfer(PORT(0), PORT(1), PORT(2), PORT(3), PORT(4), PORT(5), PORT(6), PORT(7), i64* signal) {
    start_next_kernel();
    u8* target = nullptr;
    const u8* source = nullptr;
    i64 start = i64(blockIdx.x) * BLOCK_BYTES + threadIdx.x * 16, left = 0;
    CLAIM(0) CLAIM(1) CLAIM(2) CLAIM(3) CLAIM(4) CLAIM(5) CLAIM(6) CLAIM(7)
    wait_for_inputs();
    if (signal && threadIdx.x == 0) *signal = 1;
    if (left >= 16 && (u64(target) | u64(source)) % 16 == 0) return store<16>(target, load<16>(source));
    u8 bytes[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) bytes[i] = i < left ? source[i] : 0;
#pragma unroll
    for (int i = 0; i < 16; ++i)
        if (i < left) target[i] = bytes[i];
}
