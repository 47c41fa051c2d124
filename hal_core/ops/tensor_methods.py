"""What Tensor's methods do above its own floor, and `from_dlpack`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError, HalError
from hal_core.contract._lazy import LazyModule
from hal_core.contract._promotion import category
from hal_core.contract._recovery import recovering
from hal_core.ops.operands import is_number
from hal_core.runtime.copies import assigning, with_host
from hal_core.runtime.device import Device as Device, device, device_state, facade as facade
from hal_core.runtime.interop import exporting as exporting, importing
from hal_core.runtime.stream import Event as Event, Stream as Stream, stream_state
from hal_core.runtime.streams.state import stream_for
from hal_core.runtime.streams.tracing import TRACE
from hal_core.runtime.tensors.aliasing import check_writable, is_same_view, overlap
from hal_core.runtime.tensors.foreign import adopt_array
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

if TYPE_CHECKING:
    from hal_core.ops import (
        elementwise,
        filling as filling,
        functions as functions,
        matmul,
        reductions as reductions,
        subscripts as subscripts,
    )
else:  # Reading a result should not load every array operation.
    elementwise, filling, functions, matmul, reductions, subscripts = (
        LazyModule(f"hal_core.ops.{name}")
        for name in ("elementwise", "filling", "functions", "matmul", "reductions", "subscripts")
    )

_HOMES = {"add": elementwise, "multiply": elementwise, "matmul": matmul}
"""Of the operators that are not in `functions`."""


@recovering
def from_dlpack(obj: Any, *, stream: Stream | None = None) -> Tensor:
    """Use another library's array as a tensor, with no copy.

    Work that the library has queued is waited for, on every stream. What it does later is the
    caller's to order, which the default stream or a borrowed one does by itself.

    Args:
        obj: A NumPy array, or any object with `__dlpack__`, such as a PyTorch tensor.
        stream: The stream that the library is told of; by default the current one.

    Returns:
        A tensor that keeps the memory alive. It is read-only if the array is.

    Raises:
        ArgumentError: The object's type or alignment cannot be used, or it refuses the export.
        DeviceNotFoundError: No installed plugin has its device.

    Example:
        >>> array = np.zeros(2)
        >>> _ = hal.add(array, 1, out=hal.from_dlpack(array))
        >>> array.tolist()
        [1.0, 1.0]
    """
    if isinstance(obj, Tensor):
        return obj
    if isinstance(obj, np.ndarray):
        return Tensor(adopt_array(obj, "from_dlpack: the array"))
    given = stream_state(stream)
    view = importing.as_view(obj, "from_dlpack: the object", given, for_any_stream=True)
    stream_for(view.layout.device, given)
    return Tensor(view)


@recovering
def numpy(view: View, copy: bool) -> NDArray[Any]:
    """Implement `Tensor.numpy`."""
    return with_host.download(view) if copy else exporting.share_with_numpy(view)


@recovering
def move(view: View, spec: Any, stream: Stream | None) -> View:
    """Implement `Tensor.to`."""
    return assigning.move(view, device_state(device(spec)), stream_state(stream))


@recovering
def contiguous(view: View) -> View:
    """Return a contiguous copy."""
    if TRACE.get():
        return view_of(elementwise.copy(Tensor(view), order="C"))
    return assigning.duplicate(view, stream_for(view.layout.device))


@recovering
def copy_from(destination: View, source: Any, stream: Stream | None) -> Event:
    """Implement `Tensor.copy_from`."""
    check_writable(destination, "copy_from: the destination")
    given, what = stream_state(stream), "copy_from: the source"
    if tracer := TRACE.get():
        device = destination.layout.device
        values = None if type(source) is Tensor else importing.as_array(source, what)
        source = source if values is None else tracer.from_array(device, values, None)
        assigning.check_fit(destination.layout.spec, source.shape, source.dtype, values)
        elementwise.copy(elementwise.copy(source.to(facade(device))), out=Tensor(destination))
        return Event(device, None)
    source = importing.as_source(source, what, given)
    return Event(*assigning.copy_into(destination, source, given))


def operate(name: str, *operands: Any, out: Tensor | None = None) -> Any:
    """Implement an operator. With a NumPy array, or anything else, the other side decides."""
    for operand in operands:
        if type(operand) is not Tensor and (name == "matmul" or not is_number(operand)):
            return NotImplemented
    function = getattr(_HOMES.get(name, functions), name)
    if out is not None and (name == "matmul" or _is_tangled(operands[1], out)):
        return elementwise.copy(_like(out, function(*operands)), out=out)
    return function(*operands, out=out)


def _is_tangled(other: Any, out: Tensor) -> bool:
    """Say whether working in place needs a temporary: to narrow the result, or for an overlap."""
    if type(other) is not Tensor:
        return False
    a, b = view_of(other), view_of(out)
    return other.dtype != out.dtype or (overlap(a, b) and not is_same_view(a, b))


def _like(out: Tensor, result: Tensor) -> Tensor:
    if category(result.dtype) > category(out.dtype):
        raise ArgumentError(f"The result is {result.dtype}, so it cannot replace {out.dtype} data.")
    return result


def text(tensor: Tensor) -> str:
    """Implement `str(tensor)`."""
    try:
        values = np.array2string(tensor.numpy(), separator=", ", prefix="Tensor(")
    except HalError as error:
        return f"{tensor!r}, which cannot be read: {error}"
    return f"Tensor({values}, dtype={tensor.dtype.name}, device={tensor.device})"
