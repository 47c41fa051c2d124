"""What the products of 8-bit integers share: their operands, meaning and decomposition."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar

from hal_core.contract._arrays import Array, DType, as_dtype, is_float, np, wide
from hal_core.contract._functions import cast
from hal_core.contract.calls import Call
from hal_core.contract.expression import Value, apply
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations._epilogue import Activation, activate, as_activation
from hal_core.contract.operations.quantize import (
    BYTE_TYPES,
    SCALES_AND_ZEROS,
    check_type,
    dequantized,
    quantized,
)
from hal_core.contract.options import Options
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import NumberSpec, TensorSpec

INPUTS = ("x", "w", "bias", "residual", *SCALES_AND_ZEROS)

_GREATEST_SUM = 2**31 - 1
_GREATEST_EXACT_FLOAT = 2**24


@dataclass(frozen=True, kw_only=True)
class QuantizedProduct(Problem):
    """The exact int32 `sum = product(x - x_zero, w - w_zero)`, and what y's type makes of it.

    x and w are each int8 or uint8. An int32 bias is added to the sum, which only then may wrap.

    - int32: the sum. There are no scales, no residual and no activation.
    - float32: `activation(sum * x_scale * w_scale + bias + residual)`, with a float32 bias. The
      residual is float32, or else 8-bit and `(residual - residual_zero) * residual_scale`.
    - int8 or uint8: that over `y_scale`, rounded to even, plus `y_zero`, saturated. It is computed
      in float32, so a value near a tie may be off by one. NaN gives any value.

    Scales are float32, and a zero point has its operand's type, or is absent for 0. Each is a
    NumberSpec or a tensor of shape (); w's may also be contiguous, one for each output channel.

    Buffers: (x, w, bias, residual, x_scale, x_zero, w_scale, w_zero, y_scale, y_zero,
    residual_scale, residual_zero, y).
    """

    x: TensorSpec
    w: TensorSpec
    bias: TensorSpec | None = None
    """One for each output channel, contiguous."""
    residual: TensorSpec | None = None
    x_scale: TensorSpec | None = None
    x_zero: TensorSpec | None = None
    w_scale: TensorSpec | None = None
    w_zero: TensorSpec | None = None
    y_scale: TensorSpec | None = None
    y_zero: TensorSpec | None = None
    residual_scale: TensorSpec | None = None
    residual_zero: TensorSpec | None = None
    y: TensorSpec
    activation: Activation | None = None
    constant_weights: bool = False
    """The weights are packed once for many runs, so the cost of packing does not count."""

    _w_axis: ClassVar[int] = 0  # That of the output channels.
    _y_axis: ClassVar[int] = 1

    def _product(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def _float_product(self, steps: Steps, x: Place, w: Place, out: Place) -> None:
        raise NotImplementedError

    @cached_property
    def roles(self) -> Mapping[str, Role]:
        numbers = {name for name in INPUTS if isinstance(getattr(self, name), NumberSpec)}
        roles = {name: Role.NUMBER if name in numbers else Role.INPUT for name in INPUTS}
        return roles | {"w": Role.CONSTANT, "y": Role.OUTPUT}

    @property
    def terms(self) -> int:
        """The length of each sum."""
        return math.prod(self.w.shape[1:])

    @property
    def batched(self) -> tuple[str, ...]:
        return "x", "residual", "y"

    @property
    def packs_once(self) -> bool:
        return self.constant_weights

    @property
    def step_options(self) -> Options:
        return replace(self.options, direct_only=True, allow_tf32=False)

    @property
    def label(self) -> str:
        return super().label.replace("quantized", "quantized ")

    def tolerance(self, name: str) -> float:
        return 1 if self.y_scale else super().tolerance(name)

    def draw(self, name: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        dtype = getattr(self, name).dtype
        if name.endswith("scale"):
            size = math.sqrt(self.terms) / 32 if name == "y_scale" else 1 / 100
            return np.asarray(random.uniform(size, 2 * size, shape))
        if dtype.itemsize == 1:
            return random.integers(0, 256, shape, np.uint8).view(dtype)
        return super().draw(name, shape, random)

    def reference(self, *inputs: Any) -> Array:
        given = dict(zip(INPUTS, inputs, strict=True))

        def value(name: str, after: int = self.y.ndim - 1 - self._y_axis) -> Array:
            return wide(0 if given[name] is None else given[name]).reshape(-1, *[1] * after)

        w_zero = value("w_zero", self.w.ndim - 1 - self._w_axis)
        total = self._product(wide(given["x"]) - value("x_zero"), wide(given["w"]) - w_zero)
        bias: Any = value("bias")
        if self.bias and not is_float(self.bias.dtype):
            total, bias = total + bias, 0
        total = total.astype(np.int64).astype(np.int32)
        if not self.x_scale:
            return total
        real = total * value("x_scale") * value("w_scale") + bias
        if self.residual:
            scale = value("residual_scale") if self.residual_scale else 1
            real += (wide(given["residual"]) - value("residual_zero")) * scale
        real = activate(real, self.activation)
        if not self.y_scale:
            return real
        return cast(np.round(real / value("y_scale")) + value("y_zero"), self.y.dtype)

    def decompose(self, steps: Steps, *places: Any) -> None:
        """Multiply in float32, by digits of w that are so small that every sum is exact."""
        given = dict(zip(self.roles, places, strict=True))
        w_zero = _along(given["w_zero"], self.w.ndim - 1 - self._w_axis) or self.w.dtype.type(0)
        x_zero = given["x_zero"] or self.x.dtype.type(0)
        room = _GREATEST_EXACT_FLOAT // (self.terms * _reach(self.x, self.x_zero))
        unit, base = 1, 1 << (room + 1).bit_length() - 1
        x = steps.map(_digit, given["x"], x_zero, 1.0, 256.0)
        w, part, total = (
            steps.temporary(spec.densified(dtype=as_dtype(dtype)))
            for spec, dtype in ((self.w, "float32"), (self.y, "float32"), (self.y, "int32"))
        )
        steps.clear(total)
        while unit <= _reach(self.w, self.w_zero):
            steps.map(_digit, given["w"], w_zero, 1 / unit, float(base), out=w)
            self._float_product(steps, x, w, part)
            steps.map(_added, total, part, np.int32(unit), out=total)
            unit *= base
        _finish(steps, total, given, self.activation, self.y.ndim - 1 - self._y_axis)


def _digit(q: Value, zero: Value, inverse_unit: Value, base: Value) -> Any:
    """Return one digit of `q - zero`, with its sign."""
    units = dequantized(q, inverse_unit, zero).trunc()
    return units - (units / base).trunc() * base


def _added(total: Value, part: Value, unit: Value) -> Any:
    return total + part.astype("int32") * unit


def _along(place: Place | None, axes_after: int) -> Place | None:
    """Return the view of one value, or of one for each channel, that broadcasts."""
    if place is None or not place.spec.shape:
        return place
    return place.reshaped(*([place.spec.size, *[1] * axes_after] if place.spec.size > 1 else []))


def _finish(
    steps: Steps, total: Place, given: dict[str, Any], activation: Activation | None, after: int
) -> None:
    """Add the map from the sums to y, which has that many axes after its channels."""
    names = [name for name in INPUTS[2:] if given[name] and name not in ("x_zero", "w_zero")]

    def result(total: Value, *operands: Value) -> Value:
        known, zero = dict(zip(names, operands, strict=True)), total.constant(0)
        if "bias" in known and not is_float(known["bias"].dtype):
            total += known.pop("bias")
        if "x_scale" not in known:
            return total
        real: Value = total * (known["x_scale"] * known["w_scale"])
        if "residual_scale" in known:
            scale, zero_point = known["residual_scale"], known.get("residual_zero", zero)
            known["residual"] = dequantized(known["residual"], scale, zero_point)
        real = sum((known[name] for name in ("bias", "residual") if name in known), real)
        real = apply(activation, real) if activation else real
        if "y_scale" not in known:
            return real
        return quantized(real, known["y_scale"], known.get("y_zero", zero))

    places = (given[n] if n == "residual" else _along(given[n], after) for n in names)
    steps.map(result, total, *places, out=given["y"])


def _empty_sum(activation: Activation | None, steps: Steps, *places: Any) -> None:
    total = steps.temporary(places[-1].spec.densified(dtype=as_dtype("int32")))
    steps.clear(total)
    _finish(steps, total, dict(zip((*INPUTS, "y"), places, strict=True)), activation, 0)


def _reach(operand: TensorSpec, zero: TensorSpec | None) -> int:
    """Return the greatest distance of a value from its zero point."""
    return 128 if zero is None and operand.dtype.kind == "i" else 255


def take_inputs(
    x: TensorSpec, w: TensorSpec, bias: Any, others: dict[str, Any], call: Call | None = None
) -> dict[str, Any]:
    """Return all inputs by name, taking the last out of `others`. With `call`, none may be left."""
    rest = {name: others.pop(name, None) for name in INPUTS[3:]}
    if call and others:
        raise call.error(f"it has no parameter {next(iter(others))!r}.")
    return {"x": x, "w": w, "bias": bias, **rest}


def check_operands(
    call: Call, given: Mapping[str, Any], y_dtype: Any, activation: Any, channels: int, terms: int
) -> DType:
    """Check all but the shapes of x, w and the residual, and return the result's type."""
    x, w, bias, residual = (given[name] for name in INPUTS[:4])
    for name in ("x", "w"):
        check_type(call, name, given[name].dtype, BYTE_TYPES, " Convert it with `hal.quantize`.")
    types = {"x": x.dtype, "w": w.dtype, "y": check_type(call, "y_dtype", y_dtype, BYTE_TYPES)}
    if bias:
        check_type(call, "bias", bias.dtype, ("float32", "int32"), " Convert it with `astype`.")
        if bias.shape != (channels,):
            raise call.error(f"bias has shape {bias.shape}, but must have {(channels,)}.")
    if residual:
        types["residual"] = check_type(call, "residual", residual.dtype, ("float32", *BYTE_TYPES))
    present = {name for name in INPUTS if given[name]}
    present |= {"an activation"} if as_activation(call, activation) else set()
    present |= {"a float32 bias"} if bias and is_float(bias.dtype) else set()
    present |= {"an 8-bit residual"} if residual and not is_float(residual.dtype) else set()
    for name, needed in _NEEDS.items():
        if name in present and needed not in present:
            raise call.error(f"{name} needs {needed} too. Give both, or neither.")
    for name in present.intersection(SCALES_AND_ZEROS):
        spec, (owner, _, what) = given[name], name.partition("_")
        wanted = "float32" if what == "scale" else types[owner].name
        check_type(call, name, spec.dtype, (wanted,), " Convert it with `astype`.")
        if spec.size != 1 and (owner != "w" or spec.shape != (channels,)):
            each = f", or one for each of the {channels} output channels" * (owner == "w")
            raise call.error(f"{name} has shape {spec.shape}, but must be one number{each}.")
    most = _GREATEST_SUM // (_reach(x, given["x_zero"]) * _reach(w, given["w_zero"]))
    if terms > most:
        raise call.error(
            f"each sum has {terms} terms, but with these types and zero points more than {most} "
            "could overflow int32. Split the input channels, and add the results."
        )
    return types["y"] if given["y_scale"] else as_dtype("float32" if given["x_scale"] else "int32")


