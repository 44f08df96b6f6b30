// Greedy non-maximum suppression. A block takes one class of one picture, and its boxes by falling score, THREADS at a
// time: each thread tests its box against those chosen so far, and then the survivors settle it among themselves.
// Macros: THREADS, CENTRED (boxes are a centre and a size), THRESHOLDED (scores have a threshold).

struct Box { f32 y0, x0, y1, x1; };

__device__ __forceinline__ Box box_at(const f32* v) {
    if (CENTRED) return {v[1] - v[3] / 2, v[0] - v[2] / 2, v[1] + v[3] / 2, v[0] + v[2] / 2};
    return {smaller(v[0], v[2]), smaller(v[1], v[3]), larger(v[0], v[2]), larger(v[1], v[3])};
}

// Each product is rounded by itself, so that an overlap which equals the threshold stays equal to it.
__device__ __forceinline__ bool overlaps(const Box& a, const Box& b, f32 most) {
    const f32 height = smaller(a.y1, b.y1) - larger(a.y0, b.y0), width = smaller(a.x1, b.x1) - larger(a.x0, b.x0);
    if (!(height > 0 && width > 0)) return false;
    const f32 both = height * width, first = (a.y1 - a.y0) * (a.x1 - a.x0), second = (b.y1 - b.y0) * (b.x1 - b.x0);
    return both / unfused_difference(unfused_difference(first, -second), both) > most;
}

extern "C" __global__ void __launch_bounds__(THREADS)
suppress(const f32* boxes, const f32* scores, const i64* order, const i64* most_chosen, const f32* most_overlap,
         const f32* least_score, bool* flags, Box* all_chosen, i64 classes, i64 length) {
    constexpr int WORDS = THREADS / 32;
    __shared__ Box candidates[THREADS];
    __shared__ u32 beats[THREADS][WORDS];
    __shared__ bool alive[THREADS];
    __shared__ i64 count;
    start_next_kernel();
    const int me = threadIdx.x;
    const i64 row = i64(blockIdx.x) * length;
    boxes += blockIdx.x / classes * length * 4, scores += row, order += row, flags += row;
    Box* chosen = all_chosen + row;
    if (me == 0) count = 0;
    wait_for_inputs();
    __syncthreads();
    const i64 most = *most_chosen;
    const f32 limit = *most_overlap, least = *least_score;
    i64 start = 0;
    for (; start < length && count < most && !(THRESHOLDED && scores[start] <= least); start += THREADS) {
        const i64 at = start + me, before = count;
        bool lives = at < length && (!THRESHOLDED || scores[at] > least);
        const Box box = lives ? box_at(boxes + 4 * order[at]) : Box{};
        for (i64 other = 0; lives && other < before; ++other) lives = !overlaps(box, chosen[other], limit);
        candidates[me] = box, alive[me] = lives;
        __syncthreads();
        for (int word = 0; lives && word < WORDS; ++word) {
            u32 bits = 0;
            for (int other = larger(32 * word, me + 1); other < 32 * word + 32; ++other)
                bits |= u32(alive[other] && overlaps(box, candidates[other], limit)) << other % 32;
            beats[me][word] = bits;
        }
        __syncthreads();
        if (me == 0) {
            u32 beaten[WORDS] = {};
            i64 total = before;
            EACH(word, WORDS) for (int other = 32 * word; other < 32 * word + 32; ++other) {
                alive[other] = alive[other] && total < most && !(beaten[word] >> other % 32 & 1);
                if (!alive[other]) continue;
                chosen[total++] = candidates[other];
                EACH(later, WORDS) beaten[later] |= beats[other][later];
            }
            count = total;
        }
        __syncthreads();
        if (at < length) flags[at] = alive[me];
    }
    for (i64 at = start + me; at < length; at += THREADS) flags[at] = false;
}
