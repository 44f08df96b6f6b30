// The first `k` of each row in order. Blocks sort tiles, and further launches merge the runs that those leave.
// An entry holds its element's position too, so no two are equal and the order is stable.
// Macros: ELEMENT, KEY (u32 or u64), DESCENDING, THREADS, TILE, and for each kernel those that it names.

template <class Key> struct EntryOf;
template <> struct alignas(8) EntryOf<u32> {
    u32 position, key;
    __device__ bool operator<(const EntryOf& other) const { return bit_cast<u64>(*this) < bit_cast<u64>(other); }
};
template <> struct alignas(16) EntryOf<u64> {
    u32 position;
    u64 key;
    __device__ bool operator<(const EntryOf& other) const {
        return key < other.key || (key == other.key && position < other.position);
    }
};
using Entry = EntryOf<KEY>;

// Where a launch leaves one run a row, that is the result.
__device__ __forceinline__ void put(Entry entry, i64 place, bool last, const ELEMENT* row, Entry* runs, ELEMENT* values,
                                    i64* positions) {
    if (!last) runs[place] = entry;
    else values[place] = row[entry.position], positions[place] = entry.position;
}

__device__ __forceinline__ Entry entry_of(ELEMENT x, u32 position) {
    return {position, DESCENDING ? ~order_of<KEY>(x) : order_of<KEY>(x)};
}

#ifdef SPAN
// A tile holds stretches of SPAN entries, a power of two. A bitonic network sorts each, and drops all but the first
// KEPT entries of a run as soon as it is longer.
__device__ __forceinline__ void sort_stretches(Entry* tile) {
    const auto order = [&](u32 low, u32 high) {
        const Entry a = tile[low], b = tile[high];
        if (b < a) tile[low] = b, tile[high] = a;
    };
#pragma unroll
    for (u32 size = 2; size <= SPAN; size *= 2) {
        const u32 half = size / 2 < KEPT ? size / 2 : KEPT, pairs = (size < KEPT ? size : KEPT) / 2;
        __syncthreads();
#pragma unroll 1
        for (u32 t = threadIdx.x; t < TILE / size * half; t += THREADS)
            order(t / half * size + t % half, t / half * size + size / 2 + half - 1 - t % half);
#pragma unroll 1
        for (u32 step = half / 2; step > 0; step /= 2) {
            __syncthreads();
#pragma unroll 1
            for (u32 t = threadIdx.x; t < TILE / size * pairs; t += THREADS) {
                const u32 pair = t % (pairs ? pairs : 1), low = t / (pairs ? pairs : 1) * size + 2 * pair - (pair & (step - 1));
                order(low, low + step);
            }
        }
    }
    __syncthreads();
}
#endif

#if defined(STRETCH)
// A block finds the first `k` of STRETCH elements. It narrows down where the last of them lies, a digit of the entry
// at a time, until all up to there fit a tile, and sorts only those.
extern "C" __global__ void __launch_bounds__(THREADS)
select_first(const ELEMENT* source, ELEMENT* values, i64* positions, Entry* runs, i64 rows, i64 length, i64 k) {
    constexpr int DIGIT = 11, BINS = 1 << DIGIT, OWN_BINS = BINS / THREADS;
    __shared__ Entry tile[TILE];
    __shared__ u32 counts[BINS], chosen[3], filled;
    start_next_kernel();
    const u32 per_row = (length + STRETCH - 1) / STRETCH, start = blockIdx.x % per_row * STRETCH;
    const u32 count = smaller<i64>(STRETCH, length - start), wanted = smaller<i64>(k, count);
    const ELEMENT* row = source + blockIdx.x / per_row * length;
    Entry mask = {}, bound = {};
    // Positions count from the stretch's start.
    const auto each = [&](auto visit) {
        for (u32 first = threadIdx.x; first < count; first += 8 * THREADS) {
            ELEMENT x[8];
            EACH(i, 8) x[i] = row[start + smaller(first + i * THREADS, count - 1)];
            EACH(i, 8) if (const Entry entry = entry_of(x[i], first + i * THREADS); entry.position < count)
                visit(entry, Entry{entry.position & mask.position, entry.key & mask.key});
        }
    };
    wait_for_inputs();
    // `unread` bits of the key and then of the position are left. `before` entries lie under the bound.
    for (u32 unread = 8 * sizeof(KEY) + 2 * DIGIT, before = 0, within = count; before + within > TILE;) {
        const bool in_key = unread > 2 * DIGIT;
        unread = larger<i32>(unread - DIGIT, in_key ? 2 * DIGIT : 0);
        const u32 shift = in_key ? unread - 2 * DIGIT : unread;
        EACH(i, OWN_BINS) counts[threadIdx.x * OWN_BINS + i] = 0;
        __syncthreads();
        each([&](Entry entry, Entry masked) {
            if (masked.key == bound.key && masked.position == bound.position)
                atomicAdd(counts + u32(in_key ? entry.key >> shift : entry.position >> shift) % BINS, 1u);
        });
        __syncthreads();
        u32 total = 0;
        EACH(i, OWN_BINS) total += counts[threadIdx.x * OWN_BINS + i];
        u32 below = before + scan_team<THREADS>(total, 0u, [](u32 a, u32 b) { return a + b; });
        EACH(i, OWN_BINS) {
            const u32 bin = threadIdx.x * OWN_BINS + i, inside = counts[bin];
            if (below < wanted && wanted <= below + inside) chosen[0] = bin, chosen[1] = below, chosen[2] = inside;
            below += inside;
        }
        __syncthreads();
        if (in_key) mask.key |= KEY(BINS - 1) << shift, bound.key |= KEY(chosen[0]) << shift;
        else mask.position |= (BINS - 1) << shift, bound.position |= chosen[0] << shift;
        before = chosen[1], within = chosen[2];
    }
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < TILE; slot += THREADS) tile[slot] = {~0u, ~KEY(0)};
    if (threadIdx.x == 0) filled = 0;
    __syncthreads();
    each([&](Entry entry, Entry masked) {
        if (!(bound < masked)) tile[atomicAdd(&filled, 1u)] = {start + entry.position, entry.key};
    });
    sort_stretches(tile);
