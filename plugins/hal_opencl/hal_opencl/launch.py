"""The sizing of users' launches."""

from __future__ import annotations

import math

from hal_core.contract import LaunchConfig, LaunchLimits, LaunchRequest, ceil_div
from hal_opencl.context import OpenCLContext
from hal_opencl.errors import translated
from hal_opencl.user_kernels import UserKernel

# OpenCL has no query for these. AMD counts an axis's workers in 32 bits, and NVIDIA its groups
# in 31 bits on the first axis and 16 on the others.
_MOST_WORKERS_ON_AN_AXIS = 2**32 - 1
_MOST_GROUPS = (2**31 - 1, 65535, 65535)
# The same for any number of items, since some drivers compile a kernel again for each size.
_USUAL_BLOCK = 256


@translated
def limits(context: OpenCLContext) -> LaunchLimits:
    """Return what a launch may ask of the device."""
    device = context.device
    x, y, z = device.max_work_item_sizes[:3]
    across, down, deep = (
        min(groups, _MOST_WORKERS_ON_AN_AXIS // workers)
        for groups, workers in zip(_MOST_GROUPS, (x, y, z), strict=True)
    )
    return LaunchLimits(
        max_grid=(across, down, deep),
        max_block=(x, y, z),
        max_block_workers=device.max_work_group_size,
        alignment=context.view_alignment,
        # Only the workers of one group are sure to run together.
        max_cooperative_workers=min(x, device.max_work_group_size),
        extra={"local_memory": device.local_mem_size},
    )


def size(context: OpenCLContext, request: LaunchRequest) -> LaunchConfig:
    """Give each item a worker of its own, as far as the limits allow."""
    allowed = limits(context)
    kernel = request.kernel if isinstance(request.kernel, UserKernel) else None
    width = min(allowed.max_block[0], allowed.max_block_workers)
    if kernel is not None:
        width = min(width, kernel.most_workers)
    block = (width if request.cooperative else min(width, _USUAL_BLOCK), 1, 1)
    if kernel is not None and kernel.required_block is not None:
        block = kernel.required_block
    workers = math.prod(block)
    most_groups = 1 if request.cooperative else allowed.max_grid[0]
    groups = min(ceil_div(request.items, workers), most_groups)
    return LaunchConfig(
        grid=(groups, 1, 1),
        block=block,
        items_per_worker=ceil_div(request.items, groups * workers),
        cooperative=request.cooperative,
    )
