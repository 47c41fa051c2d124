"""Softmax, log-softmax and their backward pass."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from hal_core.contract import SoftmaxProblem, dense_strides
from hal_core.ops import checks
from hal_core.ops.dispatch import Call, Operand, Operator
from hal_core.ops.recipe import densified
from hal_core.ops.task import Task
from hal_core.runtime.layout import Layout, as_flag, as_integer
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor


def softmax(
    x: Operand, axis: int = -1, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return softmax along an axis. A row with NaN or +inf, or of only -inf, becomes NaN."""
    return _SOFTMAX.run_simple(x, axis, out, stream)


def log_softmax(
    x: Operand, axis: int = -1, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return the logarithm of softmax along an axis."""
    return _LOG_SOFTMAX.run_simple(x, axis, out, stream)


def softmax_backward(
    y: Operand,
    dy: Operand,
    axis: int = -1,
    *,
    log: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the gradient of the input, given the result `y` of softmax, or of log-softmax."""
    return _BACKWARD.run((y, dy), (axis, log), out, stream)


def _describe(call: Call, x: Layout, dy: Layout | None, axis: Any, log: Any = False) -> Task:
    dtype = checks.common_float(call, **({"x": x} if dy is None else {"y": x, "dy": dy}))
    shape, ndim = x.spec.shape, x.spec.ndim
    axis, log = as_integer(axis, f"{call.name}: the axis"), as_flag(log, f"{call.name}: log")
    if not -ndim <= axis < ndim:
        raise call.error(f"the axis is {axis}, but shape {shape} has {ndim} axes.")
    if dy is not None and dy.spec.shape != shape:
        raise call.error(f"y has shape {shape}, but dy has {dy.spec.shape}.")
    order = x.order
    y = checks.output_of(call, x, shape, dtype, order)
    if not y.nbytes:
        return Task(y)
    given = tuple(None if layout is None else layout.spec for layout in (x, dy, y))
    staged = tuple(
        spec and (spec if spec.is_dense(order) else densified(spec, order)) for spec in given
    )
    sizes, place = [shape[other] for other in order], order.index(axis % ndim)
    folded = (math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))
    specs: Any = [
        spec and replace(spec, shape=folded, strides=dense_strides(folded)) for spec in staged
    ]
    problem = SoftmaxProblem(x=specs[0], dy=specs[1], y=specs[2], log=log, options=call.options)
    return Task(y, problem, given, staged)


_SOFTMAX = Operator("softmax", _describe, ("x", "dy"), optional=("dy",))
_LOG_SOFTMAX = Operator("log_softmax", partial(_describe, log=True), ("x", "dy"), optional=("dy",))
_BACKWARD = Operator("softmax_backward", _describe, ("y", "dy"))
