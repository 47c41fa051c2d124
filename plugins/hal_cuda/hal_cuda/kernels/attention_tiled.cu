// Half-precision attention on tensor cores, by warps or, if WARP_GROUPS is set, by four together.
//
// Each warp has 16 queries. In shared memory a tile is PANELS panels of 64 columns, whose 16-byte
// chunks are swizzled by the row's number. One tile of keys and values loads while another is used.
// MASKS_KEYS says that all queries have the same mask, which a warp then loads once. Rows are read
// and written RUN elements at a time. The blocks of a cluster take the tiles of keys in turn.

#include "attention.cuh"
#include "products.cuh"

constexpr bool BFLOAT = same<T, bfloat16>;
constexpr int QUERIES = THREADS / 2, TOGETHER = WARP_GROUPS ? 64 : 16;
constexpr int TILE_BYTES = PANELS * KEYS * 128;
constexpr float LOG2_E = 1.4426950408889634f;
// Scores count in powers of two, unless a mask as low as the least float could then overflow.
constexpr bool IS_NATURAL = HAS_MASK && !same<MASK, uint8>;

template <int ROWS>
__device__ inline unsigned place_in(unsigned tile, int row, int chunk) {
  return tile + (chunk / 8 * ROWS + row) * 128 + ((chunk ^ row) & 7) * 16;
}

template <int ROWS>
__device__ inline void load_tile(unsigned tile, const T* from, Index step, Index rows, int width) {
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const unsigned to = place_in<ROWS>(tile, row, chunk);
#pragma unroll
  for (int down = 0; down < ROWS; down += THREADS / 8) {
    const T* source = from + ((row + down) * step + chunk * 8);
#pragma unroll
    for (int i = 0; i < PANELS * 8; i += RUN) {
      const int panel = i / 8, further = panel * 64 + i % 8;
      const bool present = row + down < rows && further + chunk * 8 < width;
      copy_async<RUN * 2>(to + (panel * ROWS + down) * 128 + i % 8 * 2, source + further,
                          present ? RUN * 2 : 0);
    }
  }
}

template <int TILES>
__device__ inline void pin_all(float (&sums)[TILES][4]) {
#pragma unroll
  for (int i = 0; i < TILES * 4; i++) pin(sums[i / 4][i % 4]);
}

__device__ inline void multiply_keys(float (&scores)[8][4], unsigned queries, unsigned keys) {
#if WARP_GROUPS
  pin_all(scores);
  begin_products();
#pragma unroll
  for (int step = 0; step < PANELS * 4; step++) {
    const int row = step / 4 * QUERIES + threadIdx.x / 128 * 64, skip = step % 4 * 32;
    group_product<T>(scores, queries + row * 128 + skip, keys + step / 4 * KEYS * 128 + skip);
  }
  commit_products();
  await_products<0>();
  pin_all(scores);
#else
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
#pragma unroll
  for (int step = 0; step < PANELS * 4; step++) {
    unsigned a[4], b[4];
    load_matrices(a, place_in<QUERIES>(queries, row, step * 2 + lane / 16));
#pragma unroll
    for (int tile = 0; tile < 8; tile += 2) {
      const int key = (tile + lane / 16) * 8 + lane % 8;
      load_matrices(b, place_in<KEYS>(keys, key, step * 2 + lane / 8 % 2));
      warp_product<T>(scores[tile], a, b[0], b[1]);
      warp_product<T>(scores[tile + 1], a, b[2], b[3]);
    }
  }
#endif
}

__device__ inline void multiply_values(float (&sums)[PANELS][8][4], const unsigned (&weights)[4][4],
                                       unsigned values) {
#if WARP_GROUPS
#pragma unroll
  for (auto& panel : sums) pin_all(panel);
  begin_products();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    const int step = i / PANELS, panel = i % PANELS;
    group_product<T>(sums[panel], weights[step], values + (panel * KEYS + step * 16) * 128);
  }
  commit_products();
  await_products<0>();
