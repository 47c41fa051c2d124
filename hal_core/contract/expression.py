"""Scalar expressions: what a map, a reduction or a scan computes for each element.

A node's type is bool, an integer type, float32 or float64. A half-precision operand is float32 once
it is loaded, and is rounded when it is stored. Integers wrap, and dividing one by 0 gives 0.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hal_core.contract._arrays import Array, DType, as_dtype, is_float, np, wide
from hal_core.contract._functions import FUNCTIONS, cast, kind_of
from hal_core.contract._promotion import category, computed_in, promote
from hal_core.contract.errors import PluginError


class Node(NamedTuple):
    """One value: a function of earlier nodes, or a leaf."""

    function: str
    """An array API name, an activation, "cast", or a leaf: "input", "constant" or "position".

    The position is the element's int64 index, and occurs only in a map with one axis.
    """
    dtype: str
    operands: tuple[int, ...] = ()
    """The numbers of earlier nodes, all of one type but for the condition of "where"."""
    value: int | str = 0
    """An input's number, or a constant. A float is text, so that -0.0 and NaN keep their keys."""

    @property
    def number(self) -> Any:
        """A constant, as a NumPy scalar."""
        return as_dtype(self.dtype).type(self.value)


@dataclass(frozen=True)
class Expression:
    """Nodes in an order in which they can be computed, and those that are the outputs."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def evaluate(self, inputs: Sequence[Any], length: int = 1) -> list[Array]:
        """Return the results in NumPy, each node correctly rounded. They may need broadcasting."""
        values: list[Array] = []
        for node in self.nodes:
            dtype, operands = as_dtype(node.dtype), [values[number] for number in node.operands]
            if node.function == "input":
                value = inputs[int(node.value)]
            elif node.function in ("constant", "position"):
                value = node.number if node.function == "constant" else np.arange(length)
            elif node.function in ("cast", "convert"):
                value = cast(operands[0], dtype)
            else:
                widened = (wide(x) if is_float(x.dtype) else x for x in operands)
                value = FUNCTIONS[node.function].meaning(*widened)
            values.append(np.asarray(value).astype(dtype, copy=False))
        return [values[number] for number in self.results]

    def lowered(self, keep: Collection[str] = ()) -> Expression:
        """Return it in the few functions of `hal_core.contract.lowering.BASIC`, and in `keep`."""
        from hal_core.contract.lowering import lower

        return lower(self, keep)


class Value:
    """A node while an expression is written. It has Python's operators, and promotes types."""

    def __init__(self, nodes: dict[Node, int], node: Node) -> None:
        self.nodes = nodes
        self.node = node
        self.dtype = as_dtype(node.dtype)
        self.place = nodes.setdefault(node, len(nodes))

    def astype(self, dtype: Any) -> Value:
        """Convert it. A half-precision type means float32."""
        name = computed_in(as_dtype(dtype)).name
        if name == self.node.dtype:
            return self
        return Value(self.nodes, Node("cast", name, (self.place,)))

    def constant(self, number: Any, dtype: DType | None = None) -> Value:
        """Return a constant in the same expression, by default of this value's type."""
        dtype = self.dtype if dtype is None else dtype
        text = repr(float(number)) if is_float(dtype) else int(number)
        return Value(self.nodes, Node("constant", dtype.name, value=text))

    def position(self) -> Value:
        """Return the element's index, in a map with one axis."""
        return Value(self.nodes, Node("position", "int64"))

    def __getattr__(self, function: str) -> Callable[..., Value]:
        """`x.exp()`, `x.maximum(0)` and `condition.where(a, b)` apply those functions."""
        if function not in FUNCTIONS:
            raise AttributeError(f"There is no scalar function {function!r}.")
        return lambda *others: apply(function, self, *others)

    def _operator(function: str, reflected: bool = False) -> Any:  # type: ignore[misc]
        return lambda *operands: apply(function, *(operands[::-1] if reflected else operands))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __invert__ = _operator("bitwise_xor"), _operator("bitwise_invert")
    __lt__, __le__, __neg__ = _operator("less"), _operator("less_equal"), _operator("negative")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __bool__(self) -> bool:
        raise PluginError("An expression cannot branch on a value. Use `condition.where(a, b)`.")


def apply(function: str, *operands: Any) -> Value:
    """Return a function of values and Python constants, in their common type."""
    known, any_value = FUNCTIONS[function], next(x for x in operands if isinstance(x, Value))
    conditions = [operands[0].astype("bool")] if function == "where" else []
    operands = operands[len(conditions) :]
    dtype = promote(
        (x.dtype for x in operands if isinstance(x, Value)),
        (category(np.dtype(type(x))) for x in operands if not isinstance(x, Value)),
    )
    dtype = as_dtype("float32") if known.kinds == "f" and not is_float(dtype) else dtype
    if kind_of(dtype) not in known.kinds or len(conditions) + len(operands) != known.arity:
        raise PluginError(f"{function} cannot take {len(operands)} operands of type {dtype}.")
    typed = [
        x.astype(dtype) if isinstance(x, Value) else any_value.constant(x, dtype) for x in operands
    ]
    places = tuple(value.place for value in (*conditions, *typed))
    return Value(any_value.nodes, Node(function, "bool" if known.is_test else dtype.name, places))


def trace(function: Callable[..., Any], dtypes: Sequence[DType]) -> list[Value]:
    """Return the results of a Python function that is given a value for each input."""
    nodes: dict[Node, int] = {}
    inputs = (Node("input", computed_in(dtype).name, value=n) for n, dtype in enumerate(dtypes))
    results = function(*(Value(nodes, node) for node in inputs))
    return [results] if isinstance(results, Value) else list(results)


def expression_of(results: Sequence[Value]) -> Expression:
    """Return the expression that has only what these values need."""
    nodes, needed = list(results[0].nodes), {value.place for value in results}
    for place in reversed(range(len(nodes))):
        if place in needed:
            needed.update(nodes[place].operands)
    places = {old: new for new, old in enumerate(sorted(needed))}
    kept = (nodes[n]._replace(operands=tuple(places[o] for o in nodes[n].operands)) for n in places)
    return Expression(tuple(kept), tuple(places[value.place] for value in results))
