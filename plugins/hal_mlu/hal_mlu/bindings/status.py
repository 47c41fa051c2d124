"""The codes that CNRT and CNDrv share, and the errors that they become."""

from __future__ import annotations

from enum import IntEnum

from hal_core.contract import BackendError, DeviceLostError, HalError, OutOfMemoryError


class Status(IntEnum):
    """The codes that are acted on."""

    NOT_READY = 1
    NOT_INITIALIZED = 100002
    NO_DEVICE = 100004
    NO_HOST_MEMORY = 100010
    FILE_NOT_FOUND = 100012
    MIXED_CARDS = 100013
    NOT_SUPPORTED = 100050
    NO_DEVICE_MEMORY = 100100
    KERNEL_TIMED_OUT = 100121
    KERNEL_ASSERTION = 100128
    ILLEGAL_ADDRESS = 100131
    KERNEL_TRAP = 100132
    KERNEL_USER_TRAP = 100133
    KERNEL_FAULT = 100200
    INVALID_FATBIN = 100300
    NOT_FOUND = 100301
    INVALID_KERNEL = 100302
    UNSUPPORTED_TOOLCHAIN = 100303
    NO_KERNEL = 101312
    BAD_IMAGE = 101313
    WRONG_ARCHITECTURE = 101315
    BUSY = 632014


STILL_RUNNING = frozenset({Status.NOT_READY, Status.BUSY})
"""Releases differ in which of these a query gives."""
_FATAL = frozenset(
    {
        Status.KERNEL_TIMED_OUT,
        Status.KERNEL_ASSERTION,
        Status.ILLEGAL_ADDRESS,
        Status.KERNEL_TRAP,
        Status.KERNEL_USER_TRAP,
        Status.KERNEL_FAULT,
    }
)
MIXED_CARDS_ADVICE = (
    "The driver refuses to show cards of different generations to one process. List cards of one "
    "generation in CN_VISIBLE_DEVICES, or start the program with `hal run`."
)


def error(function: str, status: int, explanation: str | None) -> HalError:
    """Return the error for a call that failed."""
    message = f"{function} failed with code {status}" + (
        f" ({explanation})." if explanation else "."
    )
    if status in (Status.NO_HOST_MEMORY, Status.NO_DEVICE_MEMORY):
        return OutOfMemoryError(message)
    if status in _FATAL:
        return DeviceLostError(f"{message} A kernel has faulted, so restart the process.")
    if status == Status.MIXED_CARDS:
        message += f" {MIXED_CARDS_ADVICE}"
    return BackendError(message, call=function, code=status)
