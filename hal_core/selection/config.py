"""A device from a configuration, in CNTK's keys and spellings or in ours."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hal_core.contract import ArgumentError, DeviceInfo, DeviceNotFoundError, HalError
from hal_core.discovery.lookup import find_device
from hal_core.discovery.preferences import preferences
from hal_core.selection import children, defaults
from hal_core.selection.acquiring import rank_unlocked
from hal_core.selection.leasing import fall_back
from hal_core.selection.listing import leases
from hal_core.selection.lockfiles import device_key
from hal_core.selection.request import Request, candidates, check_request

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_TRUE = ("true", "t", "1", "yes", "on")
_FALSE = ("false", "f", "0", "no", "off")
_COLON_LIST = re.compile(r"\s*[+-]?[0-9]+(\s*:\s*[+-]?[0-9]+)*\s*")


def device_from_config(mapping: Mapping[str, Any]) -> Device:
    """Return the device that a configuration asks for.

    Args:
        mapping: Has `deviceId` (default "auto"), `lockGPU` (default true) and `excludedDevices`,
            or `device`, `lock` and `exclude`. Other keys are ignored, so it may be a whole
            configuration.

    Returns:
        The device, leased for the life of the process unless `lock` is false.

    Raises:
        ArgumentError: A value is malformed, or two disagree.
        DeviceNotFoundError: The device that it names is absent.
        DeviceBusyError: Another process holds that device.
    """
    if not hasattr(mapping, "items"):
        raise ArgumentError(
            f'The configuration is {mapping!r}, but must be a mapping such as {{"device": "auto"}}.'
        )
    device_name, spec = _setting(mapping, "deviceId", "device", "auto")
    lock = _flag(*_setting(mapping, "lockGPU", "lock", True))
    exclude_name, exclude = _setting(mapping, "excludedDevices", "exclude", ())
    if isinstance(exclude, str) and _COLON_LIST.fullmatch(exclude):
        exclude = exclude.split(":")
    with _blaming(exclude_name):
        request = check_request(exclude=exclude)
    if isinstance(spec, str) and spec.strip().lower() == "auto":
        return defaults.as_device(defaults.keep_best(request) if lock else _best_unlocked(request))
    with _blaming(device_name):
        info = find_device(spec)
    if device_key(info) in request.excluded:
        raise ArgumentError(f"{device_name} is {info}, which {exclude_name} excludes. Change one.")
    device = defaults.as_device(info)
    if lock and info.is_accelerator:
        defaults.keep(info)
    return device


def _best_unlocked(request: Request) -> DeviceInfo:
    _, inherited = children.inherited() or ("", [])
    try:
        groups = candidates(request, inherited)
    except DeviceNotFoundError as error:
        with fall_back(request, error) as fallback:
            defaults.warn_of_fallback(error)
            return fallback.infos[0]
    held: set[str] = set()
    # Without locking, an unusable lock directory is no reason to fail.
    with contextlib.suppress(HalError):
        held = {uuid.lower() for one in leases() if one.state == "holding" for uuid in one.uuids}
    ours = set(map(device_key, preferences().leased))
    ranked = [info for group in groups for info in rank_unlocked(request, group)]
    return min(ranked, key=lambda info: (device_key(info) not in ours, device_key(info) in held))


def _setting(
    mapping: Mapping[str, Any], cntk_key: str, our_key: str, default: object
) -> tuple[str, Any]:
    """Return the key that is used and its value. Case is ignored, as configparser lowers it."""
    found = [
        (key, value)
        for key, value in mapping.items()
        if isinstance(key, str) and key.lower() in (cntk_key.lower(), our_key) and value is not None
    ]
    if len({str(value).strip().lower() for _, value in found}) > 1:
        both = " and ".join(f"{key}={value!r}" for key, value in found)
        raise ArgumentError(f"The configuration has {both}, which disagree. Keep one.")
    return found[0] if found else (cntk_key, default)


def _flag(key: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUE + _FALSE:
        raise ArgumentError(f"{key} is {value!r}, but must be true or false.")
    return text in _TRUE


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, DeviceNotFoundError) as error:
        raise type(error)(f"{key}: {error}") from error.__cause__
