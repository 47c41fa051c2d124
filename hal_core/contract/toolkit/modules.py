"""Finding a plugin's entries by the type of the problem."""

import importlib.util

from hal_core.contract.entries import Entry
from hal_core.contract.problem import Problem


def entries_by_module(package: str, context: object, problem: Problem) -> list[Entry]:
    """Answer `hal_entries` from a module for each operation, imported only when it is needed.

    Args:
        package: Has `conv.py` for a ConvProblem, and so on, with `entries(context, problem)`.
        context: Passed on to that function.
        problem: Any problem.

    Returns:
        The entries; none for a third party's problem, or if the package has no such module.
    """
    home, _, name = type(problem).__module__.rpartition(".")
    if home != "hal_core.contract.operations" or not importlib.util.find_spec(f"{package}.{name}"):
        return []
    return list(importlib.import_module(f"{package}.{name}").entries(context, problem))
