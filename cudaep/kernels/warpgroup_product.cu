// sums[tokens, FEATURES] = x[tokens, DEPTH] * w[FEATURES, DEPTH]^T on sm_90, for narrow floats and any number of tokens.
// Weights are the left operand of wgmma, which may be in registers. So raw, PACKED and quantized ones differ only in how
// they get there, and raw and packed give the same bits.
//
// A block stays for a whole launch, and takes one tile after another: 128 rows of w, half from each of two PARTS, by up
// to TOKENS tokens. Its twelve warps have four roles. Two warpgroups multiply. One warp fills a ring with weights, and
// starts on that while the previous kernel runs. One fills it with tokens, for all CLUSTER blocks. Two finish a tile
// while the next one is multiplied. Weights are the first to leave the L2 cache, which so keeps this long code.

#include "copy_engine.cuh"
#include "meeting.cuh"
#include "wgmma.cuh"

constexpr int TOGETHER = SHARERS<CLUSTER>, ROWS = 128, TILE_FEATURES = ROWS / PARTS, STEP = 64 * RUNS, STEPS = DEPTH / STEP;
constexpr int THREADS = 384, MULTIPLIERS = 256, FINISHERS = 64, BOX_TOKENS = 32, MOST_SLOTS = 16;
constexpr int LEAST_STEPS = 4 / RUNS;  // of a block that shares the depth with others
constexpr u32 FEATURE_TILES = (FEATURES + TILE_FEATURES * TOGETHER - 1) / (TILE_FEATURES * TOGETHER);

// A slot of the ring has a step of the depth, in RUNS of 64: the tokens, the weights, and the words that say how to decode them.
constexpr int WEIGHT_BYTES = PACKED ? ROWS / TILE_ROWS * TILE_BYTES : ROWS * STEP * BITS / 8;
constexpr int words_of(int bits) { return (bits * ((STEP + BLOCK - 1) / BLOCK) + 31) / 32; }
constexpr int SCALE_WORDS = words_of(16), ZERO_WORDS = words_of(ZERO_BITS);  // of a row
constexpr int NOTE_BYTES = PACKED ? ROWS / TILE_ROWS * 8 : !QUANTIZED ? 0 : ROWS * 4 * (SCALE_WORDS + ZERO_WORDS);
static_assert(!QUANTIZED || (BITS >= 4 && BLOCK >= 32), "many_tokens.cu has the other formats");

struct Shared {
    Phases filled[MOST_SLOTS], emptied[MOST_SLOTS], staged, finished;
    u32 own_slices, may_add, unread[FINISHERS];
};
constexpr u32 ROOM = SHARED_BYTES - sizeof(Shared);
using Grid = Clusters<TOGETHER>;
using Sums = f32[TOKENS / 8][4];
using Lefts = u32[4 * RUNS][4];
using Staged = T[ROWS];  // a token's sums

struct Tile {
    int feature, token, tokens, first_step, steps;
    int split;  // -1 for a tile that has the whole depth

    __device__ u32 eights() const { return (tokens + 7) / 8; }
    __device__ Tile slice(u32 number, u32 slices) const {
        const int first = eights() * number / slices * 8, end = eights() * (number + 1) / slices * 8;
        return {feature, token + first, min(end, tokens) - first, first_step, steps, split};
    }
};

// Each width is a loop of its own, which costs time to compile.
constexpr bool is_width(u32 width) { return width <= TOKENS && width != 224 && (width != 32 || TOKENS <= 128); }
constexpr int narrower(int width) { return width == 32 ? 0 : is_width(width - 32) ? width - 32 : narrower(width - 32); }

// Which tiles a block takes. Those of the last round, which would leave multiprocessors idle, are split along the depth.
struct Division {
    u32 tokens, width, token_tiles, rounds, left_over, splits;

    __device__ Division(u32 all, u32 choice) : tokens(all), width(choice % 8 * 32 + 32), token_tiles((tokens + width - 1) / width) {
        rounds = token_tiles * FEATURE_TILES / Grid::count(), left_over = token_tiles * FEATURE_TILES % Grid::count();
        const u32 most = min(1u << choice / 8, u32(STEPS / LEAST_STEPS));
        splits = max(min(Grid::count() / max(left_over, 1u), most), 1u);
    }

