"""Random programs on several streams and threads give the results of a serial run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings, strategies as st

import hal_core as hal
from hal_core.runtime.engine import ordering

SLOTS, STREAMS, THREADS, SHAPE = 4, 5, 3, (8, 8)
VIEWS = [np.s_[:4], np.s_[4:], np.s_[::2], np.s_[7:3:-1]]
KINDS = ["new", "in_place", "view", "stall", "replay"] * 2 + ["upload", "read", "capture"]

slot, view = st.integers(0, SLOTS - 1), st.integers(0, len(VIEWS) - 1)
instruction = st.tuples(
    st.sampled_from(KINDS),
    st.integers(0, STREAMS - 1),
    st.integers(0, THREADS - 1),
    slot,
    slot,
    view,
    view,
)
programs = st.lists(instruction, min_size=12, max_size=40)
SETTINGS = settings(
    max_examples=80, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


class Machine:
    """Does each instruction on the device and, at once, in NumPy."""

    def __init__(self, dev, pause, streams):
        self.dev, self.pause, self.streams = dev, pause, streams
        self.arrays = [
            np.arange(64, dtype="float32").reshape(SHAPE) * (n + 1) for n in range(SLOTS)
        ]
        self.tensors = [dev.tensor(array) for array in self.arrays]
        self.graphs = []

    def step(self, number, kind, stream, a, b, first, second):
        tensors, arrays, stream = self.tensors, self.arrays, self.streams[stream]
        if kind == "new":  # It drops a tensor, whose block the pool then lends again.
            tensors[a], arrays[a] = (
                hal.add(tensors[a], tensors[b].T, stream=stream),
                arrays[a] + arrays[b].T,
            )
        elif kind == "in_place":
            hal.add(tensors[a], tensors[b], out=tensors[a], stream=stream)
            arrays[a] += arrays[b]
        elif kind == "view":
            tensors[a][VIEWS[first]].copy_from(tensors[b][VIEWS[second]], stream=stream)
            arrays[a][VIEWS[first]] = arrays[b][VIEWS[second]].copy()
        elif kind == "upload":
            source = np.full((4, 8), number, "float32")
            tensors[a][VIEWS[first]].copy_from(source, stream=stream)
            arrays[a][VIEWS[first]] = number
            source[:] = -1
        elif kind == "read":
            np.testing.assert_array_equal(tensors[a][VIEWS[first]].numpy(), arrays[a][VIEWS[first]])
        elif kind == "stall":
            self.pause(tensors[a], 0.003, stream)
        elif kind == "capture":
            with stream.capture() as graph:
                hal.add(hal.multiply(hal.add(tensors[a], 1), 0.5), tensors[b], out=tensors[b])
            self.graphs.append((graph, arrays[a], arrays[b]))
        elif self.graphs:
            graph, source, target = self.graphs[first % len(self.graphs)]
            graph.replay(stream=stream)
            target += (source + np.float32(1)) * np.float32(0.5)


@pytest.fixture
def check_program(dev, pause):
    streams = [dev.default_stream, dev.stream(), dev.stream(priority="max")]
    streams += [dev.stream(kind="out_of_order"), dev.stream(kind="out_of_order", profiling=True)]
    threads = [ThreadPoolExecutor(1) for _ in range(THREADS)]

    def check(program):
        machine = Machine(dev, pause, streams)
        try:
            for number, (kind, stream, thread, *operands) in enumerate(program):
                threads[thread].submit(machine.step, number, kind, stream, *operands).result()
            for tensor, array in zip(machine.tensors, machine.arrays, strict=True):
                np.testing.assert_array_equal(tensor.numpy(), array)
        finally:
            dev.synchronize()

    yield check
    for thread in threads:
        thread.shutdown()


def test_random_programs_equal_a_serial_run(check_program):
    seed(4)(SETTINGS(given(programs)(lambda program: check_program(program))))()


def test_the_property_fails_when_the_ordering_is_switched_off(check_program, monkeypatch):
    # Only waits between streams go: `numpy()` on an accelerator still waits for its writer.
    monkeypatch.setattr(ordering, "hazards", lambda lane, reads, writes: [])
    monkeypatch.setattr(ordering, "publish", _without_causes(ordering.publish))
    first_failure = settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
    wrong = []

    def note_mismatch(program):
        try:
            check_program(program)
        except AssertionError:
            wrong.append(program)

    seed(4)(first_failure(given(programs)(note_mismatch)))()
    assert wrong


def _without_causes(publish):
    def publish_alone(operation, reads, writes):
        publish(operation, reads, writes)
        operation.causes = ()

    return publish_alone


def test_threads_that_submit_at_once_lose_no_update(dev):
    total, one = dev.zeros(64), dev.tensor(np.ones(64, "float32"))
    streams = [dev.default_stream, dev.stream(), dev.stream(kind="out_of_order")]
    start = threading.Barrier(6)

    def work(number):
        start.wait()
        for turn in range(150):
            stream = streams[(number + turn) % 3]
            hal.add(total, hal.multiply(one, 2, stream=stream), out=total, stream=stream)
            if turn % 25 == 0:
                assert len(set(total.numpy())) == 1  # Never half-way through an update.

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert total.numpy().tolist() == [1800] * 64


def test_threads_share_one_layer_on_different_shapes_and_streams(dev):
    random = np.random.default_rng(0)
    layer = hal.Conv(dev.tensor(random.standard_normal((16, 8, 3, 3), "float32")), padding=1)
    inputs = [dev.tensor(random.standard_normal((n, 8, 5 + n, 9), "float32")) for n in (1, 2, 3, 4)]

    def work(x):
        with dev.stream():
            return [y.numpy() for y in [layer(x) for _ in range(20)]]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    for x, outputs in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(outputs, [layer(x).numpy()] * 20)
