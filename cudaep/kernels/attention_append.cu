// Before flash attention over a cache: finishes the new keys and values into it, and the queries into `out`.
//
// A team takes several rows of one token and key head, which share their angles and much address arithmetic:
// TEAM_QUERIES of the group's queries, and in the first part also the key and the value.

#include "attention_rotary.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attention_append(PARAMETERS, i64 starts_next) {
    if (starts_next) start_next_kernel();
    const Problem p = {ARGUMENTS};
    const u32 team = blockIdx.x / PARTS * (THREADS / ROW_TEAM) + threadIdx.x / ROW_TEAM, part = blockIdx.x % PARTS;
    const u32 key_head = team % u32(p.key_heads), tokens_before = team / u32(p.key_heads);
    const u32 token = tokens_before % u32(p.queries), batch = tokens_before / u32(p.queries);
    const u32 first_query = part * TEAM_QUERIES, first_head = key_head * GROUP + first_query;
    const auto if_so = [&](bool exists, Kind kind) { return exists && batch < p.batch ? kind : Kind::NONE; };

    wait_for_inputs();
    const Lengths lengths = read_lengths(p, batch < p.batch ? batch : 0);
    const Sequence sequence(p, lengths);
    if (key_head == 0) report_misfit(p, lengths);
    Slice angles, slices[TEAM_QUERIES + 1];
    angles.find(p, sequence, if_so(true, Kind::QUERY), batch, first_head, token);
    angles.read_angles(p);
    Slice& key = slices[TEAM_QUERIES];
    EACH(i, TEAM_QUERIES + 1) {
        slices[i] = angles;
        if (i < TEAM_QUERIES)
            slices[i].aim(p, if_so(first_query + i < GROUP, Kind::QUERY), batch, first_head + i, token);
        else
            key.aim(p, if_so(part == 0 && int(token) < sequence.count, Kind::KEY), batch, key_head, token);
        slices[i].read_row(p);
    }
    const auto value = Slice::raw<8>(key.exists() ? p.new_v.rows(batch, key_head)[token] + key.column : key.row);
    const auto write = [&](const Slice& slice, T* row, Slice::Raw<8> words) {
        if (slice.exists()) store((u32*)(row + slice.column), words);
    };
    EACH(i, TEAM_QUERIES) write(slices[i], p.out.rows(batch, first_head + i)[token], slices[i].finished(p));
    write(key, p.k.rows(batch, key_head)[sequence.offset + token], key.finished(p));
    write(key, p.v.rows(batch, key_head)[sequence.offset + token], value);
}
