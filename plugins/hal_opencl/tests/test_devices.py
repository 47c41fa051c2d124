"""Enumeration, through the real loader, of a stand-in driver."""

import os
import subprocess
import sys

import pytest

import hal_core as hal
from hal_core.contract import BackendUnavailableError
from hal_opencl import drivers, plugin

FIRST = "GPU-01234567-89ab-cdef-fedc-ba9876543210"
SECOND = "GPU-01234567-89ab-cdef-fedc-ba9876543211"


@pytest.fixture
def vendors(tmp_path, monkeypatch):
    """An empty folder, which is the only place where drivers are looked for."""
    if sys.platform != "linux":
        pytest.skip("only Linux lists its OpenCL drivers in files")
    folder = tmp_path / "vendors"
    folder.mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
    monkeypatch.setenv("HAL_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    monkeypatch.delenv("HAL_OPENCL_VISIBLE_DEVICES", raising=False)
    return folder


@pytest.fixture
def listed(vendors, stand_in_library, monkeypatch):
    """Installs the stand-in; the function lists its devices with the settings given."""
    (vendors / "stand-in.icd").write_text(f"{stand_in_library}\n")

    def run(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"STAND_IN_{name.upper()}", value)
        # Answers are remembered until a setting that drivers are known to read changes.
        monkeypatch.setenv("OCL_STAND_IN", repr(settings))
        return plugin.hal_enumerate_devices()

    return run


@pytest.fixture
def real_drivers(opencl):
    return [driver.library for driver in drivers.survey()]


def test_a_card_is_described_as_its_driver_says(listed):
    first, second = listed()
    assert (first.uuid, second.uuid) == (FIRST, SECOND)
    assert (first.name, first.is_accelerator, first.capability) == ("Stand-in card", True, (3, 0))
    assert (first.compute_units, first.total_memory) == (20, 8 << 30)
    assert first.validity is hal.Validity.VALID
    assert first.extra["float64"] is False
    assert (first.clock_mhz, first.cores, plugin.hal_device_usage(first)) == (None, None, None)
    assert ("libstandin.so", "12.34") in [(it.name, it.version) for it in plugin.hal_libraries()]


def test_the_loader_is_told_pyopencls_folder_as_older_wheels_need(listed, monkeypatch):
    import pyopencl

    monkeypatch.delenv("PYOPENCL_HOME", raising=False)
    told = listed(tell="PYOPENCL_HOME")[0].extra["driver_version"]
    assert told == os.path.dirname(pyopencl.__file__)


def test_a_mig_slice_has_the_prefix_that_cuda_gives_it(listed):
    assert listed(name="NVIDIA A100 MIG 1g.5gb")[0].uuid == FIRST.replace("GPU", "MIG")


def test_a_card_older_than_opencl_1_2_is_listed_as_unsupported(listed):
    assert listed(version="OpenCL 1.1 old")[0].validity is hal.Validity.UNSUPPORTED_CAPABILITY


@pytest.mark.parametrize(
    "settings", [{"extensions": ""}, {"extensions": "cl_khr_pci_bus_info"}, {"same_uuid": "1"}]
)
def test_like_cards_without_a_sound_uuid_get_distinct_stable_ones(listed, settings):
    uuids = [info.uuid for info in listed(**settings)]
    assert len(set(uuids)) == 2
    assert [info.uuid for info in listed(**settings, again="1")] == uuids


def test_a_card_that_two_drivers_serve_is_listed_once(listed, vendors, stand_in_library, tmp_path):
    (tmp_path / "libother.so").write_bytes(stand_in_library.read_bytes())
    (vendors / "other.icd").write_text(str(tmp_path / "libother.so"))
    assert [info.uuid for info in listed()] == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", []),
        ("-1", []),
        ("1", [SECOND]),
        (f"{SECOND.upper()}, 0", [SECOND, FIRST]),
        (f"0,{FIRST},7", [FIRST]),
    ],
)
def test_the_visibility_variable_picks_and_orders(listed, monkeypatch, value, expected):
    monkeypatch.setenv("HAL_OPENCL_VISIBLE_DEVICES", value)
    assert [(info.index, info.uuid) for info in listed()] == list(enumerate(expected))


