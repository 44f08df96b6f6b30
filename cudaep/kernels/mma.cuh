// Tensor-core products, and the copies that feed them.
//
// One product is sums[16, 8] += left[16, depth] * right[depth, 8], where the depth is 32 bytes: 16 narrow
// floats, or 8 of TF32. Counted in 32-bit words, the operands of all types lie alike over the lanes.
#pragma once

#include "primitives.cuh"

#ifndef CUDAEP_EMULATOR

__device__ __forceinline__ u32 shared_offset(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* target, const void* source, bool wanted) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_offset(target)), "l"(source),
                 "r"(wanted ? 16 : 0) : "memory");
#else
    *(uint4*)target = wanted ? *(const uint4*)source : uint4{};
#endif
}

// The same for 4 bytes.
__device__ __forceinline__ void copy_word_async(void* target, const void* source, bool wanted) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_offset(target)), "l"(source),
                 "r"(wanted ? 4 : 0) : "memory");
#else
    *(u32*)target = wanted ? *(const u32*)source : 0;
#endif
}

// Asks for a line to be brought into the L2 cache. An address that is not mapped is no fault.
__device__ __forceinline__ void prefetch_line(const void* source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// A load that the compiler may not put off until its words are needed.
template <int WORDS>
__device__ __forceinline__ Pack<u32, WORDS> load_early(const u32* source) {
    Pack<u32, WORDS> words;
#pragma unroll
    for (int i = 0; i < WORDS; i += 4) {
        u32* w = words.v + i;
        if constexpr (WORDS == 2)
            asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(source) : "memory");
        else
            asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(source + i) : "memory");
    }
    return words;
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the latest PENDING of this thread's groups.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Reads four matrices of 8 rows by 16 bytes. Lane 8 * i + r names row r of matrix i, and words[i] of
// lane 4 * r + c becomes that row's word c.
__device__ __forceinline__ void load_matrices(u32* words, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_offset(row)) : "memory");
}

// The same, with each matrix transposed as 8 by 8 narrow floats.
__device__ __forceinline__ void load_matrices_transposed(u32* words, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_offset(row)) : "memory");
}

// Only f16 has one before sm_80. For f32 it reads the upper 19 bits of each word, which are its TF32.
template <class T>
__device__ void mma(f32* sums, const u32* left, const u32* right);

#if __CUDA_ARCH__ >= 800

#define CUDAEP_MMA(T, SHAPE, TYPE)                                                                       \
    template <>                                                                                          \
    __device__ __forceinline__ void mma<T>(f32* sums, const u32* left, const u32* right) {               \
        asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "                     \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1])); \
    }
CUDAEP_MMA(f16, "m16n8k16", "f16")
CUDAEP_MMA(bf16, "m16n8k16", "bf16")
CUDAEP_MMA(f32, "m16n8k8", "tf32")
#undef CUDAEP_MMA

#else

template <>
__device__ __forceinline__ void mma<f16>(f32* sums, const u32* left, const u32* right) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(left[2 * half]), "r"(left[2 * half + 1]), "r"(right[half]));
}

#endif

// The nearest TF32. From sm_90 on, ties go to even, and it is one instruction in place of three.
__device__ __forceinline__ u32 round_to_tf32(u32 word) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<f32>(word)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<f32>(word)));
#endif
    return word;
}

#else

// A copy lands only when it is waited for, so that a missing wait shows. Until then its target holds
// its record, in a list for each thread.
namespace detail {
struct Copy {
    u64 source : 48, group : 16;
    Copy* previous;
};

struct Copies {
    u16 open_group;
    Copy* latest;
};

inline Copies& thread_copies() {
    static struct { u64 mark; Copies threads[1024]; } block;  // poisoned before each block
    if (block.mark != 1) block = {1, {}};
    return block.threads[threadIdx.x];
}

// As tensor cores round their sums.
inline f32 truncated(f64 sum) { return sum != sum ? sum : bit_cast<f64>(bit_cast<u64>(sum) & ~0x1fffffffull); }

template <bool TRANSPOSED>
inline void read_matrices(u32* words, const void* row) {
    const Pack<u16, 8>* rows = warp_exchange(load<8>((const u16*)row));
    const int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; ++i, rows += 8)
        words[i] = TRANSPOSED ? rows[c].v[r] | u32(rows[c + 1].v[r]) << 16
                              : rows[r].v[c] | u32(rows[r].v[c + 1]) << 16;
}
}  // namespace detail

inline void copy_async(void* target, const void* source, bool wanted) {
    detail::Copies& copies = detail::thread_copies();
    *(detail::Copy*)target = {wanted ? u64(source) : 0, copies.open_group, copies.latest};
    copies.latest = (detail::Copy*)target;
}

