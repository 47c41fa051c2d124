"""What the convolutions of floats and of 8-bit integers share, so that one kernel serves both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hal_core.contract import (
    MAX_ALIGNMENT,
    ConvProblem,
    Expression,
    LinearProblem,
    Node,
    NumberSpec,
    Packing,
    QuantizedConvProblem,
    QuantizedLinearProblem,
    QuantizedMatmulProblem,
    ReduceProblem,
    Reduction,
    Run,
    TensorSpec,
)
from hal_cuda.entries.kernel import epilogue_settings
from hal_cuda.entries.reduce import reduce_kernels

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

Conv: TypeAlias = ConvProblem | QuantizedConvProblem

_SUM = np.dtype("int32")


def as_conv(problem: LinearProblem | QuantizedLinearProblem | QuantizedMatmulProblem) -> Conv:
    """Return a linear layer as a convolution of the same buffers, with an image for each row."""
    values = {field.name: getattr(problem, field.name) for field in fields(problem)}
    for name in ("x", "w", "residual", "y"):
        values[name] = values[name] and values[name].reshaped((*values[name].shape, 1, 1))
    kind = ConvProblem if isinstance(problem, LinearProblem) else QuantizedConvProblem
    return kind(**values, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1))


def operand_settings(problem: Conv) -> dict[str, object]:
    """Return the settings that operands.cuh needs."""
    x, w, residual, y = problem.x, problem.w, problem.residual, problem.y
    settings = epilogue_settings(y, problem.bias, residual is not None, problem.activation) | {
        "QUANTIZED": isinstance(problem, QuantizedConvProblem),
        "INPUT": x.dtype.name,
        "WEIGHT": w.dtype.name,
        "RESIDUAL": (residual or y).dtype.name,
    }
    for name, spec in zip(problem.roles, problem.operands, strict=True):
        if name.endswith(("_scale", "_zero")):
            settings[name.upper()] = _how_given(spec)
    return settings


def channel_factors(problem: Conv) -> list[TensorSpec]:
    """Return the operands that have one value for each output channel."""
    return [spec for spec in problem.operands if spec and spec.ndim == 1]


def has_zero_point(problem: Conv, operand: str) -> bool:
    """Say whether x or w has one."""
    return getattr(problem, f"{operand}_zero", None) is not None


def with_filter_sums(context: CudaContext, problem: Conv, packing: Packing) -> Packing:
    """Put each filter's sum after the packed weights, if x's zero point calls for that."""
    if not has_zero_point(problem, "x"):
        return packing
    w = problem.w
    sums = TensorSpec(shape=w.shape[:1], strides=(1,), dtype=_SUM, alignment=MAX_ALIGNMENT)

    def build() -> Run:
        nodes = Node("input", w.dtype.name), Node("cast", _SUM.name, (0,))
        summing = ReduceProblem(
            kind=Reduction.SUM,
            expression=Expression(nodes, (1,)),
            inputs=(w.permuted((0, 2, 3, 1)),),
            results=(sums,),
            axes=3,
        )
        (kernel,), _ = reduce_kernels(context, summing, may_split=False)
        pack, add_up = packing.build(), kernel.build(context)

        def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            pack(stream, buffers, None)
            add_up(stream, (buffers[0], buffers[1].at(packing.nbytes)), None)

        return run

    nbytes = packing.nbytes + sums.nbytes
    return replace(packing, nbytes=nbytes, build=build, key=f"{packing.key}, with sums")


def _how_given(spec: TensorSpec | None) -> str:
    if spec is None:
        return "absent"
    return (
        "number" if isinstance(spec, NumberSpec) else "for_each_channel" if spec.ndim else "tensor"
    )
