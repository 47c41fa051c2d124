"""Taking the tensors out of nested arguments and results, and putting others in their places."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError
from hal_core.ops.tensor_methods import from_dlpack
from hal_core.runtime.interop.importing import as_view
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

_DEEPEST = 64
_PLAIN = frozenset([int, bool, str, bytes, type(None)])
_MAPPINGS = dict, OrderedDict


def gather(items: Any, views: list[View], key: list[Any], depth: int = 0) -> None:
    """Add these arguments' tensors to `views`, and all that tells calls apart to `key`."""
    if depth > _DEEPEST:
        raise ArgumentError(f"jit: the arguments are nested more than {_DEEPEST} deep.")
    for item in items:
        kind = type(item)
        if kind is Tensor:
            view = item._view
        elif kind in _PLAIN:
            key += kind, item
            continue
        elif kind in _MAPPINGS:
            key += kind, tuple(item)
            gather(item.values(), views, key, depth + 1)
            continue
        elif _is_sequence(item):
            key += kind, len(item)
            gather(item, views, key, depth + 1)
            continue
        elif not _is_array(item):
            # As text, because 0.0 equals -0.0 and NaN equals nothing.
            key += kind, repr(item) if isinstance(item, float | np.generic) else item
            continue
        elif isinstance(item, np.ndarray):
            view = as_view(item, "jit: an argument", None)
        else:
            view = view_of(from_dlpack(item))
        views.append(view)
        key += view.layout.signature, view.readonly


def replaced(value: Any, tensors: Iterator[Any], is_argument: bool = False) -> Any:
    """Return the same nest with the next of `tensors` for each tensor, or argument's array."""
    kind = type(value)
    if kind is Tensor or (is_argument and _is_array(value)):
        return next(tensors)
    if kind in _MAPPINGS:
        return kind({name: replaced(x, tensors, is_argument) for name, x in value.items()})
    if _is_sequence(value):
        items = [replaced(x, tensors, is_argument) for x in value]
        return kind(items) if kind in (tuple, list) else kind._make(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors of a nest of results."""
    if type(value) is Tensor:
        return [value]
    items = value.values() if type(value) in _MAPPINGS else value if _is_sequence(value) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def _is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")
