// Single instructions that C++ cannot express. NVIDIA's headers have some of them, but would
// have to be found at run time, and take longer to compile than our kernels do.

__device__ inline float float16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short double_to_float16(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

__device__ inline unsigned pair_to_float16(float low, float high) {
  unsigned bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(bits) : "f"(low), "f"(high));
#endif
  return bits;
}

__device__ inline unsigned pair_to_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
#else
  auto nearest_even = [](float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return nearest_even(low) | nearest_even(high) << 16;
#endif
}

// Rounds a pair and applies relu, or relu6 if CAPPED, in one or two instructions. NaN stays NaN.
template <bool BFLOAT, bool CAPPED>
__device__ inline unsigned rectified_pair(float low, float high) {
  unsigned bits;
  if constexpr (BFLOAT) {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    if constexpr (CAPPED) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(bits) : "r"(0x40c040c0));
  } else {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    if constexpr (CAPPED) asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(0x46004600));
  }
  return bits;
}

__device__ inline float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ inline float fast_exp(float value) { return fast_exp2(value * 1.4426950408889634f); }

// Our kernels may start while their predecessor in the stream still runs, which hides the launch.
// Each calls this before it touches global memory. No pointer may be __restrict__: the compiler
// would be free to move its loads above the wait.
__device__ inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void prefetch_to_l2(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
}

__device__ inline unsigned shared_address(const void* place) {
  return (unsigned)__cvta_generic_to_shared(place);
}

// Clusters (capability 9.0): blocks that run together and can write each other's shared memory.

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

__device__ inline void cluster_announce_start() { asm volatile("barrier.cluster.arrive.relaxed;"); }

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class Item>
__device__ inline Item* in_block(Item* shared, unsigned rank) {
  Item* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(rank));
  return mapped;
}

// Asynchronous copies and matrix instructions (capability 8.0).

// Copies 16 bytes to shared memory, or writes zeros there if they are not `present`.
__device__ inline void copy_async(unsigned destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(destination), "l"(source), "r"(present ? 16 : 0) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8x8 matrices, each from the rows that eight lanes point to.
__device__ inline void load_matrices(unsigned (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

__device__ inline void load_transposed(unsigned (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

#define WARP_PRODUCT(TYPE)                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                         \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums (16x8) += a (16x16) times b (16x8), by one warp.
template <bool BFLOAT>
__device__ inline void warp_product(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                    unsigned b1) {
  if constexpr (BFLOAT) WARP_PRODUCT("bf16"); else WARP_PRODUCT("f16");
}

// Products by four warps together, straight from shared memory (sm_90a only).

#define SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 \
  FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GROUP_PRODUCT_AS(TYPE, WIDTH, OPERANDS, ...)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" WIDTH "k16.f32." TYPE "." TYPE " "         \
               OPERANDS ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a), "l"(b) : "memory")
#define GROUP_PRODUCT(...) \
  if constexpr (BFLOAT) GROUP_PRODUCT_AS("bf16", __VA_ARGS__); \
  else GROUP_PRODUCT_AS("f16", __VA_ARGS__)

// Describes rows of 128 bytes in shared memory, whose 16-byte chunks are swizzled by their number.
__device__ inline unsigned long long swizzled_rows(unsigned address) {
  return 1ull << 62 | (1024ull >> 4) << 32 | 1ull << 16 | (address & 0x3ffff) >> 4;
}

// Starts sums (64 x 8 * TILES) += a (64x16) times b, each given as the address of such rows.
template <bool BFLOAT, int TILES>
__device__ inline void group_product(float (&sums)[TILES][4], unsigned a_rows, unsigned b_rows) {
  const unsigned long long a = swizzled_rows(a_rows), b = swizzled_rows(b_rows);
  if constexpr (TILES == 4) {
    GROUP_PRODUCT("32", "{" FIRST_16 "}, %16, %17", SUMS_4(0));
  } else if constexpr (TILES == 8) {
    GROUP_PRODUCT("64", "{" FIRST_32 "}, %32, %33", SUMS_4(0), SUMS_4(4));
  } else if constexpr (TILES == 12) {
    GROUP_PRODUCT("96", "{" FIRST_48 "}, %48, %49", SUMS_4(0), SUMS_4(4), SUMS_4(8));
  } else {
    static_assert(TILES == 16);
    GROUP_PRODUCT("128", "{" FIRST_64 "}, %64, %65", SUMS_4(0), SUMS_4(4), SUMS_4(8), SUMS_4(12));
  }
}

#define REGISTER_PRODUCT(TYPE)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE " {" FIRST_32 "}, " \
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : SUMS_4(0), SUMS_4(4)                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(swizzled_rows(b_rows)) : "memory")

// The same with a in registers, as for `warp_product`, and one row of b for each of the 16 terms.
template <bool BFLOAT>
__device__ inline void group_product(float (&sums)[8][4], const unsigned (&a)[4], unsigned b_rows) {
  if constexpr (BFLOAT) REGISTER_PRODUCT("bf16"); else REGISTER_PRODUCT("f16");
}

// Makes this thread's writes to shared memory visible to group products.
__device__ inline void publish_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of a sum across this point.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return shared_bytes;
}
