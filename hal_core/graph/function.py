"""`hal.jit`, and the programs that a function keeps."""

from __future__ import annotations

import functools
import itertools
import os
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from hal_core.contract import ArgumentError
from hal_core.contract._recovery import new_lock, recovering
from hal_core.graph import arguments
from hal_core.graph.compiling import compile_call
from hal_core.graph.constants import Constants
from hal_core.graph.explaining import ExplainedStep, Explanation
from hal_core.graph.program import Activations, Program
from hal_core.planning.options import SETTING
from hal_core.runtime.device import facade
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import ORDER_LOCK
from hal_core.runtime.engine.profiling import ProfileRecord
from hal_core.runtime.stream import stream_state
from hal_core.runtime.streams.state import StreamState, stream_for
from hal_core.runtime.streams.tracing import TRACE
from hal_core.runtime.tensors.aliasing import overlap
from hal_core.runtime.tensors.tensor import Tensor
from hal_core.runtime.tensors.view import View

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_KEPT_BYTES = 256 << 20  # For all programs but the costliest, which has brought the weights.
_BYTES_PER_STEP = 4096  # About what the host and the vendor's graph hold for one.
_BYTES_PER_PROGRAM = 256 << 10

_clock = itertools.count()
_caches: weakref.WeakSet[_Cache] = weakref.WeakSet()


@dataclass(slots=True)
class _Compiled:
    program: Program | None
    nest: Any
    nbytes: int
    last_used: int


class _Cache:
    """All that one function keeps."""

    def __init__(self) -> None:
        self.compiled: dict[tuple[Any, ...], _Compiled] = {}
        self.constants = Constants()
        self._activations: dict[DeviceState, Activations] = {}
        with ORDER_LOCK:
            _caches.add(self)

    def activations(self, device: DeviceState, nbytes: int, stream: StreamState) -> Activations:
        found = self._activations.get(device)
        if found is None or found.nbytes < nbytes:
            found = None
            self._activations.pop(device, None)  # First, so that the two never take room at once.
            found = self._activations[device] = Activations(device, nbytes, stream)
        return found

    def add(self, key: tuple[Any, ...], compiled: _Compiled) -> None:
        if compiled.program is not None:
            with ORDER_LOCK:
                compiled.program.device.caches.add(self)
        self.compiled[key] = compiled
        self._trim(_KEPT_BYTES)

    def release(self) -> None:
        """Keep only the last program, and with it the weights."""
        self._activations.clear()
        self._trim(-1)

    def _trim(self, most_bytes: int) -> None:
        known = self.compiled.copy()
        sizes = [compiled.nbytes for compiled in known.values()]
        excess = sum(sizes) - max(sizes, default=0) - most_bytes
        if excess > 0:
            for key in sorted(known, key=lambda key: known[key].last_used)[:-1]:
                if excess > 0 or most_bytes < 0:
                    self.compiled.pop(key, None)
                    excess -= known[key].nbytes


