"""A status says no more than was checked."""

import pytest

from hal_core.contract import LaunchConfig, hookimpl
from hal_core.testing.conformance import Status, conformance_test
from hal_core.testing.conformance.catalog import ConformanceError, checks
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.sim import entries, plugin
from hal_core.testing.simulator import simulate

BUILT_ON_ENTRIES = [
    *("conv.adjoints", "conv.empty_batch", "copies.strided"),
    *("ordering.in_order", "ordering.out_of_order", "ordering.threads"),
]


@pytest.fixture
def offer_only(monkeypatch):
    """Have the simulated backend decline the problems for which a function is false."""
    offer = entries.entries
    return lambda takes: monkeypatch.setattr(
        entries, "entries", lambda problem: offer(problem) if takes(problem) else []
    )


def finding(name):
    (check,) = checks([name])
    with simulate(1):
        return check.function(Subject("sim", name, thorough=False, seed=0))


def is_float32(problem):
    return problem.operands[0].dtype == "float32"


@pytest.mark.parametrize("name", BUILT_ON_ENTRIES)
def test_the_core_is_credited_only_where_entries_exist(name, offer_only):
    assert finding(name).status is Status.CORE
    offer_only(lambda problem: False)
    assert finding(name).status is Status.UNSUPPORTED


@pytest.mark.parametrize("name", ["elementwise.convert", "conv.adjoints"])
def test_work_that_is_partly_the_hosts_is_unsupported(name, offer_only):
    offer_only(is_float32)
    found = finding(name)
    assert found.status is Status.UNSUPPORTED
    assert "host" in found.detail


def test_so_is_work_that_is_partly_composed_and_partly_the_hosts(offer_only):
    offer_only(lambda p: not hasattr(p, "window") or (is_float32(p) and p.x.ndim < 5))
    found = finding("pool.max.float16")
    assert found.status is Status.UNSUPPORTED
    assert "composed" in found.detail and "on the host" in found.detail


def test_problems_that_were_never_run_are_not_native(offer_only):
    offer_only(lambda problem: problem.x.shape[1] <= 64)
    found = finding("softmax.widths_from_1")
    assert found.status is Status.UNSUPPORTED
    assert "960 not run" in found.detail


def test_launches_that_the_core_sizes_in_part_are_not_native(monkeypatch):
    size = hookimpl(lambda request: LaunchConfig(grid=(1, 1, 1)) if request.items == 1 else None)
    monkeypatch.setattr(plugin, "hal_launch_config", size, raising=False)
    assert finding("launch.sizing").status is Status.CORE


def test_a_test_that_expects_entries_fails_only_if_there_are_none(offer_only, hal_sim):
    test = conformance_test("sim", native=["elementwise.convert"])
    offer_only(is_float32)
    with pytest.raises(pytest.skip.Exception, match="on the host"):
        test(*checks(["elementwise.convert"]))
    offer_only(lambda problem: False)
    with pytest.raises(ConformanceError, match="should be native"):
        test(*checks(["elementwise.convert"]))
