"""Easier forms of a problem, for when no entry takes it as it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from hal_core.contract import (
    MAX_ALIGNMENT,
    Activation,
    ConvProblem,
    Direction,
    ElementwiseKind,
    ElementwiseProblem,
    Entry,
    MatmulProblem,
    PoolProblem,
    Problem,
    SoftmaxProblem,
    TensorSpec,
    channels_last_order,
)
from hal_core.ops.recipe import Pick, Place, Recipe, densified, places_of
from hal_core.runtime.dtypes import FLOAT32, is_half

Assemble: TypeAlias = Callable[[Entry, Pick], Entry]
Rewritten: TypeAlias = tuple[Problem, Assemble] | None
"""An easier problem, and what turns an entry for it into one for the original."""

_OPERAND_NAMES: dict[object, tuple[str, ...]] = {
    Direction.FORWARD: ("x", "w", "bias", "residual", "y"),
    Direction.BACKWARD_DATA: ("y", "w", "x"),
    Direction.BACKWARD_WEIGHTS: ("x", "y", "w"),
    SoftmaxProblem: ("x", "dy", "y"),
    PoolProblem: ("x", "y"),
    MatmulProblem: ("a", "b", "bias", "y"),
    ElementwiseProblem: ("a", "b", "y"),
}


@dataclass(frozen=True)
class Rewrite:
    """One change. `cost` orders the search: about the passes over memory that it adds."""

    cost: float
    apply: Callable[[Any], Rewritten]


def operand_names(problem: Problem) -> tuple[str, ...]:
    """Return the fields that hold a problem's operands."""
    return _OPERAND_NAMES[getattr(problem, "direction", type(problem))]


def with_operands(problem: Any, specs: Sequence[TensorSpec | None], **changes: Any) -> Any:
    """Return the problem with other specs for its operands."""
    return replace(problem, **dict(zip(operand_names(problem), specs, strict=True)), **changes)


def chains(problem: Problem) -> Iterator[tuple[Rewrite, ...]]:
    """Yield the combinations of rewrites to try, the cheapest first, beginning with none."""
    choices = itertools.product(*([None, *stage] for stage in _STAGES[type(problem)]))
    found = [tuple(rewrite for rewrite in choice if rewrite) for choice in choices]
    yield from sorted(found, key=lambda chain: sum(rewrite.cost for rewrite in chain))


def apply_chain(problem: Problem, chain: Sequence[Rewrite]) -> Rewritten:
    """Apply rewrites in turn; None if one of them would change nothing."""
    steps = []
    for rewrite in chain:
        rewritten = rewrite.apply(problem)
        if rewritten is None:
            return None
        problem = rewritten[0]
        steps.append(rewritten[1])

    def assemble(entry: Entry, pick: Pick) -> Entry:
        for step in reversed(steps):
            entry = step(entry, pick)
        return entry

    return problem, assemble


def add_epilogue(
    recipe: Recipe,
    y: Place,
    bias: Place | None,
    axis: int,
    residual: Place | None,
    activation: Activation | None,
) -> None:
    """Add the bias (along `axis`), the residual and the activation to `y` in place."""
    if bias is not None:
        if bias.spec.dtype != y.spec.dtype:
            narrow = recipe.temporary(densified(bias.spec, dtype=y.spec.dtype))
            recipe.copy(bias, narrow)
            bias = narrow
        strides = [bias.spec.strides[0] * (other == axis) for other in range(y.spec.ndim)]
        recipe.elementwise(ElementwiseKind.ADD, y, bias.view(y.spec.shape, strides), y)
    if residual is not None:
        recipe.elementwise(ElementwiseKind.ADD, y, residual, y)
    if activation is not None:
        recipe.elementwise(ElementwiseKind.ACTIVATE, y, None, y, activation=activation)


def _staged(
    problem: Problem,
    name: str,
    wanted: Sequence[TensorSpec | None],
    given: Sequence[Place | None] | None = None,
    **changes: Any,
) -> Rewritten:
    if given is None and tuple(wanted) == problem.operands:
        return None

    def assemble(entry: Entry, pick: Pick) -> Entry:
        recipe = Recipe(pick)
        recipe.run_staged(entry, given or places_of(problem.operands), wanted)
        return recipe.finish(entry, name)

    return with_operands(problem, wanted, **changes), assemble


def _laid_out(
    name: str, order_of: Callable[[int], Sequence[int]], alignment: int
) -> Callable[[Problem], Rewritten]:
    def apply(problem: Problem) -> Rewritten:
        if _is_copy(problem) and len({spec.dtype for spec in problem.operands if spec}) == 1:
            return None  # It would be made of the very copy that is missing.

        def wanted(spec: TensorSpec) -> TensorSpec:
            order = order_of(spec.ndim) if spec.ndim > 1 else (0,)
            fits = spec.is_dense(order) and spec.alignment >= alignment
            return spec if fits else densified(spec, order)

        return _staged(problem, name, [spec and wanted(spec) for spec in problem.operands])

    return apply


def _is_copy(problem: Problem) -> bool:
    return isinstance(problem, ElementwiseProblem) and problem.kind is ElementwiseKind.COPY


def _widen(problem: Problem) -> Rewritten:
    if _is_copy(problem):
        return None
    wanted = [
        densified(spec, dtype=FLOAT32) if spec and is_half(spec.dtype) else spec
        for spec in problem.operands
    ]
    return _staged(problem, "float32", wanted)


