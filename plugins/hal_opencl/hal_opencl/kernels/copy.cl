// A strided copy between any two types. One that converts nothing is given integer types, so that
// every bit is kept. `real` is double wherever the device has it.

#include "strided.cl"

bool is_real(long type) {
    return type == TYPE_FLOAT16 || type == TYPE_BFLOAT16 || type == TYPE_FLOAT32 ||
           type == TYPE_FLOAT64;
}

long load_integer(global const char *place, long index, long type) {
    switch (type) {
    case TYPE_BOOL: return place[index] != 0;
    case TYPE_INT8: return place[index];
    case TYPE_UINT8: return (uchar)place[index];
    case TYPE_INT16: return ((global const short *)place)[index];
    case TYPE_UINT16: return ((global const ushort *)place)[index];
    case TYPE_INT32: return ((global const int *)place)[index];
    case TYPE_UINT32: return ((global const uint *)place)[index];
    default: return ((global const long *)place)[index];
    }
}

void store_integer(global char *place, long index, long type, long value) {
    switch (type) {
    case TYPE_BOOL: place[index] = value != 0; break;
    case TYPE_INT8: case TYPE_UINT8: place[index] = value; break;
    case TYPE_INT16: case TYPE_UINT16: ((global short *)place)[index] = value; break;
    case TYPE_INT32: case TYPE_UINT32: ((global int *)place)[index] = value; break;
    default: ((global long *)place)[index] = value;
    }
}

// Rounds to an odd last bit, so that rounding again to half gives what one rounding would.
float round_to_odd(real value) {
    float nearest = value;
    if (nearest == value || !isfinite(nearest)) return nearest;
    return as_float((as_uint(nearest) - (fabs((real)nearest) > fabs(value))) | 1);
}

void convert_real(global char *place, long index, long type, real value) {
    if (type == TYPE_FLOAT64) store(place, index, type, value);
    else if (type == TYPE_FLOAT16) store_float(place, index, type, round_to_odd(value));
    else if (is_real(type)) store_float(place, index, type, value);
    else if (type == TYPE_BOOL) place[index] = value != 0;
    else store_integer(place, index, type, value < 0 ? (long)value : (long)(ulong)value);
}

void convert_integer(global char *place, long index, long type, long value, bool is_unsigned) {
    if (type == TYPE_FLOAT64)
        store(place, index, type, is_unsigned ? (real)(ulong)value : (real)value);
    else if (is_real(type))
        store_float(place, index, type, is_unsigned ? (float)(ulong)value : (float)value);
    else store_integer(place, index, type, value);
}

KERNEL copy(OPERAND(a), OPERAND(b), OPERAND(y), Walk walk) {
    long from = walk.a_type;
    FOR_EACH_ELEMENT(element, walk.count) {
        long3 index = locate(element, &walk);
        if (is_real(from)) {
            real value = from == TYPE_FLOAT64 ? load(PLACE(a), index.s0, from)
                                              : load_float(PLACE(a), index.s0, from);
            convert_real(PLACE(y), index.s2, walk.y_type, value);
        } else {
            long value = load_integer(PLACE(a), index.s0, from);
            convert_integer(PLACE(y), index.s2, walk.y_type, value, from == TYPE_UINT64);
        }
    }
}
