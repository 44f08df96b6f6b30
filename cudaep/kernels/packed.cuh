// A matrix of bf16 values in 12 bits each, whether its type T is bf16, f16 or f32. packing.py places the three planes.
//
// A tile is 16 rows by 64 columns, and a warp reads it as three runs of 16 bytes a lane. A bf16's high byte is its sign
// and seven bits of exponent, which nearly always lie within eight of the tile's base. So a tile keeps the low bytes
// whole, the signs, and three bits above the base. Any other element is an escape, which replaces what was decoded.
#pragma once
#include "primitives.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 64, TILE_BYTES = 1536, LANE_SLOTS = 32;

// A lane has the elements that it would read of a raw matrix, 16 bytes at a time, so both are summed in one order.
__device__ __forceinline__ int slot_row(int lane, int slot) { return slot / 16 * 8 + lane / 4; }

template <class T> __device__ __forceinline__ int slot_column(int lane, int slot) {
    constexpr int CHUNK = 16 / sizeof(T);
    return (slot % 16 / CHUNK * 4 + lane % 4) * CHUNK + slot % CHUNK;
}

// An escape's low 16 bits replace as many of a lane's slots, once those are of type T. Its index counts such halves
// of words: it is the slot, or for f32 twice the slot, and one more for the high half.
constexpr int ESCAPE_INDEX = 16, ESCAPE_LANE = 22;
constexpr u32 ESCAPE_VALID = 1 << 27, ESCAPE_MORE = 1 << 28;

// The first escape lies here. If it says that there are more, they follow each other in the pool, from `next` on.
struct alignas(8) TileHeader {
    u32 escape, base : 7, next : 25;
};

// A lane's share of a tile. Run i lies at byte 512 * i + 16 * lane.
struct LaneCodes {
    Pack<u32, 4> runs[3];  // the upper row's low bytes, the lower row's, and the nibbles
};

// Word w of the runs holds pair w of every eight slots, so it can be decoded apart from the other words.
__device__ __forceinline__ int slot_of(int run, int word, int byte) { return 16 * run + byte / 2 * 8 + 2 * word + byte % 2; }

// `values` are bf16. Where one's exponent is outside the window, what is stored for it does not matter.
__device__ __forceinline__ LaneCodes encode_lane(const u16 (&values)[LANE_SLOTS], u32 base) {
    LaneCodes codes = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        u32 high = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const u32 value = values[slot_of(i / 4, i % 4, j)];
            codes.runs[i / 4].v[i % 4] |= (value & 0xff) << 8 * j;
            high |= ((value >> 8 & 0x80) | ((value >> 8) - base & 7)) << 8 * j;
        }
        codes.runs[2].v[i % 4] |= i / 4 ? high << 4 | high >> 28 : high;
    }
    return codes;
}

// The lane's slots as words of T: four to a chunk, and the upper row's chunks first.
// Where a row's four lanes have TRANSPOSED the words of their runs, the words of their chunks come out transposed too.
template <class T, bool TRANSPOSED = false>
__device__ __forceinline__ Pack<u32, 8 * sizeof(T)> decode_lane(const LaneCodes& codes, TileHeader header, const u32* pool,
                                                                u32 lane = threadIdx.x % 32) {
    Pack<u32, 8 * sizeof(T)> words;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const u32 nibbles = codes.runs[2].v[i % 4], low = codes.runs[i / 8].v[i % 4];
        const u32 high = ((i / 8 ? nibbles >> 4 | nibbles << 28 : nibbles) & 0x87878787) + header.base * 0x01010101u;
        const u32 pair = __byte_perm(low, high, i / 4 % 2 ? 0x7362 : 0x5140);
        const f32 wide[2] = {bit_cast<f32>(pair << 16), bit_cast<f32>(pair & 0xffff0000)};
        if constexpr (sizeof(T) == 4) memcpy(words.v + 2 * i, wide, 8);
        else words.v[i] = detail::same<T, f16> ? bit_cast<u32>(narrow<f16>(wide)) : pair;
    }
    if (u32 escape = header.escape; escape & ESCAPE_VALID) {
#pragma unroll 1
        for (const u32* next = pool + header.next;; escape = *next++) {
            // Another lane's escape names none of this lane's words.
            const u32 place = escape >> (ESCAPE_INDEX + 1) & 1023, swapped = TRANSPOSED ? (place ^ place >> 5) % 4 * 33 : 0;
            const u32 word = (place ^ swapped) - 32 * lane;
            const u32 selector = escape >> ESCAPE_INDEX & 1 ? 0x5410 : 0x3254;
#pragma unroll
            for (u32 i = 0; i < 8 * sizeof(T); ++i)
                if (i == word) words.v[i] = __byte_perm(words.v[i], escape, selector);
            if (!(escape & ESCAPE_MORE)) break;
        }
    }
    return words;
}
