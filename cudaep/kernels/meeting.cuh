// How the blocks that share a tile's depth deal out the adding of their sums, which comes in slices.
//
// The last to arrive takes slice 0, the one before it slice 1, and so on. Those have to wait for the last, which may not
// even have started while other kernels hold the card. So after a while they leave their slices to it.
#pragma once

#include "primitives.cuh"

// For one thread, which stands for its block if there is a barrier on either side.
struct Meeting {
    static constexpr u32 MOST_BLOCKS = 16, PATIENCE = 64;  // in looks at the word
    u32* word;  // the arrivals, and above them a bit for each slice that was left. It is 0 before and after
    u32 blocks, slices, seen = 0;

    // A bit for each slice that falls to this block.
    __device__ __forceinline__ u32 arrive() {
        seen = add_in_order(word, 1) + 1;
        const u32 later = blocks - u16(seen);
        if (later) return later < slices ? 1 << later : 0;
        atomicAdd(word, -seen);
        return seen >> MOST_BLOCKS | 1;
    }

    // Whether the others' sums can be read. If not, `own` has been left to the last.
    __device__ __forceinline__ bool wait(u32 own) {
        for (u32 looks = 0; seen && u16(seen) < blocks; ++looks) {
            const u32 expected = seen, leaving = looks < PATIENCE ? 0 : own << MOST_BLOCKS;
            seen = compare_and_swap(word, expected, expected | leaving);
            if (leaving && seen == expected) return false;
        }
        return true;
    }
};
