"""`hal doctor`: what is installed, what works, and how to mend the rest."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from dataclasses import asdict
from typing import Any

from hal_core.cli.output import add_json_option, inert, print_json
from hal_core.contract import CONTRACT_VERSION, HalError, Validity
from hal_core.contract.caching import NO_HOME, cache_root
from hal_core.discovery.lookup import INSTALL_ADVICE, find_device
from hal_core.discovery.plugin import Backend
from hal_core.discovery.registry import registry
from hal_core.selection import lockfiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    import importlib_metadata

    backends = registry().backends()
    report = {
        "version": importlib_metadata.version("hal-core"),
        "contract_version": CONTRACT_VERSION,
        "python": f"{platform.python_version()} ({sys.executable})",
        "plugins": [_examine(backend) for backend in backends],
        "auto": _automatic_device(),
        "lock_directory": _examine_lock_directory(),
        "cache_directory": cache_root(),
        "settings": _settings(backends),
    }
    if args.json:
        print_json(report)
    else:
        print("\n".join(map(inert, _as_lines(report))))
    return 0


def _examine(backend: Backend) -> dict[str, Any]:
    plugin = registry().plugin(backend.name) if backend.info else None
    libraries, library_problem = [], None
    try:
        libraries = plugin.libraries() if plugin else []
    except HalError as error:
        library_problem = str(error)
    return {
        "name": backend.name,
        "package": backend.package,
        "version": backend.version,
        "available": backend.available,
        "reason": backend.reason,
        "fix": backend.fix or (None if backend.available else _general_fix(backend)),
        "simulated": bool(backend.info and backend.info.simulated),
        "notice": backend.info.notice if backend.info else None,
        "devices": [
            {"device": str(info), "name": info.name, "validity": info.validity}
            for info in (plugin.devices() if plugin else ())
        ],
        "libraries": [asdict(library) for library in libraries],
        "library_problem": library_problem,
    }


def _general_fix(backend: Backend) -> str:
    """For a backend that suggests nothing itself."""
    variables = backend.info.visibility_variables if backend.info else ()
    limits = [variable for variable in variables if variable in os.environ]
    if limits:
        return f"Unset {' and '.join(limits)}, or list a device that exists there."
    return f"Mend the cause above, or leave it out with HAL_DISABLE_PLUGINS={backend.name}."


def _automatic_device() -> dict[str, str | None]:
    try:
        return {"device": str(find_device()), "problem": None}
    except HalError as error:
        return {"device": None, "problem": str(error)}


def _examine_lock_directory() -> dict[str, str | None]:
    path = lockfiles.directory_path()
    try:
        lockfiles.check_directory(path)
    except HalError as error:
        return {"path": path, "problem": str(error)}
    return {"path": path, "problem": None}


def _settings(backends: list[Backend]) -> dict[str, str]:
    theirs = {name for b in backends if b.info for name in b.info.visibility_variables}
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("HAL_") or name in theirs
    }


def _as_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"hal-core {report['version']} on Python {report['python']}", ""]
    for plugin in report["plugins"]:
        lines += [*_plugin_lines(plugin), ""]
    if not report["plugins"]:
        lines += [f"No plugin is installed. {INSTALL_ADVICE}", ""]
    auto, locks = report["auto"], report["lock_directory"]
    return [
        *lines,
        f'"auto":   {auto["device"] or auto["problem"]}',
        f"locks:    {locks['problem'] or locks['path']}",
        f"cache:    {report['cache_directory'] or NO_HOME}",
        *(f"setting:  {name}={value}" for name, value in report["settings"].items()),
    ]


def _plugin_lines(plugin: dict[str, Any]) -> list[str]:
    state = "available" if plugin["available"] else "unavailable"
    source = " ".join(filter(None, (plugin["package"], plugin["version"]))) or "unknown package"
    facts = [("reason", plugin["reason"]), ("fix", plugin["fix"]), ("note", plugin["notice"])]
    for device in plugin["devices"]:
        valid = device["validity"] is Validity.VALID
        flaw = "" if valid else f" ({device['validity'].replace('_', ' ')})"
        facts.append(("device", f"{device['device']}  {device['name']}{flaw}"))
    for library in plugin["libraries"]:
        found = "  ".join(filter(None, (library["version"], library["path"]))) or "not found"
        facts += [("library", f"{library['name']}  {found}"), ("problem", library["problem"])]
    facts.append(("problem", plugin["library_problem"]))
    return [
        f"{plugin['name']} ({source}): {state}{', simulated' if plugin['simulated'] else ''}",
        *(f"  {label + ':':<9}{' '.join(text.splitlines())}" for label, text in facts if text),
    ]
