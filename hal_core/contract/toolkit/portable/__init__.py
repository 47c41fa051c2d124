"""Entries for every primitive, on any device that can compile and launch a C-like language."""

from hal_core.contract.toolkit.portable.entries import PORTABLE, Launch, PortableKernels
from hal_core.contract.toolkit.portable.source import Dialect, activation_code, prelude, type_code
from hal_core.contract.toolkit.rendering import Spelling

__all__ = [
    "PORTABLE",
    "Dialect",
    "Launch",
    "PortableKernels",
    "Spelling",
    "activation_code",
    "prelude",
    "type_code",
]
