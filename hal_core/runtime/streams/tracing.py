"""The seam by which `hal.jit` takes the work of a function that it traces."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol

from hal_core.contract import CaptureError
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.tensor import Tensor


class Tracer(Protocol):
    """Notes work instead of running it. Its tensors have shapes and types, but no memory."""

    def record(
        self, operator: Any, inputs: tuple[Any, ...], parameters: tuple[Any, ...], outs: Any
    ) -> Any:
        """Note an Operator's call, and return its output or outputs."""

    def from_array(self, device: DeviceState, source: Any, dtype: Any) -> Tensor:
        """Stand in for `Device.tensor`."""

    def blank(self, layout: Layout, zeroed: bool) -> Tensor:
        """Stand in for `Device.empty` and `Device.zeros`."""


TRACE: ContextVar[Tracer | None] = ContextVar("hal_trace", default=None)


def forbid_during_trace(what: str) -> None:
    """Raise if the caller is inside a function that `hal.jit` traces."""
    if TRACE.get():
        raise CaptureError(f"{what} cannot be traced by hal.jit. Move it outside the function.")
