"""A caller's inputs, checked against what the model declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.contract._arguments import read_array
from hal_core.integrations.onnx.graph import ValueInfo


def checked_feeds(
    given: Any, required: Sequence[ValueInfo], optional: Sequence[ValueInfo]
) -> dict[ValueInfo, Any]:
    """Return each input that was given as an array or a tensor, in the model's order."""
    names = [info.name for info in required]
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        if len(listed) != len(names):
            raise hal.ArgumentError(f"run: {len(listed)} inputs were given for {names}.")
        given = dict(zip(names, listed, strict=True))
    wanted = [*required, *(info for info in optional if info.name in given)]
    if len(given) != len(wanted) or not all(name in given for name in names):
        raise hal.ArgumentError(f"run: the inputs are {list(given)}, but must be {names}.")
    feeds = {info: _checked(given[info.name], info) for info in wanted}
    symbols: dict[str, tuple[str, int]] = {}
    for info, value in feeds.items():
        for symbol, size in zip(info.shape or (), value.shape, strict=False):
            if isinstance(symbol, str):
                first, known = symbols.setdefault(symbol, (info.name, size))
                if size != known:
                    raise hal.ArgumentError(
                        f"run: the size {symbol!r} is {known} in the input {first!r}, but {size} "
                        f"in {info.name!r}. They must agree."
                    )
    return feeds


def _checked(value: Any, wanted: ValueInfo) -> Any:
    name = wanted.name
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = hal.from_dlpack(value)
    else:
        value = read_array(value, f"run: the input {name!r}")
        if not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
    if value.dtype != wanted.dtype:
        raise hal.ArgumentError(
            f"run: the input {name!r} is {value.dtype.name}, but the model takes "
            f"{wanted.dtype.name}. Convert it with `astype`."
        )
    # The batch may differ from the declared one, which is often just that of the exporter's sample.
    if wanted.shape is not None and (
        value.ndim != len(wanted.shape)
        or any(
            isinstance(size, int) and size != actual
            for size, actual in zip(wanted.shape[1:], value.shape[1:], strict=True)
        )
    ):
        raise hal.ArgumentError(
            f"run: the input {name!r} has shape {value.shape}, but the model takes {wanted.shape}."
        )
    return value
