"""The guide promises that entries may be picky: the core composes the rest from a general copy."""

import pytest

from hal_core.contract import ConvProblem, ElementwiseKind, MatmulProblem, PoolProblem
from hal_core.testing.conformance import Status
from hal_core.testing.conformance.catalog import checks
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.sim import entries


def is_easy(problem):
    specs = [spec for spec in problem.operands if spec]
    if getattr(problem, "kind", None) is ElementwiseKind.COPY:
        return True
    if any(spec.dtype != "float32" for spec in specs):
        return False
    if isinstance(problem, ConvProblem | MatmulProblem) and (problem.bias or problem.activation):
        return False
    if isinstance(problem, ConvProblem):
        symmetric = all(before == after for before, after in problem.padding)
        if problem.residual or problem.flip or not symmetric:
            return False
    if isinstance(problem, ConvProblem | PoolProblem):
        return all(s.ndim > 3 and s.is_channels_last and s.alignment >= 16 for s in specs)
    return not isinstance(problem, MatmulProblem) or all(spec.is_contiguous for spec in specs)


@pytest.mark.parametrize(
    "check",
    checks(["conv.*.float16", "pool.*.bfloat16", "matmul.float16", "softmax.backward.float16"]),
    ids=lambda check: check.name,
)
def test_what_no_entry_takes_is_composed_and_reported_as_the_cores(check, hal_sim, monkeypatch):
    offer = entries.entries
    monkeypatch.setattr(entries, "entries", lambda one: offer(one) if is_easy(one) else [])
    finding = check.function(Subject("sim", check.name, thorough=False, seed=0))
    assert finding.status is Status.CORE
    assert "on the host" not in finding.detail