    // In nanoseconds, as measured. What the weights take to arrive is the same for every choice.
    __device__ f32 cost() const {
        const f32 whole = DEPTH / 64 * (250 + 1.5f * width), adding = 2400 + 12 * width + 150 * splits;
        return rounds * (whole + 300) + (left_over ? whole / splits + (splits > 1) * adding : 0) + 8 * width;
    }

    // Each lane weighs one choice.
    __device__ static Division cheapest(u32 tokens) {
        const u32 lane = threadIdx.x % 32;
        const Division own(tokens, lane);
        u32 best = is_width(own.width) && own.width < tokens + 64 ? bit_cast<u32>(own.cost()) / 32 * 32 + lane : ~0u;
#pragma unroll
        for (int mask = 1; mask < 32; mask *= 2) best = min(best, shuffle_xor(best, mask));
        return Division(tokens, uniform(best % 32));
    }

    __device__ u32 count() const { return rounds + (Grid::own() < left_over * splits); }

    // Tiles that run together share both weights and tokens in the L2 cache: a band has 8 tiles of tokens.
    __device__ Tile operator[](u32 round) const {
        const u32 parts = round < rounds ? 1 : splits, split = Grid::own() % parts, number = round * Grid::count() + Grid::own() / parts;
        const u32 band = number / (8 * FEATURE_TILES), in_band = number % (8 * FEATURE_TILES), across = min(token_tiles - 8 * band, 8u);
        const int first = STEPS * split / parts, end = STEPS * (split + 1) / parts;
        const u32 token = (8 * band + in_band % across) * width;
        return {int(in_band / across * TOGETHER + blockIdx.x % TOGETHER) * TILE_FEATURES, int(token),
                int(min(tokens - token, width)), first, end - first, parts > 1 ? int(split) : -1};
    }
};

// Shared memory has the slots, a tile's sums on their way out, the slots' notes, and at its end `Shared`.
// A block's last tile takes the slots for its sums.
struct Ring {
    u32 width, staged_bytes, slots, slot = 0, lap = 0;

    __device__ explicit Ring(const Division& tiles) : width(tiles.width), staged_bytes(tiles.count() > 1 ? width * sizeof(Staged) : 0) {
        slots = min((ROOM - staged_bytes) / (pitch() + NOTE_BYTES), u32(MOST_SLOTS));
    }

    __device__ static Shared& shared() { return ((Shared*)(swizzled_shared() + SHARED_BYTES))[-1]; }
    __device__ u32 pitch() const { return 2 * STEP * width + WEIGHT_BYTES; }
    __device__ u8* weights() const { return swizzled_shared() + slot * pitch(); }
    __device__ auto tokens(u32 run) const { return (T(*)[64])(weights() + WEIGHT_BYTES) + run * width; }
    __device__ Staged* staged() const { return (Staged*)(swizzled_shared() + slots * pitch()); }
    __device__ u32* notes() const { return (u32*)((u8*)staged() + staged_bytes) + slot * (NOTE_BYTES / 4); }
    __device__ Phases& filled() const { return shared().filled[slot]; }
    __device__ Phases& emptied() const { return shared().emptied[slot]; }
    __device__ void advance() {
        if (++slot == slots) slot = 0, ++lap;
    }

    // For the warps that fill it. They keep the block alive for its cluster's last arrivals.
    template <class Fill> __device__ __forceinline__ void fill(const Division& tiles, Fill step) {
        for (u32 round = 0; round < tiles.count(); ++round) {
            const Tile tile = tiles[round];
#pragma unroll 1
            for (int i = 0; i < tile.steps; ++i, advance()) {
                emptied().wait(lap + 1);
                step(tile, tile.first_step + i);
            }
        }
        for (u32 i = 0; TOGETHER > 1 && i < slots; ++i, advance()) emptied().wait(lap + 1);
    }
};

// Of w, for a row of a tile. Spare rows repeat some others.
__device__ __forceinline__ u32 row_of(const Tile& tile, u32 row) {
    return min(row / TILE_FEATURES * FEATURES + tile.feature + row % TILE_FEATURES, u32(PARTS * FEATURES - 1));
}

__device__ __forceinline__ const TileHeader* header_of(Planes w, const Tile& tile, u32 warp, u32 step) {
    return (const TileHeader*)w.scales + row_of(tile, warp * TILE_ROWS) / TILE_ROWS * STEPS + step;
}

constexpr int NOTE_LANES = PACKED ? 16 : QUANTIZED ? 32 : 0;

