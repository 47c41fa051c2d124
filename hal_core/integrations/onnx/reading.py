"""From a protobuf to one flat graph, with functions and branches in line, or to a refusal."""

from __future__ import annotations

import contextlib
import graphlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

import hal_core as hal
from hal_core.integrations.onnx import limits
from hal_core.integrations.onnx.files import Model, Weights, element_type, load
from hal_core.integrations.onnx.graph import BAD_DATA, Graph, Node, Value, ValueInfo, blamed, words
from hal_core.integrations.onnx.operators import TABLE, control
from hal_core.integrations.onnx.schemas import find_schema, has_body

OPERATORS = frozenset([*TABLE, "Constant", "Identity", "If"]) | {
    schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain and has_body(schema)
}
"""The operators that a model may have."""

_OLDEST_OPSET = 7
_CHANGED_BEFORE_THEN = words(
    "Add And Cast Div Equal GRU Greater LSTM Less Mul Or PRelu Pad Pow RNN Reshape Split "
    "Sub Tile Upsample Xor"
)


@dataclass
class Network:
    """A model's graph, and what its caller sees."""

    graph: Graph
    inputs: dict[ValueInfo, Value]
    """One with an array has that as its default."""
    outputs: tuple[ValueInfo, ...]


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph, or of one call of a function, have in common."""

    values: ChainMap[str, Value | None]
    opsets: dict[str, int]
    nodes: list[Node]
    """Where they go."""
    attributes: dict[str, onnx.AttributeProto] = field(default_factory=dict)
    caller: str = ""
    """The node that was expanded, if they come from one of ONNX's own bodies."""
    guard: Value | None = None
    depth: int = 0

    def inner(self, **changes: Any) -> _Scope:
        return replace(self, **{"values": self.values.new_child(), **changes}, depth=self.depth + 1)

    def value(self, name: str) -> Value | None:
        if name and name not in self.values:
            raise hal.ArgumentError(f"nothing before it defines {name!r}.")
        return self.values[name] if name else None


def read(source: Model) -> Network:
    """Check a model, and read it."""
    model, weights = load(source)
    if not model.graph.output:
        raise hal.ArgumentError("The model is not valid ONNX: it has no outputs.")
    used = {f"{d}.{kind}" if _domain(d) else f"{kind}" for d, kind in limits.survey(model)}
    if unknown := sorted(used - OPERATORS):
        names = ", ".join(repr(name)[1:-1] for name in unknown)
        raise hal.UnsupportedError(
            f"The model has operators that are not supported: {names}. Run it on a full ONNX "
            "runtime, or keep to `hal_core.integrations.onnx.OPERATORS`."
        )
    reader, scope = _Reader(model, weights), _Scope(ChainMap(), _opsets(model), [])
    reader.add_weights(model.graph, scope)
    inputs = {}
    for declared in model.graph.input:
        with _naming(f"The input {declared.name!r}"):
            value = scope.values.get(declared.name) or Value(_declared_type(declared))
            inputs[_described(declared, value)] = scope.values[declared.name] = value
    outputs = reader.add_graph(model.graph, scope)
    required = [value for value in inputs.values() if value.array is None]
    described = tuple(map(_described, model.graph.output, outputs))
    return Network(Graph(required, outputs, scope.nodes), inputs, described)


