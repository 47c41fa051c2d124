// How sums leave the tensor cores.
//
// Of each tile of 16 rows and 8 columns, a lane holds two neighbouring columns in rows lane / 4
// and lane / 4 + 8. Filters are dealt to the columns so that, over four tiles, those are eight
// neighbouring channels: one 16-byte store, with no trip through shared memory. Where y allows
// only stores of RUN channels, they are several such runs, and the four lanes' runs alternate.

#include "operands.cuh"
#include "products.cuh"

#ifndef RUN
#define RUN 8
#endif
constexpr int RUNS = 8 / RUN, RUN_STEP = 4 * RUN;

__device__ inline int filter_of_column(int column) {
  const int lane = column >> 1 & 3, item = (column >> 3 & 3) * 2 + (column & 1);
  return (column & ~31) + item / RUN * RUN_STEP + lane * RUN + item % RUN;
}

// Collects this lane's channels of one `group` of 32 columns, in the upper or lower `half`.
template <int TILES>
__device__ inline void gather(Sum (&to)[8], const Sum (&sums)[TILES][4], int group, int half) {
#pragma unroll
  for (int i = 0; i < 8; i++) to[i] = sums[group * 4 + i / 2][half * 2 + i % 2];
}

// The tensor cores multiply x and w as they are. With zero points, a sum lacks
//   x_zero * (depth * w_zero - the filter's sum) - w_zero * the window's sum.
// The filters' sums are packed after the weights, and a product with ones gives the windows'.

constexpr unsigned ONES = 0x01010101;

// Starts one `group` of columns, of which this lane's first is `filter`, if that is `wanted`.
// Its later runs end at `filters`.
template <int BANDS, int TILES>
__device__ inline void start_group(Sum (&sums)[BANDS][TILES][4], int group,
                                   const Operands& operands, Index filter, bool wanted, int depth,
                                   Index weights, Index filters = 0) {
  Sum starts[8];
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    const Index first = filter + run * RUN_STEP;
    Sum part[RUN];
    start(part, operands.bias + first, wanted && (run == 0 || first < filters));
#pragma unroll
    for (int i = 0; i < RUN; i++) starts[run * RUN + i] = part[i];
  }
#if QUANTIZED
  if constexpr (HAS_X_ZERO) {
    // Without a branch, the loads of all groups are in flight together.
    const int x_zero = wanted ? operands.x_zero().get() : 0;
    filter = wanted ? filter : 0;
    Packed<unsigned, 8> filter_sums;
    filter_sums.load(reinterpret_cast<const unsigned*>(operands.w + weights) + filter);
    const auto w_zeros = operands.w_zero().from<8>(filter);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      starts[i] += x_zero * (depth * w_zeros.item[i] - filter_sums.item[i]);
    }
  }
#endif
#pragma unroll
  for (int i = 0; i < BANDS * 16; i++) {
    sums[i / 16][group * 4 + i / 4 % 4][i % 4] = starts[i / 4 % 4 * 2 + i % 2];
  }
}

// Takes w_zero times the windows' sums from one `group` of columns, which must exist.
template <int BANDS, int TILES>
__device__ inline void correct_group(Sum (&sums)[BANDS][TILES][4], int group,
                                     const Operands& operands, Index filter,
                                     const Sum (&window_sums)[BANDS][4]) {
#if QUANTIZED
  const auto w_zeros = operands.w_zero().from<8>(filter);
#pragma unroll
  for (int i = 0; i < BANDS * 16; i++) {
    const unsigned window_sum = window_sums[i / 16][i % 4];
    sums[i / 16][group * 4 + i / 4 % 4][i % 4] -= w_zeros.item[i / 4 % 4 * 2 + i % 2] * window_sum;
  }
#endif
}
