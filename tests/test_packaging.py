"""Each way of installing, tried from outside the checkout."""

import json
import shutil
import zipfile

import pytest

pytestmark = pytest.mark.long

SOFTMAX = """
import hal_core as hal
dev = hal.device()
print(dev, hal.softmax(dev.tensor([0.0, 0.0])).numpy().tolist())
"""


def softmax_in(environment, status=0):
    return environment.run(environment.bin / "python", "-c", SOFTMAX, status=status).strip()


def test_installing_by_path(environment):
    environment.link("hal-cpu")
    environment.pip("install", "--no-compile", "./source", "./source/plugins/hal_cpu")
    shutil.rmtree(environment.source)
    assert softmax_in(environment) == "cpu:0 [0.5, 0.5]"


def test_installing_by_git_url(environment):
    environment.link("hal-cpu")
    git = ("git", "-C", environment.source, "-c", "user.name=test", "-c", "user.email=test@invalid")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        environment.run(*git, *command)
    url = f"git+{environment.source.as_uri()}"
    environment.pip("install", "--no-compile", url, f"{url}#subdirectory=plugins/hal_cpu")
    shutil.rmtree(environment.source)
    assert softmax_in(environment) == "cpu:0 [0.5, 0.5]"


def test_wheels_hold_their_data_and_install_one_by_one(environment):
    projects = [environment.source, *sorted(environment.source.glob("plugins/*"))]
    environment.pip("wheel", "--no-deps", "-w", "wheels", *projects)
    wheels = {path.name.split("-")[0]: path for path in environment.folder.glob("wheels/*.whl")}
    assert len(wheels) == len(projects)
    for package, wheel in wheels.items():
        (folder,) = [project / package for project in projects if (project / package).is_dir()]
        files = [f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts]
        held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
        assert held == {file.relative_to(folder.parent).as_posix() for file in files}
        assert f"{package}/py.typed" in held
    assert any(name.endswith(".cu") for name in zipfile.ZipFile(wheels["hal_cuda"]).namelist())
    shutil.rmtree(environment.source)

    environment.pip("install", "--no-compile", wheels["hal_core"])
    assert "pip install ./plugins/hal_cpu" in softmax_in(environment, status=1)
    environment.link("hal-cuda")
    environment.link("hal-cpu")
    environment.pip("install", "--no-compile", wheels["hal_cuda"])
    names = "import hal_core as hal, json; print(json.dumps([b.name for b in hal.backends()]))"
    assert json.loads(environment.run(environment.bin / "python", "-c", names)) == ["cuda"]
    environment.pip("install", "--no-compile", wheels["hal_cpu"])
    assert softmax_in(environment) == "cpu:0 [0.5, 0.5]"


@pytest.mark.parametrize("backend", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_accelerator_works_without_the_cpu_plugin(python, backend):
    program = f"""
        dev = hal.device({backend!r})
        host = dev.pinned((1, 1, 3))
        host.numpy(copy=False)[:] = 1, 2, 3
        x = dev.empty((1, 1, 3))
        x.copy_from(host)
        host[..., :2].copy_from(hal.conv(x, dev.tensor([[[1, 1]]], "float32")))
        print(host.numpy().ravel().tolist(), "llvmlite" in __import__("sys").modules)
    """
    ended = python(program, HAL_DISABLE_PLUGINS="cpu", HAL_SIM_DEVICES=1)
    assert ended.stdout == "[3.0, 5.0, 3.0] False\n"
