// How threads share the terms of reductions and scans.
//
// An item's terms are cut into shares of `share` terms. A share belongs to `lanes` threads of one
// block, which are `width` apart. Both are powers of two, and `width` is at most a warp.

#include "expression.cuh"

struct Member {
  Index item, share, begin, end;
  int lane;
  bool is_active;
};

struct Team {
  int64 items, terms, share, shares;
  Divisor width, lanes, blocks;  // `blocks` take one share of every item

  __device__ int span() const { return (int)width.value * (int)lanes.value; }

  __device__ Member member() const {
    Member own;
    Index rest = threadIdx.x;
    const Index column = width.split(rest);
    own.lane = lanes.split(rest);
    own.share = blockIdx.x;
    const Index block = blocks.split(own.share);
    own.item = block * lanes.quotient(THREADS) + rest * (Index)width.value + column;
    own.is_active = own.item < (Index)items;
    own.begin = own.share * (Index)share;
    own.end = own.is_active ? min(own.begin + (Index)share, (Index)terms) : 0;
    return own;
  }
};

// Returns the value that another lane of this warp has.
template <class Type>
__device__ inline Type from_lane(Type value, int lane) {
  unsigned words[(sizeof(Type) + 3) / 4] = {};
  memcpy(words, &value, sizeof(Type));
#pragma unroll
  for (unsigned& word : words) word = __shfl_sync(WHOLE_WARP, word, lane);
  memcpy(&value, words, sizeof(Type));
  return value;
}
