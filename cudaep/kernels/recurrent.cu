// All time steps of an LSTM, a GRU or a plain RNN, whose inputs have been multiplied by W already.
//
// A task is one phase of one step, for WARPS hidden units and a span of one direction's sequences, which it takes BATCH
// at a time. Blocks draw tasks in order, fetch their weights, and then wait until the phase before is done. So a block
// waits only for blocks that are running, however few of them the GPU holds.
#include "mma.cuh"

enum Cell { RNN, LSTM, GRU, GRU_RESET_FIRST };  // the last resets h before its product, which takes a second phase
constexpr int GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3, PHASES = CELL == GRU_RESET_FIRST ? 2 : 1;
constexpr int SLICES = (HIDDEN + WARPS - 1) / WARPS;

#ifdef CUDAEP_EMULATOR
inline u64 count_up(u64* counter) { return (*counter)++; }
inline void announce(u64* counter) { ++*counter; }
inline u64 observe(const u64* counter) { return *counter; }
#else
__device__ __forceinline__ u64 count_up(u64* counter) { return atomicAdd(counter, 1ull); }

// With a barrier before the first and after the second, one thread speaks for its whole block.
__device__ __forceinline__ void announce(u64* counter) {
    asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ u64 observe(const u64* counter) {
    u64 count;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter) : "memory");
    return count;
}
#endif

__device__ __forceinline__ Sum activation(int which, Sum x) {
    switch (which) { ACTIVATIONS }
    return x;
}

// Each form of the product says which unit and which of BATCH sequences a thread finishes. It also says whose weights the
// thread multiplies: RUN neighbours in each turn.
#if BATCH < 16

// A warp has one unit, and its lanes share the depth.
constexpr int RESIDENT = 2, RUN = 1, TURN = 32, SPREAD = 32 / BATCH;
__device__ __forceinline__ int own_unit() { return threadIdx.x / 32; }
__device__ __forceinline__ int own_member() { return threadIdx.x % 32 / SPREAD; }
__device__ __forceinline__ bool finishes() { return threadIdx.x % SPREAD == 0; }
__device__ __forceinline__ int weights_unit() { return own_unit(); }
__device__ __forceinline__ int own_depth() { return threadIdx.x % 32; }

#else

// The warps share the depth. On tensor cores, each multiplies the sequences by the 8 units of each gate.
static_assert(WARPS == 8 && BATCH == 32, "a thread finishes one unit of one sequence");
constexpr int RESIDENT = 1, RUN = 4, TURN = 16 * WARPS;
__device__ __forceinline__ int own_unit() { return threadIdx.x % WARPS; }
__device__ __forceinline__ int own_member() { return threadIdx.x / WARPS; }
__device__ __forceinline__ bool finishes() { return true; }
__device__ __forceinline__ int weights_unit() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int own_depth() { return threadIdx.x / 32 * 16 + threadIdx.x % 4 * RUN; }

#endif

constexpr int TURNS = (HIDDEN + TURN - 1) / TURN;
constexpr int HELD = GATES * TURNS * RUN * sizeof(Sum) * RESIDENT <= 512 ? TURNS : 0;  // the turns whose weights wait in registers
using Run = Pack<Sum, RUN>;

// This thread's part of a row, in one turn. It has zeros beyond the row, and unless `wanted`.
template <class Element> __device__ __forceinline__ Run run_of(const Element* row, int turn, bool wanted) {
    constexpr int WIDTH = HIDDEN % RUN ? 1 : RUN;
    Run run = {};
    EACH(i, RUN / WIDTH) {
        const int at = turn * TURN + own_depth() + i;
        if (wanted && (HIDDEN % TURN == 0 || at < HIDDEN)) {
            const auto found = load<WIDTH>(row + at);
            EACH(l, WIDTH) run.v[i + l] = convert<Sum>(found.v[l]);
        }
    }
    return run;
}

struct Weights {
    const T* rows;  // one unit's, in the first gate
    bool second;    // the phase
    Run held[HELD + 1][GATES];

    __device__ __forceinline__ Weights(const T* rows, bool second) : rows(rows), second(second) {
        EACH(turn, HELD) EACH(gate, GATES) held[turn][gate] = fetch(turn, gate);
    }
    __device__ __forceinline__ Run fetch(int turn, int gate) const {
        return run_of(rows + i64(gate) * HIDDEN * HIDDEN, turn, PHASES == 1 || (gate == 2) == second);
    }
    __device__ __forceinline__ Run at(int turn, int gate) const { return HELD ? held[HELD ? turn : 0][gate] : fetch(turn, gate); }
};

