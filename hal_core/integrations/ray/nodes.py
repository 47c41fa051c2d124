"""What Ray must know about a node's devices before the node starts."""

from __future__ import annotations

import json
import os
from typing import Any

from ray._private.accelerators import get_all_accelerator_resource_names

import hal_core as hal

# Ray says which unit of a resource a worker has only for those that this variable lists.
_NUMBERED = "RAY_custom_unit_instance_resources"
_RESOURCES = "RAY_OVERRIDE_RESOURCES"
_BUILT_IN = "GPU"  # It has arguments of its own, and is refused among `resources`.


def node_resources() -> dict[str, float]:
    """Return this node's accelerators for `ray.init(resources=...)`, such as `{"MLU": 8}`.

    "GPU" is left out, since Ray counts those itself and refuses the name there. For a resource
    that Ray does not know, this also sets the variable that makes Ray tell its units apart.
    """
    counts = _counts()
    os.environ.update(_numbering(counts))
    return {name: count for name, count in counts.items() if name != _BUILT_IN}


def node_environment() -> dict[str, str]:
    """Return the variables under which `ray start` offers all of this node's accelerators."""
    counts = _counts()
    chosen = json.loads(os.environ.get(_RESOURCES) or "{}")
    return {_RESOURCES: json.dumps({**counts, **chosen}), **_numbering(counts)}


def device_options(resource: str, count: float = 1) -> dict[str, Any]:
    """Return the arguments of `ray.remote` or `.options` that ask for devices of a resource."""
    return {"num_gpus": count} if resource == _BUILT_IN else {"resources": {resource: count}}


def offered() -> dict[str, list[hal.Device]]:
    """Return the usable accelerators by resource name. Of backends with one name, the best."""
    names = {
        backend.name: backend.info.aliases.get("ray", backend.name.upper())
        for backend in hal.backends()
        if backend.info is not None
    }
    found: dict[str, list[hal.Device]] = {}
    for device in hal.devices():
        info = device.info
        if info.is_accelerator and info.validity is hal.Validity.VALID:
            devices = found.setdefault(names[info.backend], [])
            if not devices or devices[0].info.backend == info.backend:
                devices.append(device)
    return found


def numbered() -> set[str]:
    """Return the resources whose units Ray tells apart on this node."""
    listed = os.environ.get(_NUMBERED)
    names = get_all_accelerator_resource_names() if listed is None else listed.split(",")
    return {_BUILT_IN, *filter(None, names)}


def _counts() -> dict[str, int]:
    return {name: len(devices) for name, devices in offered().items()}


def _numbering(counts: dict[str, int]) -> dict[str, str]:
    if numbered().issuperset(counts):
        return {}
    return {_NUMBERED: ",".join(sorted(numbered().union(counts) - {_BUILT_IN}))}
