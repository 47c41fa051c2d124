// Softmax over dense rows that stay in registers, so that memory is read once and written once.
// A row is shared by LANES threads in each of CLUSTER blocks, and each thread holds HELD vectors.

#include "softmax.cuh"

struct Sizes { int64 rows, length; };

__device__ inline Summary merge_row(Summary part, int rank) {
  constexpr int WARPS = LANES > 32 ? LANES / 32 : 1;
  part = merge_lanes<(LANES < 32 ? LANES : 32)>(part);
  if constexpr (WARPS > 1) {
    __shared__ Summary of_warp[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = part;
    __syncthreads();
    part = merge_lanes<WARPS>(of_warp[threadIdx.x / LANES * WARPS + threadIdx.x % WARPS]);
  }
#if CLUSTER > 1
  __shared__ Summary of_block[CLUSTER];
  cluster_wait();  // a block's memory may be written only once it has started
  if (threadIdx.x < CLUSTER) *in_block(of_block + rank, threadIdx.x) = part;
  cluster_arrive();
  cluster_wait();
  part = merge_lanes<CLUSTER>(of_block[threadIdx.x % CLUSTER]);
#endif
  return part;
}

extern "C" __global__ void __launch_bounds__(THREADS)
softmax_rows(const T* x, const T* dy, T* y, Sizes sizes) {
  constexpr int GAP = CLUSTER * LANES * VECTOR;
  const int rank = blockIdx.x % CLUSTER;
  const Index row = (Index)(blockIdx.x / CLUSTER) * (THREADS / LANES) + (int)threadIdx.x / LANES;
  const int first = (rank * LANES + threadIdx.x % LANES) * VECTOR;
  const int left = row < (Index)sizes.rows ? (int)sizes.length - first : 0;
  const Index start = row * (Index)sizes.length + first;
#if CLUSTER > 1
  cluster_announce_start();
#endif
  await_predecessor();

  Packed<T, VECTOR> xs[HELD], dys[HELD];
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    xs[held].fill(filler());
    dys[held].clear();
    if (held * GAP < left) {
      xs[held].load(x + start + held * GAP);
      if constexpr (BACKWARD) dys[held].load(dy + start + held * GAP);
    }
  }
  Part<HELD * VECTOR> part;
#pragma unroll
  for (int i = 0; i < HELD * VECTOR; i++) {
    part.x[i] = xs[i / VECTOR].get<Sum>(i % VECTOR);
    part.dy[i] = dys[i / VECTOR].get<Sum>(i % VECTOR);
  }
  part.finish(merge_row(part.summarise(), rank));
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    if (held * GAP < left) store<VECTOR>(y + start + held * GAP, part.x + held * VECTOR);
  }
}
