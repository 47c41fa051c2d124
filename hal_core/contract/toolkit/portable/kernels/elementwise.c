// Every sum, product and activation of floats, so that these common maps are one kernel.

#include "walk.c"

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    i64 at[OPERANDS] = {0};
    locate(worker, f->sizes, f->strides, at);
    scalar value = READ(a, at[0]);
    scalar other = f->b_type == ABSENT ? scalar_of(f->number) : READ(b, at[1]);
    if (f->adds) value += other;
    if (f->multiplies) value *= other;
    WRITE(y, at[2], activate(value, f->activation));
}
