/* c = op(alpha1 * a, alpha2 * b) + beta * c, where an input's axes of size 1 are broadcast. */
#include "common.h"

typedef struct { int operation, compute_type; } Arithmetic;

typedef struct {
  int operation;
  float alpha1, alpha2, beta;
  Tensor a, b, c;
  Workspace workspace;
} Job;

LIFETIME(Arithmetic, ARITHMETIC, cnnlCreateOpTensorDescriptor, cnnlDestroyOpTensorDescriptor)

int cnnlSetOpTensorDescriptor(Handle handle, int operation, int compute_type, int nan) {
  FIND(Arithmetic, ARITHMETIC, settings, handle);
  NEED(operation >= 0 && operation <= 2 && compute_type == CNNL_DTYPE_FLOAT);
  NEED(nan == CNNL_PROPAGATE_NAN || nan == CNNL_NOT_PROPAGATE_NAN);
  *settings = (Arithmetic){operation, compute_type};
  return 0;
}

static int prepare(Job *job, Library *library, Handle a, Handle b, Handle c, size_t *workspace) {
  TRY(describe_floats(library, &job->a, a));
  TRY(describe_floats(library, &job->b, b));
  TRY(describe_floats(library, &job->c, c));
  NEED(job->a.rank == job->c.rank && job->b.rank == job->c.rank);
  NEED(job->a.type == job->c.type && job->b.type == job->c.type);
  *workspace = same_shape(&job->a, &job->b) ? 0 : 300;
  for (int axis = 0; axis < job->c.rank; axis++) {
    int64_t *left = &job->a.sizes[axis], *right = &job->b.sizes[axis], size = job->c.sizes[axis];
    NEED((*left == size || *left == 1) && (*right == size || *right == 1));
    NEED(*left == size || *right == size);
    if (*left == 1) *left = size, job->a.strides[axis] = 0;
    if (*right == 1) *right = size, job->b.strides[axis] = 0;
  }
  return 0;
}

#ifdef RELEASE_new
int cnnlGetOpTensorWorkspaceSize_v2(Handle handle, Handle descriptor, const float *alpha1, Handle a,
                                    const void *a_data, const float *alpha2, Handle b,
                                    const void *b_data, const float *beta, Handle c,
                                    const void *c_data, size_t *bytes) {
  ENTER(handle);
  FIND(Arithmetic, ARITHMETIC, settings, descriptor);
  NEED(alpha1 && alpha2 && beta && a_data && b_data && c_data && bytes);
  return prepare(&(Job){0}, library, a, b, c, bytes);
}
#else
int cnnlGetOpTensorWorkspaceSize(Handle handle, Handle a, Handle b, Handle c, size_t *bytes) {
  ENTER(handle);
  NEED(bytes);
  return prepare(&(Job){0}, library, a, b, c, bytes);
}
#endif

static int calculate(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  char *a = data_of(card, &job->a), *b = data_of(card, &job->b), *c = data_of(card, &job->c);
  if (!a || !b || !c) return ILLEGAL_ACCESS;
  int type = job->c.type;
  for (int64_t i = 0, count = element_count(&job->c); i < count; i++) {
    float left = job->alpha1 * load(type, a, offset_of(&job->a, i));
    float right = job->alpha2 * load(type, b, offset_of(&job->b, i));
    if (job->operation == CNNL_OP_TENSOR_SUB) right = -right;
    float result = job->operation == CNNL_OP_TENSOR_MUL ? left * right : left + right;
    store(type, c, i, job->beta ? result + job->beta * load(type, c, i) : result);
  }
  return 0;
}

int cnnlOpTensor(Handle handle, Handle descriptor, const float *alpha1, Handle a,
                 const void *a_data, const float *alpha2, Handle b, const void *b_data,
                 void *workspace, size_t bytes, const float *beta, Handle c, void *c_data) {
  ENTER(handle);
  FIND(Arithmetic, ARITHMETIC, settings, descriptor);
  NEED(settings->compute_type && alpha1 && alpha2 && beta);
  NEED(!is_device_address(alpha1) && !is_device_address(alpha2) && !is_device_address(beta));
  Job job = {settings->operation, *alpha1, *alpha2, *beta};
  size_t needed;
  TRY(prepare(&job, library, a, b, c, &needed));
  TRY(locate(library, &job.a, a_data));
  TRY(locate(library, &job.b, b_data));
  TRY(locate(library, &job.c, c_data));
  TRY(take_workspace(library, &job.workspace, workspace, bytes, needed));
  return submit(library, calculate, &job, sizeof job);
}
