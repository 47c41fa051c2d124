#include "walk.c"

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    i64 at[OPERANDS] = {0};
    locate(worker, f->sizes, f->strides, at);
    $expression
}
