"""Entries made of other entries, with their temporaries carved out of the workspace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hal_core import contract
from hal_core.contract import (
    Buffer,
    Call,
    Entry,
    Form,
    NumberSpec,
    Operation,
    Packing,
    Place,
    Problem,
    Role,
    Run,
    TensorSpec,
)
from hal_core.contract.forms import Specs
from hal_core.discovery.operations import find_operation

Pick: TypeAlias = Callable[[Form], Entry]
"""Returns the best entry for a part of the work, or raises UnsupportedError."""

_SCRATCH, _PACKED, _NUMBER = -1, -2, -3
_SPACING = 256


class _Part(NamedTuple):
    entry: Entry
    places: Sequence[Place | None]
    workspace: tuple[int, int] | None


def constant_of(problem: Problem | None) -> int | None:
    """Return the number of the operand whose packed form may be kept between runs."""
    roles = list(problem.roles.values()) if problem else []
    return roles.index(Role.CONSTANT) if Role.CONSTANT in roles else None


def compose(form: Form, entry: Entry | None, pick: Pick) -> Entry:
    """Turn an entry for a form's problem into one for the operands that it is `given`.

    A form without a problem needs no entry, and its name becomes the result's.
    """
    whole = entry or Entry(name="core", build=lambda: _link([], {}), rank=contract.DECOMPOSED)
    if form.name:
        whole = replace(whole, name=f"{whole.name}{'+' if entry else ':'}{form.name}")
    if form.steps is None and tuple(form.staged or form.given) == tuple(form.given):
        return whole
    composition = Composition(whole, form.problem, pick)
    places = [Place(number, spec) if spec else None for number, spec in enumerate(form.given)]
    if form.steps is None:
        composition.solve(places, form.staged)
    else:
        form.steps(composition, *places)
    return composition.finish()


class Composition:
    """The contract's Steps. Parts that only prepare the constant become the result's packing."""

    def __init__(self, main: Entry, problem: Problem | None, pick: Pick) -> None:
        self._main = main
        self._main_packing_each_time = packing_each_time(main)
        self._constant = constant_of(problem)
        self._outputs = len(problem.outputs) if problem else 0
        self._pick = pick
        self._parts: list[_Part] = []
        self._packing_parts: list[_Part] = []
        self._packing_keys: list[str | None] = []
        self._sizes = {_SCRATCH: 0, _PACKED: 0}
        self._packed: dict[Place, Place] = {}

    def call(self, operation: str, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
        found = find_operation(operation)
        return self._call(found, *found.bind(args, keywords), out)

    def map(self, function: Any, *operands: Any, out: Any = None, dtype: Any = None) -> Any:
        from hal_core.contract.operations.map import map_operation

        parameters = {"function": function, "dtype": dtype}
        return self._call(map_operation(len(operands)), _places(operands, out), parameters, out)

    def reduce(self, kind: str, function: Any, *operands: Any, axis: Any, out: Any = None) -> Any:
        from hal_core.contract.operations.reduce import reduce_operation

        parameters = {"kind": kind, "function": function, "axis": axis}
        return self._call(reduce_operation(len(operands)), _places(operands, out), parameters, out)

    def _call(self, found: Operation, inputs: Sequence[Any], parameters: Any, out: Any) -> Any:
        outs = [out] if isinstance(out, Place) else list(out or ())
        call = Call(found.name, [place.spec for place in outs])
        form = found.state(call, [place and place.spec for place in inputs], parameters)
        outs = outs or [self.temporary(spec) for spec in call.outputs]
        if form.given:
            self._add(self._pick(form), [*inputs, *outs], repr((found.name, inputs, outs)))
        return outs[0] if len(outs) == 1 else tuple(outs)

    def temporary(self, spec: TensorSpec, area: int = _SCRATCH) -> Place:
        return Place(area, spec, self._reserve(area, spec.nbytes))

    def clear(self, place: Place) -> None:
        def run(stream: Any, buffers: Sequence[Any], workspace: object) -> None:
            stream.fill(buffers[0], 0, nbytes)

        nbytes = place.spec.nbytes
        self._add(Entry(name="core:fill", build=lambda: run), [place])

    def store(self, number: Place) -> Place:
        def run(stream: Any, buffers: Sequence[Any], workspace: object) -> None:
            for offset, byte in enumerate(buffers[0].handle.tobytes()):
                stream.fill(buffers[1].at(offset), byte, 1)

        spec = TensorSpec(shape=(), strides=(), dtype=number.spec.dtype, alignment=1)
        place = self.temporary(spec.densified())
        self._add(Entry(name="core:fill", build=lambda: run), [number, place])
        return place

    def solve(self, places: Sequence[Place | None], staged: Specs = ()) -> None:
        inner, copies_back = list(places), []
        for number, (place, spec) in enumerate(zip(places, staged, strict=False)):
            if place is None or spec is None or place.spec == spec:
                continue
            area = _PACKED if place.area == self._constant else _SCRATCH
            copy = inner[number] = self.temporary(spec, area)
            if number < len(places) - self._outputs:
                self.call("copy", place, out=copy)
            else:
                copies_back.append((copy, place))
        self._add_main(inner)
        for copy, place in copies_back:
            self.call("copy", copy, out=place)

    def solve_alone(self, places: Sequence[Place | None], other: Problem | None) -> None:
        """Add the form's own problem or another, with no packing that is kept or shared."""
        form = other and Form(other, other.operands, other.operands)
        entry = packing_each_time(self._pick(form)) if form else self._main_packing_each_time
        self._add(entry, places)

    def finish(self) -> Entry:
        """Return the whole as one entry, with the rank of its main part."""
        scratch, constant, keys = self._sizes[_SCRATCH], self._constant, self._packing_keys
        # The parts run one after another, so they share the space after the temporaries.
        parts = [
            p._replace(workspace=(_SCRATCH, scratch)) if p.workspace else p for p in self._parts
        ]
        entries = [part.entry for part in parts]
        packing = None
        if self._packing_parts and constant is not None:
            if any(place and place.area == constant for part in parts for place in part.places):
                raise contract.UnsupportedError("it reads its constant both packed and as it is")
            packing = Packing(
                nbytes=self._sizes[_PACKED],
                build=lambda: _link(self._packing_parts, {constant: 0, _PACKED: 1}),
                key=None if None in keys else "|".join(map(str, keys)),
                operand=constant,
            )
        return replace(
            self._main,
            build=lambda: _link(parts, {_PACKED: constant or 0}),
            workspace_bytes=scratch + max((e.workspace_bytes for e in entries), default=0),
            packing=packing,
            deterministic=all(entry.deterministic for entry in entries),
            reduced_precision=any(entry.reduced_precision for entry in entries),
            transform=any(entry.transform for entry in entries),
        )

    def _add_main(self, places: list[Place | None]) -> None:
        """Its constant is packed once, however often it is added."""
        entry, packing = self._main, self._main.packing
        source = packing and places[packing.operand]
        if packing and source and source.area in (self._constant, _PACKED):
            if source not in self._packed:
                packed = Place(_PACKED, source.spec, self._reserve(_PACKED, packing.nbytes))
                self._add(Entry(name="pack", build=packing.build), [source, packed], packing.key)
                self._packed[source] = packed
            places[packing.operand] = self._packed[source]
        else:
            entry = self._main_packing_each_time
        self._add(entry, places)

    def _reserve(self, area: int, nbytes: int) -> int:
        offset = self._sizes[area]
        self._sizes[area] += contract.pad_up(nbytes, _SPACING)
        return offset

    def _add(self, entry: Entry, places: Sequence[Place | None], key: str | None = None) -> None:
        nbytes = entry.workspace_bytes
        if places[-1] and places[-1].area == _PACKED:
            # A packing gets no workspace, so it brings its own.
            room = (_PACKED, self._reserve(_PACKED, nbytes)) if nbytes else None
            self._packing_parts.append(_Part(entry, places, room))
            self._packing_keys.append(key)
        else:
            self._parts.append(_Part(entry, places, (_SCRATCH, 0) if nbytes else None))


