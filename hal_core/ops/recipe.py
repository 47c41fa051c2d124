"""Entries made of other entries, with their temporaries carved out of the workspace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from hal_core.contract import (
    MAX_ALIGNMENT,
    Buffer,
    ElementwiseKind,
    ElementwiseProblem,
    Entry,
    Packing,
    Problem,
    Run,
    TensorSpec,
    dense_strides,
    pad_up,
)
from hal_core.contract.toolkit import merge_axes
from hal_core.runtime.dtypes import DType
from hal_core.runtime.layout import alignment_of, memory_order

Pick: TypeAlias = Callable[[Problem], Entry]
"""Returns the best entry for a small part of the work, or raises UnsupportedError."""

WEIGHTS = 1
_SCRATCH, _PACKED = -1, -2
_SPACING = 256


@dataclass(frozen=True)
class Place:
    """A view of one operand (by its number), of the scratch memory or of the packed weights."""

    area: int
    spec: TensorSpec
    offset: int = 0

    def view(self, shape: Sequence[int], strides: Sequence[int], elements: int = 0) -> Place:
        """Return another view, which starts that many elements further on."""
        nbytes = elements * self.spec.dtype.itemsize
        alignment = alignment_of(self.spec.alignment | nbytes)
        spec = replace(self.spec, shape=tuple(shape), strides=tuple(strides), alignment=alignment)
        return Place(self.area, spec, self.offset + nbytes)


@dataclass(frozen=True)
class _Call:
    build: Callable[[], Run]
    places: tuple[tuple[int, int] | None, ...]
    workspace: tuple[int, int] | None


def places_of(specs: Sequence[TensorSpec | None]) -> list[Place | None]:
    """Return a place for each operand that is present."""
    return [None if spec is None else Place(number, spec) for number, spec in enumerate(specs)]


def densified(
    spec: TensorSpec, order: Sequence[int] | None = None, dtype: DType | None = None
) -> TensorSpec:
    """Return the spec of a temporary of this shape, whose axes lie in `order` or else as before."""
    order = memory_order(spec.shape, spec.strides) if order is None else order
    return TensorSpec(
        shape=spec.shape,
        strides=dense_strides(spec.shape, order),
        dtype=spec.dtype if dtype is None else dtype,
        alignment=MAX_ALIGNMENT,
    )


class Recipe:
    """A list of calls. Those that only prepare the weights become the result's packing."""

    def __init__(self, pick: Pick) -> None:
        self._pick = pick
        self._calls: list[_Call] = []
        self._packing_calls: list[_Call] = []
        self._packing_keys: list[str | None] = []
        self._sizes = {_SCRATCH: 0, _PACKED: 0}
        self._inner_workspace = 0
        self._packed: Place | None = None

    def temporary(self, spec: TensorSpec, *, packed: bool = False) -> Place:
        """Reserve a dense temporary."""
        area = _PACKED if packed else _SCRATCH
        return Place(area, spec, self._reserve(area, spec.nbytes))

    def run(self, entry: Entry, places: Sequence[Place | None]) -> None:
        """Add an entry's call. Its weights are packed once, however often it is added."""
        places = list(places)
        weights = places[WEIGHTS]
        if entry.packing is not None and weights is not None:
            if self._packed is None:
                self._packed = Place(
                    _PACKED, weights.spec, self._reserve(_PACKED, entry.packing.nbytes)
                )
                self._add(entry.packing.build, [weights, self._packed], 0)
                self._packing_keys.append(entry.packing.key)
            places[WEIGHTS] = self._packed
        self._add(entry.build, places, entry.workspace_bytes)

    def elementwise(
        self, kind: ElementwiseKind, a: Place, b: Place | None, y: Place, **settings: Any
    ) -> None:
        """Add elementwise work on places of one shape."""
        specs = merge_axes([place.spec for place in (a, b, y) if place is not None])
        problem = ElementwiseProblem(
            kind=kind, a=specs[0], b=specs[1] if b else None, y=specs[-1], **settings
        )
        entry = self._pick(problem)
        self._add(entry.build, [a, b, y], entry.workspace_bytes)
        if y.area == _PACKED:
            self._packing_keys.append(repr((a, y)))

    def copy(self, source: Place, destination: Place) -> None:
        """Add a copy, which may change strides and type."""
        self.elementwise(ElementwiseKind.COPY, source, None, destination)

    def clear(self, place: Place) -> None:
        """Add the zeroing of a dense place."""
        nbytes = place.spec.nbytes

        def run(stream: Any, buffers: Sequence[Any], workspace: object) -> None:
            stream.fill(buffers[0], 0, nbytes)

        self._add(lambda: run, [place], 0)

    def run_staged(
        self, entry: Entry, given: Sequence[Place | None], wanted: Sequence[TensorSpec | None]
    ) -> None:
        """Add an entry's call, with copies for the operands that do not lie as it wants them."""
        places = list(given)
        for number, (place, spec) in enumerate(zip(given, wanted, strict=True)):
            if place is None or spec is None or place.spec == spec:
                continue
            is_input = number < len(given) - 1
            staged = places[number] = self.temporary(spec, packed=is_input and number == WEIGHTS)
            if is_input:
                self.copy(place, staged)
        self.run(entry, places)
        result, output = places[-1], given[-1]
        if result is not output and result is not None and output is not None:
            self.copy(result, output)

    def finish(self, inner: Entry, suffix: str | None = None) -> Entry:
        """Return the whole as one entry, with the rank and traits of its main part."""
        scratch = self._sizes[_SCRATCH]
        # The inner calls run one after another, so they share the space after the temporaries.
        calls = [
            replace(call, workspace=(_SCRATCH, scratch)) if call.workspace else call
            for call in self._calls
        ]
        packing = None
        if self._packing_calls:
            keys = self._packing_keys
            packing = Packing(
                nbytes=self._sizes[_PACKED],
                build=lambda: _link(self._packing_calls, {WEIGHTS: 0, _PACKED: 1}),
                key=None if None in keys else "|".join(map(str, keys)),
            )
        return replace(
            inner,
            name=f"{inner.name}+{suffix}" if suffix else inner.name,
            build=lambda: _link(calls, {_PACKED: WEIGHTS}),
            workspace_bytes=scratch + self._inner_workspace,
            packing=packing,
        )

    def _reserve(self, area: int, nbytes: int) -> int:
        offset = self._sizes[area]
        self._sizes[area] += pad_up(nbytes, _SPACING)
        return offset

    def _add(
        self, build: Callable[[], Run], places: Sequence[Place | None], workspace_bytes: int
    ) -> None:
        spots = tuple(None if place is None else (place.area, place.offset) for place in places)
        output = spots[-1]
        if output is not None and output[0] == _PACKED:
            # A packing gets no workspace, so it brings its own.
            room = (_PACKED, self._reserve(_PACKED, workspace_bytes)) if workspace_bytes else None
            self._packing_calls.append(_Call(build, spots, room))
        else:
            self._inner_workspace = max(self._inner_workspace, workspace_bytes)
            self._calls.append(_Call(build, spots, (_SCRATCH, 0) if workspace_bytes else None))


