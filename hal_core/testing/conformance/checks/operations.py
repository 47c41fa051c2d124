"""Any operation, from its own definition: its samples in several layouts, against its reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hal_core.contract import Call, HalError
from hal_core.contract._arrays import as_dtype, is_float
from hal_core.discovery.operations import built_in, find_operation
from hal_core.discovery.registry import discover
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import Check, Finding, require
from hal_core.testing.conformance.operands import DENSE, Layout, Operand, scattered, shifted
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey


def defined_checks() -> Iterator[Check]:
    """Yield a check for each operation that is installed, in each of its types."""
    types = {name: operation.types for name, operation in built_in().items()}
    for plugin in discover().plugins:  # Not the process's own, which its settings may yet change.
        try:
            types |= {name: operation.types for name, operation in plugin.operations.items()}
        except HalError:
            types[f"{plugin.name}:list"] = ("failed",)  # Its check meets the error again.
    for name in types:
        for dtype in types[name]:
            yield Check(f"operations.{name}.{dtype}", partial(_samples_are_right, name, dtype))


def _samples_are_right(name: str, dtype: str, subject: Subject) -> Finding:
    operation = find_operation(name)
    layouts: list[Callable[[int], Layout]] = [
        lambda ndim: DENSE,
        lambda ndim: shifted(subject, DENSE),
        lambda ndim: scattered(subject, ndim, reverse=ndim > 0 and subject.chance(0.3)),
    ]

    def draw(*shape: int) -> Any:
        values = subject.random.standard_normal(shape)
        return (values if is_float(as_dtype(dtype)) else np.abs(values * 20).round()).astype(dtype)

    def cases() -> Iterator[Case]:
        for layout in layouts * len(subject.rounds()):
            for sample in operation.samples(draw):
                arrays, settings = operation.bind((), sample)
                inputs = [
                    x if x is None else Operand.of(x, x.dtype, layout(x.ndim)) for x in arrays
                ]
                call = Call(name)
                specs = [x.spec() if x else None for x in inputs]
                problem = operation.state(call, specs, settings).problem
                require(problem, f"a sample of {name} states no problem: {settings}")
                outputs = [Operand(s.shape, s.dtype, layout(s.ndim)) for s in call.outputs]
                operands = dict(
                    zip(problem.roles if problem else (), inputs + outputs, strict=True)
                )
                case = Case(operation=name, operands=operands, settings=settings)
                yield case
                first, output = inputs[0], outputs[0]
                fits = first and (first.layout, first.spec()) == (output.layout, output.spec())
                if operation.in_place and fits and len(outputs) == 1:
                    yield replace(case, in_place=next(iter(operands)))

    return survey(subject, cases())
