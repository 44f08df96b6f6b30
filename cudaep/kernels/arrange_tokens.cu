// Lays x[tokens, DEPTH] out as many_tokens.cu holds it in shared memory, a step of all tokens at a time.
//
// A lane reads neighbouring words of a row of weights, and tensor cores give it every fourth word of a token. So the
// words change places here: a lane's n-th word of weights meets its own word of the token's chunk n.

#include "wgmma.cuh"

extern "C" __global__ void __launch_bounds__(256) arrange_tokens(i64 tokens, const T* x, i64 x_stride, T (*out)[STEP_DEPTH]) {
    start_next_kernel();
    constexpr u32 PER = 4 / sizeof(T), RUN = QUANTIZED ? LANE_WORDS : 4;
    const u32 index = blockIdx.x * 256 + threadIdx.x, n = index % LANE_WORDS;
    const u32 step = index / LANE_WORDS % ALL_STEPS, token = index / LANE_WORDS / ALL_STEPS;
    wait_for_inputs();
    if (token >= tokens) return;
    Pack<T, 4 * PER> chunk = {};
#pragma unroll
    for (u32 lane = 0; lane < 4; ++lane) {
        const u32 word = (n / RUN * 4 + lane) * RUN + n % RUN, in_piece = PAIRS_APART ? n % PIECE_WORDS : 0;
        const u32 depth = step * STEP_DEPTH + word * PER - in_piece;
#pragma unroll
        for (u32 i = 0; i < PER; ++i)
            if (DEPTH % STEP_DEPTH == 0 || depth < DEPTH)
                chunk.v[lane * PER + i] = x[token * x_stride + depth + i * (PAIRS_APART ? PIECE_WORDS : 1)];
    }
    store(place_in(out + step * ((tokens + 7) / 8 * 8), token, n * 4 * PER), chunk);
}
