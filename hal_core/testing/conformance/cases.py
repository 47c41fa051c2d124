"""One call with its data, the problem that it states, and the right answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hal_core.contract import MAX_ALIGNMENT, Call, Form, Operation, Options, Problem, reference
from hal_core.contract.forms import Specs
from hal_core.contract.reference import Array
from hal_core.discovery.operations import find_operation
from hal_core.testing.conformance.catalog import require
from hal_core.testing.conformance.operands import Operand


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """An operation's operands, in the order of its problem's buffers, and its other arguments."""

    operation: str | Operation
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
    shape_argument: str | None = None
    """The parameter that takes the output's shape."""
    layer: Callable[..., tuple[Any, dict[str, Any]]] | None = None
    """Makes a layer of the call's arguments, and gives those that are left for calling it."""

    @property
    def definition(self) -> Operation:
        """Its operation."""
        return find_operation(self.operation) if isinstance(self.operation, str) else self.operation

    @property
    def outputs(self) -> dict[str, Operand]:
        """The last operands."""
        return {name: one for name, one in self.operands.items() if one and one.values is None}

    def parameters(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return the arguments that are no tensors, for an output of this shape."""
        return {**self.settings, **({self.shape_argument: shape} if self.shape_argument else {})}

    @cached_property
    def expected(self) -> dict[str, Array]:
        """The right results: the reference's, with the host's memory in place of the device's."""
        if self.answer is not None:
            answer = np.asarray(self.answer, np.float64)
            return {name: np.broadcast_to(answer, one.shape) for name, one in self.outputs.items()}
        form = self._dense_form
        assert form.problem is not None
        specs = form.given, form.staged, form.problem.operands
        ways = list(zip(self.operands.values(), *specs, strict=True))
        inputs, results = [], {}
        for one, given, staged, seen in ways[: -len(self.outputs)]:
            inputs.append(one and _viewed(_moved(_viewed(one.values, given), staged), seen))
        solved = zip(self.outputs, form.problem.solve(inputs), ways[len(inputs) :], strict=True)
        for name, result, (_, given, staged, seen) in solved:
            dense = _moved(_viewed(_moved(np.asarray(result), seen), staged), given)
            results[name] = dense.reshape(self.outputs[name].shape)
        return results

    def problem(self, alignment: int = MAX_ALIGNMENT) -> Problem | None:
        """State it as the core would to a plugin; None if the core must first copy an operand."""
        form = self._form([one.spec(alignment) if one else None for one in self.operands.values()])
        as_it_lies = form.problem if form.given == form.staged else None
        return as_it_lies and replace(as_it_lies, options=self.options)

    def judge(self, name: str, result: Array, *, reduced_precision: bool = False) -> None:
        """Fail unless `result` is right for this output."""
        expected, problem = self.expected[name], self._dense_form.problem
        assert problem is not None
        tolerance = problem.tolerance(list(problem.roles)[list(self.operands).index(name)])
        if not tolerance:
            expected = expected.astype(result.dtype)
            wrong = (result != expected) & ((result == result) | (expected == expected))
            first = _first(wrong, result, expected)
            require(not wrong.any(), f"in {name}, {wrong.sum()} elements differ; {first}")
            return
        if result.dtype.kind in "iu":
            # Only values near a tie may round the other way, and those are few.
            off = np.abs(result.astype(np.int64) - expected)
            wrong = off > (tolerance if np.count_nonzero(off) <= 2 + off.size // 50 else 0)
            first = _first(wrong, result, expected)
            require(not wrong.any(), f"in {name}, {wrong.sum()} elements are wrong; {first}")
            return
        tolerance = max(tolerance, reference.TOLERANCE[result.dtype.name])  # If it was widened.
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
            f"in {name}, {wrong.sum()} of {wrong.size} elements are wrong (relative error "
            f"{error:.2g}, allowed {tolerance:g}); {_first(wrong, result, expected)}",
        )

    def __str__(self) -> str:
        parts = [self.definition.name + (" as a layer" if self.layer else "")]
        for name, operand in self.operands.items():
            if operand is not None:
                spec = operand.spec()
                parts.append(
                    f"{name}={spec.dtype.name}{list(spec.shape)} strides {list(spec.strides)}"
                    + (f" aligned to {spec.alignment}" if spec.alignment < MAX_ALIGNMENT else "")
                )
        parts += [
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in self.settings.items()
            if value
        ]
        parts += [name for name, value in vars(self.options).items() if value is True]
        if self.in_place:
            parts.append(f"in place of {self.in_place}")
        return ", ".join(parts)

    @cached_property
    def _dense_form(self) -> Form:
        operands = self.operands.values()
        return self._form([Operand(x.shape, x.dtype).spec() if x else None for x in operands])

    def _form(self, specs: Specs) -> Form:
        operation = self.definition
        outs: list[Any] = list(specs[len(operation.inputs) :])
        call = Call(operation.name, outs, packs_once=self.layer is not None)
        return operation.state(call, specs[: -len(outs)], self.parameters(outs[0].shape))


def _viewed(memory: Any, spec: Any) -> Array:
    """Return the view of an array's elements, in row-major order, that has a spec's strides."""
    flat = np.ascontiguousarray(memory)
    return np.lib.stride_tricks.as_strided(
        flat, spec.shape, [s * flat.itemsize for s in spec.strides]
    )


def _moved(values: Array, spec: Any) -> Array:
    """Return new memory in which the values lie by a spec's strides."""
    memory = np.empty(spec.extent[1] // spec.dtype.itemsize, values.dtype)
    _viewed(memory, spec)[...] = values
    return memory


def _first(wrong: Array, result: Array, expected: Array) -> str:
    index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    return f"{list(index)} is {result[index]}, not {expected[index]}"


def well_conditioned(draw: Callable[[], Case]) -> Case:
    """Draw until the result is not all near 0, where a relative error would mean nothing."""
    for _ in range(8):
        case = draw()
        if all(np.abs(result).max() >= 0.5 for result in case.expected.values()):
            break
    return case