// A word has no room for a record, so it lands at once.
inline void copy_word_async(void* target, const void* source, bool wanted) { *(u32*)target = wanted ? *(const u32*)source : 0; }

inline void prefetch_line(const void*) {}

template <int WORDS>
Pack<u32, WORDS> load_early(const u32* source) { return load<WORDS>(source); }

inline void commit_copies() { ++detail::thread_copies().open_group; }

template <int PENDING>
inline void wait_for_copies() {
    detail::Copies& copies = detail::thread_copies();
    for (detail::Copy** link = &copies.latest; *link;) {
        detail::Copy* copy = *link;
        if (u16(copies.open_group - copy->group) <= PENDING) {
            link = &copy->previous;
        } else {
            *link = copy->previous;
            *(uint4*)copy = copy->source ? *(const uint4*)u64(copy->source) : uint4{};
        }
    }
}

inline void load_matrices(u32* words, const void* row) { detail::read_matrices<false>(words, row); }
inline void load_matrices_transposed(u32* words, const void* row) { detail::read_matrices<true>(words, row); }

template <class T>
void mma(f32* sums, const u32* left, const u32* right) {
    static_assert(__CUDA_ARCH__ >= 800 || detail::same<T, f16>, "only f16 has an mma before sm_80");
    constexpr int N = 4 / sizeof(T);
    struct Lane { f32 words[6][N]; } mine;
    for (int i = 0; i < 6; ++i) {
        const u32 word = (i < 4 ? left[i] : right[i - 4]) & (N == 1 ? ~0x1fffu : ~0u);
        for (int j = 0; j < N; ++j) mine.words[i][j] = convert<f32>(bit_cast<Pack<T, N>>(word).v[j]);
    }
    const Lane* lanes = warp_exchange(mine);
    for (int i = 0; i < 4; ++i) {
        const Lane *row = lanes + threadIdx.x % 32 / 4 * 4, *column = lanes + (threadIdx.x % 4 * 2 + i % 2) * 4;
        f64 sum = sums[i];
        for (int word = 0; word < 8; ++word)
            for (int j = 0; j < N; ++j)
                sum += f64(row[word % 4].words[word / 4 * 2 + i / 2][j]) * column[word % 4].words[4 + word / 4][j];
        sums[i] = detail::truncated(sum);
    }
}

inline u32 round_to_tf32(u32 word) {
    const u32 half = __CUDA_ARCH__ >= 900 ? 0xfff + (word >> 13 & 1) : 0x1000;
    return ((word & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : word + half) & ~0x1fffu;
}

#endif

// A lane's words of one operand. With SPLIT, a float32 is held as the sum of two TF32s.
template <class T, bool SPLIT, int WORDS>
struct Operand {
    u32 high[WORDS], low[WORDS];

    Operand() = default;
    __device__ __forceinline__ explicit Operand(const u32* words) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
            if constexpr (sizeof(T) == 4)
                high[i] = round_to_tf32(words[i]);
            else
                high[i] = words[i];
            low[i] = SPLIT ? bit_cast<u32>(bit_cast<f32>(words[i]) - bit_cast<f32>(high[i])) : 0;
        }
    }
};

template <class T, bool SPLIT>
using LeftOperand = Operand<T, SPLIT, 4>;
template <class T, bool SPLIT>
using RightOperand = Operand<T, SPLIT, 2>;

// A lane's four sums of products. With SPLIT, three TF32 products give the accuracy of float32.
//
// Tensor cores truncate as they add, which would bias a long sum, so with SPLIT the value to start
// from is added outside them. The small products are kept apart too, since an infinite operand's low
// part is NaN: where the large product is not finite, it is the answer.
template <class T, bool SPLIT>
struct ProductSum {
    f32 start[4] = {}, large[4] = {}, small[4] = {};

    ProductSum() = default;
    __device__ __forceinline__ explicit ProductSum(const f32* sums) {
#pragma unroll
        for (int i = 0; i < 4; ++i) (SPLIT ? start : large)[i] = sums[i];
    }

    __device__ __forceinline__ void add(const LeftOperand<T, SPLIT>& left, const RightOperand<T, SPLIT>& right) {
        if (SPLIT) mma<T>(small, left.low, right.high);
        mma<T>(large, left.high, right.high);
        if (SPLIT) mma<T>(small, left.high, right.low);
    }

    __device__ __forceinline__ void read(f32* sums) const {
        // fmax drops a NaN. Any finite number will do in its place.
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = SPLIT ? start[i] + (large[i] + fmax(small[i], -3e38f)) : large[i];
    }
};
