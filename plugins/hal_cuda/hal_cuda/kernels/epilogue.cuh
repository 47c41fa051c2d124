// y = activation(sums + bias + residual), for N neighbouring channels.
// Needs T, BIAS (its type), HAS_BIAS, HAS_RESIDUAL and ACTIVATION.

#include "common.cuh"

using Sum = SumOf<T>;

template <int N>
__device__ inline void finish(T* place, Sum (&sums)[N], const Packed<BIAS, N>& bias,
                              const Packed<T, N>& residual) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    if constexpr (HAS_BIAS) sums[i] += bias.template get<Sum>(i);
    if constexpr (HAS_RESIDUAL) sums[i] += residual.template get<Sum>(i);
    sums[i] = activate<Activation::ACTIVATION>(sums[i]);
  }
  store<N>(place, sums);
}

template <int N>
__device__ inline void finish(T* place, Sum (&sums)[N], const BIAS* bias, const T* residual) {
  Packed<BIAS, N> biases;
  Packed<T, N> residuals;
  if constexpr (HAS_BIAS) biases.load(bias);
  if constexpr (HAS_RESIDUAL) residuals.load(residual);
  finish(place, sums, biases, residuals);
}
