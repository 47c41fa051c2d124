"""Convolution through cuDNN: which of its engines are offered, and with what traits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import (
    MAX_ALIGNMENT,
    Activation,
    BackendError,
    ConvProblem,
    Direction,
    Entry,
    Run,
    TensorSpec,
    UnsupportedError,
    channels_last_order,
    dense_strides,
)
from hal_cuda.bindings.cudnn import Heuristics, Note
from hal_cuda.entries.cudnn_check import build_checked
from hal_cuda.entries.cudnn_graph import Engine, Graph
from hal_cuda.entries.elementwise import weight_packing, with_epilogue
from hal_cuda.entries.vendor import FIRST_CHOICE, UNFUSED, deferred

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_MOST_ENGINES = 10
_MOST_BESIDE_FUSED = 2
_LARGEST_SIZE = 2**31 - 1
# Some engines accept a smaller alignment, and then fault.
_ALIGNMENT = 16
_NARROW = Note.DOWN_CONVERT_INPUTS, Note.REDUCED_PRECISION_REDUCTION
_GENERIC_ENGINE = 0  # of a fused graph: hundreds of times slower than a separate epilogue


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer cuDNN's engines for aligned operands that are dense in one layout."""
    order = _common_order(problem)
    if order is None or not _is_safe(problem):
        return
    packing = None
    if problem.flip or not _is_ready(problem.w, order):
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return
        packing = weight_packing(context, problem.w, order, problem.flip)
        strides = dense_strides(problem.w.shape, order)
        problem = replace(problem, w=replace(problem.w, strides=strides, alignment=MAX_ALIGNMENT))
    problem = replace(problem, padding=tuple((before, before) for before, _ in problem.padding))
    bare = replace(problem, bias=None, residual=None, activation=None)
    is_whole = problem == bare or _can_fuse(problem, order)

    def planned(most: int) -> list[Entry]:
        with context.planning:
            whole = _offer(context, problem, order, most, fused=problem != bare) if is_whole else []
            unfused = []
            if problem != bare and not len(whole) == most == 1:
                found = _offer(context, bare, order, _MOST_BESIDE_FUSED if len(whole) > 2 else most)
                unfused = [_then_epilogue(context, problem, entry) for entry in found]
        return [
            replace(entry, rank=rank - place, packing=packing)
            for rank, found in ((FIRST_CHOICE, whole), (UNFUSED, unfused))
            for place, entry in enumerate(found)
        ]

    def first_then_others() -> Iterator[Entry]:
        # Each engine's plan takes milliseconds to make, and the first is nearly always used.
        for first in planned(1):
            yield first
            yield deferred(first.rank - 1, lambda: planned(_MOST_ENGINES)[1:])

    yield deferred(FIRST_CHOICE if is_whole else UNFUSED, first_then_others)


def _offer(
    context: CudaContext,
    problem: ConvProblem,
    order: Sequence[int],
    most: int,
    *,
    fused: bool = False,
) -> list[Entry]:
    """Plan the heuristics' best engines that the options allow."""
    options, limit = problem.options, problem.options.workspace_limit
    found: dict[str, Entry] = {}
    for engine in _engines(context, problem, order, fused):
        if engine.compiles or engine.has(*_NARROW):
            continue
        entry = _describe(problem, engine)
        if (
            entry.name in found
            or (fused and engine.index == _GENERIC_ENGINE)
            or (fused and problem.groups > 1 and not engine.has(Note.TENSOR_CORE))
            or (entry.reduced_precision and not options.allow_tf32)
            or (entry.transform and options.direct_only)
            or (options.deterministic and not entry.deterministic)
        ):
            continue
        try:
            workspace_bytes = engine.workspace_bytes()
        except UnsupportedError:
            continue
        if limit is None or workspace_bytes <= limit:
            found[entry.name] = replace(entry, workspace_bytes=workspace_bytes)
        if len(found) == most:
            break
    return list(found.values())


def _describe(problem: ConvProblem, engine: Engine[Graph]) -> Entry:
    tensor_cores = engine.has(Note.TENSOR_CORE)
    declared = Entry(
        name=engine.name(),
        build=engine.build,
        deterministic=not engine.has(Note.NONDETERMINISTIC),
        reduced_precision=tensor_cores and problem.x.dtype.name == "float32",
        # Tensor cores take several groups as one block-diagonal product, so NaN crosses them.
        transform=engine.has(Note.FFT, Note.WINOGRAD) or (tensor_cores and problem.groups > 1),
    )
    # Checked only when it is built, since running an engine loads its kernels.
    return replace(declared, build=partial(build_checked, engine, declared))


def _engines(
    context: CudaContext, problem: ConvProblem, order: Sequence[int], fused: bool
) -> Iterator[Engine[Graph]]:
    try:
        graph = Graph(context, problem, order)
    except BackendError:
        context.raise_if_lost("cudnnBackendFinalize")
        return
    for mode in (Heuristics.MODE_A,) if fused else (Heuristics.MODE_A, Heuristics.FALLBACK):
        try:
            yield from graph.engines(mode)
        except BackendError:  # this is how a heuristic says that it has nothing
            context.raise_if_lost("cudnnBackendFinalize")


def _then_epilogue(context: CudaContext, problem: ConvProblem, entry: Entry) -> Entry:
    def build_bare() -> Run:
        run = entry.build()
        return lambda stream, buffers, workspace: run(
            stream, (buffers[0], buffers[1], None, None, buffers[2]), workspace
        )

    build = partial(
        with_epilogue,
        context,
        build_bare,
        problem.y,
        bias=problem.bias,
        bias_axis=1,
        residual=problem.residual,
        activation=problem.activation,
    )
    return replace(entry, name=f"{entry.name}_then_epilogue", build=build)


def _common_order(problem: ConvProblem) -> tuple[int, ...] | None:
    """Return a layout that x and y share; if they fit both, one that w has too."""
    ndim = problem.x.ndim
    orders = [
        order
        for order in (channels_last_order(ndim), tuple(range(ndim)))
        if problem.x.is_dense(order) and problem.y.is_dense(order)
    ]
    return max(orders, key=problem.w.is_dense, default=None)


def _is_ready(spec: TensorSpec, order: Sequence[int]) -> bool:
    return spec.is_dense(order) and spec.alignment >= _ALIGNMENT


def _can_fuse(problem: ConvProblem, order: Sequence[int]) -> bool:
    """Other epilogues have only engines that take seconds to compile."""
    # For these two the fused engines are up to ten times slower than a separate epilogue.
    depthwise = problem.groups > 1 and problem.w.shape[1] == 1
    transposing = problem.x.dtype.itemsize == 2 and order[-1] != 1
    return (
        not (depthwise or transposing)
        and problem.activation in (None, Activation.RELU)
        and (problem.bias is None or problem.bias.alignment >= _ALIGNMENT)
        and (problem.residual is None or _is_ready(problem.residual, order))
    )


def _is_safe(problem: ConvProblem) -> bool:
    x, y = problem.x, problem.y
    if min(x.alignment, y.alignment) < _ALIGNMENT or max(*x.shape, *y.shape) > _LARGEST_SIZE:
        return False
    # Some engines accept asymmetric padding and give wrong results, so it must be symmetric in
    # effect: the padding before, used on both sides, has to give the same windows.
    for axis, (before, _) in enumerate(problem.padding):
        reach = (problem.w.shape[2 + axis] - 1) * problem.dilation[axis] + 1
        outputs = (x.shape[2 + axis] + 2 * before - reach) // problem.stride[axis] + 1
        if outputs != y.shape[2 + axis]:
            return False
    return True
