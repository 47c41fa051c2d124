"""Layer, RMS and group norm of dense operands: (x, weight, bias, y, scratch).

One reading gives the mean and the variance, from float64 sums of the distances to the group's first
element. That element is within sqrt(n) deviations of the mean, so at most log2(n) bits cancel, and
float64 has 29 to spare. Data that is float64 itself is read again, with the mean as the origin.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Variable, Word
from hal_cpu.jit.values import F64, Pointer, Value, element
from hal_cpu.kernels.numbers import (
    each_vector,
    first_lanes,
    fold,
    lanes_of,
    read,
    working_element,
    write,
)

SCRATCH_ROWS = 6
"""With channels last, a thread keeps so many float64 for each channel of its unit."""
_PLACES_AT_ONCE = 8
_PREFETCH_BYTES = 4096
_DOUBLE = element("float64")


class Variant(NamedTuple):
    """What is compiled in: the operands' types, or None for an absent one."""

    x: str
    weight: str | None
    bias: str | None
    centred: bool


class Norm(NamedTuple):
    """A unit is some groups of one sample. A layer norm has one group and one place."""

    groups: Word = 1
    channels: Word = 1
    """Of one group."""
    places: Word = 1
    eps_bits: Word = 0
    units: Word = 1
    units_per_tile: Word = 1
    groups_per_unit: Word = 1
    scratch_row: Word = 0


class _Scaling(NamedTuple):
    """`(x - mean) * factor + shift`, where the shift makes up for the rounding of the mean."""

    mean: Value
    factor: Value
    shift: Value

    def apply(self, x: Value) -> Value:
        return (x - self.mean).fma(self.factor, self.shift)


class _Task:
    """What both layouts share."""

    def __init__(self, code: Code, variant: Variant) -> None:
        self.code, self.variant = code, variant
        self.plan = code.read(Norm, code.arguments[0])
        self.operands = code.pointer(code.arguments[1])
        self.x, self.y = (code.pointer(self.operands[at], element(variant.x)) for at in (0, 3))
        self.lanes, self.working = lanes_of(code.form, variant.x), working_element(variant.x)
        self.readings = 2 if variant.centred and variant.x == "float64" else 1
        self.zeros = code.constant(0, F64, self.lanes)

    @contextmanager
    def each_unit(self) -> Iterator[Value]:
        plan = self.plan
        first = self.code.arguments[2] * plan.units_per_tile
        with self.code.loop((first + plan.units_per_tile).at_most(plan.units), start=first) as unit:
            yield unit

    def add(
        self, sums: list[Variable], x: Pointer, origin: Value, count: Value | None = None
    ) -> None:
        """Add one vector's distances from `origin`, and their squares."""
        distance = read(self.code, x, self.lanes, count).cast("fpext", F64) - origin
        if count is not None:
            distance = first_lanes(self.code, self.lanes, count).select(distance, 0)
        sums[0].value += distance
        sums[1].value = distance.fma(distance, sums[1].value)

    def summarise(self, origin: Value, total: Value, squares: Value) -> tuple[Value, _Scaling]:
        """Return a group's mean, and how to normalise it."""
        plan, scalar = self.plan, self.working.storage
        share = 1 / (plan.channels * plan.places).cast("sitofp", F64)
        offset = total * share if self.variant.centred else origin.like(0)
        variance = (squares * share - offset * offset).at_least(0)
        factor = 1 / (variance + plan.eps_bits.cast("bitcast", F64)).apply("sqrt")
        mean = (origin + offset).cast("fptrunc", scalar)
        shift = (mean.cast("fpext", F64) - origin - offset) * factor
        shift = shift.cast("fptrunc", scalar) if self.variant.centred else mean.like(-0.0)
        return origin + offset, _Scaling(mean, factor.cast("fptrunc", scalar), shift)

    def affine(self, channel: Value, lanes: int = 1, count: Value | None = None) -> list[Value]:
        """Return the weight and the bias. LLVM drops the arithmetic on those that are absent."""
        code = self.code
        return [
            read(code, code.pointer(self.operands[at], element(dtype)) + channel, lanes, count)
            if dtype
            else code.constant(neutral, self.working.storage, lanes)
            for at, dtype, neutral in ((1, self.variant.weight, 1.0), (2, self.variant.bias, -0.0))
        ]

    def for_channel(self, scaling: _Scaling, channel: Value) -> _Scaling:
        weight, bias = self.affine(channel)
        return _Scaling(scaling.mean, scaling.factor * weight, scaling.shift.fma(weight, bias))


