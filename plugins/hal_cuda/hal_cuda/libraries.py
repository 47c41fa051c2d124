"""Finding, loading and describing NVIDIA's libraries."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from hal_core.contract import BackendUnavailableError, LibraryInfo
from hal_cuda import nvml
from hal_cuda.devices import install_advice

_OLDEST_CUDNN = 90300  # the first to take tensors of 2**31 elements
_CUDNN_PARTS = ("libcudnn_graph.so.9", "libcudnn_engines_*.so.9", "libcudnn_heuristic.so.9")


def import_cupy() -> None:
    """Import CuPy, or raise BackendUnavailableError."""
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        cause = str(error.__cause__ or error).strip()
        raise BackendUnavailableError(
            f"CuPy cannot be imported: {cause}", fix=install_advice()
        ) from error


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Load a library, or raise BackendUnavailableError. One that is already loaded is shared."""
    path = _locate(name)
    library = ctypes.CDLL(path)
    if name == "cudnn":
        _load_cudnn_parts(Path(path).parent)
        library.cudnnGetVersion.restype = ctypes.c_size_t
        if library.cudnnGetVersion() < _OLDEST_CUDNN:
            raise BackendUnavailableError(f"{path} is older than cuDNN 9.3", fix=install_advice())
    return library


def nvrtc_version() -> str:
    """Return the version of the compiler, which is part of each compiled kernel's key."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    load("nvrtc").nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def describe() -> list[LibraryInfo]:
    """List what the plugin stands on, with the problem of each part that cannot be used."""
    return [
        *_describe_driver(),
        _describe_cupy(),
        _describe("nvrtc", nvrtc_version),
        _describe("cublasLt", lambda: _dotted(load("cublasLt").cublasLtGetVersion())),
        _describe("cudnn", lambda: _dotted(load("cudnn").cudnnGetVersion())),
    ]


def _locate(name: str) -> str:
    from cuda import pathfinder

    try:
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        missing = isinstance(error, pathfinder.DynamicLibNotFoundError)
        reason = f"{name} was not found" if missing else f"{name} cannot be loaded: {error}"
        raise BackendUnavailableError(reason, fix=install_advice()) from error


def _load_cudnn_parts(folder: Path) -> None:
    """cuDNN opens its parts by name, which finds another release's on the library path first."""
    _refuse_mixed_cudnn(folder)
    for pattern in _CUDNN_PARTS:
        for part in sorted(folder.glob(pattern)):
            try:
                ctypes.CDLL(str(part))
            except OSError as error:
                reason = f"a part of cuDNN cannot be loaded: {error}"
                raise BackendUnavailableError(reason, fix=install_advice()) from error


def _refuse_mixed_cudnn(folder: Path) -> None:
    try:
        mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return
    files = {Path(line.split(maxsplit=5)[-1]) for line in mappings if "/libcudnn" in line}
    ours = {os.path.realpath(file) for file in folder.glob("libcudnn*")}
    strangers = sorted(str(f) for f in files if ".so.9" in f.name and str(f) not in ours)
    if strangers:
        raise BackendUnavailableError(
            f"cuDNN was found in {folder}, but this process has also loaded {', '.join(strangers)}",
            fix="Keep one cuDNN: take the other off LD_LIBRARY_PATH, or uninstall it.",
        )


def _describe(name: str, version: Callable[[], str]) -> LibraryInfo:
    try:
        return LibraryInfo(name=name, version=version(), path=_locate(name))
    except BackendUnavailableError as error:
        return LibraryInfo(name=name, problem=f"{error}. {error.fix}")


def _describe_driver() -> list[LibraryInfo]:
    try:
        with nvml.session():
            driver = nvml.ask("nvmlSystemGetDriverVersion")
            cuda = nvml.ask("nvmlSystemGetCudaDriverVersion")
    except BackendUnavailableError as error:
        return [
            LibraryInfo(name="driver", problem=f"{error}. {error.fix}"),
            LibraryInfo(name="cuda"),
        ]
    return [
        LibraryInfo(name="driver", version=driver),
        LibraryInfo(name="cuda", version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None),
    ]


def _describe_cupy() -> LibraryInfo:
    from importlib import metadata

    spec = importlib.util.find_spec("cupy")
    if spec is None or spec.origin is None:
        return LibraryInfo(name="cupy", problem=f"CuPy is not installed. {install_advice()}")
    # Read from its metadata, since importing it takes a second.
    names = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
    versions = [found.version for name in names for found in metadata.distributions(name=name)]
    return LibraryInfo(
        name="cupy", version=versions[0] if versions else None, path=os.path.dirname(spec.origin)
    )


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
