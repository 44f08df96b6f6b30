// The mean and the inverse deviation of each group of channels, in one pass over x[images, positions, CHANNELS].
//
// A block has WIDTH channels, which are whole groups, at a slab of positions. Where an image has several slabs, a
// second launch, with MERGE, joins them. Sums of squares are always taken about a nearby mean, so nothing cancels.

constexpr int ACROSS = WIDTH / VECTOR, DOWN = THREADS / ACROSS, GROUPS = CHANNELS / GROUP, AT_ONCE = 8;

struct Moments { f32 count, mean, squares; };

// For a whole warp.
template <class Part> __device__ __forceinline__ Moments merged(int count, Part part) {
    const auto add = [](f32 a, f32 b) { return a + b; };
    const f32 near = part(0).mean;
    f32 sums[2] = {}, squares[1] = {};
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < count; i += 32) {
        const Moments m = part(i);
        sums[0] += m.count, sums[1] += m.count * (m.mean - near);
    }
    combine_team<32, 1>(sums, add);
    const f32 mean = near + sums[1] / sums[0];
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < count; i += 32) {
        const Moments m = part(i);
        squares[0] += m.squares + m.count * (m.mean - mean) * (m.mean - mean);
    }
    combine_team<32, 1>(squares, add);
    return {sums[0], mean, squares[0]};
}

extern "C" __global__ void __launch_bounds__(THREADS)
moments(const T* x, Moments* partials, f32* means, f32* factors, i64 images, i64 positions, i64 slabs, i64 epsilon) {
    start_next_kernel();
    const auto finish = [&](i64 group, Moments m) {
        const f32 factor = 1 / sqrt(m.squares / m.count + bit_cast<f32>(i32(epsilon)));
        for (int c = threadIdx.x % 32; c < GROUP; c += 32) means[group * GROUP + c] = m.mean, factors[group * GROUP + c] = factor;
    };
    wait_for_inputs();
#if MERGE
    const i64 group = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    if (group < images * GROUPS) finish(group, merged(slabs, [&](int i) { return partials[group * slabs + i]; }));
#else
    __shared__ f32 own_means[DOWN][WIDTH], own_squares[DOWN][WIDTH], counts[DOWN];
    const u32 bundle = blockIdx.x % (CHANNELS / WIDTH), rest = blockIdx.x / (CHANNELS / WIDTH);
    const u32 slab = rest % u32(slabs), image = rest / u32(slabs), row = threadIdx.x / ACROSS;
    const int column = threadIdx.x % ACROSS * VECTOR;
    const i64 begin = positions * slab / slabs, length = positions * (slab + 1) / slabs - begin;
    x += (image * positions + begin) * CHANNELS + bundle * WIDTH + column;
    if (row < DOWN) {
        f32 count = 0, mean[VECTOR] = {}, squares[VECTOR] = {};
        for (i64 first = row; first < length; first += AT_ONCE * DOWN) {
            Pack<T, VECTOR> packs[AT_ONCE];
            f32 more = 0;
            EACH(i, AT_ONCE) {
                packs[i] = {};
                if (first + i * DOWN < length) packs[i] = load<VECTOR>(x + (first + i * DOWN) * CHANNELS), ++more;
            }
            const f32 each = 1 / more, share = more / (count + more);
            EACH(l, VECTOR) {
                f32 own = 0, spread = 0;
                EACH(i, AT_ONCE) own += convert<f32>(packs[i].v[l]);
                own *= each;
                EACH(i, AT_ONCE) {
                    const f32 off = convert<f32>(packs[i].v[l]) - own;
                    if (i < more) spread += off * off;
                }
                const f32 moved = own - mean[l];
                mean[l] += moved * share, squares[l] += spread + moved * (moved * (count * share));
            }
            count += more;
        }
        EACH(l, VECTOR) own_means[row][column + l] = mean[l], own_squares[row][column + l] = squares[l];
        if (column == 0) counts[row] = count;
    }
    __syncthreads();
    for (int own = threadIdx.x / 32; own < WIDTH / GROUP; own += THREADS / 32) {
        const Moments m = merged(int(min(length, i64(DOWN))) * GROUP, [&](u32 i) -> Moments {
            return {counts[i / GROUP], own_means[i / GROUP][own * GROUP + i % GROUP], own_squares[i / GROUP][own * GROUP + i % GROUP]};
        });
        const i64 group = i64(image) * GROUPS + bundle * (WIDTH / GROUP) + own;
        if (slabs == 1) finish(group, m);
        else if (threadIdx.x % 32 == 0) partials[group * slabs + slab] = m;
    }
#endif
}
