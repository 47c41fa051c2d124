// Convolution over three axes as plain loops: any type, any strides, no workspace.
//
// VAST is for a window that has far more taps than the output has places.

#include "epilogue.cuh"

#define FORWARD 1
#define BACKWARD_DATA 2
#define BACKWARD_WEIGHTS 3

struct Sizes {
  int64 outputs, places;  // places: of y, in the whole batch
  Divisor channels, filters, group_channels, group_filters;
  Divisor x_shape[3], w_shape[3], y_shape[3];
  int64 x[5], w[5], y[5], residual[5];  // strides
  int64 w_start;  // with negative strides in `w`, this flips the kernel
  Divisor stride[3];
  int64 dilation[3], before[3];
};

struct Point {
  Index at[3];

  __device__ Point() {}
  // Takes the place from the low digits of `number`.
  __device__ Point(Index& number, const Divisor (&shape)[3]) {
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) at[axis] = shape[axis].split(number);
  }

  __device__ Index offset(Index outer, Index channel, const int64 (&strides)[5]) const {
    Index sum = outer * (Index)strides[0] + channel * (Index)strides[1];
#pragma unroll
    for (int axis = 0; axis < 3; axis++) sum += at[axis] * (Index)strides[2 + axis];
    return sum;
  }
};

__device__ inline Index volume(const Divisor (&shape)[3]) {
  return (Index)shape[0].value * (Index)shape[1].value * (Index)shape[2].value;
}

// Finds where a tap of an output's window lies in x; false if that is in the padding.
__device__ inline bool find_input(Point& input, Point output, Point tap, const Sizes& sizes) {
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    input.at[axis] = output.at[axis] * (Index)sizes.stride[axis].value - (Index)sizes.before[axis] +
                     tap.at[axis] * (Index)sizes.dilation[axis];
    inside &= within(input.at[axis], sizes.x_shape[axis].value);
  }
  return inside;
}

// Finds the output whose tap meets this input; false if there is none.
__device__ inline bool find_output(Point& output, Point input, Point tap, const Sizes& sizes) {
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    Index& at = output.at[axis];
    at = input.at[axis] + (Index)sizes.before[axis] - tap.at[axis] * (Index)sizes.dilation[axis];
    if (at < 0 || sizes.stride[axis].split(at) || at >= sizes.y_shape[axis].value) return false;
  }
  return true;
}

// Finds the tap by which an output meets this input; false if there is none.
__device__ inline bool find_tap(Point& tap, Point input, Point output, const Sizes& sizes) {
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    const Index gap = sizes.dilation[axis];
    const Index reach = input.at[axis] + (Index)sizes.before[axis] -
                        output.at[axis] * (Index)sizes.stride[axis].value;
    tap.at[axis] = reach / gap;
    if (reach < 0 || reach % gap || tap.at[axis] >= sizes.w_shape[axis].value) return false;
  }
  return true;
}

__device__ inline Sum dot(const T* a, Index a_step, const T* b, Index b_step, Index count) {
  Sum sum = 0;
  for (Index i = 0; i < count; i++) {
    sum += convert<Sum>(a[i * a_step]) * convert<Sum>(b[i * b_step]);
  }
  return sum;
}

#if DIRECTION == FORWARD && VAST
// A block takes one output. Its sum is too long for float32.
extern "C" __global__ void __launch_bounds__(THREADS)
forward(const T* x, const T* w, const BIAS* bias, const T* residual, T* y, Sizes sizes) {
  __shared__ double warp_totals[THREADS / 32];
  Index image = blockIdx.x;
  await_predecessor();
  const Point output(image, sizes.y_shape);
  const Index filter = sizes.filters.split(image), channels = sizes.group_channels.value;
  const Index first_channel = sizes.group_filters.quotient(filter) * channels;
  double total = 0;
  for (Index term = threadIdx.x; term < volume(sizes.w_shape) * channels; term += THREADS) {
    Index number = term;
    const Index channel = sizes.group_channels.split(number);
    Point tap(number, sizes.w_shape), input;
    if (!find_input(input, output, tap, sizes)) continue;
    total += convert<Sum>(x[input.offset(image, first_channel + channel, sizes.x)]) *
             convert<Sum>(w[sizes.w_start + tap.offset(filter, channel, sizes.w)]);
  }
  for (int gap = 16; gap; gap /= 2) total += __shfl_xor_sync(WHOLE_WARP, total, gap);
  if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < THREADS / 32; warp++) total += warp_totals[warp];
  Sum sums[1];
  start(sums, bias + filter);
  sums[0] += total;
  finish(y + output.offset(image, filter, sizes.y), sums,
         residual + output.offset(image, filter, sizes.residual));
}

