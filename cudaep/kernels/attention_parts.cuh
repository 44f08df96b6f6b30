// How attention_decode.cu joins the softmaxes that its warps and blocks take over parts of the keys.
#pragma once

#include "attention.cuh"

constexpr int VALUE_TILES = (VALUE_SIZE + 15) / 16;

// One row's softmax over some keys. Its size spreads a warp's stores over all the banks.
struct alignas(16) Part {
    f32 values[16 * VALUE_TILES];  // weighted, and not yet divided by the total
    f32 peak, total;               // the peak is never under LOWEST, so that -inf less the peak is no NaN
};

// Four columns of one row, combined from parts.
struct Combined {
    Pack<f32, 4> values = {};
    f32 peak = LOWEST, total = 0;

    // Takes in up to BATCH parts, whose loads are all in flight together.
    template <int BATCH>
    __device__ __forceinline__ void add(const Part* first, u32 bytes_apart, int count, int column) {
        Pack<f32, 4> theirs[BATCH] = {};
        Pack<f32, 2> sums[BATCH];
        EACH(n, BATCH) {
            const Part& part = *(const Part*)((const u8*)first + n * bytes_apart);
            sums[n] = {LOWEST, 0};
            if (n < count) sums[n] = load<2>(&part.peak), theirs[n] = load<4>(part.values + column);
        }
        f32 highest = peak;
        EACH(n, BATCH) highest = fmax(highest, sums[n].v[0]);
        const f32 fade = fast_exp2((peak - highest) * RATE);
        peak = highest, total *= fade;
        EACH(i, 4) values.v[i] *= fade;
        EACH(n, BATCH) {
            const f32 weight = fast_exp2((sums[n].v[0] - peak) * RATE);
            total = fma(sums[n].v[1], weight, total);
            EACH(i, 4) values.v[i] = fma(theirs[n].v[i], weight, values.v[i]);
        }
    }
};

// Where the other blocks of a cluster leave their parts of the rows that this one finishes: every count-th row. It saves
// three trips to the L2 cache. The emulator runs one block at a time, and so combines through memory, to the same bits.
#if __CUDA_ARCH__ >= 900 && !defined(CUDAEP_EMULATOR)
constexpr bool HAS_INBOX = true;
#define CUDAEP_IN_CLUSTER(...) asm volatile(__VA_ARGS__)
#else
constexpr bool HAS_INBOX = false;
#define CUDAEP_IN_CLUSTER(...)
#endif

struct Inbox {
    Part parts[2 * MOST_CLUSTER - 1];
    u64 landed;  // a barrier that counts bytes

    // By all threads.
    __device__ __forceinline__ void open() {
        if (threadIdx.x == 0) {
            CUDAEP_IN_CLUSTER("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                              ::"r"(shared_offset(&landed)) : "memory");
        }
        CUDAEP_IN_CLUSTER("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    __device__ __forceinline__ void wait_until_all_are_open() { CUDAEP_IN_CLUSTER("barrier.cluster.wait;" ::: "memory"); }

    __device__ __forceinline__ void send(u32 block, u32 slot, u32 column, Pack<f32, 4> values, f32 peak, f32 total) {
#define CUDAEP_SEND(WORDS)                                                                                      \
    "{ .reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 landed, %1, %2;" \
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" WORDS ", [landed]; }"
        CUDAEP_IN_CLUSTER(CUDAEP_SEND(".v4.f32 [to], {%3, %4, %5, %6}")
                          ::"r"(shared_offset(parts[slot].values + column)), "r"(shared_offset(&landed)), "r"(block),
                          "f"(values.v[0]), "f"(values.v[1]), "f"(values.v[2]), "f"(values.v[3]) : "memory");
        if (column) return;
        CUDAEP_IN_CLUSTER(CUDAEP_SEND(".v2.f32 [to], {%3, %4}")
                          ::"r"(shared_offset(&parts[slot].peak)), "r"(shared_offset(&landed)), "r"(block), "f"(peak), "f"(total)
                          : "memory");
    }

    // By the first threads.
    __device__ __forceinline__ void receive(u32 count) {
        if (threadIdx.x == 0) {
            CUDAEP_IN_CLUSTER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                              ::"r"(shared_offset(&landed)), "r"(count * (4 * VALUE_SIZE + 8)) : "memory");
        }
        CUDAEP_IN_CLUSTER("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;"
                          "@!done bra again; }" ::"r"(shared_offset(&landed)) : "memory");
    }
};
