"""Coming through an exception that may fall on any line: Ctrl-C, MemoryError, a signal's own.

A change of shared state is ordered so that stopping half way loses something at worst, and never
lends a thing twice. What it leaves behind is put right in one place, `recover`, on the way out of
the public call: it frees the locks that the thread still holds, and runs each part's mender.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from hal_core.contract.errors import HalError

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_menders: list[Callable[[], None]] = []
_entrances: set[CodeType] = set()


def new_lock() -> threading.RLock:
    """Return a lock that no interrupted call can leave held."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def mender(function: Callable[[], None]) -> Callable[[], None]:
    """Have `recover` call this. It must be harmless where nothing is amiss."""
    _menders.append(function)
    return function


def recover(error: BaseException) -> None:
    """Put right what this exception has cut short, unless an outer call is still to do so."""
    if isinstance(error, HalError) and error.__context__ is None:
        return  # We raised it, at a place of our choosing.
    frame = sys._getframe(1).f_back
    while frame is not None:
        if frame.f_code in _entrances:
            return
        frame = frame.f_back
    for reference in _locks.valuerefs():
        lock = reference()
        while lock is not None and lock._is_owned():
            lock.release()
    for mend in _menders:
        mend()


def entrance(function: _Callable) -> _Callable:
    """Mark a function that calls `recover` itself, where a wrapper would cost too much."""
    _entrances.add(function.__code__)
    return function


def recovering(target: _Callable) -> _Callable:
    """Make a function, or each public method and property of a class, recover when cut short."""
    if isinstance(target, type):
        for name, member in vars(target).copy().items():
            if isinstance(member, FunctionType) and (name[0] != "_" or name == "__call__"):
                setattr(target, name, recovering(member))
            elif isinstance(member, property) and member.fget and name[0] != "_":
                setattr(target, name, member.getter(recovering(member.fget)))
        return target

    @functools.wraps(target)
    @entrance
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            return target(*args, **keywords)
        except BaseException as error:
            recover(error)
            raise

    return cast(_Callable, call)


class _Exit(functools.partial[None]):
    """The `__exit__` of one `with` statement, which alone holds it."""

    def __del__(self) -> None:
        self.args[0]._end()


class _ExitProperty(property):
    def __call__(_, self: Scope, *exception: Any) -> None:  # ExitStack asks the class.
        self._exit(*exception)


class Scope:
    """A context manager that ends even if Ctrl-C falls as `__enter__` or `__exit__` begins.

    No `try` covers a function's first instruction. But however a `with` statement ends, it drops
    the `__exit__` that it looked up, and no Python code runs before that look-up.
    """

    def _end(self) -> None:
        """Do what is left of ending it. It is called again after a whole `_exit`."""
        raise NotImplementedError

    def _exit(self, *exception: Any) -> None:
        self._end()

    def __getattribute__(self, name: str) -> Any:
        # Only a `with` statement gets past this, so a debugger's look ends nothing.
        return super().__getattribute__("_exit" if name == "__exit__" else name)

    __exit__ = _ExitProperty(functools.partial(_Exit, lambda scope, *error: scope._exit(*error)))
