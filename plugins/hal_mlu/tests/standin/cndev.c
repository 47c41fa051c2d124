/* CNDev: facts and load, with no context. It numbers the cards in the reverse of the driver's
 * order, since nothing says that the two agree. */
#include <unistd.h>

#include "machine.h"

enum { BAD_VERSION = 3, UNINITIALIZED = 4, BAD_ARGUMENT = 5, BAD_ID = 6, TOO_SMALL = 9 };
#ifdef RELEASE_new
enum { VERSION = 6, FIRST_HANDLE = 0x100 };
#else
enum { VERSION = 5, FIRST_HANDLE = 0 }; /* a device is simply its index */
#endif

static Card *cards[MOST_CARDS];
static int count;
static _Atomic bool initialized;

static Card *card_of(int32_t device) {
  unsigned index = device - FIRST_HANDLE;
  return index < (unsigned)count ? cards[count - 1 - index] : NULL;
}

#define ENTER() \
  MAY_FAIL();   \
  if (!initialized) return UNINITIALIZED
#define CHECK_VERSION(out) \
  if ((out)->version != VERSION) return BAD_VERSION
#define FIND_CARD(device)       \
  Card *card = card_of(device); \
  if (!card) return BAD_ID
#define ASK(out, device) \
  ENTER();               \
  CHECK_VERSION(out);    \
  FIND_CARD(device)

typedef struct { int32_t version, value; } Number;
typedef struct { int32_t version; uint8_t text[37]; uint64_t number; } Uuid;
typedef struct { int32_t version, average, cores[80]; } Utilization;
typedef struct { int32_t version; uint32_t pid; uint64_t physical_kib, virtual_kib; } Process;
typedef struct { int32_t version; uint32_t firmware[3], driver[3]; } Versions;
typedef struct { int32_t version; uint32_t parts[3]; } LibraryVersion;
_Static_assert(sizeof(Uuid) == 56 && sizeof(Utilization) == 328 && sizeof(Process) == 24, "sizes");

int cndevInit(int32_t reserved) {
  MAY_FAIL();
  if (reserved) return BAD_ARGUMENT;
  count = has_quirk("cndev_hides_cards") ? visible_cards(cards) : installed_cards(cards);
  if (count < 0) count = 0;
  initialized = true;
  return 0;
}

int cndevRelease(void) {
  initialized = false;
  return 0;
}

const char *cndevGetErrorString(int code) { return "an error of the stand-in"; }

int cndevGetLibVersion(LibraryVersion *out) {
  MAY_FAIL();
  CHECK_VERSION(out);
  *out = (LibraryVersion){VERSION, {VERSION, 5, 40}};
  return 0;
}

int cndevGetDeviceCount(Number *out) {
  ENTER();
  CHECK_VERSION(out);
  out->value = count;
  return 0;
}

int cndevGetUUID(Uuid *out, int32_t device) {
  ASK(out, device);
  memcpy(out->text, card->uuid, sizeof out->text);
  out->number = card->slot;
  return 0;
}

const char *cndevGetCardNameStringByDevId(int32_t device) {
  return initialized && card_of(device) ? card_of(device)->model->name : NULL;
}

int cndevGetCardName(Number *out, int32_t device) {
  ASK(out, device);
  out->value = card->model->id;
  return 0;
}

int cndevGetClusterCount(Number *out, int32_t device) {
  ASK(out, device);
  out->value = card->model->clusters;
  return 0;
}

int cndevGetCoreCount(Number *out, int32_t device) {
  ASK(out, device);
  out->value = card->model->clusters * card->model->cores;
  return 0;
}

int cndevGetVersionInfo(Versions *out, int32_t device) {
  ASK(out, device);
  *out = (Versions){VERSION, {1, 1, 6}, {5, 10, 22}};
  return 0;
}

int cndevGetDeviceUtilizationInfo(Utilization *out, int32_t device) {
  ASK(out, device);
  *out = (Utilization){VERSION, setting("STANDIN_UTILIZATION", card->slot, 0)};
  return 0;
}

/* STANDIN_PROCESSES others of 3 MiB each, with pids from 5000000, then this one if it is a user. */
int cndevGetProcessInfo(uint32_t *capacity, Process *out, int32_t device) {
  ASK(out, device);
  uint32_t others = setting("STANDIN_PROCESSES", card->slot, 0), room = *capacity;
  *capacity = others + card->active;
  if (room < *capacity) return TOO_SMALL;
  for (uint32_t i = 0; i < others; i++) out[i] = (Process){VERSION, 5000000 + i, 3072, 4096};
  if (card->active) out[others] = (Process){VERSION, getpid(), card->allocated >> 10, 0};
  return 0;
}

static int64_t used_megabytes(Card *card) {
  return setting("STANDIN_USED_MB", card->slot, 0) + (card->allocated >> 20);
}

#ifdef RELEASE_new
typedef struct { int64_t total, used, reserved, virtual[2]; uint64_t global, spare[16]; } Memory;
_Static_assert(sizeof(Memory) == 176, "size");

int cndevGetMemoryUsageV2(Memory *out, int32_t device) {
  ENTER();
  FIND_CARD(device);
  *out = (Memory){card->model->megabytes, used_megabytes(card)};
  return 0;
}

int cndevGetDeviceHandleByIndex(int32_t index, int32_t *device) {
  ENTER();
  if (index < 0 || index >= count) return BAD_ID;
  *device = FIRST_HANDLE + index;
  return 0;
}
#else
typedef struct { int version; int64_t total, used, virtual[2], channels, channel_used[20]; } Memory;

int cndevGetMemoryUsage(Memory *out, int32_t device) {
  ASK(out, device);
  *out = (Memory){VERSION, card->model->megabytes, used_megabytes(card)};
  return 0;
}
#endif
