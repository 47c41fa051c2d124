/* Reductions along one axis, without indices. Nothing says that max and min keep NaN, so they
 * do not. */
#include "common.h"

enum { WORKSPACE = 150 };

typedef struct { int operation, axis; bool is_set; } Reduction;

typedef struct {
  Reduction settings;
  Tensor x, y;
  Workspace workspace;
} Job;

LIFETIME(Reduction, REDUCTION, cnnlCreateReduceDescriptor, cnnlDestroyReduceDescriptor)

int cnnlSetReduceDescriptor_v2(Handle handle, const int *axes, int count, int operation, int type,
                               int nan, int indices, int index_type, float p) {
  FIND(Reduction, REDUCTION, settings, handle);
  NEED(axes && count == 1 && axes[0] >= 0 && operation >= 0 && operation <= 4);
  NEED(indices == CNNL_REDUCE_NO_INDICES);
  *settings = (Reduction){operation, axes[0], true};
  return 0;
}

static double fold_floats(int operation, double a, double b) {
  if (operation == CNNL_REDUCE_MAX) return fmax(a, b);
  if (operation == CNNL_REDUCE_MIN) return fmin(a, b);
  return operation == CNNL_REDUCE_MUL ? a * b : a + b;
}

static int64_t fold_integers(int operation, int64_t a, int64_t b) {
  if (operation == CNNL_REDUCE_ADD) return (uint64_t)a + b;
  return (a > b) == (operation == CNNL_REDUCE_MAX) ? a : b;
}

static int reduce(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  void *x = data_of(card, &job->x), *y = data_of(card, &job->y);
  if (!x || !y) return ILLEGAL_ACCESS;
  int type = job->x.type, operation = job->settings.operation;
  int64_t length = job->x.sizes[job->settings.axis], step = job->x.strides[job->settings.axis];
  for (int64_t i = 0, count = element_count(&job->y); i < count; i++) {
    int64_t first = i / step * step * length + i % step, whole = 0;
    double real = 0;
    for (int64_t n = 0, at = first; n < length; n++, at += step) {
      if (type == CNNL_DTYPE_INT32 || type == CNNL_DTYPE_INT64) {
        int64_t next = type == CNNL_DTYPE_INT32 ? ((int32_t *)x)[at] : ((int64_t *)x)[at];
        whole = n ? fold_integers(operation, whole, next) : next;
      } else real = n ? fold_floats(operation, real, load(type, x, at)) : load(type, x, at);
    }
    if (type == CNNL_DTYPE_INT64) ((int64_t *)y)[i] = whole;
    else if (type == CNNL_DTYPE_INT32) ((int32_t *)y)[i] = narrow(whole);
    else store(type, y, i, operation == CNNL_REDUCE_AVG ? real / length : real);
  }
  return 0;
}

static int prepare(Job *job, Library *library, Handle descriptor, Handle x, Handle y) {
  FIND(Reduction, REDUCTION, settings, descriptor);
  *job = (Job){*settings};
  TRY(describe(&job->x, x));
  TRY(describe(&job->y, y));
  if (job->x.type == CNNL_DTYPE_INT32 || job->x.type == CNNL_DTYPE_INT64)
    NEED(settings->operation != CNNL_REDUCE_MUL && settings->operation != CNNL_REDUCE_AVG);
  else TRY(describe_floats(library, &job->x, x));
  NEED(settings->is_set && settings->axis < job->x.rank && job->x.type == job->y.type);
  Tensor kept = job->x;
  kept.sizes[settings->axis] = 1;
  NEED(same_shape(&kept, &job->y) && is_dense(&job->x) && is_dense(&job->y));
  return 0;
}

#ifdef RELEASE_new
int cnnlGetReduceOpWorkspaceSize_v2(Handle handle, Handle x, Handle y, Handle index,
                                    Handle descriptor, size_t *bytes) {
  NEED(!index);
#else
int cnnlGetReduceOpWorkspaceSize(Handle handle, Handle x, Handle y, Handle descriptor,
                                 size_t *bytes) {
#endif
  ENTER(handle);
  NEED(bytes);
  *bytes = WORKSPACE;
  return prepare(&(Job){0}, library, descriptor, x, y);
}

#ifdef RELEASE_new
int cnnlReduce_v2(Handle handle, Handle descriptor, Handle x, const void *x_data, const void *alpha,
                  const void *beta, void *workspace, size_t bytes, Handle y, void *y_data,
                  Handle index, void *index_data) {
#else
int cnnlReduce(Handle handle, Handle descriptor, void *workspace, size_t bytes, const void *alpha,
               Handle x, const void *x_data, size_t index, void *index_data, const void *beta,
               Handle y, void *y_data) {
#endif
  ENTER(handle);
  NEED(!alpha && !beta && !index && !index_data && x_data != y_data);
  Job job;
  TRY(prepare(&job, library, descriptor, x, y));
  TRY(locate(library, &job.x, x_data));
  TRY(locate(library, &job.y, y_data));
  TRY(take_workspace(library, &job.workspace, workspace, bytes, WORKSPACE));
  return submit(library, reduce, &job, sizeof job);
}
