// A reduction of an expression, over REDUCED axes for each place on KEPT axes.
//
// Vectors lie along the last kept axis if ACROSS is set, and else along the last reduced one. With
// several shares, a first launch leaves partial results, which are the terms of a second.

#include "team.cuh"

enum class Kind { sum, mean, prod, max, min, argmax, argmin };

struct Sizes {
  Team team;
  int64 takes_partials;
  double count;
  Line line;
  Walk<KEPT> kept;
  Walk<REDUCED> reduced;
  int64 is_urgent;
};

constexpr Kind kind = Kind::KIND;
constexpr bool FINDS = kind == Kind::argmax || kind == Kind::argmin;
constexpr bool RISES = kind == Kind::max || kind == Kind::argmax;
constexpr int WIDTH = ACROSS ? VECTOR : 1;
constexpr Index NOWHERE = ~0ull >> (WIDE ? 1 : 33);  // later than every place
using Value = VALUE_TYPE;

// Whether `later` replaces `earlier` as the extreme. The first NaN is never replaced.
__device__ inline bool replaces(Value later, Value earlier) {
  return earlier == earlier && !(RISES ? later <= earlier : later >= earlier);
}

struct Total {
  Value value;

  __device__ static Total of(Value value, Index) { return {value}; }
  __device__ void append(Total other) { merge(other); }
  __device__ void merge(Total other) {
    if constexpr (kind == Kind::prod) value = (Wrapping<Value>)value * other.value;
    else if constexpr (kind == Kind::sum || kind == Kind::mean) {
      value = (Wrapping<Value>)value + other.value;
    } else if (replaces(other.value, value)) value = other.value;
  }
  __device__ Value result(double count) const {
    if constexpr (kind == Kind::mean) return value / (SumOf<Value>)count;
    return value;
  }
};

struct Extreme {
  Value value;
  Index place;

  __device__ static Extreme of(Value value, Index place) { return {value, place}; }
  __device__ void append(Extreme later) {
    if (replaces(later.value, value)) *this = later;
  }
  __device__ void merge(Extreme other) {
    const bool wins = replaces(other.value, value), loses = replaces(value, other.value);
    if (wins || (!loses && other.place < place)) *this = other;
  }
  __device__ Index result(double) const { return place; }
};

using Partial = Choice<FINDS, Extreme, Total>::Type;

__device__ inline Partial nothing() { return Partial::of((Value)(IDENTITY), NOWHERE); }

// If every vector is WHOLE, no branch stands between the loads: a spare one repeats the last.
template <bool WHOLE>
__device__ inline void add_terms(Partial (&partials)[WIDTH], const Slots& slots, const Sizes& sizes,
                                 const Member& own, const Offsets& start, Index column) {
  constexpr int UNROLL = INPUT_COUNT > 2 ? 2 : 4;
  const Line& line = sizes.line;
  const int lanes = sizes.team.lanes.value;
  for (Index first = own.begin + own.lane; first < own.end; first += UNROLL * lanes) {
    Chunk chunks[UNROLL];
#pragma unroll
    for (int turn = 0; turn < UNROLL; turn++) {
      if (!WHOLE && first + turn * lanes >= own.end) break;
      chunks[turn].offsets = start;
      const Index term = min(first + turn * lanes, own.end - 1);
      const Index along = sizes.reduced.advance(chunks[turn].offsets, term);
      chunks[turn].template load<WHOLE>(slots, line, ACROSS ? column : along);
    }
#pragma unroll
    for (int turn = 0; turn < UNROLL; turn++) {
      const bool exists = first + turn * lanes < own.end;
      if (!WHOLE && !exists) break;
      const Chunk& chunk = chunks[turn];
      const Values values = chunk.compute(line);
      if constexpr (ACROSS) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
          const Partial term = Partial::of(values.y0[i], first + turn * lanes);
          partials[i].merge(exists ? term : nothing());
        }
      } else {
        Partial part = Partial::of(values.y0[0], chunk.first);
#pragma unroll
        for (int i = 1; i < VECTOR; i++) {
          if (!WHOLE && !chunk.has(line, i)) continue;
          part.append(Partial::of(values.y0[i], chunk.position(line, i)));
        }
        partials[0].merge(exists ? part : nothing());
      }
    }
  }
}

// Leaves the team's result with its first lane.
__device__ inline void merge_team(Partial (&partials)[WIDTH], const Team& team, int lane) {
  const int span = team.span();
  for (int gap = team.width.value; gap < min(span, 32); gap *= 2) {
#pragma unroll
    for (Partial& partial : partials) partial.merge(from_lane(partial, threadIdx.x % 32 ^ gap));
  }
  if (span <= 32) return;
  __shared__ Partial of_thread[WIDTH][THREADS];
#pragma unroll
  for (int i = 0; i < WIDTH; i++) of_thread[i][threadIdx.x] = partials[i];
  __syncthreads();
  for (int gap = 32; gap < span && !lane; gap += 32) {
#pragma unroll
    for (int i = 0; i < WIDTH; i++) partials[i].merge(of_thread[i][threadIdx.x + gap]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
reduce(Slots slots, Partial* workspace, Sizes sizes) {
  const Team& team = sizes.team;
  const Member own = team.member();
  Offsets start = {};
  const Index column = sizes.kept.advance(start, own.is_active ? own.item : 0);
  Partial partials[WIDTH];
#pragma unroll
  for (Partial& partial : partials) partial = nothing();
  await_predecessor(sizes.is_urgent);

  if (sizes.takes_partials) {
#pragma unroll 4
    for (Index term = own.lane; term < own.end; term += team.lanes.value) {
      const Partial* from = workspace + (term * (Index)team.items + own.item) * WIDTH;
#pragma unroll
      for (int i = 0; i < WIDTH; i++) partials[i].merge(from[i]);
    }
  } else if (sizes.line.is_packed && sizes.line.length % VECTOR == 0) {
    add_terms<true>(partials, slots, sizes, own, start, column);
  } else {
    add_terms<false>(partials, slots, sizes, own, start, column);
  }
  merge_team(partials, team, own.lane);
  if (own.lane || !own.is_active) return;

  Y* y = reinterpret_cast<Y*>(slots.of[INPUT_COUNT]) + start.of[INPUT_COUNT];
#pragma unroll
  for (int i = 0; i < WIDTH; i++) {
    const Index along = i * (Index)sizes.line.gap;
    if (team.shares > 1) {
      workspace[(own.share * (Index)team.items + own.item) * WIDTH + i] = partials[i];
    } else if (!ACROSS || column * (Index)sizes.line.pitch + along < (Index)sizes.line.length) {
      y[along * (Index)sizes.line.steps[INPUT_COUNT]] = convert<Y>(partials[i].result(sizes.count));
    }
  }
}
