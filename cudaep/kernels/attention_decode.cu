// Attention for a few queries over many keys, with the new tokens' norm, rotation and append inside.
//
// A block takes eight rows of queries that share a key head, and one split of that head's keys. Each warp
// streams its own tiles of keys through its own shared memory, so the loop has no barrier. Where there are
// several splits, they are combined in a fixed order: within their cluster if that holds them all, and otherwise by the
// block that finishes last.
//
// The scores are q k^T with the upper eight rows unused: a lane has row lane / 4. They then lie as the right
// operand of v^T weights^T needs them, which wastes nothing: there a lane has rows 2 * (lane % 4) and the next.

#include "attention_parts.cuh"
#include "attention_rotary.cuh"

constexpr int ROWS = 8, THREADS = 32 * WARPS, TILE_KEYS = 16 * KEY_GROUPS, TEAMS = THREADS / ROW_TEAM;
constexpr int STRIDE = WARPS * TILE_KEYS;  // from one of a warp's tiles to its next
constexpr int K_PITCH = ODD_PITCH<HEAD_CHUNKS>, V_PITCH = 16 * VALUE_TILES + CHUNK;

template <int KEYS>
struct Stage {
    T k[KEYS][K_PITCH];
    T v[KEYS][V_PITCH];
};

union WarpShare {
    Stage<TILE_KEYS> stages[STAGES];
    Part parts[ROWS];
};

struct Shared {
    WarpShare warps[WARPS];
    T q[ROWS][K_PITCH];
    Stage<16> fresh;  // the new tokens, which no block reads from the cache
    Inbox inbox;
    bool is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attention_decode.py counts shared memory differently");

// The keys that a block reads from memory. They follow from the sequence's length, and never from the capacity.
struct Split {
    int first, end, count;
    u32 inverse;  // of the count, in 256ths: enough to divide numbers below 16 by a cluster's

    __device__ __forceinline__ Split(const Problem& p, const Sequence& sequence, u32 index, u32 most, u32 cluster) {
        const int low = sequence.from(0), high = CACHED ? sequence.offset : sequence.until(p.queries - 1);
        const u32 keys = max(high - low, 0), work = keys + (CACHED ? TILE_KEYS : 0);  // new keys take a warp's turn
        const u32 useful = cluster > 1 && work <= cluster * NEAR_KEYS ? cluster : work <= UNSPLIT_KEYS ? 1 : most;
        const u32 wanted = max(min(useful, (work + STRIDE - 1) / STRIDE), 1u);
        const u32 share = max((work + wanted * TILE_KEYS - 1) / (wanted * TILE_KEYS), 1u) * TILE_KEYS;
        count = max((work + share - 1) / share, 1u);
        inverse = 256 / count + 1;
        first = low + min(index * share, keys), end = low + min((index + 1) * share, keys);
    }
};

// One warp's softmax over the keys that it has seen so far.
struct Softmax {
    u32 q[DEPTH_STEPS][2];
    const Bias* mask;
    i64 mask_stride;
    Choices choices;
    int query, from, until;
    f32 peak, total;  // the total is of this lane's keys alone
    f32 values[VALUE_TILES][4];

    // The row and chunk that this lane names to load_matrices, in 16 keys by two chunks.
    __device__ static int matrix_key() { return threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8; }
    __device__ static int matrix_chunk() { return threadIdx.x / 8 % 2; }

    template <int KEYS>
    __device__ __forceinline__ void read_biases(f32 (&biases)[KEYS / 4], int first, int end) const {
        EACH(i, KEYS / 4) {
            const int key = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            biases[i] = MASKED && key < end ? convert<f32>(mask[key * mask_stride]) : 0;
        }
    }

