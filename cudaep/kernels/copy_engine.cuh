// What Hopper's warps use to work in different roles: the engine that copies boxes of tensors into shared memory,
// barriers that count its bytes, and clusters of blocks.
//
// The emulator runs one block at a time. There a cluster has one block, and a copy lands at once.
#pragma once

#include "mma.cuh"

#ifndef CUDAEP_EMULATOR

// A `TensorMap` of plan/steps.py. A kernel takes it as a `MAP_PARAMETER`.
struct alignas(64) TensorMap { u64 opaque[16]; };
#define MAP_PARAMETER const __grid_constant__ TensorMap
template <int BLOCKS> constexpr int SHARERS = BLOCKS;

__device__ __forceinline__ void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A phase ends when all its arrivals, and all the bytes that they announced, are there.
struct Phases {
    u64 state;

    // By one thread, before `publish_phases`.
    __device__ __forceinline__ void begin(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_offset(this)), "r"(arrivals) : "memory");
    }

    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_offset(this)) : "memory");
    }

    __device__ __forceinline__ void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_offset(this)), "r"(bytes) : "memory");
    }

    // Once this thread's `copy_async`s so far have landed.
    __device__ __forceinline__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_offset(this)) : "memory");
    }

    // At the same place in a block of the cluster, which must wait for that phase before it ends. `sync_cluster` will not
    // do instead, as it does not wait for arrivals that are on their way.
    __device__ __forceinline__ void arrive_in(u32 block) {
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                     ::"r"(shared_offset(this)), "r"(block) : "memory");
    }

    // Phases count from 0, and only the number's last bit is seen. The one before the first has ended.
    __device__ __forceinline__ void wait(u32 phase) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                     ::"r"(shared_offset(this)), "r"(phase % 2) : "memory");
    }
};

