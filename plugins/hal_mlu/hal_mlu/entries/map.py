"""Maps, node by node: each is a call of CNNL's, or a rule that leads to several."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import Activation, Entry, MapProblem, Place, Problem, UnsupportedError
from hal_core.contract.expression import Expression, Node, expression_of, trace
from hal_mlu.entries.functions import CALLS
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import Method, dense
from hal_mlu.entries.program import Program, part
from hal_mlu.entries.rules import RULES
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

NARROW = ("bool", "int8", "uint8", "int16")
"""These are computed in int32."""
_COUNTING = np.arange(1024, dtype=np.int32)
_FINITE = (-100, -7.5, -2.7, -1, -0.5, -0.0, 0, 0.3, 1, 1.5, 2, 2.5, 9, 80, 3e9)


def entries(context: MluContext, problem: MapProblem) -> list[Entry]:
    """Offer the calls for its nodes, for any strides."""
    return _METHOD.offer(context, problem)


class MapProgram(Program):
    """A program that computes expressions. A value has a size of 1 where it does not vary."""

    def __init__(self, session: Session, problem: Problem) -> None:
        super().__init__(session, problem)
        self._computed: dict[object, Place] = {}

    def evaluate(self, expression: Expression, length: int = 1) -> list[Place]:
        """Add the problem's own expression, with a check of each kind of node in it."""
        for node in expression.nodes:
            if node.function not in ("input", "constant"):
                types = [expression.nodes[number].dtype for number in node.operands]
                check = functools.partial(
                    _NODE.check, self.session, _alone(node._replace(operands=()), tuple(types))
                )
                self.checks.append(check)
        used = {
            int(node.value): node.dtype for node in expression.nodes if node.function == "input"
        }
        inputs = {n: self.dense(self.load(self.operands[n]), dtype=to) for n, to in used.items()}
        return self._evaluate(expression, inputs, length)

    def map(self, function: Callable[..., Any], *inputs: Place) -> Place:
        """Add a Python function of values."""
        results = trace(function, [x.spec.dtype for x in inputs])
        return self._evaluate(expression_of(results), inputs)[0]

    def positions(self, length: int) -> Place:
        """Return the int32 from 0 up to a length."""
        counting, width = self.constant(_COUNTING), _COUNTING.size
        if length > width:
            rows = self.positions(math.ceil(length / width))
            counting = self.map(
                lambda i, j: i * width + j, rows.reshaped(rows.spec.size, 1), counting
            )
        return counting.view((length,), (1,))

    def convert(self, x: Place, dtype: Any) -> Place:
        """Convert as C does. What CNNL makes of an integer that does not fit is not known."""
        source, target = x.spec.dtype, np.dtype(dtype)
        if source == target:
            return x
        if source.kind in "iub" and target.kind in "iu":
            if target.itemsize <= source.itemsize:
                return self.dense(part(x, target))
            if "int32" not in (source.name, target.name):
                return self.convert(self.convert(x, np.int32), target)
        return self.dense(x, dtype=target)

    def _evaluate(self, expression: Expression, inputs: Any, length: int = 1) -> list[Place]:
        values: list[Place] = []
        for node in expression.nodes:
            if node.function == "input":
                values.append(inputs[int(node.value)])
            elif node.function == "constant":
                values.append(self.constant(np.full(1, node.number)))
            elif node.function == "position":
                values.append(self.convert(self.positions(length), node.dtype))
            else:
                operands = _of_one_rank([values[number] for number in node.operands])
                key = node._replace(operands=()), *operands
                if key not in self._computed:
                    self._computed[key] = self._apply(node, operands)
                values.append(self._computed[key])
        return [values[number] for number in expression.results]

    def _apply(self, node: Node, operands: list[Place]) -> Place:
        function, types = node.function, tuple(x.spec.dtype.name for x in operands)
        shape = np.broadcast_shapes(*(x.spec.shape for x in operands))
        if function == "convert":
            return self.convert(operands[0], node.dtype)
        if function == "part":
            return self.dense(part(operands[0], node.dtype, int(node.value)))
        if function == "join":
            y = self.temporary(node.dtype, shape)
            for index, word in enumerate(operands):
                self.copy(word, part(y, word.spec.dtype, index))
            return y
        if call := CALLS.get(types[-1], {}).get(function):
            y = self.temporary(node.dtype, shape)
            call(self, y, *operands)
            return y
        if simpler := _rewritten(node._replace(operands=()), types):
            return self._evaluate(simpler, operands)[0]
        if types[-1] not in NARROW:
            raise UnsupportedError(f"CNNL is not known to have {function} of {types[-1]}")
        first = int(function == "where")
        widened = [*operands[:first], *(self.convert(x, np.int32) for x in operands[first:])]
        return self.convert(
            self.map(lambda x, *rest: getattr(x, function)(*rest), *widened), node.dtype
        )


