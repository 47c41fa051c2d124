// y[p] = x[indices[p], p] over AXES axes, for elements of SIZE bytes.

#include "walk.cuh"

struct Sizes {
  int64 places, length, step;
  Walk<AXES> walk;  // x, the indices and y
};

using Element = Words<SIZE>;

extern "C" __global__ void __launch_bounds__(THREADS)
gather(const Element* x, const INDEX* indices, Element* y, int* fault, Sizes sizes) {
  if (thread_number() >= (Index)sizes.places) return;
  Offsets offsets = {};
  sizes.walk.advance(offsets, thread_number());
  await_predecessor();

  int64 index = indices[offsets.of[1]];
  if (index < 0) index += sizes.length;
  Element element = {};
  if ((uint64)index < sizes.length) element = x[offsets.of[0] + (Index)index * (Index)sizes.step];
  else *fault = 1;
  y[offsets.of[2]] = element;
}
