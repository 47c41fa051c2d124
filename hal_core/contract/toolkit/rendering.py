"""A scalar expression as statements of a C-like language."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hal_core.contract.expression import Expression, Node

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "quotient": "/",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_MAY_OVERFLOW = ("add", "subtract", "multiply", "negative", "shift_left")
_C_NAMES = {"abs": "fabs", "round": "rint"}


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """How a language writes scalars.

    Attributes:
        types: The names of "bool", the integer types, "float32" and, if it has that, "float64".
        float_suffix: What ends the name of a float32 function, as the "f" of C's `expf`.
        infinity: A float32 infinity.
        nan: A float32 NaN.
        functions: Replacements by (function, type), each with a `{}` for each operand.
    """

    types: Mapping[str, str]
    float_suffix: str = "f"
    infinity: str = "INFINITY"
    nan: str = "NAN"
    functions: Mapping[tuple[str, str], str] = field(default_factory=dict)


def render(
    expression: Expression, spelling: Spelling, load: Callable[[int], str], position: str = ""
) -> tuple[list[str], list[str]]:
    """Write an expression out.

    Args:
        expression: Any expression. It is lowered first, but for the functions that are replaced.
        spelling: The language's.
        load: Gives the text that reads the input of this number. A half type must come as float32.
        position: The text of the element's index.

    Returns:
        Declarations of `v0`, `v1` and so on, and the names of those that are the results.
    """
    unspelled = {(n.function, n.dtype) for n in expression.nodes} - spelling.functions.keys()
    kept = {function for function, _ in spelling.functions} - {
        function for function, _ in unspelled
    }
    expression, lines = expression.lowered(kept), []
    for number, node in enumerate(expression.nodes):
        if node.function in ("input", "position"):
            text = load(int(node.value)) if node.function == "input" else position
        else:
            text = _computed(node, [f"v{operand}" for operand in node.operands], spelling)
        kind = spelling.types[node.dtype]
        lines.append(f"const {kind} v{number} = ({kind})({text});")
    return lines, [f"v{number}" for number in expression.results]


def literal(number: float, dtype: str, spelling: Spelling) -> str:
    """Return a constant that has this value once it is converted to the type."""
    if "float" not in dtype:
        whole = int(number)
        # The least int64 has no literal of its own.
        return f"(-{-whole - 1} - 1)" if whole < 0 else f"{whole}{'u' * (whole >= 2**63)}"
    if not math.isfinite(number):
        return spelling.nan if math.isnan(number) else f"({'-' * (number < 0)}{spelling.infinity})"
    return f"{float(number)!r}{'f' * (dtype == 'float32')}"


def _computed(node: Node, operands: Sequence[str], spelling: Spelling) -> str:
    function, dtype = node.function, node.dtype
    if (function, dtype) in spelling.functions:
        return spelling.functions[function, dtype].format(*operands)
    if function == "constant":
        return literal(node.number.item(), dtype, spelling)
    if "int" in dtype and function in _MAY_OVERFLOW:  # Only unsigned arithmetic is sure to wrap.
        unsigned = spelling.types["uint64" if dtype.endswith("64") else "uint32"]
        operands = [f"({unsigned}){operand}" for operand in operands]
    special = {
        "convert": "{}",
        "where": "{} ? {} : {}",
        "negative": "-{}",
        "bitwise_invert": "!{}" if dtype == "bool" else "~{}",
        **({"fmod": "{} % {}"} if "int" in dtype else {}),
    }
    if function in special:
        return special[function].format(*operands)
    if function in _INFIX:
        return f" {_INFIX[function]} ".join(operands)
    suffix = spelling.float_suffix * (dtype == "float32")
    return f"{_C_NAMES.get(function, function)}{suffix}({', '.join(operands)})"
