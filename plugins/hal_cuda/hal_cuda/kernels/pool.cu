// Max or average pooling over three axes, with any strides. A thread takes VECTOR channels of one
// output, or shares a large window with LANES - 1 others. The window's sizes are compiled in if
// they are small (UNROLLED), so that all its loads are in flight together.

#include "pixels.cuh"

struct Sizes {
  int64 outputs;
  Pixels pixels;
  int64 x_shape[3];
  int64 x[5], y[5];  // strides
  Divisor window[3];
  int64 stride[3], dilation[3], before[3], after[3];
};

using Sum = SumOf<T>;

__device__ inline Sum combine(Sum a, Sum b) {
  if constexpr (AVERAGE) return a + b;
  return a > b || a != a ? a : b;
}

extern "C" __global__ void __launch_bounds__(THREADS) pool(const T* x, T* y, Sizes sizes) {
  constexpr int SMALL[3] = {WINDOW_0, WINDOW_1, WINDOW_2};
  constexpr int BATCH = UNROLLED ? WINDOW_0 * WINDOW_1 * WINDOW_2 : 8;
  const int lane = threadIdx.x % LANES;
  Index number = thread_number() / LANES, corner[3];
  // Spare threads repeat the last output, since all must take part in the shuffles.
  const bool spare = number >= (Index)sizes.outputs;
  if (spare) number = (Index)sizes.outputs - 1;
  const Pixel pixel = sizes.pixels.find(number);
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    corner[axis] = pixel.place[axis] * (Index)sizes.stride[axis] - (Index)sizes.before[axis];
  }
  x += pixel.image_offset(sizes.x);
  y += pixel.offset(sizes.y);
  await_predecessor();

  constexpr Sum LEAST_BYTE = same<T, int8> ? -128 : 0;
  const Sum neutral = AVERAGE ? 0 : sizeof(T) == 1 ? LEAST_BYTE : -infinity();
  Sum results[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) results[i] = neutral;
  Index counted = 0;
  const Index taps = UNROLLED ? BATCH
      : (Index)sizes.window[0].value * (Index)sizes.window[1].value * (Index)sizes.window[2].value;
  for (Index first = UNROLLED ? 0 : lane; first < taps; first += BATCH * LANES) {
    Packed<T, VECTOR> values[BATCH];
#pragma unroll
    for (int turn = 0; turn < BATCH; turn++) {
      Index tap = first + turn * LANES, offset = 0;
      bool inside = tap < taps, in_padded = inside;
#pragma unroll
      for (int axis = 2; axis >= 3 - AXES; axis--) {
        Index step;
        if constexpr (UNROLLED) step = tap % SMALL[axis], tap /= SMALL[axis];
        else step = sizes.window[axis].split(tap);
        const Index at = corner[axis] + step * (Index)sizes.dilation[axis];
        inside &= within(at, sizes.x_shape[axis]);
        in_padded &= at < (Index)sizes.x_shape[axis] + (Index)sizes.after[axis];
        offset += (inside ? at : 0) * (Index)sizes.x[2 + axis];
      }
      counted += COUNT_PADDING ? in_padded : inside;
      values[turn].fill(neutral);
      if (inside) values[turn].load(x + offset);
    }
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      Sum partial = values[0].get<Sum>(i);
#pragma unroll
      for (int turn = 1; turn < BATCH; turn++) partial = combine(partial, values[turn].get<Sum>(i));
      results[i] = combine(results[i], partial);
    }
  }

#pragma unroll
  for (int gap = LANES / 2; gap; gap /= 2) {
    counted += __shfl_xor_sync(WHOLE_WARP, counted, gap);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      results[i] = combine(results[i], __shfl_xor_sync(WHOLE_WARP, results[i], gap));
    }
  }
  if constexpr (AVERAGE) {
    const Sum share = Sum(1) / counted;  // Its rounding is lost in that to a half type.
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      results[i] = is_half<T> ? results[i] * share : results[i] / counted;
    }
  }
  if (lane == 0 && !spare) store<VECTOR>(y, results);
}