__device__ __forceinline__ void fetch_weights(const Ring& ring, const TensorMap& codes, Planes w, const Tile& tile, u32 step) {
    const u32 lane = threadIdx.x % 32, block = STEP * step / BLOCK;
    if (lane == 0) {
        ring.filled().arrive_expecting(WEIGHT_BYTES);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            u8* target = ring.weights() + part * WEIGHT_BYTES / PARTS;
            const int row = part * FEATURES + tile.feature;
            if (PACKED) copy_box<1, true>(target, ring.filled(), codes, row / TILE_ROWS, step * (TILE_BYTES / 128), 0);
            else copy_box<1, true>(target, ring.filled(), codes, row, step * (STEP * BITS / 8));
        }
    }
    if (lane >= NOTE_LANES) return;
    if (PACKED) copy_word_async(ring.notes() + lane, (const u32*)header_of(w, tile, lane / 2, step) + lane % 2, true);
    const auto fetch_notes = [&](u32* notes, const u8* plane, u32 pitch, u32 bits, u32 words) {
#pragma unroll
        for (u32 i = lane; i < ROWS * words; i += 32)
            copy_word_async(notes + i, plane + i64(row_of(tile, i / words)) * pitch + (block * bits / 32 + i % words) * 4, true);
    };
    if (QUANTIZED) fetch_notes(ring.notes(), w.scales, SCALE_ROW, 16, SCALE_WORDS);
    if (ZERO_BITS) fetch_notes(ring.notes() + ROWS * SCALE_WORDS, w.zeros, ZERO_ROW, ZERO_BITS, ZERO_WORDS);
    ring.filled().arrive_after_copies();
}

// A warp that has to read the pool holds up its whole cluster, so a tile's escapes are brought into the L1 cache first.
__device__ __forceinline__ void touch_escapes(Planes w, const Tile& tile) {
    constexpr int BATCH = ROWS / TILE_ROWS;
#pragma unroll 1
    for (int step = threadIdx.x % FINISHERS; PACKED && step < tile.steps; step += FINISHERS) {
        TileHeader headers[BATCH];
        EACH(i, BATCH) headers[i] = *header_of(w, tile, i, tile.first_step + step);
        u32 escapes[BATCH], all = 0;
        EACH(i, BATCH) escapes[i] = headers[i].escape & ESCAPE_MORE ? ((const u32*)w.zeros)[headers[i].next] : 0;
        EACH(i, BATCH) all |= escapes[i];
        Ring::shared().unread[threadIdx.x % FINISHERS] = all;  // or the loads would be dropped
    }
}

// One pair of the eight codes in these words, which are the same word for 4 bits.
__device__ __forceinline__ u32 neighbours(const Scaling& scaling, u32 first, u32 last, u32 pair) {
    if (BITS == 8) return scaling(__byte_perm(first, last, pair * 0x202 + 0x100)).v[0];
    if (!detail::same<T, f16> || ZERO_BITS > BITS) return scaling(__byte_perm(first, first >> 4, pair * 0x101 + 0x400)).v[0];
    return scaling.pair(__byte_perm(first, 0, pair * 0x101), false, true);
}

