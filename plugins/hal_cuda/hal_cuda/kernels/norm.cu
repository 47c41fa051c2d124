// Norms over rows that stay in registers, so that memory is read once and written once.
//
// A row is shared by `lanes` threads in each of CLUSTER blocks, and each holds up to HELD vectors.
// A group norm's row is one group of one sample. It consists of runs: the places of a channel, or
// with channels last the group's channels at one place.

#include "common.cuh"

enum class Layout { rows, channels_first, channels_last };

struct Sizes {
  int64 rows, length, lane_bits, channels, group_size;
  Divisor groups, run;
  double eps, share;  // one over the length
  int64 is_urgent;
};

using Sum = SumOf<T>;
constexpr Layout layout = Layout::LAYOUT;

__device__ inline Sum sum_of_lanes(Sum sum, int lanes) {
#pragma unroll
  for (int gap = 16; gap; gap /= 2) {
    if (gap < lanes) sum += __shfl_xor_sync(WHOLE_WARP, sum, gap);
  }
  return sum;
}

// Each TURN has shared memory of its own, which saves a barrier.
template <int TURN>
__device__ inline Sum sum_of_row(Sum sum, int lanes) {
  sum = sum_of_lanes(sum, lanes);
  if (lanes > 32) {
    __shared__ Sum of_warp[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    const int warps = lanes / 32;
    sum = sum_of_lanes(of_warp[(threadIdx.x / 32 & -warps) + (threadIdx.x & (warps - 1))], warps);
  }
#if CLUSTER > 1
  __shared__ Sum of_block[CLUSTER];
  if constexpr (TURN == 0) cluster_wait();  // a block's memory may be written once it has started
  if (threadIdx.x < CLUSTER) *in_block(of_block + blockIdx.x % CLUSTER, threadIdx.x) = sum;
  cluster_arrive();
  cluster_wait();
  sum = sum_of_lanes(of_block[threadIdx.x % CLUSTER], CLUSTER);
#endif
  return sum;
}

struct Place { Index offset, channel; };

__device__ inline Place locate(Index position, const Sizes& sizes) {
  if constexpr (layout == Layout::rows) return {position, position};
  if constexpr (layout == Layout::channels_first) return {position, sizes.run.quotient(position)};
  const Index channel = sizes.run.split(position);
  return {position * (Index)sizes.channels + channel, channel};
}

extern "C" __global__ void __launch_bounds__(THREADS)
norm_rows(const T* x, const WEIGHT* weight, const BIAS* bias, T* y, Sizes sizes) {
  const int bits = sizes.lane_bits, lanes = 1 << bits, gap = CLUSTER * lanes * VECTOR;
  const Index row = (Index)(blockIdx.x / CLUSTER) * (THREADS >> bits) + (int)(threadIdx.x >> bits);
  const int first = (blockIdx.x % CLUSTER * lanes + (threadIdx.x & (lanes - 1))) * VECTOR;
  const int left = row < (Index)sizes.rows ? (int)sizes.length - first : 0;
  Index start = row * (Index)sizes.length, channel = 0;
  if constexpr (layout != Layout::rows) {
    Index sample = row;
    const Index group = sizes.groups.split(sample);
    channel = group * (Index)sizes.group_size;
    if constexpr (layout == Layout::channels_last) start += channel - group * (Index)sizes.length;
  }
#if CLUSTER > 1
  cluster_announce_start();
#endif
  await_predecessor(sizes.is_urgent);

  Packed<T, VECTOR> xs[HELD];
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    xs[held].clear();
    if (held * gap < left) xs[held].load(x + start + locate(first + held * gap, sizes).offset);
  }
  Sum mean = 0, squares = 0;
  if constexpr (CENTRED) {
#pragma unroll
    for (int held = 0; held < HELD; held++) {
      if (held * gap >= left) break;
#pragma unroll
      for (int i = 0; i < VECTOR; i++) mean += xs[held].get<Sum>(i);
    }
    // A division, so that the mean of equal values is that value.
    mean = sum_of_row<0>(mean, lanes) / (int)sizes.length;
  }
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    if (held * gap >= left) break;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const Sum distance = xs[held].get<Sum>(i) - mean;
      squares += distance * distance;
    }
  }
  squares = sum_of_row<CENTRED>(squares, lanes);
  const Sum scale = rsqrt(squares * (Sum)sizes.share + (Sum)sizes.eps);

  constexpr int FACTORS = layout == Layout::channels_first ? 1 : VECTOR;
#pragma unroll
  for (int held = 0; held < HELD; held++) {
    if (held * gap >= left) break;
    const Place place = locate(first + held * gap, sizes);
    Packed<WEIGHT, FACTORS> weights;
    Packed<BIAS, FACTORS> biases;
    if constexpr (HAS_WEIGHT) weights.load(weight + channel + place.channel);
    if constexpr (HAS_BIAS) biases.load(bias + channel + place.channel);
    Sum values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      values[i] = (xs[held].get<Sum>(i) - mean) * scale;
      if constexpr (HAS_WEIGHT) values[i] *= weights.get<Sum>(i % FACTORS);
      if constexpr (HAS_BIAS) values[i] += biases.get<Sum>(i % FACTORS);
    }
    store<VECTOR>(y + start + place.offset, values);
  }
}
