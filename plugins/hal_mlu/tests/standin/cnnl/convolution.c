/* Convolution in three directions, each with its own order of arguments. */
#include "window.h"

typedef enum { FORWARD, BACKWARD_DATA, BACKWARD_FILTER } Direction;

typedef struct {
  Window window;
  int groups, compute_type;
  bool tf32;
} Convolution;

typedef struct {
  Direction direction;
  Convolution settings;
  Tensor x, w, y, bias;
  Workspace workspace;
  bool reversed; /* the order of the sums */
} Job;

static const struct { int fastest, direct, gemm; } NUMBERS[] = {
    {CNNL_CONVOLUTION_FWD_FASTEST, CNNL_CONVOLUTION_FWD_ALGO_DIRECT,
     CNNL_CONVOLUTION_FWD_ALGO_GEMM},
    {CNNL_CONVOLUTION_BWD_DATA_FASTEST, CNNL_CONVOLUTION_BWD_DATA_ALGO_DIRECT,
     CNNL_CONVOLUTION_BWD_DATA_ALGO_GEMM},
    {CNNL_CONVOLUTION_BWD_FILTER_FASTEST, CNNL_CONVOLUTION_BWD_FILTER_ALGO_DIRECT,
     CNNL_CONVOLUTION_BWD_FILTER_ALGO_GEMM},
};

LIFETIME(Convolution, CONVOLUTION, cnnlCreateConvolutionDescriptor,
         cnnlDestroyConvolutionDescriptor)

int cnnlSetConvolutionDescriptor(Handle handle, int rank, const int *pad, const int *stride,
                                 const int *dilation, int groups, int compute_type) {
  FIND(Convolution, CONVOLUTION, settings, handle);
  NEED(groups >= 1 && compute_type == CNNL_DTYPE_FLOAT);
  *settings = (Convolution){.groups = groups, .compute_type = compute_type, .tf32 = true};
  return window_set(&settings->window, rank, NULL, pad, stride, dilation);
}

int cnnlSetConvolutionDescriptorAllowTF32(Handle handle, int allow) {
  FIND(Convolution, CONVOLUTION, settings, handle);
  NEED(allow == 0 || allow == 1);
  settings->tf32 = allow;
  return 0;
}

static Tensor *output(Job *job) {
  return job->direction == FORWARD ? &job->y : job->direction == BACKWARD_DATA ? &job->x : &job->w;
}

static int prepare(Job *job, Direction direction, Handle handle, Handle descriptor, Handle x,
                   Handle w, Handle y) {
  ENTER(handle);
  FIND(Convolution, CONVOLUTION, settings, descriptor);
  NEED_GENERATION(3); /* before that it is fixed-point only */
  *job = (Job){direction, *settings};
  TRY(describe_floats(library, &job->x, x));
  TRY(describe_floats(library, &job->w, w));
  TRY(describe_floats(library, &job->y, y));
  Window *window = &job->settings.window;
  int64_t groups = settings->groups, inputs = channels(&job->x), filters = channels(&job->y);
  NEED(groups && inputs % groups == 0 && filters % groups == 0 && job->w.type == job->x.type);
  if (direction == FORWARD && window->rank == 4 && groups > 1 && groups == inputs) {
    NEED(job->w.layout == CNNL_LAYOUT_HWCN && job->w.sizes[2] == 1 && job->w.sizes[3] == filters);
    window->taps[1] = job->w.sizes[0], window->taps[2] = job->w.sizes[1];
  } else {
    NEED(job->w.layout == job->x.layout);
    NEED(job->w.sizes[0] == filters && channels(&job->w) == inputs / groups);
    for (int axis = 0; axis < 3; axis++) window->taps[axis] = image_size(&job->w, axis);
  }
#ifndef RELEASE_new
  NEED(output(job)->onchip_type == CNNL_DTYPE_FLOAT);
#endif
  job->settings.tf32 = (settings->tf32 || has_quirk("always_tf32")) &&
                       library->card->model->major >= 5 && job->x.type == CNNL_DTYPE_FLOAT;
  return window_check(window, &job->x, &job->y, false);
}

static int algorithm_for(const Job *job) {
  return job->settings.groups > 1 ? NUMBERS[job->direction].direct : NUMBERS[job->direction].gemm;
}

