"""Softmax: rows or columns that fit in registers are read once, and anything else twice."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, Run, SoftmaxProblem, ceil_div, pad_up
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, build_in_turn, divisor, power_of_two

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_MOST_THREADS = 1024
_LARGEST_CLUSTER = 8
_REGISTERS_FOR_DATA = 32768  # half of a multiprocessor's
_ROW_REGISTERS = 32
_COLUMN_REGISTERS = 96
_STREAMED_RUN = 8  # HELD in softmax_streaming.cu
_BLOCKS_TO_FILL = 8  # for each multiprocessor


def entries(context: CudaContext, problem: SoftmaxProblem) -> Iterator[Entry]:
    """Offer the kernels that fit this shape."""
    if problem.x.shape[2] == 1:
        name, kernel = "softmax_rows", rows_kernel(context, problem)
    else:
        name, kernel = "softmax_columns", columns_kernel(problem)
    if kernel is not None:
        yield Entry(name=name, rank=60, build=partial(kernel.build, context))
    whole = streaming_kernel(problem, 1, summarise=True, finish=True)
    yield Entry(name="softmax_streaming", rank=20, build=partial(whole.build, context))

    lanes = _THREADS // _streamed_width(problem)
    wanted = context.multiprocessors * _BLOCKS_TO_FILL // whole.blocks
    shares = min(wanted, problem.x.shape[1] // (lanes * _STREAMED_RUN))
    if shares > 1:
        summary_bytes = 3 * _sum_bytes(problem)
        yield Entry(
            name="softmax_split",
            rank=30,
            workspace_bytes=whole.blocks * shares * _streamed_width(problem) * summary_bytes,
            build=partial(_build_split, context, problem, shares),
        )


def rows_kernel(context: CudaContext, problem: SoftmaxProblem) -> Kernel | None:
    """Spread each row over as few threads as can hold it."""
    rows, length, _ = problem.x.shape
    vector = _vector_width(problem, length, WIDEST_ACCESS // problem.x.dtype.itemsize)
    vectors = length // vector
    # Merging across blocks is slow enough that long rows gain from fuller threads.
    registers = _ROW_REGISTERS * (1 if length <= _ROW_REGISTERS * _THREADS else 2)
    most_held = max(min(registers // (vector * _registers_each(problem)), 16), 1)
    # Fewer than 8 lanes would read less than a cache line together.
    sharers = max(power_of_two(ceil_div(vectors, most_held)), min(power_of_two(vectors), 8))
    cluster = min(max(sharers // _THREADS, 1), _LARGEST_CLUSTER) if context.has_clusters else 1
    lanes = sharers // cluster
    if lanes > _MOST_THREADS or lanes * registers > _REGISTERS_FOR_DATA:
        return None
    threads = max(_THREADS, lanes)
    held = ceil_div(vectors, sharers)
    return Kernel(
        file="softmax_rows",
        settings={
            **_settings(problem),
            "VECTOR": vector,
            "HELD": held if held <= 4 else pad_up(held, 4),
            "LANES": lanes,
            "CLUSTER": cluster,
        },
        sizes={"rows": rows, "length": length},
        operands=problem.operands,
        blocks=ceil_div(rows, threads // lanes) * cluster,
        threads=threads,
        cluster=cluster,
    )


def columns_kernel(problem: SoftmaxProblem) -> Kernel | None:
    """Give each thread whole columns if they are short, and else share them within a block."""
    outer, length, inner = problem.x.shape
    room = _COLUMN_REGISTERS // _registers_each(problem)
    lanes = power_of_two(ceil_div(length, min(room, 32)))
    if lanes > 32:
        return None
    threads = 128 if lanes <= 4 else _THREADS
    held = pad_up(ceil_div(length, lanes), 4 if length > 2 else 2)
    most = min(WIDEST_ACCESS // problem.x.dtype.itemsize, power_of_two(room // held + 1) // 2)
    vector = _vector_width(problem, inner, max(most, 1))
    vectors = outer * inner // vector
    return Kernel(
        file="softmax_columns",
        settings={**_settings(problem), "VECTOR": vector, "HELD": held, "LANES": lanes},
        sizes={"vectors": vectors, "length": length, "inner": divisor(inner)},
        operands=problem.operands,
        blocks=ceil_div(vectors, threads // lanes),
        threads=threads,
    )


def streaming_kernel(
    problem: SoftmaxProblem, shares: int, *, summarise: bool, finish: bool
) -> Kernel:
    """Describe one or both passes over columns that are each cut into `shares`."""
    outer, length, inner = problem.x.shape
    width = _streamed_width(problem)
    groups = ceil_div(inner, width)
    return Kernel(
        file="softmax_streaming",
        settings={**_settings(problem), "WIDTH": width, "SUMMARISE": summarise, "FINISH": finish},
        sizes={
            "length": length,
            "inner": inner,
            "share": pad_up(ceil_div(length, shares), 64),
            "shares": divisor(shares),
            "column_groups": divisor(groups),
        },
        operands=problem.operands,
        blocks=outer * groups * shares,
        threads=_THREADS,
        takes_workspace=True,
    )


def _build_split(context: CudaContext, problem: SoftmaxProblem, shares: int) -> Run:
    summarise = streaming_kernel(problem, shares, summarise=True, finish=False)
    finish = streaming_kernel(problem, shares, summarise=False, finish=True)
    return build_in_turn(context, [summarise, finish])


def _settings(problem: SoftmaxProblem) -> dict[str, object]:
    return {"T": problem.x.dtype.name, "LOG": problem.log, "BACKWARD": problem.dy is not None}


def _sum_bytes(problem: SoftmaxProblem) -> int:
    return max(int(problem.x.dtype.itemsize), 4)


def _registers_each(problem: SoftmaxProblem) -> int:
    return _sum_bytes(problem) // 4 * (1 if problem.dy is None else 2)


def _streamed_width(problem: SoftmaxProblem) -> int:
    inner = problem.x.shape[2]
    return 1 if inner == 1 else 4 if inner < 16 else 32


def _vector_width(problem: SoftmaxProblem, run: int, most: int) -> int:
    alignment = min(spec.alignment for spec in problem.operands if spec)
    while run % most or most * problem.x.dtype.itemsize > alignment:
        most //= 2
    return most
