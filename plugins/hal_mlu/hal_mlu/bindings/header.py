"""The values of a C header's enumerators, read without a compiler."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_ENUM = re.compile(r"\benum\b[^{};()]*\{([^{}]*)\}")
_ENUMERATOR = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:=(.*))?", re.DOTALL)
_DEPRECATION = re.compile(r"\b\w*DEPRECATED\w*\(\s*(\w+)\s*\)")
_LITERAL = re.compile(r"\b(0[xX][0-9a-fA-F]+|[0-9]+)[uUlL]*\b")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.BitOr: operator.or_,
    ast.LShift: lambda value, bits: value << min(bits, 64),
}


def read_enumerators(text: str) -> dict[str, int]:
    """Return those whose values are certain. One that depends on the preprocessor is left out."""
    values: dict[str, int] = {}
    conflicting = set()
    for body in _ENUM.findall(_COMMENT.sub(" ", text.replace("\\\n", ""))):
        following: int | None = 0
        for item in _DEPRECATION.sub(r"\1", body).split(","):
            plain = re.sub(r"#[^\n]*", "", item)
            match = _ENUMERATOR.fullmatch(plain)
            if match is None or plain != item:
                following = None
            if match is None:
                continue
            name, expression = match.groups()
            value = following if expression is None else _evaluate(expression, values)
            if value is not None and values.setdefault(name, value) != value:
                conflicting.add(name)
            following = None if value is None else value + 1
    return {name: value for name, value in values.items() if name not in conflicting}


def _evaluate(expression: str, known: Mapping[str, int]) -> int | None:
    def literal(match: re.Match[str]) -> str:
        digits = match[1]
        return str(int(digits, 16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10))

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return known[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=operation, right=right):
                return _OPERATORS[type(operation)](value(left), value(right))
        raise ValueError(expression)

    try:
        return value(ast.parse(f"({_LITERAL.sub(literal, expression)})", mode="eval").body)
    except (KeyError, SyntaxError, ValueError):
        return None
