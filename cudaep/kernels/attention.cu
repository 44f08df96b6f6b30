// out = softmax(SCALE * q k^T + mask) v, without ever storing the scores (flash attention).
//
// A block takes a tile of one head's queries, and streams that head's keys and values through shared
// memory. Its warps form a grid of QUERY_WARPS by KEY_WARPS: each has ROW_TILES times 16 queries, and
// KEY_GROUPS times 16 keys of every tile. attention.py defines the tile's constants.

#include "attention_warpgroups.cuh"

// q k^T for the keys from `at` in the stage.
template <int GROUPS>
__device__ __forceinline__ void score(f32 (&scores)[ROW_TILES][2 * GROUPS][4], const Inputs& in, const Stage& stage,
                                      int at) {
    const int lane = threadIdx.x % 32;
    Sum sums[ROW_TILES][2 * GROUPS];
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) {
        u32 words[4];
        Left q[ROW_TILES];
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) {
            load_matrices(words, &in.q[16 * m + lane % 16][(2 * step + lane / 16) * CHUNK]);
            q[m] = Left(words);
        }
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const int key = at + 16 * group + lane / 16 * 8 + lane % 8;
            load_matrices(words, &stage.k[key][(2 * step + lane / 8 % 2) * CHUNK]);
            const Right k[2] = {Right(words), Right(words + 2)};
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i) sums[i / 2][2 * group + i % 2].add(q[i / 2], k[i % 2]);
        }
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
#pragma unroll
        for (int n = 0; n < 2 * GROUPS; ++n) sums[m][n].read(scores[m][n]);
}

// Adds weights times values.
template <int GROUPS>
__device__ __forceinline__ void gather(const f32 (&weights)[ROW_TILES][2 * GROUPS][4], Partial& partial,
                                       const Stage& stage, int at) {
    constexpr int STEPS = NARROW ? GROUPS : 2 * GROUPS;
    const int lane = threadIdx.x % 32;
    u32 words[4];
    Left left[ROW_TILES][STEPS];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            pack(words, weights[m], step);
            left[m][step] = Left(words);
        }
#pragma unroll
    for (int pair = 0; pair < VALUE_TILES; pair += 2) {
        const int tiles = pair + 1 < VALUE_TILES ? 2 : 1;
        Sum sums[2][ROW_TILES];
#pragma unroll
        for (int i = 0; i < tiles * ROW_TILES; ++i)
            sums[i / ROW_TILES][i % ROW_TILES] = Sum(partial.values[i % ROW_TILES][pair + i / ROW_TILES]);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if constexpr (NARROW) {
                load_matrices_transposed(words, &stage.v[at + 16 * step + lane % 16][8 * (pair + lane / 16)]);
            } else {
                const int key = at + 8 * step + lane % 4 * 2;
#pragma unroll
                for (int i = 0; i < 2 * tiles; ++i)
                    words[i] = bit_cast<u32>(stage.v[key + i % 2][8 * (pair + i / 2) + lane / 4]);
            }
#pragma unroll
            for (int n = 0; n < tiles; ++n) {
                const Right v(words + 2 * n);
#pragma unroll
                for (int m = 0; m < ROW_TILES; ++m) sums[n][m].add(left[m][step], v);
            }
        }
#pragma unroll
        for (int i = 0; i < tiles * ROW_TILES; ++i)
            sums[i / ROW_TILES][i % ROW_TILES].read(partial.values[i % ROW_TILES][pair + i / ROW_TILES]);
    }
}

// Takes in GROUPS times 16 keys. Only a single group may be at an edge.
template <int GROUPS>
__device__ __forceinline__ void attend(Partial& partial, const Inputs& in, const Stage& stage, const f32* key_mask,
                                       int first, int at) {
    f32 scores[ROW_TILES][2 * GROUPS][4];
    score<GROUPS>(scores, in, stage, at);
    apply_rules<GROUPS == 1>(scores, in, stage, key_mask, first, at);
    weigh(scores, partial);
    gather<GROUPS>(scores, partial, stage, at);
}

