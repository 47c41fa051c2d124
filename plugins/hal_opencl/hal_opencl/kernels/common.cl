// Put before every kernel. The macros in capitals that no file defines come from the host.

#if DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
#define SQRT_HALF M_SQRT1_2
#else
typedef float real;
#define SQRT_HALF M_SQRT1_2_F
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
// OpenCL has no pointer into the middle of a buffer, so the offset travels beside it.
#define OPERAND(name) global char *name##_memory, long name##_offset
#define PLACE(name) (name##_memory + name##_offset)
#define ABSENT (-1)

// There may be a few more groups than were asked for.
long group_number(void) { return get_group_id(2) * (long)get_num_groups(1) + get_group_id(1); }

long worker_number(void) { return group_number() * GROUP_SIZE + get_local_id(0); }

// Takes the innermost coordinate off a flat index.
long peel(long *index, long size) {
    long outer = *index / size, coordinate = *index - outer * size;
    *index = outer;
    return coordinate;
}

ushort to_bfloat16(float value) {
    uint bits = as_uint(value);
    // Rounding could carry a NaN into an infinity or a zero.
    return isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// vload_half and vstore_half are core OpenCL: they need no cl_khr_fp16.
float load_float(global const char *place, long index, long type) {
    if (type == TYPE_FLOAT32) return ((global const float *)place)[index];
    if (type == TYPE_FLOAT16) return vload_half(0, (global const half *)(place + 2 * index));
    return as_float((uint)((global const ushort *)place)[index] << 16);
}

void store_float(global char *place, long index, long type, float value) {
    if (type == TYPE_FLOAT32) ((global float *)place)[index] = value;
    else if (type == TYPE_FLOAT16) vstore_half_rte(value, 0, (global half *)(place + 2 * index));
    else ((global ushort *)place)[index] = to_bfloat16(value);
}

#if DOUBLE
#define load(place, index, type) (((global const double *)(place))[index])
#define store(place, index, type, value) (((global double *)(place))[index] = (value))
#else
#define load load_float
#define store store_float
#endif

// Comparisons, since fmax, fmin and clamp drop NaN.
real greater(real a, real b) { return a > b || isnan(a) ? a : b; }

real clip_0_6(real x) { return x < 0 ? 0 : x > 6 ? 6 : x; }

// Not inlined: a copy of these functions at each use makes compiling several times slower.
__attribute__((noinline)) real smooth_activation(real x, long activation) {
    if (activation == TANH) return tanh(x);
    if (activation == GELU) return x / 2 * erfc(-x * SQRT_HALF);
    return (activation == SILU ? x : 1) / (1 + exp(-x));
}

real activate(real x, long activation) {
    if (activation == 0) return x;
    if (activation == RELU) return x < 0 ? 0 : x;
    if (activation == RELU6) return clip_0_6(x);
    if (activation == HARDSWISH) return x * (clip_0_6(x + 3) / 6);
    return smooth_activation(x, activation);
}

// A sum in two levels, whose rounding error stays small over millions of terms.
typedef struct {
    real recent, earlier;
    int terms;
} Sum;

void add_to(Sum *sum, real term) {
    sum->recent += term;
    if (++sum->terms == 1024) {
        sum->earlier += sum->recent;
        sum->recent = 0;
        sum->terms = 0;
    }
}

real total(Sum sum) { return sum.earlier + sum.recent; }
