"""The device that a process keeps for life, and the one that "auto" means."""

from __future__ import annotations

import os
import warnings
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hal_core.contract import DeviceBusyError, DeviceInfo, DeviceNotFoundError, HalWarning
from hal_core.contract._recovery import new_lock, recovering
from hal_core.discovery.lookup import find_device
from hal_core.discovery.preferences import preferences
from hal_core.discovery.registry import Registry, registry
from hal_core.selection.leasing import Lease, fall_back, take
from hal_core.selection.lockfiles import device_key
from hal_core.selection.request import Request

if TYPE_CHECKING:
    from hal_core.runtime.device import Device


@dataclass
class _Kept:
    chosen: list[Lease] = field(default_factory=list)
    """Chosen for the caller. There are several only if a later call excluded the earlier ones."""
    named: list[Lease] = field(default_factory=list)
    """Named in a configuration."""


def best_device() -> Device:
    """Lease the best free accelerator for the life of the process.

    Returns:
        The same device on every call. If there is none it is the CPU, with a warning if
        accelerators were busy or broken.

    Raises:
        DeviceNotFoundError: There is no usable device at all.
        DeviceBusyError: All accelerators are busy, and the CPU's plugin is not installed.
    """
    return as_device(keep_best(Request()))


@recovering
def select_device(spec: object) -> Device:
    """Make a device what "auto" means, and give up `best_device`'s lease if that is another.

    Args:
        spec: Anything that `hal.device` takes. "auto" itself undoes an earlier choice.

    Returns:
        The device. No lock is taken.

    Raises:
        DeviceNotFoundError: It is absent or unusable.
    """
    if isinstance(spec, str) and spec.strip().lower() == "auto":
        preferences().selected = None
        return as_device(find_device(spec))
    info = find_device(spec)
    device = as_device(info)
    with _lock:
        preferences().selected = info
        kept = _kept_now()
        for lease in list(kept.chosen):
            if device_key(lease.infos[0]) != device_key(info):
                kept.chosen.remove(lease)
                lease.release()
    return device


@recovering
def keep_best(request: Request) -> DeviceInfo:
    """Return a device that is kept for life and not excluded, leasing the best if need be."""
    with _lock:
        kept = _kept_now()
        for lease in kept.chosen + kept.named:
            if device_key(lease.infos[0]) not in request.excluded:
                return lease.infos[0]
        try:
            kept.chosen.append(take(request))
        except (DeviceBusyError, DeviceNotFoundError) as error:
            fallback = fall_back(request, error)
            try:
                warn_of_fallback(error, stacklevel=5)
            except HalWarning:  # the caller has made warnings errors
                fallback.release()
                raise
            kept.chosen.append(fallback)
        return kept.chosen[-1].infos[0]


@recovering
def keep(info: DeviceInfo) -> None:
    """Lease this very accelerator for life, unless the process already has it."""
    with _lock:
        if device_key(info) not in map(device_key, preferences().leased):
            _kept_now().named.append(take(Request(only=info)))


def warn_of_fallback(error: Exception, stacklevel: int = 4) -> None:
    """Tell the caller of a public function why it gets the CPU."""
    warnings.warn(f"Using the CPU. {error}", HalWarning, stacklevel=stacklevel)


def as_device(info: DeviceInfo) -> Device:
    """Return the runtime's Device, loading the runtime only now."""
    from hal_core.runtime.device import device

    return device(info)


def _kept_now() -> _Kept:
    return _kept.setdefault(registry(), _Kept())


def _renew_lock() -> None:
    global _lock
    _lock = new_lock()


# A forked child keeps these, so that it goes on using its parent's device.
_kept: weakref.WeakKeyDictionary[Registry, _Kept] = weakref.WeakKeyDictionary()
_lock = new_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
