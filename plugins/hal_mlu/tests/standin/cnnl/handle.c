/* The library's handle, its queue and workspaces. */
#include "common.h"

void cnnlGetLibVersion(int *major, int *minor, int *patch) {
#ifdef RELEASE_new
  *major = 2, *minor = 2, *patch = 6;
#else
  *major = 1, *minor = 26, *patch = 6;
#endif
}

const char *cnnlGetErrorString(int status) { return "an error of the stand-in"; }

int cnnlCreate(Handle *handle) {
  MAY_FAIL();
  NEED(handle && thread_context);
  Library *library = malloc(sizeof *library);
  *library = (Library){thread_context, NULL};
  *handle = handle_new(LIBRARY, library);
  return 0;
}

int cnnlDestroy(Handle handle) {
  ENTER(handle);
  free(handle_drop(LIBRARY, handle));
  return 0;
}

int cnnlSetQueue(Handle handle, Handle queue) {
  ENTER(handle);
  NEED(queue_find(queue, library->card));
  library->queue = queue;
  return 0;
}

int submit(Library *library, Work work, const void *job, size_t bytes) {
  Queue *queue = queue_find(library->queue, library->card);
  NEED(queue);
  queue_submit(queue, work, job, bytes);
  return 0;
}

int take_workspace(Library *library, Workspace *out, void *address, size_t given, size_t needed) {
  NEED(given >= needed);
  NEED(!given || memory_find(library->card, address, given));
  *out = (Workspace){address, needed};
  return 0;
}

/* Done before the inputs are read, so that a workspace which overlaps one shows. */
int spoil_workspace(Card *card, const Workspace *workspace) {
  if (!workspace->bytes) return 0;
  void *data = memory_find(card, workspace->address, workspace->bytes);
  if (!data) return ILLEGAL_ACCESS;
  memset(data, 0xff, workspace->bytes);
  return 0;
}
