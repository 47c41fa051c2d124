"""A model as plain values, which hold nothing of its protobuf."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import hal_core as hal

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BAD_DATA = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
"""What Python, NumPy and onnx raise over a model that makes no sense."""


class Place(Enum):
    """Where an operator can run."""

    ANYWHERE = auto()
    """On tensors, and on NumPy's arrays where it works out shapes."""
    DEVICE = auto()
    HOST = auto()
    """On arrays. Data goes there and back, between two replays."""
    LOOP = auto()
    """The host runs its body, and the data stays where it is."""


@dataclass(frozen=True)
class Operator:
    """A row of the table.

    Attributes:
        function: `function(xp, node, *inputs)` gives the output, or a tuple of them. `xp` is the
            host's namespace or a device's, and an input that is left out is None.
        place: Where it can run.
        host: The inputs that it needs as arrays, such as a shape.
        as_is: The inputs that it takes as arrays or tensors, whichever they are.
        unread: The inputs of which only the shape and type matter. They come as they are too.
        grows: Small inputs may give a large output.
        random: The same inputs give another output each time.
        obstacle: Says why the function cannot do a node, if it cannot.
        otherwise: Takes such a node. Without it, ONNX's own function body does, if there is one.
    """

    function: Callable[..., Any]
    place: Place = Place.ANYWHERE
    host: Collection[int] = ()
    as_is: Collection[int] = ()
    unread: Collection[int] = ()
    grows: bool = False
    random: bool = False
    obstacle: Callable[[Node], Any] = lambda node: None
    otherwise: Operator | None = None


@dataclass(eq=False, slots=True)
class Value:
    """An input, a weight (which has a read-only array) or a node's output."""

    dtype: DType
    array: Array | None = None


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operator. `node[name]` is an attribute or its default, else None.

    The branches of an If lie in line with the other nodes. Theirs have a `guard`, and run only
    where that is true.
    """

    kind: str
    name: str
    operator: Operator
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = 0
    guard: Value | None = None

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes.get(attribute)

    def input(self, place: int) -> Value | None:
        """Return an optional input."""
        return self.inputs[place] if place < len(self.inputs) else None

    def needs(self) -> list[Value]:
        """Return all that must be known before it runs."""
        return [value for value in (*self.inputs, self.guard) if value]

    def failure(self, error: Exception) -> hal.HalError:
        """Return an error as one of ours that names this node."""
        return blamed(f"{self.kind} node {self.name!r}", error)


@dataclass
class Graph:
    """Nodes in an order in which they can run. A body's last inputs are what it captures."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]


@dataclass(frozen=True)
class ValueInfo:
    """An input or output, as the model declares it.

    Attributes:
        name: Its name in the model.
        shape: A size that is left open is its symbol, or None. None if the axes are unknown too.
        dtype: The elements' NumPy type.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType


def words(text: str) -> frozenset[str]:
    """Return a set of names, which takes fewer lines as a text."""
    return frozenset(text.split())


def blamed(what: str, error: Exception) -> hal.HalError:
    """Return an error as one of ours that starts with what caused it."""
    if isinstance(error, MemoryError):
        return hal.OutOfMemoryError(f"{what}: {error}")
    if isinstance(error, KeyError):  # From a table of modes.
        return hal.ArgumentError(f"{what}: {error} is unknown there. See ONNX's list of operators.")
    kind = hal.UnsupportedError if isinstance(error, hal.UnsupportedError) else hal.ArgumentError
    return kind(f"{what}: {error}")
