// Convolution of dense channels-last images, as a matrix product: on tensor cores in half
// precision, and by plain multiply-adds in float32, whose sums lie in the same lanes.
//
// Its rows are output pixels, its columns filters, and its depth runs over taps and channels. A
// block makes ROWS x COLUMNS of it, one slice of the depth at a time, through a ring of STAGES
// buffers that asynchronous copies fill. Where that gives too few blocks, SPLIT blocks of one
// cluster share the depth, and add up their sums in a fixed order through each other's shared
// memory.

#include "fragments.cuh"

struct Sizes {
  int64 pixels, filters, depth;
  int64 slices;  // for each block
  int64 ring_bytes;
  Divisor column_tiles, y_width, y_height, channels, taps_w;
  int64 x_height, x_width, stride_h, stride_w, dilation_h, dilation_w, top, left;
};

constexpr int WARPS = THREADS / 32, WARPS_DOWN = WARPS / WARPS_ACROSS;
constexpr int BANDS = ROWS / (16 * WARPS_DOWN);  // of 16 rows, for each warp
constexpr int TILES = COLUMNS / (8 * WARPS_ACROSS), GROUPS = TILES / 4;
constexpr int PIECES = BANDS * 2 * GROUPS;  // of 8 channels, for each lane
constexpr int CHUNK = 16 / sizeof(T), SLICE = 8 * CHUNK;
constexpr int STAGE_BYTES = (ROWS + COLUMNS) * 128;

// A buffer's rows are 128 bytes. Their chunks are swizzled so that no column has a bank conflict.
__device__ inline unsigned chunk_offset(int row, int chunk) {
  return row * 128 + (chunk ^ row % 8) * 16;
}

// Copies one chunk of every LOADED-th row of both operands.
struct Loader {
  static constexpr int LOADED = THREADS / 8, X_ROWS = ROWS / LOADED, W_ROWS = COLUMNS / LOADED;
  Index x_start[X_ROWS], w_start[W_ROWS];  // negative for a row that does not exist
  int top[X_ROWS], left[X_ROWS];

  __device__ Loader(Index first_pixel, Index first_filter, const Sizes& sizes) {
#pragma unroll
    for (int i = 0; i < X_ROWS; i++) {
      const Index pixel = first_pixel + (int)threadIdx.x / 8 + i * LOADED;
      Index image = pixel, start = pixel;
      if constexpr (!POINTWISE) {
        left[i] = sizes.y_width.split(image) * (int)sizes.stride_w - (int)sizes.left;
        top[i] = sizes.y_height.split(image) * (int)sizes.stride_h - (int)sizes.top;
        start = image * (Index)sizes.x_height * (Index)sizes.x_width;
      }
      x_start[i] = pixel < (Index)sizes.pixels ? start * (Index)sizes.channels.value : -1;
    }
#pragma unroll
    for (int i = 0; i < W_ROWS; i++) {
      const Index filter = first_filter + filter_of_column(threadIdx.x / 8 + i * LOADED);
      w_start[i] = filter < (Index)sizes.filters ? filter * (Index)sizes.depth : -1;
    }
  }

  __device__ void load(unsigned stage, Index slice, const T* x, const T* w, const Sizes& sizes) {
    const int chunk = threadIdx.x % 8;
    if (chunk >= 2 * STEPS) return;
    const Index depth = slice * SLICE + chunk * CHUNK, channels = sizes.channels.value;
    const bool deep = depth >= (Index)sizes.depth;
    Index tap = depth;
    const Index channel = POINTWISE ? depth : sizes.channels.split(tap);
    const int along = sizes.taps_w.split(tap) * (int)sizes.dilation_w;
    const int down = tap * (int)sizes.dilation_h;
    stage += chunk_offset(threadIdx.x / 8, chunk);
#pragma unroll
    for (int i = 0; i < X_ROWS; i++) {
      bool present = !deep && x_start[i] >= 0;
      Index place = x_start[i] + channel;
      if constexpr (!POINTWISE) {
        const int row = top[i] + down, column = left[i] + along;
        present &= within(row, sizes.x_height) && within(column, sizes.x_width);
        place += (row * (Index)sizes.x_width + column) * channels;
      }
      copy_async(stage + i * LOADED * 128, x + (present ? place : 0), present);
    }
#pragma unroll
    for (int i = 0; i < W_ROWS; i++) {
      const bool present = !deep && w_start[i] >= 0;
      const Index place = present ? w_start[i] + depth : 0;
      copy_async(stage + (ROWS + i * LOADED) * 128, w + place, present);
    }
  }
};

