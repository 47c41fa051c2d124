"""Matrix products through cuBLASLt."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from hal_core.contract import (
    MAX_ALIGNMENT,
    Activation,
    Entry,
    MatmulProblem,
    Run,
    TensorSpec,
    pad_up,
)
from hal_cuda.bindings import cublaslt
from hal_cuda.bindings.cublaslt import (
    Compute,
    Descriptor,
    Epilogue,
    LayoutAttribute,
    PreferenceAttribute,
    ProductAttribute,
)
from hal_cuda.entries.vendor import FIRST_CHOICE

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_WORKSPACE_ALIGNMENT = 256
_LARGEST_SIZE = 2**31 - 1
_LARGEST_BATCH = 65535


def transposed(spec: TensorSpec) -> TensorSpec:
    """Swap the last two axes of a batch of matrices."""
    (batch, rows, columns), (between, down, along) = spec.shape, spec.strides
    return replace(spec, shape=(batch, columns, rows), strides=(between, along, down))


def bare_entries(context: CudaContext, problem: MatmulProblem, *, most: int) -> Iterator[Entry]:
    """Offer algorithms for `a @ b` alone, whose buffers are (a, b, y)."""
    return _entries(context, replace(problem, bias=None, activation=None), most)


def fuses(bias: TensorSpec | None, activation: Activation | None, y: TensorSpec) -> bool:
    """Its relu turns NaN into 0. Its gelu is the one by tanh, good enough for half precision."""
    if bias and (bias.dtype != y.dtype or bias.alignment < 16):
        return False
    return activation is None or (activation is Activation.GELU_TANH and y.dtype.itemsize == 2)


def fused_entries(
    context: CudaContext, problem: MatmulProblem, residual: TensorSpec | None, *, most: int
) -> Iterator[Entry]:
    """Offer algorithms that do the whole epilogue.

    Their buffers are (a, b, bias, residual, y), or without a residual also (a, b, bias, y).
    """
    y = problem.y
    if not fuses(problem.bias, problem.activation, y):
        return
    # Its bias runs down the columns of a column-major result.
    in_rows = all(_leading(transposed(spec)) is not None for spec in (y, residual or y))
    if in_rows and min(y.shape[2], problem.a.shape[2]) > 1:
        yield from _entries(context, problem, most, residual and transposed(residual))


def _entries(
    context: CudaContext, problem: MatmulProblem, most: int, addend: TensorSpec | None = None
) -> Iterator[Entry]:
    a, b, y = problem.a, problem.b, problem.y
    # cuBLAS is column-major, so a row-major y is computed as the transpose: b' a'.
    swapped = _leading(transposed(y)) is not None
    if swapped:
        a, b, y = transposed(b), transposed(a), transposed(y)
    if _leading(y) is None or y.shape[0] > _LARGEST_BATCH:
        return
    if any(_leading(spec) is None and _leading(transposed(spec)) is None for spec in (a, b)):
        return
    limit = problem.options.workspace_limit
    room = _WORKSPACE_BYTES if limit is None else min(_WORKSPACE_BYTES, limit)
    exact = Compute.FLOAT64 if y.dtype.name == "float64" else Compute.FLOAT32
    fast = y.dtype.name == "float32" and problem.options.allow_tf32
    rank = FIRST_CHOICE
    for compute in (Compute.TF32, exact) if fast else (exact,):
        product = _Product(context, a, b, addend, y, compute, problem, swapped)
        for place, algorithm in enumerate(product.algorithms(room - _WORKSPACE_ALIGNMENT, most)):
            needed = algorithm.workspace_bytes
            yield Entry(
                name=f"cublaslt{'_tf32' if compute is Compute.TF32 else ''}_{place}",
                rank=rank,
                workspace_bytes=needed + _WORKSPACE_ALIGNMENT if needed else 0,
                reduced_precision=compute is Compute.TF32,
                build=partial(product.runner, algorithm),
            )
            rank -= 1


class _Product:
    """The descriptors of a column-major `y = a @ b + addend`, with the problem's epilogue."""

    def __init__(
        self,
        context: CudaContext,
        a: TensorSpec,
        b: TensorSpec,
        addend: TensorSpec | None,
        y: TensorSpec,
        compute: Compute,
        problem: MatmulProblem,
        swapped: bool,
    ) -> None:
        self._context, self._specs, self._swapped = context, (a, b, addend or y, y), swapped
        self._bias, self._adds = problem.bias, addend is not None
        self._bias_lock = threading.Lock()
        self._number = ctypes.c_double if compute is Compute.FLOAT64 else ctypes.c_float
        scale = cublaslt.DATA_TYPES["float64" if compute is Compute.FLOAT64 else "float32"]
        self._operation = Descriptor("MatmulDesc", compute, scale)
        self._layouts = []
        for spec, attribute in (
            (a, ProductAttribute.TRANSPOSE_A),
            (b, ProductAttribute.TRANSPOSE_B),
        ):
            flipped = _leading(spec) is None
            self._operation.set(attribute, c_int32(flipped))
            self._layouts.append(_layout(transposed(spec) if flipped else spec))
        self._layouts += [_layout(addend or y), _layout(y)]
        epilogue = Epilogue.BIAS * bool(problem.bias) | Epilogue.GELU_TANH * bool(
            problem.activation
        )
        if epilogue:
            self._operation.set(ProductAttribute.EPILOGUE, c_uint32(epilogue))
        if bias := problem.bias:
            # The heuristic reads only this pointer's alignment.
            self._operation.set(ProductAttribute.BIAS_POINTER, c_void_p(bias.alignment))

    def algorithms(self, workspace_bytes: int, most: int) -> list[cublaslt.Algorithm]:
        """Return the heuristic's choices, best first."""
        wish, key = Descriptor("MatmulPreference"), PreferenceAttribute
        wish.set(key.MAX_WORKSPACE_BYTES, c_uint64(max(workspace_bytes, 0)))
        # The other schemes add partial sums in the output's type.
        wish.set(key.REDUCTION_SCHEMES, c_uint32(cublaslt.REDUCE_IN_COMPUTE_TYPE))
        alignments = (key.ALIGNMENT_A, key.ALIGNMENT_B, key.ALIGNMENT_C, key.ALIGNMENT_D)
        for attribute, spec in zip(alignments, self._specs, strict=True):
            wish.set(attribute, c_uint32(_alignment(spec)))
        found, count = (cublaslt.Algorithm * most)(), ctypes.c_int()
        status = cublaslt.library().cublasLtMatmulAlgoGetHeuristic(
            _handle(self._context),
            self._operation.handle,
            *(layout.handle for layout in self._layouts),
            wish.handle,
            most,
            found,
            ctypes.byref(count),
        )
        return [] if status else [choice for choice in found[: count.value] if not choice.status]

    def runner(self, algorithm: cublaslt.Algorithm) -> Run:
        """Return a `run` of (a, b, bias, addend, y). What is absent before y may be left out."""
        multiply, handle = cublaslt.library().cublasLtMatmul, _handle(self._context)
        one, beta = ctypes.byref(self._number(1)), ctypes.byref(self._number(self._adds))
        a_layout, b_layout, c_layout, y_layout = (layout.handle for layout in self._layouts)
        chosen, room = ctypes.byref(algorithm), c_size_t(algorithm.workspace_bytes)
        first, second = (1, 0) if self._swapped else (0, 1)

        def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            a, b = c_void_p(buffers[first].address), c_void_p(buffers[second].address)
            y = c_void_p(buffers[-1].address)
            c = c_void_p(buffers[3].address) if self._adds else y
            scratch = workspace and c_void_p(pad_up(workspace.address, _WORKSPACE_ALIGNMENT))
            operands = (one, a, a_layout, b, b_layout, beta, c, c_layout, y, y_layout)
            if status := multiply(
                handle, self._operation.handle, *operands, chosen, scratch, room, stream.pointer
            ):
                self._context.raise_if_lost("cublasLtMatmul")
                raise cublaslt.error("cublasLtMatmul", status)

        def run_with_bias(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            with self._bias_lock:
                self._operation.set(ProductAttribute.BIAS_POINTER, c_void_p(buffers[2].address))
                run(stream, buffers, workspace)

        return run if self._bias is None else run_with_bias


@cache
def _handle(context: CudaContext) -> c_void_p:
    return cublaslt.create_handle()


def _leading(spec: TensorSpec) -> int | None:
    """Return the leading dimension of column-major matrices, or None if these are not such."""
    (_, rows, columns), (_, down, along) = spec.shape, spec.strides
    leading = along if columns > 1 else rows
    usable = (down == 1 or rows == 1) and rows <= leading and max(leading, columns) <= _LARGEST_SIZE
    return leading if usable else None


def _layout(spec: TensorSpec) -> Descriptor:
    batch, rows, columns = spec.shape
    sizes = (c_uint64(rows), c_uint64(columns), c_int64(_leading(spec) or 0))
    layout = Descriptor("MatrixLayout", cublaslt.DATA_TYPES[spec.dtype.name], *sizes)
    if batch > 1:
        layout.set(LayoutAttribute.BATCH_COUNT, c_int32(batch))
        layout.set(LayoutAttribute.BATCH_STRIDE, c_int64(spec.strides[0]))
    return layout


def _alignment(spec: TensorSpec) -> int:
    """Return the alignment that every matrix of the batch has."""
    between = spec.strides[0] * spec.dtype.itemsize if spec.shape[0] > 1 else 0
    return min(spec.alignment, int(between & -between) or MAX_ALIGNMENT)
