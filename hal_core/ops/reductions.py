"""Reductions and running sums."""

from __future__ import annotations

from typing import Any, Protocol

from hal_core.contract import Operation
from hal_core.contract.operations import reduce
from hal_core.contract.operations.scan import CUMULATIVE_SUM
from hal_core.contract.operations.variance import VAR
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_SUM = Operator(reduce.SUM, "axis", "dtype", "keepdims")
_PROD = Operator(reduce.PROD, "axis", "dtype", "keepdims")
_VAR = Operator(VAR, "axis", "correction", "keepdims")
_CUMULATIVE_SUM = Operator(CUMULATIVE_SUM, "axis", "dtype", "include_initial")

_DOCSTRING = """Return {summary}.

Args:
    x: Data of any type, with any strides.
    axis: {axis}, or None for all.
    keepdims: Keep the reduced axes, with size 1.
    out: Where to write the result.
    stream: Where the work is queued; by default the device's current stream.

Returns:
    `out`, or a new tensor of {result}.

Raises:
    ArgumentError: An axis is out of range or repeated{empty}.
    UnsupportedError: No entry of the device can do it.
"""


class _Reduction(Protocol):
    def __call__(
        self,
        x: Operand,
        axis: Any = None,
        *,
        keepdims: bool = False,
        out: Operand | None = None,
        stream: Stream | None = None,
    ) -> Tensor: ...


def _reduction(operation: Operation, summary: str, result: str) -> _Reduction:
    operator, name = Operator(operation, "axis", "keepdims"), operation.name

    def function(
        x: Operand,
        axis: Any = None,
        *,
        keepdims: bool = False,
        out: Operand | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        return operator.run((x,), (axis, keepdims), out, stream)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(
        summary=summary,
        axis="An axis" if name.startswith("arg") else "An axis, a tuple of axes",
        result=result,
        empty=", or has no elements" if name.endswith(("max", "min")) else "",
    )
    return function


mean = _reduction(reduce.MEAN, "the mean, or NaN of no elements", "x's float type, or else float32")
max = _reduction(reduce.MAX, "the greatest element, or NaN if there is one", "x's type")
min = _reduction(reduce.MIN, "the least element, or NaN if there is one", "x's type")
argmax = _reduction(reduce.ARGMAX, "the place of the first NaN, or the first greatest", "int64")
argmin = _reduction(reduce.ARGMIN, "the place of the first NaN, or the first least", "int64")
any = _reduction(reduce.ANY, "whether any element is not 0", "bools")
all = _reduction(reduce.ALL, "whether no element is 0", "bools")


def sum(
    x: Operand,
    axis: Any = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the sum, or 0 of no elements.

    Args:
        x: Data of any type, with any strides.
        axis: An axis, a tuple of axes, or None for all.
        dtype: The result's type; by default x's float type, uint64 or int64.
        keepdims: Keep the reduced axes, with size 1.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: An axis is out of range or repeated, or the type is bool.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.sum(np.int8([[100, 100], [1, 2]]), axis=1).numpy().tolist()
        [200, 3]
    """
    return _SUM.run((x,), (axis, dtype, keepdims), out, stream)


def prod(
    x: Operand,
    axis: Any = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the product, or 1 of no elements.

    Args:
        x: Data of any type, with any strides.
        axis: An axis, a tuple of axes, or None for all.
        dtype: The result's type; by default x's float type, uint64 or int64.
        keepdims: Keep the reduced axes, with size 1.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: An axis is out of range or repeated, or the type is bool.
        UnsupportedError: No entry of the device can do it.
    """
    return _PROD.run((x,), (axis, dtype, keepdims), out, stream)


def var(
    x: Operand,
    axis: Any = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the variance, or NaN of too few elements.

    Args:
        x: Data of any type, with any strides.
        axis: An axis, a tuple of axes, or None for all.
        correction: The squares are divided by their number less this: 1 for a sample's variance.
        keepdims: Keep the reduced axes, with size 1.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor of x's float type, or else float32.

    Raises:
        ArgumentError: An axis is out of range or repeated.
        UnsupportedError: No entry of the device can do it.
    """
    return _VAR.run((x,), (axis, correction, keepdims), out, stream)


def cumulative_sum(
    x: Operand,
    axis: int | None = None,
    *,
    dtype: Any = None,
    include_initial: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the running sum along an axis.

    Args:
        x: Data of any type, with any strides.
        axis: It may be left out if x has only one.
        dtype: The result's type; by default x's float type, uint64 or int64.
        include_initial: Begin with a 0, which makes the axis one longer.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: The axis is missing or out of range, or the type is bool.
        UnsupportedError: No entry of the device can do it.
    """
    return _CUMULATIVE_SUM.run((x,), (axis, dtype, include_initial), out, stream)
