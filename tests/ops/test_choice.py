import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import LAST_RESORT, DeferredEntries, Entry, Packing

MIB = 1 << 20


@pytest.fixture
def operands(sim):
    return sim.tensor(np.ones((1, 2, 5), "float32")), sim.tensor(np.ones((3, 2, 2), "float32"))


def offering(entry, **entries):
    return lambda problem: [entry(problem, name, **traits) for name, traits in entries.items()]


def test_entries_sort_by_rank_then_owner_then_name(add_plugin, entry, operands):
    for name, rank in (("zeta", 0), ("alpha", 0), ("fast", 9)):
        add_plugin(name, hal_conv_entries=offering(entry, e={"rank": rank}))
    plan = hal.plan(hal.conv, *operands)
    assert [c.name for c in plan.candidates] == ["fast:e", "sim:reference", "alpha:e", "zeta:e"]
    assert plan.entry == "fast:e" and "highest rank" in plan.reason


def test_hooks_run_once_and_only_the_chosen_entry_is_built(add_plugin, entry, operands):
    asked = []

    def entries(problem):
        asked.append(problem)
        return [entry(problem, "best", rank=9), Entry(name="unused", rank=8, build=pytest.fail)]

    add_plugin("p", hal_conv_entries=entries)
    for _ in range(3):
        assert hal.conv(*operands, padding=[0]).numpy().ravel().tolist() == [4] * 12
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("options", "chosen", "listed"),
    [
        ({}, "p:own", []),
        ({"deterministic": True}, "p:first", ["first"]),
        ({"entry": "p:rest"}, "p:rest", ["first", "rest"]),
    ],
)
def test_deferred_entries_are_listed_only_as_far_as_needed(
    add_plugin, entry, operands, options, chosen, listed
):
    asked = []

    def entries(problem):
        def first():
            asked.append("first")
            return [entry(problem, "first", rank=8), DeferredEntries(rank=7, find=rest)]

        def rest():
            asked.append("rest")
            return [entry(problem, "rest", rank=5)]

        own = entry(problem, "own", rank=9, deterministic=False), entry(problem, "low", rank=6)
        return [*own, DeferredEntries(rank=8, find=first)]

    add_plugin("p", hal_conv_entries=entries)
    with hal.options(**options):
        assert hal.conv(*operands).numpy().ravel().tolist() == [4] * 12
        assert asked == listed
        plan = hal.plan(hal.conv, *operands)
    assert plan.entry == chosen
    assert [c.name for c in plan.candidates[:4]] == ["p:own", "p:first", "p:low", "p:rest"]


def test_tuning_times_deferred_entries(add_plugin, entry, operands):
    def entries(problem):
        later = DeferredEntries(rank=1, find=lambda: [entry(problem, "later", rank=1)])
        return [entry(problem, "own", rank=9), later]

    add_plugin("p", hal_conv_entries=entries)
    with hal.options(tune=True):
        assert {c.name for c in hal.plan(hal.conv, *operands).candidates if c.seconds} >= {
            "p:later"
        }


@pytest.mark.parametrize(
    "hook",
    [
        lambda: 1 / 0,
        lambda: "no list",
        lambda: [Entry(name="e", rank=9, build=lambda: 1 / 0)],
        lambda: [DeferredEntries(rank=9, find=lambda: 1 / 0)],
    ],
)
def test_a_plugin_that_raises_is_skipped_with_a_warning(add_plugin, operands, hook):
    add_plugin("bad", hal_conv_entries=hook)
    with pytest.warns(hal.HalWarning, match="bad"):
        assert hal.plan(hal.conv, *operands).entry == "sim:reference"


