// Hopper's products of narrow floats, which a warpgroup of four warps starts together and which run on their own.
//
// One is sums[64, N] += left[64, 16] * right[16, N]. Each warp has 16 of the rows, and its sums and a left
// operand in registers lie over the lanes as in mma.cuh. Other operands are tiles in shared memory.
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

// Tells when a copy of many bytes has landed. Products may then read them with no fence, which would also wait for all
// the thread's loads.
struct Arrival {
    u64 state;

    __device__ __forceinline__ void begin() {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_offset(this)) : "memory");
    }

    // By one thread. Addresses and size are multiples of 16.
    __device__ __forceinline__ void copy(void* target, const void* source, u32 bytes) {
        const u32 own = shared_offset(this);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(own), "r"(bytes) : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_offset(target)), "l"(source), "r"(bytes), "r"(own) : "memory");
    }

    // Copies count from 0.
    __device__ __forceinline__ void wait(u32 copy) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                     ::"r"(shared_offset(this)), "r"(copy % 2) : "memory");
    }
};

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

// The other operands are numbered after the sums. The closing flags say whether the sums are added to, the signs
// of both operands, and which tiles are transposed.
#define CUDAEP_4(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define CUDAEP_16(n) CUDAEP_4(n), CUDAEP_4(n + 1), CUDAEP_4(n + 2), CUDAEP_4(n + 3)
#define CUDAEP_SUMS_64 CUDAEP_16(0), CUDAEP_16(4)
#define CUDAEP_SUMS_128 CUDAEP_SUMS_64, CUDAEP_16(8), CUDAEP_16(12)
#define CUDAEP_NAMES_64                                                                                    \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
    "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define CUDAEP_NAMES_128                                                                                      \
    CUDAEP_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
                    "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define CUDAEP_WGMMA_OF(TYPE, N, OTHERS, ...)                                      \
    if constexpr (detail::same<T, TYPE> && 8 * TILES == N)                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #TYPE "." #TYPE \
                 " {" CUDAEP_NAMES_##N "}, " OTHERS : CUDAEP_SUMS_##N : __VA_ARGS__)
#define CUDAEP_WGMMA(OTHERS_64, OTHERS_128, ...)                                                          \
    static_assert(detail::is_narrow<T> && (TILES == 8 || TILES == 16), "no such product is spelled out"); \
    CUDAEP_WGMMA_OF(f16, 64, OTHERS_64, __VA_ARGS__);                                                     \
    CUDAEP_WGMMA_OF(bf16, 64, OTHERS_64, __VA_ARGS__);                                                    \
    CUDAEP_WGMMA_OF(f16, 128, OTHERS_128, __VA_ARGS__);                                                   \
    CUDAEP_WGMMA_OF(bf16, 128, OTHERS_128, __VA_ARGS__)

// Both tiles have the depth along their rows. Unless it `adds`, it overwrites the sums.
template <class T, int TILES>
__device__ __forceinline__ void start_product(f32 (&sums)[TILES][4], u64 left, u64 right, bool adds) {
    if (adds) {
        CUDAEP_WGMMA("%32, %33, 1, 1, 1, 0, 0;", "%64, %65, 1, 1, 1, 0, 0;", "l"(left), "l"(right));
    } else {
        CUDAEP_WGMMA("%32, %33, 0, 1, 1, 0, 0;", "%64, %65, 0, 1, 1, 0, 0;", "l"(left), "l"(right));
    }
}

// The right tile has a row for each depth, or with DEPTH_ALONG_ROWS one for each column of the sums.
template <class T, bool DEPTH_ALONG_ROWS = false, int TILES>
__device__ __forceinline__ void start_product(f32 (&sums)[TILES][4], const u32 (&left)[4], u64 right) {
    CUDAEP_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, %37;", "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;",
                 "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(!DEPTH_ALONG_ROWS)));
}

#else

inline u8* swizzled_shared() { return dynamic_shared(); }
inline u32 uniform(u32 value) { return value; }
inline u32 shared_offset(const void* pointer) { return (const u8*)pointer - dynamic_shared(); }

// A copy lands only when it is waited for, which here must be after a barrier.
struct Arrival {
    const void* source;
    void* target;
    u32 bytes, copies;

