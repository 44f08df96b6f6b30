// Writes `count` slices of `width` elements into the slots that indices name, with one result whatever the order in
// which threads run. A macro in capitals chooses each kernel. SLOT is the type of a slot's number.
//
// LOCATE is statements that add to `slot`, from `indices` and the update's number in `rest`. An update with a bad
// index gets the slot -1 and is dropped, since the data may be the caller's own.

__device__ __forceinline__ i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

#ifdef COMBINE
// Combines `target` with terms[row(k) * width], for k from 0 until `row` is negative.
template <class Row>
__device__ __forceinline__ void combine_in_turn(ELEMENT* target, const ELEMENT* terms, i64 width, Row row) {
    constexpr int BATCH = 4;  // loads in flight
    WIDE a = convert<WIDE>(*target);
    i64 done = 0;
    for (bool more = true; more;) {
        i64 rows[BATCH];
        WIDE batch[BATCH];
        EACH(i, BATCH) rows[i] = row(done + i);
        EACH(i, BATCH) batch[i] = convert<WIDE>(rows[i] >= 0 ? terms[rows[i] * width] : ELEMENT{});
        EACH(i, BATCH) if (const WIDE b = batch[i]; rows[i] >= 0) a = COMBINE, ++done;
        more = rows[BATCH - 1] >= 0;
    }
    if (AVERAGES) a = floored_mean(a, WIDE(done + 1));
    *target = convert<ELEMENT>(a);
}
#endif

#if defined(TILE)
// A block takes `columns` of each of `taken` updates, among which are all that share their slots. They find each other
// in a hash table, whose lists are in no fixed order, so each looks through its own for the update that follows it.
extern "C" __global__ void __launch_bounds__(TILE)
scatter_tiles(ELEMENT* data, const ELEMENT* updates, const INDEX* indices, i64* fault, i64 count, i64 width, i64 taken,
              i64 columns PARAMETERS) {
    __shared__ SLOT slots[TILE];
    __shared__ int heads[2 * TILE], links[TILE], successors[TILE];
    __shared__ bool writes[TILE];
    start_next_kernel();
    const int me = threadIdx.x;
    const u32 pieces = SLOT_COUNT(width + columns - 1) / SLOT_COUNT(columns);
    const i64 first = blockIdx.x / pieces * taken, start = blockIdx.x % pieces * columns, update = first + me;
    const u32 own = smaller(taken, count - first), across = smaller(columns, width - start);
    heads[me] = heads[TILE + me] = -1;
    __syncthreads();
    wait_for_inputs();
    i64 slot = -1;
    if (me < own) {
        SLOT_COUNT rest = update;
        IndexCheck check;
        slot = 0;
        LOCATE
        check.report(fault);
        slots[me] = slot = check.bad_code ? -1 : slot;
    }
    int* head = heads + __umulhi(u32(slot) * 0x9e3779b1u, 2 * TILE);
    if (slot >= 0) links[me] = atomicExch(head, me);
    __syncthreads();
    int earliest = me, successor = TILE;
    for (int other = slot >= 0 ? *head : -1; other >= 0; other = links[other]) {
        if (slots[other] != slot) continue;
        earliest = min(earliest, other);
        if (other > me) successor = min(successor, other);
    }
    successors[me] = successor;
    writes[me] = slot >= 0 && (REPLACES ? successor == TILE : earliest == me);
    __syncthreads();
    updates += first * width;
    for (u32 place = me; place < own * across; place += TILE) {
        int next = place / across;
        if (!writes[next]) continue;
        const i64 column = start + place % across;
        ELEMENT* target = data + slots[next] * width + column;
#if REPLACES
        *target = updates[next * width + column];
#else
        combine_in_turn(target, updates + column, width, [&](i64) {
            const int row = next < TILE ? next : -1;
            if (row >= 0) next = successors[row];
            return row;
        });
#endif
    }
}

#elif defined(LOCATE)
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

#elif !defined(COMBINE)
extern "C" __global__ void write_updates(ELEMENT* data, const ELEMENT* updates, const SLOT* slots,
                                         const SLOT_COUNT* owners, i64 count, i64 words) {
    start_next_kernel();
    const i64 word = thread_number();
    wait_for_inputs();
    if (word >= count * words) return;
    const SLOT_COUNT update = SLOT_COUNT(word) / SLOT_COUNT(words);
    const ELEMENT value = updates[word];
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
    updates += (first - SLOT_COUNT(first) % SLOT_COUNT(sorted)) * width + column;
    combine_in_turn(data + slot * width + column, updates, width, [&](i64 k) {
        return first + k < count && slots[first + k] == slot ? order[first + k] : -1;
    });
}
#endif
