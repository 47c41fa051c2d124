// Depthwise convolution of images with any strides, with weights packed as [tap][channel].
// A thread makes ROWS x COLUMNS outputs of VECTOR channels, so it loads each input once for all
// the windows that hold it. The geometry (_H and _W) is compiled in, and so is the MULTIPLIER,
// the number of outputs that each input channel has. It divides VECTOR, or VECTOR divides it.

#include "operands.cuh"

struct Sizes {
  int64 tiles;
  Divisor vectors, column_tiles, row_tiles;
  int64 channels, x_height, x_width, y_height, y_width, top, left;
  int64 x[4], residual[4], y[4];  // strides
  int64 is_urgent;
};

// The tap of output number `output` that meets input number `input` of the tile, or -1.
__device__ constexpr int tap_at(int input, int output, int stride, int dilation, int taps) {
  const int reach = input - output * stride;
  return reach >= 0 && reach % dilation == 0 && reach / dilation < taps ? reach / dilation : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
conv_depthwise(Operands operands, Sizes sizes) {
  constexpr int SPAN_H = (ROWS - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
  constexpr int SPAN_W = (COLUMNS - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
  constexpr int INPUTS = (VECTOR + MULTIPLIER - 1) / MULTIPLIER;
  const Index channels = sizes.channels, x_width = sizes.x_width;
  Index image = thread_number();
  const bool spare = image >= (Index)sizes.tiles;
  Index channel;
  if constexpr (CHANNELS_LAST) channel = sizes.vectors.split(image) * VECTOR;
  const Index first_column = sizes.column_tiles.split(image) * COLUMNS;
  const Index first_row = sizes.row_tiles.split(image) * ROWS;
  if constexpr (!CHANNELS_LAST) channel = sizes.vectors.split(image);
  const Index top = first_row * STRIDE_H - (Index)sizes.top;
  const Index left = first_column * STRIDE_W - (Index)sizes.left;
  await_predecessor(sizes.is_urgent);
  if (spare) return;

  const int x_zero = operands.x_zero().get();
  int w_zeros[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) w_zeros[i] = operands.w_zero().get(channel + i);
  Packed<WEIGHT, VECTOR> weights[TAPS_H][TAPS_W];
#pragma unroll
  for (int tap = 0; tap < TAPS_H * TAPS_W; tap++) {
    weights[tap / TAPS_W][tap % TAPS_W].load(operands.w + tap * channels + channel);
  }
  Sum sums[ROWS][COLUMNS][VECTOR];
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; i++) {
    start(sums[i / COLUMNS][i % COLUMNS], operands.bias + channel);
  }

  // Steps within the tile are the same for all threads, so they are kept apart from its corner.
  auto step = [](const int64 (&strides)[4], Index rows, Index columns) {
    return rows * (Index)strides[2] + columns * (Index)strides[3];
  };
  auto corner = [&](const int64 (&strides)[4], Index channel, Index row, Index column) {
    return image * (Index)strides[0] + channel * (Index)strides[1] + step(strides, row, column);
  };
  const INPUT* x = operands.x + corner(sizes.x, channel / MULTIPLIER, top, left);
  const RESIDUAL* residual =
      operands.residual + corner(sizes.residual, channel, first_row, first_column);
  T* y = operands.y + corner(sizes.y, channel, first_row, first_column);

#pragma unroll
  for (int down = 0; down < SPAN_H; down++) {
    Packed<INPUT, INPUTS> inputs[SPAN_W];
#pragma unroll
    for (int along = 0; along < SPAN_W; along++) {
      inputs[along].clear();
      if constexpr (HAS_X_ZERO) inputs[along].fill(x_zero);
      if (within(top + down, sizes.x_height) && within(left + along, x_width)) {
        inputs[along].load(x + step(sizes.x, down, along));
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const int tap_h = tap_at(down, row, STRIDE_H, DILATION_H, TAPS_H);
      if (tap_h < 0) continue;
#pragma unroll
      for (int column = 0; column < COLUMNS; column++) {
#pragma unroll
        for (int tap_w = 0; tap_w < TAPS_W; tap_w++) {
          const auto& input = inputs[column * STRIDE_W + tap_w * DILATION_W];
#pragma unroll
          for (int i = 0; i < VECTOR; i++) {
            const Sum weight = weights[tap_h][tap_w].get<Sum>(i) - w_zeros[i];
            sums[row][column][i] += (input.get<Sum>(i / MULTIPLIER) - x_zero) * weight;
          }
        }
      }
    }
  }

  admit_successor();
  Finisher<VECTOR> finisher;
  finisher.prepare(operands, channel);
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      const Index down = first_row + row, along = first_column + column;
      if (down >= (Index)sizes.y_height || along >= (Index)sizes.y_width) continue;
      finisher(y + step(sizes.y, row, column), sums[row][column],
               residual_at<VECTOR>(residual + step(sizes.residual, row, column)));
    }
  }
}
