"""What a release exported and stored. Its folder was written by that release: never edit it.

A new release adds a folder, with the output of `surface.py`, the store that `tuned.py tune` fills,
and a copy of the lock directory while `train.py` holds sim:1 with one child.
"""

import contextlib
import fcntl
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hal_core as hal

HERE = Path(__file__).parent
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
describe = runpy.run_path(str(HERE / "surface.py"))["describe"]


@pytest.fixture(params=sorted(HERE.glob("*/surface.json")), ids=lambda path: path.parent.name)
def release(request):
    return request.param.parent


def breaks(name, old, new):
    """Yield each way in which a program written for `old` could fail."""
    before, now = old["parameters"] or [], new["parameters"] or []
    positional = [p for p in before if p[1] in POSITIONAL]
    if now[: len(positional)] != positional:
        yield f"{name}: {positional} became {now}"
    yield from (f"{name}: {p} is gone" for p in before if p[1] not in POSITIONAL and p not in now)
    for added in (p for p in now if p not in before and old["parameters"] is not None):
        if added[2] is None and not added[1].startswith("VAR"):
            yield f"{name}: {added[0]} is required"
    yield from (f"{name} is no {b}" for b in set(old.get("bases", ())) - set(new.get("bases", ())))
    for method in set(new.get("abstract", ())) - set(old.get("abstract", ())):
        yield f"{name}: subclasses need {method}"
    for member, described in old.get("members", {}).items():
        if member in new.get("members", ()):
            yield from breaks(f"{name}.{member}", described, new["members"][member])
        else:
            yield f"{name}.{member} is gone"


@pytest.mark.parametrize("adapter", [None, "onnx", "ray", "torch"])
def test_every_name_and_signature_still_works(release, adapter):
    if adapter and os.environ.get("HAL_REQUIRE_EXTRAS") != "1":
        pytest.importorskip(adapter)
    found, checked = [], 0
    for place, old in json.loads((release / "surface.json").read_text()).items():
        module, name = place.split(":")
        if (module.partition(".integrations.")[2] or None) == adapter:
            value = getattr(importlib.import_module(module), name)
            found += breaks(place, old, describe(value))
            checked += 1
    assert checked
    assert found == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=2, *, c=2: 0,
        lambda a, b=1, *, c=2, d: 0,
    ],
)
def test_a_changed_signature_is_noticed(changed):
    old = describe(lambda a, b=1, *, c=2: 0)
    assert list(breaks("f", old, describe(changed)))
    assert not list(breaks("f", old, describe(lambda a, b=1, e=3, *, c=2, d=4: 0)))


def test_its_tuning_results_are_still_chosen(release, tmp_path):
    def entries():
        frozen = HERE.parent / "conformance" / "frozen" / "hal_frozen"
        path = os.pathsep.join([str(frozen), os.environ.get("PYTHONPATH", "")])
        settings = {**os.environ, "HAL_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
        return subprocess.check_output([sys.executable, HERE / "tuned.py"], env=settings).split()

    assert set(entries()) == {b"rival:guess"}
    shutil.copytree(release / "tuning", tmp_path / "tuning")
    assert entries() == [b"rival:winner"] * len(list(release.glob("tuning/*")))


def test_its_lease_is_still_listed_and_respected(release, hal_sim):
    locks = shutil.copytree(release / "locks", os.environ["HAL_LOCK_DIR"], dirs_exist_ok=True)
    (record,), (lock,) = (Path(locks).glob(pattern) for pattern in ("*.hold", "*.lock"))
    stored, child = map(json.loads, record.read_text().splitlines())
    with contextlib.ExitStack() as holder:
        for path in (record, lock):
            fcntl.flock(holder.enter_context(path.open()), fcntl.LOCK_EX)
        (listed,) = hal.leases()
        assert (listed.devices, listed.command) == (("sim:1",), "python train.py")
        assert (listed.pid, listed.since) == (stored["pid"], stored["since"])
        assert listed.children == (child["child"],)
        with pytest.raises(hal.DeviceBusyError, match=r"sim:1 is held by .*train\.py"):
            hal.lease(exclude=[0])
        record.unlink()
        with pytest.raises(hal.DeviceBusyError, match="held by an unknown process"):
            hal.lease(exclude=[0])
    assert str(hal.lease(exclude=[0]).device) == "sim:1"
