"""Amounts of memory, as people write them."""

from __future__ import annotations

import numbers
import re

from hal_core.contract.errors import ArgumentError

_SIZE = re.compile(r"([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*(?:([kmgt])(i?))?(b?)")


def parse_size(value: object, what: str) -> int:
    """Return the bytes in a count or a text such as "8GiB". GB is 10**9; GiB and G are 2**30."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip().lower())
        if match:
            number, prefix, binary, unit = match.groups()
            base = 1000 if unit and not binary else 1024
            whole, _, fraction = number.partition(".")
            scale: int = base ** " kmgt".index(prefix or " ")
            return int(whole + fraction) * scale // int("1" + "0" * len(fraction))
    elif not isinstance(value, bool) and isinstance(value, numbers.Real) and _in_range(value):
        return int(value) if isinstance(value, numbers.Integral) else int(float(value))
    raise ArgumentError(
        f'{what} is {value!r}, but must be a number of bytes or a size such as "512MiB" or "8GiB".'
    )


def _in_range(value: numbers.Real) -> bool:
    return value < 2**63 and not value < 0


def format_size(nbytes: int) -> str:
    """Return a short text such as "1.5 GiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"