def test_without_a_driver_no_process_is_started(vendors, monkeypatch):
    (vendors / "empty.icd").touch()
    (vendors / "binary.icd").write_bytes(b"\xff\0")
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(BackendUnavailableError, match="no OpenCL driver") as raised:
        plugin.hal_enumerate_devices()
    assert "pocl-opencl-icd" in raised.value.fix


def test_a_driver_whose_library_is_gone_is_named(vendors):
    (vendors / "stale.icd").write_text("libuninstalled.so.1\n")
    with pytest.raises(
        BackendUnavailableError, match=r"libuninstalled.so.1.*No such file"
    ) as raised:
        plugin.hal_enumerate_devices()
    assert not raised.value.hardware_present


@pytest.mark.parametrize(("fault", "reason"), [("crash", "signal 9"), ("exit", "no firmware")])
def test_a_driver_that_ends_its_process_is_reported(listed, fault, reason):
    with pytest.raises(BackendUnavailableError, match=f"libstandin.so is unusable.*{reason}"):
        listed(fault=fault)
    assert reason in plugin.hal_libraries()[-1].problem


def test_a_driver_that_hangs_is_given_up(listed, monkeypatch):
    monkeypatch.setattr(drivers, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(BackendUnavailableError, match="did not answer"):
        listed(fault="hang")


def test_what_a_driver_prints_goes_nowhere(listed, capfd):
    assert len(listed(fault="chatter")) == 2
    assert capfd.readouterr() == ("", "")


def test_a_working_device_opens_beside_a_driver_that_crashes(real_drivers, listed, vendors, python):
    for number, library in enumerate(real_drivers):
        (vendors / f"real-{number}.icd").write_text(library)
    code = """
        import os
        print(hal.device("opencl").tensor([1, 2]).numpy(), os.environ["OCL_ICD_VENDORS"])
    """
    assert python(code, STAND_IN_FAULT="crash") == f"[1 2] {vendors}"


def test_listing_loads_no_driver_and_no_pyopencl(listed, python):
    code = """
        import sys
        found = hal.devices("opencl")
        print(len(found), "pyopencl" in sys.modules, "libstandin" in open("/proc/self/maps").read())
    """
    assert python(code) == "2 False False"


VENDOR_PLUGIN = f"""
from hal_core.contract import DeviceInfo, PluginInfo, hookimpl

@hookimpl
def hal_plugin():
    return PluginInfo(name="vendor", contract_version=1, rank=100)

@hookimpl
def hal_enumerate_devices():
    return [DeviceInfo(backend="vendor", index=0, uuid="{FIRST}", name="The same card")]

@hookimpl
def hal_open_device(info): ...

@hookimpl
def hal_create_stream(context, priority): ...
"""


def test_a_card_that_another_backend_also_lists_has_one_lease(listed, python, tmp_path):
    (tmp_path / "vendor_plugin.py").write_text(VENDOR_PLUGIN)
    metadata = tmp_path / "vendor_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hal_core]\nvendor = vendor_plugin\n")
    code = """
        import subprocess, sys
        rival = "import hal_core as hal; print(hal.lease(backend='opencl').device.info.uuid)"
        with hal.lease(backend="vendor"):
            subprocess.run([sys.executable, "-c", rival], check=True)
        with hal.lease(2, backend="opencl"):
            try:
                hal.lease(backend="vendor")
            except hal.DeviceBusyError:
                print("busy")
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    printed = python(code, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="").splitlines()
    assert printed == [SECOND, "busy"]


def test_a_cpu_device_is_no_accelerator_and_ranks_below_cpu(opencl):
    pyopencl = pytest.importorskip("pyopencl")
    names = {
        device.name.strip()
        for platform in pyopencl.get_platforms()
        for device in platform.get_devices()
        if device.type & pyopencl.device_type.CPU
    }
    if not names:
        pytest.skip("no OpenCL platform here has a CPU device")
    order = hal.devices()
    device = next(each for each in hal.devices("opencl") if each.info.name in names)
    assert not device.info.is_accelerator
    assert order.index(hal.device("cpu")) < order.index(device)
