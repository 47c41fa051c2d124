// Softmax, log-softmax and their gradients. A team of neighbouring workers shares each row.

typedef struct {
    long rows, length, inner, team, type, is_log, is_backward;
} Rows;

KERNEL softmax(OPERAND(x), OPERAND(dy), OPERAND(y), Rows p) {
    local scalar peaks[GROUP_SIZE], totals[GROUP_SIZE];
    int worker = get_local_id(0), member = worker % (int)p.team, leader = worker - member;
    long row = worker_number() / p.team;
    // A spare worker has nothing to do, but takes the same path past the barriers.
    long length = row < p.rows ? p.length : 0;
    long start = row / p.inner * p.length * p.inner + row % p.inner;
#define FOR_EACH_INDEX(index) \
    for (long index = start + member * p.inner; index < start + length * p.inner; \
         index += p.team * p.inner)

    scalar peak = -INFINITY;
    if (!p.is_backward) FOR_EACH_INDEX(index) peak = greater(peak, load(PLACE(x), index, p.type));
    peaks[worker] = peak;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < p.team; other++) peak = greater(peak, peaks[leader + other]);

    // An infinite peak meets itself here, which makes the whole row NaN.
    Sum share = {0};
    FOR_EACH_INDEX(index) {
        scalar x = load(PLACE(x), index, p.type);
        if (p.is_backward) add_to(&share, load(PLACE(dy), index, p.type) * (p.is_log ? 1 : x));
        else add_to(&share, exp(x - peak));
    }
    totals[worker] = total(share);
    barrier(CLK_LOCAL_MEM_FENCE);
    scalar sum = 0;
    for (int other = 0; other < p.team; other++) sum += totals[leader + other];

    scalar log_sum = log(sum);
    FOR_EACH_INDEX(index) {
        scalar x = load(PLACE(x), index, p.type), result;
        if (p.is_backward) {
            scalar dy = load(PLACE(dy), index, p.type);
            result = p.is_log ? dy - exp(x) * sum : x * (dy - sum);
        } else {
            result = p.is_log ? x - peak - log_sum : exp(x - peak) / sum;
        }
        store(PLACE(y), index, p.type, result);
    }
}
