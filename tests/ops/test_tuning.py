import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import numpy as np
import pytest

import hal_core as hal
from hal_core.cli.main import main
from hal_core.contract import Activation, Direction, LibraryInfo, Options, reference
from hal_core.ops import conv
from hal_core.planning import store
from hal_core.runtime.device import device_state

MIB = 1 << 20


@pytest.fixture
def operands(sim):
    return sim.tensor(np.ones((5, 1, 5), "float32")), sim.tensor(np.ones((1, 1, 2), "float32"))


@pytest.fixture
def runs(add_plugin, entry, only_plugin_convolves):
    """Offers a slow default, a fast wrong entry and a right one between; lists their runs."""
    runs = []

    def entries(problem):
        return [
            entry(problem, "slow", rank=9, seconds=0.4, runs=runs),
            entry(problem, "wrong", rank=8, error=1.0, runs=runs),
            entry(problem, "right", rank=1, seconds=0.03, runs=runs, workspace_bytes=MIB),
        ]

    add_plugin(
        "p", hal_conv_entries=lambda problem: entries(problem) if problem.x.ndim == 3 else []
    )
    return runs


def tuned(operands, **options):
    with hal.options(tune=True, **options), pytest.warns(hal.HalWarning) as caught:
        plan = hal.plan(hal.conv, *operands)
    assert "drops p:wrong" in str(caught[0].message)
    return plan


def as_in_a_new_process(operands):
    conv._FORWARD.plans.clear()
    with hal.options(tune=True):
        return hal.plan(hal.conv, *operands)


def test_the_fastest_right_entry_wins_and_is_remembered(runs, sim, operands, capsys):
    before = sim.memory_stats().reserved
    plan = tuned(operands)
    slow, wrong, right = plan.candidates
    assert plan.entry == "p:right" and "result is wrong" in wrong.excluded
    assert right.seconds < slow.seconds
    assert sim.memory_stats().reserved == before  # The scratch went back to the driver.
    runs.clear()
    assert as_in_a_new_process(operands).entry == hal.plan(hal.conv, *operands).entry == "p:right"
    assert not runs
    assert main(["cache", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)["tuning"]
    assert (listed["entry"], listed["problem"]) == (
        "p:right",
        "conv forward float32 5x1x5 1x1x2 5x1x4",
    )


def test_a_default_that_met_a_busy_moment_is_not_displaced(
    add_plugin, entry, only_plugin_convolves, operands
):
    runs = []

    def entries(problem):
        usual, busy = (entry(problem, "usual", rank=9, seconds=s).build() for s in (0, 0.04))

        def run(*arguments):
            (usual if "rival" in runs else busy)(*arguments)

        rival = entry(problem, "rival", rank=1, seconds=0.02, runs=runs)
        return [replace(rival, name="usual", rank=9, build=lambda: run), rival]

    add_plugin(
        "p", hal_conv_entries=lambda problem: entries(problem) if problem.x.ndim == 3 else []
    )
    with hal.options(tune=True):
        assert hal.plan(hal.conv, *operands).entry == "p:usual"
    assert runs


def test_tuning_keeps_under_the_workspace_limit(runs, sim, operands):
    assert tuned(operands, workspace_limit=MIB - 1).entry == "p:slow"
    assert "right" not in runs and sim.memory_stats().peak_reserved < MIB


def test_an_unwritable_store_costs_one_warning(runs, operands, tmp_path, monkeypatch, recwarn):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "file"))
    assert [as_in_a_new_process(operands).entry for _ in range(2)] == ["p:right"] * 2
    assert sum("HAL_CACHE_DIR" in str(warning.message) for warning in recwarn) == 1


