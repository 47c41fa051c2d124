"""The installed packages of CUDA, and what to install beside them. It loads none of them.

Run as a program, it prints pip's arguments for the extra that suits this environment, if any.
"""

from __future__ import annotations

import importlib.util
import re
from importlib import metadata
from pathlib import Path

from hal_core.contract import BackendUnavailableError
from hal_cuda import nvml

_NEWEST = 13
_OLDEST = 12
# The packages of a row own the same files, so the last to be installed replaces the others.
_RIVALS = {
    "cupy": {major: f"cupy-cuda{major}x" for major in (11, 12, 13)},
    "cudnn": {major: f"nvidia-cudnn-cu{major}" for major in (11, 12, 13)},
}
_TORCH_CUDA = re.compile(r"""^cuda\b[^=\n]*=\s*['"](\d+)""", re.MULTILINE)


def driver_major() -> int | None:
    """Return the newest major release of CUDA that the driver runs, if there is a driver."""
    try:
        with nvml.session():
            return (nvml.ask("nvmlSystemGetCudaDriverVersion") or 0) // 1000 or None
    except BackendUnavailableError:
        return None


def torch_major() -> int | None:
    """Return the major release of CUDA that the installed PyTorch is built for, if any."""
    try:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            return None
        found = _TORCH_CUDA.search(Path(spec.origin).with_name("version.py").read_text("utf-8"))
    except (OSError, ValueError):
        return None
    return int(found[1]) if found else None


def chosen_major() -> int:
    """Return the release to use: PyTorch's, else one that is installed, else the driver's."""
    newest = min(driver_major() or _NEWEST, _NEWEST)
    for majors in ({torch_major()}, installed("cudnn"), installed("cupy"), {newest}):
        if usable := [major for major in majors if major and _OLDEST <= major <= newest]:
            return max(usable)
    return _OLDEST


def extra() -> str | None:
    """Return the extra to install, or None if each would be of no use or harm PyTorch."""
    torch, major = torch_major(), chosen_major()
    if torch is None:
        return f"cu{major}"
    return f"cupy{major}" if torch == major else None


def install_advice() -> str:
    """Say how to get CuPy and libraries that suit PyTorch, which comes first, and the driver."""
    name, major = extra(), chosen_major()
    if name is None:
        torch = torch_major() or 0
        update = "Update the NVIDIA driver, install" if major < torch <= _NEWEST else "Install"
        return (
            f"PyTorch is built for CUDA {torch}, and shares files with the libraries of CUDA "
            f"{major} that are needed here. {update} a PyTorch for CUDA {major}, or use an "
            "environment without it."
        )
    commands = [command for library in _RIVALS for command in _removal(library, major)]
    commands.append(f"pip install './plugins/hal_cuda[{name}]'{_keep_torch()}")
    return f"In the project's checkout, run `{' && '.join(commands)}`."


def library_advice() -> str:
    """Say how to get a library. Beside PyTorch, no extra of ours may bring one."""
    if extra() != f"cupy{chosen_major()}" or _removal("cudnn", chosen_major()):
        return install_advice()
    return "PyTorch brings it: import torch first, or install PyTorch again with its dependencies."


def header_advice(nvrtc_version: str) -> str:
    """Say how to get the headers that PyTorch lacks, without changing any of its packages."""
    # Through cuda-toolkit, since the wheels' own version numbers do not follow the compiler's.
    part = "nvcc" if nvrtc_version.startswith("12.") else "crt"
    wheels = f"cuda-toolkit[cccl,{part}]=={nvrtc_version}.*"
    return f"If the file is one of CUDA's headers, run `pip install '{wheels}'{_keep_torch()}`."


def installed(library: str) -> dict[int, metadata.Distribution]:
    """Return the packages that hold "cupy" or "cudnn", by their release of CUDA."""
    found = {major: _distribution(name) for major, name in _RIVALS[library].items()}
    return {major: package for major, package in found.items() if package}


def clash(library: str) -> str | None:
    """Name the packages of "cupy" or "cudnn" that have overwritten each other's files."""
    found = installed(library)
    if len(found) < 2:
        return None
    names = " and ".join(f"{package.name} {package.version}" for package in found.values())
    return f"{names} own the same files, so one has replaced the other. {install_advice()}"


def cuda_12_path(part: str, relative: str) -> Path | None:
    """Return a path in the wheel of a part of CUDA 12, such as "cuda_nvrtc", if it is there."""
    package = _distribution(f"nvidia-{part}-cu12")
    path = package and Path(str(package.locate_file(f"nvidia/{part}/{relative}")))
    return path if path and path.exists() else None


def _keep_torch() -> str:
    """pip respects PyTorch's pins only if it is named, and CuPy may ask for a newer package."""
    torch = _distribution("torch")
    return f" torch=={torch.version}" if torch and torch_major() else ""


def _removal(library: str, major: int) -> list[str]:
    """Removing a rival takes the shared files with it, so the right package is installed again."""
    found = installed(library)
    if found.keys() <= {major}:
        return []
    commands = [f"pip uninstall -y {' '.join(_RIVALS[library][each] for each in found)}"]
    if major in found:
        commands.append(f"pip install --no-deps {_RIVALS[library][major]}=={found[major].version}")
    return commands


def _distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


if __name__ == "__main__" and driver_major() and extra():
    print(f"-e ./plugins/hal_cuda[{extra()}]{_keep_torch()}")
