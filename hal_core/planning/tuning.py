"""Timing a problem's candidates, on data of its own, and checking the winner."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from hal_core import contract
from hal_core.contract import HalError, OutOfMemoryError, Problem, TensorSpec
from hal_core.contract._arrays import REDUCED_PRECISION_TOLERANCE, Array, relative_error
from hal_core.planning.batching import batch_of, with_batch
from hal_core.planning.search import EntryCandidate, Search
from hal_core.runtime.copies import blocking, with_host
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.pool import Block
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.stream import Stream
from hal_core.runtime.streams.recording import CAPTURE, Recording
from hal_core.runtime.streams.state import new_stream
from hal_core.runtime.tensors.layout import dense_layout
from hal_core.runtime.tensors.view import View

_PERIOD = 3  # A batch repeats this many samples, so that its reference stays cheap.
_ROUNDS = 5
_ROUND_SECONDS = 300e-6
_MOST_REPEATS = 16
_HEAD_START = 0.96  # Of the default choice, so that noise in a near tie does not displace it.
_REMATCHES = 2
_HOPELESS = 4  # So many times the best, at the first attempt, is not timed further.


def fastest(search: Search) -> EntryCandidate | None:
    """Return the fastest candidate whose result is right; None if there was nothing to decide.

    Wrong ones are excluded on the way. Results are checked from the fastest on, until one passes.
    """
    # In a context of its own, where it may capture and wait whatever the caller is doing.
    context = contextvars.copy_context()
    context.run(CAPTURE.set, None)
    return context.run(_fastest, search)


def _fastest(search: Search) -> EntryCandidate | None:
    problem, candidates = search.problem, search.worth_timing()
    if problem is None or len(candidates) < 2:
        return None
    try:
        with contextlib.closing(_Trial(search.device, problem)) as trial:
            best = math.inf
            for candidate in candidates:
                with _excluded_on_failure(candidate):
                    candidate.seconds = trial.time(candidate, best)
                    best = min(best, candidate.seconds)
            _rematch(trial, search, candidates, best)
            for candidate in _by_speed(candidates, search.best()):
                with _excluded_on_failure(candidate):
                    trial.check(candidate)
                    return candidate
    except OutOfMemoryError:
        pass  # Without room for the trial's data, the default choice stands.
    return None


def _rematch(trial: _Trial, search: Search, candidates: list[EntryCandidate], best: float) -> None:
    """Time the default choice and one that beats it again, and keep the least time of each.

    A busy machine only adds time, and may have been busy for one of the two alone.
    """
    for _ in range(_REMATCHES):
        guess = search.best()
        ranked = _by_speed(candidates, guess)
        if guess is None or not ranked or ranked[0] is guess:
            return
        for candidate in (guess, ranked[0]):
            with _excluded_on_failure(candidate):
                again = trial.time(candidate, best)
                candidate.seconds = min(candidate.seconds or again, again)


def _by_speed(
    candidates: list[EntryCandidate], guess: EntryCandidate | None
) -> list[EntryCandidate]:
    timed = [candidate for candidate in candidates if candidate.excluded is None]
    return sorted(timed, key=lambda c: (c.seconds or 0.0) * (_HEAD_START if c is guess else 1))


@contextlib.contextmanager
def _excluded_on_failure(candidate: EntryCandidate) -> Iterator[None]:
    try:
        yield
    except contract.DeviceLostError:
        raise
    except HalError as error:
        candidate.excluded = str(error)
        if not isinstance(error, OutOfMemoryError):
            warnings.warn(
                f"Tuning drops {candidate.entry.name}: {error}", contract.HalWarning, stacklevel=2
            )


class _Trial:
    """Random operands on a stream of their own. All its memory goes back to the driver."""

    def __init__(self, device: DeviceState, problem: Problem) -> None:
        self._problem = problem
        self._state = new_stream(device, device.priority_range.default)
        self._stream = Stream(self._state)
        self._blocks: list[Block] = []
        self._operands: list[View | None] = []
        self._samples: list[Any] = []

    def time(self, candidate: EntryCandidate, best: float) -> float:
        """Return the seconds of one run."""
        with self._prepared(candidate) as (step, buffers):
            first = self._seconds(step, buffers, 1, 1)
            if first > max(_HOPELESS * best, 10e-3):
                return first
            repeats = min(math.ceil(_ROUND_SECONDS / max(first / 4, 1e-7)), _MOST_REPEATS)
            return self._seconds(step, buffers, repeats, _ROUNDS)

    def check(self, candidate: EntryCandidate) -> None:
        """Raise unless a run gives the reference's results."""
        outputs = self._problem.outputs
        results: list[Array] = []
        with self._prepared(candidate) as (step, buffers):

            def run(native: Any, *unused: object) -> None:
                written = list(zip(buffers[-len(outputs) :], outputs.values(), strict=True))
                for buffer, spec in written:
                    low, high = spec.extent
                    native.fill(buffer.at(low), 0xFF, high - low)  # NaN
                step.run(native, buffers, None)
                results.extend(blocking.fetch(native, *output) for output in written)

            self._run(run)
        for name, result, expected in zip(outputs, results, self._expected, strict=True):
            tolerance, dtype = self._problem.tolerance(name), result.dtype
            if candidate.entry.reduced_precision:
                tolerance = max(tolerance, REDUCED_PRECISION_TOLERANCE)
            if tolerance and dtype.kind in "iu":
                tolerance /= float(np.abs(expected.astype(np.float64)).max()) or 1.0
            elif tolerance:
                # Results as small as a long softmax's have few bits in half precision.
                subnormal = float(np.ones(1, f"u{dtype.itemsize}").view(dtype)[0])
                tolerance += subnormal / (float(np.abs(expected).max()) or 1.0)
            expected = np.atleast_1d(expected if tolerance else expected.astype(dtype))
            result, period = np.atleast_1d(result), len(expected)
            parts = (result[first : first + period] for first in range(0, len(result), period))
            error = max(relative_error(part, expected[: len(part)]) for part in parts)
            if not error <= tolerance:
                raise contract.UnsupportedError(f"its result is wrong (relative error {error:.3g})")

    def close(self) -> None:
        """Free the stream and the memory."""
        self._stream.close()
        self._operands.clear()
        self._discard()

    def _fill_operands(self) -> None:
        random, problem = np.random.default_rng(0), self._problem
        operands = [
            self._allocate(s.extent[1] - s.extent[0]) if s else None for s in problem.operands
        ]
        self._samples = [
            view and spec and self._fill(view, name, spec, random)
            for name, spec, view in zip(problem.roles, problem.operands, operands, strict=True)
            if name not in problem.outputs
        ]
        self._operands = operands

    def _fill(self, view: View, name: str, spec: TensorSpec, random: np.random.Generator) -> Array:
        span, array = blocking.host_mirror(spec)
        sample = array[:_PERIOD] if name in self._problem.batched else array
        sample[...] = self._problem.draw(name, sample.shape, random)
        for number in range(_PERIOD, len(array) if sample is not array else 0):
            array[number] = sample[number % _PERIOD]
        with_host.upload(view, span, self._state)
        self._stream.synchronize()
        return sample.copy()

    @functools.cached_property
    def _expected(self) -> Sequence[Array]:
        """The right outputs; of one that has the batch's axis, the first period."""
        problem, batched = self._problem, self._problem.batched
        if not batched:
            return problem.solve(self._samples)
        counts = np.bincount(np.arange(batch_of(problem)) % _PERIOD)
        inputs = list(zip(problem.roles, self._samples, strict=False))
        each = [
            with_batch(problem, 1).solve(
                [x if x is None or n not in batched else x[[i]] for n, x in inputs]
            )
            for i in range(len(counts))
        ]
        return [
            np.concatenate(parts) if name in batched else np.tensordot(counts, parts, 1)
            for name, parts in zip(problem.outputs, zip(*each, strict=True), strict=True)
        ]

    @contextlib.contextmanager
    def _prepared(self, candidate: EntryCandidate) -> Iterator[tuple[Step, list[Any]]]:
        if not self._operands:
            self._fill_operands()
        entry, run, pack = candidate.entry, candidate.run, candidate.pack
        assert run is not None
        buffers: list[Any] = [
            view and spec and view.buffer.at(-spec.extent[0])
            for view, spec in zip(self._operands, self._problem.operands, strict=True)
        ]
        for number, role in enumerate(self._problem.roles.values()):
            if role is contract.Role.NUMBER and buffers[number]:
                buffers[number] = contract.Buffer(handle=self._samples[number][()])
        packed_bytes = contract.pad_up(entry.packing.nbytes, 256) if entry.packing else 0
        scratch = self._allocate(packed_bytes + entry.workspace_bytes or 1)
        start = scratch.buffer
        workspace = start.at(packed_bytes) if entry.workspace_bytes else None
        try:
            if pack is not None and entry.packing:
                source, buffers[entry.packing.operand] = buffers[entry.packing.operand], start
                self._run(lambda native, *_: pack(native, (source, start), None))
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
                self._state.submit(step, buffers, (), ())
            # On record, so that an interrupt cannot hand the memory on while this work uses it.
            cast(Recording, CAPTURE.get()).accesses.writes.update(dict.fromkeys(self._blocks))
        if rounds > 1:
            graph.replay()
        times = []
        for _ in range(rounds):
            stream.synchronize()
            began = time.perf_counter()
            try:
                start = stream.record(timing=True)
            except contract.UnsupportedError:
                graph.replay().synchronize()
                times.append(time.perf_counter() - began)
                continue
            graph.replay()
            end = stream.record(timing=True)
            end.synchronize()
            times.append(start.elapsed(end))
        return float(np.median(times)) / repeats

    def _run(self, work: contract.Run) -> None:
        self._state.run_now(Step("tuning", "core:tuning", work), (), (), self._blocks)
        self._stream.synchronize()

    def _allocate(self, nbytes: int) -> View:
        device = self._state.device
        allocation = device.pool.allocate(nbytes, None, exact=True)
        self._blocks.append(block := allocation.block)
        layout = dense_layout(device, (nbytes,), np.dtype(np.uint8))
        return View(layout, block.buffer, block, allocation)

    def _discard(self) -> None:
        live = {view.record for view in self._operands if view is not None}
        for block in self._blocks:
            if block not in live:
                self._state.device.pool.discard(block)
        self._blocks = [block for block in self._blocks if block in live]
