// How the code that epilogue.py writes reaches N elements that are `step` apart. Where they are neighbours, ALIGNED
// says how many of them one access may take.
#pragma once

#include "rows.cuh"

template <int N, int ALIGNED, class T>
__device__ __forceinline__ Pack<T, N> load_spaced(const T* source, i64 step) {
    constexpr int WIDTH = ALIGNED < N ? ALIGNED : N;
    Pack<Pack<T, WIDTH>, N / WIDTH> pieces;
    EACH(i, N / WIDTH) pieces.v[i] = load<WIDTH>(source + i * WIDTH * step);
    return bit_cast<Pack<T, N>>(pieces);
}

template <int N, int ALIGNED, class T, class Wide>
__device__ __forceinline__ void store_spaced(T* target, i64 step, const Wide (&values)[N]) {
    constexpr int WIDTH = ALIGNED < N ? ALIGNED : N;
    Pack<T, N> all;
    if constexpr (detail::same<Wide, f32>) all = narrow<T>(values);
    else EACH(i, N) all.v[i] = convert<T>(values[i]);
    const auto pieces = bit_cast<Pack<Pack<T, WIDTH>, N / WIDTH>>(all);
    EACH(i, N / WIDTH) store(target + i * WIDTH * step, pieces.v[i]);
}
