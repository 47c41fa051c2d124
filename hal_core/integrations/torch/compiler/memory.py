"""Torch's tensors as hal's: in place on torch's own device, and as copies on any other."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import hal_core as hal
from hal_core.integrations.torch.compiler.aten import DTYPES

_wrappers: weakref.WeakSet[Wrapper] = weakref.WeakSet()


def host_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return a tensor on the CPU as an array that shares its memory, and keeps that alive."""
    dtype = DTYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    # Not `Tensor.numpy`, which has no bfloat16, and forbids the storage ever to grow.
    return np.asarray(_Exposed(tensor.detach())).view(dtype)


class _Exposed:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, size = tensor, tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": f"u{size}",
        }


def wrap(tensor: torch.Tensor, device: hal.Device, owner: object = None) -> hal.Tensor:
    """Return a tensor's own memory.

    Work on torch's current stream needs no owner, since torch reuses memory in that stream's order.
    """
    dtype = DTYPES[tensor.dtype]
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return device.wrap(tensor.data_ptr(), tuple(tensor.shape), dtype, strides=strides, owner=owner)


class Wrapper:
    """Wraps the tensors that pass one point of a graph, where the same addresses come again."""

    def __init__(self, device: hal.Device, most: int) -> None:
        self._device, self._most = device, most
        self.known: dict[tuple[Any, ...], hal.Tensor] = {}
        _wrappers.add(self)

    def __call__(self, tensor: torch.Tensor) -> hal.Tensor:
        key = tensor.data_ptr(), tensor.shape, tensor.stride()
        found = self.known.get(key)
        if found is None:
            if len(self.known) >= self._most:
                self.known.clear()
            found = self.known[key] = wrap(tensor, self._device)
        return found


def forget_addresses() -> None:
    """Drop all that is wrapped, since memory that failed work should have written stays spoiled."""
    for wrapper in list(_wrappers):
        wrapper.known.clear()


def number_on(device: hal.Device) -> Callable[[torch.Tensor], hal.Tensor]:
    """Return what takes a scalar on the CPU, which torch lets join an accelerator's tensors."""
    return lambda tensor: device.full((), tensor.item(), DTYPES[tensor.dtype])


def constant(tensor: torch.Tensor, device: hal.Device) -> Any:
    """Return a tensor as jit takes a constant without copying it: read-only."""
    if tensor.device.type != "cpu":
        return hal.broadcast_to(wrap(tensor, device, tensor.detach()), tuple(tensor.shape))
    array = host_array(tensor)
    array.flags.writeable = False
    return array


def download(source: hal.Tensor, target: torch.Tensor) -> None:
    """Copy a tensor from its device, and wait for that."""
    if source.size:
        hal.from_dlpack(host_array(target)).copy_from(source).synchronize()
