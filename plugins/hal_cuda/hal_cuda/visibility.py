"""CUDA_VISIBLE_DEVICES, read as the driver reads it."""

from __future__ import annotations

import re
from collections.abc import Sequence

# As C's strtol: spaces and a sign may come first, and anything at all may follow.
_NUMBER = re.compile(r"[ \t\n\v\f\r]*([+-]?[0-9]{1,40})")
_UUID_PREFIX = "GPU-"


def visible_cards(setting: str | None, uuids: Sequence[str]) -> list[int]:
    """Return the places in `uuids`, which is in the driver's order, of the visible cards.

    The list ends at its first invalid entry. A card named twice before that hides them all.
    """
    if setting is None:
        return list(range(len(uuids)))
    # The first entry decides whether all are read as numbers or as UUIDs.
    find = _by_uuid if setting.startswith(_UUID_PREFIX) else _by_number
    places: list[int] = []
    for entry in setting.split(","):
        place = find(entry, uuids)
        if place is None:
            break
        if place in places:
            return []
        places.append(place)
    return places


def _by_number(entry: str, uuids: Sequence[str]) -> int | None:
    number = _NUMBER.match(entry)
    if number is None or abs(int(number[1])) >= 2**63:
        return None
    place = int(number[1]) % 2**32  # the driver keeps 32 bits
    return place if place < len(uuids) else None


def _by_uuid(entry: str, uuids: Sequence[str]) -> int | None:
    if not entry.startswith(_UUID_PREFIX) or not _digits(entry):
        return None
    matches = [i for i, uuid in enumerate(uuids) if _digits(uuid).startswith(_digits(entry))]
    return matches[0] if len(matches) == 1 else None


def _digits(uuid: str) -> str:
    """Hyphens do not count, nor does anything after a whole UUID."""
    return uuid.removeprefix(_UUID_PREFIX).replace("-", "").lower()[:32]
