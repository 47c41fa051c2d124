// Running sums. A part starts from the totals of the parts before it.

#include "walk.c"
#include "share.c"

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    Share share = share_of(worker, f);
    i64 start[OPERANDS] = {0};
    locate(share.row, f->sizes, f->strides, start);
    Sum sum = {0, 0, 0};
    if (f->stage == FINISH)
        for (i64 part = 0; part < share.part; part++) add_to(&sum, PARTIAL(share.row, part).value);
    FOR_EACH_TERM(term, share) {
        i64 at[OPERANDS];
        for (int operand = 0; operand < OPERANDS; operand++)
            at[operand] = start[operand] + term * f->term_strides[operand];
        $expression
        add_to(&sum, value);
        if (f->stage != PARTS) WRITE(y0, at[OPERANDS - 1], total(sum));
    }
    if (f->stage == PARTS) PARTIAL(share.row, share.part).value = total(sum);
}
