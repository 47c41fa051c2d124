/* Reading and writing each element type. */
#include "common.h"

typedef union { float real; uint32_t bits; } Float;

static float from_half(uint16_t bits) {
  Float magnitude = {.bits = (uint32_t)(bits & 0x7fff) << 13};
  if ((bits & 0x7c00) == 0x7c00) magnitude.bits |= 0x7f800000;
  else magnitude.real *= 0x1p112f;
  return bits >> 15 ? -magnitude.real : magnitude.real;
}

/* Drops the low bits, rounding to the nearest and ties to even. */
static uint32_t shorten(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static uint16_t to_half(float value) {
  uint16_t sign = signbit(value) ? 0x8000 : 0;
  Float magnitude = {fabsf(value)};
  if (isnan(value)) return 0x7e00;
  if (magnitude.real >= 65520) return sign | 0x7c00;
  if (magnitude.real < 0x1p-14f) return sign | (uint16_t)rintf(magnitude.real * 0x1p24f);
  return sign | shorten(magnitude.bits - (112u << 23), 13);
}

double load(int type, const void *data, int64_t index) {
  switch (type) {
    case CNNL_DTYPE_FLOAT: return ((float *)data)[index];
    case CNNL_DTYPE_HALF: return from_half(((uint16_t *)data)[index]);
    case CNNL_DTYPE_BFLOAT16: return (Float){.bits = (uint32_t)((uint16_t *)data)[index] << 16}.real;
    case CNNL_DTYPE_DOUBLE: return ((double *)data)[index];
    case CNNL_DTYPE_INT8: return ((int8_t *)data)[index];
    case CNNL_DTYPE_INT16: return ((int16_t *)data)[index];
    case CNNL_DTYPE_INT32: return ((int32_t *)data)[index];
    case CNNL_DTYPE_INT64: return ((int64_t *)data)[index];
    default: return ((uint8_t *)data)[index];
  }
}

void store(int type, void *data, int64_t index, double value) {
  switch (type) {
    case CNNL_DTYPE_FLOAT: ((float *)data)[index] = value; break;
    case CNNL_DTYPE_HALF: ((uint16_t *)data)[index] = to_half(value); break;
    case CNNL_DTYPE_BFLOAT16:
      ((uint16_t *)data)[index] = isnan(value) ? 0x7fc0 : shorten((Float){value}.bits, 16);
      break;
    case CNNL_DTYPE_DOUBLE: ((double *)data)[index] = value; break;
    case CNNL_DTYPE_INT8: ((int8_t *)data)[index] = value; break;
    case CNNL_DTYPE_INT16: ((int16_t *)data)[index] = value; break;
    case CNNL_DTYPE_INT32: ((int32_t *)data)[index] = value; break;
    case CNNL_DTYPE_INT64: ((int64_t *)data)[index] = value; break;
    case CNNL_DTYPE_BOOL: ((uint8_t *)data)[index] = value != 0; break;
    default: ((uint8_t *)data)[index] = value;
  }
}

/* Whether int32 arithmetic wraps is not known. */
int32_t narrow(int64_t value) {
  if (value == (int32_t)value || !has_quirk("saturates")) return (int32_t)value;
  return value < 0 ? INT32_MIN : INT32_MAX;
}

float *read_floats(Card *card, const Tensor *tensor) {
  char *data = data_of(card, tensor);
  int64_t count = element_count(tensor);
  float *values = data ? malloc(count * sizeof(float)) : NULL;
  for (int64_t i = 0; values && i < count; i++) values[i] = load(tensor->type, data, i);
  return values;
}

int write_floats(Card *card, const Tensor *tensor, float *values) {
  char *data = data_of(card, tensor);
  int64_t count = element_count(tensor);
  for (int64_t i = 0; data && i < count; i++) store(tensor->type, data, i, values[i]);
  free(values);
  return data ? 0 : ILLEGAL_ACCESS;
}

float round_to(int type, float value) {
  if (type == CNNL_DTYPE_HALF) return from_half(to_half(value));
  if (type == CNNL_DTYPE_FLOAT) return value;
  return (Float){.bits = shorten((Float){value}.bits, 16) << 16}.real;
}

void round_to_tf32(float *values, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    if (isfinite(values[i]))
      values[i] = (Float){.bits = shorten((Float){values[i]}.bits, 13) << 13}.real;
}
