"""Capture and replay, by the backend or by the core's recorded list."""

from __future__ import annotations

import numpy as np

import hal_core as hal
from hal_core.contract import UnsupportedError, reference
from hal_core.testing.conformance.catalog import (
    ConformanceError,
    Finding,
    check,
    core,
    native,
    require,
    unsupported,
)
from hal_core.testing.conformance.conv_cases import regular
from hal_core.testing.conformance.rig import Rig, open_rig
from hal_core.testing.conformance.subject import Subject


class _AbandonedError(Exception):
    """Raised in the middle of a capture."""


@check("graphs.capture")
def captured_work_runs_at_each_launch_and_not_before(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        has_graphs = _check_native_capture(rig)
    device = subject.device
    source, target = (device.zeros((1000,), "int32") for _ in range(2))
    source.copy_from(np.full(1000, -1, np.int32))
    stream = device.stream()
    with stream.capture() as graph:
        target.copy_from(source)
    require(not target.numpy().any(), "work ran while it was being captured")
    for turn in (1, 2):
        source.copy_from(np.full(1000, turn, np.int32))
        graph.replay().synchronize(subject.patience)
        require((target.numpy() == turn).all(), f"replay number {turn} did not copy the new data")
    graph.close()
    stream.close()
    return native() if has_graphs else core("a recorded list")


@check("graphs.operations")
def a_graph_of_operations_needs_no_warm_up(subject: Subject) -> Finding:
    device, normal = subject.device, subject.random.standard_normal
    w = (normal((24, 8, 3, 3)) / 8).astype(np.float32)
    x, weights = device.empty((2, 8, 10, 10), "float32"), device.tensor(w)
    try:
        hal.plan(hal.conv, x, weights, activation="relu")
        convolves = True
    except UnsupportedError:
        convolves = False
    streams = device.stream(), device.stream()
    try:
        with streams[0].capture() as graph:
            y = hal.softmax(hal.conv(x, weights, activation="relu") if convolves else x, 1)
    except UnsupportedError:
        return unsupported("it has no float32 softmax to capture")
    else:
        for stream in streams:
            expected = normal(x.shape).astype(np.float32)
            x.copy_from(expected)
            graph.replay(stream=stream).synchronize(subject.patience)
            if convolves:
                geometry = regular(2, 8, 24, (10, 10), 3, padded=False)
                expected = reference.conv(expected, w, activation="relu", **geometry.settings)
            error = reference.relative_error(y.numpy(), reference.softmax(expected, 1))
            require(error <= reference.TOLERANCE["float32"], f"a replay is off by {error:.2g}")
        graph.close()
    finally:
        for stream in streams:
            stream.close()
    return core("convolution and softmax" if convolves else "softmax")


def _check_native_capture(rig: Rig) -> bool:
    """Return whether the backend has graphs of its own."""
    stream, size = rig.new_stream(), 256
    source, target = rig.allocate(size), rig.allocate(2 * size)
    rig.fill(source, 1, size)
    rig.fill(target, 0, 2 * size)
    rig.finish()
    calls: list[None] = []

    def submit() -> None:
        calls.append(None)
        stream.copy_on_device(target, source, size)
        stream.fill(target.at(size), 7, size)

    def abandon() -> None:
        submit()
        raise _AbandonedError

    graph = stream.capture(submit)
    if graph is None:
        require(not calls, "capture() called `submit`, and then returned no graph")
        return False
    rig.hold(graph)
    try:
        stream.capture(abandon)
    except _AbandonedError:
        pass
    else:
        raise ConformanceError("capture() swallowed the exception of `submit`")
    rig.finish(stream)
    require(not rig.read(target, 2 * size).any(), "work ran while it was being captured")
    for byte, launcher in ((2, stream), (3, rig.stream)):
        rig.fill(source, byte, size)
        rig.fill(target, 0, 2 * size)
        rig.finish()
        graph.launch(launcher)
        launcher.flush()
        rig.finish(launcher)
        right = (rig.read(target, 2 * size) == np.repeat([byte, 7], size)).all()
        require(right, "a launch did not do the captured work on the data of the moment")
    return True