def test_a_plugin_is_not_shown_a_problem_newer_than_its_contract(add_plugin, operands, monkeypatch):
    add_plugin("old", hal_conv_entries=lambda: pytest.fail("it was asked"))
    monkeypatch.setattr("hal_core.contract.ConvProblem.contract_version", 2)
    assert hal.plan(hal.conv, *operands).entry == "sim:reference"


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"allow_tf32": True}, "p:tf32"),
        ({}, "p:atomic"),
        ({"deterministic": True}, "p:winograd"),
        ({"deterministic": True, "direct_only": True}, "p:roomy"),
        ({"deterministic": True, "direct_only": True, "workspace_limit": 99}, "sim:reference"),
        ({"entry": "p:slow"}, "p:slow"),
    ],
)
def test_options_exclude_entries_by_their_traits(add_plugin, entry, operands, options, chosen):
    entries = offering(
        entry,
        tf32={"rank": 9, "reduced_precision": True},
        atomic={"rank": 8, "deterministic": False},
        winograd={"rank": 7, "transform": True},
        roomy={"rank": 6, "workspace_bytes": 100},
        slow={"rank": LAST_RESORT},
    )
    add_plugin("p", hal_conv_entries=entries)
    layer = hal.Conv(operands[1])
    layer(operands[0])  # A plan under other options must not be reused.
    with hal.options(**options):
        assert hal.plan(hal.conv, *operands).entry == layer.plan(operands[0]).entry == chosen


def test_a_forced_entry_that_cannot_run_is_an_error(add_plugin, entry, operands):
    add_plugin("p", hal_conv_entries=offering(entry, tf32={"reduced_precision": True}))
    for name, message in (("p:tf32", "allow_tf32 is off"), ("p:typo", "sim:reference, p:tf32")):
        with hal.options(entry=name), pytest.raises(hal.UnsupportedError, match=message):
            hal.conv(*operands)


@pytest.mark.hal_sim(memory=16 * MIB)
@pytest.mark.parametrize("as_layer", [False, True])
def test_an_entry_whose_workspace_does_not_fit_gives_way(add_plugin, entry, operands, as_layer):
    runs = []
    entries = offering(
        entry,
        huge={"rank": 9, "workspace_bytes": 1 << 30, "runs": runs},
        modest={"rank": 8, "workspace_bytes": MIB, "runs": runs},
    )
    add_plugin("p", hal_conv_entries=entries)
    x, w = operands
    y = hal.Conv(w)(x) if as_layer else hal.conv(x, w)
    assert y.numpy().ravel().tolist() == [4] * 12 and runs == ["modest"]


def test_each_stream_has_one_workspace_that_grows_and_can_be_freed(
    add_plugin, entry, sim, operands
):
    def entries(problem):
        return [entry(problem, "e", rank=9, workspace_bytes=MIB * problem.stride[0])]

    add_plugin("p", hal_conv_entries=entries)
    sizes, other = [], sim.stream()
    for stride, stream in ((1, None), (3, None), (2, None), (1, other)):
        hal.conv(*operands, stride=stride, stream=stream).numpy()
        sizes.append(sim.memory_stats().workspace // MIB)
    assert sizes == [1, 3, 3, 4]
    sim.empty_cache()
    assert sim.memory_stats().reserved < MIB


def test_a_layer_packs_once_and_a_plain_call_each_time(add_plugin, entry, sim, operands):
    packs = []

    def entries(problem):
        def pack(stream, buffers, workspace):
            packs.append(problem.constant_weights)
            stream.copy_on_device(buffers[1], buffers[0], problem.w.nbytes)

        packing = Packing(nbytes=problem.w.nbytes, build=lambda: pack, key="as it is")
        return [entry(problem, "e", rank=9, packing=packing)]

    add_plugin("p", hal_conv_entries=entries)
    x, w = operands
    layer = hal.Conv(w)
    for image in (x, x, sim.tensor(np.ones((2, 2, 7), "float32"))):
        assert (layer(image).numpy() == 4).all() and (hal.conv(image, w).numpy() == 4).all()
    assert sorted(packs) == [False, False, False, True]


def test_the_plans_in_memory_are_bounded(sim):
    from hal_core.ops.elementwise import _ADD_NUMBER

    x = sim.zeros(1)
    for number in range(1100):
        hal.plan(hal.add, x, number)
    assert len(_ADD_NUMBER.plans) == 1024
