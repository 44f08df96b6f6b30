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

#ifdef SPAN
// A tile holds stretches of SPAN elements, a power of two. A bitonic network sorts each, and drops all but the first
// KEPT entries of a run as soon as it is longer.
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
        KEY key = ~KEY(0);
        if (row < rows && position < length) key = order_of<KEY>(source[row * length + position]) ^ (DESCENDING ? key : 0);
        tile[slot] = {position, key};
    }
    const auto order = [&](u32 low, u32 high) {
        const Entry a = tile[low], b = tile[high];
        if (b < a) tile[low] = b, tile[high] = a;
    };
#pragma unroll
    for (u32 size = 2; size <= SPAN; size *= 2) {
        const u32 half = size / 2 < KEPT ? size / 2 : KEPT, pairs = (size < KEPT ? size : KEPT) / 2;
        __syncthreads();
        for (u32 t = threadIdx.x; t < TILE / size * half; t += THREADS)
            order(t / half * size + t % half, t / half * size + size / 2 + half - 1 - t % half);
#pragma unroll 1
        for (u32 step = half / 2; step > 0; step /= 2) {
            __syncthreads();
            for (u32 t = threadIdx.x; t < TILE / size * pairs; t += THREADS) {
                const u32 pair = t % (pairs ? pairs : 1), low = t / (pairs ? pairs : 1) * size + 2 * pair - (pair & (step - 1));
                order(low, low + step);
            }
        }
    }
    __syncthreads();
    const u32 kept = smaller<i64>(k, SPAN);
    for (u32 t = threadIdx.x; t < TILE / SPAN * kept; t += THREADS) {
        const i64 row = first_row + t / kept;
        if (row < rows && start + t % kept < length)
            put(tile[t / kept * SPAN + t % kept], first * kept + t, per_row == 1, source + row * length, runs, values, positions);
    }
}
#else
// Merges WAYS runs at a time, each of which stands for `span` elements. WAYS lanes find an entry's rank together,
// each by a search in one run.
extern "C" __global__ void __launch_bounds__(THREADS)
merge_runs(const ELEMENT* source, ELEMENT* values, i64* positions, Entry* merged, i64 rows, i64 length, i64 k,
           const Entry* runs, i64 span) {
    start_next_kernel();
    const i64 kept = smaller(k, span), per_row = (length + span - 1) / span, groups = (per_row + WAYS - 1) / WAYS;
    const i64 place = (i64(blockIdx.x) * THREADS + threadIdx.x) / WAYS, row = place / kept / per_row;
    const i64 own = place / kept - row * per_row, other = own / WAYS * WAYS + threadIdx.x % WAYS;
    const auto count = [&](i64 run) { return larger<i64>(smaller(kept, length - run * span), 0); };
    const bool real = row < rows && place % kept < count(own);
    wait_for_inputs();
    Entry entry = {};
    u32 rank[1] = {0};
    if (real) {
        entry = runs[place];
        const Entry* run = runs + (row * per_row + other) * kept;
        for (u32 high = count(other); rank[0] < high;) {
            const u32 middle = rank[0] + (high - rank[0]) / 2;
            if (run[middle] < entry) rank[0] = middle + 1;
            else high = middle;
        }
    }
    combine_team<WAYS, 1>(rank, [](u32 a, u32 b) { return a + b; });
    if (real && threadIdx.x % WAYS == 0 && rank[0] < k) {
        const i64 to = (row * groups + own / WAYS) * smaller(k, span * WAYS) + rank[0];
        put(entry, to, groups == 1, source + row * length, merged, values, positions);
    }
}
#endif
