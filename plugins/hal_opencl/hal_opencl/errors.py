"""OpenCL's errors as hal's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import pyopencl as cl

from hal_core.contract import BackendError, DeviceLostError, HalError, OutOfMemoryError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def name_of(constants: Any, value: int) -> str:
    """Return the name that a value has in one of PyOpenCL's classes of constants."""
    return str(constants.to_string(value, "code %d"))


def error_for(call: str, code: int) -> HalError:
    """Return the error that stands for a status code."""
    status = cl.status_code
    message = f"{call} failed with {name_of(status, code)}."
    if code in (status.MEM_OBJECT_ALLOCATION_FAILURE, status.OUT_OF_HOST_MEMORY):
        return OutOfMemoryError(f"{message} Free some tensors, or use smaller ones.")
    if code == status.DEVICE_NOT_AVAILABLE:
        return DeviceLostError(f"{message} Start the program again.")
    return BackendError(message, call=call, code=code)


def translated(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a function raise hal's errors in place of PyOpenCL's."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except cl.Error as error:
            raise error_for(error.routine, error.code) from error

    return call
