"""What the plugin stands on, for `hal doctor` and for tuning keys."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from hal_core.contract import HalError, LibraryInfo
from hal_core.contract.toolkit import Helper
from hal_mlu import libraries, probe
from hal_mlu.bindings import cndev, cnnl, enums
from hal_mlu.context import MluContext


def describe() -> list[LibraryInfo]:
    """List the libraries, with the problem of each that cannot be used."""
    found = [
        LibraryInfo(name="driver", version=_driver_version()),
        _describe("cndev", cndev.version),
        _describe("cndrv", lambda: _runtime_version("cndrv")),
        _describe("cnrt", lambda: _runtime_version("cnrt")),
        _describe("cnnl", cnnl.version),
    ]
    if found[-1].path:
        header = enums.header_path()
        problem = (
            "Without it the numbers of some enums are guessed, and refused if a check shows them "
            "wrong; conversions, comparisons, hardswish and what needs them are unsupported. "
            "Install CNNL's development files."
        )
        found.append(
            LibraryInfo(name="cnnl.h", path=str(header))
            if header
            else LibraryInfo(name="cnnl.h", problem=problem)
        )
    return found


def _describe(name: str, version: Callable[[], str | None]) -> LibraryInfo:
    path = None
    try:
        path = libraries.load(name).path
        return LibraryInfo(name=name, version=version(), path=path)
    except (HalError, OSError) as error:
        problem = f"{str(error).rstrip('.')}. {getattr(error, 'fix', None) or ''}".strip()
        if path is None and name != "cndev" and f"lib{name}." not in problem:
            return LibraryInfo(name=name)  # One that it needs has the problem, and has said so.
        return LibraryInfo(name=name, path=path, problem=problem)


def _driver_version() -> str | None:
    with contextlib.suppress(HalError):
        for card in cndev.cards():
            return card.driver_version()
    return None


def _runtime_version(name: str) -> str | None:
    if MluContext.any_opened:
        return probe.versions(libraries.load(name).code).get(name)
    paths = [libraries.load("cndev").path, libraries.load("cndrv").path]
    with contextlib.suppress(HalError):
        paths.append(libraries.load("cnrt").path)
    return _versions_elsewhere(*paths).get(name)


@functools.cache
def _versions_elsewhere(*paths: str) -> dict[str, str]:
    with Helper(probe.ask, "versions", *paths) as helper:
        return dict(helper.answer())
