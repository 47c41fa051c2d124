"""Writing to the elements that an integer tensor names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hal_core.contract._arrays import Array, as_dtype, is_float, np, wide
from hal_core.contract._promotion import computed_in
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Rewrite, Steps
from hal_core.contract.operations.gather import in_range, sample_indices, staged_indices
from hal_core.contract.operations.reduce import SAMPLE_TYPES, joined, merged_on
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec

_COMBINATIONS = {"add": "add", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True, kw_only=True)
class ScatterProblem(Problem):
    """y is x, and then `y[indices[i, p], p] = combine(that, updates[i, p])` for each i in turn.

    p runs over at least one axis. Indices and `fault` are as in GatherProblem, and an index out of
    range writes nothing. y may be exactly x. An entry in which the last of equal indices need not
    win, or whose sums vary in order, is not deterministic.

    Buffers: (x, indices, updates, y, fault).
    """

    x: TensorSpec
    indices: TensorSpec
    updates: TensorSpec
    y: TensorSpec
    fault: TensorSpec
    combine: str | None = None
    """The scalar function "add" (never on a half type), "maximum" or "minimum"; None replaces."""

    @property
    def roles(self) -> Mapping[str, Role]:
        inputs = {"x": Role.INPUT, "indices": Role.INDEX, "updates": Role.INPUT}
        return inputs | {"y": Role.OUTPUT, "fault": Role.OUTPUT}

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        x, indices, updates = inputs
        y, valid = np.array(wide(x) if is_float(x.dtype) else x), in_range(indices, len(x))
        places = (indices[valid], *np.nonzero(valid)[1:])
        if self.combine is None:
            y[places] = updates[valid]
        else:
            getattr(np, self.combine).at(y, places, updates[valid].astype(y.dtype))
        return y, np.asarray(not valid.all(), "int32")

    def tolerance(self, name: str) -> float:
        return super().tolerance(name) if self.combine == "add" else 0.0

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return super().easier_forms[1:]

    @property
    def tunable(self) -> bool:
        return False


def _describe(
    call: Call,
    x: TensorSpec,
    indices: TensorSpec,
    updates: TensorSpec,
    *,
    axis: Any = 0,
    reduce: Any = None,
) -> Form:
    axis, staged = call.axis(axis, x.shape), staged_indices(call, indices)
    if reduce is not None and (not isinstance(reduce, str) or reduce not in _COMBINATIONS):
        raise call.error(f'reduce is {reduce!r}, but must be None, "add", "max" or "min".')
    if updates.dtype != x.dtype:
        raise call.error(f"x is {x.dtype}, but the updates are {updates.dtype}. Use `astype`.")
    others = [number for number in range(x.ndim) if number != axis]
    if (
        not x.ndim == indices.ndim == updates.ndim
        or any(size > most for size, most in zip(indices.shape, updates.shape, strict=True))
        or any(indices.shape[number] > x.shape[number] for number in others)
        or (indices.size and not x.size)
    ):
        raise call.error(
            f"x has shape {x.shape}, the indices {indices.shape} and the updates {updates.shape}. "
            "The indices must fit in the updates, and on the other axes in x, which needs elements."
        )
    y, fault = call.output(x.shape, x.dtype, x.order), call.output((), as_dtype("int32"))
    touched = (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :])

    def into_a_copy(steps: Steps, source: Place, where: Place, new: Place, *results: Place) -> None:
        steps.call("copy", source, out=results[0])
        part = results[0].view(touched, y.strides)
        if indices.size:
            steps.call(
                "scatter", part, where, new, axis=axis, reduce=reduce, out=(part, results[1])
            )
        else:
            steps.clear(results[1])

    if touched != x.shape or not indices.size:
        return Form(None, steps=into_a_copy, name="part")
    used = replace(updates, shape=indices.shape)
    operands = [x, staged, used, y]
    if reduce == "add":  # So that a half-precision sum is rounded once.
        operands = [_computed(spec) for spec in operands]
    specs = map(joined, (spec.permuted([axis]) for spec in operands), merged_on(operands, others))
    named: dict[str, Any] = dict(zip(("x", "indices", "updates", "y"), specs, strict=True))
    problem = ScatterProblem(**named, fault=fault, combine=_COMBINATIONS.get(reduce))
    return Form(problem, (*operands, fault), (x, indices, used, y, fault))


def _computed(spec: TensorSpec) -> TensorSpec:
    dtype = computed_in(spec.dtype)
    return spec if dtype == spec.dtype else spec.densified(dtype=dtype)


def _samples(draw: Any) -> list[dict[str, Any]]:
    distinct = np.random.default_rng(0).permuted(np.tile(np.arange(-20, 17), (4, 1)), axis=1)[:, :9]
    repeated = {"x": draw(7, 5), "indices": sample_indices(8, 37, 5), "updates": draw(37, 5)}
    return [
        {"x": draw(4, 37), "indices": distinct.astype("int32"), "updates": draw(4, 9), "axis": 1},
        *({**repeated, "reduce": reduce} for reduce in _COMBINATIONS),
    ]


SCATTER = Operation(
    name="scatter",
    describe=_describe,
    inputs=("x", "indices", "updates"),
    samples=_samples,
    types=SAMPLE_TYPES,
    in_place=True,
)
