"""Convolution in three directions."""

from __future__ import annotations

from collections.abc import Sequence

from hal_core.contract import Call
from hal_core.contract._arguments import as_shape
from hal_core.contract.operations import conv as definition
from hal_core.contract.operations._windows import Padding, Sizes
from hal_core.ops.operands import as_tensor
from hal_core.ops.quantization import Quantization, is_quantized, product_inputs, quantized_operator
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

GEOMETRY = ("stride", "padding", "dilation", "groups", "layout", "flip")
_FORWARD = Operator(definition.CONV, "activation", *GEOMETRY)
_BACKWARD_DATA = Operator(definition.CONV_BACKWARD_DATA, "x_shape", *GEOMETRY)
_BACKWARD_WEIGHTS = Operator(definition.CONV_BACKWARD_WEIGHTS, "w_shape", *GEOMETRY)


def conv(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    residual: Operand | None = None,
    activation: str | None = None,
    quantization: Quantization | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `activation(conv(x, w) + bias + residual)`, in 1 to 3 dimensions by x's rank.

    For weights that stay the same, `hal.Conv` is faster.

    Args:
        x: Images of a floating-point or 8-bit type, with any strides: a tensor, a NumPy array or
            any DLPack object. All operands are on one device.
        w: The weights, of x's rank and type. int8 and uint8 may be mixed.
        bias: One value for each output channel. It may be float32 beside half precision.
        stride: The window's step: a number, or one for each spatial axis.
        padding: Zeros round the image: a number; a number or a (before, after) pair for each
            spatial axis; "valid" for none; "same" for an output of the input's size over the
            stride, with any odd zero at the end; or "same_lower", with it at the start.
        dilation: The step between the kernel's taps: a number, or one for each spatial axis.
        groups: Splits the input and output channels into that many independent convolutions.
        layout: What the axes mean. With "channels_first" ("NCHW") images are (N, C, ...) and
            weights (O, C / groups, ...); with "channels_last" ("NHWC") they are (N, ..., C) and
            (O, ..., C / groups). Strides say how memory lies, and channels last is the fastest.
        flip: True convolution, with the kernel reversed. The default is cross-correlation.
        residual: Added before the activation. It has the output's shape.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        quantization: The scales and zero points of int8 or uint8 operands. Their bias is int32 or
            float32, and without scales their result is the exact int32 sum.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: Shapes, types or devices disagree, or the geometry is invalid.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> x, w = np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 1]]])
        >>> hal.conv(x, w, padding="same").numpy().tolist()
        [[[3.0, 5.0, 7.0, 4.0]]]
    """
    parameters = (activation, stride, padding, dilation, groups, layout, flip)
    x = as_tensor(x, "conv: x", stream)
    if is_quantized(x, quantization):
        inputs, y_dtype = product_inputs("conv", (x, w, bias, residual), quantization, stream)
        return quantized_operator("conv", *GEOMETRY).run(
            inputs, (*parameters, y_dtype), out, stream
        )
    return _FORWARD.run((x, w, bias, residual), parameters, out, stream)


def conv_backward_data(
    dy: Operand,
    w: Operand,
    x_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the gradient of a convolution's input, which is also a transposed convolution.

    Args:
        dy: The gradient of its output.
        w: Its weights.
        x_shape: The shape of its input.
        stride: The window's step: a number, or one for each spatial axis.
        padding: Zeros round the image: a number; a number or a (before, after) pair for each
            spatial axis; "valid" for none; "same" for an output of the input's size over the
            stride, with any odd zero at the end; or "same_lower", with it at the start.
        dilation: The step between the kernel's taps: a number, or one for each spatial axis.
        groups: Splits the input and output channels into that many independent convolutions.
        layout: What the axes mean. With "channels_first" ("NCHW") images are (N, C, ...) and
            weights (O, C / groups, ...); with "channels_last" ("NHWC") they are (N, ..., C) and
            (O, ..., C / groups). Strides say how memory lies, and channels last is the fastest.
        flip: True convolution, with the kernel reversed. The default is cross-correlation.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor of `x_shape` that lies in memory as dy does.

    Raises:
        ArgumentError: Shapes, types or devices disagree, or the geometry is invalid.
        UnsupportedError: No entry of the device can do it.
    """
    parameters = (x_shape, stride, padding, dilation, groups, layout, flip)
    return _BACKWARD_DATA.run((dy, w), parameters, out, stream)


def conv_backward_weights(
    x: Operand,
    dy: Operand,
    w_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the gradient of a convolution's weights, summed over the batch.

    Args:
        x: Its input.
        dy: The gradient of its output.
        w_shape: The shape of its weights.
        stride: The window's step: a number, or one for each spatial axis.
        padding: Zeros round the image: a number; a number or a (before, after) pair for each
            spatial axis; "valid" for none; "same" for an output of the input's size over the
            stride, with any odd zero at the end; or "same_lower", with it at the start.
        dilation: The step between the kernel's taps: a number, or one for each spatial axis.
        groups: Splits the input and output channels into that many independent convolutions.
        layout: What the axes mean. With "channels_first" ("NCHW") images are (N, C, ...) and
            weights (O, C / groups, ...); with "channels_last" ("NHWC") they are (N, ..., C) and
            (O, ..., C / groups). Strides say how memory lies, and channels last is the fastest.
        flip: True convolution, with the kernel reversed. The default is cross-correlation.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor of `w_shape` that lies in memory as x does.

    Raises:
        ArgumentError: Shapes, types or devices disagree, or the geometry is invalid.
        UnsupportedError: No entry of the device can do it.
    """
    parameters = (w_shape, stride, padding, dilation, groups, layout, flip)
    return _BACKWARD_WEIGHTS.run((x, dy), parameters, out, stream)


def conv_output_shape(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
) -> tuple[int, ...]:
    """Work out the shape of a convolution's output. It needs no device.

    Args:
        x_shape: The shape of its input.
        w_shape: The shape of its weights.
        stride: The window's step: a number, or one for each spatial axis.
        padding: Zeros round the image: a number; a number or a (before, after) pair for each
            spatial axis; "valid" for none; "same" for an output of the input's size over the
            stride, with any odd zero at the end; or "same_lower", with it at the start.
        dilation: The step between the kernel's taps: a number, or one for each spatial axis.
        groups: Splits the input and output channels into that many independent convolutions.
        layout: What the axes mean. With "channels_first" ("NCHW") images are (N, C, ...) and
            weights (O, C / groups, ...); with "channels_last" ("NHWC") they are (N, ..., C) and
            (O, ..., C / groups). Strides say how memory lies, and channels last is the fastest.
        flip: True convolution, with the kernel reversed. The default is cross-correlation.

    Returns:
        The sizes, in the order of `layout`.

    Raises:
        ArgumentError: The shapes disagree, or the geometry is invalid.

    Example:
        >>> hal.conv_output_shape((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
        (1, 64, 112, 112)
    """
    shapes = as_shape(x_shape, "x_shape"), as_shape(w_shape, "w_shape")
    geometry = stride, padding, dilation, groups, layout, flip
    return definition.Shapes(Call("conv_output_shape"), *shapes, *geometry).y_shape
