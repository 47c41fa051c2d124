"""Reporting what ran where."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import hal_core as hal

WATCHERS: list[list[hal.ExplainedStep]] = []
"""Not for each thread, because autograd runs backward graphs in threads of its own."""


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> hal.Explanation:
    """Call a function, and say what the graphs that hal has compiled ran meanwhile.

    Args:
        function: A compiled model, or any function that calls some, such as a training step.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Returns:
        The steps in their order. An operator that ran in torch has the entry "torch".

    Raises:
        ArgumentError: The function cannot be called.
    """
    if not callable(function):
        raise hal.ArgumentError(f"explain: {function!r} is no function. Pass a compiled model.")
    steps: list[hal.ExplainedStep] = []
    WATCHERS.append(steps)
    try:
        function(*args, **kwargs)
    finally:
        WATCHERS[:] = [other for other in WATCHERS if other is not steps]
    return hal.Explanation(tuple(steps))
