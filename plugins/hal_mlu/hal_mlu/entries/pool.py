"""Max and average pooling, on channels-last tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import Entry, PoolKind, PoolProblem, channels_last_order
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.entries.known_answers import Call, Sample, verdict
from hal_mlu.entries.method import Method, computes_in, dense
from hal_mlu.entries.session import Session, ints

if TYPE_CHECKING:
    from hal_mlu.context import MluContext


def entries(context: MluContext, problem: PoolProblem) -> list[Entry]:
    """Offer CNNL's, in two or three dimensions."""
    x = problem.x
    laid_out = x.is_channels_last and problem.y.is_channels_last and x.ndim in (4, 5)
    return _METHOD.offer(context, problem) if laid_out and computes_in(context, x.dtype) else []


def _prepare(session: Session, problem: PoolProblem) -> Call:
    """NaN is checked apart, since to refuse for it would leave a card without pooling."""
    # The header's notes forbid asking for it, but torch_mlu does in two dimensions.
    ask = problem.kind is PoolKind.MAX and problem.x.ndim == 4
    attempt = functools.partial(_prepare_with, propagate_nan=ask)
    (plain,) = _samples(problem)
    with_nan = replace(plain, what=f"NaN in {plain.what}", values=(-1, math.nan, -1, math.nan))
    if verdict(session, _METHOD.name, with_nan, attempt) is None:
        return attempt(session, problem)
    limit = (
        f"On {session.context.info}, CNNL's {plain.what} does not propagate NaN: a window that "
        "holds one may give any of its values. Other windows are right."
    )
    return replace(_prepare_with(session, problem, propagate_nan=False), limit=limit)


def _prepare_with(session: Session, problem: PoolProblem, *, propagate_nan: bool) -> Call:
    average = f"AVERAGE_COUNT_{'INCLUDE' if problem.count_padding else 'EXCLUDE'}_PADDING"
    mode = enums.value(f"POOLING_{'MAX' if problem.kind is PoolKind.MAX else average}")
    settings = session.new("PoolingDescriptor")
    padding = list(itertools.chain(*problem.padding))
    lists = [ints(one) for one in (problem.window, padding, problem.stride, problem.dilation)]
    first = settings, mode, enums.value("PROPAGATE_NAN" if propagate_nan else "NOT_PROPAGATE_NAN")
    if problem.x.ndim == 4:
        numbers = itertools.chain(*lists)
        cnnl.call("cnnlSetPooling2dDescriptor_v2", *first, *numbers, problem.ceil_mode)
    else:
        cnnl.call("cnnlSetPoolingNdDescriptor_v2", *first, 5, *lists, problem.ceil_mode)
    x, y = (session.image(spec.dtype, spec.shape) for spec in (problem.x, problem.y))
    height, width = problem.y.shape[-2:]
    if cnnl.has("cnnlGetPoolingWorkspaceSize_v2"):
        nbytes = session.workspace_size("cnnlGetPoolingWorkspaceSize_v2", settings, x, y)
    else:
        nbytes = session.workspace_size("cnnlGetPoolingWorkspaceSize", mode, width, height)
    function, extra = cnnl.first_of("cnnlPoolingForward", "cnnlPoolingForward_v2"), None
    if problem.x.ndim == 4 and cnnl.has("cnnlPoolingForward_v2"):
        size = session.workspace_size("cnnlGetPoolingExtraInputSize", mode, width, height)
        if size:  # A table that CNNL works out on the host, and reads on the card.
            table = np.zeros(size, np.uint8)
            cnnl.call(
                "cnnlInitPoolingExtraInput", session.handle, settings, x, y, table.ctypes.data
            )
            function, extra = "cnnlPoolingForward_v2", session.constant(table)

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        source, target = (x, buffers[0].address), (y, buffers[1].address)
        more = [extra and extra.address] if function.endswith("_v2") else []
        room = workspace and workspace.address, nbytes
        stream.submit_cnnl(function, settings, None, *source, None, *more, *target, *room)

    return Call(run=run, workspace_bytes=nbytes)


def _samples(problem: PoolProblem) -> Iterator[Sample]:
    """It has only those features of the problem that a release may lack."""
    rank, dtype = problem.x.ndim - 2, problem.x.dtype
    uneven = any(before != after for before, after in problem.padding)
    sizes, window, stride = (5, 8, 10)[-rank:], (2, 3, 4)[-rank:], (1, 2, 3)[-rank:]
    padding = (((0, 1), (1, 0), (1, 2)) if uneven else ((0, 0), (1, 1), (2, 2)))[-rank:]
    dilation = (1,) * (rank - 1) + (min(max(problem.dilation), 2),)
    rounded = math.ceil if problem.ceil_mode else math.floor
    outputs = [
        rounded((size + sum(pair) - (taps - 1) * gap - 1) / step) + 1
        for size, pair, taps, gap, step in zip(
            sizes, padding, window, dilation, stride, strict=True
        )
    ]
    # A window may not start in the padding after the image.
    outputs = [
        count - ((count - 1) * step >= size + pair[0])
        for count, step, size, pair in zip(outputs, stride, sizes, padding, strict=True)
    ]
    order = channels_last_order(rank + 2)
    tiny = PoolProblem(
        kind=problem.kind,
        x=dense(dtype, (2, 3, *sizes), order),
        y=dense(dtype, (2, 3, *outputs), order),
        window=window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=problem.ceil_mode,
        count_padding=problem.count_padding,
    )
    what = f"{dtype.name} {rank}-D {problem.kind} pooling"
    yield Sample(what, tiny, spread=(-3, 1))


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples)
