"""One entry for every problem: the reference, run on the stream's thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hal_core.contract import (
    BackendError,
    Buffer,
    Entry,
    NumberSpec,
    Problem,
    Run,
    TensorSpec,
    reference,
)
from hal_core.testing.sim.memory import check_range
from hal_core.testing.sim.streams import SimStream


def entries(problem: Problem) -> list[Entry]:
    """Offer the reference, which takes any strides and needs no workspace."""
    return [Entry(name="reference", build=lambda: _build(problem))]


class _Operand:
    """A spec, with what each run needs worked out once."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self.start, self.stop = spec.extent
        self.strides = spec.byte_strides

    def check(self, stream: SimStream, buffer: Buffer) -> None:
        if isinstance(self.spec, NumberSpec):
            return
        check_range(stream.card, buffer, self.start, self.stop)
        if buffer.offset % self.spec.alignment:
            raise BackendError(f"{buffer} lacks the alignment of {self.spec.alignment} bytes.")

    def view(self, buffer: Buffer) -> reference.Array:
        spec = self.spec
        if isinstance(spec, NumberSpec):
            return np.asarray(buffer.handle)
        return np.ndarray(spec.shape, spec.dtype, buffer.handle.data, buffer.offset, self.strides)


def _build(problem: Problem) -> Run:
    operands = [_Operand(spec) if spec else None for spec in problem.operands]
    count = len(problem.outputs)

    def compute(*buffers: Buffer) -> None:
        arrays: list[Any] = [
            operand and operand.view(buffer)
            for operand, buffer in zip(operands, buffers, strict=True)
        ]
        results = reference.solve(problem, arrays[:-count])
        with np.errstate(all="ignore"):
            for output, result in zip(
                arrays[-count:], results if count > 1 else [results], strict=True
            ):
                np.copyto(output, result, casting="unsafe")

    def run(stream: SimStream, buffers: Sequence[Buffer], workspace: Buffer | None) -> None:
        for operand, buffer in zip(operands, buffers, strict=True):
            if operand is not None:
                operand.check(stream, buffer)
        stream.worker.submit(compute, *buffers)

    return run
