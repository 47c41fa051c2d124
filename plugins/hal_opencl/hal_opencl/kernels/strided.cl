// The walk over strided operands that copy.cl and elementwise.cl share.

typedef struct {
    long size, a, b, y;
} Axis;

typedef struct {
    long count, a_type, y_type, kind, activation, inner_axes;
    Axis outermost, inner[MOST_AXES - 1];  // the innermost first
} Walk;

// Returns an element's index in a, b and y.
long3 locate(long element, const Walk *walk) {
    long3 index = 0;
    for (int axis = 0; axis < MOST_AXES - 1 && axis < walk->inner_axes; axis++) {
        Axis inner = walk->inner[axis];
        index += peel(&element, inner.size) * (long3)(inner.a, inner.b, inner.y);
    }
    return index + element * (long3)(walk->outermost.a, walk->outermost.b, walk->outermost.y);
}

// Neighbouring workers take neighbouring elements.
#define FOR_EACH_ELEMENT(element, count)                                                \
    for (long element = group_number() * GROUP_ELEMENTS + get_local_id(0),              \
              end = min((group_number() + 1) * GROUP_ELEMENTS, count);                  \
         element < end; element += GROUP_SIZE)
