"""Elementwise problems in their simplest form, and the copy entries that solve them."""

from __future__ import annotations

from collections.abc import Sequence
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
from hal_core.contract.toolkit import merge_axes
from hal_core.discovery.registry import registry
from hal_core.runtime.lane import Step
from hal_core.runtime.layout import Layout

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_steps: BoundedCache[tuple[Layout, Layout], Step | None] = BoundedCache(1024)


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
