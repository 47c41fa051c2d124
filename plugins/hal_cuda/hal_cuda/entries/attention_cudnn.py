"""Attention as the graph of operations that cuDNN recognises and fuses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from hal_core.contract import (
    AttentionProblem,
    BackendError,
    BackendUnavailableError,
    Buffer,
    Entry,
    Run,
    UnsupportedError,
    dense_strides,
)
from hal_cuda.bindings import cudnn
from hal_cuda.bindings.cudnn import (
    Attribute,
    Descriptor,
    Heuristics,
    Kind,
    Note,
    Pointwise,
    Reduction,
)
from hal_cuda.entries.cudnn_graph import FIRST_VIRTUAL_ID, OperationGraph, pointwise, tensor

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

# Below our own kernel, since cuDNN compiles for each shape.
_RANK = 30
# Only a compiled plan knows its need, so a plan that needs more than this is refused.
_WORKSPACE_BYTES = 1 << 16
_OLDEST_VERSION = 91100  # Some releases before it have faults in attention.
_LARGEST_SIZE = 128
_FLOAT32 = cudnn.DATA_TYPES["float32"]


def entries(context: CudaContext, problem: AttentionProblem) -> Iterator[Entry]:
    """Offer cuDNN for aligned half-precision rows, where every query sees a key."""
    (_, _, length, depth), (_, _, keys, width) = problem.q.shape, problem.v.shape
    if (
        problem.mask is None
        and keys > 1
        and problem.scale > 0
        and problem.diagonal in (None, 0, max(keys - length, 0))
        and max(depth, width) <= _LARGEST_SIZE
        and all(min(spec.strides) > 0 for spec in problem.operands if spec)
    ):
        build = partial(_build, context, problem)
        yield Entry(name="cudnn", rank=_RANK, workspace_bytes=_WORKSPACE_BYTES, build=build)


def _build(context: CudaContext, problem: AttentionProblem) -> Run:
    try:
        if cudnn.version() < _OLDEST_VERSION:
            raise UnsupportedError("attention needs cuDNN 9.11 or newer")
        with context.planning:
            parts = _Parts(problem)
            execute = _first_engine(OperationGraph(context, parts.ids, parts.operations))
    except (BackendError, BackendUnavailableError) as error:
        context.raise_if_lost("cudnnBackendFinalize")
        raise UnsupportedError(str(error)) from error
    numbers = [Buffer(handle=n, address=ctypes.addressof(n)) for n in parts.numbers]
    return lambda stream, buffers, workspace: execute(stream, (*buffers, *numbers), workspace)


def _first_engine(graph: OperationGraph) -> Run:
    refusal = "cuDNN has no engine for it"
    for engine in graph.engines(Heuristics.MODE_A):
        try:
            if engine.has(Note.NONDETERMINISTIC, Note.REDUCED_PRECISION_REDUCTION):
                continue
            if engine.workspace_bytes() <= _WORKSPACE_BYTES:
                return engine.build()
            refusal = f"cuDNN's engine asks for {engine.workspace_bytes()} bytes of workspace"
        except UnsupportedError as error:
            refusal = str(error)
    raise UnsupportedError(refusal)


class _Parts:
    """The operations, and the numbers on the host that follow the problem's buffers."""

    def __init__(self, problem: AttentionProblem) -> None:
        self.operations: list[Descriptor] = []
        self.numbers: list[Any] = []
        self.ids = [place for place, spec in enumerate(problem.operands) if spec]
        self._first_number = len(problem.operands)
        length, keys = problem.q.shape[2], problem.k.shape[2]
        self._scores = (*problem.q.shape[:3], keys)
        specs = problem.q, problem.k.permuted((0, 1, 3, 2)), problem.v, problem.y
        q, k, v, y = (
            tensor(place, spec.dtype.name, spec.shape, spec.strides)
            for place, spec in zip(self.ids, specs, strict=True)
        )
        scores = self._multiply(q, k, self._virtual())
        scores = self._apply(Pointwise.MULTIPLY, scores, self._number(float(problem.scale)))
        if problem.diagonal is not None:
            whole = partial(self._apply, dtype="int32")
            row, column = (whole(Pointwise.INDEX, scores, axis=axis) for axis in (2, 3))
            if problem.diagonal:
                row = whole(Pointwise.ADD, row, self._number(keys))
                row = whole(Pointwise.SUBTRACT, row, self._number(length))
            seen = self._apply(Pointwise.GREATER_EQUAL, row, column, dtype="bool")
            scores = self._apply(Pointwise.SELECT, scores, self._number(-math.inf), seen)
        top = self._reduce(Reduction.MAX, scores)
        weights = self._apply(Pointwise.EXP, self._apply(Pointwise.SUBTRACT, scores, top))
        total = self._reduce(Reduction.SUM, weights)
        # Nothing reads this logarithm, but it is part of the pattern.
        logarithm = self._apply(Pointwise.LOG, total, per_row=True)
        self._apply(Pointwise.ADD, top, logarithm, per_row=True)
        shares = self._virtual(problem.q.dtype.name)
        self.operations.append(pointwise(Pointwise.DIVIDE, [weights, total], shares, "float32"))
        self._multiply(shares, v, y)

    def _virtual(self, dtype: str = "float32", per_row: bool = False) -> Descriptor:
        """Return a tensor for the next operation's result."""
        shape = (*self._scores[:3], 1) if per_row else self._scores
        return tensor(FIRST_VIRTUAL_ID + len(self.operations), dtype, shape, dense_strides(shape))

    def _number(self, value: Any) -> Descriptor:
        is_whole = isinstance(value, int)
        self.ids.append(self._first_number + len(self.numbers))
        self.numbers.append(ctypes.c_int32(value) if is_whole else ctypes.c_float(value))
        ones = (1,) * 4
        return tensor(self.ids[-1], "int32" if is_whole else "float32", ones, ones, on_host=True)

    def _apply(
        self,
        mode: Pointwise,
        *operands: Descriptor,
        dtype: str = "float32",
        axis: int | None = None,
        per_row: bool = False,
    ) -> Descriptor:
        result = self._virtual(dtype, per_row)
        self.operations.append(pointwise(mode, operands, result, dtype, axis))
        return result

    def _multiply(self, a: Descriptor, b: Descriptor, result: Descriptor) -> Descriptor:
        settings = Descriptor(Kind.MATMUL, {Attribute.MATMUL_PRECISION: _FLOAT32})
        attributes = {
            Attribute.MATMUL_A: a,
            Attribute.MATMUL_B: b,
            Attribute.MATMUL_C: result,
            Attribute.MATMUL_SETTINGS: settings,
        }
        self.operations.append(Descriptor(Kind.MATMUL_OPERATION, attributes))
        return result

    def _reduce(self, operator: Reduction, x: Descriptor) -> Descriptor:
        result = self._virtual(per_row=True)
        settings = {Attribute.REDUCTION_OPERATOR: operator, Attribute.REDUCTION_PRECISION: _FLOAT32}
        attributes = {
            Attribute.REDUCTION_X: x,
            Attribute.REDUCTION_Y: result,
            Attribute.REDUCTION_SETTINGS: Descriptor(Kind.REDUCTION, settings),
        }
        self.operations.append(Descriptor(Kind.REDUCTION_OPERATION, attributes))
        return result
