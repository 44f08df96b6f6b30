// Lets a generated kernel look up elements of a packed table: this stands where a pointer to the raw one would.
#include "packed.cuh"

struct PackedPart {
    const u8* tiles;
    const TileHeader* headers;
    const u32* pool;
};

// Its elements are read as the type As, of T's size. Every part but the last has PART_ROWS rows.
template <class T, class As, int PARTS, int PART_ROWS, int COLUMNS> struct PackedTable {
    PackedPart parts[PARTS];
    i64 element;

    __device__ __forceinline__ PackedTable operator+(i64 more) const {
        PackedTable moved = *this;
        moved.element += more;
        return moved;
    }
};

// As for a pointer, the element's index is a multiple of N. So each chunk of it belongs to one lane of one tile.
template <int N, class T, class As, int PARTS, int PART_ROWS, int COLUMNS>
__device__ __forceinline__ Pack<As, N> load(const PackedTable<T, As, PARTS, PART_ROWS, COLUMNS>& table) {
    constexpr int CHUNK = 16 / sizeof(T), TAKEN = N < CHUNK ? N : CHUNK;
    Pack<As, N> found;
#pragma unroll
    for (int first = 0; first < N; first += TAKEN) {
        const u32 table_row = u64(table.element + first) / COLUMNS, column = u64(table.element + first) % COLUMNS;
        PackedPart part = table.parts[0];
#pragma unroll
        for (int i = 1; i < PARTS; ++i)
            if (table_row / PART_ROWS == i) part = table.parts[i];
        const u32 row = table_row % PART_ROWS, chunk = column % TILE_COLUMNS / CHUNK, lane = row % 8 * 4 + chunk % 4;
        const i64 tile = i64(row / TILE_ROWS) * (COLUMNS / TILE_COLUMNS) + column / TILE_COLUMNS;
        LaneCodes codes;
#pragma unroll
        for (int run = 0; run < 3; ++run) codes.runs[run] = load<4>((const u32*)(part.tiles + tile * TILE_BYTES + 512 * run) + 4 * lane);
        const auto slots = bit_cast<Pack<As, LANE_SLOTS>>(decode_lane<T>(codes, part.headers[tile], part.pool, lane));
        const u32 slot = row % TILE_ROWS / 8 * 16 + chunk / 4 * CHUNK + column % CHUNK;
#pragma unroll
        for (int i = 0; i < TAKEN; ++i) found.v[first + i] = slots.v[slot + i];
    }
    return found;
}
