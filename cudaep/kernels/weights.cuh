// How the product kernels read weights: raw, PACKED, or as codes of BITS bits with a scale for each BLOCK of them.
// product.py defines T and the constants before it includes this.
//
// Weights are the mma's left operand and tokens its right. The order of the depth is free, as long as both agree.
#pragma once
#include "mma.cuh"
#include "packed.cuh"

constexpr bool QUANTIZED = BITS < 8 * sizeof(T);
constexpr int SCALE_BITS = QUANTIZED ? 8 * sizeof(T) : 0;
constexpr int PER_WORD = 32 / BITS;
constexpr int X_WORDS = PER_WORD * sizeof(T) / 4;  // of a token, for one word of weights
constexpr int BLOCKS = (DEPTH + BLOCK - 1) / BLOCK;

// Every row is padded to 16 bytes.
template <int ITEMS, int ITEM_BITS> constexpr int ROW_BYTES = (i64(ITEMS) * ITEM_BITS + 127) / 128 * 16;
constexpr int CODE_ROW = ROW_BYTES<BLOCKS * BLOCK, BITS>;
constexpr int SCALE_ROW = ROW_BYTES<BLOCKS, SCALE_BITS>, ZERO_ROW = ROW_BYTES<BLOCKS, ZERO_BITS>;

using Left = LeftOperand<T, SPLIT>;
using Right = RightOperand<T, SPLIT>;
using Sum = ProductSum<T, SPLIT>;

