"""Torch's tensors as constants and numbers of hal's, and their copies to and from its devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import hal_core as hal
from hal_core.integrations.torch.placement import DTYPES, _wrap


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


def number_on(device: hal.Device) -> Callable[[torch.Tensor], hal.Tensor]:
    """Return what takes a scalar on the CPU, which torch lets join an accelerator's tensors."""
    return lambda tensor: device.full((), tensor.item(), DTYPES[tensor.dtype])


def constant(tensor: torch.Tensor) -> Any:
    """Return a tensor as jit takes a constant without copying it: read-only."""
    if tensor.device.type != "cpu":
        return hal.broadcast_to(_wrap(tensor, tensor.detach()), tuple(tensor.shape))
    array = host_array(tensor)
    array.flags.writeable = False
    return array


def download(source: hal.Tensor, target: torch.Tensor) -> None:
    """Copy a tensor from its device, and wait for that."""
    if source.size:
        hal.from_dlpack(host_array(target)).copy_from(source).synchronize()
