"""A model's graph as plain values, and the refusal of what cannot run."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

import hal_core as hal

Array: TypeAlias = NDArray[Any]

FLOATS = (np.dtype("float16"), np.dtype(hal.bfloat16), np.dtype("float32"), np.dtype("float64"))
INDICES = (np.dtype(np.int64), np.dtype(np.int32))
_OLDEST_OPSET = 7  # Older ones broadcast by other rules.
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(eq=False)
class Node:
    """One operator with one output. An input that is left out is named ""."""

    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]
    label: str
    opset: int

    def input(self, place: int) -> str:
        """Return the name of an optional input."""
        return self.inputs[place] if place < len(self.inputs) else ""

    def refusal(self, reason: str) -> hal.UnsupportedError:
        """Return the error for a form of this operator that cannot run."""
        return hal.UnsupportedError(f"{self.label} is not supported: {reason}.")


@dataclass(frozen=True)
class Input:
    """What a caller must pass. A size that the model leaves open is None."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None


@dataclass
class Network:
    """Nodes in an order in which they can run."""

    inputs: dict[str, Input]
    outputs: list[str]
    constants: dict[str, Array]
    nodes: list[Node] = field(default_factory=list)
    derived: dict[str, tuple[str, Callable[[Array], Array]]] = field(default_factory=dict)
    """Further inputs, each computed on the host from one of the caller's."""


def read(model: onnx.ModelProto, operators: Collection[str]) -> Network:
    """Check a model, and read its graph."""
    graph = model.graph
    names = {
        node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in graph.node
    }
    if unknown := sorted(names.difference(operators)):
        raise hal.UnsupportedError(
            f"The model has operators that are not supported: {', '.join(unknown)}. Run it on a "
            f"full ONNX runtime, or keep to: {', '.join(sorted(operators))}."
        )
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise hal.ArgumentError(f"The model is not valid ONNX: {error}") from None
    opset = max((o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS), default=1)
    if opset < _OLDEST_OPSET and not names.isdisjoint({"Add", "Mul", "PRelu", "Reshape"}):
        raise hal.UnsupportedError(
            f"The model has opset {opset}, but needs {_OLDEST_OPSET} or newer. Convert it with "
            "`onnx.version_converter`."
        )
    if graph.sparse_initializer:
        raise hal.UnsupportedError("The model has sparse weights. Make them dense.")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs = {value.name: _input(value) for value in graph.input if value.name not in constants}
    network = Network(inputs, [value.name for value in graph.output], constants)
    used = {name for node in graph.node for name in node.input if name}.union(network.outputs)
    for proto in graph.node:
        node = Node(
            operator=proto.op_type,
            inputs=list(proto.input),
            output=proto.output[0],
            attributes={attribute.name: _value(attribute) for attribute in proto.attribute},
            label=f"{proto.op_type} node {proto.name or proto.output[0]!r}",
            opset=opset,
        )
        if used.intersection(proto.output[1:]):
            raise node.refusal("only its first output can be computed")
        network.nodes.append(node)
    return network


def _input(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        raise hal.UnsupportedError(f"The input {value.name!r} is not a tensor, but must be one.")
    tensor = value.type.tensor_type
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    if dtype not in FLOATS and dtype not in INDICES:
        raise hal.UnsupportedError(
            f"The input {value.name!r} is {dtype.name}, but data must be float16, bfloat16, "
            "float32 or float64, and shapes and indices int32 or int64."
        )
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return Input(dtype, shape if tensor.HasField("shape") else None)


def _value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return tuple(value)
    return value.decode() if isinstance(value, bytes) else value
