"""How a user's call becomes a problem."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hal_core.contract._arguments import as_flag, as_integer, check_size
from hal_core.contract._arrays import FLOAT_TYPES, Array, DType, is_float
from hal_core.contract.errors import ArgumentError, PluginError
from hal_core.contract.forms import Form, Specs
from hal_core.contract.problem import Problem
from hal_core.contract.specs import MAX_ALIGNMENT, TensorSpec, dense_strides


@dataclass(eq=False)
class Call:
    """What an operation's `describe` gets first: checks whose errors name the operation."""

    name: str
    outs: Sequence[TensorSpec] = ()
    """What the user gave as `out`."""
    alignment: int = MAX_ALIGNMENT
    """Of a new output."""
    packs_once: bool = False
    """The caller is a layer, which keeps its constant packed."""
    outputs: list[TensorSpec] = field(default_factory=list)
    """What `output` has returned."""

    def output(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None
    ) -> TensorSpec:
        """Declare the next output, and return how it lies: as `out`, or else dense in `order`."""
        shape = tuple(shape)
        check_size(shape, dtype)
        strides = dense_strides(shape, order)
        spec = TensorSpec(shape=shape, strides=strides, dtype=dtype, alignment=self.alignment)
        if len(self.outputs) < len(self.outs):
            spec = self.outs[len(self.outputs)]
        if spec.shape != shape or spec.dtype != dtype:
            raise self.error(
                f"out is {spec.dtype.name} of shape {spec.shape}, but the result is {dtype.name} "
                f"of shape {shape}."
            )
        self.outputs.append(spec)
        return spec

    def error(self, message: str) -> ArgumentError:
        """Return an error to raise for a bad argument."""
        return ArgumentError(f"{self.name}: {message}")

    def integer(self, value: object, name: str) -> int:
        """Return the argument `name` as a true integer, or raise."""
        return as_integer(value, f"{self.name}: {name}")

    def flag(self, value: object, name: str) -> bool:
        """Return the argument `name` as a true bool, or raise."""
        return as_flag(value, f"{self.name}: {name}")

    def real(self, value: object, name: str) -> float:
        """Return the argument `name` as a finite float, or raise."""
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            with contextlib.suppress(OverflowError):
                if math.isfinite(value):
                    return float(value)
        raise self.error(f"{name} is {value!r}, but must be a finite number.")

    def axis(self, value: object, shape: tuple[int, ...]) -> int:
        """Return an axis of this shape, counted from 0, or raise."""
        axis = self.integer(value, "the axis")
        if not -len(shape) <= axis < len(shape):
            raise self.error(f"the axis is {axis}, but shape {shape} has {len(shape)} axes.")
        return axis % len(shape)

    def common_float(self, **operands: TensorSpec | None) -> DType:
        """Return the one floating-point type of the operands that are present, or raise."""
        types = {name: spec.dtype for name, spec in operands.items() if spec}
        first, dtype = next(iter(types.items()))
        if not is_float(dtype):
            raise self.error(
                f"{first} is {dtype.name}, but must be float16, bfloat16, float32 or float64. "
                "Convert it with `hal.copy(x, dtype)`."
            )
        for name, other in types.items():
            if other != dtype:
                raise self.error(
                    f"{first} is {dtype.name}, but {name} is {other.name}. "
                    "Convert one with `hal.copy(x, dtype)`."
                )
        return dtype

    def broadcast(self, a: tuple[int, ...], b: tuple[int, ...], what: str) -> tuple[int, ...]:
        """Return the shape that two shapes stretch to, or raise an error that calls them `what`."""
        pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))
        if any(m != n and 1 not in (m, n) for m, n in pairs):
            raise self.error(f"{what} {a} and {b} do not broadcast: sizes must be equal, or 1.")
        return tuple(n if m == 1 else m for m, n in reversed(pairs))


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A function that users can call, and the problem that it states."""

    name: str
    """An identifier. The core puts `plugin:` before a plugin's."""
    describe: Callable[..., Problem | Form]
    """`describe(call, ...)` has the function's own parameters, with a TensorSpec for each tensor.

    It checks them, declares the outputs with `call.output`, and returns the problem; or a Form,
    if the operands may need copies to keep the problem's promises.
    """
    inputs: tuple[str | None, ...]
    """The parameter for each input of the problem; None for one that it always leaves out."""
    samples: Callable[[Callable[..., Array]], Iterable[Mapping[str, Any]]]
    """`samples(draw)` gives the arguments of some calls, for conformance. `draw(*shape)` is a
    random array of the type under test."""
    types: tuple[str, ...] = FLOAT_TYPES
    """The types to draw samples in."""
    in_place: bool = False
    """An output may be exactly an input."""

    @cached_property
    def signature(self) -> inspect.Signature:
        """That of `describe`, less the call."""
        found = inspect.signature(self.describe)
        return found.replace(parameters=list(found.parameters.values())[1:])

    @cached_property
    def required(self) -> frozenset[str]:
        """The parameters that cannot be None."""
        return frozenset(n for n, p in self.signature.parameters.items() if p.default is not None)

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Part a call's arguments into its inputs, in order, and the others, by name."""
        self.signature.bind(*args, **keywords)
        named = {**dict(zip(self.signature.parameters, args, strict=False)), **keywords}
        return tuple(named.pop(name or "", None) for name in self.inputs), named

    def state(self, call: Call, inputs: Specs, parameters: Mapping[str, Any]) -> Form:
        """Return the form of a call, with `given` and `staged` filled in."""
        tensors = {name: spec for name, spec in zip(self.inputs, inputs, strict=True) if name}
        stated = self.describe(call, **tensors, **parameters)
        if call.outs and len(call.outs) != len(call.outputs):
            raise call.error(f"out has {len(call.outs)} tensors, but it gives {len(call.outputs)}.")
        if not any(spec.size for spec in call.outputs):
            return Form(None)
        form = stated if isinstance(stated, Form) else Form(stated)
        given = tuple(form.given or (*inputs, *call.outputs))
        if form.steps is None and len(getattr(form.problem, "roles", ())) != len(given):
            raise PluginError(f"{self.name} must state a problem of {len(given)} operands.")
        return replace(form, given=given, staged=tuple(form.staged or given))
