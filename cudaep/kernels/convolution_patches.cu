// Convolution of large images or volumes with strides of 1, on sm_90. It reads each pixel once for all taps of a plane.
//
// A task is 16 by 16 positions, a row for each warp, and all filters. A block takes every gridDim-th. One thread streams
// the patches of pixels under them, a line of their channels at a time, and another the weights of each tap.
// The copy engine gives the zeros of the padding. With SPLIT, two more warps write the weights' low parts.
#include "convolution_stage.cuh"
#include "copy_engine.cuh"

constexpr int LINES = 16, PATCHES = 2;
constexpr int GROUPS = LINES / 4, THREADS = 128 * (GROUPS + 1), SPLITTERS = 64, PATCH_PIXELS = PATCH_HEIGHT * PATCH_WIDTH;
constexpr int DOWN = SPATIAL - 2, ALONG = SPATIAL - 1;  // the axes of a plane

using Registers = RegisterShares<GROUPS, 1>;

struct Shared {
    Line patches[PATCHES][(PATCH_PIXELS + 7) / 8 * 8];
    Line weights[STAGES][(1 + SPLIT) * COLUMNS];
    Strip strips[LINES];
    Phases patch_landed[PATCHES], patch_used[PATCHES], landed[STAGES], split[STAGES], used[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "convolution_patches.py counts shared memory differently");

struct Task {
    u32 left, top, plane, image;

    __device__ __forceinline__ Task(const Axis (&axes)[SPATIAL], u32 index) {
        const auto take = [&](u32 size, u32 each) {
            const u32 count = (size + each - 1) / each, own = index % count;
            index /= count;
            return own * each;
        };
        left = take(axes[ALONG].count, 16), top = take(axes[DOWN].count, LINES);
        plane = SPATIAL == 3 ? take(axes[0].count, 1) : 0, image = index;
    }
};

// `channels` is in elements, and `layers` counts the taps across the planes.
struct Work {
    u32 tasks, filters, channels, layers, taps;

