"""The work that entries are asked to do, and all that the core needs to know of its kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

from hal_core.contract._arrays import TOLERANCE, Array, is_float, np
from hal_core.contract.forms import CONTIGUOUS, WIDEN, Rewrite
from hal_core.contract.options import Options
from hal_core.contract.specs import TensorSpec


class Role(StrEnum):
    """What an operand is to its problem."""

    INPUT = "input"
    CONSTANT = "constant"
    """An input that often stays the same, such as weights, so its packed form may be kept."""
    INDEX = "index"
    """An integer input that says where to read or write, so it cannot hold just any value."""
    NUMBER = "number"
    """An input that is a NumberSpec."""
    OUTPUT = "output"


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One piece of work. A subclass is a frozen dataclass that gives `roles` and `reference`.

    A plugin never validates a problem: the operation that states it has. Its fields are the key
    under which tuning stores a winner, so they hold specs, numbers, texts, enums and tuples.
    """

    options: Options = field(default_factory=Options)

    decompose: ClassVar[Any] = None
    """`decompose(self, steps, *places)` solves it by other operations: see `Steps`."""
    version_1_hook: ClassVar[str | None] = None
    """The hook by which contract version 1 asks about this type."""

    @property
    def roles(self) -> Mapping[str, Role]:
        """The fields that hold operands, in the order of `run`'s buffers, with the outputs last."""
        raise NotImplementedError

    def reference(self, *inputs: Any) -> Array | tuple[Array, ...]:
        """Return the right output, or a tuple of several, given an array or None for each input.

        It judges every entry, so write it in plain NumPy, in float64 unless the result is exact.
        """
        raise NotImplementedError

    def tolerance(self, name: str) -> float:
        """Return the greatest `relative_error` of this output; of integers, their difference."""
        return TOLERANCE.get(getattr(self, name).dtype.name, 0.0)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        """Stages of rewrites, outermost first. The core tries at most one of each stage."""
        return WIDEN, CONTIGUOUS

    @property
    def step_options(self) -> Options:
        """The options by which entries are chosen for its steps."""
        return self.options

    @property
    def batched(self) -> tuple[str, ...]:
        """The operands whose first axis counts independent samples, so that it may be split.

        An output that is not among them is a sum over the samples.
        """
        return ()

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        """The ways to cut it if it is too large for every entry: each names its operands' axes."""
        return [dict.fromkeys(self.batched, 0)] if self.batched else []

    @property
    def packs_once(self) -> bool:
        """Its constant is packed once for many runs, so the cost of packing does not count."""
        return False

    @property
    def tunable(self) -> bool:
        """Its entries are worth timing."""
        return True

    def draw(self, name: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        """Return values of an input to tune with. By default an index is 0 throughout."""
        if is_float(getattr(self, name).dtype):
            return random.random(shape, np.float32) / 2 - 0.25  # Long sums must fit in float16.
        return random.integers(0, 1 if self.roles[name] is Role.INDEX else 4, shape)

    @property
    def label(self) -> str:
        """A few words for lists and messages."""
        return type(self).__name__.removesuffix("Problem").lower()

    @property
    def contract_version(self) -> int:
        """The oldest contract that has every feature which this problem uses."""
        return 1 if self.version_1_hook else 2

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        """The specs of `run`'s buffers, with None for one that is absent."""
        return tuple(getattr(self, name) for name in self.roles)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """The last of the operands, by their names."""
        return {n: getattr(self, n) for n, role in self.roles.items() if role is Role.OUTPUT}

    def with_operands(self, specs: Sequence[TensorSpec | None], **changes: Any) -> Self:
        """Return the problem with other specs for its operands, and other fields changed."""
        changes = dict(zip(self.roles, specs, strict=True)) | changes
        return replace(self, **changes)

    def solve(self, inputs: Sequence[Any]) -> tuple[Array, ...]:
        """Return `reference`'s outputs as a tuple, with NumPy's warnings off."""
        with np.errstate(all="ignore"):
            results = self.reference(*inputs)
        return results if isinstance(results, tuple) else (results,)
