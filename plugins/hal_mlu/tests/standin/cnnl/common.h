/* What CNNL's operations share. A call checks its arguments at once, and computes in its queue. */
#pragma once
#include <math.h>

#include "cnnl.h"
#include "machine.h"

enum { BAD_PARAM = 3, UNSUPPORTED = 7, MOST_AXES = 8 };

typedef struct {
  int layout, type, onchip_type, rank;
  int64_t sizes[MOST_AXES], strides[MOST_AXES];
  const void *address; /* in the copies that a job takes along */
} Tensor;

typedef struct {
  Card *card;
  Handle queue;
} Library;

typedef struct {
  void *address;
  size_t bytes;
} Workspace;

/* Like the real library, it says on standard error which argument it disliked. */
#define NEED(condition)                                                  \
  do {                                                                   \
    if (!(condition)) {                                                  \
      fprintf(stderr, "[stand-in] %s needs %s\n", __func__, #condition); \
      return BAD_PARAM;                                                  \
    }                                                                    \
  } while (0)
/* Which code an older card gives is unknown, so it is the one that explains least. */
#define NEED_GENERATION(oldest) NEED(library->card->model->major >= oldest)
#define TRY(call)              \
  do {                         \
    int status = (call);       \
    if (status) return status; \
  } while (0)
#define FIND(type, kind, name, handle)    \
  type *name = handle_find(kind, handle); \
  NEED(name)
#define ENTER(handle)                      \
  MAY_FAIL();                              \
  FIND(Library, LIBRARY, library, handle); \
  NEED(library->card == thread_context && library->card == card_at(thread_ordinal))
#define LIFETIME(type, kind, create, destroy)                      \
  int create(Handle *handle) {                                     \
    MAY_FAIL();                                                    \
    NEED(handle);                                                  \
    return *handle = handle_new(kind, calloc(1, sizeof(type))), 0; \
  }                                                                \
  int destroy(Handle handle) {                                     \
    FIND(type, kind, object, handle);                              \
    return free(handle_drop(kind, handle)), 0;                     \
  }

/* handle.c */
int submit(Library *library, Work work, const void *job, size_t bytes);
int take_workspace(Library *library, Workspace *out, void *address, size_t given, size_t needed);
int spoil_workspace(Card *card, const Workspace *workspace);

/* tensors.c */
size_t type_size(int type);
int64_t element_count(const Tensor *tensor);
bool is_dense(const Tensor *tensor);
bool same_shape(const Tensor *a, const Tensor *b);
int describe(Tensor *out, Handle descriptor);
int describe_floats(Library *library, Tensor *out, Handle descriptor); /* dense ones */
int describe_numbers(Library *library, Tensor *out, Handle descriptor); /* or int32 */
int broadcast(Tensor *inputs, int count, const Tensor *output);
int locate(Library *library, Tensor *tensor, const void *address);
char *data_of(Card *card, const Tensor *tensor);
int64_t offset_of(const Tensor *tensor, int64_t index); /* of the index-th element, row by row */

/* numbers.c */
double load(int type, const void *data, int64_t index);
void store(int type, void *data, int64_t index, double value);
int32_t narrow(int64_t value);
float *read_floats(Card *card, const Tensor *tensor);              /* NULL after a fault */
int write_floats(Card *card, const Tensor *tensor, float *values); /* frees them */
float round_to(int type, float value);
void round_to_tf32(float *values, int64_t count);
