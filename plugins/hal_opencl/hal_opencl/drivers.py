"""Finds the installed OpenCL drivers (ICDs), and asks each for its devices in a helper process.

Listing devices starts a driver's threads, which a fork does not survive, and a broken driver takes
its process down with it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hal_core.contract import BackendUnavailableError
from hal_core.contract.toolkit import Helper
from hal_opencl import probe

PATIENCE_SECONDS = 30.0
SYSTEM = ""
"""Stands for all drivers at once, where the system does not list them in files."""

# What drivers read in order to decide which devices there are.
_SETTING_PREFIXES = ("CUDA_", "GPU_", "HIP_", "HSA_", "OCL_", "POCL_", "ROCR_", "RUSTICL_", "ZE_")


@dataclass(frozen=True)
class Driver:
    """A driver's library, and its devices or why it cannot be asked."""

    library: str
    devices: tuple[probe.Facts, ...] = ()
    problem: str | None = None


def turn_off_homeless_cache() -> None:
    """Keep PyOpenCL from failing for want of a folder to cache in. Call it before the import."""
    if not os.path.isabs(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~")):
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")


def extension_module() -> Path:
    """Return the path of PyOpenCL's compiled module, without importing it."""
    package = importlib.util.find_spec("pyopencl")
    folders = package and package.submodule_search_locations
    module = importlib.machinery.PathFinder.find_spec("_cl", list(folders or ()))
    if module is None or module.origin is None:
        raise BackendUnavailableError("PyOpenCL is not installed", fix="Run: pip install pyopencl")
    return Path(module.origin)


def survey() -> tuple[Driver, ...]:
    """Return every installed driver. They are asked again only if a setting of theirs changes."""
    settings = frozenset(
        item for item in os.environ.items() if item[0].startswith(_SETTING_PREFIXES)
    )
    return _survey(_installed_libraries(), settings)


@contextlib.contextmanager
def hiding_broken_drivers() -> Iterator[None]:
    """Keep broken drivers from a loader that starts in this block; it would load them all."""
    drivers = survey()
    working = [driver.library for driver in drivers if driver.problem is None]
    if len(working) == len(drivers):
        yield
        return
    with _loader_settings(working) as settings:
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _installed_libraries() -> tuple[str, ...]:
    if sys.platform in ("darwin", "win32"):
        return (SYSTEM,)
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    vendors = os.environ.get("OPENCL_VENDOR_PATH")
    chosen = os.environ.get("OCL_ICD_VENDORS")
    files: list[Path] = []
    if not chosen:
        folders = [vendors] if vendors else ["/etc/OpenCL/vendors", _environment_vendors()]
        folders.append(str(extension_module().with_name(".libs")))  # drivers installed by pip
        files = [file for folder in folders for file in _icd_files(folder)]
    elif os.path.isdir(chosen):
        files = _icd_files(chosen)
    elif chosen.endswith(".icd"):
        files = [Path(vendors or "/etc/OpenCL/vendors", chosen), Path(chosen)]
    else:
        libraries.append(chosen)
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # The loader skips these too.
            name = file.read_text().strip().partition("\n")[0]
            beside = file.parent / name
            libraries.append(str(beside.absolute()) if beside.is_file() else name)
    return tuple(dict.fromkeys(name for name in libraries if name and "\0" not in name))


def _environment_vendors() -> str:
    return os.path.join(sys.prefix, "etc", "OpenCL", "vendors")  # conda's


def _icd_files(folder: str) -> list[Path]:
    try:
        return sorted(Path(folder).glob("*.icd"))
    except OSError:
        return []


@contextlib.contextmanager
def _loader_settings(libraries: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yield the variables that limit a loader to these libraries."""
    if SYSTEM in libraries:
        yield {}
        return
    # A folder is the one form that every loader understands.
    with tempfile.TemporaryDirectory(prefix="hal-opencl-") as folder:
        for number, library in enumerate(libraries):
            Path(folder, f"{number:03}.icd").write_text(f"{library}\n")
        settings = {"OCL_ICD_VENDORS": folder}
        if "OCL_ICD_FILENAMES" in os.environ:
            settings["OCL_ICD_FILENAMES"] = os.pathsep.join(libraries)
        yield settings


@functools.lru_cache(maxsize=8)
def _survey(libraries: tuple[str, ...], _settings: object) -> tuple[Driver, ...]:
    with contextlib.ExitStack() as stack:
        helpers = []
        for library in libraries:
            variables = stack.enter_context(_loader_settings([library]))
            call = probe.list_devices, str(extension_module()), library
            helper = Helper(*call, seconds=PATIENCE_SECONDS, variables=variables)
            helpers.append(stack.enter_context(helper))
        return tuple(map(_hear, libraries, helpers))


def _hear(library: str, helper: Helper) -> Driver:
    try:
        return Driver(library, devices=tuple(helper.answer()))
    except OSError as error:
        return Driver(library, problem=str(error))
