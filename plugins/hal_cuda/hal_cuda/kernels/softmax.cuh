// The arithmetic of softmax, of its logarithm (LOG) and of their gradients (BACKWARD).
//
// Each thread summarises a part of a row, the summaries are merged, and each thread finishes its
// part. Special values need no branch. A part's maximum is kept finite from below, so -inf adds 0,
// and a row of nothing else ends as 0 / 0. NaN and +inf make the total NaN.

#include "common.cuh"

using Sum = SumOf<T>;

constexpr Sum LOWEST = same<Sum, double> ? -1.7976931348623157e308 : -3.4028234663852886e38;

// The logarithm of a total just above 1 would lose the small terms, so the 1s are counted apart.
constexpr bool COUNTS_PEAKS = LOG && !BACKWARD;

// Forward, `peaks + total` is the sum of exp(x - top). Backward, `total` is a plain sum.
struct Summary {
  Sum top, total, peaks;

  __device__ Summary under(Sum higher) const {
    if constexpr (BACKWARD) return *this;
    if constexpr (!COUNTS_PEAKS) return {higher, total * exponential(top - higher), 0};
    return top == higher ? *this : Summary{higher, (total + peaks) * exponential(top - higher), 0};
  }
};

__device__ inline Summary nothing() { return {LOWEST, 0, 0}; }

// What stands for x beyond the end of a row.
__device__ inline Sum filler() { return BACKWARD ? 0 : -infinity(); }

// Merges `count` summaries that lie `step` apart.
__device__ inline Summary merge(const Summary* parts, int count, int step) {
  Summary whole = nothing();
  for (int i = 0; i < count; i++) whole.top = fmax(whole.top, parts[i * step].top);
  for (int i = 0; i < count; i++) {
    const Summary part = parts[i * step].under(whole.top);
    whole.total += part.total;
    if constexpr (COUNTS_PEAKS) whole.peaks += part.peaks;
  }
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
  if constexpr (COUNT > 1) part = part.under(top);
#pragma unroll
  for (int gap = COUNT / 2; gap; gap /= 2) {
    part.total += __shfl_xor_sync(WHOLE_WARP, part.total, gap);
    if constexpr (COUNTS_PEAKS) part.peaks += __shfl_xor_sync(WHOLE_WARP, part.peaks, gap);
  }
  return part;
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
      else if constexpr (!LOG) own.total += x[i] = exponential(x[i] - own.top);
      else if (x[i] - own.top == 0) own.peaks += 1;
      else own.total += exponential(x[i] - own.top);
    }
    return own;
  }

  // After `summarise`, turns x into the result.
  __device__ void finish(Summary whole) {
    const Sum logarithm = log1p(whole.peaks - 1 + whole.total);
    const Sum scale = exponential(own.top - whole.top) / whole.total;
#pragma unroll
    for (int i = 0; i < N; i++) {
      if constexpr (BACKWARD && LOG) x[i] = dy[i] - exponential(x[i]) * whole.total;
      else if constexpr (BACKWARD) x[i] *= dy[i] - whole.total;
      else if constexpr (LOG) x[i] = x[i] - whole.top - logarithm;
      else x[i] *= scale;
    }
  }
};
