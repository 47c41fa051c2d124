"""A graph's symbolic numbers, and their values in one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hal_core.integrations.torch.compiler import private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Symbols = dict[str, Any]

_MODULES = {"math": math, "torch": torch}


def leaves(value: Any) -> Iterator[Any]:
    """Yield all that nested lists hold."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def symbols_in(value: Any) -> set[str]:
    """Return the symbols of these numbers, and of these tensors' shapes."""
    shapes = [x.shape if isinstance(x, torch.Tensor) else x for x in leaves(value)]
    return {s for n in leaves(shapes) if isinstance(n, SYMBOLIC) for s in private.symbols_of(n)}


def evaluator(value: Any) -> Callable[[Symbols], Any]:
    """Return a function that gives a number, or nested tuples of them, from the symbols' values."""
    code = compile(_source(value), "<sizes>", "eval")
    return lambda symbols: eval(code, _MODULES, symbols)


def readers(example: Any, known: set[str]) -> list[tuple[str, Callable[[Any], Any]]]:
    """Return how to read new symbols from a value like this one, and add them to `known`."""
    if isinstance(example, SYMBOLIC):
        name = private.source_of(example)
        if name in known or private.symbols_of(example) != {name}:
            return []
        known.add(name)
        return [(name, lambda value: value)]
    parts: list[tuple[Any, Callable[[Any], Any]]] = []
    if isinstance(example, torch.Tensor) and example.layout == torch.strided:
        parts = [
            (example.shape, torch.Tensor.size),
            (example.stride(), torch.Tensor.stride),
            (example.storage_offset(), torch.Tensor.storage_offset),
        ]
    elif isinstance(example, list | tuple):
        parts = [(item, _item(place)) for place, item in enumerate(example)]
    return [
        (name, _chained(outer, inner))
        for part, outer in parts
        for name, inner in readers(part, known)
    ]


def _item(place: int) -> Callable[[Any], Any]:
    return lambda value: value[place]


def _chained(outer: Callable[[Any], Any], inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: inner(outer(value))


def _source(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({''.join(f'{_source(item)}, ' for item in value)})"
    if isinstance(value, torch.SymFloat):
        return f"float({private.source_of(value)})"
    return private.source_of(value) if isinstance(value, SYMBOLIC) else repr(value)
