// All time steps of an LSTM, a GRU or a plain RNN, whose inputs have been multiplied by W already.
//
// A chain is a span of one direction's sequences, and a task is UNITS of a chain's hidden units. The grid takes as many
// chains at once as it has a block for each task of, so that a block's weights stay in its registers for all steps.
//
// Blocks hand each other h through the result itself. That starts with all bits set, which no step writes, and a reader
// asks again until it finds something else. So a step takes one trip through the L2 cache, and no barrier or fence.
#include "mma.cuh"

enum Cell { RNN, LSTM, GRU, GRU_RESET_FIRST };  // the last resets h before its product, which takes a second phase
constexpr int GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3, PHASES = CELL == GRU_RESET_FIRST ? 2 : 1;
constexpr int WARPS = 8, SLICES = (HIDDEN + UNITS - 1) / UNITS;

// The warps share the depth, in PASSES. Four lanes hold a warp's part of a row, SHARE elements each, in runs of RUN.
// A lane has ROWS rows of the weights: every gate of every eighth unit. A tile is 8 sequences, one to four lanes.
constexpr int RUN = SHARE * sizeof(T) % 16 ? 4 : 16 / sizeof(T), ROWS = GATES * UNITS / 8;
constexpr int TILES = 128 / sizeof(Sum) / UNITS, BATCH = 8 * TILES;  // what a block finishes at once
constexpr int AHEAD = PASSES > 1 ? 1 : TILES * SHARE * sizeof(T) <= AHEAD_BYTES ? TILES : 1;  // tiles on their way

using Part = Pack<T, SHARE>;
using Gates = Pack<Sum, GATES>;

__device__ __forceinline__ Sum activation(int which, Sum x) {
    switch (which) { ACTIVATIONS }
    return x;
}

__device__ __forceinline__ bool is_pending(T x) { return bit_cast<Signed>(x) == -1; }

// A NaN with all bits set becomes another.
__device__ __forceinline__ void hand_on(T* target, Sum x) {
    const T value = convert<T>(x);
    *(volatile Signed*)target = is_pending(value) ? Signed(-2) : bit_cast<Signed>(value);
}

template <int N> __device__ __forceinline__ Pack<T, N> load_latest(const T* source) {
#ifndef CUDAEP_EMULATOR
    if constexpr (N * sizeof(T) == 16) {
        uint4 w;
        asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w) : "l"(source) : "memory");
        return bit_cast<Pack<T, N>>(w);
    } else if constexpr (N * sizeof(T) == 8) {
        return bit_cast<Pack<T, N>>(u64(*(const volatile u64*)source));
    } else {
        return bit_cast<Pack<T, N>>(detail::Word<T, N>(*(const volatile detail::Word<T, N>*)source));
    }
#else
    return load<N>(source);
#endif
}

// Zeros stand for what is beyond the row, and for a null one. Both operands have their depth permuted alike.
template <bool CHANGES> __device__ __forceinline__ Part part_of(const T* row, int pass) {
    constexpr int WIDTH = HIDDEN % RUN ? HIDDEN & -HIDDEN : RUN;
    const int first = (pass * WARPS + threadIdx.x / 32) * 4 * SHARE + threadIdx.x % 4 * RUN;
    Pack<T, WIDTH> found[SHARE / WIDTH] = {};
    EACH(i, SHARE / WIDTH) {
        const int at = first + i * WIDTH / RUN * 4 * RUN + i * WIDTH % RUN;
        if (row && (HIDDEN == PASSES * 32 * SHARE || at < HIDDEN)) found[i] = CHANGES ? load_latest<WIDTH>(row + at) : load<WIDTH>(row + at);
    }
    return bit_cast<Part>(found);
}

// What the lanes' sums are: of each row, with the tile's sequences 2 * (lane % 4) and the next.
using Sums = Sum[ROWS][2];

#if SCALED_PARTS

