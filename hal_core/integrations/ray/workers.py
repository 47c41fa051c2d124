"""The devices that Ray assigned to a task or actor."""

from __future__ import annotations

import os
import re
from typing import Any

import ray

import hal_core as hal
from hal_core.integrations.ray import nodes

_first_seen: dict[tuple[str, ...], set[str]] = {}
"""For the UUIDs that Ray has left visible to this process, the ids by which it did so."""


def worker_device() -> hal.Device:
    """Return the device that Ray assigned to this task or actor; the CPU if it asked for none."""
    return worker_devices()[0]


def worker_devices() -> list[hal.Device]:
    """Return all the devices that Ray assigned to this task or actor, or else the CPU alone."""
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.worker.mode != ray.WORKER_MODE:
        raise hal.ArgumentError(
            "worker_device() is for a Ray task or actor. Elsewhere, use `hal.lease()`."
        )
    offered, ids = nodes.offered(), context.get_accelerator_ids()
    assigned: list[hal.Device] = []
    for name in dict.fromkeys([*offered, *sorted(nodes.numbered())]):
        if units := _units(context, name):
            assigned += _devices(name, units, set(ids.get(name, ())), offered.get(name, []))
    return assigned or [hal.device(-1)]


def _units(context: Any, name: str) -> list[int]:
    # Ray's public calls give these numbers only for the accelerators that it knows.
    held = context.worker.core_worker.resource_ids()
    in_any_group = re.compile(rf"{re.escape(name)}(_group_[0-9a-f]+)?")
    return sorted({unit for key in held if in_any_group.fullmatch(key) for unit, _ in held[key]})


def _devices(
    name: str, units: list[int], ids: set[str], visible: list[hal.Device]
) -> list[hal.Device]:
    if visible and _is_confined_to(ids, visible[0].info.backend):
        uuids = tuple(device.info.uuid for device in visible)
        if len(visible) != len(ids) or _first_seen.setdefault(uuids, ids) != ids:
            raise hal.DeviceNotFoundError(
                f"Ray assigned {name} {', '.join(sorted(ids))}, but an earlier task has bound this "
                "process to other devices. Use an actor, or give the tasks `max_calls=1`."
            )
        return visible
    if len(visible) > 1 and name not in nodes.numbered():
        raise hal.DeviceNotFoundError(
            f"Ray does not say which {name} device it assigned. Start the node with `ray.init("
            "resources=node_resources())` or `python -m hal_core.integrations.ray ray start ...`."
        )
    if units[-1] >= len(visible):
        raise hal.DeviceNotFoundError(
            f"Ray assigned {name} number {units[-1]}, but hal has {len(visible)} such devices on "
            "this node. Run `hal doctor` there."
        )
    return [visible[unit] for unit in units]


def _is_confined_to(ids: set[str], backend: str) -> bool:
    """Say whether Ray has hidden all other devices, as it does for the accelerators it knows."""
    return any(
        set(os.environ.get(variable, "").split(",")) == ids
        for found in hal.backends()
        if found.name == backend and found.info is not None
        for variable in found.info.visibility_variables
    )
