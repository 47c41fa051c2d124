/* Max and average pooling. */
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
} Job;

LIFETIME(Pooling, POOLING, cnnlCreatePoolingDescriptor, cnnlDestroyPoolingDescriptor)

int cnnlSetPoolingNdDescriptor_v2(Handle handle, int mode, int nan, int rank, int *window, int *pad,
                                  int *stride, int *dilation, bool ceil) {
  FIND(Pooling, POOLING, settings, handle);
  NEED(mode >= CNNL_POOLING_MAX && mode <= CNNL_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING && window);
  NEED(nan == CNNL_PROPAGATE_NAN || nan == CNNL_NOT_PROPAGATE_NAN);
  *settings = (Pooling){.mode = mode, .nan = nan, .ceil = ceil};
  return window_set(&settings->window, rank, window, pad, stride, dilation);
}

int cnnlSetPooling2dDescriptor_v2(Handle handle, int mode, int nan, int height, int width, int top,
                                  int bottom, int left, int right, int stride_h, int stride_w,
                                  int dilation_h, int dilation_w, bool ceil) {
  return cnnlSetPoolingNdDescriptor_v2(handle, mode, nan, 4, (int[]){height, width},
                                       (int[]){top, bottom, left, right},
                                       (int[]){stride_h, stride_w},
                                       (int[]){dilation_h, dilation_w}, ceil);
}

static size_t workspace_for(int64_t width, int64_t height) { return 8 * width + 64 * height; }

static int pool(Card *card, void *arguments) {
  Job *job = arguments;
  TRY(spoil_workspace(card, &job->workspace));
  float *x = read_floats(card, &job->x);
  if (!x) return ILLEGAL_ACCESS;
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
        else if (value > out[c] || (keeps_nan && isnan(value))) out[c] = value;
      }
    }
    for (int64_t c = 0; mode != CNNL_POOLING_MAX && c < width; c++) out[c] /= counted;
  }
  free(x);
  return write_floats(card, &job->y, y);
}

static int forward(Handle handle, Handle descriptor, const void *alpha, Handle x,
                   const void *x_data, const void *beta, Handle y, void *y_data, void *workspace,
                   size_t bytes) {
  ENTER(handle);
  FIND(Pooling, POOLING, settings, descriptor);
  Job job = {*settings};
  TRY(describe_floats(library, &job.x, x));
  TRY(describe_floats(library, &job.y, y));
  NEED(!alpha && !beta && channels(&job.x) == channels(&job.y));
  TRY(window_check(&settings->window, &job.x, &job.y, settings->ceil));
  TRY(locate(library, &job.x, x_data));
  TRY(locate(library, &job.y, y_data));
  size_t needed = workspace_for(image_size(&job.y, 2), image_size(&job.y, 1));
  TRY(take_workspace(library, &job.workspace, workspace, bytes, needed));
  return submit(library, pool, &job, sizeof job);
}

#ifdef RELEASE_new
int cnnlGetPoolingWorkspaceSize_v2(Handle handle, Handle descriptor, Handle x, Handle y,
                                   size_t *bytes) {
  ENTER(handle);
  FIND(Pooling, POOLING, settings, descriptor);
  Tensor input, output;
  TRY(describe(&input, x));
  TRY(describe(&output, y));
  TRY(window_check(&settings->window, &input, &output, settings->ceil));
  *bytes = workspace_for(image_size(&output, 2), image_size(&output, 1));
  return 0;
}

int cnnlPoolingForward_v2(Handle handle, Handle descriptor, const void *alpha, Handle x,
                          const void *x_data, const void *beta, const void *extra, Handle y,
                          void *y_data, void *workspace, size_t bytes) {
  NEED(!extra);
  return forward(handle, descriptor, alpha, x, x_data, beta, y, y_data, workspace, bytes);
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
  return forward(handle, descriptor, alpha, x, x_data, beta, y, y_data, workspace, bytes);
}
#endif
