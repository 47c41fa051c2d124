"""The 8-bit operators."""

from __future__ import annotations

from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import axis_of
from hal_core.integrations.onnx.operators.layers import product
from hal_core.integrations.onnx.operators.windows import geometry


def _parameter(x: Any) -> Any:
    """Return a scale or zero point with one axis at most, and none if it is one number."""
    if x is None:
        return 0
    x = x.astype("float32") if x.dtype.kind not in "iu" and x.dtype != "float32" else x
    return x.reshape(()) if x.size == 1 else x


def _scale(xp: Any, scale: Any) -> Any:
    # Quantisers write 0 for a channel that is all 0, which hal takes only in a tensor.
    is_plain = not isinstance(scale, hal.Tensor) and (scale > 0).all()
    return _parameter(scale if is_plain else xp.asarray(scale))


def _convert(xp: Any, node: Node, x: Any, scale: Any, zero: Any = None) -> Any:
    convert: Any = hal.quantize if node.kind == "QuantizeLinear" else hal.dequantize
    assert node.outputs[0]
    axis, dtype, shape = None, node.outputs[0].dtype, x.shape
    if node["block_size"]:
        axis = axis_of(node["axis"], x.ndim)
        blocks = xp.arange(shape[axis]) // node["block_size"]
        scale, zero = (
            v if v is None else hal.take(xp.asarray(v), blocks, axis).reshape(-1)
            for v in (scale, zero)
        )
        x, axis = x.reshape(-1), 0
    elif scale.size > 1:
        axis = node["axis"]
    return convert(x, _scale(xp, scale), _parameter(zero), dtype=dtype, axis=axis).reshape(shape)


def _dynamic_quantize(xp: Any, node: Node, x: Any) -> Any:
    low, high = hal.minimum(hal.min(x), 0), hal.maximum(hal.max(x), 0)
    scale = hal.where(high == low, 1, (high - low) / 255)
    zero = hal.astype(hal.round(-low / scale), "uint8")
    return hal.quantize(x, scale, zero, dtype="uint8"), scale, zero


def _integer_matmul(
    xp: Any, node: Node, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None
) -> Any:
    a_zero, b_zero = _parameter(a_zero), _parameter(b_zero)
    if getattr(a_zero, "ndim", 0) == 0 and getattr(b_zero, "ndim", 0) <= 1:
        return hal.matmul(a, b, quantization=hal.Quantization(x_zero=a_zero, w_zero=b_zero))
    # A zero point for each row, or for each matrix of a batch.
    a, b = (
        xp.astype(x, "int32") - xp.astype(xp.asarray(zero), "int32")
        for x, zero in ((a, _by_row(a_zero)), (b, b_zero))
    )
    return product(a, b)


def _by_row(values: Any) -> Any:
    return values[:, None] if getattr(values, "ndim", 0) == 1 else values


def _integer_conv(
    xp: Any, node: Node, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None
) -> Any:
    zeros = hal.Quantization(x_zero=_parameter(x_zero), w_zero=_parameter(w_zero))
    return hal.conv(x, w, groups=node["group"], **geometry(node), quantization=zeros)


def _linear_product(xp: Any, node: Node, *inputs: Any) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    x_scale, w_scale, y_scale = (_scale(xp, scale) for scale in (x_scale, w_scale, y_scale))
    quantization = hal.Quantization(
        x_scale,
        _parameter(x_zero),
        w_scale,
        _parameter(w_zero),
        y_scale,
        _parameter(y_zero),
        y_zero.dtype,
    )
    if node.kind == "QLinearMatMul":
        return hal.matmul(x, w, quantization=quantization)
    return hal.conv(x, w, *bias, groups=node["group"], **geometry(node), quantization=quantization)


_SCALES_AND_ZEROS = (1, 2, 4, 5, 6, 7)

TABLE = {
    "ConvInteger": Operator(_integer_conv, Place.DEVICE, as_is=[2, 3]),
    "DequantizeLinear": Operator(_convert, Place.DEVICE, as_is=[1, 2]),
    "DynamicQuantizeLinear": Operator(_dynamic_quantize, Place.DEVICE),
    "MatMulInteger": Operator(_integer_matmul, Place.DEVICE, as_is=[2, 3]),
    "QLinearConv": Operator(_linear_product, Place.DEVICE, as_is=_SCALES_AND_ZEROS),
    "QLinearMatMul": Operator(_linear_product, Place.DEVICE, as_is=_SCALES_AND_ZEROS),
    "QuantizeLinear": Operator(_convert, Place.DEVICE, as_is=[1, 2]),
}
