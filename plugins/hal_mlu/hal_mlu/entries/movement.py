"""The single steps that copies are made of. Each runs from its first buffer to its last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hal_core.contract import TensorSpec, UnsupportedError
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.entries.known_answers import Call
from hal_mlu.entries.session import Descriptor, Session, ints, type_name


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type to move it as. Every release knows these, and they change no NaN."""
    return np.dtype(f"i{dtype.itemsize}")


def cast_name(source: np.dtype[Any], target: np.dtype[Any]) -> str:
    """Return the enumerator of a conversion, which may not exist."""
    return f"CAST_{type_name(source)}_TO_{type_name(target)}"


def transposition(
    session: Session, dtype: np.dtype[Any], shape: Sequence[int], order: Sequence[int]
) -> Call:
    """Axis `order[i]` of a dense tensor becomes axis `i` of another."""
    x = session.tensor(bits_of(dtype), shape)
    y = session.tensor(bits_of(dtype), [shape[axis] for axis in order])
    settings = session.new("TransposeDescriptor")
    cnnl.call("cnnlSetTransposeDescriptor", settings, len(order), ints(order))
    nbytes = session.workspace_size("cnnlGetTransposeWorkspaceSize", x, settings)
    return _step("cnnlTranspose_v2", x, y, first=[settings], workspace_bytes=nbytes)


def strided_copy(session: Session, source: TensorSpec, target: TensorSpec) -> Call:
    """Copy between any strides that are not negative."""
    x, y = (
        session.tensor(bits_of(spec.dtype), spec.shape, strides=spec.strides)
        for spec in (source, target)
    )
    if cnnl.has("cnnlGetCopyWorkspaceSize"):
        nbytes = session.workspace_size("cnnlGetCopyWorkspaceSize", x, y)
        return _step("cnnlCopy_v2", x, y, workspace_bytes=nbytes)
    function = cnnl.first_of("cnnlCopy", "cnnlCopy_v2")
    return _step(function, x, y, workspace_bytes=0 if function.endswith("_v2") else None)


def flip(session: Session, dtype: np.dtype[Any], shape: Sequence[int], axes: Sequence[int]) -> Call:
    """Reverse some axes of a dense tensor."""
    tensor = session.tensor(bits_of(dtype), shape)
    return _step("cnnlFlip", tensor, tensor, first=[ints(axes), len(axes)])


def cast(session: Session, source: np.dtype[Any], target: np.dtype[Any], size: int) -> Call:
    """Convert dense elements."""
    if "bfloat16" in (source.name, target.name) and not session.context.has_bfloat16:
        raise UnsupportedError("converting bfloat16 needs an MLU500 or later")
    kind = enums.value(cast_name(source, target))
    x, y = session.tensor(source, (size,)), session.tensor(target, (size,))
    return _step("cnnlCastDataType", x, y, between=[kind])


def _step(
    function: str,
    x: Descriptor,
    y: Descriptor,
    *,
    first: Sequence[Any] = (),
    between: Sequence[Any] = (),
    workspace_bytes: int | None = None,
) -> Call:
    """With None for `workspace_bytes`, the function has no such arguments."""
    cnnl.first_of(function)

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        room = [workspace.address if workspace_bytes else None, workspace_bytes]
        operands = x, buffers[0].address, *between, y, buffers[-1].address
        stream.submit_cnnl(function, *first, *operands, *(() if workspace_bytes is None else room))

    return Call(run=run, workspace_bytes=workspace_bytes or 0)
