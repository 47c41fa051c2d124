// Max and average pooling in 3-D, with a worker for each output.

// Counts the taps of a window that lie before `limit`.
HELPER i64 taps_before(i64 limit, i64 corner, i64 dilation, i64 window) {
    i64 taps = limit - corner + dilation - 1;
    peel(&taps, dilation);
    return taps < 0 ? 0 : taps > window ? window : taps;
}

HELPER void compute(i64 worker, const Fields *f, $parameters) {
    i64 image = worker, channel = 0, x_index = 0, y_index = 0, counted = 1, taps[3], jumps[3];
    // Neighbouring workers write neighbouring outputs.
    if (f->y_strides[1] == 1) channel = peel(&image, f->channels);
    for (int axis = 2; axis >= 0; axis--) {
        i64 position = peel(&image, f->output[axis]);
        i64 gap = f->dilation[axis], window = f->window[axis];
        i64 corner = position * f->stride[axis] - f->before[axis];
        i64 first = taps_before(0, corner, gap, window);
        taps[axis] = taps_before(f->input[axis], corner, gap, window) - first;
        jumps[axis] = gap * f->x_strides[2 + axis];
        i64 padded = f->input[axis] + f->after[axis];
        counted *= f->count_padding ? taps_before(padded, corner, gap, window) : taps[axis];
        x_index += (corner + first * gap) * f->x_strides[2 + axis];
        y_index += position * f->y_strides[2 + axis];
    }
    if (f->y_strides[1] != 1) channel = peel(&image, f->channels);
    x_index += image * f->x_strides[0] + channel * f->x_strides[1];
    y_index += image * f->y_strides[0] + channel * f->y_strides[1];

    scalar peak = -INFINITE;
    Sum sum = {0, 0, 0};
    for (i64 d = 0; d < taps[0]; d++)
        for (i64 h = 0; h < taps[1]; h++)
            for (i64 w = 0; w < taps[2]; w++) {
                scalar value = READ(x, x_index + d * jumps[0] + h * jumps[1] + w * jumps[2]);
                if (f->is_max) peak = greater(peak, value);
                else add_to(&sum, value);
            }
    WRITE(y, y_index, f->is_max ? peak : total(sum) / (scalar)counted);
}
