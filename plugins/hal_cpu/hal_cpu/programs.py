"""A program is the steps of one operation, or of a whole graph, as the scheduler reads them."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hal_core.contract import Buffer, NativeGraph
from hal_cpu.jit.builder import flatten
from hal_cpu.kernels.layout import OPERANDS

if TYPE_CHECKING:
    from hal_cpu.jit.linker import MachineCode


class Place(NamedTuple):
    """An operand of a step: a byte offset from one of the addresses that a run is given."""

    source: int
    offset: int = 0

    def at(self, nbytes: int) -> Place:
        """Return the place that many bytes further on."""
        return Place(self.source, self.offset + nbytes)


NOWHERE = Place(0)
"""Address 0, so an offset from it is absolute."""
WORKSPACE = Place(1)
BUFFERS = tuple(Place(2 + index) for index in range(5))
"""The buffers of a run, in the order of the problem's operands."""

_HEAD = 5  # The words of a step that come before its operands.
_NO_ADDRESSES = bytes(8)
_PACKERS = [struct.Struct(f"{2 + count}Q").pack for count in range(len(BUFFERS) + 1)]


class Step(NamedTuple):
    """One task, on tiles that may run in any order. Steps run one after another."""

    task: int
    tiles: int = 1
    operands: tuple[Place, ...] = ()
    parameters: int = 0
    gate: tuple[int, int] = (0, 0)
    """A queue, and how many of its submissions must end first."""
    owners: tuple[object, ...] = ()
    """What keeps the task's code and parameters alive."""


def kernel_step(
    code: MachineCode,
    parameters: Sequence[Any],
    tiles: int,
    operands: Sequence[Place],
    owners: Sequence[object] = (),
) -> Step:
    """Return the step that runs a kernel with a record of parameters."""
    words = array("q", flatten(parameters))
    address = words.buffer_info()[0]
    return Step(code.address, tiles, tuple(operands), address, owners=(code, words, *owners))


class Program(NativeGraph):
    """Steps that are submitted as one. `run` is what an entry's `build` returns."""

    def __init__(self, steps: Sequence[Step], *, cooperative: bool = False) -> None:
        self.steps = [step for step in steps if step.tiles]
        self.cooperative = cooperative
        """The tiles of some step wait for each other."""
        self.alone = all(step.tiles == 1 for step in self.steps)
        """No second thread could help."""
        words = [len(self.steps)]
        for step in self.steps:
            operands = (*step.operands, *[NOWHERE] * (OPERANDS - len(step.operands)))
            words += (step.task, step.parameters, step.tiles, *step.gate)
            words += (place.offset for place in operands)
            words += (place.source for place in operands)
        self.words = array("q", words).tobytes()

    def run(self, stream: Any, buffers: Sequence[Any], workspace: Buffer | None) -> None:
        """Queue the steps on these buffers."""
        addresses = [buffer.address if buffer else 0 for buffer in buffers]
        scratch = workspace.address if workspace else 0
        stream.submit(self, _PACKERS[len(addresses)](0, scratch, *addresses))

    def launch(self, stream: Any) -> None:
        """Queue steps whose operands are all absolute."""
        if self.steps:
            stream.submit(self, _NO_ADDRESSES)

    @classmethod
    def joined(cls, runs: Sequence[tuple[Program, bytes]]) -> Program:
        """Return the program of these runs, each on its addresses, with absolute operands."""
        whole = cls((), cooperative=any(program.cooperative for program, _ in runs))
        whole.steps = [step for program, _ in runs for step in program.steps]
        whole.alone = all(program.alone for program, _ in runs)
        words = array("q", [len(whole.steps)])
        for program, addresses in runs:
            bases, own = array("q", addresses), array("q", program.words[8:])
            for number, step in enumerate(program.steps):
                first = number * (_HEAD + 2 * OPERANDS) + _HEAD
                for place, (source, _) in enumerate(step.operands, first):
                    own[place] += bases[source]
                    own[place + OPERANDS] = NOWHERE.source
            words += own
        whole.words = words.tobytes()
        return whole
