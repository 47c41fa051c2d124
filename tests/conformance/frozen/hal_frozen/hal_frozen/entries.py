"""Ways to solve problems. Offer only what you can do: the core composes the rest from it."""

from collections.abc import Sequence

import numpy as np

from hal_core.contract import Buffer, Entry, NativeStream, Run, SoftmaxProblem


def softmax(problem: SoftmaxProblem) -> list[Entry]:
    if problem.dy is not None or problem.log or problem.x.dtype != np.float32:
        return []
    shape = problem.x.shape

    def build() -> Run:
        # Compile here. `run` only queues work, and may be called many times.
        def run(stream: NativeStream, buffers: Sequence[Buffer], workspace: None) -> None:
            x, y = (np.ndarray(shape, np.float32, b.handle, b.offset) for b in buffers[::2])
            with np.errstate(invalid="ignore"):
                np.exp(x - x.max(axis=1, keepdims=True), out=y)
                y /= y.sum(axis=1, keepdims=True)

        return run

    return [Entry(name="softmax", build=build)]
