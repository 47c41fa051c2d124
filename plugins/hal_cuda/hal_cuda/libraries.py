"""Finding, loading and describing NVIDIA's libraries."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from hal_core.contract import BackendUnavailableError, LibraryInfo
from hal_cuda import nvml, packages

_OLDEST_CUDNN = 90300  # the first to take tensors of 2**31 elements
_CUDA_12_WHEELS = {"nvrtc": "cuda_nvrtc", "cublasLt": "cublas"}
_HEADER_WHEELS = {"cudart": "cuda_runtime", "cccl": "cuda_cccl", "nvcc": "cuda_nvcc"}
"""The names of folders of headers: the path finder's, and those of CUDA 12's wheels."""
_CUDNN_PARTS = ("libcudnn_graph.so.9", "libcudnn_engines_*.so.9", "libcudnn_heuristic.so.9")


def import_cupy() -> None:
    """Import CuPy, or raise BackendUnavailableError."""
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        cause = str(error.__cause__ or error).strip()
        raise BackendUnavailableError(
            f"CuPy cannot be imported: {cause}", fix=packages.install_advice()
        ) from error


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Load a library, or raise BackendUnavailableError. One that is already loaded is shared."""
    path = _locate(name)
    library = _open(path)
    if name == "cudnn":
        _load_cudnn_parts(Path(path).parent)
        library.cudnnGetVersion.restype = ctypes.c_size_t
        if library.cudnnGetVersion() < _OLDEST_CUDNN:
            raise _unavailable(f"{path} is older than cuDNN 9.3")
    needed, driver = _cuda_major(name, library), packages.driver_major()
    if driver and needed > driver:
        raise _unavailable(f"{path} is for CUDA {needed}, but the driver runs only CUDA {driver}")
    return library


def nvrtc_version() -> str:
    """Return the version of the compiler, which is part of each compiled kernel's key."""
    return "{}.{}".format(*_nvrtc_release(load("nvrtc")))


@functools.cache
def header_folders() -> tuple[str, ...]:
    """Return where cuda_fp16.h, mma.h and their kin are installed, for the compiler's release."""
    from cuda import pathfinder

    old = nvrtc_version().startswith("12.")
    wheels = [packages.cuda_12_path(part, "include") for part in _HEADER_WHEELS.values() if old]
    found = [*wheels, *map(pathfinder.find_nvidia_header_directory, _HEADER_WHEELS)]
    return tuple(dict.fromkeys(str(folder) for folder in found if folder))


def describe() -> list[LibraryInfo]:
    """List what the plugin stands on, with the problem of each part that cannot be used."""
    return [
        *_describe_driver(),
        _noting_clash(_describe_cupy()),
        _describe("nvrtc", nvrtc_version),
        _describe("cublasLt", lambda: _dotted(load("cublasLt").cublasLtGetVersion())),
        _noting_clash(_describe("cudnn", lambda: _dotted(load("cudnn").cudnnGetVersion()))),
    ]


@functools.cache
def _locate(name: str) -> str:
    from cuda import pathfinder

    # The path finder takes the newest wheel, also for what cuDNN needs, whatever the driver.
    if packages.chosen_major() == 12:
        for each, part in _CUDA_12_WHEELS.items():
            if name in (each, "cudnn") and (
                path := packages.cuda_12_path(part, f"lib/lib{each}.so.12")
            ):
                _open(str(path))
                if name == each:
                    return str(path)
    try:
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        missing = isinstance(error, pathfinder.DynamicLibNotFoundError)
        reason = f"{name} was not found" if missing else f"{name} cannot be loaded: {error}"
        raise _unavailable(reason) from error


def _open(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise _unavailable(f"{path} cannot be loaded: {error}") from error


def _unavailable(reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(reason, fix=packages.library_advice())


def _cuda_major(name: str, library: ctypes.CDLL) -> int:
    """Return the release of CUDA that a library is built for."""
    if name == "nvrtc":
        return _nvrtc_release(library)[0]
    cudart = library.cudnnGetCudartVersion if name == "cudnn" else library.cublasLtGetCudartVersion
    return int(cudart()) // 1000


def _nvrtc_release(nvrtc: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _load_cudnn_parts(folder: Path) -> None:
    """cuDNN opens its parts by name, which finds another release's on the library path first."""
    _refuse_mixed_cudnn(folder)
    for pattern in _CUDNN_PARTS:
        for part in sorted(folder.glob(pattern)):
            _open(str(part))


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
    spec = importlib.util.find_spec("cupy")
    if spec is None or spec.origin is None:
        advice = packages.install_advice()
        return LibraryInfo(name="cupy", problem=f"CuPy is not installed. {advice}")
    # Read from its metadata, since importing it takes a second.
    wheels, driver = packages.installed("cupy"), packages.driver_major()
    found = [*wheels.values(), *metadata.distributions(name="cupy")]
    problem = None
    if driver and max(wheels, default=0) > driver:
        problem = f"The driver runs only CUDA {driver}. {packages.install_advice()}"
    return LibraryInfo(
        name="cupy",
        version=found[0].version if found else None,
        path=os.path.dirname(spec.origin),
        problem=problem,
    )


def _noting_clash(library: LibraryInfo) -> LibraryInfo:
    return replace(library, problem=packages.clash(library.name) or library.problem)


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
