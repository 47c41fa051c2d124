/* A window that slides over channels-last images, for convolution and pooling. Two dimensions
 * are seen as three, with a depth of 1. */
#pragma once
#include "common.h"

typedef struct {
  int rank; /* of the tensors */
  int taps[3], before[3], after[3], stride[3], dilation[3];
} Window;

/* `pad` has two numbers for each spatial axis, the others one. */
static inline int window_set(Window *window, int rank, const int *taps, const int *pad,
                             const int *stride, const int *dilation) {
  NEED((rank == 4 || rank == 5) && pad && stride && dilation);
  *window = (Window){rank, {1, 1, 1}, {0}, {0}, {1, 1, 1}, {1, 1, 1}};
  int swapped = has_quirk("pads_swapped");
  for (int given = 0, axis = 5 - rank; axis < 3; given++, axis++) {
    window->taps[axis] = taps ? taps[given] : 1;
    window->before[axis] = pad[2 * given + swapped];
    window->after[axis] = pad[2 * given + !swapped];
    window->stride[axis] = stride[given];
    window->dilation[axis] = dilation[given];
    NEED(window->before[axis] >= 0 && window->after[axis] >= 0);
    NEED(window->taps[axis] >= 1 && stride[given] >= 1 && dilation[given] >= 1);
  }
  return 0;
}

static inline int64_t image_size(const Tensor *image, int axis) {
  return axis + image->rank < 5 ? 1 : image->sizes[axis + image->rank - 4];
}

static inline int64_t channels(const Tensor *image) { return image->sizes[image->rank - 1]; }

static inline int window_check(const Window *window, const Tensor *x, const Tensor *y, bool ceil) {
  int layout = window->rank == 4 ? CNNL_LAYOUT_NHWC : CNNL_LAYOUT_NDHWC;
  NEED(window->rank && x->layout == layout && y->layout == layout);
  NEED(x->sizes[0] == y->sizes[0] && x->type == y->type);
  for (int axis = 0; axis < 3; axis++) {
    int64_t end = image_size(x, axis) + window->before[axis], stride = window->stride[axis];
    int64_t room = end + window->after[axis] - (window->taps[axis] - 1) * window->dilation[axis] - 1;
    int64_t count = room / stride + 1;
    if (ceil && room % stride && count * stride < end) count++;
    NEED(room >= 0 && image_size(y, axis) == count);
  }
  return 0;
}

enum { IN_PADDING = -1, PAST_PADDING = -2 };

/* Says which pixel of x a tap meets for one pixel of y. All three are counted row by row. */
static inline int64_t window_source(const Window *window, const Tensor *x, const Tensor *y,
                                    uint32_t pixel, uint32_t tap) {
  int64_t source = 0, step = 1, outside = 0;
  for (int axis = 2; axis >= 5 - window->rank; axis--) {
    uint32_t size = image_size(x, axis), places = image_size(y, axis), taps = window->taps[axis];
    int64_t at = (int64_t)(pixel % places) * window->stride[axis] - window->before[axis] +
                 (int64_t)(tap % taps) * window->dilation[axis];
    if (at >= size + window->after[axis]) return PAST_PADDING;
    if (at < 0 || at >= size) outside = IN_PADDING;
    source += at * step;
    step *= size, pixel /= places, tap /= taps;
  }
  return outside ? outside : source + pixel * step;
}
