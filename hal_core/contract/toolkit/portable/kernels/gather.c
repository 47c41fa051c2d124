#include "walk.c"

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    i64 at[OPERANDS] = {0};
    locate(worker, f->sizes, f->strides, at);
    i64 index = load_int64(indices, at[1], f->indices_type);
    if (index < 0) index += f->extent;
    scalar value = 0;
    if ((u64)index < (u64)f->extent) value = READ(x, at[0] + index * f->x_stride);
    else *AS(i32, fault) = 1;
    WRITE(y, at[2], value);
}
