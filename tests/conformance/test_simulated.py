import pytest

from hal_core.testing.conformance import conformance_test

pytestmark = pytest.mark.usefixtures("hal_sim")

# Its one entry is the reference itself, so one type is enough to check how it is reached.
test_conformance = conformance_test(
    "sim",
    only=[
        *("enumeration", "process", "memory", "copies", "streams", "events"),
        *("ordering", "graphs", "launch", "elementwise.co*", "conv.empty_batch", "*.bfloat16"),
        "large.long_loops",
    ],
    native=["enumeration.visibility", "events", "streams.priorities", "*.bfloat16"],
)