#if BATCH < 16

// Sums over the lanes. Each exchange halves the sequences that a lane has, until lane / SPREAD is left with its own.
template <int COUNT> __device__ __forceinline__ void add_lanes(Sum (&sums)[BATCH][GATES]) {
    if constexpr (COUNT > 1) {
        constexpr int HALF = COUNT / 2;
        const bool upper = threadIdx.x & HALF * SPREAD;
        EACH(b, HALF) EACH(gate, GATES) {
            const Sum low = sums[b][gate], high = sums[HALF + b][gate];
            sums[b][gate] = (upper ? high : low) + shuffle_xor(upper ? low : high, HALF * SPREAD);
        }
        add_lanes<HALF>(sums);
    } else {
        combine_team<SPREAD, 1>(sums[0], [](Sum a, Sum b) { return a + b; });
    }
}

// Adds what this thread finishes of the weights times `count` vectors. All threads call it.
__device__ __forceinline__ void add_products(Sum (&totals)[GATES], const Weights& weights, const Sum* vectors, int count) {
    Sum sums[BATCH][GATES] = {};
#pragma unroll (HELD ? HELD : 4)
    for (int turn = 0; turn < TURNS; ++turn) {
        Sum each[GATES];
        EACH(gate, GATES) each[gate] = weights.at(turn, gate).v[0];
        EACH(b, BATCH) {
            const Sum factor = run_of(vectors + b * HIDDEN, turn, b == 0 || b < count).v[0];
            EACH(gate, GATES) sums[b][gate] += each[gate] * factor;
        }
    }
    add_lanes<BATCH>(sums);
    EACH(gate, GATES) totals[gate] += sums[0][gate];
}

#else

using Share = f32[GATES][BATCH * WARPS];

// One warp's share of the depth, for TILES times 16 vectors.
template <int TILES>
__device__ __forceinline__ void multiply(Share& share, const Weights& weights, const Sum* vectors, int count) {
    const int lane = threadIdx.x % 32;
    ProductSum<f32, true> sums[TILES][GATES];
#pragma unroll (HELD ? HELD : 2)
    for (int turn = 0; turn < TURNS; ++turn) {
        Pack<u32, RUN> rows[2 * TILES];
        EACH(i, 2 * TILES) {
            const int member = 8 * i + lane / 4;
            rows[i] = bit_cast<Pack<u32, RUN>>(run_of(vectors + member * HIDDEN, turn, member < count));
        }
        // A run makes two steps. Both operands have their depth permuted alike.
        EACH(step, 2) {
            LeftOperand<f32, true> left[TILES];
            EACH(m, TILES) {
                u32 words[4];
                EACH(i, 4) words[i] = rows[2 * m + i % 2].v[2 * step + i / 2];
                left[m] = LeftOperand<f32, true>(words);
            }
            EACH(gate, GATES) {
                const auto words = bit_cast<Pack<u32, RUN>>(weights.at(turn, gate));
                const RightOperand<f32, true> right(words.v + 2 * step);
                EACH(m, TILES) sums[m][gate].add(left[m], right);
            }
        }
    }
    EACH(m, TILES) EACH(gate, GATES) {
        f32 four[4];
        sums[m][gate].read(four);
        EACH(half, 2) store<2>(&share[gate][(16 * m + 8 * half) * WARPS + 2 * lane], {four[2 * half], four[2 * half + 1]});
    }
}

__device__ __forceinline__ void add_products(Sum (&totals)[GATES], const Weights& weights, const Sum* vectors, int count) {
    __shared__ __align__(8) Share shares[WARPS];
    if (count > 16) multiply<2>(shares[threadIdx.x / 32], weights, vectors, count);
    else multiply<1>(shares[threadIdx.x / 32], weights, vectors, count);
    __syncthreads();
    if (own_member() < count) EACH(each, WARPS) EACH(gate, GATES) totals[gate] += shares[each][gate][threadIdx.x];
}

#endif

