// Half-precision convolution of images with at most four channels, as at the stem of a network.
//
// A block's patch of x lies in shared memory, 8 bytes a pixel. That is just what a lane gives to a
// product of depth 16, so each product takes four taps, straight from the patch. A warp makes ROWS
// rows of 16 outputs, for GROUPS groups of 32 filters. x has any strides; y is channels-last.

#include "fragments.cuh"

struct Sizes {
  Divisor filter_tiles, column_tiles, row_tiles;
  int64 channels, filters, x_height, x_width, y_height, y_width, top, left;
  int64 x[4], w[4];  // strides
  int64 w_start;  // with negative strides in `w`, this flips the kernel
};

using Pixel = Packed<T, 4>;
using Weights = Packed<T, 8>;  // a lane's part of two tiles

constexpr int TAPS = TAPS_H * TAPS_W, STEPS = (TAPS + 3) / 4, TILE_ROWS = THREADS / 32 * ROWS;
constexpr int PATCH_H = (TILE_ROWS - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int PATCH_W = 15 * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;

constexpr int RESIDENT = ROWS * GROUPS > 2 ? 4 : 8;  // blocks; it caps the registers

// Lays the weights out as Weights[group][step][pair of tiles][lane]. A block packs one group.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const T* w, T* packed, Sizes sizes) {
  await_predecessor();
  for (int number = threadIdx.x; number < STEPS * 512; number += THREADS) {
    const int channel = number % 4, lane = number / 8 % 32, tap = number / 512 * 4 + lane % 4;
    const int tile = number / 256 % 2 * 2 + number / 4 % 2;
    const Index filter = blockIdx.x * 32 + filter_of_column(tile * 8 + lane / 4);
    T value = {};
    if (filter < sizes.filters && channel < sizes.channels && tap < TAPS) {
      value = w[sizes.w_start + filter * sizes.w[0] + channel * sizes.w[1] +
                tap / TAPS_W * sizes.w[2] + tap % TAPS_W * sizes.w[3]];
    }
    packed[(Index)blockIdx.x * (STEPS * 512) + number] = value;
  }
}

__device__ inline void load_patch(Pixel* patch, const T* x, Index top, Index left,
                                  const Sizes& sizes) {
  constexpr int PIXELS = PATCH_H * PATCH_W, BATCH = 6;
#pragma unroll 1
  for (int first = threadIdx.x; first < PIXELS; first += BATCH * THREADS) {
    T values[BATCH][4] = {};
#pragma unroll
    for (int turn = 0; turn < BATCH; turn++) {
      const int number = first + turn * THREADS;
      const Index row = top + number / PATCH_W, column = left + number % PATCH_W;
      if (number < PIXELS && within(row, sizes.x_height) && within(column, sizes.x_width)) {
        const T* pixel = x + (row * (Index)sizes.x[2] + column * (Index)sizes.x[3]);
#pragma unroll
        for (int i = 0; i < CHANNELS; i++) values[turn][i] = pixel[i * (Index)sizes.x[1]];
      }
    }
#pragma unroll
    for (int turn = 0; turn < BATCH; turn++) {
      const T* value = values[turn];
      if (first + turn * THREADS < PIXELS) {
        patch[first + turn * THREADS].bits = {value[0].bits | (unsigned)value[1].bits << 16,
                                              value[2].bits | (unsigned)value[3].bits << 16};
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
conv_few_channels(const T* x, const T* w, const BIAS* bias, const T* residual, T* y, Sizes sizes) {
  __shared__ Pixel patch[PATCH_H * PATCH_W];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Index image = blockIdx.x;
  const Index first_group = sizes.filter_tiles.split(image) * GROUPS;
  const Index first_column = sizes.column_tiles.split(image) * 16;
  const Index first_row = sizes.row_tiles.split(image) * TILE_ROWS;
  await_predecessor();
  load_patch(patch, x + image * (Index)sizes.x[0], first_row * STRIDE_H - (Index)sizes.top,
             first_column * STRIDE_W - (Index)sizes.left, sizes);
  float sums[ROWS][GROUPS * 4][4];
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const Index filter = (first_group + group) * 32 + lane % 4 * 8;
    start_group(sums, group, bias + filter, filter < (Index)sizes.filters);
  }
  __syncthreads();

  const Pixel* corner = patch + warp * ROWS * STRIDE_H * PATCH_W + lane / 4 * STRIDE_W;
  w += first_group * (STEPS * 512) + lane * 8;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    const int tap = step * 4 + lane % 4;
    const Pixel* met = corner + tap / TAPS_W * DILATION_H * PATCH_W + tap % TAPS_W * DILATION_W;
    unsigned a[ROWS][4];
#pragma unroll
    for (int i = 0; i < ROWS * 2; i++) {
      Pixel::Bits pixel = {};
      if (step < TAPS / 4 || tap < TAPS) {
        pixel = met[i / 2 * STRIDE_H * PATCH_W + i % 2 * 8 * STRIDE_W].bits;
      }
      a[i / 2][i % 2] = pixel.word[0];
      a[i / 2][i % 2 + 2] = pixel.word[1];
    }
#pragma unroll
    for (int pair = 0; pair < GROUPS * 2; pair++) {
      Weights b;
      b.load(w + (pair / 2 * STEPS + step) * 512 + pair % 2 * 256);
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        warp_product<BFLOAT>(sums[row][pair * 2], a[row], b.bits.word[0], b.bits.word[1]);
        warp_product<BFLOAT>(sums[row][pair * 2 + 1], a[row], b.bits.word[2], b.bits.word[3]);
      }
    }
  }

#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const Index filter = (first_group + group) * 32 + lane % 4 * 8;
    if (filter >= (Index)sizes.filters) break;
#pragma unroll
    for (int i = 0; i < ROWS * 2; i++) {
      const Index row = first_row + warp * ROWS + i / 2;
      const Index column = first_column + i % 2 * 8 + lane / 4;
      if (row >= (Index)sizes.y_height || column >= (Index)sizes.y_width) continue;
      const Index pixel = (image * (Index)sizes.y_height + row) * (Index)sizes.y_width + column;
      const Index place = pixel * (Index)sizes.filters + filter;
      float values[8];
      gather(values, sums[i / 2], group, i % 2);
      finish(y + place, values, residual + place);
    }
  }
}
