// The arithmetic of softmax, of its logarithm (LOG) and of their gradients (BACKWARD).
//
// Each thread summarises a part of a row, the summaries are merged, and each thread finishes its
// part. Special values need no branch. A part's maximum is kept finite from below, so -inf adds 0,
// and a row of nothing else ends as 0 / 0. NaN and +inf make the total NaN.

#include "common.cuh"

using Sum = SumOf<T>;

constexpr Sum LOWEST = same<Sum, double> ? -1.7976931348623157e308 : -3.4028234663852886e38;

// Forward, `total` is the sum of exp(x - top). Backward it is a plain sum, and `top` is unused.
struct alignas(2 * sizeof(Sum)) Summary {
  Sum top, total;

  __device__ Sum total_under(Sum higher) const {
    return BACKWARD ? total : total * exponential(top - higher);
  }
};

__device__ inline Summary nothing() { return {LOWEST, 0}; }

// What stands for x beyond the end of a row.
__device__ inline Sum filler() { return BACKWARD ? 0 : -infinity(); }

// Merges `count` summaries that lie `step` apart.
__device__ inline Summary merge(const Summary* parts, int count, int step) {
  Summary whole = nothing();
  for (int i = 0; i < count; i++) whole.top = fmax(whole.top, parts[i * step].top);
  for (int i = 0; i < count; i++) whole.total += parts[i * step].total_under(whole.top);
  return whole;
}

// Merges the summaries of each COUNT neighbours in a warp.
template <int COUNT>
__device__ inline Summary merge_lanes(Summary part) {
  Sum top = part.top;
  if constexpr (!BACKWARD) {
#pragma unroll
    for (int gap = COUNT / 2; gap; gap /= 2) top = fmax(top, __shfl_xor_sync(WHOLE_WARP, top, gap));
  }
  Sum total = COUNT > 1 ? part.total_under(top) : part.total;
#pragma unroll
  for (int gap = COUNT / 2; gap; gap /= 2) total += __shfl_xor_sync(WHOLE_WARP, total, gap);
  return {top, total};
}

// N elements of one row, in one thread's registers.
template <int N>
struct Part {
  Sum x[N], dy[N];
  Summary own;

  __device__ Summary summarise() {
    own = nothing();
    if constexpr (!BACKWARD) {
#pragma unroll
      for (int i = 0; i < N; i++) own.top = fmax(own.top, x[i]);
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
      if constexpr (BACKWARD) own.total += LOG ? dy[i] : dy[i] * x[i];
      else if constexpr (LOG) own.total += exponential(x[i] - own.top);
      else own.total += x[i] = exponential(x[i] - own.top);
    }
    return own;
  }

  // After `summarise`, turns x into the result.
  __device__ void finish(Summary whole) {
    const Sum logarithm = log(whole.total), scale = exponential(own.top - whole.top) / whole.total;
#pragma unroll
    for (int i = 0; i < N; i++) {
      if constexpr (BACKWARD && LOG) x[i] = dy[i] - exponential(x[i]) * whole.total;
      else if constexpr (BACKWARD) x[i] *= dy[i] - whole.total;
      else if constexpr (LOG) x[i] = x[i] - whole.top - logarithm;
      else x[i] *= scale;
    }
  }
};
