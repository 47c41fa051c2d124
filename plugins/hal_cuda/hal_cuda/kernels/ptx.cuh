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

// Relu, in one instruction where there is one that keeps NaN.
__device__ inline float rectified(float value) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
#else
  return value < 0 ? 0 : value;
#endif
}

// Rounds four numbers to even, saturates them to bytes, and packs those. NaN becomes 0.
template <bool SIGNED>
__device__ inline unsigned four_to_bytes(const float* values) {
#define FOUR_TO(TYPE)                                                                  \
  asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"          \
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"                                  \
      "cvt.pack.sat." TYPE ".s32.b32 c, d, c, 0; cvt.pack.sat." TYPE ".s32.b32 %0, b, a, c; }" \
      : "=r"(bits) : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))
  unsigned bits;
  if constexpr (SIGNED) FOUR_TO("s8"); else FOUR_TO("u8");
  return bits;
}

__device__ inline float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ inline float fast_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ inline float fast_exp(float value) { return fast_exp2(value * 1.4426950408889634f); }

// Lets the next kernel's blocks take whatever room there is, once every block has said so or
// ended. A kernel with few, long blocks does it late: beside those, the next ones spread unevenly.
// On an urgent stream it does it at once, or each kernel in turn would wait for room on a busy GPU.
__device__ inline void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Our kernels may start while their predecessor in the stream still runs, which hides the launch.
// Each calls this before it touches global memory. No pointer may be __restrict__: the compiler
// would be free to move its loads above the wait.
__device__ inline void await_predecessor(bool admits_successor = true) {
#if __CUDA_ARCH__ >= 900
  if (admits_successor) admit_successor();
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

// Asynchronous copies and loads of matrices (capability 8.0).

// Fills 4, 8 or 16 BYTES of shared memory: the first `present` from `source`, the rest with zeros.
template <int BYTES>
__device__ inline void copy_async(unsigned destination, const void* source, int present) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(destination), "l"(source), "r"(present) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(destination), "l"(source), "n"(BYTES), "r"(present) : "memory");
  }
}

// Writes a word four times, where `copy_async` would have copied.
__device__ inline void fill_shared(unsigned destination, unsigned word) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(destination), "r"(word) : "memory");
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

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return shared_bytes;
}
