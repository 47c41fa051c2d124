// Convolution of channels-last images, as a matrix product: on tensor cores in half precision and
// 8-bit integers, and by plain multiply-adds in float32, whose sums lie in the same lanes.
//
// Its rows are output pixels, its columns filters, and its depth runs over taps and channels. A
// block makes ROWS x COLUMNS of it, one slice of the depth at a time, through a ring of STAGES
// buffers that asynchronous copies fill. Where that gives too few blocks, SPLIT blocks of one
// cluster share the depth, and add up their sums in a fixed order through each other's shared
// memory. x is read X_RUN channels at a time, and y is written RUN at a time.

#include "fragments.cuh"

struct Sizes {
  int64 pixels, filters, depth;  // of one group
  int64 slices;  // for each block
  int64 ring_bytes, factors_at;
  Divisor column_tiles, groups, y_width, y_height, channels, taps_w;
  int64 w_step, x_step, residual_step, y_step;  // between filters, and between pixels
  int64 x_height, x_width, stride_h, stride_w, dilation_h, dilation_w, top, left;
  int64 is_urgent;
};

constexpr int WARPS = THREADS / 32, WARPS_DOWN = WARPS / WARPS_ACROSS;
constexpr int BANDS = ROWS / (16 * WARPS_DOWN);  // of 16 rows, for each warp
constexpr int TILES = COLUMNS / (8 * WARPS_ACROSS), GROUPS = TILES / 4;
constexpr int PIECES = BANDS * 2 * GROUPS;  // of 8 channels, for each lane
constexpr int CHUNK = 16 / sizeof(INPUT), SLICE = 8 * CHUNK;
constexpr int STAGE_BYTES = (ROWS + COLUMNS) * 128;
// With OVERLAP, one slice's products still run while the next's start, and so keep their buffer.
constexpr int AHEAD = STAGES - 1 - OVERLAP;

// A buffer's rows are 128 bytes. Their chunks are swizzled so that no column has a bank conflict.
__device__ inline unsigned chunk_offset(int row, int chunk) {
  return row * 128 + (chunk ^ row % 8) * 16;
}

// Copies one chunk of every LOADED-th row of both operands.
struct Loader {
  static constexpr int LOADED = THREADS / 8, X_ROWS = ROWS / LOADED, W_ROWS = COLUMNS / LOADED;
  Index x_start[X_ROWS], w_start[W_ROWS];  // negative for a row that does not exist
  int top[X_ROWS], left[X_ROWS];
  unsigned padding;  // four times x's zero point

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
      x_start[i] = pixel < (Index)sizes.pixels ? start * (Index)sizes.x_step : -1;
    }
#pragma unroll
    for (int i = 0; i < W_ROWS; i++) {
      const Index filter = first_filter + filter_of_column(threadIdx.x / 8 + i * LOADED);
      w_start[i] = filter < (Index)sizes.filters ? filter * (Index)sizes.w_step : -1;
    }
  }

  __device__ void load(unsigned stage, Index slice, const Operands& operands, const Sizes& sizes) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
#pragma unroll
    for (int part = 0; part < CHUNK / X_RUN; part++) {
      const int first = (part * 8 + chunk) * X_RUN;
      if (first >= 2 * STEPS * CHUNK) break;
      const unsigned to = stage + chunk_offset(row, first / CHUNK) + first % CHUNK * sizeof(INPUT);
      load_x(to, slice * SLICE + first, operands, sizes);
    }
    if (chunk >= 2 * STEPS) return;
    const Index depth = slice * SLICE + chunk * CHUNK, rest = (Index)sizes.depth - depth;
    const int bytes = X_RUN < CHUNK && rest < CHUNK ? rest * (int)sizeof(WEIGHT) : 16;
#pragma unroll
    for (int i = 0; i < W_ROWS; i++) {
      const bool present = rest > 0 && w_start[i] >= 0;
      const unsigned to = stage + chunk_offset(row, chunk) + (ROWS + i * LOADED) * 128;
      copy_async<16>(to, operands.w + (present ? w_start[i] + depth : 0), present ? bytes : 0);
    }
  }

  __device__ void load_x(unsigned start, Index depth, const Operands& operands,
                         const Sizes& sizes) {
    constexpr int BYTES = X_RUN * sizeof(INPUT);
    const bool deep = depth >= (Index)sizes.depth;
    Index tap = depth;
    const Index channel = POINTWISE ? depth : sizes.channels.split(tap);
    const int along = sizes.taps_w.split(tap) * (int)sizes.dilation_w;
    const int down = tap * (int)sizes.dilation_h;
#pragma unroll
    for (int i = 0; i < X_ROWS; i++) {
      bool present = !deep && x_start[i] >= 0;
      Index place = x_start[i] + channel;
      if constexpr (!POINTWISE) {
        const int row = top[i] + down, column = left[i] + along;
        present &= within(row, sizes.x_height) && within(column, sizes.x_width);
        place += (row * (Index)sizes.x_width + column) * (Index)sizes.x_step;
      }
      const unsigned to = start + i * LOADED * 128;
      if (HAS_X_ZERO && !POINTWISE && !present && !deep) fill_shared(to, padding);
      else copy_async<BYTES>(to, operands.x + (present ? place : 0), present ? BYTES : 0);
    }
  }
};

