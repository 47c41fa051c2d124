// Softmax of any size, which reads its input twice. A block takes WIDTH neighbouring columns.
// It makes both passes by itself (SUMMARISE and FINISH); or, where there are too few columns to
// fill the GPU, several blocks share each one, with a launch for each pass and `summaries` between.

#include "softmax.cuh"

struct Sizes {
  int64 length, inner, share;  // a block takes `share` elements of the length
  Divisor shares, column_groups;
};

constexpr int HELD = 8, LANES = THREADS / WIDTH;

// A running total in double, which the sum of billions of elements needs.
struct Running {
  Sum top = LOWEST;
  double total = 0, peaks = 0;

  __device__ void add(Summary part) {
    if (!BACKWARD && part.top > top) {
      total = (total + peaks) * exponential(top - part.top);
      peaks = 0;
      top = part.top;
    }
    part = part.under(top);
    total += part.total;
    if constexpr (COUNTS_PEAKS) peaks += part.peaks;
  }
};

__device__ inline Summary merge_block(Running running) {
  __shared__ Summary shared[THREADS];
  shared[threadIdx.x] = {running.top, (Sum)running.total, (Sum)running.peaks};
  __syncthreads();
  for (int gap = THREADS / 2; gap >= WIDTH; gap /= 2) {
    if (threadIdx.x < gap) shared[threadIdx.x] = merge(shared + threadIdx.x, 2, gap);
    __syncthreads();
  }
  return shared[threadIdx.x % WIDTH];
}

extern "C" __global__ void __launch_bounds__(THREADS)
softmax_streaming(const T* x, const T* dy, T* y, Summary* summaries, Sizes sizes) {
  const int lane = threadIdx.x / WIDTH, across = threadIdx.x % WIDTH;
  const Index inner = sizes.inner, shares = sizes.shares.value;
  Index outer = blockIdx.x;
  const Index share = sizes.shares.split(outer);
  const Index first_summary = outer * shares * WIDTH + across;
  const Index column = sizes.column_groups.split(outer) * WIDTH + across;
  const Index start = outer * (Index)sizes.length * inner + column;
  const Index begin = share * (Index)sizes.share;
  const Index end = column < inner ? min(begin + (Index)sizes.share, (Index)sizes.length) : 0;
  await_predecessor();

  Part<HELD> part;
  auto read = [&](Index first) {
    T xs[HELD], dys[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const Index place = first + i * LANES;
      xs[i] = place < end ? x[start + place * inner] : convert<T>(filler());
      dys[i] = BACKWARD && place < end ? dy[start + place * inner] : T{};
    }
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      part.x[i] = convert<Sum>(xs[i]);
      part.dy[i] = convert<Sum>(dys[i]);
    }
    return part.summarise();
  };

  Running running;
  if constexpr (SUMMARISE) {
    for (Index first = begin + lane; first < end; first += HELD * LANES) running.add(read(first));
  } else {
    for (Index i = lane; i < shares; i += LANES) running.add(summaries[first_summary + i * WIDTH]);
  }
  const Summary whole = merge_block(running);
  if constexpr (!FINISH) {
    if (lane == 0) summaries[first_summary + share * WIDTH] = whole;
  } else {
    for (Index first = begin + lane; first < end; first += HELD * LANES) {
      read(first);
      part.finish(whole);
#pragma unroll
      for (int i = 0; i < HELD; i++) {
        const Index place = first + i * LANES;
        if (place < end) y[start + place * inner] = convert<T>(part.x[i]);
      }
    }
  }
}
