"""A checked request for devices, and the devices that could ever meet it."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hal_core.contract import (
    ArgumentError,
    BackendUnavailableError,
    DeviceInfo,
    DeviceNotFoundError,
    Validity,
)
from hal_core.contract.sizes import format_size, parse_size
from hal_core.discovery.lookup import cpu_device, device_info, find_backend, list_devices
from hal_core.discovery.registry import registry
from hal_core.selection.lockfiles import device_key
from hal_core.selection.ranking import PREFERENCES

_INDEX = re.compile(r"\s*\+?[0-9]{1,18}\s*")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `lease` was asked for."""

    count: int = 1
    backend: str | None = None
    min_memory: int = 0
    prefer: str = "balanced"
    excluded: frozenset[str] = frozenset()
    """Device keys."""
    timeout: float = 0.0
    only: DeviceInfo | None = None
    """The one device that will do."""
    command: Sequence[str] = ()
    """What others are shown as the holder; by default this process's command line."""


def check_request(
    count: object = 1,
    *,
    backend: object = None,
    min_memory: object = None,
    prefer: object = "balanced",
    exclude: object = (),
    timeout: object = 0,
    command: Sequence[str] = (),
) -> Request:
    """Return the request that a user's arguments make, or raise ArgumentError."""
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
        raise ArgumentError(f"count is {count!r}, but must be a whole number, 1 or more.")
    if backend is not None and not (isinstance(backend, str) and backend.strip().isidentifier()):
        raise ArgumentError(
            f'backend is {backend!r}, but must be the name of a backend, such as "cuda", with no '
            "index. Use exclude to narrow the choice."
        )
    name = backend.strip().lower() if isinstance(backend, str) else None
    return Request(
        count=int(count),
        backend=name,
        min_memory=0 if min_memory is None else parse_size(min_memory, "min_memory"),
        prefer=_check_preference(prefer),
        excluded=frozenset(
            device_key(info) for spec in _listed(exclude) for info in _named_by(spec, name)
        ),
        timeout=_check_timeout(timeout),
        command=command,
    )


def candidates(request: Request, inherited: Sequence[str] = ()) -> list[list[DeviceInfo]]:
    """Return the devices that would do if they were free, a list for each backend, best first.

    They are accelerators unless there are none to be had, broken ones included. `inherited`
    holds the keys of a parent's lease, outside which nothing may be taken.
    """
    found = [request.only] if request.only else list_devices(request.backend)
    accelerators = [info for info in found if info.is_accelerator]
    if not accelerators:
        found = _without_accelerators(request, found)
    else:
        # A program that was meant for hardware must never end up on a simulation, or the reverse.
        simulated = registry().owner(accelerators[0]).info.simulated
        found = [i for i in accelerators if registry().owner(i).info.simulated == simulated]
    by_backend: dict[str, list[DeviceInfo]] = {}
    objections: dict[str, str] = {}
    for info in found:
        objection = _objection(info, request, inherited)
        if objection:
            objections.setdefault(device_key(info), f"{info} {objection}")
        else:
            by_backend.setdefault(info.backend, []).append(info)
    groups: list[list[DeviceInfo]] = []
    for group in by_backend.values():
        # A second view of cards that an earlier backend offers adds nothing.
        if not any({*map(device_key, group)} <= {*map(device_key, other)} for other in groups):
            groups.append(group)
    enough = [group for group in groups if len(group) >= request.count]
    if enough:
        return enough
    facts = [f"only {', '.join(map(str, group))} would do" for group in groups]
    usable = {device_key(info) for group in groups for info in group}
    facts += [objection for key, objection in objections.items() if key not in usable]
    raise DeviceNotFoundError(
        f"Cannot lease {describe_count(request.count)}"
        f"{' of one backend' if len(groups) > 1 else ''}: {'; '.join(facts)}. "
        "Ask for less; `hal devices` lists what there is."
    )


def describe_count(count: int) -> str:
    """Return "a device" or "2 devices"."""
    return "a device" if count == 1 else f"{count} devices"


