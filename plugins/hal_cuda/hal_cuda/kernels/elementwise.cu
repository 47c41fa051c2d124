// y = KIND(a, b, c) over AXES strided axes, VECTOR elements of the last axis at a time.
// An input whose _STEP is 0 is constant along that axis. b has a's type.

#include "common.cuh"

enum class Kind { copy, add, multiply, activate, add_scalar, multiply_scalar, epilogue };

struct Sizes {
  int64 vectors;
  Divisor shape[AXES];
  int64 a[AXES], b[AXES], c[AXES], y[AXES];  // strides
  double scalar;
};

template <class Type, bool STEP>
struct Input {
  Packed<Type, STEP ? VECTOR : 1> packed;
  template <class To> __device__ To get(int i) const { return packed.template get<To>(STEP * i); }
};

extern "C" __global__ void __launch_bounds__(THREADS)
elementwise(const A* a, const A* b, const C* c, Y* y, Sizes sizes) {
  constexpr Kind kind = Kind::KIND;
  using Value = Choice<kind != Kind::copy || is_half<A>, SumOf<A>, A>::Type;
  Input<A, A_STEP> as[UNROLL];
  Input<A, B_STEP> bs[UNROLL];
  Input<C, C_STEP> cs[UNROLL];
  Index places[UNROLL];
  const Index first = (Index)blockIdx.x * (THREADS * UNROLL) + (int)threadIdx.x;
  await_predecessor();

  // All loads come before the first store, so that they are in flight together.
#pragma unroll
  for (int turn = 0; turn < UNROLL; turn++) {
    Index number = first + turn * THREADS, in_a = 0, in_b = 0, in_c = 0;
    if (number >= (Index)sizes.vectors) break;
    places[turn] = 0;
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; axis--) {
      const Index step = axis ? sizes.shape[axis].split(number) : number;
      in_a += step * (Index)sizes.a[axis];
      in_b += step * (Index)sizes.b[axis];
      in_c += step * (Index)sizes.c[axis];
      places[turn] += step * (Index)sizes.y[axis];
    }
    as[turn].packed.load(a + in_a);
    if constexpr (HAS_B) bs[turn].packed.load(b + in_b);
    if constexpr (HAS_C) cs[turn].packed.load(c + in_c);
  }

#pragma unroll
  for (int turn = 0; turn < UNROLL; turn++) {
    if (first + turn * THREADS >= (Index)sizes.vectors) break;
    Value values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      Value value = as[turn].get<Value>(i);
      if constexpr (kind == Kind::add_scalar) value += (Value)sizes.scalar;
      if constexpr (kind == Kind::multiply_scalar) value *= (Value)sizes.scalar;
      if constexpr (HAS_C) value += cs[turn].get<Value>(i);
      if constexpr (kind == Kind::multiply) value *= bs[turn].get<Value>(i);
      else if constexpr (HAS_B) value += bs[turn].get<Value>(i);
      values[i] = activate<Activation::ACTIVATION, is_half<Y>>(value);
    }
    store<VECTOR>(y + places[turn], values);
  }
}
