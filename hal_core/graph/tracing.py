"""Running a function on tensors that have no memory, and noting what it does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hal_core.contract import ArgumentError, BoundedCache, Call, CaptureError, Problem
from hal_core.contract._arguments import read_array
from hal_core.contract._arrays import as_dtype
from hal_core.contract._functions import FUNCTIONS
from hal_core.contract.operations._windows import Axes
from hal_core.contract.operations.elementwise import ElementwiseProblem
from hal_core.contract.operations.map import MapProblem, describe_map
from hal_core.graph.formulas import Formula, formula_of, single
from hal_core.graph.graph import Graph, concatenation, new_map
from hal_core.graph.labels import LABEL
from hal_core.graph.nodes import INDEXING, Node, Number, Use, view
from hal_core.graph.strides import Sizes, dense_size, plain
from hal_core.ops.elementwise import copy
from hal_core.planning.dispatch import Operator, state_call
from hal_core.planning.options import SETTING
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import AccessRecord
from hal_core.runtime.interop.importing import as_array
from hal_core.runtime.tensors.layout import Layout, dense_layout, dense_like, layout_of
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

IMAGES = frozenset(["conv", "conv_backward_data", "conv_backward_weights", "quantized_conv"])
IMAGES |= {"max_pool", "avg_pool"}
"""The operations that are fastest with their channels last in memory."""

_QUANTISERS = ("quantize", "dequantize")


class Storage(AccessRecord):
    """The memory that a tensor and its views share, and the node that it holds for now."""

    __slots__ = ("is_blank", "layout", "node", "tracer")

    def __init__(self, tracer: Tracer, layout: Layout, node: Node) -> None:
        self.overlaps = ()
        self.tracer = tracer
        self.layout = layout
        self.node = node
        self.is_blank = False


class TracedView(View):
    """A view of a Storage. Whatever would touch its memory raises."""

    __slots__ = ("offset", "storage")

    def __init__(
        self, layout: Layout, storage: Storage, offset: int = 0, readonly: bool = False
    ) -> None:
        self.layout = layout
        self.storage = storage
        self.offset = offset
        self.readonly = readonly

    def __getattr__(self, name: str) -> NoReturn:
        if name not in View.__slots__:
            raise AttributeError(name)
        raise CaptureError(
            "This tensor is traced by hal.jit, so it has no values to read or to hand on. Return "
            "it from the function, in a tuple, list or dict, and use the result."
        )

    def anchor(self) -> tuple[AccessRecord, int]:
        return self.storage, (1 << 40) + self.offset * self.layout.spec.dtype.itemsize

    def part(self, shape: Sizes, strides: Sizes, offset: int = 0) -> View:
        spec = self.layout.spec
        layout = layout_of(self.layout.device, shape, strides, spec.dtype, spec.alignment)
        return TracedView(layout, self.storage, self.offset + offset, self.readonly)


class _Stated(NamedTuple):
    """What a call's checks have found."""

    outputs: list[Layout]
    parameters: dict[str, Any]
    function: str | None = None
    formula: Formula | None = None
    scalar: Number | None = None


_stated: BoundedCache[tuple[Any, ...], _Stated] = BoundedCache(4096)
_maps: BoundedCache[tuple[Any, ...], _Stated] = BoundedCache(1024)


