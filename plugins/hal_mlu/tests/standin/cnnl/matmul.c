/* The product of two matrices, by an algorithm that the heuristic chose for them. */
#include "common.h"

enum { ATTRIBUTES = 12 };
typedef struct { int32_t values[ATTRIBUTES]; bool set[ATTRIBUTES]; } Matmul;
typedef struct { int64_t m, k, n; } Choice;

typedef struct {
  Tensor a, b, d;
  Choice sizes;
  bool a_transposed, b_transposed, tf32;
  float alpha;
  Workspace workspace;
} Job;

#ifdef RELEASE_new
LIFETIME(Matmul, MATMUL, cnnlCreateMatMulDescriptor, cnnlDestroyMatMulDescriptor)
LIFETIME(Choice, MATMUL_ALGORITHM, cnnlCreateMatMulAlgo, cnnlDestroyMatMulAlgo)
#else
LIFETIME(Matmul, MATMUL, cnnlMatMulDescCreate, cnnlMatMulDescDestroy)
LIFETIME(Choice, MATMUL_ALGORITHM, cnnlMatMulAlgoCreate, cnnlMatMulAlgoDestroy)
#endif
LIFETIME(Choice, MATMUL_RESULT, cnnlCreateMatMulHeuristicResult, cnnlDestroyMatMulHeuristicResult)

int cnnlSetMatMulDescAttr(Handle handle, int attribute, const void *value, size_t bytes) {
  FIND(Matmul, MATMUL, settings, handle);
  NEED(attribute >= 0 && attribute < ATTRIBUTES && value && bytes == sizeof(int32_t));
  settings->values[attribute] = *(int32_t *)value;
  settings->set[attribute] = true;
  return 0;
}

static size_t workspace_for(const Choice *sizes) { return 4 * sizes->m + 12 * sizes->n; }

static int prepare(Job *job, Library *library, Handle descriptor, Handle a, Handle b, Handle c,
                   Handle d) {
  FIND(Matmul, MATMUL, settings, descriptor);
  NEED_GENERATION(3); /* before that it is fixed-point only */
  NEED(settings->values[CNNL_MATMUL_DESC_COMPUTE_TYPE] == CNNL_DTYPE_FLOAT);
  if (settings->values[CNNL_MATMUL_USE_BETA]) return UNSUPPORTED;
  Tensor addend;
  TRY(describe_floats(library, &job->a, a));
  TRY(describe_floats(library, &job->b, b));
  TRY(describe_floats(library, &addend, c));
  TRY(describe_floats(library, &job->d, d));
  NEED(job->a.rank == 2 && job->b.rank == 2 && job->d.rank == 2 && same_shape(&addend, &job->d));
  NEED(job->a.type == job->d.type && job->b.type == job->d.type);
  bool ta = job->a_transposed = settings->values[CNNL_MATMUL_DESC_TRANSA];
  bool tb = job->b_transposed = settings->values[CNNL_MATMUL_DESC_TRANSB];
  Choice sizes = job->sizes = (Choice){job->a.sizes[ta], job->a.sizes[!ta], job->b.sizes[!tb]};
  NEED(job->b.sizes[tb] == sizes.k && job->d.sizes[0] == sizes.m && job->d.sizes[1] == sizes.n);
  bool allowed = !settings->set[CNNL_MATMUL_ALLOW_TF32] || settings->values[CNNL_MATMUL_ALLOW_TF32];
  job->tf32 = (allowed || has_quirk("always_tf32")) && library->card->model->major >= 5 &&
              job->a.type == CNNL_DTYPE_FLOAT;
  return 0;
}

int cnnlGetMatMulAlgoHeuristic(Handle handle, Handle descriptor, Handle a, Handle b, Handle c,
                               Handle d, Handle preference, int wanted, Handle *results,
                               int *returned) {
  ENTER(handle);
  NEED(!preference && wanted >= 1 && results && returned);
  FIND(Choice, MATMUL_RESULT, result, results[0]);
  Job job;
  TRY(prepare(&job, library, descriptor, a, b, c, d));
  *result = job.sizes;
  *returned = 1;
  return 0;
}

int cnnlGetMatMulHeuristicResult(Handle result_handle, Handle algorithm_handle, size_t *bytes) {
  FIND(Choice, MATMUL_RESULT, result, result_handle);
  FIND(Choice, MATMUL_ALGORITHM, algorithm, algorithm_handle);
  NEED(result->m && bytes);
  *algorithm = *result;
  *bytes = workspace_for(result);
  return 0;
}

static int multiply(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  float *a = read_floats(card, &job->a), *b = read_floats(card, &job->b);
  if (!a || !b) return ILLEGAL_ACCESS;
  int64_t m = job->sizes.m, k = job->sizes.k, n = job->sizes.n;
  if (job->tf32) round_to_tf32(a, m * k), round_to_tf32(b, k * n);
  float *d = malloc(m * n * sizeof(float));
  for (int64_t row = 0; row < m; row++)
    for (int64_t column = 0; column < n; column++) {
      float sum = 0;
      for (int64_t i = 0; i < k; i++)
        sum += a[job->a_transposed ? i * m + row : row * k + i] *
               b[job->b_transposed ? column * k + i : i * n + column];
      d[row * n + column] = job->alpha * sum;
    }
  free(a), free(b);
  return write_floats(card, &job->d, d);
}

int cnnlMatMul_v2(Handle handle, Handle descriptor, Handle algorithm_handle, const float *alpha,
                  Handle a, const void *a_data, Handle b, const void *b_data, const float *beta,
                  Handle c, void *c_data, void *workspace, size_t bytes, Handle d, void *d_data) {
  ENTER(handle);
  FIND(Choice, MATMUL_ALGORITHM, algorithm, algorithm_handle);
  NEED(alpha && beta && !is_device_address(alpha) && !is_device_address(beta) && *beta == 0);
  Job job = {.alpha = *alpha};
  TRY(prepare(&job, library, descriptor, a, b, c, d));
  NEED(!memcmp(algorithm, &job.sizes, sizeof(Choice)) && c_data);
  TRY(locate(library, &job.a, a_data));
  TRY(locate(library, &job.b, b_data));
  TRY(locate(library, &job.d, d_data));
  TRY(take_workspace(library, &job.workspace, workspace, bytes, workspace_for(algorithm)));
  return submit(library, multiply, &job, sizeof job);
}
