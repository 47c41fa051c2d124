"""Elementwise problems in their simplest form, and the copy entries that solve them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal_core.contract import (
    BoundedCache,
    ElementwiseKind,
    ElementwiseProblem,
    Entry,
    NativeStream,
    Problem,
    Run,
    TensorSpec,
    UnsupportedError,
)
from hal_core.discovery.registry import registry
from hal_core.runtime.lane import Step
from hal_core.runtime.layout import Layout

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_steps: BoundedCache[tuple[Layout, Layout], Step | None] = BoundedCache(1024)


def merge_axes(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Sort the axes of operands of one shape by the last one's strides, and merge what can be."""
    shape = specs[-1].shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    axes.sort(key=lambda axis: -abs(specs[-1].strides[axis]))
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in axes:
        inner = [spec.strides[axis] for spec in specs]
        if steps and steps[-1] == [stride * shape[axis] for stride in inner]:
            sizes[-1] *= shape[axis]
            steps[-1] = inner
        else:
            sizes.append(shape[axis])
            steps.append(inner)
    return [
        replace(spec, shape=tuple(sizes) or (1,), strides=tuple(s[place] for s in steps) or (1,))
        for place, spec in enumerate(specs)
    ]


def copy_problem(source: TensorSpec, destination: TensorSpec) -> ElementwiseProblem:
    """Return the problem of copying between two operands of one shape."""
    a, y = merge_axes([source, destination])
    return ElementwiseProblem(kind=ElementwiseKind.COPY, a=a, y=y)


def offered(device: Device, problem: Problem) -> list[Entry]:
    """Return all entries for a problem as it is stated, best first."""
    opened = device._open()
    with opened.active():
        entries = registry().entries(opened.context, problem)
    if _is_plain_copy(problem):
        run = _plain_copy(problem.operands[-1].nbytes)  # type: ignore[union-attr]
        entries.append(Entry(name="core:memcpy", build=lambda: run))
    return sorted(entries, key=lambda entry: -entry.rank)


def copy_step(source: Layout, destination: Layout) -> Step | None:
    """Return the step that copies on one device, or None if only the host can do it."""
    try:
        return _steps[source, destination]
    except KeyError:
        return _steps.put((source, destination), _build_copy(source, destination))


def _build_copy(source: Layout, destination: Layout) -> Step | None:
    problem = copy_problem(source.spec, destination.spec)
    if _is_plain_copy(problem):  # Needs no kernel, so nothing is compiled for it.
        return Step("copy", "core:memcpy", _plain_copy(source.nbytes))
    for entry in offered(source.device, problem):
        try:
            with source.device._open().active():
                return Step("copy", entry.name, entry.build(), entry.workspace_bytes)
        except UnsupportedError:
            continue
    return None


def _is_plain_copy(problem: Problem) -> bool:
    return (
        isinstance(problem, ElementwiseProblem)
        and problem.kind is ElementwiseKind.COPY
        and problem.a.dtype == problem.y.dtype
        and problem.a.strides == problem.y.strides == (1,)
    )


def _plain_copy(nbytes: int) -> Run:
    def run(stream: NativeStream, buffers: Sequence[Any], workspace: object) -> None:
        source, _, destination = buffers
        in_place = source.address == destination.address and (
            source.address is not None
            or (source.handle is destination.handle and source.offset == destination.offset)
        )
        if not in_place:
            stream.copy_on_device(destination, source, nbytes)

    return run
