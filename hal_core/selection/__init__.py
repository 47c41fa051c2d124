"""Ranking, leases and configuration. Nothing here opens a device or loads NumPy."""

from hal_core.selection.config import device_from_config
from hal_core.selection.defaults import best_device, select_device
from hal_core.selection.leasing import Lease, lease
from hal_core.selection.listing import LeaseInfo, leases

__all__ = [
    "Lease",
    "LeaseInfo",
    "best_device",
    "device_from_config",
    "lease",
    "leases",
    "select_device",
]
