import pytest

from hal_core.testing.conformance import conformance_test

pytestmark = pytest.mark.gpu

test_conformance = conformance_test(
    "cuda",
    native=[
        *("enumeration", "events", "graphs.capture", "launch"),
        *("memory.dlpack", "memory.pinned", "streams.borrow", "streams.priorities"),
        *("conv.*.*", "elementwise", "matmul", "pool", "softmax"),
        "primitives.*",
    ],
)
test_huge_tensors = conformance_test("cuda", only=["large.dense"], thorough=True)
