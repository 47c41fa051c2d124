"""A kernel's text in one dialect."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib import resources
from string import Template
from typing import Any

from hal_core.contract._arrays import FLOAT_TYPES, OTHER_TYPES, as_dtype
from hal_core.contract.expression import Expression, Value, apply, expression_of, trace
from hal_core.contract.operations._epilogue import Activation
from hal_core.contract.operations.reduce import Reduction
from hal_core.contract.specs import NumberSpec, TensorSpec
from hal_core.contract.toolkit.portable.job import Fields, Job, scalar_type
from hal_core.contract.toolkit.rendering import Spelling, render

COMBINATIONS = (None, "add", "maximum", "minimum")

_ABSENT = -1
_TYPES = FLOAT_TYPES + OTHER_TYPES
_ACTIVATIONS = (None, *Activation)
_FUNCTIONS = {"plus": "add", "times": "multiply", "greater": "maximum", "lesser": "minimum"}
_FLOAT_FUNCTIONS = {"exponential": "exp", "logarithm": "log"}


class Stage(IntEnum):
    """What a launch does with rows that workers may share: see `kernels/share.c`."""

    WHOLE = 0
    PARTS = 1
    FINISH = 2


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    """How a language with C's statements, structs, unions and macros differs from the others.

    Attributes:
        spelling: Its types and scalar functions. Without "float64", such data is only moved.
        kernel: The function that is launched, called `$name`. It takes `$parameters`, which are
            pointers, and the struct `Fields`. For each worker it calls `work(number, &fields,
            $arguments)`, which ignores spare workers.
        preamble: What a file starts with. It may define `LOAD_FLOAT16(place, index)` and
            `STORE_FLOAT16(place, index, value)`, if the device has instructions for them.
        helper: What precedes a function that a kernel calls.
        address_space: What precedes the type of a pointer to the device's memory.
    """

    spelling: Spelling
    kernel: str
    preamble: str = ""
    helper: str = "static inline"
    address_space: str = ""


def type_code(spec: TensorSpec | None) -> int:
    """Return the number by which kernels know an operand's type, or that it is `ABSENT`."""
    return _ABSENT if spec is None else _TYPES.index(spec.dtype.name)


def activation_code(activation: Activation | None) -> int:
    """Return the number by which `activate` knows an activation."""
    return _ACTIVATIONS.index(activation)


@functools.lru_cache(maxsize=64)
def prelude(dialect: Dialect, scalar: str) -> str:
    """Return the start of a file whose type `scalar` is float32, float64, int64 or uint64.

    A backend's own kernels may use it too. It has `load(place, index, type)`, `store(place, index,
    type, value)`, for floats `activate(value, activation)`, and all of `kernels/prelude.c`.
    """
    spelling, is_float = dialect.spelling, scalar.startswith("float")
    macros = {
        "GLOBAL": dialect.address_space,
        "HELPER": dialect.helper,
        "INFINITE": spelling.infinity,
        "ABSENT": f"({_ABSENT})",
        "HAS_FLOAT64": int("float64" in spelling.types),
        "load": f"load_{scalar}",
        "store": f"store_{scalar}",
        "scalar_of": f"{scalar}_of",
        **_numbered("TYPE", _TYPES),
        **_numbered("REDUCE", Reduction),
        **_numbered("COMBINE", COMBINATIONS),
        **{stage.name: stage.value for stage in Stage},
    }
    lines = [
        dialect.preamble,
        *(f"#define {name} {value}" for name, value in macros.items()),
        *(
            f"typedef {spelled} {name[0]}{8 * as_dtype(name).itemsize};"
            for name, spelled in spelling.types.items()
            if name != "bool"
        ),
        f"typedef {spelling.types[scalar]} scalar;",
    ]

    def body(function: str, *operands: str) -> str:
        applied: Callable[..., Value] = functools.partial(apply, function)
        expression = expression_of(trace(applied, [as_dtype(scalar)] * len(operands)))
        statements, (result,) = render(expression, spelling, operands.__getitem__)
        return f"{{ {' '.join(statements)} return {result}; }}"

    for name, function in _FUNCTIONS.items():
        lines.append(f"HELPER scalar {name}(scalar a, scalar b) {body(function, 'a', 'b')}")
    if is_float:
        for name, function in _FLOAT_FUNCTIONS.items():
            lines.append(f"HELPER scalar {name}(scalar x) {body(function, 'x')}")
        lines += [
            "HELPER scalar activate(scalar x, i64 activation) {",
            *(f"    if (activation == {activation_code(a)}) {body(a, 'x')}" for a in Activation),
            "    return x;\n}",
        ]
    return "\n".join([*lines, _file("prelude.c")])