// a * b + c on two narrow floats, rounded once.
__device__ __forceinline__ u32 fma_pairs(u32 a, u32 b, u32 c) {
#ifdef CUDAEP_EMULATOR
    using Word = Pack<T, 4 / sizeof(T)>;
    Word x = bit_cast<Word>(a), y = bit_cast<Word>(b), z = bit_cast<Word>(c), result;
    for (u32 i = 0; i < 4 / sizeof(T); ++i)
        result.v[i] = convert<T>(convert<f64>(x.v[i]) * convert<f64>(y.v[i]) + convert<f64>(z.v[i]));
    return bit_cast<u32>(result);
#else
    if constexpr (detail::same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
#endif
}

// (word & mask) | bits as one instruction. Left to itself, the compiler spends one on each constant.
__device__ __forceinline__ u32 mask_and_set(u32 word, u32 mask, u32 bits) {
#ifdef CUDAEP_EMULATOR
    return (word & mask) | bits;
#else
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
#endif
}

// Reads bytes that are used once, past the L1 cache. Being volatile keeps it on its side of wait_for_inputs().
__device__ __forceinline__ Pack<u32, 4> load_once(const u8* source) {
#ifdef CUDAEP_EMULATOR
    return load<4>((const u32*)source);
#else
    Pack<u32, 4> words;
#define CUDAEP_LOAD(HINT)                                                           \
    asm volatile("ld.global.L1::no_allocate" HINT ".v4.u32 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words.v[0]), "=r"(words.v[1]), "=r"(words.v[2]), "=r"(words.v[3]) : "l"(source))
    // A warp reads half a line of each row. Fetching the whole pays, unless its other half is needed only much later.
    if (QUANTIZED && PARTS > 1) CUDAEP_LOAD("");
    else CUDAEP_LOAD(".L2::128B");
#undef CUDAEP_LOAD
    return words;
#endif
}

// The scale and the zero point of one block of one row.
struct Scaling {
    T scale, real_zero;
    u32 zero;

    Scaling() = default;

    // NVRTC 13.0 loses a shift if a nibble's byte is derived from its bit position, so the two are kept apart.
    __device__ __forceinline__ Scaling(const u8* scales, u32 scale_index, const u8* zeros, u32 zero_index)
        : scale(((const T*)scales)[scale_index]), real_zero{}, zero(1u << (BITS - 1)) {
        if (ZERO_BITS > BITS) real_zero = ((const T*)zeros)[zero_index];
        else if (ZERO_BITS == 8) zero = zeros[zero_index];
        else if (ZERO_BITS == 4) zero = zero_index & 1 ? zeros[zero_index / 2] >> 4 : zeros[zero_index / 2] & 15;
    }

    static constexpr u32 MASK = (1ull << BITS) - 1;
    static constexpr bool HALF = detail::same<T, f16>;

    // The lowest code in each half of the word, as a pair of T. Under an exponent at which the last bit counts 1, a code
    // is its own value plus a constant. f16 has room for one in its high nibble too, where it counts 16, which saves a shift.
    template <bool SCALED = true> __device__ __forceinline__ u32 pair(u32 codes, bool first_high, bool second_high) const {
        constexpr u32 BASE = HALF ? 0x6400 : 0x4300, ONE = HALF ? 0x3c00 : 0x3f80, SIGN = 0x8000, SIXTEENTH = 0x2c00, MINUS_64 = 0xd400;
        const auto both = [&](u32 low, u32 high) { return (first_high ? high : low) | (second_high ? high : low) << 16; };
        const u32 biased = mask_and_set(codes, both(MASK, MASK << 4), BASE * 0x10001);
        const u32 exact = fma_pairs(biased, both(ONE, SIXTEENTH), zero * both(1, 16) + both(BASE | SIGN, MINUS_64));
        return SCALED ? fma_pairs(exact, as_word(Pack<T, 2>{{scale, scale}}), SIGN * 0x10001) : exact;
    }

    // A word of codes as words of T. A narrow pair holds codes i and i + PER_WORD / 2, which lie 16 bits apart.
    // Unless SCALED, they are only the codes less their zero point.
    template <bool SCALED = true>
    __device__ __forceinline__ Pack<u32, X_WORDS> operator()(u32 codes) const {
        Pack<u32, X_WORDS> words;
        const auto real = [&](int i) {
            const f32 code = bit_cast<f32>(mask_and_set(codes >> BITS * i, MASK, 0x4b000000)) - 0x1p23f;
            return (code - (ZERO_BITS > BITS ? convert<f32>(real_zero) : f32(zero))) * (SCALED ? convert<f32>(scale) : 1);
        };
#pragma unroll
        for (int i = 0; i < X_WORDS; ++i) {
            if constexpr (sizeof(T) == 4) {
                words.v[i] = bit_cast<u32>(real(i));
            } else if constexpr (ZERO_BITS > BITS || (BITS == 8 && !HALF)) {
                words.v[i] = as_word(narrow<T>({real(i), real(i + X_WORDS)}));
            } else {
                const bool high = HALF && BITS == 4 && i % 2;
                words.v[i] = pair<SCALED>(codes >> BITS * (i - high), high, high);
            }
        }
        return words;
    }

    template <class Pair> __device__ __forceinline__ static u32 as_word(const Pair& pair) {
        u32 word;
        memcpy(&word, &pair, 4);
        return word;
    }
};

// In a step, a warp reads 16 rows, and a lane TURNS chunks of 16 bytes from each of two. Four lanes share a row.
// Unless the weights are quantized, that is a tile of packed.cuh.
constexpr int TURNS = QUANTIZED ? 1 : sizeof(T);
constexpr int CHUNK = 4 * PER_WORD, CHUNKS = (DEPTH + CHUNK - 1) / CHUNK;
constexpr int STEP_DEPTH = 4 * TURNS * CHUNK, ALL_STEPS = (DEPTH + STEP_DEPTH - 1) / STEP_DEPTH;
constexpr int SCALINGS = QUANTIZED && CHUNK > BLOCK ? CHUNK / BLOCK : 1;

// Raw weights meet x a chunk at a time, and codes a word at a time.
constexpr int PIECES = QUANTIZED ? 4 : TURNS, PIECE_WORDS = QUANTIZED ? X_WORDS : 4;
constexpr int LANE_WORDS = PIECES * PIECE_WORDS;  // of a row in a step
using Piece = Pack<u32, PIECE_WORDS>;

// With PACKED these are the tiles, their headers and the pool of escapes.
struct Planes {
    const u8 *codes, *scales, *zeros;
};

constexpr int LANE_CHUNKS = PACKED ? 3 : 2 * TURNS;

// Where a lane's share of step `first + later` lies, for the rows from `feature` on.
struct Source {
    Planes w;
    int part, feature;
    u32 first;
    int later;

    __device__ u32 first_chunk() const { return first * 4 * TURNS + threadIdx.x % 4; }
    __device__ u32 chunk() const { return first_chunk() + 4 * TURNS * later; }
    __device__ bool has(int i) const { return chunk() + (PACKED ? 0 : i % TURNS * 4) < CHUNKS; }
    __device__ i64 tile() const { return i64((part * FEATURES + feature) / TILE_ROWS) * ALL_STEPS + first + later; }
    __device__ const u32* header() const { return (const u32*)w.scales + 2 * tile(); }
    __device__ const u8* scales(int r) const { return w.scales + row(r) * SCALE_ROW; }
    __device__ const u8* zeros(int r) const { return w.zeros + row(r) * ZERO_ROW; }
    __device__ u32 block(int i) const { return CHUNK >= BLOCK ? chunk() * SCALINGS + i : chunk() / (BLOCK / CHUNK + (BLOCK < CHUNK)); }

    __device__ i64 row(int r) const {
        const int own = feature + r * 8 + threadIdx.x % 32 / 4;
        return part * FEATURES + (FEATURES % 16 ? min(own, FEATURES - 1) : own);
    }

    __device__ const u8* bytes(int i) const {
        if (PACKED) return w.codes + tile() * TILE_BYTES + 512 * i + threadIdx.x % 32 * 16;
        return w.codes + row(i / TURNS) * CODE_ROW + first_chunk() * 16 + (later * TURNS + i % TURNS) * 64;
    }
};

// A kernel uses the members for its kind of weight, and the others take no registers.
struct Step {
    Pack<u32, 4> chunks[2][TURNS];
    Scaling scalings[2][SCALINGS];
    LaneCodes codes;
    Pack<u32, 2> header;  // whole words, or the compiler takes them apart, and so waits for them, as soon as it has asked

    __device__ Pack<u32, 4>& fetched(int i) { return PACKED ? codes.runs[i] : chunks[i / TURNS][i % TURNS]; }

    // If it `may_overrun` the depth, it is zeros there.
    __device__ __forceinline__ static Step fetch(const Source& from, bool may_overrun) {
        Step step = {};
        if (may_overrun && !from.has(0)) return step;
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; ++i) {
            if (CHUNKS % (4 * TURNS) == 0 || from.has(i)) step.fetched(i) = load_once(from.bytes(i));
#pragma unroll
            for (int j = 0; j < (QUANTIZED ? SCALINGS : 0); ++j)
                step.scalings[i][j] = Scaling(from.scales(i), from.block(j), from.zeros(i), from.block(j));
        }
        if (PACKED) step.header = load_early<2>(from.header());
        return step;
    }

    __device__ __forceinline__ Step unpacked(Planes w) const {
        Step step = *this;
        if constexpr (PACKED)
            memcpy(step.chunks, decode_lane<T>(codes, bit_cast<TileHeader>(header), (const u32*)w.zeros).v, sizeof(chunks));
        return step;
    }

    // Of the lane's upper or lower row, in the order that `Scaling` gives.
    template <bool CODES = QUANTIZED, bool SCALED = true>
    __device__ __forceinline__ auto piece(int row, int index) const {
        if constexpr (CODES) return scalings[row][index * SCALINGS / 4].template operator()<SCALED>(chunks[row][0].v[index]);
        else return chunks[row][index];
    }
};

constexpr bool PAIRS_APART = QUANTIZED && sizeof(T) == 2;
