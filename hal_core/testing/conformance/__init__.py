"""The conformance suite: checks that a backend and its entries keep the contract."""

from hal_core.testing.conformance.pytest_support import conformance_test

__all__ = ["conformance_test"]
