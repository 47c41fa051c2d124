"""Solving one problem by way of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from hal_core.contract._arrays import as_dtype, is_half
from hal_core.contract.specs import MAX_ALIGNMENT, TensorSpec, alignment_of

if TYPE_CHECKING:
    from hal_core.contract.problem import Problem

Specs: TypeAlias = Sequence[TensorSpec | None]


class Place(NamedTuple):
    """A view of an operand or of a temporary, while steps are listed. It holds no data."""

    area: int
    """The core's number for the memory that it lies in."""
    spec: TensorSpec
    offset: int = 0
    """In bytes."""
    number: Any = None
    """The value, if the steps themselves have given a number."""

    def reshaped(self, *shape: int) -> Place:
        """Return the view of the same elements in another shape, which its strides must allow."""
        return self._replace(spec=self.spec.reshaped(shape))

    def along(self, axis: int, start: int, size: int) -> Place:
        """Return the view of a run of one axis."""
        spec = self.spec
        shape = (*spec.shape[:axis], size, *spec.shape[axis + 1 :])
        return self.view(shape, spec.strides, start * spec.strides[axis])

    def view(self, shape: Sequence[int], strides: Sequence[int], elements: int = 0) -> Place:
        """Return another view of the memory, which starts that many elements further on."""
        nbytes = elements * self.spec.dtype.itemsize
        alignment = alignment_of(self.spec.alignment | nbytes)
        spec = replace(self.spec, shape=tuple(shape), strides=tuple(strides), alignment=alignment)
        return Place(self.area, spec, self.offset + nbytes)


class Steps(Protocol):
    """The list of calls that a decomposition or an easier form adds to, when a plan is made.

    The core makes one entry of them, with the temporaries in its workspace.
    """

    def call(self, operation: str, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
        """Add the operation of this name, with places for tensors.

        Return the place of its output, or a tuple of several: `out`, or else new temporaries.
        """

    def map(self, function: Any, *operands: Any, out: Any = None, dtype: Any = None) -> Any:
        """Add `function` of each element of places that broadcast, and of numbers.

        It gets a `Value` for each operand, and returns one or several. So does this, as places.
        """

    def reduce(self, kind: str, function: Any, *operands: Any, axis: Any, out: Any = None) -> Place:
        """Add a reduction of such a function, or with None of one place. It keeps the axes."""

    def temporary(self, spec: TensorSpec) -> Place:
        """Reserve memory for a spec from `TensorSpec.densified`."""

    def clear(self, place: Place) -> None:
        """Add the zeroing of a dense place."""

    def store(self, number: Place) -> Place:
        """Add the writing of a number operand to a temporary without axes, and return that."""

    def solve(self, places: Sequence[Place | None], staged: Specs = ()) -> None:
        """Add a form's own problem, with a copy of each place that does not lie as `staged`."""


@dataclass(frozen=True)
class Form:
    """The problem that stands for a call or for a harder problem, and how operands reach it."""

    problem: Problem | None
    """None if the outputs are empty, or if `steps` do all the work."""
    staged: Specs = ()
    """How each operand must lie. The core copies those that differ. The problem's own specs may
    be other views of the same memory."""
    given: Specs = ()
    """Views of the operands that have the shapes of `staged`, if they themselves do not."""
    steps: Callable[..., None] | None = None
    """`steps(steps, *places)` lists the work, where copies are not enough."""
    name: str = ""
    """What an easier form adds to its entry's name, after a `+`."""


class Rewrite(NamedTuple):
    """One way to make a problem easier."""

    cost: float
    """About the passes over memory that it adds. It orders the search. If it is infinite, the form
    is tried only where nothing else is on offer."""
    apply: Callable[[Any], Form | None]
    """Returns the easier form of a problem, or None if it would change nothing."""


def restaged(problem: Problem, name: str, staged: Specs) -> Form | None:
    """Return the form in which the operands lie otherwise, or None if they already do."""
    if tuple(staged) == problem.operands:
        return None
    return Form(problem.with_operands(staged), staged, name=name)


def layouts(**orders: Callable[[int], Sequence[int]]) -> list[Rewrite]:
    """Return the rewrites into these dense layouts, each of which orders any number of axes."""

    def laid_out(problem: Problem, name: str, alignment: int) -> Form | None:
        def wanted(spec: TensorSpec) -> TensorSpec:
            order = orders[name](spec.ndim) if spec.ndim > 1 else range(spec.ndim)
            fits = spec.is_dense(order) and spec.alignment >= alignment
            return spec if fits else spec.densified(order)

        staged = [spec and wanted(spec) for spec in problem.operands]
        return restaged(problem, name + "_aligned" * (alignment > 16), staged)

    # Most entries ask for 16 bytes at most, so only what is worse is moved at first.
    return [
        Rewrite(1 + place / 10 + (bytes_ > 16), partial(laid_out, name=name, alignment=bytes_))
        for bytes_ in (16, MAX_ALIGNMENT)
        for place, name in enumerate(orders)
    ]


def _widen(problem: Problem) -> Form | None:
    staged = [
        spec.densified(dtype=as_dtype("float32")) if spec and is_half(spec.dtype) else spec
        for spec in problem.operands
    ]
    return restaged(problem, "float32", staged)


CONTIGUOUS = layouts(contiguous=range)
WIDEN = [Rewrite(8, _widen)]
