// Copies a box of elements to strided places, a tile a block. The box is `rows` by `columns`, for each index of four
// outer axes, and its columns are neighbours in the source. Strides count elements.
//
// Either side may be host memory, where narrow accesses waste the link. So a tile's rows are read as aligned words
// into shared memory, however the source is aligned, and written as words along whichever axis is dense in the target.
// The host defines SHARED_WORDS, and chooses tiles whose rows fit them with two words to spare each.
#include "primitives.cuh"

constexpr int WORD = 16;
constexpr int OUTER = 4;

struct Tile {
    const u8* words;  // in shared memory
    int pitch, rows, columns;
    int skew, skew_per_row;  // a row begins (skew + row * skew_per_row) % WORD bytes into its first word
};

template <class T> __device__ __forceinline__ T element(const Tile& tile, int row, int column) {
    const u8* at = tile.words + row * tile.pitch + (tile.skew + row * tile.skew_per_row) % WORD + column * sizeof(T);
    if (tile.skew % sizeof(T) == 0) return *reinterpret_cast<const T*>(at);
    T value = 0;
#pragma unroll
    for (int i = 0; i < int(sizeof(T)); ++i) value |= T(at[i]) << 8 * i;
    return value;
}

template <class T> __device__ void write(u8* target, const Tile& tile, i64 row_stride, i64 column_stride) {
    constexpr int N = WORD / sizeof(T);
    const bool down = tile.rows > 1 && (tile.columns == 1 || row_stride < column_stride);
    const int length = down ? tile.rows : tile.columns, lines = down ? tile.columns : tile.rows;
    const i64 step = down ? row_stride : column_stride, line_step = down ? column_stride : row_stride;
    const int packs = (length + N - 1) / N;
    for (int index = threadIdx.x; index < packs * lines; index += blockDim.x) {
        const int line = index / packs, first = index % packs * N;
        T* place = reinterpret_cast<T*>(target) + line * line_step + first * step;
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int at = first + i < length ? first + i : first;
            pack.v[i] = element<T>(tile, down ? at : line, down ? line : at);
        }
        if (step == 1 && first + N <= length && u64(place) % WORD == 0) {
            store<N>(place, pack);
        } else {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (first + i < length) place[i * step] = pack.v[i];
            }
        }
    }
}

extern "C" __global__ void scatter(u8* target, const u8* source, i64 itemsize, i64 tile_rows, i64 tile_columns,
                                   i64 size0, i64 size1, i64 size2, i64 size3, i64 rows, i64 columns,
                                   i64 from0, i64 from1, i64 from2, i64 from3, i64 from_row,
                                   i64 to0, i64 to1, i64 to2, i64 to3, i64 to_row, i64 to_column) {
    __shared__ uint4 words[SHARED_WORDS];
    const i64 sizes[OUTER] = {size0, size1, size2, size3};
    const i64 from[OUTER] = {from0, from1, from2, from3}, to[OUTER] = {to0, to1, to2, to3};
    const u32 across = (columns + tile_columns - 1) / tile_columns, down = (rows + tile_rows - 1) / tile_rows;
    const i64 column = blockIdx.x % across * tile_columns, row = blockIdx.x / across % down * tile_rows;
    source += (row * from_row + column) * itemsize;
    target += (row * to_row + column * to_column) * itemsize;
    u32 rest = blockIdx.x / across / down;
#pragma unroll
    for (int axis = OUTER - 1; axis >= 0; --axis) {
        const i64 index = rest % u32(sizes[axis]);
        source += index * from[axis] * itemsize;
        target += index * to[axis] * itemsize;
        rest /= u32(sizes[axis]);
    }

    Tile tile;
    tile.words = reinterpret_cast<const u8*>(words);
    tile.rows = rows - row < tile_rows ? rows - row : tile_rows;
    tile.columns = columns - column < tile_columns ? columns - column : tile_columns;
    tile.skew = u64(source) % WORD;
    tile.skew_per_row = from_row * itemsize % WORD;
    const int row_bytes = tile.columns * itemsize;
    const int row_words = (row_bytes + (tile.skew_per_row ? WORD - 1 : tile.skew) + WORD - 1) / WORD;
    const int pitch_words = row_words | 1;  // odd, so that a column spreads over the banks
    tile.pitch = pitch_words * WORD;
    for (int index = threadIdx.x; index < tile.rows * row_words; index += blockDim.x) {
        const int line = index / row_words, word = index % row_words;
        const u8* start = source + line * from_row * itemsize;
        const int skew = u64(start) % WORD;
        if (word * WORD < skew + row_bytes) {
            words[line * pitch_words + word] = reinterpret_cast<const uint4*>(start - skew)[word];
        }
    }
    __syncthreads();

    if (itemsize == 1) write<u8>(target, tile, to_row, to_column);
    else if (itemsize == 2) write<u16>(target, tile, to_row, to_column);
    else if (itemsize == 4) write<u32>(target, tile, to_row, to_column);
    else write<u64>(target, tile, to_row, to_column);
}
