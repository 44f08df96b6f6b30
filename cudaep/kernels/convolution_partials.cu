// Adds the sums of the blocks that shared a convolution's depth, in a fixed order, and finishes them.

extern "C" __global__ void __launch_bounds__(THREADS)
add_partials(const f32* partials, i64 splits, i64 tokens, i64 features PARAMETERS) {
    start_next_kernel();
    const Epilogue epilogue = EPILOGUE;
    const u32 at = (blockIdx.x * THREADS + threadIdx.x) * VECTOR, all = tokens * features;  // at most a tile a block
    const u32 token = at / u32(features), feature = at % u32(features);
    wait_for_inputs();
    if (at >= all) return;
    const Epilogue::Operands operands = epilogue.fetch(token, feature);
    f32 sums[VECTOR] = {};
#pragma unroll 4
    for (int split = 0; split < int(splits); ++split) {
        const auto values = load<VECTOR>(partials + split * all + at);
        EACH(l, VECTOR) sums[l] += values.v[l];
    }
    epilogue.finish(operands, sums, token, feature);
}
