"""The primitives in every type, on the values at which backends tend to differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hal_core.contract import Value
from hal_core.contract._arrays import FLOAT_TYPES, OTHER_TYPES, as_dtype, is_float
from hal_core.contract._functions import FUNCTIONS, kind_of
from hal_core.contract.expression import apply
from hal_core.contract.operations.map import map_operation
from hal_core.contract.operations.reduce import reduce_operation
from hal_core.discovery.registry import registry
from hal_core.runtime.device import device_state
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import Finding, check
from hal_core.testing.conformance.checks.operations import case_of, drawn, layouts
from hal_core.testing.conformance.operands import Number, Operand
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey

_TYPES = FLOAT_TYPES + OTHER_TYPES
_TRIED_IN_FULL = ("float32", "int32", "uint8", "bool")
_AT_ONCE = 8  # Functions share a kernel, since compiling takes most of the time.
_ONLY_LOWERED = ("quotient", "fmod", "shift_left", "shift_right")
_LONG = 70001


def _awkward(dtype: str) -> Any:
    if dtype == "bool":
        return np.array([False, True])
    if is_float(as_dtype(dtype)):
        sizes = np.array([0, 0.3, 0.5, 1, 1.5, 2.5, 3, 4, np.inf])
        return np.array([*sizes, *-sizes, np.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    small = np.array([-9, -4, -2, -1, 0, 1, 2, 3, 7, 9, limits.bits - 1, limits.bits]).astype(dtype)
    return np.concatenate([small, np.array([limits.min, limits.max, limits.max // 3], dtype)])


def _map_case(name: str, function: Callable[..., Any], inputs: Sequence[Any], types: Any) -> Case:
    """`types` are the results'."""
    arguments = {f"x{number}": x for number, x in enumerate(inputs)}
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    outs = [Operand.output(shape, dtype).spec() for dtype in types]
    function.__name__ = name
    return case_of(map_operation(len(inputs)), {"function": function, **arguments}, outs=outs)


def _in_groups(
    subject: Subject, names: Sequence[str], make: Callable[[Sequence[str]], Case], in_full: bool
) -> Iterator[Case]:
    """Yield a case for each few names; or for each name, if no entry takes them together."""
    groups = [names[first : first + _AT_ONCE] for first in range(0, len(names), _AT_ONCE)]
    for group in groups if in_full or subject.thorough else [subject.pick(groups)]:
        problem = (case := make(group)).problem()
        with device_state(subject.device).active():
            is_taken = problem and registry().entries(subject.context, problem)
        yield from [case] if is_taken else (make([name]) for name in group)


@check("primitives.functions.{dtype}", dtype=_TYPES)
def each_function_is_right_on_awkward_values(subject: Subject, dtype: str) -> Finding:
    values, kind = _awkward(dtype), kind_of(as_dtype(dtype))
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    names = [n for n, known in FUNCTIONS.items() if kind in known.kinds and n not in _ONLY_LOWERED]

    def make(group: Sequence[str]) -> Case:
        def function(a: Value, b: Value, c: Value) -> list[Value]:
            return [apply(name, *(a, b, c)[: FUNCTIONS[name].arity]) for name in group]

        types = ["bool" if FUNCTIONS[name].is_test else dtype for name in group]
        return _map_case("/".join(group), function, (a, b, np.roll(a, 7)), types)

    return survey(subject, _in_groups(subject, names, make, dtype in _TRIED_IN_FULL))


@check("primitives.casts.{dtype}", dtype=_TYPES)
def floats_saturate_and_integers_wrap(subject: Subject, dtype: str) -> Finding:
    values = _awkward(dtype)
    if is_float(values.dtype):
        powers = 2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64, 100])
        with np.errstate(over="ignore"):
            values = np.concatenate(
                [values, np.concatenate([powers, -powers, powers - 0.5]).astype(dtype)]
            )

    def make(types: Sequence[str]) -> Case:
        return _map_case("casts", lambda x: [x] * len(types), (values,), types)

    return survey(subject, _in_groups(subject, _TYPES, make, dtype == "float32"))