def _lift(problem: ConvProblem | PoolProblem) -> Rewritten:
    """See one dimension as two, the first of size 1. Nothing moves."""
    if problem.x.ndim != 3:
        return None

    def lifted(spec: TensorSpec) -> TensorSpec:
        if spec.ndim != 3:
            return spec
        (n, c, width), (sn, sc, sw) = spec.shape, spec.strides
        return replace(spec, shape=(n, c, 1, width), strides=(sn, sc, width * sw, sw))

    changes: dict[str, Any] = {
        "stride": (1, *problem.stride),
        "padding": ((0, 0), *problem.padding),
        "dilation": (1, *problem.dilation),
    }
    if isinstance(problem, PoolProblem):
        changes["window"] = (1, *problem.window)
    inner = with_operands(problem, [spec and lifted(spec) for spec in problem.operands], **changes)
    return inner, lambda entry, pick: replace(entry, name=f"{entry.name}+2d")


def _unflip(problem: ConvProblem) -> Rewritten:
    if not problem.flip:
        return None
    w = problem.w
    number = operand_names(problem).index("w")
    given, wanted = places_of(problem.operands), list(problem.operands)
    last = sum((size - 1) * stride for size, stride in zip(w.shape[2:], w.strides[2:], strict=True))
    strides = (*w.strides[:2], *(-stride for stride in w.strides[2:]))
    given[number], wanted[number] = Place(number, w).view(w.shape, strides, last), densified(w)
    return _staged(problem, "flip", wanted, given, flip=False)


def _pad(problem: ConvProblem) -> Rewritten:
    if not any(itertools.chain(*problem.padding)):
        return None
    x = problem.x
    sizes = [size + sum(pair) for size, pair in zip(x.shape[2:], problem.padding, strict=True)]
    order = channels_last_order(x.ndim) if x.is_channels_last else range(x.ndim)
    padded = densified(replace(x, shape=(*x.shape[:2], *sizes)), order)
    first = sum(
        pair[0] * step for pair, step in zip(problem.padding, padded.strides[2:], strict=True)
    )
    number = operand_names(problem).index("x")

    def assemble(entry: Entry, pick: Pick) -> Entry:
        recipe = Recipe(pick)
        places = places_of(problem.operands)
        whole = places[number] = recipe.temporary(padded)
        inside = whole.view(x.shape, padded.strides, first)
        if problem.direction is not Direction.BACKWARD_DATA:
            recipe.clear(whole)
            recipe.copy(Place(number, x), inside)
        recipe.run(entry, places)
        if problem.direction is Direction.BACKWARD_DATA:
            recipe.copy(inside, Place(number, x))
        return recipe.finish(entry, "pad")

    return replace(problem, x=padded, padding=((0, 0),) * len(sizes)), assemble


def _epilogue_apart(keep_bias: bool) -> Callable[[ConvProblem | MatmulProblem], Rewritten]:
    def apply(problem: ConvProblem | MatmulProblem) -> Rewritten:
        is_conv = isinstance(problem, ConvProblem)
        apart = ["residual"] * is_conv + ([] if keep_bias else ["bias"])
        changes: dict[str, Any] = dict.fromkeys([*apart, "activation"])
        inner = replace(problem, **changes)
        if inner == problem or (problem.bias is None and not keep_bias):
            return None

        def assemble(entry: Entry, pick: Pick) -> Entry:
            recipe = Recipe(pick)
            places = dict(zip(operand_names(problem), places_of(problem.operands), strict=True))
            recipe.run(entry, places_of(inner.operands))
            y = Place(len(places) - 1, problem.y)
            bias = None if keep_bias else places["bias"]
            axis = 1 if is_conv else 2
            add_epilogue(recipe, y, bias, axis, places.get("residual"), problem.activation)
            return recipe.finish(entry, "epilogue" if keep_bias else "bias+epilogue")

        return inner, assemble

    return apply


def _layouts(*forms: tuple[str, Callable[[int], Sequence[int]]]) -> list[Rewrite]:
    # Most entries ask for 16 bytes at most, so only what is worse is moved at first.
    return [
        Rewrite(1 + place / 10 + (alignment > 16), _laid_out(name + suffix, order_of, alignment))
        for alignment, suffix in ((16, ""), (MAX_ALIGNMENT, "_aligned"))
        for place, (name, order_of) in enumerate(forms)
    ]


_IMAGE_LAYOUTS = _layouts(("channels_last", channels_last_order), ("channels_first", range))
_CONTIGUOUS = _layouts(("contiguous", range))
CHANNELS_LAST = _IMAGE_LAYOUTS[0]
_LIFT = [Rewrite(0.1, _lift)]
_EPILOGUES = [Rewrite(1.3, _epilogue_apart(True)), Rewrite(1.8, _epilogue_apart(False))]
_WIDEN = [Rewrite(8, _widen)]

# Outermost first. Widening precedes the epilogue, so that sums are rounded only once.
_STAGES: dict[type[Problem], list[list[Rewrite]]] = {
    ConvProblem: [
        _LIFT,
        [Rewrite(0.5, _unflip)],
        _WIDEN,
        _EPILOGUES,
        [Rewrite(2, _pad)],
        _IMAGE_LAYOUTS,
    ],
    PoolProblem: [_LIFT, _WIDEN, _IMAGE_LAYOUTS],
    MatmulProblem: [_WIDEN, _EPILOGUES, _CONTIGUOUS],
    SoftmaxProblem: [_WIDEN, _CONTIGUOUS],
    ElementwiseProblem: [_WIDEN, _CONTIGUOUS],
}