// Divides by the totals, and writes `count` rows by way of the warp's `tile`, 16 bytes a lane.
__device__ __forceinline__ void finish(const Partial& partial, T (*tile)[Q_PITCH], Rows out, int count, Rows v,
                                       int keys) {
    const int lane = threadIdx.x % 32;
    u32 spoilt = 0;
    __syncwarp();  // the tile held the queries
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        f32 total = partial.total[row / 2][row % 2];
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
        spoilt |= u32(total != total) << row;
        const f32 factor = share_of(total);
#pragma unroll
        for (int n = 0; n < VALUE_TILES; ++n) {
            const f32* pair = &partial.values[row / 2][n][row % 2 * 2];
            store(place_in(tile + 8 * row, lane / 4, 8 * n + lane % 4 * 2),
                  narrow<T>({pair[0] * factor, pair[1] * factor}));
        }
    }
    __syncwarp();
    if (ZERO_NAN_ROWS) {
#pragma unroll 1
        for (int row = lane / 4; spoilt && row < count; row += 8, spoilt >>= 1)
#pragma unroll 1
            for (int i = 0; spoilt & 1 && i < 2 * VALUE_TILES; ++i) {
                const int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
                *place_in(tile, row, column) = convert<T>(zeros_times(v, keys, column));
            }
        __syncwarp();
    }
    constexpr int WIDTH = VALUE_CHUNKS < 32 ? VALUE_CHUNKS : 32, AT_ONCE = 32 / WIDTH;
    const int row = lane / WIDTH, chunk = lane % WIDTH;
    if (row >= AT_ONCE) return;
    T* target = out[row] + chunk * CHUNK;
#pragma unroll
    for (int base = 0; base < WARP_QUERIES; base += AT_ONCE, target += AT_ONCE * out.stride)
#pragma unroll
        for (int skip = 0; skip < VALUE_CHUNKS; skip += WIDTH)
            if (base + row < count && chunk + skip < VALUE_CHUNKS)
                ((uint4*)target)[skip] = *(const uint4*)place_in(tile, base + row, (chunk + skip) * CHUNK);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention(PARAMETERS) {
    start_next_kernel();
    const Problem p = {ARGUMENTS};
    Shared& shared = *(Shared*)(WARPGROUPS ? swizzled_shared() : dynamic_shared());
    const int queries = p.queries;

    // Blocks of one head are neighbours, so that they find its keys and values in the L2 cache. But where later
    // queries see more keys, they go first, and the short blocks fill the gaps in the end.
    constexpr bool GROWS = RIGHT >= 0;
    const u32 heads = p.key_heads * GROUP, pairs = p.batch * heads;
    const u32 query_tiles = u32(queries + TILE_QUERIES - 1) / TILE_QUERIES;
    const u32 pair = GROWS ? blockIdx.x % pairs : blockIdx.x / query_tiles;
    const int tile_query = (GROWS ? query_tiles - 1 - blockIdx.x / pairs : blockIdx.x % query_tiles) * TILE_QUERIES;
    const u32 batch = pair / heads, head = pair % heads;
    const Rows q = p.q.rows(batch, head), k = p.k.rows(batch, head / GROUP), v = p.v.rows(batch, head / GROUP);
    const Rows out = p.out.rows(batch, head);
    const RowsOf<Bias> mask = p.mask.rows(batch, head);

    const int query_warp = threadIdx.x / 32 % QUERY_WARPS;
    const int key_warp = KEY_WARPS > 1 ? threadIdx.x / 32 / QUERY_WARPS : 0;
    const int warp_query = tile_query + query_warp * WARP_QUERIES;
    const int team_row = WARPGROUPS ? uniform(threadIdx.x / 128) * TEAM_QUERIES : query_warp * WARP_QUERIES;
    const int team_query = tile_query + team_row;
    T(*const warp_tile)[Q_PITCH] = shared.q + query_warp * WARP_QUERIES;

    Inputs in = {warp_tile, {}, DENSE_MASK ? 1 : p.mask_key_stride, {p, {}}, {p, batch, head},
                 warp_query + int(threadIdx.x % 32 / 4), queries};
    Partial partial = {};
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
        const int query = in.first_query + 8 * row;
        in.mask_rows[row / 2][row % 2] = mask[query < queries ? query : 0];
        partial.peak[row / 2][row % 2] = LOWEST;
    }

    Fetcher<HEAD_CHUNKS, THREADS, WARPGROUPS> q_rows(q, tile_query), k_rows(k, 0);
    Fetcher<VALUE_CHUNKS, THREADS, WARPGROUPS> v_rows(v, 0);
    // Never true. It keeps the assembler from putting the arithmetic above after the wait.
    if ((u64(q_rows.next) | u64(k_rows.next) | u64(v_rows.next)) == 0) return;
    wait_for_inputs();
    if (LAST_KEYS) in.sequence = Sequence(p, read_lengths(p, batch));
    const Sequence& sequence = in.sequence;
    const int begin = sequence.from(tile_query) / 16 * 16;
    const int end = sequence.until(min(tile_query + TILE_QUERIES, queries) - 1);

    k_rows.skip(begin), v_rows.skip(begin);
    const auto fetch_keys = [&](Stage& stage, int first) {
        if (first < end) {
            k_rows.fetch(stage.k, end - first), v_rows.fetch(stage.v, end - first);
            fetch_biases(stage, mask[tile_query] + first, mask.stride, queries - tile_query, end - first);
        }
        commit_copies();
    };
    // A key mask is not aligned for copy_async, so it waits in a register, one tile ahead.
    static_assert(!KEY_MASK || TILE_KEYS <= THREADS, "each key's mask needs a thread");
    const bool holds_mask = KEY_MASK && threadIdx.x < TILE_KEYS;
    Bias next_mask = {};
    const auto fetch_mask = [&](int first) {
        const int key = first + threadIdx.x;
        if (holds_mask && key < end) next_mask = mask.first[key * in.mask_key_stride];
    };

    fetch_mask(begin);
    if (begin < end) q_rows.fetch(shared.q, queries - tile_query);
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) fetch_keys(shared.stages[stage], begin + stage * TILE_KEYS);
    if (SINKS && key_warp == 0)
        EACH(i, 2 * ROW_TILES) start_with_sink(p, head, partial.peak[i / 2][i % 2], partial.total[i / 2][i % 2]);
    wait_for_copies<STAGES - 1>();

    // Some of the team's queries see the keys in the outer range, and all see those in the inner one.
    const int last_query = min(team_query + TEAM_QUERIES, queries) - 1;
    const int outer_from = sequence.from(team_query);
    const int outer_until = team_query < queries ? sequence.until(last_query) : 0;
    const int inner_from = sequence.from(last_query), inner_until = sequence.until(team_query);
