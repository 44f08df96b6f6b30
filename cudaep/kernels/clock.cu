// Reads the GPU's clock between the steps of a paged run. clock.py says what each moment is.
#include "primitives.cuh"

enum Moment { START, NEEDED, ARRIVED, LAST_ARRIVED };

struct Run { i64 started, needed, waited; };
struct Totals { i64 nbytes, streaming, waited, runs; };

extern "C" __global__ void __launch_bounds__(32) read_clock(i64 moment, Run* run, Totals* totals, i64 nbytes) {
    wait_for_inputs();
    if (threadIdx.x) return;
    const i64 now = nanoseconds();
    if (moment == START) *run = {now, now, 0};
    else if (moment == NEEDED) run->needed = now;
    else run->waited += now - run->needed;
    // The totals lie across the link, so they are touched once a run.
    if (moment == LAST_ARRIVED) {
        const Totals before = *totals;
        totals->nbytes = before.nbytes + nbytes;
        totals->streaming = before.streaming + now - run->started;
        totals->waited = before.waited + run->waited * before.runs;
    }
}
