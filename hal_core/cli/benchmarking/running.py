"""Runs one case on a device, through the public API."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.cli.benchmarking.operands import (
    Operands,
    channels_first,
    error_of,
    expected_results,
    in_layout,
    make_operands,
    tolerance_of,
)
from hal_core.cli.benchmarking.shapes import Case, Pass
from hal_core.contract._arrays import as_dtype
from hal_core.contract.reference import Array

_ROUND_SECONDS = 2e-3
_MOST_CALLS_A_ROUND = 20
_CASE_SECONDS = 0.1
_MOST_ROUNDS = 9


@dataclass(frozen=True, kw_only=True)
class Result:
    """What came of a case. What was not measured is None."""

    case: Case
    entry: str | None = None
    seconds: float | None = None
    error: float | None = None
    failure: str | None = None
    """Why it could not run."""

    @property
    def wrong(self) -> bool:
        """It ran, and its output differs from the reference's by more than its type allows."""
        return self.error is not None and not self.error <= tolerance_of(self.case)

    @property
    def gflops(self) -> float | None:
        """The rate of a direct convolution that would take as long."""
        return self.case.shape.flops / self.seconds / 1e9 if self.seconds else None


class Trial:
    """A case with its tensors on a device. Outputs start as NaN, so what is unwritten shows."""

    def __init__(self, device: hal.Device, case: Case, operands: Operands) -> None:
        self._case = case
        shape, dtype = case.shape, as_dtype(case.types[2])
        self._geometry = {**shape.geometry, "layout": case.layout}
        self._first, self._second = device.tensor(operands.first), device.tensor(operands.second)

        def filled(sizes: Sequence[int], value: float) -> hal.Tensor:
            value = 99 if dtype.kind in "iu" else value
            return device.tensor(np.full(in_layout(sizes, case.layout), value, dtype))

        if case.direction.is_forward:
            bias = None if operands.bias is None else device.tensor(operands.bias)
            fused: dict[str, Any] = {"activation": case.activation}
            fused |= {"quantization": operands.quantization}
            self._layer = hal.Conv(self._second, bias, **fused, **self._geometry)
            self._out = filled(shape.y_shape, math.nan)
        elif case.direction is Pass.BWD_D:
            self._gradient: Callable[..., hal.Tensor] = hal.conv_backward_data
            self._out = filled(shape.x_shape, math.nan)
        else:
            self._gradient = hal.conv_backward_weights
            self._out = filled(shape.w_shape, math.nan)
        if case.direction is Pass.BWD_WB:
            # A bias is the weight of a one-tap kernel over a channel of ones.
            batch, channels, *sizes = shape.y_shape
            self._ones = filled((batch, 1, *sizes), 1)
            self._bias_out = filled((channels, 1, *[1] * len(sizes)), math.nan)

    def plan(self) -> hal.Plan:
        """Return the plan of the case's main operation."""
        if self._case.direction.is_forward:
            return self._layer.plan(self._first)
        operands = self._first, self._second, self._out.shape
        return hal.plan(self._gradient, *operands, **self._geometry)

    def submit(self) -> None:
        """Queue one run on the current stream."""
        if self._case.direction.is_forward:
            self._layer(self._first, out=self._out)
            return
        self._gradient(self._first, self._second, self._out.shape, out=self._out, **self._geometry)
        if self._case.direction is Pass.BWD_WB:
            out, layout = self._bias_out, self._case.layout
            hal.conv_backward_weights(self._ones, self._second, out.shape, layout=layout, out=out)

    def results(self) -> list[Array]:
        """Wait for the outputs, and return them channels first."""
        results = [channels_first(self._out.numpy(), self._case.layout)]
        if self._case.direction is Pass.BWD_WB:
            results.append(self._bias_out.numpy().ravel())
        return results


def run_case(device: hal.Device, stream: hal.Stream, case: Case, *, check: bool) -> Result:
    """Time a case, and check it if asked. One that the device cannot run gives a failure."""
    try:
        operands = make_operands(case)
        with stream:
            trial = Trial(device, case, operands)
            entry = trial.plan().entry
            seconds = _time(stream, trial)
        error = None
        if check:
            error = max(map(error_of, trial.results(), expected_results(case, operands)))
            if not device.info.is_accelerator:
                settle()  # The reference's BLAS threads spin on, and would slow the next case.
    # The ArgumentError is for a sum of integers that could overflow.
    except (hal.UnsupportedError, hal.ArgumentError, hal.BackendError, MemoryError) as failure:
        return Result(case=case, failure=str(failure) or type(failure).__name__)
    return Result(case=case, entry=entry, seconds=seconds, error=error)


def settle() -> None:
    """Wait, for a second at most, until none of this process's threads is spinning."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def _time(stream: hal.Stream, trial: Trial) -> float:
    """Return the median seconds of one run. Replaying a graph leaves out the calls' own cost."""
    for _ in range(2):  # the first run compiles
        began = time.perf_counter()
        trial.submit()
        stream.synchronize()
        once = time.perf_counter() - began
    if once > _CASE_SECONDS:
        return once
    calls = min(math.ceil(_ROUND_SECONDS / once), _MOST_CALLS_A_ROUND)
    with stream.capture() as graph:
        for _ in range(calls):
            trial.submit()
    rounds: list[float] = []
    while len(rounds) < 3 or (len(rounds) < _MOST_ROUNDS and sum(rounds) < _CASE_SECONDS):
        began = time.perf_counter()
        graph.replay().synchronize()
        rounds.append(time.perf_counter() - began)
    graph.close()
    return statistics.median(rounds) / calls
