"""cuDNN comes in parts, which it opens by name. These stand-ins do the same."""

import pytest

MAIN = """
    #include <dlfcn.h>
    #include <stddef.h>
    size_t cudnnGetCudartVersion(void) { return 12000; }
    size_t cudnnGetVersion(void) {
        return ((size_t (*)(void))dlsym(dlopen("libcudnn_graph.so.9", RTLD_NOW), "version"))();
    }
"""
DESCRIBE = """
    import ctypes, os, types
    from cuda import pathfinder
    from hal_cuda import packages
    from hal_cuda.plugin import hal_libraries

    def load(name):
        if name != "cudnn":
            raise pathfinder.DynamicLibNotFoundError(name)
        return types.SimpleNamespace(abs_path=os.environ["WHEEL"] + "/libcudnn.so.9")

    pathfinder.load_nvidia_dynamic_lib = load
    packages.cuda_12_path = lambda *_: None
    packages.clash = lambda _: None
    packages.library_advice = lambda: "Advice."
    if "ALREADY_LOADED" in os.environ:
        ctypes.CDLL(os.environ["ALREADY_LOADED"])
    found = {library.name: library for library in hal_libraries()}
    print(found["cudnn"], found["nvrtc"])
"""


@pytest.fixture
def install_cudnn(build_library, tmp_path):
    def install(folder, version):
        build_library(tmp_path / folder / "libcudnn.so.9", MAIN)
        part = f"unsigned long version(void) {{ return {version}; }}"
        build_library(tmp_path / folder / "libcudnn_graph.so.9", part)
        return str(tmp_path / folder)

    return install


def test_all_of_cudnn_comes_from_one_place_whatever_the_library_path_holds(install_cudnn, python):
    wheel, system = install_cudnn("wheel", 91902), install_cudnn("system", 90501)
    result = python(DESCRIBE, WHEEL=wheel, LD_LIBRARY_PATH=system)
    assert f"version='9.19.2', path='{wheel}/libcudnn.so.9', problem=None" in result.stdout
    assert "nvrtc was not found. Advice." in result.stdout


def test_a_part_of_another_cudnn_that_is_already_loaded_is_named(install_cudnn, python):
    wheel, system = install_cudnn("wheel", 91902), install_cudnn("system", 90501)
    stranger = f"{system}/libcudnn_graph.so.9"
    result = python(DESCRIBE, WHEEL=wheel, ALREADY_LOADED=stranger)
    assert f"found in {wheel}, but this process has also loaded {stranger}" in result.stdout


def test_an_old_cudnn_is_refused(install_cudnn, python):
    assert "older than cuDNN 9.3" in python(DESCRIBE, WHEEL=install_cudnn("old", 90100)).stdout
