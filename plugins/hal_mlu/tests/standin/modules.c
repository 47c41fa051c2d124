/* CNDrv's modules and launches. There is no compiler, so an image is the text
 * "standin-fatbin ISA", and every module holds the kernels below. */
#include <unistd.h>

#include "machine.h"

enum { FILE_NOT_FOUND = 100012, OUT_OF_RESOURCES = 100120, BAD_IMAGE = 100300 };
enum { NO_SUCH_KERNEL = 100301, WRONG_ARCHITECTURE = 101315, MOST_PARAMETERS = 5 };
int visible_clusters(Card *card);
int union_limit(Card *card);

typedef union { void *pointer; int64_t wide; int32_t narrow; float real; } Value;
typedef struct { unsigned x, y, z; int job_class; Value values[MOST_PARAMETERS]; } Launch;
typedef struct { const char *name; Work work; size_t sizes[MOST_PARAMETERS]; } Kernel;
typedef struct { Card *card; Handle kernels[4]; } Module;
typedef struct { Card *card; const Kernel *kernel; } LoadedKernel;

/* add_scaled(float *y, const float *x, float scale, int64 items, int32 items_per_task) */
static int add_scaled(Card *card, void *arguments) {
  Launch *launch = arguments;
  int64_t items = launch->values[3].wide, share = launch->values[4].narrow;
  float *y = memory_find(card, launch->values[0].pointer, items * sizeof(float));
  float *x = memory_find(card, launch->values[1].pointer, items * sizeof(float));
  if (!y || !x) return ILLEGAL_ACCESS;
  for (int64_t task = 0; task < (int64_t)launch->x * launch->y * launch->z; task++)
    for (int64_t i = task * share; i < (task + 1) * share && i < items; i++)
      y[i] += launch->values[2].real * x[i];
  return 0;
}

/* describe_launch(int32 out[4]) writes x, y, z and the job class. */
static int describe_launch(Card *card, void *arguments) {
  Launch *launch = arguments;
  int32_t facts[] = {launch->x, launch->y, launch->z, launch->job_class};
  void *out = memory_find(card, launch->values[0].pointer, sizeof facts);
  if (!out) return ILLEGAL_ACCESS;
  memcpy(out, facts, sizeof facts);
  return 0;
}

/* wait_for_byte(int32 file) stalls its queue until a pipe can be read. */
static int wait_for_byte(Card *card, void *arguments) {
  char byte;
  return read(((Launch *)arguments)->values[0].narrow, &byte, 1) < 0 ? KERNEL_TRAP : 0;
}

static int trap(Card *card, void *arguments) { return KERNEL_TRAP; }

static const Kernel KERNELS[4] = {
    {"add_scaled", add_scaled, {8, 8, 4, 8, 4}},
    {"describe_launch", describe_launch, {8}},
    {"wait_for_byte", wait_for_byte, {4}},
    {"trap", trap, {0}},
};

#define ENTER()                                   \
  MAY_FAIL();                                     \
  if (note_driver_call()) return NOT_INITIALIZED; \
  if (!thread_context) return BAD_CONTEXT
#define FIND(type, kind, name, handle)    \
  type *name = handle_find(kind, handle); \
  if (!name) return BAD_HANDLE;           \
  if (name->card != thread_context) return BAD_CONTEXT

int cnModuleLoadFatBinary(const void *image, Handle *handle) {
  ENTER();
  int isa;
  if (!image || sscanf(image, "standin-fatbin %d", &isa) != 1) return BAD_IMAGE;
  if (isa != thread_context->model->isa) return WRONG_ARCHITECTURE;
  Module *module = malloc(sizeof *module);
  module->card = thread_context;
  for (int i = 0; i < 4; i++) {
    LoadedKernel *loaded = malloc(sizeof *loaded);
    *loaded = (LoadedKernel){thread_context, &KERNELS[i]};
    module->kernels[i] = handle_new(KERNEL, loaded);
  }
  *handle = handle_new(MODULE, module);
  return 0;
}

int cnModuleLoad(const char *path, Handle *handle) {
  ENTER();
  char image[64] = "";
  FILE *file = fopen(path, "rb");
  if (!file) return FILE_NOT_FOUND;
  size_t bytes = fread(image, 1, sizeof image - 1, file);
  fclose(file);
  return bytes ? cnModuleLoadFatBinary(image, handle) : BAD_IMAGE;
}

int cnModuleUnload(Handle handle) {
  ENTER();
  FIND(Module, MODULE, module, handle);
  for (int i = 0; i < 4; i++) free(handle_drop(KERNEL, module->kernels[i]));
  free(handle_drop(MODULE, handle));
  return 0;
}

int cnModuleGetKernel(Handle handle, const char *name, Handle *kernel) {
  ENTER();
  FIND(Module, MODULE, module, handle);
  for (int i = 0; i < 4; i++)
    if (!strcmp(name, KERNELS[i].name)) return *kernel = module->kernels[i], 0;
  return NO_SUCH_KERNEL;
}

static int check_size(Card *card, const Launch *launch) {
  if (launch->x - 1 >= 65535 || launch->y - 1 >= 65535 || launch->z - 1 >= 65535) return BAD_VALUE;
  int job_class = launch->job_class, clusters = job_class / 4;
  if (job_class == 1) return 0;
  if (job_class < 4 || job_class > 64 || job_class & (job_class - 1)) return BAD_VALUE;
  if (card->model->cores == 1 || clusters > visible_clusters(card) || job_class > union_limit(card))
    return OUT_OF_RESOURCES;
  return launch->x % (clusters * card->model->cores) ? BAD_VALUE : 0;
}

/* How narrow scalars are packed in `extra` is unconfirmed, so only `params` is taken. */
int cnInvokeKernel(Handle handle, unsigned x, unsigned y, unsigned z, int job_class,
                   unsigned reserved, Handle queue_handle, void **params, void **extra) {
  ENTER();
  FIND(LoadedKernel, KERNEL, loaded, handle);
  Queue *queue = queue_find(queue_handle, thread_context);
  if (!queue) return BAD_QUEUE;
  Launch launch = {x, y, z, job_class};
  int status = reserved || extra ? BAD_VALUE : check_size(thread_context, &launch);
  if (status) return status;
  for (int i = 0; i < MOST_PARAMETERS && loaded->kernel->sizes[i]; i++) {
    if (!params || !params[i]) return BAD_VALUE;
    memcpy(&launch.values[i], params[i], loaded->kernel->sizes[i]);
  }
  queue_submit(queue, loaded->kernel->work, &launch, sizeof launch);
  return 0;
}
