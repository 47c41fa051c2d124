"""What `hal bench` runs: a convolution's shape, and the way in which it is run."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
"""benchdnn's names for the types that operations take."""
BYTE_TYPES = {"s8": "int8", "u8": "uint8"}
RESULT_TYPES = {**BYTE_TYPES, "s32": "int32", "f32": "float32"}
"""Those of the result, where the source and the weights are bytes."""


class Pass(StrEnum):
    """benchdnn's `--dir`. A final B adds the bias, or its gradient."""

    FWD_B = "FWD_B"
    FWD_D = "FWD_D"
    FWD_I = "FWD_I"
    BWD_D = "BWD_D"
    BWD_W = "BWD_W"
    BWD_WB = "BWD_WB"

    @property
    def is_forward(self) -> bool:
        """It computes y."""
        return self.startswith("FWD")


@dataclass(frozen=True, kw_only=True)
class ConvShape:
    """A convolution's sizes and geometry, as `hal.conv` takes them, channels first."""

    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def geometry(self) -> dict[str, Any]:
        """The keyword arguments that all three directions share."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def flops(self) -> int:
        """The multiplications and additions of a direct convolution, in any one direction."""
        return 2 * math.prod(self.y_shape) * math.prod(self.w_shape[1:])

    @property
    def elements(self) -> int:
        """The size of x, w and y together."""
        return sum(math.prod(shape) for shape in (self.x_shape, self.w_shape, self.y_shape))

    def with_batch(self, batch: int) -> ConvShape:
        """Return the same convolution over another number of samples."""
        return replace(self, x_shape=(batch, *self.x_shape[1:]), y_shape=(batch, *self.y_shape[1:]))


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of the report."""

    name: str
    shape: ConvShape
    direction: Pass = Pass.FWD_B
    dtype: str = "float32"
    """For 8-bit operands, those of x, w and y, such as "uint8:int8:int32"."""
    layout: str = "channels_last"
    stream_kind: str = "default"
    activation: str | None = None
    """Fused into the forward directions."""
    network: str | None = None
    count: int = 1
    """How many layers of its network have this shape."""

    @property
    def is_quantized(self) -> bool:
        """Its operands are 8-bit integers."""
        return ":" in self.dtype

    @property
    def types(self) -> list[str]:
        """Those of x, w and y."""
        return self.dtype.split(":") if self.is_quantized else [self.dtype] * 3


@dataclass
class Suite:
    """All that was asked for."""

    cases: list[Case] = field(default_factory=list)
    skipped: int = 0
    """The problems that need an option which we have no use for."""
    skipped_for: Counter[str] = field(default_factory=Counter)
    """How many of them need each such option. One problem may need several."""
    ignored: set[str] = field(default_factory=set)
    """Options that only steer benchdnn."""
    filtered: bool = False
    """`--match` left something out."""
