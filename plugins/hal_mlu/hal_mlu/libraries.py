"""Finding and loading Neuware's libraries. Loading one calls nothing in it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import os
from dataclasses import dataclass
from pathlib import Path

from hal_core.contract import BackendUnavailableError

NAMES = ("cndev", "cndrv", "cnrt", "cnnl")
"""Each may need those before it."""
_USUAL_HOME = "/usr/local/neuware"
_TOOLKIT_ADVICE = "Install CNToolkit 3 or newer, and set NEUWARE_HOME to its folder."
_CNNL_ADVICE = "CNNL is a package of its own: install it beside CNToolkit."


@dataclass(frozen=True)
class Loaded:
    """A library in this process."""

    path: str
    code: ctypes.CDLL


@functools.cache
def load(name: str) -> Loaded:
    """Load one of NAMES, or raise BackendUnavailableError."""
    if name != "cndev":
        load(NAMES[NAMES.index(name) - 1])
    path = locate(name)
    if name == "cndrv":
        # The driver opens it by name to load modules, and its folder may be on no path.
        with contextlib.suppress(OSError):
            ctypes.CDLL(locate("cnbin"), ctypes.RTLD_GLOBAL)
    try:
        code = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise _unloadable(name, path, error) from None
    if name == "cnrt" and hasattr(code, "cnrtCreateQueue") and not hasattr(code, "cnrtQueueCreate"):
        raise too_old(path, 4)
    return Loaded(path if os.path.isabs(path) else _mapped_file(path), code)


def locate(name: str) -> str:
    """Return a library's path in Neuware's folder, or else a name for the system's loader."""
    folder = _folder()
    if folder is not None:
        plain = folder / f"lib{name}.so"
        found = [plain] if plain.exists() else sorted(folder.glob(f"{plain.name}.*"))
        # Two releases must not be mixed, but CNDev may come with the driver instead.
        if found or name != "cndev":
            return str(found[-1] if found else plain)
    return f"lib{name}.so"


def too_old(path: str, major: int) -> BackendUnavailableError:
    """Return the refusal of a runtime whose functions and codes are not today's."""
    return BackendUnavailableError(
        f"{path} is CNRT {major}, which has another ABI; CNRT 5 or newer is needed",
        fix=_TOOLKIT_ADVICE,
        hardware_present=True,
    )


def has_device_files() -> bool:
    """Say whether the kernel driver shows any card."""
    return bool(glob.glob("/dev/cambricon_dev*"))


def _folder() -> Path | None:
    setting = os.environ.get("NEUWARE_HOME")
    home = Path(os.path.expanduser(setting or _USUAL_HOME)).absolute()  # There may be no home.
    for folder in (home / "lib64", home / "lib"):
        if any(folder.glob("libcn*.so*")):
            return folder
    return home / "lib64" if setting else None


def _unloadable(name: str, path: str, error: OSError) -> BackendUnavailableError:
    if os.path.isabs(path) and os.path.exists(path):
        reason = f"{path} cannot be loaded: {error}"
    else:
        searched = _folder() or f"{_USUAL_HOME} or on the library path"
        missing = "Neuware's libcndev.so" if name == "cndev" else f"lib{name}.so"
        reason = f"{missing} was not found in {searched}"
        if not str(error).startswith(os.path.basename(path)) and not os.path.isabs(path):
            reason = f"{path} cannot be loaded: {error}"
    fix = _CNNL_ADVICE if name == "cnnl" else _TOOLKIT_ADVICE
    return BackendUnavailableError(reason, fix=fix, hardware_present=has_device_files())


def _mapped_file(name: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if f"/{name}" in line:
                return line.split(maxsplit=5)[-1]
    return name
