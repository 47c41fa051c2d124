"""A file named test_<extra>_*.py needs that extra."""

import importlib.util
import os

import numpy as np
import pytest

EXTRAS = ("onnx", "ray", "torch")


def need(name):
    """Skip without a package, or fail where all of them are meant to be installed."""
    if importlib.util.find_spec(name) is None:
        reason = f"needs {name}: pip install {name}"
        if os.environ.get("HAL_REQUIRE_EXTRAS") == "1":
            pytest.fail(f"HAL_REQUIRE_EXTRAS=1, and this test {reason}", pytrace=False)
        pytest.skip(reason)


class ModuleOfExtra(pytest.Module):
    def collect(self):
        need(self.path.stem.split("_")[1])
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.stem.split("_")[1] in EXTRAS:
        return ModuleOfExtra.from_parent(parent, path=module_path)
    return None


@pytest.fixture(scope="session")
def needs():
    return need


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def peer():
    """`peer(model)(feeds)` gives ONNX Runtime's outputs. One array is the input "x"."""
    need("onnxruntime")
    import onnxruntime

    def start(model):
        model = type(model).FromString(model.SerializeToString())
        for output in model.graph.output:
            output.ClearField("type")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return lambda feeds: session.run(None, feeds if isinstance(feeds, dict) else {"x": feeds})

    return start


@pytest.fixture(scope="session")
def parse():
    """`parse("(float[N] x) => (y) { y = Abs(x) }", w=array)` gives a model, with these weights."""
    import onnx.parser

    def parse(text, opset=20, **weights):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> graph '
        model = onnx.parser.parse_model(header + text)
        for name, values in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return model

    return parse


class GraphBuilder:
    """Writes an ONNX graph, with weights from a fixed seed: `g.Relu(g.conv("x", 3, 8, 3))`."""

    def __init__(self, dtype="float32", opset=20):
        import onnx

        self._onnx, self._opset, self.dtype = onnx, opset, np.dtype(dtype)
        self._nodes, self._weights = [], []
        self._random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, **attributes):
            names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
            output = f"{operator.lower()}{len(self._nodes)}"
            self._nodes.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
            return output

        return add

    def constant(self, values):
        values, name = np.asarray(values), f"weight{len(self._weights)}"
        values = values.astype(self.dtype if values.dtype.kind == "f" else np.int64)
        self._weights.append(self._onnx.numpy_helper.from_array(values, name))
        return name

    def normal(self, *shape, scale=1.0):
        return (self._random.standard_normal(shape, np.float32) * scale).astype(self.dtype)

    def conv(self, x, channels, filters, size, stride=1, groups=1):
        scale = (2 / (channels // groups * size**2)) ** 0.5
        w = self.normal(filters, channels // groups, size, size, scale=scale)
        return self.Conv(x, w, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)

    def norm(self, x, channels, gain=1.0):
        gains, variances = self._random.uniform(0.5, 1.5, (2, channels))
        offset, mean = self.normal(2, channels, scale=0.1)
        return self.BatchNormalization(x, gains * gain, offset, mean, variances)

    def model(self, inputs, *outputs):
        helper = self._onnx.helper
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        graph = helper.make_graph(
            self._nodes,
            "test",
            [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
            [helper.make_tensor_value_info(name, kind, ["unknown"]) for name in outputs],
            self._weights,
        )
        opsets = [helper.make_opsetid("", self._opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


@pytest.fixture(scope="session")
def builder():
    return GraphBuilder
