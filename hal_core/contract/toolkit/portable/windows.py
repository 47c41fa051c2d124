"""The jobs of convolutions, matrix products and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hal_core.contract._arrays import is_float
from hal_core.contract.operations._epilogue import Activation
from hal_core.contract.operations.conv import ConvProblem, Direction
from hal_core.contract.operations.matmul import MatmulProblem
from hal_core.contract.operations.pool import PoolKind, PoolProblem
from hal_core.contract.specs import TensorSpec
from hal_core.contract.toolkit.portable.job import Job, Operand, operands_of, scalar_type
from hal_core.contract.toolkit.portable.source import activation_code

_NONE = Operand(0, None)


def conv_jobs(problem: ConvProblem) -> list[Job]:
    """State any direction as a forward convolution."""
    groups, w, given = problem.groups, problem.w, operands_of(problem)
    if problem.flip:
        taps = zip(w.shape[2:], w.strides[2:], strict=True)
        given["w"] = given["w"]._replace(start=sum((size - 1) * step for size, step in taps))
        w = replace(w, strides=(*w.strides[:2], *(-step for step in w.strides[2:])))
    views = {"w": _grouped(w, groups, 0)} | {
        name: _grouped(spec, groups, 1)
        for name in ("x", "y", "residual")
        if (spec := getattr(problem, name))
    }
    stride, dilation = problem.stride, problem.dilation
    before = [first for first, _ in problem.padding]
    # For each of the kernel's operands: the problem's, and whether its images and channels swap.
    roles: dict[str, tuple[str, bool]]
    geometry: dict[str, Sequence[int]]
    match problem.direction:
        case Direction.FORWARD:
            roles = {name: (name, False) for name in views}
            geometry = {"stride": stride, "dilation": dilation, "padding": before}
        case Direction.BACKWARD_DATA:
            roles = {"x": ("y", False), "w": ("w", True), "y": ("x", False)}
            backwards = {"dilation": [-gap for gap in dilation], "padding": [-p for p in before]}
            geometry = {"spacing": stride, **backwards}
        case Direction.BACKWARD_WEIGHTS:
            roles = {"x": ("x", True), "w": ("y", True), "y": ("w", True)}
            geometry = {"stride": dilation, "dilation": stride, "padding": before}
    specs = {
        role: views[name].permuted((0, 2, 1, 3, 4, 5)) if swaps else views[name]
        for role, (name, swaps) in roles.items()
    }
    operands = {role: given[name] for role, (name, _) in roles.items()}
    operands["bias"] = given.get("bias", _NONE)
    return [_product(operands, specs, geometry, problem.activation, specs["y"].shape[2])]


def matmul_jobs(problem: MatmulProblem) -> list[Job]:
    """State it as a convolution of one tap, with a group for each matrix."""
    given = operands_of(problem)
    operands = {"x": given["a"], "w": given["b"], "bias": given["bias"], "y": given["y"]}
    matrices = {"x": problem.a, "w": problem.b.permuted((0, 2, 1)), "y": problem.y}
    specs = {
        name: replace(spec, shape=(*spec.shape, 1, 1, 1), strides=(*spec.strides, 0, 0, 0))
        for name, spec in matrices.items()
    }
    return [_product(operands, specs, {}, problem.activation, 0)]


def _grouped(spec: TensorSpec, groups: int, axis: int) -> TensorSpec:
    """Return the view with three spatial axes, and the groups of `axis` as an axis in front."""
    shape = list(spec.shape[:2])
    shape[axis] //= groups
    return replace(
        spec,
        shape=(groups, *shape, *_in_3d(spec.shape[2:], 1)),
        strides=(shape[axis] * spec.strides[axis], *_strides_3d(spec)),
    )


def _product(
    operands: Mapping[str, Operand],
    specs: Mapping[str, TensorSpec],
    geometry: Mapping[str, Sequence[int]],
    activation: Activation | None,
    bias_group_stride: int,
) -> Job:
    x, w, y = specs["x"], specs["w"], specs["y"]
    defaults = {"stride": 1, "dilation": 1, "padding": 0, "spacing": 1}
    return Job(
        kernel="product",
        scalar=scalar_type(y.dtype),
        operands={name: operands.get(name, _NONE) for name in ("x", "w", "bias", "residual", "y")},
        rows=y.size,
        fields={
            **dict(zip(("groups", "filters", "channels"), w.shape[:3], strict=True)),
            "input": x.shape[3:],
            "taps": w.shape[3:],
            "output": y.shape[3:],
            **{name: _in_3d(geometry.get(name, ()), usual) for name, usual in defaults.items()},
            **{
                f"{name}_strides": specs.get(name, y).strides
                for name in ("x", "w", "residual", "y")
            },
            "is_transposed": "spacing" in geometry,
            "filters_inside": y.strides[-1] != 1,
            "bias_group_stride": bias_group_stride,
            "activation": activation_code(activation),
        },
        terms=math.prod(w.shape[2:]),
    )


def pool_jobs(problem: PoolProblem) -> list[Job]:
    """One kernel for both kinds. It leaves integers to the core, which widens them."""
    x, y = problem.x, problem.y
    if not is_float(x.dtype):
        return []
    before, after = zip(*problem.padding, strict=True)
    job = Job(
        kernel="pool",
        scalar=scalar_type(y.dtype),
        operands=operands_of(problem),
        rows=y.size,
        fields={
            **{
                name: _in_3d(getattr(problem, name), 1) for name in ("window", "stride", "dilation")
            },
            "input": _in_3d(x.shape[2:], 1),
            "output": _in_3d(y.shape[2:], 1),
            "before": _in_3d(before, 0),
            "after": _in_3d(after, 0),
            "x_strides": _strides_3d(x),
            "y_strides": _strides_3d(y),
            "channels": y.shape[1],
            "is_max": {PoolKind.MAX: 1, PoolKind.AVERAGE: 0}[problem.kind],
            "count_padding": problem.count_padding,
        },
    )
    return [job]


def _in_3d(values: Iterable[int], filler: int) -> tuple[int, ...]:
    return (filler, filler, filler, *values)[-3:]


def _strides_3d(spec: TensorSpec) -> tuple[int, ...]:
    return (*spec.strides[:2], *_in_3d(spec.strides[2:], 0))
