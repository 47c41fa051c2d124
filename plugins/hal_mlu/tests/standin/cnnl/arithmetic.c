/* c = op(alpha1 * a, alpha2 * b) + beta * c, where an input's axes of size 1 are broadcast. */
#include "common.h"

typedef struct { int operation, compute_type; } Arithmetic;
typedef union { float real; int32_t whole; } Scalar;

typedef struct {
  int operation;
  Scalar alpha1, alpha2, beta;
  Tensor x[2], c;
  Workspace workspace;
} Job;

LIFETIME(Arithmetic, ARITHMETIC, cnnlCreateOpTensorDescriptor, cnnlDestroyOpTensorDescriptor)

int cnnlSetOpTensorDescriptor(Handle handle, int operation, int compute_type, int nan) {
  FIND(Arithmetic, ARITHMETIC, settings, handle);
  NEED(operation >= 0 && operation <= 2);
  NEED(compute_type == CNNL_DTYPE_FLOAT || compute_type == CNNL_DTYPE_INT32);
  NEED(nan == CNNL_PROPAGATE_NAN || nan == CNNL_NOT_PROPAGATE_NAN);
  *settings = (Arithmetic){operation, compute_type};
  return 0;
}

static int prepare(Job *job, Library *library, Handle a, Handle b, Handle c, size_t *workspace) {
  TRY(describe_numbers(library, &job->x[0], a));
  TRY(describe_numbers(library, &job->x[1], b));
  TRY(describe_numbers(library, &job->c, c));
  NEED(job->x[0].type == job->c.type && job->x[1].type == job->c.type);
  *workspace = same_shape(&job->x[0], &job->x[1]) ? 0 : 300;
  return broadcast(job->x, 2, &job->c);
}

#ifdef RELEASE_new
int cnnlGetOpTensorWorkspaceSize_v2(Handle handle, Handle descriptor, const Scalar *alpha1, Handle a,
                                    const void *a_data, const Scalar *alpha2, Handle b,
                                    const void *b_data, const Scalar *beta, Handle c,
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
  char *a = data_of(card, &job->x[0]), *b = data_of(card, &job->x[1]), *c = data_of(card, &job->c);
  if (!a || !b || !c) return ILLEGAL_ACCESS;
  int type = job->c.type;
  for (int64_t i = 0, count = element_count(&job->c); i < count; i++) {
    int64_t at_a = offset_of(&job->x[0], i), at_b = offset_of(&job->x[1], i);
    if (type == CNNL_DTYPE_INT32) {
      int64_t left = narrow((int64_t)job->alpha1.whole * ((int32_t *)a)[at_a]);
      int64_t right = narrow((int64_t)job->alpha2.whole * ((int32_t *)b)[at_b]);
      if (job->operation == CNNL_OP_TENSOR_SUB) right = -right;
      ((int32_t *)c)[i] = narrow(job->operation == CNNL_OP_TENSOR_MUL ? left * right : left + right);
      continue;
    }
    float left = job->alpha1.real * load(type, a, at_a);
    float right = job->alpha2.real * load(type, b, at_b);
    if (job->operation == CNNL_OP_TENSOR_SUB) right = -right;
    float result = job->operation == CNNL_OP_TENSOR_MUL ? left * right : left + right;
    store(type, c, i, job->beta.real ? result + job->beta.real * load(type, c, i) : result);
  }
  return 0;
}

int cnnlOpTensor(Handle handle, Handle descriptor, const Scalar *alpha1, Handle a,
                 const void *a_data, const Scalar *alpha2, Handle b, const void *b_data,
                 void *workspace, size_t bytes, const Scalar *beta, Handle c, void *c_data) {
  ENTER(handle);
  FIND(Arithmetic, ARITHMETIC, settings, descriptor);
  NEED(settings->compute_type && alpha1 && alpha2 && beta);
  NEED(!is_device_address(alpha1) && !is_device_address(alpha2) && !is_device_address(beta));
  Job job = {settings->operation, *alpha1, *alpha2, *beta};
  size_t needed;
  TRY(prepare(&job, library, a, b, c, &needed));
  bool whole = job.c.type == CNNL_DTYPE_INT32;
  NEED(whole == (settings->compute_type == CNNL_DTYPE_INT32) && !(whole && beta->whole));
  TRY(locate(library, &job.x[0], a_data));
  TRY(locate(library, &job.x[1], b_data));
  TRY(locate(library, &job.c, c_data));
  TRY(take_workspace(library, &job.workspace, workspace, bytes, needed));
  return submit(library, calculate, &job, sizeof job);
}
