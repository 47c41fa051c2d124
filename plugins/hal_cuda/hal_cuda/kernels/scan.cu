// Running sums of an expression along one axis, for each place on KEPT axes.
// With several shares, a first launch leaves their totals, from which a second starts.

#include "team.cuh"

struct Sizes {
  Team team;
  int64 only_totals;
  Line line;
  Walk<KEPT> kept;
  Walk<1> along;
};

using Sum = Wrapping<VALUE_TYPE>;

// Returns the sum over the team's earlier lanes, and adds that over all lanes to `carried`.
__device__ inline Sum sum_before(Sum own, Sum& carried, const Team& team) {
  const int width = team.width.value, span = team.span(), in_warp = min(span, 32);
  const int lane = threadIdx.x % 32, place = lane & (in_warp - 1);
  for (int gap = width; gap < in_warp; gap *= 2) {
    const Sum earlier = from_lane(own, lane - gap & 31);
    if (place >= gap) own += earlier;
  }
  Sum before = from_lane(own, lane - width & 31), total = from_lane(own, lane | (in_warp - width));
  if (place < width) before = 0;
  if (span > 32) {
    __shared__ Sum of_thread[THREADS];
    of_thread[threadIdx.x] = total;
    __syncthreads();
    total = 0;
    const int first = (threadIdx.x & -span) + lane;
    for (int other = first; other < first + span; other += 32) {
      if (other == threadIdx.x) before += total;
      total += of_thread[other];
    }
    __syncthreads();
  }
  carried += total;
  return before;
}

extern "C" __global__ void __launch_bounds__(THREADS) scan(Slots slots, Sum* totals, Sizes sizes) {
  const Team& team = sizes.team;
  const Line& line = sizes.line;
  const Member own = team.member();
  const int lanes = team.lanes.value;
  Offsets start = {};
  sizes.kept.advance(start, own.is_active ? own.item : 0);
  await_predecessor();

  Sum carried = 0, pending = 0;
  if (!sizes.only_totals && own.share) {
    for (Index share = own.lane; share < own.share && own.is_active; share += lanes) {
      pending += totals[share * (Index)team.items + own.item];
    }
    sum_before(pending, carried, team);
  }
  // Every thread takes every turn, since the whole block meets in `sum_before`.
  for (Index done = 0; done < (Index)team.share; done += lanes) {
    const Index term = own.begin + done + own.lane;
    Chunk chunk;
    Values values = {};
    Sum sums[VECTOR], sum = 0;
    if (term < own.end) {
      chunk.offsets = start;
      chunk.load(slots, line, sizes.along.advance(chunk.offsets, term));
      values = chunk.compute(line);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) sums[i] = sum += chunk.has(line, i) ? values.y0[i] : 0;
    }
    if (sizes.only_totals) {
      pending += sum;
      continue;
    }
    Sum before = carried;
    before += sum_before(sum, carried, team);
    if (term < own.end) {
#pragma unroll
      for (int i = 0; i < VECTOR; i++) values.y0[i] = before + sums[i];
      chunk.write(slots, line, values);
    }
  }
  if (sizes.only_totals) {
    sum_before(pending, carried, team);
    if (own.is_active && !own.lane) totals[own.share * (Index)team.items + own.item] = carried;
  }
}
