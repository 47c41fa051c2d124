"""NVML, which describes the cards without starting CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from hal_core.contract import BackendUnavailableError

CLOCK_SM: int = pynvml.NVML_CLOCK_SM


@contextmanager
def session() -> Iterator[None]:
    """Keep NVML initialised. It is shut down again, so that a forked child inherits nothing."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise _unavailable(error) from error
    try:
        yield
    finally:
        ask("nvmlShutdown")


def ask(function: str, *args: object) -> Any:
    """Return NVML's answer, or None if this card, driver or user does not get one."""
    try:
        return getattr(pynvml, function)(*args)
    except pynvml.NVMLError:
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
