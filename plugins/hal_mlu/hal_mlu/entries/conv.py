"""Convolution in three directions, on channels-last tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal_core.contract import (
    ConvProblem,
    Direction,
    Entry,
    Options,
    Run,
    channels_last_order,
    pad_up,
)
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import ALGORITHM_PICKERS, cnnl
from hal_mlu.bindings.library import INT
from hal_mlu.entries import movement
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import (
    FLOAT32,
    Method,
    computes_in,
    dense,
    may_round,
    require_float_products,
)
from hal_mlu.entries.session import Descriptor, Session, ints

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_NAMES = {
    Direction.FORWARD: ("Forward", "FWD"),
    Direction.BACKWARD_DATA: ("BackwardData", "BWD_DATA"),
    Direction.BACKWARD_WEIGHTS: ("BackwardFilter", "BWD_FILTER"),
}
"""In the names of functions, and of enums."""
_SET_ON_CHIP_TYPE = "cnnlSetTensorDescriptorOnchipDataType"


def entries(context: MluContext, problem: ConvProblem) -> list[Entry]:
    """Offer one algorithm. The core brings other problems into this form."""
    x, bias = problem.x, problem.bias
    plain = not (problem.flip or problem.residual or problem.activation)
    laid_out = all(spec.is_channels_last for spec in (x, problem.w, problem.y))
    typed = computes_in(context, x.dtype) and (bias is None or bias.dtype == x.dtype)
    if not (plain and laid_out and typed and x.ndim in (4, 5)):
        return []
    methods = [_TF32, _FULL] if may_round(context, problem) else [_FULL]
    return [entry for method in methods for entry in method.offer(context, problem)]


def _is_depthwise_forward(problem: ConvProblem) -> bool:
    """The one case in which torch_mlu gives CNNL its filters as HWCN."""
    one_channel_each = problem.groups == problem.x.shape[1] > 1
    return one_channel_each and problem.x.ndim == 4 and problem.direction is Direction.FORWARD


def _prepare(session: Session, problem: ConvProblem, *, tf32: bool) -> Call:
    require_float_products(session.context)
    dtype, direction = problem.x.dtype, problem.direction
    settings = _settings(session, problem, tf32)
    x, w, y = (session.image(dtype, spec.shape) for spec in (problem.x, problem.w, problem.y))
    bias = session.tensor(dtype, problem.bias.shape) if problem.bias else None
    pack, packed_bytes = None, 0
    if _is_depthwise_forward(problem):
        filters, _, *taps = problem.w.shape
        w = session.tensor(dtype, (*taps, 1, filters), "HWCN")
        pack, packed_bytes = _filters_last(session, problem)

    orders: dict[Direction, tuple[Descriptor, list[Descriptor], list[Descriptor | None]]] = {
        Direction.FORWARD: (y, [settings, x, w, y], [x, w, y, bias, settings]),
        Direction.BACKWARD_DATA: (x, [w, y, settings, x], [w, y, settings, x]),
        Direction.BACKWARD_WEIGHTS: (w, [settings, x, y, w], [x, y, w, settings]),
    }
    output, picking, sizing = orders[direction]
    if dtype != FLOAT32 and cnnl.has(_SET_ON_CHIP_TYPE):  # CNNL 2 goes by the compute type alone.
        cnnl.call(_SET_ON_CHIP_TYPE, output, enums.value("DTYPE_FLOAT"))
    name, enum = _NAMES[direction]
    direct, gemm = (enums.value(f"CONVOLUTION_{enum}_ALGO_{kind}") for kind in ("DIRECT", "GEMM"))
    picker = next(filter(cnnl.has, ALGORITHM_PICKERS[name]), None)
    algorithm = direct
    if picker and not problem.options.deterministic:
        fastest = enums.value(f"CONVOLUTION_{enum}_FASTEST")
        algorithm = cnnl.fetch_last(picker, INT, session.handle, *picking, fastest)
    nbytes = session.workspace_size(f"cnnlGetConvolution{name}WorkspaceSize", *sizing, algorithm)
    function = f"cnnlConvolution{name}"

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        at = [buffer and buffer.address for buffer in buffers]
        if direction is Direction.FORWARD:
            first = [settings, algorithm, None, x, at[0], w, at[1], bias, at[2]]
        elif direction is Direction.BACKWARD_DATA:
            first = [None, w, at[1], y, at[0], settings, algorithm]
        else:
            first = [None, x, at[0], y, at[1], settings, algorithm]
        room = workspace and workspace.address
        stream.submit_cnnl(function, *first, room, nbytes, None, output, at[-1])

    return Call(
        run=run,
        workspace_bytes=nbytes,
        pack=pack,
        packed_bytes=packed_bytes,
        # Neither trait can be asked for, so what is not known to be harmless is declared.
        deterministic=direction is Direction.FORWARD and algorithm == direct,
        transform=algorithm not in (direct, gemm),
    )


def _settings(session: Session, problem: ConvProblem, tf32: bool) -> Descriptor:
    settings = session.new("ConvolutionDescriptor")
    padding = list(itertools.chain(*problem.padding))
    geometry = ints(padding), ints(problem.stride), ints(problem.dilation), problem.groups
    float32 = enums.value("DTYPE_FLOAT")
    cnnl.call("cnnlSetConvolutionDescriptor", settings, problem.x.ndim, *geometry, float32)
    # It is on by default. A release without the switch is older than cards that have TF32.
    if session.context.has_tf32 or cnnl.has("cnnlSetConvolutionDescriptorAllowTF32"):
        cnnl.call("cnnlSetConvolutionDescriptorAllowTF32", settings, int(tf32))
    return settings


def _filters_last(session: Session, problem: ConvProblem) -> tuple[Run, int]:
    """A packing gets no workspace, so the transposition's lies after the packed weights."""
    w = problem.w
    move = movement.transposition(session, w.dtype, (w.shape[0], math.prod(w.shape[1:])), (1, 0))
    end = pad_up(w.nbytes, session.context.alignment)

    def pack(stream: Any, buffers: Sequence[Any], workspace: None) -> None:
        room = buffers[1].at(end) if move.workspace_bytes else None
        move.run(stream, buffers, room)

    return pack, end + move.workspace_bytes


