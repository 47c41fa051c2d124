/* Handles are numbers in a table, so a wrong one is refused instead of followed. */
#include <pthread.h>

#include "machine.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { void **objects; size_t count, capacity; int live; } tables[KINDS];

Handle handle_new(Kind kind, void *object) {
  pthread_mutex_lock(&lock);
  typeof(*tables) *table = &tables[kind];
  if (table->count == table->capacity) {
    table->capacity = 2 * table->capacity + 64;
    table->objects = realloc(table->objects, table->capacity * sizeof(void *));
  }
  size_t index = table->count++;
  table->objects[index] = object;
  table->live++;
  pthread_mutex_unlock(&lock);
  return (Handle)((uintptr_t)kind << 40 | index);
}

static void *look_up(Kind kind, Handle handle, bool drop) {
  size_t index = (uintptr_t)handle ^ (uintptr_t)kind << 40;
  pthread_mutex_lock(&lock);
  void *object = index < tables[kind].count ? tables[kind].objects[index] : NULL;
  if (object && drop) {
    tables[kind].objects[index] = NULL;
    tables[kind].live--;
  }
  pthread_mutex_unlock(&lock);
  return object;
}

void *handle_find(Kind kind, Handle handle) { return look_up(kind, handle, false); }

void *handle_drop(Kind kind, Handle handle) { return look_up(kind, handle, true); }

/* For tests of leaks. */
int standin_live_handles(void) {
  int live = 0;
  for (int kind = 0; kind < KINDS; kind++) live += tables[kind].live;
  return live;
}
