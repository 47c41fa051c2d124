"""From object code to callable addresses.

Loading LLVM costs a process some 50 MB, which one with a warm cache need not pay: our kernels for
x86-64 are read-only ELF sections that only need absolute addresses filled in. LLVM links the rest.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import struct
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p
from typing import NamedTuple, TypeAlias

from hal_core.contract import pad_up

Linked: TypeAlias = tuple[Callable[[str], int], Callable[[], object]]
"""A function that finds an exported address, and one that frees the code."""

_ELF_64 = b"\x7fELF\x02\x01"
_X86_64 = 62
_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITABLE, _LOADED = 1, 2
_ABSOLUTE_64 = 1
_GLOBAL = 1
_FAILED = c_void_p(-1).value

_process = ctypes.PyDLL(None)
_process.mmap.restype = c_void_p
_process.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_int64]
_process.mprotect.argtypes = [c_void_p, c_size_t, c_int]
_process.munmap.argtypes = [c_void_p, c_size_t]
_dropped: list[Callable[[], object]] = []


class MachineCode:
    """Object code in executable memory, which is given back after this object is dropped."""

    _free: Callable[[], object] | None = None

    def __init__(self, object_code: bytes) -> None:
        self._dropped = _dropped
        _free_dropped()
        linked = link_directly(object_code)
        if linked is None:
            from hal_cpu.jit import compiler

            linked = compiler.link(object_code)
        self.find, self._free = linked
        self.address = self.find("main")

    def __del__(self) -> None:
        # A finaliser may run inside LLVM's caller, or at exit under a running kernel.
        if self._free is not None:
            self._dropped.append(self._free)


def _free_dropped() -> None:
    while True:
        try:
            free = _dropped.pop()
        except IndexError:
            return
        free()


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int

    def contents(self, file: bytes) -> bytes:
        return file[self.offset : self.offset + self.size]


def link_directly(file: bytes) -> Linked | None:
    """Link an object without LLVM, or return None if it needs more than that."""
    if not file.startswith(_ELF_64) or struct.unpack_from("<H", file, 18) != (_X86_64,):
        return None
    table, entry_size, count = struct.unpack_from("<Q10xHH", file, 40)
    sections = [
        _Section._make(struct.unpack_from("<IIQQQQIIQQ", file, table + index * entry_size))
        for index in range(count)
    ]
    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if not section.flags & _LOADED:
            continue
        if section.flags & _WRITABLE or section.kind == _NO_BITS:
            return None
        if section.alignment > mmap.PAGESIZE:
            return None
        starts[index] = pad_up(len(image), section.alignment or 1)
        image += bytes(starts[index] - len(image)) + section.contents(file)

    size, flags = len(image), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    base = _process.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if base == _FAILED:
        return None
    free = functools.partial(_process.munmap, base, size)
    addresses, exports = _symbols(file, sections, {at: base + gap for at, gap in starts.items()})
    if _relocate(file, sections, starts, addresses, image):
        ctypes.memmove(base, bytes(image), size)
        if not _process.mprotect(base, size, mmap.PROT_READ | mmap.PROT_EXEC):
            return lambda name: exports.get(name, 0), free
    free()
    return None


def _symbols(
    file: bytes, sections: list[_Section], places: dict[int, int]
) -> tuple[list[int], dict[str, int]]:
    """Return each symbol's address, or 0 if it has none, and the exported ones by name."""
    table = next(section for section in sections if section.kind == _SYMBOLS)
    names, addresses, exports = sections[table.link].contents(file), [], {}
    for start, info, home, value in struct.iter_unpack("<IBxHQ8x", table.contents(file)):
        name = names[start : names.index(0, start)].decode(errors="replace")
        if home in places:
            addresses.append(places[home] + value)
            if info >> 4 == _GLOBAL:
                exports[name] = addresses[-1]
        else:
            addresses.append(_outside_address(name) if name and not home else 0)
    return addresses, exports


def _outside_address(name: str) -> int:
    try:
        return ctypes.cast(_process[name], c_void_p).value or 0
    except AttributeError:
        return 0


def _relocate(
    file: bytes,
    sections: list[_Section],
    starts: dict[int, int],
    addresses: list[int],
    image: bytearray,
) -> bool:
    for section in sections:
        if section.kind == _RELOCATIONS and section.target in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.contents(file)):
                if kind != _ABSOLUTE_64 or not addresses[symbol]:
                    return False
                address = (addresses[symbol] + addend) % 2**64
                struct.pack_into("<Q", image, starts[section.target] + offset, address)
    return True
