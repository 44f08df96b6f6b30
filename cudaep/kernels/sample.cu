// Chooses each sequence's next token, exactly and reproducibly. `summarize` spreads over the GPU and describes each
// tile of a row of logits; `choose` is one block a row, and reads again only the tiles that can matter.
// sample.py defines the constants. `choose` has 2^THREAD_BITS threads, and at least one for each tile.
#include "rows.cuh"

constexpr int THREADS = 1 << THREAD_BITS;
constexpr int TILE = 32 * PER_LANE;
constexpr int TILES = (VOCABULARY + TILE - 1) / TILE;
constexpr int VECTOR = VOCABULARY % 8 ? 1 : 8;  // rows are aligned only if their length is
constexpr f32 LOG2_E = 1.44269504088896341f;

// These three mirror the dtypes in sample.py.
struct Sequence {
    i64 token;        // what the next step is fed
    i64 length;       // with that token
    i64 most_length;  // where it stops growing
    u64 seed;
    f32 sharpness;  // log2(e) / temperature, or 0 for greedy
    f32 top_p;
    f32 penalty;
    i32 top_k;  // 0 for all
    i32 wants_logprob;
    u32 drawn;
};
struct alignas(16) Result { i32 token; f32 logprob; i64 fault; };
struct alignas(16) Summary {
    u64 best;      // the greatest key
    f32 mass;      // relative to the weight of `best`
    f32 raw_most;  // of the logits before the penalty
    f32 raw_mass;
};

// A key orders tokens by score and then by lowest id, so no two are equal and every cut is exact. It is never 0.
constexpr int KEY_BITS = 32 + ID_BITS;
constexpr u32 ID_MASK = (1u << ID_BITS) - 1;

__device__ __forceinline__ f32 infinity() { return bit_cast<f32>(0x7f800000u); }

__device__ __forceinline__ u64 key_of(f32 score, int id) {
    const u32 bits = bit_cast<u32>(score);
    return u64(bits << 1 ? bits ^ (bits >> 31 ? ~0u : 1u << 31) : 1u << 31) << ID_BITS | (ID_MASK - id);
}

__device__ __forceinline__ f32 score_of(u64 key) {
    const u32 bits = u32(key >> ID_BITS);
    return bit_cast<f32>(bits ^ (bits >> 31 ? 1u << 31 : ~0u));
}

__device__ __forceinline__ int id_of(u64 key) { return ID_MASK - (u32(key) & ID_MASK); }

__device__ __forceinline__ f32 weight(f32 score, f32 most, f32 sharpness) {
    return score > -infinity() ? fast_exp2((score - most) * sharpness) : 0.f;
}

struct Greatest { template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; } };
struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };

template <int TEAM, class Combine, class T> __device__ __forceinline__ T across(T value) {
    T values[1] = {value};
    combine_team<32, 1>(values, Combine{});
    if constexpr (TEAM > 32) {
        T* area = exchange_area<T, 32>();
        if (threadIdx.x % 32 == 0) area[threadIdx.x / 32] = values[0];
        __syncthreads();
        values[0] = area[threadIdx.x % (TEAM / 32)];
        __syncthreads();
        combine_team<TEAM / 32, 1>(values, Combine{});
    }
    return values[0];
}

__device__ __forceinline__ f32 penalized(f32 x, f32 penalty) { return x > 0 ? x / penalty : x * penalty; }

// One lane's part of a tile. Ids past the vocabulary score -inf, and NaN scores +inf, which `choose` refuses.
struct Lane {
    int first;
    f32 raw[PER_LANE], score[PER_LANE];

