"""Pausing the collector of cycles while many objects are made that are no garbage."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from hal_core.contract._recovery import mender, recovering

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_pausers: set[int] = set()


def uncollected(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function pause the collector, which would walk its objects again and again.

    That would make the time to read or trace a graph grow faster than its size.
    """

    @recovering
    @functools.wraps(function)
    def call(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if not gc.isenabled():
            return function(*args, **keywords)
        try:
            _pausers.add(threading.get_ident())
            gc.disable()
            return function(*args, **keywords)
        finally:
            _resume()

    return call


@mender
def _resume() -> None:
    if threading.get_ident() in _pausers:
        gc.enable()
        _pausers.discard(threading.get_ident())


def _resume_in_child() -> None:
    if _pausers:
        gc.enable()
        _pausers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
