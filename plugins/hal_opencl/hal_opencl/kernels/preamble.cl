// The start of every kernel, portable or not. The host defines GROUP_SIZE.

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
// OpenCL has no pointer into the middle of a buffer, so the offset travels beside it.
#define OPERAND(name) global char *name##_memory, long name##_offset
#define PLACE(name) (name##_memory + name##_offset)

// These are core OpenCL: they need no cl_khr_fp16.
#define LOAD_FLOAT16(place, index) vload_half(0, (global const half *)(place + 2 * index))
#define STORE_FLOAT16(place, index, value) \
    vstore_half_rte(value, 0, (global half *)(place + 2 * index))

// There may be a few more groups than were asked for.
long group_number(void) { return get_group_id(2) * (long)get_num_groups(1) + get_group_id(1); }

long worker_number(void) { return group_number() * GROUP_SIZE + get_local_id(0); }
