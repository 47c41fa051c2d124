"""Operations by their names: the core's own, and those that plugins define."""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil

from hal_core.contract import ArgumentError, Operation, operations
from hal_core.discovery.registry import registry


@functools.cache
def built_in() -> dict[str, Operation]:
    """Return each operation that a file of `contract.operations` holds."""
    files = pkgutil.iter_modules(operations.__path__, f"{operations.__name__}.")
    values = (
        value for file in files for value in vars(importlib.import_module(file.name)).values()
    )
    return {value.name: value for value in values if isinstance(value, Operation)}


def find_operation(name: object) -> Operation:
    """Return the operation of this name, or raise ArgumentError."""
    owner, colon, _ = str(name).partition(":")
    plugin = registry().plugin(owner) if colon else None
    known = plugin.operations if plugin else built_in()
    if isinstance(name, str) and name in known:
        return known[name]
    advice = "".join(
        f" Did you mean {n!r}?" for n in difflib.get_close_matches(str(name), known, 1)
    )
    if colon and not plugin:
        advice = f" No working plugin is called {owner!r}: `hal doctor` lists them."
    raise ArgumentError(f'There is no operation {name!r}. A plugin\'s is "plugin:name".{advice}')
