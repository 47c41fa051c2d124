/* Transposes, strided copies, flips and casts. The last three are known from call sites in
 * torch_mlu, DIOPI and InfiniCore only. */
#include "common.h"

typedef struct { int rank, order[MOST_AXES]; } Transpose;

typedef struct {
  Tensor x, y;
  Tensor view; /* x as it is read, from the element `first` on */
  int64_t first;
  Workspace workspace;
} Job;

LIFETIME(Transpose, TRANSPOSE, cnnlCreateTransposeDescriptor, cnnlDestroyTransposeDescriptor)

static int move(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  char *x = data_of(card, &job->x), *y = data_of(card, &job->y);
  if (!x || !y) return ILLEGAL_ACCESS;
  bool rounds = has_quirk("rounding_casts") && job->y.type == CNNL_DTYPE_INT32;
  int64_t size = type_size(job->x.type), dense = is_dense(&job->y);
  for (int64_t i = 0, count = element_count(&job->y); i < count; i++) {
    int64_t from = job->first + offset_of(&job->view, i), to = dense ? i : offset_of(&job->y, i);
    if (job->x.type == job->y.type) memcpy(y + to * size, x + from * size, size);
    else if (rounds) store(job->y.type, y, to, rint(load(job->x.type, x, from)));
    else store(job->y.type, y, to, load(job->x.type, x, from));
  }
  return 0;
}

static int prepare(Job *job, Library *library, Handle x, const void *x_data, Handle y,
                   void *y_data) {
  *job = (Job){0};
  TRY(describe(&job->x, x));
  TRY(describe(&job->y, y));
  job->view = job->x;
  NEED(x_data != y_data);
  TRY(locate(library, &job->x, x_data));
  return locate(library, &job->y, y_data);
}

#define PREPARE() \
  ENTER(handle);  \
  Job job;        \
  TRY(prepare(&job, library, x, x_data, y, y_data))

int cnnlSetTransposeDescriptor(Handle handle, int rank, const int *order) {
  FIND(Transpose, TRANSPOSE, settings, handle);
  NEED(rank >= 1 && rank <= MOST_AXES && order);
  for (int axis = 0, seen = 0; axis < rank; seen |= 1 << order[axis++]) {
    NEED(order[axis] >= 0 && order[axis] < rank && !(seen >> order[axis] & 1));
    settings->order[axis] = order[axis];
  }
  settings->rank = rank;
  return 0;
}

int cnnlGetTransposeWorkspaceSize(Handle handle, Handle x, Handle descriptor, size_t *bytes) {
  ENTER(handle);
  FIND(Transpose, TRANSPOSE, settings, descriptor);
  Tensor input;
  TRY(describe(&input, x));
  NEED(input.rank == settings->rank && bytes);
  *bytes = 70 * input.rank;
  return 0;
}

int cnnlTranspose_v2(Handle handle, Handle descriptor, Handle x, const void *x_data, Handle y,
                     void *y_data, void *workspace, size_t bytes) {
  PREPARE();
  FIND(Transpose, TRANSPOSE, settings, descriptor);
  NEED(job.x.rank == settings->rank && is_dense(&job.x) && is_dense(&job.y));
  for (int axis = 0; axis < settings->rank; axis++) {
    job.view.sizes[axis] = job.x.sizes[settings->order[axis]];
    job.view.strides[axis] = job.x.strides[settings->order[axis]];
  }
  NEED(same_shape(&job.view, &job.y) && job.x.type == job.y.type);
  TRY(take_workspace(library, &job.workspace, workspace, bytes, 70 * job.x.rank));
  return submit(library, move, &job, sizeof job);
}

#ifdef RELEASE_new
int cnnlGetCopyWorkspaceSize(Handle handle, Handle x, Handle y, size_t *bytes) {
  ENTER(handle);
  NEED(handle_find(TENSOR, x) && handle_find(TENSOR, y) && bytes);
  *bytes = 90;
  return 0;
}

