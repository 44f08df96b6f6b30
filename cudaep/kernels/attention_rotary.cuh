// The norm and the rotation of a new token's rows. ROW_TEAM threads take one row, eight elements each.
#pragma once

#include "attention.cuh"

enum class Kind { QUERY, KEY, VALUE, NONE };

// Finding, reading and finishing are apart, so that a kernel can do other work between them. Reading has no branch
// and keeps whole words, or the compiler would wait for each load where it stands.
struct Slice {
    static constexpr int ANGLES = INTERLEAVED ? 4 : 8;
    template <int N> using Raw = Pack<u32, N * sizeof(T) / 4>;
    template <int N> __device__ static Raw<N> raw(const T* at) { return load_early<N * sizeof(T) / 4>((const u32*)at); }

    Kind kind;
    int column, other;  // `other` is what `column` turns with
    const T* row;
    i64 position, angle;
    const i64* given_position;
    Raw<8> own, partner, own_gains, partner_gains;
    Raw<ANGLES> cos, sin;

    __device__ bool exists() const { return kind != Kind::NONE; }
    __device__ bool turns() const { return kind <= Kind::KEY && column < ROTARY; }
    __device__ bool fits(const Problem& p) const { return !POSITIONS || u64(position) < u64(p.table_rows); }

    // Moves to another row. One of the same token has the same angles.
    __device__ __forceinline__ void aim(const Problem& p, Kind row_kind, i64 batch, i64 head, int token) {
        column = threadIdx.x % ROW_TEAM * 8;
        kind = column < HEAD_SIZE ? row_kind : Kind::NONE;
        if (!exists()) column = 0;
        row = kind == Kind::QUERY             ? p.q.rows(batch, head)[token]
              : CACHED && kind == Kind::KEY   ? p.new_k.rows(batch, head)[token]
              : CACHED && kind == Kind::VALUE ? p.new_v.rows(batch, head)[token]
                                              : p.q.base;
        other = !turns() ? 0 : column < ROTARY / 2 ? column + ROTARY / 2 : column - ROTARY / 2;
    }

    __device__ __forceinline__ void find(const Problem& p, const Sequence& sequence, Kind row_kind, i64 batch, i64 head,
                                         int token) {
        aim(p, row_kind, batch, head, token);
        const bool placed = turns() && token < sequence.count;
        given_position = POSITIONS && placed ? p.positions + batch * p.queries + token : nullptr;
        position = !POSITIONS && placed ? sequence.offset + token : 0;
        angle = position * (ROTARY / 2) + (!turns() ? 0 : INTERLEAVED ? column / 2 : min(column, other));
    }

    __device__ __forceinline__ void read_row(const Problem& p) {
        const T* gains = kind == Kind::QUERY ? p.q_gains : p.k_gains;
        own = raw<8>(row + column);
        if (NORM) own_gains = raw<8>(gains + column);
        if (!ROTARY) return;
        if (!INTERLEAVED) partner = raw<8>(row + other);
        if (!INTERLEAVED && NORM) partner_gains = raw<8>(gains + other);
    }

    __device__ __forceinline__ void read_angles(const Problem& p) {
        if (!ROTARY) return;
        if (POSITIONS && given_position) position = *given_position;
        const i64 at = angle + (POSITIONS && fits(p) ? position * (ROTARY / 2) : 0);
        cos = raw<ANGLES>(p.cos + at), sin = raw<ANGLES>(p.sin + at);
    }

    __device__ __forceinline__ void read(const Problem& p) { read_row(p), read_angles(p); }

    template <int WORDS> __device__ static f32 element(const Pack<u32, WORDS>& words, int i) {
        return convert<f32>(bit_cast<Pack<T, 4 / sizeof(T)>>(words.v[i * sizeof(T) / 4]).v[i % (4 / sizeof(T))]);
    }

    // Whole warps must call it.
    __device__ __forceinline__ Raw<8> finished(const Problem& p) const {
        constexpr bool HALVES = ROTARY && !INTERLEAVED;
        f32 x[8], y[8];
        EACH(i, 8) x[i] = element(own, i), y[i] = HALVES ? element(partner, i) : 0;
        if (NORM) {
            f32 squares = 0;
            if (exists()) EACH(i, 8) squares = fma(x[i], x[i], squares);
#pragma unroll
            for (int mask = 1; mask < ROW_TEAM; mask *= 2) squares += shuffle_xor(squares, mask);
            const f32 factor = rsqrt(fma(squares, 1.f / HEAD_SIZE, kind == Kind::QUERY ? Q_EPSILON : K_EPSILON));
            EACH(i, 8) {
                x[i] = x[i] * factor * element(own_gains, i);
                if (HALVES) y[i] = y[i] * factor * element(partner_gains, i);
            }
        }
        if (kind > Kind::KEY || (!NORM && !turns())) return own;
        if (!turns()) return bit_cast<Raw<8>>(narrow<T>(x));
        if (!fits(p)) report(p, position, p.table_fault);
        f32 turned[8];
        EACH(i, 8) {
            const int pair = INTERLEAVED ? i / 2 : i;
            const f32 across = (INTERLEAVED ? x[i ^ 1] : y[i]) * element(sin, pair);
            const bool first_of_pair = INTERLEAVED ? i % 2 == 0 : column < ROTARY / 2;
            turned[i] = fma(x[i], element(cos, pair), first_of_pair ? -across : across);
        }
        return bit_cast<Raw<8>>(narrow<T>(turned));
    }
};