@functools.cache
def _rewritten(node: Node, types: tuple[str, ...]) -> Expression | None:
    """Return what a rule of ours or of the core's makes of a node, if there is one."""
    if rule := RULES.get(types[-1], {}).get(node.function):
        return expression_of(trace(rule, [np.dtype(name) for name in types]))
    alone = _expression(node, types)
    lowered = alone.lowered(CALLS["float32"].keys() - {node.function})
    return None if lowered == alone else lowered


def _of_one_rank(places: Sequence[Place]) -> list[Place]:
    rank = max(x.spec.ndim for x in places)
    return [x.reshaped(*[1] * (rank - x.spec.ndim), *x.spec.shape) for x in places]


def _prepare(session: Session, problem: MapProblem) -> Call:
    program = MapProgram(session, problem)
    values = program.evaluate(problem.expression, problem.y0.shape[0])
    program.store(values, program.operands[len(problem.inputs) :])
    return program.finish()


def _expression(node: Node, types: tuple[str, ...]) -> Expression:
    inputs = (Node("input", dtype, value=number) for number, dtype in enumerate(types))
    return Expression((*inputs, node._replace(operands=tuple(range(len(types))))), (len(types),))


def telling_values(dtype: Any, infinite: bool = True) -> NDArray[Any]:
    """Return values with which rounding, a sign, a carry or a narrower type would show."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.array(
            [*_FINITE, math.nan, *((math.inf, -math.inf) if infinite else (4, -4))], dtype
        )
    edges = [2**bits + step for bits in (7, 15, 31, 63) for step in (-1, 0)]
    values = np.array([0, 1, 2, 7, 2**24 + 1, 2**32, 3**39, *edges], np.uint64).astype(np.int64)
    return np.append(values, [-1, -7, -(2**32) - 5]).astype(dtype)


@functools.cache
def _alone(node: Node, types: tuple[str, ...]) -> MapProblem:
    """Return the tiny map of one node, in which each value of one input meets each of the next."""
    count = telling_values(node.dtype).size
    shape = (count, count) if types else (2 * _COUNTING.size + 3,)
    inputs = (
        replace(dense(np.dtype(dtype), shape), strides=(0, 1) if number % 2 else (1, 0))
        for number, dtype in enumerate(types)
    )
    y = dense(np.dtype(node.dtype), shape)
    return MapProblem(expression=_expression(node, types), inputs=tuple(inputs), results=(y,))


def _node_samples(problem: MapProblem) -> Iterator[Sample]:
    node = problem.expression.nodes[-1]
    inputs = []
    for number, spec in enumerate(problem.inputs):
        values = np.roll(telling_values(spec.dtype, node.function not in list(Activation)), number)
        inputs.append(values if number % 2 else values[:, None])
    types = " and ".join(dict.fromkeys(spec.dtype.name for spec in problem.inputs))
    yield Sample(
        f"{node.function} from {types or 'nothing'} to {node.dtype}", problem, inputs=inputs
    )


_NODE = Method(name="cnnl", prepare=_prepare, samples=_node_samples)
_METHOD = Method(name="cnnl", prepare=_prepare, samples=lambda problem: (), declines=True)
"""The program brings the checks of its nodes."""
