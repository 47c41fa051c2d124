"""Launch limits, and launches sized by occupancy."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from hal_core.contract import LaunchConfig, LaunchLimits, LaunchRequest, ceil_div, pad_up
from hal_cuda.bindings.driver import DeviceAttribute
from hal_cuda.user_kernels import CudaKernel

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_WIDEST_ACCESS = 16
_WARP = 32
# A block of 256 threads can be launched however many registers its kernel uses.
_SAFE_BLOCK = 256
_BLOCK_SIZES = (256, 128, 512, 64, 1024, 32)
# Enough rounds of blocks that a late one costs little, and that urgent work gets its turn.
_WAVES = 32


@functools.cache  # They never change, and every launch of a user's kernel asks.
def limits(context: CudaContext) -> LaunchLimits:
    """Return what a launch may ask of this GPU."""
    read, key = context.attribute, DeviceAttribute
    return LaunchLimits(
        max_grid=(read(key.MAX_GRID_X), read(key.MAX_GRID_Y), read(key.MAX_GRID_Z)),
        max_block=(read(key.MAX_BLOCK_X), read(key.MAX_BLOCK_Y), read(key.MAX_BLOCK_Z)),
        max_block_workers=read(key.MAX_BLOCK_THREADS),
        alignment=_WIDEST_ACCESS,
        max_cooperative_workers=context.multiprocessors * read(key.MULTIPROCESSOR_THREADS),
        extra={
            "warp_size": read(key.WARP_SIZE),
            "multiprocessors": context.multiprocessors,
            "max_shared_memory": context.max_shared_bytes,
        },
    )


def configure(context: CudaContext, request: LaunchRequest) -> LaunchConfig:
    """Size a launch along x, with the block size that keeps the most threads resident."""
    kernel = request.kernel if isinstance(request.kernel, CudaKernel) else None
    if kernel is not None:
        sizes = [size for size in _BLOCK_SIZES if size <= kernel.max_threads]
        threads = max(sizes or [kernel.max_threads], key=lambda n: n * kernel.resident_blocks(n))
    else:
        threads = _SAFE_BLOCK
    threads = min(threads, pad_up(request.items, _WARP))
    if kernel is not None:
        resident = kernel.resident_blocks(threads)
    elif request.cooperative:
        resident = context.multiprocessors  # all that an unknown kernel is sure to get
    else:
        capacity = context.attribute(DeviceAttribute.MULTIPROCESSOR_THREADS)
        resident = context.multiprocessors * (capacity // threads)
    most_blocks = max(resident, 1) * (1 if request.cooperative else _WAVES)
    items_per_worker = ceil_div(request.items, most_blocks * threads)
    return LaunchConfig(
        grid=(ceil_div(request.items, items_per_worker * threads), 1, 1),
        block=(threads, 1, 1),
        items_per_worker=items_per_worker,
        cooperative=request.cooperative,
    )
