"""How a lease reaches a child process: through its environment."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hal_core.contract import DeviceInfo, HalError
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import Registry
from hal_core.selection import records
from hal_core.selection.lockfiles import (
    DIRECTORY_VARIABLE,
    LockDirectory,
    device_key,
    directory_path,
)

LEASE_VARIABLE = "HAL_LEASE"
"""The path of the record of the lease that this process runs under."""


def settings(
    plugins: Registry, leased: Sequence[DeviceInfo], hold_path: str | None
) -> dict[str, str | None]:
    """Return the variables that confine a child to these devices. None is to be unset."""
    visible = {plugin: _visible_to_child(plugin, leased) for plugin in plugins.plugins}
    tokens: dict[str, list[str]] = {}
    for plugin, infos in visible.items():
        for variable in plugin.info.visibility_variables:
            tokens.setdefault(variable, []).extend(i.visibility_token or i.uuid for i in infos)
    found: dict[str, str | None] = {name: ",".join(dict.fromkeys(t)) for name, t in tokens.items()}
    found["HAL_DEVICE"] = _name_in_child(leased[0], visible)
    found[LEASE_VARIABLE] = hold_path
    if os.environ.get(DIRECTORY_VARIABLE):
        found[DIRECTORY_VARIABLE] = directory_path()  # absolute, as the child may change directory
    return found


def inherited() -> tuple[str, list[str]] | None:
    """Return the record's path and the device keys of a parent's lease, if it still holds."""
    path = os.environ.get(LEASE_VARIABLE, "")
    folder, name = os.path.split(path)
    # Under another lock directory the parent's lease means nothing.
    if not name.endswith(records.Kind.HOLD) or folder != directory_path():
        return None
    try:
        with LockDirectory(folder, create=False) as directory:
            record = records.read(directory, name)
    except HalError:
        return None
    return (path, record.keys) if record else None


def _visible_to_child(plugin: Plugin, leased: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    if not plugin.info.visibility_variables:
        return list(plugin.devices())
    by_key = {device_key(info): info for info in plugin.devices()}
    shown = [by_key.pop(key) for key in map(device_key, leased) if key in by_key]
    return shown + [info for info in by_key.values() if not info.is_accelerator]


def _name_in_child(first: DeviceInfo, visible: dict[Plugin, list[DeviceInfo]]) -> str | None:
    """Return a HAL_DEVICE if the child's "auto" would otherwise be some other device."""
    seen = [info for infos in visible.values() for info in infos]
    # Its index changes if this process has narrowed its own visibility since.
    first = next((i for i in seen if (i.backend, i.uuid) == (first.backend, first.uuid)), first)
    if first not in seen or first == min(seen, key=lambda info: not info.is_accelerator):
        return None
    if sum(device_key(info) == device_key(first) for info in seen) == 1:
        return first.uuid
    siblings = [info for info in seen if info.backend == first.backend]
    return f"{first.backend}:{siblings.index(first)}"