#pragma unroll
  for (auto& panel : sums) pin_all(panel);
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < 4; step++) {
#pragma unroll
    for (int tile = 0; tile < PANELS * 8; tile += 2) {
      unsigned b[4];
      load_transposed(b, place_in<KEYS>(values, step * 16 + lane % 16, tile + lane / 16));
      warp_product<T>(sums[tile / 8][tile % 8], weights[step], b[0], b[1]);
      warp_product<T>(sums[tile / 8][tile % 8 + 1], weights[step], b[2], b[3]);
    }
  }
#endif
}

__device__ inline float weight_of(float distance) {
  return fast_exp2(IS_NATURAL ? distance * LOG2_E : distance);
}

__device__ inline unsigned rounded(float low, float high) {
  return BFLOAT ? pair_to_bfloat16(low, high) : pair_to_float16(low, high);
}

// Adds what the cluster's other blocks have found to its first block's, in a fixed order.
__device__ inline void join_parts(float (&sums)[PANELS][8][4], float (&totals)[2], float (&tops)[2],
                                  int part, int parts) {
#if WARP_GROUPS
  float4* own = reinterpret_cast<float4*>(dynamic_shared()) + threadIdx.x;
  if (part > 0) {
    own[0] = {tops[0], tops[1], totals[0], totals[1]};
#pragma unroll
    for (int tile = 0; tile < PANELS * 8; tile++) {
      store<4>(&own[(tile + 1) * THREADS].x, sums[tile / 8][tile % 8]);
    }
  }
  cluster_arrive();
  cluster_wait();
  for (int other = 1; part == 0 && other < parts; other++) {
    const float4* theirs = in_block(own, other);
    Packed<float, 4> found;
    found.load(&theirs->x);
    float kept[2], taken[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float top = fmaxf(tops[half], found.item[half]);
      kept[half] = weight_of(tops[half] - base_of(top));
      taken[half] = weight_of(found.item[half] - base_of(top));
      totals[half] = totals[half] * kept[half] + found.item[2 + half] * taken[half];
      tops[half] = top;
    }
#pragma unroll
    for (int tile = 0; tile < PANELS * 8; tile++) {
      found.load(&theirs[(tile + 1) * THREADS].x);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float& sum = sums[tile / 8][tile % 8][i];
        sum = sum * kept[i / 2] + found.item[i] * taken[i / 2];
      }
    }
  }
  // A block's memory ends with it.
  cluster_arrive();
  cluster_wait();
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
attention_tiled(const T* q, const T* k, const T* v, const MASK* mask, T* y, Sizes sizes) {
  const Task task(q, k, v, mask, y, QUERIES, sizes);
  const unsigned queries = shared_address(dynamic_shared());
  const unsigned tiles = queries + PANELS * QUERIES * 128;
  // Of each 16 x 8 tile, a lane holds two neighbouring columns of `row` and of `row + 8`.
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4, column = lane % 4 * 2;
  // The shuffle tells the compiler that a warp takes the branches below as one.
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const Index first = task.first + warp * 16 / TOGETHER * TOGETHER;
  const Index seen_by_any = first < sizes.length ? first + TOGETHER + sizes.diagonal : 0;
  const float scale = sizes.scale * (IS_NATURAL ? 1 : LOG2_E);
  float sums[PANELS][8][4] = {}, totals[2] = {}, tops[2] = {-infinity(), -infinity()};
  const Index first_key = task.part * KEYS, key_step = (Index)sizes.parts.value * KEYS;
  auto load_keys = [&](Index key, unsigned to) {
    const Index rows = (Index)sizes.keys - key, k_step = sizes.k.row, v_step = sizes.v.row;
    load_tile<KEYS>(to, task.k + key * k_step, k_step, rows, sizes.depth);
    load_tile<KEYS>(to + TILE_BYTES, task.v + key * v_step, v_step, rows, sizes.width);
    commit_copies();
  };
  await_predecessor(sizes.is_urgent);

  if (first_key < task.end) {
    load_tile<QUERIES>(queries, task.q + task.first * sizes.q.row, sizes.q.row,
                       sizes.length - task.first, sizes.depth);
    load_keys(first_key, tiles);
  }
  unsigned buffer = 0;
  for (Index key = first_key; key < task.end; key += key_step) {
    await_copies<0>();
    if constexpr (WARP_GROUPS) publish_to_products();
    __syncthreads();
    const unsigned keys = tiles + buffer;
    buffer = 2 * TILE_BYTES - buffer;
    if (key + key_step < task.end) load_keys(key + key_step, tiles + buffer);
    if (key >= seen_by_any) continue;

    float scores[8][4] = {}, masks[2];
    if constexpr (MASKS_KEYS) {
      masks[0] = task.mask_at(0, key + lane * 2, sizes);
      masks[1] = task.mask_at(0, key + lane * 2 + 1, sizes);
    }
    multiply_keys(scores, queries, keys);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float mask;
      if constexpr (MASKS_KEYS) mask = __shfl_sync(WHOLE_WARP, masks[i % 2], i / 2 * 4 + lane % 4);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float& score = scores[i / 2][half * 2 + i % 2];
        // Never fused with the subtraction below, so that the greatest weight is exactly 1.
        score = __fmul_rn(score, scale);
        if constexpr (HAS_MASK && !MASKS_KEYS) {
          mask = task.mask_at(task.first + row + half * 8, key + column + i / 2 * 8 + i % 2, sizes);
        }
        if constexpr (HAS_MASK) score = masked(score, mask);
      }
    }
    if (key + KEYS > keys_of(first, sizes)) {
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const Index left = keys_of(task.first + row + i / 2 % 2 * 8, sizes) - key - column;
        if (i / 4 * 8 + i % 2 >= left) scores[i / 4][i % 4] = -infinity();
      }
    }
    unsigned weights[4][4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float top = tops[half];
#pragma unroll
      for (int i = 0; i < 16; i++) top = fmaxf(top, scores[i / 2][half * 2 + i % 2]);
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
      const float base = base_of(top), fading = weight_of(tops[half] - base);
      tops[half] = top;
      totals[half] *= fading;
#pragma unroll
      for (int tile = 0; tile < 8; tile++) {
        const float low = weight_of(scores[tile][half * 2] - base);
        const float high = weight_of(scores[tile][half * 2 + 1] - base);
        totals[half] += low + high;
        weights[tile / 2][tile % 2 * 2 + half] = rounded(low, high);
      }
#pragma unroll
      for (int i = 0; i < PANELS * 16; i++) sums[i / 16][i / 2 % 8][half * 2 + i % 2] *= fading;
    }
    multiply_values(sums, weights, keys + TILE_BYTES);
  }

  __syncthreads();
  if (sizes.parts.value > 1) join_parts(sums, totals, tops, task.part, sizes.parts.value);
  if (task.part > 0) return;
  // The results pass through the queries' memory, to leave in wide stores.
  char* staged = dynamic_shared();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    totals[half] += __shfl_xor_sync(WHOLE_WARP, totals[half], 1);
    totals[half] += __shfl_xor_sync(WHOLE_WARP, totals[half], 2);
    const float share = share_of(totals[half]);
#pragma unroll
    for (int tile = 0; tile < PANELS * 8; tile++) {
      const float* pair = sums[tile / 8][tile % 8] + half * 2;
      char* to = staged + place_in<QUERIES>(0, row + half * 8, tile) + column * 2;
      *reinterpret_cast<unsigned*>(to) = rounded(pair[0] * share, pair[1] * share);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < PANELS * 4; i++) {
    const int from = warp * 16 + i % 4 * 4 + lane / 8, chunk = i / 4 * 8 + lane % 8;
    if (task.first + from >= (Index)sizes.length) continue;
    const T* results = reinterpret_cast<const T*>(staged + place_in<QUERIES>(0, from, chunk));
    T* to = task.y + (task.first + from) * (Index)sizes.y.row + chunk * 8;
#pragma unroll
    for (int done = 0; done < 8; done += RUN) {
      if (chunk * 8 + done >= (int)sizes.width) break;
      Packed<T, RUN> packed;
      packed.load(results + done);
      packed.store(to + done);
    }
  }
}
