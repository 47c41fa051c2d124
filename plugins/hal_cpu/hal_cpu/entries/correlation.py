"""Every convolution as plain 3-D cross-correlations, so that kernels need know only those."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

from hal_core.contract import ConvProblem, Direction, ceil_div
from hal_cpu.entries.machine import Strided
from hal_cpu.kernels.windows import Slide, Strides
from hal_cpu.programs import BUFFERS

if TYPE_CHECKING:
    from hal_core.contract import QuantizedConvProblem

SPATIAL = (3, 4, 5)
_EXCHANGE_GAIN = 4


class Correlation(NamedTuple):
    """`y[n, g, o, p] = sum(x[n, g, c, p * stride + t * dilation - before] * w[g, o, c, t])`.

    For the weights' gradient, `w` is the result and `y` is given.
    """

    x: Strided
    w: Strided
    y: Strided
    stride: tuple[int, ...]
    before: tuple[int, ...]
    """It may be negative."""
    dilation: tuple[int, ...]
    bias: Strided | None = None
    """(g, o)."""
    residual: Strided | None = None
    activation: str | None = None

    @property
    def groups(self) -> int:
        """The number of groups."""
        return self.w.shape[0]

    @property
    def geometry(self) -> list[tuple[int, int, int]]:
        """(stride, before, dilation) for each spatial axis."""
        return list(zip(self.stride, self.before, self.dilation, strict=True))

    @property
    def slides(self) -> tuple[Slide, ...]:
        """The spatial axes, as kernels read them."""
        return tuple(
            Slide(self.x.shape[axis], self.y.shape[axis], self.w.shape[axis], *geometry)
            for axis, geometry in zip(SPATIAL, self.geometry, strict=True)
        )

    @property
    def image_strides(self) -> tuple[Strides, Strides, Strides]:
        """Those of x, y and the residual, as kernels for dense channels read them."""
        x, y, residual = (
            Strides(image.strides[0], 1, image.strides[3:]) if image else Strides()
            for image in (self.x, self.y, self.residual)
        )
        return x, y, residual

    @property
    def width_padding(self) -> tuple[int, int]:
        """How far the windows reach before and after a row; 0 where they stay inside."""
        across = self.slides[2]
        last = (across.outputs - 1) * across.stride + (across.taps - 1) * across.dilation
        return max(across.before, 0), max(last - across.before + 1 - across.inputs, 0)

    @property
    def pixels(self) -> int:
        """The number of outputs in each channel of one image."""
        return math.prod(self.y.shape[3:])


def as_stated(problem: ConvProblem | QuantizedConvProblem) -> Correlation:
    """Return the problem's forward pass, on the buffers of its own direction."""
    order = {
        Direction.FORWARD: (0, 1, 4),
        Direction.BACKWARD_DATA: (2, 1, 0),
        Direction.BACKWARD_WEIGHTS: (0, 2, 1),
    }[getattr(problem, "direction", Direction.FORWARD)]
    groups, missing = problem.groups, 5 - problem.x.ndim
    x, w, y = (
        Strided.of(spec, BUFFERS[buffer]).padded_to(5, at=2).split(axis, groups)
        for spec, buffer, axis in zip(
            (problem.x, problem.w, problem.y), order, (1, 0, 1), strict=True
        )
    )
    for axis in SPATIAL if problem.flip else ():
        w = w.sliced(axis, w.shape[axis] - 1, w.shape[axis], -1)
    residual = Strided.of(problem.residual, BUFFERS[3]) if problem.residual else None
    # A step that is never taken may be too large for a machine word.
    stride, dilation = (
        tuple(
            step if size > 1 else 1
            for step, size in zip((1,) * missing + steps, array.shape[3:], strict=True)
        )
        for steps, array in ((problem.stride, y), (problem.dilation, w))
    )
    return Correlation(
        x=x,
        w=w,
        y=y,
        stride=stride,
        before=(0,) * missing + tuple(before for before, _ in problem.padding),
        dilation=dilation,
        bias=Strided.of(problem.bias, BUFFERS[2]).split(0, groups) if problem.bias else None,
        residual=residual.padded_to(5, at=2).split(1, groups) if residual else None,
        activation=problem.activation.value if problem.activation else None,
    )


def as_packer_input(weights: Strided) -> Strided:
    """Return the weights as a packer finds them: in its first buffer, not its second."""
    return weights._replace(place=BUFFERS[0].at(weights.place.offset))


class _Phase(NamedTuple):
    """The inputs `first, first + stride, ...` of one axis, and the taps that reach them."""

    first: int
    inputs: int
    last_tap: int
    taps: int
    tap_step: int
    before: int
    dilation: int


def data_gradient(forward: Correlation) -> tuple[list[Correlation], bool]:
    """Return correlations of stride 1 that compute x's gradient, and whether they cover all of it.

    Inputs that are a stride apart meet the same taps, so no zeros need be put between the outputs.
    """
    x, w = forward.x, forward.w
    phases = [
        _phases(x.shape[axis], w.shape[axis], *geometry)
        for axis, geometry in zip(SPATIAL, forward.geometry, strict=True)
    ]
    parts = []
    for choice in itertools.product(*phases):
        target, weights = x, w.permuted(0, 2, 1, *SPATIAL)
        for axis, stride, phase in zip(SPATIAL, forward.stride, choice, strict=True):
            target = target.sliced(axis, phase.first, phase.inputs, stride)
            weights = weights.sliced(axis, phase.last_tap, phase.taps, -phase.tap_step)
        before = tuple(phase.before for phase in choice)
        dilation = tuple(phase.dilation for phase in choice)
        parts.append(Correlation(forward.y, weights, target, (1, 1, 1), before, dilation))
    return parts, sum(part.y.size for part in parts) == x.size


def cheapest_data_gradient(forward: Correlation) -> tuple[list[Correlation], bool]:
    """The same, except that the weights may play the image, and y's gradient the weights.

    An input is met at `output * stride + tap * dilation`, so the two can change places. That pays
    where there are far more taps than outputs, since nearly all taps would then meet padding.
    """
    x, w, y = forward.x, forward.w, forward.y
    exchanged = forward._replace(
        x=x.permuted(2, 1, 0, *SPATIAL),
        w=y.permuted(1, 2, 0, *SPATIAL),
        y=w.permuted(2, 0, 1, *SPATIAL),
        stride=forward.dilation,
        dilation=forward.stride,
    )
    usual, other = (
        math.prod(work.w.shape[3:]) / math.prod(work.stride) for work in (forward, exchanged)
    )
    return data_gradient(exchanged if other * _EXCHANGE_GAIN < usual else forward)


def _phases(size: int, taps: int, stride: int, before: int, dilation: int) -> list[_Phase]:
    tap_step = stride // math.gcd(stride, dilation)
    found = []
    for first_tap in range(min(tap_step, taps)):
        first = (first_tap * dilation - before) % stride
        if first < size:
            count = ceil_div(taps - first_tap, tap_step)
            last = first_tap + (count - 1) * tap_step
            shift = (last * dilation - before - first) // stride
            inputs, gap = ceil_div(size - first, stride), tap_step * dilation // stride
            found.append(_Phase(first, inputs, last, count, tap_step, shift, gap))
    return found
