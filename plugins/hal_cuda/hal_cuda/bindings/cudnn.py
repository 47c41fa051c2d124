"""cuDNN's graph API: descriptors, and the constants that we use with them."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from hal_core.contract import BackendError, HalError, OutOfMemoryError
from hal_cuda import libraries


class Kind(IntEnum):
    """Kinds of descriptor."""

    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIG = 3
    HEURISTICS = 4
    PLAN = 5
    KNOB_CHOICE = 7
    FORWARD = 10
    BACKWARD_WEIGHTS = 11
    BACKWARD_DATA = 12
    POINTWISE_OPERATION = 13
    GRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17
    MATMUL = 18
    MATMUL_OPERATION = 19
    REDUCTION = 21
    REDUCTION_OPERATION = 22


class Type(IntEnum):
    """Types of attribute."""

    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    POINTER = 6
    CONVOLUTION_MODE = 7
    HEURISTICS_MODE = 8
    KNOB_TYPE = 9
    NAN_PROPAGATION = 10
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    DESCRIPTOR = 15
    REDUCTION_OPERATOR = 18
    BEHAVIOR_NOTE = 19


class Attribute(IntEnum):
    """Attributes, each with the type that it takes."""

    type: Type

    def __new__(cls, number: int, type: Type = Type.DESCRIPTOR) -> Attribute:
        member = int.__new__(cls, number)
        member._value_, member.type = number, type
        return member

    POINTWISE_MODE = 0, Type.POINTWISE_MODE
    POINTWISE_PRECISION = 1, Type.DATA_TYPE
    POINTWISE_NAN_PROPAGATION = 2, Type.NAN_PROPAGATION
    POINTWISE_AXIS = 9, Type.INT64
    CONVOLUTION_PRECISION = 100, Type.DATA_TYPE
    CONVOLUTION_MODE = 101, Type.CONVOLUTION_MODE
    CONVOLUTION_DILATIONS = 102, Type.INT64
    CONVOLUTION_STRIDES = 103, Type.INT64
    CONVOLUTION_PADDING_AFTER = 104, Type.INT64
    CONVOLUTION_PADDING_BEFORE = 105, Type.INT64
    CONVOLUTION_AXES = 106, Type.INT64
    HEURISTICS_MODE = 200, Type.HEURISTICS_MODE
    HEURISTICS_GRAPH = 201
    HEURISTICS_RESULTS = 202
    CONFIG_ENGINE = 300
    CONFIG_KNOBS = 302
    CONFIG_WORKSPACE_BYTES = 303, Type.INT64
    PLAN_HANDLE = 400, Type.HANDLE
    PLAN_CONFIG = 401
    PLAN_WORKSPACE_BYTES = 402, Type.INT64
    KNOB_TYPE = 600, Type.KNOB_TYPE
    KNOB_VALUE = 601, Type.INT64
    FORWARD_ALPHA = 700, Type.DOUBLE
    FORWARD_BETA = 701, Type.DOUBLE
    FORWARD_CONVOLUTION = 702
    FORWARD_W = 703
    FORWARD_X = 704
    FORWARD_Y = 705
    BACKWARD_DATA_ALPHA = 706, Type.DOUBLE
    BACKWARD_DATA_BETA = 707, Type.DOUBLE
    BACKWARD_DATA_CONVOLUTION = 708
    BACKWARD_DATA_W = 709
    BACKWARD_DATA_X = 710
    BACKWARD_DATA_Y = 711
    BACKWARD_WEIGHTS_ALPHA = 712, Type.DOUBLE
    BACKWARD_WEIGHTS_BETA = 713, Type.DOUBLE
    BACKWARD_WEIGHTS_CONVOLUTION = 714
    BACKWARD_WEIGHTS_W = 715
    BACKWARD_WEIGHTS_X = 716
    BACKWARD_WEIGHTS_Y = 717
    OPERATION_POINTWISE = 750
    OPERATION_X = 751
    OPERATION_B = 752
    OPERATION_Y = 753
    OPERATION_T = 758
    GRAPH_HANDLE = 800, Type.HANDLE
    GRAPH_OPERATIONS = 801
    TENSOR_ALIGNMENT = 900, Type.INT64
    TENSOR_TYPE = 901, Type.DATA_TYPE
    TENSOR_SHAPE = 902, Type.INT64
    TENSOR_STRIDES = 903, Type.INT64
    TENSOR_ID = 906, Type.INT64
    TENSOR_IS_VIRTUAL = 907, Type.BOOLEAN
    TENSOR_IS_BY_VALUE = 908, Type.BOOLEAN
    PACK_IDS = 1000, Type.INT64
    PACK_POINTERS = 1001, Type.POINTER
    PACK_WORKSPACE = 1003, Type.POINTER
    ENGINE_GRAPH = 1300
    ENGINE_INDEX = 1301, Type.INT64
    ENGINE_NUMERICAL_NOTES = 1303, Type.NUMERICAL_NOTE
    ENGINE_BEHAVIOR_NOTES = 1305, Type.BEHAVIOR_NOTE
    MATMUL_PRECISION = 1500, Type.DATA_TYPE
    MATMUL_A = 1520
    MATMUL_B = 1521
    MATMUL_C = 1522
    MATMUL_SETTINGS = 1523
    REDUCTION_OPERATOR = 1600, Type.REDUCTION_OPERATOR
    REDUCTION_PRECISION = 1601, Type.DATA_TYPE
    REDUCTION_X = 1610
    REDUCTION_Y = 1611
    REDUCTION_SETTINGS = 1612


class Note(IntEnum):
    """What an engine says about its arithmetic."""

    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5


class Pointwise(IntEnum):
    ADD = 0
    MULTIPLY = 1
    DIVIDE = 6
    SUBTRACT = 9
    EXP = 13
    LOG = 15
    RELU = 100
    GREATER_EQUAL = 303
    INDEX = 501
    SELECT = 601


class Reduction(IntEnum):
    SUM = 0
    MAX = 3


class Heuristics(IntEnum):
    FALLBACK = 2
    MODE_A = 3


DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int32": 4, "bfloat16": 9, "bool": 11}
CROSS_CORRELATION = 1
PROPAGATE_NAN = 1
BEHAVIOR_RUNTIME_COMPILATION = 0

_DEVICE_ALLOCATION_FAILED = 4004
_MOST_NOTES = 32
_C_TYPES: dict[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.POINTER: ctypes.c_void_p,
    Type.DESCRIPTOR: ctypes.c_void_p,
}
_handles_made = 0


class Descriptor:
    """A descriptor, finalised if it was given attributes. It keeps alive those that it names."""

    def __init__(self, kind: Kind, attributes: Mapping[Attribute, Any] | None = None) -> None:
        self.handle = ctypes.c_void_p()
        self._attributes = attributes
        self._destroy = library().cudnnBackendDestroyDescriptor
        self._process = os.getpid()
        call("cudnnBackendCreateDescriptor", kind, ctypes.byref(self.handle))
        if attributes is None:
            return
        for attribute, value in attributes.items():
            values = value if isinstance(value, list | tuple) else [value]
            if attribute.type is Type.DESCRIPTOR:
                values = [descriptor.handle for descriptor in values]
            given = Type.FLOAT if isinstance(value, ctypes.c_float) else attribute.type
            array = (_C_TYPES.get(given, ctypes.c_int) * len(values))(*values)
            count = ctypes.c_int64(len(values))
            call("cudnnBackendSetAttribute", self.handle, attribute, given, count, array)
        call("cudnnBackendFinalize", self.handle)

    def numbers(self, attribute: Attribute) -> Sequence[int]:
        """Return the values of a numeric attribute."""
        array = (_C_TYPES.get(attribute.type, ctypes.c_int) * _MOST_NOTES)()
        single = attribute.type in (Type.INT64, Type.KNOB_TYPE)
        count = self._get(attribute, 1 if single else _MOST_NOTES, array)
        return list(array[: 1 if single else count])

    def children(self, attribute: Attribute, kind: Kind, most: int) -> list[Descriptor]:
        """Return up to `most` of the descriptors that an attribute holds."""
        # Counting runs the heuristic once more, which pays only if it saves many descriptors.
        counted = attribute is Attribute.HEURISTICS_RESULTS and most > 8
        count = min(most, self._get(attribute, 0, None)) if counted else most
        found = [Descriptor(kind) for _ in range(count)]
        if not found:
            return []
        array = (ctypes.c_void_p * count)(*(child.handle for child in found))
        return found[: self._get(attribute, count, array)]

    def _get(self, attribute: Attribute, room: int, array: object) -> int:
        count = ctypes.c_int64()
        arguments = (attribute, attribute.type, ctypes.c_int64(room), ctypes.byref(count), array)
        call("cudnnBackendGetAttribute", self.handle, *arguments)
        return count.value

    # The functions are bound early, since a module's names may be gone at exit.
    def __del__(self, getpid: Any = os.getpid, exiting: Any = sys.is_finalizing) -> None:
        if self.handle and not exiting() and getpid() == self._process:
            self._destroy(self.handle)


def library() -> Any:
    """Return cuDNN, or raise BackendUnavailableError."""
    return libraries.load("cudnn")


def version() -> int:
    """Return cuDNN's release, such as 91900."""
    return int(library().cudnnGetVersion())


def is_loaded() -> bool:
    """Say whether this process has planned anything with cuDNN."""
    return _handles_made > 0


def create_handle() -> ctypes.c_void_p:
    """Return a new handle for the current device. It is never destroyed: that crashes at exit."""
    global _handles_made
    handle = ctypes.c_void_p()
    call("cudnnCreate", ctypes.byref(handle))
    _handles_made += 1
    return handle


def call(function: str, *args: object) -> None:
    """Call cuDNN, and raise if that fails."""
    if status := getattr(library(), function)(*args):
        raise error(function, status)


def error(function: str, status: int) -> HalError:
    """Return the error for a status, with the detail that cuDNN keeps for this thread."""
    detail = ctypes.create_string_buffer(512)
    library().cudnnGetLastErrorString(detail, ctypes.c_size_t(len(detail)))
    text = " ".join(detail.value.decode(errors="replace").split())
    message = f"{function} failed with cuDNN status {status}. {text}".strip()
    if status == _DEVICE_ALLOCATION_FAILED:
        return OutOfMemoryError(message)
    return BackendError(message, call=function, code=status)
