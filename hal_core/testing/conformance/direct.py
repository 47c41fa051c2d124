"""Runs an entry exactly as the contract says that it is run, and watches all its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from hal_core.contract import Buffer, Entry, Problem, Run, UnsupportedError, pad_up
from hal_core.contract.entries import undeferred
from hal_core.contract.reference import Array
from hal_core.discovery.registry import registry
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import require
from hal_core.testing.conformance.operands import GUARD_BYTES, Number, Operand, poison
from hal_core.testing.conformance.rig import Rig

_SCRATCH_SLOT = 14
_MOST_GUARD_BYTES = 1 << 18


def offered_entries(rig: Rig, problem: Problem) -> list[Entry]:
    """Gather what the problem's options allow, from every plugin. A hook's error is let out."""
    found: list[Entry] = []
    for plugin in registry().plugins:
        with contextlib.suppress(UnsupportedError):
            found += undeferred(plugin.entries(rig.context, problem))
    names = [entry.name for entry in found]
    require(len(set(names)) == len(names), f"two entries share a name: {', '.join(names)}")
    options = problem.options
    return [
        entry
        for entry in found
        if (options.allow_tf32 or not entry.reduced_precision)
        and not (options.direct_only and entry.transform)
    ]


def check_memory(
    case: Case, before: dict[str, Array], after: dict[str, Array], reduced_precision: bool
) -> None:
    """Fail unless the outputs are right, and all else in the operands' allocations is unchanged."""
    for name, output in case.outputs.items():
        check_guards(name, output, before[name], after[name])
    for name in before.keys() - case.outputs.keys():
        same = np.array_equal(before[name].view(np.uint8), after[name].view(np.uint8))
        require(same, f"it changed its input {name}, or the memory round it")
    for name, output in case.outputs.items():
        case.judge(name, output.view(after[name]), reduced_precision=reduced_precision)


def check_guards(name: str, operand: Operand, before: Array, after: Array) -> None:
    restored = after.copy()
    operand.view(restored)[...] = operand.view(before)
    bits = f"u{operand.dtype.itemsize}"
    changed = np.flatnonzero(restored.view(bits) != before.view(bits))
    if changed.size:
        first = int(changed[0]) - operand.origin // operand.dtype.itemsize
        require(False, f"it wrote outside {name}: {changed.size} elements, from offset {first}")


class _Placed:
    """An operand on the device."""

    def __init__(self, rig: Rig, operand: Operand, slot: int) -> None:
        self.rig = rig
        self.operand = operand
        self.image = operand.image(slot)
        self.base = rig.allocate(operand.device_bytes)
        self.buffer = self.base.at(operand.origin)
        if operand.stretch and operand.stretch.stride is None:
            rig.fill(self.base, 0, operand.device_bytes)

    def reset(self) -> None:
        for place, first, end in self.operand.pieces:
            self.rig.upload(self.base.at(place), self.image.view(np.uint8)[first:end])

    def fetch(self) -> Array:
        """Queue a copy of the allocation to the host."""
        found = np.zeros_like(self.image)
        for place, first, end in self.operand.pieces:
            self.rig.download(found.view(np.uint8)[first:end], self.base.at(place))
        return found


class _Scratch:
    """Memory of an exact size between guards, which only an entry can make sense of."""

    def __init__(self, rig: Rig, name: str, nbytes: int) -> None:
        self.rig = rig
        self.name = name
        self.nbytes = nbytes
        # Wide enough that a size which is out by a factor spoils the guard and not the heap.
        wanted = min(max(GUARD_BYTES, 2 * nbytes), _MOST_GUARD_BYTES)
        self.guard = poison(pad_up(wanted, rig.context.alignment), _SCRATCH_SLOT)
        base = rig.allocate(nbytes + 2 * self.guard.size)
        self.buffer = base.at(self.guard.size)
        self.ends = {"before": base, "past": self.buffer.at(nbytes)}
        for end in self.ends.values():
            rig.upload(end, self.guard)
        rig.fill(self.buffer, 0xFF, nbytes)

    def check_guards(self) -> None:
        for side, end in self.ends.items():
            require(
                np.array_equal(self.rig.read(end, self.guard.size), self.guard),
                f"it wrote {side} the {self.nbytes} bytes that it asked for as its {self.name}",
            )


class DirectTrial:
    """A case on the device, ready for one entry after another."""

    def __init__(self, rig: Rig, case: Case) -> None:
        self.rig = rig
        self.case = case
        first = next(iter(case.outputs))
        placed = {
            name: _Placed(rig, operand, slot)
            for slot, (name, operand) in enumerate(case.operands.items())
            if operand and not isinstance(operand, Number) and not (case.in_place and name == first)
        }
        self.outputs = {n: placed[case.in_place or n if n == first else n] for n in case.outputs}
        self.inputs = {n: one for n, one in placed.items() if one not in self.outputs.values()}
        placed |= self.outputs
        buffers = {name: one.buffer for name, one in placed.items()}
        buffers |= {
            n: Buffer(handle=x.scalar) for n, x in case.operands.items() if isinstance(x, Number)
        }
        self.buffers = list(map(buffers.get, case.operands))

    def verify(self, entry: Entry, run: Run, pack: Run | None, *, repeat: bool) -> None:
        """Fail unless the entry is right, stays within its memory, and has its declared traits."""
        rig, buffers = self.rig, list(self.buffers)
        rig.hold((run, pack))
        for placed in (*self.inputs.values(), *self.outputs.values()):
            placed.reset()
        scratches = []
        if entry.packing and pack:
            packed = _Scratch(rig, "packed weights", entry.packing.nbytes)
            scratches.append(packed)
            pack(rig.stream, (buffers[entry.packing.operand], packed.buffer), None)
            rig.stream.flush()
            buffers[entry.packing.operand] = packed.buffer
        workspace = None
        if entry.workspace_bytes:
            scratches.append(_Scratch(rig, "workspace", entry.workspace_bytes))
            workspace = scratches[-1].buffer

        run(rig.stream, tuple(buffers), workspace)
        rig.stream.flush()
        first = self._result(entry, scratches)
        if not repeat:
            return
        if workspace is not None:
            rig.fill(workspace, 0x3C, entry.workspace_bytes)
        for placed in self.outputs.values():
            placed.reset()
        self._run_captured(run, tuple(buffers), workspace)
        second = self._result(entry, scratches, "on its second run, ")
        require(
            not entry.deterministic or first == second,
            "it is declared deterministic, but two runs gave different bits",
        )

    def _run_captured(
        self, run: Run, buffers: Sequence[Buffer | None], workspace: Buffer | None
    ) -> None:
        """Run it from a graph where the backend has them, since every entry must allow that."""
        stream, spare = self.rig.stream, self.rig.capture_stream
        graph = spare.capture(lambda: run(spare, buffers, workspace))
        if graph is None:
            run(stream, buffers, workspace)
        else:
            self.rig.hold(graph)
            graph.launch(stream)
        stream.flush()

    def _result(self, entry: Entry, scratches: list[_Scratch], when: str = "") -> list[bytes]:
        placed = self.inputs | self.outputs
        after = {name: one.fetch() for name, one in placed.items()}
        self.rig.finish()
        try:
            for scratch in scratches:
                scratch.check_guards()
            before = {name: one.image for name, one in placed.items()}
            check_memory(self.case, before, after, entry.reduced_precision)
        except AssertionError as error:
            raise type(error)(f"{when}{error}") from None
        return [after[name].tobytes() for name in self.outputs]
