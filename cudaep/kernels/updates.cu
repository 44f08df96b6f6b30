// Writes `count` slices of `width` elements into the slots that indices name, with one result whatever the order in
// which threads run. A macro in capitals chooses each kernel. SLOT is the type of a slot's number.

__device__ __forceinline__ i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

#if defined(LOCATE)
// LOCATE is statements that add to `slot`, from `indices` and the update's number in `rest`. An update with a bad
// index gets the slot -1 and is dropped, since the data may be the caller's own.
extern "C" __global__ void locate_updates(const INDEX* indices, SLOT* slots, SLOT_COUNT* owners, i64* fault,
                                          i64 count PARAMETERS) {
    start_next_kernel();
    const i64 update = thread_number();
    wait_for_inputs();
    if (update >= count) return;
    i64 slot = 0;
    SLOT_COUNT rest = update;
    IndexCheck check;
    LOCATE
    check.report(fault);
    slots[update] = check.bad_code ? -1 : slot;
    if (CLAIMS) owners[slot] = 0;
}

#elif defined(CLAIM)
// Of the updates of one slot, the last owns it.
extern "C" __global__ void claim_slots(const SLOT* slots, SLOT_COUNT* owners, i64 count) {
    start_next_kernel();
    const i64 update = thread_number();
    wait_for_inputs();
    if (update < count && slots[update] >= 0) atomicMax(owners + slots[update], SLOT_COUNT(update));
}

#elif defined(WORD)
extern "C" __global__ void write_updates(WORD* data, const WORD* updates, const SLOT* slots, const SLOT_COUNT* owners,
                                         i64 count, i64 words) {
    start_next_kernel();
    const i64 word = thread_number();
    wait_for_inputs();
    if (word >= count * words) return;
    const SLOT_COUNT update = SLOT_COUNT(word) / SLOT_COUNT(words);
    const WORD value = updates[word];
    const i64 slot = slots[update];
    if (slot >= 0 && owners[slot] == update) data[(slot - i64(update)) * words + word] = value;
}

#else
// Each stretch of `sorted` slots is in order and shares none with another, and `order` has the update behind each,
// counted within it. The first thread of a slot combines them all in turn.
extern "C" __global__ void combine_updates(ELEMENT* data, const ELEMENT* updates, const SLOT* slots, const i64* order,
                                           i64 count, i64 width, i64 sorted) {
    start_next_kernel();
    const i64 first = SLOT_COUNT(thread_number()) / SLOT_COUNT(width), column = thread_number() - first * width;
    wait_for_inputs();
    if (thread_number() >= count * width || slots[first] < 0 || (first > 0 && slots[first - 1] == slots[first])) return;
    const SLOT slot = slots[first];
    ELEMENT* target = data + slot * width + column;
    WIDE a = convert<WIDE>(*target);
    updates += (first - SLOT_COUNT(first) % SLOT_COUNT(sorted)) * width + column;
    i64 next = first;
    for (bool more = true; more;) {
        constexpr int BATCH = 4;  // loads in flight
        WIDE terms[BATCH];
        bool live[BATCH];
        EACH(i, BATCH) live[i] = next + i < count && slots[next + i] == slot;
        EACH(i, BATCH) terms[i] = convert<WIDE>(updates[order[live[i] ? next + i : first] * width]);
        EACH(i, BATCH) if (const WIDE b = terms[i]; live[i]) a = COMBINE, ++next;
        more = live[BATCH - 1];
    }
    if (AVERAGES) a = floored_mean(a, WIDE(next - first + 1));
    *target = convert<ELEMENT>(a);
}
#endif
