"""Describes OpenCL devices through the C API, since PyOpenCL cannot ask for a UUID.

It also runs in a helper process, so it imports the standard library only.
"""

from __future__ import annotations

import ctypes
import os
import sys
import uuid
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, TypedDict

_PLATFORM_NAME = 0x0902
_ALL_DEVICE_TYPES = 0xFFFFFFFF
_CPU_TYPE, _GPU_TYPE = 2, 4
_NVIDIA_VENDOR_ID = 0x10DE


class Query(IntEnum):
    """What clGetDeviceInfo is asked."""

    TYPE = 0x1000
    VENDOR_ID = 0x1001
    MAX_COMPUTE_UNITS = 0x1002
    MAX_WORK_GROUP_SIZE = 0x1004
    MAX_CLOCK_FREQUENCY = 0x100C
    MAX_MEM_ALLOC_SIZE = 0x1010
    GLOBAL_MEM_SIZE = 0x101F
    AVAILABLE = 0x1027
    COMPILER_AVAILABLE = 0x1028
    NAME = 0x102B
    DRIVER_VERSION = 0x102D
    PROFILE = 0x102E
    VERSION = 0x102F
    EXTENSIONS = 0x1030
    UUID_KHR = 0x106A
    TOPOLOGY_AMD = 0x4037
    BOARD_NAME_AMD = 0x4038
    PCI_BUS_INFO_KHR = 0x410F


class Facts(TypedDict):
    """One device, as its driver describes it. A number that it does not give is 0."""

    uuid: str
    name: str
    platform: str
    version: str
    driver_version: str
    is_cpu: bool
    available: bool
    has_compiler: bool
    has_int64: bool
    has_float64: bool
    compute_units: int
    clock_mhz: int
    total_memory: int
    largest_allocation: int
    largest_group: int


def open_loader(extension_module: str) -> ctypes.CDLL:
    """Return the OpenCL loader that PyOpenCL uses, given the path of its compiled module."""
    if sys.platform == "win32":
        return ctypes.WinDLL("OpenCL")
    # The loader in some wheels crashes without this, which importing PyOpenCL would have set.
    os.environ["PYOPENCL_HOME"] = os.path.dirname(os.path.abspath(extension_module))
    # A wheel bundles its own loader. Symbols are looked up in a module's dependencies too.
    return ctypes.CDLL(extension_module)


def describe_devices(loader: ctypes.CDLL) -> Iterator[tuple[int, Facts]]:
    """Yield each device's handle and facts. This starts the drivers."""
    for platform in _handles(loader.clGetPlatformIDs):
        platform_name = _text(_ask(loader.clGetPlatformInfo, platform, _PLATFORM_NAME))
        handles = _handles(
            loader.clGetDeviceIDs, ctypes.c_void_p(platform), ctypes.c_uint64(_ALL_DEVICE_TYPES)
        )
        taken: set[str] = set()
        for handle in handles:
            facts = _Device(loader, handle).facts(platform_name, taken)
            taken.add(facts["uuid"])
            yield handle, facts


class _Device:
    def __init__(self, loader: ctypes.CDLL, handle: int) -> None:
        self._loader, self._handle = loader, handle
        self.extensions = _text(self.ask(Query.EXTENSIONS)).split()

    def ask(self, query: Query, extension: str | None = None) -> bytes:
        if extension is not None and extension not in self.extensions:
            return b""
        return _ask(self._loader.clGetDeviceInfo, self._handle, query)

    def number(self, query: Query) -> int:
        return int.from_bytes(self.ask(query), sys.byteorder)

    def facts(self, platform: str, taken: set[str]) -> Facts:
        # AMD's plain name is that of the architecture, such as gfx1100.
        board = _text(self.ask(Query.BOARD_NAME_AMD, "cl_amd_device_attribute_query"))
        name = board or _text(self.ask(Query.NAME))
        return Facts(
            uuid=next(text for text in self._identities(platform, name) if text not in taken),
            name=name,
            platform=platform,
            version=_text(self.ask(Query.VERSION)),
            driver_version=_text(self.ask(Query.DRIVER_VERSION)),
            # Some emulators claim every type.
            is_cpu=bool(self.number(Query.TYPE) & _CPU_TYPE),
            available=bool(self.number(Query.AVAILABLE)),
            has_compiler=bool(self.number(Query.COMPILER_AVAILABLE)),
            has_int64=_text(self.ask(Query.PROFILE)) == "FULL_PROFILE"
            or "cles_khr_int64" in self.extensions,
            has_float64="cl_khr_fp64" in self.extensions,
            compute_units=self.number(Query.MAX_COMPUTE_UNITS),
            clock_mhz=self.number(Query.MAX_CLOCK_FREQUENCY),
            total_memory=self.number(Query.GLOBAL_MEM_SIZE),
            largest_allocation=self.number(Query.MAX_MEM_ALLOC_SIZE),
            largest_group=self.number(Query.MAX_WORK_GROUP_SIZE),
        )

    def _identities(self, platform: str, name: str) -> Iterator[str]:
        """Yield what could identify the device, the most trustworthy first, without end."""
        given = self.ask(Query.UUID_KHR, "cl_khr_device_uuid")
        if len(given) == 16 and any(given):
            prefix = "GPU" if self.number(Query.TYPE) & _GPU_TYPE else "CL"
            if self.number(Query.VENDOR_ID) == _NVIDIA_VENDOR_ID and "MIG" in name.split():
                prefix = "MIG"
            yield f"{prefix}-{uuid.UUID(bytes=given)}"
        # AMD's topology ends with the bus, device and function; the bytes before may be rubbish.
        slot = (
            self.ask(Query.PCI_BUS_INFO_KHR, "cl_khr_pci_bus_info")
            or self.ask(Query.TOPOLOGY_AMD, "cl_amd_device_attribute_query")[-3:]
        )
        if any(slot):
            yield _derived_uuid(f"pci/{slot.hex()}")
        for twin in range(sys.maxsize):
            yield _derived_uuid(f"{platform}/{name}/{twin}")


def _derived_uuid(description: str) -> str:
    return f"CL-{uuid.uuid5(uuid.NAMESPACE_URL, f'opencl:{description}')}"


def _handles(function: Any, *leading: object) -> list[int]:
    count = ctypes.c_uint32()
    if function(*leading, 0, None, ctypes.byref(count)) or not count.value:
        return []
    handles = (ctypes.c_void_p * count.value)()
    return [] if function(*leading, count, handles, None) else list(handles)


def _ask(function: Any, handle: int, query: int) -> bytes:
    subject, size = ctypes.c_void_p(handle), ctypes.c_size_t()
    if function(subject, query, ctypes.c_size_t(0), None, ctypes.byref(size)):
        return b""
    answer = ctypes.create_string_buffer(size.value)
    return b"" if function(subject, query, size, answer, None) else answer.raw


def _text(answer: bytes) -> str:
    return answer.partition(b"\0")[0].decode(errors="replace").strip()


def list_devices(extension_module: str, driver: str) -> list[Facts]:
    """Return the facts of one driver's devices."""
    if driver:
        ctypes.CDLL(driver)  # The loader would skip it without saying why.
    return [facts for _, facts in describe_devices(open_loader(extension_module))]