def _places(operands: Sequence[Any], out: Any) -> list[Place]:
    """Give numbers places. A Python float is float32 unless float64 data is at hand."""
    places = [place for place in (*operands, out) if isinstance(place, Place)]
    real = np.float64 if any(place.spec.dtype == np.float64 for place in places) else np.float32

    def place_of(number: Any) -> Place:
        value = real(number) if type(number) is float else np.asarray(number)[()]
        return Place(_NUMBER, NumberSpec(dtype=value.dtype), number=value)

    return [operand if isinstance(operand, Place) else place_of(operand) for operand in operands]


def _link(parts: Sequence[_Part], numbers: dict[int, int]) -> Run:
    """Build the parts. `numbers` says which buffer an area is, where that is not its own number."""
    runs = {build: build() for build in dict.fromkeys(part.entry.build for part in parts)}
    linked = []
    constants: list[Buffer] = []
    for entry, places, workspace in parts:
        spots = [*(place and (place.area, place.offset) for place in places), workspace]
        # Numbers are further areas, after the buffers' own.
        for number, place in enumerate(places):
            if place and place.area == _NUMBER:
                constants.insert(0, Buffer(handle=place.number))
                spots[number] = _NUMBER + 1 - len(constants), 0
        linked.append((runs[entry.build], [s and (numbers.get(s[0], s[0]), s[1]) for s in spots]))

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        areas: Any = (*buffers, *constants, None, workspace)  # Negative numbers count from the end.
        for inner, spots in linked:
            found = [
                None if spot is None else areas[spot[0]].at(spot[1]) if spot[1] else areas[spot[0]]
                for spot in spots
            ]
            inner_workspace = found.pop()
            inner(stream, found, inner_workspace)

    return run


def packing_each_time(entry: Entry) -> Entry:
    """Return an entry that packs its input into its workspace on every run."""
    packing = entry.packing
    if packing is None:
        return entry
    packed_bytes, number = contract.pad_up(packing.nbytes, _SPACING), packing.operand

    def build() -> Run:
        pack, inner = packing.build(), entry.build()

        def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            pack(stream, (buffers[number], workspace), None)
            rest = workspace.at(packed_bytes) if entry.workspace_bytes else None
            inner(stream, (*buffers[:number], workspace, *buffers[number + 1 :]), rest)

        return run

    workspace_bytes = packed_bytes + entry.workspace_bytes
    return replace(entry, build=build, workspace_bytes=workspace_bytes, packing=None)
