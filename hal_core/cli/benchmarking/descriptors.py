"""benchdnn's convolution descriptors, such as `mb8ic3ih224oc64oh112kh7sh2ph3n"stem"`."""

from __future__ import annotations

import re
from typing import NamedTuple

from hal_core.cli.benchmarking.shapes import ConvShape
from hal_core.contract import ArgumentError

_FIELD = re.compile(r"(g|mb|ic|oc|[iokspd][dhw])(-?[0-9]*)_?")
_KEYS = "g, mb, ic, oc, or one of i o k s p d followed by d, h or w"
_MOST_DIGITS = 18
_DEFAULT_BATCH = 2


class _Axis(NamedTuple):
    size: int
    output: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int


def parse_descriptor(text: str) -> tuple[ConvShape, str | None]:
    """Return a descriptor's shape, and its name if it has one."""
    fields, name = _fields(text)
    for key in ("ic", "oc"):
        if key not in fields:
            raise ArgumentError(f"{key}, the number of channels, is missing")
    for key in ("g", "mb", "ic", "oc", "sd", "sh", "sw"):
        if fields.get(key) == 0:
            raise ArgumentError(f"{key} is 0, but must be at least 1")
    groups, batch = fields.get("g", 1), fields.get("mb", _DEFAULT_BATCH)
    for key in ("ic", "oc"):
        if fields[key] % groups:
            raise ArgumentError(f"{key} is {fields[key]}, but must be a multiple of g, {groups}")
    axes = _axes(fields)
    shape = ConvShape(
        x_shape=(batch, fields["ic"], *(axis.size for axis in axes)),
        w_shape=(fields["oc"], fields["ic"] // groups, *(axis.kernel for axis in axes)),
        y_shape=(batch, fields["oc"], *(axis.output for axis in axes)),
        stride=tuple(axis.stride for axis in axes),
        padding=tuple((axis.before, axis.after) for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
        groups=groups,
    )
    return shape, name


def format_descriptor(shape: ConvShape) -> str:
    """Return a short descriptor that parses to `shape`."""
    sizes = (shape.x_shape[2:], shape.y_shape[2:], shape.w_shape[2:])
    axes = list(zip(*sizes, shape.stride, shape.padding, shape.dilation, strict=True))
    letters = "dhw"[-len(axes) :]
    if len(set(axes)) == 1:
        letters = letters[0]
    text = f"g{shape.groups}" if shape.groups > 1 else ""
    text += f"mb{shape.x_shape[0]}ic{shape.x_shape[1]}oc{shape.y_shape[1]}"
    for x, (size, output, kernel, stride, padding, dilation) in zip(letters, axes, strict=False):
        text += f"_i{x}{size}o{x}{output}k{x}{kernel}"
        text += f"s{x}{stride}" if stride > 1 else ""
        text += f"p{x}{padding[0]}"
        text += f"d{x}{dilation - 1}" if dilation > 1 else ""
    return text


def _fields(text: str) -> tuple[dict[str, int], str | None]:
    fields: dict[str, int] = {}
    place = 0
    while place < len(text) and text[place] != "n":
        field = _FIELD.match(text, place)
        if field is None:
            raise ArgumentError(f"{text[place : place + 12]!r} starts with no key (use {_KEYS})")
        key, digits = field.groups()
        if not digits.isdigit():
            raise ArgumentError(f"{key} must be followed by a number that is not negative")
        if len(digits) > _MOST_DIGITS:
            raise ArgumentError(f"{key} is too large: it has more than {_MOST_DIGITS} digits")
        fields[key] = int(digits)
        place = field.end()
    return fields, text[place + 1 :].strip('"') or None


def _axes(fields: dict[str, int]) -> list[_Axis]:
    given = "".join(
        x
        for x in "dhw"
        if any(fields.get(key + x) for key in "iokpd") or fields.get("s" + x, 1) != 1
    )
    # A lone outer axis stands for those after it too.
    letters = {"w": "w", "hw": "hw", "dhw": "dhw", "h": "hh", "d": "ddd"}.get(given)
    if letters is None:
        found = f"it has the axes {' and '.join(given)}" if given else "it has no axis"
        raise ArgumentError(f"{found}, but needs w, h or d alone, h with w, or all three")
    return [_axis(fields, x) for x in letters]


def _axis(fields: dict[str, int], x: str) -> _Axis:
    for key, meaning in (("i", "input"), ("k", "kernel")):
        if not fields.get(key + x):
            raise ArgumentError(f"{key}{x}, the size of the {meaning}, is missing or 0")
    size, kernel, stride = fields["i" + x], fields["k" + x], fields.get("s" + x, 1)
    dilation = fields.get("d" + x, 0) + 1  # benchdnn counts the gaps
    extent = (kernel - 1) * dilation + 1
    output, before = fields.get("o" + x), fields.get("p" + x)
    if not output:
        before = before or 0
        output = _truncated(size - extent + 2 * before, stride) + 1
        if output < 1:
            raise ArgumentError(
                f"the kernel spans {extent} on {x}, but the padded input only {size + 2 * before}"
            )
    padding = (output - 1) * stride - size + extent
    if before is None:
        before = _truncated(padding, 2)
    after = padding - before
    if before < 0 or after + stride <= 0:
        least = (size + max(before, 0) - extent) // stride + 1
        raise ArgumentError(
            f"o{x} is {output}, which needs negative padding; leave it out, or give p{x}"
            f"{max(before, 0)} with o{x}{least} or more"
        )
    # Input that is left unread at the end, being less than a stride, needs no padding to say so.
    return _Axis(size, output, kernel, stride, before, max(after, 0), dilation)


def _truncated(dividend: int, divisor: int) -> int:
    """Divide as C does, towards zero."""
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)
