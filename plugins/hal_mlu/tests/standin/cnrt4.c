/* Enough of CNRT 4 to be recognised. Its ABI is another, so any use of it ends the process. */
#include <stdlib.h>

int cnrtInit(unsigned flags) { abort(); }
int cnrtCreateQueue(void **queue) { abort(); }
int cnrtSyncQueue(void *queue) { abort(); }
int cnrtSetCurrentDevice(unsigned long device) { abort(); }
int cnrtGetDeviceCount(unsigned *count) { abort(); }
int cnrtMalloc(void **address, size_t bytes) { abort(); }
