// Running totals along the middle axis of [outer, length, inner]. A team of threads walks one piece of one line.
// Macros: ELEMENT, WIDE (what it is combined in), COMBINE (of a and b), NEUTRAL, EXCLUSIVE, TEAM, THREADS and ITEMS.

// All teams of a warp take `steps` steps, since they meet at shuffles. With no `target` it only gives the total.
template <class T>
__device__ __forceinline__ WIDE walk(const T* source, T* target, i64 count, i64 steps, i64 stride, bool whole, WIDE carry) {
    const auto combine = [](WIDE a, WIDE b) -> WIDE { return COMBINE; };
    for (i64 step = 0; step < steps; ++step) {
        const i64 first = (step * TEAM + threadIdx.x % TEAM) * ITEMS;
        WIDE running[ITEMS];
        if (whole && first < count) {
            const auto pack = load<ITEMS>(source + first);
            EACH(i, ITEMS) running[i] = convert<WIDE>(pack.v[i]);
        } else {
            EACH(i, ITEMS) running[i] = first + i < count ? convert<WIDE>(source[(first + i) * stride]) : NEUTRAL;
        }
        EACH(i, ITEMS - 1) running[i + 1] = combine(running[i], running[i + 1]);
        WIDE total = running[ITEMS - 1];
        const WIDE before = combine(carry, scan_team<TEAM>(total, WIDE(NEUTRAL), combine));
        carry = combine(carry, total);
        if (!target || first >= count) continue;
        Pack<T, ITEMS> pack;
        EACH(i, ITEMS) pack.v[i] = convert<T>(i < EXCLUSIVE ? before : combine(before, running[i < EXCLUSIVE ? 0 : i - EXCLUSIVE]));
        if (whole) store<ITEMS>(target + first, pack);
        else EACH(i, ITEMS) if (first + i < count) target[(first + i) * stride] = pack.v[i];
    }
    return carry;
}

// Lines of several pieces take two launches: the first writes each piece's total, and the second starts from those.
extern "C" __global__ void __launch_bounds__(THREADS)
scan(const ELEMENT* source, ELEMENT* target, WIDE* totals, i64 teams, i64 length, i64 inner, i64 piece, i64 pieces,
     i64 finishes) {
    start_next_kernel();
    if (TEAM > 1) inner = 1;
    const i64 team = i64(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / TEAM;
    const i64 column = team % inner, number = team / inner % pieces, outer = team / inner / pieces;
    const bool real = team < teams;
    const i64 count = real ? smaller(piece, length - number * piece) : 0;
    const i64 start = (outer * length + number * piece) * inner + column;
    const auto steps = [](i64 count) { return (count + TEAM * ITEMS - 1) / (TEAM * ITEMS); };
    wait_for_inputs();
    WIDE carry = NEUTRAL;
    if (finishes && pieces > 1) {
        const WIDE* earlier = totals + outer * pieces * inner + column;
        carry = walk<WIDE>(earlier, nullptr, real ? number : 0, steps(TEAM > 1 ? pieces : number), inner, false, carry);
    }
    const bool whole = inner == 1 && length % ITEMS == 0;
    carry = walk(source + start, finishes ? target + start : nullptr, count, steps(smaller(piece, length)), inner, whole, carry);
    if (!finishes && real && threadIdx.x % TEAM == 0) totals[team] = carry;
}
