"""The checks and small conversions that several operations share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hal_core.contract import Activation, ElementwiseKind, Entry, TensorSpec
from hal_core.ops.dispatch import Call
from hal_core.ops.recipe import Pick, Place, Recipe, densified, places_of
from hal_core.ops.rewrites import add_epilogue
from hal_core.runtime.dtypes import FLOAT32, DType, is_float, is_half
from hal_core.runtime.layout import Layout, dense_layout


def common_float(call: Call, **operands: Layout | None) -> DType:
    """Return the one floating-point type of the operands that are present."""
    types = {name: layout.spec.dtype for name, layout in operands.items() if layout is not None}
    first, dtype = next(iter(types.items()))
    if not is_float(dtype):
        raise call.error(
            f"{first} is {dtype.name}, but must be float16, bfloat16, float32 or float64. "
            "Convert it with `hal.copy(x, dtype)`."
        )
    for name, other in types.items():
        if other != dtype:
            raise call.error(
                f"{first} is {dtype.name}, but {name} is {other.name}. "
                "Convert one with `hal.copy(x, dtype)`."
            )
    return dtype


def check_bias(call: Call, bias: Layout | None, size: int, dtype: DType) -> None:
    """Check a bias that may be absent."""
    if bias is None:
        return
    if bias.spec.shape != (size,):
        raise call.error(f"bias has shape {bias.spec.shape}, but must have {(size,)}.")
    allowed = [dtype, FLOAT32] if is_half(dtype) else [dtype]
    if bias.spec.dtype not in allowed:
        names = " or ".join(choice.name for choice in allowed)
        raise call.error(f"bias is {bias.spec.dtype.name}, but must be {names}.")


def as_activation(call: Call, name: Any, *, optional: bool = True) -> Activation | None:
    """Return the activation of this name."""
    if name is None and optional:
        return None
    if isinstance(name, str) and name.lower() in list(Activation):
        return Activation(name.lower())
    raise call.error(f"the activation is {name!r}, but must be one of: {', '.join(Activation)}.")


def output_of(
    call: Call, like: Layout, shape: tuple[int, ...], dtype: DType, order: Sequence[int] | None
) -> Layout:
    """Return the layout of `out`, checked, or else of a new output."""
    if call.out is None:
        return dense_layout(like.device, shape, dtype, order)
    spec = call.out.spec
    if spec.shape != shape or spec.dtype != dtype:
        raise call.error(
            f"out is {spec.dtype.name} of shape {spec.shape}, but the result is {dtype.name} of "
            f"shape {shape}."
        )
    return call.out


def permuted(spec: TensorSpec, axes: Sequence[int]) -> TensorSpec:
    """Return the spec with its axes in this order."""
    shape, strides = (tuple(values[axis] for axis in axes) for values in (spec.shape, spec.strides))
    return replace(spec, shape=shape, strides=strides)


def broadcast_shape(
    call: Call, a: tuple[int, ...], b: tuple[int, ...], what: str
) -> tuple[int, ...]:
    """Return the shape that two shapes stretch to."""
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise call.error(f"{what} {a} and {b} do not broadcast: sizes must be equal, or 1.")
    return tuple(n if m == 1 else m for m, n in reversed(pairs))


def broadcast(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """Return the spec stretched to a shape that it fits."""
    kept = (stride * (size != 1) for size, stride in zip(spec.shape, spec.strides, strict=True))
    return replace(spec, shape=shape, strides=(0,) * (len(shape) - spec.ndim) + tuple(kept))


def forwards(spec: TensorSpec | None) -> Any:
    """Return the spec, or that of a copy if it runs backwards, which plugins are never shown."""
    if spec is None:
        return None
    if any(stride < 0 and size > 1 for size, stride in zip(spec.shape, spec.strides, strict=True)):
        return densified(spec)
    return spec


def canonical(spec: TensorSpec | None) -> Any:
    """Return the spec with plain strides on axes of size 1, so that equal problems are equal."""
    if spec is None or 1 not in spec.shape:
        return spec
    if spec.is_contiguous:
        return replace(densified(spec, range(spec.ndim)), alignment=spec.alignment)
    span = max(
        size * abs(step) for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1
    )
    strides = [span if n == 1 else step for n, step in zip(spec.shape, spec.strides, strict=True)]
    return replace(spec, strides=tuple(strides))


def contiguous(spec: TensorSpec | None) -> Any:
    """Return the spec, or that of a copy if it is not contiguous."""
    return spec if spec is None or spec.is_contiguous else densified(spec, range(spec.ndim))


def empty_sum(
    specs: Sequence[TensorSpec | None], pick: Pick, activation: Activation | None = None
) -> Entry:
    """Return the entry for a sum without terms. With four operands, the third is a bias."""
    recipe = Recipe(pick)
    places = places_of(specs)
    output = places[-1]
    assert output is not None
    total: Place = recipe.temporary(densified(output.spec))
    recipe.clear(total)
    bias = places[2] if len(places) == 4 else None
    add_epilogue(recipe, total, bias, output.spec.ndim - 1, None, activation)
    recipe.elementwise(ElementwiseKind.COPY, total, None, output)
    return recipe.finish(Entry(name="core:empty_sum", build=lambda: lambda *_: None))