// Adds one buffer's product to the sums, without rounding the operands.
__device__ inline void multiply_floats(float (&sums)[BANDS][TILES][4], const char* stage) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int a_row = warp % WARPS_DOWN * 16 + lane / 4;
  const int b_row = ROWS + warp / WARPS_DOWN * TILES * 8 + lane % 4 * 2;
  // Unrolled whole, a large tile's loop would outgrow the instruction cache.
  constexpr int UNROLL = BANDS * TILES > 8 ? 2 : 8;
#pragma unroll UNROLL
  for (int chunk = 0; chunk < 2 * STEPS; chunk++) {
    auto four = [&](int row, int further) {
      return reinterpret_cast<const float*>(stage + further * 128 + chunk_offset(row, chunk));
    };
    Packed<float, 4> a[BANDS * 2], b;
#pragma unroll
    for (int i = 0; i < BANDS * 2; i++) a[i].load(four(a_row, i / 2 * WARPS_DOWN * 16 + i % 2 * 8));
#pragma unroll
    for (int j = 0; j < TILES * 2; j++) {
      b.load(four(b_row + j % 2, j / 2 * 8));
#pragma unroll
      for (int k = 0; k < 4; k++) {
#pragma unroll
        for (int i = 0; i < BANDS * 2; i++) {
          sums[i / 2][j / 2][i % 2 * 2 + j % 2] += a[i].item[k] * b.item[k];
        }
      }
    }
  }
}

// Adds one buffer's product to the sums. With WARP_GROUPS it is only started.
__device__ inline void multiply_halves(float (&sums)[BANDS][TILES][4], unsigned stage) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#if WARP_GROUPS
  begin_products();
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const unsigned rows = stage + (band * WARPS + warp / 4 * 4) * 16 * 128;
      group_product<BFLOAT>(sums[band], rows + step * 32, stage + ROWS * 128 + step * 32);
    }
  }
  commit_products();
#else
  const int a_row = warp % WARPS_DOWN * 16 + lane % 16;
  const int b_row = ROWS + warp / WARPS_DOWN * TILES * 8 + lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    unsigned a[BANDS][4], b[4];
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const unsigned first = stage + band * WARPS_DOWN * 16 * 128;
      load_matrices(a[band], first + chunk_offset(a_row, step * 2 + lane / 16));
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
      load_matrices(b, stage + tile * 8 * 128 + chunk_offset(b_row, step * 2 + lane / 8 % 2));
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        warp_product<BFLOAT>(sums[band][tile], a[band], b[0], b[1]);
        warp_product<BFLOAT>(sums[band][tile + 1], a[band], b[2], b[3]);
      }
    }
  }
#endif
}

