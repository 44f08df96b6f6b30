// Hopper's products, which a warpgroup of four warps starts together and which run on their own.
//
// One is sums[64, N] += left[64, depth] * right[depth, N], with a depth of 32 bytes. Each warp has 16 of the rows, and
// its sums and a left operand in registers lie over the lanes as in mma.cuh. Other operands are tiles in shared memory.
#pragma once

#include "mma.cuh"

// A tile whose rows are whole lines of 128 bytes is swizzled: each eight rows are stored a column of lines at a
// time, and a line's chunks are permuted by its row. It must start at a multiple of 1,024 bytes.
template <class T, int PITCH>
__device__ __forceinline__ T* place_in(T (*tile)[PITCH], u32 row, u32 column) {
    constexpr int LINE = 128 / sizeof(T);
    if (PITCH % LINE) return &tile[row][column];
    const u32 line = column / LINE * 8 + row % 8;
    return (T*)(tile + row / 8 * 8) + line * LINE + (column % LINE ^ row % 8 * (LINE / 8));
}

#ifndef CUDAEP_EMULATOR

__device__ __forceinline__ u8* swizzled_shared() {
    extern __shared__ __align__(1024) u8 swizzled_shared_bytes[];
    return swizzled_shared_bytes;
}

// Tells the compiler that all lanes have one value, so that it goes in the registers that descriptors are read from.
__device__ __forceinline__ u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// Between a thread's writes to a tile, and the barrier after which products read it.
__device__ __forceinline__ void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

namespace detail {
// The compiler does not know when products use their registers. It moves no access to these across this.
template <class Word, int N>
__device__ __forceinline__ void pin(Word (&words)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
        if constexpr (same<Word, f32>) asm volatile("" : "+f"(words[i / 4][i % 4])::"memory");
        else asm volatile("" : "+r"(words[i / 4][i % 4])::"memory");
    }
}
}  // namespace detail

