"""The suite as tests of a plugin's own."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from hal_core.contract import ArgumentError
from hal_core.testing.conformance.catalog import Check, Status, checks, matches, require
from hal_core.testing.conformance.subject import Subject


def conformance_test(
    device: str, *, only: Sequence[str] = (), native: Sequence[str] = (), thorough: bool = False
) -> Callable[..., None]:
    """Return a pytest function with one test for each check. Give it a name that starts `test_`.

    `only` and `native` hold patterns of checks' names. What a backend does not support is
    skipped, but a check that matches `native` fails if the plugin itself provides none of it.
    HAL_CONFORMANCE_DEPTH (`quick` or `thorough`) and HAL_CONFORMANCE_SEED vary the run; the first
    overrides `thorough`.
    """
    import pytest

    checks(native)  # refuses a pattern that would never apply
    depth = os.environ.get("HAL_CONFORMANCE_DEPTH") or ("thorough" if thorough else "quick")
    seed = os.environ.get("HAL_CONFORMANCE_SEED") or "0"
    if depth not in ("quick", "thorough"):
        raise ArgumentError(f"HAL_CONFORMANCE_DEPTH is {depth!r}, but must be quick or thorough.")
    if not seed.isdecimal():
        raise ArgumentError(f"HAL_CONFORMANCE_SEED is {seed!r}, but must be a whole number.")

    @pytest.mark.parametrize("check", checks(only), ids=lambda check: check.name)
    def test(check: Check) -> None:
        subject = Subject(device, check.name, thorough=depth == "thorough", seed=int(seed))
        finding = check.function(subject)
        if matches(check.name, native):
            require(
                finding.status is Status.NATIVE or finding.partly_native,
                f"{check.name} should be native, but is {finding.status}: {finding.detail}",
            )
        if finding.status is Status.UNSUPPORTED:
            pytest.skip(f"{device}: {finding.detail}")

    return test