    // Turns the biases into the keys' weights, and brings what was summed before to the new peak.
    template <int KEYS>
    __device__ __forceinline__ void weigh(f32 (&weights)[KEYS / 4], const T (&k)[KEYS][K_PITCH], int first, int end) {
        Sum sums[KEYS / 8];
        EACH(step, DEPTH_STEPS) {
            u32 words[4] = {q[step][0], 0, q[step][1], 0};
            const Left left(words);
            EACH(group, KEYS / 16) {
                load_matrices(words, &k[16 * group + matrix_key()][(2 * step + matrix_chunk()) * CHUNK]);
                EACH(i, 2) sums[2 * group + i].add(left, Right(words + 2 * i));
            }
        }
        const int lane = threadIdx.x % 32, limit = min(until, end);
        f32 highest = peak;
        EACH(n, KEYS / 8) {
            f32 products[4];
            sums[n].read(products);
            EACH(i, 2) {
                const int key = first + 8 * n + lane % 4 * 2 + i;
                f32& score = weights[2 * n + i];
                const bool visible = key < limit && (LEFT < 0 || key >= from);
                score = score_of(products[i], score, visible, visible && choices.fills(query, key));
                highest = fmax(highest, score);
            }
        }
        highest = fmax(highest, shuffle_xor(highest, 1));
        highest = fmax(highest, shuffle_xor(highest, 2));
        const f32 fade = fast_exp2((peak - highest) * RATE);
        peak = highest, total *= fade;
        EACH(i, KEYS / 4) total += weights[i] = fast_exp2((weights[i] - peak) * RATE);
        EACH(i, 2) {
            const f32 row_fade = shuffle_xor(fade, lane ^ (lane % 4 * 2 + i) * 4);
            EACH(n, 2 * VALUE_TILES) values[n / 2][n % 2 * 2 + i] *= row_fade;
        }
    }

    // TF32 takes a lane's two keys as depths t and t + 4: v's rows are read to match.
    template <int KEYS>
    __device__ __forceinline__ void gather(const f32 (&weights)[KEYS / 4], const T (&v)[KEYS][V_PITCH]) {
        constexpr int STEPS = NARROW ? KEYS / 16 : KEYS / 8;
        u32 words[4];
        Right right[STEPS];
        EACH(step, STEPS) {
            EACH(i, 2) {
                if constexpr (NARROW)
                    words[i] = bit_cast<u32>(narrow<T>({weights[4 * step + 2 * i], weights[4 * step + 2 * i + 1]}));
                else
                    words[i] = bit_cast<u32>(weights[2 * step + i]);
            }
            right[step] = Right(words);
        }
        EACH(n, VALUE_TILES) {
            Sum sum(values[n]);
            EACH(step, STEPS) {
                if constexpr (NARROW) {
                    load_matrices_transposed(words, &v[16 * step + matrix_key()][16 * n + 8 * matrix_chunk()]);
                } else {
                    const int key = 8 * step + threadIdx.x % 4 * 2, column = 16 * n + threadIdx.x % 32 / 4;
                    EACH(i, 4) words[i] = bit_cast<u32>(v[key + i / 2][column + i % 2 * 8]);
                }
                sum.add(Left(words), right[step]);
            }
            sum.read(values[n]);
        }
    }

    __device__ __forceinline__ void write(Part (&parts)[ROWS]) {
        const int lane = threadIdx.x % 32;
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
        if (lane % 4 == 0) store(&parts[lane / 4].peak, Pack<f32, 2>{peak, total});
        EACH(n, VALUE_TILES)
            EACH(i, 4) parts[lane % 4 * 2 + i % 2].values[16 * n + i / 2 * 8 + lane / 4] = values[n][i];
    }
};

// Asks for the first keys or values of a split to be brought into the L2 cache.
template <int SIZE>
__device__ __forceinline__ void warm(Rows rows, Split split) {
    constexpr int LINE = 128 / sizeof(T), LINES = (SIZE + LINE - 1) / LINE;
    const u32 lines = min(split.end - split.first, PREFETCHED_KEYS) * LINES;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < lines; i += THREADS) prefetch_line(rows[split.first + i / LINES] + i % LINES * LINE);
}

