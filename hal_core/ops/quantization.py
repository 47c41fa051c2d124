"""Real numbers as integers, and the scales and zero points of 8-bit products."""

from __future__ import annotations

import functools
import importlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError, Call, TensorSpec
from hal_core.contract._arguments import read_array
from hal_core.contract._arrays import DType, as_dtype, is_float
from hal_core.contract.operations.quantize import (
    BYTE_TYPES,
    DEQUANTIZE,
    QUANTIZE,
    QUANTIZED_TYPES,
    SCALES_AND_ZEROS,
    check_type,
)
from hal_core.ops.operands import as_tensor, fits, is_number, number_operand
from hal_core.planning.dispatch import PLAN_ONLY, Operand, Operator
from hal_core.runtime.copies.assigning import duplicate
from hal_core.runtime.device import Device, facade
from hal_core.runtime.stream import Stream
from hal_core.runtime.streams.state import StreamState
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

_QUANTIZE = Operator(QUANTIZE, "dtype", "axis")
_DEQUANTIZE = Operator(DEQUANTIZE, "dtype", "axis")
_FLOAT32 = np.dtype("float32")


def quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    dtype: Any = "int8",
    axis: int | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `round(x / scale) + zero_point`, saturated. Ties go to even, and NaN becomes 0.

    Args:
        x: Floating-point data, with any strides.
        scale: A number, an array, or a tensor on x's device, whose values are not checked.
        zero_point: The integer that stands for 0, likewise. A tensor has the type `dtype`.
        dtype: int8, uint8, int16, uint16 or int32.
        axis: With it, the scale and the zero point may have a value for each place along it.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: A scale is not positive and finite, a zero point is outside its type's range,
            or shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.quantize(np.float32([-1, 0.25, 99]), 0.5, 10, dtype="uint8").numpy().tolist()
        [8, 10, 208]
    """
    x = as_tensor(x, "quantize: x", stream)
    dtype = check_type(Call("quantize"), "dtype", dtype, QUANTIZED_TYPES)
    operands = _scale_and_zero("quantize", x, scale, x.dtype, zero_point, dtype, stream)
    return _QUANTIZE.run((x, *operands), (dtype, axis), out, stream)


def dequantize(
    q: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    dtype: Any = "float32",
    axis: int | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `(q - zero_point) * scale`.

    Args:
        q: int8, uint8, int16, uint16 or int32 data, with any strides.
        scale: A number, an array, or a tensor on q's device, whose values are not checked.
        zero_point: The integer that stands for 0, likewise. A tensor has q's type.
        dtype: A floating-point type.
        axis: With it, the scale and the zero point may have a value for each place along it.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as q does.

    Raises:
        ArgumentError: A scale is not positive and finite, a zero point is outside its type's range,
            or shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.dequantize(np.uint8([8, 10, 208]), 0.5, 10).numpy().tolist()
        [-1.0, 0.0, 99.0]
    """
    q, dtype = as_tensor(q, "dequantize: q", stream), as_dtype(dtype)
    check_type(Call("dequantize"), "q", q.dtype, QUANTIZED_TYPES)
    operands = _scale_and_zero("dequantize", q, scale, dtype, zero_point, q.dtype, stream)
    return _DEQUANTIZE.run((q, *operands), (dtype, axis), out, stream)


@dataclass(frozen=True, eq=False)
class Quantization:
    """What the 8-bit operands of a product stand for: `(q - zero) * scale`.

    Without scales the result is the exact int32 sum. With `x_scale` and `w_scale` it is float32,
    and takes a bias, a residual and an activation. With `y_scale` too it is quantised again.

    Each value is a number, an array, or a tensor on the operands' device, which the host never
    reads. Such a scale is float32, and such a zero point has its operand's type.

    Attributes:
        x_scale: That of the first operand.
        x_zero: Its zero point, which is also a convolution's padding.
        w_scale: That of the second: one, or one for each output channel.
        w_zero: Its zero point, likewise.
        y_scale: That of the result.
        y_zero: Its zero point.
        y_dtype: Its type, "int8" or "uint8", if it has a scale.
        residual_scale: That of a residual of int8 or uint8. One of float32 has none.
        residual_zero: Its zero point.

    Raises:
        ArgumentError: A scale is not positive and finite, or a zero point is no integer.

    Example:
        >>> halves = hal.Quantization(x_scale=0.5, x_zero=100, w_scale=0.5)
        >>> hal.matmul(np.uint8([[101, 104]]), np.int8([2, 3]), quantization=halves).numpy()
        array([3.5], dtype=float32)
    """

    x_scale: Operand | None = None
    x_zero: Operand = 0
    w_scale: Operand | None = None
    w_zero: Operand = 0
    y_scale: Operand | None = None
    y_zero: Operand = 0
    y_dtype: Any = "int8"
    residual_scale: Operand | None = None
    residual_zero: Operand = 0

    def __post_init__(self) -> None:
        y_dtype = check_type(Call("Quantization"), "y_dtype", self.y_dtype, BYTE_TYPES)
        object.__setattr__(self, "y_dtype", y_dtype.name)
        for name in SCALES_AND_ZEROS:
            value, what = getattr(self, name), f"Quantization: {name}"
            if name.endswith("zero"):
                object.__setattr__(self, name, _zero_point(value, what))
            elif value is not None:
                object.__setattr__(self, name, _scale(value, _FLOAT32, what))