@pytest.fixture
def problem(sim):
    x, w = sim.zeros((2, 4, 6, 6)), sim.zeros((4, 4, 3, 3))
    return hal.plan(hal.conv, x, w, padding=1).problem


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(b"\xff\xfe[[[" * 9999),
        lambda path: path.write_text("[1]"),
        lambda path: path.write_text(path.read_text().replace('"version": 1', '"version": 2')),
        lambda path: path.write_text(path.read_text().replace('"sim:reference"', "7")),
        lambda path: path.write_text(path.read_text().replace("sim:reference", "gone:entry")),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: (path.unlink(), path.mkdir()),
    ],
)
def test_a_damaged_or_stale_record_is_a_miss(sim, problem, damage):
    operands = sim.zeros((2, 4, 6, 6)), sim.zeros((4, 4, 3, 3))
    store.remember(device_state(sim), problem, "sim:reference", 1.0)
    conv._FORWARD.plans.clear()
    assert "earlier tuning" in hal.plan(hal.conv, *operands, padding=1).reason
    damage(next(store.directory().glob("*.json")))
    conv._FORWARD.plans.clear()
    assert "highest rank" in hal.plan(hal.conv, *operands, padding=1).reason


def test_every_field_of_a_problem_is_part_of_the_key(sim, problem, add_plugin):
    store.remember(device_state(sim), problem, "e", 1.0)
    x = problem.x
    specs = [
        replace(x, shape=(3, 4, 6, 6)),
        replace(x, strides=(144, 1, 24, 4)),
        replace(x, dtype=hal.bfloat16),
        replace(x, alignment=4),
    ]
    allowed = {"deterministic": True, "allow_tf32": True, "direct_only": True, "workspace_limit": 0}
    changes = {
        "options": [Options(**{name: value}) for name, value in allowed.items()],
        "direction": [Direction.BACKWARD_DATA, Direction.BACKWARD_WEIGHTS],
        **dict.fromkeys(["x", "w", "y", "bias", "residual"], specs),
        "stride": [(1, 2)],
        "padding": [((1, 1), (1, 2))],
        "dilation": [(2, 1)],
        "groups": [2],
        "flip": [True],
        "activation": [Activation.RELU],
        "constant_weights": [True],
    }
    assert set(changes) == {field.name for field in fields(problem)}
    for name, values in changes.items():
        for value in values:
            assert store.winner(device_state(sim), replace(problem, **{name: value})) is None, (
                name,
                value,
            )
    assert store.winner(device_state(sim), replace(problem, options=Options(tune=True))) == "e"


def test_the_model_and_the_versions_are_part_of_the_key(hal_sim, problem, add_plugin, monkeypatch):
    first, second = hal_sim.devices
    library = ["1"]
    plugin = add_plugin("p", hal_libraries=lambda: [LibraryInfo(name="lib", version=library[0])])

    def found(device):
        store._environments.clear()
        return store.winner(device_state(device), problem)

    assert found(first) is None
    store.remember(device_state(first), problem, "e", 1.0)
    assert found(second) == "e"
    library[0] = "2"
    assert found(first) is None
    library[0], plugin.version = "1", "2"
    assert found(first) is None
    plugin.version = "1"
    monkeypatch.setattr(device_state(second), "info", replace(second.info, name="another model"))
    assert (found(first), found(second)) == ("e", None)


def test_the_store_is_bounded_and_clearing_spares_other_files(sim, problem, monkeypatch):
    monkeypatch.setattr(store, "MOST_WINNERS", 5)
    for groups in range(1, 20):
        store.remember(device_state(sim), replace(problem, groups=groups), "e", 1.0)
    assert len(store.winners()) == 5
    precious = store.directory().parent / "thesis" / "chapter.json"
    precious.parent.mkdir()
    precious.write_text("{}")
    assert main(["cache", "--clear"]) == 0
    assert not store.winners() and precious.exists()


def test_writers_in_several_processes_lose_nothing(python, tmp_path):
    program = """
        import os
        from dataclasses import replace
        from hal_core.planning import store
        from hal_core.runtime.device import device_state
        dev = hal.device("sim")
        problem = hal.plan(hal.conv, dev.zeros((1, 1, 3)), dev.zeros((1, 1, 1))).problem
        for number in range(40):
            mine = replace(problem, groups=number, stride=(os.getpid(),))
            store.remember(device_state(dev), mine, "e", 1.0)
            store.remember(device_state(dev), problem, "shared", 1.0)
            assert store.winner(device_state(dev), problem) == "shared"
    """
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda _: python(program, HAL_CACHE_DIR=tmp_path, HAL_SIM_DEVICES=1), range(4))
        )
    assert len(list(tmp_path.glob("tuning/*.json"))) == 4 * 40 + 1


