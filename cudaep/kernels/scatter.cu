// Writes elements [first, first + count) of a row-major tensor to strided places in `target`.
// The host defines ELEMENT, an unsigned type of the right size. Unused leading axes have size 1.
#include "primitives.cuh"

using T = ELEMENT;
constexpr int RANK = 6;
constexpr int PER_THREAD = 16 / sizeof(T);

// `source` points at element `first`. It is host memory, where each access crosses the link, so it is read 16
// bytes at a time: it must be aligned to that, and readable up to the next multiple.
extern "C" __global__ void scatter(T* target, const T* source, i64 first, i64 count,
                                   i64 size0, i64 size1, i64 size2, i64 size3, i64 size4, i64 size5,
                                   i64 stride0, i64 stride1, i64 stride2, i64 stride3, i64 stride4, i64 stride5) {
    const i64 sizes[RANK] = {size0, size1, size2, size3, size4, size5};
    const i64 strides[RANK] = {stride0, stride1, stride2, stride3, stride4, stride5};
    const i64 start = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * PER_THREAD;
    if (start >= count) return;
    const Pack<T, PER_THREAD> values = load<PER_THREAD>(source + start);

    i64 index[RANK];
    i64 place = 0;
    u64 rest = first + start;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
        const u64 outer = rest < u64(sizes[axis]) ? 0 : rest / sizes[axis];
        index[axis] = rest - outer * sizes[axis];
        place += index[axis] * strides[axis];
        rest = outer;
    }

#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        if (start + i >= count) return;
        target[place] = values.v[i];
        // Counting on from the first element spares the others their 64-bit divisions.
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
            place += strides[axis];
            if (++index[axis] < sizes[axis]) break;
            place -= sizes[axis] * strides[axis];
            index[axis] = 0;
        }
    }
}
