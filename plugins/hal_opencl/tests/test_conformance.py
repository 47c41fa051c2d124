import pytest

from hal_core.testing.conformance import conformance_test

pytestmark = [pytest.mark.usefixtures("opencl"), pytest.mark.long]

# float64 is left out, since not every device has it: test_types.py covers that.
test_conformance = conformance_test(
    "opencl",
    native=[
        "enumeration.no_context",
        "enumeration.fork",
        "memory.pinned",
        "events.*",
        "launch.*",
        "elementwise.copy",
        "primitives.indices",
        *(
            f"{operation}.{dtype}"
            for operation in (
                *("elementwise.*", "conv.*", "softmax.*", "pool.*", "matmul"),
                *("primitives.functions", "primitives.reductions"),
            )
            for dtype in ("float32", "float16", "bfloat16")
        ),
    ],
)
