"""What each operation means, in plain float64 NumPy. It is the judge of every entry, not one.

Axes are channels-first, and geometry is given in full, as in the problems. This module loads
NumPy, so it is imported by its own name and not through `hal_core.contract`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from hal_core.contract._arrays import (
    REDUCED_PRECISION_TOLERANCE as REDUCED_PRECISION_TOLERANCE,
    TOLERANCE as TOLERANCE,
    relative_error as relative_error,
)
from hal_core.contract.operations._epilogue import activate as activate
from hal_core.contract.operations.conv import (
    conv as conv,
    conv_backward_data as conv_backward_data,
    conv_backward_weights as conv_backward_weights,
)
from hal_core.contract.operations.matmul import matmul as matmul
from hal_core.contract.operations.pool import pool as pool
from hal_core.contract.operations.softmax import (
    softmax as softmax,
    softmax_backward as softmax_backward,
)
from hal_core.contract.problem import Problem as Problem

Array: TypeAlias = NDArray[Any]
Sizes: TypeAlias = Sequence[int]
Padding: TypeAlias = Sequence[tuple[int, int]]


def solve(problem: Problem, inputs: Sequence[Any]) -> Any:
    """Return a problem's output, or a tuple of several, given an array or None for each input.

    The result is float64, except that a copy keeps its input's type.
    """
    results = problem.solve(inputs)
    return results[0] if len(results) == 1 else results