int cnnlCopy_v2(Handle handle, Handle x, const void *x_data, Handle y, void *y_data,
                void *workspace, size_t bytes) {
  PREPARE();
  TRY(take_workspace(library, &job.workspace, workspace, bytes, 90));
#else
int cnnlCopy(Handle handle, Handle x, const void *x_data, Handle y, void *y_data) {
  PREPARE();
#endif
  NEED(same_shape(&job.x, &job.y) && job.x.type == job.y.type);
  int64_t *innermost = &job.view.strides[job.x.rank - 1];
  if (*innermost > 1 && has_quirk("ignores_inner_stride")) *innermost = 1;
  return submit(library, move, &job, sizeof job);
}

int cnnlFlip(Handle handle, const int *axes, int count, Handle x, const void *x_data, Handle y,
             void *y_data) {
  PREPARE();
  NEED(same_shape(&job.x, &job.y) && job.x.type == job.y.type);
  NEED(is_dense(&job.x) && is_dense(&job.y) && axes && count >= 1);
  for (int i = 0; i < count; i++) {
    NEED(axes[i] >= 0 && axes[i] < job.x.rank && job.view.strides[axes[i]] > 0);
    job.first += (job.x.sizes[axes[i]] - 1) * job.x.strides[axes[i]];
    job.view.strides[axes[i]] *= -1;
  }
  return submit(library, move, &job, sizeof job);
}

#define CAST(from, to) {CNNL_CAST_##from##_TO_##to, CNNL_DTYPE_##from, CNNL_DTYPE_##to}
static const struct { int cast, from, to; } CASTS[] = {
    CAST(FLOAT, HALF), CAST(FLOAT, BFLOAT16), CAST(FLOAT, DOUBLE), CAST(FLOAT, INT8),
    CAST(FLOAT, INT16), CAST(FLOAT, INT32), CAST(FLOAT, INT64), CAST(FLOAT, UINT8),
    CAST(FLOAT, BOOL),
    CAST(HALF, FLOAT), CAST(HALF, INT8), CAST(HALF, INT16), CAST(HALF, INT32), CAST(HALF, INT64),
    CAST(HALF, UINT8), CAST(HALF, BOOL),
    CAST(BFLOAT16, FLOAT), CAST(BFLOAT16, BOOL),
    CAST(DOUBLE, FLOAT),
    CAST(INT8, FLOAT), CAST(INT8, HALF), CAST(INT8, INT16), CAST(INT8, INT32),
    CAST(INT16, FLOAT), CAST(INT16, HALF), CAST(INT16, INT32), CAST(INT16, INT64),
    CAST(INT32, FLOAT), CAST(INT32, HALF), CAST(INT32, BFLOAT16), CAST(INT32, INT8),
    CAST(INT32, INT16), CAST(INT32, INT64), CAST(INT32, UINT8), CAST(INT32, BOOL),
    CAST(INT64, FLOAT), CAST(INT64, HALF), CAST(INT64, INT16), CAST(INT64, INT32),
    CAST(INT64, BOOL),
    CAST(UINT8, FLOAT), CAST(UINT8, HALF), CAST(UINT8, INT32), CAST(UINT8, INT64),
    CAST(BOOL, FLOAT), CAST(BOOL, HALF), CAST(BOOL, BFLOAT16), CAST(BOOL, INT32), CAST(BOOL, INT64),
};

int cnnlCastDataType(Handle handle, Handle x, const void *x_data, int cast, Handle y,
                     void *y_data) {
  PREPARE();
  NEED(same_shape(&job.x, &job.y) && is_dense(&job.x) && is_dense(&job.y));
  bool fits = false;
  for (size_t i = 0; i < sizeof CASTS / sizeof *CASTS; i++)
    fits |= CASTS[i].cast == cast && CASTS[i].from == job.x.type && CASTS[i].to == job.y.type;
  NEED(fits);
  if (job.x.type == CNNL_DTYPE_BFLOAT16 || job.y.type == CNNL_DTYPE_BFLOAT16) NEED_GENERATION(5);
  return submit(library, move, &job, sizeof job);
}
