// y[indices[i, p], p] = COMBINE(that, updates[i, p]), where p runs over AXES axes.
// A thread takes one i if ATOMIC is set, and else all in their order.

#include "walk.cuh"

enum class Combine { none, add, maximum, minimum };

struct Sizes {
  int64 threads, count, length, index_step, update_step, y_step;
  Divisor places;
  Walk<AXES> walk;  // the indices, the updates and y
};

constexpr Combine kind = Combine::COMBINE;

template <class Type>
__device__ inline Type combined(Type old, Type update) {
  using Value = typename Choice<is_half<Type>, float, Type>::Type;
  const Value a = convert<Value>(old), b = convert<Value>(update);
  if constexpr (kind == Combine::add) return convert<Type>((Wrapping<Value>)a + b);
  return a != a || (kind == Combine::maximum ? a > b : a < b) ? old : update;
}

template <class Type>
__device__ inline void apply(Type* place, Type update) {
  using Short = typename Choice<sizeof(Type) == 2, uint16, uint32>::Type;
  using Bits = typename Choice<sizeof(Type) == 8, uint64, Short>::Type;
  if constexpr (kind == Combine::none) {
    *place = update;
  } else if constexpr (!ATOMIC) {
    *place = combined(*place, update);
  } else if constexpr (kind == Combine::add && sizeof(Type) >= 4) {
    using Addend = typename Choice<is_float<Type>, Type, Bits>::Type;
    atomicAdd(reinterpret_cast<Addend*>(place), (Addend)update);
  } else {
    Bits* word = reinterpret_cast<Bits*>(place);
    for (Bits seen = *word;;) {
      Type value;
      Bits wanted;
      memcpy(&value, &seen, sizeof(Type));
      value = combined(value, update);
      memcpy(&wanted, &value, sizeof(Type));
      const Bits found = wanted == seen ? seen : atomicCAS(word, seen, wanted);
      if (found == seen) return;
      seen = found;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
scatter(const INDEX* indices, const T* updates, T* y, int* fault, Sizes sizes) {
  Index first = thread_number();
  if (first >= (Index)sizes.threads) return;
  Offsets offsets = {};
  sizes.walk.advance(offsets, sizes.places.split(first));
  await_predecessor();

  for (Index i = first; i < (ATOMIC ? first + 1 : (Index)sizes.count); i++) {
    int64 index = indices[offsets.of[0] + i * (Index)sizes.index_step];
    const T update = updates[offsets.of[1] + i * (Index)sizes.update_step];
    if (index < 0) index += sizes.length;
    if ((uint64)index >= sizes.length) *fault = 1;
    else apply(y + offsets.of[2] + (Index)index * (Index)sizes.y_step, update);
  }
}
