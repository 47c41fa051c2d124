// A copy between any two types. `scalar` is float64 if either of them is.

#include "walk.c"

HELPER int is_float(i64 type) {
    return type == TYPE_FLOAT16 || type == TYPE_BFLOAT16 || type == TYPE_FLOAT32 ||
           type == TYPE_FLOAT64;
}

// Rounds to an odd last bit, so that rounding again to float16 gives what one rounding would.
HELPER f32 round_to_odd(scalar value) {
    f32 nearest = (f32)value;
    if (nearest == value || value != value) return nearest;
    return float32_of((bits_of(nearest) - ((nearest > value) == (value > 0))) | 1);
}

HELPER i64 saturate(scalar value, i64 least, u64 greatest) {
    if (value != value) return 0;
    if (value <= (scalar)least) return least;
    if (value >= (scalar)greatest) return (i64)greatest;
    return value < 0 ? (i64)value : (i64)(u64)value;
}

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    i64 at[OPERANDS] = {0}, from = f->x_type, to = f->y_type, whole = 0;
    locate(worker, f->sizes, f->strides, at);
    scalar value = 0;
    if (is_float(from)) {
        value = from == TYPE_FLOAT64 ? READ(x, at[0]) : load_float32(x, at[0], from);
        if (to == TYPE_BOOL) whole = value != 0;
        else if (!is_float(to)) whole = saturate(value, f->least, (u64)f->greatest);
    } else {
        whole = load_int64(x, at[0], from);
        if (is_float(to)) value = from == TYPE_UINT64 ? (scalar)(u64)whole : (scalar)whole;
    }
    if (!is_float(to)) store_int64(y, at[1], to, whole);
    else if (to == TYPE_FLOAT64) WRITE(y, at[1], value);
    else store_float32(y, at[1], to, to == TYPE_FLOAT16 ? round_to_odd(value) : (f32)value);
}
