// Convolution in groups too narrow for tensor cores, depthwise above all. w is [taps, a group's CHANNELS, features].
//
// A thread has a vector of features at STRIP neighbouring positions, whose windows share what it loads.
#include "mma.cuh"

constexpr int INPUTS = (VECTOR > FILTERS ? VECTOR / FILTERS : 1) * CHANNELS;  // that a vector of features reads
constexpr int SPAN = STRIP > 1 ? (STRIP - 1) * STRIDE + (TAPS - 1) * DILATION + 1 : 1;

// Zeros unless `wanted`. The empty statement keeps the compiler from choosing each narrow float on its own.
template <int N> __device__ __forceinline__ Pack<T, N> load_if(bool wanted, const T* source) {
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
        auto words = wanted ? load<N / 2>((const u32*)source) : Pack<u32, N / 2>{};
        EACH(i, N / 2) asm("" : "+r"(words.v[i]));
        return bit_cast<Pack<T, N>>(words);
    } else {
        return wanted ? load<N>(source) : Pack<T, N>{};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
convolve_narrow(const T* x, const T* w, i64 lines AXES_PARAMETERS PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const Axis axes[SPATIAL] = AXES, last = axes[SPATIAL - 1];
    constexpr u32 features = GROUPS * FILTERS, pixel = GROUPS * CHANNELS;
    const u32 strips = (last.count + STRIP - 1) / STRIP;
    const Count thread = Count(blockIdx.x) * THREADS + threadIdx.x, strip = thread / (features / VECTOR);
    const int feature = thread % (features / VECTOR) * VECTOR, first = strip % strips * STRIP;
    const Count token = strip / strips * last.count + first;
    int corner[SPATIAL];
    const T* const window = x + locate(axes, token, corner) * pixel + feature / FILTERS * CHANNELS;
    if (u64(thread) * 128 < sizeof(T) * LINES * TAPS * CHANNELS * features) prefetch_line((const u8*)w + u64(thread) * 128);
    wait_for_inputs();
    if (strip / strips >= Count(lines)) return;

    Sum sums[STRIP][VECTOR] = {};
#pragma unroll LINES_AT_ONCE
    for (int line = 0; line < LINES; ++line) {
        const int taps[2] = {SPATIAL == 3 ? line / HEIGHT : line, line % HEIGHT};
        i64 offset = 0;
        bool real = true;
        EACH(a, SPATIAL - 1) {
            offset = (offset + taps[a] * axes[a].dilation) * axes[a + 1].size;
            real &= u32(corner[a] + taps[a] * axes[a].dilation) < u32(axes[a].size);
        }
        const T* const start = window + offset * pixel;
        Sum values[SPAN][INPUTS];
        bool loaded[SPAN] = {};  // known while compiling
#pragma unroll TAPS_AT_ONCE
        for (int tap = 0; tap < TAPS; ++tap) {
            EACH(p, STRIP) {
                const int at = p * STRIDE + tap * DILATION, slot = STRIP > 1 ? at : 0;
                if (STRIP > 1 && loaded[slot]) continue;
                loaded[slot] = true;
                const bool inside = real && u32(corner[SPATIAL - 1] + at) < u32(last.size);
                const auto pack = load_if<INPUTS>(inside, start + i64(at) * pixel);
                EACH(i, INPUTS) values[slot][i] = convert<Sum>(pack.v[i]);
            }
            EACH(c, CHANNELS) {
                const auto weights = load<VECTOR>(w + (Count((line * TAPS + tap) * CHANNELS + c) * features + feature));
                EACH(p, STRIP) EACH(l, VECTOR)
                    sums[p][l] += convert<Sum>(weights.v[l]) *
                                  values[STRIP > 1 ? p * STRIDE + tap * DILATION : 0][l / FILTERS * CHANNELS + c];
            }
        }
    }
    Epilogue::Operands operands[STRIP];
    EACH(p, STRIP) if (first + p < last.count) operands[p] = epilogue.fetch(token + p, feature);
    EACH(p, STRIP) if (first + p < last.count) epilogue.finish(operands[p], sums[p], token + p, feature);
}