// Weights do not depend on the previous kernel as a rule, and a prefetch is harmless if they do.
__device__ inline void prefetch_weights(const T* w, Index first_filter, Index first_slice,
                                        int slices, const Sizes& sizes) {
  const Index filter = first_filter + (int)threadIdx.x % COLUMNS;
  if (filter >= (Index)sizes.filters) return;
  for (int slice = threadIdx.x / COLUMNS; slice < slices; slice += THREADS / COLUMNS) {
    prefetch_to_l2(w + filter * (Index)sizes.depth + (first_slice + slice) * SLICE);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
conv_tiled(const T* x, const T* w, const BIAS* bias, const T* residual, T* y, Sizes sizes) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x % SPLIT;
  Index row_tile = blockIdx.x / SPLIT;
  const Index first_filter = sizes.column_tiles.split(row_tile) * COLUMNS;
  const Index first_slice = rank * (Index)sizes.slices;
  const int slices = min((Index)sizes.slices, ((Index)sizes.depth + SLICE - 1) / SLICE - first_slice);
  const unsigned ring = shared_address(dynamic_shared());
  Loader loader(row_tile * ROWS, first_filter, sizes);
#if SPLIT > 1
  cluster_announce_start();
#endif
  if (row_tile == 0) prefetch_weights(w, first_filter, first_slice, slices, sizes);
  await_predecessor();

#pragma unroll
  for (int slice = 0; slice < STAGES - 1; slice++) {
    if (slice < slices) loader.load(ring + slice * STAGE_BYTES, first_slice + slice, x, w, sizes);
    commit_copies();
  }

  // The residual is asked for now, so that it arrives during the products.
  const Index own_pixel = row_tile * ROWS + warp % WARPS_DOWN * 16 + lane / 4;
  const Index own_filter = first_filter + warp / WARPS_DOWN * TILES * 8 + lane % 4 * 8;
  auto owner = [&](int piece) { return (piece * WARPS + warp) % SPLIT; };
  auto find = [&](int piece, Index& place) {
    const int band = piece / GROUPS / 2, half = piece / GROUPS % 2;
    const Index pixel = own_pixel + band * WARPS_DOWN * 16 + half * 8;
    const Index filter = own_filter + piece % GROUPS * 32;
    place = pixel * (Index)sizes.filters + filter;
    return owner(piece) == rank && pixel < (Index)sizes.pixels && filter < (Index)sizes.filters;
  };
  Packed<T, 8> residuals[PIECES];
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    if (Index place; HAS_RESIDUAL && find(piece, place)) residuals[piece].load(residual + place);
  }
  float sums[BANDS][TILES][4];
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const Index filter = own_filter + group * 32;
    start_group(sums, group, bias + filter, rank == 0 && filter < (Index)sizes.filters);
  }

  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int slice = 0; slice < slices; slice++) {
    await_copies<STAGES - 2>();
    if constexpr (WARP_GROUPS) publish_to_products();
    __syncthreads();
    if constexpr (WARP_GROUPS) multiply_halves(sums, ring + stage * STAGE_BYTES);
    if (const int ahead = slice + STAGES - 1; ahead < slices) {
      loader.load(ring + free_stage * STAGE_BYTES, first_slice + ahead, x, w, sizes);
    }
    commit_copies();
    if constexpr (WARP_GROUPS) await_products<0>();
    else if constexpr (is_half<T>) multiply_halves(sums, ring + stage * STAGE_BYTES);
    else multiply_floats(sums, dynamic_shared() + stage * STAGE_BYTES);
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  if constexpr (WARP_GROUPS) {
#pragma unroll
    for (int i = 0; i < PIECES * 8; i++) pin(sums[i / 4 / TILES][i / 4 % TILES][i % 4]);
  }

#if SPLIT > 1
  // Each block is sent its own pieces as float[piece][sender][2][lane][4].
  float* inbox = reinterpret_cast<float*>(dynamic_shared() + sizes.ring_bytes) + lane * 4;
  auto slot = [&](int piece, int sender) {
    return inbox + ((piece * WARPS + warp) / SPLIT * SPLIT + sender) * 256;
  };
  cluster_wait();  // a block's memory may be written only once it has started
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    float values[8];
    gather(values, sums[piece / GROUPS / 2], piece % GROUPS, piece / GROUPS % 2);
    float* place = in_block(slot(piece, rank), owner(piece));
    store<4>(place, values);
    store<4>(place + 128, values + 4);
  }
  cluster_arrive();
  cluster_wait();
#endif

#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    Index place;
    if (!find(piece, place)) continue;
    float values[8] = {};
#if SPLIT > 1
#pragma unroll
    for (int part = 0; part < SPLIT * 2; part++) {
      Packed<float, 4> sent;
      sent.load(slot(piece, part / 2) + part % 2 * 128);
#pragma unroll
      for (int i = 0; i < 4; i++) values[part % 2 * 4 + i] += sent.item[i];
    }
#else
    gather(values, sums[piece / GROUPS / 2], piece % GROUPS, piece / GROUPS % 2);
#endif
    finish(y + place, values, residuals[piece]);
  }
}
