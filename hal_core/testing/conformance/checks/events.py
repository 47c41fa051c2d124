"""Events. Nothing can stall every vendor's streams, so these checks race a backlog of copies."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hal_core.contract import NativeEvent, UnsupportedError
from hal_core.testing.conformance.catalog import Finding, check, core, native, require, unsupported
from hal_core.testing.conformance.rig import Rig, open_rig
from hal_core.testing.conformance.subject import Subject

_SIZE = 4 << 20
_COPIES = 8


class _Backlog:
    """Slow work whose very last effect is to set `result`, on the host, to a given byte."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.ballast, self.result = rig.host_bytes(_SIZE), rig.host_bytes(64)
        self.ballast[:] = self.result[:] = 0
        self.scratch, self.flag = rig.allocate(_SIZE), rig.allocate(64)
        rig.fill(self.flag, 0, 64)
        rig.finish()

    def set_flag(self, byte: int) -> None:
        for _ in range(_COPIES):
            self.rig.upload(self.scratch, self.ballast)
        self.rig.fill(self.flag, byte, 64)

    def set_result(self, byte: int) -> NativeEvent:
        self.set_flag(byte)
        self.rig.download(self.result, self.flag)
        return self.rig.record(self.rig.stream)


@check("events.{method}", method=("wait", "query"))
def an_event_is_reached_only_when_the_work_has_ended(subject: Subject, method: str) -> Finding:
    with open_rig(subject) as rig:
        if rig.stream.synchronous:
            return _supplied_by_the_core(subject)
        backlog = _Backlog(rig)
        for byte in (turn + 1 for turn in subject.rounds(4)):
            event = backlog.set_result(byte)
            if method == "wait":
                rig.wait_for(event)
            else:
                deadline = time.monotonic() + subject.patience
                while not event.query():
                    require(time.monotonic() < deadline, "the work never ends unless it is awaited")
                    time.sleep(0)
            ended = (backlog.result == byte).all()
            require(ended, f"{method}() said that an event was reached before its work had ended")
            require(event.query() and event.wait(0), "an event was reached, and then was not")
            require(event.failure is None, f"sound work has the failure {event.failure!r}")
    return native()


@check("events.between_streams")
def a_stream_waits_for_an_event_of_another(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        if rig.stream.synchronous:
            return _supplied_by_the_core(subject)
        backlog, reader = _Backlog(rig), rig.new_stream()
        for byte in (turn + 1 for turn in subject.rounds(4)):
            backlog.set_flag(byte)
            # The event is dropped at once, as the core may do.
            reader.wait(rig.record(rig.stream))
            reader.copy_to_host(backlog.result.ctypes.data, backlog.flag, 64)
            reader.flush()
            rig.finish(reader)
            require((backlog.result == byte).all(), "a stream ran ahead of the event it waits for")
    return native()


@check("events.lifetime")
def an_event_answers_other_threads_and_outlives_its_stream(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        if rig.stream.synchronous:
            return _supplied_by_the_core(subject)
        priority = subject.plugin.priority_range(subject.context).default
        stream = subject.plugin.create_stream(subject.context, priority)
        stream.fill(rig.allocate(_SIZE), 1, _SIZE)
        event = rig.record(stream)

        def watch() -> None:
            with rig.active():
                rig.wait_for(event)

        with ThreadPoolExecutor(2) as threads:
            for watcher in [threads.submit(watch) for _ in range(2)]:
                watcher.result()
        stream.close()
        require(
            event.query() and event.wait(0), "an event is not reached once its stream is closed"
        )
        rig.stream.wait(event)
        rig.finish()
    return native()


@check("events.timing")
def elapsed_time_is_in_seconds(subject: Subject) -> Finding:
    """The bounds are the host's own clock round the work, so a busy machine only widens them."""
    with open_rig(subject) as rig:
        if rig.stream.synchronous:
            return _supplied_by_the_core(subject)
        backlog = _Backlog(rig)
        began = time.perf_counter()
        try:
            start = rig.record(rig.stream, timing=True)
        except UnsupportedError as error:
            return unsupported(str(error))
        backlog.set_flag(1)
        end = rig.record(rig.stream, timing=True)
        rig.wait_for(end)
        on_host = time.perf_counter() - began
        elapsed = start.elapsed(end)
        require(
            0 < elapsed <= 2 * on_host + 1e-3,
            f"elapsed() is {elapsed:g}, for work that began and ended within {on_host:g} s",
        )
    return native()


def _supplied_by_the_core(subject: Subject) -> Finding:
    writer, reader = subject.device.stream(), subject.device.stream()
    start = writer.record(timing=True)
    tensor = subject.device.tensor(np.arange(100), stream=writer)
    end = writer.record(timing=True)
    reader.wait(end)
    end.synchronize(subject.patience)
    require(end.query() and start.elapsed(end) >= 0, "the core's events do not work here")
    require((tensor.numpy() == np.arange(100)).all(), "the work before an event was not done")
    writer.close()
    reader.close()
    return core("its streams are synchronous")
