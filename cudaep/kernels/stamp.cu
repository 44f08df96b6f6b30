// Writes the time at which the step before it ended.
#include "primitives.cuh"

extern "C" __global__ void __launch_bounds__(32) stamp(i64* time) {
    wait_for_inputs();
    const i64 now = nanoseconds();
    start_next_kernel();
    if (threadIdx.x == 0) *time = now;
}
