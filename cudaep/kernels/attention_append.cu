// Before flash attention over a cache: finishes the new keys and values into it, and the queries into `out`.

#include "attention_rotary.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attention_append(PARAMETERS) {
    start_next_kernel();
    const Problem p = {ARGUMENTS};
    const u32 key_heads = p.key_heads, rows = key_heads * (ROTARY || NORM ? 2 + GROUP : 2);
    const u64 index = u64(blockIdx.x) * (THREADS / ROW_TEAM) + threadIdx.x / ROW_TEAM;
    const u32 row = index % rows, tokens_before = index / rows;
    const u32 token = tokens_before % u32(p.queries), batch = tokens_before / u32(p.queries);
    Kind kind = row < key_heads ? Kind::KEY : row < 2 * key_heads ? Kind::VALUE : Kind::QUERY;
    const u32 head = row - min(row / key_heads, 2u) * key_heads;

    wait_for_inputs();
    const Lengths lengths = read_lengths(p, batch < p.batch ? batch : 0);
    const Sequence sequence(p, lengths);
    if (row == 0) report_misfit(p, lengths);
    if (batch >= p.batch || (kind != Kind::QUERY && int(token) >= sequence.count)) kind = Kind::NONE;
    Slice slice;
    slice.find(p, sequence, kind, batch, head, token);
    slice.read(p);
    const auto result = slice.finished(p);
    if (!slice.exists()) return;
    T* target = kind == Kind::QUERY ? p.out.rows(batch, head)[token]
                : kind == Kind::KEY ? p.k.rows(batch, head)[sequence.offset + token]
                                    : p.v.rows(batch, head)[sequence.offset + token];
    store((u32*)(target + slice.column), result);
}
