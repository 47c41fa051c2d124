#define AXES $axes
#define OPERANDS $operands

// Adds an element's index in each operand to `at`. The outermost axis needs no division.
HELPER void locate(i64 element, const i64 *sizes, const i64 *strides, i64 *at) {
    for (int axis = AXES - 1; axis >= 0; axis--) {
        if (axis && sizes[axis] == 1) continue;
        i64 coordinate = axis ? peel(&element, sizes[axis]) : element;
        for (int operand = 0; operand < OPERANDS; operand++)
            at[operand] += coordinate * strides[operand * AXES + axis];
    }
}
