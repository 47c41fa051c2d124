"""What planning needs on one card: descriptors, a handle to ask, and a few constants."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import Buffer, HalError, UnsupportedError
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import LIFETIMES, cnnl
from hal_mlu.bindings.cnrt import CopyKind, cnrt
from hal_mlu.bindings.library import INT, POINTER, SIZE

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

TYPE_NAMES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}
"""CNNL's names where they are not NumPy's in capitals."""
INT_MAX = 2**31 - 1
MOST_AXES = 8
_creating = threading.Lock()


def type_name(dtype: np.dtype[Any]) -> str:
    """Return CNNL's name for a type."""
    return TYPE_NAMES.get(dtype.name, dtype.name.upper())


def ints(values: Sequence[int]) -> ctypes.Array[ctypes.c_int]:
    """Return a C array. ctypes would silently cut a number that is too large for it."""
    if any(abs(value) > INT_MAX for value in values):
        raise UnsupportedError(f"CNNL takes 32-bit sizes, which {list(values)} do not fit")
    return (INT * len(values))(*values)


class Descriptor:
    """One of CNNL's objects, which ctypes passes as its handle."""

    _as_parameter_: int | None = None

    def __init__(self, context: MluContext, kind: str) -> None:
        context.release_discarded()
        destroyers = dict(LIFETIMES[kind])
        create = cnnl.first_of(*destroyers)
        self._discard = functools.partial(
            context.discard, functools.partial(cnnl.call, destroyers[create])
        )
        self._as_parameter_ = cnnl.fetch(create, POINTER)

    def __del__(self) -> None:
        if self._as_parameter_ is not None:
            self._discard(self._as_parameter_)


class Constant:
    """An array on the card. Its memory is used again once nobody refers to it."""

    buffer: Buffer | None = None

    def __init__(self, context: MluContext, array: NDArray[Any], idle: deque[Buffer]) -> None:
        self._idle = idle
        self.buffer = idle.pop() if idle else context.allocate(_size_class(array.nbytes))
        self.address = self.buffer.address
        copy = array.ctypes.data, array.nbytes, CopyKind.HOST_TO_DEVICE
        cnrt.call("cnrtMemcpy", self.address, *copy)

    def __del__(self) -> None:
        if self.buffer is not None:
            self._idle.append(self.buffer)


def _size_class(nbytes: int) -> int:
    return 1 << (nbytes - 1).bit_length()


class Session:
    """Hold `lock` while using it."""

    def __init__(self, context: MluContext) -> None:
        self.context = context
        self.lock = threading.RLock()
        self.verdicts: dict[object, HalError | None] = {}
        """What came of each known-answer check."""
        self.handle = cnnl.fetch("cnnlCreate", POINTER)
        """For questions only; work is queued with its stream's own handle."""
        self.stream = context.create_stream(context.priority_range().default)
        cnnl.call("cnnlSetQueue", self.handle, self.stream.handle)
        self._constants: dict[bytes, Constant] = {}
        self._lasting: dict[str, int] = {}
        self._idle: defaultdict[int, deque[Buffer]] = defaultdict(deque)
        self._scratch: tuple[int, Buffer] | None = None

    @staticmethod
    def of(context: MluContext) -> Session:
        """Return the card's one session, or raise BackendUnavailableError if CNNL is missing."""
        with _creating:
            return _session(context)

    def new(self, kind: str) -> Descriptor:
        """Create one of the kinds in LIFETIMES."""
        return Descriptor(self.context, kind)

    def tensor(
        self,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        layout: str = "ARRAY",
        strides: Sequence[int] | None = None,
    ) -> Descriptor:
        """Describe a tensor, whose sizes are in its layout's own order."""
        if len(shape) > MOST_AXES or math.prod(shape) > INT_MAX:
            raise UnsupportedError(f"CNNL takes at most {MOST_AXES} axes and {INT_MAX} elements")
        name = "cnnlSetTensorDescriptor" + ("" if strides is None else "Ex")
        setter = cnnl.first_of(name, f"{name}_v2")
        lists = [
            ints(numbers) if setter == name else (ctypes.c_int64 * len(numbers))(*numbers)
            for numbers in (shape, strides)
            if numbers is not None
        ]
        descriptor = self.new("TensorDescriptor")
        kinds = enums.value(f"LAYOUT_{layout}"), enums.value(f"DTYPE_{type_name(dtype)}")
        cnnl.call(setter, descriptor, *kinds, len(shape), *lists)
        return descriptor

    def image(self, dtype: np.dtype[Any], shape: Sequence[int]) -> Descriptor:
        """Describe a channels-last tensor, given its channels-first shape."""
        layout = "NHWC" if len(shape) == 4 else "NDHWC"
        return self.tensor(dtype, (shape[0], *shape[2:], shape[1]), layout)

    def workspace_size(self, function: str, *args: Any) -> int:
        """Ask a function that takes the handle first and gives a size last."""
        return cnnl.fetch_last(function, SIZE, self.handle, *args)

    def constant(self, array: NDArray[Any]) -> Constant:
        """Copy a small array to the card. It is never freed, since that may wait for the card."""
        return Constant(self.context, array, self._idle[_size_class(array.nbytes)])

    def lasting_constant(self, array: NDArray[Any]) -> Constant:
        """Return device memory that holds a small array for ever."""
        key = array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.constant(array)
        return self._constants[key]

    def lasting(self, kind: str, *attribute: Any) -> int:
        """Return the card's one descriptor of a kind whose destructor's name is not known."""
        if kind not in self._lasting:
            made = cnnl.fetch(f"cnnlCreate{kind}", POINTER)
            if attribute:
                cnnl.call(attribute[0], made, *attribute[1:])
            self._lasting[kind] = made
        return self._lasting[kind]

    def scratch(self, nbytes: int) -> Buffer:
        """Return memory for `stream`. It is kept, since freeing it may wait for the whole card."""
        if self._scratch is None or self._scratch[0] < nbytes:
            outgrown, size = self._scratch, max(nbytes, 1 << 20)
            self._scratch = size, self.context.allocate(size)
            if outgrown:
                self.context.free(outgrown[1])
        return self._scratch[1]


_session = functools.cache(Session)
