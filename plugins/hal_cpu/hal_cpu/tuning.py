"""Every number that trades one cost against another. None is compiled in, so they are cheap to try.

Cycles are estimates for one core that starts two vector multiply-adds a cycle. Only their ratios
matter: they choose between plans, and never change a result's accuracy.
"""

# Threads
SPIN_NANOSECONDS = 500_000
"""How long a thread without work stays awake. Waking one costs about 50 microseconds."""
SMALLEST_TILE_CYCLES = 12_000
"""Less work than this is not worth handing to another thread."""
LARGEST_TILE_CYCLES = 300_000
"""About how long an urgent stream waits for a thread, outside matrix products."""
TILES_PER_THREAD = 4
"""More tiles even out threads that run at different speeds."""
OWN_PIXELS = 64
"""With this many pixels each, threads keep their part of the image from layer to layer, since data
is slow to pass between cores. With fewer, they share out the channels and so the weights."""

# Elementwise work
TRANSPOSE_SIDE = 64
BYTE_CYCLES = 0.04
"""For a byte that is read or written in whole vectors."""

# Reductions, scans and indexing
FOLD_CYCLES = 25
"""For merging the lanes of one result."""
NARROWEST_TOTALS = 256
"""Along an outer axis, fewer columns at once would waste the prefetchers."""
SHORTEST_PART = 64
"""Of a result that is found in parts, so that their totals are few beside the input."""
LONGEST_RESULT_TILES = 16
"""A result that is more tiles of work than this is cut even if all threads have work."""
SCAN_CYCLES = 0.5
INDEXED_ROW_CYCLES = 20

# Matrix products
BLOCK_DEPTH = {16: 256, 32: 256, 64: 128}
"""By vector bytes: so many rows of a panel stay in the first-level cache."""
SINGLE_ROW_VECTORS = 12
"""The width of a panel where `a` is one row, and `b` is read where it lies."""
DOT_ROWS = 16
DOT_VECTORS = 4
"""Up to so many rows, each at least so long, meet weights that are not packed as dot products."""
DOT_READ_CYCLES = 8
"""For a vector of such weights, which come from main memory."""
SHORT_ROW_BYTES = 512
"""A `b` whose rows are further apart is copied, since they would crowd a few sets of the cache."""
GATHER_ROWS_AHEAD = 6
"""How far ahead the copy of a block prefetches."""
SCRATCH_BYTES = (512 << 10, 1 << 20)
"""A thread's scratch is as large as its second-level cache, within these bounds."""
RESIDENT_SHARE_OF_CACHE = 0.55
"""A `b` this small stays in the second-level cache, and is multiplied strip by strip."""
RESIDENT_BYTES_PER_ROW = 256
"""Its first reading is not prefetched, so each thread must have enough rows to make up for it."""
PACKING_PIXELS = 512
"""Weights that change on each call are packed first if an image has this many outputs."""
SPLIT_ELEMENTS_PER_THREAD = 64 << 10
"""A weight gradient smaller than this is summed in parts, to give each thread some."""
TILE_CYCLES = 2000
STRAGGLER_SHARE = 0.15
"""The part of a tile for which the other threads wait at the end of a step."""
REREAD_CYCLES = 0.1
"""For an element that another tile reads too."""
PACKED_REREAD_CYCLES = 0.3
"""The same for packed weights, which in a whole network come from main memory."""
PASSING_CYCLES = 10.0
"""For a result that another core will want."""
VECTOR_MOVE_CYCLES = 5.0
PAIR_MOVE_CYCLES = 2.5
"""For a vector of bfloat16 that is gathered straight into pairs."""
SCALAR_MOVE_CYCLES = 2.5
TRANSPOSE_CYCLES = 0.25
ROW_MOVE_CYCLES = 6.0
TABLE_CYCLES = 5.0

# Direct convolution
DIRECT_WEIGHT_BYTES = 300 << 10
"""It is ranked first up to this size, if each thread has the rows that a resident `b` needs."""
DIRECT_BYTES_AHEAD = 4096
"""How far ahead the images are prefetched."""

# Products of 8-bit integers
INTEGER_BLOCK_BYTES = 256 << 10
INTEGER_BLOCK_ROWS = 128
"""The most rows that share one pass over the weights, and their greatest size."""
INTEGER_WEIGHT_ROWS = 8
"""Fetching the weights takes as long as multiplying them by this many rows."""

# Winograd
WINOGRAD_CACHED_WEIGHT_BYTES = 4 << 20
WINOGRAD_PATCHES = (30, 54)
"""Patches that share one pass over the weights: where those stay in a cache, and where not. Windows
of one row or column, whose patches are smaller, take three times as many."""
WINOGRAD_COLUMNS = (32, 64)
"""The fewest output channels that share one pass over the transformed input, likewise."""
WINOGRAD_SUMS_SHARE_OF_CACHE = 0.25
WINOGRAD_STAGING_BYTES = 4 << 20
"""Room for images that must first be made channels-last float32, or for a round of patches."""
WINOGRAD_ROUND_PATCHES = (128, 256)
"""The fewest and the most patches whose share of the weights' gradient is summed at once."""
WINOGRAD_ASSUMED_BATCH = 2
"""The batch by which it is ranked. By the real one, the workspace would grow with the batch."""
WINOGRAD_TRANSFORM_CYCLES = 150
"""For one vector of one patch of a 3 x 3 window, in or out."""
WINOGRAD_GAIN = 1.25
"""It is ranked first where it is expected to be this much faster than the direct product."""
MEMORY_BYTES_PER_CYCLE = 4.5

# Depthwise convolution
DEPTHWISE_RUNS = (8, 7, 4, 2, 1)
"""How many neighbouring outputs may be summed at once."""
DEPTHWISE_STREAMED_BYTES = 4 << 20
DEPTHWISE_STREAMED_RUN = 4
"""An input this large comes from afar, and then short runs are faster."""
DEPTHWISE_PREFETCH_BYTES = 256 << 10
"""A smaller input is still in the second-level cache."""

# Softmax
SOFTMAX_COLUMN_BYTES = 256 << 10
"""Along an outer axis, columns are taken in blocks of about this size."""

# Norms
NORM_VECTOR_CYCLES = 8
NORM_GROUP_CYCLES = 80

# Attention
ATTENTION_KEYS = 256
"""The keys of one block, which with their values stay in the second-level cache."""
ATTENTION_ROWS = 480
"""The most queries that share one copy of a block. Neither may pass a block's LONGEST_SIDE."""
ATTENTION_BAND_STRIPS = 4
"""The strips whose scores exist at once, in the first-level cache."""
ATTENTION_COPY_ROWS = 16
"""Copying a block costs as much as this many queries."""
