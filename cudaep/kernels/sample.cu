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

struct Greatest { template <class T> __device__ __forceinline__ T operator()(T a, T b) const { return a > b ? a : b; } };
struct Sum { template <class T> __device__ __forceinline__ T operator()(T a, T b) const { return a + b; } };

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
            EACH(j, 8) if (repeats[i] >> j & 1) {
                f32& x = score[8 * i + j];
                x = x > 0 ? x / penalty : x * penalty;
            }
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

// The sum of `count` over the block's earlier threads.
__device__ __forceinline__ u32 sum_before(u32 count) {
    __shared__ u32 warps[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 before = 0;
    EACH(bit, 5) {
        const u32 other = shuffle_xor(count, 1 << bit);
        before += lane >> bit & 1 ? other : 0;
        count += other;
    }
    if (lane == 0) warps[warp] = count;
    __syncthreads();
    return before + across<32, Sum>(lane < warp ? warps[lane] : 0);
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

    __device__ __forceinline__ Lane lane(int tile) const { return Lane(logits, seen, sequence.penalty, tile); }

    // Shares out the tiles that have a key above `floor`, a warp to each.
    template <class Visit> __device__ __forceinline__ void each_tile(const u16* tiles, int count, Visit visit) const {
        for (int i = threadIdx.x / 32; i < count; i += THREADS / 32) visit(tiles[i], lane(tiles[i]));
    }

    __device__ __forceinline__ int tiles_above(u64 floor, u16* tiles) const {
        __shared__ u32 count;
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        if (tile_best > floor) tiles[atomicAdd(&count, 1u)] = threadIdx.x;
        __syncthreads();
        const int found = count;
        __syncthreads();
        return found;
    }

    // The weight of the keys above `floor` in this thread's tile.
    __device__ __forceinline__ f32 mass_above(u64 floor, u16* tiles) const {
        __shared__ f32 masses[THREADS];
        each_tile(tiles, tiles_above(floor, tiles), [&](int tile, const Lane& part) {
            f32 mass = 0;
            EACH(i, PER_LANE) mass += part.key(i) > floor ? weight(part.score[i], most, sequence.sharpness) : 0.f;
            mass = across<32, Sum>(mass);
            if (threadIdx.x % 32 == 0) masses[tile] = mass;
        });
        __syncthreads();
        return tile_best > floor ? masses[threadIdx.x] : 0.f;
    }

    __device__ __forceinline__ u64 floor_of_top_k(u16* tiles) const {
        // The k best tiles hold k keys already, so the k best keys all lie above the floor of those tiles.
        u64 rough = 0;
        if (sequence.top_k < TILES) {
            rough = floor_of_top(sequence.top_k, 20, [&](auto count) { if (threadIdx.x < TILES) count(tile_best); });
        }
        const int candidates = tiles_above(rough, tiles);
        const u64 floor = floor_of_top(sequence.top_k, KEY_BITS, [&](auto count) {
            each_tile(tiles, candidates, [&](int, const Lane& part) {
                EACH(i, PER_LANE) if (part.key(i) > rough) count(part.key(i));
            });
        });
        return Greatest{}(floor, rough);
    }

    // A key above `floor`, in proportion to its weight: first a tile, and then a token of that.
    __device__ __forceinline__ u64 draw(u64 floor, f32 tile_mass, u64 stream) const {
        __shared__ u64 drawn;
        const int tile = u32(across<THREADS, Greatest>(race(tile_mass, random(stream, 0), threadIdx.x)));
        if (threadIdx.x < 32) {
            const Lane part = lane(tile);
            // Weights are relative to the tile's best, so that one of them is positive however they round.
            u64 best = 0, winner = 0;
            EACH(i, PER_LANE) best = Greatest{}(best, part.key(i));
            const f32 local = score_of(across<32, Greatest>(best));
            EACH(i, PER_LANE) if (part.key(i) > floor) {
                const f32 mass = weight(part.score[i], local, sequence.sharpness);
                winner = Greatest{}(winner, race(mass, random(stream, 1), part.first + i));
            }
            const int id = u32(across<32, Greatest>(winner));
            EACH(i, PER_LANE) if (part.first + i == id) drawn = part.key(i);
        }
        __syncthreads();
        return drawn;
    }

    // A draw is in the nucleus if less than top_p of the mass lies above it. If it is not, then neither is anything
    // below it, so the next draw leaves those out: the rounds are few, and the result is exact.
    __device__ __forceinline__ u64 sample(f32 own_mass) const {
        __shared__ u16 tiles[THREADS];
        const u64 floor_of_k = sequence.top_k ? floor_of_top_k(tiles) : 0;
        f32 mass = threadIdx.x < TILES ? own_mass * weight(score_of(tile_best), most, sequence.sharpness) : 0.f;
        if (sequence.top_k) mass = mass_above(floor_of_k, tiles);
        const bool cuts = sequence.top_p < 1;
        const f32 nucleus = cuts ? sequence.top_p * across<THREADS, Sum>(mass) : 0.f;
        const u64 stream = random(mixed(sequence.seed), sequence.length);
        u64 key = floor_of_k;
        for (int round = 0;; ++round) {
            key = draw(key, mass, random(stream, round));
            if (!cuts) return key;
            mass = mass_above(key, tiles);
            if (across<THREADS, Sum>(mass) < nucleus) return key;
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
        result.token = id_of(row.sequence.sharpness > 0 ? row.sample(summary.mass) : best);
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
