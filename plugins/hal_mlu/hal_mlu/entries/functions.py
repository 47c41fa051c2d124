"""The scalar functions that are one call of CNNL's, on dense places of one rank."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from hal_core.contract import Activation, Place, UnsupportedError
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import is_release_2
from hal_mlu.bindings.library import INT
from hal_mlu.entries.activation import activate
from hal_mlu.entries.arithmetic import combine
from hal_mlu.entries.program import Program


def _precise() -> int:
    return enums.value("COMPUTATION_HIGH_PRECISION")


def _plain(function: str, program: Program, y: Place, x: Place) -> None:
    program.call(function, *program.described(x, y))


def _unary(function: str, program: Program, y: Place, x: Place, base: str | None = None) -> None:
    """Release 1 calls these `_v2`, and takes a preference. So does release 2, for erf alone."""
    settings = [enums.value(base)] if base else []
    if function == "cnnlErf" or not is_release_2():
        function, settings = f"{function}_v2", [_precise(), *settings]
    program.call(function, *settings, *program.described(x, y))


def _binary(
    program: Program, function: str, query: str, settings: list[Any], y: Place, *inputs: Place
) -> None:
    room = program.workspace(query, *map(program.tensor, (*inputs, y)))
    program.call(function, *settings, *program.described(*inputs), *room, *program.described(y))


def _pow(program: Program, y: Place, a: Place, b: Place) -> None:
    if program.session.context.generation < 3:
        raise UnsupportedError("before the MLU300 series, CNNL's pow has a narrow range")
    function, settings = ("cnnlPow_v2", []) if is_release_2() else ("cnnlPow", [_precise()])
    _binary(program, function, "cnnlGetPowWorkspaceSize", settings, y, a, b)


def _divide(program: Program, y: Place, a: Place, b: Place) -> None:
    if not is_release_2():
        _binary(program, "cnnlDiv_v2", "cnnlGetDivWorkspaceSize", [_precise()], y, a, b)
        return
    mode = enums.value("DIV_MODE"), ctypes.byref(INT(enums.value("DIV_TRUE"))), ctypes.sizeof(INT)
    settings = program.session.lasting("DivDescriptor", "cnnlSetDivDescAttr", *mode)
    room = program.workspace(
        "cnnlGetDivWorkspaceSize_v2", settings, *map(program.tensor, (a, b, y))
    )
    program.call("cnnlDiv_v3", settings, *program.described(a, b), *room, *program.described(y))


def _compare(name: str, program: Program, y: Place, *inputs: Place) -> None:
    settings = [enums.value(f"LOGIC_OP_{name}")]
    a, b = (program.dense(x, y.spec.shape) for x in inputs)  # It is not known to broadcast.
    _binary(program, "cnnlLogicOp", "cnnlGetLogicOpWorkspaceSize", settings, y, a, b)


def _extreme(name: str, program: Program, y: Place, a: Place, b: Place) -> None:
    room = program.workspace(f"cnnlGet{name}WorkspaceSize", program.tensor(y))
    program.call(f"cnnl{name}", *program.described(a, b, y), *room)


def _where(program: Program, y: Place, *inputs: Place) -> None:
    room = program.workspace("cnnlGetSelectV2WorkspaceSize", *map(program.tensor, inputs))
    program.call("cnnlSelectV2", *program.described(*inputs), *room, *program.described(y))


def _arithmetic(name: str, factor: int, program: Program, y: Place, a: Place, b: Place) -> None:
    program.add(combine(program.session, name, (a.spec, b.spec, y.spec), factor), a, b, y)


def _activate(activation: Activation, program: Program, y: Place, x: Place) -> None:
    program.add(activate(program.session, activation, y.spec), x, y)


_INT32: dict[str, Callable[..., None]] = {
    "add": partial(_arithmetic, "ADD", 1),
    "subtract": partial(_arithmetic, "ADD", -1),
    "multiply": partial(_arithmetic, "MUL", 1),
    "abs": partial(_plain, "cnnlAbs"),
    "negative": partial(_plain, "cnnlNegTensor"),
    "maximum": partial(_extreme, "Maximum"),
    "minimum": partial(_extreme, "Minimum"),
}
CALLS: dict[str, dict[str, Callable[..., None]]] = {
    "int32": _INT32,
    "float32": {
        **_INT32,
        **{str(activation): partial(_activate, activation) for activation in Activation},
        "sqrt": partial(_unary, "cnnlSqrt"),
        "rsqrt": partial(_unary, "cnnlRsqrt"),
        "erf": partial(_unary, "cnnlErf"),
        "divide": _divide,
        "where": _where,
        "equal": partial(_compare, "EQ"),
        "not_equal": partial(_compare, "NE"),
        "less": partial(_compare, "LT"),
        "less_equal": partial(_compare, "LE"),
        "limited_exp": partial(_unary, "cnnlExp"),
        "limited_log": partial(_unary, "cnnlLog", base="LOG_E"),
        "limited_pow": _pow,
    },
}
"""By the type of the last operand. Each takes the program, the result and the operands.

The `limited` ones are right for some inputs only, within which their rules keep them.
"""
