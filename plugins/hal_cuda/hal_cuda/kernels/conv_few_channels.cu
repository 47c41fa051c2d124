// Convolution of images with at most four channels, as at the stem of a network, on tensor cores.
//
// A block's patch of x lies in shared memory, four channels a pixel. A lane gives 8 bytes to each
// row of a product, which are one pixel of halves or two of bytes, straight from the patch. A warp
// makes ROWS rows of 16 outputs, for GROUPS groups of 32 filters. x has any strides; y is
// channels-last.

#include "fragments.cuh"

struct Sizes {
  Divisor filter_tiles, column_tiles, row_tiles;
  int64 channels, filters;
  int64 residual_step, y_step;  // between pixels
  int64 x_height, x_width, y_height, y_width, top, left;
  int64 x[4], w[4];  // strides
  int64 weights;  // as they are packed
  int64 w_start;  // with negative strides in `w`, this flips the kernel
};

constexpr int LANE_TAPS = 2 / sizeof(INPUT), LANE_ITEMS = 4 * LANE_TAPS;
constexpr int STEP_ITEMS = 128 * LANE_ITEMS;  // of the weights of a group
using Pixel = Packed<INPUT, 4>;
using Weights = Packed<WEIGHT, 2 * LANE_ITEMS>;  // a lane's part of two tiles

