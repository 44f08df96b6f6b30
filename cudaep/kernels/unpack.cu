// Expands a packed matrix to a dense one, at the rate of memory. The host defines T, THREADS and WARP_TILES.
//
// The last rows come first, so that the first, with which a product begins, are still in the L2 cache.
#include "packed.cuh"

constexpr int CHUNK = 16 / sizeof(T);

// The tiles are read once, and must not push the expanded rows out of the L2 cache.
__device__ __forceinline__ Pack<u32, 4> load_streaming(const u8* source) {
#ifdef CUDAEP_EMULATOR
    return load<4>((const u32*)source);
#else
    Pack<u32, 4> words;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.v[0]), "=r"(words.v[1]), "=r"(words.v[2]), "=r"(words.v[3]) : "l"(source));
    return words;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
unpack(T* target, const u8* tiles, const TileHeader* headers, const u32* pool, i64 rows, i64 columns) {
    start_next_kernel();
    const int lane = threadIdx.x % 32;
    const u32 across = columns / TILE_COLUMNS, count = (rows + TILE_ROWS - 1) / TILE_ROWS * across;
    const u32 first = ((gridDim.x - 1 - blockIdx.x) * (THREADS / 32) + threadIdx.x / 32) * WARP_TILES;

    LaneCodes codes[WARP_TILES];
    TileHeader own[WARP_TILES];
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
        const i64 tile = min(first + i, count - 1);
        own[i] = headers[tile];
#pragma unroll
        for (int run = 0; run < 3; ++run) codes[i].runs[run] = load_streaming(tiles + tile * TILE_BYTES + 512 * run + 16 * lane);
    }
    wait_for_inputs();  // for the earlier readers of the target's memory
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
        const u32 tile = first + i;
        if (tile >= count) return;
        const auto chunks = bit_cast<Pack<Pack<T, CHUNK>, LANE_SLOTS / CHUNK>>(decode_lane<T>(codes[i], own[i], pool));
#pragma unroll
        for (int slot = 0; slot < LANE_SLOTS; slot += CHUNK) {
            const i64 row = i64(tile / across) * TILE_ROWS + slot_row(lane, slot);
            const i64 column = tile % across * TILE_COLUMNS + slot_column<T>(lane, slot);
            if (row < rows) store<CHUNK>(target + row * columns + column, chunks.v[slot / CHUNK]);
        }
    }
}