// `parts` has room for each block's rows. `arrivals` has a zero for each block of one split, and is left so.
//
// A kernel with a cache starts the next only after its own wait, unless it is `settled`: it follows such a kernel, and
// its lengths and its cache have not been written since. Then it reads those while its predecessor runs.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
attention_decode(PARAMETERS, i64 settled, i64 cluster, i64 most_splits, Part* parts, u32* arrivals) {
    if (settled || !CACHED) start_next_kernel();
    const Problem p = {ARGUMENTS};
    Shared& shared = *(Shared*)dynamic_shared();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, queries = p.queries;

    // The first clusters of all heads come first, since the others may have nothing to do.
    const u32 row_tiles = (queries * GROUP + ROWS - 1) / ROWS, units = u32(p.batch) * u32(p.key_heads) * row_tiles;
    const u32 group = blockIdx.x / u32(cluster), index = group / units * u32(cluster) + blockIdx.x % u32(cluster);
    const u32 unit = group % units, first_row = unit % row_tiles * ROWS;
    const i64 batch = unit / row_tiles / u32(p.key_heads), key_head = unit / row_tiles % u32(p.key_heads);
    const int rows = min(queries * GROUP - int(first_row), ROWS);
    const auto token_of = [&](int row) { return int((first_row + row) / GROUP); };
    const auto head_of = [&](int row) { return key_head * GROUP + (first_row + row) % GROUP; };
    const Rows k = p.k.rows(batch, key_head), v = p.v.rows(batch, key_head);

    constexpr int ZEROED = (sizeof(shared.q) + (CACHED ? sizeof(shared.fresh) : 0)) / 16;
#pragma unroll 1
    for (int i = threadIdx.x; i < ZEROED; i += THREADS) ((uint4*)((u8*)&shared + sizeof(shared.warps)))[i] = uint4{};
    if (cluster > 1) shared.inbox.open();
    __syncthreads();

    // Whatever can be done before the wait is, since all after it delays the next kernel.
    if ((LAST_KEYS || COUNTS) && !settled) wait_for_inputs();
    const Lengths lengths = settled ? read_lengths<volatile i32>(p, batch) : read_lengths(p, batch);
    const Sequence sequence(p, lengths);
    const Split split(p, sequence, index, most_splits, cluster);
    if (index >= split.count) return;

    WarpShare& mine = shared.warps[warp];
    const int start = split.first + warp * TILE_KEYS;
    Fetcher<HEAD_CHUNKS, 32> k_rows(k, start);
    Fetcher<VALUE_CHUNKS, 32> v_rows(v, start);
    const auto fetch = [&](auto& fetcher, auto& tile, int first) {
        if (first < split.end) fetcher.fetch(tile, split.end - first, STRIDE);
        commit_copies();
    };

    // The rows to finish are the block's queries, and in the last split each new token's key and value.
    Slice slice;
    int job = threadIdx.x / ROW_TEAM;
    const auto find_slice = [&] {
        const int token = job < ROWS ? token_of(job) : (job - ROWS) / 2;
        const bool is_new = CACHED && job >= ROWS && index + 1 == split.count && token < sequence.count;
        const Kind kind = job < rows ? Kind::QUERY : !is_new ? Kind::NONE : job % 2 ? Kind::VALUE : Kind::KEY;
        slice.find(p, sequence, kind, batch, job < ROWS ? head_of(job) : key_head, token);
    };
    find_slice();
    if (ROTARY && !POSITIONS) prefetch_line(p.cos + slice.angle), prefetch_line(p.sin + slice.angle);
    if (!settled) {
        if (!LAST_KEYS) warm<HEAD_SIZE>(k, split), warm<VALUE_SIZE>(v, split);
        wait_for_inputs();
        if (CACHED) start_next_kernel();
    }
    EACH(i, STAGES) {
        fetch(k_rows, mine.stages[i].k, start + i * STRIDE);
        fetch(v_rows, mine.stages[i].v, start + i * STRIDE);
    }
    // Never true. It keeps the assembler from putting the arithmetic above after the wait.
    if (u64(slice.row + slice.other) == 0) return;
    wait_for_inputs();
    slice.read(p);
    if (CACHED && sequence.keys == 0 && threadIdx.x == 0) report_misfit(p, lengths);

    const int row = lane / 4 < rows ? lane / 4 : 0;
    const int query = token_of(row);
    Softmax softmax = {{}, p.mask.rows(batch, head_of(row))[query], DENSE_MASK ? 1 : p.mask_key_stride,
                       {p, batch, head_of(row)}, query, sequence.from(query), sequence.until(query), LOWEST, 0, {}};
    if (SINKS && index == 0 && warp == 0) start_with_sink(p, head_of(row), softmax.peak, softmax.total);

    const bool has_fresh = CACHED && index + 1 == split.count;
#pragma unroll 1
    for (const int jobs = ROWS + (has_fresh ? 2 * sequence.count : 0); job - lane / ROW_TEAM < jobs;) {
        const auto result = slice.finished(p);
        const int token = (job - ROWS) / 2;
        if (slice.exists()) {
            T* row = job < ROWS ? shared.q[job] : job % 2 ? shared.fresh.v[token] : shared.fresh.k[token];
            store((u32*)(row + slice.column), result);
            if (CACHED && job >= ROWS && first_row == 0)
                store((u32*)((job % 2 ? v : k)[sequence.offset + token] + slice.column), result);
        }
        if ((job += TEAMS) - lane / ROW_TEAM < jobs) find_slice(), slice.read(p);
    }
    __syncthreads();
    EACH(i, 2 * DEPTH_STEPS) softmax.q[i / 2][i % 2] = ((const u32*)shared.q[lane / 4])[4 * i + lane % 4];

    // The new keys are here before the old ones, and the last warp has the fewest of those.
    if (has_fresh && warp == WARPS - 1) {
        f32 weights[4];
        softmax.read_biases<16>(weights, sequence.offset, sequence.keys);
        softmax.weigh(weights, shared.fresh.k, sequence.offset, sequence.keys);
        softmax.gather(weights, shared.fresh.v);
    }
#pragma unroll 1
    for (int first = start, turn = 0; first < split.end; first += STRIDE, turn = turn + 1 < STAGES ? turn + 1 : 0) {
        Stage<TILE_KEYS>& stage = mine.stages[turn];
        f32 weights[TILE_KEYS / 4];
        softmax.read_biases<TILE_KEYS>(weights, first, split.end);
        wait_for_copies<2 * STAGES - 1>();
        __syncwarp();
        softmax.weigh(weights, stage.k, first, split.end);
        __syncwarp();
        fetch(k_rows, stage.k, first + STAGES * STRIDE);
        wait_for_copies<2 * STAGES - 1>();
        __syncwarp();
        softmax.gather(weights, stage.v);
        __syncwarp();
        fetch(v_rows, stage.v, first + STAGES * STRIDE);
    }
    softmax.write(mine.parts);
    __syncthreads();

    constexpr int QUARTETS = VALUE_SIZE / 4;
    const u32 first_part = unit * u32(most_splits), count = split.count;
    const bool near = HAS_INBOX && count > 1 && count <= cluster;
    const auto finish = [&](const Combined& combined, int row, int column) {
        const f32 share = share_of(combined.total);
        f32 result[4];
        EACH(i, 4) result[i] = combined.values.v[i] * share;
        if (ZERO_NAN_ROWS && share != share) EACH(i, 4) result[i] = zeros_times(v, sequence.keys, column + i);
        store(p.out.rows(batch, head_of(row))[token_of(row)] + column, narrow<T>(result));
    };
    if (near) shared.inbox.wait_until_all_are_open();
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * QUARTETS; item += THREADS) {
        const int row = u32(item) / QUARTETS, column = u32(item) % QUARTETS * 4;
        Combined combined;
        combined.add<WARPS>(&shared.warps[0].parts[row], sizeof(WarpShare), WARPS, column);
        if (count == 1) {
            finish(combined, row, column);
        } else if (near) {
            const u32 turn = row * split.inverse >> 8;
            shared.inbox.send(row - turn * count, turn * count + index, column, combined.values, combined.peak, combined.total);
        } else {
            Part& part = parts[(first_part + index) * ROWS + row];
            store(part.values + column, combined.values);
            if (column == 0) store(&part.peak, Pack<f32, 2>{combined.peak, combined.total});
        }
    }
    if (count == 1) return;

    if (near) {
        const u32 own_rows = (rows - index + count - 1) * split.inverse >> 8;
        if (threadIdx.x < own_rows * QUARTETS) shared.inbox.receive(own_rows * count);
#pragma unroll 1
        for (u32 item = threadIdx.x; item < own_rows * QUARTETS; item += THREADS) {
            const u32 turn = item / QUARTETS, column = item % QUARTETS * 4;
            Combined combined;
            combined.add<MOST_CLUSTER>(shared.inbox.parts + turn * count, sizeof(Part), count, column);
            finish(combined, turn * count + index, column);
        }
        return;
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.is_last = arrives_last(arrivals + unit, count);
    __syncthreads();
    if (!shared.is_last) return;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * QUARTETS; item += THREADS) {
        const int row = u32(item) / QUARTETS, column = u32(item) % QUARTETS * 4;
        Combined combined;
#pragma unroll 1
        for (u32 done = 0; done < count; done += 16)
            combined.add<16>(parts + (first_part + done) * ROWS + row, ROWS * sizeof(Part), count - done, column);
        finish(combined, row, column);
    }
}
