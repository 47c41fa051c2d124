"""A lowered expression on vectors. A bool is one bit in each lane."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from hal_core.contract import Expression, Node
from hal_cpu.jit.builder import Code
from hal_cpu.jit.forms import Form
from hal_cpu.jit.values import F32, F64, I8, I32, I64, Value, element
from hal_cpu.kernels.numbers import convert
from hal_cpu.kernels.transcendental import is_vectorised, transcendental

_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "shift_left": operator.lshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_invert": operator.invert,
    "equal": Value.eq,
    "not_equal": Value.ne,
    "where": Value.select,
}
_INTRINSICS = {"abs": "fabs", "round": "rint"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")
}
_COMPARISONS = {"less": "<", "less_equal": "<="}
_LEAVES = ("input", "constant", "position")
_INSTRUCTIONS = ("convert", "bitwise_xor", "shift_right", *_OPERATORS, *_INTRINSICS, *_COMPARISONS)
_SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.eq(-math.inf).select(math.inf, abs(x.apply("sqrt"))),
}
_VECTOR_FUNCTION_CYCLES, _LIBRARY_CYCLES = 16, 25


def lanes_for(form: Form, expression: Expression) -> int:
    """Return how many elements are computed at once. Narrow registers are used in pairs."""
    widest = max(element(node.dtype).size for node in expression.nodes)
    return max(form.vector_bytes, 32) // widest


def cycles_of(form: Form, expression: Expression) -> float:
    """Estimate the arithmetic for one element."""
    cycles = 0.0
    for node in expression.nodes:
        share = element(node.dtype).size / form.vector_bytes
        if node.function in _INSTRUCTIONS:
            cycles += share / 2
        elif is_vectorised(node.function, node.dtype) or node.function == "quotient":
            cycles += share * _VECTOR_FUNCTION_CYCLES
        elif node.function not in _LEAVES:
            cycles += _LIBRARY_CYCLES
    return cycles


def is_short(expression: Expression) -> bool:
    """Say whether it is few enough instructions to be worth unrolling."""
    functions = [node.function for node in expression.nodes if node.function not in _LEAVES]
    return len(functions) <= 12 and all(function in _INSTRUCTIONS for function in functions)


def evaluate(
    code: Code,
    expression: Expression,
    lanes: int,
    load: Callable[[int], Value],
    position: Value,
) -> list[Value]:
    """Return the results. `load` gives an input: a vector, or one value for all lanes."""
    values: list[Value] = []
    for node in expression.nodes:
        operands = [values[number] for number in node.operands]
        if node.function == "input":
            value = load(int(node.value))
        elif node.function == "position":
            value = positions(code, position, lanes)
        elif node.function == "constant":
            value = constant(code, node.number.item(), node.dtype)
        elif node.function == "pow" and operands[1].lanes == 1:
            value = _power(code, *operands)
        else:
            width, source = max(x.lanes for x in operands), expression.nodes[node.operands[-1]]
            value = _computed(code, node, source.dtype, *(x.splat(width) for x in operands))
        values.append(value)
    return [values[number].splat(lanes) for number in expression.results]


def positions(code: Code, first: Value, lanes: int) -> Value:
    """Return `first` and the numbers after it."""
    return first if lanes == 1 else first + code.lane_numbers(lanes, I64)


def constant(code: Code, number: float, dtype: str) -> Value:
    """Return a number of a node's type."""
    if dtype == "bool":
        return code.constant(int(number)).ne(0)
    return code.constant(number, element(dtype).storage)


def compare(a: Value, relation: str, b: Value, dtype: str) -> Value:
    """Compare two values of a node's type, which says whether they have a sign."""
    build = a.builder
    integers = build.icmp_signed if dtype.startswith("int") else build.icmp_unsigned
    return Value(build, (build.fcmp_ordered if a.is_float else integers)(relation, a.raw, b.raw))


def as_stored(code: Code, value: Value, source: str, target: str) -> Value:
    """Convert a node's value to another type, as that lies in memory."""
    raw = value.cast("zext", I8) if source == "bool" else value
    return convert(code, raw, element(source), element(target))


def _computed(code: Code, node: Node, source: str, *operands: Value) -> Value:
    function, first = node.function, operands[0]
    if function in _OPERATORS:
        return _OPERATORS[function](*operands)
    if function in _INTRINSICS:
        return first.apply(_INTRINSICS[function], *operands[1:])
    if function in _COMPARISONS:
        return compare(first, _COMPARISONS[function], operands[1], source)
    if function == "convert":
        return as_stored(code, first, source, node.dtype)
    if first.is_float:
        return transcendental(code, function, *operands)
    second, signed = operands[1], source.startswith("int")
    if function in ("quotient", "fmod"):
        # The lanes past a row's end hold zeros, which must not trap.
        quotient = _quotient(first, second.eq(0).select(1, second), signed)
        return quotient if function == "quotient" else first - quotient * second
    instruction = {"bitwise_xor": "xor", "shift_right": "ashr" if signed else "lshr"}[function]
    return Value(code.builder, getattr(code.builder, instruction)(first.raw, second.raw))


def _quotient(a: Value, b: Value, signed: bool) -> Value:
    """No vector unit divides integers, but a float of twice their width does it exactly."""
    if a.scalar == I64:
        return Value(a.builder, a.builder.sdiv(a.raw, b.raw)) if signed else a // b
    real = F64 if a.scalar == I32 else F32
    there, back = ("sitofp", "fptosi") if signed else ("uitofp", "fptoui")
    return (a.cast(there, real) / b.cast(there, real)).cast(back, a.scalar)


def _power(code: Code, base: Value, exponent: Value) -> Value:
    """With one exponent for all lanes, the common ones are told apart at run time."""
    result, general = code.variable(base), constant(code, True, "bool")
    for number, function in _SIMPLE_POWERS.items():
        with code.when(exponent.eq(number)):
            result.value = function(base)
        general &= exponent.ne(number)
    with code.when(general):
        result.value = transcendental(code, "pow", base, exponent.splat(base.lanes))
    return result.value