// `counters` are zeros: one for the tasks, then one for each direction of each span, all a line apart.
// `states` has four planes of [DIRECTIONS, batch, HIDDEN]: h for even and odd steps, c or z, and the reset h.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
recur(u64* counters, const T* xs, const T* r, const T* r_bias, const i32* lengths, const Sum* first_h, const Sum* first_c,
      const T* peepholes, T* y, T* last_h, T* last_c, Sum* states, i64 steps, i64 batch, i64* fault, i64 code,
      i64 span) {
    __shared__ u64 drawn;
    const u32 chains = DIRECTIONS * ((u32(batch) + u32(span) - 1) / u32(span));
    const i64 plane = DIRECTIONS * batch * HIDDEN;
    wait_for_inputs();
    while (true) {
        if (threadIdx.x == 0) drawn = count_up(counters);
        __syncthreads();
        const u64 task = drawn, round = task / SLICES / chains;
        const i64 step = round / PHASES;
        if (step >= steps) return;
        const u32 chain = task / SLICES % chains, direction = chain % DIRECTIONS;
        const u32 begin = chain / DIRECTIONS * u32(span), end = min(begin + u32(span), u32(batch));
        const int first_unit = task % SLICES * WARPS, unit = min(first_unit + own_unit(), HIDDEN - 1);
        const bool second = round % PHASES;
        const Weights weights(r + (i64(direction) * GATES * HIDDEN + min(first_unit + weights_unit(), HIDDEN - 1)) * HIDDEN, second);
        u64* const done = counters + 16 * (1 + chain);
#pragma unroll 1
        for (u32 first = begin; first < end; first += BATCH) {
            const bool real = first_unit + own_unit() < HIDDEN && finishes() && first + own_member() < end;
            const i64 sequence = real ? first + own_member() : first, own = (direction * batch + sequence) * HIDDEN + unit;
            const i64 length = lengths ? checked_index(lengths[sequence], lengths[sequence] < 0 ? 0 : steps + 1, fault, code) : steps;
            const bool live = step < length;
            const i64 time = live && (direction || REVERSE) ? length - 1 - step : step;
            Sum inputs[GATES], recurrent[GATES] = {}, peep[3] = {};
            EACH(gate, GATES) {
                const int at = (direction * GATES + gate) * HIDDEN + unit;
                inputs[gate] = convert<Sum>(xs[(time * batch + sequence) * DIRECTIONS * GATES * HIDDEN + at]);
                if (r_bias) recurrent[gate] = convert<Sum>(r_bias[at]);
            }
            if (peepholes) EACH(gate, 3) peep[gate] = convert<Sum>(peepholes[(direction * 3 + gate) * HIDDEN + unit]);

            if (threadIdx.x == 0 && first == begin) while (observe(done) < round * SLICES) {}
            __syncthreads();

            const Sum* const old_h = step ? states + step % 2 * plane : first_h;
            const Sum* const factors = second ? states + 3 * plane : old_h;
            const Sum h = old_h ? old_h[own] : 0;
            Sum c = step || second ? (CELL == LSTM || second ? states[2 * plane + own] : 0) : first_c ? first_c[own] : 0;
            if (factors) add_products(recurrent, weights, factors + (direction * batch + first) * HIDDEN, end - first);

            const auto squash = [&](int which, Sum x) {
                return activation(3 * direction + which, smaller(larger(x, -Sum(CLIP)), Sum(CLIP)));
            };
            const auto total = [&](int gate) { return inputs[gate % GATES] + recurrent[gate % GATES]; };
            Sum new_h;
            if constexpr (CELL == LSTM) {
                const auto with_peephole = [&](int gate, Sum cell) { return total(gate) + (peepholes ? peep[gate] * cell : 0); };
                const Sum in = squash(0, with_peephole(0, c)), forget = COUPLED ? 1 - in : squash(0, with_peephole(2, c));
                const Sum new_c = forget * c + in * squash(1, total(3));
                new_h = squash(0, with_peephole(1, new_c)) * activation(3 * direction + 2, new_c);
                if (live) c = new_c;
            } else if constexpr (CELL == RNN) {
                new_h = squash(0, total(0));
            } else {
                if (!second) c = squash(0, total(0));
                const Sum reset = second ? 1 : squash(0, total(1));
                new_h = (1 - c) * squash(1, inputs[2 % GATES] + reset * recurrent[2 % GATES]) + c * h;
                if (PHASES == 2 && !second && real) states[3 * plane + own] = reset * h;
            }
            if (real && (CELL == LSTM || PHASES == 2)) states[2 * plane + own] = c;
            if (real && round % PHASES == PHASES - 1) {
                states[(step + 1) % 2 * plane + own] = live ? new_h : h;
                y[time * plane + own] = convert<T>(live ? new_h : Sum(0));
                if (step == steps - 1) {
                    last_h[own] = convert<T>(live ? new_h : length ? h : Sum(0));
                    last_c[own] = convert<T>(length ? c : Sum(0));
                }
            }
            if (BATCH == 1) break;
        }
        __syncthreads();
        if (threadIdx.x == 0) announce(done);
    }
}