_NEEDS = {
    "x_scale": "w_scale",
    **dict.fromkeys(["w_scale", "y_scale", "residual", "an activation"], "x_scale"),
    "a float32 bias": "x_scale",
    "y_zero": "y_scale",
    "an 8-bit residual": "residual_scale",
    "residual_scale": "an 8-bit residual",
    "residual_zero": "residual_scale",
}


def quantized_form(
    kind: type[QuantizedProduct], call: Call, plain: Form, given: Mapping[str, Any], activation: Any
) -> Form:
    """Return the form, given the one that the floating-point operation makes of its operands."""
    residual, shape = given["residual"], call.outputs[0].shape
    if residual and residual.shape != shape:
        raise call.error(f"residual has shape {residual.shape}, but the result has {shape}.")
    if plain.problem is None:
        steps = partial(_empty_sum, as_activation(call, activation))
        return Form(None, steps=steps, name="empty_sum")
    views = [given[name] for name in SCALES_AND_ZEROS]
    views = [s and (replace(s, shape=(), strides=()) if s.size == 1 else s) for s in views]
    staged = [spec and spec.contiguous() for spec in views]
    own = {field.name for field in fields(kind)}
    named = {name: value for name, value in vars(plain.problem).items() if name in own}
    named |= dict(zip(SCALES_AND_ZEROS, staged, strict=True), constant_weights=call.packs_once)
    *inputs, y = plain.given or (*(given[name] for name in INPUTS[:4]), *call.outputs)
    *staged_inputs, staged_y = plain.staged
    if "residual" not in named:  # The floating-point matrix product has none.
        named["x"], named["w"] = plain.problem.operands[:2]
        shape, residual = named["y"].shape, y and residual and residual.reshaped(y.shape)
        foldable = residual and residual.foldable(shape)
        named["residual"] = foldable and foldable.reshaped(shape).canonical()
        inputs, staged_inputs = [*inputs, residual], [*staged_inputs, foldable]
    return Form(kind(**named), (*staged_inputs, *staged, staged_y), (*inputs, *views, y))