    __device__ __forceinline__ Lane(const LOGIT* logits, const u8* seen, f32 penalty, int tile)
        : first(tile * TILE + threadIdx.x % 32 * PER_LANE) {
        u8 repeats[PER_LANE / 8];
        EACH(i, PER_LANE / 8) repeats[i] = first + 8 * i < VOCABULARY ? seen[first / 8 + i] : 0;
        EACH(i, PER_LANE / VECTOR) {
            const bool real = first + i * VECTOR < VOCABULARY;
            const auto pack = load<VECTOR>(logits + (real ? first + i * VECTOR : 0));
            EACH(j, VECTOR) raw[i * VECTOR + j] = real ? convert<f32>(pack.v[j]) : -infinity();
        }
        EACH(i, PER_LANE) score[i] = raw[i] == raw[i] ? raw[i] : infinity();
        EACH(i, PER_LANE / 8) if (penalty != 1 && repeats[i]) {
            EACH(j, 8) if (repeats[i] >> j & 1) score[8 * i + j] = penalized(score[8 * i + j], penalty);
        }
    }

    __device__ __forceinline__ u64 key(int i) const { return key_of(score[i], first + i); }
};

__device__ __forceinline__ u64 mixed(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

// The generator is SplitMix64: output `counter` of the stream that `state` names.
__device__ __forceinline__ u64 random(u64 state, u64 counter) {
    return mixed(state + (counter + 1) * 0x9e3779b97f4a7c15ull);
}

// Of weights that are each divided by their own exponential draw, each is the greatest in proportion to its size.
// The result is 0 for no weight, and otherwise has `entrant` in its low word.
__device__ __forceinline__ u64 race(f32 mass, u64 stream, int entrant) {
    const f32 uniform = (f32(u32(random(stream, entrant) >> 32)) + 0.5f) * 0x1p-32f;
    return mass > 0 ? u64(bit_cast<u32>(mass / -log1p(-uniform)) + 1) << 32 | entrant : 0;
}

#ifdef SUMMARIZE

extern "C" __global__ void __launch_bounds__(SUMMARY_THREADS)
summarize(const LOGIT* logits, const Sequence* sequences, const u8* seen, Summary* summaries) {
    constexpr int WARPS = SUMMARY_THREADS / 32, BLOCKS = (TILES + WARPS - 1) / WARPS;
    start_next_kernel();
    const int row = blockIdx.x / BLOCKS, tile = blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32;
    wait_for_inputs();
    if (tile >= TILES) return;
    const Sequence sequence = sequences[row];
    const Lane lane(logits + i64(row) * VOCABULARY, seen + row * SEEN_BYTES, sequence.penalty, tile);
    Summary summary = {};
    EACH(i, PER_LANE) summary.best = Greatest{}(summary.best, lane.key(i));
    summary.best = across<32, Greatest>(summary.best);
    if (sequence.sharpness > 0) {
        EACH(i, PER_LANE) summary.mass += weight(lane.score[i], score_of(summary.best), sequence.sharpness);
        summary.mass = across<32, Sum>(summary.mass);
    }
    if (sequence.wants_logprob) {
        summary.raw_most = -infinity();
        EACH(i, PER_LANE) summary.raw_most = Greatest{}(summary.raw_most, lane.raw[i]);
        summary.raw_most = across<32, Greatest>(summary.raw_most);
        EACH(i, PER_LANE) summary.raw_mass += weight(lane.raw[i], summary.raw_most, LOG2_E);
        summary.raw_mass = across<32, Sum>(summary.raw_mass);
    }
    if (threadIdx.x % 32 == 0) summaries[row * TILES + tile] = summary;
}

#else

// The sum of `value` over the block's earlier threads. A barrier must come between two calls.
template <class T> __device__ __forceinline__ T sum_before(T value) {
    __shared__ T warps[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    T before = 0;
    EACH(bit, 5) {
        const T other = shuffle_xor(value, 1 << bit);
        before += lane >> bit & 1 ? other : T(0);
        value += other;
    }
    if (lane == 0) warps[warp] = value;
    __syncthreads();
    return before + across<32, Sum>(lane < warp ? warps[lane] : T(0));
}

// A floor with exactly k of the keys above it, by radix selection. `each_key` hands over at least k keys.
// With `bits` less than KEY_BITS it stops early, and more than k may be above.
template <class EachKey> __device__ __forceinline__ u64 floor_of_top(u32 k, int bits, EachKey each_key) {
    __shared__ u32 counts[THREADS], found[3];
    u64 prefix = 0;
    for (int shift = KEY_BITS; shift > KEY_BITS - bits;) {
        const int known = shift;
        shift = max(shift - THREAD_BITS, 0);
        counts[threadIdx.x] = 0;
        __syncthreads();
        each_key([&](u64 key) {
            if ((key - prefix) >> known == 0) atomicAdd(&counts[(key - prefix) >> shift], 1u);
        });
        __syncthreads();
        const u32 digit = THREADS - 1 - threadIdx.x, count = counts[digit], above = sum_before(count);
        if (above < k && k <= above + count) found[0] = digit, found[1] = above, found[2] = count;
        __syncthreads();
        prefix += u64(found[0]) << shift;
        k -= found[1];
        if (k == found[2]) break;
    }
    return prefix ? prefix - 1 : 0;
}

struct Row {
    const LOGIT* logits;
    const u8* seen;
    Sequence sequence;
    u64 tile_best;  // thread t speaks for tile t
    f32 most;

    __device__ __forceinline__ f32 weight_of(u64 key) const { return weight(score_of(key), most, sequence.sharpness); }

    __device__ __forceinline__ u64 key_at(int id) const {
        const f32 logit = convert<f32>(logits[id]);
        return key_of(seen[id / 8] >> id % 8 & 1 ? penalized(logit, sequence.penalty) : logit, id);
    }

    // Shares out the tiles that have a key above `floor`, a warp to each. It ends in a barrier.
    template <class Visit> __device__ __forceinline__ void each_tile(u64 floor, Visit visit) const {
        __shared__ u16 tiles[THREADS];
        __shared__ u32 count;
        const u32 above = tile_best > floor, place = sum_before(above);
        if (above) tiles[place] = threadIdx.x;
        if (threadIdx.x == THREADS - 1) count = place + above;
        __syncthreads();
        for (u32 i = threadIdx.x / 32; i < count; i += THREADS / 32) {
            visit(tiles[i], Lane(logits, seen, sequence.penalty, tiles[i]));
        }
        __syncthreads();
    }

    template <class Visit> __device__ __forceinline__ void each_key(u64 floor, Visit visit) const {
        each_tile(floor, [&](int, const Lane& part) { EACH(i, PER_LANE) if (part.key(i) > floor) visit(part.key(i)); });
    }

    // The weight of the keys above `floor` in this thread's tile.
    __device__ __forceinline__ f32 mass_above(u64 floor) const {
        __shared__ f32 masses[THREADS];
        each_tile(floor, [&](int tile, const Lane& part) {
            f32 mass = 0;
            EACH(i, PER_LANE) mass += part.key(i) > floor ? weight(part.score[i], most, sequence.sharpness) : 0.f;
            mass = across<32, Sum>(mass);
            if (threadIdx.x % 32 == 0) masses[tile] = mass;
        });
        return tile_best > floor ? masses[threadIdx.x] : 0.f;
    }

    // The usual top-k: the keys above `floor` are few enough to sort, a thread to each. It gives -1 if they are not.
    __device__ __forceinline__ int sample_few(u64 floor, u64 stream) const {
        constexpr u32 FEW = THREADS < 256 ? THREADS : 256;
        __shared__ u64 found[FEW], sorted[FEW];
        __shared__ u32 count;
        if (threadIdx.x == 0) count = 0;
        each_key(floor, [&](u64 key) { if (const u32 at = atomicAdd(&count, 1u); at < FEW) found[at] = key; });
        if (count > FEW) return -1;
        if (threadIdx.x < count) {
            int rank = 0;
            for (u32 i = 0; i < count; ++i) rank += found[i] > found[threadIdx.x];
            sorted[rank] = found[threadIdx.x];
        }
        __syncthreads();
        const u64 key = sorted[min(threadIdx.x, count - 1)];
        f32 mass = threadIdx.x < u32(sequence.top_k) ? weight_of(key) : 0.f;
        if (sequence.top_p < 1) {
            const f32 nucleus = sequence.top_p * across<THREADS, Sum>(mass);
            if (sum_before(mass) >= nucleus) mass = 0;
        }
        return u32(across<THREADS, Greatest>(race(mass, stream, id_of(key))));
    }

    // A token above `floor`, in proportion to its weight: first a tile, and then a token of that.
    __device__ __forceinline__ int draw(u64 floor, f32 tile_mass, u64 stream) const {
        const int first = TILE * u32(across<THREADS, Greatest>(race(tile_mass, random(stream, 0), threadIdx.x)));
        u64 winner = 0;
        for (int id = first + threadIdx.x; id < min(first + TILE, VOCABULARY); id += THREADS) {
            const u64 key = key_at(id);
            if (key > floor) winner = Greatest{}(winner, race(weight_of(key), random(stream, 1), id));
        }
        return u32(across<THREADS, Greatest>(winner));
    }

    __device__ __forceinline__ int sample(f32 own_mass) const {
        const u64 stream = random(mixed(sequence.seed), sequence.length);
        const int k = sequence.top_k;
        u64 floor = 0;
        if (k && k < TILES) {
            // The k best tiles hold k keys already, so the k best keys all lie above the floor of those tiles.
            floor = floor_of_top(k, 20, [&](auto count) { if (threadIdx.x < TILES) count(tile_best); });
            if (const int id = sample_few(floor, stream); id >= 0) return id;
        }
        if (k) floor = Greatest{}(floor, floor_of_top(k, KEY_BITS, [&](auto count) { each_key(floor, count); }));
        f32 mass = k ? mass_above(floor) : threadIdx.x < TILES ? own_mass * weight_of(tile_best) : 0.f;
        const f32 nucleus = sequence.top_p * across<THREADS, Sum>(mass);
        // A draw is in the nucleus if less than top_p of the mass lies above it. If it is not, then neither is
        // anything below it, so the next draw leaves those out: the rounds are few, and the result is exact.
        for (int round = 0;; ++round) {
            const int id = draw(floor, mass, random(stream, round));
            if (sequence.top_p == 1) return id;
            floor = key_at(id);
            mass = mass_above(floor);
            if (across<THREADS, Sum>(mass) < nucleus) return id;
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
choose(const LOGIT* logits, Sequence* sequences, u8* seen, const Summary* summaries, Result* results,
       const i64* fault) {
    start_next_kernel();
    wait_for_inputs();
    Sequence& state = sequences[blockIdx.x];
    const Summary summary = threadIdx.x < TILES ? summaries[blockIdx.x * TILES + threadIdx.x] : Summary{};
    Result result = {-1, 0, *fault};
    Row row = {logits + i64(blockIdx.x) * VOCABULARY, seen + blockIdx.x * SEEN_BYTES, state, summary.best};
    const u64 best = across<THREADS, Greatest>(summary.best);
    row.most = score_of(best);
    if (fabs(row.most) < infinity()) {
        result.token = row.sequence.sharpness > 0 ? row.sample(summary.mass) : id_of(best);
        if (row.sequence.wants_logprob) {
            const f32 mine = threadIdx.x < TILES ? summary.raw_most : -infinity();
            const f32 most = across<THREADS, Greatest>(mine);
            const f32 total = across<THREADS, Sum>(summary.raw_mass * weight(mine, most, LOG2_E));
            result.logprob = convert<f32>(row.logits[result.token]) - most - log(total);
        }
    }
    __syncthreads();  // all have read the state
    if (threadIdx.x == 0) {
        const int token = max(result.token, 0);
        results[blockIdx.x * RING + row.sequence.drawn % RING] = result;
        if (row.sequence.penalty != 1) seen[blockIdx.x * SEEN_BYTES + token / 8] |= 1 << token % 8;
        state.token = token;
        state.length = min(row.sequence.length + 1, row.sequence.most_length);
        state.drawn = row.sequence.drawn + 1;
    }
}

#endif
