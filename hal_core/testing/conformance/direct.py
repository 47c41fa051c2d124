"""Runs an entry exactly as the contract says that it is run, and watches all its memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hal_core.contract import Buffer, Entry, Problem, Run, pad_up
from hal_core.contract.reference import Array
from hal_core.discovery.registry import registry
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import require
from hal_core.testing.conformance.operands import GUARD_BYTES, Operand, poison
from hal_core.testing.conformance.rig import Rig

_SCRATCH_SLOT = 8
_MOST_GUARD_BYTES = 1 << 18


def offered_entries(rig: Rig, problem: Problem) -> list[Entry]:
    """Gather what the problem's options allow, from every plugin. A hook's error is let out."""
    found = [e for plugin in registry().plugins for e in plugin.entries(rig.context, problem)]
    names = [entry.name for entry in found]
    require(len(set(names)) == len(names), f"two entries share a name: {', '.join(names)}")
    options = problem.options
    return [
        entry
        for entry in found
        if (options.allow_tf32 or not entry.reduced_precision)
        and not (options.direct_only and entry.transform)
    ]


def check_guards(name: str, operand: Operand, before: Array, after: Array) -> None:
    """Fail if any byte of an output's allocation that is not one of its elements has changed."""
    restored = after.copy()
    operand.view(restored)[...] = operand.view(before)
    bits = f"u{operand.dtype.itemsize}"
    changed = np.flatnonzero(restored.view(bits) != before.view(bits))
    if changed.size:
        first = int(changed[0]) - operand.origin // operand.dtype.itemsize
        require(False, f"it wrote outside {name}: {changed.size} elements, from offset {first}")


def check_unchanged(name: str, before: Array, after: Array) -> None:
    """Fail if an input's allocation has changed."""
    same = np.array_equal(before.view(np.uint8), after.view(np.uint8))
    require(same, f"it changed its input {name}, or the memory round it")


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
        *inputs, (self.output_name, _) = case.operands.items()
        self.inputs = {
            name: _Placed(rig, operand, slot)
            for slot, (name, operand) in enumerate(inputs)
            if operand is not None
        }
        self.buffers = [self.inputs[name].buffer if one else None for name, one in inputs]
        if case.in_place:
            self.output = self.inputs.pop(case.in_place)
        else:
            self.output = _Placed(rig, case.output, len(inputs))
        self.buffers.append(self.output.buffer)

    def verify(self, entry: Entry, run: Run, pack: Run | None, *, repeat: bool) -> None:
        """Fail unless the entry is right, stays within its memory, and has its declared traits."""
        rig, buffers = self.rig, list(self.buffers)
        rig.hold((run, pack))
        for placed in self.inputs.values():
            placed.reset()
        scratches = []
        if entry.packing and pack:
            packed = _Scratch(rig, "packed weights", entry.packing.nbytes)
            scratches.append(packed)
            pack(rig.stream, (buffers[1], packed.buffer), None)
            rig.stream.flush()
            buffers[1] = packed.buffer
        workspace = None
        if entry.workspace_bytes:
            scratches.append(_Scratch(rig, "workspace", entry.workspace_bytes))
            workspace = scratches[-1].buffer

        self.output.reset()
        run(rig.stream, tuple(buffers), workspace)
        rig.stream.flush()
        first = self._result(entry, scratches)
        if not repeat:
            return
        if workspace is not None:
            rig.fill(workspace, 0x3C, entry.workspace_bytes)
        self.output.reset()
        self._run_captured(run, tuple(buffers), workspace)
        second = self._result(entry, scratches, "on its second run, ")
        require(
            not entry.deterministic or first.tobytes() == second.tobytes(),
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

    def _result(self, entry: Entry, scratches: list[_Scratch], when: str = "") -> Array:
        output = self.output.fetch()
        inputs = {name: placed.fetch() for name, placed in self.inputs.items()}
        self.rig.finish()
        result = self.case.output.view(output)
        try:
            for scratch in scratches:
                scratch.check_guards()
            check_guards(self.output_name, self.case.output, self.output.image, output)
            for name, after in inputs.items():
                check_unchanged(name, self.inputs[name].image, after)
            self.case.judge(result, reduced_precision=entry.reduced_precision)
        except AssertionError as error:
            raise type(error)(f"{when}{error}") from None
        return result
