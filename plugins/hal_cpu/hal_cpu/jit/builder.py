"""Functions and control flow, so that a generator reads like the loop nest that it emits."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

from hal_cpu.jit.forms import Form
from hal_cpu.jit.values import (
    I32,
    I64,
    POINTER,
    WORD,
    Element,
    Pointer,
    Value,
    call_external,
)

Word: TypeAlias = Any
"""A field of a record: an int where a program is planned, a Value where its kernel is generated.

A record is a NamedTuple of words, tuples and records, whose defaults give its layout.
"""
Argument: TypeAlias = Value | Pointer | int
_Record = TypeVar("_Record", bound=tuple[Any, ...])


def flatten(record: Sequence[Any]) -> list[Any]:
    """List a record's words in the order in which they lie in memory."""
    words: list[Any] = []
    for field in record:
        if isinstance(field, tuple):
            words += flatten(field)
        else:
            words.append(field)
    return words


def float_word(number: float) -> int:
    """Return a float64's bits, which is how a record holds it."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


class Module:
    """What is compiled as one unit."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.raw = ir.Module()

    @contextmanager
    def function(self, name: str, words: int, *, exported: bool = True) -> Iterator[Code]:
        """Define a function that takes this many 64-bit words and returns one, by default 0."""
        function = ir.Function(self.raw, ir.FunctionType(I64, [I64] * words), name)
        function.attributes.add("nounwind")
        if not exported:
            function.linkage = "internal"
            function.attributes.add("noinline")
        code = Code(self.form, function)
        yield code
        code.builder.ret(I64(0))


class Variable:
    """A value that changes. It lives in a register."""

    def __init__(self, builder: Any, slot: Any, kind: Any) -> None:
        self._builder, self._slot, self._kind = builder, slot, kind

    @property
    def value(self) -> Value:
        """What it holds now."""
        return Value(self._builder, self._builder.load(self._slot, typ=self._kind))

    @value.setter
    def value(self, value: Value) -> None:
        if value.raw.type != self._kind:
            raise TypeError(f"A variable of {self._kind} cannot hold {value.raw.type}.")
        self._builder.store(value.raw, self._slot)


class Code:
    """The body of one function."""

    def __init__(self, form: Form, function: Any) -> None:
        self.form = form
        self._frame = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._frame.position_before(self._frame.branch(self.builder.block))
        self.arguments = [Value(self.builder, argument) for argument in function.args]

    def constant(self, number: float, scalar: Any = I64, lanes: int = 1) -> Value:
        """Return a number, in every lane."""
        return Value(self.builder, ir.Constant(scalar, number)).splat(lanes)

    def lane_numbers(self, lanes: int, scalar: Any = I32) -> Value:
        """Return the vector (0, 1, ...)."""
        return Value(self.builder, ir.Constant(ir.VectorType(scalar, lanes), list(range(lanes))))

    def word(self, value: Argument) -> Value:
        """Return a Python integer or a pointer as a 64-bit value."""
        if isinstance(value, Pointer):
            return value.address
        return value if isinstance(value, Value) else self.constant(int(value))

    def pointer(self, address: Value, element: Element = WORD) -> Pointer:
        """Treat a word as the place of an element."""
        return Pointer(self.builder, self.builder.inttoptr(address.raw, POINTER), element)

    def variable(self, initial: Argument) -> Variable:
        """Make a variable that holds `initial` from here on."""
        value = self.word(initial)
        variable = Variable(self.builder, self._allocate(value.raw.type), value.raw.type)
        variable.value = value
        return variable

    def stack(self, element: Element, count: int) -> Pointer:
        """Reserve room on the stack, aligned to a cache line, until the function returns."""
        slot = self._allocate(ir.ArrayType(element.storage, count))
        slot.align = 64
        return Pointer(self.builder, slot, element)

    def read(self, kind: Callable[[], _Record], address: Argument) -> _Record:
        """Load a record. Fields that go unused cost nothing."""
        place, layout = self.pointer(self.word(address)), kind()
        words = (place[index] for index in range(len(flatten(layout))))

        def rebuild(model: Any) -> Any:
            if not isinstance(model, tuple):
                return next(words)
            return getattr(model, "_make", tuple)([rebuild(field) for field in model])

        record: _Record = rebuild(layout)
        return record

    def write(self, record: Sequence[Any]) -> Pointer:
        """Store a record on the stack, for another function to read."""
        words = flatten(record)
        place = self.stack(WORD, len(words))
        for index, word in enumerate(words):
            place[index] = self.word(word)
        return place

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the function that is yielded is called with a true condition."""
        builder = self.builder
        top, after = builder.append_basic_block(), builder.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = builder.append_basic_block()
            builder.cbranch(condition.raw, after, rest)
            builder.position_at_end(rest)

        builder.branch(top)
        builder.position_at_end(top)
        yield leave_if
        builder.branch(top)
        builder.position_at_end(after)

    @contextmanager
    def loop(
        self, stop: Value | int, *, start: Value | int = 0, step: Value | int = 1
    ) -> Iterator[Value]:
        """Loop over `range(start, stop, step)`, for a positive step."""
        counter = self.variable(start)
        with self.repeat() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index + step

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block if the condition holds."""
        with self.builder.if_then(condition.raw):
            yield

    def branches(self, condition: Value) -> Iterator[bool]:
        """Yield True while the branch for a true condition is emitted, then False for the other."""
        with self.builder.if_else(condition.raw) as arms:
            for arm, holds in zip(arms, (True, False), strict=True):
                with arm:
                    yield holds

    def give(self, result: Argument = 0) -> None:
        """Return from the function."""
        self.builder.ret(self.word(result).raw)
        self.builder.position_at_end(self.builder.append_basic_block())

    def call(self, target: str | Value, *arguments: Argument, result: Any = I64) -> Value:
        """Call a function by its address, or by name if it is this module's or the C library's."""
        raws = [self.word(argument).raw for argument in arguments]
        if isinstance(target, str):
            return Value(self.builder, call_external(self.builder, target, result, raws))
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        function = self.builder.inttoptr(target.raw, signature.as_pointer())
        return Value(self.builder, self.builder.call(function, raws))

    def address_of(self, name: str) -> Value:
        """Return the address of a function that this module has defined."""
        return Value(self.builder, self.builder.ptrtoint(self.builder.module.globals[name], I64))

    def keep_order(self) -> None:
        """Stop LLVM from moving or reusing loads across this point. It emits no instruction."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def relax(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.form.triple.startswith("x86_64"):
            call_external(self.builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    def _allocate(self, kind: Any) -> Any:
        slot = self._frame.alloca(kind)
        slot.type = POINTER
        return slot
