"""What is advised and loaded beside PyTorch, and beside the wheels of another CUDA."""

import importlib.util
import runpy
import sys
import tomllib
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import pytest

from hal_core.contract import BackendUnavailableError
from hal_cuda import libraries, packages
from hal_cuda.plugin import hal_libraries


@pytest.fixture
def site(nvml, tmp_path, monkeypatch):
    """An environment that holds only what a test installs."""
    from cuda import pathfinder

    def load(name):
        # As the real one does, it prefers CUDA 13.
        paths = tmp_path.glob(f"nvidia/*/lib/lib{name}.so.*")
        path = max(paths, key=lambda path: path.suffix, default=None)
        if path is None:
            raise pathfinder.DynamicLibNotFoundError(name)
        return SimpleNamespace(abs_path=str(path))

    def install(*wheels, torch=None):
        for wheel in wheels:
            name, version = wheel.split("==")
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            if name.startswith("cupy"):
                write("cupy/__init__.py", "")
        if torch:
            write("torch/__init__.py", "raise SystemExit")
            write("torch/version.py", f"__all__ = ['cuda']\ncuda: Optional[str] = {torch}\n")

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    others = [folder for folder in sys.path if not any(Path(folder).glob("*.dist-info"))]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *others])
    monkeypatch.setattr(importlib.util, "find_spec", PathFinder.find_spec)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    monkeypatch.setattr(libraries, "load", libraries.load.__wrapped__)
    monkeypatch.setattr(libraries, "_locate", libraries._locate.__wrapped__)
    return install


def described():
    return {library.name: library for library in hal_libraries()}


@pytest.mark.parametrize(
    ("driver", "torch", "wheels", "extra"),
    [
        (13000, "'12.8'", ["nvidia-cudnn-cu12==9.10.2"], "cupy12"),
        (12080, "'12.8'", [], "cupy12"),
        (13000, "'13.0'", ["nvidia-cudnn-cu13==9.19.0"], "cupy13"),
        (13000, "None", [], "cu13"),
        (12040, "None", [], "cu12"),
        (14000, None, [], "cu13"),
        (13000, None, ["nvidia-cudnn-cu12==9.10.2"], "cu12"),
    ],
)
def test_the_advice_goes_by_torch_then_by_the_wheels_then_by_the_driver(
    nvml, site, driver, torch, wheels, extra
):
    nvml.cuda = driver
    site(*wheels, torch=torch)
    assert described()["cupy"].problem.endswith(f"run `pip install './plugins/hal_cuda[{extra}]'`.")


@pytest.mark.parametrize(("driver", "torch"), [(12080, "'13.0'"), (13000, "'11.8'")])
def test_nothing_is_installed_or_removed_beside_a_torch_that_cannot_share(
    nvml, site, driver, torch
):
    nvml.cuda = driver
    site(f"nvidia-cudnn-cu{torch[1:3]}==9.12.0", torch=torch)
    assert packages.extra() is None
    for name in ("cupy", "nvrtc", "cudnn"):
        assert f"PyTorch is built for CUDA {torch[1:3]}" in described()[name].problem
        assert "pip" not in described()[name].problem


def test_each_command_names_torch_so_that_pip_keeps_its_pins(site):
    site("torch==2.10.0+cu128", torch="'12.8'")
    assert "hal_cuda[cupy12]' torch==2.10.0+cu128`" in described()["cupy"].problem
    assert "==12.8.*' torch==2.10.0+cu128`" in packages.header_advice("12.8")


@pytest.mark.parametrize(
    ("driver", "torch", "arguments"),
    [
        (13000, "'12.8'", "-e ./plugins/hal_cuda[cupy12] torch==2.10.0"),
        (12080, "None", "-e ./plugins/hal_cuda[cu12]"),
        (12080, "'13.0'", ""),
        (None, "None", ""),
    ],
)
def test_make_is_told_what_the_doctor_advises(nvml, site, capsys, driver, torch, arguments):
    nvml.cuda = driver
    site("torch==2.10.0", torch=torch)
    runpy.run_path(packages.__file__, run_name="__main__")
    assert capsys.readouterr().out.strip() == arguments


def test_the_extras_for_torch_bring_cupy_alone():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for major in (12, 13):
        (only,) = project["optional-dependencies"][f"cupy{major}"]
        assert only.startswith(f"cupy-cuda{major}x>=")


def test_two_cudnns_are_named_with_the_way_back_to_torchs(site):
    site("nvidia-cudnn-cu12==9.10.2", "nvidia-cudnn-cu13==9.29.0", torch="'12.8'")
    problem = described()["cudnn"].problem
    assert "nvidia-cudnn-cu12 9.10.2 and nvidia-cudnn-cu13 9.29.0 own the same files" in problem
    assert (
        "pip uninstall -y nvidia-cudnn-cu12 nvidia-cudnn-cu13 && "
        "pip install --no-deps nvidia-cudnn-cu12==9.10.2 && "
        "pip install './plugins/hal_cuda[cupy12]'"
    ) in problem


def test_a_cupy_that_the_driver_cannot_run_is_named(nvml, site):
    nvml.cuda = 12040
    site("cupy-cuda13x==14.0.0")
    assert "pip uninstall -y cupy-cuda13x && pip install" in described()["cupy"].problem


@pytest.fixture
def toolkit(site, build_library, tmp_path):
    """Install stand-ins for the wheels of NVRTC and cuBLAS."""

    def install(major):
        source = f"""
            int nvrtcVersion(int *major, int *minor) {{ *major = {major}; return *minor = 0; }}
            long cublasLtGetVersion(void) {{ return {major}0100; }}
            long cublasLtGetCudartVersion(void) {{ return {major}000; }}"""
        for name, part in [("nvrtc", "cuda_nvrtc"), ("cublasLt", "cublas")]:
            folder = tmp_path / "nvidia" / (part if major == 12 else "cu13")
            # Under a name of its own, or the real library could not be loaded after this.
            build_library(folder / "lib" / f"stand-in-{name}", source)
            (folder / "lib" / f"stand-in-{name}").rename(folder / f"lib/lib{name}.so.{major}")
            site(f"nvidia-{part}{'-cu12' if major == 12 else ''}=={major}.0")

    return install


@pytest.mark.parametrize(
    ("driver", "torch", "major"), [(12080, None, 12), (13000, "'12.8'", 12), (13000, None, 13)]
)
def test_of_two_toolkits_the_one_for_the_driver_and_torch_is_loaded(
    nvml, site, toolkit, driver, torch, major
):
    nvml.cuda = driver
    site(torch=torch)
    toolkit(12)
    toolkit(13)
    found = described()
    assert (found["nvrtc"].version, found["cublasLt"].version) == (f"{major}.0", f"{major}.1.0")


@pytest.mark.parametrize("name", ["nvrtc", "cublasLt"])
def test_a_library_too_new_for_the_driver_is_refused_with_what_to_remove(nvml, site, toolkit, name):
    nvml.cuda = 12080
    site("cupy-cuda13x==14.0.0", "nvidia-cudnn-cu13==9.29.0")
    toolkit(13)
    with pytest.raises(BackendUnavailableError, match="driver runs only CUDA 12") as error:
        libraries.load(name)
    assert (
        "pip uninstall -y cupy-cuda13x && pip uninstall -y nvidia-cudnn-cu13 && "
        "pip install './plugins/hal_cuda[cu12]'"
    ) in error.value.fix
