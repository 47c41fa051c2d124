"""What a plugin says about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

CONTRACT_VERSION = 2
"""The newest contract that this core speaks. A plugin declares a literal, never this name."""

ENTRY_POINT_GROUP = "hal_core"


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    """A plugin's identity. Only `name` and `contract_version` matter to one with no backend."""

    name: str
    """A lower-case identifier: the `cuda` of `cuda:0`, and the prefix of its entries' names."""
    contract_version: int
    """The contract that it was written against. It is handed nothing newer."""
    rank: int = 50
    """Higher comes first. Accelerators precede other devices whatever their ranks."""
    visibility_variables: tuple[str, ...] = ()
    """Variables that limit a process to some devices: comma lists of `visibility_token`s."""
    dlpack_device_type: int | None = None
    """Its DLPack device code, if any. The backend that gives 1 is the CPU."""
    aliases: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What others call this backend, such as `{"torch": "cuda", "ray": "GPU"}`."""
    simulated: bool = False
    """Its devices are not hardware, and are labelled so wherever they are shown."""
    notice: str | None = None
    """Something that its users should know, shown by `hal doctor`."""


@dataclass(frozen=True, kw_only=True)
class LibraryInfo:
    """A vendor library that a plugin uses. What is absent or unknown is None."""

    name: str
    version: str | None = None
    path: str | None = None
    problem: str | None = None
    """Why it cannot be used, and how to mend that."""
