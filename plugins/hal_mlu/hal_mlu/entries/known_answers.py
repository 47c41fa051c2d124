"""The check that stands between a wrong assumption about CNNL and a wrong result.

A tiny problem runs on the card, once for each process, and must give the reference's answer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal_core.contract import (
    BackendError,
    Buffer,
    ElementwiseKind,
    HalError,
    Problem,
    Run,
    TensorSpec,
    UnsupportedError,
    pad_up,
    reference,
)
from hal_core.contract.reference import Array
from hal_mlu.bindings import cnnl, enums
from hal_mlu.bindings.cnrt import cnrt
from hal_mlu.entries.session import Session

_UNWRITTEN = 0xC7
"""In each byte, it makes a number that no sample gives."""
_WIDEST_ITEM = 8
_SPACING = 256


@dataclass(frozen=True, kw_only=True)
class Call:
    """Work that is ready to be queued. The fields but the last two are as in Entry."""

    run: Run
    workspace_bytes: int = 0
    pack: Run | None = None
    packed_bytes: int = 0
    deterministic: bool = True
    transform: bool = False
    limit: str | None = None
    """A warning for its user, of where it falls short of the contract."""
    checks: Sequence[Callable[[], None]] = ()
    """The known-answer checks of the calls that it is made of."""


@dataclass(frozen=True)
class Sample:
    """A tiny problem. Its inputs are spread over a range, and the first begins with `values`."""

    what: str
    problem: Problem
    values: tuple[float, ...] = ()
    spread: tuple[float, float] = (-2, 2)
    in_place: bool = False
    """The output is the first input."""
    inputs: Sequence[Array | None] = ()
    """The whole of the first inputs, where they are not to be spread."""


def verdict(
    session: Session,
    name: str,
    sample: Sample,
    prepare: Callable[[Session, Any], Call],
    reduced_precision: bool = False,
) -> HalError | None:
    """Return None if the sample is right; UnsupportedError if CNNL declines; else BackendError."""
    key = name, sample.what, sample.problem
    if key not in session.verdicts:
        try:
            fault = _fault(session, sample, prepare(session, sample.problem), reduced_precision)
            session.verdicts[key] = None if fault is None else _refusal(sample, fault)
        except UnsupportedError as error:
            session.verdicts[key] = error
        except BackendError as error:
            session.verdicts[key] = _refusal(sample, str(error).rstrip("."))
    return session.verdicts[key]


def _refusal(sample: Sample, fault: str) -> BackendError:
    header = enums.header_path()
    advice = (
        f"Check that {header} belongs to that release; if it does, report this"
        if header
        else enums.HEADER_ADVICE
    )
    return BackendError(
        f"CNNL {cnnl.version()} failed the known-answer check of {sample.what}, so that is "
        f"refused: {fault}. {advice}"
    )


def _fault(session: Session, sample: Sample, call: Call, reduced_precision: bool) -> str | None:
    problem = sample.problem
    inputs = [
        _Operand(spec) if spec else None for spec in problem.operands[: -len(problem.outputs)]
    ]
    for number, operand in enumerate(inputs):
        if operand is not None:
            operand.fill(number, sample)
    answers = problem.solve([one and one.view.copy() for one in inputs])
    in_place = inputs[0] if sample.in_place else None
    results = [in_place or _Operand(spec) for spec in problem.outputs.values()]
    _run(session, call, inputs, results)

    for (name, spec), result, expected in zip(
        problem.outputs.items(), results, answers, strict=True
    ):
        tolerance = problem.tolerance(name)
        if getattr(problem, "kind", None) is ElementwiseKind.COPY:
            tolerance = 0.0
        elif reduced_precision:
            tolerance = 4 * reference.REDUCED_PRECISION_TOLERANCE
        found = result.view.copy()
        if not tolerance:
            expected = expected.astype(spec.dtype)
        if spec.dtype.kind in "iub":
            wrong = found != expected
        else:
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            # Element by element, so that a large one does not hide the errors of the rest.
            wrong = ~np.isclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        if wrong.any():
            return f"it gave {found[wrong][0]:.7g} where {expected[wrong][0]:.7g} is right"
        result.view[...] = _Operand(spec).view
        if (result.image != _UNWRITTEN).any():
            return "it wrote outside its output"
    return None


class _Operand:
    """A tensor inside a host image of its memory, with room for a misread type to overrun."""

    def __init__(self, spec: TensorSpec) -> None:
        low, high = spec.extent
        itemsize = spec.dtype.itemsize
        nbytes = pad_up((high - low) // itemsize * _WIDEST_ITEM + _SPACING, _SPACING)
        self.image = np.full(nbytes, _UNWRITTEN, np.uint8)
        self.origin = -low
        strides = [stride * itemsize for stride in spec.strides]
        self.view: Array = np.ndarray(spec.shape, spec.dtype, self.image, self.origin, strides)

    def fill(self, number: int, sample: Sample) -> None:
        """Give it values that have no symmetry, and all the bits that its type can hold."""
        if number < len(sample.inputs) and sample.inputs[number] is not None:
            self.view[...] = sample.inputs[number]
            return
        low, high = sample.spread
        steps = np.arange(1, self.view.size + 1) + 1000 * number
        values = low + (high - low) * (steps**2 * math.sqrt(2) % 1)
        if not number:
            values[: len(sample.values)] = sample.values
        self.view[...] = values.reshape(self.view.shape).astype(self.view.dtype)


def _run(
    session: Session, call: Call, inputs: list[_Operand | None], results: list[_Operand]
) -> None:
    stream, operands = session.stream, [*inputs, *results]
    present = list(dict.fromkeys(operand for operand in operands if operand))
    packed_bytes = pad_up(call.packed_bytes, _SPACING)
    free = session.scratch(sum(o.image.size for o in present) + packed_bytes + call.workspace_bytes)
    places: dict[_Operand, Buffer] = {}
    try:
        for operand in present:
            places[operand], free = free, free.at(operand.image.size)
            stream.copy_to_device(places[operand], operand.image.ctypes.data, operand.image.size)
        buffers = [operand and places[operand].at(operand.origin) for operand in operands]
        if call.pack:
            call.pack(stream, (buffers[1], free), None)
            buffers[1], free = free, free.at(packed_bytes)
        call.run(stream, buffers, free if call.workspace_bytes else None)
        for result in results:
            stream.copy_to_host(result.image.ctypes.data, places[result], result.image.size)
    finally:
        cnrt.call("cnrtQueueSync", stream.handle)
