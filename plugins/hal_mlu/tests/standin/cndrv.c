/* CNDrv: devices, contexts and their limits, and whose memory and queues are. */
#include "machine.h"

enum { VISIBLE_CLUSTER_NUM = 1, UNION_LIMIT = 2 };
enum { MEMORY_TYPE = 1, MEMORY_ORDINAL = 7, HOST_MEMORY = 1, DEVICE_MEMORY = 2, PAGE = 4096 };
static const uint64_t FIRST_DEVICE = 0xde00000000; /* wider than an int, and not an ordinal */
static bool initialized;
static _Thread_local int thread_limits[MOST_CARDS];

#define ENTER() \
  MAY_FAIL();   \
  if (note_driver_call() || !initialized) return NOT_INITIALIZED
#define FIND_CARD(device)                                                                  \
  Card *card = device - FIRST_DEVICE < MOST_CARDS ? card_at(device - FIRST_DEVICE) : NULL; \
  if (!card) return BAD_DEVICE

static bool is_context(Card *context) {
  for (int ordinal = 0; ordinal < card_count(); ordinal++)
    if (context == card_at(ordinal)) return context->active;
  return false;
}

int visible_clusters(Card *card) {
  return setting("STANDIN_VISIBLE_CLUSTERS", card->slot, card->model->clusters);
}

int union_limit(Card *card) {
  if (thread_limits[card->slot]) return thread_limits[card->slot];
  int largest = card->model->cores == 1 ? 1 : 4;
  while (largest > 1 && largest / 2 <= card->model->clusters) largest *= 2;
  return setting("STANDIN_UNION_LIMIT", card->slot, largest);
}

int cnInit(unsigned flags) {
  MAY_FAIL();
  int status = flags ? BAD_VALUE : start_driver();
  initialized = !status;
  return status;
}

int cnGetLibVersion(int *major, int *minor, int *patch) {
  note_driver_call();
  *major = 2, *minor = 15, *patch = 5;
  return 0;
}

int cnGetErrorString(int code, const char **text) {
  *text = "an error of the stand-in";
  return 0;
}

int cnDeviceGetCount(int *count) {
  ENTER();
  *count = card_count();
  return 0;
}

int cnDeviceGet(uint64_t *device, int ordinal) {
  ENTER();
  if (!card_at(ordinal)) return BAD_DEVICE;
  *device = FIRST_DEVICE + ordinal;
  return 0;
}

int cnDeviceGetUuidStr(char *text, int length, uint64_t device) {
  ENTER();
  FIND_CARD(device);
  if (length < (int)sizeof card->uuid) return BAD_VALUE;
  strcpy(text, card->uuid);
  return 0;
}

int cnDeviceGetAttribute(int *value, int attribute, uint64_t device) {
  ENTER();
  FIND_CARD(device);
  return device_attribute(card, attribute, value);
}

int cnSharedContextAcquire(Card **context, uint64_t device) {
  ENTER();
  FIND_CARD(device);
  card->active = true;
  *context = card;
  return 0;
}

int cnCtxGetCurrent(Card **context) {
  ENTER();
  *context = thread_context;
  return 0;
}

int cnCtxSetCurrent(Card *context) {
  ENTER();
  if (context && !is_context(context)) return BAD_CONTEXT;
  thread_context = context;
  return 0;
}

/* The names without a suffix are macros in the real header, so they are not exported. */
int cnGetCtxConfigParam_pt(Card *context, int type, void *value) {
  ENTER();
  if (!is_context(context)) return BAD_CONTEXT;
  memset(value, 0xa5, 8); /* the limit fills only half of the union */
  if (type == VISIBLE_CLUSTER_NUM) *(uint64_t *)value = visible_clusters(context);
  else if (type == UNION_LIMIT) *(int32_t *)value = union_limit(context);
  else return BAD_VALUE;
  return 0;
}

int cnSetCtxConfigParam_pt(Card *context, int type, void *value) {
  ENTER();
  if (!is_context(context)) return BAD_CONTEXT;
  if (type != UNION_LIMIT) return BAD_VALUE;
  thread_limits[context->slot] = *(int32_t *)value;
  return 0;
}

/* All host memory counts as page-locked for this card, which is the most like the card's own. */
static Card *owner_of(uint64_t address, uint64_t *base, uint64_t *bytes) {
  if (is_device_address((void *)address)) return memory_owner(address, base, bytes);
  *base = address / PAGE * PAGE, *bytes = PAGE;
  return thread_context;
}

int cnMemGetAddressRange(uint64_t *base, uint64_t *bytes, uint64_t address) {
  ENTER();
  if (!thread_context) return BAD_CONTEXT;
  return owner_of(address, base, bytes) ? 0 : BAD_ADDRESS;
}

int cnGetMemAttribute(int32_t *value, int attribute, uint64_t address) {
  ENTER();
  if (!thread_context) return BAD_CONTEXT;
  Card *owner = owner_of(address, &(uint64_t){0}, &(uint64_t){0});
  if (!owner) return BAD_ADDRESS;
  if (attribute == MEMORY_TYPE)
    *value = is_device_address((void *)address) ? DEVICE_MEMORY : HOST_MEMORY;
  else if (attribute == MEMORY_ORDINAL)
    for (*value = 0; card_at(*value) != owner;) ++*value;
  else return BAD_VALUE;
  return 0;
}

int cnQueueGetContext(Handle handle, Card **context) {
  ENTER();
  Queue *queue = handle_find(QUEUE, handle);
  if (!queue) return BAD_QUEUE;
  *context = queue_card(queue);
  return 0;
}