// A warp's 16 rows of a step, as the left operands of its products.
__device__ __forceinline__ void expand(Lefts& lefts, const Ring& ring, Planes w, u32 step) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if constexpr (PACKED) {
        // Read like this, a row's four lanes transpose their words, which puts the depth in the order of the tokens.
        LaneCodes codes;
        const u32 byte = warp * TILE_BYTES + lane % 8 * 64 + lane / 8 * 16;
#pragma unroll
        for (int run = 0; run < 3; ++run) {
            const u32 at = byte + 512 * run;
            load_matrices(codes.runs[run].v, ring.weights() + (at ^ (at >> 3 & 0x70)));
        }
        const auto words = decode_lane<T, true>(codes, bit_cast<TileHeader>(load<2>(ring.notes() + 2 * warp)), (const u32*)w.zeros);
#pragma unroll
        for (int i = 0; i < 16; ++i) lefts[i % 8 / 2][i % 2 * 2 + i / 8] = words.v[i];
    } else if constexpr (QUANTIZED) {
        // Of 16 bytes, a lane has a quarter: two codes of every eight.
        constexpr int PITCH = STEP * BITS / 8, ZEROS = ZERO_BITS ? 32 * ZERO_WORDS / ZERO_BITS : 1;
        const u32 at = PITCH * (16 * warp + lane / 4), swizzled = at ^ (at >> 3 & (PITCH - 16));
        EACH(i, BITS * RUNS) {
            const u32 row = 16 * warp + i % 2 * 8 + lane / 4, column = i / 2 * CHUNK, block = (STEP * step + column) / BLOCK;
            const auto words = load<4>((const u32*)(ring.weights() + (swizzled ^ i / 2 * 16) + i % 2 * 8 * PITCH));
            const u32 *scales = ring.notes() + row * SCALE_WORDS, *zeros = ring.notes() + ROWS * SCALE_WORDS + row * ZERO_WORDS;
            Scaling scaling((const u8*)scales, block % (2 * SCALE_WORDS), (const u8*)zeros, block % ZEROS);
            scaling.zero += blockIdx.x >> 30;  // which is 0. Of two constants, the assembler would load one again for each use
            EACH(j, X_WORDS)
                lefts[column / 16 + j / 2][j % 2 * 2 + i % 2] = neighbours(scaling, words.v[j * BITS / 4], words.v[(j + 1) * BITS / 4 - 1], lane % 4);
        }
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            load_matrices(lefts[i], place_in((T(*)[64])ring.weights(), 16 * warp + lane % 16, 16 * i + lane / 16 * 8));
    }
}

// A step's products run while the next one's weights are expanded, if they are long and there are registers for that.
template <int WIDTH>
__device__ __forceinline__ void multiply(Sums& all_sums, Ring& ring, Planes w, const Tile& tile) {
    if constexpr (narrower(WIDTH) > 0)
        if (ring.width < WIDTH) return multiply<narrower(WIDTH)>(all_sums, ring, w, tile);
    constexpr int SETS = TOKENS > 128 || (TOKENS > 64 && WIDTH < 128) ? 2 : 1;
    auto& sums = prefix<WIDTH / 8>(all_sums);
    Lefts lefts[SETS];
    const auto take = [&](int turn, int step) { ring.filled().wait(ring.lap), expand(lefts[turn], ring, w, tile.first_step + step); };
    if (SETS > 1) take(0, 0);
#pragma unroll 1
    for (int done = 0; done < tile.steps; done += SETS) {
        EACH(turn, SETS) {
            const int step = done + turn;
            if (turn && step == tile.steps) break;
            if (SETS == 1) take(0, step);
            const Descriptor x(ring.tokens(0));
            open_products(lefts[turn]);
            EACH(i, 4 * RUNS) start_product<T, true>(sums, lefts[turn][i], x.at(i / 4 * WIDTH, i % 4 * 16));
            commit_products();
            Phases& emptied = ring.emptied();
            if (SETS == 1 || step + 1 < tile.steps) ring.advance();
            // The last step takes itself again. Under a condition, the assembler would serialize the products.
            if (SETS > 1) take((turn + 1) % SETS, step + 1);
            wait_for_products(sums);
            arrive_as_warp<TOGETHER>(emptied);
        }
    }
    if (SETS > 1) ring.advance();
}

// Calls `visit` for each 8 tokens that the tile has.
template <class Visit> __device__ __forceinline__ void each_eight(const Tile& tile, Visit visit) {
#pragma unroll
    for (int n = 0; n < TOKENS / 8; ++n) {
        if (n % 4 == 0 && 8 * n >= tile.tokens) break;
        if (8 * n < tile.tokens) visit(n);
    }
}

using Eight = Pack<f32, 4>[MULTIPLIERS];  // the sums of 8 tokens

// Adds a slice's sums from all its `splits` blocks, in the order of the depth. Those of each block are `pitch` apart.
__device__ __forceinline__ void add_splits(Sums& sums, const Tile& slice, const Eight* written, u32 pitch, u32 splits) {
    Eight* gathered = (Eight*)swizzled_shared();
    EACH(i, TOKENS / 2) sums[i / 4][i % 4] = 0;
    // By way of shared memory, as many as fit are on their way at once.
    const u32 taken = slice.eights(), fit = ROOM / sizeof(Eight) / taken;
#pragma unroll 1
    for (u32 first = 0; first < splits; first += fit) {
        const u32 count = min(splits - first, fit);
#pragma unroll 1
        for (u32 split = 0; split < count; ++split)
#pragma unroll 1
            for (u32 n = 0; n < taken; ++n)
                copy_async(gathered[split * taken + n] + threadIdx.x, written[(first + split) * pitch + n] + threadIdx.x, true);
        commit_copies();
        wait_for_copies<0>();
#pragma unroll 1
        for (u32 split = 0; split < count; ++split)
            each_eight(slice, [&](int n) {
                const auto more = load<4>(gathered[split * taken + n][threadIdx.x].v);
                EACH(i, 4) sums[n][i] += more.v[i];
            });
    }
}

