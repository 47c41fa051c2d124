/* Tensor descriptors. Sizes come in the layout's own order. */
#include "common.h"

LIFETIME(Tensor, TENSOR, cnnlCreateTensorDescriptor, cnnlDestroyTensorDescriptor)

size_t type_size(int type) {
  switch (type) {
    case CNNL_DTYPE_INT8: case CNNL_DTYPE_UINT8: case CNNL_DTYPE_BOOL: return 1;
    case CNNL_DTYPE_HALF: case CNNL_DTYPE_BFLOAT16: case CNNL_DTYPE_INT16: return 2;
    case CNNL_DTYPE_FLOAT: case CNNL_DTYPE_INT32: return 4;
    case CNNL_DTYPE_DOUBLE: case CNNL_DTYPE_INT64: return 8;
    default: return 0;
  }
}

static int64_t reach(const Tensor *tensor) {
  int64_t elements = 1;
  for (int axis = 0; axis < tensor->rank; axis++)
    elements += (tensor->sizes[axis] - 1) * tensor->strides[axis];
  return elements;
}

#ifdef RELEASE_new
typedef int64_t Size;
#define SET_DENSE cnnlSetTensorDescriptor_v2
#define SET_STRIDED cnnlSetTensorDescriptorEx_v2
#else
typedef int Size;
#define SET_DENSE cnnlSetTensorDescriptor
#define SET_STRIDED cnnlSetTensorDescriptorEx
#endif

static int set(Handle handle, int layout, int type, int rank, const Size *sizes,
               const Size *strides) {
  FIND(Tensor, TENSOR, tensor, handle);
  NEED(!tensor->rank); /* setting one twice leaks */
  NEED(type_size(type) && rank >= 1 && rank <= MOST_AXES && sizes);
  NEED(layout >= CNNL_LAYOUT_NCHW && layout <= CNNL_LAYOUT_ARRAY);
  NEED(layout == CNNL_LAYOUT_ARRAY || rank == (layout == CNNL_LAYOUT_NDHWC ? 5 : 4));
  Tensor made = {layout, type, type, rank};
  for (int64_t axis = rank - 1, dense = 1; axis >= 0; dense *= sizes[axis--]) {
    made.sizes[axis] = sizes[axis];
    made.strides[axis] = strides ? strides[axis] : dense;
    NEED(made.sizes[axis] >= 1 && made.strides[axis] >= 0);
  }
  NEED(reach(&made) <= INT32_MAX && element_count(&made) <= INT32_MAX);
  *tensor = made;
  return 0;
}

int SET_DENSE(Handle handle, int layout, int type, int rank, const Size *sizes) {
  return set(handle, layout, type, rank, sizes, NULL);
}

int SET_STRIDED(Handle handle, int layout, int type, int rank, const Size *sizes,
                const Size *strides) {
  NEED(strides);
  return set(handle, layout, type, rank, sizes, strides);
}

#ifndef RELEASE_new
int cnnlSetTensorDescriptorOnchipDataType(Handle handle, int type) {
  FIND(Tensor, TENSOR, tensor, handle);
  NEED(tensor->rank && type_size(type));
  tensor->onchip_type = type;
  return 0;
}
#endif

int64_t element_count(const Tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->sizes[axis];
  return count;
}

bool is_dense(const Tensor *tensor) {
  for (int64_t axis = tensor->rank - 1, dense = 1; axis >= 0; dense *= tensor->sizes[axis--])
    if (tensor->sizes[axis] > 1 && tensor->strides[axis] != dense) return false;
  return true;
}

bool same_shape(const Tensor *a, const Tensor *b) {
  return a->rank == b->rank && !memcmp(a->sizes, b->sizes, sizeof a->sizes);
}

int describe(Tensor *out, Handle descriptor) {
  FIND(Tensor, TENSOR, tensor, descriptor);
  NEED(tensor->rank);
  *out = *tensor;
  return 0;
}

int describe_floats(Library *library, Tensor *out, Handle descriptor) {
  TRY(describe(out, descriptor));
  NEED(is_dense(out));
  if (out->type == CNNL_DTYPE_BFLOAT16) NEED_GENERATION(5);
  else NEED(out->type == CNNL_DTYPE_FLOAT || out->type == CNNL_DTYPE_HALF);
  return 0;
}

int describe_numbers(Library *library, Tensor *out, Handle descriptor) {
  TRY(describe(out, descriptor));
  NEED(is_dense(out));
  return out->type == CNNL_DTYPE_INT32 ? 0 : describe_floats(library, out, descriptor);
}

/* Stretches the inputs' axes of size 1. One of them must span each axis of the output. */
int broadcast(Tensor *inputs, int count, const Tensor *output) {
  for (int axis = 0; axis < output->rank; axis++) {
    bool spanned = false;
    for (Tensor *x = inputs; x < inputs + count; x++) {
      NEED(x->rank == output->rank);
      if (x->sizes[axis] == output->sizes[axis]) spanned = true;
      else {
        NEED(x->sizes[axis] == 1);
        x->sizes[axis] = output->sizes[axis], x->strides[axis] = 0;
      }
    }
    NEED(spanned);
  }
  return 0;
}

char *data_of(Card *card, const Tensor *tensor) {
  return memory_find(card, tensor->address, reach(tensor) * type_size(tensor->type));
}

int locate(Library *library, Tensor *tensor, const void *address) {
  tensor->address = address;
  NEED((uintptr_t)address % type_size(tensor->type) == 0);
  NEED(data_of(library->card, tensor));
  return 0;
}

int64_t offset_of(const Tensor *tensor, int64_t index) {
  uint32_t rest = index;
  int64_t offset = 0;
  for (int axis = tensor->rank - 1; axis > 0; axis--) {
    uint32_t size = tensor->sizes[axis];
    offset += rest % size * tensor->strides[axis];
    rest /= size;
  }
  return offset + rest * tensor->strides[0];
}
