"""The path of every call. A repeated one is a dictionary look-up and a submission."""

from __future__ import annotations

import contextvars
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import numpy as np

from hal_core.contract import MAX_ALIGNMENT, ArgumentError, Call, Form, Operation, UnsupportedError
from hal_core.contract._recovery import entrance, recover
from hal_core.planning import choice
from hal_core.planning.options import SETTING, Setting, current_options
from hal_core.planning.plans import PlanCache, Prepared
from hal_core.runtime.engine.queue import WorkspaceError
from hal_core.runtime.interop.importing import as_view
from hal_core.runtime.stream import stream_state
from hal_core.runtime.streams.compute import compute, compute_several
from hal_core.runtime.streams.state import stream_for
from hal_core.runtime.streams.tracing import TRACE
from hal_core.runtime.tensors.aliasing import check_writable, is_same_view, overlap
from hal_core.runtime.tensors.layout import Layout, layout_of
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import new_view

Operand: TypeAlias = Any
"""A Tensor, a NumPy array or any DLPack object."""

PLAN_ONLY: Any = object()
"""Passed as the stream, it makes a call return what is prepared for it instead of running."""


class _SeveralOuts(list[Tensor]):
    """`out` for several outputs. It has a layout where a tensor has, for a plan's key."""

    @property
    def _view(self) -> SimpleNamespace:
        return SimpleNamespace(layout=tuple(view_of(tensor).layout for tensor in self))