__device__ __forceinline__ T* staged_at(Staged* staged, u32 token, u32 row) { return staged[token] + (row ^ token % 8 * 8); }

__device__ __forceinline__ void stage(const Sums& sums, Staged* staged, const Tile& tile) {
    const u32 lane = threadIdx.x % 32;
    T* first = staged_at(staged, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 16 + lane / 8 % 2 * 8);
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n += 2) {
        if (n % 4 == 0 && 8 * n >= tile.tokens) break;
        f32 values[8];
        EACH(i, 8) values[i] = sums[n + i / 4][i % 4];
        store_matrices_transposed(first + 8 * n * ROWS, bit_cast<Pack<u32, 4>>(narrow<T>(values)).v);
    }
}

// Threads take runs of features in turn, and ask for each run's operands a BATCH ahead. The first are asked for before
// `ready`, which says whether there is anything to finish.
template <int THREADS, class Ready>
__device__ __forceinline__ void finish(const Epilogue& epilogue, Staged* staged, const Tile& tile, u32 thread, Ready ready) {
    constexpr u32 RUN = FEATURES % 8 ? 1 : 8, ACROSS = TILE_FEATURES / RUN, BYTES = sizeof(Epilogue::Several<RUN>);
    constexpr int BATCH = BYTES > 32 ? 1 : BYTES > 16 || TOKENS <= 128 ? 2 : 4;
    const auto fetch = [&](u32 run) {
        return epilogue.fetch<RUN>(tile.token + min(int(run / ACROSS), tile.tokens - 1), min(tile.feature + run % ACROSS * RUN, FEATURES - RUN));
    };
    Epilogue::Several<RUN> operands[BATCH];
    EACH(i, BATCH) operands[i] = fetch(thread + i * THREADS);
    if (!ready()) return;
#pragma unroll 1
    for (u32 first = 0; first < tile.tokens * ACROSS; first += BATCH * THREADS) {
        Epilogue::Several<RUN> now[BATCH];
        EACH(i, BATCH) now[i] = operands[i], operands[i] = fetch(first + thread + (BATCH + i) * THREADS);
        EACH(i, BATCH) {
            const u32 run = first + thread + i * THREADS, token = run / ACROSS, feature = run % ACROSS * RUN;
            if (token >= tile.tokens || tile.feature + feature >= FEATURES) continue;
            f32 sums[PARTS * RUN];
            EACH(part, PARTS) {
                const auto own = load<RUN>(staged_at(staged, token, part * TILE_FEATURES + feature));
                EACH(j, RUN) sums[part * RUN + j] = convert<f32>(own.v[j]);
            }
            epilogue.finish(now[i], sums, tile.token + token, tile.feature + feature);
        }
    }
}

// A block's last tile. If others share its depth, they all hand in their sums, and each finishes some of the tokens.
__device__ __forceinline__ void finish_last(const Epilogue& epilogue, Sums& sums, const Division& tiles, const Tile& tile, f32* partials, u32* arrivals) {
    Shared& shared = Ring::shared();
    const bool is_split = tile.split >= 0;
    const u32 first_block = blockIdx.x - max(tile.split, 0) * TOGETHER, eights = tiles.width / 8;
    Eight* written = (Eight*)partials + first_block * eights;
    Meeting meeting = {arrivals + first_block, tiles.splits, is_split ? min(tiles.splits, tile.eights()) : 1};
    u32 own = 1;
    if (is_split) {
        each_eight(tile, [&](int n) { store(written[tile.split * TOGETHER * eights + n][threadIdx.x].v, bit_cast<Pack<f32, 4>>(sums[n])); });
        sync_some<MULTIPLIERS>(1);
        if (threadIdx.x == 0) shared.own_slices = meeting.arrive();
        sync_some<MULTIPLIERS>(1);
        own = shared.own_slices;
    }
#pragma unroll 1
    for (u32 number = 0; own >> number; ++number) {
        if (!(own >> number & 1)) continue;
        const Tile slice = tile.slice(number, meeting.slices);
        finish<MULTIPLIERS>(epilogue, (Staged*)swizzled_shared(), slice, threadIdx.x, [&] {
            if (is_split) {
                if (threadIdx.x == 0) shared.may_add = meeting.wait(own);
                sync_some<MULTIPLIERS>(1);
                if (!shared.may_add) return false;
                add_splits(sums, slice, written + (slice.token - tile.token) / 8, TOGETHER * eights, tiles.splits);
            }
            sync_some<MULTIPLIERS>(1);
            stage(sums, (Staged*)swizzled_shared(), slice);
            sync_some<MULTIPLIERS>(1);
            return true;
        });
        EACH(i, TOKENS / 2) sums[i / 4][i % 4] = 0;  // so that they hold no registers meanwhile
    }
}

