// Linear attention, token by token. The columns of a head's state [KEY, VALUE] do not meet, so each lives in the
// registers of TEAM lanes, SHARE rows to a lane. Output heads that share a state each keep their own copy of it.
// Macros: ELEMENT, STATE, the heads of each tensor, and DECAYS and RATES, which are how many a token has, if any.

constexpr int HEADS = QUERY_HEADS > STATE_HEADS ? QUERY_HEADS : STATE_HEADS;
constexpr bool WHOLE = KEY == TEAM * SHARE, EACH_DECAYS = DECAYS > STATE_HEADS;
using Share = Pack<ELEMENT, SHARE>;

struct Token {
    Share query, key;
    Pack<ELEMENT, EACH_DECAYS ? SHARE : 1> decay;
    ELEMENT value, rate;
};

__device__ __forceinline__ Share share_of(const ELEMENT* head, int first) {
    if constexpr (WHOLE) return load<SHARE>(head + first);
    Share share;
    EACH(i, SHARE) share.v[i] = first + i < KEY ? head[first + i] : ELEMENT{};
    return share;
}

__device__ __forceinline__ f32 column_product(const f32* state, const Share& factors) {
    f32 halves[2] = {};
    EACH(i, SHARE) halves[i % 2] += state[i] * convert<f32>(factors.v[i]);
    f32 sum[1] = {halves[0] + halves[1]};
    combine_team<TEAM, 1>(sum, [](f32 a, f32 b) { return a + b; });
    return sum[0];
}

extern "C" __global__ void __launch_bounds__(THREADS)
linear_attention(ELEMENT* output, STATE* present, const ELEMENT* queries, const ELEMENT* keys, const ELEMENT* values,
                 const STATE* past, const ELEMENT* decays, const ELEMENT* rates, i64 columns, i64 length, i64 scale) {
    start_next_kernel();
    const i64 wanted = (i64(blockIdx.x) * THREADS + threadIdx.x) / TEAM, own = smaller(wanted, columns - 1);
    const int column = own % VALUE, head = own / VALUE % HEADS, first = threadIdx.x % TEAM * SHARE;
    const int state_head = head / (HEADS / STATE_HEADS);
    const i64 batch = own / VALUE / HEADS, start = ((batch * STATE_HEADS + state_head) * KEY + first) * VALUE + column;
    const auto fetch = [&](i64 position) {
        const i64 row = batch * length + smaller(position, length - 1);
        Token token = {};
        token.query = share_of(queries + (row * QUERY_HEADS + head / (HEADS / QUERY_HEADS)) * KEY, first);
        token.key = share_of(keys + (row * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY, first);
        token.value = values[(row * STATE_HEADS + state_head) * VALUE + column];
#if DECAYS > STATE_HEADS
        token.decay = share_of(decays + row * DECAYS + state_head * KEY, first);
#elif DECAYS
        token.decay.v[0] = decays[row * DECAYS + state_head];
#endif
        if (RATES) token.rate = rates[row * RATES + (RATES > 1 ? state_head : 0)];
        return token;
    };
    wait_for_inputs();
    f32 state[SHARE];
    EACH(i, SHARE) state[i] = first + i < KEY ? convert<f32>(past[start + i * VALUE]) : 0;
    Token next = fetch(0);
    for (i64 position = 0; position < length; ++position) {
        const Token token = next;
        next = fetch(position + 1);
        if (DECAYS) EACH(i, SHARE) state[i] *= exp(convert<f32>(token.decay.v[EACH_DECAYS ? i : 0]));
        f32 update = convert<f32>(token.value);
        if (RATES) update = convert<f32>(token.rate) * (update - column_product(state, token.key));
        EACH(i, SHARE) if (WHOLE || first + i < KEY) state[i] += convert<f32>(token.key.v[i]) * update;
        const f32 result = column_product(state, token.query) * bit_cast<f32>(i32(scale));
        if (own == wanted && first == 0)
            output[((batch * length + position) * HEADS + head) * VALUE + column] = convert<ELEMENT>(result);
    }
    if (own == wanted && head % (HEADS / STATE_HEADS) == 0)
        EACH(i, SHARE) if (first + i < KEY) present[start + i * VALUE] = convert<STATE>(state[i]);
}
