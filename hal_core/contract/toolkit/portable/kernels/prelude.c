// Put before every kernel, after the dialect's types and `scalar`, the type that it computes in.
// How an operand is stored is a run-time argument, so that one kernel serves several types.

#define AS(type, place) ((GLOBAL type *)(place))

HELPER u32 bits_of(f32 value) {
    union { f32 value; u32 bits; } both;
    both.value = value;
    return both.bits;
}

HELPER f32 float32_of(u32 bits) {
    union { f32 value; u32 bits; } both;
    both.bits = bits;
    return both.value;
}

#ifndef LOAD_FLOAT16
#define EXPONENT_GAP ((127u - 15u) << 23)

HELPER f32 from_float16(u32 bits) {
    u32 size = bits & 0x7fff;
    u32 wide = size >= 0x7c00 ? 0x7f800000 | size << 13
               : size < 0x400 ? bits_of((f32)size * (1.0f / (1 << 24)))
                              : (size << 13) + EXPONENT_GAP;
    return float32_of((bits & 0x8000) << 16 | wide);
}

HELPER u16 to_float16(f32 value) {
    u32 size = bits_of(value) & 0x7fffffff, narrow;
    if (value != value) narrow = 0x7e00;
    else if (size >= bits_of(65520.0f)) narrow = 0x7c00;
    // Beside 0.5, float32's last bit is worth the least float16, so the addition does the rounding.
    else if (size < 0x38800000) narrow = bits_of(float32_of(size) + 0.5f) - bits_of(0.5f);
    else narrow = (size - EXPONENT_GAP + 0xfff + (size >> 13 & 1)) >> 13;
    return (u16)((bits_of(value) >> 16 & 0x8000) | narrow);
}

#define LOAD_FLOAT16(place, index) from_float16(AS(u16, place)[index])
#define STORE_FLOAT16(place, index, value) (AS(u16, place)[index] = to_float16(value))
#endif

HELPER u16 to_bfloat16(f32 value) {
    u32 bits = bits_of(value);
    // Rounding could carry a NaN into an infinity or a zero.
    return (u16)(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

HELPER f32 load_float32(GLOBAL const char *place, i64 index, i64 type) {
    if (type == TYPE_FLOAT32) return AS(f32, place)[index];
    if (type == TYPE_FLOAT16) return LOAD_FLOAT16(place, index);
    return float32_of((u32)AS(u16, place)[index] << 16);
}

HELPER void store_float32(GLOBAL char *place, i64 index, i64 type, f32 value) {
    if (type == TYPE_FLOAT32) AS(f32, place)[index] = value;
    else if (type == TYPE_FLOAT16) STORE_FLOAT16(place, index, value);
    else AS(u16, place)[index] = to_bfloat16(value);
}

#define load_float64(place, index, type) (AS(f64, place)[index])
#define store_float64(place, index, type, value) (AS(f64, place)[index] = (value))

#if HAS_FLOAT64
HELPER f64 float64_of(i64 bits) {
    union { f64 value; i64 bits; } both;
    both.bits = bits;
    return both.value;
}
#endif

HELPER i64 load_int64(GLOBAL const char *place, i64 index, i64 type) {
    switch (type) {
    case TYPE_BOOL: return AS(u8, place)[index] != 0;
    case TYPE_INT8: return AS(i8, place)[index];
    case TYPE_UINT8: return AS(u8, place)[index];
    case TYPE_INT16: return AS(i16, place)[index];
    case TYPE_UINT16: return AS(u16, place)[index];
    case TYPE_INT32: return AS(i32, place)[index];
    case TYPE_UINT32: return AS(u32, place)[index];
    default: return AS(i64, place)[index];
    }
}

HELPER void store_int64(GLOBAL char *place, i64 index, i64 type, i64 value) {
    switch (type) {
    case TYPE_BOOL: AS(u8, place)[index] = value != 0; break;
    case TYPE_INT8: case TYPE_UINT8: AS(u8, place)[index] = (u8)value; break;
    case TYPE_INT16: case TYPE_UINT16: AS(u16, place)[index] = (u16)value; break;
    case TYPE_INT32: case TYPE_UINT32: AS(u32, place)[index] = (u32)value; break;
    default: AS(i64, place)[index] = value;
    }
}

#define load_uint64(place, index, type) ((u64)load_int64(place, index, type))
#define store_uint64(place, index, type, value) store_int64(place, index, type, (i64)(value))

// An element of a kernel's operand, as a `scalar`.
#define READ(operand, index) load(operand, index, f->operand##_type)
#define WRITE(operand, index, value) store(operand, index, f->operand##_type, value)

// Takes the innermost coordinate off a flat index.
HELPER i64 peel(i64 *index, i64 size) {
    if (size == 1) return 0;
    i64 outer = *index / size, coordinate = *index - outer * size;
    *index = outer;
    return coordinate;
}

// A sum in two levels, whose rounding error stays small over millions of terms.
typedef struct {
    scalar recent, earlier;
    i32 terms;
} Sum;

HELPER void add_to(Sum *sum, scalar term) {
    sum->recent = plus(sum->recent, term);
    if (++sum->terms == 1024) {
        sum->earlier = plus(sum->earlier, sum->recent);
        sum->recent = 0;
        sum->terms = 0;
    }
}

HELPER scalar total(Sum sum) { return plus(sum.earlier, sum.recent); }
