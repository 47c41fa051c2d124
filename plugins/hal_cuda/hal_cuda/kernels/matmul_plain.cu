// A batched matrix product as a plain loop: any type, any strides, no workspace.

#include "epilogue.cuh"

struct Sizes {
  int64 outputs, depth;
  Divisor rows, columns;
  int64 a[3], b[3], y[3];  // strides
};

extern "C" __global__ void __launch_bounds__(THREADS)
matmul_plain(const T* a, const T* b, const BIAS* bias, T* y, Sizes sizes) {
  constexpr int RUN = 256;  // summing in two levels keeps the error of a long sum small
  Index batch = thread_number();
  await_predecessor();
  if (batch >= (Index)sizes.outputs) return;
  const Index column = sizes.columns.split(batch), row = sizes.rows.split(batch);
  a += batch * sizes.a[0] + row * sizes.a[1];
  b += batch * sizes.b[0] + column * sizes.b[2];
  Sum sums[1];
  start(sums, bias + column);
  for (Index first = 0; first < (Index)sizes.depth; first += RUN) {
    Sum sum = 0;
    for (Index k = first; k < min((Index)sizes.depth, first + RUN); k++) {
      sum += convert<Sum>(a[k * (Index)sizes.a[2]]) * convert<Sum>(b[k * (Index)sizes.b[1]]);
    }
    sums[0] += sum;
  }
  finish(y + batch * sizes.y[0] + row * sizes.y[1] + column * sizes.y[2], sums, y);
}
