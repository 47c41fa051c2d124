"""cuDNN's operation graphs, that of a convolution, and engines and their plans."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from hal_core.contract import (
    BackendError,
    BoundedCache,
    ConvProblem,
    Direction,
    Run,
    TensorSpec,
    UnsupportedError,
    dense_strides,
)
from hal_cuda.bindings import cudnn
from hal_cuda.bindings.cudnn import Attribute, Descriptor, Heuristics, Kind, Note, Pointwise

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

FIRST_VIRTUAL_ID = 100

_FIRST_CONFIGS, _MOST_CONFIGS = 2, 128
_MOST_KNOBS = 16
_REMEMBERED_PACKS = 32
_USEFUL_ALIGNMENT = 16

AnyGraph = TypeVar("AnyGraph", bound="OperationGraph")


class OperationGraph:
    """Operations on tensors, whose `ids` are their places among a `run`'s buffers."""

    def __init__(self, context: CudaContext, ids: list[int], operations: list[Descriptor]) -> None:
        self.context, self.ids = context, ids
        self.descriptor = Descriptor(
            Kind.GRAPH,
            {
                Attribute.GRAPH_OPERATIONS: operations,
                Attribute.GRAPH_HANDLE: planning_handle(context),
            },
        )

    def engines(self, mode: Heuristics) -> Iterator[Engine[Self]]:
        """Yield what one of cuDNN's heuristics proposes, best first."""
        heuristics = Descriptor(
            Kind.HEURISTICS,
            {Attribute.HEURISTICS_GRAPH: self.descriptor, Attribute.HEURISTICS_MODE: mode},
        )
        ask = partial(heuristics.children, Attribute.HEURISTICS_RESULTS, Kind.ENGINE_CONFIG)
        # The whole list takes milliseconds, and its head is usually enough.
        head = ask(_FIRST_CONFIGS)
        yield from (Engine(self, config) for config in head)
        if len(head) == _FIRST_CONFIGS:
            yield from (Engine(self, config) for config in ask(_MOST_CONFIGS)[len(head) :])


class Graph(OperationGraph):
    """The graph of a convolution whose operands are all dense in `order`."""

    def __init__(self, context: CudaContext, problem: ConvProblem, order: Sequence[int]) -> None:
        self.problem, self.order = problem, order
        self._precision = "float64" if problem.x.dtype.name == "float64" else "float32"
        self._virtual_ids = itertools.count(FIRST_VIRTUAL_ID)
        ids = [place for place, spec in enumerate(problem.operands) if spec]
        super().__init__(context, ids, self._operations())

    def _operations(self) -> list[Descriptor]:
        problem = self.problem
        operands = [self._tensor(s, i) if s else None for i, s in enumerate(problem.operands)]
        if problem.direction is Direction.BACKWARD_DATA:
            return [self._convolution(x=operands[2], w=operands[1], y=operands[0])]
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            return [self._convolution(x=operands[0], w=operands[2], y=operands[1])]
        x, w, bias, residual, y = operands
        # In this order, which is the pattern of cuDNN's precompiled fused kernels.
        steps: list[tuple[Pointwise, Descriptor | None]]
        steps = [(Pointwise.ADD, other) for other in (residual, bias) if other]
        if problem.activation:
            steps.append((Pointwise.RELU, None))
        results = [*(self._tensor(problem.y, None) for _ in steps), y]
        operations = [self._convolution(x=x, w=w, y=results[0])]
        for (mode, other), source, result in zip(steps, results, results[1:], strict=False):
            operations.append(pointwise(mode, [source, other], result, self._precision))
        return operations

    def _tensor(self, spec: TensorSpec, place: int | None) -> Descriptor:
        shape = spec.shape
        if spec.ndim == 1:
            shape = (1, spec.size, *[1] * len(self.problem.stride))
        return tensor(
            next(self._virtual_ids) if place is None else place,
            self._precision if place is None else spec.dtype.name,
            shape,
            dense_strides(shape, self.order),
            alignment=min(spec.alignment, _USEFUL_ALIGNMENT),
        )

    def _convolution(self, *, x: Any, w: Any, y: Any) -> Descriptor:
        problem = self.problem
        geometry = Descriptor(
            Kind.CONVOLUTION,
            {
                Attribute.CONVOLUTION_PRECISION: cudnn.DATA_TYPES[self._precision],
                Attribute.CONVOLUTION_MODE: cudnn.CROSS_CORRELATION,
                Attribute.CONVOLUTION_AXES: len(problem.stride),
                Attribute.CONVOLUTION_PADDING_BEFORE: [before for before, _ in problem.padding],
                Attribute.CONVOLUTION_PADDING_AFTER: [after for _, after in problem.padding],
                Attribute.CONVOLUTION_DILATIONS: problem.dilation,
                Attribute.CONVOLUTION_STRIDES: problem.stride,
            },
        )
        number = float if problem.x.dtype.name == "float64" else ctypes.c_float
        values = {"X": x, "W": w, "Y": y, "CONVOLUTION": geometry}
        values |= {"ALPHA": number(1), "BETA": number(0)}
        direction = problem.direction.name
        attributes = {Attribute[f"{direction}_{name}"]: value for name, value in values.items()}
        return Descriptor(Kind[direction], attributes)