def sample(draw: Any, result: str, x: Any, w: Any, y: Any, channels: int) -> dict[str, Any]:
    """Return the arguments of a call with these shapes, and all that its result's type allows."""
    each = draw(channels).view("int8")
    arguments = {"x": draw(*x), "x_zero": np.uint8(131), "w": draw(*w).view("int8") * np.int8(3)}
    if result == "int32":
        mixed = {"x": draw(*x).view("int8"), "x_zero": np.int8(-3), "w": draw(*w)}
        return mixed | {"w_zero": draw(channels), "bias": each.astype("int32")}
    scale = 1e-3 / math.sqrt(math.prod(w) / channels)
    arguments |= {"x_scale": np.float32(scale), "w_scale": each.astype("float32") / 512 + 1}
    if result == "float32":  # As in dynamic quantisation, with x's two on the device.
        arguments |= {name: np.asarray(arguments[name]) for name in ("x_scale", "x_zero")}
        return arguments | {"bias": each.astype("float32"), "residual": draw(*y).astype("float32")}
    arguments |= {"bias": each.astype("int32") * 999, "activation": "relu", "y_dtype": result}
    arguments |= {"residual": draw(*y), "residual_scale": np.float32(0.03)}
    numbers = {"residual_zero": np.uint8(99), "y_scale": np.float32(0.07), "y_zero": np.uint8(7)}
    return arguments | numbers
