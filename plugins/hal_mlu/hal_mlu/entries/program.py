"""A list of CNNL's calls, with the tensors between them in the workspace."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import (
    Buffer,
    ElementwiseKind,
    ElementwiseProblem,
    NumberSpec,
    Place,
    Problem,
    Run,
    pad_up,
)
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.entries.copies import COPY
from hal_mlu.entries.known_answers import Call
from hal_mlu.entries.method import dense, stored
from hal_mlu.entries.session import Descriptor, Session


class Program:
    """The first areas of its places are the problem's operands; the rest are its own."""

    def __init__(self, session: Session, problem: Problem) -> None:
        self.session = session
        self.operands: list[Any] = [
            spec and Place(n, spec) for n, spec in enumerate(problem.operands)
        ]
        self.checks: list[Callable[[], None]] = []
        self._areas: list[Buffer | int | None] = [None] * len(self.operands)
        """Beyond the operands: the memory of a constant, or the size of a temporary."""
        self._steps: list[tuple[Run, list[Place | None]]] = []
        self._constants: dict[bytes, int] = {}
        self._tensor = functools.cache(session.tensor)

    def temporary(self, dtype: Any, shape: Sequence[int]) -> Place:
        """Reserve a dense tensor."""
        spec = dense(np.dtype(dtype), shape)
        self._areas.append(pad_up(spec.nbytes, self.session.context.alignment))
        return Place(len(self._areas) - 1, spec)

    def constant(self, array: NDArray[Any]) -> Place:
        """Return a small array that is on the card already."""
        key = array.tobytes()
        if key not in self._constants:
            self._constants[key] = len(self._areas)
            self._areas.append(self.session.lasting_constant(array).buffer)
        return Place(self._constants[key], dense(array.dtype, array.shape))

    def tensor(self, x: Place, layout: str = "ARRAY") -> Descriptor:
        """Describe a dense place."""
        return self._tensor(x.spec.dtype, x.spec.shape, layout)

    def described(self, *places: Place) -> list[Any]:
        """Return each dense place after its descriptor, as CNNL's functions take them."""
        return [argument for x in places for argument in (self.tensor(x), x)]

    def workspace(self, query: str, *args: Any) -> tuple[Place | None, int]:
        """Reserve what a function asks for, and return the two arguments that pass it."""
        nbytes = self.session.workspace_size(query, *args)
        return self.temporary(np.uint8, (nbytes,)) if nbytes else None, nbytes

    def call(self, function: str, *args: Any) -> None:
        """Add one of CNNL's functions, which gets the address of each place."""
        cnnl.first_of(function)
        slots = [slot for slot, argument in enumerate(args) if isinstance(argument, Place)]

        def run(stream: Any, buffers: Sequence[Any], workspace: None) -> None:
            given = list(args)
            for slot, buffer in zip(slots, buffers, strict=True):
                given[slot] = buffer.address
            stream.submit_cnnl(function, *given)

        self.add(Call(run=run), *(args[slot] for slot in slots))

    def add(self, call: Call, *places: Place | None) -> None:
        """Add a call with these places for its buffers."""
        room = self.temporary(np.uint8, (call.workspace_bytes,)) if call.workspace_bytes else None
        self._steps.append((call.run, [*places, room]))

    def copy(self, x: Place, y: Place) -> Place:
        """Add a copy between any strides and types, which broadcasts x, and return y."""
        a = x.spec.broadcast(y.spec.shape)
        problem = ElementwiseProblem(kind=ElementwiseKind.COPY, a=a, y=y.spec)
        self.checks.append(functools.partial(COPY.check, self.session, problem))
        self.add(COPY.prepare(self.session, problem), x, None, y)
        return y

    def dense(self, x: Place, shape: Sequence[int] | None = None, dtype: Any = None) -> Place:
        """Return x if it is dense and has this shape and type, and else such a copy."""
        shape, dtype = tuple(shape or x.spec.shape), np.dtype(dtype or x.spec.dtype)
        if x.spec.is_contiguous and (x.spec.shape, x.spec.dtype) == (shape, dtype):
            return x._replace(spec=dense(dtype, shape))
        return self.copy(x, self.temporary(dtype, shape))

    def load(self, x: Place) -> Place:
        """Return an input as a dense place, with a size of 1 on its broadcast axes."""
        if not isinstance(x.spec, NumberSpec):
            return self.dense(x._replace(spec=stored(x.spec)))
        y, kind = self.temporary(x.spec.dtype, (1,)), x.spec.dtype.type
        self.add(Call(run=lambda stream, at, _: _write(stream, at[1], kind(at[0].handle))), x, y)
        return y

    def number(self, value: np.generic) -> Place:
        """Return a number that depends on the problem's sizes, and so should not last."""
        y = self.temporary(value.dtype, (1,))
        self.add(Call(run=lambda stream, at, _: _write(stream, at[0], value)), y)
        return y

    def store(self, values: Sequence[Place], results: Sequence[Place]) -> None:
        """Add the copies to the results, any of which may be exactly an input."""
        apart = [
            self.copy(x, self.temporary(x.spec.dtype, x.spec.shape))
            if x.area < len(self.operands)
            else x
            for x in values
        ]
        for x, y in zip(apart, results, strict=True):
            self.copy(x, y)

    def finish(self) -> Call:
        """Return the whole as one call."""
        steps, (offsets, nbytes) = self._steps, self._lay_out()
        constants = {n: area for n, area in enumerate(self._areas) if isinstance(area, Buffer)}

        def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            areas = dict(enumerate(buffers)) | constants
            areas |= {area: workspace.at(offset) for area, offset in offsets.items()}
            for step, places in steps:
                *operands, room = (
                    x and (areas[x.area].at(x.offset) if x.offset else areas[x.area])
                    for x in places
                )
                step(stream, operands, room)

        return Call(run=run, workspace_bytes=nbytes, checks=self.checks)

    def _lay_out(self) -> tuple[dict[int, int], int]:
        """Return each temporary's offset, and their total. One may follow another of its size."""
        used = [dict.fromkeys(x.area for x in places if x) for _, places in self._steps]
        last_use = {area: step for step, areas in enumerate(used) for area in areas}
        free: defaultdict[int, list[int]] = defaultdict(list)
        offsets: dict[int, int] = {}
        end = 0
        for step, areas in enumerate(used):
            sizes = {area: size for area in areas if isinstance(size := self._areas[area], int)}
            for area, size in sizes.items():
                if area not in offsets:
                    offsets[area], end = (
                        (free[size].pop(), end) if free[size] else (end, end + size)
                    )
            for area, size in sizes.items():
                if last_use[area] == step:
                    free[size].append(offsets[area])
        return offsets, end


def part(x: Place, dtype: Any, index: int = 0) -> Place:
    """Return the view of some of each element's bytes as a type; the least significant is first."""
    dtype = np.dtype(dtype)
    strides = tuple(stride * (x.spec.dtype.itemsize // dtype.itemsize) for stride in x.spec.strides)
    whole = x._replace(spec=replace(x.spec, dtype=dtype))
    return whole.view(x.spec.shape, strides, index)


def _write(stream: Any, buffer: Buffer, number: np.generic) -> None:
    """Byte by byte, since a copy from the host may wait, and needs its source to stay."""
    for offset, byte in enumerate(number.tobytes()):
        stream.fill(buffer.at(offset), byte, 1)
