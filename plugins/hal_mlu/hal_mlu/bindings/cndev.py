"""CNDev: the cards and their load. It makes no context, and a process may fork after using it."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from dataclasses import dataclass

from hal_core.contract import BackendError, BackendUnavailableError, HalError
from hal_mlu import libraries
from hal_mlu.bindings.library import INT, POINTER, Library

_NO_DRIVER, _UNSUPPORTED_VERSION, _TOO_SMALL, _NO_DEVICES = 1, 3, 9, 12
_VERSIONS = (6, 5)
# Structs have grown without a change of version, so each gets far more room than it needs.
_ROOM = 4096
_PROCESS = struct.Struct("iIQQ")
_MOST_PROCESSES = 1 << 16
_MEGABYTE = 1 << 20


@dataclass(frozen=True)
class Card:
    """A card, by CNDev's handle for it. A fact that cannot be had is None."""

    handle: int

    def uuid(self) -> str:
        """Return the 36 characters that identify it. It is an error if they are unknown."""
        (text,) = struct.unpack_from("4x37s", _ask("cndevGetUUID", self.handle))
        return str(text.partition(b"\0")[0].decode(errors="replace"))

    def name(self) -> str | None:
        """Return its model's name."""
        return cndev.text("cndevGetCardNameStringByDevId", self.handle)

    def number(self, function: str) -> int | None:
        """Return the number that follows the version in a function's struct."""
        found = self._optional(function, "4xi")
        return found[0] if found else None

    def driver_version(self) -> str | None:
        """Return the version of the kernel driver."""
        found = self._optional("cndevGetVersionInfo", "16x3I")
        return ".".join(map(str, found)) if found else None

    def memory(self) -> tuple[int, int] | None:
        """Return its total and its used bytes."""
        if cndev.has("cndevGetMemoryUsageV2"):  # the one struct without a version
            room = ctypes.create_string_buffer(_ROOM)
            failed = cndev.function("cndevGetMemoryUsageV2")(room, self.handle)
            found = None if failed else struct.unpack_from("qq", room)
        else:
            found = self._optional("cndevGetMemoryUsage", "8xqq")
        if not found or not 0 <= found[1] <= found[0] or not found[0]:
            return None
        return found[0] * _MEGABYTE, found[1] * _MEGABYTE

    def processes(self) -> list[tuple[int, int]] | None:
        """Return the pid and the bytes of each process that uses it."""
        if not cndev.has("cndevGetProcessInfo"):
            return None
        capacity = 16
        while capacity <= _MOST_PROCESSES:
            count = ctypes.c_uint32(capacity)
            room = ctypes.create_string_buffer(
                _PROCESS.pack(_start(os.getpid()), 0, 0, 0) * capacity, capacity * _PROCESS.size
            )
            status = cndev.function("cndevGetProcessInfo")(ctypes.byref(count), room, self.handle)
            if not status:
                rows = _PROCESS.iter_unpack(room.raw[: count.value * _PROCESS.size])
                return [(pid, kibibytes << 10) for _, pid, kibibytes, _ in rows]
            if status != _TOO_SMALL:
                break
            capacity *= 8
        return None

    def _optional(self, function: str, layout: str) -> tuple[int, ...] | None:
        try:
            return struct.unpack_from(layout, _ask(function, self.handle))
        except HalError:
            return None


def cards() -> list[Card]:
    """List the cards in CNDev's order, which need not be the driver's."""
    (count,) = struct.unpack_from("4xI", _ask("cndevGetDeviceCount"))
    by_index = "cndevGetDeviceHandleByIndex"
    if not cndev.has(by_index):
        return [Card(index) for index in range(count)]
    return [Card(cndev.fetch_last(by_index, INT, index)) for index in range(count)]


def version() -> str:
    """Return the library's version."""
    return ".".join(map(str, struct.unpack_from("4x3I", _ask("cndevGetLibVersion"))))


def _ask(function: str, *args: int) -> bytes:
    room = _with_version(_start(os.getpid()))
    cndev.call(function, room, *args)
    return room.raw


def _with_version(number: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack("i", number), _ROOM)


@functools.cache
def _start(pid: int) -> int:
    """Return the version of its structs. It is never released, as other libraries may use it."""
    status = cndev.function("cndevInit")(0)
    if status in (_NO_DRIVER, _NO_DEVICES):
        raise BackendUnavailableError(
            f"Neuware is installed, but there is no {'driver' if status == _NO_DRIVER else 'card'}",
            fix="Check that `cnmon` lists a card, and that a container is given its device files.",
            hardware_present=libraries.has_device_files(),
        )
    if status:
        raise _error("cndevInit", status)
    for number in _VERSIONS:
        if cndev.function("cndevGetDeviceCount")(_with_version(number)) != _UNSUPPORTED_VERSION:
            return number
    raise BackendUnavailableError(
        f"{libraries.load('cndev').path} speaks neither version 5 nor version 6 of CNDev's API",
        fix="Upgrade hal-mlu, or install a Neuware release from 2022 or later.",
        hardware_present=libraries.has_device_files(),
    )


def _error(function: str, code: int) -> HalError:
    explanation = cndev.text("cndevGetErrorString", code)
    message = f"{function} failed with code {code} ({explanation})."
    return BackendError(message, call=function, code=code)


_ABOUT_A_CARD = (
    "cndevGetUUID",
    "cndevGetCardName",
    "cndevGetCoreCount",
    "cndevGetClusterCount",
    "cndevGetVersionInfo",
    "cndevGetDeviceUtilizationInfo",
    "cndevGetMemoryUsage",
    "cndevGetMemoryUsageV2",
)
cndev: Library = Library(
    "cndev",
    {
        "cndevInit": (INT,),
        "cndevGetErrorString": (INT,),
        "cndevGetLibVersion": (POINTER,),
        "cndevGetDeviceCount": (POINTER,),
        "cndevGetDeviceHandleByIndex": (INT, POINTER),
        "cndevGetCardNameStringByDevId": (INT,),
        "cndevGetProcessInfo": (POINTER, POINTER, INT),
        **dict.fromkeys(_ABOUT_A_CARD, (POINTER, INT)),
    },
    _error,
)
