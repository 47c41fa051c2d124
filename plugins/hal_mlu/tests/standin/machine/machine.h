/* The pretended machine that the four libraries share: cards, handles, memory and queues. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* CNRT and CNDrv agree on these codes. */
enum {
  NOT_READY = 1,
  NOT_INITIALIZED = 100002,
  NO_DEVICE = 100004,
  BAD_DEVICE = 100005,
  BAD_VALUE = 100006,
  MIXED_CARDS = 100013,
  BAD_HANDLE = 100014,
  NOT_SUPPORTED = 100050,
  BAD_QUEUE = 100060,
  NO_MEMORY = 100100,
  OVER_MEMORY_CAP = 100101,
  BAD_ADDRESS = 100102,
  ILLEGAL_ACCESS = 100131,
  KERNEL_TRAP = 100132,
  BAD_CONTEXT = 100201,
};

/* settings.c */
int setting(const char *name, int place, int otherwise); /* one number of a comma list */
bool has_quirk(const char *name);
int injected_error(const char *function);
#define MAY_FAIL()                           \
  do {                                       \
    int injected = injected_error(__func__); \
    if (injected) return injected;           \
  } while (0)

/* cards.c */
typedef struct {
  const char *key, *name;
  int id, major, isa, clusters, cores, nram_kib, wram_kib, sram_kib;
  int64_t megabytes;
} Model;

typedef struct {
  const Model *model;
  int slot;
  char uuid[37];
  _Atomic bool active; /* its shared context exists */
  _Atomic int fault;
  _Atomic int64_t allocated;
} Card;

enum { MOST_CARDS = 16 };
int installed_cards(Card **cards);
int visible_cards(Card **cards); /* -1 if the setting repeats a card */
int note_driver_call(void);      /* fails in the child of a process that has made one */
int start_driver(void);
int card_count(void);
Card *card_at(int ordinal);
int device_attribute(Card *card, int attribute, int *value);

/* The two are kept apart, so a caller cannot rely on one following the other. */
extern _Thread_local int thread_ordinal;
extern _Thread_local Card *thread_context;

/* handles.c: they are wider than an int, belong to one kind, and are never used twice. */
typedef enum {
  QUEUE = 1, NOTIFIER, MODULE, KERNEL, LIBRARY, TENSOR, CONVOLUTION, POOLING, ACTIVATION,
  ARITHMETIC, TRANSPOSE, MATMUL, MATMUL_ALGORITHM, MATMUL_RESULT, DIVISION, REDUCTION, NORM, KINDS
} Kind;
typedef void *Handle;
Handle handle_new(Kind kind, void *object);
void *handle_find(Kind kind, Handle handle);
void *handle_drop(Kind kind, Handle handle);

/* memory.c: a device address is not a valid host pointer. */
int memory_allocate(Card *card, size_t bytes, void **address);
int memory_free(Card *card, void *address);
void *memory_find(Card *card, const void *address, size_t bytes);
Card *memory_owner(uintptr_t address, uint64_t *base, uint64_t *bytes);
bool is_device_address(const void *address);

/* queues.c: each runs in a thread of its own. */
typedef struct Queue Queue;
typedef struct Mark Mark;
typedef int (*Work)(Card *card, void *arguments); /* gives 0 or a fault */
Queue *queue_new(Card *card, int priority);
Queue *queue_find(Handle handle, Card *card);
Card *queue_card(Queue *queue);
int queue_priority(Queue *queue);
void queue_submit(Queue *queue, Work work, const void *arguments, size_t bytes);
bool queue_is_idle(Queue *queue);
void queue_wait(Queue *queue);
void queue_close(Queue *queue);
void card_wait(Card *card);
void mark_place(Mark **slot, Queue *queue); /* with no queue it only empties the slot */
void mark_await(Mark **slot, Queue *queue);
bool mark_reached(Mark **slot, double *seconds);
