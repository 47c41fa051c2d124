"""Products, norms and softmax."""

from __future__ import annotations

import math
import string
from collections import Counter
from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import along, axis_of, is_float, rounded_once, widened
from hal_core.integrations.onnx.operators.reductions import over_rows


def product(a: Any, b: Any) -> Any:
    """Multiply matrices, of integers too."""
    if is_float(a):
        return hal.matmul(a, b)
    if b.ndim == 1:
        return hal.sum(a * b, -1, dtype=a.dtype)
    return hal.sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2, dtype=a.dtype)


def _gemm(xp: Any, node: Node, a: Any, b: Any, c: Any = None) -> Any:
    a, b = a.mT if node["transA"] and a.ndim > 1 else a, b.T if node["transB"] else b
    c = c if node["beta"] else None
    has_bias = c is not None and node["beta"] == 1 and c.shape == b.shape[-1:]
    if is_float(a) and node["alpha"] == 1 and (c is None or has_bias):
        return hal.matmul(a, b, c)
    return _scaled_product(xp, node, a, b, c)


@rounded_once
def _scaled_product(xp: Any, node: Node, a: Any, b: Any, c: Any) -> Any:
    def scaled(x: Any, factor: float) -> Any:
        return x if factor == 1 else x * (int(factor) if factor.is_integer() else factor)

    y = scaled(product(a, b), node["alpha"])
    return xp.astype(y if c is None else y + scaled(c, node["beta"]), a.dtype)


def _einsum(xp: Any, node: Node, *operands: Any) -> Any:
    left, arrow, result = node["equation"].replace(" ", "").partition("->")
    terms, unnamed = [], ""
    for term, x in zip(left.split(","), operands, strict=True):
        count = x.ndim - len(term) + 3 if "..." in term else 0
        digits = string.digits[len(string.digits) - count :]
        unnamed = max(unnamed, digits, key=len)
        terms.append(term.replace("...", digits))
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(name for name in counts if counts[name] == 1))
    result = result.replace("...", unnamed)
    x, names = _summed(operands[0], terms[0], "".join(terms[1:]) + result)
    for place in range(1, len(terms)):
        later = "".join(terms[place + 1 :]) + result
        x, names = _contracted(
            x, names, *_summed(operands[place], terms[place], names + later), later
        )
    return x.transpose([names.index(name) for name in result])


def _summed(x: Any, names: str, kept: str) -> tuple[Any, str]:
    """Take the diagonal where a name is repeated, and sum over the names that are not kept."""
    if len(names) != x.ndim:
        raise hal.ArgumentError(f"the term {names!r} does not fit shape {x.shape}.")
    while repeated := next((name for name in names if names.count(name) > 1), None):
        pair = names.index(repeated), names.rindex(repeated)
        others = [axis for axis in range(x.ndim) if axis not in pair]
        x, size = x.transpose(*others, *pair), x.shape[pair[0]]
        x = x.reshape(*x.shape[:-2], size * size)[..., :: size + 1]
        names = "".join(names[axis] for axis in others) + repeated
    if axes := tuple(axis for axis, name in enumerate(names) if name not in kept):
        x = hal.sum(x, axes, dtype=x.dtype)
    return x, "".join(name for name in names if name in kept)


def _contracted(a: Any, left: str, b: Any, right: str, kept: str) -> tuple[Any, str]:
    """Multiply two terms as one batch of matrices."""
    batch = [name for name in left if name in right and name in kept]
    inner = [name for name in left if name in right and name not in kept]
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]
    sizes = dict(zip(left, a.shape, strict=True))
    sizes |= {n: size for n, size in zip(right, b.shape, strict=True) if sizes.get(n, 1) == 1}

    def matrices(x: Any, names: str, down: list[str], across: list[str]) -> Any:
        x = x.transpose([names.index(name) for name in batch + down + across])
        lead = x.shape[: len(batch)]
        x = hal.broadcast_to(x, (*lead, *(sizes[name] for name in down + across)))
        return x.reshape(*lead, *(math.prod(sizes[n] for n in part) for part in (down, across)))

    y = product(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    names = batch + rows + columns
    return y.reshape([sizes[name] for name in names]), "".join(names)


def _batch_norm(xp: Any, node: Node, x: Any, *parameters: Any) -> Any:
    gain, bias, mean, variance = (
        widened(xp, values).reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim))
        for values in parameters
    )
    y = (widened(xp, x) - mean) * (gain * hal.rsqrt(variance + node["epsilon"])) + bias
    return xp.astype(y, x.dtype)


def _is_training(node: Node) -> str | None:
    training = node["training_mode"] or any(node.outputs[1:])
    return "it is in training mode. Export the model for inference" if training else None


def _trailing_norm(xp: Any, node: Node, x: Any, *parameters: Any) -> Any:
    norm: Any = hal.rms_norm if node.kind == "RMSNormalization" else hal.layer_norm
    shape, options = (
        x.shape[axis_of(node["axis"], x.ndim) :],
        {"axis": node["axis"], "eps": node["epsilon"]},
    )
    gain, bias = (*parameters, None)[:2]
    if all(p is None or (p.shape == shape and p.dtype in (x.dtype, _wide(x))) for p in parameters):
        y = norm(x, *parameters, **options)
    else:
        y = norm(widened(xp, x), **options) * gain
        y = y if bias is None else y + bias
    assert node.outputs[0]
    return xp.astype(y, node.outputs[0].dtype)


def _wide(x: Any) -> Any:
    return "float32" if x.dtype.itemsize == 2 else x.dtype


def _group_norm(xp: Any, node: Node, x: Any, *parameters: Any) -> Any:
    channels, groups = x.shape[1], node["num_groups"] or x.shape[1]
    if parameters[0].size == groups != channels:  # As it was before opset 21.
        spread = (xp.broadcast_to(p[:, None], (groups, channels // groups)) for p in parameters)
        parameters = tuple(values.reshape(channels) for values in spread)
    images = x if x.ndim <= 5 else x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return hal.group_norm(images, groups, *parameters, eps=node["epsilon"]).reshape(x.shape)


@rounded_once
def _local_response_norm(xp: Any, node: Node, x: Any) -> Any:
    size, widths = node["size"], [(0, 0)] * x.ndim
    widths[1] = (size - 1) // 2, size // 2
    squares = hal.pad(hal.square(x), widths)
    first, *others = (along(squares, 1, slice(n, n + x.shape[1])) for n in range(size))
    return x * (sum(others, first) * (node["alpha"] / size) + node["bias"]) ** -node["beta"]


TABLE = {
    "BatchNormalization": Operator(_batch_norm, Place.DEVICE, obstacle=_is_training),
    "Einsum": Operator(_einsum, Place.DEVICE),
    "Gemm": Operator(_gemm, Place.DEVICE),
    "GroupNormalization": Operator(_group_norm, Place.DEVICE),
    "InstanceNormalization": Operator(_group_norm, Place.DEVICE),
    "LRN": Operator(_local_response_norm, Place.DEVICE),
    "LayerNormalization": Operator(
        _trailing_norm, Place.DEVICE, obstacle=lambda node: any(node.outputs[1:])
    ),
    "LogSoftmax": Operator(over_rows(lambda xp, x, axis: hal.log_softmax(x, axis)), Place.DEVICE),
    "MatMul": Operator(lambda xp, node, a, b: product(a, b), Place.DEVICE),
    "RMSNormalization": Operator(_trailing_norm, Place.DEVICE),
    "Softmax": Operator(over_rows(lambda xp, x, axis: hal.softmax(x, axis)), Place.DEVICE),
}
