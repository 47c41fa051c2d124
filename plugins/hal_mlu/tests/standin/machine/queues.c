/* First-in first-out queues, and the marks that notifiers leave in them. */
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "machine.h"

struct Mark {
  int references;
  bool reached;
  double seconds;
};

typedef struct Job {
  struct Job *next;
  Work work;
  Mark *placed, *awaited;
  max_align_t arguments[];
} Job;

struct Queue {
  Card *card;
  int priority;
  bool closed;
  Job *first, *last; /* the first stays in the list while it runs */
  pthread_cond_t has_work;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static int unfinished[MOST_CARDS];

static void release(Mark *mark) {
  if (mark && !--mark->references) free(mark);
}

/* After a fault the card does no more work, but its marks are still reached. */
static void run(Queue *queue, Job *job) {
  while (job->awaited && !job->awaited->reached) pthread_cond_wait(&progress, &lock);
  if (job->work && !queue->card->fault) {
    pthread_mutex_unlock(&lock);
    int fault = job->work(queue->card, job->arguments);
    pthread_mutex_lock(&lock);
    if (fault) queue->card->fault = fault;
  }
  if (job->placed) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    job->placed->seconds = now.tv_sec + now.tv_nsec * 1e-9;
    job->placed->reached = true;
  }
}

static void *serve(void *argument) {
  Queue *queue = argument;
  pthread_mutex_lock(&lock);
  while (queue->first || !queue->closed) {
    Job *job = queue->first;
    if (!job) {
      pthread_cond_wait(&queue->has_work, &lock);
      continue;
    }
    run(queue, job);
    queue->first = job->next;
    unfinished[queue->card->slot]--;
    release(job->placed);
    release(job->awaited);
    free(job);
    pthread_cond_broadcast(&progress);
  }
  pthread_mutex_unlock(&lock);
  free(queue);
  return NULL;
}

Queue *queue_new(Card *card, int priority) {
  Queue *queue = malloc(sizeof *queue);
  *queue = (Queue){.card = card, .priority = priority, .has_work = PTHREAD_COND_INITIALIZER};
  sigset_t all, before; /* a card takes none of the process's signals */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  if (pthread_create(&thread, NULL, serve, queue)) abort();
  pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return queue;
}

Queue *queue_find(Handle handle, Card *card) {
  Queue *queue = handle_find(QUEUE, handle);
  return queue && queue->card == card ? queue : NULL;
}

Card *queue_card(Queue *queue) { return queue->card; }

int queue_priority(Queue *queue) { return queue->priority; }

static Job *append(Queue *queue, size_t bytes) {
  Job *job = calloc(1, sizeof *job + bytes);
  *(queue->first ? &queue->last->next : &queue->first) = job;
  queue->last = job;
  unfinished[queue->card->slot]++;
  pthread_cond_signal(&queue->has_work);
  return job;
}

void queue_submit(Queue *queue, Work work, const void *arguments, size_t bytes) {
  pthread_mutex_lock(&lock);
  Job *job = append(queue, bytes);
  job->work = work;
  memcpy(job->arguments, arguments, bytes);
  pthread_mutex_unlock(&lock);
}

bool queue_is_idle(Queue *queue) {
  pthread_mutex_lock(&lock);
  bool idle = !queue->first;
  pthread_mutex_unlock(&lock);
  return idle;
}

void queue_wait(Queue *queue) {
  pthread_mutex_lock(&lock);
  while (queue->first) pthread_cond_wait(&progress, &lock);
  pthread_mutex_unlock(&lock);
}

void queue_close(Queue *queue) {
  pthread_mutex_lock(&lock);
  queue->closed = true;
  pthread_cond_signal(&queue->has_work);
  pthread_mutex_unlock(&lock);
}

void card_wait(Card *card) {
  pthread_mutex_lock(&lock);
  while (unfinished[card->slot]) pthread_cond_wait(&progress, &lock);
  pthread_mutex_unlock(&lock);
}

void mark_place(Mark **slot, Queue *queue) {
  pthread_mutex_lock(&lock);
  release(*slot);
  *slot = NULL;
  if (queue) {
    *slot = append(queue, 0)->placed = calloc(1, sizeof(Mark));
    (*slot)->references = 2;
  }
  pthread_mutex_unlock(&lock);
}

void mark_await(Mark **slot, Queue *queue) {
  pthread_mutex_lock(&lock);
  if (*slot) {
    (*slot)->references++;
    append(queue, 0)->awaited = *slot;
  }
  pthread_mutex_unlock(&lock);
}

bool mark_reached(Mark **slot, double *seconds) {
  pthread_mutex_lock(&lock);
  bool reached = !*slot || (*slot)->reached;
  if (*slot && seconds) *seconds = (*slot)->seconds;
  pthread_mutex_unlock(&lock);
  return reached;
}
