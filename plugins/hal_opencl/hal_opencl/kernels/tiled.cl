// A group computes TILE_ROWS x TILE_FILTERS outputs. It stages STEP terms of each sum at a time in
// local memory, from which each worker adds to its own BLOCK_ROWS x 8 outputs.

#include "product.cl"

#define STEP 16
#define BLOCKS_ACROSS (TILE_FILTERS / 8)
#define BLOCK_ROWS (TILE_ROWS * BLOCKS_ACROSS / GROUP_SIZE)

#if DOUBLE
typedef double8 scalar8;
#else
typedef float8 scalar8;
#endif

typedef struct {
    long3 corner;  // of its window in the input
    long x, residual, y;
} Row;

KERNEL tiled(OPERAND(x), OPERAND(w), OPERAND(bias), OPERAND(residual), OPERAND(y), Product p) {
    local Row rows[TILE_ROWS];
    // The spare columns spread the workers' writes over the memory banks.
    local scalar inputs[STEP][TILE_ROWS + 1], weights[STEP][TILE_FILTERS + 1];

    int worker = get_local_id(0);
    long rest = group_number();
    long first_filter = peel(&rest, (p.filters + TILE_FILTERS - 1) / TILE_FILTERS) * TILE_FILTERS;
    long first_row = peel(&rest, (p.rows + TILE_ROWS - 1) / TILE_ROWS) * TILE_ROWS;
    long group = rest;
    // A spare group has nothing to do, but takes the same path past the barriers.
    int row_count = group < p.groups ? min(p.rows - first_row, (long)TILE_ROWS) : 0;
    int filter_count = group < p.groups ? min(p.filters - first_filter, (long)TILE_FILTERS) : 0;

    if (worker < TILE_ROWS) {
        long image = first_row + worker;
        long3 position = peel_position(&image, p.output);
        long3 corner = position * vector(p.stride) - vector(p.padding);
        rows[worker].corner = corner;
        rows[worker].x = index_of(p.x, group, image, corner);
        rows[worker].residual = index_of(p.residual, group, image, position);
        rows[worker].y = index_of(p.y, group, image, position);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    scalar8 sums[BLOCK_ROWS];
    for (int i = 0; i < BLOCK_ROWS; i++) sums[i] = 0;
    int block_row = worker / BLOCKS_ACROSS * BLOCK_ROWS, block_filter = worker % BLOCKS_ACROSS * 8;

    for (long first_term = 0; first_term < p.depth; first_term += STEP) {
        // Each worker stages one term, for some of the rows and some of the filters.
        int slot = worker % STEP;
        long term = first_term + slot;
        bool exists = term < p.depth;
        long channel = peel(&term, p.channels);
        long3 tap = peel_position(&term, p.taps), reach = tap * vector(p.dilation);
        long x_index = along(reach, p.x.spatial) + channel * p.x.channel;
        long w_index = p.w_start + index_of(p.w, group, first_filter, tap) + channel * p.w.channel;
        for (int row = worker / STEP; row < TILE_ROWS; row += GROUP_SIZE / STEP) {
            bool inside = exists && row < row_count && is_inside(rows[row].corner + reach, p.input);
            inputs[slot][row] = inside ? load(PLACE(x), rows[row].x + x_index, p.type) : 0;
        }
        for (int filter = worker / STEP; filter < TILE_FILTERS; filter += GROUP_SIZE / STEP) {
            bool inside = exists && filter < filter_count;
            long index = w_index + filter * p.w.outer;
            weights[slot][filter] = inside ? load(PLACE(w), index, p.type) : 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        // Summed apart first, which also keeps the rounding error of a long sum down.
        scalar8 recent[BLOCK_ROWS];
        for (int i = 0; i < BLOCK_ROWS; i++) recent[i] = 0;
        for (int k = 0; k < STEP; k++) {
            scalar8 weight = vload8(0, &weights[k][block_filter]);
#pragma unroll
            for (int i = 0; i < BLOCK_ROWS; i++) recent[i] += inputs[k][block_row + i] * weight;
        }
        for (int i = 0; i < BLOCK_ROWS; i++) sums[i] += recent[i];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    scalar results[BLOCK_ROWS * 8];
    for (int i = 0; i < BLOCK_ROWS; i++) vstore8(sums[i], i, results);
#pragma unroll 1
    for (int i = 0; i < BLOCK_ROWS * 8; i++) {
        int row = block_row + i / 8, filter = block_filter + i % 8;
        if (row < row_count && filter < filter_count)
            finish(results[i], &p, group, first_filter + filter, PLACE(bias), PLACE(residual),
                   rows[row].residual, PLACE(y), rows[row].y);
    }
}
