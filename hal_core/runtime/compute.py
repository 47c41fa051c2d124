"""Runs a step that has one output: the path of every operation.

Most calls follow no unfinished work of another lane, and their host time is little more than the
number of Python calls and objects on this path. So that case is written out here in one piece. It
must leave what `Lane.submit` would, which takes every other case.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hal_core.runtime.lane import POLL_EVERY, Step
from hal_core.runtime.layout import Layout
from hal_core.runtime.ordering import ORDER, Operation
from hal_core.runtime.pool import Allocation
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor, new_tensor

_blank = object.__new__  # It saves the call of `__init__`, so every slot must then be set.


def compute(
    step: Step,
    layout: Layout,
    inputs: Sequence[Tensor | None],
    out: Tensor | None,
    stream: Stream | None,
    check_out: Callable[[Any, Tensor], None] | None = None,
) -> Tensor:
    """Run a step whose buffers are the inputs and then the output, which may be new.

    `check_out(inputs, out)` is called only where `out` may be read-only or overlap an input.
    """
    device = layout.device
    if stream is None and device._current.get() is None:
        stream = device._default_stream or device.default_stream
    else:
        stream = device._stream_or_current(stream)
    buffers: list[Any] = []
    reads = []
    for tensor in inputs:
        if tensor is None:
            buffers.append(None)
        else:
            buffers.append(tensor._buffer)
            reads.append(tensor._record)
    lane = stream._direct
    if out is not None:
        target = out._record
        if (out._readonly or target in reads or target.overlaps) and check_out is not None:
            check_out(inputs, out)
        if lane is None:
            return _compute_indirectly(step, layout, inputs, out, stream)
        if not out._whole:
            reads.append(target)
        is_free = False
    elif lane is None:
        return _compute_indirectly(step, layout, inputs, out, stream)
    else:
        # In a loop, the block that was dropped last fits. It still counts as in use.
        returned = lane.pool.returned
        try:
            block = returned.pop()
        except IndexError:
            is_free = False
        else:
            writer = block.writer
            only_written_here = not block.readers and writer is not None and writer.lane is lane
            is_free = (
                block.size == layout.block_bytes
                and not (block.shared or block.overlaps)
                and (only_written_here or block.is_ready_for(lane))
            )
            if not is_free:
                returned.append(block)
        if is_free:
            block.forgiven = writer
            owner = Allocation()
            owner.block = target = block
            owner.__del__ = block.give_back
            out = _blank(Tensor)
            out._layout = layout
            out._buffer = block.buffer
            out._record = block
            out._owner = owner
            out._whole = True
            out._readonly = False
        else:
            out = new_tensor(layout, lane)
            target = out._record
    buffers.append(out._buffer)

    if not lane.count % POLL_EVERY:
        lane.catch_up()
    operation = workspace = None
    # `with` would take twice as long. Each lock is taken inside its `try`, since Ctrl-C can come
    # right after a call; if it comes during the wait, there is nothing to release.
    try:
        lane.lock.acquire()
        if step.workspace_bytes and lane.is_usable:
            workspace = lane.workspace_for(step.workspace_bytes)
        try:
            ORDER.acquire()
            causes: tuple[Operation, ...] = ()
            for record in reads:
                writer = record.writer
                if writer is None:
                    pass
                elif writer.done and writer.failure is None:
                    record.writer = None
                elif writer.lane is not lane and not writer.done:
                    break
                elif writer is not record.forgiven:
                    causes += (writer,)
                if record.overlaps or (lane not in record.readers and record.readers):
                    break
            else:
                is_free = is_free or (not target.overlaps and target.is_ready_for(lane))
                if is_free and lane.is_usable:
                    entered = Operation()
                    entered.lane = lane
                    entered.number = lane.count = lane.count + 1
                    entered.label = step.label
                    entered.keep = (step, buffers, reads, target)
                    entered.causes = causes
                    entered.event = entered.failure = None
                    entered.done = False
                    operation = entered
                    lane.pending.append(operation)
                    for record in reads:
                        record.readers[lane] = operation
                    target.writer = operation
                    if target.readers:
                        target.readers.clear()
        finally:
            try:  # noqa: SIM105
                ORDER.release()
            except RuntimeError:
                pass
        if operation is not None:
            if lane.synchronous or lane.profiler is not None:
                lane.run(operation, (), step, buffers, workspace)
                return out
            native = lane.native
            token = lane.opened.context.activate()
            try:
                step.run(native, buffers, workspace)
                operation.event = native.record(False)
                native.flush()
            finally:
                if token is not None:
                    lane.opened.context.restore(token)
            return out
    except BaseException as error:
        if operation is not None:
            lane.abort(operation, (), error)
        raise
    finally:
        try:  # noqa: SIM105
            lane.lock.release()
        except RuntimeError:
            pass
    lane.submit(step, buffers, reads, (target,))
    return out


def _compute_indirectly(
    step: Step, layout: Layout, inputs: Sequence[Tensor | None], out: Tensor | None, stream: Stream
) -> Tensor:
    """Record the step in a graph, or choose a lane for it."""
    reads = [tensor for tensor in inputs if tensor is not None]
    lane = None
    if out is None and stream._recording is not None:
        out = stream._recording.new_tensor(layout)
    elif out is None:
        lane = stream._group.choose([tensor._record for tensor in reads], ())
        out = new_tensor(layout, lane)
    buffers = [None if tensor is None else tensor._buffer for tensor in (*inputs, out)]
    stream._submit(step, buffers, reads, [out], lane)
    return out
