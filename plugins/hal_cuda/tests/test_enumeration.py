import importlib.util
import os

import pynvml
import pytest

from hal_core.contract import BackendUnavailableError, ProcessInfo, Validity
from hal_cuda.plugin import hal_device_usage, hal_enumerate_devices

GIB = 1 << 30
SLOW_CARD = {"name": "Tesla T4", "capability": (7, 5), "multiprocessors": 40, "cores": 2560}


def uuids():
    return [info.uuid for info in hal_enumerate_devices()]


def test_a_card_is_described_as_its_data_sheet_does(nvml):
    card = nvml.add(1, name="NVIDIA H100", capability=(9, 0), cores=16896, total=80 * GIB)
    (info,) = hal_enumerate_devices()
    assert (str(info), info.uuid, info.name) == ("cuda:0", card.uuid, "NVIDIA H100")
    assert (info.capability, info.compute_units, info.cores) == ((9, 0), 132, 16896)
    assert (info.total_memory, info.validity) == (80 * GIB, Validity.VALID)


def test_an_old_card_is_listed_as_unsupported(nvml):
    nvml.add(1, name="Tesla K80", capability=(3, 7), cores=2496)
    (info,) = hal_enumerate_devices()
    assert info.validity is Validity.UNSUPPORTED_CAPABILITY