// By one thread. The box that begins at these indices, outermost first, goes to the same place in the cluster's first
// BLOCKS blocks. The target is aligned to eight of its lines. Products may read it with no fence.
// What is read ONCE is the first to leave the L2 cache.
template <int BLOCKS = 1, bool ONCE = false, class... Indices>
__device__ __forceinline__ void copy_box(void* target, Phases& landed, const TensorMap& map, Indices... indices) {
    constexpr int RANK = sizeof...(indices);
    const int at[5] = {int(indices)...};
    u64 policy;
    if (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
#define CUDAEP_BOX_TO(N, AT, SHARED, MASK)                                                                            \
    asm volatile("cp.async.bulk.tensor." #N "d.shared::cluster.global.mbarrier::complete_tx::bytes" SHARED            \
                 ".L2::cache_hint [%0], [%2, {" AT "}], [%1]" MASK ", %9;" ::"r"(shared_offset(target)), "r"(shared_offset(&landed)),    \
                 "l"(&map), "h"(u16((1 << BLOCKS) - 1)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "l"(policy) : "memory")
#define CUDAEP_BOX(N, AT)                                                  \
    if constexpr (RANK == N && BLOCKS == 1) CUDAEP_BOX_TO(N, AT, "", ""); \
    if constexpr (RANK == N && BLOCKS > 1) CUDAEP_BOX_TO(N, AT, ".multicast::cluster", ", %3")
    CUDAEP_BOX(2, "%5, %4");
    CUDAEP_BOX(3, "%6, %5, %4");
    CUDAEP_BOX(4, "%7, %6, %5, %4");
    CUDAEP_BOX(5, "%8, %7, %6, %5, %4");
}

// By all threads of the cluster. It orders no access to memory.
__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int BLOCKS = 1> __device__ __forceinline__ void publish_phases() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    if (BLOCKS > 1) sync_cluster();
}

// A barrier for some whole warps. Number 0 is that of __syncthreads.
template <int THREADS> __device__ __forceinline__ void sync_some(u32 number) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// By a whole warpgroup, first in the branch of its role. The block's total stays what it was.
template <int REGISTERS> __device__ __forceinline__ void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> __device__ __forceinline__ void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// The reverse of load_matrices_transposed.
__device__ __forceinline__ void store_matrices_transposed(void* row, const u32* words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_offset(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

#else

struct TensorMap {
    const u8* address;
    u16 itemsize, tf32;
    u32 rank;
    u64 shape[5], box[5], strides[4];  // from the innermost axis
};
#define MAP_PARAMETER const TensorMap
template <int BLOCKS> constexpr int SHARERS = 1;

inline void prefetch_map(const TensorMap&) {}

struct Phases {
    u32 arrivals : 15, missing : 16, odd : 1;
    i32 bytes;

    void begin(u32 count) { *this = {count, count, 0, 0}; }
    void count(u32 arrived, i32 more_bytes) {
        if (arrived > missing) cudaep_fail("more arrivals than a phase has", __FILE__, __LINE__);
        missing -= arrived, bytes += more_bytes;
        if (!missing && !bytes) missing = arrivals, odd ^= 1, cudaep_wake(this);
    }
    void arrive() { count(1, 0); }
    void arrive_expecting(u32 more) { count(1, more); }
    void arrive_after_copies() { commit_copies(), wait_for_copies<0>(), arrive(); }
    void arrive_in(u32) { arrive(); }
    void wait(u32 phase) {
        while (odd == phase % 2) cudaep_sleep(this);
    }
};

template <int BLOCKS = 1, bool ONCE = false, class... Indices>
void copy_box(void* target, Phases& landed, const TensorMap& map, Indices... indices) {
    static_assert(BLOCKS == 1);
    constexpr int RANK = sizeof...(indices);
    const int first[] = {int(indices)...};
    const u32 line = map.box[0] * map.itemsize, lines = map.box[1] * map.box[2] * map.box[3] * map.box[4];
    if (RANK != map.rank || ((u8*)target - dynamic_shared()) % (8 * line) || first[RANK - 1] * map.itemsize % 16)
        cudaep_fail("a box that is misaligned, or has the wrong rank", __FILE__, __LINE__);
    for (u32 number = 0; number < lines; ++number) {
        const u8* source = map.address;
        bool inside = true;
        for (u32 axis = 1, rest = number; axis < RANK; rest /= map.box[axis++]) {
            const u64 index = first[RANK - 1 - axis] + i64(rest % map.box[axis]);
            inside &= index < map.shape[axis], source += index * map.strides[axis - 1];
        }
        for (u32 byte = 0, at = number * line; byte < line; ++byte, ++at) {
            const u64 offset = i64(first[RANK - 1]) * map.itemsize + byte;
            ((u8*)target)[at ^ (at >> 3 & (line - 16))] = inside && offset < map.shape[0] * map.itemsize ? source[offset] : 0;
        }
    }
    for (u32* word = (u32*)target; map.tf32 && word < (u32*)target + lines * line / 4; ++word) *word = round_to_tf32(*word);
    landed.count(0, -lines * line);
}

inline void sync_cluster() { __syncthreads(); }
template <int BLOCKS = 1> void publish_phases() { __syncthreads(); }

template <int THREADS> void sync_some(u32 number) {
    static u8 waiting[16] = {};  // warps
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
        if (++waiting[number] < THREADS / 32) cudaep_sleep(waiting + number);
        else waiting[number] = 0, cudaep_wake(waiting + number);
    }
    __syncwarp();
}

template <int REGISTERS> void give_registers() {}
template <int REGISTERS> void take_registers() {}

inline void store_matrices_transposed(void* row, const u32* words) {
    const Pack<u16, 8>* lanes = warp_exchange(bit_cast<Pack<u16, 8>>(*(const u32(*)[4])words));
    const int matrix = threadIdx.x % 32 / 8, column = threadIdx.x % 8;
    Pack<u16, 8> line;
    for (int r = 0; r < 8; ++r) line.v[r] = lanes[4 * r + column / 2].v[2 * matrix + column % 2];
    store((u16*)row, line);
}

#endif

// One arrival in each of the cluster's BLOCKS, for what all lanes have done.
template <int BLOCKS = 1> __device__ __forceinline__ void arrive_as_warp(Phases& phases) {
    __syncwarp();
    if (BLOCKS == 1 && threadIdx.x % 32 == 0) phases.arrive();
    if (BLOCKS > 1 && threadIdx.x % 32 < BLOCKS) phases.arrive_in(threadIdx.x % 32);
}

template <int BLOCKS>
struct Clusters {
    __device__ static u32 own() { return blockIdx.x / BLOCKS; }
    __device__ static u32 count() { return gridDim.x / BLOCKS; }
};

// A place in a ring, and how often the ring has gone round.
template <int SIZE>
struct RingPlace {
    u32 index = 0, round = 0;

    __device__ __forceinline__ void advance() {
        if (++index == SIZE) index = 0, ++round;
    }
    __device__ static RingPlace after(u32 steps) { return {steps % SIZE, steps / SIZE}; }
};

// How GROUPS warpgroups that compute and one that copies share the registers, with BLOCKS on a multiprocessor.
template <int GROUPS, int BLOCKS>
struct RegisterShares {
    static constexpr int EVEN = 512 / BLOCKS / (GROUPS + 1) / 8 * 8, ALL = EVEN * (GROUPS + 1);
    static constexpr bool MOVES = EVEN < 232;
    static constexpr int COMPUTING = !MOVES ? 255 : (ALL - 32) / GROUPS < 232 ? (ALL - 32) / GROUPS / 8 * 8 : 232;

    __device__ __forceinline__ static void begin_copying() {
        if constexpr (MOVES) give_registers<(ALL - GROUPS * COMPUTING) / 8 * 8>();
    }
    __device__ __forceinline__ static void begin_computing() {
        if constexpr (MOVES) take_registers<COMPUTING>();
    }
};
