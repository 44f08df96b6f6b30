// The norm and the rotation of a new token's rows. ROW_TEAM threads take one row, eight elements each.
#pragma once

#include "attention.cuh"

enum class Kind { QUERY, KEY, VALUE, NONE };

// Reading is apart from finishing, so that a kernel can start other loads in between.
struct Slice {
    static constexpr int ANGLES = INTERLEAVED ? 4 : 8;
    Kind kind;
    int column;
    i64 position;
    Pack<T, 8> own = {}, partner = {}, own_gains = {}, partner_gains = {};
    Pack<T, ANGLES> cos = {}, sin = {};

    __device__ bool exists() const { return kind != Kind::NONE && column < HEAD_SIZE; }
    __device__ bool turns() const { return kind <= Kind::KEY && column < ROTARY; }

    __device__ __forceinline__ Slice(const Problem& p, const Sequence& sequence, Kind row_kind, i64 batch, i64 head,
                                     int token)
        : kind(row_kind), column(threadIdx.x % ROW_TEAM * 8), position(0) {
        if (!exists()) return;
        const T* row = !CACHED || kind == Kind::QUERY ? p.q.rows(batch, head)[token]
                       : kind == Kind::KEY            ? p.new_k.rows(batch, head)[token]
                                                      : p.new_v.rows(batch, head)[token];
        const T* gains = kind == Kind::QUERY ? p.q_gains : p.k_gains;
        own = load<8>(row + column);
        if (NORM) own_gains = load<8>(gains + column);
        if (!turns()) return;
        if (token < sequence.count) position = POSITIONS ? p.positions[batch * p.queries + token] : sequence.offset + token;
        const int other = column < ROTARY / 2 ? column + ROTARY / 2 : column - ROTARY / 2;
        const i64 angle = (fits(p) ? position : 0) * (ROTARY / 2) + (INTERLEAVED ? column / 2 : min(column, other));
        cos = load<ANGLES>(p.cos + angle), sin = load<ANGLES>(p.sin + angle);
        if (!INTERLEAVED) partner = load<8>(row + other);
        if (!INTERLEAVED && NORM) partner_gains = load<8>(gains + other);
    }

    __device__ bool fits(const Problem& p) const { return !POSITIONS || u64(position) < u64(p.table_rows); }

    // Whole warps must call it.
    __device__ __forceinline__ Pack<T, 8> finished(const Problem& p) const {
        f32 x[8], y[8];
        EACH(i, 8) x[i] = convert<f32>(own.v[i]), y[i] = convert<f32>(partner.v[i]);
        if (NORM) {
            f32 squares = 0;
            EACH(i, 8) squares = fma(x[i], x[i], squares);
#pragma unroll
            for (int mask = 1; mask < ROW_TEAM; mask *= 2) squares += shuffle_xor(squares, mask);
            const f32 factor = rsqrt(fma(squares, 1.f / HEAD_SIZE, kind == Kind::QUERY ? Q_EPSILON : K_EPSILON));
            EACH(i, 8) {
                x[i] = x[i] * factor * convert<f32>(own_gains.v[i]);
                y[i] = y[i] * factor * convert<f32>(partner_gains.v[i]);
            }
        }
        if (kind > Kind::KEY || (!NORM && !turns())) return own;
        if (!turns()) return narrow<T>(x);
        if (!fits(p)) report(p, position, p.table_fault);
        f32 turned[8];
        EACH(i, 8) {
            const int angle = INTERLEAVED ? i / 2 : i;
            const f32 across = (INTERLEAVED ? x[i ^ 1] : y[i]) * convert<f32>(sin.v[angle]);
            const bool first_of_pair = INTERLEAVED ? i % 2 == 0 : column < ROTARY / 2;
            turned[i] = fma(x[i], convert<f32>(cos.v[angle]), first_of_pair ? -across : across);
        }
        return narrow<T>(turned);
    }
};