#elif DIRECTION == FORWARD
extern "C" __global__ void __launch_bounds__(THREADS)
forward(const T* x, const T* w, const BIAS* bias, const T* residual, T* y, Sizes sizes) {
  Index image = thread_number();
  await_predecessor();
  if (image >= (Index)sizes.outputs) return;
  const Point output(image, sizes.y_shape);
  const Index filter = sizes.filters.split(image), channels = sizes.group_channels.value;
  const Index first_channel = sizes.group_filters.quotient(filter) * channels;
  Sum sums[1];
  start(sums, bias + filter);
  for (Index count = 0; count < volume(sizes.w_shape); count++) {
    Index number = count;
    Point tap(number, sizes.w_shape), input;
    if (!find_input(input, output, tap, sizes)) continue;
    sums[0] += dot(x + input.offset(image, first_channel, sizes.x), sizes.x[1],
                   w + sizes.w_start + tap.offset(filter, 0, sizes.w), sizes.w[1], channels);
  }
  finish(y + output.offset(image, filter, sizes.y), sums,
         residual + output.offset(image, filter, sizes.residual));
}

#elif DIRECTION == BACKWARD_DATA
extern "C" __global__ void __launch_bounds__(THREADS)
backward_data(const T* y, const T* w, T* x, Sizes sizes) {
  Index image = thread_number();
  await_predecessor();
  if (image >= (Index)sizes.outputs) return;
  const Point input(image, sizes.x_shape);
  const Index channel = sizes.channels.split(image), filters = sizes.group_filters.value;
  Index group = channel;
  const Index in_group = sizes.group_channels.split(group), first_filter = group * filters;
  Sum sum = 0;
  for (Index count = 0; count < volume(VAST ? sizes.y_shape : sizes.w_shape); count++) {
    Index number = count;
#if VAST
    Point output(number, sizes.y_shape), tap;
    if (!find_tap(tap, input, output, sizes)) continue;
#else
    Point tap(number, sizes.w_shape), output;
    if (!find_output(output, input, tap, sizes)) continue;
#endif
    sum += dot(y + output.offset(image, first_filter, sizes.y), sizes.y[1],
               w + sizes.w_start + tap.offset(first_filter, in_group, sizes.w), sizes.w[0],
               filters);
  }
  x[input.offset(image, channel, sizes.x)] = convert<T>(sum);
}

#else
// A warp takes one weight. Its sum runs over the whole batch, so it is gathered in double.
extern "C" __global__ void __launch_bounds__(THREADS)
backward_weights(const T* x, const T* y, T* w, Sizes sizes) {
  constexpr int RUN = 64;
  Index filter = (Index)blockIdx.x * (THREADS / 32) + (int)threadIdx.x / 32;
  await_predecessor();
  if (filter >= (Index)sizes.outputs) return;
  const Point tap(filter, sizes.w_shape);
  const Index in_group = sizes.group_channels.split(filter);
  const Index channel =
      sizes.group_filters.quotient(filter) * (Index)sizes.group_channels.value + in_group;
  const Index places = sizes.places;
  double total = 0;
  for (Index first = threadIdx.x % 32; first < places; first += RUN * 32) {
    Sum sum = 0;
    for (Index place = first; place < min(places, first + RUN * 32); place += 32) {
      Index image = place;
      Point output(image, sizes.y_shape), input;
      if (!find_input(input, output, tap, sizes)) continue;
      sum += convert<Sum>(x[input.offset(image, channel, sizes.x)]) *
             convert<Sum>(y[output.offset(image, filter, sizes.y)]);
    }
    total += sum;
  }
  for (int gap = 16; gap; gap /= 2) total += __shfl_xor_sync(WHOLE_WARP, total, gap);
  if (threadIdx.x % 32 == 0) {
    w[sizes.w_start + tap.offset(filter, in_group, sizes.w)] = convert<T>(total);
  }
}
#endif
