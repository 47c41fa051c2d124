/* The same enums with other numbers. Where it can, a guess here names a close relative of what
 * was meant, which gives a wrong result and no error. */
#pragma once
#include "cnnl_core.h"

typedef enum {
  CNNL_SOFTMAX_LOG,      /* not CNNL_SOFTMAX_LOG = 2, */
  CNNL_SOFTMAX_FAST,     // taken for the accurate one, it is right until the inputs are large
  CNNL_SOFTMAX_ACCURATE
} softmax_algorithm;

typedef enum softmax_mode {
  CNNL_SOFTMAX_MODE_MEDIUM_DIMENSION = 0x0,
  CNNL_SOFTMAX_MODE_HIGH_DIMENSION = 0x1,
  CNNL_SOFTMAX_MODE_LOW_DIMENSION = (1 << 1),
} softmax_mode;

enum { CNNL_CONVOLUTION_FWD_FASTEST = 3 };
enum { CNNL_CONVOLUTION_BWD_DATA_FASTEST = 4 };
enum { CNNL_CONVOLUTION_BWD_FILTER_FASTEST = 5 };
enum { CNNL_CONVOLUTION_FWD_ALGO_GEMM = 10, CNNL_CONVOLUTION_FWD_ALGO_DIRECT };
enum { CNNL_CONVOLUTION_BWD_DATA_ALGO_GEMM = 20, CNNL_CONVOLUTION_BWD_DATA_ALGO_DIRECT };
enum { CNNL_CONVOLUTION_BWD_FILTER_ALGO_GEMM = 30, CNNL_CONVOLUTION_BWD_FILTER_ALGO_DIRECT };
enum { CNNL_OP_TENSOR_ADD, CNNL_OP_TENSOR_MUL, CNNL_OP_TENSOR_SUB };
enum { CNNL_ACTIVATION_FAST, CNNL_ACTIVATION_HIGH_PRECISION };

enum {
  CNNL_ACTIVATION_TANH = 0,
  CNNL_ACTIVATION_RELU6 = 1,
  CNNL_ACTIVATION_RELU = 2,
  CNNL_ACTIVATION_SIGMOID = 3,
  CNNL_ACTIVATION_SILU = 8,
  CNNL_ACTIVATION_GELU = 14,
};
