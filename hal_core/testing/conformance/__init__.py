"""The conformance suite: checks that a backend and its entries keep the contract."""

from hal_core.testing.conformance.catalog import Status
from hal_core.testing.conformance.pytest_support import conformance_test
from hal_core.testing.conformance.report import Report, Result
from hal_core.testing.conformance.runner import run_conformance

__all__ = ["Report", "Result", "Status", "conformance_test", "run_conformance"]