def tensor(
    number: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    *,
    alignment: int = _USEFUL_ALIGNMENT,
    on_host: bool = False,
) -> Descriptor:
    """Describe a tensor. From FIRST_VIRTUAL_ID on, it only joins operations and has no memory."""
    return Descriptor(
        Kind.TENSOR,
        {
            Attribute.TENSOR_TYPE: cudnn.DATA_TYPES[dtype],
            Attribute.TENSOR_SHAPE: shape,
            Attribute.TENSOR_STRIDES: strides,
            Attribute.TENSOR_ID: number,
            Attribute.TENSOR_ALIGNMENT: alignment,
            Attribute.TENSOR_IS_VIRTUAL: number >= FIRST_VIRTUAL_ID,
            Attribute.TENSOR_IS_BY_VALUE: on_host,
        },
    )


def pointwise(
    mode: Pointwise,
    operands: Sequence[Descriptor | None],
    result: Descriptor | None,
    precision: str,
    axis: int | None = None,
) -> Descriptor:
    """Describe an operation on each element of up to three tensors."""
    settings: dict[Attribute, Any] = {
        Attribute.POINTWISE_MODE: mode,
        Attribute.POINTWISE_PRECISION: cudnn.DATA_TYPES[precision],
    }
    if mode is Pointwise.RELU:
        settings[Attribute.POINTWISE_NAN_PROPAGATION] = cudnn.PROPAGATE_NAN
    if axis is not None:
        settings[Attribute.POINTWISE_AXIS] = axis
    roles = Attribute.OPERATION_X, Attribute.OPERATION_B, Attribute.OPERATION_T
    return Descriptor(
        Kind.POINTWISE_OPERATION,
        {
            Attribute.OPERATION_POINTWISE: Descriptor(Kind.POINTWISE, settings),
            Attribute.OPERATION_Y: result,
            **{role: operand for role, operand in zip(roles, operands, strict=False) if operand},
        },
    )


