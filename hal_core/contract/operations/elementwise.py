"""Copies, sums, products and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

from hal_core.contract._arrays import Array, as_dtype, is_float, is_half, np, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import CONTIGUOUS, WIDEN, Form, Rewrite
from hal_core.contract.operations._epilogue import Activation, activate, as_activation, version_with
from hal_core.contract.operations._version_1 import gelu_tanh_by_sigmoid
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec
from hal_core.contract.toolkit.axes import merge_axes


class ElementwiseKind(StrEnum):
    """What is done to each element."""

    COPY = "copy"
    ADD = "add"
    MULTIPLY = "multiply"
    ACTIVATE = "activate"


@dataclass(frozen=True, kw_only=True)
class ElementwiseProblem(Problem):
    """`y = kind(a, b)` on operands of one shape, with at least one axis.

    Broadcasting shows as strides of 0. Axes are sorted by y's strides, widest first, and merged
    where possible, so dense operands have one axis. y may be exactly `a` or `b`. `copy` alone
    takes negative strides, integers and bool, and converts as `astype` does for values in range.

    Buffers: (a, b, y).
    """

    kind: ElementwiseKind
    a: TensorSpec
    b: TensorSpec | None = None
    y: TensorSpec
    scalar: float | None = None
    """Stands in for `b`. It varies freely, so pass it to a kernel rather than compile it in."""
    activation: Activation | None = None
    """Set for ACTIVATE only."""

    version_1_hook = "hal_elementwise_entries"

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", ElementwiseKind(self.kind))

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"a": Role.INPUT, "b": Role.INPUT, "y": Role.OUTPUT}

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return [dict.fromkeys(self.roles, axis) for axis in range(self.y.ndim)]

    @property
    def contract_version(self) -> int:
        return version_with(self.activation)

    def reference(self, *inputs: Any) -> Array:
        a, b = inputs
        results: dict[ElementwiseKind, Callable[[], Array]] = {
            ElementwiseKind.COPY: lambda: np.array(a),
            ElementwiseKind.ADD: lambda: wide(a) + wide(self.scalar if b is None else b),
            ElementwiseKind.MULTIPLY: lambda: wide(a) * wide(self.scalar if b is None else b),
            ElementwiseKind.ACTIVATE: lambda: activate(a, self.activation),
        }
        return results[self.kind]()

    def tolerance(self, name: str) -> float:
        # Into a half type, a wide one may be rounded twice, by way of float32.
        twice = self.a.dtype.itemsize == 8 and is_half(self.y.dtype)
        return 0.0 if self.kind is ElementwiseKind.COPY and not twice else super().tolerance(name)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        if self.kind is not ElementwiseKind.COPY:
            return WIDEN, [*CONTIGUOUS, Rewrite(math.inf, gelu_tanh_by_sigmoid)]
        # Any other would be made of the very copy that is missing.
        return [CONTIGUOUS] if self.a.dtype != self.y.dtype else []

    @property
    def tunable(self) -> bool:
        # Each number would be a problem of its own, and could overflow the trial.
        return self.scalar is None and is_float(self.a.dtype) and is_float(self.y.dtype)

    @property
    def label(self) -> str:
        return f"elementwise {self.kind}"


def _binary(
    kind: ElementwiseKind,
    call: Call,
    a: TensorSpec,
    b: TensorSpec | None = None,
    scalar: Any = None,
) -> Form:
    if (b is None) == (scalar is None):
        raise call.error("b must be a tensor, a NumPy array, another DLPack object or a number.")
    if b and not (a.dtype == b.dtype and is_float(a.dtype)):
        from hal_core.contract.operations.map import describe_function

        return Form(describe_function(str(kind), call, a=a, b=b))
    dtype = call.common_float(a=a, b=b)
    shape = call.broadcast(a.shape, b.shape if b else (), "the shapes")
    y = call.output(shape, dtype, next((x.order for x in (a, b) if x and x.shape == shape), None))
    return _form(kind, a, b, y, scalar=None if b else float(scalar))


def _activate(call: Call, x: TensorSpec, name: Any) -> Form:
    y = call.output(x.shape, call.common_float(x=x), x.order)
    activation = as_activation(call, name, optional=False)
    return _form(ElementwiseKind.ACTIVATE, x, None, y, activation=activation)


def _copy(call: Call, x: TensorSpec, dtype: Any = None, *, order: Any = "K") -> Form:
    if not isinstance(order, str) or order not in ("K", "C"):
        raise call.error(f'the order is {order!r}, but must be "K" (keep) or "C" (row-major).')
    dtype = (*call.outs, x)[0].dtype if dtype is None else as_dtype(dtype)
    y = call.output(x.shape, dtype, x.order if order == "K" else None)
    return _form(ElementwiseKind.COPY, x, None, y)


def _form(kind: ElementwiseKind, *operands: Any, **fields: Any) -> Form:
    staged = [x and (x if kind is ElementwiseKind.COPY else x.forwards()) for x in operands]
    a, *b, y = merge_axes([spec.broadcast(operands[-1].shape) for spec in staged if spec])
    return Form(ElementwiseProblem(kind=kind, a=a, b=b[0] if b else None, y=y, **fields), staged)


ADD = Operation(
    name="add",
    describe=partial(_binary, ElementwiseKind.ADD),
    inputs=("a", "b"),
    samples=lambda draw: [{"a": draw(3, 1, 37), "b": draw(5, 37)}, {"a": draw(), "scalar": 1.5}],
    in_place=True,
)
MULTIPLY = replace(ADD, name="multiply", describe=partial(_binary, ElementwiseKind.MULTIPLY))
ACTIVATE = Operation(
    name="activate",
    describe=_activate,
    inputs=("x", None),
    samples=lambda draw: [{"x": draw(5, 37), "name": "silu"}],
    in_place=True,
)
COPY = replace(ACTIVATE, name="copy", describe=_copy, samples=lambda draw: [{"x": draw(5, 37)}])
