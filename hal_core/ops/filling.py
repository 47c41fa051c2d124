"""New tensors that are made on their device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError, Call, UnsupportedError
from hal_core.contract._arrays import as_dtype
from hal_core.contract._promotion import promote
from hal_core.ops.mapping import mapper, same
from hal_core.ops.operands import category_of, is_number, number_operand
from hal_core.runtime.device import Device
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor, view_of


def full(device: Device, shape: Any, value: Any, dtype: Any, stream: Stream | None) -> Tensor:
    """Implement `Device.full`."""
    dtype = promote((), [category_of(value)]) if dtype is None else as_dtype(dtype)
    number, result = number_operand(value, dtype, "full: the value"), device.empty(shape, dtype)
    try:
        return mapper(1, "full").run((number,), (same, None), result, stream)
    except UnsupportedError:  # A backend needs no kernels to hold data.
        result.copy_from(
            np.broadcast_to(view_of(number).buffer.handle, result.shape), stream=stream
        )
        return result


def arange(
    device: Device, bounds: tuple[Any, Any, Any], dtype: Any, stream: Stream | None
) -> Tensor:
    """Implement `Device.arange`."""
    start, stop, step = (0, bounds[0], bounds[2]) if bounds[1] is None else bounds
    if not all(map(is_number, (start, stop, step))) or not step:
        raise ArgumentError(f"arange: {(start, stop, step)} must be numbers, and the step not 0.")
    is_whole = max(map(category_of, (start, stop, step))) < 2
    dtype = as_dtype(("int64" if is_whole else "float32") if dtype is None else dtype)
    if is_whole:
        start, step = int(start), int(step)
        count = -((start - int(stop)) // step)
    else:
        count = math.ceil(Call("arange").real((stop - start) / step, "the number of elements"))
    result = device.empty(max(count, 0), dtype)
    for end in (start, start + (count - 1) * step) if count > 0 else ():
        number_operand(end, dtype, "arange: an element")
    # Whole numbers are exact in int64, and a device may have no float64.
    wide = as_dtype("int64") if is_whole else promote([dtype], [2])
    numbers = tuple(number_operand(n, wide, "arange: the start or step") for n in (start, step))
    try:
        return mapper(2, "arange").run(numbers, (_progression, None), result, stream)
    except UnsupportedError:
        return device.tensor(start + step * np.arange(result.size), dtype, stream=stream)


def _progression(start: Any, step: Any) -> Any:
    return start + start.position().astype(step.dtype) * step
