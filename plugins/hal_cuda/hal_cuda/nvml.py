"""NVML, which describes the cards without starting CUDA."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from hal_core.contract import BackendUnavailableError

CLOCK_SM: int = pynvml.NVML_CLOCK_SM


_lock = threading.RLock()
_initialised = False


@contextmanager
def session() -> Iterator[None]:
    """Make NVML ready for `ask`. It stays so afterwards, since starting it is slow."""
    global _initialised
    with _lock:
        if not _initialised:
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError as error:
                raise _unavailable(error) from error
            _initialised = True
        yield


def shut_down() -> None:
    """Close NVML until the next session."""
    global _initialised
    with _lock:
        if _initialised:
            _initialised = False
            ask("nvmlShutdown")


def ask(function: str, *args: object) -> Any:
    """Return NVML's answer, or None if this card, driver or user does not get one."""
    try:
        return getattr(pynvml, function)(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # Some drivers for WSL garble their text.
        return None


def _unavailable(error: Any) -> BackendUnavailableError:
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return BackendUnavailableError(
            "no NVIDIA driver is installed (its NVML library was not found)",
            fix="If this machine has an NVIDIA GPU, install its driver; in a container, pass the "
            "GPU in (`docker run --gpus all`).",
        )
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return BackendUnavailableError(
            "the NVIDIA driver's kernel module and libraries have different versions",
            fix="Restart the machine, to load the module that was installed last.",
            hardware_present=True,
        )
    return BackendUnavailableError(
        f"the NVIDIA driver does not answer (NVML: {error})",
        fix="Make `nvidia-smi` work: load or reinstall the driver; check access to /dev/nvidia*.",
        # A machine without a card often has the libraries, but never a loaded driver.
        hardware_present=error.value != pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    )


def _before_fork() -> None:
    """A child must inherit neither NVML's open devices nor a session of another thread."""
    _lock.acquire()
    shut_down()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
    )
