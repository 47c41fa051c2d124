"""Small 1x1 convolutions, such as those of squeeze-and-excite, as one dot product an output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hal_core.contract import Entry, ceil_div
from hal_cuda.entries.elementwise import weight_packing
from hal_cuda.entries.geometry import is_pointwise, pixel_step, result_steps
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, allows_vectors, divisor, power_of_two
from hal_cuda.entries.products import Conv, operand_settings
from hal_cuda.entries.tilings import product_shape

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 128
_WARP = 32
_THREADS_TO_FILL = 1024  # for each multiprocessor
_FEW_PRODUCTS, _MOST_PRODUCTS = 1 << 21, 1 << 28


def entries(context: CudaContext, problem: Conv) -> Iterator[Entry]:
    """Offer the kernel where reading each operand many times over costs less than tiles do."""
    pixels, filters, depth = product_shape(problem)
    if problem.groups > 1 or not is_pointwise(problem) or pixels * filters * depth > _MOST_PRODUCTS:
        return
    if None in (pixel_step(problem.x), *result_steps(problem)):
        return
    packing = None
    if pixel_step(problem.w) is None:
        packing = weight_packing(context, problem.w, range(4), False)
    is_small = pixels == 1 or pixels * filters * depth <= _FEW_PRODUCTS
    yield Entry(
        name="dots",
        rank=75 if is_small and (problem.constant_weights or not packing) else 20,
        packing=packing,
        build=lambda: dots_kernel(context, problem).build(context),
    )


def dots_kernel(context: CudaContext, problem: Conv) -> Kernel:
    """Describe a launch of conv_dots.cu."""
    x, y = problem.x, problem.y
    w = problem.w.densified(range(4)) if pixel_step(problem.w) is None else problem.w
    _, filters, depth = product_shape(problem)
    vector = WIDEST_ACCESS // x.dtype.itemsize
    if not (allows_vectors(x, 1, vector) and allows_vectors(w, 1, vector)):
        vector = 1
    # Fewer than 4 lanes would read only parts of memory's sectors together.
    wanted = max(context.multiprocessors * _THREADS_TO_FILL // y.size, depth // 32, 4)
    lanes = power_of_two(min(wanted, depth // vector, _WARP))
    return Kernel(
        file="conv_dots",
        settings={
            **operand_settings(problem),
            "VECTOR": vector,
        },
        sizes={
            "outputs": y.size,
            "depth": depth,
            "lane_bits": lanes.bit_length() - 1,
            "filters": divisor(filters),
            "steps": [pixel_step(x), pixel_step(w), *result_steps(problem)],
            "is_urgent": False,
        },
        operands=problem.operands,
        blocks=ceil_div(y.size * lanes, _THREADS),
        threads=_THREADS,
    )