#pragma unroll 1
    for (u32 t = threadIdx.x; t < wanted; t += THREADS) put(tile[t], blockIdx.x * k + t, per_row == 1, row, runs, values, positions);
}

#elif defined(SPAN)
extern "C" __global__ void __launch_bounds__(THREADS)
sort_tiles(const ELEMENT* source, ELEMENT* values, i64* positions, Entry* runs, i64 rows, i64 length, i64 k) {
    __shared__ Entry tile[TILE];
    start_next_kernel();
    const i64 per_row = (length + SPAN - 1) / SPAN, first = i64(blockIdx.x) * (TILE / SPAN);
    // A tile is one stretch of a long row, or holds whole rows.
    const i64 first_row = first / per_row, start = first % per_row * SPAN;
    wait_for_inputs();
    EACH(i, TILE / THREADS) {
        const u32 slot = i * THREADS + threadIdx.x, position = start + slot % SPAN;
        const i64 row = first_row + slot / SPAN;
        tile[slot] = row < rows && position < length ? entry_of(source[row * length + position], position) : Entry{~0u, ~KEY(0)};
    }
    sort_stretches(tile);
    const u32 kept = smaller<i64>(k, SPAN);
#pragma unroll 1
    for (u32 t = threadIdx.x; t < TILE / SPAN * kept; t += THREADS) {
        const i64 row = first_row + t / kept;
        if (row < rows && start + t % kept < length)
            put(tile[t / kept * SPAN + t % kept], first * kept + t, per_row == 1, source + row * length, runs, values, positions);
    }
}
#else
// Merges WAYS runs at a time, each of which stands for `span` elements. LANES lanes find an entry's rank together,
// by a search in each run.
extern "C" __global__ void __launch_bounds__(THREADS)
merge_runs(const ELEMENT* source, ELEMENT* values, i64* positions, Entry* merged, i64 rows, i64 length, i64 k,
           const Entry* runs, i64 span) {
    start_next_kernel();
    const i64 kept = smaller(k, span), per_row = (length + span - 1) / span, groups = (per_row + WAYS - 1) / WAYS;
    const i64 place = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, row = place / kept / per_row;
    const i64 own = place / kept - row * per_row;
    const auto count = [&](i64 run) { return larger<i64>(smaller(kept, length - run * span), 0); };
    const bool real = row < rows && place % kept < count(own);
    wait_for_inputs();
    Entry entry = {};
    u32 rank[1] = {0};
    if (real) {
        entry = runs[place];
        // The searches take their steps together, so that their loads are in flight together.
        const i64 first = own / WAYS * WAYS + threadIdx.x % LANES;
        u32 below[WAYS / LANES] = {}, counts[WAYS / LANES];
        EACH(i, WAYS / LANES) counts[i] = count(first + i * LANES);
        u32 step = 1;
        while (step <= kept / 2) step *= 2;
        for (; step; step /= 2) EACH(i, WAYS / LANES) {
            const bool inside = below[i] + step <= counts[i];
            const Entry other = runs[inside ? (row * per_row + first + i * LANES) * kept + below[i] + step - 1 : place];
            below[i] += other < entry ? step : 0;
        }
        EACH(i, WAYS / LANES) rank[0] += below[i];
    }
    combine_team<LANES, 1>(rank, [](u32 a, u32 b) { return a + b; });
    if (real && threadIdx.x % LANES == 0 && rank[0] < k) {
        const i64 to = (row * groups + own / WAYS) * smaller(k, span * WAYS) + rank[0];
        put(entry, to, groups == 1, source + row * length, merged, values, positions);
    }
}
#endif
