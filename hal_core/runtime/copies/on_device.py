"""Fills and copies within one device, by its plugin's entries."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from hal_core import contract
from hal_core.contract import BoundedCache, ElementwiseKind, ElementwiseProblem, Entry, Problem
from hal_core.contract.entries import undeferred
from hal_core.contract.toolkit import merge_axes
from hal_core.discovery.registry import registry
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.streams.compute import compute
from hal_core.runtime.streams.state import StreamState
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.tensor import view_of
from hal_core.runtime.tensors.view import View, new_view

_steps: BoundedCache[tuple[Layout, Layout], Step | None] = BoundedCache(1024)


def zeros(layout: Layout, stream: StreamState) -> View:
    """Return a new view of zeros."""
    nbytes = layout.nbytes
    if not nbytes:
        return new_view(layout, stream.queue)
    step = Step("zeros", "core:fill", lambda native, buffers, _: native.fill(buffers[0], 0, nbytes))
    return view_of(compute(step, layout, (), None, stream, None))


def offered(device: DeviceState, problem: Problem, declined: dict[str, str]) -> list[Entry]:
    """Return all entries for a problem as it is stated, best first, and note plugins' refusals."""
    with device.active():
        entries = registry().entries(device.context, problem, declined)
    return sorted(entries + _plain_copy(problem), key=lambda entry: -entry.rank)


def copy_step(source: Layout, destination: Layout) -> Step | None:
    """Return the step whose buffers are (source, None, destination); None if no entry can."""
    try:
        return _steps[source, destination]
    except KeyError:
        return _steps.put((source, destination), _build_copy(source, destination))


def _build_copy(source: Layout, destination: Layout) -> Step | None:
    a, y = merge_axes([source.spec, destination.spec])
    problem = ElementwiseProblem(kind=ElementwiseKind.COPY, a=a, y=y)
    # A plain copy needs no kernel, so nothing is compiled for it.
    with source.device.active():
        entries = _plain_copy(problem) or list(undeferred(offered(source.device, problem, {})))
    for entry in entries:
        try:
            with source.device.active():
                return Step("copy", entry.name, entry.build(), entry.workspace_bytes)
        except contract.UnsupportedError:
            continue
        except contract.BackendError as error:
            warnings.warn(f"{entry.name} is skipped: {error}", contract.HalWarning, stacklevel=2)
    return None


def _plain_copy(problem: Problem) -> list[Entry]:
    """Offer the stream's own copy, which is the core's one entry."""
    if not isinstance(problem, ElementwiseProblem) or problem.kind is not ElementwiseKind.COPY:
        return []
    if problem.a.dtype != problem.y.dtype or not problem.a.strides == problem.y.strides == (1,):
        return []
    nbytes = problem.y.nbytes

    def run(stream: contract.NativeStream, buffers: Sequence[Any], workspace: object) -> None:
        source, _, destination = buffers
        in_place = source.address == destination.address and (
            source.address is not None
            or (source.handle is destination.handle and source.offset == destination.offset)
        )
        if not in_place:
            stream.copy_on_device(destination, source, nbytes)

    return [Entry(name="core:memcpy", build=lambda: run)]
