"""Scatter, which is declined."""

from __future__ import annotations

from hal_core.contract import Entry, ScatterProblem, UnsupportedError


def entries(context: object, problem: ScatterProblem) -> list[Entry]:
    """Say why there is none."""
    raise UnsupportedError("the arguments of CNNL's scatter are not known")