    // Calls `visit(task, layer, channel)` for each of this block's patches, in the order in which they are used.
    template <class Visit> __device__ __forceinline__ void walk(const Axis (&axes)[SPATIAL], Visit visit) const {
#pragma unroll 1
        for (u32 index = blockIdx.x; index < tasks; index += gridDim.x) {
            const Task task(axes, index);
#pragma unroll 1
            for (u32 layer = 0; layer < layers; ++layer)
#pragma unroll 1
                for (u32 channel = 0; channel < channels; channel += LINE) visit(task, layer, channel);
        }
    }
};

__device__ __forceinline__ void stream_patches(Shared& shared, const Work& work, const Axis (&axes)[SPATIAL], const TensorMap& map) {
    RingPlace<PATCHES> slot;
    prefetch_map(map);
    wait_for_inputs();
    work.walk(axes, [&](const Task& task, u32 layer, u32 channel) {
        Phases& landed = shared.patch_landed[slot.index];
        shared.patch_used[slot.index].wait(slot.round - 1);
        landed.arrive_expecting(PATCH_PIXELS * sizeof(Line));
        const int plane = task.plane + layer * axes[0].dilation - axes[0].before;
        const int top = task.top - axes[DOWN].before, left = task.left - axes[ALONG].before;
        if constexpr (SPATIAL == 3) copy_box(shared.patches[slot.index], landed, map, task.image, plane, top, left, channel);
        else copy_box(shared.patches[slot.index], landed, map, task.image, top, left, channel);
        slot.advance();
    });
}

__device__ __forceinline__ void stream_weights(Shared& shared, const Work& work, const Axis (&axes)[SPATIAL], const TensorMap& map) {
    RingPlace<STAGES> slot;
    work.walk(axes, [&](const Task&, u32 layer, u32 channel) {
#pragma unroll 1
        for (u32 tap = 0; tap < work.taps; ++tap, slot.advance()) {
            shared.used[slot.index].wait(slot.round - 1);
            shared.landed[slot.index].arrive_expecting(work.filters * sizeof(Line));
            copy_box(shared.weights[slot.index], shared.landed[slot.index], map, 0, layer * work.taps + tap, channel);
        }
    });
}

__device__ __forceinline__ void split_stages(Shared& shared, const Work& work, const Axis (&axes)[SPATIAL], u32 thread) {
    RingPlace<STAGES> slot;
    work.walk(axes, [&](const Task&, u32, u32) {
#pragma unroll 1
        for (u32 tap = 0; tap < work.taps; ++tap, slot.advance()) {
            shared.landed[slot.index].wait(slot.round);
            f32* const highs = (f32*)shared.weights[slot.index] + 4 * thread;
            constexpr int CHUNKS = COLUMNS * 8 / SPLITTERS, BATCH = CHUNKS < 4 ? CHUNKS : 4, APART = 4 * SPLITTERS;
            EACH(i, CHUNKS / BATCH) split_weights<BATCH, APART>(highs + i * BATCH * APART, highs + (i * BATCH + CHUNKS) * APART);
            publish_tiles();
            arrive_as_warp(shared.split[slot.index]);
        }
    });
}

__device__ __forceinline__ void consume(Shared& shared, const Work& work, const Axis (&axes)[SPATIAL], const Epilogue& epilogue) {
    const Axis &down = axes[DOWN], &along = axes[ALONG];
    const u32 line = uniform(threadIdx.x / 32);
    RingPlace<PATCHES> patch;
    RingPlace<STAGES> slot;
    wait_for_inputs();
#pragma unroll 1
    for (u32 index = blockIdx.x; index < work.tasks; index += gridDim.x) {
        f32 totals[TILES][4] = {};
#pragma unroll 1
        for (u32 left = work.layers * ((work.channels + LINE - 1) / LINE); left; --left, patch.advance()) {
            shared.patch_landed[patch.index].wait(patch.round);
            u32 pixel = line * PATCH_WIDTH + threadIdx.x % 16, across = 0;
#pragma unroll 1
            for (u32 tap = 0; tap < work.taps; ++tap, slot.advance()) {
                (SPLIT ? shared.split : shared.landed)[slot.index].wait(slot.round);
                Line* const columns = shared.weights[slot.index];
                add_stage(totals, shared.patches[patch.index], pixel, columns, columns + COLUMNS);
                arrive_as_warp(shared.used[slot.index]);
                pixel += along.dilation;
                if (++across == along.taps) across = 0, pixel += down.dilation * PATCH_WIDTH - along.taps * along.dilation;
            }
            arrive_as_warp(shared.patch_used[patch.index]);
        }
        const Task task(axes, index);
        const Count plane = SPATIAL == 3 ? Count(task.image) * axes[0].count + task.plane : task.image;
        const Count token = (plane * down.count + task.top + line) * along.count + task.left;
        const int rows = task.top + line < u32(down.count) ? min(along.count - task.left, 16u) : 0;
        finish_rows(totals, shared.strips[line], epilogue, token, rows, 0, work.filters);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
convolve_patches(MAP_PARAMETER x_map, MAP_PARAMETER w_map, i64 w_is_resident, i64 tasks, i64 channels,
                 i64 filters AXES_PARAMETERS PARAMETERS) {
    start_next_kernel();
    Shared& shared = *(Shared*)swizzled_shared();
    const Axis axes[SPATIAL] = AXES;
    const Work work = {u32(tasks), u32(filters), u32(channels), u32(SPATIAL == 3 ? axes[0].taps : 1), u32(axes[DOWN].taps * axes[ALONG].taps)};
    if (threadIdx.x == 0) {
        prefetch_map(w_map);
        EACH(i, PATCHES) shared.patch_landed[i].begin(1), shared.patch_used[i].begin(LINES);
        EACH(i, STAGES) shared.landed[i].begin(1), shared.split[i].begin(SPLITTERS / 32), shared.used[i].begin(LINES);
    }
    // Boxes that overhang a tensor are slow, so none writes the rows of filters that do not exist.
    if (filters < COLUMNS) {
        for (u32 i = threadIdx.x; i < sizeof(shared.weights) / 16; i += THREADS) ((uint4*)shared.weights)[i] = uint4{};
        publish_tiles();
    }
    publish_phases();
    if (uniform(threadIdx.x / 128) == GROUPS) {
        Registers::begin_copying();
        const u32 thread = threadIdx.x % 128;
        if (thread == SPLITTERS) {
            if (!w_is_resident) wait_for_inputs();
            stream_weights(shared, work, axes, w_map);
        } else if (thread == SPLITTERS + 32) {
            stream_patches(shared, work, axes, x_map);
        } else if (SPLIT && thread < SPLITTERS) {
            split_stages(shared, work, axes, thread);
        }
    } else {
        Registers::begin_computing();
        consume(shared, work, axes, EPILOGUE);
    }
}