@recovering
class JitFunction(Generic[_Parameters, _Result]):
    """A function that `hal.jit` has wrapped. Threads may share it.

    Args:
        function: As for `hal.jit`.
    """

    @recovering
    def __init__(self, function: Callable[_Parameters, _Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache = _Cache()

    def __call__(self, /, *args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        """Queue the function's work on the current stream of its device.

        Args:
            *args: The function's arguments.
            **keywords: Its keyword arguments.

        Returns:
            Its results, as new tensors.

        Raises:
            ArgumentError: Tensors are on several devices, or another argument cannot be hashed.
            CaptureError: The function reads a traced value.
        """
        if TRACE.get():
            return self._function(*args, **keywords)
        compiled, views = self._find(args, keywords)
        program, results = compiled.program, []
        if program is not None:
            if program.written and _is_tangled(views, program.written):
                args, keywords = arguments.replaced((args, keywords), map(Tensor, views), True)
                returned = self._function(*args, **keywords)
                copies = (x.astype(x.dtype) for x in arguments.tensors_in(returned))
                return arguments.replaced(returned, copies)  # type: ignore[no-any-return]
            results = program.run(views, stream_for(program.device), self._cache.activations)
        return arguments.replaced(compiled.nest, map(Tensor, results))  # type: ignore[no-any-return]

    def explain(self, /, *args: _Parameters.args, **keywords: _Parameters.kwargs) -> Explanation:
        """Say which steps a call would run, without running them.

        Args:
            *args: As for a call.
            **keywords: As for a call.

        Returns:
            The steps. Print them for a table.
        """
        program = self._find(args, keywords)[0].program
        if program is None:
            return Explanation(())
        steps = (
            ExplainedStep(
                operations=tuple(name for name, _ in planned.origins),
                labels=tuple(dict.fromkeys(label for _, label in planned.origins if label)),
                entry=planned.step.entry,
                device=str(program.device),
                nbytes=planned.nbytes,
            )
            for planned in program.lowered.steps
        )
        return Explanation(tuple(steps))

    def profile(
        self, /, *args: _Parameters.args, **keywords: _Parameters.kwargs
    ) -> list[ProfileRecord]:
        """Run a call step by step, and wait for it.

        Args:
            *args: As for a call.
            **keywords: As for a call.

        Returns:
            The time of each step of `explain`, under its first label or else its operations.

        Raises:
            ArgumentError: An argument that is written has gaps, or overlaps another.
        """
        compiled, views = self._find(args, keywords)
        if compiled.program is None:
            return []
        if _is_tangled(views, compiled.program.written):
            raise ArgumentError(
                "profile: an argument that the function writes has gaps or overlaps another, so "
                "this call would run the plain function. Pass separate, dense tensors."
            )
        steps = self.explain(*args, **keywords)
        names = [(*step.labels, ", ".join(step.operations))[0] for step in steps]
        stream = facade(compiled.program.device).stream(profiling=True)
        compiled.program.run_apart(
            views, stream_for(compiled.program.device, stream_state(stream)), names
        )
        return stream.profile()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        bound = functools.partial[Any](self, instance)  # type: ignore[arg-type]
        for method in (self.explain, self.profile):
            setattr(bound, method.__name__, types.MethodType(method, instance))
        return bound

    def __repr__(self) -> str:
        return f"hal.jit({self._function!r})"

    def _find(self, args: Any, keywords: dict[str, Any]) -> tuple[_Compiled, list[View]]:
        views: list[View] = []
        parts: list[Any] = [SETTING.get(), len(args)]
        arguments.gather(args, views, parts)
        if keywords:
            arguments.gather([keywords], views, parts)
        cache, key = self._cache, tuple(parts)
        try:
            compiled = cache.compiled.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"jit: an argument that is no tensor, tuple, list or dict is part of a key, so it "
                f"must be hashable ({error})."
            ) from None
        if compiled is None:
            with cache.constants.lock:
                compiled = cache.compiled.get(key) or self._compile(key, (args, keywords), views)
        compiled.last_used = next(_clock)
        return compiled, views

    def _compile(self, key: tuple[Any, ...], call: Any, views: list[View]) -> _Compiled:
        constants = self._cache.constants
        before = constants.made_bytes
        program, nest = compile_call(self._function, call, views, constants)
        steps = len(program.lowered.steps) if program else 0
        nbytes = constants.made_bytes - before + _BYTES_PER_PROGRAM + steps * _BYTES_PER_STEP
        compiled = _Compiled(program, nest, nbytes, next(_clock))
        self._cache.add(key, compiled)
        return compiled


def jit(function: Callable[_Parameters, _Result]) -> JitFunction[_Parameters, _Result]:
    """Compile a function of tensors: trace it, fold and fuse its work, and replay that.

    It is traced again for each new set of shapes, types and strides. Tensors that it closes over
    are constants, copied at the first trace. It cannot read the values that it computes.

    Args:
        function: Its arguments and results are tensors, or tuples, lists and dicts of them. NumPy
            arrays and other DLPack objects count as tensors. Any other argument must be hashable,
            and each new value is traced. Any other result is remembered from the trace.

    Returns:
        A function that gives the same results, within rounding, and has `explain` and `profile`.

    Raises:
        ArgumentError: It cannot be called.

    Example:
        >>> gain = hal.jit(lambda x: hal.sqrt(x * 2 + 1))
        >>> gain(np.float32([4, 12])).numpy().tolist(), len(gain.explain(np.float32([4, 12])))
        ([3.0, 5.0], 1)
    """
    if not callable(function):
        raise ArgumentError(f"jit: {function!r} is no function.")
    return JitFunction(function)


def jit_with(constants: Constants, function: Callable[..., Any]) -> JitFunction[..., Any]:
    """As `jit`, but functions that are given the same constants pack equal weights only once."""
    compiled = JitFunction(function)
    compiled._cache.constants = constants
    return compiled


def _is_tangled(views: Sequence[View], written: Sequence[int]) -> bool:
    """Say whether a written argument has gaps or shares memory, which no trace has seen."""
    if not all(views[number].layout.is_dense for number in written):
        return True
    users: dict[object, list[int]] = {}
    for number, view in enumerate(views):
        users.setdefault(view.record, []).append(number)
    return any(
        other != number and overlap(views[number], views[other])
        for number in written
        for record in views[number].record.with_overlaps()
        for other in users.get(record, ())
    )


def _renew_locks() -> None:
    for cache in _caches:
        cache.constants.lock = new_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
