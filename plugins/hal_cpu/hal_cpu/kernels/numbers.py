"""Loading, storing and converting vectors of any of NumPy's types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from hal_cpu.jit.builder import Code
from hal_cpu.jit.forms import Form
from hal_cpu.jit.values import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    POINTER,
    Element,
    Pointer,
    Value,
    call_intrinsic,
    element,
    vector,
)

SQUARE = 8
"""The side of the blocks in which matrices are transposed."""


def working_element(dtype: str) -> Element:
    """Return the type in which floats of this type are computed."""
    return element("float64" if dtype == "float64" else "float32")


def lanes_of(form: Form, dtype: str) -> int:
    """Return how many such floats are computed at once."""
    return form.vector_bytes // working_element(dtype).size


def read(code: Code, place: Pointer, lanes: int = 1, count: Value | None = None) -> Value:
    """Load floats in their working type. With `count` only so many are read, and the rest are 0."""
    return widen(code, load(code, place, lanes, count), place.element)


def load(code: Code, place: Pointer, lanes: int, count: Value | None) -> Value:
    """The same for any type, as it lies."""
    return place.load(lanes) if count is None else _load_some(code, place, lanes, count)


def write(code: Code, place: Pointer, value: Value, count: Value | None = None) -> None:
    """Round floats to the type of `place`, and store them all or the first `count`."""
    store_some(code, place, narrow(code, value, place.element), count)


def store_some(code: Code, place: Pointer, raw: Value, count: Value | None) -> None:
    """Store elements of any type as they are: all, or the first `count`."""
    if count is None:
        place.store(raw)
    elif 0 < code.form.masked_stores <= place.element.size:
        arguments = [raw.raw, place.raw, I32(1), first_lanes(code, raw.lanes, count).raw]
        overloads = [raw.raw.type, POINTER]
        call_intrinsic(code.builder, "masked.store", overloads, ir.VoidType(), arguments)
    else:
        spill = code.stack(place.element, raw.lanes)
        spill.store(raw)
        _copy_some(code, place, spill, raw.lanes, count)


def first_lanes(code: Code, lanes: int, count: Value) -> Value:
    """Return the mask of the first `count` lanes."""
    return code.lane_numbers(lanes) < count.cast("trunc", I32)


def fold(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes into one number."""
    while value.lanes > 2:
        half = value.lanes // 2
        value = combine(*(value.shuffle(value, range(at, at + half)) for at in (0, half)))
    return combine(value.lane(0), value.lane(1))


