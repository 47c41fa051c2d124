// The operands of a product of 8-bit integers, and the way from its int32 sums to y.

#include "common.cuh"

using Sum = int;

enum class Given { absent, number, tensor, for_each_channel };

// A scale or a zero point. Its slot holds its address, or the bits of a number.
template <class Type, Given GIVEN>
struct Factor {
  static constexpr bool EXISTS = GIVEN != Given::absent, VARIES = GIVEN == Given::for_each_channel;
  uint64 slot;

  __device__ Type get(Index channel = 0) const {
    Type value = 0;
    if constexpr (GIVEN == Given::number) memcpy(&value, &slot, sizeof(Type));
    else if constexpr (EXISTS) value = reinterpret_cast<const Type*>(slot)[VARIES * channel];
    return value;
  }

  template <int N>
  __device__ Packed<Type, N> from(Index channel) const {
    Packed<Type, N> values;
    if constexpr (VARIES) values.load(reinterpret_cast<const Type*>(slot) + channel);
    else values.fill(get());
    return values;
  }
};

struct Operands {
  const INPUT* x;
  const WEIGHT* w;
  const BIAS* bias;
  const RESIDUAL* residual;
  Factor<float, Given::X_SCALE> x_scale;
  Factor<INPUT, Given::X_ZERO> x_zero_point;
  Factor<float, Given::W_SCALE> w_scale;
  Factor<WEIGHT, Given::W_ZERO> w_zero_point;
  Factor<float, Given::Y_SCALE> y_scale;
  Factor<T, Given::Y_ZERO> y_zero;
  Factor<float, Given::RESIDUAL_SCALE> residual_scale;
  Factor<RESIDUAL, Given::RESIDUAL_ZERO> residual_zero;
  T* y;

  __device__ auto x_zero() const { return x_zero_point; }
  __device__ auto w_zero() const { return w_zero_point; }
};

constexpr bool HAS_WHOLE_BIAS = HAS_BIAS && same<BIAS, int>;

template <int N>
__device__ inline void start(Sum (&sums)[N], const BIAS* bias, bool wanted = true) {
  Packed<BIAS, N> biases;
  biases.clear();
  if (HAS_WHOLE_BIAS && wanted) biases.load(bias);
#pragma unroll
  for (int i = 0; i < N; i++) sums[i] = HAS_WHOLE_BIAS ? biases.template get<Sum>(i) : 0;
}

template <int N>
struct Finisher {
  // A float of this size has no bits for a fraction, so adding it rounds to even.
  static constexpr float ROUNDER = 3 << 22;
  static constexpr Activation kind = Activation::ACTIVATION;
  static constexpr bool BYTES = sizeof(T) == 1, HAS_Y_ZERO = Given::Y_ZERO != Given::absent;
  // These two commute with a scale, so the sums go straight to y's steps.
  static constexpr bool IN_STEPS = BYTES && (kind == Activation::none || kind == Activation::relu);
  static constexpr bool SATURATION_RECTIFIES = same<T, uint8> && !HAS_Y_ZERO;
  float scales[N], biases[N], residual_scale, residual_zero, y_inverse, y_shift;

  __device__ void prepare(const Operands& operands, Index channel) {
    y_inverse = 1 / operands.y_scale.get();
    y_shift = operands.y_zero.get() - ROUNDER;
    const float unit = IN_STEPS ? y_inverse : 1, x_scale = operands.x_scale.get() * unit;
    const auto w_scales = operands.w_scale.from<N>(channel);
    Packed<BIAS, N> given;
    given.clear();
    if constexpr (HAS_BIAS && !HAS_WHOLE_BIAS) given.load(operands.bias + channel);
#pragma unroll
    for (int i = 0; i < N; i++) {
      scales[i] = x_scale * w_scales.item[i];
      biases[i] = HAS_BIAS && !HAS_WHOLE_BIAS ? given.item[i] * unit : 0;
    }
    residual_scale = sizeof(RESIDUAL) == 1 ? operands.residual_scale.get() * unit : unit;
    residual_zero = operands.residual_zero.get();
  }

  __device__ void operator()(T* place, Sum (&sums)[N], const Packed<RESIDUAL, N>& residual) const {
    if constexpr (same<T, int>) return store<N>(place, sums);
    float values[(N + 3) / 4 * 4] = {};
#pragma unroll
    for (int i = 0; i < N; i++) {
      float real = sums[i] * scales[i] + biases[i];
      if constexpr (HAS_RESIDUAL) real += (as_float(residual, i) - residual_zero) * residual_scale;
      if constexpr (kind != Activation::relu) real = activate<kind, BYTES>(real);
      else if constexpr (!SATURATION_RECTIFIES) real = rectified(real);
      if constexpr (BYTES && !IN_STEPS) real *= y_inverse;
      values[i] = HAS_Y_ZERO ? real + ROUNDER + y_shift : real;
    }
    if constexpr (BYTES) {
      Packed<T, N> bytes;
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        bytes.bits.word[i / 4] = four_to_bytes<same<T, int8>>(values + i);
      }
      bytes.store(place);
    } else {
      store<N>(place, values);
    }
  }

  // The instruction that converts a byte is several times slower than this.
  __device__ static float as_float(const Packed<RESIDUAL, N>& residual, int i) {
    if constexpr (sizeof(RESIDUAL) > 1) return residual.item[i];
    else {
      constexpr unsigned SHIFT = same<RESIDUAL, int8> ? 128 : 0;
      const unsigned word = residual.bits.word[i / 4] ^ SHIFT * 0x01010101;
      return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i % 4)) - ((1 << 23) + SHIFT);
    }
  }
};
