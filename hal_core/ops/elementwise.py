"""Sums, products, activations and copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal_core.contract import ArgumentError
from hal_core.contract._arrays import is_float
from hal_core.contract.operations.elementwise import ACTIVATE, ADD, COPY, MULTIPLY
from hal_core.ops.mapping import run_function
from hal_core.ops.operands import as_tensor, is_number
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

# Numbers are apart from tensors, so that ever new ones cannot push out the others' plans.
_ADD, _ADD_NUMBER = Operator(ADD), Operator(ADD, "scalar")
_MULTIPLY, _MULTIPLY_NUMBER = Operator(MULTIPLY), Operator(MULTIPLY, "scalar")
_ACTIVATE = Operator(ACTIVATE, "name")
_COPY = Operator(COPY, "dtype", "order")


def add(
    a: Operand, b: Operand, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return `a + b`.

    Args:
        a: Data of any type, with any strides, or a number.
        b: The same. Shapes broadcast, and types are promoted.
        out: Where to write the result. It may be exactly an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as the first full-sized input does.

    Raises:
        ArgumentError: Shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.add(np.float32([[1], [2]]), np.float32([10, 20])).numpy().tolist()
        [[11.0, 21.0], [12.0, 22.0]]
    """
    return _binary(_ADD, _ADD_NUMBER, a, b, out, stream)


def multiply(
    a: Operand, b: Operand, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return `a * b`, element by element.

    Args:
        a: Data of any type, with any strides, or a number.
        b: The same. Shapes broadcast, and types are promoted.
        out: Where to write the result. It may be exactly an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as the first full-sized input does.

    Raises:
        ArgumentError: Shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.
    """
    return _binary(_MULTIPLY, _MULTIPLY_NUMBER, a, b, out, stream)


def activate(
    x: Operand, name: str, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Apply an activation to each element. NaN stays NaN.

    Args:
        x: Floating-point data, with any strides.
        name: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        out: Where to write the result. It may be exactly an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: There is no such activation, or the type is not a floating-point one.
        UnsupportedError: No entry of the device can do it.
    """
    return _ACTIVATE.run((x, None), (name,), out, stream)


def copy(
    x: Operand,
    dtype: Any = None,
    *,
    order: str = "K",
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Copy a tensor on its device, changing its type or its order in memory.

    Args:
        x: Data of any type, with any strides.
        dtype: The copy's type; by default `out`'s, or else x's. Values in its range convert as
            with NumPy's `astype`.
        order: "K" keeps the order of the axes in memory, and "C" makes it contiguous.
        out: Where to write the result. It may be exactly an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new dense tensor.

    Raises:
        ArgumentError: The type or the order is unknown, or `out` has another shape.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.copy(np.float32([1.5, -2.5]), "int8").numpy().tolist()
        [1, -2]
    """
    return _COPY.run((x, None), (dtype, order), out, stream)


def _binary(tensors: Operator, number: Operator, a: Any, b: Any, out: Any, stream: Any) -> Tensor:
    name = tensors.operation.name
    if type(a) is not Tensor and is_number(a) and not is_number(b):
        a, b = b, a
    if type(b) is Tensor or not is_number(b):
        return tensors.run((a, b), (), out, stream)
    a = as_tensor(np.asarray(a) if type(a) in (bool, int, float) else a, f"{name}: a", stream)
    if not is_float(a.dtype):
        return run_function(name, (a, b), out, stream)
    try:
        # As text, because 0.0 equals -0.0 and NaN equals nothing.
        return number.run((a, None), (repr(float(b)),), out, stream)
    except OverflowError:
        raise ArgumentError(f"{name}: b is too large for any floating-point type.") from None
