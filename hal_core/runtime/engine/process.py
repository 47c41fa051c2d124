"""Opening devices, and what becomes of them at a fork and at exit."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os

from hal_core.contract import (
    BackendError,
    DeviceInfo,
    DeviceLostError,
    DeviceNotFoundError,
    Validity,
)
from hal_core.contract._recovery import new_lock
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import DLPACK_CPU, Registry
from hal_core.runtime.engine import host
from hal_core.runtime.engine.device_state import ABANDONED_WORK, DeviceState
from hal_core.runtime.engine.launching import Launcher
from hal_core.runtime.engine.ordering import ORDER_LOCK

SETUP = new_lock()
"""Held while a device or its default stream is made. A fork renews it, so never import it."""

_open_devices: dict[tuple[Plugin, DeviceInfo], DeviceState] = {}
_lost_by_fork: dict[Plugin, str] = {}


def check_validity(info: DeviceInfo) -> None:
    """Raise for a device that is present but cannot be used."""
    if info.validity is not Validity.VALID:
        raise DeviceNotFoundError(
            f"{info} ({info.name}, capability {info.capability}) cannot be used: "
            f"{info.validity.replace('_', ' ')}. `hal devices` lists the others."
        )


def open_device(plugin: Plugin, info: DeviceInfo) -> DeviceState:
    """Return a device's state, creating its context the first time."""
    if (plugin, info) not in _open_devices:
        with SETUP:
            if (plugin, info) not in _open_devices:
                _open_devices[plugin, info] = _open(plugin, info)
    return _open_devices[plugin, info]


@functools.lru_cache(maxsize=8)
def host_device(plugins: Registry) -> DeviceState:
    """Return the device that NumPy arrays are on: the CPU plugin's, if that is installed."""
    for info in plugins.dlpack_devices(DLPACK_CPU):
        return open_device(plugins.owner(info), info)
    return open_device(host.PLUGIN, host.HOST_INFO)


def _open(plugin: Plugin, info: DeviceInfo) -> DeviceState:
    if plugin in _lost_by_fork:
        raise DeviceLostError(_lost_by_fork[plugin])
    check_validity(info)
    if info not in plugin.devices():
        raise DeviceNotFoundError(
            f"{info} ({info.uuid}) is no longer visible under that name, since a visibility "
            "variable has changed. Ask `hal.device` for it again."
        )
    device = DeviceState(info, plugin, plugin.open_device(info))
    device.context._services = Launcher(device)
    return device


def _before_fork() -> None:
    # The child cannot ask, so learn now which results are complete.
    for device in list(_open_devices.values()):
        if device.context.survives_fork:
            for queue in device.all_queues():
                queue.poll()
    ORDER_LOCK.acquire()


def _in_child() -> None:
    global SETUP
    SETUP = new_lock()
    ORDER_LOCK.release()
    for device in list(_open_devices.values()):
        ABANDONED_WORK.append([device.capture_streams, *(queue.native for queue in device.queues)])
        device.capture_lock, device.capture_streams = new_lock(), {}
        for queue in device.queues:
            queue.reset_after_fork()
        if device.context.survives_fork:
            device.abandon_work(BackendError("it was still queued when the process forked."))
            continue
        device.fault = _lost_by_fork[device.plugin] = (
            f"{device.info} was opened before this process was forked, so {device.plugin.name} "
            "devices cannot be used in it. Use the 'spawn' start method, or fork before the first "
            "use of a device."
        )
        device.abandon_work(DeviceLostError(device.fault))


def _leak_at_exit() -> None:
    # Queued work may still be running while the interpreter is torn down, and the vendor's
    # library may be gone before our objects are. The operating system reclaims it all.
    for immortal in (_open_devices, ABANDONED_WORK):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))


atexit.register(_leak_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=ORDER_LOCK.release, after_in_child=_in_child
    )