class Operator:
    """One operation's plans, for calls that give these of its parameters, in this order."""

    def __init__(self, operation: Operation, *parameters: str, packs_once: bool = False) -> None:
        self.operation = operation
        self.plans = PlanCache(1024)
        self._inputs = operation.inputs
        self.parameters = parameters
        self._packs_once = packs_once
        self._key = key_function(len(operation.inputs), len(parameters))

    @entrance
    def run(
        self,
        inputs: tuple[Any, ...],
        parameters: tuple[Any, ...],
        out: Any,
        stream: Any,
        imported: bool = False,
    ) -> Any:
        """Run a call, planning it first if it is new, and return its output or outputs."""
        make_key = self._key
        try:
            try:
                key: Any = make_key(inputs, parameters, out)
                prepared = self.plans.get(key)
            except (AttributeError, TypeError):
                prepared = key = None
            if prepared is None or (
                prepared.sequences and not _spelled_alike(prepared, parameters)
            ):
                if (tracer := TRACE.get()) and stream is not PLAN_ONLY:
                    if key is None or stream is not None:
                        inputs, parameters, out = self._imported(inputs, parameters, out, stream)
                    return tracer.record(*self.unbound(inputs, parameters), _listed(out))
                if not imported:
                    return self.run(*self._imported(inputs, parameters, out, stream), stream, True)
                key = None if tracer else key
                prepared = self._prepare(key, inputs, parameters, out, stream)
            operands: Any = inputs
            state = None
            if stream is not None:
                if stream is PLAN_ONLY:
                    return prepared
                state = stream_state(stream)
            if prepared.constants:
                if prepared.packing is not None and prepared.packing.failure is not None:
                    self.plans.pop(key, None)  # One failed packing must not break a layer for good.
                    return self.run(inputs, parameters, out, stream)
                operands = [*inputs]
                operands[1:1] = prepared.constants
            try:
                if prepared.only_output is not None:
                    return compute(prepared.step, prepared.only_output, operands, out, state, self)
                return self._compute_otherwise(prepared, operands, out, state)
            except WorkspaceError:
                if not self._shrink(prepared, key, inputs, parameters, out, stream):
                    raise
            return self.run(inputs, parameters, out, stream)
        except BaseException as error:
            recover(error)
            raise

    def check_outs(self, inputs: Sequence[Tensor | None], outs: Sequence[Tensor]) -> None:
        """Raise unless the outputs may be written while the inputs are read."""
        operation, name = self.operation, self.operation.name
        others = [
            (n, view_of(t))
            for n, t in zip(operation.inputs, inputs, strict=True)
            if n and t is not None
        ]
        for out in map(view_of, outs):
            check_writable(out, f"{name}: out")
            for other, view in others:
                in_place = operation.in_place and other in operation.inputs
                if overlap(view, out) and not (in_place and is_same_view(view, out)):
                    exactly = f", or exactly {other}" if in_place else ""
                    raise ArgumentError(
                        f"{name}: out overlaps {other}. Pass separate memory{exactly}."
                    )
            others.append(("another output", out))

    def unbound(
        self, inputs: tuple[Any, ...], parameters: tuple[Any, ...]
    ) -> tuple[Operator, tuple[Any, ...], tuple[Any, ...]]:
        """Return the operator, inputs and parameters of a call that leaves none of them implied."""
        return self, inputs, parameters

    def _imported(
        self, inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Any, stream: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
        operation, state = self.operation, None if stream is PLAN_ONLY else stream_state(stream)

        def tensor(operand: Any, name: str | None) -> Any:
            if isinstance(operand, Tensor) or (operand is None and name not in operation.required):
                return operand
            what = f"{operation.name}: {name}"
            return Tensor(as_view(operand, what, state, written=name == "out"))

        several = isinstance(out, tuple | list) and len(out) > 1
        out = _SeveralOuts(tensor(one, "out") for one in out) if several else tensor(out, "out")
        if several and any(one is None for one in out):
            raise ArgumentError(f"{operation.name}: out holds None. Give every output, or none.")
        return tuple(map(tensor, inputs, self._inputs)), tuple(map(frozen, parameters)), out

    def _prepare(
        self, key: Any, inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Any, stream: Any
    ) -> Prepared:
        operation, outs = self.operation, _listed(out)
        layouts = [None if tensor is None else view_of(tensor).layout for tensor in inputs]
        named = dict(zip(self.parameters, parameters, strict=True))
        given = [view_of(tensor).layout for tensor in outs]
        form, outputs = state_call(operation, layouts, named, given, self._packs_once)
        self.check_outs(inputs, outs)
        prepared = choice.prepare(operation.name, form, outputs, SETTING.get().options)
        prepared.sequences = [(n, p) for n, p in enumerate(parameters) if type(p) is tuple]
        return self.plans.put(key, prepared) if key else prepared

    def _shrink(self, prepared: Prepared, key: Any, *call: Any) -> bool:
        """Put a plan that needs less workspace in a plan's place, if there is one."""
        context, nbytes = contextvars.copy_context(), prepared.plan.workspace_bytes
        context.run(SETTING.set, Setting(replace(current_options(), workspace_limit=nbytes // 2)))
        try:
            smaller = context.run(self._prepare, key, *call)
        except UnsupportedError:
            return False
        return bool(key) and smaller.plan.workspace_bytes < nbytes

    def _compute_otherwise(
        self, prepared: Prepared, inputs: tuple[Any, ...], out: Any, state: Any
    ) -> Any:
        """Answer a call that has several outputs, or only empty ones."""
        layouts, outs = prepared.outputs, _listed(out)
        stream = stream_for(layouts[0].device, state)
        if prepared.step is None:
            new = [Tensor(new_view(layout, stream.queue)) for layout in layouts]
        else:
            self.check_outs(inputs, outs)
            new = list(compute_several(prepared.step, layouts, inputs, outs, stream))
        return tuple(outs or new) if len(layouts) > 1 else (outs or new)[0]


def state_call(
    operation: Operation,
    inputs: Sequence[Layout | None],
    parameters: Mapping[str, Any],
    outs: Sequence[Layout],
    packs_once: bool = False,
) -> tuple[Form, list[Layout]]:
    """Check a call, and return its form and how its outputs lie."""
    named = zip((*operation.inputs, *["out"] * len(outs)), (*inputs, *outs), strict=True)
    (first, device), *others = ((name, x.device) for name, x in named if x and x.device)
    alignment = min(device.context.alignment, MAX_ALIGNMENT)
    call = Call(operation.name, [layout.spec for layout in outs], alignment, packs_once)
    for name, other in others:
        if other is not device:
            raise call.error(
                f"{first} is on {device}, but {name} is on {other}. "
                "Move one with `tensor.to(device)` or `device.tensor(array)`."
            )
    form = operation.state(call, [None if x is None else x.spec for x in inputs], parameters)
    return form, [layout_of(device, s.shape, s.strides, s.dtype, s.alignment) for s in call.outputs]


@functools.cache
def key_function(inputs: int, parameters: int) -> Callable[..., tuple[Any, ...]]:
    """Return what makes a call's key. It is written out, since loops would take twice as long."""
    tensors, values = [f"t{n}" for n in range(inputs)], [f"p{n}" for n in range(parameters)]
    layouts = [f"None if {name} is None else {name}._view.layout" for name in ("out", *tensors)]
    types = [f"type({name})" for name in values]  # 1, 1.0 and True are equal, but not all valid.
    source = f"""def key(inputs, parameters, out):
        [{", ".join(tensors)}], [{", ".join(values)}] = inputs, parameters
        return {", ".join(["setting()", *layouts, *values, *types])}"""
    exec(source, scope := {"setting": SETTING.get})
    return cast(Callable[..., tuple[Any, ...]], scope["key"])


def _spelled_alike(prepared: Prepared, parameters: tuple[Any, ...]) -> bool:
    """Say whether equal sequences also hold the same types: (2.0, 2.0) is no stride."""
    for place, known in prepared.sequences:
        if parameters[place] is not known and repr(parameters[place]) != repr(known):
            return False
    return True


def _listed(out: Any) -> list[Tensor]:
    return out if isinstance(out, _SeveralOuts) else [] if out is None else [out]


def frozen(value: Any, depth: int = 4) -> Any:
    """Return lists and arrays as tuples, which a key can hold."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if depth and isinstance(value, list | tuple):
        items = tuple(frozen(item, depth - 1) for item in value)
        # The caller's own tuple is quicker to know again.
        return value if type(value) is tuple and all(map(operator.is_, items, value)) else items
    return value
