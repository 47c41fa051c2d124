/* Device memory. Its addresses lie outside the host's, and none is ever given out twice. */
#include <pthread.h>

#include "machine.h"

typedef struct Block {
  struct Block *next;
  Card *card;
  uintptr_t address;
  size_t bytes;
  char *data;
} Block;

static const uintptr_t FIRST_ADDRESS = 0x00c0000000000000;
enum { PAGE = 4096, MOST_JUNK = 1 << 20 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static uintptr_t used;

bool is_device_address(const void *address) { return (uintptr_t)address >= FIRST_ADDRESS; }

int memory_allocate(Card *card, size_t bytes, void **address) {
  if (!bytes || !address) return BAD_VALUE;
  int64_t cap = (int64_t)setting("STANDIN_CAP_MB", card->slot, 0) << 20;
  if (cap && bytes > (size_t)(cap - card->allocated)) return OVER_MEMORY_CAP;
  int64_t room = (card->model->megabytes - setting("STANDIN_USED_MB", card->slot, 0)) << 20;
  char *data = bytes <= (size_t)(room - card->allocated) ? malloc(bytes) : NULL;
  if (!data) return NO_MEMORY;
  memset(data, 0xff, bytes < MOST_JUNK ? bytes : MOST_JUNK);
  Block *block = malloc(sizeof *block);
  uintptr_t skew = has_quirk("loose_alignment") ? 16 : 0;
  pthread_mutex_lock(&lock);
  *block = (Block){blocks, card, FIRST_ADDRESS + used + skew, bytes, data};
  *address = (void *)block->address;
  blocks = block;
  used += (bytes / PAGE + 2) * PAGE;
  card->allocated += bytes;
  pthread_mutex_unlock(&lock);
  return 0;
}

int memory_free(Card *card, void *address) {
  pthread_mutex_lock(&lock);
  Block **link = &blocks;
  while (*link && ((*link)->address != (uintptr_t)address || (*link)->card != card))
    link = &(*link)->next;
  Block *block = *link;
  if (block) *link = block->next;
  pthread_mutex_unlock(&lock);
  if (!block) return BAD_ADDRESS;
  card->allocated -= block->bytes;
  free(block->data);
  free(block);
  return 0;
}

void *memory_find(Card *card, const void *address, size_t bytes) {
  void *found = NULL;
  pthread_mutex_lock(&lock);
  for (Block *block = blocks; block && !found; block = block->next) {
    size_t offset = (uintptr_t)address - block->address;
    if (block->card == card && offset < block->bytes && bytes <= block->bytes - offset)
      found = block->data + offset;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

Card *memory_owner(uintptr_t address, uint64_t *base, uint64_t *bytes) {
  Card *owner = NULL;
  pthread_mutex_lock(&lock);
  for (Block *block = blocks; block && !owner; block = block->next)
    if (address - block->address < block->bytes)
      owner = block->card, *base = block->address, *bytes = block->bytes;
  pthread_mutex_unlock(&lock);
  return owner;
}
