"""The visible GPUs, in CUDA's order, found without starting CUDA in this process."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import replace
from typing import Any

from hal_core.contract import BackendUnavailableError, DeviceInfo, Validity
from hal_cuda import nvml
from hal_cuda.visibility import visible_cards

OLDEST_CAPABILITY = (7, 5)
"""What current releases of NVRTC and cuDNN still support."""
_OLDEST_CUDA = 12000


def enumerate_devices() -> list[DeviceInfo]:
    """List the devices that CUDA would show, or raise BackendUnavailableError."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    with nvml.session():
        _check_software()
        count = nvml.ask("nvmlDeviceGetCount")
        handles = [nvml.ask("nvmlDeviceGetHandleByIndex", index) for index in range(count or 0)]
        handles = sorted((handle for handle in handles if handle is not None), key=_pci_place)
        cards = [_describe(handle) for handle in handles]
        if len(cards) == count and _order_is_known(handles, cards, setting):
            uuids = [card.uuid for card in cards]
            found = [cards[place] for place in visible_cards(setting, uuids)]
        else:
            # NVML numbers cards by PCI slot and CUDA by speed, so join on UUID.
            known = {card.uuid[4:]: card for card in cards}
            known |= {part.uuid[4:]: part for handle in handles for part in _mig_slices(handle)}
            found = [_join(device, known.get(device["uuid"])) for device in _ask_the_driver()]
    return [replace(info, index=index) for index, info in enumerate(found)]


def _check_software() -> None:
    cuda = nvml.ask("nvmlSystemGetCudaDriverVersion")
    if cuda and cuda < _OLDEST_CUDA:
        raise BackendUnavailableError(
            f"the NVIDIA driver supports CUDA {cuda // 1000}.{cuda % 1000 // 10}, but 12 is needed",
            fix="Install NVIDIA driver 525 or newer.",
            hardware_present=True,
        )
    if importlib.util.find_spec("cupy") is None:
        from hal_cuda.packages import install_advice  # slow to import

        raise BackendUnavailableError(
            "there is an NVIDIA driver, but CuPy is not installed",
            fix=install_advice(),
            hardware_present=True,
        )


def _order_is_known(handles: list[Any], cards: list[DeviceInfo], setting: str | None) -> bool:
    """Say whether CUDA numbers exactly these cards, by PCI slot, or its numbers do not matter."""
    if any(_uses_mig(handle) for handle in handles) or not all(card.uuid for card in cards):
        return False
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:  # the MPS daemon has its own list of devices
        return False
    models = {(card.name, card.cores, card.clock_mhz) for card in cards}
    by_slot = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return len(models) <= 1 or by_slot or (setting or "").startswith("GPU-")


def _pci_place(handle: Any) -> tuple[int, ...]:
    pci = nvml.ask("nvmlDeviceGetPciInfo", handle)
    return (pci.domain, pci.bus, pci.device) if pci else ()


def _uses_mig(handle: Any) -> bool:
    current_and_pending = nvml.ask("nvmlDeviceGetMigMode", handle)
    return bool(current_and_pending and current_and_pending[0])


def _mig_slices(card: Any) -> list[DeviceInfo]:
    places = range(nvml.ask("nvmlDeviceGetMaxMigDeviceCount", card) or 0) if _uses_mig(card) else ()
    handles = [nvml.ask("nvmlDeviceGetMigDeviceHandleByIndex", card, place) for place in places]
    extra = {"mig_parent": nvml.ask("nvmlDeviceGetUUID", card)}
    return [replace(_describe(handle), extra=extra) for handle in handles if handle is not None]


def _describe(handle: Any) -> DeviceInfo:
    capability = nvml.ask("nvmlDeviceGetCudaComputeCapability", handle)
    cores = nvml.ask("nvmlDeviceGetNumGpuCores", handle) or None
    per_unit = _cores_per_unit(capability) if capability else None
    memory = nvml.ask("nvmlDeviceGetMemoryInfo", handle)
    pci = nvml.ask("nvmlDeviceGetPciInfo", handle)
    return DeviceInfo(
        backend="cuda",
        index=0,
        uuid=nvml.ask("nvmlDeviceGetUUID", handle) or "",
        name=nvml.ask("nvmlDeviceGetName", handle) or "NVIDIA GPU",
        capability=capability,
        compute_units=cores // per_unit if cores and per_unit else None,
        cores=cores,
        clock_mhz=nvml.ask("nvmlDeviceGetMaxClockInfo", handle, nvml.CLOCK_SM) or None,
        total_memory=memory.total if memory else None,
        validity=_validity(capability),
        extra={"pci_bus_id": pci.busId} if pci else {},
    )


def _join(device: dict[str, Any], described: DeviceInfo | None) -> DeviceInfo:
    """Combine the driver's view of a device with NVML's, which may lack some or all of it."""
    if described is None:
        prefix = "MIG" if " MIG " in device["name"] else "GPU"
        described = DeviceInfo(backend="cuda", index=0, uuid=f"{prefix}-{device['uuid']}", name="")
    capability = (device["major"], device["minor"])
    per_unit = _cores_per_unit(capability)
    return replace(
        described,
        name=device["name"],
        capability=capability,
        compute_units=device["multiprocessors"],
        cores=per_unit and per_unit * device["multiprocessors"],
        clock_mhz=described.clock_mhz or device["clock_khz"] // 1000 or None,
        total_memory=described.total_memory or device["memory"],
        validity=_validity(capability),
    )


def _cores_per_unit(capability: tuple[int, int]) -> int | None:
    if not 5 <= capability[0] <= 12:
        return None
    return 64 if capability in ((6, 0), (8, 0)) or capability[0] == 7 else 128


def _validity(capability: tuple[int, int] | None) -> Validity:
    too_old = capability is not None and capability < OLDEST_CAPABILITY
    return Validity.UNSUPPORTED_CAPABILITY if too_old else Validity.VALID


def _ask_the_driver() -> list[dict[str, Any]]:
    from hal_core.contract.toolkit import Helper
    from hal_cuda import probe

    try:
        with Helper(probe.devices) as helper:
            return list(helper.answer())
    except OSError as error:
        raise BackendUnavailableError(
            f"the CUDA driver could not be asked for its devices ({error})",
            fix="Check that `nvidia-smi` shows every card as healthy, and that the driver's "
            "libcuda is on the library path.",
            hardware_present=True,
        ) from None
