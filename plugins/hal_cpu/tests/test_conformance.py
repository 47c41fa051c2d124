from hal_core.testing.conformance import conformance_test

test_conformance = conformance_test(
    "cpu",
    native=[
        *("events", "graphs.capture", "launch", "memory.dlpack", "streams.priorities"),
        *("operations.linear.*", "operations.*_norm.*", "operations.attention.*"),
        *("conv.*.*", "elementwise", "matmul", "pool", "softmax"),
        *("primitives.*.*", "primitives.indices", "primitives.long", "operations.resize.*"),
        *("operations.*quantize*", "operations.max_pool.*"),
    ],
)
