"""The variables that hide cards from a process."""

from __future__ import annotations

import os
from collections.abc import Collection

VARIABLES = ("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES")
"""The first that is set counts."""
_UUID_LENGTH = 36


def current_setting() -> str | None:
    """Return the list that the driver obeys; None means every card."""
    return next((os.environ[name] for name in VARIABLES if name in os.environ), None)


def listed_uuids(setting: str, installed: Collection[str]) -> list[str] | None:
    """Return the cards that a list names, or None if only the driver can say which they are."""
    if not setting:
        return []
    items = setting.split(",")
    if len(items[0]) != _UUID_LENGTH:
        return None
    plain = all(item in installed for item in items) and len(set(items)) == len(items)
    return items if plain else None