// Adds one buffer's product to the sums, without rounding the operands.
__device__ inline void multiply_floats(Sum (&sums)[BANDS][TILES][4], const char* stage) {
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
__device__ inline void multiply_on_cores(Sum (&sums)[BANDS][TILES][4], Sum (&window_sums)[BANDS][4],
                                         unsigned stage) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#if WARP_GROUPS
  begin_products();
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const unsigned rows = stage + (band * WARPS + warp / 4 * 4) * 16 * 128;
      group_product<INPUT, WEIGHT>(sums[band], rows + step * 32, stage + ROWS * 128 + step * 32);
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
      if constexpr (HAS_W_ZERO) warp_product<INPUT, WEIGHT>(window_sums[band], a[band], ONES, ONES);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
      load_matrices(b, stage + tile * 8 * 128 + chunk_offset(b_row, step * 2 + lane / 8 % 2));
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        warp_product<INPUT, WEIGHT>(sums[band][tile], a[band], b[0], b[1]);
        warp_product<INPUT, WEIGHT>(sums[band][tile + 1], a[band], b[2], b[3]);
      }
    }
  }
#endif
}

// Weights do not depend on the previous kernel as a rule, and a prefetch is harmless if they do.
__device__ inline void prefetch_weights(const WEIGHT* w, Index first_filter, Index first_slice,
                                        int slices, const Sizes& sizes) {
  const Index filter = first_filter + (int)threadIdx.x % COLUMNS;
  if (filter >= (Index)sizes.filters) return;
  for (int slice = threadIdx.x / COLUMNS; slice < slices; slice += THREADS / COLUMNS) {
    prefetch_to_l2(w + filter * (Index)sizes.w_step + (first_slice + slice) * SLICE);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
conv_tiled(Operands operands, Sizes sizes) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x % SPLIT;
  Index row_tile = blockIdx.x / SPLIT;
  const Index first_filter = sizes.column_tiles.split(row_tile) * COLUMNS;
#if GROUPED
  const Index own_group = sizes.groups.split(row_tile), earlier = own_group * (Index)sizes.filters;
  operands.x += own_group * (Index)sizes.channels.value;
  operands.w += earlier * (Index)sizes.w_step;
  operands.bias += earlier;
  operands.residual += earlier;
  operands.y += earlier;
#endif
  const Index first_slice = rank * (Index)sizes.slices;
  const Index all_slices = ((Index)sizes.depth + SLICE - 1) / SLICE;
  const int slices = min((Index)sizes.slices, all_slices - first_slice);
  const unsigned ring = shared_address(dynamic_shared());
  Loader loader(row_tile * ROWS, first_filter, sizes);
#if SPLIT > 1
  cluster_announce_start();
#endif
  if (row_tile == 0) prefetch_weights(operands.w, first_filter, first_slice, slices, sizes);
  await_predecessor(sizes.is_urgent);
  loader.padding = (uint8)operands.x_zero().get() * ONES;

#pragma unroll
  for (int slice = 0; slice < AHEAD; slice++) {
    const unsigned to = ring + slice * STAGE_BYTES;
    if (slice < slices) loader.load(to, first_slice + slice, operands, sizes);
    commit_copies();
  }

  // The residual is asked for now, so that it arrives during the products.
  const Index own_pixel = row_tile * ROWS + warp % WARPS_DOWN * 16 + lane / 4;
  const Index own_filter = first_filter + warp / WARPS_DOWN * TILES * 8 + lane % 4 * RUN;
  auto owner = [&](int piece) { return (piece * WARPS + warp) % SPLIT; };
  auto find = [&](int piece, int run, int64 step, Index& place) {
    const int band = piece / GROUPS / 2, half = piece / GROUPS % 2;
    const Index pixel = own_pixel + band * WARPS_DOWN * 16 + half * 8;
    const Index filter = own_filter + piece % GROUPS * 32 + run * RUN_STEP;
    place = pixel * (Index)step + filter;
    return owner(piece) == rank && pixel < (Index)sizes.pixels && filter < (Index)sizes.filters;
  };
  Packed<RESIDUAL, RUN> residuals[PIECES * RUNS];
#pragma unroll
  for (int i = 0; i < PIECES * RUNS; i++) {
    if (Index place; HAS_RESIDUAL && find(i / RUNS, i % RUNS, sizes.residual_step, place)) {
      residuals[i].load(operands.residual + place);
    }
  }
#if QUANTIZED
  // The epilogue would wait for each group's scales in turn, so they too are fetched now.
  float* factors = reinterpret_cast<float*>(dynamic_shared() + sizes.factors_at);
  Finisher<1> column;
  column.prepare(operands,
                 min(first_filter + (int)threadIdx.x % COLUMNS, (Index)sizes.filters - 1));
#endif
  Sum sums[BANDS][TILES][4], window_sums[BANDS][4] = {};
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const Index filter = own_filter + group * 32;
    start_group(sums, group, operands, filter, rank == 0 && filter < (Index)sizes.filters,
                sizes.depth, (Index)sizes.filters * (Index)sizes.depth, sizes.filters);
  }

#if QUANTIZED
  if (threadIdx.x < COLUMNS) {
    factors[threadIdx.x] = column.scales[0];
    factors[COLUMNS + threadIdx.x] = column.biases[0];
  }
#endif
  auto pin_sums = [&] {
#pragma unroll
    for (int i = 0; i < PIECES * 8; i++) pin(sums[i / 4 / TILES][i / 4 % TILES][i % 4]);
  };
  // Without these two, the compiler makes each product wait for the one before.
  if constexpr (OVERLAP) pin_sums();
  if constexpr (SPLIT == 1) __builtin_assume(slices > 0);

  int stage = 0, free_stage = AHEAD;
#pragma unroll 1
  for (int slice = 0; slice < slices; slice++) {
    await_copies<AHEAD - 1>();
    if constexpr (WARP_GROUPS) publish_to_products();
    __syncthreads();
    const unsigned buffer = ring + stage * STAGE_BYTES;
    if constexpr (WARP_GROUPS) multiply_on_cores(sums, window_sums, buffer);
    if (const int ahead = slice + AHEAD; ahead < slices) {
      loader.load(ring + free_stage * STAGE_BYTES, first_slice + ahead, operands, sizes);
    }
    commit_copies();
    if constexpr (WARP_GROUPS) await_products<OVERLAP>();
    else if constexpr (sizeof(INPUT) < 4) multiply_on_cores(sums, window_sums, buffer);
    else multiply_floats(sums, dynamic_shared() + stage * STAGE_BYTES);
    free_stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  admit_successor();
  if constexpr (WARP_GROUPS) {
    await_products<0>();
    pin_sums();
  }
#pragma unroll
  for (int group = 0; group < GROUPS * HAS_W_ZERO; group++) {
    const Index filter = own_filter + group * 32;
    if (filter < (Index)sizes.filters) correct_group(sums, group, operands, filter, window_sums);
  }

#if SPLIT > 1
  // Each block is sent its own pieces as Sum[piece][sender][2][lane][4].
  Sum* inbox = reinterpret_cast<Sum*>(dynamic_shared() + sizes.ring_bytes) + lane * 4;
  auto slot = [&](int piece, int sender) {
    return inbox + ((piece * WARPS + warp) / SPLIT * SPLIT + sender) * 256;
  };
  cluster_wait();  // a block's memory may be written only once it has started
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    Sum values[8];
    gather(values, sums[piece / GROUPS / 2], piece % GROUPS, piece / GROUPS % 2);
    Sum* place = in_block(slot(piece, rank), owner(piece));
    store<4>(place, values);
    store<4>(place + 128, values + 4);
  }
  cluster_arrive();
  cluster_wait();
#endif

  Finisher<RUN> finisher;
  finisher.prepare(operands, 0);
#pragma unroll
  for (int turn = 0; turn < PIECES; turn++) {
    // Scales are loaded once for a group. Without them, a row's stores are best kept together.
    const int piece = QUANTIZED ? turn % (BANDS * 2) * GROUPS + turn / (BANDS * 2) : turn;
#if QUANTIZED
    if (piece < GROUPS) {
      const float* own = factors + (own_filter - first_filter) + piece * 32;
      Packed<float, 8> scales, biases;
      scales.load(own);
      biases.load(own + COLUMNS);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        finisher.scales[i] = scales.item[i];
        finisher.biases[i] = biases.item[i];
      }
    }
#endif
    Index place;
    if (!find(piece, 0, sizes.y_step, place)) continue;
    Sum values[8] = {};
#if SPLIT > 1
#pragma unroll
    for (int part = 0; part < SPLIT * 2; part++) {
      Packed<Sum, 4> sent;
      sent.load(slot(piece, part / 2) + part % 2 * 128);
#pragma unroll
      for (int i = 0; i < 4; i++) values[part % 2 * 4 + i] += sent.item[i];
    }
#else
    gather(values, sums[piece / GROUPS / 2], piece % GROUPS, piece / GROUPS % 2);
#endif
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      if (run && !find(piece, run, sizes.y_step, place)) break;
      Sum part[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++) part[i] = values[run * RUN + i];
      finisher(operands.y + place, part, residuals[piece * RUNS + run]);
    }
  }
}
