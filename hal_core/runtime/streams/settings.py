"""Priorities, in Triton's spellings, and stream kinds, in oneDNN's."""

from __future__ import annotations

import numbers
import re
from enum import StrEnum

from hal_core.contract import ArgumentError, PriorityRange


class Priority(StrEnum):
    """A priority that means the same on every device. `MAX` is the most urgent.

    Each is equal to its text, "min", "default" or "max", which `Device.stream` takes as well.
    """

    MIN = "min"
    DEFAULT = "default"
    MAX = "max"


class StreamKind(StrEnum):
    """Whether independent work of one stream may overlap. The default is in order."""

    DEFAULT = "default"
    IN_ORDER = "in_order"
    OUT_OF_ORDER = "out_of_order"


def resolve_priority(priority: object, allowed: PriorityRange, device: object) -> int:
    """Return the device's number for a priority. One out of range is an error, not clamped."""
    number = None
    if isinstance(priority, str):
        text = priority.strip().lower()
        named = {"min": allowed.least, "default": allowed.default, "max": allowed.greatest}
        number = named.get(text.removeprefix("priority_"))
        if re.fullmatch(r"[+-]?[0-9]{1,9}", text):
            number = int(text)
    elif not isinstance(priority, bool) and isinstance(priority, numbers.Integral):
        number = int(priority)
    if number is None or not allowed.greatest <= number <= allowed.least:
        raise ArgumentError(
            f'The priority is {priority!r}, but {device} takes "min", "default", "max" or a number '
            f"from {allowed.greatest} (most urgent) to {allowed.least} (least urgent)."
        )
    return number


def resolve_kind(kind: object) -> StreamKind:
    """Return `IN_ORDER` or `OUT_OF_ORDER`."""
    text = kind.strip().lower() if isinstance(kind, str) else None
    if text in ("default", "def", "in_order"):
        return StreamKind.IN_ORDER
    if text == "out_of_order":
        return StreamKind.OUT_OF_ORDER
    raise ArgumentError(
        f'The stream kind is {kind!r}, but must be "default", "in_order" or "out_of_order".'
    )
