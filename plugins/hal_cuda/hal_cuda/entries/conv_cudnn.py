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
    UnsupportedError,
    channels_last_order,
    dense_strides,
)
from hal_cuda.bindings.cudnn import Heuristics, Note
from hal_cuda.entries.cudnn_graph import Engine, Graph
from hal_cuda.entries.elementwise import weight_packing, with_epilogue
from hal_cuda.entries.vendor import FIRST_CHOICE

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_FUSED_ACTIVATIONS = (None, Activation.RELU, Activation.RELU6)
_ENGINES_BY_DEFAULT = 3
_ENGINES_TO_TUNE = 10
_LARGEST_SIZE = 2**31 - 1


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer cuDNN's engines for operands that are dense in one layout."""
    order = _common_order(problem)
    if order is None or max(*problem.x.shape, *problem.y.shape) > _LARGEST_SIZE:
        return
    packing = None
    if problem.flip or not problem.w.is_dense(order):
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return
        packing = weight_packing(context, problem.w, order, problem.flip)
        strides = dense_strides(problem.w.shape, order)
        problem = replace(problem, w=replace(problem.w, strides=strides, alignment=MAX_ALIGNMENT))
    problem = replace(problem, padding=_even_padding(problem))
    bare = replace(problem, bias=None, residual=None, activation=None)
    with context.planning:
        found = []
        if problem.activation in _FUSED_ACTIVATIONS and (
            problem.residual is None or problem.residual.is_dense(order)
        ):
            found = _offer(context, problem, order)
        if not found and problem != bare:
            found = [_then_epilogue(context, problem, e) for e in _offer(context, bare, order)]
    for place, entry in enumerate(found):
        yield replace(entry, rank=FIRST_CHOICE - place, packing=packing)


def _offer(context: CudaContext, problem: ConvProblem, order: Sequence[int]) -> list[Entry]:
    """Plan the heuristics' best engines that the options allow."""
    options = problem.options
    most = _ENGINES_TO_TUNE if options.tune or options.entry else _ENGINES_BY_DEFAULT
    most = _ENGINES_TO_TUNE
    limit = options.workspace_limit
    found: dict[str, Entry] = {}
    for engine in _engines(context, problem, order):
        if engine.compiles or engine.has(
            Note.DOWN_CONVERT_INPUTS, Note.REDUCED_PRECISION_REDUCTION
        ):
            continue
        entry = Entry(
            name=engine.name(),
            build=engine.build,
            deterministic=not engine.has(Note.NONDETERMINISTIC),
            reduced_precision=problem.x.dtype.name == "float32" and engine.has(Note.TENSOR_CORE),
            transform=engine.has(Note.FFT, Note.WINOGRAD),
        )
        if (
            entry.name in found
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


def _engines(context: CudaContext, problem: ConvProblem, order: Sequence[int]) -> Iterator[Engine]:
    try:
        graph = Graph(context, problem, order)
    except BackendError:
        context.raise_if_lost("cudnnBackendFinalize")
        return
    for mode in (Heuristics.MODE_A, Heuristics.FALLBACK):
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


def _even_padding(problem: ConvProblem) -> tuple[tuple[int, int], ...]:
    """Make the padding symmetric wherever that gives the same windows: more engines take it."""
    padding = []
    for axis, (before, after) in enumerate(problem.padding):
        reach = (problem.w.shape[2 + axis] - 1) * problem.dilation[axis] + 1
        outputs = (problem.x.shape[2 + axis] + 2 * before - reach) // problem.stride[axis] + 1
        padding.append((before, before if outputs == problem.y.shape[2 + axis] else after))
    return tuple(padding)
