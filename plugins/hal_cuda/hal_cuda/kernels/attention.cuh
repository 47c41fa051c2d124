// What the attention kernels share. A block takes QUERIES queries of one head, and goes through the
// keys in tiles. It keeps each query's greatest score and total weight, and never stores a score.
// MASK is the mask's type, in which uint8 stands for bool.

#include "common.cuh"

struct Strides { int64 sample, head, row, column; };

struct Sizes {
  int64 length, keys, depth, width, diagonal;
  Divisor parts, tiles, heads, sharers;  // `sharers` heads have the same keys
  Strides q, k, v, mask, y;
  double scale;
  int64 is_urgent;
};

using Sum = SumOf<T>;
constexpr int KEYS = 64;

// The work of one block, with its head's operands.
struct Task {
  const T *q, *k, *v;
  const MASK* mask;
  T* y;
  Index first, end;  // its first query, and the end of its keys
  Index part;  // of the blocks that share those queries

  __device__ Task(const T* qs, const T* ks, const T* vs, const MASK* masks, T* ys, int queries,
                  const Sizes& sizes) {
    Index sample = blockIdx.x;
    part = sizes.parts.split(sample);
    // Late queries see the most keys, so they start first.
    first = ((Index)sizes.tiles.value - 1 - sizes.tiles.split(sample)) * queries;
    const Index head = sizes.heads.split(sample), group = sizes.sharers.quotient(head);
    q = qs + sample * sizes.q.sample + head * sizes.q.head;
    k = ks + sample * sizes.k.sample + group * sizes.k.head;
    v = vs + sample * sizes.v.sample + group * sizes.v.head;
    mask = masks + sample * sizes.mask.sample + head * sizes.mask.head;
    y = ys + sample * sizes.y.sample + head * sizes.y.head;
    end = min(sizes.keys, min((int64)first + queries, sizes.length) + sizes.diagonal);
  }

  // Beyond the ends it gives the last element, whose score is hidden or unused.
  __device__ Sum mask_at(Index query, Index key, const Sizes& sizes) const {
    const Index row = min(query, (Index)sizes.length - 1), column = min(key, (Index)sizes.keys - 1);
    return convert<Sum>(mask[row * (Index)sizes.mask.row + column * (Index)sizes.mask.column]);
  }
};

__device__ inline Sum masked(Sum score, Sum mask) {
  if constexpr (same<MASK, uint8>) return mask ? score : -infinity();
  return score + mask;
}

// The number of keys that the diagonal lets a query see.
__device__ inline Index keys_of(Index query, const Sizes& sizes) {
  return min((Index)sizes.keys, query + (Index)sizes.diagonal + 1);
}

// What is taken from scores whose greatest is `top`. A row of -inf gets weights of 0, not NaN.
__device__ inline Sum base_of(Sum top) { return top == -infinity() ? 0 : top; }

// The greatest weight is 1, so only a row that is all masked has a smaller total.
__device__ inline Sum share_of(Sum total) { return 1 / (total < 1 ? 1 : total); }
