// Resampling over three axes, with any strides. A thread makes VECTOR channels of one output.
// TAPS_0 to TAPS_2 are the elements that each axis weighs, or 0 where it does not change.

#include "pixels.cuh"

struct Sizes {
  int64 outputs;
  Pixels pixels;
  int64 x_shape[3];
  int64 x[5], y[5];  // strides
  double ratio[3], offset[3];
};

using Real = REAL;

// Keys's kernel with a = -0.75.
__device__ inline Real cubic_weight(Real distance, bool is_near) {
  if (is_near) return (Real(1.25) * distance - Real(2.25)) * distance * distance + 1;
  return (((distance - 5) * distance + 8) * distance - 4) * Real(-0.75);
}

// A fused multiply-add would give other coordinates than every other backend's.
__device__ inline float times(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }

template <int TAPS>
struct Taps {
  static constexpr int COUNT = TAPS ? TAPS : 1;
  Index offsets[COUNT];
  Real weights[COUNT];

  __device__ Taps(int axis, Index position, const Sizes& sizes) {
    Real at = times((Real)position, (Real)sizes.ratio[axis]) + (Real)sizes.offset[axis];
    if constexpr (TAPS == 2) at = max(at, Real(0));
    const Real whole = floor(at), part = at - whole;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int tap = i - (TAPS == 4);
      const Index source = max(min((Index)whole + tap, (Index)sizes.x_shape[axis] - 1), (Index)0);
      offsets[i] = (TAPS ? source : position) * (Index)sizes.x[2 + axis];
      if constexpr (TAPS == 4) weights[i] = cubic_weight(abs(part - tap), i == 1 || i == 2);
      else weights[i] = TAPS < 2 ? 1 : i ? part : 1 - part;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) resize(const T* x, T* y, Sizes sizes) {
  if (thread_number() >= (Index)sizes.outputs) return;
  const Pixel pixel = sizes.pixels.find(thread_number());
  const Taps<TAPS_0> planes(0, pixel.place[0], sizes);
  const Taps<TAPS_1> rows(1, pixel.place[1], sizes);
  const Taps<TAPS_2> columns(2, pixel.place[2], sizes);
  x += pixel.image_offset(sizes.x);
  y += pixel.offset(sizes.y);
  await_predecessor();

  Packed<T, VECTOR> values;
  if constexpr (TAPS_0 < 2 && TAPS_1 < 2 && TAPS_2 < 2) {
    values.load(x + planes.offsets[0] + rows.offsets[0] + columns.offsets[0]);
    values.store(y);
  } else {
    Real sums[VECTOR] = {};
#pragma unroll
    for (int tap = 0; tap < planes.COUNT * rows.COUNT * columns.COUNT; tap++) {
      const int line = tap / columns.COUNT;
      const int plane = line / rows.COUNT, row = line % rows.COUNT, column = tap % columns.COUNT;
      values.load(x + planes.offsets[plane] + rows.offsets[row] + columns.offsets[column]);
      const Real weight = planes.weights[plane] * rows.weights[row] * columns.weights[column];
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sums[i] += weight * values.get<Real>(i);
    }
    store<VECTOR>(y, sums);
  }
}
