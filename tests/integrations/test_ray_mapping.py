"""From Ray's numbers to devices, with a stand-in for its context. No Ray process is started."""

import json
import os
from types import SimpleNamespace

import pytest
import ray

import hal_core as hal
from hal_core.integrations import ray as hal_ray
from hal_core.integrations.ray import workers

NUMBERED = "RAY_custom_unit_instance_resources"
pytestmark = pytest.mark.hal_sim(count=3)


@pytest.fixture(autouse=True)
def node(hal_sim, monkeypatch):
    for name in (NUMBERED, "RAY_OVERRIDE_RESOURCES"):
        monkeypatch.setenv(name, "")  # So that it is put back.
        monkeypatch.delenv(name)
    monkeypatch.setattr(workers, "_first_seen", {})


@pytest.fixture
def assign(monkeypatch):
    def give(name, unit, *, hide_the_others=False):
        core = SimpleNamespace(resource_ids=lambda: {name: [(unit, 1.0)]})
        context = SimpleNamespace(
            worker=SimpleNamespace(mode=ray.WORKER_MODE, core_worker=core),
            get_accelerator_ids=lambda: {name: [str(unit)]} if hide_the_others else {},
        )
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
        if hide_the_others:
            monkeypatch.setenv("HAL_SIM_VISIBLE_DEVICES", str(unit))

    return give


def test_a_nodes_devices_are_counted_and_numbered_beside_rays_own():
    assert hal_ray.node_resources()["SIM"] == 3
    assert {"SIM", "TPU"} <= set(os.environ[NUMBERED].split(","))


def test_the_environment_keeps_what_the_user_set(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"disk": 2}')
    monkeypatch.setenv(NUMBERED, "FPGA")
    environment = hal_ray.node_environment()
    assert json.loads(environment["RAY_OVERRIDE_RESOURCES"]).items() >= {("SIM", 3), ("disk", 2)}
    assert {"FPGA", "SIM"} <= set(environment[NUMBERED].split(","))


def test_gpus_are_asked_for_by_rays_own_argument():
    assert hal_ray.device_options("GPU", 0.5) == {"num_gpus": 0.5}
    assert hal_ray.device_options("MLU") == {"resources": {"MLU": 1}}


def test_where_ray_hides_the_other_devices_the_one_that_is_left_is_used(assign):
    uuid = hal.device("sim:2").info.uuid
    assign("SIM", 2, hide_the_others=True)
    assert hal_ray.worker_device().info.uuid == uuid


@pytest.mark.filterwarnings("ignore:HAL_SIM_VISIBLE_DEVICES changed")
def test_a_reused_worker_that_is_bound_to_another_device_is_refused(assign):
    assign("SIM", 2, hide_the_others=True)
    hal_ray.worker_device().zeros(1)
    assign("SIM", 1, hide_the_others=True)
    with pytest.raises(hal.DeviceNotFoundError, match="max_calls=1"):
        hal_ray.worker_device()


def test_devices_that_ray_does_not_tell_apart_are_not_shared_silently(assign):
    assign("SIM", 0)
    with pytest.raises(hal.DeviceNotFoundError, match="does not say which SIM"):
        hal_ray.worker_device()


def test_an_accelerator_without_a_plugin_does_not_become_the_cpu(assign):
    assign("TPU", 0)
    with pytest.raises(hal.DeviceNotFoundError, match="TPU number 0, but hal has 0"):
        hal_ray.worker_device()


def test_outside_ray_there_is_no_worker_device_and_ray_stays_down():
    with pytest.raises(hal.ArgumentError, match="Ray task or actor"):
        hal_ray.worker_device()
    assert not ray.is_initialized()
