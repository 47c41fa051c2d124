"""One module for each kind of problem."""

from collections.abc import Callable
from typing import Any

from hal_core import contract
from hal_opencl.entries import elementwise, pool, products, softmax

_ARITHMETIC: dict[type[contract.Problem], Callable[..., list[contract.Entry]]] = {
    contract.ConvProblem: products.conv_entries,
    contract.MatmulProblem: products.matmul_entries,
    contract.PoolProblem: pool.entries,
    contract.SoftmaxProblem: softmax.entries,
}


def offer(context: Any, problem: contract.Problem) -> list[contract.Entry]:
    """Return the entries for a problem; none for a type that has no kernel here."""
    if type(problem) is contract.ElementwiseProblem:  # A copy may need no arithmetic.
        return elementwise.entries(context, problem)
    entries = _ARITHMETIC.get(type(problem))
    return entries(context, problem) if entries and context.computes(problem) else []
