"""Copies to and from the host inside a step, which block its thread: for the host's fallback."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import Buffer, NativeStream, NumberSpec, OutOfMemoryError, TensorSpec
from hal_core.contract._arguments import require_host_room
from hal_core.runtime.engine.device_state import ABANDONED_WORK


def host_mirror(spec: TensorSpec) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return new host bytes as long as an operand's extent, and the operand's view of them."""
    low, high = spec.extent
    try:
        require_host_room(high - low)
        span = np.empty(high - low, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(f"The host has no room for the copy: {error}") from error
    return span, np.ndarray(spec.shape, spec.dtype, span, -low, spec.byte_strides)


def fetch(stream: NativeStream, buffer: Buffer, spec: TensorSpec) -> NDArray[Any]:
    """Wait for an operand, and return a copy."""
    if isinstance(spec, NumberSpec):
        return np.asarray(buffer.handle)
    span, view = host_mirror(spec)
    stream.copy_to_host(span.ctypes.data, buffer.at(spec.extent[0]), span.size)
    _drain(stream, span)
    return view


def store(stream: NativeStream, buffer: Buffer, spec: TensorSpec, values: NDArray[Any]) -> None:
    """Overwrite an operand, leave the gaps in it as they are, and wait."""
    span, view = host_mirror(spec)
    start = buffer.at(spec.extent[0])
    if not spec.is_dense(spec.order):
        stream.copy_to_host(span.ctypes.data, start, span.size)
        _drain(stream, span)
    with np.errstate(all="ignore"):
        np.copyto(view, values, casting="unsafe")
    stream.copy_to_device(start, span.ctypes.data, span.size)
    _drain(stream, span)


def _drain(stream: NativeStream, in_use: object) -> None:
    if stream.synchronous:
        return
    try:
        event = stream.record(False)
        stream.flush()
        while not event.wait(0.05):
            pass
    except BaseException:
        ABANDONED_WORK.append(in_use)  # The copy may yet happen.
        raise
    if event.failure is not None:
        raise event.failure
