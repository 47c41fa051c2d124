"""The core's promise, kept with this backend's events: any program equals its serial run."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hal_core as hal
from hal_core.contract import reference
from hal_core.testing.conformance.catalog import Finding, check, require
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import Calls, quiet_fallback

_SIZE = 1 << 17
_THREADS = 3


@check("ordering.{kind}", kind=("in_order", "out_of_order"))
def a_random_program_on_several_streams_equals_a_serial_run(subject: Subject, kind: str) -> Finding:
    device = subject.device
    streams = [device.stream(kind=kind, priority=name) for name in ("min", "default", "max")]
    choices = [*streams, device.default_stream]
    mirrors = [np.full(_SIZE, number, np.float32) for number in range(5)]
    tensors = [device.tensor(mirror) for mirror in mirrors]
    calls = Calls()
    calls.note(hal.add, tensors[0], 1)
    with hal.options(host_fallback=True), quiet_fallback():
        for step in subject.rounds(120):
            target, source = subject.random.permutation(len(tensors))[:2]
            part, stream = slice(subject.pick([_SIZE, _SIZE // 2, 64])), subject.pick(choices)
            action = subject.between(0, 9)
            if action < 3:
                tensors[target][part].copy_from(tensors[source][part], stream=stream)
                mirrors[target][part] = mirrors[source][part]
            elif action < 5:
                mirrors[target][part] = step
                tensors[target][part].copy_from(mirrors[target][part], stream=stream)
            elif action < 7:
                # The old tensor is dropped while others may still read it.
                tensors[target] = hal.add(tensors[source], 1, stream=stream)
                mirrors[target] = mirrors[source] + 1
            elif action < 9:
                hal.add(tensors[target], 2, out=tensors[target], stream=stream)
                mirrors[target] += 2
            else:
                same = (tensors[source].numpy() == mirrors[source]).all()
                require(same, f"at step {step} a tensor differs from that of a serial run")
    for stream in streams:
        stream.synchronize(subject.patience)
        stream.close()
    for tensor, mirror in zip(tensors, mirrors, strict=True):
        require((tensor.numpy() == mirror).all(), "the result differs from that of a serial run")
    return calls.finding()


@check("ordering.threads")
def threads_share_entries_on_streams_of_their_own(subject: Subject) -> Finding:
    """One built entry runs on several streams at once, so it may keep no state between calls."""
    device, normal = subject.device, subject.random.standard_normal
    w = (normal((16, 16, 3, 3)) / 12).astype(np.float32)
    images = normal((_THREADS, 2, 16, 12, 12)).astype(np.float32)

    def work(image: reference.Array) -> float:
        convolved = reference.conv(image, w, stride=(1, 1), padding=[(1, 1)] * 2, dilation=(1, 1))
        expected = reference.softmax(convolved, 1)
        stream = device.stream()
        with stream, hal.options(host_fallback=True):
            x = device.tensor(image)
            results = [hal.softmax(layer(x), 1) for _ in subject.rounds(10)]
        stream.synchronize(subject.patience)
        stream.close()
        return max(reference.relative_error(result.numpy(), expected) for result in results)

    with hal.options(host_fallback=True), quiet_fallback(), ThreadPoolExecutor(_THREADS) as threads:
        layer = hal.Conv(device.tensor(w), padding=1)
        error = max(threads.map(work, images))
    require(error <= reference.TOLERANCE["float32"], f"a thread's relative error is {error:.2g}")
    calls, x = Calls(), device.tensor(images[0])
    calls.note(layer, x)
    calls.note(hal.softmax, x, 1)
    return calls.finding()
