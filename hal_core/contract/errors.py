"""Every error that the library raises. A message gives the bad value and what to do next."""

from __future__ import annotations


class HalError(Exception):
    """The base of every error of this library."""


class ArgumentError(HalError, ValueError):
    """An argument is wrong. Nothing was run."""


class UnsupportedError(HalError):
    """The request is valid, but this device or its entries cannot do it."""


class DeviceNotFoundError(HalError):
    """No usable device matches the request."""


class BackendUnavailableError(DeviceNotFoundError):
    """A backend cannot work on this machine. `fix` says what its user can do about that.

    `hardware_present` says that the vendor's devices or driver are there, but unusable. A lease
    then fails, where it would otherwise give the CPU.
    """

    def __init__(
        self, reason: str, *, fix: str | None = None, hardware_present: bool = False
    ) -> None:
        super().__init__(reason)
        self.fix = fix
        self.hardware_present = hardware_present


class DeviceBusyError(HalError):
    """The devices that would do are leased by others."""


class DeviceLostError(HalError):
    """The device's context is dead, and nothing more can run on it in this process."""


class OutOfMemoryError(HalError, MemoryError):
    """The device has no room for an allocation."""


class WaitTimeoutError(HalError, TimeoutError):
    """The work had not finished in the time given. It goes on running."""


class CaptureError(HalError):
    """The call cannot be part of a graph, or cannot be made while one is captured."""


class BackendError(HalError):
    """Work on the device failed.

    Args:
        message: What failed.
        call: The vendor's function, where it is known. Kept as an attribute.
        code: The vendor's error code, likewise.
    """

    def __init__(self, message: str, *, call: str | None = None, code: int | None = None) -> None:
        super().__init__(message)
        self.call = call
        self.code = code


class PluginError(HalError):
    """A plugin could not be loaded, or broke the contract."""


class HalWarning(UserWarning):
    """The category of every warning of this library."""
