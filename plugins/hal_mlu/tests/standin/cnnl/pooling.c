/* Max and average pooling. The vendor's notes allow only NOT_PROPAGATE_NAN, but its own code
 * passes PROPAGATE_NAN in two dimensions. */
#include "window.h"

typedef struct {
  Window window;
  int mode, nan;
  bool ceil;
} Pooling;

typedef struct {
  Pooling settings;
  Tensor x, y;
  Workspace workspace;
  const void *extra;
} Job;

LIFETIME(Pooling, POOLING, cnnlCreatePoolingDescriptor, cnnlDestroyPoolingDescriptor)

static int set(Handle handle, int mode, int nan, int rank, int *window, int *pad, int *stride,
               int *dilation, bool ceil) {
  FIND(Pooling, POOLING, settings, handle);
  NEED(mode >= CNNL_POOLING_MAX && mode <= CNNL_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING && window);
  bool may_propagate = rank == 4 && !has_quirk("pooling_refuses_nan");
  NEED(nan == CNNL_NOT_PROPAGATE_NAN || (nan == CNNL_PROPAGATE_NAN && may_propagate));
  *settings = (Pooling){.mode = mode, .nan = nan, .ceil = ceil};
  return window_set(&settings->window, rank, window, pad, stride, dilation);
}

int cnnlSetPoolingNdDescriptor_v2(Handle handle, int mode, int nan, int rank, int *window, int *pad,
                                  int *stride, int *dilation, bool ceil) {
  NEED(rank == 5);
  return set(handle, mode, nan, rank, window, pad, stride, dilation, ceil);
}

int cnnlSetPooling2dDescriptor_v2(Handle handle, int mode, int nan, int height, int width, int top,
                                  int bottom, int left, int right, int stride_h, int stride_w,
                                  int dilation_h, int dilation_w, bool ceil) {
  return set(handle, mode, nan, 4, (int[]){height, width}, (int[]){top, bottom, left, right},
             (int[]){stride_h, stride_w}, (int[]){dilation_h, dilation_w}, ceil);
}

static size_t workspace_for(int64_t width, int64_t height) { return 8 * width + 64 * height; }

/* The extra input has an int for each window of an image: how many of its taps are inside. The
 * spare row makes the order of width and height matter. */
static size_t extra_for(int mode, int64_t width, int64_t height) {
  return mode == CNNL_POOLING_AVERAGE_COUNT_INCLUDE_PADDING ? 0 : 4 * width * (height + 1);
}

static size_t extra_of(const Job *job) {
  if (job->y.rank != 4) return 0;
  return extra_for(job->settings.mode, image_size(&job->y, 2), image_size(&job->y, 1));
}

static int pool(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  float *x = read_floats(card, &job->x);
  if (!x) return ILLEGAL_ACCESS;
  int32_t *extra = job->extra ? memory_find(card, job->extra, extra_of(job)) : NULL;
  if (job->extra && !extra) return ILLEGAL_ACCESS;
  Window *window = &job->settings.window;
  int mode = job->settings.mode, taps = window->taps[0] * window->taps[1] * window->taps[2];
  bool keeps_nan = job->settings.nan == CNNL_PROPAGATE_NAN && !has_quirk("drops_nan");
  int64_t width = channels(&job->y), count = element_count(&job->y);
  float *y = malloc(count * sizeof(float));
  for (int64_t pixel = 0; pixel < count / width; pixel++) {
    float *out = y + pixel * width;
    int counted = 0;
    for (int64_t c = 0; c < width; c++) out[c] = mode == CNNL_POOLING_MAX ? -INFINITY : 0;
    for (int tap = 0; tap < taps; tap++) {
      int64_t source = window_source(window, &job->x, &job->y, pixel, tap);
      counted += source >= (mode == CNNL_POOLING_AVERAGE_COUNT_INCLUDE_PADDING ? IN_PADDING : 0);
      for (int64_t c = 0; source >= 0 && c < width; c++) {
        float value = x[source * width + c];
        if (mode != CNNL_POOLING_MAX) out[c] += value;
        /* Otherwise, as on an MLU300, a NaN is forgotten unless it is the window's last. */
        else if (!(out[c] > value || (keeps_nan && isnan(out[c])))) out[c] = value;
      }
    }
    if (extra && extra[pixel % (count / width / job->y.sizes[0])] != counted)
      return free(x), free(y), ILLEGAL_ACCESS;
    for (int64_t c = 0; mode != CNNL_POOLING_MAX && c < width; c++) out[c] /= counted;
  }
  free(x);
  return write_floats(card, &job->y, y);
}

