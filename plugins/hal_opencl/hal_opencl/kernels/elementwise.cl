#include "strided.cl"

KERNEL elementwise(OPERAND(a), OPERAND(b), OPERAND(y), Walk walk, real scalar) {
    FOR_EACH_ELEMENT(element, walk.count) {
        long3 index = locate(element, &walk);
        real value = load(PLACE(a), index.s0, walk.a_type);
        if (walk.kind == ACTIVATE) {
            value = activate(value, walk.activation);
        } else {
            real other = b_memory ? load(PLACE(b), index.s1, walk.a_type) : scalar;
            value = walk.kind == ADD ? value + other : walk.kind == MULTIPLY ? value * other : NAN;
        }
        store(PLACE(y), index.s2, walk.y_type, value);
    }
}
