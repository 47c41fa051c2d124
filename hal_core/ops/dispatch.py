"""The path of every call. A repeated one is a dictionary look-up and a submission."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np

from hal_core.contract import ArgumentError, Options, UnsupportedError
from hal_core.ops.choice import make_plan
from hal_core.ops.options import SETTING
from hal_core.ops.plans import Plan, PlanCache
from hal_core.ops.task import Task
from hal_core.runtime.aliasing import check_writable, is_same_view, overlap
from hal_core.runtime.compute import compute
from hal_core.runtime.interchange import as_tensor
from hal_core.runtime.lane import WorkspaceError
from hal_core.runtime.layout import Layout
from hal_core.runtime.tensor import Tensor, new_tensor

Operand: TypeAlias = Any
"""A Tensor, a NumPy array or any DLPack object."""

Describe: TypeAlias = Callable[..., Task]
"""`describe(call, *inputs, *parameters)` checks a call, given its inputs' layouts."""

PLAN_ONLY: Any = object()
"""Passed as the stream, it makes a call return its plan instead of running."""

_MOST_PLANS = 1024


class Call:
    """What a `describe` function needs beside its own arguments."""

    def __init__(self, name: str, out: Layout | None, options: Options) -> None:
        self.name = name
        self.out = out
        self.options = options

    def error(self, message: str) -> ArgumentError:
        """Return an error that names the operation."""
        return ArgumentError(f"{self.name}: {message}")


class Operator:
    """One operation, and its plans."""

    def __init__(
        self,
        name: str,
        describe: Describe,
        inputs: Sequence[str],
        *,
        optional: Sequence[str] = (),
        in_place: bool = False,
    ) -> None:
        self.name = name
        self.plans: PlanCache[Plan] = PlanCache(_MOST_PLANS)
        self._describe = describe
        self._inputs = inputs
        self._optional = optional
        self._in_place = in_place

    def run(
        self, inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Any, stream: Any
    ) -> Tensor:
        """Run a call, planning it first if it is new."""
        try:
            plan = self.plans.get(_key(inputs, parameters, out))
        except (AttributeError, TypeError):
            plan = None
        if plan is None:
            inputs, out = self.import_operands(inputs, out, stream)
            plan = self.plan(inputs, parameters, out)
        if plan._step is None or stream is PLAN_ONLY:
            return without_running(plan, out, stream)
        try:
            return compute(plan._step, plan._output, inputs, out, stream, self.check_out)
        except WorkspaceError as shortage:
            self.plan_smaller(inputs, parameters, out, plan, shortage)
        return self.run(inputs, parameters, out, stream)

    def run_simple(self, x: Any, parameter: Any, out: Any, stream: Any) -> Tensor:
        """Do `run((x, None), (parameter,), out, stream)`, in less time."""
        try:
            written = None if out is None else out._layout
            plan = self.plans.get(
                (SETTING.get(), written, x._layout, None, parameter, type(parameter))
            )
        except (AttributeError, TypeError):
            plan = None
        if plan is not None and plan._step and stream is not PLAN_ONLY and not plan.workspace_bytes:
            check_out = None if out is None else self.check_out
            return compute(plan._step, plan._output, (x, None), out, stream, check_out)
        return self.run((x, None), (parameter,), out, stream)

    def import_operands(
        self, inputs: tuple[Any, ...], out: Any, stream: Any
    ) -> tuple[tuple[Any, ...], Tensor | None]:
        """Return the inputs and `out` as tensors."""
        tensors = tuple(
            None
            if operand is None and name in self._optional
            else as_tensor(operand, f"{self.name}: {name}", stream)
            for name, operand in zip(self._inputs, inputs, strict=True)
        )
        if out is not None:
            out = as_tensor(out, f"{self.name}: out", stream, written=True)
        return tensors, out

    def plan(
        self, inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Tensor | None
    ) -> Plan:
        """Return the plan for a call on tensors."""
        key = self._hashable_key(inputs, parameters, out)
        plan = self.plans.get(key) if key else None
        if plan is None:
            plan = self._make_plan(inputs, parameters, out, SETTING.get().options)
            if key:
                self.plans.put(key, plan)
        return plan

    def plan_smaller(
        self,
        inputs: tuple[Any, ...],
        parameters: tuple[Any, ...],
        out: Tensor | None,
        plan: Plan,
        shortage: WorkspaceError,
    ) -> None:
        """Replace a plan whose workspace does not fit in memory, or raise."""
        options = replace(SETTING.get().options, workspace_limit=plan.workspace_bytes // 2)
        key = self._hashable_key(inputs, parameters, out)
        try:
            smaller = self._make_plan(inputs, parameters, out, options)
        except UnsupportedError:
            raise shortage from None
        if not key or smaller.workspace_bytes >= plan.workspace_bytes:
            raise shortage
        self.plans.put(key, smaller)

    def _hashable_key(
        self, inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Tensor | None
    ) -> tuple[Any, ...] | None:
        try:
            key = _key(inputs, _frozen(parameters), out)
            hash(key)
        except (TypeError, RecursionError):
            return None
        return key

    def _make_plan(
        self,
        inputs: tuple[Any, ...],
        parameters: tuple[Any, ...],
        out: Tensor | None,
        options: Options,
    ) -> Plan:
        call = Call(self.name, None if out is None else out._layout, options)
        first = inputs[0]
        for name, tensor in zip((*self._inputs, "out"), (*inputs, out), strict=True):
            if tensor is not None and tensor.device is not first.device:
                raise call.error(
                    f"{self._inputs[0]} is on {first.device}, but {name} is on {tensor.device}. "
                    "Move one with `tensor.to(device)` or `device.tensor(array)`."
                )
        layouts = [None if tensor is None else tensor._layout for tensor in inputs]
        task = self._describe(call, *layouts, *parameters)
        if out is not None:
            self.check_out(inputs, out)
        return make_plan(self.name, task, options)

    def check_out(self, inputs: tuple[Any, ...], out: Tensor) -> None:
        """Raise unless `out` may be written while the inputs are read."""
        check_writable(out, f"{self.name}: out")
        for name, tensor in zip(self._inputs, inputs, strict=True):
            if tensor is None or not overlap(tensor, out):
                continue
            if not (self._in_place and is_same_view(tensor, out)):
                exactly = f", or exactly {name}" if self._in_place else ""
                raise ArgumentError(
                    f"{self.name}: out overlaps {name}. Pass separate memory{exactly}."
                )


def without_running(plan: Plan, out: Tensor | None, stream: Any) -> Tensor:
    """Answer a call that wants only its plan, or whose output is empty."""
    if stream is PLAN_ONLY:
        return cast("Tensor", plan)
    empty = new_tensor(plan._output, plan._output.device._stream_or_current(stream)._lane)
    return empty if out is None else out


def _key(inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    key = [SETTING.get(), None if out is None else out._layout]
    for tensor in inputs:
        key.append(None if tensor is None else tensor._layout)
    key += parameters
    for parameter in parameters:
        key.append(type(parameter))  # 1, 1.0 and True are equal, but not equally valid.
    return tuple(key)


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def plan(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """Return the plan of `operation(*args, **kwargs)`, which is not run."""
    module = getattr(operation, "__module__", None) or ""
    runs = module.startswith(__package__ or "") and callable(operation)
    if (
        not runs
        or isinstance(operation, type)
        or "out" not in inspect.signature(operation).parameters
    ):
        raise ArgumentError(f"plan: {operation!r} is not an operation of hal, or a `hal.Conv`.")
    found: Plan = operation(*args, **{**kwargs, "stream": PLAN_ONLY})
    return found
