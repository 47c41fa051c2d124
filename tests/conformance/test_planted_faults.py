"""Each fault is planted in a backend that otherwise passes, and must be caught and named."""

import os
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hal_core import contract
from hal_core.contract import Entry, Packing, hookimpl, reference
from hal_core.discovery.loading import HOOK_NAMES
from hal_core.testing.conformance import Status, run_conformance
from hal_core.testing.conformance.catalog import ConformanceError, checks
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.sim import entries, launch, plugin, streams
from hal_core.testing.sim.context import SimContext
from hal_core.testing.sim.streams import SimStream
from hal_core.testing.sim.worker import SimEvent
from hal_core.testing.simulator import simulate
from hal_core.testing.template import write_plugin

pytestmark = pytest.mark.long

FAULTS = []


def fault(hook, check, message):
    """Declare a change to the simulated backend, the check that must fail, and what it says."""

    def declare(plant):
        FAULTS.append(pytest.param(hook, check, message, plant, id=plant.__name__))

    return declare


def slow_uploads(patch):
    upload = streams._copy_to_device
    patch(streams, "_copy_to_device", lambda *args: (time.sleep(0.01), upload(*args)))


def wrong_answers(patch, solve):
    """Have `solve(problem, inputs)` stand in for the reference inside the backend only."""
    patch(entries, "reference", SimpleNamespace(solve=solve))


def wrong_problem(patch, change):
    wrong_answers(patch, lambda problem, inputs: reference.solve(change(problem), inputs))


def meddling(patch, meddle, **fields):
    """Offer an entry that gives the right answer, then calls `meddle(problem, *run's args)`."""
    offer = entries.entries

    def build(problem):
        run = offer(problem)[0].build()
        return lambda *args: (run(*args), meddle(problem, *args))

    def offers(problem):
        return [*offer(problem), Entry(name="bad", rank=-1, build=lambda: build(problem), **fields)]

    patch(entries, "entries", offers)


@fault("hal_create_stream", "events.wait", "reached before its work had ended")
def an_event_that_does_not_wait(patch):
    slow_uploads(patch)
    patch(SimEvent, "wait", lambda event, timeout: True)


@fault("hal_create_stream", "events.query", "reached before its work had ended")
def an_event_that_always_says_done(patch):
    slow_uploads(patch)
    patch(SimEvent, "wait", lambda event, timeout: event.block() or True)
    patch(SimEvent, "query", lambda event: True)


@fault("hal_create_stream", "events.between_streams", "ran ahead")
def a_stream_that_ignores_events(patch):
    slow_uploads(patch)
    patch(SimStream, "wait", lambda stream, event: None)


@fault("hal_create_stream", "events.timing", "elapsed")
def elapsed_time_in_microseconds(patch):
    slow_uploads(patch)
    elapsed = SimEvent.elapsed
    patch(SimEvent, "elapsed", lambda event, later: elapsed(event, later) * 1e6)


@fault("hal_create_stream", "copies.on_device", "1 bytes are wrong")
def a_copy_one_byte_short(patch):
    copy = SimStream.copy_on_device
    patch(SimStream, "copy_on_device", lambda stream, to, at, size: copy(stream, to, at, size - 1))


@fault("hal_create_stream", "copies.fill", "bytes are wrong")
def a_fill_in_whole_words(patch):
    fill = SimStream.fill
    patch(SimStream, "fill", lambda s, to, byte, size: fill(s, to, byte, contract.pad_up(size, 4)))


@fault("hal_create_stream", "graphs.capture", "ran while it was being captured")
def a_capture_that_runs_its_work(patch):
    patch(SimStream, "capture", lambda stream, submit: (submit(), SimpleNamespace())[1])


@fault("hal_open_device", "memory.allocate", "did not keep")
def allocations_that_overlap(patch):
    allocate, made = SimContext.allocate, {}
    patch(SimContext, "allocate", lambda c, size: made.setdefault(size, allocate(c, size)))


@fault("hal_open_device", "memory.exhaustion", "not OutOfMemoryError")
def exhaustion_as_a_vendor_error(patch):
    def allocate(context, nbytes):
        raise contract.BackendError("error 2")

    patch(SimContext, "allocate", allocate)


@fault("hal_device_usage", "enumeration.usage", "from 0 to 1")
def utilization_in_percent(patch):
    patch(plugin, "hal_device_usage", hookimpl(lambda: contract.DeviceUsage(utilization=40)))


