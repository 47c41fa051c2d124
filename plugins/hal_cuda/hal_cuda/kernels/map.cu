// results = expression(inputs), over AXES strided axes of which the last is cut into vectors.

#include "expression.cuh"

struct Sizes {
  int64 vectors;
  Line line;
  Walk<AXES> walk;
};

extern "C" __global__ void __launch_bounds__(THREADS) map(Slots slots, Sizes sizes) {
  Chunk chunks[UNROLL];
  const Index first = (Index)blockIdx.x * (THREADS * UNROLL) + (int)threadIdx.x;
  await_predecessor();

  // All loads come before the first store, so that they are in flight together.
#pragma unroll
  for (int turn = 0; turn < UNROLL; turn++) {
    if (first + turn * THREADS >= (Index)sizes.vectors) break;
    Chunk& chunk = chunks[turn];
    chunk.offsets = {};
    chunk.load(slots, sizes.line, sizes.walk.advance(chunk.offsets, first + turn * THREADS));
  }
#pragma unroll
  for (int turn = 0; turn < UNROLL; turn++) {
    if (first + turn * THREADS >= (Index)sizes.vectors) break;
    chunks[turn].write(slots, sizes.line, chunks[turn].compute(sizes.line));
  }
}
