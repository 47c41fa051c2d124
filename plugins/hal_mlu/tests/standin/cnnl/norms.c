/* Layer, RMS and group norm. Only group norm is known to do without its statistics. */
#include "common.h"

enum { WORKSPACE = 110 };

/* x is (rows, channels, places), or has its last two axes swapped. */
typedef struct {
  bool centred, channels_last;
  float eps;
  int64_t rows, groups, channels, places;
  Tensor x, weight, bias, y, means, scales; /* one that is absent has no address */
  Workspace workspace;
} Job;

static int normalise(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  float *x = read_floats(card, &job->x);
  void *weight = data_of(card, &job->weight), *bias = data_of(card, &job->bias);
  float *means = (float *)data_of(card, &job->means), *scales = (float *)data_of(card, &job->scales);
  if (!x || !weight) return free(x), ILLEGAL_ACCESS;
  int64_t width = job->channels / job->groups, count = width * job->places;
  for (int64_t group = 0; group < job->rows * job->groups; group++) {
    float *row = x + group / job->groups * job->channels * job->places;
    int64_t first = group % job->groups * width;
#define EACH for (int64_t c = first; c < first + width; c++) for (int64_t p = 0; p < job->places; p++)
#define ITEM row[job->channels_last ? p * job->channels + c : c * job->places + p]
    double mean = 0, spread = 0;
    if (job->centred) EACH mean += ITEM;
    mean /= count;
    if (has_quirk("one_pass_variance")) {
      float squares = 0;
      EACH squares += ITEM * ITEM;
      spread = squares - mean * mean * count;
    } else EACH spread += (ITEM - mean) * (ITEM - mean);
    double scale = 1 / sqrt(spread / count + job->eps);
    EACH ITEM = (ITEM - mean) * scale * load(job->weight.type, weight, c) +
                (bias ? load(job->bias.type, bias, c) : 0);
    if (means) means[group] = mean;
    if (scales) scales[group] = scale;
  }
  return write_floats(card, &job->y, x);
}

static int start(Library *library, Job *job, const void *x_data, Handle affine, const void *weight,
                 const void *bias, Workspace room, Handle y, void *y_data) {
  TRY(describe_floats(library, &job->weight, affine));
  TRY(describe_floats(library, &job->y, y));
  NEED(same_shape(&job->x, &job->y) && job->x.layout == job->y.layout && x_data != y_data);
  NEED(job->y.type == job->x.type && job->weight.type == job->x.type);
  NEED(element_count(&job->weight) == job->channels && !bias == !job->centred);
  TRY(locate(library, &job->x, x_data));
  TRY(locate(library, &job->y, y_data));
  if (bias) job->bias = job->weight;
  if (bias) TRY(locate(library, &job->bias, bias));
  TRY(locate(library, &job->weight, weight));
  TRY(take_workspace(library, &job->workspace, room.address, room.bytes, WORKSPACE));
  return submit(library, normalise, job, sizeof *job);
}

static int by_rows(Library *library, Job *job, Handle x, int axis, Handle statistics, void *means,
                   void *scales) {
  TRY(describe_floats(library, &job->x, x));
  TRY(describe_floats(library, &job->scales, statistics));
  NEED(job->x.layout == CNNL_LAYOUT_ARRAY && axis >= 1 && axis < job->x.rank);
  NEED(job->scales.type == CNNL_DTYPE_FLOAT && job->scales.rank == axis);
  NEED(!memcmp(job->scales.sizes, job->x.sizes, axis * sizeof *job->x.sizes));
  job->rows = element_count(&job->scales), job->channels = element_count(&job->x) / job->rows;
  job->groups = job->places = 1;
  if (job->centred) job->means = job->scales;
  if (job->centred) TRY(locate(library, &job->means, means));
  return locate(library, &job->scales, scales);
}

#define QUERY(name)                                               \
  int name(Handle handle, int number, Handle x, size_t *bytes) {  \
    ENTER(handle);                                                \
    NEED(number >= 1 && handle_find(TENSOR, x) && bytes);         \
    return *bytes = WORKSPACE, 0;                                 \
  }
QUERY(cnnlGetLayerNormOpWorkspaceSize)
QUERY(cnnlGetRmsNormOpWorkspaceSize)
QUERY(cnnlGetGroupNormForwardWorkspaceSize)

#define AFFINE Handle affine, const void *weight, const void *bias
#define OUTPUT void *workspace, size_t bytes, Handle y, void *y_data, Handle statistics
#define START() \
  start(library, &job, x_data, affine, weight, bias, (Workspace){workspace, bytes}, y, y_data)

#ifdef RELEASE_new
int cnnlCreateNormDesc(Handle *handle) {
  NEED(handle);
  return *handle = handle_new(NORM, malloc(1)), 0;
}

int cnnlLayerNormForward_v2(Handle handle, Handle descriptor, Handle x, const void *x_data,
                            int axis, AFFINE, float eps, OUTPUT, void *means, void *scales) {
  NEED(!descriptor || handle_find(NORM, descriptor));
#else
int cnnlLayerNormForward(Handle handle, Handle x, const void *x_data, int axis, AFFINE, float eps,
                         OUTPUT, void *means, void *scales) {
#endif
  ENTER(handle);
  Job job = {.centred = true, .eps = eps};
  TRY(by_rows(library, &job, x, axis, statistics, means, scales));
  return START();
}

#ifdef RELEASE_new
int cnnlRmsNormForward_v2(Handle handle, int axis, float eps, Handle descriptor, Handle x,
                          const void *x_data, AFFINE, OUTPUT, void *scales) {
  NEED(handle_find(NORM, descriptor));
#else
int cnnlRmsNormForward(Handle handle, int axis, Handle x, const void *x_data, AFFINE, float eps,
                       OUTPUT, void *scales) {
#endif
  ENTER(handle);
  Job job = {.eps = eps};
  TRY(by_rows(library, &job, x, axis, statistics, NULL, scales));
  return START();
}

int cnnlGroupNormForward_v3(Handle handle, float eps, int groups, Handle x, const void *x_data,
                            AFFINE, OUTPUT, void *means, void *scales) {
  ENTER(handle);
  Job job = {.centred = true, .eps = eps, .groups = groups};
  TRY(describe_floats(library, &job.x, x));
  job.channels_last = job.x.layout == CNNL_LAYOUT_NHWC;
  NEED((job.channels_last || job.x.layout == CNNL_LAYOUT_NCHW) && !means && !scales);
  job.rows = job.x.sizes[0], job.channels = job.x.sizes[job.channels_last ? 3 : 1];
  job.places = element_count(&job.x) / job.rows / job.channels;
  NEED(groups >= 1 && job.channels % groups == 0);
  return START();
}
