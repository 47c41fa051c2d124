// A small 1x1 convolution or linear layer, with any number of channels and any epilogue.
// Each output is the dot product of a pixel and a filter, which up to a warp of threads share.

#include "operands.cuh"

struct Sizes {
  int64 outputs, depth, lane_bits;
  Divisor filters;
  int64 x_step, w_step, residual_step, y_step;  // between pixels, or filters
  int64 is_urgent;
};

extern "C" __global__ void __launch_bounds__(THREADS)
conv_dots(Operands operands, Sizes sizes) {
  const int lanes = 1 << sizes.lane_bits, lane = threadIdx.x & (lanes - 1);
  Index pixel = thread_number() >> sizes.lane_bits;
  const bool exists = pixel < (Index)sizes.outputs;
  const Index filter = sizes.filters.split(pixel), depth = exists ? sizes.depth : 0;
  const INPUT* x = operands.x + pixel * (Index)sizes.x_step;
  const WEIGHT* w = operands.w + filter * (Index)sizes.w_step;
  await_predecessor(sizes.is_urgent);

  Sum sum[1];
  start(sum, operands.bias + filter, exists && !lane);
  const int x_zero = operands.x_zero().get(), w_zero = operands.w_zero().get(filter);
#pragma unroll 4
  for (Index first = lane * VECTOR; first < depth; first += lanes * VECTOR) {
    Packed<INPUT, VECTOR> a;
    Packed<WEIGHT, VECTOR> b;
    a.load(x + first);
    b.load(w + first);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum[0] += (a.get<Sum>(i) - x_zero) * (b.get<Sum>(i) - w_zero);
  }
  for (int gap = 1; gap < lanes; gap *= 2) sum[0] += __shfl_xor_sync(WHOLE_WARP, sum[0], gap);
  if (!exists || lane) return;
  Finisher<1> finisher;
  finisher.prepare(operands, filter);
  finisher(operands.y + (pixel * (Index)sizes.y_step + filter), sum,
           residual_at<1>(operands.residual + (pixel * (Index)sizes.residual_step + filter)));
}
