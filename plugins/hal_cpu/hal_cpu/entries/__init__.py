"""From problems to programs: which kernels run, on which tiles."""

import importlib

from hal_core import contract

# By name, so that a program loads only the kernels of the operations that it uses.
_MODULES: dict[type[contract.Problem], str] = {
    contract.ConvProblem: "conv",
    contract.ElementwiseProblem: "elementwise",
    contract.MatmulProblem: "matmul",
    contract.PoolProblem: "pooling",
    contract.SoftmaxProblem: "softmax",
}


def offer(machine: object, problem: contract.Problem) -> list[contract.Entry]:
    """Return the entries for a problem; none for a type that has no module here."""
    module = _MODULES.get(type(problem))
    if module is None:
        return []
    return list(importlib.import_module(f"{__name__}.{module}").entries(machine, problem))
