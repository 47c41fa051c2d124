"""The devices and libraries that there are. Nothing here loads a driver into this process."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from hal_core.contract import (
    BackendUnavailableError,
    DeviceInfo,
    DeviceUsage,
    LibraryInfo,
    Validity,
)

if TYPE_CHECKING:
    from hal_opencl.probe import Facts

BACKEND = "opencl"
VISIBILITY_VARIABLE = "HAL_OPENCL_VISIBLE_DEVICES"
GROUP_SIZE = 64
"""The workers in a group of each of this plugin's kernels."""

_OLDEST_VERSION = (1, 2)
_INSTALL = "Install your GPU vendor's OpenCL driver, or PoCL (pocl-opencl-icd) for the CPU."
_MEND = "Reinstall that driver, or remove the .icd file that names it."


def enumerate_devices() -> list[DeviceInfo]:
    """List the visible devices, accelerators first."""
    from hal_opencl import drivers

    visible = os.environ.get(VISIBILITY_VARIABLE)
    if visible is not None and not visible.strip():
        return []
    installed = drivers.survey()
    if not installed:
        raise BackendUnavailableError("no OpenCL driver is installed", fix=_INSTALL)
    found: dict[str, Facts] = {}
    for driver in installed:
        for facts in driver.devices:
            found.setdefault(facts["uuid"].lower(), facts)  # Two drivers may serve one card.
    broken = [driver for driver in installed if driver.problem]
    if broken and not found:
        # Not `hardware_present`: stale .icd files are common on machines with no GPU.
        reasons = (f"the OpenCL driver {d.library} is unusable: {d.problem}" for d in broken)
        raise BackendUnavailableError("; ".join(reasons), fix=_MEND)
    devices = sorted(found.values(), key=lambda facts: facts["is_cpu"])
    if visible is not None:
        by_token = found | {str(place): facts for place, facts in enumerate(devices)}
        named = (by_token.get(token.strip().lower()) for token in visible.split(","))
        devices = list({facts["uuid"]: facts for facts in named if facts}.values())
    return [_info(index, facts) for index, facts in enumerate(devices)]


def usage(info: DeviceInfo) -> DeviceUsage | None:
    """OpenCL has no telemetry, but a CPU device's memory is the host's."""
    if info.is_accelerator or info.total_memory is None:
        return None
    try:
        with open("/proc/meminfo") as file:
            available = re.search(r"^MemAvailable:\s*(\d+) kB", file.read(), re.MULTILINE)
    except OSError:
        return None
    if available is None:
        return None
    return DeviceUsage(free_memory=min(int(available[1]) * 1024, info.total_memory))


def libraries() -> list[LibraryInfo]:
    """List PyOpenCL and each installed driver."""
    from importlib.metadata import version

    from hal_opencl import drivers

    try:
        folder = drivers.extension_module().parent
    except BackendUnavailableError as error:
        return [LibraryInfo(name="pyopencl", problem=f"{error}. {error.fix}")]
    found = [LibraryInfo(name="pyopencl", version=version("pyopencl"), path=str(folder))]
    for driver in drivers.survey():
        versions = sorted({facts["driver_version"] for facts in driver.devices})
        found.append(
            LibraryInfo(
                name=os.path.basename(driver.library) or "OpenCL",
                version=", ".join(versions) or None,
                path=driver.library if os.path.isabs(driver.library) else None,
                problem=driver.problem and f"{driver.problem}. {_MEND}",
            )
        )
    return found


def _info(index: int, facts: Facts) -> DeviceInfo:
    match = re.match(r"OpenCL (\d+)\.(\d+)", facts["version"])
    version = (int(match[1]), int(match[2])) if match else None
    usable = (
        version is not None
        and version >= _OLDEST_VERSION
        and facts["available"]
        and facts["has_compiler"]
        and facts["has_int64"]
        and facts["largest_group"] >= GROUP_SIZE
    )
    return DeviceInfo(
        backend=BACKEND,
        index=index,
        uuid=facts["uuid"],
        name=facts["name"],
        is_accelerator=not facts["is_cpu"],
        capability=version,
        compute_units=facts["compute_units"] or None,
        clock_mhz=facts["clock_mhz"] or None,
        total_memory=facts["total_memory"] or None,
        validity=Validity.VALID if usable else Validity.UNSUPPORTED_CAPABILITY,
        extra={
            "platform": facts["platform"],
            "driver_version": facts["driver_version"],
            "float64": facts["has_float64"],
            "largest_allocation": facts["largest_allocation"] or None,
        },
    )