class _Reader:
    def __init__(self, model: onnx.ModelProto, weights: Weights) -> None:
        self._functions, self._weights = limits.local_functions(model), weights
        self._count = 0

    def add_weights(self, graph: onnx.GraphProto, scope: _Scope) -> None:
        if graph.sparse_initializer:
            raise hal.UnsupportedError("The model has sparse weights. Make them dense.")
        for tensor in graph.initializer:
            with _naming(f"The weight {tensor.name!r}"):
                array = self._weights.read(tensor)
            scope.values[tensor.name] = Value(array.dtype, array)

    def add_graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Value]:
        return self._add_nodes(graph.node, [output.name for output in graph.output], scope)

    def _add_nodes(self, protos: Any, outputs: Sequence[str], scope: _Scope) -> list[Any]:
        needs = [[*_names_used(proto)] for proto in protos]
        used = set(outputs).union(*needs)
        for proto in _in_order(protos, needs):
            self._count += 1
            limits.check_limits(self._count, scope.depth // 2)  # ONNX's own bodies nest too.
            name = scope.caller or str(proto.name or next(iter(proto.output), ""))
            try:
                results = self._add_node(proto, name, used, scope)
            except (hal.UnsupportedError, OSError, RuntimeError, *BAD_DATA) as error:
                raise blamed(f"{repr(proto.op_type)[1:-1]} node {name!r}", error) from None
            scope.values.update(zip(proto.output, results, strict=False))
        with _naming("An output"):
            return [scope.values.get(n) if scope.caller else _required(scope, n) for n in outputs]

    def _add_node(
        self, proto: onnx.NodeProto, name: str, used: set[str], scope: _Scope
    ) -> Sequence[Value | None]:
        kind, inputs = proto.op_type, [scope.value(source) for source in proto.input]
        given = {
            a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        if function := self._functions.get(limits.called(proto)):
            defaults = {a.name: a for a in function.attribute_proto}
            return self._call(function, inputs, defaults | given, scope)
        opset = scope.opsets.get("", 1)
        if opset < _OLDEST_OPSET and kind in _CHANGED_BEFORE_THEN:
            raise hal.UnsupportedError(
                f"the model has opset {opset}, but needs {_OLDEST_OPSET} or newer. Convert it with "
                "`onnx.version_converter`."
            )
        if not (schema := find_schema("", kind, opset)):
            raise hal.ArgumentError(f"opset {opset} has no such operator.")
        schema.check(inputs, len(proto.output), given)
        if kind == "Identity":
            return inputs
        if kind == "If":
            return self._add_branches(name, inputs, given, scope)
        attributes = {key: self._attribute(a) for key, a in (schema.defaults | given).items()}
        if kind == "Constant":
            return [_constant(attributes)]
        operator = TABLE.get(kind)
        if operator:
            node = Node(kind, name, operator, inputs, [], attributes, opset, scope.guard)
            if "body" in given:
                types = self._add_body(node, given["body"].g, scope)
            else:
                types = schema.output_types(node, len(proto.output))
            node.outputs = [
                Value(dtype) if not place or (output and output in used) else None
                for place, (output, dtype) in enumerate(zip(proto.output, types, strict=True))
            ]
            if (obstacle := operator.obstacle(node)) and operator.otherwise:
                node.operator, obstacle = operator.otherwise, operator.otherwise.obstacle(node)
            if not obstacle:
                scope.nodes.append(node)
                return node.outputs
            if not schema.has_body:
                raise hal.UnsupportedError(f"it is not supported, since {obstacle}.")
        resolved = onnx.helper.make_node(kind, proto.input, proto.output)
        for key, attribute in given.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = key
        if not schema.has_body or not (body := schema.body(resolved, inputs)).node:
            raise hal.UnsupportedError("this form of it is not supported.")
        return self._call(body, inputs, schema.defaults | given, replace(scope, caller=name))

    def _call(
        self, function: onnx.FunctionProto, inputs: list[Any], attributes: Any, scope: _Scope
    ) -> list[Value | None]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = scope.opsets | _opsets(function)
        inner = scope.inner(values=ChainMap(values), opsets=opsets, attributes=attributes)
        return self._add_nodes(function.node, function.output, inner)

    def _add_branches(self, name: str, inputs: Any, given: Any, scope: _Scope) -> list[Value]:
        def add(operator: Any, inputs: Any, *outputs: Value) -> Any:
            scope.nodes.append(Node("If", name, operator, inputs, [*outputs], guard=scope.guard))
            return outputs

        guards = add(control.BRANCH, inputs, Value(np.dtype(bool)), Value(np.dtype(bool)))
        results = []
        for guard, branch in zip(guards, ("then_branch", "else_branch"), strict=True):
            inner = scope.inner(guard=guard)
            self.add_weights(given[branch].g, inner)
            results.append(self.add_graph(given[branch].g, inner))
        return [
            add(control.MERGE, [guards[0], first, second], Value(first.dtype))[0]
            for first, second in zip(*results, strict=True)
        ]

    def _add_body(self, node: Node, graph: onnx.GraphProto, scope: _Scope) -> list[Any]:
        """Read a Loop's or Scan's body as a graph of its own, and return its outputs' types."""
        inner, is_loop = scope.inner(nodes=[], guard=None), node.kind == "Loop"
        self.add_weights(graph, inner)
        passed: Any = node.inputs[2 if is_loop else node.opset < 9 :]
        types = [np.dtype("int64"), np.dtype(bool)] * is_loop + [value.dtype for value in passed]
        inputs = [Value(dtype) for dtype in types]
        inner.values.update(zip((value.name for value in graph.input), inputs, strict=True))
        outputs = self.add_graph(graph, inner)
        own = {*inputs, *(value for step in inner.nodes for value in step.outputs)}
        used = [*(value for step in inner.nodes for value in step.needs()), *outputs]
        captured = [value for value in dict.fromkeys(used) if value not in own]
        node.inputs += captured
        node.attributes |= {
            "body": Graph(inputs + captured, outputs, inner.nodes),
            "captured": len(captured),
            "declared": [*map(_described, graph.output, outputs)][is_loop:],
        }
        return [value.dtype for value in outputs[is_loop:]]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self._weights.read(value)
        if isinstance(value, list):
            return tuple(v.decode() if isinstance(v, bytes) else v for v in value)
        return value.decode() if isinstance(value, bytes) else value


def _constant(attributes: dict[str, Any]) -> Value:
    ((kind, array),) = attributes.items()
    if kind.startswith(("value_float", "value_int")):
        array = np.array(array, np.float32 if "float" in kind else np.int64)
    elif kind != "value":
        raise hal.UnsupportedError(f"it has a {kind}, but must hold dense numbers.")
    return Value(array.dtype, array)


def _required(scope: _Scope, name: str) -> Value:
    if not (value := scope.value(name)):
        raise hal.ArgumentError(f"{name!r} has no value.")
    return value


def _in_order(nodes: Sequence[onnx.NodeProto], names: list[list[str]]) -> Sequence[onnx.NodeProto]:
    """Return nodes so that each follows those that it needs, which not every writer sees to."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = {
        place: [makers[name] for name in used if name in makers] for place, used in enumerate(names)
    }
    if all(earlier < place for place, before in needs.items() for earlier in before):
        return nodes
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise hal.ArgumentError("The model is not valid ONNX: its nodes form a cycle.") from None


def _names_used(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in limits.subgraphs(node):
        used = {name for inner in graph.node for name in _names_used(inner)}
        used.update(value.name for value in graph.output)
        own: list[Any] = [*graph.input, *graph.initializer]
        yield from used.difference((v.name for v in own), *(inner.output for inner in graph.node))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in owner.opset_import}


def _declared_type(declared: onnx.ValueInfoProto) -> np.dtype[Any]:
    if (kind := declared.type.WhichOneof("value")) not in ("tensor_type", None):
        raise hal.UnsupportedError(f"it has a {kind}, but must be a tensor.")
    return element_type(declared.type.tensor_type.elem_type)


def _described(declared: onnx.ValueInfoProto, value: Value) -> ValueInfo:
    tensor = declared.type.tensor_type
    shape = tuple(
        axis.dim_value if axis.dim_value > 0 else str(axis.dim_param).strip("?") or None
        for axis in tensor.shape.dim
    )
    return ValueInfo(str(declared.name), shape if tensor.HasField("shape") else None, value.dtype)


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (hal.UnsupportedError, OSError, *BAD_DATA) as error:
        raise blamed(what, error) from None