def _link(calls: Sequence[_Call], numbers: dict[int, int]) -> Run:
    """Build the calls. `numbers` says which buffer an area is, where that is not its own number."""
    runs: dict[Callable[[], Run], Run] = {}
    linked = []
    for call in calls:
        if call.build not in runs:
            runs[call.build] = call.build()
        spots = [
            None if spot is None else (numbers.get(spot[0], spot[0]), spot[1])
            for spot in (*call.places, call.workspace)
        ]
        linked.append((runs[call.build], spots))

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        areas = (*buffers, workspace)  # The scratch area is number -1.
        for inner, spots in linked:
            found = [
                None if spot is None else areas[spot[0]].at(spot[1]) if spot[1] else areas[spot[0]]
                for spot in spots
            ]
            inner_workspace = found.pop()
            inner(stream, found, inner_workspace)

    return run


def packing_each_time(entry: Entry) -> Entry:
    """Return an entry that packs its weights into its workspace on every run."""
    packing = entry.packing
    if packing is None:
        return entry
    packed_bytes = pad_up(packing.nbytes, _SPACING)

    def build() -> Run:
        pack, inner = packing.build(), entry.build()

        def run(stream: Any, buffers: Sequence[Any], workspace: Buffer) -> None:
            pack(stream, (buffers[WEIGHTS], workspace), None)
            rest = workspace.at(packed_bytes) if entry.workspace_bytes else None
            inner(stream, (buffers[0], workspace, *buffers[2:]), rest)

        return run

    workspace_bytes = packed_bytes + entry.workspace_bytes
    return replace(entry, build=build, workspace_bytes=workspace_bytes, packing=None)
