// DynamicQuantizeLinear in two passes. In the first, each block leaves the extremes of its share. In the second, each
// block combines all of those, and so finds the same scale.

using Vector = Pack<f32, VECTOR>;

// Beyond the end there are zeros, which the range includes anyway.
__device__ __forceinline__ void read_share(Vector (&share)[UNROLL], const f32* x, i64 first, i64 count) {
    EACH(u, UNROLL) {
        const i64 at = first + u * THREADS * VECTOR;
        if (at + VECTOR <= count) share[u] = load<VECTOR>(x + at);
        else EACH(l, VECTOR) share[u].v[l] = at + l < count ? x[at + l] : 0;
    }
}

// Both are maxima: of -x, and of x.
__device__ __forceinline__ void combine_extremes(f32 (&extremes)[2]) {
    combine_team<THREADS, 1>(extremes, [](f32 a, f32 b) { return larger(a, b); });
}

constexpr i64 SHARE = THREADS * UNROLL * VECTOR;

#if PASS == 0

extern "C" __global__ void __launch_bounds__(THREADS) find_range(const f32* x, i64 count, f32* partials) {
    start_next_kernel();
    wait_for_inputs();
    f32 extremes[2] = {};
    for (i64 first = blockIdx.x * SHARE + threadIdx.x * VECTOR; first < count; first += gridDim.x * SHARE) {
        Vector share[UNROLL];
        read_share(share, x, first, count);
        EACH(u, UNROLL) EACH(l, VECTOR) {
            extremes[0] = larger(extremes[0], -share[u].v[l]);
            extremes[1] = larger(extremes[1], share[u].v[l]);
        }
    }
    combine_extremes(extremes);
    if (threadIdx.x == 0) store<2>(partials + 2 * blockIdx.x, {{extremes[0], extremes[1]}});
}

#else

extern "C" __global__ void __launch_bounds__(THREADS)
quantize_to_range(const f32* x, i64 count, const f32* partials, i64 partial_count, u8* codes, f32* scale_out, u8* zero_out) {
    start_next_kernel();
    wait_for_inputs();
    i64 first = blockIdx.x * SHARE + threadIdx.x * VECTOR;
    Vector share[UNROLL];
    read_share(share, x, first, count);
    f32 extremes[2] = {};
    for (int i = threadIdx.x; i < partial_count; i += THREADS) {
        const auto found = load<2>(partials + 2 * i);
        EACH(side, 2) extremes[side] = larger(extremes[side], found.v[side]);
    }
    combine_extremes(extremes);
    const f32 range = extremes[0] + extremes[1], scale = range == 0 ? 1 : range / 255;
    const f32 zero = u8(to_code<0, 255>(extremes[0] / scale, 0)), reciprocal = 1 / scale;
    const bool ordinary = scale > 0x1p-60f && scale < 0x1p60f;
    if (first == 0) *scale_out = scale, *zero_out = u8(zero);
    while (first < count) {
        EACH(u, UNROLL) {
            const i64 at = first + u * THREADS * VECTOR;
            Pack<u8, VECTOR> found;
            if (ordinary) EACH(l, VECTOR) found.v[l] = to_code<0, 255>(share[u].v[l], zero, scale, reciprocal);
            else EACH(l, VECTOR) found.v[l] = to_code<0, 255>(share[u].v[l] / scale, zero);
            if (at + VECTOR <= count) store(codes + at, found);
            else EACH(l, VECTOR) if (at + l < count) codes[at + l] = found.v[l];
        }
        first += gridDim.x * SHARE;
        read_share(share, x, first, count);
    }
}

#endif