static bool is_direct(const Job *job, int algorithm) {
  return algorithm == NUMBERS[job->direction].direct;
}

static size_t workspace_for(const Job *job, int algorithm) {
  if (job->settings.groups > 1) return 0;
  return (2 + is_direct(job, algorithm)) * element_count(&job->w) + 100 * (job->bias.rank + 1);
}

static int choose(const Job *job, int preference, int *algorithm) {
  NEED(preference == NUMBERS[job->direction].fastest && algorithm);
  *algorithm = algorithm_for(job);
  return 0;
}

static int measure(const Job *job, int algorithm, size_t *bytes) {
  NEED((is_direct(job, algorithm) || algorithm == algorithm_for(job)) && bytes);
  *bytes = workspace_for(job, algorithm);
  return 0;
}

/* One pixel of x, one tap of one filter and one element of y, in any direction. */
static inline void combine(Direction direction, float *x, float *w, float *y, int64_t count) {
  float sum = 0, gradient = *y;
  if (direction == FORWARD) {
#pragma omp simd reduction(+ : sum)
    for (int64_t c = 0; c < count; c++) sum += x[c] * w[c];
    *y += sum;
    return;
  }
  float *to = direction == BACKWARD_DATA ? x : w, *from = direction == BACKWARD_DATA ? w : x;
#pragma omp simd
  for (int64_t c = 0; c < count; c++) to[c] += gradient * from[c];
}

/* The same, but each partial sum is rounded to the tensors' type. */
static void combine_narrowly(const Job *job, float *x, float *w, float *y, int64_t count) {
  for (int64_t c = 0; c < count; c++) {
    float *sum = job->direction == FORWARD ? y : job->direction == BACKWARD_DATA ? x + c : w + c;
    combine(job->direction, x + c, w + c, y, 1);
    *sum = round_to(job->x.type, *sum);
  }
}

static int convolve(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  Tensor *tensors[] = {&job->x, &job->w, &job->y};
  float *values[3], *result = NULL;
  for (int i = 0; i < 3; i++) {
    int64_t count = element_count(tensors[i]);
    if (tensors[i] == output(job)) values[i] = result = calloc(count, sizeof(float));
    else if (!(values[i] = read_floats(card, tensors[i]))) return ILLEGAL_ACCESS;
    else if (job->settings.tf32) round_to_tf32(values[i], count);
  }
  Window *window = &job->settings.window;
  int64_t inputs = channels(&job->x), filters = channels(&job->y), groups = job->settings.groups;
  int64_t depth = inputs / groups, share = filters / groups;
  int64_t pixels = element_count(&job->y) / filters;
  int64_t taps = window->taps[0] * window->taps[1] * window->taps[2];
  bool filters_last = job->w.layout == CNNL_LAYOUT_HWCN, narrow = has_quirk("narrow_sums");
  for (int64_t pixel = 0; pixel < pixels; pixel++)
    for (int64_t turn = 0; turn < taps; turn++) {
      int64_t tap = job->reversed ? taps - 1 - turn : turn;
      int64_t source = window_source(window, &job->x, &job->y, pixel, tap);
      for (int64_t group = 0; source >= 0 && group < groups; group++)
        for (int64_t filter = group * share; filter < (group + 1) * share; filter++) {
          int64_t weight = filters_last ? tap * filters + filter : (filter * taps + tap) * depth;
          float *x = values[0] + source * inputs + group * depth, *w = values[1] + weight;
          float *y = values[2] + pixel * filters + filter;
          if (narrow) combine_narrowly(job, x, w, y, depth);
          else combine(job->direction, x, w, y, depth);
        }
    }
  if (job->bias.rank) {
    float *bias = read_floats(card, &job->bias);
    if (!bias) return ILLEGAL_ACCESS;
    for (int64_t i = 0; i < pixels * filters; i++) result[i] += bias[i % filters];
    free(bias);
  }
  for (int i = 0; i < 3; i++)
    if (values[i] != result) free(values[i]);
  return write_floats(card, output(job), result);
}

