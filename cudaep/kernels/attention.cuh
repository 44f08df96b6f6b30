// What the attention kernels share. attention_problem.py defines T, Bias and the constants not defined here.
#pragma once

#include "rows.cuh"
#include "wgmma.cuh"

constexpr bool NARROW = sizeof(T) == 2;

// Rows are counted in chunks of 16 bytes, and padded with zeros to the two chunks that one mma takes.
// One more chunk makes the pitch odd, which spreads any eight rows over all the banks.
constexpr int CHUNK = 16 / sizeof(T);
constexpr int HEAD_CHUNKS = HEAD_SIZE / CHUNK, VALUE_CHUNKS = VALUE_SIZE / CHUNK;
template <int CHUNKS> constexpr int PADDED = CHUNKS + CHUNKS % 2;
constexpr int DEPTH_STEPS = PADDED<HEAD_CHUNKS> / 2;
template <int CHUNKS> constexpr int ODD_PITCH = (PADDED<CHUNKS> + 1) * CHUNK;

constexpr f32 LOG2E = 1.4426950408889634f, LOWEST = -3.4028234663852886e38f;

// Only differences from the maximum are multiplied by RATE: log2(e) times a mask of LOWEST overflows.
// A scale that neither reorders the scores nor makes one overflow can wait until then too.
constexpr bool MASKED = KEY_MASK || FULL_MASK;
constexpr bool SCALE_LATE = !MASKED && !CHOICES && SOFTCAP == 0 && SCALE > 1e-9f && SCALE <= 1;
constexpr f32 RATE = SCALE_LATE ? SCALE * LOG2E : LOG2E;

using Left = LeftOperand<T, SPLIT>;
using Right = RightOperand<T, SPLIT>;
using Sum = ProductSum<T, SPLIT>;

// One head's part of a tensor.
template <class Element>
struct RowsOf {
    Element* first;
    i64 stride;
    __device__ Element* operator[](i64 row) const { return first + row * stride; }
};
using Rows = RowsOf<T>;

// Strides are in elements.
template <class Element>
struct Tensor {
    Element* base;
    i64 batch_stride, head_stride, row_stride;
    __device__ RowsOf<Element> rows(i64 batch, i64 head) const {
        return {base + batch * batch_stride + head * head_stride, row_stride};
    }
};

// Every kernel's arguments, as attention_problem.py lists and explains them.
struct Problem {
    i64 batch, key_heads, queries, keys, offset;
    Tensor<T> q, k, v, out;
    Tensor<Bias> mask;
    i64 mask_key_stride;
    bool* choices;
    i64 choice_batch_stride, choice_head_stride, choice_row_stride, choice_key_stride;
    i32 *last_keys, *counts;
    T* sinks;
    Tensor<T> new_k, new_v;
    T *q_gains, *k_gains, *cos, *sin;
    i64* positions;
    i64 table_rows;
    i64* fault;
    i64 cache_fault, table_fault;
};

// What the device knows of one sequence's length.
struct Lengths {
    i32 last_key, count;
};

// Ahead of wait_for_inputs(), a Word that is volatile keeps a stale length out of the L1 cache. Otherwise it must
// go through that cache: L2 serves one address to only two warps a nanosecond.
template <class Word = i32>
__device__ __forceinline__ Lengths read_lengths(const Problem& p, i64 batch) {
    return {LAST_KEYS ? ((Word*)p.last_keys)[batch] : 0, COUNTS ? ((Word*)p.counts)[batch] : 0};
}

// No index fits an axis of size 0.
__device__ __forceinline__ void report(const Problem& p, i64 index, i64 code) {
    checked_index(index, 0, p.fault, code);
}

__device__ __forceinline__ bool fits_cache(const Problem& p, Lengths lengths) {
    return u32(lengths.last_key) + 1 <= u32(p.keys);
}

__device__ __forceinline__ bool fits_table(const Problem& p, Lengths lengths) {
    return !ROTARY || POSITIONS || u32(lengths.last_key) + 1 <= u32(p.table_rows);
}

__device__ __forceinline__ void report_misfit(const Problem& p, Lengths lengths) {
    if (!fits_cache(p, lengths) || !fits_table(p, lengths))
        report(p, lengths.last_key, fits_cache(p, lengths) ? p.table_fault : p.cache_fault);
}

struct Sequence {
    int keys;
    int offset;  // the position of the first query. With a cache, that many keys are old
    int count;   // of the queries that are no padding

    // A cache's length that does not fit counts as 0, so that nothing is read or overwritten.
    __device__ __forceinline__ Sequence(const Problem& p, Lengths lengths) {
        keys = p.keys, offset = p.offset, count = p.queries;
        if (CACHED) {
            keys = fits_cache(p, lengths) && fits_table(p, lengths) ? lengths.last_key + 1 : 0;
            count = min(COUNTS ? min(max(lengths.count, 0), count) : count, keys);
            offset = keys - count;
        } else if (LAST_KEYS) {
            const int total = min(max(lengths.last_key, -1), 1 << 30) + 1;
            keys = min(keys, total), offset = total - count;
        }
    }

