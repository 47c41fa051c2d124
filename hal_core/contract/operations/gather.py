"""Reading the elements that an integer tensor names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hal_core.contract._arrays import Array, as_dtype, np
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Rewrite, Steps
from hal_core.contract.operations.reduce import SAMPLE_TYPES, joined
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec
from hal_core.contract.toolkit.axes import merge_axes


@dataclass(frozen=True, kw_only=True)
class GatherProblem(Problem):
    """`y[p] = x[indices[p], p]` for each place p, on at least one axis, sorted and merged.

    x has one more axis than y, in front; strides of 0 show where x or the indices do not vary. The
    indices are int32 or int64, and a negative one counts from the end. One out of range reads
    nothing and gives 0. `fault` is one int32, to be set to 1 if there was such, and else to 0.

    Buffers: (x, indices, y, fault).
    """

    x: TensorSpec
    indices: TensorSpec
    y: TensorSpec
    fault: TensorSpec

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "indices": Role.INDEX, "y": Role.OUTPUT, "fault": Role.OUTPUT}

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        x, indices = inputs
        valid = in_range(indices, len(x))
        y = np.take_along_axis(x, np.where(valid, indices, 0)[None], 0)[0]
        return np.where(valid, y, np.zeros((), x.dtype)), np.asarray(not valid.all(), "int32")

    def tolerance(self, name: str) -> float:
        return 0.0

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return ()  # A dense copy of x would have an element for each pair of index and place.

    @property
    def tunable(self) -> bool:
        return False


def in_range(indices: Array, length: int) -> Array:
    """Say which indices name an element."""
    wide = indices.astype("int64")
    return (-length <= wide) & (wide < length)


def staged_indices(call: Call, indices: TensorSpec) -> TensorSpec:
    """Check the indices' type, and return how entries get them."""
    if indices.dtype.kind not in "iu" or indices.dtype.name == "uint64":
        raise call.error(
            f"the indices are {indices.dtype}, but must be integers that int64 can hold. Convert "
            'them with `astype("int64")`.'
        )
    is_usual = indices.dtype.name in ("int32", "int64")
    return indices if is_usual else indices.densified(dtype=as_dtype("int64"))


def without_axis(spec: TensorSpec, axis: int, count: int = 0) -> TensorSpec:
    """Return the view at 0 of an axis, with `count` axes of size 1 in its place."""
    shape = (*spec.shape[:axis], *[1] * count, *spec.shape[axis + 1 :])
    strides = (*spec.strides[:axis], *[0] * count, *spec.strides[axis + 1 :])
    return replace(spec, shape=shape, strides=strides)


def _form(
    call: Call, x: TensorSpec, axis: int, indices: TensorSpec, spread: TensorSpec, count: int
) -> Form:
    """`spread` is the view of the staged indices that broadcasts with the rest of x."""
    rest = without_axis(x, axis, count)
    shape = call.broadcast(rest.shape, spread.shape, "the shapes of x's other axes and the indices")
    y, fault = call.output(shape, x.dtype), call.output((), as_dtype("int32"))
    if not y.size:

        def steps(steps: Steps, *places: Any) -> None:
            steps.clear(places[-1])

        return Form(None, steps=steps, name="empty")
    if not x.shape[axis]:
        raise call.error(f"x has shape {x.shape}, so no index is in range on axis {axis}.")
    rest, spread, merged = merge_axes([rest.broadcast(shape), spread.broadcast(shape), y])
    problem = GatherProblem(
        x=joined(x.permuted([axis]), rest), indices=spread, y=merged, fault=fault
    )
    return Form(problem, (x, indices, y, fault))


def _take(call: Call, x: TensorSpec, indices: TensorSpec, *, axis: Any = None) -> Form:
    if axis is None and x.ndim != 1:
        raise call.error(f"x has shape {x.shape}, so the axis must be given.")
    axis, staged = call.axis(0 if axis is None else axis, x.shape), staged_indices(call, indices)
    later = x.ndim - axis - 1
    spread = replace(
        staged, shape=staged.shape + (1,) * later, strides=staged.strides + (0,) * later
    )
    return _form(call, x, axis, staged, spread, indices.ndim)


def _take_along_axis(call: Call, x: TensorSpec, indices: TensorSpec, *, axis: Any = -1) -> Form:
    if indices.ndim != x.ndim:
        raise call.error(
            f"x has shape {x.shape} and the indices {indices.shape}; they need as many axes."
        )
    staged = staged_indices(call, indices)
    return _form(call, x, call.axis(axis, x.shape), staged, staged, 1)


def sample_indices(length: int, *shape: int, dtype: str = "int64") -> Array:
    """Return indices from both ends of an axis, with repeats."""
    return np.random.default_rng(0).integers(-length, length, shape).astype(dtype)


TAKE = Operation(
    name="take",
    describe=_take,
    inputs=("x", "indices"),
    samples=lambda draw: [
        {"x": draw(11, 40), "indices": sample_indices(11, 3, 5), "axis": 0},
        {"x": draw(3, 7, 5), "indices": sample_indices(9, 37, dtype="int32"), "axis": 1},
    ],
    types=SAMPLE_TYPES,
)
TAKE_ALONG_AXIS = replace(
    TAKE,
    name="take_along_axis",
    describe=_take_along_axis,
    samples=lambda draw: [{"x": draw(4, 37), "indices": sample_indices(37, 4, 9)}],
)
