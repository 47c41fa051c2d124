/* CNRT: the current device, queues, notifiers, memory and copies.
 *
 * An asynchronous fault is reported by the two synchronising calls alone, which is the least that
 * the real library is known to do. The special queues 0, 1 and 2 are refused. */
#include "machine.h"

enum { BAD_DIRECTION = 632013, BUSY = 632014, DRIVER_CALL_FAILED = 632015 };
enum { HOST_TO_DEVICE = 0, DEVICE_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
enum { LEAST_PRIORITY = 7, GREATEST_PRIORITY = 0 };

#ifdef RELEASE_new
enum { MAJOR = 7, MINOR = 6, STILL_RUNNING = NOT_READY, NOTIFIER_FLAGS = 2 | 4 };
#define COPY_ASYNC cnrtMemcpyAsync_V3
#else
enum { MAJOR = 6, MINOR = 0, STILL_RUNNING = BUSY, NOTIFIER_FLAGS = 2 };
#define COPY_ASYNC cnrtMemcpyAsync
#endif

typedef struct {
  Card *card;
  unsigned flags;
  Mark *mark;
} Notifier;

static _Thread_local int last_error;

#define NEED(condition, code) \
  if (!(condition)) return last_error = (code)
#define ENTER()                                \
  int entry_status = injected_error(__func__); \
  NEED(!entry_status, entry_status);           \
  entry_status = start_driver();               \
  NEED(!entry_status, entry_status);           \
  Card *card __attribute__((unused)) = card_at(thread_ordinal)
#define FIND_QUEUE(handle)                 \
  Queue *queue = queue_find(handle, card); \
  NEED(queue, BAD_QUEUE)
#define FIND_NOTIFIER(name, handle)               \
  Notifier *name = handle_find(NOTIFIER, handle); \
  NEED(name && name->card == card, BAD_HANDLE)

int cnrtGetLibVersion(int *major, int *minor, int *patch) {
  note_driver_call();
  *major = setting("STANDIN_CNRT_MAJOR", 0, MAJOR), *minor = MINOR, *patch = 2;
  return 0;
}

const char *cnrtGetErrorStr(int code) { return "an error of the stand-in"; }

int cnrtPeekAtLastError(void) { return last_error; }

int cnrtGetLastError(void) {
  int code = last_error;
  last_error = 0;
  return code;
}

int cnrtSetDevice(int ordinal) {
  ENTER();
  NEED(card_at(ordinal), BAD_DEVICE);
  thread_ordinal = ordinal;
  return 0;
}

int cnrtGetDevice(int *ordinal) {
  ENTER();
  *ordinal = thread_ordinal;
  return 0;
}

int cnrtSyncDevice(void) {
  ENTER();
  card_wait(card);
  NEED(!card->fault, card->fault);
  return 0;
}

int cnrtDeviceGetQueuePriorityRange(int *least, int *greatest) {
  ENTER();
  *least = LEAST_PRIORITY, *greatest = GREATEST_PRIORITY;
  return 0;
}

int cnrtQueueCreateWithPriority(Handle *handle, unsigned flags, int priority) {
  ENTER();
  NEED(handle && !flags, BAD_VALUE);
  int most_urgent = has_quirk("fewer_priorities") ? 2 : GREATEST_PRIORITY;
  if (priority > LEAST_PRIORITY) priority = LEAST_PRIORITY;
  if (priority < most_urgent) priority = most_urgent;
  card->active = true;
  *handle = handle_new(QUEUE, queue_new(card, priority));
  return 0;
}

int cnrtQueueCreate(Handle *handle) { return cnrtQueueCreateWithPriority(handle, 0, 5); }

int cnrtQueueGetPriority(Handle handle, int *priority) {
  ENTER();
  Queue *queue = handle_find(QUEUE, handle); /* nothing says that its card must be current */
  NEED(queue, BAD_QUEUE);
  *priority = queue_priority(queue);
  return 0;
}

int cnrtQueueSync(Handle handle) {
  ENTER();
  FIND_QUEUE(handle);
  queue_wait(queue);
  NEED(!card->fault, card->fault);
  return 0;
}

int cnrtQueueQuery(Handle handle) {
  ENTER();
  FIND_QUEUE(handle);
  NEED(queue_is_idle(queue), STILL_RUNNING);
  return 0;
}

int cnrtQueueDestroy(Handle handle) {
  ENTER();
  FIND_QUEUE(handle);
  queue_close(handle_drop(QUEUE, handle));
  return 0;
}

int cnrtNotifierCreateWithFlags(Handle *handle, unsigned flags) {
  ENTER();
  NEED(handle && !(flags & ~NOTIFIER_FLAGS), BAD_VALUE);
  Notifier *notifier = malloc(sizeof *notifier);
  *notifier = (Notifier){card, flags, NULL};
  *handle = handle_new(NOTIFIER, notifier);
  return 0;
}

int cnrtNotifierDestroy(Handle handle) {
  ENTER();
  FIND_NOTIFIER(notifier, handle);
  mark_place(&notifier->mark, NULL);
  free(handle_drop(NOTIFIER, handle));
  return 0;
}

int cnrtPlaceNotifier(Handle notifier_handle, Handle queue_handle) {
  ENTER();
  FIND_NOTIFIER(notifier, notifier_handle);
  FIND_QUEUE(queue_handle);
  mark_place(&notifier->mark, queue);
  return 0;
}

int cnrtQueueWaitNotifier(Handle notifier_handle, Handle queue_handle, unsigned flags) {
  ENTER();
  FIND_NOTIFIER(notifier, notifier_handle);
  FIND_QUEUE(queue_handle);
  NEED(!flags, BAD_VALUE);
  mark_await(&notifier->mark, queue);
  return 0;
}

int cnrtQueryNotifier(Handle handle) {
  ENTER();
  FIND_NOTIFIER(notifier, handle);
  NEED(mark_reached(&notifier->mark, NULL), STILL_RUNNING);
  return 0;
}

int cnrtNotifierElapsedTime(Handle start_handle, Handle end_handle, float *milliseconds) {
  ENTER();
  FIND_NOTIFIER(start, start_handle);
  FIND_NOTIFIER(end, end_handle);
  NEED(!start->flags && !end->flags, BAD_VALUE);
  NEED(start->mark && end->mark, DRIVER_CALL_FAILED);
  double began, ended;
  NEED(mark_reached(&start->mark, &began) && mark_reached(&end->mark, &ended), BUSY);
  *milliseconds = (ended - began) * 1e3;
  return 0;
}

int cnrtMalloc(void **address, size_t bytes) {
  ENTER();
  card->active = true;
  int status = memory_allocate(card, bytes, address);
  NEED(!status, status);
  return 0;
}

int cnrtFree(void *address) {
  ENTER();
  card->active = true;
  NEED(!address || !memory_free(card, address), BAD_ADDRESS);
  return 0;
}

int cnrtHostMalloc(void **address, size_t bytes) {
  ENTER();
  NEED(bytes, BAD_VALUE);
  NEED(!posix_memalign(address, 4096, bytes), 100010);
  return 0;
}

int cnrtFreeHost(void *address) {
  ENTER();
  NEED(!is_device_address(address), BAD_VALUE);
  free(address);
  return 0;
}

typedef struct {
  void *to, *from; /* a fill has no source */
  size_t bytes;
  int byte;
} Transfer;

static void *reach(Card *card, void *address, size_t bytes) {
  return is_device_address(address) ? memory_find(card, address, bytes) : address;
}

/* Looked up again when its turn comes, so that memory freed too early is a fault. */
static int transfer(Card *card, void *arguments) {
  Transfer *job = arguments;
  void *to = reach(card, job->to, job->bytes), *from = reach(card, job->from, job->bytes);
  if (!to || (job->from && !from)) return ILLEGAL_ACCESS;
  if (from) memmove(to, from, job->bytes);
  else memset(to, job->byte, job->bytes);
  return 0;
}

/* The result of a wrong direction is unpredictable. Here it seems to work, and the card faults. */
static int prepare_copy(Card *card, Transfer *job, int direction) {
  if (direction < HOST_TO_DEVICE || direction > DEVICE_TO_HOST) return BAD_DIRECTION;
  if (!reach(card, job->to, job->bytes) || !reach(card, job->from, job->bytes)) return BAD_ADDRESS;
  if (is_device_address(job->to) != (direction != DEVICE_TO_HOST) ||
      is_device_address(job->from) != (direction != HOST_TO_DEVICE)) {
    card->fault = ILLEGAL_ACCESS;
    job->bytes = 0;
  }
  return 0;
}

int cnrtMemcpy(void *to, void *from, size_t bytes, int direction) {
  ENTER();
  Transfer job = {to, from, bytes};
  int status = prepare_copy(card, &job, direction);
  NEED(!status, status);
  return transfer(card, &job);
}

int COPY_ASYNC(void *to, void *from, size_t bytes, Handle handle, int direction) {
  ENTER();
  FIND_QUEUE(handle);
  Transfer job = {to, from, bytes};
  int status = prepare_copy(card, &job, direction);
  NEED(!status, status);
  queue_submit(queue, transfer, &job, sizeof job);
  return 0;
}

int cnrtMemsetAsync(void *to, int byte, size_t bytes, Handle handle) {
  ENTER();
  FIND_QUEUE(handle);
  NEED(memory_find(card, to, bytes), BAD_ADDRESS);
  queue_submit(queue, transfer, &(Transfer){to, NULL, bytes, byte}, sizeof(Transfer));
  return 0;
}
