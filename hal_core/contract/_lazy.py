"""Putting an import off, where lazy_loader's own way is not safe between threads."""

import importlib
from typing import Any


class LazyModule:
    """Stands for a module, which is imported when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(importlib.import_module(self._name), name))
