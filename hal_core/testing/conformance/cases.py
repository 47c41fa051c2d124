"""One problem with its data: how a plugin is asked, how a user asks, and the right answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hal_core.contract import (
    MAX_ALIGNMENT,
    ElementwiseKind,
    ElementwiseProblem,
    MatmulProblem,
    Options,
    Problem,
    SoftmaxProblem,
    TensorSpec,
    reference,
)
from hal_core.contract.reference import Array
from hal_core.testing.conformance.catalog import require
from hal_core.testing.conformance.operands import Operand


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """Operands, by their names in the problem and in the order of its buffers, and settings."""

    kind: Callable[..., Problem]
    operands: Mapping[str, Operand | None]
    settings: Mapping[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    answer: Any = None
    """The result, where it is known without the reference."""
    tolerance: float | None = None
    """Replaces that of the output's type, where the answer is sharper."""
    each_element: bool = False
    """Judge each element against its own size, not against the greatest."""
    in_place: str | None = None
    """The input whose memory is also the output's."""

    @property
    def output(self) -> Operand:
        """The last operand."""
        *_, last = self.operands.values()
        assert last is not None
        return last

    @cached_property
    def expected(self) -> Array:
        """The right result."""
        if self.answer is not None:
            return np.broadcast_to(np.asarray(self.answer, np.float64), self.output.shape)
        specs = {
            name: operand and replace(operand, stretch=None).spec()
            for name, operand in self.operands.items()
        }
        *inputs, _ = (operand and operand.values for operand in self.operands.values())
        result = reference.solve(self.kind(**specs, **self.settings), inputs)
        return result.astype(self.output.dtype) if self._is_copy else result

    def problem(self, alignment: int = MAX_ALIGNMENT) -> Problem | None:
        """State it as the core would to a plugin; None if the core must first rearrange it."""
        specs = {name: one.spec(alignment) for name, one in self.operands.items() if one}
        if not self._is_copy and any(min(spec.strides) < 0 for spec in specs.values()):
            return None
        if self.kind is SoftmaxProblem and not all(s.is_contiguous for s in specs.values()):
            return None
        if "bias" in specs and not specs["bias"].is_contiguous:
            return None
        if self.kind is MatmulProblem:
            for name in "ab":
                specs[name] = _broadcast(specs[name], (specs["y"].shape[0], *specs[name].shape[1:]))
        if self.kind is ElementwiseProblem:
            specs = _merged({n: _broadcast(spec, specs["y"].shape) for n, spec in specs.items()})
        return self.kind(**specs, **self.settings, options=self.options)

    def judge(self, result: Array, *, reduced_precision: bool = False) -> None:
        """Fail unless `result` is right."""
        expected = self.expected
        if self._is_copy and self._is_exact_copy:
            wrong = result != expected
            wrong &= (result == result) | (expected == expected)
            require(
                not wrong.any(), f"{wrong.sum()} elements differ; {_first(wrong, result, expected)}"
            )
            return
        tolerance = reference.TOLERANCE[self.output.dtype.name]
        if self.tolerance is not None:
            tolerance = self.tolerance
        if reduced_precision:
            tolerance = max(tolerance, reference.REDUCED_PRECISION_TOLERANCE)
        result, expected = result.astype(np.float64), expected.astype(np.float64, copy=False)
        error = reference.relative_error(result, expected)
        if error <= tolerance and not self.each_element:
            return
        with np.errstate(all="ignore"):
            sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
            allowed = tolerance * (sizes if self.each_element else sizes.max() or 1)
            wrong = ~(np.abs(result - expected) <= allowed) & (result != expected)
        wrong &= ~(np.isnan(result) & np.isnan(expected))
        require(
            error <= tolerance and not wrong.any(),
            f"{wrong.sum()} of {wrong.size} elements are wrong (relative error {error:.2g}, "
            f"allowed {tolerance:g}); {_first(wrong, result, expected)}",
        )

    def __str__(self) -> str:
        parts = []
        for name, operand in self.operands.items():
            if operand is not None:
                spec = operand.spec()
                parts.append(
                    f"{name}={spec.dtype.name}{list(spec.shape)} strides {list(spec.strides)}"
                    + (f" aligned to {spec.alignment}" if spec.alignment < MAX_ALIGNMENT else "")
                )
        parts += [f"{name}={value}" for name, value in self.settings.items() if value]
        parts += [name for name, value in vars(self.options).items() if value is True]
        if self.in_place:
            parts.append(f"in place of {self.in_place}")
        return ", ".join(parts)

    @property
    def _is_copy(self) -> bool:
        return self.settings.get("kind") is ElementwiseKind.COPY

    @property
    def _is_exact_copy(self) -> bool:
        """Into a half type, a wider one may be rounded twice, by way of float32."""
        source = self.operands["a"]
        assert source is not None
        return source.dtype.itemsize < 8 or self.output.dtype.name not in ("float16", "bfloat16")


def _first(wrong: Array, result: Array, expected: Array) -> str:
    index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    return f"{list(index)} is {result[index]}, not {expected[index]}"


def _broadcast(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    strides = tuple(
        stride if size == wanted else 0
        for size, stride, wanted in zip(spec.shape, spec.strides, shape, strict=True)
    )
    return replace(spec, shape=shape, strides=strides)


def _merged(specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Sort and merge the axes, as ElementwiseProblem promises."""
    y = specs["y"]
    axes = sorted((a for a in range(y.ndim) if y.shape[a] > 1), key=lambda a: -abs(y.strides[a]))
    shape: list[int] = []
    strides: dict[str, list[int]] = {name: [] for name in specs}
    for axis in axes:
        size = y.shape[axis]
        if shape and all(strides[n][-1] == spec.strides[axis] * size for n, spec in specs.items()):
            size *= shape.pop()
            for kept in strides.values():
                kept.pop()
        shape.append(size)
        for name, spec in specs.items():
            strides[name].append(spec.strides[axis])
    return {
        name: replace(spec, shape=tuple(shape or [1]), strides=tuple(strides[name] or [1]))
        for name, spec in specs.items()
    }


def well_conditioned(draw: Callable[[], Case]) -> Case:
    """Draw until the result is not all near 0, where a relative error would mean nothing."""
    for _ in range(8):
        case = draw()
        if np.abs(case.expected).max() >= 0.5:
            break
    return case
