// Softmax, log-softmax and their gradients.

#include "share.c"

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    Share share = share_of(worker, f);
    i64 outer = share.row, start = peel(&outer, f->inner);
    start += outer * f->terms * f->inner;
    int is_forward = f->dy_type == ABSENT;

    scalar peak = -INFINITE;
    Sum sum = {0, 0, 0};
    if (f->stage == FINISH) {
        for (i64 part = 0; part < f->parts; part++)
            peak = greater(peak, PARTIAL(share.row, part).peak);
        for (i64 part = 0; part < f->parts; part++) {
            Partial partial = PARTIAL(share.row, part);
            add_to(&sum, partial.value * (is_forward ? exponential(partial.peak - peak) : 1));
        }
    } else {
        if (is_forward)
            FOR_EACH_TERM(term, share) peak = greater(peak, READ(x, start + term * f->inner));
        // A part that is all -inf adds nothing. A peak of +inf meets itself, and makes the row NaN.
        scalar shift = peak == -INFINITE ? 0 : peak;
        FOR_EACH_TERM(term, share) {
            i64 index = start + term * f->inner;
            scalar value = READ(x, index);
            if (is_forward) add_to(&sum, exponential(value - shift));
            else add_to(&sum, READ(dy, index) * (f->is_log ? 1 : value));
        }
    }
    scalar all = total(sum);
    if (f->stage == PARTS) {
        Partial partial = {all, peak, 0};
        PARTIAL(share.row, share.part) = partial;
        return;
    }

    scalar log_all = logarithm(all);
    FOR_EACH_TERM(term, share) {
        i64 index = start + term * f->inner;
        scalar value = READ(x, index);
        if (is_forward && f->is_log) value = value - peak - log_all;
        else if (is_forward) value = exponential(value - peak) / all;
        else if (f->is_log) value = READ(dy, index) - exponential(value) * all;
        else value *= READ(dy, index) - all;
        WRITE(y, index, value);
    }
}
