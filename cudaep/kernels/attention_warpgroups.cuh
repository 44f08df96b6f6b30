// The products of attention.cu with WARPGROUPS: four warps multiply together, straight from swizzled tiles. Other
// warpgroups on the multiprocessor keep the tensor cores busy while one weighs its scores.
#pragma once

#include "attention_tiles.cuh"

// Tensor cores truncate a float32 to TF32. With SPLIT they get the rest as a low part, and otherwise it is rounded first.
// What is not finite becomes its own low part, and the high part keeps its sign.
__device__ __forceinline__ void store_parts(Pack<f32, 4> high, f32* highs, f32* lows) {
    Pack<f32, 4> low;
    EACH(i, 4) {
        const f32 x = high.v[i], rest = x - bit_cast<f32>(bit_cast<u32>(x) & ~0x1fffu);
        if (SPLIT) low.v[i] = rest == rest ? bit_cast<f32>(round_to_tf32(bit_cast<u32>(rest))) : x;
        high.v[i] = !SPLIT ? bit_cast<f32>(round_to_tf32(bit_cast<u32>(x))) : rest == rest ? x : copysign(1.0f, x);
    }
    store(highs, high);
    if (SPLIT) store(lows, low);
}

// By the whole block. Each eight keys of v are ordered as `pack` has their weights: the even ones first.
template <bool NEEDED>
__device__ __forceinline__ void prepare(Prepared<NEEDED>& prepared, Stage& stage) {
    if constexpr (NEEDED) {
        EACH(i, TILE_KEYS * HEAD_SIZE / 4 / THREADS) {
            const int at = 4 * (threadIdx.x + i * THREADS);
            f32* const highs = (f32*)stage.k + at;
            store_parts(load<4>(highs), highs, (f32*)prepared.low_keys + at);
        }
        EACH(i, TILE_KEYS * VALUE_SIZE / 4 / THREADS) {
            const u32 feature = threadIdx.x % VALUE_SIZE, chunk = (threadIdx.x + i * THREADS) / VALUE_SIZE;
            Pack<f32, 4> four;
            EACH(j, 4) four.v[j] = convert<f32>(*place_in(stage.v, chunk / 2 * 8 + chunk % 2 + 2 * j, feature));
            store_parts(four, place_in(prepared.values[0], feature, 4 * chunk), place_in(prepared.values[SPLIT], feature, 4 * chunk));
        }
        publish_tiles();
        __syncthreads();
    }
}

// Starts sums = left * right^T in float32. The small products come first, since tensor cores truncate as they add.
// The left's high part stays finite, so that an infinity is its own low part, and meets no other low part.
template <int TILES, int STEPS, class Highs, class Lows>
__device__ __forceinline__ void start_float32(f32 (&sums)[TILES][4], u32 (&left)[STEPS][4], Highs highs, Lows lows) {
    u32 low[STEPS][4];
    EACH(step, STEPS) EACH(i, 4) {
        const f32 x = bit_cast<f32>(left[step][i]), most = 0x1.ffcp127f;
        left[step][i] = round_to_tf32(bit_cast<u32>(SPLIT ? fmin(fmax(x, -most), most) : x));
        low[step][i] = bit_cast<u32>(x - bit_cast<f32>(left[step][i]));
    }
    if constexpr (SPLIT) {
        open_products(left, low);
        EACH(step, STEPS) start_product<f32, true>(sums, low[step], highs.at(0, 8 * step), step > 0);
        EACH(step, STEPS) start_product<f32, true>(sums, left[step], lows.at(0, 8 * step));
    } else {
        open_products(left);
    }
    EACH(step, STEPS) start_product<f32, true>(sums, left[step], highs.at(0, 8 * step), SPLIT || step > 0);
    commit_products();
}

// Takes in a stage's first GROUPS times 16 keys, for the queries from `row`. It calls `meanwhile` while the first product runs.
template <int GROUPS, class Tiles, class Work>
__device__ __forceinline__ void attend_together(Partial& partial, const Inputs& in, const Tiles& shared, int row,
                                                const Stage& stage, const f32* key_mask, int first, bool edge,
                                                Work meanwhile) {
    const Descriptor k(stage.k);
    f32 scores[ROW_TILES][2 * GROUPS][4] = {};
    if constexpr (NARROW) {
        const Descriptor q(shared.q + row);
        open_products();
        EACH(step, DEPTH_STEPS) start_product<T>(scores[0], q.at(0, 16 * step), k.at(0, 16 * step), step > 0);
        commit_products();
    } else {
        const int lane = threadIdx.x % 32;
        u32 q[DEPTH_STEPS][4];
        EACH(step, DEPTH_STEPS) load_matrices(q[step], place_in(in.q, lane % 16, (2 * step + lane / 16) * CHUNK));
        start_float32(scores[0], q, k, Descriptor(shared.low_keys));
    }
    meanwhile();
    wait_for_products(scores[0]);

    if (edge) apply_rules<true>(scores, in, stage, key_mask, first, 0);
    else apply_rules<false>(scores, in, stage, key_mask, first, 0);
    weigh(scores, partial);

    constexpr int STEPS = NARROW ? GROUPS : 2 * GROUPS;
    u32 weights[STEPS][4];
    EACH(step, STEPS) pack(weights[step], scores[0], step);
    if constexpr (NARROW) {
        const Descriptor v(stage.v);
        open_products(partial.values[0], weights);
        EACH(step, STEPS) start_product<T>(partial.values[0], weights[step], v.at(16 * step, 0));
        commit_products();
        wait_for_products(partial.values[0]);
    } else {
        f32 sums[VALUE_TILES][4] = {};
        start_float32(sums, weights, Descriptor(shared.values[0]), Descriptor(shared.values[SPLIT]));
        wait_for_products(sums);
        EACH(i, 4 * VALUE_TILES) partial.values[0][i / 4][i % 4] += sums[i / 4][i % 4];
    }
}