    // A query sees the keys in [from, until).
    __device__ int from(int query) const { return LEFT < 0 ? 0 : max(offset + query - LEFT, 0); }
    __device__ int until(int query) const { return RIGHT < 0 ? keys : min(offset + query + RIGHT + 1, keys); }
};

// Which scores of one head are replaced by the filler.
struct Choices {
    const bool* first;
    i64 row_stride, key_stride;

    __device__ Choices(const Problem& p, i64 batch, i64 head)
        : first(p.choices + batch * p.choice_batch_stride + head * p.choice_head_stride),
          row_stride(p.choice_row_stride), key_stride(p.choice_key_stride) {}
    __device__ bool fills(int query, int key) const {
        return CHOICES && first[query * row_stride + key * key_stride] == FILLS_IF;
    }
};

// From a product of q and k to what the softmax takes, but for a late scale.
__device__ __forceinline__ f32 score_of(f32 product, f32 bias, bool visible, bool filled) {
    const f32 hidden = bit_cast<f32>(0xff800000u);  // -inf
    if (!visible || (MASKED && ZERO_EMPTY_ROWS && bias == hidden)) return hidden;
    if (filled) return bit_cast<f32>(FILLER_BITS) + bias;
    if constexpr (SOFTCAP != 0) return fma(tanh(product * (SCALE / SOFTCAP)), SOFTCAP, bias);
    return SCALE_LATE ? product : fma(product, SCALE, bias);
}

// A sink is one more score, whose value is zero. A softmax that has seen only that has this peak and total.
__device__ __forceinline__ void start_with_sink(const Problem& p, i64 head, f32& peak, f32& total) {
    const f32 sink = convert<f32>(p.sinks[head]) * (LOG2E / RATE);
    peak = fmax(sink, LOWEST);
    total = threadIdx.x % 4 ? 0 : fast_exp2((sink - peak) * RATE);
}

// What a row's weighted values are multiplied by in the end.
__device__ __forceinline__ f32 share_of(f32 total) {
    return (ZERO_NAN_ROWS || ZERO_EMPTY_ROWS) && total == 0 ? 0 : fast_reciprocal(total);
}

// Zero weights times a column of v: zero, or NaN where a value is not finite.
__device__ __forceinline__ f32 zeros_times(Rows v, int keys, int column) {
    f32 sum = 0;
#pragma unroll 1
    for (int key = 0; key < keys; ++key) sum += 0 * convert<f32>(v[key][column]);
    return sum;
}

// How TEAM neighbouring threads copy rows to shared memory.
template <int CHUNKS, int TEAM, bool SWIZZLED = false>
struct Fetcher {
    static constexpr int MOST = SWIZZLED && CHUNKS != 16 ? 8 : PADDED<CHUNKS>;  // swizzled rows go in eights
    static constexpr int WIDTH = MOST < TEAM ? MOST : TEAM, AT_ONCE = TEAM / WIDTH;
    const T* next;  // this thread's first chunk
    i64 stride;

    __device__ static int row() { return threadIdx.x % TEAM / WIDTH; }
    __device__ static int chunk() { return threadIdx.x % TEAM % WIDTH; }

    Fetcher() = default;
    __device__ Fetcher(Rows rows, int first) : next(rows[first + row()] + chunk() * CHUNK), stride(rows.stride) {}

    __device__ void skip(int rows) { next += rows * stride; }

    // Starts copying `count` rows, and fills the rest of the tile with zeros. The next tile is `step` rows on.
    template <int ROWS, int PITCH>
    __device__ __forceinline__ void fetch(T (&tile)[ROWS][PITCH], int count, int step = ROWS) {
        static_assert(PITCH / CHUNK % 2 || AT_ONCE % 8 == 0, "rows are swizzled in eights");
        if (TEAM % WIDTH && row() >= AT_ONCE) return;
#pragma unroll
        for (int left = 0; left < PADDED<CHUNKS>; left += WIDTH) {
            const int at = chunk() + left, wanted = CHUNKS % 2 && at == CHUNKS ? 0 : count - row();
            if (left + WIDTH > PADDED<CHUNKS> && at >= PADDED<CHUNKS>) break;
            const T* source = next + left * CHUNK;
#pragma unroll
            for (int base = 0; base < ROWS; base += AT_ONCE, source += AT_ONCE * stride)
                if (base + AT_ONCE <= ROWS || base + row() < ROWS)
                    copy_async(place_in(tile + base, row(), at * CHUNK), source, base < wanted);
        }
        skip(step);
    }
};
