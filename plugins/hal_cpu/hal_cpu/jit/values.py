"""Typed values and pointers. Python's operators on them emit instructions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()

Operand: TypeAlias = "Value | int | float"


class Element(NamedTuple):
    """How one of NumPy's types lies in memory. Half-precision types lie as their bits."""

    name: str
    size: int
    storage: Any


@functools.cache
def element(name: str) -> Element:
    """Describe the NumPy type of this name."""
    bits = 8 if name == "bool" else int(name.lstrip("bfloatuin"))
    return Element(name, bits // 8, {"float32": F32, "float64": F64}.get(name, ir.IntType(bits)))


BYTE, INT32, WORD = element("uint8"), element("int32"), element("int64")


def vector(scalar: Any, lanes: int) -> Any:
    """Return the type of `lanes` such scalars; one lane is the scalar itself."""
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def call_intrinsic(
    builder: Any, name: str, overloads: Sequence[Any], result: Any, arguments: Sequence[Any]
) -> Any:
    """Call `llvm.<name>`, in its version for the `overloads` types."""
    suffixes = (
        f"v{kind.count}{kind.element.intrinsic_name}"
        if isinstance(kind, ir.VectorType)
        else kind.intrinsic_name
        for kind in overloads
    )
    return call_external(builder, ".".join(("llvm", name, *suffixes)), result, arguments)


def call_external(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Call a function by name, declaring it first if the module does not have it."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


class Value:
    """A number or a vector. A scalar or Python number beside a vector fills all its lanes.

    Integers are signed, except that `//`, `%` and `>>` are for values that are not negative.
    """

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int = raw.type.count if is_vector else 1
        self.scalar = raw.type.element if is_vector else raw.type
        self.is_float = not isinstance(self.scalar, ir.IntType)

    def like(self, other: Operand) -> Value:
        """Return `other` with this value's lanes; a Python number takes its type too."""
        if isinstance(other, Value):
            return other.splat(self.lanes)
        number = ir.Constant(self.scalar, float(other) if self.is_float else int(other))
        return self._new(number).splat(self.lanes)

    def splat(self, lanes: int) -> Value:
        """Repeat a scalar in every lane."""
        if self.lanes == lanes:
            return self
        single = ir.Constant(ir.VectorType(self.scalar, 1), ir.Undefined)
        single = self.builder.insert_element(single, self.raw, I32(0))
        everywhere = ir.Constant(ir.VectorType(I32, lanes), None)
        return self._new(self.builder.shuffle_vector(single, single, everywhere))

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """Pick lanes from this vector followed by `other`."""
        picks = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.raw, other.raw, picks))

    def lane(self, index: int) -> Value:
        """Return one lane of a vector."""
        return self._new(self.builder.extract_element(self.raw, I32(index)))

    def cast(self, instruction: str, scalar: Any) -> Value:
        """Convert each lane by the LLVM instruction of this name, unless it has that type."""
        if scalar == self.scalar:
            return self
        return self._new(getattr(self.builder, instruction)(self.raw, vector(scalar, self.lanes)))

    def apply(self, intrinsic: str, *others: Operand) -> Value:
        """Call an LLVM intrinsic whose arguments and result all have this value's type."""
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        kind = self.raw.type
        return self._new(call_intrinsic(self.builder, intrinsic, [kind], kind, arguments))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Return `self * factor + addend`, in one instruction where there is one."""
        return self.apply("fmuladd", factor, addend)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        """Choose between two values by this condition."""
        model = chosen if isinstance(chosen, Value) else otherwise
        model = model if isinstance(model, Value) else self._new(I64(0))
        model = model.splat(max(model.lanes, self.lanes))
        first, second = model.like(chosen), model.like(otherwise)
        return self._new(self.builder.select(self.raw, first.raw, second.raw))

    def at_least(self, low: Operand) -> Value:
        """Return the greater of the two. NaN here stays NaN."""
        return (self < low).select(low, self)

    def at_most(self, high: Operand) -> Value:
        """Return the lesser of the two. NaN here stays NaN."""
        return (self > high).select(high, self)

    def is_index_of(self, size: Operand) -> Value:
        """Say whether `0 <= self < size`."""
        return self._new(self.builder.icmp_unsigned("<", self.raw, self.like(size).raw))

    def is_nan(self) -> Value:
        """Say whether it is NaN."""
        return self._new(self.builder.fcmp_unordered("uno", self.raw, self.raw))

    def eq(self, other: Operand) -> Value:
        """Say whether the two are equal."""
        return self._compare("==", other)

    def ne(self, other: Operand) -> Value:
        """Say whether the two differ, as NaN does from everything."""
        return ~self.eq(other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def __add__(self, other: Operand) -> Value:
        return self._binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem", other)

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self // other, self % other

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("lshr", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self._new(self.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.apply("fabs")

    def __bool__(self) -> bool:
        raise TypeError("This value is known at run time only: branch with Code.when.")

    def _binary(self, instruction: str, other: Operand) -> Value:
        left = self.splat(max(self.lanes, getattr(other, "lanes", 1)))
        return self._new(getattr(self.builder, instruction)(left.raw, left.like(other).raw))

    def _compare(self, operator: str, other: Operand) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._new(compare(operator, self.raw, self.like(other).raw))

    def _new(self, raw: Any) -> Value:
        return Value(self.builder, raw)


class Pointer:
    """The place of an element. Offsets count elements, in 64 bits."""

    def __init__(self, builder: Any, raw: Any, element: Element) -> None:
        self.builder = builder
        self.raw = raw
        self.element = element

    @property
    def address(self) -> Value:
        """The place as a word."""
        return Value(self.builder, self.builder.ptrtoint(self.raw, I64))

    def to(self, element: Element) -> Pointer:
        """Return the same place, as that of another type."""
        return Pointer(self.builder, self.raw, element)

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.raw if isinstance(offset, Value) else I64(int(offset))
        moved = self.builder.gep(self.raw, [index], source_etype=self.element.storage)
        return Pointer(self.builder, moved, self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Operand) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 1) -> Value:
        """Load neighbouring elements, as they lie."""
        kind = vector(self.element.storage, lanes)
        return Value(self.builder, self.builder.load(self.raw, align=self.element.size, typ=kind))

    def store(self, value: Operand) -> None:
        """Store one element for each lane."""
        self.builder.store(self._raw(value), self.raw, align=self.element.size)

    def prefetch(self, *, level: int = 1) -> None:
        """Ask for this line in the cache of that level. Any address will do."""
        arguments = [self.raw, I32(0), I32(4 - level), I32(1)]
        call_external(self.builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    def atomic_load(self) -> Value:
        """Load a word. All atomic accesses are sequentially consistent."""
        return Value(self.builder, self.builder.load_atomic(self.raw, "seq_cst", 8, typ=I64))

    def atomic_store(self, value: Operand) -> None:
        """Store a word."""
        self.builder.atomic_rmw("xchg", self.raw, self._raw(value), "seq_cst")

    def atomic_add(self, value: Operand) -> Value:
        """Add to a word, and return what it held before."""
        added = self.builder.atomic_rmw("add", self.raw, self._raw(value), "seq_cst")
        return Value(self.builder, added)

    def compare_and_swap(self, expected: Value, value: Value) -> Value:
        """Store a word if it still holds `expected`, and say whether it did."""
        outcome = self.builder.cmpxchg(self.raw, expected.raw, value.raw, "seq_cst")
        return Value(self.builder, self.builder.extract_value(outcome, 1))

    def _raw(self, value: Operand) -> Any:
        if not isinstance(value, Value):
            return ir.Constant(self.element.storage, value)
        if value.scalar != self.element.storage:
            raise TypeError(f"{value.raw.type} cannot be stored as {self.element.name}.")
        return value.raw
