// Every kind of reduction of one expression.

#include "walk.c"
#include "share.c"

// Parts may come in any order, so the place decides between equals. NaN beats every number.
HELPER int beats(scalar value, i64 place, Partial best, int wants_least) {
    if (best.value != best.value) return value != value && place < best.place;
    if (value == best.value) return place < best.place;
    return value != value || (value < best.value) == wants_least;
}

HELPER void take(Sum *sum, Partial *best, scalar value, i64 place, i64 kind) {
    if (kind == REDUCE_SUM || kind == REDUCE_MEAN) {
        add_to(sum, value);
    } else if (kind == REDUCE_PROD) {
        best->value = times(best->value, value);
    } else if (best->place == ABSENT ||
               beats(value, place, *best, kind == REDUCE_MIN || kind == REDUCE_ARGMIN)) {
        best->value = value;
        best->place = place;
    }
}

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    Share share = share_of(worker, f);
    i64 row = f->stage == FINISH ? worker : share.row, kind = f->kind, start[OPERANDS] = {0};
    locate(row, f->sizes, f->strides, start);
    Sum sum = {0, 0, 0};
    Partial best = {1, 0, ABSENT};
    if (f->stage == FINISH) {
        for (i64 part = 0; part < f->parts; part++)
            take(&sum, &best, PARTIAL(row, part).value, PARTIAL(row, part).place, kind);
    } else {
        FOR_EACH_TERM(term, share) {
            i64 at[OPERANDS];
            for (int operand = 0; operand < OPERANDS; operand++) at[operand] = start[operand];
            locate(term, f->term_sizes, f->term_strides, at);
            $expression
            take(&sum, &best, value, term, kind);
        }
    }
    if (kind == REDUCE_SUM || kind == REDUCE_MEAN) best.value = total(sum);
    i64 index = start[OPERANDS - 1];
    int finds_place = kind == REDUCE_ARGMAX || kind == REDUCE_ARGMIN;
    if (f->stage == PARTS) PARTIAL(row, share.part) = best;
    else if (finds_place) store_int64(y0, index, f->y0_type, best.place);
    else WRITE(y0, index, kind == REDUCE_MEAN ? best.value / (scalar)f->terms : best.value);
}
