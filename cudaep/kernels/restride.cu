// Copies between two layouts that are known only at run time: a caller's strided array and our dense one.
// The host defines ELEMENT, an unsigned type of the right size. Unused axes have size 1.
#include "primitives.cuh"

#define AXIS(i) i64 size##i, i64 to##i, i64 from##i
#define STEP(i)                                                                  \
    if (size##i > 1) {                                                           \
        const i64 index = rest % size##i;                                        \
        rest /= size##i, target += index * to##i, source += index * from##i;     \
    }

extern "C" __global__ void restride(ELEMENT* target, const ELEMENT* source, i64 count,
                                    AXIS(0), AXIS(1), AXIS(2), AXIS(3), AXIS(4), AXIS(5), AXIS(6), AXIS(7)) {
    u64 rest = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (rest >= count) return;
    STEP(7) STEP(6) STEP(5) STEP(4) STEP(3) STEP(2) STEP(1) STEP(0)
    *target = *source;
}