// Four lanes scale their part of a row to the top of float16's range. One float16 then has the precision of TF32, and
// a second one for the remainder that of float32, at twice the rate of TF32 products.
struct Factors {
    Pack<u32, SHARE / 2> high, low;  // the low part counts 2^-11
    f32 unit;

    Factors() = default;
    __device__ __forceinline__ explicit Factors(const Part& part) {
        f32 most[1] = {}, values[SHARE];
        EACH(i, SHARE) values[i] = convert<f32>(part.v[i]), most[0] = fmax(most[0], fabs(values[i]));
        combine_team<4, 1>(most, [](f32 a, f32 b) { return fmax(a, b); });
        const int exponent = max(bit_cast<i32>(most[0]) >> 23, 15) - 14;
        unit = bit_cast<f32>(exponent << 23);
        EACH(i, SHARE) values[i] *= bit_cast<f32>((254 - exponent) << 23);
        const auto rounded = narrow<f16>(values);
        EACH(i, SHARE) values[i] = (values[i] - convert<f32>(rounded.v[i])) * 0x1p11f;
        high = bit_cast<decltype(high)>(rounded), low = bit_cast<decltype(low)>(narrow<f16>(values));
    }
};

#else

struct Factors {
    Pack<u32, sizeof(Part) / 4> high;

    Factors() = default;
    __device__ __forceinline__ explicit Factors(const Part& part) : high(bit_cast<decltype(high)>(part)) {}
};

#endif

template <class Element, class Words>
__device__ __forceinline__ void add_step(f32 (&sums)[4], const Words& upper, const Words& lower, const Words& right, int step) {
    const u32 left[4] = {upper.v[2 * step], lower.v[2 * step], upper.v[2 * step + 1], lower.v[2 * step + 1]};
    mma<Element>(sums, left, right.v + 2 * step);
}

template <class Factors> __device__ __forceinline__ void multiply(Sums& sums, const Factors (&weights)[ROWS], const Factors& h) {
    if constexpr (sizeof(T) == 8) {
        const int lane = threadIdx.x % 32;
        EACH(other, 8) {
            f64 dots[ROWS] = {};
            EACH(i, SHARE) {
                const f64 factor = shuffle_xor(bit_cast<Pack<f64, SHARE>>(h).v[i], (lane / 4 ^ other) * 4);
                EACH(row, ROWS) dots[row] += bit_cast<Pack<f64, SHARE>>(weights[row]).v[i] * factor;
            }
            combine_team<4, 1>(dots, [](f64 a, f64 b) { return a + b; });
            if (lane % 4 == other / 2) EACH(row, ROWS) sums[row][other % 2] = dots[row];
        }
    } else {
        constexpr int PAIRS = (ROWS + 1) / 2;
        f32 large[PAIRS][4] = {}, small[PAIRS][4] = {};
        EACH(step, SHARE / 4) EACH(pair, PAIRS) {
            const Factors &upper = weights[2 * pair], &lower = weights[min(2 * pair + 1, ROWS - 1)];
            if constexpr (SCALED_PARTS == 2) add_step<f16>(small[pair], upper.low, lower.low, h.high, step);
            if constexpr (SCALED_PARTS) add_step<f16>(large[pair], upper.high, lower.high, h.high, step);
            else add_step<T>(large[pair], upper.high, lower.high, h.high, step);
            if constexpr (SCALED_PARTS == 2) add_step<f16>(small[pair], upper.high, lower.high, h.low, step);
        }
        EACH(i, 2) {
            f32 unit = 1;
            if constexpr (SCALED_PARTS) unit = shuffle_xor(h.unit, threadIdx.x % 32 ^ (threadIdx.x % 4 * 2 + i) * 4);
            EACH(row, ROWS) {
                // The low part of an infinity is NaN, which fmax drops.
                Sum& sum = sums[row][i] = large[row / 2][row % 2 * 2 + i];
                if constexpr (SCALED_PARTS == 2) sum += fmax(small[row / 2][row % 2 * 2 + i], -3e38f) * 0x1p-11f;
                if constexpr (SCALED_PARTS) sum *= weights[row].unit * unit;
            }
        }
    }
}

