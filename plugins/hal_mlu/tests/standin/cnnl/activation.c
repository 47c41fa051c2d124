/* Activations. An old release sets them up in one call, a new one attribute by attribute. */
#include "common.h"

typedef struct {
  int mode;
  bool has_mode, precise, keeps_nan, exact_gelu;
} Activation;

typedef struct {
  Activation settings;
  Tensor x, y;
} Job;

LIFETIME(Activation, ACTIVATION, cnnlCreateActivationDescriptor, cnnlDestroyActivationDescriptor)

#ifdef RELEASE_new
int cnnlSetActivationDescAttr(Handle handle, int attribute, const void *value, size_t bytes) {
  FIND(Activation, ACTIVATION, settings, handle);
  NEED(attribute >= CNNL_ACTIVATION_MODE && attribute <= CNNL_ACTIVATION_APPROXIMATE && value);
  NEED(bytes == (attribute == CNNL_ACTIVATION_APPROXIMATE ? sizeof(bool) : sizeof(int)));
  int number = bytes == sizeof(bool) ? *(bool *)value : *(int *)value;
  if (attribute == CNNL_ACTIVATION_MODE) settings->mode = number, settings->has_mode = true;
  if (attribute == CNNL_ACTIVATION_NAN_PROP) settings->keeps_nan = number == CNNL_PROPAGATE_NAN;
  if (attribute == CNNL_ACTIVATION_APPROXIMATE) settings->exact_gelu = !number;
  if (attribute == CNNL_ACTIVATION_PREFERENCE)
    settings->precise = number == CNNL_COMPUTATION_HIGH_PRECISION;
  return 0;
}
#else
int cnnlSetActivationDescriptor_v6(Handle handle, int mode, int preference, int nan, float coef,
                                   int sliced_axis, float gamma, float scale, bool is_result,
                                   bool approximate) {
  FIND(Activation, ACTIVATION, settings, handle);
  NEED(preference == CNNL_ACTIVATION_FAST || preference == CNNL_ACTIVATION_HIGH_PRECISION);
  *settings = (Activation){mode, true, preference == CNNL_ACTIVATION_HIGH_PRECISION,
                           nan == CNNL_PROPAGATE_NAN, !approximate};
  return 0;
}
#endif

static double clamp(double x, double most) { return x < 0 ? 0 : x > most ? most : x; }

/* Gives -1 for a mode that does not exist, which no mode gives at 0. */
static double apply(const Activation *settings, double x) {
  switch (settings->mode) {
    case CNNL_ACTIVATION_RELU: return clamp(x, INFINITY);
    case CNNL_ACTIVATION_RELU6: return clamp(x, 6);
    case CNNL_ACTIVATION_SIGMOID: return 1 / (1 + exp(-x));
    case CNNL_ACTIVATION_TANH: return tanh(x);
    case CNNL_ACTIVATION_SILU: return x / (1 + exp(-x));
    case CNNL_ACTIVATION_HARDSWISH: return x * clamp(x + 3, 6) / 6;
    case CNNL_ACTIVATION_GELU:
      if (settings->exact_gelu) return x / 2 * erfc(-x / sqrt(2));
      return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    default: return -1;
  }
}

static int activate(Card *card, void *arguments) {
  Job *job = arguments;
  float *x = read_floats(card, &job->x);
  if (!x) return ILLEGAL_ACCESS;
  int64_t count = element_count(&job->x);
  for (int64_t i = 0; i < count; i++)
    x[i] = apply(&job->settings, isnan(x[i]) && !job->settings.keeps_nan ? 0 : x[i]);
  if (!job->settings.precise) round_to_tf32(x, count);
  return write_floats(card, &job->y, x);
}

int cnnlActivationForward(Handle handle, Handle descriptor, const void *alpha, Handle x,
                          const void *x_data, const void *beta, Handle y, void *y_data) {
  ENTER(handle);
  FIND(Activation, ACTIVATION, settings, descriptor);
  NEED(!alpha && !beta && settings->has_mode && apply(settings, 0) != -1);
  Job job = {*settings};
  job.settings.keeps_nan &= !has_quirk("drops_nan");
  job.settings.exact_gelu &= !has_quirk("tanh_gelu");
  job.settings.precise &= !has_quirk("rough_activations");
  TRY(describe_floats(library, &job.x, x));
  TRY(describe_floats(library, &job.y, y));
  NEED(same_shape(&job.x, &job.y) && job.x.type == job.y.type);
  TRY(locate(library, &job.x, x_data));
  TRY(locate(library, &job.y, y_data));
  return submit(library, activate, &job, sizeof job);
}
