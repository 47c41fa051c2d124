// The places of OPERANDS strided operands that are walked together.

#include "common.cuh"

struct Offsets { Index of[OPERANDS]; };

template <int COUNT>
struct Walk {
  Divisor shape[COUNT];
  int64 strides[OPERANDS][COUNT];

  // Moves the offsets to the place with this number, and returns its index on the last axis.
  __device__ Index advance(Offsets& offsets, Index number) const {
    Index last = 0;
#pragma unroll
    for (int axis = COUNT - 1; axis >= 0; axis--) {
      const Index index = axis ? shape[axis].split(number) : number;
      if (axis == COUNT - 1) last = index;
#pragma unroll
      for (int n = 0; n < OPERANDS; n++) offsets.of[n] += index * (Index)strides[n][axis];
    }
    return last;
  }
};
