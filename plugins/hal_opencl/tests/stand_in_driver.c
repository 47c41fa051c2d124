/* An OpenCL driver that can only describe two like devices. The environment sets its ways:
 *   STAND_IN_FAULT    crash, exit, hang or chatter
 *   STAND_IN_NAME, STAND_IN_VERSION, STAND_IN_EXTENSIONS    what each device says
 *   STAND_IN_TELL    the variable whose value is given as the driver's version
 *   STAND_IN_SAME_UUID    both give one UUID
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = -30 };

typedef struct {
    void **dispatch;
} Object;

static void *dispatch[256];
static Object platform = {dispatch}, devices[2] = {{dispatch}, {dispatch}};

static const char *setting(const char *name, const char *otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}

static int answer(const void *data, size_t size, size_t room, void *out, size_t *size_out) {
    if (out && room < size) return INVALID_VALUE;
    if (out) memcpy(out, data, size);
    if (size_out) *size_out = size;
    return 0;
}

#define TEXT(text) return answer(text, strlen(text) + 1, room, out, size_out)
#define NUMBER(type, value) return answer(&(type){value}, sizeof(type), room, out, size_out)

static int platform_info(Object *self, unsigned query, size_t room, void *out, size_t *size_out) {
    if (query == 0x0901) TEXT("OpenCL 3.0 stand-in");
    if (query == 0x0904) TEXT("cl_khr_icd");
    TEXT("Stand-in");
}

static int device_ids(Object *self, uint64_t type, unsigned room, Object **out, unsigned *count) {
    for (unsigned i = 0; out && i < room && i < 2; i++) out[i] = &devices[i];
    if (count) *count = 2;
    return 0;
}

static int device_info(Object *self, unsigned query, size_t room, void *out, size_t *size_out) {
    unsigned char uuid[] = "\x01\x23\x45\x67\x89\xab\xcd\xef\xfe\xdc\xba\x98\x76\x54\x32\x10";
    uint32_t slot[4] = {0, 1 + (self - devices), 0, 0};
    if (!getenv("STAND_IN_SAME_UUID")) uuid[15] += self - devices;
    switch (query) {
    case 0x1000: NUMBER(uint64_t, 4); /* a GPU */
    case 0x1001: NUMBER(uint32_t, 0x10de); /* NVIDIA's */
    case 0x1002: NUMBER(uint32_t, 20); /* compute units */
    case 0x1004: NUMBER(size_t, 1024); /* workers in a group */
    case 0x101f: NUMBER(uint64_t, 8ull << 30); /* memory */
    case 0x1027: case 0x1028: NUMBER(uint32_t, 1); /* it and its compiler are available */
    case 0x102b: TEXT(setting("STAND_IN_NAME", "Stand-in card"));
    case 0x102d: TEXT(getenv("STAND_IN_TELL") ? setting(getenv("STAND_IN_TELL"), "") : "12.34");
    case 0x102e: TEXT("FULL_PROFILE");
    case 0x102f: TEXT(setting("STAND_IN_VERSION", "OpenCL 3.0 stand-in"));
    case 0x1030: TEXT(setting("STAND_IN_EXTENSIONS", "cl_khr_device_uuid"));
    case 0x106a: return answer(uuid, 16, room, out, size_out);
    case 0x410f: return answer(slot, sizeof slot, room, out, size_out);
    default: return INVALID_VALUE;
    }
}

static int platform_ids(unsigned room, Object **out, unsigned *count) {
    const char *fault = setting("STAND_IN_FAULT", "");
    if (!strcmp(fault, "crash")) raise(SIGKILL); /* leaves no core file */
    if (!strcmp(fault, "exit")) fputs("no firmware\n", stderr), exit(0);
    if (!strcmp(fault, "hang")) sleep(120);
    if (!strcmp(fault, "chatter")) puts("\xff hello"), fflush(stdout), fputs("hello\n", stderr);
    dispatch[1] = platform_info, dispatch[2] = device_ids, dispatch[3] = device_info;
    if (out && room) *out = &platform;
    if (count) *count = 1;
    return 0;
}

void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return platform_ids;
    return strcmp(name, "clGetPlatformInfo") ? NULL : platform_info;
}
