"""The options in force, for each thread and task."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from typing import Any, TypedDict, Unpack

from hal_core.contract import ArgumentError, BoundedCache, Options
from hal_core.contract._arguments import as_flag
from hal_core.contract.sizes import parse_size
from hal_core.runtime.streams.tracing import TRACE


class Setting:
    """Options that are hashed by identity, which keeps a plan's key cheap."""

    __slots__ = ("options",)

    def __init__(self, options: Options) -> None:
        self.options = options


class _Changes(TypedDict, total=False):
    tune: bool
    deterministic: bool
    allow_tf32: bool
    direct_only: bool
    workspace_limit: int | str | None
    entry: str | None
    host_fallback: bool


_DEFAULT = Setting(Options())
SETTING: ContextVar[Setting] = ContextVar("hal_options", default=_DEFAULT)
_settings: BoundedCache[Options, Setting] = BoundedCache(256)
_settings.put(_DEFAULT.options, _DEFAULT)


def current_options() -> Options:
    """Ask what `hal.options` has set in this thread or task.

    Returns:
        The options that an operation called now would use.
    """
    return SETTING.get().options


def options(**changes: Unpack[_Changes]) -> AbstractContextManager[Options]:
    """Change how operations are run, inside a `with` block in this thread or task.

    Args:
        **changes: Any of these. Those left out are inherited.
            tune (False): Time the candidates, and remember the winner on disk.
            deterministic (False): Use only entries that give the same bits on every run.
            allow_tf32 (False): Allow entries that round float32 operands to fewer bits.
            direct_only (False): Exclude Winograd and FFT, whose errors and NaN spread further.
            workspace_limit (None): The most scratch memory for one operation, in bytes or as a
                text such as "64MiB".
            entry (None): Use the entry of this name, from a plan's candidates, or fail.
            host_fallback (False): Run on the host, with a warning, what no entry can do.

    Returns:
        A context manager, which gives the options then in force.

    Raises:
        ArgumentError: There is no such option, or its value is of the wrong kind.

    Example:
        >>> with hal.options(workspace_limit="1MiB"):
        ...     hal.current_options().workspace_limit
        1048576
    """
    return _applied({name: _checked(name, value) for name, value in changes.items()})


@contextmanager
def _applied(changes: dict[str, Any]) -> Iterator[Options]:
    merged = replace(current_options(), **changes)
    # No plan has a new setting in its key, so a traced call never finds one, and never runs.
    shared = not TRACE.get() and (_settings.get(merged) or _settings.put(merged, Setting(merged)))
    token = SETTING.set(shared or Setting(merged))
    try:
        yield merged
    finally:
        SETTING.reset(token)


def _checked(name: str, value: object) -> object:
    known = [field.name for field in fields(Options)]
    if name not in known:
        raise ArgumentError(f"There is no option {name!r}. The options are: {', '.join(known)}.")
    if name == "workspace_limit":
        return None if value is None else parse_size(value, name)
    if name != "entry":
        return as_flag(value, name)
    if value is None or isinstance(value, str):
        return value
    raise ArgumentError(f"entry is {value!r}, but must be a name from a plan's candidates.")