@functools.cache
def quantized_operator(product: str, *parameters: str, packs_once: bool = False) -> Operator:
    """Return a product's operator for integers, which a program of floats need not load."""
    module = importlib.import_module(f"hal_core.contract.operations.quantized_{product}")
    operation = getattr(module, f"QUANTIZED_{product.upper()}")
    return Operator(operation, "activation", *parameters, "y_dtype", packs_once=packs_once)


def is_quantized(operand: Tensor | TensorSpec, quantization: object) -> bool:
    """Say whether a product with this operand is one of integers."""
    return quantization is not None or operand.dtype.char in "bB"


def product_inputs(
    name: str, operands: tuple[Any, ...], quantization: Any, stream: Any
) -> tuple[tuple[Any, ...], str]:
    """Return all the inputs of a quantised product, given the first four, and its `y_dtype`."""
    x, w, bias, residual = operands
    quantization, w = _checked(name, quantization), as_tensor(w, f"{name}: w", stream)
    residual = None if residual is None else as_tensor(residual, f"{name}: residual", stream)
    types = x.dtype, w.dtype, None if residual is None else residual.dtype
    rest = _scales_and_zeros(name, quantization, types, x.device, stream)
    return (x, w, bias, residual, *rest), quantization.y_dtype


class LayerQuantization:
    """A layer's snapshot of its scales and zero points. It refuses what suits no input."""

    def __init__(
        self,
        name: str,
        quantization: Any,
        w: View,
        bias: View | None,
        activation: Any,
        stream: StreamState,
    ) -> None:
        from hal_core.contract.operations._quantized import INPUTS, check_operands

        self._name, self._w_dtype, self._device = name, w.layout.spec.dtype, facade(stream.device)
        given, copies = _checked(name, quantization), {}
        for field in SCALES_AND_ZEROS:
            value, what = getattr(given, field), f"{name}: {field}"
            if isinstance(value, np.ndarray) and field[0] == "w":
                dtype = self._w_dtype if field == "w_zero" else _FLOAT32
                copies[field] = _operand(value, dtype, what, self._device, Stream(stream))
            elif not _on_host(value):
                view = view_of(as_tensor(value, what, Stream(stream)))
                if view.layout.device is not stream.device:
                    raise ArgumentError(
                        f"{what} is on {view.layout.device}, but w is on {stream.device}. Move one."
                    )
                copies[field] = Tensor(duplicate(view, stream, view.layout.order))
        self._quantization = replace(given, **copies)
        self._known: dict[tuple[Any, Any], tuple[Any, ...]] = {}
        self.y_dtype: str = given.y_dtype

        zero, spec = self._quantization.x_zero, w.layout.spec
        unsigned = zero > 127 if is_number(zero) else zero.dtype.kind == "u"
        x = replace(spec, dtype=as_dtype("uint8" if unsigned else "int8"))
        rest = (t if t is None else view_of(t).layout.spec for t in self._rest(x.dtype, None))
        specs = dict(zip(INPUTS, (x, spec, bias and bias.layout.spec, None, *rest), strict=True))
        channels, terms = spec.shape[0], math.prod(spec.shape[1:])
        check_operands(Call(name), specs, self.y_dtype, activation, channels, terms)

    def inputs(self, x: Any, residual: Any, stream: Any) -> tuple[Any, ...]:
        """Return what a call gives its `Layer`."""
        x, name = as_tensor(x, f"{self._name}: x", stream), self._name
        residual = None if residual is None else as_tensor(residual, f"{name}: residual", stream)
        types = x.dtype, None if residual is None else residual.dtype
        if types not in self._known:
            self._known[types] = self._rest(*types)
        return x, residual, *self._known[types]

    def _rest(self, x: DType, residual: DType | None) -> tuple[Any, ...]:
        types = x, self._w_dtype, residual
        return _scales_and_zeros(self._name, self._quantization, types, self._device, None)