#pragma unroll 1
    for (u32 tile = 0; begin + int(tile * TILE_KEYS) < end; ++tile) {
        const int first = begin + tile * TILE_KEYS;
        f32* key_mask = shared.key_mask[tile % 2];
        if (holds_mask) key_mask[threadIdx.x] = convert<f32>(next_mask);
        if (tile) wait_for_copies<STAGES - 2>();
        if constexpr (WARPGROUPS && NARROW) publish_tiles();
        __syncthreads();  // this tile has arrived, and no warp still reads the one before
        const auto fetch_ahead = [&] {
            fetch_mask(first + TILE_KEYS);
            if (tile) fetch_keys(shared.stages[(tile - 1) % STAGES], first + (STAGES - 1) * TILE_KEYS);
        };
        Stage& stage = shared.stages[tile % STAGES];
        prepare(shared, stage);
        const int start = key_warp * WARP_KEYS;
        const bool edge = first + start + WARP_KEYS > inner_until || (LEFT >= 0 && first + start < inner_from);
        if constexpr (WARPGROUPS) {
            // Lengths are often a little over a round number, so the last stage has narrower products.
            constexpr int FEW = (KEY_GROUPS + 3) / 4, SOME = KEY_GROUPS / 2 + 1;
            const int seen = uniform(LEFT < 0 || first + TILE_KEYS > outer_from ? outer_until - first : 0);
            if (seen > 16 * SOME) attend_together<KEY_GROUPS>(partial, in, shared, team_row, stage, key_mask, first, edge, fetch_ahead);
            else if (seen > 16 * FEW) attend_together<SOME>(partial, in, shared, team_row, stage, key_mask, first, true, fetch_ahead);
            else if (seen > 0) attend_together<FEW>(partial, in, shared, team_row, stage, key_mask, first, true, fetch_ahead);
            else fetch_ahead();
            continue;
        }
        fetch_ahead();
        if (KEY_GROUPS > 1 && !edge && team_query < queries) {
            attend<KEY_GROUPS>(partial, in, stage, key_mask, first, start);
        } else {
#pragma unroll 1
            for (int at = start; at < start + WARP_KEYS && first + at < outer_until; at += 16)
                if (LEFT < 0 || first + at + 16 > outer_from) attend<1>(partial, in, stage, key_mask, first, at);
        }
    }

    if (KEY_WARPS > 1) {
        __syncthreads();  // the partials overwrite the stages
        if (key_warp) shared.partials[threadIdx.x - 32 * QUERY_WARPS] = partial;
        __syncthreads();
        if (key_warp) return;
#pragma unroll
        for (int other = 0; other < KEY_WARPS - 1; ++other)
            merge(partial, shared.partials[threadIdx.x + other * 32 * QUERY_WARPS]);
    }
    const int count = min(WARP_QUERIES, queries - warp_query);
    if (count > 0) finish(partial, warp_tile, {out[warp_query], out.stride}, count, v, sequence.keys);
}
