from hal_core.testing.conformance import conformance_test

test_conformance = conformance_test("frozen", native=["softmax.forward.float32"])