@check("primitives.numbers")
def numbers_positions_and_broadcasting_reach_an_expression(subject: Subject) -> Finding:
    draw = partial(drawn, subject, "float32")

    def cases() -> Iterator[Case]:
        for length in (1, 37, 5000):
            scale, skip = Number.of(draw(), "float32"), Number.of(2**40 + length, "int64")
            inputs: Any = draw(3, 1, length), scale, draw(5, 1)
            yield _map_case("affine", lambda x, k, y: x * k + y, inputs, ["float32"])
            inputs = skip, np.ones(length, "int64"), skip
            yield _map_case("count", lambda k, x, _: k.position() * x + k, inputs, ["int64"])
            for axis, layout in zip((0, 1, (0, 1)), layouts(subject), strict=True):
                named = {"x0": draw(7, length), "x1": draw(7, 1), "x2": scale, "axis": axis}
                named |= {"kind": "sum", "function": lambda x, m, k: (x - m).square() * k}
                yield case_of(reduce_operation(3), named, layout)

    return survey(subject, cases())


@check("primitives.near_zero")
def small_results_keep_their_digits(subject: Subject) -> Finding:
    x = np.array([1e-30, -1e-12, 1e-7, -1e-4, 3e-3, 0.1] * 7, "float32")

    def make(group: Sequence[str]) -> Case:
        types = ["float32"] * len(group)
        case = _map_case("/".join(group), lambda x: [apply(n, x) for n in group], (x,), types)
        return replace(case, each_element=True)

    names = ["expm1", "log1p", "erf", "sin", "sinh", "tanh", "asinh", "atanh"]
    return survey(subject, _in_groups(subject, names, make, True))


@check("primitives.reductions.{dtype}", dtype=_TYPES)
def ties_nan_and_the_types_limits_are_kept(subject: Subject, dtype: str) -> Finding:
    values = _awkward(dtype)
    x = values[subject.random.integers(0, len(values), (40, 9))]
    x[0], x[1] = values.min(initial=values[0], where=values == values), x[1, 0]
    names = ["max", "min", "argmax", "argmin", "sum", "cumulative_sum"]
    if not (subject.thorough or dtype == "float32"):
        names = [subject.pick(names[:4]), subject.pick(names[4:])]
    cases = [case_of(name, {"x": x, "axis": 1}) for name in names]
    cases += [case_of(names[0], {"x": x.T.copy(), "axis": 0})]
    return survey(subject, cases)


@check("primitives.indices")
def an_index_out_of_range_touches_nothing_and_is_reported(subject: Subject) -> Finding:
    wild = np.array([0, -7, 7, -8, 2**31, -(2**31) - 1, 2**32 + 1, 2**62, -(2**63), 6])

    def cases() -> Iterator[Case]:
        for dtype in ("float32", "uint8", "int64") if subject.thorough else ("float32",):
            x, updates = drawn(subject, dtype, 7, 33), drawn(subject, dtype, len(wild), 33)
            yield case_of("take", {"x": x, "indices": wild, "axis": 0})
            yield case_of("take", {"x": x[:, 0].copy(), "indices": wild})
            spread = np.repeat(wild[:, None], 33, 1)
            yield case_of(
                "scatter", {"x": x, "indices": spread, "updates": updates, "reduce": "add"}
            )

    return survey(subject, cases())


@check("primitives.long")
def loops_longer_than_2_to_the_16_reach_their_ends(subject: Subject) -> Finding:
    """The values rise, so that the end weighs most."""
    rising = np.linspace(0, 1, 2 * _LONG, dtype="float32").reshape(2, _LONG) ** 4
    q, keys = np.ones((1, 1, 2, 8), "float32"), np.repeat(rising[1, None, None, :, None], 8, 3)
    bins = {"x": np.zeros(3, "float32"), "indices": np.arange(_LONG) % 3, "reduce": "add"}
    samples: list[tuple[str, dict[str, Any]]] = [
        *((name, {"x": rising, "axis": 1}) for name in ("sum", "argmax", "cumulative_sum")),
        ("sum", {"x": rising.T.copy(), "axis": 0}),
        ("scatter", {**bins, "updates": np.ones(_LONG, "float32")}),
        ("layer_norm", {"x": rising}),
        ("group_norm", {"x": rising[None], "groups": 1}),
        ("linear", {"x": rising, "w": rising}),
        ("attention", {"q": q, "k": keys, "v": keys}),
    ]
    return survey(subject, (case_of(*sample) for sample in samples), repeat=False)


@check("primitives.far_from_zero")
def a_variance_does_not_cancel(subject: Subject) -> Finding:
    x = np.tile(np.array([30000, 30002, 30004, 30006], "float32"), (2, 4, 4))
    samples = {"layer_norm": {}, "group_norm": {"groups": 2}, "var": {"axis": 2}}
    return survey(subject, (case_of(name, {"x": x, **rest}) for name, rest in samples.items()))
