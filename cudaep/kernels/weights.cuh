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

// A lane's share of a tile of weights that are not quantized: chunks of 16 bytes, the upper row's first.
constexpr int TILE_CHUNKS = sizeof(T);
struct TileWords {
    Pack<u32, 4> chunks[2][TILE_CHUNKS];
};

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

    // A word of codes as words of T. A narrow pair holds codes i and i + PER_WORD / 2, which lie 16 bits apart.
    __device__ __forceinline__ Pack<u32, X_WORDS> operator()(u32 codes) const {
        constexpr u32 MASK = (1ull << BITS) - 1;
        constexpr bool HALF = detail::same<T, f16>;
        Pack<u32, X_WORDS> words;
        const auto real = [&](int i) {
            const f32 code = bit_cast<f32>(mask_and_set(codes >> BITS * i, MASK, 0x4b000000)) - 0x1p23f;
            return (code - (ZERO_BITS > BITS ? convert<f32>(real_zero) : f32(zero))) * convert<f32>(scale);
        };
#pragma unroll
        for (int i = 0; i < X_WORDS; ++i) {
            if constexpr (sizeof(T) == 4) {
                words.v[i] = bit_cast<u32>(real(i));
            } else if constexpr (ZERO_BITS > BITS || (BITS == 8 && !HALF)) {
                words.v[i] = as_word(narrow<T>({real(i), real(i + X_WORDS)}));
            } else {
                // Under an exponent at which the last bit counts 1, a code is its own value plus a constant. f16 has
                // room for a code in its second nibble too, where it counts 16, and that saves its shift.
                constexpr u32 BASE = HALF ? 0x64006400 : 0x43004300, ONES = HALF ? 0x3c003c00 : 0x3f803f80;
                constexpr u32 SIGNS = 0x80008000, SIXTEENTHS = 0x2c002c00, MINUS_64 = 0xd400d400;
                const bool high = HALF && BITS == 4 && i % 2;
                const u32 biased = mask_and_set(codes >> BITS * (i - high), MASK * 0x10001 << 4 * high, BASE);
                const u32 exact = high ? fma_pairs(biased, SIXTEENTHS, zero * 0x100010 + MINUS_64)
                                       : fma_pairs(biased, ONES, zero * 0x10001 + (BASE | SIGNS));
                words.v[i] = fma_pairs(exact, as_word(Pack<T, 2>{{scale, scale}}), SIGNS);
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

// The operands of the mma for words j and j + 1: of a lane's two rows, and of its token.
template <int N>
__device__ __forceinline__ Left left_of(const Pack<u32, N>& row, const Pack<u32, N>& lower_row, int j) {
    const u32 words[4] = {row.v[j], lower_row.v[j], row.v[j + 1], lower_row.v[j + 1]};
    return Left(words);
}

template <int N>
__device__ __forceinline__ Right right_of(const Pack<u32, N>& x, int j) {
    if (!QUANTIZED || sizeof(T) == 4) return Right(x.v + j);
    const u32 low = x.v[j / 2], high = x.v[(j + N) / 2];
    const u32 words[2] = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
    return Right(words);
}
