"""The plugins of this process, found on first use."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hal_core.contract import (
    DeviceInfo,
    DeviceLostError,
    HalError,
    HalWarning,
    PluginError,
    UnsupportedError,
)
from hal_core.contract._recovery import new_lock
from hal_core.contract.plugin import ENTRY_POINT_GROUP
from hal_core.discovery.loading import check_plugin, package_of
from hal_core.discovery.plugin import Backend, Plugin

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint

    from hal_core.contract import DeviceContext, Entry, Problem

DLPACK_CPU = 1


@dataclass(frozen=True)
class SetAside:
    """A plugin that cannot be used, and the error behind that."""

    backend: Backend
    cause: BaseException | None = None


class Registry:
    """Checked plugins in order of rank, then name; and those set aside."""

    def __init__(self, entry_points: Iterable[EntryPoint]) -> None:
        self.plugins: list[Plugin] = []
        self.set_aside: list[SetAside] = []
        disabled = os.environ.get("HAL_DISABLE_PLUGINS", "").lower().replace(",", " ").split()
        by_name: dict[str, list[Plugin]] = defaultdict(list)
        seen: list[object] = []
        for point in sorted(entry_points, key=lambda point: (point.name, point.value)):
            plugin = self._load(point, disabled, seen)
            if plugin is not None:
                by_name[plugin.name].append(plugin)
        for name, claimants in by_name.items():
            if len(claimants) == 1:
                self.plugins += claimants
                continue
            packages = " and ".join(sorted(str(plugin.package) for plugin in claimants))
            reason = f"{packages} each provide a plugin called {name}"
            for plugin in claimants:
                self._refuse(name, plugin.package, plugin.version, reason, "Uninstall all but one.")
        self.plugins.sort(key=lambda plugin: (-plugin.info.rank, plugin.name))

    def plugin(self, name: str) -> Plugin | None:
        """Return the working plugin of that name."""
        return next((plugin for plugin in self.plugins if plugin.name == name), None)

    def owner(self, info: DeviceInfo) -> Plugin:
        """Return the plugin that enumerated a device."""
        plugin = self.plugin(info.backend)
        if plugin is None:
            raise PluginError(f"No plugin called {info.backend!r} is loaded, so {info} is gone.")
        return plugin

    def backends(self) -> list[Backend]:
        """Describe every installed plugin."""
        working = [plugin.describe() for plugin in self.plugins]
        return working + [refused.backend for refused in self.set_aside]

    def devices(self) -> list[DeviceInfo]:
        """List all devices: accelerators first, then by their backends' ranks and names."""
        found = [info for plugin in self.plugins for info in plugin.devices()]
        return sorted(found, key=lambda info: not info.is_accelerator)

    def dlpack_devices(self, device_type: int) -> tuple[DeviceInfo, ...]:
        """List the devices of the first backend that has this DLPack code."""
        for plugin in self.plugins:
            if plugin.info.dlpack_device_type == device_type and plugin.devices():
                return plugin.devices()
        return ()

    def entries(
        self, context: DeviceContext, problem: Problem, declined: dict[str, str] | None = None
    ) -> list[Entry]:
        """Gather every plugin's entries, best first, and the reasons of those that decline.

        A plugin that fails is skipped with a warning.
        """
        owner = context.info.backend
        found: list[Entry] = []
        for plugin in sorted(self.plugins, key=lambda plugin: (plugin.name != owner, plugin.name)):
            try:
                found += plugin.entries(context, problem)
            except (DeviceLostError, MemoryError):
                raise
            except UnsupportedError as error:
                if declined is not None:
                    declined.setdefault(plugin.name, str(error))
            except HalError as error:
                message = f"The entries of plugin {plugin.name} are skipped: {error}"
                warnings.warn(message, HalWarning, stacklevel=2)
        return sorted(found, key=lambda entry: -entry.rank)

    def _load(self, point: EntryPoint, disabled: list[str], seen: list[object]) -> Plugin | None:
        package, version = package_of(point)
        name = point.name.lower()
        if name not in disabled:
            try:
                target = point.load()
                if any(target is other for other in seen):
                    return None
                seen.append(target)
                plugin = check_plugin(target, package, version)
            except (Exception, SystemExit) as error:
                kind = "" if isinstance(error, PluginError) else f"{type(error).__name__}: "
                fix = f"Upgrade, reinstall or uninstall {package or point.value}."
                self._refuse(name, package, version, f"{kind}{error}", fix, error)
                return None
            if plugin is None or plugin.name not in disabled:
                return plugin
            name = plugin.name
        fix = f"Take {name} out of HAL_DISABLE_PLUGINS."
        self._refuse(name, package, version, "disabled by HAL_DISABLE_PLUGINS", fix)
        return None

    def _refuse(
        self,
        name: str,
        package: str | None,
        version: str | None,
        reason: str,
        fix: str,
        cause: BaseException | None = None,
    ) -> None:
        backend = Backend(
            name=name, package=package, version=version, available=False, reason=reason, fix=fix
        )
        self.set_aside.append(SetAside(backend, cause))


_current: Registry | None = None
_lock = new_lock()


def registry() -> Registry:
    """Return the process's registry, running discovery the first time."""
    global _current
    if _current is None:
        with _lock:
            if _current is None:
                _current = discover()
    return _current


def discover() -> Registry:
    """Load the plugins that are installed now."""
    import importlib_metadata

    return Registry(importlib_metadata.entry_points(group=ENTRY_POINT_GROUP))


def replace_registry(replacement: Registry | None) -> Registry | None:
    """Swap the registry and return the old one, for tests. After None, discovery runs anew.

    The devices of a new registry are opened afresh; those of the old one keep working.
    """
    global _current
    previous, _current = _current, replacement
    return previous


def backends() -> list[Backend]:
    """List every installed plugin. It never raises for a broken one.

    Returns:
        A description of each, with the reason and the fix for each that cannot be used.
    """
    return registry().backends()


def _renew_lock() -> None:
    global _lock
    _lock = new_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
