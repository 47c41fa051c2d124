"""What an adapter says when its framework is not installed."""

from __future__ import annotations

import importlib


def require(name: str) -> None:
    """Import the framework that the extra of this name installs."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # It is there but broken, and its own error says more.
            raise
        raise ModuleNotFoundError(
            f"hal_core.integrations.{name} needs {name}, which is not installed. Run "
            f"`pip install {name}`, or `pip install '.[{name}]'` in the project's checkout.",
            name=name,
        ) from None
