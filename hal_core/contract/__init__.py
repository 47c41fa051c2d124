"""All that a plugin imports. It only grows, and importing it does not load NumPy.

`__init__.pyi` lists the names, which are imported at their first use.
"""

import importlib.util

import lazy_loader

_exported, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    is_module = name not in __all__ and importlib.util.find_spec(f"{__name__}.{name}")
    return importlib.import_module(f"{__name__}.{name}") if is_module else _exported(name)
