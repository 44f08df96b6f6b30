// Pools regions of x[images, height, width, channels] into out[regions, ROWS, COLUMNS, channels].
// A thread has a vector of channels of one bin.

// RoiAlign's samples along one axis of one bin. Only those from `first` to `end` can lie within the image.
struct Samples {
    Sum start, step, count;
    i64 first = 0, end;

    __device__ Samples(Sum low, Sum high, int bin, int bins, int size) {
        const Sum length = (HALF_PIXEL ? high - low : fmax(high - low, Sum(1))) / bins;
        count = RATIO > 0 ? Sum(RATIO) : fmax(ceil(length), Sum(0));
        step = length / count, start = low - Sum(HALF_PIXEL) / 2 + bin * length, end = convert<i64>(count);
        if (RATIO <= 0) {  // then a step is over half a pixel
            first = convert<i64>(fmax((-3 - start) / step, Sum(0)));
            end = first + convert<i64>(fmin(count - first, Sum(2) * size + 12));
        }
    }
};

struct Neighbours {
    int at[2];
    Sum weights[2];
    bool inside;

    __device__ Neighbours(const Samples& samples, i64 index, int size) {
        const Sum place = samples.start + (index + Sum(0.5)) * samples.step, within = fmin(fmax(place, Sum(0)), Sum(size - 1));
        inside = place >= -1 && place <= size;
        at[0] = min(int(within), size - 1), at[1] = min(at[0] + 1, size - 1);
        weights[1] = within - at[0], weights[0] = 1 - weights[1];
    }
};

// MaxRoiPool's pixels along one axis of one bin.
struct Pixels {
    int first, end;

    __device__ Pixels(Sum low, Sum high, int bin, int bins, int size) {
        const auto rounded = [](Sum x) { return trunc(x + copysign(Sum(0.5), x)); };
        const auto within = [&](Sum x) { return int(fmin(fmax(x + rounded(low), Sum(0)), Sum(size))); };
        const Sum length = fmax(rounded(high) - rounded(low) + 1, Sum(1)) / bins;
        first = within(floor(bin * length)), end = within(ceil((bin + 1) * length));
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
pool_regions(const T* x, const T* boxes, const i64* indices, T* out, i64 threads, i64 images, i64 height, i64 width,
             i64 channels, i64 scale_bits, i64* fault, i64 code) {
    start_next_kernel();
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, bin = thread / (channels / VECTOR);
    const i64 region = bin / (ROWS * COLUMNS);
    const int row = bin / COLUMNS % ROWS, column = bin % COLUMNS;
    wait_for_inputs();
    if (thread >= threads) return;
    Sum box[4], result[VECTOR] = {};
    EACH(i, 4) box[i] = convert<Sum>(boxes[4 * region + i]) * bit_cast<f32>(i32(scale_bits));
    const i64 image = checked_index(indices[region], indices[region] < 0 ? 0 : images, fault, code);
    x += image * height * width * channels + (thread * VECTOR - bin * channels);
    const auto pixel = [&](int v, int u) { return load<VECTOR>(x + (v * width + u) * channels); };
    bool begun = false;
    const auto take = [&](const Pack<T, VECTOR>& values, Sum weight) {
        EACH(l, VECTOR) {
            const Sum value = weight * convert<Sum>(values.v[l]);
            result[l] = !GREATEST ? result[l] + value : begun ? larger(result[l], value) : value;
        }
        begun = true;
    };
#if ALIGNED
    const Samples down(box[1], box[3], row, ROWS, height), across(box[0], box[2], column, COLUMNS, width);
    begun = down.end - down.first < down.count || across.end - across.first < across.count;  // those left out are 0
    for (i64 i = down.first; i < down.end; ++i) {
        const Neighbours v(down, i, height);
        for (i64 j = across.first; j < across.end; ++j) {
            const Neighbours u(across, j, width);
            if (!v.inside || !u.inside) take({}, 0);
            else EACH(k, 4) take(pixel(v.at[k / 2], u.at[k % 2]), v.weights[k / 2] * u.weights[k % 2]);
        }
    }
    if (!GREATEST) EACH(l, VECTOR) result[l] /= fmax(down.count * across.count, Sum(1));
#else
    const Pixels down(box[1], box[3], row, ROWS, height), across(box[0], box[2], column, COLUMNS, width);
    for (int v = down.first; v < down.end; ++v)
        for (int u = across.first; u < across.end; ++u) take(pixel(v, u), 1);
#endif
    Pack<T, VECTOR> pack;
    EACH(l, VECTOR) pack.v[l] = convert<T>(result[l]);
    store<VECTOR>(out + thread * VECTOR, pack);
}