constexpr int TAPS = TAPS_H * TAPS_W, STEPS = (TAPS + 4 * LANE_TAPS - 1) / (4 * LANE_TAPS);
constexpr int TILE_ROWS = THREADS / 32 * ROWS;
constexpr int PATCH_H = (TILE_ROWS - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int PATCH_W = 15 * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;

constexpr int RESIDENT = ROWS * GROUPS > 2 ? 4 : 8;  // blocks; it caps the registers

// Lays the weights out as Weights[group][step][pair of tiles][lane]. A block packs one group.
extern "C" __global__ void __launch_bounds__(THREADS)
pack(const WEIGHT* w, WEIGHT* packed, Sizes sizes) {
  await_predecessor();
  for (int number = threadIdx.x; number < STEPS * STEP_ITEMS; number += THREADS) {
    const int channel = number % 4, part = number / LANE_ITEMS, lane = part / 2 % 32;
    const int tap = (part / 128 * 4 + lane % 4) * LANE_TAPS + number / 4 % LANE_TAPS;
    const int tile = part / 64 % 2 * 2 + part % 2;
    const Index filter = blockIdx.x * 32 + filter_of_column(tile * 8 + lane / 4);
    WEIGHT value = {};
    if (filter < sizes.filters && channel < sizes.channels && tap < TAPS) {
      value = w[sizes.w_start + filter * sizes.w[0] + channel * sizes.w[1] +
                tap / TAPS_W * sizes.w[2] + tap % TAPS_W * sizes.w[3]];
    }
    packed[(Index)blockIdx.x * (STEPS * STEP_ITEMS) + number] = value;
  }
}

__device__ inline void load_patch(Pixel* patch, const INPUT* x, Index top, Index left,
                                  unsigned padding, const Sizes& sizes) {
  using Bits = Choice<QUANTIZED, uint8, uint16>::Type;
  constexpr int PIXELS = PATCH_H * PATCH_W, BATCH = 6;
#pragma unroll 1
  for (int first = threadIdx.x; first < PIXELS; first += BATCH * THREADS) {
    unsigned values[BATCH][4] = {};
#pragma unroll
    for (int turn = 0; turn < BATCH; turn++) {
      const int number = first + turn * THREADS;
      const Index row = top + number / PATCH_W, column = left + number % PATCH_W;
#pragma unroll
      for (int i = 0; i < CHANNELS; i++) values[turn][i] = padding;
      if (number < PIXELS && within(row, sizes.x_height) && within(column, sizes.x_width)) {
        const Bits* pixel = (const Bits*)x + (row * (Index)sizes.x[2] + column * (Index)sizes.x[3]);
#pragma unroll
        for (int i = 0; i < CHANNELS; i++) values[turn][i] = pixel[i * (Index)sizes.x[1]];
      }
    }
#pragma unroll
    for (int turn = 0; turn < BATCH; turn++) {
      Pixel::Bits pixel = {};
#pragma unroll
      for (int i = 0; i < CHANNELS; i++) {
        pixel.word[i * sizeof(Bits) / 4] |= values[turn][i] << i * sizeof(Bits) % 4 * 8;
      }
      if (first + turn * THREADS < PIXELS) patch[first + turn * THREADS].bits = pixel;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
conv_few_channels(Operands operands, Sizes sizes) {
  __shared__ Pixel patch[PATCH_H * PATCH_W];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Index image = blockIdx.x;
  const Index first_group = sizes.filter_tiles.split(image) * GROUPS;
  const Index first_column = sizes.column_tiles.split(image) * 16;
  const Index first_row = sizes.row_tiles.split(image) * TILE_ROWS;
  await_predecessor();
  load_patch(patch, operands.x + image * (Index)sizes.x[0], first_row * STRIDE_H - (Index)sizes.top,
             first_column * STRIDE_W - (Index)sizes.left, (uint8)operands.x_zero().get(), sizes);
  Sum sums[ROWS][GROUPS * 4][4], window_sums[ROWS][4] = {};
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const Index filter = (first_group + group) * 32 + lane % 4 * 8;
    start_group(sums, group, operands, filter, filter < (Index)sizes.filters, TAPS * CHANNELS,
                sizes.weights);
  }
  __syncthreads();

  const Pixel* corner = patch + warp * ROWS * STRIDE_H * PATCH_W + lane / 4 * STRIDE_W;
  const WEIGHT* w = operands.w + first_group * (STEPS * STEP_ITEMS) + lane * 2 * LANE_ITEMS;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    unsigned a[ROWS][4];
#pragma unroll
    for (int part = 0; part < LANE_TAPS; part++) {
      const int tap = (step * 4 + lane % 4) * LANE_TAPS + part;
      const Pixel* met = corner + tap / TAPS_W * DILATION_H * PATCH_W + tap % TAPS_W * DILATION_W;
#pragma unroll
      for (int i = 0; i < ROWS * 2; i++) {
        Pixel::Bits pixel = {};
        if (step < TAPS / (4 * LANE_TAPS) || tap < TAPS) {
          pixel = met[i / 2 * STRIDE_H * PATCH_W + i % 2 * 8 * STRIDE_W].bits;
        }
#pragma unroll
        for (int word = 0; word < 2 / LANE_TAPS; word++) {
          a[i / 2][i % 2 + 2 * (part + word)] = pixel.word[word];
        }
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS * HAS_W_ZERO; row++) {
      warp_product<INPUT, WEIGHT>(window_sums[row], a[row], ONES, ONES);
    }
#pragma unroll
    for (int pair = 0; pair < GROUPS * 2; pair++) {
      Weights b;
      b.load(w + (pair / 2 * STEPS + step) * STEP_ITEMS + pair % 2 * (STEP_ITEMS / 2));
      const unsigned* word = b.bits.word;
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        warp_product<INPUT, WEIGHT>(sums[row][pair * 2], a[row], word[0], word[1]);
        warp_product<INPUT, WEIGHT>(sums[row][pair * 2 + 1], a[row], word[2], word[3]);
      }
    }
  }

#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const Index filter = (first_group + group) * 32 + lane % 4 * 8;
    if (filter >= (Index)sizes.filters) break;
    if constexpr (HAS_W_ZERO) correct_group(sums, group, operands, filter, window_sums);
    Finisher<8> finisher;
    finisher.prepare(operands, filter);
#pragma unroll
    for (int i = 0; i < ROWS * 2; i++) {
      const Index row = first_row + warp * ROWS + i / 2;
      const Index column = first_column + i % 2 * 8 + lane / 4;
      if (row >= (Index)sizes.y_height || column >= (Index)sizes.y_width) continue;
      const Index pixel = (image * (Index)sizes.y_height + row) * (Index)sizes.y_width + column;
      Sum values[8];
      gather(values, sums[i / 2], group, i % 2);
      finisher(operands.y + (pixel * (Index)sizes.y_step + filter), values,
               residual_at<8>(operands.residual + (pixel * (Index)sizes.residual_step + filter)));
    }
  }
}
