"""Timing a problem's candidates, on data of its own, and checking the winner."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import (
    ConvProblem,
    DeviceLostError,
    Direction,
    HalError,
    HalWarning,
    OutOfMemoryError,
    Problem,
    TensorSpec,
    UnsupportedError,
    pad_up,
    reference,
)
from hal_core.ops.batching import BATCHED, with_batch
from hal_core.ops.rewrites import operand_names
from hal_core.ops.search import Contender, Search
from hal_core.runtime import staging
from hal_core.runtime.capturing import capturing
from hal_core.runtime.device import Device
from hal_core.runtime.dtypes import is_float
from hal_core.runtime.lane import Step
from hal_core.runtime.layout import dense_layout
from hal_core.runtime.pool import Block
from hal_core.runtime.tensor import Tensor

_PERIOD = 3  # A batch repeats this many samples, so that its reference stays cheap.
_ROUNDS = 5
_ROUND_SECONDS = 300e-6
_MOST_REPEATS = 16
_HEAD_START = 0.96  # Of the default choice, so that noise in a near tie does not displace it.
_REMATCHES = 2
_HOPELESS = 4  # So many times the best, at the first attempt, is not timed further.


def fastest(search: Search) -> Contender | None:
    """Return the fastest candidate whose result is right; None if there was nothing to decide.

    Wrong ones are excluded on the way. Results are checked from the fastest on, until one passes.
    """
    problem = search.task.problem
    assert problem is not None
    contenders = search.worth_timing()
    if len(contenders) < 2 or any(spec and not is_float(spec.dtype) for spec in problem.operands):
        return None
    if getattr(problem, "scalar", None) is not None:
        return None  # Each number would be a problem of its own, and could overflow the trial.
    try:
        with capturing(None), contextlib.closing(_Trial(search.device, problem)) as trial:
            best = math.inf
            for contender in contenders:
                with _excluded_on_failure(contender):
                    contender.seconds = trial.time(contender, best)
                    best = min(best, contender.seconds)
            _rematch(trial, search, contenders, best)
            for contender in _by_speed(contenders, search.first_buildable()):
                with _excluded_on_failure(contender):
                    trial.check(contender)
                    return contender
    except OutOfMemoryError:
        pass  # Without room for the trial's data, the default choice stands.
    return None


def _rematch(trial: _Trial, search: Search, contenders: list[Contender], best: float) -> None:
    """Time the default choice and one that beats it again, and keep the least time of each.

    A busy machine only adds time, and may have been busy for one of the two alone.
    """
    for _ in range(_REMATCHES):
        guess = search.first_buildable()
        ranked = _by_speed(contenders, guess)
        if guess is None or not ranked or ranked[0] is guess:
            return
        for contender in (guess, ranked[0]):
            with _excluded_on_failure(contender):
                again = trial.time(contender, best)
                contender.seconds = min(contender.seconds or again, again)


def _by_speed(contenders: list[Contender], guess: Contender | None) -> list[Contender]:
    timed = [contender for contender in contenders if contender.excluded is None]
    return sorted(timed, key=lambda c: (c.seconds or 0.0) * (_HEAD_START if c is guess else 1))


@contextlib.contextmanager
def _excluded_on_failure(contender: Contender) -> Iterator[None]:
    try:
        yield
    except DeviceLostError:
        raise
    except HalError as error:
        contender.excluded = str(error)
        if not isinstance(error, OutOfMemoryError):
            warnings.warn(f"Tuning drops {contender.entry.name}: {error}", HalWarning, stacklevel=2)


class _Trial:
    """Random operands on a stream of their own. All its memory goes back to the driver."""

    def __init__(self, device: Device, problem: Problem) -> None:
        self._device = device
        self._problem = problem
        self._stream = device.stream()
        self._blocks: list[Block] = []
        self._operands: list[Tensor | None] = []
        self._samples: list[Any] = []
        self._expected: NDArray[Any] | None = None

    def time(self, contender: Contender, best: float) -> float:
        """Return the seconds of one run."""
        with self._prepared(contender) as (step, buffers):
            first = self._seconds(step, buffers, 1, 1)
            if first > max(_HOPELESS * best, 10e-3):
                return first
            repeats = min(math.ceil(_ROUND_SECONDS / max(first / 4, 1e-7)), _MOST_REPEATS)
            return self._seconds(step, buffers, repeats, _ROUNDS)

    def check(self, contender: Contender) -> None:
        """Raise unless a run gives the reference's result."""
        spec = self._problem.operands[-1]
        assert spec is not None
        results = []
        low, high = spec.extent
        with self._prepared(contender) as (step, buffers):
            self._run(lambda native: native.fill(buffers[-1].at(low), 0xFF, high - low))  # NaN
            self._stream._queue(step, buffers, (), ())
            self._run(lambda native: results.append(staging.fetch(native, buffers[-1], spec)))
        result, expected = results[0], self._reference()
        period = len(expected)
        error = max(
            reference.relative_error(part, expected[: len(part)])
            for part in (result[first : first + period] for first in range(0, len(result), period))
        )
        tolerance = reference.TOLERANCE[spec.dtype.name]
        if contender.entry.reduced_precision:
            tolerance = max(tolerance, reference.REDUCED_PRECISION_TOLERANCE)
        # Results as small as a long softmax's have few bits in half precision.
        smallest = float(np.ones(1, f"u{spec.dtype.itemsize}").view(spec.dtype)[0])  # Subnormal.
        if not error <= tolerance + smallest / (float(np.abs(expected).max()) or 1.0):
            raise UnsupportedError(f"its result is wrong (relative error {error:.3g})")

    def close(self) -> None:
        """Free the stream and the memory."""
        self._stream.close()
        self._operands.clear()
        self._discard()

    def _fill_operands(self) -> None:
        random = np.random.default_rng(0)
        problem = self._problem
        operands: list[Tensor | None] = []
        self._samples.clear()
        for name, spec in zip(operand_names(problem), problem.operands, strict=True):
            tensor = None if spec is None else self._allocate(spec.extent[1] - spec.extent[0])
            operands.append(tensor)
            if len(operands) < len(problem.operands):
                periodic = isinstance(problem, ConvProblem) and name in BATCHED
                self._samples.append(
                    self._fill(tensor, spec, periodic, random)
                    if tensor is not None and spec
                    else None
                )
        self._operands = operands

    def _fill(
        self, tensor: Tensor, spec: TensorSpec, periodic: bool, random: np.random.Generator
    ) -> NDArray[Any]:
        span, view = staging.host_mirror(spec)
        period = min(_PERIOD, len(view)) if periodic else len(view)
        # Small values, so that long sums stay within half precision.
        view[:period] = random.random((period, *spec.shape[1:]), np.float32) / 2 - 0.25
        for sample in range(period, len(view)):
            view[sample] = view[sample % period]
        tensor.copy_from(span, stream=self._stream).synchronize()
        return view[:period].copy()

    def _reference(self) -> NDArray[Any]:
        if self._expected is None:
            problem, samples = self._problem, list(self._samples)
            if isinstance(problem, ConvProblem):
                batch = problem.x.shape[0]
                if problem.direction is Direction.BACKWARD_WEIGHTS:
                    counts = np.bincount(np.arange(batch) % _PERIOD).astype(np.float64)
                    samples[1] = (samples[1].astype(np.float64).T * counts).T
                problem = with_batch(problem, min(batch, _PERIOD))
            self._expected = reference.solve(problem, samples)
        return self._expected

    @contextlib.contextmanager
    def _prepared(self, contender: Contender) -> Iterator[tuple[Step, list[Any]]]:
        if not self._operands:
            self._fill_operands()
        entry, run, pack = contender.entry, contender.run, contender.pack
        assert run is not None
        specs = self._problem.operands
        buffers: list[Any] = [
            tensor._buffer.at(-spec.extent[0]) if tensor is not None and spec else None
            for tensor, spec in zip(self._operands, specs, strict=True)
        ]
        packed_bytes = pad_up(entry.packing.nbytes, 256) if entry.packing else 0
        scratch = self._allocate(packed_bytes + entry.workspace_bytes or 1)
        start = scratch._buffer
        workspace = start.at(packed_bytes) if entry.workspace_bytes else None
        try:
            if pack is not None:
                self._run(lambda native: pack(native, (buffers[1], start), None))
                buffers[1] = start
            yield Step("tuning", entry.name, lambda s, b, _: run(s, b, workspace)), buffers
        finally:
            try:
                self._stream.synchronize()
            finally:
                del scratch
                self._discard()

    def _seconds(self, step: Step, buffers: list[Any], repeats: int, rounds: int) -> float:
        stream = self._stream
        # A graph, because launching from Python takes longer than many kernels run.
        with stream.capture() as graph:
            for _ in range(repeats):
                stream._submit(step, buffers, (), ())
        if rounds > 1:
            graph.replay()
        times = []
        for _ in range(rounds):
            stream.synchronize()
            began = time.perf_counter()
            try:
                start = stream.record(timing=True)
            except UnsupportedError:
                graph.replay().synchronize()
                times.append(time.perf_counter() - began)
                continue
            graph.replay()
            end = stream.record(timing=True)
            end.synchronize()
            times.append(start.elapsed(end))
        return statistics.median(times) / repeats

    def _run(self, work: Callable[[Any], None]) -> None:
        self._stream._queue(Step("tuning", "core:tuning", lambda s, *_: work(s)), (), (), ())
        self._stream.synchronize()

    def _allocate(self, nbytes: int) -> Tensor:
        allocation = self._device._open().pool.allocate(nbytes, None, exact=True)
        block = allocation.block
        self._blocks.append(block)
        layout = dense_layout(self._device, (nbytes,), np.dtype(np.uint8))
        return Tensor(layout, block.buffer, block, allocation)

    def _discard(self) -> None:
        live = {tensor._record for tensor in self._operands if tensor is not None}
        for block in self._blocks:
            if block not in live:
                self._device._open().pool.discard(block)
        self._blocks = [block for block in self._blocks if block in live]
