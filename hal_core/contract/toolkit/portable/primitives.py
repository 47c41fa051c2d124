"""The jobs of maps, copies, reductions and indexing."""

from __future__ import annotations

import math
from dataclasses import replace

from hal_core.contract._arrays import DType, np
from hal_core.contract.operations.elementwise import ElementwiseKind, ElementwiseProblem
from hal_core.contract.operations.gather import GatherProblem
from hal_core.contract.operations.map import MapProblem, tensors_of
from hal_core.contract.operations.reduce import ReduceProblem, Reduction
from hal_core.contract.operations.scan import ScanProblem
from hal_core.contract.operations.scatter import ScatterProblem
from hal_core.contract.operations.softmax import SoftmaxProblem
from hal_core.contract.specs import NumberSpec, TensorSpec
from hal_core.contract.toolkit.axes import merge_axes
from hal_core.contract.toolkit.portable.job import (
    Fields,
    Job,
    Operand,
    as_bits,
    number_bits,
    operands_of,
    scalar_type,
    walk,
)
from hal_core.contract.toolkit.portable.source import COMBINATIONS, activation_code

_ARITHMETIC = {
    ElementwiseKind.ADD: {"adds": 1, "multiplies": 0},
    ElementwiseKind.MULTIPLY: {"adds": 0, "multiplies": 1},
    ElementwiseKind.ACTIVATE: {"adds": 0, "multiplies": 0},
}


def map_jobs(problem: MapProblem) -> list[Job]:
    """One kernel for each expression, but for a plain conversion."""
    specs = [*problem.inputs, *problem.results]
    functions = [node.function for node in problem.expression.nodes]
    only_converts = functions in (["input"], ["input", "cast"]) and len(specs) == 2
    if only_converts and not isinstance(specs[0], NumberSpec):
        return [_copy(0, specs[0], 1, specs[1])]
    job = Job(
        kernel="map",
        scalar="int64",  # Unused: each node has a type of its own.
        operands=operands_of(problem),
        rows=specs[-1].size,
        fields=walk(tensors_of(specs)),
        expression=problem.expression,
    )
    return [job]


def elementwise_jobs(problem: ElementwiseProblem) -> list[Job]:
    """One kernel for all copies, and one for all arithmetic."""
    a, y = problem.a, problem.y
    if problem.kind is ElementwiseKind.COPY:
        return [_copy(0, a, 2, y)]
    scalar = scalar_type(y.dtype)
    with np.errstate(over="ignore"):
        number = np.dtype(scalar).type(0 if problem.scalar is None else problem.scalar)
    fields = {
        **walk([a, problem.b or a, y]),
        **_ARITHMETIC[problem.kind],
        "number": number_bits(number),
        "activation": activation_code(problem.activation),
    }
    operands = operands_of(problem)
    return [Job(kernel="elementwise", scalar=scalar, operands=operands, rows=y.size, fields=fields)]


def _copy(source: int, x: TensorSpec, target: int, y: TensorSpec) -> Job:
    x, y = merge_axes([as_bits(x), as_bits(y)] if x.dtype == y.dtype else [x, y])
    return Job(
        kernel="copy",
        scalar="float64" if "float64" in (x.dtype.name, y.dtype.name) else "float32",
        operands={"x": Operand(source, x), "y": Operand(target, y)},
        rows=y.size,
        fields={**walk([x, y]), **_limits(y.dtype)},
    )


def _limits(dtype: DType) -> dict[str, int]:
    ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 0)
    return {"least": ends[0], "greatest": number_bits(np.uint64(ends[1]))}


def reduce_jobs(problem: ReduceProblem) -> list[Job]:
    """One kernel for all the reductions of an expression."""
    inputs, y, kept = tensors_of(problem.inputs), problem.y0, problem.y0.ndim
    specs = [*inputs, replace(y, shape=problem.shape, strides=y.strides + (0,) * problem.axes)]
    terms = walk(specs, slice(kept, None), kept)
    job = Job(
        kernel="reduce",
        scalar=_result_type(problem),
        operands=operands_of(problem),
        rows=y.size,
        fields={
            **walk(specs, slice(kept), problem.axes),
            **{f"term_{name}": values for name, values in terms.items()},
            "kind": list(Reduction).index(problem.kind),
        },
        expression=problem.expression,
        terms=math.prod(problem.shape[kept:]),
        terms_adjoin=y.size == 1 or any(abs(x.strides[-1]) == 1 for x in inputs),
    )
    return [job]


def scan_jobs(problem: ScanProblem) -> list[Job]:
    """One kernel for each expression."""
    specs = [*tensors_of(problem.inputs), problem.y0]
    job = Job(
        kernel="scan",
        scalar=_result_type(problem),
        operands=operands_of(problem),
        rows=math.prod(problem.y0.shape[:-1]),
        fields={**walk(specs, slice(-1)), "term_strides": [spec.strides[-1] for spec in specs]},
        expression=problem.expression,
        terms=problem.y0.shape[-1],
        writes_terms=True,
    )
    return [job]


def _result_type(problem: ReduceProblem | ScanProblem) -> str:
    return scalar_type(problem.expression.nodes[problem.expression.results[0]].dtype)


def softmax_jobs(problem: SoftmaxProblem) -> list[Job]:
    """One kernel for both directions."""
    outer, length, inner = problem.y.shape
    job = Job(
        kernel="softmax",
        scalar=scalar_type(problem.y.dtype),
        operands=operands_of(problem),
        rows=outer * inner,
        fields={"inner": inner, "is_log": problem.log},
        terms=length,
        terms_adjoin=inner == 1,
        writes_terms=True,
    )
    return [job]


def gather_jobs(problem: GatherProblem) -> list[Job]:
    """One kernel for all types."""
    problem = replace(problem, x=as_bits(problem.x), y=as_bits(problem.y))
    x, y = problem.x, problem.y
    fields: Fields = {
        **walk([x.permuted(range(1, x.ndim)), problem.indices, y]),
        "extent": x.shape[0],
        "x_stride": x.strides[0],
    }
    operands = operands_of(problem)
    return [Job(kernel="gather", scalar="int64", operands=operands, rows=y.size, fields=fields)]


def scatter_jobs(problem: ScatterProblem) -> list[Job]:
    """A copy, and then the updates."""
    if problem.combine is None:
        moved = {name: as_bits(getattr(problem, name)) for name in ("x", "updates", "y")}
        problem = replace(problem, x=moved["x"], updates=moved["updates"], y=moved["y"])
    operands, indices, y = operands_of(problem), problem.indices, problem.y
    copy = _copy(operands.pop("x").buffer, problem.x, operands["y"].buffer, y)
    update = Job(
        kernel="scatter",
        scalar=scalar_type(y.dtype),
        operands=operands,
        rows=math.prod(y.shape[1:]),
        fields={
            **walk([indices, problem.updates, y], slice(1, None)),
            "turns": indices.shape[0],
            "turn_strides": [indices.strides[0], problem.updates.strides[0]],
            "extent": y.shape[0],
            "y_stride": y.strides[0],
            "combine": COMBINATIONS.index(problem.combine),
        },
    )
    return [copy, update]
