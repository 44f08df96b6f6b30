// Starts a stream of random numbers. It counts its own launches, so each replay of a graph starts another.
#include "primitives.cuh"

extern "C" __global__ void __launch_bounds__(32) start_stream(u64* state, volatile u64* status, u64 seed) {
    wait_for_inputs();
    if (threadIdx.x) return;
    const u64 started = status[1];  // the word after the fault's
    status[1] = started + 1;
    *state = seed + started * 0xd1342543de82ef95ull;
}