class Tracer:
    """Turns calls into a graph's nodes. A write makes a new node, which its storage then holds."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._arguments: list[tuple[Node, Storage]] = []

    def argument(self, given: View) -> Tensor:
        """Return what stands for the next of the function's tensors."""
        node = Node("argument", dense_like(given.layout))
        node.source, node.index = len(self._arguments), len(self.graph.nodes)
        self.graph.nodes.append(node)
        storage = Storage(self, node.layout, node)
        self._arguments.append((node, storage))
        return Tensor(TracedView(node.layout, storage, readonly=given.readonly))

    def finish(self, results: Sequence[View]) -> tuple[list[Layout], list[int]]:
        """End the graph. Return how the results lie, and which arguments were written."""
        layouts = [dense_like(result.layout) for result in results]
        exits = [
            (number, self._read(result), layout)
            for number, (result, layout) in enumerate(
                zip(results, layouts, strict=True), len(self._arguments)
            )
        ]
        written = [(node, s) for node, s in self._arguments if s.node is not node and node.size]
        # Last, so that the results are taken before any argument is overwritten.
        exits += [(n.source, view(s.node, *n.whole[1:]), n.layout) for n, s in written]
        for number, use, layout in exits:
            if layout.nbytes:
                node = new_map("copy", [use], layout)
                node.kind, node.source, node.index = "exit", number, len(self.graph.nodes)
                node.options = SETTING.get().options
                self.graph.nodes.append(node)
        self._arguments = []  # Their storages lead back here.
        return layouts, [node.source for node, _ in written]

    def blank(self, layout: Layout, zeroed: bool) -> Tensor:
        tensor = self._new(layout, self.graph.zero(layout))
        tensor._view.storage.is_blank = not zeroed  # type: ignore[attr-defined]
        return tensor

    def from_array(self, device: DeviceState, source: Any, dtype: Any) -> Tensor:
        if type(source) is Tensor and source._view.layout.device is device:
            return copy(source, dtype)
        if type(source) is not np.ndarray:
            read = as_array if hasattr(source, "__dlpack__") else read_array
            source = read(source, "tensor: the array")
        elif source.flags.writeable:
            source = as_array(source, "tensor: the array")  # Work may still be writing it.
        dtype = as_dtype(source.dtype if dtype is None else dtype)
        node = self.graph.keep(self.graph.constants.array(device, source, dtype))
        return self._new(node.layout, node)

    def record(
        self, operator: Operator, inputs: tuple[Any, ...], parameters: Any, outs: Sequence[Tensor]
    ) -> Any:
        operation, name = operator.operation, operator.operation.name
        layouts = [None if x is None else x._view.layout for x in (*inputs, *outs)]
        text = repr(parameters) if parameters else ""  # 2 equals 2.0, but only one is an axis.
        key = operator, text, parameters, *layouts
        try:
            stated = _stated.get(key)
        except TypeError:
            _state(operator, layouts, parameters)  # Its own complaint is likely to be the clearer.
            raise ArgumentError(f"{name}: under hal.jit, {parameters} must be hashable.") from None
        stated = stated or _stated.put(key, _state_again(operator, layouts, parameters, text))
        if outs:
            operator.check_outs(inputs, outs)
        operands: list[Any] = [None if x is None else self._read(x._view) for x in inputs]
        outputs = stated.outputs
        layout = outputs[0]
        if not (layout.nbytes or any(x.nbytes for x in outputs)):
            nodes = [self.graph.zero(x) for x in outputs]
        elif stated.formula is not None:
            nodes = [self._map(name, stated, operands, layout)]
        elif name == "concat":
            nodes = [self._add(name, concatenation(operands, stated.parameters["axis"], layout))]
        else:
            node = Node(name, layout, operands, operation, stated.parameters)
            node.others = [Node("other", other, [node.whole]) for other in outputs[1:]]
            node.in_place = bool(outs) and operands[0] == self._read(view_of(outs[0]))
            added = self._add(name, node)
            if added is node:
                for other in node.others:
                    other.index = len(self.graph.nodes)
                    self.graph.nodes.append(other)
            nodes = [added, *added.others]
        if not outs and len(nodes) == 1:
            return self._new(layout, nodes[0])
        for out, node, layout in zip(outs, nodes, outputs, strict=False):
            self._write(view_of(out), node, layout)
        results = outs[: len(nodes)] or list(map(self._new, outputs, nodes))
        return results[0] if len(results) == 1 else tuple(results)

    def _new(self, layout: Layout, node: Node) -> Tensor:
        return Tensor(TracedView(layout, Storage(self, layout, node)))

    def _add(self, name: str, node: Node) -> Node:
        node.options, node.origins = SETTING.get().options, ((name, LABEL.get()),)
        return self.graph.add(node)

    def _map(self, name: str, stated: _Stated, operands: list[Any], layout: Layout) -> Node:
        shape, dtype, formula = layout.spec.shape, layout.spec.dtype, stated.formula
        if name in _QUANTISERS:
            operands[1:] = [_spread(x, stated.parameters["axis"], shape) for x in operands[1:]]
        inputs: list[Any] = [
            x.node.number or (x if x.shape == shape else x.broadcast(shape))
            if type(x) is Use
            else x
            for x in (*operands, stated.scalar)
            if x is not None
        ]
        if Use in map(type, inputs):
            node = Node("map", layout, inputs, function=stated.function, formula=formula)
            return self._add(stated.function or name, node)
        assert formula is not None
        with np.errstate(all="ignore"):
            (values,) = formula.steps[0][0].evaluate([x.value for x in inputs], layout.spec.size)
            values = values.astype(dtype)
        return self.graph.keep(self.graph.constants.array(layout.device, values, dtype))

    def _read(self, given: View) -> Use | Number:
        layout = given.layout
        spec = layout.spec
        if type(given) is TracedView and given.storage.tracer is self:
            node = given.storage.node if layout.nbytes else self.graph.zero(layout)
            return view(node, spec.shape, spec.strides, given.offset)
        if layout.device is None:
            return Number(spec.dtype, given.buffer.handle.tobytes())
        if not layout.nbytes:
            return view(self.graph.zero(layout), spec.shape, spec.strides)
        given.record  # noqa: B018 - It raises for a tensor that has escaped from another trace.
        use = self.graph.constants.tensor(given)
        self.graph.keep(use.node)
        return use

    def _write(self, target: View, node: Node, layout: Layout) -> None:
        if type(target) is not TracedView or target.storage.tracer is not self:
            raise ArgumentError(
                "hal.jit takes the tensors that a function closes over for constants, so it cannot "
                "write to one. Pass that tensor as an argument."
            )
        storage, spec = target.storage, target.layout.spec
        if not layout.nbytes:
            return
        whole = storage.layout.spec
        if dense_size(spec.shape, spec.strides) != whole.size:
            before = None if storage.is_blank else view(storage.node, whole.shape, whole.strides)
            parts = before, view(node, spec.shape, layout.spec.strides)
            windows = (
                (whole.shape, plain(whole.shape, whole.strides), 0),
                (spec.shape, plain(spec.shape, spec.strides), target.offset),
            )
            update = Node("join", storage.layout, parts, parameters={"windows": windows})
            update.in_place = True
            node = self._add("assign", update)
        storage.node, storage.is_blank = node, False


