// One worker applies all the updates that could meet, in order, so it needs no atomic operations.

#include "walk.c"

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    i64 at[OPERANDS] = {0};
    locate(worker, f->sizes, f->strides, at);
    for (i64 turn = 0; turn < f->turns; turn++) {
        i64 index = load_int64(indices, at[0] + turn * f->turn_strides[0], f->indices_type);
        if (index < 0) index += f->extent;
        if ((u64)index >= (u64)f->extent) {
            *AS(i32, fault) = 1;
            continue;
        }
        i64 target = at[2] + index * f->y_stride;
        scalar value = READ(updates, at[1] + turn * f->turn_strides[1]), old = READ(y, target);
        if (f->combine == COMBINE_ADD) value = plus(old, value);
        if (f->combine == COMBINE_MAXIMUM) value = greater(old, value);
        if (f->combine == COMBINE_MINIMUM) value = lesser(old, value);
        WRITE(y, target, value);
    }
}