    void begin() { copies = 0; }
    void copy(void* to, const void* from, u32 size) { *this = {from, to, size, copies + 1}; }
    void wait(u32 copy) {
        if (copy + 1 != copies) cudaep_fail("a wait for another copy than the latest", __FILE__, __LINE__);
        for (; bytes; bytes -= 16) *(uint4*)((u8*)target + bytes - 16) = *(const uint4*)((const u8*)source + bytes - 16);
    }
};

// A product is done as soon as it is started.
inline void publish_tiles() {}
template <class... Registers> void open_products(Registers&...) {}
inline void commit_products() {}
inline void wait_for_earlier_products() {}
template <int TILES> void wait_for_products(f32 (&)[TILES][4]) {}

namespace detail {
// An operand's element by the PTX ISA's canonical layouts for the 128-byte swizzle: K-major, or else MN-major.
template <class T>
f32 described(u64 descriptor, bool k_major, u32 index, u32 depth) {
    if (descriptor >> 46 != 1 << 16) cudaep_fail("a descriptor without the 128-byte swizzle", __FILE__, __LINE__);
    const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
    const u32 start = field(0), leading = field(16), stride = field(32);
    const u32 at = start + (k_major ? index / 8 * stride + index % 8 * 128 + depth * 2
                                    : index / 64 * leading + index % 64 * 2 + depth / 8 * stride + depth % 8 * 128);
    return convert<f32>(*(const T*)(dynamic_shared() + (at ^ (at >> 3 & 0x70))));
}

// `rows` are this lane's two of the left operand.
template <class T, int TILES>
void add_product(f32 (&sums)[TILES][4], const f32 (&rows)[2][16], u64 right, bool k_major, bool adds) {
    for (int i = 0; i < 2 * TILES; ++i) {
        f32* pair = &sums[i / 2][i % 2];
        f64 upper = adds ? pair[0] : 0, lower = adds ? pair[2] : 0;
        for (int depth = 0; depth < 16; ++depth) {
            const f64 factor = described<T>(right, k_major, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, depth);
            upper += rows[0][depth] * factor, lower += rows[1][depth] * factor;
        }
        pair[0] = truncated(upper), pair[2] = truncated(lower);
    }
}
}  // namespace detail

template <class T, int TILES>
void start_product(f32 (&sums)[TILES][4], u64 left, u64 right, bool adds) {
    const u32 row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    f32 rows[2][16];
    for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = detail::described<T>(left, true, row + i / 16 * 8, i % 16);
    __syncwarp();
    detail::add_product<T>(sums, rows, right, true, adds);
}

template <class T, bool DEPTH_ALONG_ROWS = false, int TILES>
void start_product(f32 (&sums)[TILES][4], const u32 (&left)[4], u64 right) {
    const Pack<T, 8>* lanes = warp_exchange(bit_cast<Pack<T, 8>>(left)) + threadIdx.x % 32 / 4 * 4;
    f32 rows[2][16];
    for (int half = 0; half < 2; ++half)
        for (int depth = 0; depth < 16; ++depth)
            rows[half][depth] = convert<f32>(lanes[depth % 8 / 2].v[depth / 8 * 4 + half * 2 + depth % 2]);
    detail::add_product<T>(sums, rows, right, DEPTH_ALONG_ROWS, true);
}

#endif

// By one thread, and before a barrier.
template <int N>
__device__ __forceinline__ void begin_arrivals(Arrival (&arrivals)[N]) {
    for (Arrival& arrival : arrivals) arrival.begin();
    publish_tiles();
}

// Names a swizzled tile to the products.
template <class T, int PITCH>
struct Descriptor {
    u32 start;  // like every field, in chunks of 16 bytes

    __device__ explicit Descriptor(const T (*tile)[PITCH]) : start(shared_offset(tile) % (1 << 18) / 16) {}

    // Of the part from a row that is a multiple of 8, and a column that is one of 16.
    __device__ __forceinline__ u64 at(int row, int column) const {
        constexpr u32 NEXT_LINE = 1024 / 16, NEXT_ROWS = 8 * PITCH * sizeof(T) / 16, SWIZZLE_128 = 1u << 30;
        const u32 first = start + row / 8 * NEXT_ROWS + column / 64 * NEXT_LINE + column % 64 / 8;
        return u64(SWIZZLE_128 | NEXT_ROWS) << 32 | (first + (NEXT_LINE << 16));
    }
};
