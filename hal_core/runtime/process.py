"""Opening devices, and what becomes of them at a fork and at exit."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading

from hal_core.contract import (
    BackendError,
    DeviceInfo,
    DeviceLostError,
    DeviceNotFoundError,
    Validity,
)
from hal_core.discovery.plugin import Plugin
from hal_core.runtime.opened import ABANDONED_WORK, OPENED, OpenDevice
from hal_core.runtime.ordering import ORDER

SETUP = threading.RLock()
"""Held while a device or its default stream is made. A fork renews it, so never import it."""

_spoilt_by_fork: dict[Plugin, str] = {}


def check_validity(info: DeviceInfo) -> None:
    """Raise for a device that is present but cannot be used."""
    if info.validity is not Validity.VALID:
        raise DeviceNotFoundError(
            f"{info} ({info.name}, capability {info.capability}) cannot be used: "
            f"{info.validity.replace('_', ' ')}. `hal devices` lists the others."
        )


def open_device(info: DeviceInfo, plugin: Plugin) -> OpenDevice:
    """Create a device's context."""
    if plugin in _spoilt_by_fork:
        raise DeviceLostError(_spoilt_by_fork[plugin])
    check_validity(info)
    if info not in plugin.devices():
        raise DeviceNotFoundError(
            f"{info} ({info.uuid}) is no longer visible under that name, since a visibility "
            "variable has changed. Ask `hal.device` for it again."
        )
    return OpenDevice(info, plugin, plugin.open_device(info))


def _before_fork() -> None:
    # The child cannot ask, so learn now which results are complete.
    for opened in OPENED:
        if opened.context.survives_fork:
            for lane in opened.all_lanes():
                lane.poll()
    ORDER.acquire()


def _in_child() -> None:
    global SETUP
    SETUP = threading.RLock()
    ORDER.release()
    for opened in OPENED:
        ABANDONED_WORK.append([opened.capture_stream, *(lane.native for lane in opened.lanes)])
        opened.capture_lock, opened.capture_stream = threading.Lock(), None
        for lane in opened.lanes:
            lane.reset_after_fork()
        if opened.context.survives_fork:
            opened.abandon_work(BackendError("it was still queued when the process forked."))
            continue
        opened.fault = _spoilt_by_fork[opened.plugin] = (
            f"{opened.info} was opened before this process was forked, so {opened.plugin.name} "
            "devices cannot be used in it. Use the 'spawn' start method, or fork before the first "
            "use of a device."
        )
        opened.abandon_work(DeviceLostError(opened.fault))


def _leak_at_exit() -> None:
    # Queued work may still be running while the interpreter is torn down, and the vendor's
    # library may be gone before our objects are. The operating system reclaims it all.
    for immortal in (OPENED, ABANDONED_WORK):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))


atexit.register(_leak_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=ORDER.release, after_in_child=_in_child
    )
