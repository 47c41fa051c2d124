"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, np, wide
from hal_core.contract._promotion import computed_in
from hal_core.contract.calls import Call, Operation
from hal_core.contract.expression import Value
from hal_core.contract.forms import Form, Place, Rewrite, Steps, restaged
from hal_core.contract.operations.pad import index_room
from hal_core.contract.operations.reduce import filled_with
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """`y = softmax(scale * q @ k.T + mask) @ v`, for each sample and head.

    q is (B, H, L, D), k (B, G, S, D), v (B, G, S, E) and y (B, H, L, E). Query head h uses key head
    `h // (H / G)`. A row in which every score is masked or -inf gives zeros.

    Buffers: (q, k, v, mask, y).
    """

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None = None
    """(B, H, L, S), often with strides of 0. Bool (True takes part), q's type or float32."""
    y: TensorSpec
    scale: float
    diagonal: int | None = None
    """If set, query i sees only the keys up to i + diagonal. It may be negative."""

    @property
    def roles(self) -> Mapping[str, Role]:
        return dict.fromkeys(("q", "k", "v", "mask"), Role.INPUT) | {"y": Role.OUTPUT}

    @property
    def batched(self) -> tuple[str, ...]:
        return tuple(self.roles)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return [Rewrite(8, _widened)], [Rewrite(1, _packed)]

    def reference(self, *inputs: Any) -> Array:
        q, k, v, mask = inputs
        k, v = (np.repeat(wide(x), q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = wide(q) @ k.swapaxes(2, 3) * self.scale
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + wide(mask)
        if self.diagonal is not None:
            scores = np.where(np.tri(q.shape[2], k.shape[2], self.diagonal, bool), scores, -np.inf)
        top = scores.max(3, keepdims=True)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1)

    def decompose(self, steps: Steps, q: Place, k: Place, v: Place, mask: Any, y: Place) -> None:
        (batch, heads, length, _), (_, groups, keys, _) = self.q.shape, self.k.shape
        dtype = computed_in(self.q.dtype)
        q = steps.call("copy", q, dtype, order="C").reshaped(
            batch, groups, heads // groups * length, self.q.shape[3]
        )
        k, v = (x if x.spec.dtype == dtype else steps.call("copy", x, dtype) for x in (k, v))
        products = steps.call("matmul", q, k._replace(spec=k.spec.permuted((0, 1, 3, 2))))
        scores, limits = products.reshaped(batch, heads, length, keys), []
        if self.diagonal is not None:
            for size, first in ((length, self.diagonal), (keys, 0)):
                places = index_room(steps, size, "int64")
                limits.append(steps.map(lambda first: first.position() + first, first, out=places))
            limits[0] = limits[0].reshaped(length, 1)
        steps.map(_masked, scores, self.scale, mask or 0.0, *limits, out=scores)
        top = steps.reduce("max", None, scores, axis=3)
        steps.map(
            lambda s, top: (s - top.equal(-math.inf).where(0, top)).exp(), scores, top, out=scores
        )
        total = steps.reduce("sum", None, scores, axis=3)
        sums = steps.call("matmul", products, v).reshaped(*self.y.shape)
        # The greatest weight is 1, so only a row that is all masked has a smaller total.
        steps.map(lambda sums, total: sums / total.maximum(1), sums, total, out=y)


def _masked(score: Value, scale: Value, mask: Value, *limits: Value) -> Value:
    score = score * scale
    score = mask.where(score, -math.inf) if mask.dtype.kind == "b" else score + mask
    return (limits[1] <= limits[0]).where(score, -math.inf) if limits else score


def _widened(problem: AttentionProblem) -> Form | None:
    mask, dtype = problem.mask, computed_in(problem.q.dtype)
    if dtype == problem.q.dtype or (mask and mask.dtype == problem.q.dtype):
        return None  # A copy of a broadcast mask would be as large as the scores.
    staged = [
        spec if not spec or spec is mask else spec.densified(dtype=dtype)
        for spec in problem.operands
    ]
    return restaged(problem, "float32", staged)


def _packed(problem: AttentionProblem) -> Form | None:
    def packed(spec: Any) -> Any:
        is_fine = spec is problem.mask or (spec.is_contiguous and spec.alignment >= 16)
        return spec if is_fine else spec.densified(range(4))

    return restaged(problem, "contiguous", [packed(spec) for spec in problem.operands])


def _describe(
    call: Call,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None = None,
    *,
    scale: Any = None,
    causal: Any = False,
) -> Form:
    dtype = call.common_float(q=q, k=k, v=v)
    if (
        min(q.ndim, k.ndim, v.ndim) < 3
        or not 0 < q.shape[-1] == k.shape[-1]
        or k.shape[-3:-1] != v.shape[-3:-1]
        or not k.shape[-3]
        or q.shape[-3] % k.shape[-3]
    ):
        raise call.error(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}, but must be "
            "(..., heads, length, size). q and k need one size, and k and v one length and one "
            "number of heads, which divides q's."
        )
    batch = q.shape[:-3]
    for other in (k, v):
        batch = call.broadcast(batch, other.shape[:-3], "the batch axes")
    (heads, length, size), keys = q.shape[-3:], k.shape[-2]
    scores = (*batch, heads, length, keys)
    if mask:
        fits = call.broadcast(mask.shape, scores, "the shapes of the mask and the scores") == scores
        if not fits or mask.dtype.name not in ("bool", dtype.name, computed_in(dtype).name):
            raise call.error(
                f"the mask is {mask.dtype} of shape {mask.shape}, but must be bool or {dtype}, and "
                f"broadcast to {scores}."
            )
    scale = size**-0.5 if scale is None else call.real(scale, "scale")
    if isinstance(causal, str) and causal != "bottom_right":
        raise call.error(f'causal is {causal!r}, but must be True, False or "bottom_right".')
    diagonal = (
        keys - length if isinstance(causal, str) else 0 if call.flag(causal, "causal") else keys
    )
    y = call.output((*batch, heads, length, v.shape[-1]), dtype)
    if not keys or not y.size:
        return filled_with(0)
    given = [s and s.broadcast((*batch, *(1, 1, 1, *s.shape)[-3:])) for s in (q, k, v, mask, y)]
    shapes: Any = [s and (math.prod(batch), *s.shape[-3:]) for s in given]
    staged = [spec and spec.foldable(shape) for spec, shape in zip(given, shapes, strict=True)]
    specs: Any = [s and s.reshaped(to) for s, to in zip(staged, shapes, strict=True)]
    problem = AttentionProblem(
        **{name: specs[n].canonical() for name, n in (("q", 0), ("k", 1), ("v", 2), ("y", 4))},
        mask=mask and specs[3].broadcast((math.prod(batch), *scores[-3:])),
        scale=scale,
        diagonal=None if diagonal >= keys - 1 else diagonal,
    )
    return Form(problem, staged, given)


def _samples(draw: Any) -> list[dict[str, Any]]:
    def operands(heads: int, groups: int, length: int, keys: int, size: int) -> dict[str, Any]:
        k, v = draw(2, groups, keys, size), draw(2, groups, keys, size)
        return {"q": draw(2, heads, length, size), "k": k, "v": v}

    return [
        operands(3, 3, 37, 37, 64),
        {**operands(4, 2, 70, 70, 32), "causal": True},
        {**operands(2, 1, 5, 133, 24), "causal": "bottom_right", "scale": 0.3},
        {**operands(2, 2, 9, 5, 16), "causal": "bottom_right"},
        {**operands(2, 2, 19, 21, 32), "mask": np.tri(19, 21, -1, bool)},
        {**operands(2, 2, 7, 33, 8), "mask": draw(2, 1, 1, 33), "v": draw(2, 2, 33, 5)},
    ]


ATTENTION = Operation(
    name="attention", describe=_describe, inputs=("q", "k", "v", "mask"), samples=_samples
)
