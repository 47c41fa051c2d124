"""Torch's tensors as hal's: in place on torch's own device, and as copies on any other."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import hal_core as hal
from hal_core.contract import BoundedCache
from hal_core.contract._recovery import recovering
from hal_core.integrations.torch.compiler.aten import DTYPES
from hal_core.runtime.device import device_state
from hal_core.runtime.tensors.foreign import adopt, unordered

_MOST_ADDRESSES = 8192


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


@recovering
def _wrap(tensor: torch.Tensor, device: hal.Device, owner: object = None) -> hal.Tensor:
    # Not `Device.wrap`, whose checks of a user's numbers take as long again.
    place = tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), DTYPES[tensor.dtype]
    return hal.Tensor(adopt(device_state(device), *place, owner))


def lender(device: hal.Device, is_written: bool) -> Callable[[torch.Tensor], hal.Tensor]:
    """Return what gives a tensor's own memory, for work that torch's current stream orders.

    It holds no reference, since torch reuses memory in that stream's order.
    """
    known = _addresses(device)

    def lend(tensor: torch.Tensor) -> hal.Tensor:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        found = known.get(key)
        if found is None:
            found = known.put(key, unordered(_wrap(tensor, device)))
        # A failed write must not spoil the next tensor at its address.
        return unordered(found) if is_written else found

    return lend


@functools.cache
def _addresses(device: hal.Device) -> BoundedCache[tuple[Any, ...], hal.Tensor]:
    return BoundedCache(_MOST_ADDRESSES)


def number_on(device: hal.Device) -> Callable[[torch.Tensor], hal.Tensor]:
    """Return what takes a scalar on the CPU, which torch lets join an accelerator's tensors."""
    return lambda tensor: device.full((), tensor.item(), DTYPES[tensor.dtype])


def constant(tensor: torch.Tensor, device: hal.Device) -> Any:
    """Return a tensor as jit takes a constant without copying it: read-only."""
    if tensor.device.type != "cpu":
        return hal.broadcast_to(_wrap(tensor, device, tensor.detach()), tuple(tensor.shape))
    array = host_array(tensor)
    array.flags.writeable = False
    return array


def download(source: hal.Tensor, target: torch.Tensor) -> None:
    """Copy a tensor from its device, and wait for that."""
    if source.size:
        hal.from_dlpack(host_array(target)).copy_from(source).synchronize()
