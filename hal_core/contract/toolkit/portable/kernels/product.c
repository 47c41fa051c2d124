// A grouped 3-D convolution, with a worker for each output. Its gradients and the matrix product
// are the same sum over taps and channels, with the operands in other roles.

#include "share.c"

// An operand's strides are those of (group, image or filter, channel, depth, height, width).
HELPER i64 index_of(const i64 *strides, i64 group, i64 outer, i64 channel, const i64 *position) {
    return group * strides[0] + outer * strides[1] + channel * strides[2] +
           position[0] * strides[3] + position[1] * strides[4] + position[2] * strides[5];
}

// Finds where a tap meets x, and says whether an element is there. The data's gradient is a
// transposed convolution, whose x has its elements `spacing` apart.
HELPER int meet(const Fields *f, const i64 *position, const i64 *tap, i64 *source) {
    int inside = 1;
    for (int axis = 0; axis < 3; axis++) {
        i64 corner = position[axis] * f->stride[axis] - f->padding[axis];
        source[axis] = corner + tap[axis] * f->dilation[axis];
        if (f->is_transposed) inside &= peel(&source[axis], f->spacing[axis]) == 0;
        inside &= (u64)source[axis] < (u64)f->input[axis];
    }
    return inside;
}

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    Share share = share_of(worker, f);
    // Neighbouring workers write neighbouring outputs.
    i64 image = share.row, group = 0, filter = 0, position[3];
    if (f->filters_inside) filter = peel(&image, f->filters), group = peel(&image, f->groups);
    for (int axis = 2; axis >= 0; axis--) position[axis] = peel(&image, f->output[axis]);
    if (!f->filters_inside) filter = peel(&image, f->filters), group = peel(&image, f->groups);

    Sum sum = {0, 0, 0};
    if (f->stage == FINISH) {
        for (i64 part = 0; part < f->parts; part++) add_to(&sum, PARTIAL(share.row, part).value);
    } else {
        i64 rest = share.first, channel = 0, tap[3] = {0, 0, 0}, source[3];
        if (rest) {
            channel = peel(&rest, f->channels);
            for (int axis = 2; axis >= 0; axis--) tap[axis] = peel(&rest, f->taps[axis]);
        }
        for (i64 left = share.end - share.first; left > 0; channel = 0) {
            i64 count = f->channels - channel < left ? f->channels - channel : left;
            int inside = meet(f, position, tap, source);
            i64 x_index = index_of(f->x_strides, group, image, channel, source);
            i64 w_index = index_of(f->w_strides, group, filter, channel, tap);
            // Padding is multiplied too: 0 times an infinite weight is NaN.
            if (inside || !f->is_transposed)
                for (i64 next = 0; next < count; next++) {
                    scalar value = inside ? READ(x, x_index + next * f->x_strides[2]) : 0;
                    add_to(&sum, value * READ(w, w_index + next * f->w_strides[2]));
                }
            left -= count;
            if (++tap[2] == f->taps[2]) tap[2] = 0, tap[1]++;
            if (tap[1] == f->taps[1]) tap[1] = 0, tap[0]++;
        }
    }
    scalar value = total(sum);
    if (f->stage == PARTS) {
        PARTIAL(share.row, share.part).value = value;
        return;
    }
    if (f->bias_type != ABSENT) value += READ(bias, group * f->bias_group_stride + filter);
    if (f->residual_type != ABSENT)
        value += READ(residual, index_of(f->residual_strides, group, image, filter, position));
    value = activate(value, f->activation);
    WRITE(y, index_of(f->y_strides, group, image, filter, position), value);
}