def _checked(name: str, quantization: Any) -> Quantization:
    if quantization is not None and not isinstance(quantization, Quantization):
        raise ArgumentError(
            f"{name}: quantization is {quantization!r}, but must be a `hal.Quantization` or None."
        )
    return quantization or _NONE


def _scales_and_zeros(
    name: str, quantization: Quantization, types: tuple[Any, ...], device: Device, stream: Any
) -> tuple[Any, ...]:
    """Return them as operands, given the types of x, w and the residual. Zeros of 0 are absent."""
    x, w, residual = types
    owners = {"x": x, "w": w, "y": np.dtype(quantization.y_dtype), "residual": residual}

    def operand(field: str) -> Tensor | None:
        value, (owner, _, kind) = getattr(quantization, field), field.partition("_")
        if value is None or owners[owner] is None or (type(value) is int and not value):
            return None
        dtype = _FLOAT32 if kind == "scale" else owners[owner]
        return _operand(value, dtype, f"{name}: {field}", device, stream)

    return tuple(map(operand, SCALES_AND_ZEROS))


def _scale_and_zero(
    name: str, x: Tensor, scale: Any, reals: DType, zero_point: Any, integers: DType, stream: Any
) -> tuple[Tensor, Tensor]:
    device = x.device
    reals = reals if reals.itemsize == 8 else _FLOAT32
    scale = _scale(scale, reals, f"{name}: scale")
    zero_point = _zero_point(zero_point, f"{name}: zero_point")
    return (
        _operand(scale, reals, f"{name}: scale", device, stream),
        _operand(zero_point, integers, f"{name}: zero_point", device, stream),
    )


def _on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__")


def _scale(value: Any, dtype: DType, what: str) -> Any:
    """Return a checked float, or an array that nobody else can change, or a tensor as it is."""
    if (type(value) is float and 1e-37 < value < 1e38) or not _on_host(value):
        return value
    array = _numbers(value, what)
    with np.errstate(over="ignore"):
        scales = array.astype(dtype, copy=array.flags.writeable)
    bad = array[~((scales > 0) & (scales < np.inf))]
    if bad.size:
        verb = "is" if array.size == 1 else "holds"
        raise ArgumentError(
            f"{what} {verb} {bad[0]}, but a scale must be positive and finite in {dtype}. For data "
            "that is all 0, use 1."
        )
    return scales.item() if scales.size == 1 else scales


def _zero_point(value: Any, what: str) -> Any:
    """The same for integers, whose range is checked once their type is known."""
    if type(value) is int or not _on_host(value):
        return value
    array = _numbers(0 if value is None else value, what)
    if is_float(array.dtype):
        raise ArgumentError(f"{what} is {value!r}, but must be an integer, or integers.")
    if array.size == 1 or (array.size and not array.any()):
        return int(array.flat[0])
    return array.copy() if array.flags.writeable else array


def _numbers(value: Any, what: str) -> Any:
    array = read_array(value, what)
    if array.dtype.kind not in "iuf" and array.dtype.name != "bfloat16":
        raise ArgumentError(f"{what} is {value!r}, but must be a number, an array or a tensor.")
    return array


def _operand(value: Any, dtype: DType, what: str, device: Device, stream: Any) -> Tensor:
    """Return a checked scale or zero point as an operand of this type."""
    if not _on_host(value):
        return as_tensor(value, what, stream)
    if dtype.kind in "iu":
        for extreme in (
            (value,) if is_number(value) else (value.min(initial=0), value.max(initial=0))
        ):
            if not fits(extreme, dtype):
                limits = np.iinfo(dtype)
                raise ArgumentError(
                    f"{what} {'is' if is_number(value) else 'holds'} {extreme}, but a zero point "
                    f"of {dtype} data must be from {limits.min} to {limits.max}."
                )
    if is_number(value):
        return number_operand(value, dtype, what)
    array = value.astype(dtype, copy=False)
    return device.tensor(array, stream=None if stream is PLAN_ONLY else stream)


_NONE = Quantization()
