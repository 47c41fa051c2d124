// Max and average pooling in 3-D, with one worker for each output.

typedef struct {
    long input, output, window, stride, before, after, dilation, x_stride, y_stride;
} Axis;

typedef struct {
    long count, channels, x_image, x_channel, y_image, y_channel;
    long type, is_max, count_padding;
    Axis d, h, w;
} Pooling;

// The part of a window that lies in the input.
typedef struct {
    long x_index, x_step, taps, counted, y_index;
} Span;

long taps_before(long limit, long corner, Axis axis) {
    return clamp((limit - corner + axis.dilation - 1) / axis.dilation, 0L, axis.window);
}

Span span(long position, Axis axis, bool count_padding) {
    long corner = position * axis.stride - axis.before, first = taps_before(0, corner, axis);
    long taps = taps_before(axis.input, corner, axis) - first;
    Span result = {
        (corner + first * axis.dilation) * axis.x_stride,
        axis.dilation * axis.x_stride,
        taps,
        count_padding ? taps_before(axis.input + axis.after, corner, axis) : taps,
        position * axis.y_stride,
    };
    return result;
}

KERNEL pool(OPERAND(x), OPERAND(y), Pooling p) {
    long rest = worker_number(), channel;
    if (rest >= p.count) return;
    // Neighbouring workers write neighbouring outputs.
    if (p.y_channel == 1) channel = peel(&rest, p.channels);
    Span w = span(peel(&rest, p.w.output), p.w, p.count_padding);
    Span h = span(peel(&rest, p.h.output), p.h, p.count_padding);
    Span d = span(peel(&rest, p.d.output), p.d, p.count_padding);
    if (p.y_channel != 1) channel = peel(&rest, p.channels);
    long image = rest;

    long start = image * p.x_image + channel * p.x_channel + d.x_index + h.x_index + w.x_index;
    real peak = -INFINITY;
    Sum sum = {0};
    for (long i = 0; i < d.taps; i++)
        for (long j = 0; j < h.taps; j++)
            for (long k = 0; k < w.taps; k++) {
                real x = load(PLACE(x), start + i * d.x_step + j * h.x_step + k * w.x_step, p.type);
                if (p.is_max) peak = greater(peak, x);
                else add_to(&sum, x);
            }
    long index = image * p.y_image + channel * p.y_channel + d.y_index + h.y_index + w.y_index;
    store(PLACE(y), index, p.type,
          p.is_max ? peak : total(sum) / (d.counted * h.counted * w.counted));
}
