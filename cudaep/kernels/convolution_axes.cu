// The geometry that convolution kernels share. Tensors are dense, with channels last.
#include "rows.cuh"

// One spatial axis: the input's size, and the count of windows along it.
struct Axis { int size, count, taps, stride, dilation, before; };

// The coordinates of the first tap of a token's window, and that pixel's number. It may lie in the padding.
template <class Count, int SPATIAL>
__device__ __forceinline__ i64 locate(const Axis (&axes)[SPATIAL], Count token, int (&corner)[SPATIAL]) {
#pragma unroll
    for (int a = SPATIAL - 1; a >= 0; --a) {
        corner[a] = int(token % u32(axes[a].count)) * axes[a].stride - axes[a].before;
        token /= u32(axes[a].count);
    }
    i64 pixel = token;
    EACH(a, SPATIAL) pixel = pixel * axes[a].size + corner[a];
    return pixel;
}
