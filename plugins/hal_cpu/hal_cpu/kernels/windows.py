"""What pooling and depthwise kernels share: a window sliding over three axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Word
from hal_cpu.jit.values import WORD, Pointer, Value


class Slide(NamedTuple):
    """One spatial axis."""

    inputs: Word = 1
    outputs: Word = 1
    taps: Word = 1
    stride: Word = 1
    before: Word = 0
    dilation: Word = 1


class Strides(NamedTuple):
    """Of an image, in elements."""

    batch: Word = 0
    channel: Word = 0
    spatial: tuple[Word, ...] = (0, 0, 0)

    def offset(self, image: Value, position: Sequence[Value]) -> Value:
        """Return the offset of a pixel's first channel, or of a row's with two coordinates."""
        total: Value = image * self.batch
        for coordinate, stride in zip(position, self.spatial, strict=False):
            total += coordinate * stride
        return total


SLIDES = (Slide(),) * 3


def place_of_tap(
    slides: Sequence[Slide], outputs: Sequence[Value], taps: Sequence[Value]
) -> list[Value]:
    """Return the coordinates of the input that one tap of an output's window meets."""
    return [
        output * slide.stride + tap * slide.dilation - slide.before
        for slide, output, tap in zip(slides, outputs, taps, strict=True)
    ]


def steps_within(start: Value, step: Value, count: Value, size: Value) -> tuple[Value, Value]:
    """Return the range of `i` below `count` for which `0 <= start + i * step < size`."""
    first = ((-start).at_least(0) + step - 1) // step
    return first, (((size - start).at_least(0) + step - 1) // step).at_most(count)


class RowPart(NamedTuple):
    """Some neighbouring units of one output row."""

    image: Value
    position: tuple[Value, Value]
    first: Value
    end: Value


@contextmanager
def each_row_part(
    code: Code, slides: Sequence[Slide], per_row: Value, first: Value, end: Value
) -> Iterator[RowPart]:
    """Loop over the output rows that hold units `first` up to `end`, at `per_row` units a row."""
    with code.loop((end + per_row - 1) // per_row, start=first // per_row) as row:
        plane, down = divmod(row, slides[1].outputs)
        image, deep = divmod(plane, slides[0].outputs)
        start = row * per_row
        yield RowPart(
            image, (deep, down), (first - start).at_least(0), (end - start).at_most(per_row)
        )


def list_input_rows(
    code: Code, slides: Sequence[Slide], row: RowPart, x: Pointer, strides: Strides, most: int
) -> Pointer:
    """List the addresses of the rows that an output row's windows meet; 0 for one of padding."""
    deep, down, _ = slides
    starts = code.stack(WORD, most)
    with code.loop(deep.taps) as i, code.loop(down.taps) as j:
        corner = place_of_tap((deep, down), row.position, (i, j))
        inside = corner[0].is_index_of(deep.inputs) & corner[1].is_index_of(down.inputs)
        starts[i * down.taps + j] = inside.select(
            (x + strides.offset(row.image, corner)).address, 0
        )
    return starts


def prefetch_share(start: Pointer, channel: Value, lanes: int, pixels: int) -> None:
    """Prefetch part of some dense pixels, so that the loop over channels covers them in order."""
    for offset in range(0, lanes * pixels, 64 // start.element.size):
        (start + channel * pixels + offset).prefetch()
