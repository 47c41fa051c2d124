"""The codes that CNRT and CNDrv share, and the errors that they become."""

from __future__ import annotations

from enum import IntEnum

from hal_core.contract import BackendError, DeviceLostError, HalError, OutOfMemoryError


class Status(IntEnum):
    """The codes that callers act on."""

    NOT_READY = 1
    NOT_INITIALIZED = 100002
    NO_DEVICE = 100004
    FILE_NOT_FOUND = 100012
    MIXED_CARDS = 100013
    NOT_SUPPORTED = 100050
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
_OUT_OF_MEMORY = {
    100010: "The host's memory is full.",
    **dict.fromkeys((100053, 100061), "The card's memory or the host's is full."),
    100100: "The card's memory is full.",
    100101: "The process has reached the cap that its environment sets on the card's memory.",
}
# 100120 and 100122 are launches that did not begin, and there is no 100129.
_KERNEL_FAULTS = (100121, *range(100123, 100129), *range(100130, 100139), 100200)
_FATAL = {
    100003: "The driver has gone",
    100016: "The card's memory has an error that ECC cannot correct",
    **dict.fromkeys(_KERNEL_FAULTS, "A kernel has faulted"),
}
MIXED_CARDS_ADVICE = (
    "The driver refuses to show cards of different generations to one process. List cards of one "
    "generation in CN_VISIBLE_DEVICES, or start the program with `hal run`."
)


def error(function: str, status: int, explanation: str | None) -> HalError:
    """Return the error for a call that failed."""
    message = f"{function} failed with code {status}" + (
        f" ({explanation})." if explanation else "."
    )
    if status in _OUT_OF_MEMORY:
        return OutOfMemoryError(f"{message} {_OUT_OF_MEMORY[status]}")
    if status in _FATAL:
        return DeviceLostError(f"{message} {_FATAL[status]}, so restart the process.")
    if status == Status.MIXED_CARDS:
        message += f" {MIXED_CARDS_ADVICE}"
    return BackendError(message, call=function, code=status)