def kernel_source(dialect: Dialect, job: Job, pointers: Sequence[str], fields: Fields) -> str:
    """Return the whole file of a job, given its kernel's pointers and all of its fields."""
    members = (
        f"    i64 {name}{'' if isinstance(value, int) else f'[{len(value)}]'};"
        for name, value in fields.items()
    )
    words: dict[str, Any] = {
        "name": kernel_name(job),
        "parameters": ", ".join(f"GLOBAL char *{name}" for name in pointers),
        "arguments": ", ".join(pointers),
        "expression": "\n    ".join(_statements(job, dialect.spelling)),
    }
    sizes, strides = fields.get("sizes", 0), fields.get("strides", 0)
    if not isinstance(sizes, int) and not isinstance(strides, int):
        words |= {"axes": len(sizes), "operands": len(strides) // len(sizes)}
    places = ", ".join(f"{name} + f->{name}_offset" for name in pointers)
    lines = [
        *("typedef struct {", *members, "} Fields;"),
        _file(f"{job.kernel}.c"),
        "HELPER void work(i64 worker, const Fields *f, $parameters) {",
        f"    if (worker < f->workers) compute(worker, f, {places});\n}}",
        dialect.kernel,
    ]
    return prelude(dialect, job.scalar) + Template("\n".join(lines)).substitute(words)


def kernel_name(job: Job) -> str:
    """Return the name of the function that is launched."""
    return f"hal_{job.kernel}"


def _statements(job: Job, spelling: Spelling) -> list[str]:
    """Return what computes a job's expression: a map stores its results, the rest name `value`."""
    if job.expression is None:
        return []
    names = list(job.operands)
    tensors = [name for name in names if not isinstance(job.operands[name].spec, NumberSpec)]

    def element(name: str) -> tuple[str, str]:
        spec = job.operands[name].spec
        assert spec is not None
        if name not in tensors:
            return scalar_type(spec.dtype), ""
        return scalar_type(spec.dtype), f"{name}, at[{tensors.index(name)}], f->{name}_type"

    def load(number: int) -> str:
        scalar, place = element(names[number])
        if place:
            return f"load_{scalar}({place})"
        bits = f"f->{names[number]}"
        return f"{scalar}_of({bits})" if scalar.startswith("float") else bits

    lines, results = render(_with_wide_inputs(job.expression), spelling, load, "worker")
    if job.kernel != "map":
        return [*lines, f"const scalar value = (scalar){results[0]};"]
    for name, result in zip(names[-len(results) :], results, strict=True):
        scalar, place = element(name)
        lines.append(f"store_{scalar}({place}, {result});")
    return lines


def _with_wide_inputs(expression: Expression) -> Expression:
    """Return it with int64 for each narrower input that is only converted, or is a result.

    Loading widens it anyway, and so the integer types share one kernel.
    """
    exact = {
        place for node in expression.nodes if node.function != "cast" for place in node.operands
    }
    nodes: dict[Any, int] = {}
    values: list[Value] = []
    for place, node in enumerate(expression.nodes):
        operands = [values[number] for number in node.operands]
        if node.function == "input" and place not in exact:
            node = node._replace(dtype=scalar_type(node.dtype))
        node = node._replace(operands=tuple(value.place for value in operands))
        is_cast = node.function == "cast"
        values.append(operands[0].astype(node.dtype) if is_cast else Value(nodes, node))
    return expression_of([values[number] for number in expression.results])


def _numbered(prefix: str, names: Iterable[str | None]) -> dict[str, int]:
    return {f"{prefix}_{name}".upper(): number for number, name in enumerate(names)}


@functools.cache
def _file(name: str) -> str:
    text = (resources.files(__package__) / "kernels" / name).read_text("utf-8")
    return re.sub(r'#include "(.+)"', lambda match: _file(match[1]), text)
