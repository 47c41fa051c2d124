"""`hal devices`: every device, with its load and holder. It opens none."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

from hal_core.cli.enumeration import start_backends
from hal_core.cli.leases import describe_holder
from hal_core.cli.output import add_json_option, inert, note, print_json, print_table
from hal_core.contract import DeviceInfo, DeviceUsage, HalError, Validity
from hal_core.contract.sizes import format_size
from hal_core.discovery.lookup import INSTALL_ADVICE, list_devices
from hal_core.discovery.registry import registry
from hal_core.selection.listing import LeaseInfo, leases
from hal_core.selection.lockfiles import device_key

_HEADINGS = (
    "DEVICE",
    "NAME",
    "CAPABILITY",
    "CORES",
    "MEMORY",
    "FREE",
    "LOAD",
    "PROCESSES",
    "HOLDER",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="B", help="list this backend's devices only")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    start_backends(args.backend)
    holders = _holders()
    found = [
        (info, registry().owner(info).usage(info), holders.get(device_key(info)))
        for info in list_devices(args.backend)
    ]
    absences = [
        f"{backend.name} is unavailable: {backend.reason.rstrip('.')}."
        for backend in registry().backends()
        if backend.reason and (args.backend or backend.name).strip().lower() == backend.name
    ]
    if args.json:
        print_json([_as_json(*device) for device in found])
    else:
        if found:
            print_table(_HEADINGS, [_as_row(*device) for device in found])
        if absences:
            lines = [*absences, "`hal doctor` says more."]
            print("\n" * bool(found) + "\n".join(map(inert, lines)))
    if not found and not args.backend:
        (note if args.json else print)(f"There is no device. {INSTALL_ADVICE}")
    return 0


def _holders() -> dict[str, LeaseInfo]:
    try:
        found = leases()
    except HalError as error:
        note(f"warning: Holders are not shown. {error}")
        return {}
    return {uuid.lower(): one for one in found if one.state == "holding" for uuid in one.uuids}


def _as_json(info: DeviceInfo, usage: DeviceUsage, holder: LeaseInfo | None) -> dict[str, Any]:
    return {
        "device": str(info),
        **vars(info),
        "extra": dict(info.extra),
        "simulated": registry().owner(info).info.simulated,
        **asdict(usage),
        "holder": asdict(holder) if holder else None,
    }


def _as_row(info: DeviceInfo, usage: DeviceUsage, holder: LeaseInfo | None) -> list[object]:
    labels = ["simulated"] if registry().owner(info).info.simulated else []
    if info.validity is not Validity.VALID:
        labels.append(info.validity.replace("_", " "))
    return [
        info,
        f"{info.name} ({', '.join(labels)})" if labels else info.name,
        ".".join(map(str, info.capability)) if info.capability else None,
        info.cores,
        None if info.total_memory is None else format_size(info.total_memory),
        None if usage.free_memory is None else format_size(usage.free_memory),
        None if usage.utilization is None else f"{usage.utilization:.0%}",
        None if usage.processes is None else len(usage.processes),
        describe_holder(holder) if holder else None,
    ]
