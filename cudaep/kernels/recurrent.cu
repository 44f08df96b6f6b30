// All time steps of an LSTM, a GRU or a plain RNN, whose inputs have been multiplied by W already.
//
// A task is one phase of one step, for WARPS hidden units and BATCH sequences of one direction. Blocks draw tasks in
// order, fetch their weights, and then wait until the phase before is done. So a block waits only for blocks that are
// running, however few of them the GPU holds.

enum Cell { RNN, LSTM, GRU, GRU_RESET_FIRST };  // the last resets h before its product, which takes a second phase
constexpr int GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3, PHASES = CELL == GRU_RESET_FIRST ? 2 : 1;
constexpr int SLICES = (HIDDEN + WARPS - 1) / WARPS, TURNS = (HIDDEN + 31) / 32, SPREAD = 32 / BATCH;
constexpr int HELD = GATES * TURNS * sizeof(Sum) <= 256 ? TURNS : 0;  // the turns whose weights wait in registers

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

// `counters` are zeros: one for the tasks, then one for each direction of each BATCH sequences, all a line apart.
// `states` has four planes of [DIRECTIONS, batch, HIDDEN]: h for even and odd steps, c or z, and the reset h.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
recur(u64* counters, const T* xs, const T* r, const T* r_bias, const i32* lengths, const Sum* first_h, const Sum* first_c,
      const T* peepholes, T* y, T* last_h, T* last_c, Sum* states, i64 steps, i64 batch, i64* fault, i64 code) {
    __shared__ u64 drawn;
    const int lane = threadIdx.x % 32;
    const u32 chains = DIRECTIONS * ((u32(batch) + BATCH - 1) / BATCH);
    const i64 plane = DIRECTIONS * batch * HIDDEN;
    wait_for_inputs();
    while (true) {
        if (threadIdx.x == 0) drawn = count_up(counters);
        __syncthreads();
        const u64 task = drawn, round = task / SLICES / chains;
        const i64 step = round / PHASES;
        if (step >= steps) return;
        const u32 chain = task / SLICES % chains, direction = chain % DIRECTIONS, first = chain / DIRECTIONS * BATCH;
        const int wanted = task % SLICES * WARPS + threadIdx.x / 32, unit = min(wanted, HIDDEN - 1);
        const u32 member = lane / SPREAD;  // the sequence that this lane finishes
        const bool second = round % PHASES, real = wanted < HIDDEN && lane % SPREAD == 0 && first + member < batch;
        const auto needed = [&](int gate) { return PHASES == 1 || (gate == 2) == second; };

        const T* const rows = r + (i64(direction) * GATES * HIDDEN + unit) * HIDDEN;
        const auto weight = [&](int gate, int k) {
            return needed(gate) && k < HIDDEN ? convert<Sum>(rows[i64(gate) * HIDDEN * HIDDEN + k]) : Sum(0);
        };
        Sum held[HELD + 1][GATES], inputs[GATES] = {}, biases[GATES] = {}, peep[3] = {};
        EACH(turn, HELD) EACH(gate, GATES) held[turn][gate] = weight(gate, 32 * turn + lane);

        const i64 sequence = real ? first + member : first, own = (direction * batch + sequence) * HIDDEN + unit;
        const i64 length = lengths ? checked_index(lengths[sequence], lengths[sequence] < 0 ? 0 : steps + 1, fault, code) : steps;
        const bool live = step < length;
        const i64 time = live && (direction || REVERSE) ? length - 1 - step : step;
        EACH(gate, GATES) {
            const int at = (direction * GATES + gate) * HIDDEN + unit;
            inputs[gate] = convert<Sum>(xs[(time * batch + sequence) * DIRECTIONS * GATES * HIDDEN + at]);
            if (r_bias) biases[gate] = convert<Sum>(r_bias[at]);
        }
        if (peepholes) EACH(gate, 3) peep[gate] = convert<Sum>(peepholes[(direction * 3 + gate) * HIDDEN + unit]);

        u64* const done = counters + 16 * (1 + chain);
        if (threadIdx.x == 0) while (observe(done) < round * SLICES) {}
        __syncthreads();

        const Sum* const old_h = step ? states + step % 2 * plane : first_h;
        const Sum* const factors = second ? states + 3 * plane : old_h;
        const Sum h = old_h ? old_h[own] : 0;
        Sum c = step || second ? (CELL == LSTM || second ? states[2 * plane + own] : 0) : first_c ? first_c[own] : 0;
        Sum recurrent[GATES];
        EACH(gate, GATES) recurrent[gate] = biases[gate];
        if (factors) {
            const Sum* const vectors = factors + (direction * batch + first) * HIDDEN + lane;
            const int count = batch - first;
            Sum sums[BATCH][GATES] = {};
#pragma unroll (HELD ? HELD : 4)
            for (int turn = 0; turn < TURNS; ++turn) {
                Sum weights[GATES];
                EACH(gate, GATES) weights[gate] = HELD ? held[HELD ? turn : 0][gate] : weight(gate, 32 * turn + lane);
                EACH(b, BATCH) {
                    const bool there = (HIDDEN % 32 == 0 || 32 * turn + lane < HIDDEN) && (b == 0 || b < count);
                    const Sum factor = there ? vectors[b * HIDDEN + 32 * turn] : 0;
                    EACH(gate, GATES) sums[b][gate] += weights[gate] * factor;
                }
            }
            add_lanes<BATCH>(sums);
            EACH(gate, GATES) recurrent[gate] += sums[0][gate];
        }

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
        __syncthreads();
        if (threadIdx.x == 0) announce(done);
    }
}
