"""Devices of any plugin as Ray resources. Ray shares them out, so nothing here takes a lease."""

from hal_core.integrations._extras import require

require("ray")

from hal_core.integrations.ray.nodes import (  # noqa: E402
    device_options,
    node_environment,
    node_resources,
)
from hal_core.integrations.ray.workers import worker_device, worker_devices  # noqa: E402

__all__ = [
    "device_options",
    "node_environment",
    "node_resources",
    "worker_device",
    "worker_devices",
]
