// How the code that epilogue.py writes reaches N elements that are `step` apart. Where they are neighbours, ALIGNED
// says how many of them one access may take.
#pragma once

#include "rows.cuh"

// Makes the compiler add constants to this pointer in the accesses themselves. It would hold every sum in registers.
template <int N, class T> __device__ __forceinline__ T* as_base(T* pointer) {
#ifndef CUDAEP_EMULATOR
    if constexpr (N > 1) {
        asm("" : "+l"(pointer));
        __builtin_assume(__isGlobal(pointer));
    }
#endif
    return pointer;
}

// They are held as whole words. The compiler would take narrower ones apart at once, and so wait for the load.
template <class T, int N, int ALIGNED>
struct Spaced {
    static constexpr int WIDTH = ALIGNED < N ? ALIGNED : N, WORDS = detail::word_count<T, WIDTH>;
    using Word = detail::Word<T, WIDTH>;
    Word words[N / WIDTH * WORDS];

    __device__ __forceinline__ static Spaced load(const T* source, i64 step) {
        Spaced all;
        EACH(i, N / WIDTH * WORDS) all.words[i] = ((const Word*)(source + i / WORDS * WIDTH * step))[i % WORDS];
        return all;
    }

    __device__ __forceinline__ T operator[](int i) const {
        if constexpr (sizeof(T) < 4 && sizeof(words) % 4 == 0) {
            const u32 word = bit_cast<Pack<u32, sizeof(words) / 4>>(words).v[i * sizeof(T) / 4];
            return bit_cast<T>(detail::Word<T, 1>(word >> i * sizeof(T) % 4 * 8));
        } else {
            return bit_cast<Pack<T, N>>(words).v[i];
        }
    }

    template <class Wide>
    __device__ __forceinline__ static void store(T* target, i64 step, const Wide (&values)[N], bool wanted) {
        Pack<T, N> narrowed;
        if constexpr (detail::same<Wide, f32>) narrowed = narrow<T>(values);
        else EACH(i, N) narrowed.v[i] = convert<T>(values[i]);
#ifndef CUDAEP_EMULATOR
        // Keeps the arithmetic out of the branch, so that that of neighbouring calls can interleave.
        if constexpr (N > 1 && sizeof(narrowed) % 4 == 0) {
            auto pinned = bit_cast<Pack<u32, sizeof(narrowed) / 4>>(narrowed);
            for (u32& word : pinned.v) asm volatile("" : "+r"(word));
            narrowed = bit_cast<Pack<T, N>>(pinned);
        }
#endif
        const Spaced all = bit_cast<Spaced>(narrowed);
        if (wanted) EACH(i, N / WIDTH * WORDS) ((Word*)(target + i / WORDS * WIDTH * step))[i % WORDS] = all.words[i];
    }
};
