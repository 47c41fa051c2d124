"""Names for the parts of a traced function."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar

LABEL: ContextVar[str | None] = ContextVar("hal_label", default=None)


class _Label:  # A class, since a generator would cost an adapter more than its node does.
    __slots__ = ("_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._outer = LABEL.set(self._name)

    def __exit__(self, *exception: object) -> None:
        LABEL.reset(self._outer)


def label(name: str) -> AbstractContextManager[None]:
    """Name the operations that `hal.jit` traces in a `with` block, for `explain` and `profile`.

    Args:
        name: Any text, such as a layer's name.

    Returns:
        A context manager.
    """
    return _Label(str(name))