static int prepare(Job *job, Handle handle, Handle descriptor, Handle x, Handle y) {
  ENTER(handle);
  FIND(Pooling, POOLING, settings, descriptor);
  *job = (Job){*settings};
  TRY(describe_floats(library, &job->x, x));
  TRY(describe_floats(library, &job->y, y));
  NEED(channels(&job->x) == channels(&job->y));
  return window_check(&settings->window, &job->x, &job->y, settings->ceil);
}

#define PREPARE() \
  ENTER(handle);  \
  Job job;        \
  TRY(prepare(&job, handle, descriptor, x, y))

static int launch(Job *job, Library *library, const void *x, void *y, void *workspace,
                  size_t bytes) {
  TRY(locate(library, &job->x, x));
  TRY(locate(library, &job->y, y));
  size_t needed = workspace_for(image_size(&job->y, 2), image_size(&job->y, 1));
  TRY(take_workspace(library, &job->workspace, workspace, bytes, needed));
  return submit(library, pool, job, sizeof *job);
}

int cnnlGetPoolingExtraInputSize(Handle handle, int mode, int width, int height, size_t *bytes) {
  ENTER(handle);
  NEED(width > 0 && height > 0 && bytes);
  *bytes = extra_for(mode, width, height);
  return 0;
}

int cnnlInitPoolingExtraInput(Handle handle, Handle descriptor, Handle x, Handle y,
                              int32_t *extra) {
  PREPARE();
  NEED(extra_of(&job) && extra && !is_device_address(extra));
  memset(extra, 0, extra_of(&job));
  Window *window = &job.settings.window;
  for (int64_t pixel = 0; pixel < image_size(&job.y, 1) * image_size(&job.y, 2); pixel++)
    for (int tap = 0; tap < window->taps[1] * window->taps[2]; tap++)
      extra[pixel] += window_source(window, &job.x, &job.y, pixel, tap) >= 0;
  return 0;
}

int cnnlPoolingForward_v2(Handle handle, Handle descriptor, const void *alpha, Handle x,
                          const void *x_data, const void *beta, const void *extra, Handle y,
                          void *y_data, void *workspace, size_t bytes) {
  PREPARE();
  NEED(!alpha && !beta);
  NEED(extra_of(&job) ? memory_find(library->card, extra, extra_of(&job)) != NULL : !extra);
  job.extra = extra;
  return launch(&job, library, x_data, y_data, workspace, bytes);
}

#ifdef RELEASE_new
int cnnlGetPoolingWorkspaceSize_v2(Handle handle, Handle descriptor, Handle x, Handle y,
                                   size_t *bytes) {
  PREPARE();
  *bytes = workspace_for(image_size(&job.y, 2), image_size(&job.y, 1));
  return 0;
}
#else
int cnnlGetPoolingWorkspaceSize(Handle handle, int mode, int width, int height, size_t *bytes) {
  ENTER(handle);
  *bytes = workspace_for(width, height);
  return 0;
}

int cnnlPoolingForward(Handle handle, Handle descriptor, const void *alpha, Handle x,
                       const void *x_data, const void *beta, Handle y, void *y_data,
                       void *workspace, size_t bytes) {
  PREPARE();
  NEED(!alpha && !beta);
  return launch(&job, library, x_data, y_data, workspace, bytes);
}
#endif
