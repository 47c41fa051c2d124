"""CNNL, under the names of releases 1 and 2. Its enums are in `enums`."""

from __future__ import annotations

import ctypes
import functools
import itertools
from typing import Any

from hal_core.contract import BackendError, HalError, OutOfMemoryError, UnsupportedError
from hal_mlu.bindings.library import BOOL, FLOAT, INT, POINTER, SIZE, Library

_ALLOCATION_FAILED, _ARCHITECTURE_MISMATCH, _NOT_SUPPORTED = 2, 5, 7

LIFETIMES: dict[str, list[tuple[str, str]]] = {
    kind: [(f"cnnlCreate{kind}", f"cnnlDestroy{kind}")]
    for kind in (
        "TensorDescriptor",
        "ConvolutionDescriptor",
        "PoolingDescriptor",
        "ActivationDescriptor",
        "OpTensorDescriptor",
        "ReduceDescriptor",
        "TransposeDescriptor",
        "MatMulDescriptor",
        "MatMulAlgo",
        "MatMulHeuristicResult",
    )
}
"""For each kind of object, the names that create and destroy it, the newest first."""
LIFETIMES["MatMulDescriptor"].append(("cnnlMatMulDescCreate", "cnnlMatMulDescDestroy"))
LIFETIMES["MatMulAlgo"].append(("cnnlMatMulAlgoCreate", "cnnlMatMulAlgoDestroy"))

ALGORITHM_PICKERS = {
    direction: [f"cnnlGetConvolution{direction}{ending}" for ending in endings]
    for direction, endings in {
        "Forward": ["Algorithm"],  # CNNL 2 is not known to have one.
        "BackwardData": ["Algo", "Algorithm"],
        "BackwardFilter": ["Algo", "Algorithm"],
    }.items()
}
"""For each direction, the functions that choose a convolution's algorithm, the newest first."""

_HANDLE = _SETTINGS = _TENSOR = _SCALAR = _LIST = _OUT = POINTER
_ENUM = INT
_OPERAND = (_TENSOR, POINTER)
_WORKSPACE = (POINTER, SIZE)
_PICKED = (_ENUM, _OUT)
_ATTRIBUTE = (_SETTINGS, _ENUM, POINTER, SIZE)
_ACTIVATION = (_SETTINGS, _ENUM, _ENUM, _ENUM, FLOAT, INT, FLOAT, FLOAT, BOOL)
_GRADIENT = (_HANDLE, _SCALAR, *_OPERAND * 2, _SETTINGS, _ENUM, *_WORKSPACE, _SCALAR, *_OPERAND)
_ARITHMETIC = (_HANDLE, _SETTINGS, _SCALAR, *_OPERAND, _SCALAR, *_OPERAND)
_UNARY = (_SCALAR, *_OPERAND, _SCALAR, *_OPERAND)
_BINARY = (*_OPERAND * 2, *_WORKSPACE, *_OPERAND)
_AFFINE = (_TENSOR, POINTER, POINTER)  # One descriptor for a weight and a bias.
_STATISTICS = (_TENSOR, POINTER, POINTER)
_LAYER_NORM = (*_OPERAND, INT, *_AFFINE, FLOAT, *_WORKSPACE, *_OPERAND, *_STATISTICS)

