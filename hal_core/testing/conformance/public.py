"""Runs a case as a user would, which covers what the core composes from a plugin's entries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import hal_core as hal
from hal_core.contract import (
    ConvProblem,
    Direction,
    ElementwiseKind,
    MatmulProblem,
    PoolKind,
    PoolProblem,
    SoftmaxProblem,
)
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.direct import check_guards, check_unchanged
from hal_core.testing.conformance.subject import Subject

_Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class PublicTrial:
    """A case as tensors, which are views into guarded allocations."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self.device = subject.device
        self.patience = subject.patience
        self.case = case
        *_, self.output_name = case.operands
        present = {name: operand for name, operand in case.operands.items() if operand}
        if case.in_place:
            del present[self.output_name]
        self.written = case.in_place or self.output_name
        self.images = {name: one.image(slot) for slot, (name, one) in enumerate(present.items())}
        self.flats = {name: self.device.tensor(image) for name, image in self.images.items()}
        tensors = dict.fromkeys(case.operands) | {
            name: operand.view(self.flats[name]) for name, operand in present.items()
        }
        self.function, self.args, self.keywords = _call(case, tensors)
        self.keywords["out"] = tensors[self.written]

    def plan(self) -> Any:
        """Return what the core would choose, and from what."""
        with self._options(None):
            return hal.plan(self.function, *self.args, **self.keywords)

    def verify(self, entry: str | None, *, reduced_precision: bool) -> None:
        """Fail unless the call is right with this entry, or with the core's choice."""
        for name, flat in self.flats.items():
            flat.copy_from(self.images[name])
        with self._options(entry):
            self.function(*self.args, **self.keywords)
        self.device.default_stream.synchronize(self.patience)
        after = {name: flat.numpy() for name, flat in self.flats.items()}
        output = after.pop(self.written)
        check_guards(self.output_name, self.case.output, self.images[self.written], output)
        for name, image in after.items():
            check_unchanged(name, self.images[name], image)
        self.case.judge(self.case.output.view(output), reduced_precision=reduced_precision)

    def _options(self, entry: str | None) -> Any:
        options = self.case.options
        return hal.options(
            allow_tf32=options.allow_tf32,
            direct_only=options.direct_only,
            host_fallback=True,
            entry=entry,
        )


def _call(case: Case, tensors: Mapping[str, Any]) -> _Call:
    settings = dict(case.settings)
    if case.kind is ConvProblem:
        return _conv_call(settings, tensors)
    if case.kind is SoftmaxProblem:
        if tensors["dy"] is not None:
            return hal.softmax_backward, (tensors["x"], tensors["dy"], 1), settings
        return hal.log_softmax if settings.get("log") else hal.softmax, (tensors["x"], 1), {}
    if case.kind is MatmulProblem:
        return hal.matmul, (tensors["a"], tensors["b"], tensors["bias"]), settings
    kind = settings.pop("kind")
    if case.kind is PoolProblem:
        pool = hal.max_pool if kind is PoolKind.MAX else hal.avg_pool
        return pool, (tensors["x"], settings.pop("window")), settings
    if kind is ElementwiseKind.COPY:
        return hal.copy, (tensors["a"], case.output.dtype), {}
    if kind is ElementwiseKind.ACTIVATE:
        return hal.activate, (tensors["a"], settings["activation"]), {}
    binary = hal.add if kind is ElementwiseKind.ADD else hal.multiply
    return binary, (tensors["a"], settings.get("scalar", tensors["b"])), {}


def _conv_call(settings: dict[str, Any], tensors: Mapping[str, Any]) -> _Call:
    x, w, y = tensors["x"], tensors["w"], tensors["y"]
    direction = settings.pop("direction")
    if direction is Direction.BACKWARD_DATA:
        return hal.conv_backward_data, (y, w, x.shape), settings
    if direction is Direction.BACKWARD_WEIGHTS:
        return hal.conv_backward_weights, (x, y, w.shape), settings
    residual = {"residual": tensors["residual"]}
    if settings.pop("constant_weights", False):
        return hal.Conv(w, tensors["bias"], **settings), (x,), residual
    return hal.conv, (x, w, tensors["bias"]), settings | residual
