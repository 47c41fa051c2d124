// Large 1x1 convolutions and linear layers in half precision (sm_90a only).
//
// One block stays on each multiprocessor, and makes one ROWS x COLUMNS tile after another. One
// thread has the copy engine fill a ring of STAGES buffers. Two groups of four warps take the
// tiles in turn, so that one group's epilogue runs during the other's products.

#include "fragments.cuh"
#include "bulk.cuh"

struct Sizes {
  int64 pixels, filters, slices, tiles;
  int64 residual_step, y_step;  // between pixels
  Divisor column_tiles;
};

// The map of w deals the filters to the columns as fragments.cuh wants them.
struct Arguments {
  TensorMap x, w;
  Operands operands;
  Sizes sizes;
};

constexpr int BANDS = ROWS / 64, TILES = COLUMNS / 8, GROUPS = TILES / 4;
constexpr int PIECES = BANDS * 2 * GROUPS;  // of 8 channels, for each lane
constexpr int SLICE = 64, STAGE_BYTES = (ROWS + COLUMNS) * 128;
constexpr int EARLY_PIECES = PIECES <= 16 ? PIECES : 4;  // of the residual, as registers allow

// A place in the ring, counted in slices since the block began.
struct Stage {
  unsigned count;

  __device__ static unsigned ring() { return shared_address(dynamic_shared()); }
  __device__ unsigned buffer() const { return ring() + count % STAGES * STAGE_BYTES; }
  __device__ unsigned filled() const { return ring() + STAGES * STAGE_BYTES + count % STAGES * 16; }
  __device__ unsigned emptied() const { return filled() + 8; }
  __device__ void await_data() const { await_phase(filled(), count / STAGES & 1); }
  __device__ void await_room() const { await_phase(emptied(), ~(count / STAGES) & 1); }
  __device__ void release() const {
    if (threadIdx.x % 32 == 0) arrive(emptied());
  }
};

struct Tile {
  Index first_pixel, first_filter;

  __device__ Tile(Index number, const Sizes& sizes) {
    first_filter = sizes.column_tiles.split(number) * COLUMNS;
    first_pixel = number * ROWS;
  }
};

__device__ inline void fetch(const Arguments& arguments) {
  const Sizes& sizes = arguments.sizes;
  Stage stage{0};
  for (int number = blockIdx.x; number < (int)sizes.tiles; number += gridDim.x) {
    const Tile tile(number, sizes);
#pragma unroll 1
    for (int slice = 0; slice < (int)sizes.slices; slice++, stage.count++) {
      stage.await_room();
      expect_bytes(stage.filled(), STAGE_BYTES);
      copy_box(stage.buffer(), arguments.x, slice * SLICE, tile.first_pixel, stage.filled());
      copy_deep_box(stage.buffer() + ROWS * 128, arguments.w, slice * SLICE, tile.first_filter / 32,
                    stage.filled());
    }
  }
  admit_successor();
}

// The groups pass on the right to read the ring, since a barrier tells only two phases apart.
__device__ inline void await_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
}

__device__ inline void give_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory");
}

__device__ inline void pin_all(Sum (&sums)[BANDS][TILES][4]) {
#pragma unroll
  for (int i = 0; i < PIECES * 8; i++) pin(sums[i / 4 / TILES][i / 4 % TILES][i % 4]);
}

// Starts one buffer's product.
__device__ inline void multiply(Sum (&sums)[BANDS][TILES][4], Stage stage) {
  stage.await_data();
  begin_products();
#pragma unroll
  for (int i = 0; i < 4 * BANDS; i++) {
    const unsigned rows = stage.buffer() + i / BANDS * 32;
    group_product<T>(sums[i % BANDS], rows + i % BANDS * 64 * 128, rows + ROWS * 128);
  }
  commit_products();
}

__device__ inline void compute(const Operands& operands, const Sizes& sizes, int group) {
  const int lane = threadIdx.x % 32, slices = sizes.slices, blocks = gridDim.x;
  Stage stage{(unsigned)(group * slices)};
  for (int number = blockIdx.x + group * blocks; number < (int)sizes.tiles;
       number += 2 * blocks, stage.count += slices + 1) {
    const Tile tile(number, sizes);
    const Index own_pixel = tile.first_pixel + (int)threadIdx.x / 32 % 4 * 16 + lane / 4;
    const Index own_filter = tile.first_filter + lane % 4 * 8;
    auto find = [&](int piece, int64 step, Index& place) {
      const Index pixel = own_pixel + piece / GROUPS / 2 * 64 + piece / GROUPS % 2 * 8;
      const Index filter = own_filter + piece % GROUPS * 32;
      place = pixel * (Index)step + filter;
      return pixel < (Index)sizes.pixels && filter < (Index)sizes.filters;
    };
    Packed<T, 8> residuals[EARLY_PIECES];
    auto load_residual = [&](int piece) {
      residuals[piece % EARLY_PIECES].clear();
      if (Index place; HAS_RESIDUAL && find(piece, sizes.residual_step, place)) {
        residuals[piece % EARLY_PIECES].load(operands.residual + place);
      }
    };
#pragma unroll
    for (int piece = 0; piece < PIECES * HAS_RESIDUAL; piece++) {
      if (piece < EARLY_PIECES) load_residual(piece);
      else if (Index place; find(piece, sizes.residual_step, place)) {
        prefetch_to_l2(operands.residual + place);
      }
    }
    Sum sums[BANDS][TILES][4];
#pragma unroll
    for (int i = 0; i < GROUPS; i++) {
      const Index filter = own_filter + i * 32;
      start_group(sums, i, operands, filter, filter < (Index)sizes.filters, 0, 0);
    }

    pin_all(sums);
    if (number >= blocks) await_turn(group);
    multiply(sums, stage);
#pragma unroll 1
    for (int slice = 1; slice < slices; slice++, stage.count++) {
      multiply(sums, Stage{stage.count + 1});
      await_products<1>();
      stage.release();
    }
    if (number + blocks < (int)sizes.tiles) give_turn(1 - group);
    await_products<0>();
    pin_all(sums);
    stage.release();

#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      Sum values[8];
      gather(values, sums[piece / GROUPS / 2], piece % GROUPS, piece / GROUPS % 2);
      Index place;
      const bool exists = find(piece, sizes.y_step, place);
      const Packed<T, 8> results = finished(values, residuals[piece % EARLY_PIECES]);
      if (exists) results.store(operands.y + place);
      if (piece + EARLY_PIECES < PIECES) load_residual(piece + EARLY_PIECES);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv_streamed(const __grid_constant__ Arguments arguments) {
  if (threadIdx.x == 0) {
    prefetch_map(arguments.x);
    prefetch_map(arguments.w);
    for (Stage stage{0}; stage.count < STAGES; stage.count++) {
      create_barrier(stage.filled(), 1);
      create_barrier(stage.emptied(), 4);
    }
    publish_barriers();
  }
  __syncthreads();
  await_predecessor(false);
  // The shuffle tells the compiler that a warp takes the branch as one.
  if (const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x % 128 == 0) fetch(arguments);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    compute(arguments.operands, arguments.sizes, group);
  }
}
