"""Torch's devices, streams and memory as hal's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import hal_core as hal
from hal_core.contract import BoundedCache
from hal_core.contract._recovery import recovering
from hal_core.integrations.torch.routing import stream_identifier
from hal_core.runtime.device import device_state
from hal_core.runtime.tensors.foreign import adopt, unordered

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    **{getattr(torch, name): np.dtype(name) for name in _NAMES.split()},
    torch.bfloat16: np.dtype(hal.bfloat16),
}
_FLOATS = frozenset(dtype for dtype in DTYPES if dtype.is_floating_point)
# Torch's allocator hands out the same addresses again, and checking one asks the driver.
_known: BoundedCache[tuple[Any, ...], hal.Tensor] = BoundedCache(8192)


def torch_device(device: hal.Device | str | int = "auto") -> torch.device:
    """Return torch's name for a device, such as one from a lease."""
    device = hal.device(device)
    kind = _torch_names().get(device.info.backend)
    if kind is None:
        raise hal.UnsupportedError(
            f"PyTorch has no name for {device}. It can use the devices of: "
            f"{', '.join(_torch_names()) or 'no installed plugin'}."
        )
    module = getattr(torch, kind, None)
    if module is None or not module.is_available():
        raise hal.UnsupportedError(
            f"PyTorch {torch.__version__} cannot use {device}. Install a build with {kind} "
            "support, or import the vendor's extension first."
        )
    return (
        torch.device(kind, device.info.index) if device.info.is_accelerator else torch.device(kind)
    )


def current_stream(tensor: torch.Tensor) -> hal.Stream:
    """Return the stream on which torch would now work on this tensor, as a stream of hal's."""
    if not isinstance(tensor, torch.Tensor):
        raise hal.ArgumentError(f"current_stream: {tensor!r} is not a torch tensor.")
    device = _hal_device(tensor.device)
    if not device.info.is_accelerator:
        return device.default_stream
    return device.borrow_stream(
        torch.get_device_module(tensor.device).current_stream(tensor.device)
    )


def launch(
    operation: Callable[..., hal.Tensor], out: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Queue an operation of hal on `lent` tensors, as one of torch's own kernels is queued."""
    kwargs["out"], kwargs["stream"] = lent(out), _launch_stream(out.device)
    if torch.are_deterministic_algorithms_enabled():
        with hal.options(deterministic=True):
            operation(*args, **kwargs)
    else:
        operation(*args, **kwargs)
    return out


def lent(tensor: torch.Tensor | None) -> Any:
    """Return a tensor for one `launch`. Torch's stream alone orders the work on it."""
    if tensor is None:
        return None
    if tensor.dtype not in _FLOATS:
        raise hal.ArgumentError(
            f"A tensor is {tensor.dtype}, but must be float16, bfloat16, float32 or float64. "
            "Convert it with `tensor.float()`."
        )
    return _lend(tensor)


def _lend(tensor: torch.Tensor, is_written: bool = True) -> hal.Tensor:
    """Return a tensor's own memory, for work that torch's current stream orders.

    It holds no reference, since torch reuses memory in that stream's order.
    """
    key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    found = _known.get(key)
    if found is None:
        found = _known.put(key, unordered(_wrap(tensor)))
    # A failed write must not spoil the next tensor at its address.
    return unordered(found) if is_written else found


@recovering
def _wrap(tensor: torch.Tensor, owner: object = None) -> hal.Tensor:
    # Not `Device.wrap`, whose checks of a user's numbers take as long again.
    place = tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), DTYPES[tensor.dtype]
    return hal.Tensor(adopt(device_state(_hal_device(tensor.device)), *place, owner))


def _launch_stream(place: torch.device) -> hal.Stream:
    return _stream_finder(place)()


@functools.cache
def _stream_finder(place: torch.device) -> Callable[[], hal.Stream]:
    device = _hal_device(place)
    if not device.info.is_accelerator:
        default = device.default_stream
        return lambda: default
    module = torch.get_device_module(place)
    is_capturing = getattr(module, "is_current_stream_capturing", bool)
    identify, index = stream_identifier(place), device.info.index
    borrowed: BoundedCache[object, hal.Stream] = BoundedCache(64)

    def find() -> hal.Stream:
        if is_capturing():
            raise hal.CaptureError(
                "hal's operators cannot be part of a graph that PyTorch captures. Run them outside "
                "it, or capture hal's own operations with `stream.capture()`."
            )
        key = identify(index)
        stream = borrowed.get(key)
        if stream is None:
            stream = borrowed.put(key, device.borrow_stream(module.current_stream(index)))
        return stream

    return find


@functools.cache
def _hal_device(place: torch.device) -> hal.Device:
    for backend, kind in _torch_names().items():
        if kind == place.type:
            return hal.device(f"{backend}:{place.index or 0}")
    raise hal.DeviceNotFoundError(
        f"The tensor is on {place}, which no installed plugin provides. Install one, or move the "
        "tensor. `hal doctor` shows the plugins."
    )


def _torch_names() -> dict[str, str]:
    return {
        backend.name: backend.info.aliases["torch"]
        for backend in hal.backends()
        if backend.info is not None and "torch" in backend.info.aliases
    }
