"""A traced function's values. No node writes into another, and views are no nodes.

A node's result is dense memory that lies as the plain function's would, and an operand is any view
of that. So chains of reshapes and transposes vanish, and a node may take on another shape without
its users knowing. Where the memory really lies is decided last, in `layout.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hal_core.contract import Operation, Options
from hal_core.contract._arrays import DType
from hal_core.contract._promotion import computed_in
from hal_core.graph.formulas import Formula
from hal_core.graph.strides import Sizes, dense_size, plain, restrided, stretched
from hal_core.runtime.tensors.layout import Layout

INDEXING = frozenset(["take", "take_along_axis", "scatter"])
"""Operations with a last output for their fault, which lowering adds."""

Origin: TypeAlias = tuple[str, str | None]
"""An operation that the function called, and its label."""


class Number(NamedTuple):
    """An operand that is one number. It is held as bits, so NaN equals NaN and -0.0 is not 0.0."""

    dtype: DType
    bits: bytes

    @classmethod
    def of(cls, value: Any, dtype: DType) -> Number:
        """Return a number that is computed with tensors of this type."""
        dtype = computed_in(dtype)
        return cls(dtype, dtype.type(value).tobytes())

    @property
    def value(self) -> Any:
        """A NumPy scalar."""
        return np.frombuffer(self.bits, self.dtype)[0]


class Use(NamedTuple):
    """An operand: a view of a node's result. Axes of size 1 have the stride 0."""

    node: Node
    shape: Sizes
    strides: Sizes
    offset: int = 0

    @property
    def dtype(self) -> DType:
        """The elements' type."""
        return self.node.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def covers(self) -> bool:
        """It shows each of the node's elements once."""
        return dense_size(self.shape, self.strides) == self.node.size

    def broadcast(self, shape: Sizes) -> Use:
        """Return it stretched to a shape that it fits."""
        return Use(self.node, shape, stretched(self.shape, self.strides, shape), self.offset)

    def compact(self) -> Use:
        """Return it with size 1 on the axes along which it repeats."""
        shape = tuple(n if step else 1 for n, step in zip(self.shape, self.strides, strict=True))
        return Use(self.node, shape, self.strides, self.offset)

    def permuted(self, axes: Sequence[int]) -> Use:
        """Return it with these of its axes, in this order."""
        node, shape, strides, offset = self
        return Use(node, tuple([shape[n] for n in axes]), tuple([strides[n] for n in axes]), offset)

    def through(self, operand: Any) -> Any:
        """Return the same view of an operand that has the node's shape; None if there is none."""
        whole = self.node.whole
        if type(operand) is not Use or self == whole:
            return operand
        found = restrided(self[1:], whole.shape, whole.strides, operand.strides)
        return found and Use(operand.node, self.shape, found[0], operand.offset + found[1])

    def back(self, operand: Any) -> Any:
        """Undo this view, which covers its node, on an operand of the view's shape; or None."""
        whole = self.node.whole
        if type(operand) is not Use or self == whole:
            return operand
        found = restrided(whole[1:], self.shape, self.strides, operand.strides)
        return found and Use(operand.node, whole.shape, found[0], operand.offset)


Operand: TypeAlias = Use | Number


class Node:
    """One value, and how it is computed.

    Its kind is an operation's name, or one of:
        "map": `formula` of its inputs, which have its shape. `function` names a single one.
        "join": each input is copied to its window, in `parameters["windows"]`.
        "argument", "array", "tensor": a leaf, whose `source` is a number, an array or a view.
        "exit": a copy into the caller's argument or result, whose number is its `source`.
        "other": a further output of its one input.
    """

    __slots__ = (
        *("__weakref__", "dtype", "facts", "formula", "function", "in_place", "index", "inputs"),
        *("is_constant", "kind", "layout", "number", "operation", "options", "origins", "others"),
        *("parameters", "size", "source", "users", "_window"),
    )

    def __init__(
        self,
        kind: str,
        layout: Layout,
        inputs: Iterable[Any] = (),
        operation: Operation | None = None,
        parameters: dict[str, Any] | None = None,
        function: str | None = None,
        formula: Formula | None = None,
    ) -> None:
        self.kind = kind
        self.inputs: list[Any] = list(inputs)
        self.operation = operation
        self.parameters = parameters or {}
        self.function = function
        self.formula = formula
        self.dtype = layout.spec.dtype
        self.size = layout.nbytes // self.dtype.itemsize
        self.lay_out(layout)
        self.options: Options | None = None
        self.origins: tuple[Origin, ...] = ()
        self.is_constant = False
        """It depends on no argument. Such nodes are shared between traces, and never change."""
        self.in_place = False
        """The function wrote it over its first input."""
        self.source: Any = None
        self.number: Number | None = None
        """Its one element, if the host knows it."""
        self.facts: dict[Any, Any] = {}
        """What the passes have found out about a constant."""
        self.others: Sequence[Node] = ()
        self.users: list[Node] = []
        """One for each use, as of `Graph.tidy`."""
        self.index = 0.0

    def lay_out(self, layout: Layout) -> None:
        """See the same memory in another shape."""
        self.layout, spec = layout, layout.spec
        self._window = spec.shape, plain(spec.shape, spec.strides), 0

    @property
    def whole(self) -> Use:
        """Itself as an operand. Kept, it would be a cycle, and hold memory until a collection."""
        return tuple.__new__(Use, (self, *self._window))

    @property
    def uses(self) -> list[Use]:
        """The inputs that are tensors."""
        return [operand for operand in self.inputs if type(operand) is Use]

    @property
    def is_copy(self) -> bool:
        """It changes no value."""
        return self.function == "copy" and self.inputs[0].dtype == self.dtype

    def become(self, other: Node, absorbed: Iterable[Node] = ()) -> None:
        """Compute the same value as `other` does, which is in no graph."""
        self.kind, self.inputs, self.operation = other.kind, other.inputs, other.operation
        self.parameters, self.function = other.parameters, other.function
        self.formula, self.options = other.formula, other.options or self.options
        self.origins = (*[origin for node in absorbed for origin in node.origins], *self.origins)
        self.in_place = False
        self.lay_out(other.layout)


def view(node: Node, shape: Sizes, strides: Sizes, offset: int = 0) -> Use:
    """Return a view of a node. One of a single element stands for memory that is filled with it."""
    if node.size == 1:
        return Use(node, shape, (0,) * len(shape))
    return Use(node, shape, plain(shape, strides), offset)