// Before a group of products, given the registers that they read.
template <class... Registers>
__device__ __forceinline__ void open_products(Registers&... registers) {
    (detail::pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int TILES>
__device__ __forceinline__ void wait_for_products(f32 (&sums)[TILES][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    detail::pin(sums);
}

// Waits for all groups but the latest.
__device__ __forceinline__ void wait_for_earlier_products() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// A product's operands are numbered from its sums on.
#define CUDAEP_4(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define CUDAEP_16(n) CUDAEP_4(n), CUDAEP_4(n + 1), CUDAEP_4(n + 2), CUDAEP_4(n + 3)
#define CUDAEP_SUMS_16 CUDAEP_4(0), CUDAEP_4(1)
#define CUDAEP_SUMS_32 CUDAEP_16(0)
#define CUDAEP_SUMS_48 CUDAEP_SUMS_32, CUDAEP_4(4), CUDAEP_4(5)
#define CUDAEP_SUMS_64 CUDAEP_SUMS_32, CUDAEP_16(4)
#define CUDAEP_SUMS_80 CUDAEP_SUMS_64, CUDAEP_4(8), CUDAEP_4(9)
#define CUDAEP_SUMS_96 CUDAEP_SUMS_64, CUDAEP_16(8)
#define CUDAEP_SUMS_128 CUDAEP_SUMS_96, CUDAEP_16(12)
#define CUDAEP_SUMS_160 CUDAEP_SUMS_128, CUDAEP_16(16)
#define CUDAEP_SUMS_192 CUDAEP_SUMS_160, CUDAEP_16(20)
#define CUDAEP_SUMS_224 CUDAEP_SUMS_192, CUDAEP_16(24)
#define CUDAEP_SUMS_256 CUDAEP_SUMS_224, CUDAEP_16(28)
#define CUDAEP_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define CUDAEP_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define CUDAEP_NAMES_32 CUDAEP_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define CUDAEP_NAMES_48 CUDAEP_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define CUDAEP_NAMES_64 CUDAEP_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define CUDAEP_NAMES_80 CUDAEP_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define CUDAEP_NAMES_96 CUDAEP_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define CUDAEP_NAMES_128 CUDAEP_NAMES_96 ",%48,%49" CUDAEP_TEN(5) ",%60,%61,%62,%63"
#define CUDAEP_NAMES_160 CUDAEP_NAMES_128 ",%64,%65,%66,%67,%68,%69" CUDAEP_TEN(7)
#define CUDAEP_NAMES_192 CUDAEP_NAMES_160 CUDAEP_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define CUDAEP_NAMES_224 CUDAEP_NAMES_192 ",%96,%97,%98,%99" CUDAEP_TEN(10) ",%110,%111"
#define CUDAEP_NAMES_256 CUDAEP_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// The closing flags say whether the sums are added to, the signs of both operands, and which tiles are transposed.
#define CUDAEP_WGMMA_OF(TYPE, SHAPE, N, ADDS, OPERANDS, TRANSPOSED, ...)                                            \
    if constexpr (detail::same<T, TYPE> && 8 * TILES == N)                                                          \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N SHAPE          \
                 " {" CUDAEP_NAMES_##N "}, " OPERANDS ", p, 1, 1" TRANSPOSED ";}"                                   \
                 : CUDAEP_SUMS_##N : "r"(u32(adds)), __VA_ARGS__)
#define CUDAEP_WGMMA(N, ADDS, OPERANDS, TRANSPOSED, ...)                                   \
    CUDAEP_WGMMA_OF(f16, "k16.f32.f16.f16", N, ADDS, OPERANDS, TRANSPOSED, __VA_ARGS__);    \
    CUDAEP_WGMMA_OF(bf16, "k16.f32.bf16.bf16", N, ADDS, OPERANDS, TRANSPOSED, __VA_ARGS__); \
    CUDAEP_WGMMA_OF(f32, "k8.f32.tf32.tf32", N, ADDS, OPERANDS, "", __VA_ARGS__)
#define CUDAEP_WIDTHS(X) \
    X(16, 8, 9, 10, 11, 12, 13, 14); X(32, 16, 17, 18, 19, 20, 21, 22); \
    X(48, 24, 25, 26, 27, 28, 29, 30); X(64, 32, 33, 34, 35, 36, 37, 38); \
    X(96, 48, 49, 50, 51, 52, 53, 54); X(128, 64, 65, 66, 67, 68, 69, 70); \
    X(160, 80, 81, 82, 83, 84, 85, 86); X(192, 96, 97, 98, 99, 100, 101, 102); \
    X(224, 112, 113, 114, 115, 116, 117, 118); X(256, 128, 129, 130, 131, 132, 133, 134); \
    X(80, 40, 41, 42, 43, 44, 45, 46); \
    static_assert(TILES % (TILES <= 12 ? 2 : 4) == 0, "no such product is spelled out")

// Both tiles have the depth along their rows. Unless it `adds`, it overwrites the sums.
template <class T, int TILES>
__device__ __forceinline__ void start_product(f32 (&sums)[TILES][4], u64 left, u64 right, bool adds) {
#define CUDAEP_FROM_TILES(N, ADDS, A, B, ...) CUDAEP_WGMMA(N, ADDS, "%" #A ", %" #B, ", 0, 0", "l"(left), "l"(right))
    CUDAEP_WIDTHS(CUDAEP_FROM_TILES);
}

// The right tile has a row for each depth, or with DEPTH_ALONG_ROWS, as TF32 must, one for each column of the sums.
template <class T, bool DEPTH_ALONG_ROWS = false, int TILES>
__device__ __forceinline__ void start_product(f32 (&sums)[TILES][4], const u32 (&left)[4], u64 right, bool adds = true) {
    static_assert(DEPTH_ALONG_ROWS || sizeof(T) == 2);
#define CUDAEP_FROM_REGISTERS(N, ADDS, A, B, C, D, RIGHT, FLAG)                                                   \
    CUDAEP_WGMMA(N, ADDS, "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #RIGHT, ", %" #FLAG, "r"(left[0]), "r"(left[1]), \
                 "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(!DEPTH_ALONG_ROWS)))
    CUDAEP_WIDTHS(CUDAEP_FROM_REGISTERS);
}

#else

inline u8* swizzled_shared() { return dynamic_shared(); }
inline u32 uniform(u32 value) { return value; }
inline u32 shared_offset(const void* pointer) { return (const u8*)pointer - dynamic_shared(); }

// A product is done as soon as it is started.
inline void publish_tiles() {}
template <class... Registers> void open_products(Registers&...) {}
inline void commit_products() {}
inline void wait_for_earlier_products() {}
template <int TILES> void wait_for_products(f32 (&)[TILES][4]) {}

namespace detail {
template <class T> constexpr int PRODUCT_DEPTH = 32 / sizeof(T);

// Of a float32, only its TF32.
template <class T> inline f32 factor(T x) { return bit_cast<f32>(bit_cast<u32>(convert<f32>(x)) & ~0x1fffu); }

// An operand's row by the PTX ISA's canonical layouts for the 128-byte swizzle: K-major, or else MN-major.
template <class T>
void read_described(f32* row, u64 descriptor, bool k_major, u32 index) {
    if (descriptor >> 46 != 1 << 16) cudaep_fail("a descriptor without the 128-byte swizzle", __FILE__, __LINE__);
    const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
    const u32 start = field(0), leading = field(16), stride = field(32);
    for (u32 depth = 0; depth < PRODUCT_DEPTH<T>; ++depth) {
        const u32 at = start + (k_major ? index / 8 * stride + index % 8 * 128 + depth * sizeof(T)
                                        : index / 64 * leading + index % 64 * 2 + depth / 8 * stride + depth % 8 * 128);
        row[depth] = factor(*(const T*)(dynamic_shared() + (at ^ (at >> 3 & 0x70))));
    }
}

// `rows` are this lane's two of the left operand.
template <class T, int TILES>
void add_product(f32 (&sums)[TILES][4], const f32 (&rows)[2][16], u64 right, bool k_major, bool adds) {
    for (int i = 0; i < 2 * TILES; ++i) {
        f32 *pair = &sums[i / 2][i % 2], column[16];
        read_described<T>(column, right, k_major, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        f64 upper = adds ? pair[0] : 0, lower = adds ? pair[2] : 0;
        for (int depth = 0; depth < PRODUCT_DEPTH<T>; ++depth)
            upper += f64(rows[0][depth]) * column[depth], lower += f64(rows[1][depth]) * column[depth];
        pair[0] = truncated(upper), pair[2] = truncated(lower);
    }
}
}  // namespace detail

template <class T, int TILES>
void start_product(f32 (&sums)[TILES][4], u64 left, u64 right, bool adds) {
    const u32 row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    f32 rows[2][16];
    for (int half = 0; half < 2; ++half) detail::read_described<T>(rows[half], left, true, row + 8 * half);
    __syncwarp();
    detail::add_product<T>(sums, rows, right, true, adds);
}

template <class T, bool DEPTH_ALONG_ROWS = false, int TILES>
void start_product(f32 (&sums)[TILES][4], const u32 (&left)[4], u64 right, bool adds = true) {
    constexpr int EACH = 4 / sizeof(T);  // of a word
    const Pack<T, 4 * EACH>* lanes = warp_exchange(bit_cast<Pack<T, 4 * EACH>>(left)) + threadIdx.x % 32 / 4 * 4;
    f32 rows[2][16];
    for (int half = 0; half < 2; ++half)
        for (int depth = 0, word; word = depth / EACH, word < 8; ++depth)
            rows[half][depth] = detail::factor(lanes[word % 4].v[(word / 4 * 2 + half) * EACH + depth % EACH]);
    detail::add_product<T>(sums, rows, right, DEPTH_ALONG_ROWS, adds);
}

#endif

// The first columns of the sums, for a narrower product.
template <int TILES, int ALL>
__device__ __forceinline__ auto& prefix(f32 (&sums)[ALL][4]) {
    static_assert(TILES <= ALL);
    return *reinterpret_cast<f32(*)[TILES][4]>(sums);
}

// Names a swizzled tile to the products.
template <class T, int PITCH>
struct Descriptor {
    u32 start;  // like every field, in chunks of 16 bytes

    __device__ explicit Descriptor(const T (*tile)[PITCH]) : start(shared_offset(tile) % (1 << 18) / 16) {}

    // Of the part from a row that is a multiple of 8, and a column at one of 32 bytes.
    __device__ __forceinline__ u64 at(int row, int column) const {
        constexpr u32 NEXT_LINE = 1024 / 16, NEXT_ROWS = 8 * PITCH * sizeof(T) / 16, SWIZZLE_128 = 1u << 30;
        const u32 byte = column * sizeof(T), first = start + row / 8 * NEXT_ROWS + byte / 128 * NEXT_LINE + byte % 128 / 16;
        return u64(SWIZZLE_128 | NEXT_ROWS) << 32 | (first + (NEXT_LINE << 16));
    }
};
