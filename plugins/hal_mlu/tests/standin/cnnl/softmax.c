/* Softmax and its gradient, along one axis of exactly three. */
#include "common.h"

typedef struct {
  int algorithm, axis;
  Tensor x, dy, y; /* backwards, x is the forward pass's result */
} Job;

static void forward_row(int algorithm, float *row, int64_t length, int64_t step) {
  float most = -INFINITY;
  double sum = 0;
  for (int64_t i = 0; i < length; i++)
    if (row[i * step] > most) most = row[i * step];
  if (algorithm == CNNL_SOFTMAX_FAST) most = 0;
  for (int64_t i = 0; i < length; i++) sum += expf(row[i * step] -= most);
  double logarithm = log(sum);
  for (float *at = row; at < row + length * step; at += step)
    *at = algorithm == CNNL_SOFTMAX_LOG ? *at - logarithm : expf(*at) / sum;
}

static void backward_row(bool log, float *row, const float *dy, int64_t length, int64_t step) {
  double sum = 0;
  for (int64_t i = 0; i < length * step; i += step) sum += log ? dy[i] : dy[i] * row[i];
  for (int64_t i = 0; i < length * step; i += step)
    row[i] = log ? dy[i] - expf(row[i]) * sum : row[i] * (dy[i] - sum);
}

static int softmax(Card *card, void *arguments) {
  Job *job = arguments;
  float *x = read_floats(card, &job->x), *dy = job->dy.rank ? read_floats(card, &job->dy) : NULL;
  if (!x || (job->dy.rank && !dy)) return ILLEGAL_ACCESS;
  int64_t length = job->x.sizes[job->axis], step = job->x.strides[job->axis];
  for (int64_t row = 0; row < element_count(&job->x) / length; row++) {
    int64_t first = row / step * step * length + row % step;
    if (dy) backward_row(job->algorithm == CNNL_SOFTMAX_LOG, x + first, dy + first, length, step);
    else forward_row(job->algorithm, x + first, length, step);
  }
  free(dy);
  return write_floats(card, &job->y, x);
}

static int operand(Library *library, Tensor *out, Handle descriptor, const void *data,
                   bool takes_bfloat16) {
  TRY(describe_floats(library, out, descriptor));
  NEED(out->rank == 3 && out->layout == CNNL_LAYOUT_ARRAY);
  NEED(takes_bfloat16 || out->type != CNNL_DTYPE_BFLOAT16);
  return locate(library, out, data);
}

static int launch(Handle handle, int algorithm, int mode, Handle x, const void *x_data, Handle dy,
                  const void *dy_data, Handle y, void *y_data, bool takes_bfloat16) {
  ENTER(handle);
  NEED(algorithm >= 0 && algorithm <= 2 && mode >= 0 && mode <= 2);
  Job job = {algorithm, 1};
  if (mode == CNNL_SOFTMAX_MODE_HIGH_DIMENSION) job.axis = 0;
  if (mode == CNNL_SOFTMAX_MODE_LOW_DIMENSION) job.axis = 2;
  TRY(operand(library, &job.x, x, x_data, takes_bfloat16));
  TRY(operand(library, &job.y, y, y_data, takes_bfloat16));
  if (dy) TRY(operand(library, &job.dy, dy, dy_data, takes_bfloat16));
  NEED(same_shape(&job.x, &job.y) && (!dy || same_shape(&job.x, &job.dy)));
  return submit(library, softmax, &job, sizeof job);
}

int cnnlSoftmaxForward(Handle handle, int algorithm, int mode, const void *alpha, Handle x,
                       const void *x_data, const void *beta, Handle y, void *y_data) {
  MAY_FAIL();
  NEED(!alpha && !beta);
  return launch(handle, algorithm, mode, x, x_data, NULL, NULL, y, y_data, false);
}

int cnnlSoftmaxForward_v2(Handle handle, int algorithm, int mode, int preference, const void *alpha,
                          Handle x, const void *x_data, const void *beta, Handle y, void *y_data) {
  MAY_FAIL();
  NEED(!alpha && !beta && preference == CNNL_COMPUTATION_HIGH_PRECISION);
  return launch(handle, algorithm, mode, x, x_data, NULL, NULL, y, y_data, true);
}

int cnnlSoftmaxBackward(Handle handle, int algorithm, int mode, const void *alpha, Handle y,
                        const void *y_data, Handle dy, const void *dy_data, const void *beta,
                        Handle dx, void *dx_data) {
  MAY_FAIL();
  NEED(!alpha && !beta && dy);
  return launch(handle, algorithm, mode, y, y_data, dy, dy_data, dx, dx_data, false);
}
