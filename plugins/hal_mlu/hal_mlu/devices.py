"""The visible cards, in the driver's order, found without starting the driver in this process."""

from __future__ import annotations

from hal_core.contract import BackendUnavailableError, DeviceInfo
from hal_core.contract.toolkit import Helper
from hal_mlu import libraries, probe, visibility
from hal_mlu.bindings import cndev
from hal_mlu.bindings.status import MIXED_CARDS_ADVICE, Status

_CAPABILITIES = {1: (2, 0), 20: (2, 0), 23: (3, 0), 26: (5, 0)}
"""By CNDev's numbers for the MLU270, 290, 370 and 590."""


def enumerate_devices() -> list[DeviceInfo]:
    """List the devices that CNDrv would show, or raise BackendUnavailableError."""
    cards = {card.uuid(): card for card in cndev.cards()}
    if not cards:
        return []
    try:
        libraries.load("cnrt")
    except BackendUnavailableError as error:
        error.hardware_present = True
        raise
    setting = visibility.current_setting()
    if setting is None:
        uuids = list(cards) if len(cards) == 1 else None
    else:
        uuids = visibility.listed_uuids(setting, cards)
    if uuids is None:
        uuids = _ask_the_driver(list(cards), setting)
    return [_describe(index, uuid, cards[uuid]) for index, uuid in enumerate(uuids)]


def _ask_the_driver(installed: list[str], setting: str | None) -> list[str]:
    """Nothing says that CNDev numbers cards as the driver does, so join the two on UUID."""
    try:
        paths = [libraries.load(name).path for name in ("cndev", "cndrv")]
        with Helper(probe.ask, "order", *paths) as helper:
            answer = helper.answer()
    except OSError as error:
        raise _unusable(f"CNDrv could not be asked for its devices ({error})") from None
    code = answer.get("code")
    if code == Status.NO_DEVICE and setting is not None:
        return []
    if code == Status.MIXED_CARDS and setting is None:
        return sorted(installed)  # None can be opened here, but each can be leased to a child.
    if code:
        reason = f"{answer['call']} failed with code {code}"
        if code == Status.MIXED_CARDS:
            raise _unusable(reason, MIXED_CARDS_ADVICE)
        if setting is not None:
            advice = "List each card once, and all by ordinal or all by UUID."
            raise _unusable(f"{reason} for the visible devices {setting!r}", advice)
        raise _unusable(reason)
    spelling = {uuid.lower(): uuid for uuid in installed}
    for uuid in answer["uuids"]:
        if uuid.lower() not in spelling:
            raise _unusable(f"CNDrv has the card {uuid}, but CNDev only {', '.join(installed)}")
    return [spelling[uuid.lower()] for uuid in answer["uuids"]]


def _unusable(reason: str, fix: str | None = None) -> BackendUnavailableError:
    fix = (
        fix or "Check that `cnmon` shows every card as healthy, and that Neuware suits the driver."
    )
    return BackendUnavailableError(reason, fix=fix, hardware_present=True)


def _describe(index: int, uuid: str, card: cndev.Card) -> DeviceInfo:
    memory = card.memory()
    return DeviceInfo(
        backend="mlu",
        index=index,
        uuid=uuid,
        name=card.name() or "Cambricon MLU",
        capability=_CAPABILITIES.get(card.number("cndevGetCardName") or 0),
        compute_units=card.number("cndevGetClusterCount") or None,
        cores=card.number("cndevGetCoreCount") or None,
        total_memory=memory[0] if memory else None,
    )
