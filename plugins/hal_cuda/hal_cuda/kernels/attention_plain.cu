// Attention of any type, sizes and strides, without tensor cores.
// A block makes 64 columns of y for 64 queries, and each thread 4 x 4 of those and of the scores.

#include "attention.cuh"

constexpr int TILE = 64, PITCH = TILE + 4, TERMS = 128 / sizeof(Sum);
using Rows = Sum (*)[PITCH];

// Copies TERMS x TILE elements, with zeros beyond the ends. Neighbouring threads take neighbouring
// terms if BY_TERM is set.
template <bool BY_TERM>
__device__ inline void stage(Rows to, const T* from, Index terms, Index term_step, Index count,
                             Index step) {
#pragma unroll
  for (int turn = 0; turn < TERMS * TILE / THREADS; turn++) {
    const int n = turn * THREADS + threadIdx.x;
    const int term = BY_TERM ? n % TERMS : n / TILE, i = BY_TERM ? n / TERMS : n % TILE;
    to[term][i] = term < terms && i < count ? convert<Sum>(from[term * term_step + i * step]) : 0;
  }
}

__device__ inline void accumulate(Sum (&sums)[4][4], Rows a, Rows b, int row, int column) {
#pragma unroll 8
  for (int term = 0; term < TERMS; term++) {
    Packed<Sum, 4> left, right;
    left.load(a[term] + row);
    right.load(b[term] + column);
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += left.item[i / 4] * right.item[i % 4];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
attention_plain(const T* q, const T* k, const T* v, const MASK* mask, T* y, Sizes sizes) {
  __shared__ __align__(16) Sum left[KEYS][PITCH], right[TERMS][PITCH];
  const Task task(q, k, v, mask, y, TILE, sizes);
  const int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;
  const Index first_column = task.part * TILE;
  Sum sums[4][4] = {}, totals[4] = {}, tops[4];
#pragma unroll
  for (Sum& top : tops) top = -infinity();
  await_predecessor();

  for (Index key = 0; key < task.end; key += KEYS) {
    Sum scores[4][4] = {};
    for (Index done = 0; done < (Index)sizes.depth; done += TERMS) {
      stage<true>(left, task.q + task.first * sizes.q.row + done * sizes.q.column,
                  sizes.depth - done, sizes.q.column, sizes.length - task.first, sizes.q.row);
      stage<true>(right, task.k + key * sizes.k.row + done * sizes.k.column, sizes.depth - done,
                  sizes.k.column, sizes.keys - key, sizes.k.row);
      __syncthreads();
      accumulate(scores, left, right, row, column);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Index query = task.first + row + i;
      Sum top = tops[i];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        Sum& score = scores[i][j] *= (Sum)sizes.scale;
        if constexpr (HAS_MASK) score = masked(score, task.mask_at(query, key + column + j, sizes));
        if (key + column + j >= keys_of(query, sizes)) score = -infinity();
        top = fmax(top, score);
      }
#pragma unroll
      for (int gap = 8; gap; gap /= 2) top = fmax(top, __shfl_xor_sync(WHOLE_WARP, top, gap));
      const Sum base = base_of(top), fading = exponential(tops[i] - base);
      tops[i] = top;
      totals[i] *= fading;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        totals[i] += left[column + j][row + i] = exponential(scores[i][j] - base);
        sums[i][j] *= fading;
      }
    }
    for (int done = 0; done < KEYS && key + done < task.end; done += TERMS) {
      stage<false>(right, task.v + (key + done) * sizes.v.row + first_column * sizes.v.column,
                   sizes.keys - key - done, sizes.v.row, sizes.width - first_column,
                   sizes.v.column);
      __syncthreads();
      accumulate(sums, left + done, right, row, column);
      __syncthreads();
    }
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int gap = 8; gap; gap /= 2) totals[i] += __shfl_xor_sync(WHOLE_WARP, totals[i], gap);
    const Sum share = share_of(totals[i]);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const Index query = task.first + row + i, place = first_column + column + j;
      if (query >= (Index)sizes.length || place >= (Index)sizes.width) continue;
      task.y[query * sizes.y.row + place * sizes.y.column] = convert<T>(sums[i][j] * share);
    }
  }
}
