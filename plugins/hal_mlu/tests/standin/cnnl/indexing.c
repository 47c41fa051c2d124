/* Selection along an axis. An index that is negative or too large faults the card. */
#include "common.h"

typedef struct {
  int axis;
  Tensor x, index, y;
} Job;

static int pick(Card *card, void *arguments) {
  Job *job = arguments;
  char *x = data_of(card, &job->x), *y = data_of(card, &job->y), *index = data_of(card, &job->index);
  if (!x || !y || !index) return ILLEGAL_ACCESS;
  int64_t length = job->x.sizes[job->axis], count = job->index.sizes[0];
  int64_t inner = job->x.strides[job->axis], bytes = inner * type_size(job->x.type);
  for (int64_t row = 0, rows = element_count(&job->y) / inner; row < rows; row++) {
    double at = load(job->index.type, index, row % count);
    if (at < 0 || at >= length) return ILLEGAL_ACCESS;
    memcpy(y + row * bytes, x + (row / count * length + (int64_t)at) * bytes, bytes);
  }
  return 0;
}

int cnnlIndexSelect(Handle handle, int axis, Handle x, const void *x_data, Handle index,
                    const void *index_data, Handle y, void *y_data) {
  ENTER(handle);
  Job job = {axis};
  TRY(describe(&job.x, x));
  TRY(describe(&job.index, index));
  TRY(describe(&job.y, y));
  NEED(is_dense(&job.x) && is_dense(&job.index) && is_dense(&job.y) && x_data != y_data);
  NEED(job.index.type == CNNL_DTYPE_INT32 || job.index.type == CNNL_DTYPE_INT64);
  NEED(axis >= 0 && axis < job.x.rank && job.index.rank == 1 && job.x.type == job.y.type);
  Tensor picked = job.x;
  picked.sizes[axis] = job.index.sizes[0];
  NEED(same_shape(&picked, &job.y));
  TRY(locate(library, &job.x, x_data));
  TRY(locate(library, &job.index, index_data));
  TRY(locate(library, &job.y, y_data));
  return submit(library, pick, &job, sizeof job);
}
