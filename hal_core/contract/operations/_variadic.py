"""Problems and operations with any number of operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import NumberSpec, TensorSpec


def input_names(count: int) -> tuple[str, ...]:
    """Return the names of that many inputs."""
    return tuple(f"x{number}" for number in range(count))


@dataclass(frozen=True, kw_only=True)
class VariadicProblem(Problem):
    """Its buffers are those of `inputs` and then of `results`, which are called x0... and y0..."""

    inputs: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]

    @cached_property
    def roles(self) -> Mapping[str, Role]:
        kinds = (Role.NUMBER if isinstance(x, NumberSpec) else Role.INPUT for x in self.inputs)
        outputs = {f"y{number}": Role.OUTPUT for number in range(len(self.results))}
        return dict(zip(input_names(len(self.inputs)), kinds, strict=True)) | outputs

    @property
    def tunable(self) -> bool:
        return False  # Random data would overflow some, and they are bound by memory anyway.

    def _first_axes(self, count: int) -> list[Mapping[str, int]]:
        """Return `divisible` for that many axes, which all operands but the numbers have."""
        names = [name for name, role in self.roles.items() if role is not Role.NUMBER]
        return [dict.fromkeys(names, axis) for axis in range(count)]

    def with_operands(self, specs: Sequence[Any], **changes: Any) -> Self:
        count = len(self.inputs)
        return replace(self, inputs=tuple(specs[:count]), results=tuple(specs[count:]), **changes)

    def __getattr__(self, name: str) -> TensorSpec:
        if name[0] not in "xy" or not name[1:].isdigit():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return (self.inputs if name[0] == "x" else self.results)[int(name[1:])]
