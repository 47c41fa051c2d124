/* Which cards there are, and which of them the driver shows. */
#include <pthread.h>
#include <unistd.h>

#include "machine.h"

static const Model MODELS[] = {
    {"270", "MLU270", 1, 2, 270, 4, 4, 512, 1024, 2048, 16384},
    {"290", "MLU290-M5", 20, 2, 290, 16, 4, 512, 512, 2048, 32768},
    {"370", "MLU370-X4", 23, 3, 372, 8, 4, 768, 1024, 4096, 23308},
    {"370-S4", "MLU370-S4", 23, 3, 372, 6, 4, 768, 1024, 4096, 23365},
    {"590", "MLU590-M9DG", 26, 5, 592, 8, 4, 512, 512, 2048, 81920},
    {"edge", "MLU-EDGE", 0, 3, 322, 1, 1, 512, 512, 0, 4096},
};

_Thread_local int thread_ordinal;
_Thread_local Card *thread_context;

static Card installed[MOST_CARDS], *shown[MOST_CARDS];
static int installed_count, shown_count, start_status;
static _Atomic pid_t driver_user;

static void install(void) {
  const char *text = getenv("STANDIN_CARDS");
  char *list = strdup(text ? text : "370"), *rest = list, *key;
  while ((key = strsep(&rest, ",")) && *key && installed_count < MOST_CARDS) {
    Card *card = &installed[installed_count];
    for (size_t i = 0; i < sizeof MODELS / sizeof *MODELS; i++)
      if (!strcmp(key, MODELS[i].key)) card->model = &MODELS[i];
    if (!card->model) {
      fprintf(stderr, "STANDIN_CARDS: %s is none of 270, 290, 370, 370-S4, 590, edge\n", key);
      continue;
    }
    card->slot = installed_count++;
    snprintf(card->uuid, sizeof card->uuid, "57a2d120-0000-4000-8000-00000000c0%02x",
             card->slot & 255);
  }
  free(list);
}

int installed_cards(Card **cards) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install);
  for (int slot = 0; slot < installed_count; slot++) cards[slot] = &installed[slot];
  return installed_count;
}

static Card *named_card(const char *item, bool by_uuid) {
  for (int slot = 0; slot < installed_count; slot++) {
    char number[12];
    snprintf(number, sizeof number, "%d", slot);
    if (!strcmp(item, by_uuid ? installed[slot].uuid : number)) return &installed[slot];
  }
  return NULL;
}

int visible_cards(Card **cards) {
  int count = installed_cards(cards);
  const char *text = getenv("CN_VISIBLE_DEVICES");
  if (!text) text = getenv("MLU_VISIBLE_DEVICES");
  if (!text) return count;
  bool by_uuid = strcspn(text, ",") == 36, seen[MOST_CARDS] = {false};
  char *list = strdup(text), *rest = list, *item;
  Card *card;
  for (count = 0; (item = strsep(&rest, ",")) && (card = named_card(item, by_uuid));) {
    if (seen[card->slot]) {
      count = -1;
      break;
    }
    seen[card->slot] = true;
    cards[count++] = card;
  }
  free(list);
  return count;
}

int note_driver_call(void) {
  if (!driver_user) driver_user = getpid();
  return driver_user == getpid() ? 0 : NOT_INITIALIZED;
}

static void start(void) {
  shown_count = visible_cards(shown);
  start_status = shown_count < 0 ? BAD_DEVICE : shown_count ? 0 : NO_DEVICE;
  for (int i = 1; i < shown_count; i++)
    if (shown[i]->model->major != shown[0]->model->major) start_status = MIXED_CARDS;
  if (start_status) shown_count = 0;
}

int start_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (note_driver_call()) return NOT_INITIALIZED;
  pthread_once(&once, start);
  return start_status;
}

int card_count(void) { return shown_count; }

Card *card_at(int ordinal) { return ordinal >= 0 && ordinal < shown_count ? shown[ordinal] : NULL; }

int device_attribute(Card *card, int attribute, int *value) {
  const Model *model = card->model;
  switch (attribute) {
    case 0x01: *value = model->major; break;
    case 0x02: *value = 0; break;
    case 0x04: case 0x06: case 0x103: *value = 1; break;
    case 0x07: *value = model->major >= 3; break;
    case 0x08: *value = model->major >= 5; break;
    case 0x201: case 0x202: case 0x203: *value = 65535; break;
    case 0x204: *value = 32; break; /* deprecated, and not the number of clusters */
    case 0x205: case 0x209: *value = model->clusters; break;
    case 0x206: *value = model->cores; break;
    case 0x20a: *value = model->isa; break;
    case 0x302: *value = model->nram_kib << 10; break;
    case 0x303: *value = model->wram_kib << 10; break;
    case 0x306: *value = model->sram_kib << 10; break;
    case 0x312: case 0x405: *value = model->megabytes; break;
    default: return NOT_SUPPORTED;
  }
  return 0;
}
