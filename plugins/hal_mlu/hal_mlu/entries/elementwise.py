"""Elementwise work, by its kind."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal_core.contract import ElementwiseKind, ElementwiseProblem, Entry, UnsupportedError
from hal_mlu.entries import activation, arithmetic, copies
from hal_mlu.entries.method import computes_in
from hal_mlu.entries.session import MOST_AXES

if TYPE_CHECKING:
    from hal_mlu.context import MluContext


def entries(context: MluContext, problem: ElementwiseProblem) -> list[Entry]:
    """Offer CNNL's. Only a copy takes gaps; the core uses one to close them for the rest."""
    if problem.y.ndim > MOST_AXES:
        raise UnsupportedError(f"CNNL takes at most {MOST_AXES} axes")
    if problem.kind is ElementwiseKind.COPY:
        return copies.entries(context, problem)
    if not (problem.y.is_contiguous and computes_in(context, problem.y.dtype)):
        return []
    kind = activation if problem.kind is ElementwiseKind.ACTIVATE else arithmetic
    return list(kind.entries(context, problem))
