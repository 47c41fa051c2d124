"""From one entry point to one checked plugin."""

from __future__ import annotations

import difflib
import inspect
import re
from typing import TYPE_CHECKING

import pluggy

from hal_core.contract import CONTRACT_VERSION, PluginError, PluginInfo, hookspecs
from hal_core.contract.plugin import ENTRY_POINT_GROUP
from hal_core.discovery.plugin import Plugin

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint

HOOK_NAMES = tuple(name for name in vars(hookspecs) if name.startswith("hal_"))
_BACKEND_HOOKS = ("hal_enumerate_devices", "hal_open_device", "hal_create_stream")
_SINCE = {"hal_entries": 2, "hal_operations": 2}
RESERVED_NAMES = ("auto", "core", "host")


def package_of(point: EntryPoint) -> tuple[str | None, str | None]:
    """Return the name and version of the distribution that has this entry point."""
    if point.dist is None:
        return None, None
    # The library's parser takes longer to import than the plugins do.
    text = point.dist.read_text("METADATA") or point.dist.read_text("PKG-INFO") or ""
    headers = text.partition("\n\n")[0]
    fields = dict(re.findall(r"^(Name|Version): *(\S+)", headers, re.MULTILINE))
    return fields.get("Name") or point.dist.name, fields.get("Version") or point.dist.version


def check_plugin(target: object, package: str | None, version: str | None) -> Plugin | None:
    """Return the plugin that `target` implements, or None if it chooses to stay out."""
    identify = getattr(target, "hal_plugin", None)
    if identify is None:
        raise PluginError("it has no hal_plugin hook")
    # Asked before registration: a newer plugin's hooks would be rejected for the wrong reason.
    info = identify()
    if info is None:
        return None
    _check_identity(info)
    manager = register(target)
    for hook in HOOK_NAMES:
        for implementation in getattr(manager.hook, hook).get_hookimpls():
            _check_parameters(hook, implementation)
            if _SINCE.get(hook, 1) > info.contract_version and not implementation.optionalhook:
                raise PluginError(f"{hook} needs contract_version={_SINCE[hook]} in its PluginInfo")
    plugin = Plugin(info, manager.hook, package, version)
    missing = [hook for hook in _BACKEND_HOOKS if not plugin.implements(hook)]
    if 0 < len(missing) < len(_BACKEND_HOOKS):
        raise PluginError(f"it is a backend, but lacks {' and '.join(missing)}")
    return plugin


def register(target: object) -> pluggy.PluginManager:
    """Give a plugin a manager of its own, so that one that breaks leaves no hook in the others'."""
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(hookspecs)
    _check_hook_names(manager, target)
    manager.register(target)
    manager.check_pending()
    return manager


def _check_identity(info: object) -> None:
    if not isinstance(info, PluginInfo):
        raise PluginError(f"hal_plugin returned {info!r}, not a PluginInfo")
    name = info.name
    if not (name.isidentifier() and name == name.lower()) or name in RESERVED_NAMES:
        raise PluginError(
            f"its name {name!r} must be a lower-case identifier other than "
            + ", ".join(RESERVED_NAMES)
        )
    if not isinstance(info.rank, int):
        raise PluginError(f"its rank {info.rank!r} must be an integer")
    if not 1 <= info.contract_version <= CONTRACT_VERSION:
        raise PluginError(
            f"it needs contract version {info.contract_version}, but this hal-core speaks 1 to "
            f"{CONTRACT_VERSION}; upgrade hal-core"
        )


def _check_hook_names(manager: pluggy.PluginManager, target: object) -> None:
    for name in dir(target):
        if not name.startswith("hal_") or not inspect.isroutine(getattr(target, name)):
            continue
        marking = manager.parse_hookimpl_opts(target, name)
        if marking is None:
            raise PluginError(f"{name} is not marked with @hookimpl")
        hook = marking.get("specname") or name
        if hook not in HOOK_NAMES and not marking.get("optionalhook"):
            (nearest,) = difflib.get_close_matches(hook, HOOK_NAMES, n=1, cutoff=0)
            raise PluginError(f"{hook} is no hook; did you mean {nearest}?")


def _check_parameters(hook: str, implementation: pluggy.HookImpl) -> None:
    for parameter in inspect.signature(implementation.function).parameters.values():
        if parameter.default is not parameter.empty or parameter.kind is parameter.KEYWORD_ONLY:
            raise PluginError(
                f"{hook} makes {parameter.name!r} keyword-only or gives it a default, so pluggy "
                "would never pass it; make it a plain parameter"
            )