def _without_accelerators(request: Request, found: list[DeviceInfo]) -> list[DeviceInfo]:
    if request.backend and not found:
        plugin = find_backend(request.backend)
        state = plugin.describe()
        reason = (state.reason or "it has no devices of its own").rstrip(".")
        message = f"Backend {plugin.name} is unavailable: {reason}. {state.fix or ''}"
        raise DeviceNotFoundError(message.strip()) from plugin.failure
    if request.backend or request.only:
        return found
    faults = _faults()
    if faults:
        raise DeviceNotFoundError(
            f"No accelerator works, and there may be one: {'; '.join(faults)}. `hal doctor` says "
            "more; HAL_DISABLE_PLUGINS leaves a plugin out."
        )
    return [cpu_device()]


def _faults() -> list[str]:
    """Describe the plugins that are broken, as against disabled or without their hardware."""
    plugins = registry()
    faults = [
        (plugin.name, str(plugin.failure))
        for plugin in plugins.plugins
        if plugin.failure and _is_fault(plugin.failure)
    ]
    faults += [
        (aside.backend.name, str(aside.backend.reason))
        for aside in plugins.set_aside
        if "HAL_DISABLE_PLUGINS" not in str(aside.backend.reason)
    ]
    return [f"plugin {name} is broken ({reason.rstrip('.')})" for name, reason in faults]


def _is_fault(failure: Exception) -> bool:
    return not isinstance(failure, BackendUnavailableError) or failure.hardware_present


def _objection(info: DeviceInfo, request: Request, inherited: Sequence[str]) -> str | None:
    if info.validity is not Validity.VALID:
        return f"cannot be used ({info.validity.replace('_', ' ')})"
    if device_key(info) in request.excluded:
        return "is excluded"
    if inherited and info.is_accelerator and device_key(info) not in inherited:
        return "is outside the lease that this process inherited"
    if info.total_memory is not None and info.total_memory < request.min_memory:
        has, wanted = format_size(info.total_memory), format_size(request.min_memory)
        return f"has {has} of memory in all, not {wanted}"
    return None


def _check_preference(prefer: object) -> str:
    text = str(prefer).strip().lower()
    if text in PREFERENCES:
        return text
    nearest = difflib.get_close_matches(text, PREFERENCES, n=1)
    raise ArgumentError(
        f"prefer is {prefer!r}, but must be one of {', '.join(PREFERENCES)}."
        + (f" Did you mean {nearest[0]!r}?" if nearest else "")
    )


def _check_timeout(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, numbers.Real) and not isinstance(timeout, bool) and float(timeout) >= 0:
        return float(timeout)
    raise ArgumentError(
        f"timeout is {timeout!r}, but must be 0 or more seconds, or None to wait for ever."
    )


def _listed(exclude: object) -> list[object]:
    if isinstance(exclude, str):
        return [spec for spec in exclude.split(",") if spec.strip()]
    if isinstance(exclude, Iterable) and not isinstance(exclude, bytes):
        return list(exclude)
    return [] if exclude is None else [exclude]


def _named_by(spec: object, backend: str | None) -> list[DeviceInfo]:
    """Return what one item of `exclude` stands for. One list may serve machines of any size."""
    is_index = _INDEX.fullmatch(str(spec)) is not None
    if is_index and backend:
        with contextlib.suppress(DeviceNotFoundError):
            return [info for info in list_devices(backend) if info.index == int(str(spec))]
        return []
    info = device_info(spec)
    absent = info.validity is Validity.UNKNOWN_DEVICE
    if absent and info.backend not in ("", "auto"):
        if any(aside.backend.name == info.backend for aside in registry().set_aside):
            return []
        find_backend(info.backend)  # a misspelt name would exclude nothing, silently
    # On a machine without accelerators index 0 is the CPU, which is not what "not card 0" means.
    if absent or (is_index and not info.is_accelerator):
        return []
    return list_devices(info.backend) if str(spec).strip().lower() == info.backend else [info]