def _spread(operand: Use | Number, axis: Any, shape: Sizes) -> Use | Number:
    """Return a scale or a zero point, which may run along an axis, in its data's shape."""
    if isinstance(operand, Number):
        return operand
    strides = [0] * len(shape)
    if operand.size > 1:
        strides[axis] = operand.strides[0]
    return Use(operand.node, shape, tuple(strides), operand.offset)


def _state_again(operator: Operator, layouts: list[Any], values: Any, text: str) -> _Stated:
    """A map that has been checked for these types needs only its new shape worked out."""
    key = operator, text, values, *[x and (x.device, x.spec.dtype) for x in layouts]
    known, tensors = _maps.get(key), [x for x in layouts if x and x.device]
    shapes = {x.spec.shape for x in tensors}
    widest = known and max(tensors, key=lambda x: (x.spec.size, x.spec.ndim))
    if known and widest and widest.nbytes and all(_fits(s, widest.spec.shape) for s in shapes):
        dtype = known.outputs[0].spec.dtype
        layout = dense_layout(widest.device, widest.spec.shape, dtype, widest.order)
        return known._replace(outputs=[layout])
    stated = _state(operator, layouts, values)
    has_out = len(layouts) > len(operator.operation.inputs)
    if stated.formula and not has_out and operator.operation.name in FUNCTIONS:
        _maps.put(key, stated)
    return stated


def _fits(shape: Sizes, target: Sizes) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _state(operator: Operator, layouts: list[Any], values: tuple[Any, ...]) -> _Stated:
    operation, count = operator.operation, len(operator.operation.inputs)
    name, parameters = operation.name, dict(zip(operator.parameters, values, strict=True))
    for operand, layout in zip(operation.inputs, layouts, strict=False):
        if layout is None and operand in operation.required:
            raise ArgumentError(f"{name}: {operand} is None, but must be a tensor or an array.")
    form, outputs = state_call(operation, layouts[:count], parameters, layouts[count:])
    outputs = outputs[:1] if name in INDEXING else outputs
    outputs = [x if dense_size(x.spec.shape, x.spec.strides) else dense_like(x) for x in outputs]
    problem: Problem | None = form.problem
    if name in IMAGES:
        is_last = Axes(Call(name), parameters["layout"], "x", layouts[0].spec.shape).channels_last
        parameters["layout"] = "channels_last" if is_last else "channels_first"
    if isinstance(problem, ElementwiseProblem) and name in (*FUNCTIONS, "activate", "copy"):
        function, dtype = str(problem.activation or problem.kind), problem.y.dtype
        with np.errstate(over="ignore"):
            scalar = None if problem.scalar is None else Number.of(problem.scalar, dtype)
        types = tuple(x.dtype for x in (problem.a, problem.b, scalar) if x is not None)
        return _Stated(outputs, {}, function, formula_of(function, types, dtype), scalar)
    is_named = name in FUNCTIONS or name in _QUANTISERS
    if isinstance(problem, MapProblem) and (is_named or operation.describe is describe_map):
        formula = single(problem.expression, count)
        return _Stated(outputs, parameters, name if is_named else None, formula)
    return _Stated(outputs, parameters)
