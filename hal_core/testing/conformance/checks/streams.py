"""Native streams: their order, priorities and handles."""

from __future__ import annotations

import numpy as np

from hal_core.contract import NativeStream, UnsupportedError
from hal_core.testing.conformance.catalog import Finding, check, core, native, require, unsupported
from hal_core.testing.conformance.rig import Rig, open_rig
from hal_core.testing.conformance.subject import Subject


@check("streams.in_order")
def work_runs_in_the_order_of_submission(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        _check_order(rig, rig.stream, steps=40)
        return native("synchronous" if rig.stream.synchronous else "asynchronous")


@check("streams.default")
def the_default_stream_works(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        stream = subject.context.default_stream()
        if stream is not None:
            _check_order(rig, stream)
        subject.context.synchronize()
    data = np.arange(1000)
    require((subject.device.tensor(data).numpy() == data).all(), "a round trip changed the data")
    return core("a created stream stands in") if stream is None else native()


@check("streams.priorities")
def a_stream_of_each_priority_works(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        span = subject.plugin.priority_range(subject.context)
        for priority in {
            span.greatest,
            span.default,
            (span.greatest + span.least) // 2,
            span.least,
        }:
            _check_order(rig, rig.new_stream(priority))
    for name, expected in (("min", span.least), ("default", span.default), ("max", span.greatest)):
        stream = subject.device.stream(priority=name)
        require(stream.priority == expected, f"{name!r} gave {stream.priority}, not {expected}")
        stream.close()
    if span.least == span.greatest:
        return unsupported("the device has one priority")
    return native(f"from {span.least} to {span.greatest}, the most urgent")


@check("streams.close")
def streams_can_be_created_and_closed_again_and_again(subject: Subject) -> Finding:
    with open_rig(subject) as rig:
        buffer = rig.allocate(64)
        priority = subject.plugin.priority_range(subject.context).default
        for turn in subject.rounds(30):
            stream = subject.plugin.create_stream(subject.context, priority)
            stream.fill(buffer, turn, 64)
            stream.flush()
            rig.finish(stream)
            stream.close()
            require((rig.read(buffer, 64) == turn).all(), f"stream number {turn} did not work")
    return native()


@check("streams.borrow")
def a_borrowed_stream_is_the_same_queue_and_outlives_its_wrapper(subject: Subject) -> Finding:
    context = subject.context
    with open_rig(subject) as rig:
        if rig.stream.handle is None:
            return unsupported("its streams have no native handles")
        try:
            borrowed = context.borrow_stream(context.stream_handle(rig.stream.handle))
        except UnsupportedError as error:
            return unsupported(str(error))
        size = 1 << 20
        buffer = rig.allocate(size)
        for byte in range(8):
            rig.fill(buffer, byte, size)
        borrowed.fill(buffer, 99, size)
        borrowed.flush()
        require((rig.read(buffer, size) == 99).all(), "its work is not in the lender's order")
        borrowed.close()
        _check_order(rig, rig.stream)
    return native()


@check("streams.profiling")
def a_profiling_stream_records_each_operation(subject: Subject) -> Finding:
    device = subject.device
    source, target = (device.zeros((1 << 20,), "uint8") for _ in range(2))
    try:
        stream = device.stream(profiling=True)
        for _ in range(3):
            target.copy_from(source, stream=stream)
        stream.synchronize()
        records = list(stream.profile())
    except UnsupportedError as error:
        return unsupported(str(error))
    stream.close()
    require(len(records) == 3, f"3 copies left {len(records)} records")
    starts = [record.start_ns for record in records]
    require(starts == sorted(starts), f"the copies started out of order: {starts}")
    require(all(record.duration_ns >= 0 for record in records), f"negative durations: {records}")
    return core()


def _check_order(rig: Rig, stream: NativeStream, steps: int = 8) -> None:
    """Queue large and small transfers that each depend on the last, with no wait between."""
    subject, size = rig.subject, 1 << 20
    buffers, mirrors = [rig.allocate(size) for _ in range(2)], np.zeros((2, size), np.uint8)
    found = np.ones_like(mirrors)
    rig.hold(found)
    for buffer in buffers:
        stream.fill(buffer, 0, size)
        stream.flush()
    for step in range(1, steps + 1):
        side, count = subject.between(0, 1), subject.pick([size, size // 3, 100])
        if step % 3 == 0:
            stream.copy_on_device(buffers[side], buffers[1 - side], count)
            mirrors[side, :count] = mirrors[1 - side, :count]
        elif step % 3 == 1:
            stream.fill(buffers[side], step, count)
            mirrors[side, :count] = step
        else:
            mirrors[side, :count] = source = np.full(count, step, np.uint8)
            rig.hold(source)
            stream.copy_to_device(buffers[side], source.ctypes.data, count)
        stream.flush()
    for buffer, row in zip(buffers, found, strict=True):
        stream.copy_to_host(row.ctypes.data, buffer, size)
        stream.flush()
    rig.finish(stream)
    require((found == mirrors).all(), "a chain of transfers did not give the result of their order")
