// Copies of whole tiles by the copy engine, and the barriers that count their bytes (sm_90a only).
// Barriers and destinations are addresses in shared memory.

// What cuTensorMapEncodeTiled has made of a tensor and of the box that one copy moves.
struct alignas(64) TensorMap { char opaque[128]; };

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void create_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and keeps the phase open until copies have brought these bytes.
__device__ inline void expect_bytes(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase of this parity. A new barrier has just ended an odd one.
__device__ inline void await_phase(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred ended; again:"
               "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

#define COPY_BOX(AXES) \
  "cp.async.bulk.tensor." AXES ".shared::cluster.global.mbarrier::complete_tx::bytes"

// Copies the box at this place of a matrix. Beyond the edges lie zeros.
__device__ inline void copy_box(unsigned to, const TensorMap& map, int column, int row,
                                unsigned barrier) {
  asm volatile(COPY_BOX("2d") " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// The same for five axes of which the box spans the middle three.
__device__ inline void copy_deep_box(unsigned to, const TensorMap& map, int first, int last,
                                     unsigned barrier) {
  asm volatile(COPY_BOX("5d") " [%0], [%1, {%2, 0, 0, 0, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(first), "r"(last), "r"(barrier) : "memory");
}
