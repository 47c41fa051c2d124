"""The portable kernels, and beside them those that are faster for using local memory."""

from collections.abc import Callable
from typing import Any

from hal_core import contract
from hal_opencl import kernels
from hal_opencl.entries import products, softmax

_TILED: dict[type[contract.Problem], Callable[..., list[contract.Entry]]] = {
    contract.ConvProblem: products.conv_entries,
    contract.MatmulProblem: products.matmul_entries,
}


def offer(context: Any, problem: contract.Problem) -> list[contract.Entry]:
    """Return the entries for a problem; none for one that the device has no arithmetic for."""
    portable, tiled = kernels.portable(context).entries(problem), _TILED.get(type(problem))
    if portable and type(problem) is contract.SoftmaxProblem:
        return softmax.entries(context, problem)  # It shares rows too, and needs no workspace.
    return [*tiled(context, problem), *portable] if tiled and portable else portable