// `resets` are the second phase's factors, and are handed on as `y` is.
// `states` has two planes of [DIRECTIONS, batch, HIDDEN], which only their writers read: c or else h, and z.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
recur(const T* xs, const T* r, const T* r_bias, const i32* lengths, const T* first_h, const T* first_c, const T* peepholes,
      T* y, T* last_h, T* last_c, T* resets, Sum* states, i64 steps, i64 batch, i64 span, i64* fault, i64 code) {
    __shared__ Gates shares[WARPS][BATCH][UNITS + 1];
    const int lane = threadIdx.x % 32;
    const u32 all_tasks = SLICES * DIRECTIONS * ((u32(batch) + u32(span) - 1) / u32(span)), lot = max(gridDim.x / SLICES, 1u) * SLICES;
    const i64 plane = DIRECTIONS * batch * HIDDEN;
    Factors weights[ROWS];
    u32 held = ~0u;
    wait_for_inputs();
    for (u32 first_task = 0; first_task < all_tasks; first_task += lot)
    for (i64 round = 0; round < steps * PHASES; ++round)
    for (u32 task = first_task + blockIdx.x; task < min(first_task + lot, all_tasks); task += gridDim.x) {
        const i64 step = round / PHASES;
        const u32 direction = task / SLICES % DIRECTIONS, begin = task / SLICES / DIRECTIONS * u32(span), end = min(begin + u32(span), u32(batch));
        const int first_unit = task % SLICES * UNITS;
        const bool second = PHASES == 2 && round % 2, backward = direction || REVERSE;
        const auto length_of = [&](u32 sequence) { return lengths ? lengths[sequence] : steps; };
        const auto is_live = [&](i64 length) { return step < length && length <= steps; };
        const auto factors_of = [&](u32 tile_first) -> const T* {
            const u32 sequence = tile_first + lane / 4;
            if (sequence >= end || !is_live(length_of(sequence))) return nullptr;
            const i64 at = (direction * batch + sequence) * HIDDEN;
            if (second) return resets + step * plane + at;
            if (step) return y + (backward ? length_of(sequence) - step : step - 1) * plane + at;
            return first_h ? first_h + at : nullptr;
        };
        __syncthreads();  // nobody asks before the block's own results are out
        Part coming[AHEAD];
        if (PASSES == 1) EACH(tile, AHEAD) coming[tile] = part_of<true>(factors_of(begin + 8 * tile), 0);
#pragma unroll 1
        for (u32 first = begin; first < end; first += BATCH) {
            const u32 member = threadIdx.x / UNITS, sequence = first + member;
            const int unit = first_unit + threadIdx.x % UNITS;
            const bool real = member < BATCH && sequence < end && unit < HIDDEN;
            const i64 own = (direction * batch + sequence) * HIDDEN + unit, length = real ? length_of(sequence) : 0;
            const bool live = is_live(length);
            const i64 time = live && backward ? length - 1 - step : step;
            T inputs[GATES] = {}, biases[GATES] = {};
            Sum state = 0, z = 0;
            if (live) {
                const T* const x = xs + (time * batch + sequence) * (DIRECTIONS * GATES * HIDDEN) + direction * GATES * HIDDEN + unit;
                EACH(gate, GATES) inputs[gate] = x[gate * HIDDEN];
                if (step + 1 < length) EACH(gate, GATES) prefetch_line(x + (backward ? -plane : plane) * GATES + gate * HIDDEN);
                if (r_bias) EACH(gate, GATES) biases[gate] = r_bias[(direction * GATES + gate) * HIDDEN + unit];
                const T* const first_state = CELL == LSTM ? first_c : first_h;
                if (CELL != RNN) state = step ? states[own] : first_state ? convert<Sum>(first_state[own]) : 0;
                if (second) z = states[plane + own];
            }

#pragma unroll 1
            for (int pass = 0; pass < PASSES; ++pass) {
                if (PASSES > 1 || held != task) EACH(row, ROWS) {
                    const int own_unit = min(first_unit + row / GATES * 8 + lane / 4, HIDDEN - 1);
                    weights[row] = Factors(part_of<false>(r + (i64(direction * GATES + row % GATES) * HIDDEN + own_unit) * HIDDEN, pass));
                }
                held = task;
#pragma unroll (AHEAD)
                for (int tile = 0; tile < TILES; ++tile) {
                    const u32 tile_first = first + 8 * tile;
                    if (tile_first >= end) break;
                    Part& part = coming[tile % AHEAD];
                    for (bool again = PASSES > 1;; again = true) {
                        if (again) part = part_of<true>(factors_of(tile_first), pass);
                        bool pending = false;
                        EACH(i, SHARE) pending |= is_pending(part.v[i]);
                        if (!pending || !round) break;
                    }
                    __syncwarp();
                    const Factors h(part);
                    if (PASSES == 1 && tile_first + 8 * AHEAD < end) part = part_of<true>(factors_of(tile_first + 8 * AHEAD), 0);
                    Sums sums;
                    multiply(sums, weights, h);
                    EACH(i, 2) EACH(eighth, UNITS / 8) {
                        Gates &share = shares[threadIdx.x / 32][8 * tile + lane % 4 * 2 + i][8 * eighth + lane / 4], gates;
                        EACH(gate, GATES) gates.v[gate] = sums[eighth * GATES + gate][i];
                        if (pass) EACH(gate, GATES) gates.v[gate] += share.v[gate];
                        store(share.v, gates);
                    }
                }
            }
            __syncthreads();
            Sum recurrent[GATES] = {};
            if (live) EACH(warp, WARPS) {
                const Gates share = load<GATES>(shares[warp][member][threadIdx.x % UNITS].v);
                EACH(gate, GATES) recurrent[gate] += share.v[gate];
            }
            __syncthreads();

            if (!live) {
                if (real) y[time * plane + own] = {};
                if (real && !round) {
                    last_h[own] = last_c[own] = {};
                    checked_index(length, length < 0 ? 0 : steps + 1, fault, code);
                }
                continue;
            }
            const auto plain = [&](int which, Sum x) { return activation(SECOND_ACTIVATIONS * direction + which, x); };
            const auto squash = [&](int which, Sum x) { return plain(which, smaller(larger(x, -Sum(CLIP)), Sum(CLIP))); };
            const auto total = [&](int gate, Sum reset = 1) {
                return convert<Sum>(inputs[gate % GATES]) + reset * (recurrent[gate % GATES] + convert<Sum>(biases[gate % GATES]));
            };
            Sum h;
            if constexpr (CELL == LSTM) {
                const auto gate = [&](int which) {
                    return squash(0, total(which) + (peepholes ? convert<Sum>(peepholes[(direction * 3 + which) * HIDDEN + unit]) * state : 0));
                };
                const Sum in = gate(0), forget = COUPLED ? 1 - in : gate(2);
                state = forget * state + in * squash(1, total(3));
                h = gate(1) * plain(2, state);
            } else if constexpr (CELL == RNN) {
                h = squash(0, total(0));
            } else {
                if (!second) z = squash(0, total(0));
                const Sum reset = second ? 1 : squash(0, total(1));
                if (PHASES == 2 && !second) {
                    hand_on(resets + step * plane + own, reset * state);
                    states[plane + own] = z;
                    continue;
                }
                h = state = (1 - z) * squash(1, total(2, reset)) + z * state;
            }
            hand_on(y + time * plane + own, h);
            if (CELL != RNN) states[own] = state;
            if (step == length - 1) last_h[own] = convert<T>(h), last_c[own] = convert<T>(state);
        }
    }
}
