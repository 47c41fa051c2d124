"""The work that entries are asked to do. A plugin never validates these: the core has.

No operand is empty, no two elements of an output share memory, and strides are negative in
`copy` alone. An output overlaps no input, except where ElementwiseProblem says so. All operands
have one type of float16, bfloat16, float32 and float64, except that a bias may be float32 beside
a half-precision type, and that `copy` converts. Sums are kept in float32 or wider, and NaN
propagates, also through `relu` and `max`.

`operands` gives the specs in the order of `run`'s buffers: the inputs, then the output, with None
in both for one that is absent.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from hal_core.contract.options import Options
from hal_core.contract.specs import TensorSpec


class Activation(StrEnum):
    """A function applied to each element. `gelu` is the exact one, by erf."""

    RELU = "relu"
    RELU6 = "relu6"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    SILU = "silu"
    GELU = "gelu"
    HARDSWISH = "hardswish"


class Direction(StrEnum):
    """Which of a convolution's three tensors is computed from the other two."""

    FORWARD = "forward"
    BACKWARD_DATA = "backward_data"
    BACKWARD_WEIGHTS = "backward_weights"


class PoolKind(StrEnum):
    """How a window becomes one number."""

    MAX = "max"
    AVERAGE = "average"


class ElementwiseKind(StrEnum):
    """What is done to each element."""

    COPY = "copy"
    ADD = "add"
    MULTIPLY = "multiply"
    ACTIVATE = "activate"


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What all problems have."""

    options: Options = field(default_factory=Options)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        """The specs of `run`'s buffers."""
        raise NotImplementedError

    @property
    def contract_version(self) -> int:
        """The oldest contract that has every feature which this problem uses."""
        return 1


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """`y = activation(conv(x, w) + bias + residual)` in 1 to 3 dimensions, or one gradient.

    Axes are always channels-first, whatever the user's layout: x is (N, C, ...), w is
    (O, C / groups, ...), y is (N, O, ...), and strides say how each lies. In the backward
    directions `y` is the given gradient, and there is no epilogue.

    Buffers: forward (x, w, bias, residual, y); backward data (y, w, x); backward weights (x, y, w).
    """

    direction: Direction = Direction.FORWARD
    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    bias: TensorSpec | None = None
    """(O,), contiguous."""
    residual: TensorSpec | None = None
    """Of y's shape."""
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """Zeros before and after each axis; never negative, but may be wider than the kernel."""
    dilation: tuple[int, ...]
    """1 is dense."""
    groups: int = 1
    flip: bool = False
    """True convolution, with the kernel reversed on each spatial axis."""
    activation: Activation | None = None
    constant_weights: bool = False
    """The weights are packed once for many runs, so the cost of packing does not count."""

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        if self.direction is Direction.BACKWARD_DATA:
            return self.y, self.w, self.x
        if self.direction is Direction.BACKWARD_WEIGHTS:
            return self.x, self.y, self.w
        return self.x, self.w, self.bias, self.residual, self.y


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem(Problem):
    """Softmax along axis 1 of contiguous (outer, length, inner) operands.

    A row that holds NaN or +inf, or only -inf, becomes all NaN. With `dy` it is the backward
    pass: `x` is then the forward pass's result, and `y` receives the gradient.

    Buffers: (x, dy, y).
    """

    x: TensorSpec
    dy: TensorSpec | None = None
    y: TensorSpec
    log: bool = False

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.x, self.dy, self.y


@dataclass(frozen=True, kw_only=True)
class PoolProblem(Problem):
    """Pooling in 1 to 3 dimensions; axes as in ConvProblem. Every window holds some of x.

    Buffers: (x, y).
    """

    kind: PoolKind
    x: TensorSpec
    y: TensorSpec
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False
    """Some last window reaches past the padding. What lies there is never counted."""
    count_padding: bool = False
    """An average's divisor counts the padding in its window."""

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.x, self.y


@dataclass(frozen=True, kw_only=True)
class MatmulProblem(Problem):
    """`y = activation(a @ b + bias)`: (B, M, K) by (B, K, N). An input's strides may be 0.

    Buffers: (a, b, bias, y).
    """

    a: TensorSpec
    b: TensorSpec
    bias: TensorSpec | None = None
    """(N,), contiguous."""
    y: TensorSpec
    activation: Activation | None = None

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.a, self.b, self.bias, self.y


@dataclass(frozen=True, kw_only=True)
class ElementwiseProblem(Problem):
    """`y = kind(a, b)` on operands of one shape, with at least one axis.

    Broadcasting shows as strides of 0. Axes are sorted by y's strides, widest first, and merged
    where possible, so dense operands have one axis. y may be exactly `a` or `b`. `copy` takes any
    integer type and bool too, and converts as NumPy's `astype` does for values in range.

    Buffers: (a, b, y).
    """

    kind: ElementwiseKind
    a: TensorSpec
    b: TensorSpec | None = None
    y: TensorSpec
    scalar: float | None = None
    """Stands in for `b`. It varies freely, so pass it to a kernel rather than compile it in."""
    activation: Activation | None = None
    """Set for ACTIVATE only."""

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.a, self.b, self.y
