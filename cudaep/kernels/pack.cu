// Packs a dense rectangle of a matrix of T, a tile a warp. The host defines T and THREADS.
//
// Tiles claim room in the pool as they finish, and `claimed` counts even what finds none, so the host learns the
// exact room that a second try needs. Without `tiles`, that is all it does.
#include "packed.cuh"

constexpr int HALVES = sizeof(T) / 2, CHUNK = 16 / sizeof(T), NOWHERE = 255;

template <class F> __device__ __forceinline__ int over_warp(int value, F combine) {
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) value = combine(value, shuffle_xor(value, mask));
    return value;
}

// An element's nearest bf16 towards zero, and its level: the seven bits that the tile's base must come close to.
// No base serves an f16 that is no bf16, or a NaN, which the decoder's conversion would change.
struct Candidate {
    u16 value;
    int level;

    __device__ __forceinline__ Candidate(T element) {
        const f32 wide = convert<f32>(element);
        value = bit_cast<u32>(wide) >> 16;
        const bool lost = detail::same<T, f16> && (bit_cast<u32>(wide) & 0xffff || wide != wide);
        level = lost ? NOWHERE : value >> 8 & 127;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
pack(u8* tiles, TileHeader* headers, u32* pool, u32* claimed, i64 room, i64 tiles_across, const T* source, i64 rows,
     i64 columns) {
    const int lane = threadIdx.x % 32;
    const u32 across = columns / TILE_COLUMNS, number = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    const i64 first_row = i64(number / across) * TILE_ROWS, tile = number / across * tiles_across + number % across;
    if (first_row >= rows) return;

    Pack<Pack<T, CHUNK>, LANE_SLOTS / CHUNK> chunks;
    u32 real = 0;  // a bit for each slot. The others repeat the tile's first row, and are never escapes
#pragma unroll
    for (int slot = 0; slot < LANE_SLOTS; slot += CHUNK) {
        const i64 row = first_row + slot_row(lane, slot);
        const i64 column = number % across * TILE_COLUMNS + slot_column<T>(lane, slot);
        chunks.v[slot / CHUNK] = load<CHUNK>(source + (row < rows ? row : first_row) * columns + column);
        if (row < rows) real |= ((1u << CHUNK) - 1) << slot;
    }
    const auto halves = bit_cast<Pack<u16, LANE_SLOTS * HALVES>>(chunks);

    u16 values[LANE_SLOTS];
    int levels[LANE_SLOTS], highest = 0, lowest = NOWHERE;
#pragma unroll
    for (int slot = 0; slot < LANE_SLOTS; ++slot) {
        const Candidate candidate(chunks.v[slot / CHUNK].v[slot % CHUNK]);
        values[slot] = candidate.value, levels[slot] = candidate.level;
        highest = max(highest, candidate.level == NOWHERE ? 0 : candidate.level), lowest = min(lowest, candidate.level);
    }
    const auto sum = [](int a, int b) { return a + b; };
    const auto outside = [&](int base) {
        u32 slots = 0;
#pragma unroll
        for (int slot = 0; slot < LANE_SLOTS; ++slot) slots |= u32(u32(levels[slot] - base) > 7) << slot;
        return slots & real;
    };
    const auto count = [](u64 bits) {
        int found = 0;
        for (; bits; bits &= bits - 1) ++found;
        return found;
    };

    // The window nearly always ends at the largest element. If that is an outlier, a lower one leaves fewer outside.
    int base = max(over_warp(highest, [](int a, int b) { return max(a, b); }) - 7, 0);
    u32 missed = outside(base);
    int fewest = over_warp(count(missed), sum);
    if (fewest > 1) {
        lowest = over_warp(lowest, [](int a, int b) { return min(a, b); });
        for (int other = base - 1; other >= lowest && fewest > 1; --other) {
            const u32 slots = outside(other);
            if (const int found = over_warp(count(slots), sum); found < fewest) base = other, missed = slots, fewest = found;
        }
    }

    u64 escaping = HALVES == 1 ? missed : 0;  // a bit for each half
    if (HALVES == 2) {
#pragma unroll
        for (int slot = 0; slot < LANE_SLOTS; ++slot)
            escaping |= u64((missed >> slot & 1) * 2 + (halves.v[slot * HALVES] && real >> slot & 1)) << 2 * slot;
    }
    int all = count(escaping), index = 0;  // the tile's escapes, and those of the lanes before this one
    if (HALVES == 2 || fewest) {
#pragma unroll
        for (int mask = 1; mask < 32; mask *= 2) {
            const int others = shuffle_xor(all, mask);
            index += lane & mask ? others : 0, all += others;
        }
    }
    u32 next = 0;
    if (all > 1) next = over_warp(lane == 0 ? atomicAdd(claimed, all - 1) : 0, sum);
    if (!tiles) return;

    const LaneCodes codes = encode_lane(values, base);
#pragma unroll
    for (int run = 0; run < 3; ++run) store<4>((u32*)(tiles + tile * TILE_BYTES + 512 * run) + 4 * lane, codes.runs[run]);
    const bool writes_header = all ? escaping && index == 0 : lane == 0;
    TileHeader header = {0, u32(base), next};
    if (escaping) {
#pragma unroll
        for (int half = 0; half < LANE_SLOTS * HALVES; ++half) {
            if (!(escaping >> half & 1)) continue;
            const u32 escape = halves.v[half] | half << ESCAPE_INDEX | lane << ESCAPE_LANE | ESCAPE_VALID |
                               (index + 1 < all ? ESCAPE_MORE : 0);
            if (index == 0) header.escape = escape;
            else if (i64(next) + index <= room) pool[next + index - 1] = escape;
            ++index;
        }
    }
    if (writes_header) headers[tile] = header;
}
