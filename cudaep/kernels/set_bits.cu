// Sets all bits of a buffer, 16 bytes to a thread.

extern "C" __global__ void set_bits(u8* target, i64 bytes) {
    const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 16;
    wait_for_inputs();
    if (first + 16 <= bytes) store<4>((u32*)(target + first), {~0u, ~0u, ~0u, ~0u});
    else for (i64 at = first; at < bytes; ++at) target[at] = 0xff;
}
