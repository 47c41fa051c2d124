"""A run of nodes as a flat list of calls, for `hal.jit` to trace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import hal_core as hal
from hal_core.integrations.torch.compiler import private, sizes
from hal_core.integrations.torch.compiler.aten import TABLE, Row
from hal_core.integrations.torch.compiler.aten.shapes import blank
from hal_core.integrations.torch.compiler.cutting import Cut, example, example_arguments
from hal_core.integrations.torch.placement import DTYPES

_HALVES = (torch.float16, torch.bfloat16)


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[int, ...]
    result: int
    dtype: np.dtype[Any] | None


class Code(NamedTuple):
    """All that a trace needs. It holds no node, so equal parts have equal code.

    Attributes:
        slots: A place for each value, filled if that is a literal.
        calls: They read and write slots, by number.
        arguments: The slots of the tensors that are read, then of those written, then of numbers.
        constants: The slots of the tensors that jit folds.
        results: The slots to return.
    """

    slots: tuple[Any, ...]
    calls: tuple[_Call, ...]
    arguments: tuple[int, ...]
    constants: tuple[int, ...]
    results: tuple[int, ...]


class Part:
    """Builds the code of some nodes, and notes what it takes from the rest of the graph.

    Attributes:
        inputs: The nodes that are its first arguments.
        constants: The nodes that are closed over.
        written: The nodes for which the caller then passes the memory.
        returned: The nodes that it returns.
        numbers: The symbolic numbers that are its last arguments.
    """

    def __init__(
        self,
        nodes: list[Node],
        whole: Cut,
        device: hal.Device,
        frozen: Collection[Node],
        written: list[Node],
        returned: list[Node],
    ) -> None:
        self._whole, self._device, self._frozen = whole, device, frozen
        self._slots: list[Any] = []
        self._calls: list[_Call] = []
        self._known: dict[Node, int] = {}
        self._inputs: dict[Node, int] = {}
        self._constants: dict[Node, int] = {}
        self._numbers: dict[str, tuple[Any, int]] = {}
        self._mutated = {node.args[0] for node in nodes if private.writes(node.target)}
        self.labels: list[str] = []
        for node in nodes:
            self._known[node] = self._compute(node)
        targets = [self._literal(None) for _ in written]
        for node, target in zip(written, targets, strict=True):
            self._call(_store, [self._known[node], target], node)
        self.inputs, self.constants = list(self._inputs), list(self._constants)
        self.written, self.returned = written, returned
        self.numbers = [number for number, _ in self._numbers.values()]
        self.code = Code(
            tuple(self._slots),
            tuple(self._calls),
            (*self._inputs.values(), *targets, *(slot for _, slot in self._numbers.values())),
            tuple(self._constants.values()),
            tuple(self._known[node] for node in returned),
        )

    def _literal(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _call(self, function: Any, slots: Sequence[int], node: Node, dtype: Any = None) -> int:
        self._calls.append(_Call(function, tuple(slots), self._literal(None), DTYPES.get(dtype)))
        self.labels.append(node.name)
        return self._calls[-1].result

    def _slot(self, value: Any, user: Node) -> int:
        """Return where an argument will be."""
        if isinstance(value, Node):
            if value in self._whole.numbers or isinstance(example(value), sizes.SYMBOLIC):
                return self._slot(example(value), user)
            if value not in self._known:
                is_view = value in self._whole.views
                self._known[value] = self._compute(value) if is_view else self._take(value)
            return self._known[value]
        if isinstance(value, sizes.SYMBOLIC):
            source = private.source_of(value)
            if not private.symbols_of(value):
                return self._literal(sizes.evaluator(value)({}))
            if source not in self._numbers:
                self._numbers[source] = value, self._literal(None)
            return self._numbers[source][1]
        if not isinstance(value, list | tuple):
            return self._literal(value)
        if any(isinstance(x, (Node, *sizes.SYMBOLIC)) for x in sizes.leaves(value)):
            return self._call(_pack, [self._slot(x, user) for x in value], user)
        return self._literal(tuple(value))

    def _take(self, node: Node) -> int:
        slot = self._literal(None)
        if node in self._frozen:
            self._constants[node] = self._literal(None)
            return self._call(_constant, [self._constants[node], self._literal(self._device)], node)
        self._inputs[node] = slot
        # Rows may return their argument, which must not see the later write.
        return self._call(hal.copy, [slot], node) if node in self._mutated else slot

    def _compute(self, node: Node) -> int:
        value = example(node)
        dtype = getattr(value, "dtype", None)
        if node.target is operator.getitem:
            return self._call(_pick, [self._slot(x, node) for x in node.args], node, dtype)
        is_empty = dtype is not None and statically_known_true(value.numel() == 0)
        row = Row(blank) if is_empty else TABLE[node.target]
        target: Any = node.target
        given = list(private.named_arguments(target, node.args, node.kwargs).values())
        common = _operand_type(node, row)
        slots = []
        for name in row.parameters:
            if name in _FACTS:
                slots.append(self._slot(_FACTS[name](node, self._device), node))
            else:
                slots.append(self._operand(given.pop(0), common, row, node))
        if private.writes(target) and not is_empty:
            slots[0] = self._inputs[node.all_input_nodes[0]]
        return self._call(row.function, slots, node, dtype)

    def _operand(self, value: Any, common: torch.dtype | None, row: Row, user: Node) -> int:
        slot = self._slot(value, user)
        own = getattr(example(value), "dtype", None) if isinstance(value, Node) else None
        if own is None or common is None or own == common:
            return slot
        # Half precision is computed in float32, so a wider operand need not be rounded.
        wanted = torch.float32 if common in _HALVES and row.operands == "result" else common
        return self._call(hal.astype, [slot, self._literal(DTYPES[wanted])], user)


def trace(code: Code, labels: Sequence[str], constants: Sequence[Any], *arguments: Any) -> Any:
    """Run a part's code."""
    slots = list(code.slots)
    for slot, value in zip(code.arguments + code.constants, (*arguments, *constants), strict=True):
        slots[slot] = value
    for (function, taken, result, dtype), label in zip(code.calls, labels, strict=True):
        with hal.label(label):
            value = function(*[slots[slot] for slot in taken])
            slots[result] = value if dtype is None or value.dtype == dtype else value.astype(dtype)
    return [slots[slot] for slot in code.results]


def _shapes(value: Any) -> Any:
    return list(map(_shapes, value)) if isinstance(value, list | tuple) else tuple(value.shape)


_FACTS: dict[str, Callable[[Node, hal.Device], Any]] = {
    "out_shape": lambda node, device: _shapes(example(node)),
    "out_dtype": lambda node, device: DTYPES[example(node).dtype],
    "x_strides": lambda node, device: example(node.args[0]).stride(),
    "device": lambda node, device: device,
}


def _operand_type(node: Node, row: Row) -> torch.dtype | None:
    if row.operands != "common":
        return example(node).dtype if row.operands else None
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return torch.result_type(*(stand_ins.get(type(x), x) for x in example_arguments(node).values()))


def _pack(*items: Any) -> tuple[Any, ...]:
    return items


def _pick(results: Sequence[Any], number: int) -> Any:
    return results[number]() if callable(results[number]) else results[number]


def _constant(value: Any, device: hal.Device) -> hal.Tensor:
    return value if isinstance(value, hal.Tensor) else device.tensor(value)


def _store(value: hal.Tensor, target: hal.Tensor) -> None:
    hal.copy(value, out=target)