// Narrow variants are bounded as if they had more threads, which leaves registers for their neighbours' blocks.
// The box of `last_x` ends with the tokens. A slot's further rows hold anything, and reach only sums that are dropped.
// `partials` has room for a tile's sums from each block. `arrivals` has a zero for each block, and is left so.
extern "C" __global__ void __launch_bounds__(TOKENS > 128 ? THREADS : THREADS + 128, 1)
warpgroup_product(MAP_PARAMETER x, MAP_PARAMETER last_x, MAP_PARAMETER codes, i64 tokens, f32* partials, u32* arrivals,
                  const u8* scales, const u8* zeros PARAMETERS) {
    start_next_kernel();
    Shared& shared = Ring::shared();
    if (threadIdx.x < MOST_SLOTS) {
        shared.filled[threadIdx.x].begin(2 + NOTE_LANES), shared.emptied[threadIdx.x].begin(TOGETHER * MULTIPLIERS / 32);
        if (threadIdx.x == 0) shared.staged.begin(MULTIPLIERS), shared.finished.begin(FINISHERS);
        if (threadIdx.x == 0) prefetch_map(codes), prefetch_map(x), prefetch_map(last_x);
    }
    const Division tiles = Division::cheapest(tokens);
    const Planes w = {nullptr, scales, zeros};
    const u32 warp = uniform(threadIdx.x / 32), count = tiles.count();
    Ring ring(tiles);
    publish_phases<TOGETHER>();

    if (warp >= MULTIPLIERS / 32) {
        if (TOKENS > 128) give_registers<88>();
        if (warp == MULTIPLIERS / 32) {
            ring.fill(tiles, [&](const Tile& tile, u32 step) { __syncwarp(), fetch_weights(ring, codes, w, tile, step); });
        } else if (warp > MULTIPLIERS / 32 + 1) {
            if (count) touch_escapes(w, tiles[0]);
            wait_for_inputs();
            for (u32 round = 0; round + 1 < count; ++round) {
                touch_escapes(w, tiles[round + 1]);
                shared.staged.wait(round);
                finish<FINISHERS>(EPILOGUE, ring.staged(), tiles[round], threadIdx.x % FINISHERS, [] { return true; });
                shared.finished.arrive();
            }
        } else if (wait_for_inputs(); threadIdx.x % 32 == 0) {
            ring.fill(tiles, [&](const Tile& tile, u32 step) {
                ring.filled().arrive_expecting(2 * STEP * tile.tokens);
#pragma unroll 1
                for (int row = blockIdx.x % TOGETHER * BOX_TOKENS; row < tile.tokens; row += TOGETHER * BOX_TOKENS)
                    EACH(run, RUNS) copy_box<TOGETHER>(ring.tokens(run) + row, ring.filled(), row + BOX_TOKENS > tile.tokens ? last_x : x, tile.token + row, STEP * step + 64 * run);
            });
        }
    } else {
        if (TOKENS > 128) take_registers<208>();
        wait_for_inputs();
        for (u32 round = 0; round < count; ++round) {
            const Tile tile = tiles[round];
            Sums sums = {};
            multiply<TOKENS>(sums, ring, w, tile);
            shared.finished.wait(round + 1);
            if (round + 1 < count) {
                stage(sums, ring.staged(), tile);
                shared.staged.arrive();
                continue;
            }
            finish_last(EPILOGUE, sums, tiles, tile, partials, arrivals);
        }
    }
}
