// The tensor cores' instructions (capability 8.0), for a of type A and b of type B. Both are the
// same half type, with float sums, or each is int8 or uint8, with int sums. Needs common.cuh.
// One product's depth is 32 bytes.

// Applies FLOATS or INTEGERS to the instruction's name for the types, and to further arguments.
#define BY_TYPES(FLOATS, INTEGERS, ...)                                                    \
  if constexpr (same<A, float16>) FLOATS("f16.f16", __VA_ARGS__);                          \
  else if constexpr (same<A, bfloat16>) FLOATS("bf16.bf16", __VA_ARGS__);                  \
  else if constexpr (same<A, int8> && same<B, int8>) INTEGERS("s8.s8", __VA_ARGS__);       \
  else if constexpr (same<A, int8>) INTEGERS("s8.u8", __VA_ARGS__);                        \
  else if constexpr (same<B, int8>) INTEGERS("u8.s8", __VA_ARGS__);                        \
  else if constexpr (same<B, uint8>) INTEGERS("u8.u8", __VA_ARGS__)

#define WARP_PRODUCT(FORM, KIND, OPERANDS)                                                 \
  asm("mma.sync.aligned.m16n8" FORM OPERANDS                                               \
      : KIND(sums[0]), KIND(sums[1]), KIND(sums[2]), KIND(sums[3])                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define WARP_FLOATS(TYPES, ...) WARP_PRODUCT("k16.row.col.f32." TYPES ".f32 ", "+f", __VA_ARGS__)
#define WARP_INTEGERS(TYPES, ...) WARP_PRODUCT("k32.row.col.s32." TYPES ".s32 ", "+r", __VA_ARGS__)

// sums (16x8) += a times b, by one warp.
template <class A, class B = A, class Sum>
__device__ inline void warp_product(Sum (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                    unsigned b1) {
  BY_TYPES(WARP_FLOATS, WARP_INTEGERS,
           "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};");
}

// Products by four warps together, straight from shared memory (sm_90a only).

#define TILE_OF(KIND, i) KIND(sums[i][0]), KIND(sums[i][1]), KIND(sums[i][2]), KIND(sums[i][3])
#define FOUR_TILES(KIND, i) \
  TILE_OF(KIND, i), TILE_OF(KIND, i + 1), TILE_OF(KIND, i + 2), TILE_OF(KIND, i + 3)
#define SUMS_16(KIND) FOUR_TILES(KIND, 0)
#define SUMS_32(KIND) SUMS_16(KIND), FOUR_TILES(KIND, 4)
#define SUMS_48(KIND) SUMS_32(KIND), FOUR_TILES(KIND, 8)
#define SUMS_64(KIND) SUMS_48(KIND), FOUR_TILES(KIND, 12)
#define SUMS_96(KIND) SUMS_64(KIND), FOUR_TILES(KIND, 16), FOUR_TILES(KIND, 20)
#define SUMS_128(KIND) SUMS_96(KIND), FOUR_TILES(KIND, 24), FOUR_TILES(KIND, 28)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 \
  FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FIRST_96 FIRST_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FIRST_128 FIRST_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define GROUP_PRODUCT(FORM, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" FORM : __VA_ARGS__ : "l"(a), "l"(b) : "memory")
#define GROUP_FLOATS(TYPES, WIDTH, OPERANDS, SUMS) \
  GROUP_PRODUCT(WIDTH "k16.f32." TYPES " " OPERANDS ", 1, 1, 1, 0, 0;", SUMS("+f"))
#define GROUP_INTEGERS(TYPES, WIDTH, OPERANDS, SUMS) \
  GROUP_PRODUCT(WIDTH "k32.s32." TYPES " " OPERANDS ", 1;", SUMS("+r"))

// Describes rows of 128 bytes in shared memory, whose 16-byte chunks are swizzled by their number.
__device__ inline unsigned long long swizzled_rows(unsigned address) {
  return 1ull << 62 | (1024ull >> 4) << 32 | 1ull << 16 | (address & 0x3ffff) >> 4;
}

// Starts sums (64 x 8 * TILES) += a times b, each given as the address of such rows.
template <class A, class B = A, class Sum, int TILES>
__device__ inline void group_product(Sum (&sums)[TILES][4], unsigned a_rows, unsigned b_rows) {
  const unsigned long long a = swizzled_rows(a_rows), b = swizzled_rows(b_rows);
  if constexpr (TILES == 4) {
    BY_TYPES(GROUP_FLOATS, GROUP_INTEGERS, "32", "{" FIRST_16 "}, %16, %17", SUMS_16);
  } else if constexpr (TILES == 8) {
    BY_TYPES(GROUP_FLOATS, GROUP_INTEGERS, "64", "{" FIRST_32 "}, %32, %33", SUMS_32);
  } else if constexpr (TILES == 12) {
    BY_TYPES(GROUP_FLOATS, GROUP_INTEGERS, "96", "{" FIRST_48 "}, %48, %49", SUMS_48);
  } else if constexpr (TILES == 24) {
    BY_TYPES(GROUP_FLOATS, GROUP_INTEGERS, "192", "{" FIRST_96 "}, %96, %97", SUMS_96);
  } else if constexpr (TILES == 32) {
    BY_TYPES(GROUP_FLOATS, GROUP_INTEGERS, "256", "{" FIRST_128 "}, %128, %129", SUMS_128);
  } else {
    static_assert(TILES == 16);
    BY_TYPES(GROUP_FLOATS, GROUP_INTEGERS, "128", "{" FIRST_64 "}, %64, %65", SUMS_64);
  }
}

#define REGISTER_PRODUCT(TYPE)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE " {" FIRST_32 "}, " \
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : SUMS_32("+f")                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(swizzled_rows(b_rows)) : "memory")

// The same in half precision with a in registers, and one row of b for each of the 16 terms.
template <class A>
__device__ inline void group_product(float (&sums)[8][4], const unsigned (&a)[4], unsigned b_rows) {
  if constexpr (same<A, bfloat16>) REGISTER_PRODUCT("bf16"); else REGISTER_PRODUCT("f16");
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
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
