// Softmax along an outer axis that stays in registers. A thread takes VECTOR neighbouring columns,
// and holds HELD elements of each; LANES threads share a column.

#include "softmax.cuh"

struct Sizes {
  int64 vectors, length;
  Divisor inner;
};

extern "C" __global__ void __launch_bounds__(THREADS)
softmax_columns(const T* x, const T* dy, T* y, Sizes sizes) {
  constexpr int WIDTH = THREADS / LANES;
  const int lane = threadIdx.x / WIDTH, across = threadIdx.x % WIDTH;
  const Index vector = (Index)blockIdx.x * WIDTH + across, inner = sizes.inner.value;
  Index outer = vector * VECTOR;
  const Index column = sizes.inner.split(outer);
  const int left = vector < (Index)sizes.vectors ? (int)sizes.length - lane : 0;
  const Index start = left > 0 ? (outer * (Index)sizes.length + lane) * inner + column : 0;
  await_predecessor();

  Packed<T, VECTOR> xs[HELD], dys[HELD];
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    xs[held].fill(filler());
    dys[held].clear();
    if (held * LANES < left) {
      xs[held].load(x + start + held * LANES * inner);
      if constexpr (BACKWARD) dys[held].load(dy + start + held * LANES * inner);
    }
  }
  Part<HELD> parts[VECTOR];
  Summary wholes[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
#pragma unroll
    for (int held = 0; held < HELD; held++) {
      parts[i].x[held] = xs[held].get<Sum>(i);
      parts[i].dy[held] = dys[held].get<Sum>(i);
    }
    wholes[i] = parts[i].summarise();
  }
  if constexpr (LANES > 1) {
    __shared__ Summary shared[VECTOR][THREADS];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) shared[i][threadIdx.x] = wholes[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < VECTOR; i++) wholes[i] = merge(shared[i] + across, LANES, WIDTH);
  }
#pragma unroll
  for (int i = 0; i < VECTOR; i++) parts[i].finish(wholes[i]);
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    Sum values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = parts[i].x[held];
    if (held * LANES < left) store<VECTOR>(y + start + held * LANES * inner, values);
  }
}