@pytest.mark.parametrize(
    ("setting", "visible"),
    [
        ("0,1,2,3,0", []),
        ("8", []),
        ("0,1,8,2,3", [0, 1]),
        ("0,1,2,3,-1,0,6,7", [0, 1, 2, 3]),
        ("1gpu2,2ampere", [1, 2]),
        ("1,0", [1, 0]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("GPU-05", [5]),
        ("GPU-07abcdef-0000-4000-8000-0123456789ab,GPU-02a", [7, 2]),
        ("GPU-0", []),  # a prefix of them all
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_visibility_on_eight_cards(nvml, monkeypatch, setting, visible):
    cards = [nvml.add(number) for number in range(8)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    found = hal_enumerate_devices()
    assert [info.uuid for info in found] == [cards[place].uuid for place in visible]
    assert [info.index for info in found] == list(range(len(visible)))


def test_visibility_on_one_card_is_what_the_driver_was_seen_to_do(
    nvml, monkeypatch, one_card_cases
):
    card = nvml.add(1)
    counts = {}
    for setting in one_card_cases(card.uuid):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        counts[setting] = len(hal_enumerate_devices())
    assert counts == one_card_cases(card.uuid)


def test_equal_cards_are_numbered_by_their_slots(nvml):
    last, first = nvml.add(1, bus=0xB3), nvml.add(2, bus=0x17)
    assert uuids() == [first.uuid, last.uuid]


def test_mixed_cards_take_the_drivers_order_and_keep_their_own_load(nvml, cuda_shows):
    slow = nvml.add(1, **SLOW_CARD, total=16 * GIB, free=15 * GIB, load=5)
    fast = nvml.add(2, free=3 * GIB, load=90)
    cuda_shows(fast, slow)
    first, second = hal_enumerate_devices()
    assert (first.uuid, first.total_memory, first.compute_units) == (fast.uuid, 40 * GIB, 108)
    assert (second.uuid, second.total_memory, second.cores) == (slow.uuid, 16 * GIB, 2560)
    usage = hal_device_usage(first)
    assert (usage.free_memory, usage.utilization) == (3 * GIB, 0.9)


@pytest.mark.parametrize(
    "variables", [{"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {"CUDA_VISIBLE_DEVICES": "GPU-01,GPU-02"}]
)
def test_the_driver_is_not_started_when_a_setting_fixes_the_order(
    nvml, cuda_shows, monkeypatch, variables
):
    slow, fast = nvml.add(1, **SLOW_CARD), nvml.add(2)
    cuda_shows(init_status=999)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert uuids() == [slow.uuid, fast.uuid]


def test_a_mig_slice_has_its_own_identity_and_memory(nvml, cuda_shows, monkeypatch):
    card = nvml.add(1)
    nvml.add_slice(card, 2, total=10 * GIB)
    chosen = nvml.add_slice(card, 3, total=20 * GIB, free=19 * GIB, multiprocessors=42)
    chosen.refusals["nvmlDeviceGetUtilizationRates"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    cuda_shows(chosen)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen.uuid)
    (info,) = hal_enumerate_devices()
    assert (info.uuid, info.total_memory, info.compute_units) == (chosen.uuid, 20 * GIB, 42)
    assert info.extra["mig_parent"] == card.uuid
    usage = hal_device_usage(info)
    assert (usage.free_memory, usage.utilization) == (19 * GIB, None)


def test_a_slice_that_nvml_hides_is_still_listed(nvml, cuda_shows):
    card = nvml.add(1)
    part = nvml.add_slice(card, 2, total=20 * GIB)
    card.refusals["nvmlDeviceGetMigDeviceHandleByIndex"] = pynvml.NVML_ERROR_NO_PERMISSION
    cuda_shows(part)
    (info,) = hal_enumerate_devices()
    assert (info.uuid, info.total_memory) == (part.uuid, 19.5 * GIB)


def test_mixed_cards_that_are_all_hidden_are_no_error(nvml, cuda_shows):
    nvml.add(1, **SLOW_CARD)
    nvml.add(2)
    cuda_shows(init_status=100)
    assert uuids() == []


def test_a_driver_that_cannot_start_is_reported_not_guessed_at(nvml, cuda_shows):
    nvml.add(1, **SLOW_CARD)
    nvml.add(2)
    cuda_shows(init_status=802)
    with pytest.raises(BackendUnavailableError, match="cuInit failed with CUDA error 802") as error:
        hal_enumerate_devices()
    assert error.value.hardware_present


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED])
def test_refused_telemetry_is_unknown_and_the_card_stays_usable(nvml, code):
    queries = (
        "MemoryInfo",
        "UtilizationRates",
        "ComputeRunningProcesses",
        "NumGpuCores",
        "MigMode",
    )
    nvml.add(1, refusals={f"nvmlDeviceGet{query}": code for query in queries})
    (info,) = hal_enumerate_devices()
    assert (info.validity, info.total_memory, info.cores) == (Validity.VALID, None, None)
    usage = hal_device_usage(info)
    assert (usage.free_memory, usage.utilization, usage.processes) == (None, None, None)


def test_processes_are_listed_with_what_is_known_of_them(nvml):
    nvml.add(1, processes=((41, GIB), (42, None)))
    assert hal_device_usage(hal_enumerate_devices()[0]).processes == (
        ProcessInfo(pid=41, name="trainer", memory=GIB),
        ProcessInfo(pid=42),
    )


@pytest.mark.parametrize(
    ("code", "reason", "hardware_present"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "no NVIDIA driver", False),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "does not answer", False),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "different versions", True),
    ],
)
def test_a_missing_or_broken_driver_has_a_reason_and_a_fix(nvml, code, reason, hardware_present):
    nvml.init_error = code
    with pytest.raises(BackendUnavailableError, match=reason) as error:
        hal_enumerate_devices()
    assert error.value.fix
    assert error.value.hardware_present == hardware_present


def test_nvml_is_started_once_for_the_list_and_the_loads(nvml):
    nvml.add(1)
    nvml.add(2)
    assert [hal_device_usage(info).utilization for info in hal_enumerate_devices()] == [0, 0]
    assert nvml.starts == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_inherits_no_open_nvml_and_both_sides_can_use_it(nvml):
    card = nvml.add(1)
    assert uuids() == [card.uuid]
    child = os.fork()
    if child == 0:
        try:
            os._exit(0 if nvml.sessions == 0 and uuids() == [card.uuid] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert uuids() == [card.uuid]


def test_an_old_driver_is_named(nvml):
    nvml.add(1)
    nvml.cuda = 11080
    with pytest.raises(BackendUnavailableError, match=r"CUDA 11\.8"):
        hal_enumerate_devices()


def test_without_cupy_the_fix_names_an_extra(nvml, monkeypatch):
    nvml.add(1)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BackendUnavailableError, match="CuPy is not installed") as error:
        hal_enumerate_devices()
    assert "./plugins/hal_cuda[cu1" in error.value.fix


def test_a_card_whose_name_cannot_be_decoded_is_listed(nvml, monkeypatch):
    card = nvml.add(1, processes=((41, GIB),))
    for function in ("nvmlDeviceGetName", "nvmlSystemGetProcessName"):
        monkeypatch.setattr(pynvml, function, lambda _: b"\xf8\x95\xa0".decode())
    (info,) = hal_enumerate_devices()
    assert (info.uuid, info.name, info.validity) == (card.uuid, "NVIDIA GPU", Validity.VALID)
    assert hal_device_usage(info).processes == (ProcessInfo(pid=41, memory=GIB),)


def test_listing_devices_loads_neither_numpy_nor_cupy_nor_cuda(python):
    result = python(
        """
        import sys, hal_cuda.plugin as plugin
        from hal_core.contract import BackendUnavailableError
        assert "pynvml" not in sys.modules
        try:
            [plugin.hal_device_usage(info) for info in plugin.hal_enumerate_devices()]
        except BackendUnavailableError:
            pass
        print(sorted({"numpy", "cupy", "hal_cuda.bindings.driver"} & set(sys.modules)))
        """
    )
    assert result.stdout == "[]\n", result.stderr
