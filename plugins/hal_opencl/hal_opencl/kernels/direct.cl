// One worker for each output: for products too narrow to fill a tile, such as depthwise ones.

#include "product.cl"

KERNEL direct(OPERAND(x), OPERAND(w), OPERAND(bias), OPERAND(residual), OPERAND(y), Product p) {
    long rest = worker_number(), group, filter;
    if (rest >= p.groups * p.rows * p.filters) return;
    // Neighbouring workers write neighbouring outputs.
    bool channels_last = p.y.spatial.w != 1;
    if (channels_last) filter = peel(&rest, p.filters), group = peel(&rest, p.groups);
    long3 position = peel_position(&rest, p.output);
    if (!channels_last) filter = peel(&rest, p.filters), group = peel(&rest, p.groups);
    long image = rest;

    long3 corner = position * vector(p.stride) - vector(p.padding);
    Sum sum = {0};
    for (long d = 0; d < p.taps.d; d++)
        for (long h = 0; h < p.taps.h; h++)
            for (long w = 0; w < p.taps.w; w++) {
                long3 tap = (long3)(d, h, w), source = corner + tap * vector(p.dilation);
                bool inside = is_inside(source, p.input);
                long x_index = index_of(p.x, group, image, source);
                long w_index = p.w_start + index_of(p.w, group, filter, tap);
                for (long c = 0; c < p.channels; c++) {
                    // Padding is multiplied too: 0 times an infinite weight is NaN.
                    real input = inside ? load(PLACE(x), x_index + c * p.x.channel, p.type) : 0;
                    add_to(&sum, input * load(PLACE(w), w_index + c * p.w.channel, p.type));
                }
            }
    finish(total(sum), &p, group, filter, PLACE(bias), PLACE(residual),
           index_of(p.residual, group, image, position), PLACE(y),
           index_of(p.y, group, image, position));
}
