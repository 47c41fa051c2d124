// How sums leave the tensor cores.
//
// Of each tile of 16 rows and 8 columns, a lane holds two neighbouring columns in rows lane / 4
// and lane / 4 + 8. Filters are dealt to the columns so that, over four tiles, those are eight
// neighbouring channels: one 16-byte store, with no trip through shared memory.

#include "epilogue.cuh"

constexpr bool BFLOAT = same<T, bfloat16>;

__device__ inline int filter_of_column(int column) {
  return (column & ~31) + (column >> 1 & 3) * 8 + (column >> 3 & 3) * 2 + (column & 1);
}

// Collects this lane's channels of one `group` of 32 columns, in the upper or lower `half`.
template <int TILES>
__device__ inline void gather(float (&to)[8], const float (&sums)[TILES][4], int group, int half) {
#pragma unroll
  for (int i = 0; i < 8; i++) to[i] = sums[group * 4 + i / 2][half * 2 + i % 2];
}

// Starts one `group` of columns from the bias of this lane's channels, if that is `wanted`.
template <int BANDS, int TILES>
__device__ inline void start_group(float (&sums)[BANDS][TILES][4], int group, const BIAS* bias,
                                   bool wanted) {
  float biases[8];
  start(biases, bias, wanted);
#pragma unroll
  for (int i = 0; i < BANDS * 16; i++) {
    sums[i / 16][group * 4 + i / 4 % 4][i % 4] = biases[i / 4 % 4 * 2 + i % 2];
  }
}