@fault("hal_libraries", "enumeration.libraries", "neither text nor None")
def a_made_up_library_version(patch):
    libraries = [contract.LibraryInfo(name="dnn", version=0)]
    patch(plugin, "hal_libraries", hookimpl(lambda: libraries), raising=False)


@fault("hal_priority_range", "streams.priorities", "priority -. is outside")
def priorities_that_the_driver_refuses(patch):
    patch(plugin, "hal_priority_range", hookimpl(lambda: contract.PriorityRange(greatest=-9)))


@fault("hal_launch_limits", "launch.limits", "below 1")
def a_limit_of_zero(patch):
    patch(launch, "LIMITS", replace(launch.LIMITS, max_cooperative_workers=0))


@fault("hal_launch_config", "launch.sizing", "65536 items is illegal")
def a_grid_past_the_limit(patch):
    size = hookimpl(lambda request: contract.LaunchConfig(grid=(request.items, 1, 1)))
    patch(plugin, "hal_launch_config", size, raising=False)


@fault("hal_launch_config", "launch.sizing", "uncovered")
def a_launch_that_rounds_down(patch):
    @hookimpl
    def size(request):
        return contract.LaunchConfig(grid=(2, 1, 1), items_per_worker=max(request.items // 2, 1))

    patch(plugin, "hal_launch_config", size, raising=False)


@fault("hal_load_kernel", "launch.kernels", "was loaded as a kernel")
def a_loader_that_takes_anything(patch):
    patch(launch.SimKernel, "__init__", lambda kernel, code, name: None)


@fault("hal_conv_entries", "conv.forward.float32", r"sim:reference .*elements are wrong")
def ignored_dilation(patch):
    def solve(problem, inputs):
        if not isinstance(problem, contract.ConvProblem):
            return reference.solve(problem, inputs)
        dense = replace(problem, dilation=(1,) * len(problem.dilation), residual=None)
        result = reference.solve(dense, [*inputs[:3], None])
        result = result[tuple(map(slice, problem.y.shape))]
        return reference.solve(problem, inputs) if set(problem.dilation) == {1} else result

    wrong_answers(patch, solve)


@fault("hal_conv_entries", "conv.backward_data.float16", "sim:bad .*wrote outside x")
def a_write_past_the_output(patch):
    def meddle(problem, stream, buffers, workspace):
        stream.fill(buffers[-1].at(problem.operands[-1].extent[1]), 0, 1)

    meddling(patch, meddle)


@fault("hal_conv_entries", "conv.backward_weights.float32", "sim:bad .*past the 1000 bytes")
def a_workspace_that_is_too_small(patch):
    meddling(
        patch, lambda p, stream, b, scratch: stream.fill(scratch, 0, 1001), workspace_bytes=1000
    )


@fault("hal_conv_entries", "conv.same_padding", "sim:bad .*as its packed weights")
def packed_weights_that_are_too_small(patch):
    offer = entries.entries

    def offers(problem):
        size = problem.operands[1].nbytes

        def pack(stream, buffers, workspace):
            stream.copy_on_device(buffers[1], buffers[0], size)

        (good,) = offer(problem)
        packing = Packing(nbytes=size - 4, build=lambda: pack)
        return [good, replace(good, name="bad", rank=-1, packing=packing)]

    patch(entries, "entries", offers)


@fault("hal_conv_entries", "conv.full_precision", "is 1.0, not 1.000244140625")
def tf32_that_is_not_declared(patch):
    def solve(problem, inputs):
        return reference.solve(problem, [x if x is None else x.astype(np.float16) for x in inputs])

    wrong_answers(patch, solve)


@fault("hal_conv_entries", "conv.nan_stays_local", "is nan, not")
def a_transform_that_is_not_declared(patch):
    wrong_answers(patch, lambda p, inputs: reference.solve(p, inputs) + 0 * inputs[0].max())


@fault("hal_conv_entries", "conv.nan_through_relu", "is 0.0, not nan")
def a_relu_that_swallows_nan(patch):
    wrong_answers(patch, lambda problem, inputs: np.nan_to_num(reference.solve(problem, inputs)))


@fault("hal_softmax_entries", "softmax.wide_sums", "is 0.00048828125, not 0.000244140625")
def a_sum_kept_in_half_precision(patch):
    def solve(problem, inputs):
        terms = np.exp(inputs[0])
        return terms / np.add.accumulate(terms, axis=1)[:, -1:]

    wrong_answers(patch, solve)


@fault("hal_softmax_entries", "softmax.widths_from_1", r"wrong in 1 of 1024(.|\n)*\[2, 781, 1\]")
def one_bad_width(patch):
    wrong_answers(patch, lambda p, inputs: reference.solve(p, inputs) * (p.x.shape[1] != 781))


@fault("hal_softmax_entries", "softmax.wide_sums", "two runs gave different bits")
def noise_that_is_not_declared(patch):
    noise = np.random.default_rng(0).uniform
    wrong_answers(patch, lambda p, x: reference.solve(p, x) * noise(1, 1 + 1e-13, p.y.shape))


@fault("hal_pool_entries", "pool.average.float32", "elements are wrong")
def padding_that_is_always_counted(patch):
    def change(problem):
        pools = isinstance(problem, contract.PoolProblem)
        return replace(problem, count_padding=True) if pools else problem

    wrong_problem(patch, change)


@fault("hal_matmul_entries", "matmul.precision", "sim:bad .*changed its input a")
def an_input_used_as_scratch(patch):
    meddling(patch, lambda problem, stream, buffers, workspace: stream.fill(buffers[0], 1, 1))


@fault("hal_entries", "matmul.precision", "the entries hook .*KeyError")
def a_hook_that_raises(patch):
    patch(plugin, "hal_entries", hookimpl(lambda: {}["float32"]))


@fault("hal_elementwise_entries", "elementwise.add.float32", "is nan, not")
def an_element_that_is_never_written(patch):
    meddling(patch, lambda problem, stream, buffers, _: stream.fill(buffers[-1], 0xFF, 4))


@fault("hal_elementwise_entries", "elementwise.activate.float32", "name=gelu")
def gelu_by_its_tanh_approximation(patch):
    def solve(problem, inputs):
        if problem.activation != "gelu":
            return reference.solve(problem, inputs)
        x = inputs[0].astype(float)
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    wrong_answers(patch, solve)


@pytest.mark.filterwarnings("ignore:The entries of plugin sim are skipped")
@pytest.mark.parametrize(("hook", "name", "message", "plant"), FAULTS)
def test_the_suite_catches(hook, name, message, plant, monkeypatch):
    plant(monkeypatch.setattr)
    (check,) = checks([name])
    with simulate(1), pytest.raises((ConformanceError, contract.HalError), match=message):
        check.function(Subject("sim", name, thorough=False, seed=0))


TURNS = 65535


def with_short_loops(problem, inputs):
    """Solve it as a driver does that ends every loop after 65,535 turns."""

    def cut(array, axis):
        array = array.copy()
        np.moveaxis(array, axis, 0)[TURNS:] = 0
        return array

    first, *others = inputs
    if isinstance(problem, contract.ConvProblem):
        first = cut(first, 0 if problem.direction == "backward_weights" else 1)
    elif isinstance(problem, contract.SoftmaxProblem) and problem.dy is None:
        terms = np.exp(first - first.max(1, keepdims=True))
        return terms / cut(terms, 1).sum(1, keepdims=True).clip(1e-30)
    elif isinstance(problem, contract.SoftmaxProblem):
        return first * (others[0] - cut(first * others[0], 1).sum(1, keepdims=True))
    else:
        first = cut(first, -1)
    return reference.solve(problem, [first, *others])


@pytest.mark.parametrize(
    "operation",
    [
        *("matmul", "conv_forward", "conv_backward_data", "conv_backward_weights"),
        *("softmax", "softmax_backward", "max_pool", "avg_pool", "elementwise"),
    ],
)
def test_loops_that_stop_after_65535_turns_are_caught(operation, monkeypatch):
    def solve(problem, inputs):
        logarithm = getattr(problem, "log", False)
        return (reference.solve if logarithm else with_short_loops)(problem, inputs)

    wrong_answers(monkeypatch.setattr, solve)
    (check,) = checks([f"large.long_loops.{operation}"])
    with simulate(1), pytest.raises(ConformanceError, match=r"sim:reference .*elements"):
        check.function(Subject("sim", check.name, thorough=False, seed=0))


# These need a process of their own, so they are added to the end of a generated plugin.py.
ENUMERATION = """
_enumerate = hal_enumerate_devices
@hookimpl
def hal_enumerate_devices():
    import dataclasses, os
    (info,) = _enumerate()
    {}
    return [info]
"""
PROCESS_FAULTS = [
    pytest.param(
        "hal_plugin", "enumeration.light_import", "imports numpy", "import numpy", id="heavy_import"
    ),
    pytest.param(
        "hal_enumerate_devices",
        "enumeration.no_context",
        "a Context was made for acme:0",
        ENUMERATION.format("Context(info)"),
        id="a_context_made_during_enumeration",
    ),
    pytest.param(
        "hal_enumerate_devices",
        "enumeration.fork",
        "initialised in the parent",
        ENUMERATION.format("Context.started_by = os.getpid()")
        + "@hookimpl\ndef hal_open_device(info):\n    import os\n"
        + "    assert Context.started_by == os.getpid(), 'initialised in the parent'",
        id="a_driver_started_during_enumeration",
    ),
    pytest.param(
        "hal_enumerate_devices",
        "enumeration.identity",
        "in another",
        ENUMERATION.format("info = dataclasses.replace(info, uuid=f'acme-{os.getpid()}')"),
        id="a_uuid_that_changes",
    ),
]


@pytest.fixture
def broken_plugin(tmp_path, install):
    def make(source):
        folder = write_plugin("acme", tmp_path)
        with (folder / "hal_acme" / "plugin.py").open("a") as file:
            file.write(f"\n{source}\n")
        install(folder)

    return make


@pytest.mark.parametrize(("hook", "name", "message", "source"), PROCESS_FAULTS)
def test_a_fresh_process_shows(hook, name, message, source, broken_plugin):
    broken_plugin(source)
    (check,) = checks([name])
    with pytest.raises(ConformanceError, match=message):
        check.function(Subject("acme", name, thorough=False, seed=0))


def test_the_suite_catches_operations_that_cannot_be_listed(broken_plugin):
    broken_plugin("@hookimpl\ndef hal_operations():\n    return ['softmax']")
    (result,) = run_conformance("acme", only=["operations.acme:*"]).results
    assert result.status is Status.FAILED
    assert "not a list of Operation" in result.detail


def test_every_hook_has_a_planted_fault():
    planted = {param.values[0] for param in FAULTS + PROCESS_FAULTS} | {"hal_operations"}
    assert planted == set(HOOK_NAMES)


NARROW_OFFSETS = """
from hal_core.contract import DeviceUsage

@hookimpl
def hal_device_usage():
    return DeviceUsage(free_memory=16 << 30)

@hookimpl
def hal_elementwise_entries(problem):
    import numpy as np

    def row(buffer, spec, index):
        offset = buffer.offset + index * spec.strides[0] % 2**31 * spec.dtype.itemsize
        return np.ndarray(spec.shape[1:], spec.dtype, buffer.handle, offset)

    def run(stream, buffers, workspace):
        for index in range(problem.y.shape[0]):
            total = row(buffers[0], problem.a, index) + problem.scalar
            row(buffers[2], problem.y, index)[...] = total

    return [Entry(name="add", build=lambda: run)]
"""


def test_offsets_of_32_bits_are_caught(broken_plugin):
    broken_plugin(NARROW_OFFSETS)
    (check,) = checks(["large.sparse.add"])
    with pytest.raises(ConformanceError, match=r"acme:add \(wrong in 4 of 4\)"):
        finding = check.function(Subject("acme", check.name, thorough=False, seed=0))
        if "no room" in finding.detail:
            pytest.skip(finding.detail)


NO_CORE_FILE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


@pytest.mark.skipif(os.name != "posix", reason="it looks for a signal")
def test_a_crash_fails_its_check_and_the_others_still_run(broken_plugin):
    broken_plugin(f"{NO_CORE_FILE}import os\nStream.copy_on_device = lambda *args: os.abort()")
    crashed, later = run_conformance("acme", only=["copies.on_device", "copies.fill"]).results
    assert crashed.status is Status.FAILED
    assert re.search(r"crashed.*signal 6(.|\n)*hal_acme.plugin\.py", crashed.detail)
    assert later.status is Status.NATIVE


def test_a_hang_that_holds_the_gil_fails_its_check(broken_plugin):
    broken_plugin("import ctypes\nStream.fill = lambda *args: ctypes.PyDLL(None).sleep(600)")
    report = run_conformance("acme", only=["copies.fill"], timeout=0.5)
    assert not report.passed
    assert report.results[0].detail.startswith("it hung")


def test_a_death_during_enumeration_is_a_failure(broken_plugin):
    broken_plugin(ENUMERATION.format("os._exit(7)"))
    (result,) = run_conformance("acme").results
    assert (result.name, result.status) == ("enumeration", Status.FAILED)
    assert "status 7" in result.detail
