// y = activation(bias + products + residual), for N neighbouring channels.
// Needs T, BIAS (its type), HAS_BIAS, HAS_RESIDUAL and ACTIVATION.

#include "common.cuh"

using Sum = SumOf<T>;

// Sums start from the bias, which saves an addition and keeps it out of registers.
template <int N>
__device__ inline void start(Sum (&sums)[N], const BIAS* bias, bool wanted = true) {
  Packed<BIAS, N> biases;
  biases.clear();
  if (HAS_BIAS && wanted) biases.load(bias);
#pragma unroll
  for (int i = 0; i < N; i++) sums[i] = HAS_BIAS ? biases.template get<Sum>(i) : 0;
}

template <int N>
__device__ inline Packed<T, N> finished(Sum (&sums)[N], const Packed<T, N>& residual) {
  constexpr Activation kind = Activation::ACTIVATION;
  constexpr bool RELU6 = kind == Activation::relu6, RECTIFIES = RELU6 || kind == Activation::relu;
  if constexpr (HAS_RESIDUAL) {
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] += residual.template get<Sum>(i);
  }
  if constexpr (RECTIFIES && is_half<T> && N > 1 && __CUDA_ARCH__ >= 800) {
    Packed<T, N> packed;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      packed.bits.word[i / 2] = rectified_pair<same<T, bfloat16>, RELU6>(sums[i], sums[i + 1]);
    }
    return packed;
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] = activate<kind, is_half<T>>(sums[i]);
    return packed_from<N, T>(sums);
  }
}

template <int N>
__device__ inline void finish(T* place, Sum (&sums)[N], const T* residual) {
  Packed<T, N> residuals;
  if constexpr (HAS_RESIDUAL) residuals.load(residual);
  finished(sums, residuals).store(place);
}
