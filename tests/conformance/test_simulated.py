import pytest

from hal_core.testing.conformance import conformance_test

pytestmark = pytest.mark.usefixtures("hal_sim")
test_conformance = conformance_test(
    "sim", native=["enumeration.visibility", "events", "streams.priorities", "conv.*.float*"]
)
