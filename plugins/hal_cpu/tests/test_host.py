"""The device, its memory, and the share of the machine that the process may use."""

import mmap
import os

import numpy as np
import psutil
import pytest

import hal_core as hal
from hal_cpu import host

V2 = "0::/jobs/one"
V1 = "4:memory:/jobs/one\n2:cpu,cpuacct:/jobs/one"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lay out the system files of a machine with 8 visible cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def lay_out(groups, files):
        named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": groups, **named}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return lay_out


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"jobs/one/cpu.max": "400000 100000"}, 4),
        (V2, {"jobs/one/cpu.max": "max 100000"}, 8),
        (V2, {"jobs/one/cpu.max": "1600000 100000"}, 8),
        (V2, {"jobs/one/cpu.max": "250000 100000"}, 2),
        (V2, {"jobs/one/cpu.max": "10000 100000"}, 1),
        (V2, {"jobs/one/cpu.max": "600000 100000", "jobs/cpu.max": "300000 100000"}, 3),
        (V2, {"cpu.max": "200000 100000"}, 2),
        (V2, {"jobs/other/cpu.max": "100000 100000"}, 8),
        (V2, {"jobs/one/cpu.max": "100000 0"}, 8),
        (V2, {"jobs/one/cpu.max": "nonsense"}, 8),
        (V1, v1_quota("cpu,cpuacct/jobs/one", 400000), 4),
        (V1, v1_quota("cpu", 300000), 3),
        (V1, v1_quota("cpu,cpuacct/jobs/one", -1), 8),
        ("", {}, 8),
    ],
)
def test_cores_are_the_lower_of_affinity_and_quota(machine, groups, files, cores):
    assert host.usable_cores(machine(groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        (V2, {"jobs/memory.max": "4096", "jobs/one/memory.max": "max"}, 4096),
        (V1, {"memory/jobs/one/memory.limit_in_bytes": "8192"}, 8192),
        (V2, {}, None),
    ],
)
def test_the_memory_limit_is_the_tightest_groups(machine, groups, files, limit):
    assert host.memory_limit(machine(groups, files)) == limit


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "99999", "9" * 5000])
def test_a_bad_thread_count_is_refused(open_cpu, setting):
    with pytest.raises(hal.ArgumentError, match=r"HAL_NUM_THREADS is .* from 1 to 1024"):
        open_cpu(threads=setting).zeros((1,), np.float32)


def test_listing_the_cpu_loads_no_llvm_and_gives_the_same_uuid_everywhere(python):
    said = python("print(hal.device_info('cpu').uuid, 'llvmlite' in sys.modules)")
    assert said == f"{hal.device_info('cpu').uuid} False"


def test_threads_of_one_core_count_once(tmp_path):
    for number, siblings in enumerate(["0,3", "1,4", "2", "0,3", "1,4"]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{number}/topology"
        folder.mkdir(parents=True)
        (folder / "core_cpus_list").write_text(siblings + "\n")
    assert host.physical_cores(tmp_path) == 3


def test_cores_are_counted_as_in_stored_tuning_results(tmp_path):
    """Their keys hold psutil's count."""
    assert host.physical_cores() == host.physical_cores(tmp_path) == psutil.cpu_count(logical=False)


def test_more_memory_than_the_machine_has_is_refused():
    cpu = hal.device("cpu")
    with pytest.raises(hal.OutOfMemoryError):
        cpu.empty((cpu.info.total_memory + 4096,), np.uint8)


def test_a_range_is_wrapped_only_while_all_of_it_is_mapped():
    cpu, pages = hal.device("cpu"), mmap.mmap(-1, 1 << 16)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    pages[-1] = 7
    assert cpu.wrap(address, (1 << 16,), np.uint8, owner=pages).numpy()[-1] == 7
    for start, size in [(address, 1 << 46), (64, 8), (1 << 62, 8)]:
        with pytest.raises(hal.ArgumentError):
            cpu.wrap(start, (size,), np.uint8)