def norm_rows(module: Module, variant: Variant, has_places: bool) -> None:
    """Emit the task for groups that are dense, one to a unit."""
    with module.function("main", 4) as code:
        task = _Task(code, variant)
        plan, lanes = task.plan, task.lanes
        length = plan.channels * plan.places
        with task.each_unit() as unit:
            x, y = task.x + unit * length, task.y + unit * length
            origin = read(code, x).cast("fpext", F64) if variant.centred else code.constant(0, F64)
            for _ in range(task.readings):
                origin, scaling = task.summarise(origin, *_row_sums(task, x, length, origin))
            first = unit % plan.groups * plan.channels
            if not has_places:
                for at, count in each_vector(code, length, lanes):
                    weight, bias = task.affine(first + at, lanes, count)
                    value = scaling.apply(read(code, x + at, lanes, count))
                    write(code, y + at, value.fma(weight, bias), count)
            else:
                with code.loop(plan.channels) as channel:
                    own, start = task.for_channel(scaling, first + channel), channel * plan.places
                    for at, count in each_vector(code, plan.places, lanes):
                        value = own.apply(read(code, x + start + at, lanes, count))
                        write(code, y + start + at, value, count)


def _row_sums(task: _Task, x: Pointer, length: Value, origin: Value) -> list[Value]:
    code, lanes = task.code, task.lanes
    chains = [[code.variable(task.zeros) for _ in range(2)] for _ in range(2)]
    paired = length & -(2 * lanes)
    with code.loop(paired, step=2 * lanes) as at:
        for index, sums in enumerate(chains):
            (x + at + (index * lanes + _PREFETCH_BYTES // x.element.size)).prefetch(level=2)
            task.add(sums, x + at + index * lanes, origin)
    for at, count in each_vector(code, length - paired, lanes):
        task.add(chains[0], x + paired + at, origin, count)
    return [fold(a.value + b.value, Value.__add__) for a, b in zip(*chains, strict=True)]


def norm_columns(module: Module, variant: Variant) -> None:
    """Emit the task for channels last. Each lane has a channel of its own."""
    with module.function("main", 4) as code:
        task = _Task(code, variant)
        plan, lanes, pixel = task.plan, task.lanes, task.plan.groups * task.plan.channels
        scratch = code.pointer(task.operands[4], _DOUBLE)
        origins, totals, squares, *rest = (
            scratch + (code.arguments[3] * SCRATCH_ROWS + row) * plan.scratch_row
            for row in range(SCRATCH_ROWS)
        )
        scalings = [row.to(task.working) for row in rest]
        with task.each_unit() as unit:
            sample, block = divmod(unit, (plan.groups - 1) // plan.groups_per_unit + 1)
            first = block * plan.groups_per_unit * plan.channels
            width = (plan.groups_per_unit * plan.channels).at_most(pixel - first)
            x, y = (image + sample * plan.places * pixel + first for image in (task.x, task.y))
            with (
                code.loop(width, step=plan.channels) as group,
                code.loop(group + plan.channels, start=group) as channel,
            ):
                origins[channel] = read(code, x + group).cast("fpext", F64)
            for _ in range(task.readings):
                _column_sums(task, x, width, origins, [totals, squares])
                with code.loop(width, step=plan.channels) as group:
                    sums = [code.variable(code.constant(0, F64)) for _ in range(2)]
                    with code.loop(group + plan.channels, start=group) as channel:
                        sums[0].value += totals[channel]
                        sums[1].value += squares[channel]
                    mean, scaling = task.summarise(origins[group], sums[0].value, sums[1].value)
                    with code.loop(group + plan.channels, start=group) as channel:
                        origins[channel] = mean
                        own = task.for_channel(scaling, first + channel)
                        for row, value in zip(scalings, own, strict=True):
                            row[channel] = value
            with code.loop(plan.places * pixel, step=pixel) as place:
                for at, count in each_vector(code, width, lanes):
                    (x + place + at + pixel * _PLACES_AT_ONCE).prefetch()
                    own = _Scaling(*((row + at).load(lanes) for row in scalings))
                    value = own.apply(read(code, x + place + at, lanes, count))
                    write(code, y + place + at, value, count)


def _column_sums(
    task: _Task, x: Pointer, width: Value, origins: Pointer, rows: list[Pointer]
) -> None:
    code, plan, lanes = task.code, task.plan, task.lanes
    pixel = plan.groups * plan.channels
    with code.loop(width, step=lanes) as at:
        rows[0][at] = rows[1][at] = task.zeros
    with code.loop(plan.places, step=_PLACES_AT_ONCE) as top:
        for at, count in each_vector(code, width, lanes):
            origin = (origins + at).load(lanes)
            sums = [code.variable((row + at).load(lanes)) for row in rows]
            with code.loop((top + _PLACES_AT_ONCE).at_most(plan.places), start=top) as place:
                (x + (place + _PLACES_AT_ONCE) * pixel + at).prefetch(level=2)
                task.add(sums, x + place * pixel + at, origin, count)
            for row, total in zip(rows, sums, strict=True):
                row[at] = total.value
