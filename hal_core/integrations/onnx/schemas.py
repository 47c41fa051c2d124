"""What ONNX's own definitions say of a node: its defaults, its types and its function body."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

import hal_core as hal
from hal_core.integrations.onnx.files import element_type
from hal_core.integrations.onnx.graph import DType, Node, Value

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "output_type", "stash_type")
_SPELLINGS = {"float32": "float", "float64": "double"}


class Schema:
    """One operator in one opset, read once, since each look into onnx's own object is slow."""

    def __init__(self, schema: Any, opset: int) -> None:
        self._schema, self._opset = schema, opset
        attributes = schema.attributes.items()
        self.defaults = {name: a.default_value for name, a in attributes if a.default_value.type}
        self._kinds = {name: int(a.type) for name, a in attributes}
        self._required = {name for name, a in attributes if a.required}
        self._counts = range(schema.min_input, schema.max_input + 1)
        self._most_outputs = schema.max_output
        self._inputs = [(p.type_str, set(p.types), p.option.name) for p in schema.inputs]
        self._outputs = [(p.type_str, set(p.types)) for p in schema.outputs]

    def check(
        self, inputs: Sequence[Value | None], outputs: int, attributes: dict[str, Any]
    ) -> None:
        """Raise unless a node has the right number of everything, and the right attributes."""
        if len(inputs) not in self._counts or not 0 < outputs <= self._most_outputs:
            raise hal.ArgumentError(f"it cannot have {len(inputs)} inputs and {outputs} outputs.")
        for place, value in enumerate(inputs):
            if not value and self._input(place)[2] != "Optional":
                raise hal.ArgumentError(f"its input {place} is missing.")
        for name, attribute in attributes.items():
            if self._kinds.get(name) != attribute.type and not name.startswith("__"):
                raise hal.ArgumentError(
                    f"its attribute {name!r} is unknown or of the wrong type. In opset "
                    f"{self._opset} it has: {', '.join(sorted(self._kinds)) or 'none'}."
                )
        if missing := self._required.difference(attributes):
            raise hal.ArgumentError(f"it needs the attributes {sorted(missing)}.")

    def output_types(self, node: Node, count: int) -> list[DType]:
        """Check the types of a node's inputs, and return those of its outputs."""
        bound: dict[str, DType] = {}
        for place, value in enumerate(node.inputs):
            variable = self._input(place)[0]
            if value and bound.setdefault(variable, value.dtype) != value.dtype:
                raise hal.ArgumentError(
                    f"its input {place} is {value.dtype}, but must be {bound[variable]} like the "
                    "one before."
                )
        for place, value in enumerate(node.inputs):
            if value and _spelled(value.dtype) not in (allowed := self._input(place)[1]):
                raise hal.ArgumentError(
                    f"its input {place} is {value.dtype}, but must be one of {sorted(allowed)}."
                )
        outputs = (self._outputs[min(n, len(self._outputs) - 1)] for n in range(count))
        return [bound[v] if v in bound else _free_type(node, allowed) for v, allowed in outputs]

    @property
    def has_body(self) -> bool:
        """ONNX defines it by other operators."""
        return has_body(self._schema)

    def body(self, proto: onnx.NodeProto, inputs: Sequence[Value | None]) -> Any:
        """Return that definition. It has no nodes if there is none for this case."""
        schema = self._schema
        plain = schema.function_opset_versions
        versions = plain or schema.context_dependent_function_opset_versions
        # A body names its own opsets, so one that is newer than the model serves too.
        version = max((v for v in versions if v <= self._opset), default=min(versions))
        if plain:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        types = [onnx.TypeProto() for _ in inputs]
        for described, value in zip(types, inputs, strict=True):
            if value:
                described.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), [t.SerializeToString() for t in types]
            )
        )

    def _input(self, place: int) -> tuple[str, set[str], str]:
        return self._inputs[min(place, len(self._inputs) - 1)]


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, kind: str, opset: int) -> Schema | None:
    """Return an operator's definition, if ONNX has one."""
    try:
        return Schema(onnx.defs.get_schema(kind, opset, domain), opset)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: Any) -> bool:
    """Say whether ONNX defines an operator by others that work on tensors."""
    defined = schema.has_function or schema.has_context_dependent_function
    return bool(defined) and schema.name != "SequenceMap"


@functools.cache
def _spelled(dtype: DType) -> str:
    return f"tensor({_SPELLINGS.get(dtype.name, dtype.name)})"


def _free_type(node: Node, allowed: set[str]) -> DType:
    """Return the type of an output that is not tied to an input's."""
    if len(allowed) == 1:
        (name,) = allowed
        return element_type(onnx.TensorProto.DataType.Value(name[len("tensor(") : -1].upper()))
    for name in _TYPE_ATTRIBUTES:
        if node[name]:
            return element_type(node[name])
    if node.kind == "ConstantOfShape":
        return np.dtype("float32" if node["value"] is None else node["value"].dtype)
    if node.kind == "QuantizeLinear":
        return np.dtype("uint8")
    like = node.input(int(node.kind == "DequantizeLinear"))
    assert like
    return like.dtype