static int launch(Job *job, Handle handle, int algorithm, const void *alpha, const void *beta,
                  const void *x, const void *w, const void *y, void *workspace, size_t bytes) {
  ENTER(handle);
  NEED(!alpha && !beta);
  size_t needed;
  TRY(measure(job, algorithm, &needed));
  static _Atomic unsigned runs; /* only DIRECT is known to give the same bits each time */
  job->reversed = !is_direct(job, algorithm) && runs++ % 2;
  TRY(locate(library, &job->x, x));
  TRY(locate(library, &job->w, w));
  TRY(locate(library, &job->y, y));
  TRY(take_workspace(library, &job->workspace, workspace, bytes, needed));
  return submit(library, convolve, job, sizeof *job);
}

static int add_bias(Job *job, Handle bias) {
  if (!bias) return 0;
  TRY(describe(&job->bias, bias));
  NEED(job->bias.layout == CNNL_LAYOUT_ARRAY && job->bias.rank == 1);
  NEED(job->bias.sizes[0] == channels(&job->y) && job->bias.type == job->y.type);
  return 0;
}

#ifdef RELEASE_new
#define PICKER(direction) cnnlGetConvolution##direction##Algo
#else
#define PICKER(direction) cnnlGetConvolution##direction##Algorithm
#endif
#define PREPARE(direction) \
  MAY_FAIL();              \
  Job job;                 \
  TRY(prepare(&job, direction, handle, settings, x, w, y))

#ifndef RELEASE_new /* CNNL 2 is not known to have it under any name */
int PICKER(Forward)(Handle handle, Handle settings, Handle x, Handle w, Handle y, int preference,
                    int *algorithm) {
  PREPARE(FORWARD);
  return choose(&job, preference, algorithm);
}
#endif

int cnnlGetConvolutionForwardWorkspaceSize(Handle handle, Handle x, Handle w, Handle y, Handle bias,
                                           Handle settings, int algorithm, size_t *bytes) {
  PREPARE(FORWARD);
  TRY(add_bias(&job, bias));
  return measure(&job, algorithm, bytes);
}

int cnnlConvolutionForward(Handle handle, Handle settings, int algorithm, const void *alpha,
                           Handle x, const void *x_data, Handle w, const void *w_data, Handle bias,
                           const void *bias_data, void *workspace, size_t bytes, const void *beta,
                           Handle y, void *y_data) {
  PREPARE(FORWARD);
  TRY(add_bias(&job, bias));
  NEED(!bias == !bias_data);
  if (bias) TRY(locate(handle_find(LIBRARY, handle), &job.bias, bias_data));
  return launch(&job, handle, algorithm, alpha, beta, x_data, w_data, y_data, workspace, bytes);
}

int PICKER(BackwardData)(Handle handle, Handle w, Handle y, Handle settings, Handle x,
                         int preference, int *algorithm) {
  PREPARE(BACKWARD_DATA);
  return choose(&job, preference, algorithm);
}

int cnnlGetConvolutionBackwardDataWorkspaceSize(Handle handle, Handle w, Handle y, Handle settings,
                                                Handle x, int algorithm, size_t *bytes) {
  PREPARE(BACKWARD_DATA);
  return measure(&job, algorithm, bytes);
}

int cnnlConvolutionBackwardData(Handle handle, const void *alpha, Handle w, const void *w_data,
                                Handle y, const void *y_data, Handle settings, int algorithm,
                                void *workspace, size_t bytes, const void *beta, Handle x,
                                void *x_data) {
  PREPARE(BACKWARD_DATA);
  return launch(&job, handle, algorithm, alpha, beta, x_data, w_data, y_data, workspace, bytes);
}

int PICKER(BackwardFilter)(Handle handle, Handle settings, Handle x, Handle y, Handle w,
                           int preference, int *algorithm) {
  PREPARE(BACKWARD_FILTER);
  return choose(&job, preference, algorithm);
}

int cnnlGetConvolutionBackwardFilterWorkspaceSize(Handle handle, Handle x, Handle y, Handle w,
                                                  Handle settings, int algorithm, size_t *bytes) {
  PREPARE(BACKWARD_FILTER);
  return measure(&job, algorithm, bytes);
}

int cnnlConvolutionBackwardFilter(Handle handle, const void *alpha, Handle x, const void *x_data,
                                  Handle y, const void *y_data, Handle settings, int algorithm,
                                  void *workspace, size_t bytes, const void *beta, Handle w,
                                  void *w_data) {
  PREPARE(BACKWARD_FILTER);
  return launch(&job, handle, algorithm, alpha, beta, x_data, w_data, y_data, workspace, bytes);
}