class Engine(Generic[AnyGraph]):
    """One engine with one setting of its knobs."""

    def __init__(self, graph: AnyGraph, config: Descriptor) -> None:
        self.graph, self._config = graph, config
        self._plan: Descriptor | None = None
        (engine,) = config.children(Attribute.CONFIG_ENGINE, Kind.ENGINE, 1)
        (self.index,) = engine.numbers(Attribute.ENGINE_INDEX)
        self.notes = frozenset(engine.numbers(Attribute.ENGINE_NUMERICAL_NOTES))
        behaviour = engine.numbers(Attribute.ENGINE_BEHAVIOR_NOTES)
        self.compiles = cudnn.BEHAVIOR_RUNTIME_COMPILATION in behaviour
        """Making its plan runs a compiler, for about a second."""

    def name(self) -> str:
        """Return a name that is the same in every process with this cuDNN."""
        return f"cudnn_e{self.index}" + "".join(
            f"_k{knob}v{value}" for knob, value in self._knobs()
        )

    def on(self, graph: AnyGraph) -> Engine[AnyGraph]:
        """Return this engine and its knobs for a like graph, or raise BackendError."""
        engine = {Attribute.ENGINE_GRAPH: graph.descriptor, Attribute.ENGINE_INDEX: self.index}
        config: dict[Attribute, Any] = {Attribute.CONFIG_ENGINE: Descriptor(Kind.ENGINE, engine)}
        if knobs := self._knobs():
            config[Attribute.CONFIG_KNOBS] = [
                Descriptor(
                    Kind.KNOB_CHOICE, {Attribute.KNOB_TYPE: knob, Attribute.KNOB_VALUE: value}
                )
                for knob, value in knobs
            ]
        return Engine(graph, Descriptor(Kind.ENGINE_CONFIG, config))

    def has(self, *notes: Note) -> bool:
        """Say whether it has any of these numerical notes."""
        return not self.notes.isdisjoint(notes)

    def workspace_bytes(self) -> int:
        """Make the plan, which alone shows that the engine works; may raise UnsupportedError."""
        return self._finished_plan().numbers(Attribute.PLAN_WORKSPACE_BYTES)[0]

    def build(self) -> Run:
        """Return a `run` of the problem's buffers."""
        context, ids, plan = self.graph.context, self.graph.ids, self._finished_plan()
        execute = cudnn.library().cudnnBackendExecute
        # A pack takes six calls to make, and the pool hands out the same addresses again.
        packs: BoundedCache[tuple[int, ...], Descriptor] = BoundedCache(_REMEMBERED_PACKS)
        lock = threading.Lock()  # not every engine's plan may be run by two threads at once

        def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            scratch = 0 if workspace is None else workspace.address
            addresses = (scratch, *[buffers[place].address for place in ids])
            pack = packs.get(addresses) or packs.put(addresses, _variant_pack(ids, addresses))
            handle = stream.cudnn_handle or stream.attach_cudnn()
            with lock:
                status = execute(handle, plan.handle, pack.handle)
            if status:
                failure = cudnn.error("cudnnBackendExecute", status)
                context.raise_if_lost("cudnnBackendExecute")
                raise failure

        return run

    def _knobs(self) -> list[tuple[int, ...]]:
        return sorted(
            (*knob.numbers(Attribute.KNOB_TYPE), *knob.numbers(Attribute.KNOB_VALUE))
            for knob in self._config.children(Attribute.CONFIG_KNOBS, Kind.KNOB_CHOICE, _MOST_KNOBS)
        )

    def _finished_plan(self) -> Descriptor:
        context = self.graph.context
        with context.planning:
            if self._plan is None:
                handle = planning_handle(context)
                attributes = {Attribute.PLAN_HANDLE: handle, Attribute.PLAN_CONFIG: self._config}
                try:
                    self._plan = Descriptor(Kind.PLAN, attributes)
                except BackendError as error:
                    context.raise_if_lost("cudnnBackendFinalize")
                    raise UnsupportedError(f"cuDNN's engine {self.index}: {error}") from error
            return self._plan


@cache
def planning_handle(context: CudaContext) -> ctypes.c_void_p:
    """Return the handle that makes plans, under `context.planning`. It runs none."""
    return cudnn.create_handle()


def _variant_pack(ids: list[int], addresses: tuple[int, ...]) -> Descriptor:
    return Descriptor(
        Kind.VARIANT_PACK,
        {
            Attribute.PACK_IDS: ids,
            Attribute.PACK_POINTERS: addresses[1:],
            Attribute.PACK_WORKSPACE: addresses[0],
        },
    )