# fmt: off
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    **{name: (POINTER,) for pairs in LIFETIMES.values() for pair in pairs for name in pair},
    "cnnlCreate": (_OUT,),
    "cnnlDestroy": (_HANDLE,),
    "cnnlSetQueue": (_HANDLE, POINTER),
    "cnnlGetErrorString": (_ENUM,),
    "cnnlGetLibVersion": (_OUT, _OUT, _OUT),

    "cnnlSetTensorDescriptor": (_TENSOR, _ENUM, _ENUM, INT, _LIST),
    "cnnlSetTensorDescriptor_v2": (_TENSOR, _ENUM, _ENUM, INT, _LIST),
    "cnnlSetTensorDescriptorEx": (_TENSOR, _ENUM, _ENUM, INT, _LIST, _LIST),
    "cnnlSetTensorDescriptorEx_v2": (_TENSOR, _ENUM, _ENUM, INT, _LIST, _LIST),
    "cnnlSetTensorDescriptorOnchipDataType": (_TENSOR, _ENUM),

    "cnnlSetConvolutionDescriptor": (_SETTINGS, INT, _LIST, _LIST, _LIST, INT, _ENUM),
    "cnnlSetConvolutionDescriptorAllowTF32": (_SETTINGS, INT),
    # Each direction has its own order for the four descriptors.
    **dict.fromkeys(
        (
            *itertools.chain(*ALGORITHM_PICKERS.values()),
            "cnnlGetConvolutionBackwardDataWorkspaceSize",
            "cnnlGetConvolutionBackwardFilterWorkspaceSize",
        ),
        (_HANDLE, *[POINTER] * 4, *_PICKED),
    ),
    "cnnlGetConvolutionForwardWorkspaceSize": (_HANDLE, *[_TENSOR] * 4, _SETTINGS, *_PICKED),
    "cnnlConvolutionForward":
        (_HANDLE, _SETTINGS, _ENUM, _SCALAR, *_OPERAND * 3, *_WORKSPACE, _SCALAR, *_OPERAND),
    "cnnlConvolutionBackwardData": _GRADIENT,
    "cnnlConvolutionBackwardFilter": _GRADIENT,

    "cnnlSoftmaxForward": (_HANDLE, _ENUM, _ENUM, *_UNARY),
    "cnnlSoftmaxForward_v2": (_HANDLE, _ENUM, _ENUM, _ENUM, *_UNARY),
    "cnnlSoftmaxBackward": (_HANDLE, _ENUM, _ENUM, _SCALAR, *_OPERAND * 2, _SCALAR, *_OPERAND),

    "cnnlSetPooling2dDescriptor_v2": (_SETTINGS, _ENUM, _ENUM, *[INT] * 10, BOOL),
    "cnnlSetPoolingNdDescriptor_v2": (_SETTINGS, _ENUM, _ENUM, INT, *[_LIST] * 4, BOOL),
    "cnnlGetPoolingWorkspaceSize": (_HANDLE, _ENUM, INT, INT, _OUT),
    "cnnlGetPoolingWorkspaceSize_v2": (_HANDLE, _SETTINGS, _TENSOR, _TENSOR, _OUT),
    "cnnlGetPoolingExtraInputSize": (_HANDLE, _ENUM, INT, INT, _OUT),
    "cnnlInitPoolingExtraInput": (_HANDLE, _SETTINGS, _TENSOR, _TENSOR, _OUT),
    "cnnlPoolingForward": (_HANDLE, _SETTINGS, *_UNARY, *_WORKSPACE),
    "cnnlPoolingForward_v2":
        (_HANDLE, _SETTINGS, _SCALAR, *_OPERAND, _SCALAR, POINTER, *_OPERAND, *_WORKSPACE),

    "cnnlSetMatMulDescAttr": _ATTRIBUTE,
    "cnnlGetMatMulAlgoHeuristic": (_HANDLE, _SETTINGS, *[_TENSOR] * 4, POINTER, INT, _LIST, _OUT),
    "cnnlGetMatMulHeuristicResult": (POINTER, POINTER, _OUT),
    "cnnlMatMul_v2": (
        _HANDLE, _SETTINGS, POINTER, _SCALAR, *_OPERAND * 2, _SCALAR, *_OPERAND, *_WORKSPACE,
        *_OPERAND,
    ),

    "cnnlSetActivationDescriptor_v5": _ACTIVATION,
    "cnnlSetActivationDescriptor_v6": (*_ACTIVATION, BOOL),
    "cnnlSetActivationDescAttr": _ATTRIBUTE,
    "cnnlActivationForward": (_HANDLE, _SETTINGS, *_UNARY),

    "cnnlSetOpTensorDescriptor": (_SETTINGS, _ENUM, _ENUM, _ENUM),
    "cnnlGetOpTensorWorkspaceSize": (_HANDLE, *[_TENSOR] * 3, _OUT),
    "cnnlGetOpTensorWorkspaceSize_v2": (*_ARITHMETIC, _SCALAR, *_OPERAND, _OUT),
    "cnnlOpTensor": (*_ARITHMETIC, *_WORKSPACE, _SCALAR, *_OPERAND),

    "cnnlSetTransposeDescriptor": (_SETTINGS, INT, _LIST),
    "cnnlGetTransposeWorkspaceSize": (_HANDLE, _TENSOR, _SETTINGS, _OUT),
    "cnnlTranspose_v2": (_HANDLE, _SETTINGS, *_OPERAND * 2, *_WORKSPACE),
    "cnnlCopy": (_HANDLE, *_OPERAND * 2),
    "cnnlGetCopyWorkspaceSize": (_HANDLE, _TENSOR, _TENSOR, _OUT),
    "cnnlCopy_v2": (_HANDLE, *_OPERAND * 2, *_WORKSPACE),
    "cnnlFlip": (_HANDLE, _LIST, INT, *_OPERAND * 2),
    "cnnlCastDataType": (_HANDLE, *_OPERAND, _ENUM, *_OPERAND),

    **dict.fromkeys(
        ("cnnlExp", "cnnlSqrt", "cnnlRsqrt", "cnnlAbs", "cnnlNegTensor"), (_HANDLE, *_OPERAND * 2)
    ),
    **dict.fromkeys(
        ("cnnlExp_v2", "cnnlSqrt_v2", "cnnlRsqrt_v2", "cnnlErf_v2", "cnnlLog"),
        (_HANDLE, _ENUM, *_OPERAND * 2),
    ),
    "cnnlLog_v2": (_HANDLE, _ENUM, _ENUM, *_OPERAND * 2),
    **dict.fromkeys(("cnnlPow", "cnnlDiv_v2", "cnnlLogicOp"), (_HANDLE, _ENUM, *_BINARY)),
    "cnnlPow_v2": (_HANDLE, *_BINARY),
    "cnnlDiv_v3": (_HANDLE, _SETTINGS, *_BINARY),
    "cnnlSelectV2": (_HANDLE, *_OPERAND, *_BINARY),
    **{
        f"cnnlGet{name}WorkspaceSize": (_HANDLE, *[_TENSOR] * 3, _OUT)
        for name in ("Pow", "Div", "LogicOp", "SelectV2")
    },
    "cnnlGetDivWorkspaceSize_v2": (_HANDLE, _SETTINGS, *[_TENSOR] * 3, _OUT),
    "cnnlCreateDivDescriptor": (_OUT,),
    "cnnlSetDivDescAttr": _ATTRIBUTE,
    **dict.fromkeys(("cnnlMaximum", "cnnlMinimum"), (_HANDLE, *_OPERAND * 3, *_WORKSPACE)),
    "cnnlGetMaximumWorkspaceSize": (_HANDLE, _TENSOR, _OUT),
    "cnnlGetMinimumWorkspaceSize": (_HANDLE, _TENSOR, _OUT),

    "cnnlSetReduceDescriptor_v2": (_SETTINGS, _LIST, INT, *[_ENUM] * 5, FLOAT),
    "cnnlGetReduceOpWorkspaceSize": (_HANDLE, _TENSOR, _TENSOR, _SETTINGS, _OUT),
    "cnnlGetReduceOpWorkspaceSize_v2": (_HANDLE, *[_TENSOR] * 3, _SETTINGS, _OUT),
    "cnnlReduce":
        (_HANDLE, _SETTINGS, *_WORKSPACE, _SCALAR, *_OPERAND, SIZE, POINTER, _SCALAR, *_OPERAND),
    "cnnlReduce_v2": (_HANDLE, _SETTINGS, *_OPERAND, _SCALAR, _SCALAR, *_WORKSPACE, *_OPERAND * 2),
    "cnnlIndexSelect": (_HANDLE, INT, *_OPERAND * 3),

    **{
        f"cnnlGet{name}WorkspaceSize": (_HANDLE, INT, _TENSOR, _OUT)
        for name in ("LayerNormOp", "RmsNormOp", "GroupNormForward")
    },
    "cnnlCreateNormDesc": (_OUT,),
    "cnnlLayerNormForward": (_HANDLE, *_LAYER_NORM),
    "cnnlLayerNormForward_v2": (_HANDLE, _SETTINGS, *_LAYER_NORM),
    "cnnlRmsNormForward": (_HANDLE, INT, *_OPERAND, *_AFFINE, FLOAT, *_WORKSPACE, *_OPERAND * 2),
    "cnnlRmsNormForward_v2":
        (_HANDLE, INT, FLOAT, _SETTINGS, *_OPERAND, *_AFFINE, *_WORKSPACE, *_OPERAND * 2),
    "cnnlGroupNormForward_v3":
        (_HANDLE, FLOAT, INT, *_OPERAND, *_AFFINE, *_WORKSPACE, *_OPERAND, *_STATISTICS),
}
# fmt: on


def version() -> str:
    """Return the library's version."""
    parts = [INT() for _ in range(3)]
    cnnl.function("cnnlGetLibVersion", None)(*map(ctypes.byref, parts))
    return ".".join(str(part.value) for part in parts)


@functools.cache
def is_release_2() -> bool:
    """Say which names to use where one that both releases export may take other arguments."""
    return int(version().partition(".")[0]) >= 2


def _error(function: str, code: int) -> HalError:
    message = f"{function} failed with code {code} ({cnnl.text('cnnlGetErrorString', code)})"
    if code == _ALLOCATION_FAILED:
        return OutOfMemoryError(f"{message}.")
    if code in (_ARCHITECTURE_MISMATCH, _NOT_SUPPORTED):
        return UnsupportedError(message)
    return BackendError(f"{message}.", call=function, code=code)


cnnl: Library = Library("cnnl", _PROTOTYPES, _error)
