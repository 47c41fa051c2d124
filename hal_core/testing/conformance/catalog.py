"""What a check is, and the list of them all."""

from __future__ import annotations

import fnmatch
import importlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from hal_core.contract import ArgumentError
from hal_core.contract._arrays import FLOAT_TYPES as FLOAT_TYPES

if TYPE_CHECKING:
    from hal_core.testing.conformance.subject import Subject

_MODULES = (
    "enumeration",
    "memory",
    "copies",
    "streams",
    "events",
    "ordering",
    "graphs",
    "launch",
    "elementwise",
    "conv",
    "softmax",
    "pool",
    "matmul",
    "primitives",
    "large",
)


class Status(StrEnum):
    """Who provides a capability, or that it is wrong."""

    NATIVE = "native"
    CORE = "core"
    UNSUPPORTED = "unsupported"
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    """What a check found."""

    status: Status
    detail: str = ""
    partly_native: bool = False
    """The plugin did some of the work, but too little for the status to be native."""


class ConformanceError(AssertionError):
    """The backend broke the contract."""


@dataclass(frozen=True)
class Check:
    """A function that returns a Finding, or raises if the backend is wrong."""

    name: str
    function: Callable[[Subject], Finding]


_Function = TypeVar("_Function", bound=Callable[..., Finding])
_declared: dict[str, list[Check]] = {}


def check(name: str, **variants: Iterable[str]) -> Callable[[_Function], _Function]:
    """Declare a check for each combination of `variants`, which also fill in `name`'s fields."""

    def declare(function: _Function) -> _Function:
        siblings = _declared.setdefault(function.__module__.rpartition(".")[2], [])
        for values in itertools.product(*variants.values()):
            chosen = dict(zip(variants, values, strict=True))
            siblings.append(Check(name.format(**chosen), partial(function, **chosen)))
        return function

    return declare


def checks(patterns: Sequence[str] = ()) -> list[Check]:
    """List the checks whose names match any of the patterns, or all; foundations come first."""
    for module in _MODULES:
        importlib.import_module(f"{__package__}.checks.{module}")
    found = [declared for module in _MODULES for declared in _declared[module]]
    found += importlib.import_module(f"{__package__}.checks.operations").defined_checks()
    for pattern in patterns:
        if not any(matches(declared.name, [pattern]) for declared in found):
            areas = ", ".join(dict.fromkeys(one.name.partition(".")[0] for one in found))
            raise ArgumentError(
                f'No check matches {pattern!r}. Use a pattern such as "conv.*.float16", or one of '
                f"{areas}."
            )
    return [declared for declared in found if not patterns or matches(declared.name, patterns)]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Say whether a shell-style pattern gives a check's name, or the part of it before a dot."""
    return any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)


def require(condition: object, fault: str) -> None:
    """Fail the check unless `condition` holds. Unlike `assert`, it survives `python -O`."""
    if not condition:
        raise ConformanceError(fault)


def native(detail: str = "") -> Finding:
    """The plugin provides the capability, and it is right."""
    return Finding(Status.NATIVE, detail)


def core(detail: str = "") -> Finding:
    """The core provides the capability, and it is right on this backend."""
    return Finding(Status.CORE, detail)


def unsupported(reason: str) -> Finding:
    """The backend lacks the capability, or it cannot be checked here."""
    return Finding(Status.UNSUPPORTED, reason)
