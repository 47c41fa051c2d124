"""What maps, reductions and scans share: an expression, its operands, and teams of threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hal_core.contract import Entry, Expression, NumberSpec, TensorSpec, ceil_div, pad_up
from hal_core.contract.toolkit.rendering import Spelling, render
from hal_cuda.entries.kernel import (
    WIDEST_ACCESS,
    Kernel,
    allows_vectors,
    build_in_turn,
    divisors,
    power_of_two,
    walk,
)

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

THREADS = 256

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SPELLING = Spelling(
    types={name: name for name in ("bool", "float32", "float64", *_INTEGERS)},
    infinity="infinity()",
    nan="__uint_as_float(0x7fc00000)",
    functions={("rsqrt", "float32"): "rsqrtf({})"},
)
_FOR_HALVES = replace(
    SPELLING, functions={**SPELLING.functions, ("gelu", "float32"): "gelu_for_halves({})"}
)
_WARP = 32
_THREADS_TO_FILL = 2048  # for each multiprocessor
_BLOCKS_ENOUGH = 2  # for each too: beyond that, a second launch costs more than it gains
_TERMS_EACH = 8


def stored_as(spec: TensorSpec) -> str:
    """Return a kernel's name for an operand's elements."""
    return "uint8" if spec.dtype.kind == "b" else str(spec.dtype.name)


class Vectors:
    """Operands of one shape, or numbers, with one axis cut into vectors.

    The width of a vector follows from the types alone, so that all lengths and alignments share
    one kernel. Only the operands that are `moved` are accessed by vectors.
    """

    def __init__(
        self,
        operands: Sequence[TensorSpec],
        axis: int,
        *,
        moved: int | None = None,
        most: int = WIDEST_ACCESS,
        may_spread: bool = True,
    ) -> None:
        shape = next(spec.shape for spec in operands if not isinstance(spec, NumberSpec))
        self._operands = operands
        self._strides = [list(spec.strides or [0] * len(shape)) for spec in operands]
        self._steps = [strides[axis] for strides in self._strides]
        stepping = [spec for spec, step in zip(operands[:moved], self._steps, strict=False) if step]
        widest = max((spec.dtype.itemsize for spec in stepping), default=4)
        self.width = min(WIDEST_ACCESS // widest, most)
        is_packed = all(_allows_whole(spec, axis, self.width) for spec in stepping)
        self.access_bytes = widest * (self.width if is_packed else 1)
        self.shape = list(shape)
        """With the number of vectors in place of the axis's length."""
        self.shape[axis] = ceil_div(shape[axis], self.width)
        pitch, gap = (self.width, 1) if is_packed or not may_spread else (1, self.shape[axis])
        for strides in self._strides:
            strides[axis] *= pitch
        self.line = [shape[axis], pitch, gap, is_packed, self._steps]
        """The `Line` of expression.cuh."""

    def walk(self, axes: slice = slice(None)) -> list[Any]:
        """Return the `Walk` over some axes."""
        return walk(self.shape[axes], [strides[axes] for strides in self._strides])

    def settings(self, expression: Expression) -> dict[str, object]:
        """Return the macros that expression.cuh needs. The last operands are the results."""
        count = len(self._operands) - len(expression.results)
        results = self._operands[count:]
        spelling = _FOR_HALVES if all(y.dtype.itemsize == 2 for y in results) else SPELLING
        lines, names = render(expression, spelling, "x{}.get(i)".format, "position(line, i)")
        types = [expression.nodes[number].dtype for number in expression.results]
        inputs = []
        for n, (x, step) in enumerate(zip(self._operands[:count], self._steps, strict=False)):
            mode = "number" if isinstance(x, NumberSpec) else "stepping" if step else "constant"
            inputs.append(f"DO({n}, {stored_as(x)}, {mode})")
        return {
            "OPERANDS": len(self._operands),
            "INPUT_COUNT": count,
            "VECTOR": self.width,
            "INPUTS(DO)": " ".join(inputs),
            "RESULTS(DO)": " ".join(
                f"DO({n}, {stored_as(y)}, {types[n]}, {names[n]})" for n, y in enumerate(results)
            ),
            "EXPRESSION": " ".join(lines),
            "VALUE_TYPE": types[0],
        }


class Team(NamedTuple):
    """The `Team` of team.cuh."""

    items: int
    terms: int
    share: int
    shares: int
    width: int
    lanes: int
    blocks: int

    def sizes(self) -> list[Any]:
        """Return it as a kernel takes it."""
        return [*self[:4], *divisors(self[4:])]


def team_for(
    context: CudaContext, items: int, terms: int, *, across: bool, may_split: bool = True
) -> Team:
    """Share out the terms. With `across`, neighbours in memory are items, and else terms."""
    wanted = context.multiprocessors * _THREADS_TO_FILL
    width = min(power_of_two(items), _WARP) if across else 1
    # Fewer than 8 lanes would read less than a cache line together.
    least = 1 if across else max(terms // _TERMS_EACH, 8)
    lanes = min(power_of_two(min(max(wanted // items, least), terms)), THREADS // width)
    blocks = ceil_div(items, THREADS // lanes)
    shares = 1
    if may_split and blocks < _BLOCKS_ENOUGH * context.multiprocessors:
        each = _TERMS_EACH * (2 if across else 1)
        shares = min(wanted // THREADS // blocks, terms // (lanes * each))
    share = pad_up(ceil_div(terms, max(shares, 1)), lanes)
    return Team(items, terms, share, ceil_div(terms, share), width, lanes, blocks)


def split_or_whole(
    context: CudaContext, name: str, describe: Callable[[bool], tuple[list[Kernel], int]]
) -> Iterator[Entry]:
    """Offer the launches that `describe` gives with and without leave to split, if they differ."""
    for suffix, rank, may_split in (("_split", 50, True), ("", 40, False)):
        kernels, nbytes = describe(may_split)
        if nbytes or not may_split:
            build = partial(build_in_turn, context, kernels)
            yield Entry(name=name + suffix, rank=rank, workspace_bytes=nbytes, build=build)


def runs_across(inputs: Sequence[TensorSpec], kept_axis: int) -> bool:
    """Say whether the largest input's elements are closer along a kept axis than along its last."""
    x = max(
        (spec for spec in inputs if not isinstance(spec, NumberSpec)),
        key=lambda spec: spec.extent[1] - spec.extent[0],
    )
    is_closer = 0 < abs(x.strides[kept_axis]) < abs(x.strides[-1])
    return x.shape[kept_axis] > 1 and (is_closer or x.shape[-1] == 1)


def _allows_whole(spec: TensorSpec, axis: int, width: int) -> bool:
    """The last vector of a line may be incomplete: the kernels take its elements one by one."""
    shape = list(spec.shape)
    shape[axis] = width
    return allows_vectors(replace(spec, shape=tuple(shape)), axis, width)
