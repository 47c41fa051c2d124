// A scalar expression of strided operands, computed VECTOR elements of one axis at a time.
//
// INPUTS(DO) lists DO(number, type, mode), and RESULTS(DO) lists DO(number, type, type of the
// value, name of the value). EXPRESSION declares those names from `x0.get(i)` and so on.

#include "walk.cuh"

// Each operand's address, or the bits of one that is a number.
struct Slots { uint64 of[OPERANDS]; };

// The axis that is cut into vectors. Vector n starts at element n * pitch, and its elements are
// `gap` apart. Where it cannot be moved whole, a wide gap keeps a warp's accesses together.
struct Line { int64 length, pitch, gap, is_packed, steps[OPERANDS]; };

enum class Mode { number, constant, stepping };

template <int N, class Type, Mode MODE>
struct Input {
  static constexpr bool STEPS = MODE == Mode::stepping;
  using Loaded = typename Choice<is_half<Type>, float, Type>::Type;
  Packed<Type, STEPS ? VECTOR : 1> packed;

  template <bool WHOLE>
  __device__ void load(const Slots& slots, const Offsets& offsets, const Line& line, Index left) {
    const Type* place = reinterpret_cast<const Type*>(slots.of[N]) + offsets.of[N];
    if constexpr (MODE == Mode::number) {
      const uint64 bits = slots.of[N];
      memcpy(packed.item, &bits, sizeof(Type));
    } else if constexpr (WHOLE || !STEPS) {
      packed.load(place);
    } else {
#pragma unroll
      for (int i = 0; i < VECTOR; i++) {
        const Index along = i * (Index)line.gap;
        packed.item[i] = along < left ? place[along * (Index)line.steps[N]] : Type{};
      }
    }
  }

  __device__ Loaded get(int i) const { return packed.template get<Loaded>(STEPS * i); }
};

struct Values {
#define DECLARE_RESULT(N, TYPE, VALUE, NAME) VALUE y##N[VECTOR];
  RESULTS(DECLARE_RESULT)
};

// One vector of every input.
struct Chunk {
#define DECLARE_INPUT(N, TYPE, MODE) Input<N, TYPE, Mode::MODE> x##N;
  INPUTS(DECLARE_INPUT)
  Offsets offsets;
  Index first;  // on the line

  __device__ Index left(const Line& line) const { return (Index)line.length - first; }
  __device__ Index position(const Line& line, int i) const { return first + i * (Index)line.gap; }
  __device__ bool has(const Line& line, int i) const { return i * (Index)line.gap < left(line); }
  __device__ bool is_whole(const Line& line) const {
    return (int)line.is_packed && left(line) >= VECTOR;
  }

  // Loads the line's vector of this number, to which the offsets already point.
  template <bool KNOWN_WHOLE = false>
  __device__ void load(const Slots& slots, const Line& line, Index number) {
    first = number * (Index)line.pitch;
#define LOAD_WHOLE(N, TYPE, MODE) x##N.load<true>(slots, offsets, line, VECTOR);
#define LOAD_EACH(N, TYPE, MODE) x##N.load<false>(slots, offsets, line, left(line));
    if (KNOWN_WHOLE || is_whole(line)) {
      INPUTS(LOAD_WHOLE)
    } else {
      INPUTS(LOAD_EACH)
    }
  }

  __device__ Values compute(const Line& line) const {
    Values values;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      EXPRESSION
#define KEEP(N, TYPE, VALUE, NAME) values.y##N[i] = NAME;
      RESULTS(KEEP)
    }
    return values;
  }

  template <int N, class Type, class Value>
  __device__ void write(const Slots& slots, const Line& line, const Value* values) const {
    Type* place = reinterpret_cast<Type*>(slots.of[N]) + offsets.of[N];
    if (is_whole(line)) return store<VECTOR>(place, values);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const Index along = i * (Index)line.gap;
      if (has(line, i)) place[along * (Index)line.steps[N]] = convert<Type>(values[i]);
    }
  }

  __device__ void write(const Slots& slots, const Line& line, const Values& values) const {
#define WRITE(N, TYPE, VALUE, NAME) write<INPUT_COUNT + N, TYPE>(slots, line, values.y##N);
    RESULTS(WRITE)
  }
};
