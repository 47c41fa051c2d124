"""Tries an engine of cuDNN before its first use, since its notes do not tell all that it does."""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import (
    BackendError,
    Buffer,
    ConvProblem,
    Direction,
    Entry,
    Run,
    UnsupportedError,
    cached_code,
    pad_up,
)
from hal_cuda.bindings import cudnn, driver
from hal_cuda.bindings.cudnn import Heuristics
from hal_cuda.entries import known_answers
from hal_cuda.entries.cudnn_graph import Engine, Graph
from hal_cuda.entries.known_answers import Findings

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext
    from hal_cuda.streams import CudaStream

_FORMAT = 2
"""Of the stored findings. Raise it when they, or the way that they are found, change."""
_ALIGNMENT = 256
_NAN_BYTE = 0xFF


class _NotTakenError(Exception):
    """The engine refuses a sample. This is not stored, since its cause may pass."""


def build_checked(engine: Engine[Graph], entry: Entry) -> Run:
    """Build an engine, or raise UnsupportedError unless it is seen to keep our promises."""
    context, problem = engine.graph.context, engine.graph.problem
    card = context.info.name, context.capability, context.multiprocessors
    key = _FORMAT, card, cudnn.version(), entry.name
    for sample in known_answers.samples(problem, engine.graph.order):
        try:
            stored = cached_code("cudnn", (*key, sample), partial(_examine, engine, sample))
        except _NotTakenError:
            continue
        findings = Findings(*json.loads(stored))
        if reason := known_answers.broken_promise(entry, problem.options, findings):
            raise UnsupportedError(f"it failed a known-answer check: {reason}")
        return engine.build()
    raise UnsupportedError("it takes no problem that is small enough for a known-answer check")


def _examine(engine: Engine[Graph], sample: ConvProblem) -> bytes:
    """Return the findings as JSON."""
    context = engine.graph.context
    with _beside_captures():
        with context.planning:
            twin = _twin(engine, sample)
        run, workspace_bytes = twin.build(), twin.workspace_bytes()
        solve = partial(_solve, context, sample, engine.graph.order, run, workspace_bytes)
        return json.dumps(known_answers.examine(sample, solve)).encode()


def _twin(engine: Engine[Graph], sample: ConvProblem) -> Engine[Graph]:
    """Plan the same engine for the sample, with the same knobs if they suit it."""
    context = engine.graph.context
    with contextlib.suppress(BackendError):
        graph = Graph(context, sample, engine.graph.order)
        with contextlib.suppress(BackendError, UnsupportedError):
            return _planned(engine.on(graph))
        # A weight gradient's knobs say how its long sums are split, so no others speak for them.
        if sample.direction is not Direction.BACKWARD_WEIGHTS:
            for other in graph.engines(Heuristics.MODE_A):
                if (other.index, other.notes) == (engine.index, engine.notes):
                    with contextlib.suppress(UnsupportedError):
                        return _planned(other)
    context.raise_if_lost("cudnnBackendFinalize")
    raise _NotTakenError


def _planned(engine: Engine[Graph]) -> Engine[Graph]:
    engine.workspace_bytes()
    return engine


def _solve(
    context: CudaContext,
    sample: ConvProblem,
    order: Sequence[int],
    run: Run,
    workspace_bytes: int,
    inputs: Sequence[Any],
) -> Any:
    """Run on a stream of its own, so that it neither waits for queued work nor is captured."""
    output = sample.operands[-1]
    assert output is not None
    result = np.empty([output.shape[axis] for axis in order], output.dtype)
    arrays = [
        array if array is None or array.ndim == 1 else array.transpose(order).copy()
        for array in inputs
    ]
    sizes = [0 if array is None else array.nbytes for array in (*arrays, result)]
    starts = np.cumsum([0, *(pad_up(size, _ALIGNMENT) for size in sizes)]).tolist()
    with _scratch(context, starts[-1] + workspace_bytes) as (stream, memory):
        *buffers, workspace = map(memory.at, starts)
        for buffer, array in zip(buffers, arrays, strict=False):
            if array is not None:
                stream.copy_to_device(buffer, array.ctypes.data, array.nbytes)
        stream.fill(buffers[-1], _NAN_BYTE, result.nbytes)
        run(stream, buffers, workspace)
        stream.copy_to_host(result.ctypes.data, buffers[-1], result.nbytes)
    return result.transpose(np.argsort(order))


@contextlib.contextmanager
def _scratch(context: CudaContext, nbytes: int) -> Iterator[tuple[CudaStream, Buffer]]:
    """Lend a stream and memory, and wait for that stream at the end."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(contextlib.closing(context.create_stream(0)))
        stack.callback(driver.call, "cuStreamSynchronize", stream.pointer)
        address, size = ctypes.c_uint64(), ctypes.c_size_t(nbytes)
        # A plain free waits for the whole device.
        if context.attribute(driver.DeviceAttribute.MEMORY_POOLS):
            driver.call("cuMemAllocAsync", ctypes.byref(address), size, stream.pointer)
            stack.callback(driver.call, "cuMemFreeAsync", address, stream.pointer)
        else:
            driver.call("cuMemAlloc_v2", ctypes.byref(address), size)
            stack.callback(context.discard, partial(driver.call, "cuMemFree_v2"), address)
        yield stream, Buffer(handle=address.value, address=address.value)


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """PyTorch captures in a mode in which any thread's wait spoils it, unless that one opts out."""
    mode = ctypes.c_int(driver.CAPTURE_MODE_RELAXED)
    driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
