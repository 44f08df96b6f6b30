// out[images, channels, points] is x[images, channels, *sizes] read at grid[images, points, SPATIAL], last axis first.
// A thread has one point, and finds its taps once for up to AT_ONCE channels.

enum Padding { ZEROS, BORDER, REFLECTION };
enum Units { PIXELS, CORNERS, EDGES };  // what -1 and 1 name: nothing, the outer pixels' centres, or their edges
constexpr int TAPS = RADIUS ? 2 * RADIUS : 1;
constexpr int taps_over(int axes) { return axes ? TAPS * taps_over(axes - 1) : 1; }

__device__ __forceinline__ Real brought_back(Real at, Real size) {
    if (PADDING == REFLECTION) {
        const Real edge = UNITS == CORNERS ? 0 : 0.5, period = fmax(2 * (size - 1) + 4 * edge, Real(1));
        at = fmod(fabs(at + edge), period);
        at = smaller(at, period - at) - edge;
    }
    return PADDING == ZEROS ? at : smaller(larger(at, Real(0)), size - 1);
}

// Keys' cubic, or a tent.
__device__ __forceinline__ Real weight_at(Real distance) {
    const Real d = fabs(distance), a = -0.75;
    if (RADIUS < 2) return 1 - d;
    return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (((d - 5) * d + 8) * d - 4);
}

extern "C" __global__ void __launch_bounds__(THREADS)
interpolate(const T* x, const Coordinate* grid, const T* factors, T* out, i64 threads, i64 channels, i64 points SIZE_PARAMETERS) {
    start_next_kernel();
    const Index sizes[SPATIAL] = {SIZES}, shares = (channels + AT_ONCE - 1) / AT_ONCE;
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x, point = thread % Index(points), rest = thread / Index(points);
    const Index image = rest / shares, first = rest % shares * AT_ONCE;
    wait_for_inputs();
    if (thread >= threads) return;

    Index offsets[SPATIAL][TAPS], area = 1;
    Real weights[SPATIAL][TAPS];
    bool present[SPATIAL][TAPS];
    EACH(a, SPATIAL) {
        const Real size = sizes[SPATIAL - 1 - a];
        Real at = convert<Real>(grid[(image * Index(points) + point) * SPATIAL + a]);
        if (UNITS != PIXELS) at = UNITS == CORNERS ? (at + 1) / 2 * (size - 1) : ((at + 1) * size - 1) / 2;
        // As in PyTorch, a cubic filter brings each of its taps back within the image, and the others their centre.
        if (PADDING == ZEROS) at = smaller(larger(at, Real(-4)), size + 4);
        else if (RADIUS < 2) at = brought_back(at, size);
        EACH(t, TAPS) {
            const Real place = RADIUS ? floor(at) + (t + 1 - RADIUS) : rint(at), within = RADIUS < 2 ? place : brought_back(place, size);
            weights[a][t] = weight_at(at - place);
            present[a][t] = within >= 0 && within < size;
            offsets[a][t] = present[a][t] ? min(Index(within), sizes[SPATIAL - 1 - a] - 1) * area : 0;
        }
        area *= sizes[SPATIAL - 1 - a];
    }

    x += (image * Index(channels) + first) * area, out += (image * Index(channels) + first) * Index(points) + point;
    const int count = min(Index(channels) - first, Index(AT_ONCE));
    Real sums[AT_ONCE] = {};
    T nearest[AT_ONCE];
    EACH(choice, taps_over(SPATIAL)) {
        Index offset = 0;
        Real weight = factors ? convert<Real>(factors[image * Index(points) + point]) : 1;
        bool real = true;
        EACH(a, SPATIAL) {
            const int t = choice / taps_over(a) % TAPS;
            offset += offsets[a][t], weight *= weights[a][t], real &= present[a][t];
        }
        EACH(c, AT_ONCE) {
            nearest[c] = real && c < count ? x[c * area + offset] : T{};
            sums[c] += weight * convert<Real>(nearest[c]);
        }
    }
    EACH(c, AT_ONCE) if (c < count) out[c * Index(points)] = RADIUS ? convert<T>(sums[c]) : nearest[c];
}
