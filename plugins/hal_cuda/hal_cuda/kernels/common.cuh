// Types, conversions, vector accesses and activations for all our kernels.
//
// Upper-case names that a kernel does not define are set when it is compiled: types, tiling and
// the like. Sizes come at run time in its last parameter, so a new shape rarely compiles anything.
// WIDE is set if any size or offset is too large for 32-bit arithmetic.

#include "ptx.cuh"

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;
using float64 = double;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

template <class, class> constexpr bool same = false;
template <class Type> constexpr bool same<Type, Type> = true;
template <class Type> constexpr bool is_half = same<Type, float16> || same<Type, bfloat16>;

template <bool, class Yes, class No> struct Choice { using Type = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Type = No; };
template <class Type> using SumOf = typename Choice<same<Type, double>, double, float>::Type;
template <class Type> constexpr bool is_float = same<Type, float> || same<Type, double>;
// The type in which sums and products of these wrap, if they are integers.
template <class Type>
using Wrapping = typename Choice<is_float<Type>, Type,
                                 typename Choice<sizeof(Type) == 8, uint64, uint32>::Type>::Type;
using Index = Choice<WIDE, int64, int>::Type;

constexpr unsigned WHOLE_WARP = 0xffffffff;

// Division by a number that is known only at run time, as a multiplication.
struct Divisor {
  int64 value, multiplier, shift;

  __device__ Index quotient(Index number) const {
    if constexpr (WIDE) return number / value;
    return (__umulhi(number, (unsigned)multiplier) + (unsigned)number) >> (unsigned)shift;
  }

  // Returns the remainder, and leaves the quotient in `number`.
  __device__ Index split(Index& number) const {
    const Index whole = quotient(number), rest = number - whole * (Index)value;
    number = whole;
    return rest;
  }
};

__device__ inline Index thread_number() { return (Index)blockIdx.x * THREADS + (int)threadIdx.x; }

__device__ inline bool within(Index place, int64 size) {
  if constexpr (WIDE) return (uint64)place < (uint64)size;
  return (unsigned)place < (unsigned)size;
}

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }

template <class To, class From>
__device__ inline To convert(From value) {
  if constexpr (same<To, From>) return value;
  else if constexpr (same<From, float16>) return convert<To>(float16_to_float(value.bits));
  else if constexpr (same<From, bfloat16>) return convert<To>(__uint_as_float(value.bits << 16));
  else if constexpr (same<To, bfloat16>) return {(uint16)pair_to_bfloat16((float)value, 0)};
  else if constexpr (!same<To, float16>) return (To)value;
  else if constexpr (same<From, double>) return {double_to_float16(value)};
  else return {(uint16)pair_to_float16((float)value, 0)};
}

template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Words { unsigned word[BYTES / 4]; };
template <> struct Words<2> { uint16 word[1]; };
template <> struct Words<1> { uint8 word[1]; };

// N neighbouring elements, moved by the widest accesses that there are.
template <class Type, int N>
struct Packed {
  using Bits = Words<sizeof(Type) * N>;
  union {
    Bits bits;
    Type item[N];
  };

  __device__ void clear() { bits = Bits{}; }
  __device__ void load(const Type* place) { bits = *reinterpret_cast<const Bits*>(place); }
  __device__ void store(Type* place) const { *reinterpret_cast<Bits*>(place) = bits; }

  template <class From>
  __device__ void fill(From value) {
#pragma unroll
    for (int i = 0; i < N; i++) item[i] = convert<Type>(value);
  }

  template <class To>
  __device__ To get(int i) const {
    if constexpr (is_half<Type>) {
      return convert<To>(Type{(uint16)((unsigned)bits.word[i / 2] >> i % 2 * 16)});
    } else {
      return convert<To>(item[i]);
    }
  }
};

template <int N, class Type, class From>
__device__ inline Packed<Type, N> packed_from(const From* values) {
  Packed<Type, N> packed;
  if constexpr (is_half<Type> && same<From, float> && N > 1) {
    constexpr bool BFLOAT = same<Type, bfloat16>;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      packed.bits.word[i / 2] = BFLOAT ? pair_to_bfloat16(values[i], values[i + 1])
                                       : pair_to_float16(values[i], values[i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) packed.item[i] = convert<Type>(values[i]);
  }
  return packed;
}

template <int N, class Type, class From>
__device__ inline void store(Type* place, const From* values) {
  packed_from<N, Type>(values).store(place);
}

__device__ inline float exponential(float value) { return fast_exp(value); }
__device__ inline double exponential(double value) { return exp(value); }

// Gelu for a result that is rounded to half precision, in a third of the instructions of erfc.
// The polynomial is a fit of log2 of the normal distribution's tail. Its relative error is 2e-5 up
// to 5, and 2e-3 up to 10, where the tail is 1e-23.
__device__ inline float gelu_for_halves(float x) {
  constexpr float FIT[] = {5.921367e-08f, -3.17936641e-06f, 7.36668421e-05f,
                           -9.84922262e-04f, 8.63643495e-03f, -5.41085469e-02f,
                           -0.458402636f, -1.1512444f, -1};
  const float distance = fminf(fabsf(x), 14);
  float power = FIT[0];
#pragma unroll
  for (int i = 1; i < 9; i++) power = power * distance + FIT[i];
  const float tail = fast_exp2(power);
  return x * (x < 0 ? tail : 1 - tail);
}

// An exact division takes several times as long as the rest of an activation.
template <bool FOR_HALVES, class Sum>
__device__ inline Sum over_one_plus_exp(Sum x, Sum power) {
  if constexpr (FOR_HALVES) return x * fast_reciprocal(1 + exponential(power));
  return x / (1 + exponential(power));
}

enum class Activation { none, relu, relu6, sigmoid, tanh, silu, gelu, gelu_tanh, hardswish };

// Comparisons, not fmax and fmin, which would turn NaN into a number.
template <Activation kind, bool FOR_HALVES = false, class Sum>
__device__ inline Sum activate(Sum x) {
  if constexpr (kind == Activation::relu) return x < 0 ? 0 : x;
  else if constexpr (kind == Activation::relu6) return x < 0 ? 0 : x > 6 ? 6 : x;
  else if constexpr (kind == Activation::sigmoid) return over_one_plus_exp<FOR_HALVES, Sum>(1, -x);
  else if constexpr (kind == Activation::tanh) return tanh(x);
  else if constexpr (kind == Activation::silu) return over_one_plus_exp<FOR_HALVES>(x, -x);
  else if constexpr (kind == Activation::gelu && FOR_HALVES) return gelu_for_halves(x);
  else if constexpr (kind == Activation::gelu) return x / 2 * erfc(x * Sum(-0.7071067811865476));
  else if constexpr (kind == Activation::gelu_tanh) {
    const Sum power = x * (Sum(-1.5957691216057308) - Sum(0.07135481627260025) * x * x);
    return over_one_plus_exp<FOR_HALVES>(x, power);
  } else if constexpr (kind == Activation::hardswish) {
    return x * (activate<Activation::relu6>(x + 3) * Sum(1.0 / 6));
  } else {
    static_assert(kind == Activation::none);
    return x;
  }
}
