// A grouped 3-D convolution as a matrix product, in which a row is an output position, a column a
// filter, and the sum runs over taps and channels.

typedef struct {
    long d, h, w;
} Extent;

typedef struct {
    long group, outer, channel;  // `outer` is the batch, or for the weights the filter
    Extent spatial;
} Strides;

typedef struct {
    long groups, rows, filters, channels, depth;  // within one group; depth = taps * channels
    Extent input, output, taps, stride, padding, dilation;
    Strides x, w, residual, y;
    long w_start;  // where the first tap lies: the far corner if the kernel is flipped
    long type, bias_type, bias_group_stride, activation;
} Product;

long3 vector(Extent extent) { return (long3)(extent.d, extent.h, extent.w); }

long along(long3 position, Extent strides) {
    return position.s0 * strides.d + position.s1 * strides.h + position.s2 * strides.w;
}

long index_of(Strides strides, long group, long outer, long3 position) {
    return group * strides.group + outer * strides.outer + along(position, strides.spatial);
}

// Takes a position off a flat index, and leaves what is further out.
long3 peel_position(long *index, Extent extent) {
    long w = peel(index, extent.w), h = peel(index, extent.h);
    return (long3)(peel(index, extent.d), h, w);
}

bool is_inside(long3 position, Extent extent) {
    return (ulong)position.s0 < extent.d && (ulong)position.s1 < extent.h &&
           (ulong)position.s2 < extent.w;
}

// Applies the epilogue. `y_row` and `residual_row` are the indices of the row's first filter.
void finish(scalar sum, const Product *p, long group, long filter, global const char *bias,
            global const char *residual, long residual_row, global char *y, long y_row) {
    if (p->bias_type != ABSENT)
        sum += load(bias, group * p->bias_group_stride + filter, p->bias_type);
    if (residual) sum += load(residual, residual_row + filter * p->residual.channel, p->type);
    store(y, y_row + filter * p->y.channel, p->type, activate(sum, p->activation));
}