def _samples(problem: ConvProblem) -> Iterator[Sample]:
    """No two of its sizes, paddings or steps are alike, so any mix-up of them shows."""
    rank, dtype = problem.x.ndim - 2, problem.x.dtype
    if problem.groups == 1:
        kind, groups, channels, filters = "", 1, 16, 8
    elif problem.groups == problem.x.shape[1]:
        kind, groups, channels, filters = "depthwise ", 3, 3, 6
    else:
        kind, groups, channels, filters = "grouped ", 2, 8, 6
    sizes, taps, outputs = (4, 7, 6)[-rank:], (2, 3, 2)[-rank:], (4, 3, 7)[-rank:]
    order = channels_last_order(rank + 2)
    tiny = ConvProblem(
        direction=problem.direction,
        x=dense(dtype, (2, channels, *sizes), order),
        w=dense(dtype, (filters, channels // groups, *taps), order),
        y=dense(dtype, (2, filters, *outputs), order),
        stride=(1, 2, 1)[-rank:],
        padding=((0, 1), (1, 0), (1, 2))[-rank:],
        dilation=(1, 1, 2)[-rank:],
        groups=groups,
        options=Options(deterministic=problem.options.deterministic),
    )
    if problem.bias:
        tiny = replace(tiny, bias=dense(dtype, (filters,)))
    yield Sample(f"{dtype.name} {rank}-D {kind}convolution ({problem.direction})", tiny)


_FULL = Method(name="cnnl", prepare=functools.partial(_prepare, tf32=False), samples=_samples)
_TF32 = Method(
    name="cnnl_tf32",
    prepare=functools.partial(_prepare, tf32=True),
    samples=_samples,
    rank=55,
    reduced_precision=True,
)
