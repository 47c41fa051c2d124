"""Runs a step on tensors: the path of every operation.

Most calls have one output and follow no unfinished work of another queue, and their host time is
little more than the number of Python calls and objects on this path. So `compute` has that case
written out in one piece. It must leave what `compute_several` would, which takes every case.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hal_core.runtime.engine.ordering import ORDER_LOCK, Submission
from hal_core.runtime.engine.queue import POLL_EVERY, Step
from hal_core.runtime.streams.recording import CAPTURE
from hal_core.runtime.streams.state import STREAMS, StreamState, stream_for
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.tensor import Tensor
from hal_core.runtime.tensors.view import OwningView, View, new_view

_blank = object.__new__  # It saves the call of `__init__`, so every slot must then be set.


def compute(
    step: Step,
    layout: Layout,
    inputs: Sequence[Tensor | None],
    out: Tensor | None,
    stream: StreamState | None,
    checker: Any,
) -> Tensor:
    """Run a step whose buffers are the inputs and then the output, which may be new.

    `checker.check_outs(inputs, [out])` is called where `out` may be read-only or overlap one.
    """
    streams = STREAMS[layout.device]
    if stream is None and streams.entered.get() is None:
        stream = streams.made_default or streams.default
        queue = stream.direct  # A capture would have made its stream current.
    else:
        stream = stream_for(layout.device, stream)
        queue = stream.direct if CAPTURE.get() is None else None
    buffers: list[Any] = []
    reads = []
    for tensor in inputs:
        if tensor is None:
            buffers.append(None)
        else:
            view = tensor._view
            buffers.append(view.buffer)
            reads.append(view.record)
    if out is not None:
        view = out._view
        target = view.record
        if view.readonly or target in reads or target.overlaps:
            checker.check_outs(inputs, [out])
        if queue is None:
            return compute_several(step, [layout], inputs, [out], stream)[0]
        if not view.whole:
            reads.append(target)
        is_free = False
    elif queue is None:
        return compute_several(step, [layout], inputs, [], stream)[0]
    else:
        # In a loop, the block that was dropped last fits. It still counts as in use.
        returned = queue.returned
        try:
            block = returned.pop()
        except IndexError:
            is_free = False
        else:
            writer = block.writer
            only_written_here = not block.readers and writer is not None and writer.queue is queue
            is_free = (
                block.size == layout.block_bytes
                and not (block.shared or block.overlaps)
                and (only_written_here or block.is_ready_for(queue))
            )
            if not is_free:
                returned.append(block)
        if is_free:
            block.stale_writer = writer
            view = _blank(OwningView)
            view.__del__ = block.give_back
            view.layout = layout
            view.buffer = block.buffer
            view.record = target = block
            view.owner = None
            view.whole = True
            view.readonly = False
        else:
            view = new_view(layout, queue)
            target = view.record
        out = _blank(Tensor)
        out._view = view
    buffers.append(view.buffer)

    if not queue.count % POLL_EVERY:
        queue.catch_up()
    submission = workspace = None
    # `with` would take twice as long. Each lock is taken inside its `try`, since Ctrl-C can come
    # right after a call; if it comes during the wait, there is nothing to release.
    try:
        queue.lock.acquire()
        if step.workspace_bytes and queue.is_usable:
            workspace = queue.workspace_for(step.workspace_bytes)
        try:
            ORDER_LOCK.acquire()
            causes: tuple[Submission, ...] = ()
            for record in reads:
                writer = record.writer
                if writer is None:
                    pass
                elif writer.done and writer.failure is None:
                    record.writer = None
                elif writer.queue is not queue and not writer.done:
                    break
                elif writer is not record.stale_writer:
                    causes += (writer,)
                if record.overlaps or (queue not in record.readers and record.readers):
                    break
            else:
                if not (is_free or target.overlaps):
                    writer = target.writer
                    is_free = not target.readers and writer is not None and writer.queue is queue
                    is_free = is_free or target.is_ready_for(queue)
                if is_free and queue.is_usable:
                    entered = Submission()
                    entered.queue = queue
                    entered.number = queue.count = queue.count + 1
                    entered.label = step.label
                    entered.keep = (step, buffers, reads, target)
                    entered.causes = causes
                    entered.event = entered.failure = None
                    entered.done = False
                    submission = entered
                    queue.pending.append(submission)
                    for record in reads:
                        record.readers[queue] = submission
                    target.writer = submission
                    if target.readers:
                        target.readers.clear()
        finally:
            try:  # noqa: SIM105
                ORDER_LOCK.release()
            except RuntimeError:
                pass
        if submission is not None:
            if queue.synchronous or queue.profiler is not None:
                queue.run(submission, (), step, buffers, workspace)
                return out
            native = queue.native
            token = queue.context.activate()
            try:
                step.run(native, buffers, workspace)
                submission.event = native.record(False)
                if queue.flushes:
                    native.flush()
            finally:
                if token is not None:
                    queue.context.restore(token)
            return out
    except BaseException as error:
        if submission is not None:
            queue.abort(submission, (), error)
        raise
    finally:
        try:  # noqa: SIM105
            queue.lock.release()
        except RuntimeError:
            pass
    queue.submit(step, buffers, reads, (target,))
    return out


def compute_several(
    step: Step,
    layouts: Sequence[Layout],
    inputs: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    stream: StreamState,
) -> Sequence[Tensor]:
    """Run or record a step with any number of outputs: `outs`, which are checked, or new ones."""
    views = [None if tensor is None else tensor._view for tensor in inputs]
    written = compute_views(step, layouts, views, [out._view for out in outs], stream)
    return outs or [Tensor(view) for view in written]


def compute_views(
    step: Step,
    layouts: Sequence[Layout],
    inputs: Sequence[View | None],
    outs: Sequence[View],
    stream: StreamState,
) -> Sequence[View]:
    """Do the same on views."""
    reads = [view for view in inputs if view]
    queue = stream.direct
    if not outs and (recording := stream.recording):
        outs = [recording.new_view(layout) for layout in layouts]
    elif not outs:
        queue = queue or stream.group.choose([view.record for view in reads], ())
        outs = [new_view(layout, queue) for layout in layouts]
    stream.submit(step, [view and view.buffer for view in (*inputs, *outs)], reads, outs, queue)
    return outs