def test_a_second_process_with_a_warm_store_times_nothing(dev, python, tmp_path):
    program = f"""
        dev = hal.device({dev.info.backend!r})
        layer = hal.Conv(dev.zeros((16, 16, 3, 3)), padding=1)
        with hal.options(tune=True):
            plan = layer.plan(dev.zeros((2, 16, 14, 14)))
        print(plan.entry, sum(candidate.seconds is not None for candidate in plan.candidates))
    """
    first, second = (python(program, HAL_CACHE_DIR=tmp_path).stdout.split() for _ in range(2))
    assert int(first[1]) >= 2 and second == [first[0], "0"]


@pytest.mark.filterwarnings("error")
def test_tuning_inside_a_capture_is_right_in_every_direction(dev):
    random = np.random.default_rng(0)
    x, dy = (random.standard_normal((5, 8, 9, 9), "float32") for _ in range(2))
    w = random.standard_normal((8, 8, 3, 3), "float32")
    on_x, on_dy, on_w = map(dev.tensor, (x, dy, w))
    geometry = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    with hal.options(tune=True), dev.stream().capture() as graph:
        y = hal.softmax(hal.conv(on_x[::-1], on_w, residual=on_dy, **geometry), 1)
        dx = hal.conv_backward_data(on_dy, on_w, x.shape, **geometry)
        dw = hal.conv_backward_weights(on_x, on_dy, w.shape, **geometry)
    graph.replay()
    for tensor, expected in [
        (y, reference.softmax(reference.conv(x[::-1], w, residual=dy, **geometry), 1)),
        (dx, reference.conv_backward_data(dy, w, x.shape, **geometry)),
        (dw, reference.conv_backward_weights(x, dy, w.shape, **geometry)),
    ]:
        assert reference.relative_error(tensor.numpy(), expected) < 1e-4


@pytest.mark.filterwarnings("error")
def test_results_too_small_for_their_type_are_not_taken_for_wrong(add_plugin, entry, sim):
    add_plugin("p", hal_softmax_entries=lambda problem: [entry(problem, "e")])
    with hal.options(tune=True):
        plan = hal.plan(hal.softmax, sim.zeros(131072, "float16"))
    assert "fastest" in plan.reason and not any(c.excluded for c in plan.candidates)


def test_a_wrong_entry_is_not_used_even_if_no_other_is_right(
    add_plugin, entry, operands, only_plugin_convolves
):
    def entries(problem):
        return [entry(problem, name, error=1.0) for name in "ab"] if problem.x.ndim == 3 else []

    add_plugin("p", hal_conv_entries=entries)
    x, w = operands
    with (
        hal.options(tune=True),
        pytest.warns(hal.HalWarning),
        pytest.raises(hal.UnsupportedError, match="wrong"),
    ):
        hal.conv(x[..., ::-1], w)


@pytest.mark.filterwarnings("ignore::hal_core.HalWarning")
@pytest.mark.parametrize("writable", [True, False])
def test_a_winner_replaces_earlier_guesses(runs, operands, writable, tmp_path, monkeypatch):
    if not writable:
        (tmp_path / "file").touch()
        monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "file"))
    x, w = operands
    layer = hal.Conv(w)
    assert layer.plan(x).entry == "p:slow"
    with hal.options(tune=True):
        hal.Conv(w).plan(x)
    assert layer.plan(x).entry == hal.Conv(w).plan(x).entry == "p:right"


@pytest.mark.filterwarnings("error")
def test_tuning_cannot_fail_a_product_with_an_extreme_number(dev):
    x = dev.tensor(np.ones(64, "float16"))
    with hal.options(tune=True):
        assert np.isnan(hal.multiply(x, float("nan")).numpy()).all()
        assert np.isposinf(hal.multiply(x, 1e6).numpy()).all()
