// What a convolution's kernel needs to serve both floats and 8-bit integers: its `Operands`, the
// type of a `Sum`, `start` for the sums, and a `Finisher` that makes N channels of y from them.
// x is of type INPUT, w of WEIGHT, the residual of RESIDUAL, and y of T.

#if QUANTIZED
#include "quantized.cuh"
#else
#include "epilogue.cuh"

struct NoZeroPoint {
  static constexpr bool EXISTS = false;
  __device__ int get(Index = 0) const { return 0; }
};

struct Operands {
  const T *x, *w;
  const BIAS* bias;
  const T* residual;
  T* y;

  __device__ NoZeroPoint x_zero() const { return {}; }
  __device__ NoZeroPoint w_zero() const { return {}; }
};

template <int N>
struct Finisher {
  __device__ void prepare(const Operands&, Index) {}
  __device__ void operator()(T* place, Sum (&sums)[N], const Packed<T, N>& residual) const {
    finished(sums, residual).store(place);
  }
};
#endif

constexpr bool HAS_X_ZERO = decltype(Operands().x_zero())::EXISTS;
constexpr bool HAS_W_ZERO = decltype(Operands().w_zero())::EXISTS;

template <int N>
__device__ inline Packed<RESIDUAL, N> residual_at(const RESIDUAL* place) {
  Packed<RESIDUAL, N> residual;
  if constexpr (HAS_RESIDUAL) residual.load(place);
  else residual.clear();
  return residual;
}
