"""Between real numbers and the integers that stand for them. Both ways are maps."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal_core.contract._arrays import DType, as_dtype, is_float, np
from hal_core.contract.calls import Call, Operation
from hal_core.contract.specs import TensorSpec

if TYPE_CHECKING:
    from hal_core.contract.expression import Value
    from hal_core.contract.operations.map import MapProblem

BYTE_TYPES = ("int8", "uint8")
QUANTIZED_TYPES = (*BYTE_TYPES, "int16", "uint16", "int32")
SCALES_AND_ZEROS = tuple(
    f"{operand}_{what}" for operand in ("x", "w", "y", "residual") for what in ("scale", "zero")
)


def quantized(x: Value, scale: Value, zero_point: Value) -> Value:
    """Return what a saturating cast turns into the integer."""
    steps: Value = (x / scale).round() + zero_point
    return steps


def dequantized(q: Value, scale: Value, zero_point: Value) -> Value:
    """Return the real number."""
    real: Value = (q.astype(scale.dtype) - zero_point.astype(scale.dtype)) * scale
    return real


def check_type(call: Call, name: str, dtype: Any, allowed: tuple[str, ...], how: str = "") -> DType:
    """Return a type that is among these, or raise with advice on how to get one."""
    found = as_dtype(dtype)
    if _name(found) not in allowed:
        raise call.error(f"{name} is {found.name}, but must be {' or '.join(allowed)}.{how}")
    return found


@functools.cache
def _name(dtype: DType) -> str:
    return dtype.name  # NumPy takes microseconds to work it out.


def _along(call: Call, name: str, spec: TensorSpec, x: TensorSpec, axis: Any) -> TensorSpec:
    """Return the view of a scale or a zero point that broadcasts to x."""
    axis = None if axis is None else call.axis(axis, x.shape)
    if spec.size == 1:
        return replace(spec, shape=(), strides=())
    if axis is None or spec.shape != (x.shape[axis],):
        raise call.error(
            f"{name} has shape {spec.shape}, x {x.shape} and the axis is {axis}, but {name} must "
            "be one number, or one for each place along `axis`."
        )
    return spec.reshaped((spec.size, *[1] * (x.ndim - 1 - axis)))


def _describe(
    call: Call, function: Any, dtype: DType, integers: DType, axis: Any, *operands: TensorSpec
) -> MapProblem:
    from hal_core.contract.operations.map import describe_map

    x, scale, zero_point = operands
    call.common_float(scale=scale)
    check_type(call, "zero_point", zero_point.dtype, (integers.name,), " Convert it with `astype`.")
    scale, zero_point = (
        _along(call, "scale", scale, x, axis),
        _along(call, "zero_point", zero_point, x, axis),
    )
    return describe_map(call, function, dtype, x=x, scale=scale, zero_point=zero_point)


def _quantize(
    call: Call,
    x: TensorSpec,
    scale: TensorSpec,
    zero_point: TensorSpec,
    *,
    dtype: Any = "int8",
    axis: Any = None,
) -> MapProblem:
    call.common_float(x=x)
    dtype = check_type(call, "dtype", dtype, QUANTIZED_TYPES)
    return _describe(call, quantized, dtype, dtype, axis, x, scale, zero_point)


def _dequantize(
    call: Call,
    x: TensorSpec,
    scale: TensorSpec,
    zero_point: TensorSpec,
    *,
    dtype: Any = "float32",
    axis: Any = None,
) -> MapProblem:
    check_type(call, "q", x.dtype, QUANTIZED_TYPES)
    if not is_float(dtype := as_dtype(dtype)):
        raise call.error(f"dtype is {dtype.name}, but must be a floating-point type.")
    return _describe(call, dequantized, dtype, x.dtype, axis, x, scale, zero_point)


QUANTIZE = Operation(
    name="quantize",
    describe=_quantize,
    inputs=("x", "scale", "zero_point"),
    # The scale is a power of two, so that a device's division cannot round otherwise.
    samples=lambda draw: [
        {"x": draw(5, 37), "scale": np.float32(2**-6), "zero_point": np.int8(-9)},
    ],
    types=("float32",),
)
DEQUANTIZE = Operation(
    name="dequantize",
    describe=_dequantize,
    inputs=("x", "scale", "zero_point"),
    samples=lambda draw: [
        {"x": draw(5, 37), "scale": np.arange(1, 6, dtype="f"), "zero_point": draw(5), "axis": 0},
    ],
    types=("uint8",),
)
