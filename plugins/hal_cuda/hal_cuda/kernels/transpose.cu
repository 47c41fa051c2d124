// A converting copy whose source and destination are each dense along another axis. A tile goes
// through shared memory, so that both are accessed along their dense axis.

#include "common.cuh"

struct Sizes {
  int64 rows, columns;  // a is dense along the rows' axis, and y along the columns'
  int64 a_column, y_row;  // strides
  Divisor row_tiles, column_tiles;
  Divisor shape[AXES];  // the other axes
  int64 a[AXES], y[AXES];
};

extern "C" __global__ void __launch_bounds__(THREADS) transpose(const A* a, Y* y, Sizes sizes) {
  constexpr int PADDING = sizeof(Y) < 4 ? 4 / sizeof(Y) : 1;  // against bank conflicts
  constexpr int STEP = THREADS / TILE;
  __shared__ Y tile[TILE][TILE + PADDING];
  Index number = blockIdx.x;
  const Index first_column = sizes.column_tiles.split(number) * TILE;
  const Index first_row = sizes.row_tiles.split(number) * TILE;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; axis--) {
    const Index step = sizes.shape[axis].split(number);
    a += step * (Index)sizes.a[axis];
    y += step * (Index)sizes.y[axis];
  }
  const Index rows = (Index)sizes.rows - first_row, columns = (Index)sizes.columns - first_column;
  const int along = threadIdx.x % TILE, across = threadIdx.x / TILE;
  await_predecessor();

  A held[TILE / STEP] = {};
#pragma unroll
  for (int i = 0; i < TILE / STEP; i++) {
    const int column = across + i * STEP;
    if (along < rows && column < columns) {
      held[i] = a[first_row + along + (first_column + column) * (Index)sizes.a_column];
    }
  }
#pragma unroll
  for (int i = 0; i < TILE / STEP; i++) tile[across + i * STEP][along] = convert<Y>(held[i]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILE / STEP; i++) {
    const int row = across + i * STEP;
    if (row < rows && along < columns) {
      y[(first_row + row) * (Index)sizes.y_row + first_column + along] = tile[along][row];
    }
  }
}