def each_vector(code: Code, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Loop over `count` elements. Yields (offset, None), then (offset, number) for the rest."""
    whole = count & -lanes
    with code.loop(whole, step=lanes) as offset:
        yield offset, None
    with code.when(whole < count):
        yield whole, count - whole


def _load_some(code: Code, place: Pointer, lanes: int, count: Value) -> Value:
    zeros = code.constant(0, place.element.storage, lanes)
    if 0 < code.form.masked_loads <= place.element.size:
        kind = vector(place.element.storage, lanes)
        arguments = [place.raw, I32(1), first_lanes(code, lanes, count).raw, zeros.raw]
        loaded = call_intrinsic(code.builder, "masked.load", [kind, POINTER], kind, arguments)
        return Value(code.builder, loaded)
    spill = code.stack(place.element, lanes)
    spill.store(zeros)
    _copy_some(code, spill, place, lanes, count)
    return spill.load(lanes)


def _copy_some(code: Code, target: Pointer, source: Pointer, most: int, count: Value) -> None:
    """Copy up to `most` elements, one piece for each bit of `count`."""
    for bit in reversed(range(most.bit_length())):
        with code.when((count & 1 << bit).ne(0)):
            done = count & -(2 << bit)
            (target + done).store((source + done).load(1 << bit))


def widen(code: Code, raw: Value, source: Element) -> Value:
    """Turn floats as they lie in memory into their working type."""
    if source.name == "bfloat16":
        return (raw.cast("zext", I32) << 16).cast("bitcast", F32)
    if source.name != "float16":
        return raw
    if code.form.converts_half:
        return raw.cast("bitcast", F16).cast("fpext", F32)
    bits = raw.cast("zext", I32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.cast("bitcast", F32) * 2.0**112).cast("bitcast", I32)
    unsigned = (magnitude >= 0x7C00 << 13).select(magnitude | 0x7F800000, finite)
    return (unsigned | (bits & 0x8000) << 16).cast("bitcast", F32)


def narrow(code: Code, value: Value, target: Element) -> Value:
    """Round floats to the nearest of `target`, ties to even, as that lies in memory."""
    if target.name == "float64":
        return value.cast("fpext", F64)
    if target.size == 2 and value.scalar == F64:
        value = _round_to_odd(value)
    value = value.cast("fptrunc", F32)
    if target.name == "float32":
        return value
    bits = value.cast("bitcast", I32)
    if target.name == "bfloat16":
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return (value.is_nan().select(bits | 0x400000, rounded) >> 16).cast("trunc", I16)
    if code.form.converts_half:
        return value.cast("fptrunc", F16).cast("bitcast", I16)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13).at_most(0x7C00)
    # Beside 0.5, a float32's last bit is worth the smallest float16.
    tiny = (abs(value) + 0.5).cast("bitcast", I32) - (126 << 23)
    unsigned = value.is_nan().select(0x7E00, (magnitude < 113 << 23).select(tiny, normal))
    return (unsigned | bits >> 16 & 0x8000).cast("trunc", I16)


def _round_to_odd(value: Value) -> Value:
    """Return the float32 from which a second rounding gives what one rounding would."""
    nearest = value.cast("fptrunc", F32)
    back, bits = nearest.cast("fpext", F64), nearest.cast("bitcast", I32)
    towards_zero = (abs(back) > abs(value)).select(bits - 1, bits)
    return back.ne(value).select(towards_zero | 1, bits).cast("bitcast", F32)


def convert(code: Code, raw: Value, source: Element, target: Element) -> Value:
    """Convert between any two types as they lie in memory, as NumPy's `astype` does."""
    if source == target:
        return raw
    value = widen(code, raw, source)
    if source.name == "bool":
        value = value.ne(0).cast("zext", I8)
    signed = source.name.startswith("int")
    if target.name == "bool":
        return value.ne(0).cast("zext", I8)
    if "float" in target.name:
        if not value.is_float:
            working = working_element(target.name).storage
            value = value.cast("sitofp" if signed else "uitofp", working)
        return narrow(code, value, target)
    if value.is_float:
        whole = target.storage if target.size >= 4 else I32
        unsigned = target.name in ("uint32", "uint64")
        return value.cast("fptoui" if unsigned else "fptosi", whole).cast("trunc", target.storage)
    extend = "sext" if signed else "zext"
    return value.cast("trunc" if target.size < source.size else extend, target.storage)


def transpose_square(source: Pointer, source_row: Value | int) -> list[Value]:
    """Load a SQUARE block, and return its columns."""
    half, whole = SQUARE // 2, range(SQUARE)

    def halves(row: int, column: int) -> Value:
        # Loads can cross the halves of a 256-bit register for nothing, and shuffles cannot.
        upper, lower = (source + source_row * (row + down) + column for down in (0, half))
        return upper.load(half).shuffle(lower.load(half), whole)

    return [
        turned
        for column in (0, half)
        for turned in _transpose_halves([halves(row, column) for row in range(half)])
    ]


def _transpose_halves(rows: Sequence[Value]) -> list[Value]:
    """Transpose two 4 x 4 blocks that lie side by side."""
    pairs = [
        [first.shuffle(second, [at + lane for lane in (0, 8, 1, 9, 4, 12, 5, 13)]) for at in (0, 2)]
        for first, second in (rows[:2], rows[2:])
    ]
    return [
        first.shuffle(second, [at + lane for lane in (0, 1, 8, 9, 4, 5, 12, 13)])
        for first, second in zip(*pairs, strict=True)
        for at in (0, 2)
    ]
