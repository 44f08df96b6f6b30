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
constexpr int AHEAD = ALL_AHEAD ? TILES : 1;                         // tiles on their way

using Gates = Pack<Sum, GATES>;
using Elements = Pack<T, SHARE>;
using Part = Pack<u32, sizeof(Elements) / 4>;  // as words, since the compiler would take narrow elements apart

__device__ __forceinline__ Sum activation(int which, Sum x) {
    switch (which) { ACTIVATIONS }
    return x;
}

// Of a float64, the upper word tells.
__device__ __forceinline__ bool is_pending(const Part& part) {
    u32 found = 0;
    EACH(i, sizeof(Part) / 4) {
        if (sizeof(T) == 2) found |= (~part.v[i] - 0x10001) & part.v[i];
        else if (sizeof(T) == 4 || i % 2) found = max(found, part.v[i]);
    }
    return sizeof(T) == 2 ? found & 0x80008000 : found == ~0u;
}

// Any NaN becomes one that is not taken for pending.
__device__ __forceinline__ void hand_on(T* target, Sum x) {
    *(volatile Bits*)target = x != x ? Bits(~Bits(0)) >> 1 : bit_cast<Bits>(convert<T>(x));
}

// Past the L1 cache. Two bytes go to the low half of a word.
template <int BYTES> __device__ __forceinline__ void load_latest(u32* w, const void* source) {
#ifdef CUDAEP_EMULATOR
    *w = 0, memcpy(w, source, BYTES);
#else
#define CUDAEP_LATEST(N, FORM, ...) if constexpr (BYTES == N) asm volatile("ld.relaxed.gpu.global." FORM : __VA_ARGS__ : "l"(source) : "memory")
    CUDAEP_LATEST(2, "u16 %0, [%1];", "=r"(w[0]));
    CUDAEP_LATEST(4, "u32 %0, [%1];", "=r"(w[0]));
    CUDAEP_LATEST(8, "v2.u32 {%0, %1}, [%2];", "=r"(w[0]), "=r"(w[1]));
    CUDAEP_LATEST(16, "v4.u32 {%0, %1, %2, %3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
#endif
}

// Zeros stand for what is beyond the row. Both operands have their depth permuted alike.
__device__ __forceinline__ Part part_of(const T* row, int pass) {
    constexpr int WIDTH = HIDDEN % RUN ? HIDDEN & -HIDDEN : RUN, BYTES = WIDTH * sizeof(T);
    const int first = (pass * WARPS + threadIdx.x / 32) * 4 * SHARE + threadIdx.x % 4 * RUN;
    Part part = {};
    EACH(i, SHARE / WIDTH) {
        const int later = i * WIDTH / RUN * 4 * RUN + i * WIDTH % RUN;
        u32 odd = 0;
        if (HIDDEN == PASSES * 32 * SHARE || first + later < HIDDEN)
            load_latest<BYTES>(BYTES == 2 && i % 2 ? &odd : part.v + i * BYTES / 4, row + first + later);
        part.v[i * BYTES / 4] |= odd << 16;
    }
    return part;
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
        EACH(i, SHARE) values[i] = convert<f32>(bit_cast<Elements>(part).v[i]), most[0] = fmax(most[0], fabs(values[i]));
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
    Part high;

    Factors() = default;
    __device__ __forceinline__ explicit Factors(const Part& part) : high(part) {}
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

// One step of one unit. In a first of two phases it sets `z`, and gives the reset h.
__device__ __forceinline__ Sum advance(Sum& state, Sum& z, const Gates& given, const Gates& recurrent, const T* peepholes,
                                       u32 direction, bool second) {
    const auto plain = [&](int which, Sum x) { return activation(SECOND_ACTIVATIONS * direction + which, x); };
    const auto squash = [&](int which, Sum x) { return plain(which, CLIPS ? smaller(larger(x, -CLIP), CLIP) : x); };
    const auto total = [&](int gate, Sum reset = 1) { return given.v[gate % GATES] + reset * recurrent.v[gate % GATES]; };
    if constexpr (CELL == LSTM) {
        const auto gate = [&](int which) {
            return squash(0, PEEPHOLES ? total(which) + convert<Sum>(peepholes[which * HIDDEN]) * state : total(which));
        };
        const Sum in = gate(0), forget = COUPLED ? 1 - in : gate(2);
        state = forget * state + in * squash(1, total(3));
        return gate(1) * plain(2, state);
    } else if constexpr (CELL == RNN) {
        return squash(0, total(0));
    } else {
        if (!second) z = squash(0, total(0));
        const Sum reset = second ? 1 : squash(0, total(1));
        if (PHASES == 2 && !second) return reset * state;
        return state = (1 - z) * squash(1, total(2, reset)) + z * state;
    }
}

// `resets` are the second phase's factors, and are handed on as `y` is.
// `states` has two planes of [DIRECTIONS, batch, HIDDEN], which only their writers read: c or else h, and z.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
recur(const T* xs, const T* r, const T* bias, const i32* lengths, const T* first_h, const T* first_c, const T* peepholes,
      T* y, T* last_h, T* last_c, T* resets, Sum* states, i64 all_steps, i64 all_sequences, i64 span, i64* fault, i64 code) {
    __shared__ Gates shares[WARPS][BATCH][UNITS + 1], biases[2][UNITS];  // W's, and R's
    const u32 lane = threadIdx.x % 32, member = threadIdx.x / UNITS, steps = all_steps, batch = all_sequences;
    const u32 all_tasks = SLICES * DIRECTIONS * ((batch + u32(span) - 1) / u32(span)), lot = max(gridDim.x / SLICES, 1u) * SLICES;
    const u32 plane = DIRECTIONS * batch;  // in rows
    // A sequence of a bad length takes no step.
    const auto length_of = [&](u32 sequence) { return !LENGTHS ? steps : u32(lengths[sequence]) > steps ? 0 : u32(lengths[sequence]); };
    Factors weights[ROWS];
    u32 held = ~0u;
    wait_for_inputs();
    for (u32 first_task = 0; first_task < all_tasks; first_task += lot)
    for (u32 round = 0; round < steps * PHASES; ++round)
    for (u32 task = first_task + blockIdx.x; task < min(first_task + lot, all_tasks); task += gridDim.x) {
        const u32 step = round / PHASES, direction = task / SLICES % DIRECTIONS, first_unit = task % SLICES * UNITS;
        const u32 begin = task / SLICES / DIRECTIONS * u32(span), end = min(begin + u32(span), batch);
        const u32 unit = min(first_unit + threadIdx.x % UNITS, u32(HIDDEN - 1));
        const bool second = PHASES == 2 && round % 2, backward = direction || REVERSE;
        const auto hold_weights = [&](int pass) {
            EACH(row, ROWS) {
                const u32 own_unit = min(first_unit + row / GATES * 8 + lane / 4, u32(HIDDEN - 1));
                weights[row] = Factors(part_of(r + (u64(direction * GATES + row % GATES) * HIDDEN + own_unit) * HIDDEN, pass));
            }
        };
        if (held != task) {
            held = task;
            if (PASSES == 1) hold_weights(0);
            if (member < 2) EACH(gate, GATES)
                biases[member][threadIdx.x % UNITS].v[gate] = bias ? convert<Sum>(bias[((direction * 2 + member) * GATES + gate) * HIDDEN + unit]) : 0;
        }
        if (!round && member < BATCH && unit == first_unit + threadIdx.x % UNITS) {
#pragma unroll 1
            for (u32 sequence = begin + member; sequence < end; sequence += BATCH) {
                const u64 own = u64(direction * batch + sequence) * HIDDEN + unit;
                const T* const first_state = CELL == LSTM ? first_c : first_h;
                states[own] = first_state ? convert<Sum>(first_state[own]) : 0;
                last_h[own] = last_c[own] = {};
                if (LENGTHS) checked_index(lengths[sequence], lengths[sequence] < 0 ? 0 : all_steps + 1, fault, code);
            }
        }

        // Where there is nothing to multiply, any row stands in, and its products are dropped.
        const T* const factors = second ? resets + u64(step) * plane * HIDDEN : step ? y : first_h ? first_h : y;
        const auto sequence_in = [&](u32 tile_first) { return min(tile_first + lane / 4, end - 1); };
        const auto fetch = [&](u32 tile_first, int pass) {
            const u32 sequence = sequence_in(tile_first), length = length_of(sequence);
            const u32 time = second || !step || (LENGTHS && step >= length) ? 0 : backward ? length - step : step - 1;
            return part_of(factors + (u64(time) * plane + direction * batch + sequence) * HIDDEN, pass);
        };
        Part coming[AHEAD];
        if (PASSES == 1) EACH(tile, AHEAD) if (begin + 8 * tile < end) coming[tile] = fetch(begin + 8 * tile, 0);
#pragma unroll 1
        for (u32 first = begin; first < end; first += BATCH) {
            const u32 sequence = min(first + member, end - 1), length = length_of(sequence);
            const bool real = member < BATCH && first + member < end && unit == first_unit + threadIdx.x % UNITS;
            const bool live = !LENGTHS || step < length;
            const u32 time = live && backward ? length - 1 - step : step;
            const u64 own = u64(direction * batch + sequence) * HIDDEN + unit, written = u64(time) * plane * HIDDEN + own;
            const T* const x = xs + (u64(time) * plane + sequence * DIRECTIONS + direction) * (GATES * HIDDEN) + unit;
            T inputs[GATES];
            EACH(gate, GATES) inputs[gate] = x[gate * HIDDEN];
            prefetch_line(x + (backward ? -i64(plane) : plane) * (GATES * HIDDEN) + threadIdx.x % GATES * HIDDEN);
            Sum state = 0, z = 0;
            if (CELL != RNN && real) state = states[own];
            if (second && real && live) z = states[u64(plane) * HIDDEN + own];

#pragma unroll 1
            for (int pass = 0; pass < PASSES; ++pass) {
                if (PASSES > 1) hold_weights(pass);
#pragma unroll (AHEAD)
                for (int tile = 0; tile < TILES; ++tile) {
                    const u32 tile_first = first + 8 * tile;
                    if (tile && tile_first >= end) break;
                    Part& part = coming[tile % AHEAD];
                    if (PASSES > 1) part = fetch(tile_first, pass);
                    while (is_pending(part) && round && (!LENGTHS || step < length_of(sequence_in(tile_first)))) part = fetch(tile_first, pass);
                    __syncwarp();
                    const Factors h(part);
                    const auto fetch_next = [&] { if (PASSES == 1 && tile_first + 8 * AHEAD < end) part = fetch(tile_first + 8 * AHEAD, 0); };
                    Sums sums;
                    if (SCALED_PARTS) fetch_next();  // as soon as the registers are free
                    multiply(sums, weights, h);
                    if (!SCALED_PARTS) fetch_next();
                    EACH(i, 2) EACH(eighth, UNITS / 8) {
                        Gates &share = shares[threadIdx.x / 32][8 * tile + lane % 4 * 2 + i][8 * eighth + lane / 4], gates;
                        EACH(gate, GATES) gates.v[gate] = sums[eighth * GATES + gate][i];
                        if (pass) EACH(gate, GATES) gates.v[gate] += share.v[gate];
                        store(share.v, gates);
                    }
                }
            }
            __syncthreads();
            if (real && live) {
                Gates given = load<GATES>(biases[0][threadIdx.x % UNITS].v), recurrent = load<GATES>(biases[1][threadIdx.x % UNITS].v);
                EACH(gate, GATES) given.v[gate] += convert<Sum>(inputs[gate]);
                if (round || first_h) EACH(warp, WARPS) {
                    const Gates share = load<GATES>(shares[warp][member][threadIdx.x % UNITS].v);
                    EACH(gate, GATES) recurrent.v[gate] += share.v[gate];
                }
                const Sum h = advance(state, z, given, recurrent, peepholes + direction * 3 * HIDDEN + unit, direction, second);
                if (PHASES == 2 && !second) {
                    hand_on(resets + u64(step) * plane * HIDDEN + own, h);
                    states[u64(plane) * HIDDEN + own] = z;
                } else {
                    hand_on(y + written, h);
                    if (CELL != RNN) states[own] = state;
                    if (step == length - 1) last_h[own] = convert<T>(h), last_c[own] = convert<T>(state);
                }
            } else if (real) {
                y[written] = {};
            }
            __syncthreads();
        }
    }
}
