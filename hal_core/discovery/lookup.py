"""From what a user calls a device to its DeviceInfo."""

from __future__ import annotations

import difflib
import numbers
import os
import re

from hal_core.contract import (
    ArgumentError,
    DeviceInfo,
    DeviceNotFoundError,
    PluginError,
    Validity,
)
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.preferences import preferences
from hal_core.discovery.registry import DLPACK_CPU, registry

INSTALL_ADVICE = (
    "Install a plugin beside hal-core, from the project's checkout: `pip install ./plugins/hal_cpu`"
    " for the CPU, or `pip install ./plugins/hal_cuda` for NVIDIA GPUs, after which `hal doctor`"
    " names the libraries that suit your driver and PyTorch."
)
_FORMS = '"auto", a backend such as "cpu", "backend:index", an index (-1 is the CPU) or a UUID'
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NAMED = re.compile(r"(?P<backend>[^\W\d]\w*)(?::(?P<index>[0-9]{1,18}))?")
_UUID = re.compile(r"\w+(-[\w/]+)+")


def find_backend(name: object) -> Plugin:
    """Return the working plugin of that name; raise with the cause if it was set aside."""
    if not isinstance(name, str):
        raise ArgumentError(f'The backend is {name!r}, but must be a name such as "cpu".')
    name = name.strip().lower()
    plugins = registry()
    plugin = plugins.plugin(name)
    if plugin is not None:
        return plugin
    for refused in plugins.set_aside:
        backend = refused.backend
        if backend.name == name:
            message = f"Backend {name} cannot be used: {backend.reason}. {backend.fix}"
            raise _SetAsideError(message) from refused.cause
    names = [plugin.name for plugin in plugins.plugins if plugin.is_backend]
    advice = INSTALL_ADVICE
    if names:
        nearest = difflib.get_close_matches(name, names, n=1)
        advice = f"Installed: {', '.join(names)}. " + (
            f"Did you mean {nearest[0]!r}?" if nearest else "Choose one, or install its plugin."
        )
    raise DeviceNotFoundError(f"There is no backend called {name!r}. {advice}")


class _SetAsideError(PluginError, DeviceNotFoundError):
    """A device is missing because its plugin is broken, so callers may catch either."""


def list_devices(backend: str | None = None) -> list[DeviceInfo]:
    """List the devices of one backend, or of all, best first."""
    return registry().devices() if backend is None else list(find_backend(backend).devices())


def find_device(spec: object = "auto") -> DeviceInfo:
    """Return the device that `spec` names, valid or not, or raise DeviceNotFoundError."""
    described = getattr(spec, "info", spec)
    if isinstance(described, DeviceInfo):
        return _as_seen_now(described)
    if not isinstance(spec, str):
        if isinstance(spec, bool) or not isinstance(spec, numbers.Integral):
            raise ArgumentError(f"{spec!r} does not name a device. Use {_FORMS}.")
        return _by_number(int(spec))
    text = spec.strip().lower()
    if text == "auto":
        return _automatic()
    if _INTEGER.fullmatch(text):
        return _by_number(int(text))
    named = _NAMED.fullmatch(text)
    if named and registry().plugin(named["backend"]):
        return _by_index(find_backend(named["backend"]), int(named["index"] or 0))
    for info in registry().devices():
        if info.uuid.lower() == text:
            return info
    if named:
        find_backend(named["backend"])
    if _UUID.fullmatch(text):
        raise DeviceNotFoundError(f"No device has the UUID {spec!r}. `hal devices` lists them.")
    raise ArgumentError(f"{spec!r} does not name a device. Use {_FORMS}.")


def device_info(spec: object = "auto") -> DeviceInfo:
    """Describe a device without opening it.

    Args:
        spec: Anything that `hal.device` takes.

    Returns:
        Its facts. Those of an absent device have `Validity.UNKNOWN_DEVICE`.

    Raises:
        ArgumentError: `spec` is no way to name a device.
    """
    try:
        return find_device(spec)
    except DeviceNotFoundError:
        text = str(spec).strip().lower()
        named = _NAMED.fullmatch(text)
        index = (named["index"] or 0) if named else text if _INTEGER.fullmatch(text) else -1
        return DeviceInfo(
            backend=named["backend"] if named else "",
            index=int(index),
            uuid="",
            name="",
            is_accelerator=False,
            validity=Validity.UNKNOWN_DEVICE,
        )


def cpu_device() -> DeviceInfo:
    """Return the device whose memory is the host's."""
    found = registry().dlpack_devices(DLPACK_CPU)
    if not found:
        raise DeviceNotFoundError(f"No plugin for the CPU is available. {INSTALL_ADVICE}")
    return found[0]


def _automatic() -> DeviceInfo:
    chosen = preferences()
    if chosen.selected is not None:
        return _as_seen_now(chosen.selected)
    setting = os.environ.get("HAL_DEVICE", "").strip()
    if setting and setting.lower() != "auto":
        try:
            return find_device(setting)
        except (ArgumentError, DeviceNotFoundError) as error:
            raise type(error)(f"HAL_DEVICE={setting}: {error}") from error.__cause__
    if chosen.leased:
        return _as_seen_now(chosen.leased[0])
    for info in registry().devices():
        if info.validity is Validity.VALID:
            return info
    raise _nothing_found()


def _as_seen_now(described: DeviceInfo) -> DeviceInfo:
    """Go by UUID, since a visibility variable may have renumbered the devices."""
    for info in find_backend(described.backend).devices():
        if info.uuid == described.uuid:
            return info
    raise DeviceNotFoundError(
        f"{described} (UUID {described.uuid!r}) is not visible. `hal devices` lists those that are."
    )


def _by_number(number: int) -> DeviceInfo:
    if number == -1:
        return cpu_device()
    if number < 0:
        raise ArgumentError(f"{number} does not name a device. Use {_FORMS}.")
    found = registry().devices()
    if not found:
        raise _nothing_found()
    return _by_index(registry().owner(found[0]), number)


def _by_index(plugin: Plugin, index: int) -> DeviceInfo:
    found = plugin.devices()
    if 0 <= index < len(found):
        return found[index]
    if found:
        there = ", ".join(str(info) for info in found)
        raise DeviceNotFoundError(f"There is no {plugin.name}:{index}. That backend has {there}.")
    state = plugin.describe()
    reason = (state.reason or "it adds entries, and has no devices").rstrip(".")
    raise DeviceNotFoundError(
        f"Backend {plugin.name} is unavailable: {reason}. {state.fix or ''}".strip()
    ) from plugin.failure


def _nothing_found() -> DeviceNotFoundError:
    reasons = "".join(
        f" {backend.name}: {backend.reason.rstrip('.')}."
        for backend in registry().backends()
        if backend.reason
    )
    return DeviceNotFoundError(f"There is no usable device.{reasons} {INSTALL_ADVICE}")
