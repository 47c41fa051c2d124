"""Any operation, from its own definition: its samples in several layouts, against its reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hal_core.contract import Call, HalError, Operation, TensorSpec
from hal_core.contract._arrays import as_dtype, is_float
from hal_core.discovery.operations import built_in, find_operation
from hal_core.discovery.registry import discover
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import Check, ConformanceError, Finding
from hal_core.testing.conformance.operands import DENSE, Layout, Number, Operand, scattered, shifted
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey

LayoutDraw = Callable[[int], Layout]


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


def drawn(subject: Subject, dtype: str, *shape: int) -> Any:
    """Return random values of any type."""
    values = subject.random.standard_normal(shape)
    whole = values > 0 if dtype == "bool" else np.round(values * 20).astype("int64")
    return np.asarray(values if is_float(as_dtype(dtype)) else whole).astype(as_dtype(dtype))


def layouts(subject: Subject) -> list[LayoutDraw]:
    """Return ways to lay operands out: dense, misaligned and strided."""
    return [
        lambda ndim: DENSE,
        lambda ndim: shifted(subject, DENSE),
        lambda ndim: scattered(subject, ndim, reverse=ndim > 0 and subject.chance(0.3)),
    ]


def case_of(
    operation: Operation | str,
    arguments: Mapping[str, Any],
    layout: LayoutDraw = lambda ndim: DENSE,
    outs: Sequence[TensorSpec] = (),
) -> Case:
    """Make a case of a call's arguments, with arrays for tensors and NumPy scalars for numbers."""
    operation = find_operation(operation) if isinstance(operation, str) else operation
    arrays, settings = operation.bind((), arguments)
    given: list[Any] = [
        Number.of(x, x.dtype.name) if isinstance(x, np.generic) else x for x in arrays
    ]
    inputs = [
        x if x is None or isinstance(x, Number) else Operand.of(x, x.dtype, layout(x.ndim))
        for x in given
    ]
    call = Call(operation.name, outs)
    problem = operation.state(call, [x.spec() if x else None for x in inputs], settings).problem
    if problem is None:
        raise ConformanceError(f"a sample of {operation.name} states no problem: {settings}")
    outputs = [Operand(spec.shape, spec.dtype, layout(spec.ndim)) for spec in call.outputs]
    operands = dict(zip(problem.roles, inputs + outputs, strict=True))
    return Case(operation=operation, operands=operands, settings=settings)


def _samples_are_right(name: str, dtype: str, subject: Subject) -> Finding:
    operation = find_operation(name)
    # Each layout may need a kernel of its own, so the quick depth tries all in one type only.
    in_all = subject.thorough or dtype == operation.types[0]

    def cases() -> Iterator[Case]:
        for _ in subject.rounds():
            for number, sample in enumerate(operation.samples(partial(drawn, subject, dtype))):
                for layout in layouts(subject) if in_all else [layouts(subject)[number % 2 * 2]]:
                    yield (case := case_of(operation, sample, layout))
                    (key, first), *_rest = case.operands.items()
                    output = next(iter(case.outputs.values()))
                    fits = first and (first.layout, first.spec()) == (output.layout, output.spec())
                    if operation.in_place and fits:
                        yield replace(case, in_place=key)

    return survey(subject, cases())
