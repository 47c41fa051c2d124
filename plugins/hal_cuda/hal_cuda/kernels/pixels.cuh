// Deals the outputs of an (N, C, D, H, W) image to threads, VECTOR channels to each.

#include "common.cuh"

struct Pixel {
  Index image, channel, place[3];

  __device__ Index image_offset(const int64 (&strides)[5]) const {
    return image * (Index)strides[0] + channel * (Index)strides[1];
  }

  __device__ Index offset(const int64 (&strides)[5]) const {
    Index total = image_offset(strides);
#pragma unroll
    for (int axis = 0; axis < 3; axis++) total += place[axis] * (Index)strides[2 + axis];
    return total;
  }
};

// Neighbouring threads take a run of vectors, and then the same run of the next pixel.
struct Pixels {
  Divisor run, shape[3], runs;

  __device__ Pixel find(Index number) const {
    Pixel pixel;
    const Index in_run = run.split(number);
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) pixel.place[axis] = shape[axis].split(number);
    pixel.channel = (runs.split(number) * (Index)run.value + in_run) * VECTOR;
    pixel.image = number;
    return pixel;
  }
};
